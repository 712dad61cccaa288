"""Benchmark datasets, cut from the sample corpus and kept in build/bench."""

import functools
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

import tarred_datasets as td

ROOT = Path(__file__).parent.parent
HOME = ROOT / "build/bench"
RATE = 16000
LABELS = list(" abcdefghijklmnopqrstuvwxyz'")
SHARDS = 16

# name -> (extension, libsndfile format and subtype, sample rate, hours of audio)
FORMATS = {
    "wav": ("wav", "WAV", "PCM_16", RATE, 3.4),
    "flac": ("flac", "FLAC", "PCM_16", RATE, 1.7),
    "opus": ("opus", "OGG", "OPUS", RATE, 0.85),
    "mp3": ("mp3", "MP3", None, RATE, 1.7),
    "wav48": ("wav", "WAV", "PCM_16", 48000, 0.85),
}
_DISTINCT = 64  # Encoding is slow, so the members are copies of so many different clips.

os.environ.setdefault("TARRED_CACHE_DIR", str(HOME / "cache"))


class Corpus(NamedTuple):
    folder: Path
    shards: int = SHARDS

    @property
    def tars(self) -> str:
        return f"{self.folder}/audio_{{0..{self.shards - 1}}}.tar"

    @property
    def manifest(self) -> str:
        return f"{self.folder}/tarred_audio_manifest.json"

    def lines(self) -> list[dict]:
        return [json.loads(line) for line in Path(self.manifest).read_text().splitlines()]


@functools.cache
def _speech() -> np.ndarray:
    return np.concatenate([soundfile.read(path)[0] for path in sorted((ROOT / "manifests/speech/audio").iterdir())])


def speech(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Synthetic speech over a noise floor, without which it would compress far better than a recording."""
    audio = np.resize(np.roll(_speech(), -rng.integers(len(_speech()))), int(seconds * RATE))
    return 0.7 * audio + rng.normal(0, 1e-3, len(audio))


def sentence(seconds: float, rng: np.random.Generator) -> str:
    """Random words, 2.8 to the second, and never so few that two clips are likely to share them."""
    words = (ROOT / "manifests/speech/sentences.txt").read_text().split()
    return " ".join(rng.choice(sorted(set(words)), max(6, round(2.8 * seconds))))


def clips(format: str, mean: int, shards: int = SHARDS) -> Corpus:
    """Clips whose lengths are even between a third and five thirds of `mean` seconds."""
    extension, container, subtype, rate, hours = FORMATS[format]
    corpus = Corpus(HOME / f"{format}_{mean}s_{shards}", shards)
    if os.path.exists(corpus.manifest):
        return corpus
    loose, rng = HOME / "loose", np.random.default_rng(0)
    shutil.rmtree(loose, ignore_errors=True)
    loose.mkdir(parents=True)
    seconds = np.round(np.linspace(mean / 3, 5 * mean / 3, _DISTINCT) * 64) / 64  # Whole frames at any rate.
    lines = []
    for index in range(round(hours * 3600 / mean / 256) * 256):
        path, duration = loose / f"u{index}.{extension}", seconds[index % _DISTINCT]
        if index < _DISTINCT:
            soundfile.write(path, soxr.resample(speech(duration, rng), RATE, rate), rate, subtype, format=container)
        else:
            os.link(loose / f"u{index % _DISTINCT}.{extension}", path)
        text, label = sentence(duration, rng), f"speaker{index % 50}"
        lines.append(json.dumps({"audio_filepath": path.name, "duration": duration, "text": text, "label": label}))
    (loose / "manifest.json").write_text("\n".join(lines))
    td.pack(loose / "manifest.json", corpus.folder, shards, shuffle=True)
    shutil.rmtree(loose)
    return corpus
