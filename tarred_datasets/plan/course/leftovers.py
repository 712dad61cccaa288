"""What an interrupted leg left, as a supply for the next one."""

import functools
import itertools

import numpy as np

from tarred_datasets.plan.course.gauge import Gauge, caps_of
from tarred_datasets.plan.course.leg import Scrap
from tarred_datasets.plan.course.places import NO_SPOTS
from tarred_datasets.plan.course.shared_leg import SharedLeg
from tarred_datasets.plan.course.stretch import begun_before, gone_draw
from tarred_datasets.plan.course.windowed_leg import WindowedLeg
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.limits import FULL_BATCH

_REMEMBERED_WINDOWS = 4  # A new window is made of a few old ones, and shares the last with the next.


class Leftovers:
    """The old windows are its units, and only a window's new owners replay it.

    That needs each unit's measure beforehand. Under the same caps it follows from the steps that the unit had left, as
    it does from one batch size to another. After any other change, every rank has to replay every unit once.
    """

    def __init__(self, scrap: Scrap, old: SharedLeg | WindowedLeg, gauge: Gauge) -> None:
        self._scrap = scrap
        self._old = old
        self._gauge = gauge
        leg = scrap.leg
        self._units = list(itertools.product(range(leg.setup.streams), scrap.rounds)) if leg.rounds else [(0, 0)]
        self._draws_of = functools.lru_cache(_REMEMBERED_WINDOWS)(self._replay)

    @property
    def count(self) -> int:
        return self._sizes[0]

    @property
    def measure(self) -> int:
        return int(self._sizes[1][-1])

    def take(self, start: int, stop: int) -> Ints:
        before, taken = self._sizes[1], [NO_SPOTS]
        for unit in range(int(before.searchsorted(start, "right")) - 1, int(before.searchsorted(stop))):
            if (whole := int(before[unit + 1] - before[unit])) == 0:
                continue
            draws, first = self._draws_of(unit), int(before[unit])
            parts = max(start - first, 0), min(stop - first, whole)
            if not self._gauge.setup.by_count:
                weights = self._gauge.weights(draws)
                parts = begun_before(weights, parts[0], whole), begun_before(weights, parts[1], whole)
            taken.append(draws[parts[0] : parts[1]])
        return np.concatenate(taken)

    @functools.cached_property
    def _sizes(self) -> tuple[int, Ints]:
        """`count`, and the measure before each unit."""
        leg, gauge = self._scrap.leg, self._gauge
        if (of_batch := self._measure_of_a_batch()) is not None:
            steps = [self._steps_left(*unit) for unit in self._units]
            count = self._old.count * sum(steps) // (leg.steps * leg.setup.streams)
            measures = [own * of_batch for own in steps]
            return sum(measures) if leg.size else count, np.cumsum([0, *measures])
        count, measures = 0, [0]
        for draws in map(self._draws_of, range(len(self._units))):
            count += len(draws)
            measures.append(len(draws) if gauge.setup.by_count else int(gauge.weights(draws).sum()))
        return count, np.cumsum(measures)

    def _measure_of_a_batch(self) -> int | None:
        """What each old batch counts for, if that is known without forming it."""
        scrap, leg, setup = self._scrap, self._scrap.leg, self._gauge.setup
        if not leg.rounds or scrap.without:
            return None
        if not leg.size:
            return FULL_BATCH if caps_of(setup) == caps_of(leg.setup) else None
        all_are_full = scrap.rounds.stop < leg.rounds or self._old.count == leg.steps * leg.size * leg.setup.streams
        return leg.size if setup.by_count and all_are_full else None

    def _steps_left(self, stream: int, number: int) -> int:
        leg = self._scrap.leg
        return max(leg.round_start(number + 1) - max(self._scrap.steps_done(stream), leg.round_start(number)), 0)

    def _replay(self, unit: int) -> Ints:
        scrap, (stream, number) = self._scrap, self._units[unit]
        if isinstance(self._old, SharedLeg):
            return self._old.draws_left(scrap.delivered)
        draws = self._old.draws_left(stream, number, scrap.steps_done(stream))
        return draws[~np.isin(draws, list(map(gone_draw, scrap.without)))] if scrap.without else draws
