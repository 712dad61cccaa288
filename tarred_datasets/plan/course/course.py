"""The routes of one recipe under one set-up."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from tarred_datasets.arithmetic import ceil_div, equal_part
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.changes import without_spent_rests
from tarred_datasets.plan.course.cuts import Portions
from tarred_datasets.plan.course.drafting import Draft, Replica, draws_begun, draws_per_step
from tarred_datasets.plan.course.length import length_bounds, most_window_steps
from tarred_datasets.plan.course.places import Place
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.recipe import Recipe
from tarred_datasets.plan.course.route import Route
from tarred_datasets.plan.course.surveyor import LegPlan, Surveyor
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
        self._is_alone = surveyor.corpora.is_one_dataset
        if length is not None:
            self.length = length

    @cached_property
    def length(self) -> int:
        """The steps of every whole epoch under a padded cap, or `ONE_BY_ONE`."""
        setup, base = self.setup, self._base
        if self._is_alone:
            start = self.fresh()
        else:
            start = base if base.starts_epoch else self.epoch_start(base, base.epoch + 1)
        least, most = length_bounds(self.recipe, start, self.surveyor, setup)
        if least > most:
            return ONE_BY_ONE
        is_all_arithmetic = setup.bucketing and self.surveyor.is_large(self.recipe.size, setup)
        if is_all_arithmetic or self._portions(start, 0).total < self.recipe.size:
            return least
        natural = sum(plan.leg.steps for plan in self._draft(start, setup, 0).legs())
        return min(max(least, natural + natural // sizes.SLACK), most)

    def stream_steps(self, stream: int) -> int:
        """The steps of a whole epoch, without planning one."""
        setup, size = self._whole_epoch_setup, self.recipe.size
        if not (setup.by_count and setup.batch_size):
            return self.length
        steps = setup.steps_for(size, setup.batch_size)
        return steps if setup.equal_steps else min(steps, equal_part(size, stream, setup.streams))

    def fresh(self) -> Position:
        """The run's start, had it always been on this course."""
        return Position(self.setup.order_seed, dict.fromkeys(self._base.places, Place()))

    def epoch_start(self, earlier: Position, epoch: int) -> Position:
        """The start of a later epoch, by counts alone."""
        if self._is_alone:  # Its laps are its epochs, so it can take up a new seed.
            (corpus,) = self._corpora
            places = {corpus.name: Place(np.array([epoch * corpus.lap_size]))}
            return replace(self.fresh(), places=places, epoch=epoch, surplus=earlier.surplus, carried=earlier.carried)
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
        end = without_spent_rests(end, self.surveyor.corpora)
        return replace(end, epoch=end.epoch + 1, step=end.step if self.by_steps else 0, due=None)

    def route(self, origin: Position, salt: int) -> Route:
        is_whole = origin.starts_epoch and not self.by_steps
        setup = self._whole_epoch_setup if is_whole else self.setup
        if self.by_steps:
            setup = replace(setup, drop_last=False, equal_steps=True)
        draft = self._draft(origin, setup, salt)
        legs = draft.legs_in(self.length) if is_whole and not setup.by_count else draft.legs()
        if not is_whole and any(map(_lacks_draws, legs)):
            legs = self._draft(origin, _one_by_one(setup), salt).legs()
        due = {corpus.name: count for corpus, count in zip(self._corpora, draft.portions.counts, strict=True)}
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
        per_step = draws_per_step(self.setup)
        laps = sum(corpus.lap_size for corpus in self._corpora)  # By steps, the size of an epoch means nothing.
        if self.by_steps and self.setup.by_count:
            stride = max(laps, min(sizes.LEAST_STRIDE, sizes.MOST_STRIDE_LAPS * laps))
            draws = ceil_div(begun + stride, per_step) * per_step - begun
        elif self.by_steps:  # One dataset goes to the end of its lap.
            draws = places[0].unused_before((places[0].first // laps + 1) * laps) if self._is_alone else laps
        elif origin.due is None:
            draws = recipe.size
        elif recipe.changes:
            draws = sum(origin.due.values())
        else:
            return Portions([[origin.due.get(corpus.name, 0) for corpus in self._corpora]], len(places))
        portions = recipe.portions([place.used for place in places], draws, per_step, begun % per_step)
        return Portions(list(portions), len(places))

    def _draft(self, origin: Position, setup: Setup, salt: int) -> Draft:
        leftovers = origin.scrap and self.surveyor.leftovers(origin.scrap, setup, salt)
        portions = self._portions(origin, draws_begun(leftovers, setup))
        if self.by_steps:
            wanted = 0 if leftovers else setup.streams
        else:
            wanted = self.recipe.size if origin.due is None else sum(origin.due.values())
        if portions.total < wanted and self.recipe.changes:
            raise _spent(portions.total, wanted)
        replica = Replica(salt, self._ranks)
        return Draft(self.surveyor, setup, origin, leftovers, portions, self.recipe.in_turn, replica)


def _lacks_draws(plan: LegPlan) -> bool:
    leg = plan.leg
    return bool(leg.rounds and not leg.size) and leg.steps > most_window_steps(plan.count, leg.setup)


def _one_by_one(setup: Setup) -> Setup:
    kept = ("streams", "replicate", "seed", "shuffle", "window", "drop_last", "equal_steps")
    return Setup(batch_size=1, **{name: getattr(setup, name) for name in kept})


def _spent(left: int, wanted: int) -> ConfigError:
    return ConfigError(
        f"The Mix has {left:,} samples left to give, and {wanted:,} are needed, since every source that has a weight "
        "is then spent. Raise max_repeats, add a source, or train for fewer steps."
    )
