"""Unique keys from file IDs that may repeat: `a`, `b`, `a` become `a#0`, `b`, `a#1`."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets.formats.spill import SortedSpill
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.cache import Stored

ALONE = -1

_HELD_BYTES = 32 << 20


class RepeatFinder(SortedSpill):
    """Takes IDs in order. Many wait on disk by their hash, so that equal ones come back together."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__(folder)
        self.mark = "#"  # No ID holds it.
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._count = 0

    def see(self, ids: pa.Array) -> None:
        while pc.any(pc.match_substring(ids, self.mark)).as_py():
            self.mark += "#"
        self._held.append(pa.table({"id": ids, "entry": np.arange(self._count, self._count + len(ids))}))
        self._count += len(ids)
        self._held_bytes += self._held[-1].nbytes
        if self._held_bytes > _HELD_BYTES:
            self._spill()

    def occurrences(self) -> Ints | None:
        """How many equal IDs come before each, or `ALONE`. None if no ID repeats."""
        found = None
        for table in self._suspects():
            encoded = pc.dictionary_encode(table["id"].combine_chunks())
            if len(encoded.dictionary) < len(table):
                found = np.full(self._count, ALONE, np.int32) if found is None else found
                found[table["entry"].to_numpy()] = _occurrences(encoded.indices)
        return found

    def _spill(self) -> None:
        if self._held_bytes:
            table = pa.concat_tables(self._held)
            ids = (own for chunk in table["id"].chunks for own in chunk.to_numpy(zero_copy_only=False))
            self.add(table, np.fromiter(map(hash, ids), np.int64, len(table)))
        self._held, self._held_bytes = [], 0

    def _suspects(self) -> Iterable[pa.Table]:
        """Tables in the order of their entries, such that all equal IDs are in the same one."""
        if not self.size:
            yield from [pa.concat_tables(self._held)] if self._count else []
            return
        self._spill()
        count = self.size // _HELD_BYTES + 1
        for least, stop in itertools.pairwise((at << 64) // count - (1 << 63) for at in range(count + 1)):
            if parts := list(self.between(least, stop - 1)):
                hashes = np.sort(np.concatenate([keys for _, keys in parts]))
                if (hashes[1:] == hashes[:-1]).any():
                    yield pa.concat_tables([table for table, _ in parts]).sort_by("entry")


def _occurrences(indices: pa.Array) -> Ints:
    codes = indices.to_numpy()
    counts, found = np.bincount(codes), np.empty(len(codes), np.int32)
    by_id = pc.sort_indices(indices).to_numpy()  # Stable, and a counting sort where IDs are few.
    found[by_id] = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    found[counts[codes] == 1] = ALONE
    return found


def count_repeats(parts: Iterable[pa.Array]) -> pa.Table:
    """For `Repeats`, from the IDs in any number of parts. It is empty if none repeats."""
    with RepeatFinder() as finder:
        for ids in parts:
            finder.see(ids)
        found = finder.occurrences()
    return pa.table({"occurrence": np.zeros(0, np.int32) if found is None else found}, metadata={"mark": finder.mark})


def key_from(file_id: str, mark: str, occurrence: int) -> str:
    return file_id if occurrence == ALONE else f"{file_id}{mark}{occurrence}"


class Repeats:
    """Which of a list of IDs repeat. An *entry* is a place in that list."""

    def __init__(self, counted: Stored) -> None:
        self._counted = counted
        self._mark: str = counted.table.schema.metadata[b"mark"].decode()
        self._occurrences = counted.table["occurrence"].to_numpy()

    def __reduce__(self) -> tuple[object, ...]:
        return Repeats, (self._counted,)

    def key(self, file_id: str, entry: int) -> str:
        return key_from(file_id, self._mark, self._occurrences.item(entry)) if len(self._occurrences) else file_id

    def entries(self, ids: pa.Array, name: str) -> Ints:
        """The entries with this file ID, or else the one with this key."""
        if len(found := _equal(ids, name)):
            return found
        file_id = name.rpartition(self._mark)[0]
        return np.array([at for at in _equal(ids, file_id).tolist() if self.key(file_id, at) == name], int)


def _equal(ids: pa.Array, name: str) -> Ints:
    return np.flatnonzero(pc.equal(ids, name).to_numpy(zero_copy_only=False))
