"""Lhotse 2.0 in its indexed mode: the same encoded clips as Shar, read by random access and shuffled as a whole.

This is the fastest set-up that we found. Pointers into our tars, or `lazy=True`, give four fifths of its speed, and
Lhotse's `collate_audio` half. It is also lent soxr, which is faster than its own resampler.
"""

import io
import json
import os
import shutil
import sys
import tarfile
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path

import corpora
import soundfile
import soxr
import torch
from contenders import collate, ready_tokens, torch_loader
from corpora import RATE, Corpus
from timing import Epoch

FOLDER = corpora.ROOT / "build/lhotse2"  # NeMo pins an earlier Lhotse, so `make bench` installs this one apart.


def version() -> str:
    found = next(iter(distributions(name="lhotse", path=[str(FOLDER)])), None)
    if found is None:
        raise SystemExit(f"Lhotse 2.0 is not in {FOLDER}. Run `make bench`, or leave it out of --contenders.")
    return found.version


def lhotse(corpus: Corpus, workers: int) -> Epoch:
    take_over()
    from lhotse.audio import set_current_audio_backend
    from lhotse.shar.readers.indexed import LazyIndexedSharIterator

    set_current_audio_backend("LibsndfileBackend")
    shar = corpus.folder / "shar"
    if not shar.exists():
        _write_shar(corpus, shar)
    corpora.warm(shar)
    cuts, tokens = LazyIndexedSharIterator(in_dir=shar), ready_tokens(corpus)
    extension = corpus.extension

    class Clips(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(tokens)

        def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
            cut = cuts[index]
            audio = cut.load_audio()[0]
            if cut.sampling_rate != RATE:
                audio = soxr.resample(audio, cut.sampling_rate, RATE)
            return torch.from_numpy(audio), tokens[f"{cut.id}.{extension}"]

    return torch_loader(Clips(), workers, collate, shuffle=True)


def copies(corpus: Corpus, folder: Path, count: int) -> Corpus:
    """So many links to the corpus's first shard, as NeMo's layout in `folder` and as Shar in its `shar`."""
    made = Corpus(folder, count)
    if not Path(made.manifest).exists():
        take_over()
        if not (corpus.folder / "shar").exists():
            _write_shar(corpus, corpus.folder / "shar")
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "shar").mkdir(parents=True)
        firsts = list((corpus.folder / "shar").glob("*.000000.*"))
        for shard, path in enumerate(made.paths):
            path.hardlink_to(corpus.paths[0])
            for first in firsts:
                (folder / "shar" / first.name.replace("000000", f"{shard:06}")).hardlink_to(first)
        lines = [line for line in corpus.lines() if line["shard_id"] == 0]
        with open(made.manifest, "w") as manifest:
            manifest.writelines(json.dumps(line | {"shard_id": at}) + "\n" for at in range(count) for line in lines)
    return made


def indexed_start(corpus: Corpus, rank: int, world: int) -> Callable[[], object]:
    """Imports Lhotse, and returns what opens the corpus's Shar and reads a rank's first 600 s in a shuffled order."""
    take_over()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
    from lhotse.shar.readers.indexed import LazyIndexedSharIterator

    def start() -> object:
        cuts = LazyIndexedSharIterator(in_dir=corpus.folder / "shar", shuffle=True)
        stream, seconds = iter(cuts), 0.0
        while seconds < 600:
            seconds += next(stream).load_audio().shape[1] / RATE
        return cuts

    return start


def take_over() -> None:
    """Call it only in a process of its own, where this Lhotse takes the place of NeMo's."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "lhotse"]:
        del sys.modules[name]
    sys.path.insert(0, str(FOLDER))


def _write_shar(corpus: Corpus, shar: Path) -> None:
    """Lhotse's own writer would encode the audio again."""
    from lhotse import AudioSource, Recording
    from lhotse.indexing import create_shar_index

    unfinished = shar.with_suffix(".part")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    for shard, path in enumerate(corpus.paths):
        with (
            tarfile.open(path) as source,
            tarfile.open(unfinished / f"recording.{shard:06}.tar", "w", format=tarfile.USTAR_FORMAT) as tar,
            open(unfinished / f"cuts.{shard:06}.jsonl", "w") as cuts,
        ):
            for member in source:
                key, data = Path(member.name).stem, source.extractfile(member).read()
                info = soundfile.info(io.BytesIO(data))
                recording = Recording(key, [AudioSource("shar", [0], "")], info.samplerate, info.frames, info.duration)
                _add(tar, member.name, data)
                _add(tar, f"{key}.json", json.dumps(recording.to_dict()).encode())
                print(json.dumps(recording.to_cut().to_dict()), file=cuts)
    create_shar_index(unfinished)
    unfinished.rename(shar)


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))
