"""Shuffled tokens per second in rows of 4,096, beside Megatron, Mosaic Streaming, LitData and WebDataset.

The method is in timing.py, and the peers' settings are in token_peers.py.
"""

import argparse
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import records
import token_corpora
import token_peers
import torch
from timing import Epoch, Speed, describe_machine, header, isolated, quieten, race, row
from token_corpora import BATCH, LENGTH, LIST_SHARDS, PAD, SHARDS, VOCABULARY, built
from token_peers import Batch
from zlib_ng.zlib_ng import crc32

import tarred_datasets as td

IGNORED = -100


class Contender(NamedTuple):
    """`fixed_rows` are the same in every epoch. It may leave out a `tail` of so many tokens."""

    name: str
    make: Callable[[int], Epoch]
    fixed_rows: bool = False
    tail: int = 0
    once_per_process: bool = False


class Contents(NamedTuple):
    """How often each token occurs, padding aside, and a checksum of each row in order."""

    counts: np.ndarray
    rows: list[int]

    @classmethod
    def of(cls, batches: Iterable[np.ndarray]) -> "Contents":
        counts, rows = np.zeros(VOCABULARY, np.int64), []
        for ids in batches:
            counts += np.bincount(ids.reshape(-1), minlength=VOCABULARY)
            rows += map(crc32, ids.astype(np.uint16))
        counts[PAD] = 0
        return cls(counts, rows)

    @classmethod
    def written(cls, shards: int) -> "Contents":
        return cls.of(token_corpora.shard(number)[0].reshape(-1, LENGTH) for number in range(shards))

    @classmethod
    def read(cls, make: Callable[[], Epoch]) -> "Contents":
        return isolated(lambda: cls.of(map(checked_ids, make()())))


def ours(folder: Path, workers: int, packing: str = "concat", shuffle: bool = True, persistent: bool = True) -> Epoch:
    dataset = td.TokenDataset(folder, LENGTH, packing=packing, pad_id=PAD)
    loader = td.Loader(dataset, batch_size=BATCH, shuffle=shuffle, num_workers=workers, persistent_workers=persistent)
    return loader.__iter__


def ours_once(name: str, folder: Path) -> Contender:
    """A process remembers the checksums that it has compared and its latest decoded pickles, which on so small a corpus
    would spare it that work from the second epoch on. So each epoch has a new process, and pays for starting it.
    """
    return Contender(name, partial(ours, folder, persistent=False), once_per_process=True)


