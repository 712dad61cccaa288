"""The routes of one recipe under one set-up."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.bounds import heaviest_epoch
from tarred_datasets.plan.course.cuts import Portions, leg_ends
from tarred_datasets.plan.course.leftovers import Leftovers
from tarred_datasets.plan.course.leg import Leg
from tarred_datasets.plan.course.places import Place, part_of
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.recipe import Recipe
from tarred_datasets.plan.course.route import Route
from tarred_datasets.plan.course.surveyor import LegPlan, Surveyor
from tarred_datasets.plan.hashing import derive
from tarred_datasets.plan.limits import FULL_BATCH
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.setup import Setup

ONE_BY_ONE = 0
"""In place of a length: the draws are so heavy that only batches of one give every epoch the same steps."""


class Course:
    """`base` is a position from which all later epochs follow, and `length` their steps if a state has settled that.

    A run `by_steps` has no epochs, and its routes are only as long as is convenient. `ranks` matters under `replicate`.
    """

    def __init__(
        self,
        surveyor: Surveyor,
        recipe: Recipe,
        setup: Setup,
        base: Position,
        by_steps: bool,
        ranks: int,
        length: int | None = None,
    ) -> None:
        self.surveyor = surveyor
        self.recipe = recipe
        self.setup = setup
        self.by_steps = by_steps
        self._base = base
        self._ranks = ranks
        self._corpora = list(surveyor.corpora.named.values())
        self._is_alone = self._corpora[0].alone
        if length is not None:
            self.length = length

    @cached_property
    def length(self) -> int:
        """The steps of every whole epoch under a padded cap, or `ONE_BY_ONE`."""
        setup, size, gauge = self.setup, self.recipe.size, self.surveyor.gauge(self.setup)
        start = self._base if self._base.starts_epoch else self.epoch_start(self._base, self._base.epoch + 1)
        start = self.fresh(0) if self._is_alone else start
        is_large = self.surveyor.is_large(size, setup)
        by_summaries = is_large or self.surveyor.corpora.rows >= sizes.LARGE
        scales = list(map(gauge.scale if by_summaries else gauge.exact_scale, self._corpora))
        weight = heaviest_epoch(self.recipe, start, scales, gauge)
        if is_large:
            steps = gauge.window_steps(weight, gauge.rounds(size)) + self.recipe.changes * (gauge.window_spare + 2)
            most = size * 3 // 4 // setup.streams  # Windows differ in their draws, and each needs one for every step.
        else:
            per_leg = ceil_div(gauge.spare_batches(scales, size), setup.streams) + 1
            steps = ceil_div(weight, FULL_BATCH * setup.streams) + per_leg - 1
            laps = sum(share / corpus.lap_size for share, corpus in zip(self.recipe.shares, self._corpora, strict=True))
            lap_cuts = 0 if self._is_alone else min(int(laps) + 2, sizes.MOST_LAP_CUTS, steps // (2 * per_leg))
            steps += (self.recipe.changes + lap_cuts) * per_leg
            most = size // setup.streams - self.recipe.changes - lap_cuts
        if steps > most:
            return ONE_BY_ONE
        if (is_large and setup.bucketing) or (portions := self._portions(start, 0)).total < size:
            return steps
        natural = sum(plan.leg.steps for plan in self._legs(start, portions, setup, 0, None, sizes.MOST_LAP_CUTS))
        return min(max(steps, natural + natural // sizes.SLACK), most)

    def stream_steps(self, stream: int) -> int:
        """The steps of a whole epoch, without planning one."""
        setup, size = self._whole_epoch_setup, self.recipe.size
        if not (setup.by_count and setup.batch_size):
            return self.length
        per_step = setup.batch_size * setup.streams
        steps = size // per_step if setup.drop_last else ceil_div(size, per_step)
        return steps if setup.equal_steps else min(steps, ceil_div(size - stream, setup.streams))

    def fresh(self, epoch: int) -> Position:
        """The start of an epoch, had the run always been on this course."""
        start = Position(self.setup.seed if self.setup.shuffle else None, dict.fromkeys(self._base.places, Place()))
        return self.epoch_start(start, epoch) if epoch else start

    def epoch_start(self, earlier: Position, epoch: int) -> Position:
        """The start of a later epoch, by counts alone."""
        if self._is_alone:  # Its laps are its epochs, so it can take up a new seed.
            (corpus,) = self._corpora
            place = Place(np.array([epoch * corpus.lap_size]))
            return replace(self.fresh(0), places={corpus.name: place}, epoch=epoch, surplus=earlier.surplus)
        position = earlier
        while position.epoch < epoch:
            is_steady = position.starts_epoch and not self.recipe.changes
            epochs = epoch - position.epoch if is_steady else 1
            counts = self._portions(position, 0).counts
            spots = {
                corpus.name: position.places[corpus.name].next(count * epochs)
                for corpus, count in zip(self._corpora, counts, strict=True)
            }
            position = replace(
                position.after_taking(spots), epoch=position.epoch + epochs, step=0, due=None, scrap=None
            )
        return position

    def after(self, route: Route) -> Position:
        """Where the next route starts."""
        end = route.position_after(route.steps * self.setup.streams)
        if self._is_alone and not self.by_steps:
            return self.epoch_start(end, end.epoch + 1)
        return replace(end, epoch=end.epoch + 1, step=end.step if self.by_steps else 0, due=None)

    def route(self, origin: Position, salt: int) -> Route:
        is_whole = origin.starts_epoch and not self.by_steps
        setup = self._whole_epoch_setup if is_whole else self.setup
        if self.by_steps:
            setup = replace(setup, drop_last=False, equal_steps=True)
        legs, portions = self._legs_from(origin, setup, salt)
        if any(
            plan.leg.rounds and 4 * plan.leg.steps * setup.streams > 3 * plan.count
            for plan in legs
            if not plan.leg.size
        ):
            legs, portions = self._legs_from(origin, setup := _one_by_one(setup), salt)
        if is_whole and not setup.by_count:
            legs = self._filling_length(legs, origin, portions, salt)
        due = {corpus.name: count for corpus, count in zip(self._corpora, portions.counts, strict=True)}
        start = replace(origin, due=None if self.by_steps else due)
        return Route(start, legs, setup.streams, keeps_places=not self._is_alone and not setup.replicate)

    def require_draws(self, origin: Position, draws: int) -> None:
        """Raise unless the sources have so many left to give."""
        used = [origin.places[corpus.name].used for corpus in self._corpora]
        if (left := sum(map(sum, self.recipe.portions(used, draws)))) < draws:
            raise _spent(left, draws)

    @property
    def _whole_epoch_setup(self) -> Setup:
        is_padded = not (self.setup.by_count or self.by_steps)
        return _one_by_one(self.setup) if is_padded and self.length == ONE_BY_ONE else self.setup

    def _portions(self, origin: Position, begun: int) -> Portions:
        recipe, places = self.recipe, [origin.places[corpus.name] for corpus in self._corpora]
        per_step = _per_step(self.setup)
        if self.by_steps and self.setup.by_count:
            draws = ceil_div(begun + max(recipe.size, sizes.LEAST_STRIDE), per_step) * per_step - begun
        elif self.by_steps and self._is_alone:
            draws = places[0].unused_before((places[0].first // recipe.size + 1) * recipe.size)
        elif origin.due is None:
            draws = recipe.size
        elif recipe.changes:
            draws = sum(origin.due.values())
        else:
            return Portions([[origin.due.get(corpus.name, 0) for corpus in self._corpora]], len(places))
        portions = recipe.portions([place.used for place in places], draws, per_step, begun % per_step)
        return Portions(list(portions), len(places))

    def _legs_from(self, origin: Position, setup: Setup, salt: int) -> tuple[list[LegPlan], Portions]:
        leftovers = origin.scrap and self.surveyor.leftovers(origin.scrap, setup, salt)
        # Under replicate the ranks' leftovers differ in number, and all must take the same draws after them.
        begun = leftovers.count if leftovers and not setup.replicate else 0
        portions = self._portions(origin, begun)
        wanted = self.recipe.size if origin.due is None else sum(origin.due.values())
        if portions.total < (1 - begun if self.by_steps else wanted):
            raise _spent(portions.total, setup.streams if self.by_steps else wanted)
        return self._legs(origin, portions, setup, salt, leftovers, sizes.MOST_LAP_CUTS), portions

    def _legs(
        self, origin: Position, portions: Portions, setup: Setup, salt: int, leftovers: Leftovers | None, lap_cuts: int
    ) -> list[LegPlan]:
        """Each in its natural steps."""
        places = [origin.places[corpus.name] for corpus in self._corpora]
        cuts = list(portions.ends)
        if not self.surveyor.is_large(portions.total, setup):
            cuts += portions.lap_ends(places, [corpus.lap_size for corpus in self._corpora], lap_cuts)
        begun = leftovers.count if leftovers and not setup.replicate else 0
        if leftovers and not setup.replicate:
            cuts.append(_top_up(origin, leftovers, setup))
        for unit in dict.fromkeys([_per_step(setup), max(_per_step(setup), setup.streams)]):
            ends = leg_ends(cuts, portions.total, unit, max(unit, setup.streams), begun)
            legs = self._drafted(
                origin, portions, [0, *ends] if leftovers and setup.replicate else ends, setup, salt, leftovers
            )
            # A leg that has to give each draw a batch of its own repeats some, unless the streams divide them.
            if not any(plan.leg.size and plan.count % setup.streams for plan in legs[:-1]):
                break
        return legs

    def _drafted(
        self,
        origin: Position,
        portions: Portions,
        ends: list[int],
        setup: Setup,
        salt: int,
        leftovers: Leftovers | None,
    ) -> list[LegPlan]:
        spots = [origin.places[own.name].next(count) for own, count in zip(self._corpora, portions.counts, strict=True)]
        legs: list[LegPlan] = []
        before: Sequence[int] = [0] * len(spots)
        for number, end in enumerate(ends):
            after = portions.counts_before(end)
            takes = {
                corpus.name: part_of(own, start, stop)
                for corpus, own, start, stop in zip(self._corpora, spots, before, after, strict=True)
                if start < stop
            }
            scrap, before = None if number else origin.scrap, after
            if not (takes or scrap):
                continue
            own_setup = replace(
                setup,
                costliest_first=setup.costliest_first and not number,
                equal_steps=setup.equal_steps or end < portions.total,
            )
            subseed = derive(setup.seed, origin.epoch, origin.step, number)
            leg = Leg(own_setup, origin.seed, subseed, self.recipe.in_turn, takes, scrap)
            plan = self.surveyor.draft(leg, salt, leftovers if scrap else None)
            legs.append(plan.settled(*self._agreed_shape(plan, salt)))
        return legs

    def _agreed_shape(self, plan: LegPlan, salt: int) -> tuple[int, int | None]:
        """Under `replicate` all ranks have the same draws, unless those include what each one has left of a leg."""
        setup = plan.leg.setup
        if not setup.replicate:
            return plan.natural_shape()
        others = range(self._ranks if plan.leg.scrap else 1)
        shapes = [(plan if other == salt else self.surveyor.draft(plan.leg, other)).natural_shape() for other in others]
        # Ranks that may drop draws come down to the shortest. Otherwise all go up to the longest.
        steps, size = (min if setup.drop_last and setup.by_count else max)(shapes, key=lambda shape: shape[0])
        return steps, size if setup.by_count else None

    def _filling_length(self, legs: list[LegPlan], origin: Position, portions: Portions, salt: int) -> list[LegPlan]:
        """The legs of a whole epoch in exactly `length` steps. Cuts at the ends of laps give way if they do not fit."""
        natural = least = [plan.leg.steps for plan in legs]
        for lap_cuts in range(sizes.MOST_LAP_CUTS, -1, -1):
            if lap_cuts < min(len(legs) - 1, sizes.MOST_LAP_CUTS):
                legs = self._legs(origin, portions, self.setup, salt, None, lap_cuts)
                natural = least = [plan.leg.steps for plan in legs]
            if sum(least) > self.length:
                least = [plan.fewest_steps() for plan in legs]
            most = [max(plan.count // self.setup.streams, own) for plan, own in zip(legs, least, strict=True)]
            if sum(least) <= self.length <= sum(most):
                break
        steps = _raised(_raised(least, natural, self.length), most, self.length)
        return [plan.settled(own, None) for plan, own in zip(legs, steps, strict=True)]


def _per_step(setup: Setup) -> int:
    return setup.batch_size * setup.streams if setup.by_count and setup.batch_size else 1


def _one_by_one(setup: Setup) -> Setup:
    kept = ("streams", "replicate", "seed", "shuffle", "window", "drop_last", "equal_steps")
    return Setup(batch_size=1, **{name: getattr(setup, name) for name in kept})


def _top_up(origin: Position, leftovers: Leftovers, setup: Setup) -> int:
    """How many new draws join the leftovers in their leg."""
    if origin.scrap is None or not origin.scrap.leg.rounds or setup.by_count or not leftovers.count:
        return 0
    least = sizes.LEAST_STEPS * setup.streams * FULL_BATCH * leftovers.count // leftovers.measure
    return max(least - leftovers.count, 0)


def _raised(steps: list[int], limits: list[int], total: int) -> list[int]:
    """The steps, raised towards their limits in proportion, until they sum to `total` or can rise no more."""
    room = [max(limit - own, 0) for own, limit in zip(steps, limits, strict=True)]
    if (lacking := min(total - sum(steps), sum(room))) <= 0:
        return steps
    return [own + more for own, more in zip(steps, apportion(lacking, room), strict=True)]


def _spent(left: int, wanted: int) -> ConfigError:
    return ConfigError(
        f"The Mix has {left:,} samples left to give, and {wanted:,} are needed, since every source that has a weight "
        "is then spent. Raise max_repeats, add a source, or train for fewer steps."
    )
