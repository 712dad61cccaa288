"""A rank's time and memory on a billion rows, and the quality of plans that are made from summaries alone."""

import argparse
import functools
import json
import shutil
import time
from collections.abc import Callable
from typing import Any

import corpora
import lhotse_peer
import numpy as np
import pyarrow as pa
import soundfile
from startup import measured
from timing import describe_machine, header, isolated, quieten, row

import tarred_datasets as td

CAP = 600
FOLDER = corpora.HOME / "scale"
KINDS = 251  # Shards take their durations from so many samples of one distribution.
RESOLUTION = 0.05


@functools.cache
def durations_of(kind: int, rows: int) -> np.ndarray:
    return np.clip(np.random.default_rng(kind).lognormal(1.8, 0.7, rows), 0.3, 40).round(3)


@functools.cache
def counts_of(kind: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    cells, counts = np.unique(np.floor(durations_of(kind, rows) / RESOLUTION - 0.001) + 1, return_counts=True)
    return (cells * RESOLUTION).round(2), counts


class OnDemand(td.Catalog):
    """Each row is the start of one 40 s clip, so batches are read and decoded as ever."""

    unique_file_ids = True

    def __init__(self, count: int, rows: int, name: str = "a") -> None:
        super().__init__(cache_dir=FOLDER / "cache")
        self.count, self.rows, self.name = count, rows, name
        (self.clip,) = self.find(FOLDER / "clip.wav", ".wav")

    def shards(self) -> list[None]:
        return [None] * self.count

    def summary(self, shard: int) -> dict[str, Any]:
        durations = counts_of(shard % KINDS, self.rows)
        return {"rows": self.rows, "durations": durations, "resolution": RESOLUTION, "digest": f"{self.name} {shard}"}

    def table(self, shard: int) -> pa.Table:
        names = [f"{shard}-{row}" for row in range(self.rows)]
        return pa.table({"file_id": names, "duration": durations_of(shard % KINDS, self.rows)})

    def members(self, shard: int, row: int) -> dict[str, Any]:
        return {"audio": (self.clip, 0, self.clip.size)}

    def cache_key(self) -> object:
        return [self.count, self.rows, self.name]


def speech(shards: int, rows: int = 4000, name: str = "a") -> td.AudioDataset:
    return td.AudioDataset(OnDemand(shards, rows, name), sample_rate=16000)


def mixed(shards: int, weights: list[int]) -> td.Mix:
    sources = {name: speech(shards // len(weights), name=name) for name in "abcd"[: len(weights)]}
    return td.Mix(sources, weights)


def loader(dataset: Any, world: int) -> td.Loader:
    return td.Loader(dataset, batch_duration=CAP, shuffle=True, rank=world - 1, world_size=world)


def first_batch(make: Callable[[], Any], world: int, state: dict | None = None, epoch: int = 0) -> object:
    made = loader(make(), world)
    if state:
        made.load_state_dict(state)
    made.set_epoch(epoch)
    batches = iter(made)
    return batches, next(batches), made.state_dict()


def late_state(make: Callable[[], Any]) -> dict:
    made = loader(make(), 1024)
    made.skip(int(0.9 * len(made)))
    return made.state_dict()


def next_epoch(make: Callable[[], Any]) -> float:
    """Seconds from an epoch's last batch to the first of the next."""
    made = loader(make(), 1024)
    made.skip(len(made) - 2)
    batches = iter(made)
    next(batches)
    start = time.perf_counter()
    list(batches)
    next(iter(made))
    return time.perf_counter() - start


def show(name: str, work: Callable[[], Any]) -> None:
    seconds, held, peak = isolated(lambda: measured(work))
    row(name, f"{seconds:.2f}", held, peak)


def starts(shards: int) -> None:
    header(f"{shards * 4000:,} rows in {shards:,} shards", "Seconds", "Private MB held", "Peak resident MB")
    plain, mix = functools.partial(speech, shards), functools.partial(mixed, shards, [4, 3, 2, 1])
    for name, make, changed in [
        ("", plain, plain),
        ("Mix of 4: ", mix, functools.partial(mixed, shards, [1, 2, 3, 4])),
    ]:
        show(f"{name}first batch on 1,024 ranks, nothing cached", functools.partial(first_batch, make, 1024))
        show(f"{name}first batch on 1,024 ranks", functools.partial(first_batch, make, 1024))
        show(f"{name}first batch of epoch 7", functools.partial(first_batch, make, 1024, epoch=7))
        row(f"{name}from one epoch to the next", f"{isolated(functools.partial(next_epoch, make)):.2f}", "", "")
        state = isolated(functools.partial(late_state, make))
        show(f"{name}resumed at 90%", functools.partial(first_batch, make, 1024, state))
        weights = " under other weights" * (changed is not make)
        show(f"{name}resumed at 90% on 768 ranks{weights}", functools.partial(first_batch, changed, 768, state))
        row(f"{name}bytes of that state", len(json.dumps(state)), "", "")


def quality(shards: int, rows: int, world: int) -> list[object]:
    """Over the first 2,000 steps of four ranks. The ideal is every batch filled to the cap with no padding."""
    made = loader(speech(shards, rows), world)
    real = padded = 0.0
    in_batch = []
    for rank in np.linspace(0, world - 1, min(world, 4), dtype=int).tolist():
        plan = made.plan(0, rank=rank)
        for step in range(min(plan.steps, 2000)):
            places = [tuple(map(int, name.split("-"))) for name in plan.file_ids(step)]
            seconds = np.array([durations_of(shard % KINDS, rows)[at] for shard, at in places])
            assert len(seconds) * seconds.max() <= CAP + 1e-6
            real, padded = real + seconds.sum(), padded + len(seconds) * seconds.max()
            in_batch.append(len({shard for shard, _ in places}))
    total = (
        sum(durations_of(shard % KINDS, rows).sum() for shard in range(min(shards, KINDS)))
        * shards
        / min(shards, KINDS)
    )
    figures = f"{1 - real / padded:.2%}", f"{len(made) * world * CAP / total:.3f}", f"{np.mean(in_batch):.1f}"
    return [f"{shards * rows:,}", f"{shards:,}", f"{world:,}", *figures]


def beside_lhotse(shards: int) -> None:
    """Both read real, indexed files: copies of one shard of 3 s clips. Lhotse's batches are by count."""
    corpus = isolated(lambda: lhotse_peer.copies(corpora.clips("wav", 3), FOLDER / f"copies_{shards}", shards))

    def ours() -> object:
        dataset = td.AudioDataset(corpus.folder, sample_rate=16000, cache_dir=FOLDER / "cache")
        return len(dataset), first_batch(lambda: dataset, 1024)

    count = isolated(lambda: ours()[0])
    header(f"{count:,} rows in {shards:,} shards on disk", "Seconds", "Private MB held", "Peak resident MB")
    show("Ours", ours)
    seconds, held, peak = isolated(lambda: measured(lhotse_peer.indexed_start(corpus, 1023, 1024)))
    row(f"Lhotse {lhotse_peer.version()}, indexed", f"{seconds:.2f}", held, peak)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=250_000, help="of 4,000 rows each")
    parser.add_argument(
        "--parts", nargs="+", choices=["starts", "quality", "lhotse"], default=["starts", "quality", "lhotse"]
    )
    options = parser.parse_args()
    quieten()
    describe_machine(["pyarrow"])
    for name in td.__all__:  # Nothing is charged for imports.
        getattr(td, name)
    pa.array([0])  # It imports pandas, where that is installed.
    shutil.rmtree(FOLDER / "cache", ignore_errors=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    soundfile.write(FOLDER / "clip.wav", np.zeros(40 * 16000, np.int16), 16000)
    if "starts" in options.parts:
        starts(options.shards)
    if "quality" in options.parts:
        header("Rows", "Shards", "Ranks", "Padding", "Steps / ideal", "Shards per batch")
        for case in [
            (options.shards, 4000, 1024),
            (7500, 4000, 64),
            (512, 64_000, 1024),
            (512, 4000, 8),
            (512, 4000, 1024),
        ]:
            row(*isolated(functools.partial(quality, *case)))
    if "lhotse" in options.parts:
        beside_lhotse(10_000)
