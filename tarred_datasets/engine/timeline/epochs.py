"""Small data under fixed weights: each epoch is planned whole, from its number alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tarred_datasets.engine.timeline.base import Consumed, Steps
from tarred_datasets.engine.timeline.makeup import Makeup
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.entry import place_of
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.stored import Places
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.schedule import Phase, Schedule, Seat
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.state import State
from tarred_datasets.plan.uses import uses_before


@dataclass(frozen=True)
class Epochs:
    """`history` is what the epoch has delivered, and `surplus` each source's repeats less drops in earlier ones."""

    makeup: Makeup
    planner: type[Planner]
    epoch: int = 0
    history: Sequence[Phase] = ()
    surplus: Sequence[int] = ()
    _planners: dict[Setup, Planner] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planners": {}}

    def epoch_for(self, seat: Seat) -> int:
        return self.epoch

    def length(self, seat: Seat) -> int:
        return len(self.whole_pass(0, seat))

    def pass_for(self, seat: Seat) -> Schedule:
        return Schedule(self._planner_for(seat.setup), self.epoch, self.history, seat.rank, seat.world_size)

    def whole_pass(self, epoch: int, seat: Seat) -> Schedule:
        return self.at_epoch(epoch).pass_for(seat)

    def at_epoch(self, epoch: int) -> "Epochs":
        return replace(self, epoch=epoch, history=(), surplus=self.surplus if epoch >= self.epoch else ())

    def after(self, seat: Seat, steps: Steps, taken: int) -> "Epochs":
        assert isinstance(steps, Schedule)
        if taken < len(steps):
            return replace(self, history=steps.history(taken))
        totals = np.add(self._surplus_of(steps), self.surplus or 0).tolist()
        return replace(self, epoch=self.epoch + 1, history=(), surplus=totals)

    def state(self, seat: Seat, steps: Steps, taken: int) -> State:
        assert isinstance(steps, Schedule)
        makeup, history = self.makeup, steps.history(taken)
        data = makeup.identity()
        costs = makeup.checksums({name for phase in history for name in phase.setup.costs})
        state = State(self.epoch, history, self.planner, data, costs, self.surplus)
        # In the middle of a large epoch, listing what every rank has had would take long and make the state large.
        if makeup.mix is None or (makeup.sources.rows >= sizes.LARGE and history and not seat.setup.replicate):
            return state
        if self.epoch > last_countable_epoch(makeup.recipe.size):
            return state
        return state._replace(places=self.places(seat, steps, taken, state))

    def places(self, seat: Seat, steps: Schedule, taken: int, state: State) -> Places:
        """Where each source stands, for a run that has to go on as a course."""
        makeup, setup = self.makeup, state.history[0].setup if state.history else seat.setup
        # Under replicate each rank has seen other samples, so only an epoch's end is a place for them all.
        is_rounded_up = bool(state.history) and setup.replicate
        epoch = self.epoch + is_rounded_up
        uses = uses_before(steps.planner.under(setup), epoch) if setup.replicate else steps.uses(taken)
        seed, corpora = setup.order_seed, makeup.corpora(makeup.names).named
        places = {
            name: place_of(corpus, seed, own)
            for (name, corpus), own in zip(corpora.items(), self._by_source(uses), strict=True)
        }
        position = Position(seed, places, epoch, surplus=dict(zip(makeup.names, self.surplus, strict=False)))
        if state.history and not is_rounded_up:
            shares = zip(makeup.names, makeup.recipe.shares, strict=True)
            due = {name: (epoch + 1) * share - places[name].used for name, share in shares}
            position = replace(position, due=due, step=steps.steps_before(taken))
        records = dict(zip(makeup.names, makeup.records(state.data.columns, state.costs), strict=True))
        return Places(
            records,
            present=len(records),
            now=position,
            rows=makeup.sources.rows,
            size=makeup.recipe.size,
            is_begun=bool(state.history),
            by_summaries=False,
            is_rounded_up=is_rounded_up,
        )

    def consumed(self, seat: Seat, steps: Steps, taken: int) -> Consumed:
        if seat.salt:  # So that all ranks agree.
            steps = self.pass_for(seat._replace(rank=0))
        assert isinstance(steps, Schedule)
        sources, consumed = self.makeup.sources, Consumed()
        for number, uses in enumerate(self._by_source(steps.uses(taken))):
            surplus = self.surplus[number] if self.surplus else 0
            own: dict[str, float] = {"samples": int(uses.sum()) + surplus}
            for name in self.makeup.amounts():
                cost = sources.cost_of(name, number)
                own[name] = float((uses * cost).sum() + surplus * cost.mean())
            consumed[sources.sources[number].name] = own
        return consumed

    def _by_source(self, of_rows: Ints) -> list[Ints]:
        return np.split(of_rows, self.makeup.sources.starts[1:])

    def _surplus_of(self, steps: Schedule) -> Ints:
        """Of each source in the epoch that these steps end."""
        sources, setup = self.makeup.sources, steps.setup
        total = 0 if setup.replicate and self.history else steps.surplus  # There it differs from rank to rank.
        if total and len(sources.sources) > 1 and not setup.replicate and self.makeup.recipe.size < sizes.LARGE:
            numbers = sources.numbers(steps.surplus_draws())
            return np.bincount(numbers, minlength=len(sources.sources)) * (1 if total > 0 else -1)
        return np.multiply(apportion(abs(total), self.makeup.recipe.shares), 1 if total > 0 else -1)

    def _planner_for(self, setup: Setup) -> Planner:
        if setup not in self._planners:
            self._planners.clear()
            self._planners[setup] = self.planner(self.makeup.dataset._population(), self.makeup.sources.cost, setup)
        if not (planner := self._planners[setup]).steps:
            raise no_steps(planner.population.size, setup)
        return planner


def last_countable_epoch(samples: int) -> int:
    """Places count a run's samples in 64-bit integers, and need room to look ahead."""
    return (1 << 62) // max(samples, 1)


def no_steps(samples: int, setup: Setup) -> ConfigError:
    return ConfigError(
        f"With drop_last=True, {samples} samples give no step on {setup.streams} rank(s). Use smaller batches or fewer "
        "ranks, or turn drop_last off."
    )
