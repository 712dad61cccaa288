"""The step count that holds for every epoch, and a deal that meets it. Each rank works both out alone."""

import copy
import functools
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tarred_datasets.arithmetic import ceil_div, equal_part
from tarred_datasets.plan.batches import Batcher
from tarred_datasets.plan.bounds import most_batches, spare_batches
from tarred_datasets.plan.deal import Deal, repeats_notice
from tarred_datasets.plan.hashing import Ints, derive
from tarred_datasets.plan.limits import FULL_BATCH, Costs, Limits
from tarred_datasets.plan.order import Population
from tarred_datasets.plan.pools import in_local_pools
from tarred_datasets.plan.sampling import Sampled
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.strata import stratified
from tarred_datasets.plan.window_size import is_one_small_window, window_rows

# A probe is a trial epoch, planned to see how many steps it needs. Small epochs vary the most and cost the least to
# try, so there are as many probes as fit in this many draws, and at least one. More probes delay the first batch; with
# fewer, more epochs overrun the step count and must fall back on batches that are less fresh.
_PROBED_DRAWS = 200_000
_MOST_PROBES = 6
_MOST_POOLED_PROBES = 200  # These are only sorted, and only where the step count is in doubt.

# One spare step in so many. Fewer spare steps make more epochs overrun. More make batches smaller, since each is
# filled by halving a batch.
_SLACK = 64

_STRATA_STEPS = 90  # Strata change a seed's order, so they must bring the steps down to this percentage.

_JITTERS = (1.0, 0.5, 0.0)  # Tried in turn, since less jitter tends to need fewer steps.
_MOST_REMEMBERED = 4 * _MOST_PROBES  # Room for the probes and the first epochs' tries. No plan depends on it.


class _Shape(NamedTuple):
    """A step count, and the size of the batches if it is uniform. Where `size` is None, the limits decide."""

    steps: int
    size: int | None


class _Bound(NamedTuple):
    """The most that an epoch can weigh, and the steps that a pooled epoch of that weight is allowed."""

    weight: int
    steps: int


class _Latest(NamedTuple):
    """The epoch that was planned last."""

    epoch: int
    salt: int
    deal: Deal


