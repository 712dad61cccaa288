"""One rank's steps through an epoch, or through what is left of it after a resume."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tarred_datasets.arithmetic import ceil_div, equal_part
from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.deal import REPEAT, Deal
from tarred_datasets.plan.hashing import Ints, derive
from tarred_datasets.plan.laps import Lap
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.uses import uses_before, uses_in


class Phase(NamedTuple):
    """The part of an epoch under one set-up. `delivered` counts batches over all streams, step by step.

    `ranks` is the size of the world that agreed on the phase's steps under `replicate`, or 0 if that is not known or
    makes no difference.
    """

    setup: Setup
    delivered: int
    ranks: int = 0


class Seat(NamedTuple):
    """A rank under a set-up. It takes the streams rank, rank + world_size, ... in turn.

    Under `replicate` it has a plan of its own instead, which its salt sets apart and which it shares with no other.
    """

    setup: Setup
    rank: int
    world_size: int

    @property
    def salt(self) -> int:
        return self.rank if self.setup.replicate else 0

    @property
    def sharing_ranks(self) -> int:
        return 1 if self.setup.replicate else self.world_size

    @property
    def streams(self) -> range:
        return range(0 if self.setup.replicate else self.rank, self.setup.streams, self.sharing_ranks)


class Schedule:
    """The batches of one rank.

    `history` is what the epoch has already delivered. If it ends in this set-up, that plan goes on where it stopped;
    otherwise its plans are replayed and the draws that are left get a new one.
    """

    def __init__(self, planner: Planner, epoch: int, history: Sequence[Phase], rank: int, world_size: int) -> None:
        self.planner = planner
        self.setup = planner.setup
        self.epoch = self.sample_epoch = epoch
        self._world_size = world_size
        seat = Seat(self.setup, rank, world_size)
        self.salt, self._sharing_ranks, self._stream_numbers = seat.salt, seat.sharing_ranks, seat.streams
        self._formed: dict[int, Batches] = {}
        self._earlier = list(history)  # The phases before this one.
        self._done = 0  # The batches of this phase that each rank has delivered already.
        if history and self._can_continue(history[-1]):
            self._done = self._earlier.pop().delivered // self._sharing_ranks

    def __len__(self) -> int:
        if self._earlier:
            steps = sum(map(len, self._streams))
        else:  # The length of a whole epoch is known without planning it.
            steps = sum(map(self.planner.stream_steps, self._stream_numbers))
        return max(steps - self._done, 0)

    def windows(self) -> Iterator[range]:
        """The indices in parts that are planned together, which here is all of them."""
        yield range(len(self))

    def laps(self, draws: Ints) -> dict[int, Lap]:
        """Sources that refit their rows are planned as a course, so no draw here needs its lap."""
        return {}

    def notices(self) -> dict[str, str]:
        if not self._starts_past_end:
            return self.planner.notices()
        return self.planner.notices() | {
            f"past the end {self.epoch}": f"The state counts more batches than epoch {self.epoch} has, so nothing is "
            "left of that epoch. Pass what state_dict() returned, unchanged."
        }

    @property
    def drops(self) -> int:
        """How many draws of this rank's streams `drop_last` leaves out."""
        return sum(map(self._deal.drops, self._stream_numbers))

    def __getitem__(self, index: int) -> tuple[int, Ints]:
        """The step's number within the epoch's plan, and its draws."""
        step, turn = divmod(self._done + index, len(self._stream_numbers))
        return _steps_of(self._earlier) + step, self._streams[turn][step]

    def history(self, taken: int) -> list[Phase]:
        """The epoch so far, once `taken` of these steps are delivered."""
        delivered = (self._done + taken) * self._sharing_ranks
        ranks = self._world_size if self._is_uneven else 0
        return [*self._earlier, Phase(self.setup, delivered, ranks)] if delivered else self._earlier

    def steps_before(self, taken: int) -> int:
        return _steps_of(self.history(taken))

    def uses(self, taken: int) -> Ints:
        """How often the run has used each row, over all ranks, once `taken` of these steps are delivered."""
        planner = self.planner.under(self._earlier[0].setup if self._earlier else self.setup)
        if not self.history(taken):
            return uses_before(planner, self.epoch)
        return uses_before(planner, self.epoch + 1) - uses_in(self.draws_left(taken), planner.population.rows)

    def draws_left(self, taken: int) -> Ints:
        """The epoch's draws that no rank has had by then."""
        delivered = (self._done + taken) * self._sharing_ranks
        return _undelivered(self._deal, Phase(self.setup, delivered), self._stream)

    @property
    def surplus(self) -> int:
        """The repeats of this phase over all streams, or less than 0 for the draws that it drops."""
        deal = self._deal
        return surplus(len(deal.order), deal.steps, deal.batcher.size, self.setup)

    def surplus_draws(self) -> Ints:
        """Those repeats, or those drops."""
        if self.surplus < 0:
            return _undelivered(self._deal, Phase(self.setup, self._deal.steps * self.setup.streams), self._stream)
        draws = np.concatenate([self._stream(number).draws for number in range(self.setup.streams)])
        return draws[draws // self.planner.population.rows >= REPEAT]

    @property
    def _starts_past_end(self) -> bool:
        """Whether the epoch's first phase has delivered more than its whole plan, which no run can have done."""
        if len(self) or not (history := self.history(0)):
            return False
        setup, delivered, _ = history[0]
        return delivered > self.planner.under(setup).steps * setup.streams

    @property
    def _is_uneven(self) -> bool:
        """Whether each rank has consumed its own number of samples, as under `replicate` and a padded cap."""
        setups = [*(phase.setup for phase in self._earlier), self.setup]
        return bool(self.setup.replicate and self._earlier and not all(setup.by_count for setup in setups))

    def _can_continue(self, phase: Phase) -> bool:
        """Whether the phase has this set-up, and stopped where these ranks would each have had as many batches."""
        same_ranks = phase.ranks in (0, self._world_size)
        return phase.setup == self.setup and same_ranks and phase.delivered % self._sharing_ranks == 0

    @cached_property
    def _streams(self) -> list[Batches]:
        return list(map(self._stream, self._stream_numbers))

    def _stream(self, number: int) -> Batches:
        if number not in self._formed:
            self._formed[number] = self._deal.stream(number)
        return self._formed[number]

    @cached_property
    def _deal(self) -> Deal:
        """This phase's deal. The first phase plans the whole epoch, and each later one what the one before left."""
        setups = [*(phase.setup for phase in self._earlier), self.setup]
        worlds = [*(phase.ranks or self._world_size for phase in self._earlier), self._world_size]
        # Uneven ranks can agree on the steps that are left only by replaying every one of them.
        salts = range(max(worlds)) if self._is_uneven else [self.salt]
        planner = self.planner.under(setups[0])
        deals = {salt: planner.epoch(self.epoch, salt) for salt in salts}
        for number, (ended, setup) in enumerate(zip(self._earlier, setups[1:], strict=True), 1):
            planner = self.planner.under(setup)
            for salt, deal in deals.items():
                left = _undelivered(deal, ended, deal.stream)
                deals[salt] = planner.rest(left, derive(setup.seed, self.epoch, salt, number))
            # A rank that joined later had no say, and replays this phase at its own length.
            present = {salt: deal for salt, deal in deals.items() if salt < worlds[number] or not self._is_uneven}
            # Ranks that may drop draws come down to the shortest. Otherwise all go up to the longest.
            steps_of_ranks = [deal.steps for deal in present.values()]
            steps = min(steps_of_ranks) if setup.drop_last and setup.by_count else max(steps_of_ranks)
            deals |= {salt: replace(deal, steps=steps) for salt, deal in present.items()}
        return deals[self.salt]


def gathered(steps: Iterable[tuple[int, Ints]]) -> Batches:
    """Some steps of a schedule as one."""
    batches = [draws for _, draws in steps]
    sizes = np.array([len(draws) for draws in batches], int)
    return Batches.of(np.concatenate([np.empty(0, np.int64), *batches]), sizes)


def surplus(draws: int, steps: int, size: int | None, setup: Setup) -> int:
    """How many more than `draws` the streams deliver in so many steps, with batches of `size` if that is uniform."""
    batches = steps * setup.streams
    delivered = min(draws, batches * size) if size else draws
    return max(delivered, batches if setup.equal_steps else 0) - draws


def _steps_of(history: Sequence[Phase]) -> int:
    return sum(ceil_div(phase.delivered, phase.setup.streams) for phase in history)


def _undelivered(deal: Deal, phase: Phase, stream_of: Callable[[int], Batches]) -> Ints:
    """The deal's order without the draws that the phase delivered.

    Batches go out step by step, so 7 over 3 streams are three of the first stream's and two of each other's.
    """
    delivered = [deal.order[:0]]
    # Any further stream has delivered nothing, or has nothing but repeats.
    for number in range(min(phase.setup.streams, phase.delivered, len(deal.order))):
        stream = stream_of(number)
        steps = equal_part(phase.delivered, number, phase.setup.streams)
        end = stream.bounds[min(steps, len(stream))]
        delivered.append(stream.draws[:end])
    return deal.order[~np.isin(deal.order, np.concatenate(delivered))]
