"""What a training run meets: shards that are not in the page cache, and a loop that keeps a core busy."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator

import contenders
import corpora
import numpy as np
from throughput import PEERS, check_equal, fingerprints
from timing import Epoch, describe_machine, header, isolated, quieten, row, touch

STEP, ROUNDS = 0.05, 3
Make = Callable[[corpora.Corpus, int], Epoch]
EVERYONE = PEERS | {"Ours": contenders.ours}


def cold(make: Make, corpus: corpora.Corpus, workers: int) -> tuple[float, list]:
    """The median epoch, with the shards dropped from the page cache before each."""
    epoch, speeds = make(corpus, workers), []
    evidence = fingerprints(epoch())
    for _ in range(ROUNDS):
        os.sync()
        for path in corpus.folder.glob("*.tar"):
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        speeds.append(sum(map(touch, epoch())) / (time.perf_counter() - start))
    return statistics.median(speeds), evidence


def waits(make: Make, corpus: corpora.Corpus, workers: int) -> list[float]:
    """Milliseconds from the end of a step to the next batch, over whole epochs after a first."""
    epoch = make(corpus, workers)
    sum(map(touch, epoch()))

    def timed() -> Iterator[float]:
        ended = time.perf_counter()
        for batch in epoch():
            touch(batch)
            yield 1000 * ((began := time.perf_counter()) - ended)
            while (ended := time.perf_counter()) < began + STEP:
                pass

    return [wait for _ in range(ROUNDS) for wait in timed()]


def main() -> None:
    quieten()
    describe_machine(["torch", "nemo_toolkit", "lhotse", "webdataset"])
    header("Cold cache", "Workers", *EVERYONE, "Ratio")
    for format, workers in itertools.product(("wav", "flac"), (0, 2)):
        corpus = corpora.clips(format, 12)
        results = {name: isolated(lambda: cold(make, corpus, workers)) for name, make in EVERYONE.items()}  # noqa: B023
        for name in PEERS:
            check_equal(results["Ours"][1], results[name][1], name, format)
        *theirs, ours = (speed for speed, _ in results.values())
        row(format, workers, *theirs, ours, f"**{ours / max(theirs):.1f}x**")
    print()
    header("Wait per step: mean / 99th percentile, ms", *EVERYONE)
    for format in ("wav", "flac"):
        corpus = corpora.clips(format, 12)
        measured = (isolated(lambda: waits(make, corpus, 2)) for make in EVERYONE.values())  # noqa: B023
        row(format, *(f"{np.mean(own):.1f} / {np.percentile(own, 99):.0f}" for own in measured))


if __name__ == "__main__":
    main()
