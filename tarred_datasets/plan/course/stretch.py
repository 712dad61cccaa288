"""Some spots of one source, which can be cut at any weight without reading more than the shard at the cut."""

import zlib
from functools import cached_property
from typing import Protocol

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course.corpus import Corpus, ShardParts
from tarred_datasets.plan.course.gauge import Gauge, Scale
from tarred_datasets.plan.course.places import count_of, distinct, part_of
from tarred_datasets.plan.deal import REPEAT
from tarred_datasets.plan.hashing import Ints

_MANY_LAPS = 64  # No plan depends on it.


class Supply(Protocol):
    """Draws in an order. Its *measure* counts them where batches are by count, and otherwise bounds their weight."""

    @property
    def count(self) -> int:
        """How many draws there are, or about how many where only a replay would tell."""

    @property
    def measure(self) -> int: ...

    def take(self, start: int, stop: int) -> Ints:
        """The draws that begin in this part of the measure. They weigh no more than it does, but for the last."""


class SourceStretch:
    """A supply of the spots that `edges` give."""

    def __init__(self, corpus: Corpus, seed: int | None, edges: Ints, gauge: Gauge) -> None:
        self.corpus = corpus
        self.edges = edges
        self.count = count_of(edges)
        self._seed = seed
        self._gauge = gauge

    @property
    def measure(self) -> int:
        return self.count if self._gauge.setup.by_count else int(self._weight_before[-1])

    def take(self, start: int, stop: int) -> Ints:
        return self.draws(self.draws_before(start), self.draws_before(stop))

    def draws(self, start: int, stop: int) -> Ints:
        """The draws from number `start` to before number `stop`."""
        before, parts = self.count_before, self.shard_parts
        first, end = int(before.searchsorted(start, "right")) - 1, int(before.searchsorted(stop))
        skipped = before[first:end] - parts.starts[first:end]
        starts = np.maximum(before[first:end], start) - skipped
        stops = np.minimum(before[first + 1 : end + 1], stop) - skipped
        occurrences = np.repeat(parts.occurrences[first:end] % REPEAT, stops - starts)
        return self.corpus.rows_in(starts, stops) + occurrences * self._gauge.corpora.rows

    def draws_before(self, measure: int) -> int:
        if self._gauge.setup.by_count:
            return measure
        part = int(self._weight_before.searchsorted(measure, "right")) - 1
        start, inside = int(self.count_before[part]), measure - int(self._weight_before[part])
        if not inside:
            return start
        weights = self._gauge.weights(self.draws(start, int(self.count_before[part + 1])))
        return start + begun_before(weights, inside, int(self._weight_before[part + 1] - self._weight_before[part]))

    @cached_property
    def shard_parts(self) -> ShardParts:
        """Whole shards, and less than whole ones where the spots begin or end within them."""
        size, edges = self.corpus.lap_size, self.edges
        first_lap = int(edges[0]) // size
        laps = self.corpus.laps(self._seed, first_lap, ceil_div(int(edges[-1]), size))
        spot_of_shard = first_lap * size + np.cumsum(laps.stops - laps.starts) - (laps.stops - laps.starts)
        is_inside = (spot_of_shard > edges[0]) & (spot_of_shard < edges[-1])
        cuts = distinct(np.concatenate([edges, spot_of_shard[is_inside]]))
        is_ours = edges.searchsorted(cuts[:-1], "right") % 2 == 1
        spots, counts = cuts[:-1][is_ours], np.diff(cuts)[is_ours]
        turn = spot_of_shard.searchsorted(spots, "right") - 1
        starts = laps.starts[turn] + spots - spot_of_shard[turn]
        return ShardParts(starts, starts + counts, laps.occurrences[turn])

    @cached_property
    def count_before(self) -> Ints:
        """The draws before each of the `shard_parts`, and then all."""
        return np.concatenate([[0], np.cumsum(self.shard_parts.stops - self.shard_parts.starts)])

    def part_weights(self, scale: Scale) -> Ints:
        """A whole shard weighs what the scale says. The rows of any other part are read, and weighed one by one."""
        corpus, (starts, stops, _) = self.corpus, self.shard_parts
        shard = corpus.shard_of(starts)
        weights = scale.weights[shard]
        partial = np.flatnonzero(stops - starts < corpus.shards.bounds[shard + 1] - corpus.shards.bounds[shard])
        if len(partial):
            counts = stops[partial] - starts[partial]
            row_weights = self._gauge.weights(corpus.rows_in(starts[partial], stops[partial]))
            weights[partial] = np.add.reduceat(row_weights, np.cumsum(counts) - counts)
        return weights

    @cached_property
    def _weight_before(self) -> Ints:
        return np.concatenate([[0], np.cumsum(self.part_weights(self._gauge.scale(self.corpus)))])


class LappedStretch(SourceStretch):
    """The same stretch, for a source that it laps too often to list every shard of every lap.

    It is a head, whole laps that all weigh the same, and a tail. Only the parts that are asked for are spelled out.
    """

    @staticmethod
    def suits(corpus: Corpus, edges: Ints) -> bool:
        return corpus.sampled is None and edges[-1] - edges[-2] > _MANY_LAPS * corpus.lap_size

    @property
    def measure(self) -> int:
        head, laps, tail = self._parts
        return head.measure + laps * self._lap_measure + tail.measure

    def draws(self, start: int, stop: int) -> Ints:
        return self._part(start, stop).draws(0, stop - start) if start < stop else np.empty(0, np.int64)

    def draws_before(self, measure: int) -> int:
        head, laps, tail = self._parts
        if measure <= head.measure:
            return head.draws_before(measure)
        lap = min((measure - head.measure) // self._lap_measure, laps)
        start = head.count + lap * self.corpus.lap_size
        part = tail if lap == laps else self._part(start, start + self.corpus.lap_size)
        return start + part.draws_before(measure - head.measure - lap * self._lap_measure)

    @cached_property
    def _parts(self) -> tuple[SourceStretch, int, SourceStretch]:
        size, (start, stop) = self.corpus.lap_size, self.edges[-2:].tolist()
        first_whole, last_lap = start // size + 1, (stop - 1) // size
        head = self._part(0, self.count - (stop - first_whole * size))
        return head, last_lap - first_whole, self._part(self.count - (stop - last_lap * size), self.count)

    @cached_property
    def _lap_measure(self) -> int:
        head = self._parts[0]
        return self._part(head.count, head.count + self.corpus.lap_size).measure

    def _part(self, start: int, stop: int) -> SourceStretch:
        return SourceStretch(self.corpus, self._seed, part_of(self.edges, start, stop), self._gauge)


class Gone:
    """In place of the stretch of a source that was removed. It can be cut only by count, and its draws are below 0."""

    def __init__(self, name: str, edges: Ints) -> None:
        self.edges = edges
        self._draw = gone_draw(name)
        self.count = self.measure = count_of(edges)

    def take(self, start: int, stop: int) -> Ints:
        return np.full(stop - start, self._draw)

    def draws(self, start: int, stop: int) -> Ints:
        return self.take(start, stop)

    def draws_before(self, measure: int) -> int:
        return measure


def gone_draw(name: str) -> int:
    return -1 - zlib.crc32(name.encode(errors="replace"))


def begun_before(weights: Ints, part: int, whole: int) -> int:
    """How many rows begin within the first `part` of `whole`, if their weights are stretched to fill that."""
    before = np.cumsum(weights) - weights
    return int(before.searchsorted(ceil_div(part * int(weights.sum()), whole)))
