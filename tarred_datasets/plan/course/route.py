"""The legs from a position to the end of its epoch, and the position at any point of them."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import replace

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course.leg import Scrap
from tarred_datasets.plan.course.places import count_of
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.shared_leg import SharedLeg
from tarred_datasets.plan.course.surveyor import LegPlan
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.schedule import surplus


class Route:
    """`start` is the origin with all that is due. Where `keeps_places`, an interrupted leg gives its spots back."""

    def __init__(self, start: Position, legs: Sequence[LegPlan], streams: int, keeps_places: bool) -> None:
        self.start = start
        self.legs = legs
        self._streams = streams
        self._keeps_places = keeps_places
        *self._first_steps, self.steps = itertools.accumulate((plan.leg.steps for plan in legs), initial=0)

    def leg_at(self, step: int) -> tuple[LegPlan, int]:
        """The leg that has a step, and that leg's first step."""
        number = bisect.bisect_right(self._first_steps, step) - 1
        return self.legs[number], self._first_steps[number]

    def stream_steps(self, stream: int) -> int:
        return sum(plan.stream_steps(stream) for plan in self.legs)

    def drops(self, stream: int) -> int:
        return sum(plan.drops(stream) for plan in self.legs)

    def position_after(self, delivered: int) -> Position:
        """Where the run stands once so many batches have gone out, over all streams and step by step."""
        position = replace(self.start, step=self.start.step + ceil_div(delivered, self._streams))
        for plan, first_step in zip(self.legs, self._first_steps, strict=True):
            own = delivered - first_step * self._streams
            if own <= 0 and delivered < self.steps * self._streams:
                break
            position = replace(position.after_taking(plan.leg.takes), scrap=None)
            if own >= plan.leg.steps * self._streams:
                position = _with_surplus(position, plan)
            elif self._keeps_places and isinstance(plan, SharedLeg) and plan.leg.scrap is None:
                return position.after_returning(plan.spots_left(own))
            else:
                return replace(position, scrap=Scrap(plan.leg, own))
        return position


def surplus_of(plan: LegPlan) -> int:
    """The repeats that a leg delivers, or less than 0 for the draws that it drops."""
    return surplus(plan.count, plan.leg.steps, plan.leg.size, plan.leg.setup)


def _with_surplus(position: Position, plan: LegPlan) -> Position:
    """Unless every rank can tell whose draws were dropped, the sources are taken to share it as they share the leg."""
    if not (extra := surplus_of(plan)):
        return position
    counts = {name: count_of(edges) for name, edges in plan.leg.takes.items()} or dict.fromkeys(plan.leg.sources(), 1)
    if extra < 0 and isinstance(plan, SharedLeg) and not plan.leg.setup.replicate:
        counts = plan.drops_by_source()
    names = sorted(counts)
    shares = apportion(abs(extra), [counts[name] for name in names])
    sign = 1 if extra > 0 else -1
    added = {name: position.surplus.get(name, 0) + sign * share for name, share in zip(names, shares, strict=True)}
    return replace(position, surplus={**position.surplus, **added})
