"""Benchmark datasets of real speech, encoded with the usual tools and kept in build/bench."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import tarred_datasets as td

ROOT = Path(__file__).parent.parent
HOME = ROOT / "build/bench"
RATE = 16000
LABELS = list(" abcdefghijklmnopqrstuvwxyz'")
SHARDS = 16
BATCH = 32
SHUFFLE = 4 * BATCH  # NeMo's default.

# name -> (extension, the command that encodes a 16 kHz WAV file)
FORMATS = {
    "wav": ("wav", "sox {source} {target}"),
    "flac": ("flac", "flac --silent {source} -o {target}"),
    "flac-ffmpeg": ("flac", "ffmpeg -v error -nostdin -i {source} {target}"),
    "opus": ("opus", "opusenc --quiet {source} {target}"),
    "mp3": ("mp3", "lame --quiet -b 64 {source} {target}"),
    "wav48": ("wav", "sox -R -V1 {source} -r 48000 {target}"),
}
_DISTINCT = 64  # Encoding is slow, so the members are copies of so many clips, each of another length.
_DISTINCT_RECORDINGS = 8

_PROMPTS = Path("/usr/share/asterisk/sounds")
_VOICES = {"en": "en_US_f_Allison", "fr": "fr_CA_f_June", "ru": "ru_RU_f_IvrvoiceRU"}
_TOOLS = {"ffmpeg": "ffmpeg", "flac": "flac", "lame": "lame", "opusenc": "opus-tools", "sox": "sox"}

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

    @property
    def paths(self) -> list[Path]:
        return [self.folder / f"audio_{shard}.tar" for shard in range(self.shards)]

    def lines(self) -> list[dict]:
        return [json.loads(line) for line in Path(self.manifest).read_text().splitlines()]

    @property
    def format(self) -> str:
        """For a corpus of `clips`."""
        return self.folder.name.partition("_")[0]

    @property
    def extension(self) -> str:
        return FORMATS[self.format][0]


def warm(folder: Path) -> None:
    """Bring a folder's tars into the page cache."""
    for path in folder.glob("*.tar"):
        with open(path, "rb") as file:
            while file.read(1 << 16):
                pass


def require_packages() -> None:
    missing = [package for tool, package in _TOOLS.items() if not shutil.which(tool)]
    missing += [f"asterisk-core-sounds-{lang}-g722" for lang in _VOICES if not _prompts(lang)]
    if missing:
        raise SystemExit(f"The benchmarks lack some Debian packages. Run: apt-get install {' '.join(missing)}")


def _prompts(lang: str) -> list[Path]:
    return [path for path in sorted((_PROMPTS / _VOICES[lang]).rglob("*.g722")) if path.parent.name != "silence"]


@functools.cache
def _speech() -> np.ndarray:
    """Over an hour of three voices. G.722 is wideband: upsampled telephone audio would be too easy for FLAC."""
    require_packages()
    coded = b"".join(path.read_bytes() for lang in _VOICES for path in _prompts(lang))
    command = ["ffmpeg", "-v", "error", "-f", "g722", "-i", "-", "-f", "s16le", "-"]
    return np.frombuffer(subprocess.run(command, input=coded, stdout=subprocess.PIPE, check=True).stdout, "<i2")


def speech(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """16-bit samples from a random place in the recordings."""
    frames = int(seconds * RATE)
    start = rng.integers(len(_speech()) - frames)
    return _speech()[start : start + frames]


@functools.cache
def _words() -> list[str]:
    return sorted(set((ROOT / "manifests/speech/sentences.txt").read_text().split()))


def sentence(seconds: float, rng: np.random.Generator) -> str:
    """Random words, 2.8 to the second, and never so few that two clips are likely to share them."""
    return " ".join(rng.choice(_words(), max(6, round(2.8 * seconds))))


def _encode(samples: np.ndarray, command: str, target: Path) -> None:
    source = target.with_name("source.wav")
    soundfile.write(source, samples, RATE)
    subprocess.run([word.format(source=source, target=target) for word in command.split()], check=True)


def clips(format: str, mean: int, shards: int = SHARDS, hours: float = 3.4) -> Corpus:
    """Clips whose lengths are even between a third and five thirds of `mean` seconds."""
    extension, command = FORMATS[format]
    corpus = Corpus(HOME / f"{format}_{mean}s_{hours}h_{shards}", shards)
    if os.path.exists(corpus.manifest):
        return corpus
    loose, rng = HOME / "loose", np.random.default_rng(0)
    for unfinished in (loose, corpus.folder):
        shutil.rmtree(unfinished, ignore_errors=True)
    loose.mkdir(parents=True)
    seconds = np.round(np.linspace(mean / 3, 5 * mean / 3, _DISTINCT) * 64) / 64  # Whole frames at any rate.
    lines = []
    for index in range(round(hours * 3600 / mean / 256) * 256):
        path, duration = loose / f"u{index}.{extension}", seconds[index % _DISTINCT]
        if index < _DISTINCT:
            _encode(speech(duration, rng), command, path)
        else:
            os.link(loose / f"u{index % _DISTINCT}.{extension}", path)
        text, label = sentence(duration, rng), f"speaker{index % 50}"
        lines.append(json.dumps({"audio_filepath": path.name, "duration": duration, "text": text, "label": label}))
    (loose / "manifest.json").write_text("\n".join(lines))
    td.pack(loose / "manifest.json", corpus.folder, shards, shuffle=True, progress=False)
    shutil.rmtree(loose)
    return corpus


def recordings(format: str, seconds: int, count: int) -> Corpus:
    """Long recordings of one length, packed, and as the loose files of `loose/manifest.json` in the same folder."""
    extension, command = FORMATS[format]
    corpus = Corpus(HOME / f"{format}_{count}_of_{seconds}s")
    if os.path.exists(corpus.manifest):
        return corpus
    loose, rng = corpus.folder.with_suffix(".loose"), np.random.default_rng(0)
    for unfinished in (loose, corpus.folder):
        shutil.rmtree(unfinished, ignore_errors=True)
    loose.mkdir(parents=True)
    paths = [loose / f"r{index}.{extension}" for index in range(count)]
    for index, path in enumerate(paths):
        if index < _DISTINCT_RECORDINGS:
            _encode(speech(seconds, rng), command, path)
        else:
            shutil.copy(paths[index % _DISTINCT_RECORDINGS], path)
    lines = (json.dumps({"audio_filepath": path.name, "duration": seconds}) for path in paths)
    (loose / "manifest.json").write_text("\n".join(lines))
    td.pack(loose / "manifest.json", corpus.folder, corpus.shards, progress=False)
    loose.rename(corpus.folder / "loose")
    return corpus


if __name__ == "__main__":
    require_packages()
