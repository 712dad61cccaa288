"""The step count that holds for every epoch, and a deal that meets it. Each rank works both out alone."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tarred_datasets.plan.batches import Batcher
from tarred_datasets.plan.deal import Deal
from tarred_datasets.plan.hashing import Ints, derive
from tarred_datasets.plan.limits import FULL_BATCH, Costs, Limits
from tarred_datasets.plan.order import Population
from tarred_datasets.plan.setup import Setup

VERSION = 1
"""Stored states name steps of a plan, so any change to the plans that this package makes needs a new version."""

_LEAST_WINDOW_SHARDS, _MOST_WINDOW_SHARDS = 8, 128
_WINDOW_ROWS, _BUCKETING_WINDOW_ROWS = 2048, 16384
_PROBED_ROWS, _MOST_PROBES = 200_000, 6  # Small epochs vary the most and cost the least to try.
_SLACK = 64  # One spare step in so many. Spare steps halve the most padded batches.


def window_rows(population: Population, least: int, bucketing: bool) -> int:
    """About how many draws are shuffled, and sorted, together."""
    per_shard = -(-population.rows // population.shards)
    wanted = max(least, _BUCKETING_WINDOW_ROWS if bucketing else _WINDOW_ROWS)
    return min(max(wanted, _LEAST_WINDOW_SHARDS * per_shard), _MOST_WINDOW_SHARDS * per_shard)


class Planner:
    def __init__(self, population: Population, costs: Costs, setup: Setup) -> None:
        self.population = population
        self.setup = setup
        self.costs = costs
        self.limits = Limits(setup, costs, population.rows)
        self._seed = setup.seed if setup.shuffle else None
        self._needed: dict[tuple[int, float, bytes], int] = {}
        self._latest: tuple[tuple[int, int], Deal] | None = None

    def under(self, setup: Setup) -> "Planner":
        """A planner of the same data for another set-up."""
        return self if setup == self.setup else Planner(self.population, self.costs, setup)

    @property
    def steps(self) -> int:
        """The steps of every epoch, for the streams that have the most."""
        return self._shape[0]

    def stream_steps(self, number: int) -> int:
        """The steps of one stream, which fall short of `steps` only where repeats are turned off."""
        rows, extra = divmod(self.population.size, self.setup.streams)
        return self.steps if self.setup.equal_steps else min(self.steps, rows + (number < extra))

    def notices(self) -> dict[str, str]:
        """A warning, by topic, if every epoch has to repeat samples."""
        size, streams = self.population.size, self.setup.streams
        repeats = self.steps * streams - size
        if repeats <= 0 or not self.setup.equal_steps:
            return {}
        return {
            f"repeats {streams}": f"{size} samples cannot give {streams} ranks the same number of steps, so each epoch "
            f"repeats {repeats} of them. A Loader avoids that with larger batches, drop_last or equal_steps=False."
        }

    def order(self, epoch: int, salt: int) -> Ints:
        return self.population.draws(self._seed, epoch, salt)

    def epoch(self, epoch: int, salt: int = 0) -> Deal:
        """Plan a whole epoch. `salt` tells apart the ranks under `replicate`."""
        if self._latest is None or self._latest[0] != (epoch, salt):
            self._latest = None
            steps, size = self._shape
            deal = self._deal(self.order(epoch, salt), derive(self.setup.seed, epoch, salt), steps, size)
            self._latest = (epoch, salt), deal if size else self._first_that_fits(deal, self._references(deal))
        return self._latest[1]

    def rest(self, order: Ints, key: int) -> Deal:
        """Plan what is left of an epoch, in as few steps as it needs."""
        if self.setup.by_count or len(order) < self.setup.streams:
            return self._deal(order, key, *self._by_count(len(order)))
        probe = self._deal(order, key)
        steps, size = self._settle(probe, self._need(probe), self._fewest)
        deal = self._deal(order, key, steps, size)
        return deal if size else self._first_that_fits(deal, iter(()))

    @functools.cached_property
    def _shape(self) -> tuple[int, int | None]:
        """The step count, and the size of the batches if it is uniform."""
        if self.setup.by_count or self.population.size < self.setup.streams:
            return self._by_count(self.population.size)
        needed, bound = 0, self._bound
        for probe in self._probes():
            steps = self._need(probe)
            if bound is not None:  # Another epoch may be heavier than this one.
                weight = int(self.limits.weights(probe.order % self.population.rows).sum(dtype=np.int64))
                steps = steps * bound[0] // weight
            needed = max(needed, steps)
        needed += needed // _SLACK if self.setup.shuffle else 0
        if bound is None:
            return self._settle(probe, needed, self._fewest)
        return self._settle(probe, max(needed, bound[1]), lambda _: bound[1])

    @functools.cached_property
    def _bound(self) -> tuple[int, int] | None:
        """Where epochs differ in their rows: the heaviest one's weight, and steps that are enough for any, pooled."""
        heaviest = self.population.heaviest(self._seed, self.limits.weights(slice(None)))
        if heaviest is None:
            return None
        # Sorted by limit, a full batch weighs at least its own limit over the next one's. Over a group those
        # shortfalls add up to less than ln(largest limit / smallest), and its last batch may be nearly empty.
        limit, group = np.minimum(self.limits.limit, self.population.size), self.limits.group
        parts = [limit] if group is None else [limit[group == number] for number in np.unique(group)]
        spare = sum(1 + 7 * (-(-int(part.max()) // int(part.min())) - 1).bit_length() // 10 for part in parts)
        return heaviest, -(-(-(-heaviest // FULL_BATCH) + spare) // self.setup.streams)

    def _by_count(self, count: int) -> tuple[int, int | None]:
        size = self.setup.batch_size if self.setup.by_count and self.setup.batch_size else 1
        per_step = size * self.setup.streams
        return count // per_step if self.setup.drop_last else -(-count // per_step), size

    def _settle(self, probe: Deal, needed: int, fewest: Callable[[Deal], int]) -> tuple[int, int | None]:
        """Take `needed` steps if every stream has a row for each; else avoid repeats in any way that there is."""
        most = len(probe.order) // self.setup.streams
        if needed <= most or fewest(probe) <= most:
            return min(needed, most), None
        return self._by_count(len(probe.order))

    def _fewest(self, deal: Deal) -> int:
        return replace(deal, pooled=True).needed

    def _first_that_fits(self, deal: Deal, references: Iterator[Deal]) -> Deal:
        jitters = (1.0, 0.5, 0.0) if self.setup.shuffle and self.setup.bucketing else (1.0,)
        for attempt in itertools.chain((replace(deal, jitter=jitter) for jitter in jitters), references):
            if self._need(attempt) <= deal.steps:
                return attempt
        return replace(deal, pooled=True)

    def _references(self, deal: Deal) -> Iterator[Deal]:
        """The batches that the step count came from, in this epoch's step order."""
        if self._bound is None:
            yield replace(next(self._probes()), steps=deal.steps, step_key=deal.step_key)

    def _probes(self) -> Iterator[Deal]:
        varies = self.setup.shuffle or self._bound is not None
        for epoch in range(min(max(_PROBED_ROWS // self.population.size, 1), _MOST_PROBES) if varies else 1):
            yield self._deal(self.order(epoch, 0), derive(self.setup.seed, epoch, 0))

    def _need(self, deal: Deal) -> int:
        """`deal.needed`, remembered so that the first epochs do not repeat the probes' work."""
        if len(self._needed) > 4 * _MOST_PROBES:
            self._needed.clear()
        name = (derive(deal.key, zlib.crc32(deal.order.data)), deal.jitter, deal.cuts.tobytes())
        return self._needed.get(name) or self._needed.setdefault(name, deal.needed)

    def _deal(self, order: Ints, key: int, steps: int = 1, size: int | None = None) -> Deal:
        setup, population = self.setup, self.population
        window = window_rows(population, setup.window, setup.bucketing)
        windows = max(1, round(len(order) / setup.streams / window))
        return Deal(
            Batcher(setup, self.limits, population.rows, windows, size, population.turns), order, key, key, steps
        )
