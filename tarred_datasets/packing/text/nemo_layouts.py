"""Token sequences to tars in NeMo 1's layouts.

What goes into a tar there depends on all the tokens before it, so one process writes them all, from start to end.
"""

import contextlib
import itertools
import json
import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.catalogs.tokens.metadata import METADATA
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import ConfigError
from tarred_datasets.formats import stored_index
from tarred_datasets.packing import claims
from tarred_datasets.packing.output import TarWriter, npy_bytes
from tarred_datasets.packing.text.chunks import CHUNK_TOKENS, ChunkMaker, nothing_left
from tarred_datasets.packing.text.entries import by_weight
from tarred_datasets.packing.text.survey import SurveyedSide
from tarred_datasets.plan.hashing import derive, permutation
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.storage.writing import Folder

Row = Sequence[Array]
"""The IDs of a text, or of each side of a pair."""

Written = tuple[list[str], dict[str, Any]]
"""Tars, and their metadata."""

_FRAGMENT_TOKENS = 1 << 23  # What is sorted at once for NeMo's batches.
_MULTIPLE = 8


@dataclass(frozen=True)
class NemoLayout:
    """`metadata` is that file's name. `write_rows` takes the rows, and each side's padding."""

    folder: Folder
    metadata: str
    write_rows: Callable[[Iterable[Row], Sequence[int]], Written]

    @classmethod
    def of_batches(cls, folder: Folder, sides: Sequence[str], tokens: int, per_tar: int) -> "NemoLayout":
        _check_free(folder)
        tokens = arguments.whole("tokens_in_batch", tokens, 1)
        per_tar = arguments.whole("num_batches_per_tarfile", per_tar, 1)

        def write_rows(rows: Iterable[Row], pads: Sequence[int]) -> Written:
            if min(pads) < 0:
                raise ConfigError(
                    "NeMo's batches need a tokenizer with a padding token. Train one, or use the default layout."
                )
            return _write_batches(rows, dict(zip(sides, pads, strict=True)), folder, tokens, per_tar)

        return cls(folder, f"metadata.tokens.{tokens}.json" if len(sides) == 2 else METADATA, write_rows)

    @classmethod
    def of_chunks(cls, folder: Folder, lines: int, shards: int) -> "NemoLayout":
        _check_free(folder)
        lines, shards = arguments.whole("chunk_size", lines, 1), arguments.whole("num_shards", shards, 1)
        return cls(folder, METADATA, lambda rows, _: _write_chunks(rows, folder, lines, shards))

    def write(
        self, sides: Sequence[SurveyedSide], maker: ChunkMaker, files: Mapping[str, bytes], progress: bool
    ) -> tuple[list[str], dict[str, int]]:
        """Return the tars, and what is left out. No run carries on from a killed one, so none takes over either."""
        total, dropped = len(sides[0]), Counter[str]()
        pads = [-1 if encoder is None else encoder.pad_id for encoder in maker.encoders]
        with claims.claimed(self.folder, None) as claim, progress_bar("Packing", total, progress) as advance:
            _check_free(self.folder)
            claim.folder.remove_all_partials(stored_index.FOLDER)
            paths, facts = self.write_rows(_rows(sides, maker, dropped, advance), pads)
            if not paths:
                raise nothing_left(total, dropped)
            facts |= {"tar_files": paths, "filtered": dropped}
            # The metadata is last, so that it marks a finished dataset.
            for name, content in {**files, self.metadata: json.dumps(facts, indent=1).encode()}.items():
                claim.folder.write(name, content)
        return paths, dict(dropped)


def _check_free(folder: Folder) -> None:
    if not folder.is_local:
        raise ConfigError(f"{folder} is not a local folder. Write to one, and upload that.")
    if folder.matches("metadata*.json"):
        raise ConfigError(f"{folder} already holds a dataset. Choose another folder, or remove it first.")


