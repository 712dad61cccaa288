"""The legs of one route, and the steps of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.cuts import Portions, leg_ends
from tarred_datasets.plan.course.leftovers import Leftovers
from tarred_datasets.plan.course.leg import Leg
from tarred_datasets.plan.course.places import part_of
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.surveyor import LegPlan, Surveyor
from tarred_datasets.plan.hashing import derive
from tarred_datasets.plan.limits import FULL_BATCH
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.setup import Setup


class Replica(NamedTuple):
    """Under `replicate`, which of how many ranks a plan is for."""

    salt: int
    ranks: int


@dataclass(frozen=True)
class Draft:
    """The `leftovers` of the origin's scrap, and then the `portions` from its places."""

    surveyor: Surveyor
    setup: Setup
    origin: Position
    leftovers: Leftovers | None
    portions: Portions
    in_turn: bool
    replica: Replica

    def legs(self, lap_cuts: int = sizes.MOST_LAP_CUTS) -> list[LegPlan]:
        """Each in the steps that suit it, with cuts at no more than so many ends of laps."""
        setup, portions, corpora = self.setup, self.portions, self.surveyor.corpora.named
        cuts, begun = list(portions.ends), draws_begun(self.leftovers, setup)
        if not self.surveyor.is_large(portions.total, setup):
            places = [self.origin.places[name] for name in corpora]
            cuts += portions.lap_ends(places, [corpus.lap_size for corpus in corpora.values()], lap_cuts)
        if self.leftovers is not None and not setup.replicate:
            cuts.append(self._top_up(self.leftovers))
        leftovers_alone = [0] if self.leftovers is not None and setup.replicate else []
        whole_steps = max(draws_per_step(setup), setup.streams)
        for unit in dict.fromkeys([draws_per_step(setup), whole_steps]):
            ends = [*leftovers_alone, *leg_ends(cuts, portions.total, unit, whole_steps, begun)]
            legs = [plan.settled(*self._agreed_shape(plan)) for plan in self._plans(ends)]
            # A leg that has to give each draw a batch of its own repeats some, unless the streams divide them.
            if not any(plan.leg.size and plan.count % setup.streams for plan in legs[:-1]):
                break
        return legs

    def legs_in(self, length: int) -> list[LegPlan]:
        """The legs in exactly so many steps. Cuts at the ends of laps give way if they do not fit."""
        lap_cuts = sizes.MOST_LAP_CUTS
        while True:
            legs = self.legs(lap_cuts)
            natural = [plan.leg.steps for plan in legs]
            least = natural if sum(natural) <= length else [plan.fewest_steps() for plan in legs]
            most = [max(plan.count // self.setup.streams, own) for plan, own in zip(legs, least, strict=True)]
            lap_cuts = min(lap_cuts, len(legs) - 1) - 1
            if sum(least) <= length <= sum(most) or lap_cuts < 0:
                break
        steps = _raised(_raised(least, list(map(min, natural, most)), length), most, length)
        return [plan.settled(own, None) for plan, own in zip(legs, steps, strict=True)]

    def _plans(self, ends: list[int]) -> Iterator[LegPlan]:
        setup, origin, portions = self.setup, self.origin, self.portions
        names = list(self.surveyor.corpora.named)
        spots = [origin.places[name].next(count) for name, count in zip(names, portions.counts, strict=True)]
        before: Sequence[int] = [0] * len(names)
        for number, end in enumerate(ends):
            after = portions.counts_before(end)
            parts = zip(names, spots, before, after, strict=True)
            takes = {name: part_of(own, start, stop) for name, own, start, stop in parts if start < stop}
            scrap, before = None if number else origin.scrap, after
            if takes or scrap:
                own_setup = replace(
                    setup,
                    costliest_first=setup.costliest_first and not number,
                    equal_steps=setup.equal_steps or end < portions.total,
                )
                subseed = derive(setup.seed, origin.epoch, origin.step, number)
                leg = Leg(own_setup, origin.seed, subseed, self.in_turn, takes, scrap)
                yield self.surveyor.draft(leg, self.replica.salt, self.leftovers if scrap else None)

    def _agreed_shape(self, plan: LegPlan) -> tuple[int, int | None]:
        """Under `replicate` all ranks have the same draws, unless those include what each one has left of a leg."""
        setup = self.setup
        if not setup.replicate:
            return plan.natural_shape()
        salts = range(self.replica.ranks if plan.leg.scrap else 1)
        plans = (plan if salt == self.replica.salt else self.surveyor.draft(plan.leg, salt) for salt in salts)
        steps = [own.natural_shape()[0] for own in plans]
        if not setup.by_count:
            return max(steps), None
        # Ranks that may drop draws come down to the shortest. Otherwise all go up to the longest.
        return min(steps) if setup.drop_last else max(steps), setup.batch_size

    def _top_up(self, leftovers: Leftovers) -> int:
        """How many new draws join the leftovers in their leg, before that is rounded up to whole steps."""
        least = self.setup.streams
        if self.origin.scrap and self.origin.scrap.leg.rounds and leftovers.count and not self.setup.by_count:
            least *= sizes.LEAST_STEPS * FULL_BATCH * leftovers.count // leftovers.measure
        return max(least - leftovers.count, 0)


def draws_begun(leftovers: Leftovers | None, setup: Setup) -> int:
    """Under `replicate` the ranks' leftovers differ in number, so new draws never share a step with them."""
    return 0 if leftovers is None or setup.replicate else leftovers.count


def draws_per_step(setup: Setup) -> int:
    """Over all streams, or 1 where that depends on the draws."""
    return setup.batch_size * setup.streams if setup.by_count and setup.batch_size else 1


def _raised(steps: list[int], limits: list[int], total: int) -> list[int]:
    """The steps, raised towards their limits in proportion, until they sum to `total` or can rise no more."""
    room = [max(limit - own, 0) for own, limit in zip(steps, limits, strict=True)]
    if (lacking := min(total - sum(steps), sum(room))) <= 0:
        return steps
    return [own + more for own, more in zip(steps, apportion(lacking, room), strict=True)]
