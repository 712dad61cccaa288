"""Sharing out one order of draws: a contiguous run for each stream, and the same number of steps in each."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tarred_datasets.plan.batches import Batcher, Batches
from tarred_datasets.plan.hashing import Ints, Use, derive, permutation
from tarred_datasets.plan.limits import cut

REPEAT = 1 << 30
"""An occurrence from here up marks a draw that is there only to fill a step."""

_CHUNK = 1 << 16


@dataclass(frozen=True)
class Deal:
    """A plan for all streams, of which each is worked out only when it is asked for.

    `key` decides who shares a batch, and `step_key` the order of the batches.
    """

    batcher: Batcher
    order: Ints
    key: int
    step_key: int
    steps: int
    jitter: float = 1.0
    pooled: bool = False

    def stream(self, number: int) -> Batches:
        batcher, setup = self.batcher, self.batcher.setup
        length = batcher.limits.length if setup.bucketing else None
        if self.pooled:
            batches = self._pool.split(self.steps * setup.streams, length)
            batches = batches.take(np.arange(number, len(batches), setup.streams))
            batcher, edges = replace(batcher, windows=1), np.zeros(1, int)
        else:
            batches, edges = self._form(number)
            batches = batches.split(self.steps, length)
        batches = batcher.schedule(batches, edges, derive(self.step_key, number), self.step_key)
        if setup.source_order and len(batches):
            batches = self._source_by_source(batches, number)
        if setup.costliest_first and len(batches):
            batches = self._costliest_first(batches)
        if setup.equal_steps and (lacking := self.steps - len(batches)):
            rows = np.resize(batches.draws if len(batches) else np.roll(self.order, -number), lacking) % batcher.rows
            repeats = rows.astype(np.int64) + (REPEAT + number + setup.streams * np.arange(lacking)) * batcher.rows
            batches = Batches.of(np.append(batches.draws, repeats), np.append(batches.sizes, np.ones(lacking, int)))
        return batches

    def drops(self, number: int) -> int:
        """The draws of a stream's run that `drop_last` leaves out."""
        size = self.batcher.size
        return max(int(self.cuts[number + 1] - self.cuts[number]) - self.steps * size, 0) if size else 0

    @cached_property
    def needed(self) -> int:
        """The steps that the fullest stream needs. The deal is valid if `steps` is no less."""
        streams = self.batcher.setup.streams
        if self.pooled:
            return -(-len(self._pool) // streams)
        return max(len(self._form(number)[0]) for number in range(streams))

    @cached_property
    def cuts(self) -> Ints:
        """Where each stream's run starts: at equal counts, or at equal weights with a row for every step."""
        count, streams = len(self.order), self.batcher.setup.streams
        numbers = np.arange(streams + 1)
        if self.batcher.size or streams == 1:
            return numbers * (count // streams) + np.minimum(numbers, count % streams)
        chunks = [self.order[start : start + _CHUNK] for start in range(0, count, _CHUNK)]
        totals = np.cumsum([0, *(self._weights(chunk).sum(dtype=np.int64) for chunk in chunks)])
        targets = np.array([int(totals[-1]) * number // streams for number in range(streams)])
        holder = np.searchsorted(totals, targets, side="right") - 1
        cuts = np.full(streams + 1, count)
        for chunk in np.unique(holder).tolist():
            weights, inside = self._weights(chunks[chunk]), np.flatnonzero(holder == chunk)
            middles = totals[chunk] + np.cumsum(weights, dtype=np.int64) - weights // 2
            cuts[inside] = chunk * _CHUNK + np.searchsorted(middles, targets[inside])
        least = numbers * self.steps
        spaced: Ints = np.minimum(np.maximum.accumulate(cuts - least), count - least[-1]) + least
        return spaced

    @cached_property
    def _pool(self) -> Batches:
        """The whole order sorted by limit: the fewest batches possible, at the price of locality."""
        limits, draws = self.batcher.limits, self.order
        if self.batcher.setup.shuffle:
            draws = draws[permutation(derive(self.key, Use.WINDOW), len(draws))]
        rows = draws % self.batcher.rows
        group = np.zeros(len(rows), np.int16) if limits.group is None else limits.group[rows]
        order = np.lexsort((-limits.length[rows], limits.limit[rows], group))
        return Batches.of(draws[order], cut(limits.limit[rows[order]], group[order]))

    def _weights(self, draws: Ints) -> Ints:
        return self.batcher.limits.weights(draws % self.batcher.rows)

    def _form(self, number: int) -> tuple[Batches, Ints]:
        run, key = self.order[self.cuts[number] : self.cuts[number + 1]], derive(self.key, number)
        if spare := self.drops(number):
            shuffle = self.batcher.setup.shuffle
            run = np.delete(run, permutation(derive(key, Use.DROPS), len(run))[:spare]) if shuffle else run[:-spare]
        return self.batcher.form(run, key, self.jitter)

    def _source_by_source(self, batches: Batches, number: int) -> Batches:
        setup, group = self.batcher.setup, self.batcher.limits.group
        assert group is not None
        turn: Ints = np.arange(len(setup.source_batch_size))
        if setup.source_order != "fixed_order":
            own = number * (setup.source_order == "fully_randomized")
            turn = permutation(derive(self.step_key, Use.SOURCE, own), len(turn))
        return batches.take(np.argsort(turn[group[batches.draws[batches.bounds[:-1]] % len(group)]], kind="stable"))

    def _costliest_first(self, batches: Batches) -> Batches:
        longest = batches.longest(self.batcher.limits.length)
        if quadratic := self.batcher.setup.quadratic_duration:
            longest = longest + longest * longest / quadratic
        first = int(np.argmax(longest * batches.sizes))
        return batches.take(np.concatenate([[first], np.delete(np.arange(len(batches)), first)]))