def _rows(
    sides: Sequence[SurveyedSide], maker: ChunkMaker, dropped: Counter[str], advance: Callable[[int], None]
) -> Iterator[Row]:
    for chunk in maker.chunks([side.passages(0, len(side)) for side in sides], CHUNK_TOKENS):
        tokens, borders, mask = chunk.sequences
        if mask is not None or chunk.faults:
            raise ConfigError("NeMo's layout has no masks, so it cannot hold conversations or labels. Use the default.")
        sequences = [tokens[start:stop] for start, stop in itertools.pairwise(borders.tolist())]
        yield from zip(*(sequences[side :: len(sides)] for side in range(len(sides))), strict=True)
        dropped.update(chunk.dropped)
        advance(chunk.entries)


def _write_batches(rows: Iterable[Row], pads: dict[str, int], folder: Folder, tokens: int, per_tar: int) -> Written:
    """Pickled batches of similar lengths: translation pairs, or with one entry in `pads`, sentences."""
    pairs, paths, count = len(pads) == 2, [], itertools.count()

    def members() -> Iterator[tuple[str, Member]]:
        for fragment, own in enumerate(by_weight(rows, _FRAGMENT_TOKENS, lambda row: 1 + sum(map(len, row)))):
            batches = list(_batches(own, tokens))
            for number, at in enumerate(permutation(derive(fragment), len(batches))):
                batch = {
                    side: _matrix([row[n] for row in batches[at]], pad) for n, (side, pad) in enumerate(pads.items())
                }
                total = next(count)
                name = f"fragment-{fragment}-batch-{number}.pkl" if pairs else f"parallel-batch-{total}.pkl"
                yield name, Member.of_bytes(pickle.dumps(batch, 4), name)

    for number, group in enumerate(_groups(members(), per_tar), 0 if pairs else 1):
        tar = f"parallel{'.' if pairs else '-'}batches.tokens.{tokens}.{number}.tar"
        with TarWriter.to(folder, tar) as writer:
            for name, member in group:
                writer.add(name, member)
        paths.append(folder / tar)
    return paths, {"num_batches": next(count)}


def _write_chunks(rows: Iterable[Row], folder: Folder, lines: int, shards: int) -> Written:
    """int64 vectors of so many lines, dealt to the tars in turn."""
    counts, writers = {}, []
    with contextlib.ExitStack() as stack:
        for number, chunk in enumerate(_groups(rows, lines)):
            if number < shards:
                writers.append(stack.enter_context(TarWriter.to(folder, f"text_{number}.tar")))
            tokens, name = np.concatenate([row[0] for row in chunk], dtype=np.int64), f"chunk_{number}.npy"
            writers[number % shards].add(name, Member.of_bytes(npy_bytes(tokens), name))
            counts[number] = len(tokens)
    paths = [folder / f"text_{number}.tar" for number in range(len(writers))]
    return paths, {"num_chunks": len(counts), "num_text": sum(counts.values()), "shard_count": counts}


def _batches(rows: list[Row], tokens: int) -> Iterator[list[Row]]:
    """The most rows whose padded sides together fit `tokens`, cut back to a multiple of eight."""
    rows, start = sorted(rows, key=lambda row: tuple(map(len, row))), 0
    lengths = np.array([list(map(len, row)) for row in rows])
    while start < len(rows):
        widths = np.maximum.accumulate(lengths[start : start + tokens // lengths[start].sum() + 1]).sum(axis=1)
        size = max(int(np.count_nonzero(widths * np.arange(1, len(widths) + 1) <= tokens)), 1)
        if size > _MULTIPLE and start + size < len(rows):
            size -= size % _MULTIPLE
        yield rows[start : start + size]
        start += size


def _matrix(sequences: list[Array], pad: int) -> Array:
    lengths = np.array(list(map(len, sequences)))
    matrix = np.full((len(sequences), lengths.max()), pad, np.int64)
    matrix[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    return matrix


def _groups(items: Iterable[Any], size: int) -> Iterator[Iterator[Any]]:
    """Runs of `size` items, each of which must be used up before the next. The last may be short."""
    stream = iter(items)
    return (itertools.chain([first], itertools.islice(stream, size - 1)) for first in stream)
