"""The costs of a pass's sources as a course asks for them: some rows at a time, and summed up by shard."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.engine.costs import ShardCost
from tarred_datasets.engine.reading.sources import Sources, grouped
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.histogram import Histogram
from tarred_datasets.plan.limits import SOURCE_NUMBER
from tarred_datasets.plan.state import checksum


class SourceCosts:
    """With `by_summaries`, the default for large data, no whole column is made where a dataset can avoid it."""

    def __init__(self, sources: Sources, by_summaries: bool | None = None) -> None:
        self._sources = sources
        self.by_summaries = sources.rows >= sizes.LARGE if by_summaries is None else by_summaries
        self._by_shard: dict[tuple[str, int], ShardCost | None] = {}
        self._histograms: dict[tuple[str, int], Histogram] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceCosts, (self._sources, self.by_summaries)

    def costs_at(self, name: str, rows: Ints) -> Floats:
        source = self._sources.numbers(rows)
        if name == SOURCE_NUMBER:
            return source.astype(np.float32)
        costs = np.empty(len(rows))
        for number, places in grouped(source):
            costs[places] = self._of_source(name, number, rows[places] - self._sources.starts[number])
        return costs

    def histogram(self, name: str, source: int) -> Histogram:
        if (by_shard := self._shard_cost(name, source, wanted=True)) is not None:
            return by_shard.histogram
        if (name, source) not in self._histograms:
            costs, shards = self._sources.cost_of(name, source), self._sources.sources[source].shards()
            in_shard_order = costs if shards.by_shard is None else costs[shards.by_shard]
            self._histograms[name, source] = Histogram.of(in_shard_order, shards.bounds)
        return self._histograms[name, source]

    def mean(self, name: str, source: int) -> float:
        if (by_shard := self._shard_cost(name, source)) is not None:
            return by_shard.histogram.total / self._sources.sources[source].size
        return float(self._sources.cost_of(name, source).mean())

    def checksum(self, name: str, source: int) -> int:
        """It is the same with and without `by_summaries`."""
        if (by_shard := self._shard_cost(name, source, wanted=True)) is None:
            return checksum(self._sources.cost_of(name, source))
        histogram = by_shard.histogram
        # Each shard's sum tells as much as its counts would, whatever type those have, and is far less to hash.
        cells = np.arange(1, len(histogram.tops) + 1)
        sums = np.einsum("ij,j->i", histogram.counts, cells, dtype=np.int64, casting="unsafe")
        return zlib.crc32(sums.astype("<i8").data, checksum(histogram.tops))

    def remembered(self, source: int, costs: list[str], key: object, build: Callable[[], Ints]) -> Ints:
        own = self._sources.sources[source]
        if own.chosen is not None:
            return build()
        known_by = [key, [self.checksum(name, source) for name in costs], checksum(own.shards().bounds.astype(float))]
        stored = own.dataset.rows.derive("weights", known_by, lambda: pa.table({"weights": build()}))
        return np.array(stored.table["weights"])

    def _shard_cost(self, name: str, source: int, wanted: bool = False) -> ShardCost | None:
        own = self._sources.sources[source]
        if own.chosen is not None or not (wanted or self.by_summaries):
            return None
        if (name, source) not in self._by_shard:
            self._by_shard[name, source] = own.dataset._cost_by_shard(name)
        return self._by_shard[name, source]

    def _of_source(self, name: str, source: int, rows: Ints) -> Floats:
        if (by_shard := self._shard_cost(name, source)) is None:
            return self._sources.cost_of(name, source)[rows]
        costs, bounds = np.empty(len(rows)), self._sources.sources[source].dataset.rows.shard_bounds
        for shard, places in grouped(np.searchsorted(bounds, rows, side="right") - 1):
            costs[places] = by_shard.of_shard(shard)[rows[places] - bounds[shard]]
        return costs