class Planner:
    """Plans the epochs of one population under one set-up, all with the same number of steps.

    Under a padded cap, the steps that an epoch needs depend on its shuffle. So the count is fixed from a few probes.
    An epoch that needs fewer steps halves some batches, and one that needs more is dealt again in a tighter way.
    """

    def __init__(self, population: Population, costs: Costs, setup: Setup) -> None:
        self.population = population
        self.setup = setup
        self.costs = costs
        self.limits = Limits(setup, costs, population.rows)
        self._seed = setup.order_seed
        self._needed: dict[tuple[int, float, bytes], int] = {}
        self._latest: _Latest | None = None

    def under(self, setup: Setup) -> "Planner":
        """A planner of the same data for another set-up."""
        return self if setup == self.setup else type(self)(self.population, self.costs, setup)

    @property
    def steps(self) -> int:
        """The steps of every epoch, for the streams that have the most."""
        return self._shape.steps

    def stream_steps(self, number: int) -> int:
        """The steps of one stream, which fall short of `steps` only where repeats are turned off."""
        if self.setup.equal_steps:
            return self.steps
        return min(self.steps, equal_part(self.population.size, number, self.setup.streams))

    def notices(self) -> dict[str, str]:
        """A warning, by topic, if every epoch has to repeat samples."""
        size = self.population.size
        streams = self.setup.streams
        repeats = self.steps * streams - size
        if repeats <= 0 or not self.setup.equal_steps:
            return {}
        return repeats_notice(f"{size} samples", streams, "each epoch", repeats)

    def order(self, epoch: int, salt: int) -> Ints:
        """The epoch's draws, before they are cut into runs."""
        return self._drawn.draws(self._seed, epoch, salt)

    def epoch(self, epoch: int, salt: int = 0) -> Deal:
        """Plan a whole epoch. `salt` tells apart the ranks under `replicate`."""
        if self._latest is None or (self._latest.epoch, self._latest.salt) != (epoch, salt):
            self._latest = None  # Lets go of one epoch's order before the next is made.
            shape = self._shape
            deal = self._deal(self.order(epoch, salt), derive(self.setup.seed, epoch, salt), shape)
            if shape.size is None:
                deal = self._fit_epoch(deal)
            self._latest = _Latest(epoch, salt, deal)
        return self._latest.deal

    def rest(self, order: Ints, subseed: int) -> Deal:
        """Plan what is left of an epoch, in as few steps as it needs."""
        if self.setup.by_count or len(order) < self.setup.streams:
            return self._deal(order, subseed, self._shape_by_count(len(order)))
        probe = self._probe(order, subseed)
        shape = self._settle(len(order), self._need(probe), lambda: _pooled_steps(probe))
        deal = self._deal(order, subseed, shape)
        if shape.size is None:
            deal = self._first_that_fits(deal, may_reuse_probe=False)
        return deal

    def fitted(self, order: Ints, subseed: int, steps: int, size: int | None, jitter: float = 1.0) -> Deal:
        """Plan an order in a given number of steps. If those are too few, the deal's `needed` says so."""
        deal = replace(self._deal(order, subseed, _Shape(steps, size)), jitter=jitter)
        return deal if size else self._first_that_fits(deal, may_reuse_probe=False)

    @functools.cached_property
    def _drawn(self) -> Population:
        """The population as epochs draw from it: by strata, where epochs would otherwise differ much in weight."""
        if self.setup.by_count or not isinstance(self.population, Sampled):
            return self.population
        by_strata = stratified(self.population, self.limits.weights(slice(None)))
        if by_strata is None or 100 * self._steps_of(by_strata) > _STRATA_STEPS * self._steps_of(self.population):
            return self.population
        return by_strata

    def _steps_of(self, drawn: Population) -> int:
        trial = copy.copy(self)  # Shares the limits and what the probes need.
        trial._drawn = drawn
        return trial.steps

    @functools.cached_property
    def _shape(self) -> _Shape:
        """The shape of every whole epoch."""
        draws = self.population.size
        if self.setup.by_count or draws < self.setup.streams:
            return self._shape_by_count(draws)
        bound = self._bound
        needed = 0
        for probe in self._probes():
            steps = self._need(probe)
            if bound is not None:  # Another epoch may be heavier than this one.
                weight = int(self.limits.weights(probe.order % self.population.rows).sum(dtype=np.int64))
                steps = steps * bound.weight // weight
            needed = max(needed, steps)
        if self.setup.shuffle:
            needed += needed // _SLACK
        if bound is None:  # Every epoch has the same rows, so the last probe pools as any other epoch would.
            return self._settle(draws, needed, lambda: _pooled_steps(probe))
        shape = self._settle(draws, max(needed, bound.steps), lambda: bound.steps)
        if shape.size is not None:
            return shape
        steps = self._enough_steps(shape.steps, bound.weight)
        return self._settle(draws, steps, lambda: steps)

    def _enough_steps(self, steps: int, heaviest: int) -> int:
        """`steps`, or more if the heaviest epoch may not fit into them.

        Enough for every bin to end badly in one epoch would change the length, and with it the order, of many runs in
        which that never happens. So the count stays if many trial epochs fit, and any other would by joining its bins.
        """
        draws, streams = self.population.size, self.setup.streams
        certain = ceil_div(most_batches(heaviest, self.limits, draws), streams)
        if certain <= steps:
            return steps
        if most_batches(heaviest, self.limits.without_groups(), draws) > steps * streams:
            return certain
        return steps if all(_pooled_steps(probe) <= steps for probe in self._probes(_MOST_POOLED_PROBES)) else certain

    @functools.cached_property
    def _bound(self) -> _Bound | None:
        """None if every epoch holds the same rows."""
        heaviest = self._drawn.heaviest(self._seed, self.limits.weights(slice(None)))
        if heaviest is None:
            return None
        batches = ceil_div(heaviest, FULL_BATCH) + spare_batches(self.limits, self.population.size)
        return _Bound(heaviest, ceil_div(batches, self.setup.streams))

    def _shape_by_count(self, draws: int) -> _Shape:
        """Batches of `batch_size` where that is the only cap. Under any other, of one draw, which always fits."""
        size = self.setup.batch_size if self.setup.by_count and self.setup.batch_size else 1
        return _Shape(self.setup.steps_for(draws, size), size)

    def _settle(self, draws: int, needed: int, pooled_steps: Callable[[], int]) -> _Shape:
        """Take `needed` steps if every stream has a draw for each, and otherwise avoid repeats if that can be done.

        10 draws give 4 streams at most 2 steps without repeats. If 3 are needed but pooling gets by with 2, there are
        2. If not, every draw is a batch of its own. `pooled_steps` may sort a whole epoch, so it is called only then.
        """
        most = draws // self.setup.streams
        if needed <= most:
            return _Shape(needed, None)
        if pooled_steps() <= most:
            return _Shape(most, None)
        return self._shape_by_count(draws)

    def _fit_epoch(self, deal: Deal) -> Deal:
        """A whole epoch within its steps. If nothing else fits, which is very rare, a batch may span two bins."""
        attempt = self._first_that_fits(deal, may_reuse_probe=True)
        if not attempt.pooled or attempt.needed <= deal.steps:
            return attempt
        return self._pooled(replace(deal, batcher=replace(deal.batcher, limits=self.limits.without_groups())))

    def _first_that_fits(self, deal: Deal, may_reuse_probe: bool) -> Deal:
        """The deal, or else the first fallback that needs no more than its steps. Each gives up more than the last."""
        has_jitter = self.setup.shuffle and self.setup.bucketing
        for jitter in _JITTERS[_JITTERS.index(deal.jitter) :] if has_jitter else [deal.jitter]:
            attempt = replace(deal, jitter=jitter)
            if self._need(attempt) <= deal.steps:
                return attempt
        if may_reuse_probe and self._bound is None:
            # The first probe has the same rows and went into the step count. Its batches get this epoch's step order.
            attempt = replace(next(self._probes()), steps=deal.steps, step_subseed=deal.step_subseed)
            if self._need(attempt) <= deal.steps:
                return attempt
        return self._pooled(deal)

    def _pooled(self, deal: Deal) -> Deal:
        """The last resort."""
        if is_one_small_window(self.population, len(deal.order)):
            return replace(deal, pooled=True)
        return in_local_pools(deal)

    def _probes(self, most: int = _MOST_PROBES) -> Iterator[Deal]:
        """The first epochs, as probes. One is enough if all are alike."""
        epochs_differ = self.setup.shuffle or self._bound is not None
        affordable = max(_PROBED_DRAWS // self.population.size, 1)
        count = min(affordable, most) if epochs_differ else 1
        for epoch in range(count):
            yield self._probe(self.order(epoch, 0), derive(self.setup.seed, epoch, 0))

    def _probe(self, order: Ints, subseed: int) -> Deal:
        """A deal that is only asked what it needs. Its one step keeps any run from being empty."""
        return self._deal(order, subseed, _Shape(steps=1, size=None))

    def _need(self, deal: Deal) -> int:
        """`deal.needed`, remembered so that the first epochs do not repeat the probes' work."""
        if len(self._needed) > _MOST_REMEMBERED:
            self._needed.clear()
        fingerprint = (derive(deal.subseed, zlib.crc32(deal.order.data)), deal.jitter, deal.cuts.tobytes())
        if fingerprint not in self._needed:
            self._needed[fingerprint] = deal.needed
        return self._needed[fingerprint]

    def _deal(self, order: Ints, subseed: int, shape: _Shape) -> Deal:
        setup, population = self.setup, self.population
        run_length = len(order) / setup.streams
        windows = max(1, round(run_length / window_rows(population, setup.window, setup.bucketing)))
        batcher = Batcher(setup, self.limits, population.rows, windows, shape.size, population.source_ends)
        return Deal(batcher, order, subseed, step_subseed=subseed, steps=shape.steps)


def _pooled_steps(deal: Deal) -> int:
    """The fewest steps that any batching of the deal's draws needs."""
    return replace(deal, pooled=True).needed
