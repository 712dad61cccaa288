"""Random 5 s crops of 5-minute recordings in batches, beside Lhotse 2.0 on the same files.

A real corpus is too large for a process to meet a recording twice. So each epoch runs in a new process, and what ours
remembers of a recording is of no use to it.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import corpora
import lhotse_peer
import numpy as np
import torch
from corpora import BATCH, RATE
from timing import describe_machine, header, isolated, quieten, row

import tarred_datasets as td

SECONDS, CROP, RECORDINGS = 300, 5, 256

Crops = list[tuple[str, float]]
"""The name and offset of each, in the order of an epoch."""


def our_loader(data: Path) -> td.Loader:
    return td.Loader(td.AudioDataset(data, sample_rate=RATE).crops(CROP), batch_size=BATCH, shuffle=True)


def ours(data: Path) -> Iterator[torch.Tensor]:
    return (batch["audio"] for batch in our_loader(data))


def crops_of(data: Path) -> Crops:
    return [pair for batch in our_loader(data) for pair in zip(batch["key"], batch["offset"].tolist(), strict=True)]


def lhotse(folder: Path, extension: str, crops: Crops) -> Iterator[torch.Tensor]:
    """Its quickest way: loose files, libsndfile, and a plain stack in place of `collate_audio`."""
    from lhotse import Recording
    from lhotse.audio import set_current_audio_backend

    set_current_audio_backend("LibsndfileBackend")
    cuts = [(Recording.from_file(folder / f"{name}.{extension}").to_cut(), offset) for name, offset in crops]

    def batch(first: int) -> torch.Tensor:
        own = cuts[first : first + BATCH]
        return torch.from_numpy(np.stack([cut.truncate(offset=at, duration=CROP).load_audio()[0] for cut, at in own]))

    return map(batch, range(0, len(cuts), BATCH))


def milliseconds(make: Callable[[], Iterator[torch.Tensor]]) -> float:
    """For each crop. The clock starts after the first batch, which pays for imports and set-up."""
    next(batches := make())
    start = time.perf_counter()
    count = sum(len(batch) for batch in batches if batch.numpy()[:, ::1024].size)
    return (time.perf_counter() - start) / count * 1000


def samples(make: Callable[[], Iterator[torch.Tensor]]) -> np.ndarray:
    return np.concatenate([batch.numpy() for batch in make()])


def compare(format: str, rounds: int) -> None:
    corpus = corpora.recordings(format, SECONDS, RECORDINGS)
    loose = corpus.folder / "loose"
    for name, data in (("packed", corpus.folder), ("loose", loose / "manifest.json")):
        pair = partial(ours, data), partial(lhotse, loose, corpus.extension, isolated(partial(crops_of, data)))
        assert np.array_equal(*(isolated(partial(samples, make)) for make in pair)), f"Other crops from {data}"
        times = [[isolated(partial(milliseconds, make)) for make in pair] for _ in range(rounds)]
        own, theirs = np.median(times, axis=0)
        ratios = [other / mine for mine, other in times]
        ratio = f"**{statistics.median(ratios):.1f}x** ({min(ratios):.1f} to {max(ratios):.1f})"
        row(f"{format}, {name}", f"{theirs:.2f}", f"{own:.2f}", ratio)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["flac", "flac-ffmpeg"], choices=["flac", "flac-ffmpeg", "wav"])
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    quieten()
    describe_machine(["torch", "soundfile"])
    lhotse_peer.take_over()
    header("Milliseconds for a crop", f"Lhotse {lhotse_peer.version()}", "Ours", "Ratio")
    for own in options.formats:
        compare(own, options.rounds)
