"""Seconds of audio per second, beside NeMo's classes, NeMo's Lhotse loader and WebDataset."""

import argparse
import itertools
from collections.abc import Iterable
from functools import partial
from typing import Any

import contenders
import corpora
import numpy as np
from timing import describe_machine, header, quieten, race, row

PEERS = {"NeMo": contenders.nemo, "Lhotse": contenders.lhotse, "WebDataset": contenders.wds}


def fingerprints(batches: Iterable[Any]) -> list[tuple[bytes, int, np.ndarray]]:
    """Each sample's tokens, length, and a sparse pick of its audio."""
    return [
        (tokens[:count].long().numpy().tobytes(), int(frames), audio[:frames:997].numpy().copy())
        for batch in batches
        if not isinstance(batch, float)
        for audio, frames, tokens, count in zip(*batch, strict=True)
    ]


def check_equal(ours: list, theirs: list, peer: str, format: str) -> None:
    # Lhotse has its own resampler, and its endless stream does not give each sample exactly once.
    tolerance = 0.05 if (peer, format) == ("Lhotse", "wav48") else 1e-6 if format in ("mp3", "opus") else 0
    known = {tokens: (frames, audio) for tokens, frames, audio in ours}
    assert len(known) == len(ours) == len(theirs), peer
    assert peer == "Lhotse" or {tokens for tokens, _, _ in theirs} == known.keys(), peer
    for tokens, frames, audio in theirs:
        assert frames == known[tokens][0], peer
        np.testing.assert_allclose(audio, known[tokens][1], rtol=0, atol=tolerance, err_msg=peer)


def main(formats: list[str], means: list[int], worker_counts: list[int]) -> None:
    quieten()
    describe_machine(["torch", "nemo_toolkit", "lhotse", "webdataset", "soundfile"])
    ratios = ["Ratio", "Ours per CPU s", "Ratio per CPU s", "Ours, first epoch", "Ratio, first epoch"]
    header("Input", "Mean", "Workers", *PEERS, "Floor", "Ours", *ratios)
    for format, mean, workers in itertools.product(formats, means, worker_counts):
        corpus = corpora.clips(format, mean)
        makers = contenders.floor, contenders.ours, *PEERS.values()  # The floor also warms the page cache.
        floor, ours, *others = race([partial(make, corpus, workers) for make in makers], fingerprints)
        peers = dict(zip(PEERS, others, strict=True))
        for name, speed in peers.items():
            check_equal(ours.evidence, speed.evidence, name, format)
        wall, cpu, first = (f"{ours[kind] / max(speed[kind] for speed in peers.values()):.1f}x" for kind in range(3))
        speeds = (speed.wall for speed in (*peers.values(), floor, ours))
        row(format, f"{mean} s", workers, *speeds, f"**{wall}**", ours.cpu, cpu, ours.first, first)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=corpora.FORMATS, default=list(corpora.FORMATS))
    parser.add_argument("--means", nargs="+", type=int, choices=[12, 3], default=[12, 3])
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    options = parser.parse_args()
    main(options.formats, options.means, options.workers)
