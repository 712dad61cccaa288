"""Counts of costs on the grid of `plan.histogram`, taken in a stream, for parts of the data such as shards."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.histogram import Histogram, cells_of, tops_of
from tarred_datasets.storage.blocks import as_numpy
from tarred_datasets.storage.cache import Stored

_BATCH = 1 << 17  # Values that are counted in one go.
_UNITS = 1 << 20  # Costs are summed as whole numbers of so many to 1, so that their order does not matter.


class Costs(NamedTuple):
    """`counts[i]` rows cost `values[i]`; one each by default."""

    values: Floats
    counts: Ints | None = None


class Tally:
    """Part i has `rows[i]` rows. `unknown[i]` of them cost NaN or less than 0; the others, `least` to `most`."""

    def __init__(self, stored: Stored) -> None:
        """`stored` is from `count_costs`, and may have further columns."""
        self.stored = stored
        self._cells, self.least, self.most = json.loads(stored.table.schema.metadata[b"tally"])
        self.rows, self.unknown = self.column("rows"), self.column("unknown")

    def __reduce__(self) -> tuple[Any, ...]:
        return Tally, (self.stored,)

    def column(self, name: str) -> Ints:
        return as_numpy(self.stored.table[name])

    def histogram(self, firsts: Ints | None = None, stops: Ints | None = None) -> Histogram:
        """Of shards that are the parts from `firsts[i]` up to `stops[i]`, by default one part each."""
        cells, totals = np.array(self._cells), self.column("total")
        counts = as_numpy(self.stored.table["counts"].chunk(0).flatten()).reshape(len(totals), -1)
        if firsts is None or stops is None or (np.array_equal(firsts, range(len(totals))) and (stops > firsts).all()):
            return Histogram(tops_of(cells), counts, math.fsum(totals) / _UNITS)
        before = np.concatenate([[0], np.cumsum(self.rows)])
        joined = np.zeros((len(firsts), len(cells)), np.min_scalar_type((before[stops] - before[firsts]).max()))
        joined_totals = np.zeros(len(firsts))
        for step in range((stops - firsts).max()):
            longer = np.flatnonzero(firsts + step < stops)
            joined[longer] += counts[firsts[longer] + step].astype(joined.dtype)
            joined_totals[longer] += totals[firsts[longer] + step]
        used = joined.any(axis=0)
        joined = joined.compress(used, axis=1).astype(np.min_scalar_type(joined.max()), copy=False)
        return Histogram(tops_of(cells[used]), joined, math.fsum(joined_totals) / _UNITS)


class _Counted(NamedTuple):
    cells: Ints
    counts: Ints
    rows: Ints
    unknown: Ints
    total: Floats
    least: float
    most: float


def count_costs(parts: Iterable[Costs]) -> pa.Table:
    """For `Tally`: a row for each part."""
    batches = list(map(_count, _batches(parts)))
    table = {name: np.concatenate([getattr(own, name) for own in batches]) for name in ("rows", "unknown", "total")}
    cells = np.unique(np.concatenate([own.cells for own in batches]))
    facts = [cells.tolist(), min(own.least for own in batches), max(own.most for own in batches)]
    dtype = np.result_type(*{own.counts.dtype for own in batches})
    counts = np.zeros((len(table["rows"]), max(len(cells), 1)), dtype)
    stop = len(counts)
    while batches:  # Each is freed as its place is filled.
        own = batches.pop()
        counts[stop - len(own.rows) : stop, cells.searchsorted(own.cells)] = own.counts
        stop -= len(own.rows)
    lists = pa.FixedSizeListArray.from_arrays(counts.ravel(), counts.shape[1])
    return pa.table(table | {"counts": lists}, metadata={"tally": json.dumps(facts)})


def _batches(parts: Iterable[Costs]) -> Iterator[list[Costs]]:
    batch: list[Costs] = []
    size = 0
    for part in parts:
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(part)
        size += len(part.values) + 32  # Each takes a row of counts too.
    yield batch


def _count(batch: list[Costs]) -> _Counted:
    values = np.concatenate([part.values for part in batch], dtype=float)
    weights = np.concatenate([np.ones(len(own)) if counts is None else counts for own, counts in batch], dtype=float)
    owner = np.repeat(np.arange(len(batch)), [len(part.values) for part in batch])
    rows = np.bincount(owner, weights, len(batch)).astype(np.int64)
    if not (known := (values >= 0) & (weights > 0)).all():
        values, weights, owner = values[known], weights[known], owner[known]
    cells = cells_of(values)
    is_used = np.bincount(cells) > 0
    width = int(is_used.sum())
    counts = np.bincount(owner * width + (np.cumsum(is_used) - 1)[cells], weights, len(batch) * width)
    counts = counts.reshape(len(batch), width).astype(np.min_scalar_type(int(counts.max(initial=0))))
    total = np.bincount(owner, np.rint(values * _UNITS) * weights, len(batch)).astype(float)
    unknown = rows - counts.sum(axis=1, dtype=np.int64)
    least, most = float(values.min(initial=math.inf)), float(values.max(initial=0))
    return _Counted(np.flatnonzero(is_used), counts, rows, unknown, total, least, most)