def floor(folder: Path, workers: int) -> Epoch:
    """A read for each row and three filled tensors, in this process, with no plan, dataset or hand-over."""
    file = os.open(folder / "tokens.bin", os.O_RDONLY)
    row_bytes, positions = 2 * LENGTH, np.arange(LENGTH)
    starts = np.random.default_rng(0).permutation(os.fstat(file).st_size // row_bytes) * row_bytes
    steps, tokens = starts.reshape(-1, BATCH).tolist(), np.empty((BATCH, LENGTH), np.uint16)
    ids, position_ids, labels = np.empty((3, BATCH, LENGTH), np.int64)
    arrays = {"input_ids": ids, "position_ids": position_ids, "labels": labels}
    batch, buffers = {name: torch.from_numpy(own) for name, own in arrays.items()}, [[own] for own in tokens]

    def epoch() -> Iterator[Batch]:
        for step in steps:
            for buffer, start in zip(buffers, step, strict=True):
                os.preadv(file, buffer, start)
            ids[:], position_ids[:], labels[:] = tokens, positions, tokens
            yield batch

    return epoch


def checked_ids(batch: Batch) -> np.ndarray:
    """Labels are the tokens, except on padding and where a document starts. Positions count up, or start again."""
    ids, positions, labels = (batch[name].numpy() for name in ("input_ids", "position_ids", "labels"))
    assert ids.dtype == positions.dtype == labels.dtype == np.int64 and ids.shape[1] == LENGTH
    positions = positions[: len(ids)]
    starts = positions == 0
    assert starts[:, 0].all() and (starts[:, 1:] | (np.diff(positions) == 1)).all()
    assert np.where(labels == IGNORED, starts | (ids == PAD), labels == ids).all()
    return ids


def require_equal(contender: Contender, workers: int, written: Contents) -> None:
    read = Contents.read(partial(contender.make, workers))
    missing = written.counts - read.counts
    assert missing.min() >= 0 and missing.sum() <= contender.tail, f"{contender.name} gives other tokens"
    assert read.rows != written.rows, f"{contender.name} does not shuffle"
    assert not contender.fixed_rows or sorted(read.rows) == sorted(written.rows), f"{contender.name} gives other rows"


def require_equal_unshuffled(folder: Path, written: Contents) -> None:
    read = Contents.read(partial(ours, folder, 0, shuffle=False))
    assert np.array_equal(read.counts, written.counts) and read.rows == written.rows, f"Other rows from {folder}"


def millions(batch: Batch | float) -> float:
    """Touch each tensor, and count the tokens. An epoch in a process of its own has counted them itself."""
    if isinstance(batch, float):
        return batch
    for tensor in batch.values():
        tensor.numpy()[-1, -1]
    return batch["input_ids"].numel() / 1e6


def timed(contender: Contender, workers: int) -> Epoch:
    epoch = contender.make(workers)
    if contender.once_per_process:
        return lambda: [isolated(lambda: sum(map(millions, epoch())))]
    return epoch


def measure(contenders: list[Contender], workers: int, written: Contents, **turns: float) -> list[Speed]:
    """The check comes first, and so fills every contender's cache of indexes."""
    for contender in contenders:
        require_equal(contender, workers, written)
    return race([partial(timed, own, workers) for own in contenders], lambda _: None, millions, **turns)


def ratios(own: Speed, other: Speed) -> tuple[str, str]:
    rounds = own.over(other)
    return (
        f"**{statistics.median(rounds):.2f}x** ({min(rounds):.2f} to {max(rounds):.2f})",
        f"{own.cpu / other.cpu:.2f}x",
    )


def token_files(options: argparse.Namespace) -> None:
    token_peers.import_all()
    quieten()
    describe_machine(["torch", *token_peers.PACKAGES])
    megatron = built("megatron", token_peers.write_megatron)
    mosaic = partial(token_peers.mosaic, built("mosaic", token_peers.write_mosaic))
    litdata = partial(token_peers.litdata, built("litdata", token_peers.write_litdata))
    everyone = [
        Contender("Ours, on Megatron's files", partial(ours, megatron)),
        Contender("LitData", litdata, fixed_rows=True),
        Contender("LitData, three tensors", partial(litdata, finish=token_peers.widened_and_copied), fixed_rows=True),
        Contender("Mosaic", mosaic, fixed_rows=True),
        Contender("Megatron", partial(token_peers.megatron, megatron), tail=LENGTH),
        Contender("Ours, as whole documents", partial(ours, megatron, packing="documents")),
        ours_once("Ours, on our pack with checksums", built("pack", token_corpora.write_pack)),
    ]
    in_threads = Contender("LitData, in threads", partial(litdata, backend="thread"), fixed_rows=True)
    bare = Contender("The floor", partial(floor, megatron), fixed_rows=True)
    written = Contents.written(SHARDS)
    require_equal_unshuffled(megatron, written)
    header("Loader", "Workers", "Million tokens per second", "The first over it", "Per CPU second")
    for workers in options.workers:
        contenders = [*everyone, in_threads if workers else bare]
        speeds = measure(contenders, workers, written, turns=options.turns, seconds=options.seconds, stride=1)
        for contender, speed in zip(contenders, speeds, strict=True):
            row(contender.name, workers, speed.wall, *(("", "") if speed is speeds[0] else ratios(speeds[0], speed)))
        records.save("tokens", workers, {own.name: speed for own, speed in zip(contenders, speeds, strict=True)})
    print()


def pickles(options: argparse.Namespace) -> None:
    """A turn is whole epochs, since pickles are decoded in bursts."""
    quieten()
    describe_machine(["torch", "webdataset"])
    header("Million tokens per second", "Workers", "WebDataset", "Ours", "Ratio", "Per CPU second")
    for name, folder, shards in [
        ("Arrays of a million tokens", built("arrays", token_corpora.write_arrays), SHARDS),
        ("Lists of a million tokens", built("lists", token_corpora.write_lists), LIST_SHARDS),
        ("A list for each document", built("documents", token_corpora.write_documents), LIST_SHARDS),
    ]:
        contenders = [ours_once("Ours", folder), Contender("WebDataset", partial(token_peers.wds, folder), True)]
        written = Contents.written(shards)
        for workers in options.workers:
            own, theirs = measure(contenders, workers, written, turns=min(options.turns, 3), seconds=options.seconds)
            row(name, workers, theirs.wall, own.wall, *ratios(own, theirs))


PARTS = {"files": token_files, "pickles": pickles}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--turns", type=int, default=25, help="counted turns of each one; at most 3 on pickles")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least length of a turn")
    arguments = parser.parse_args()
    for part in arguments.parts:
        isolated(partial(PARTS[part], arguments))  # The pickles' processes are quicker to fork without the peers.
