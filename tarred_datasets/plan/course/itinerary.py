"""One rank's steps through a pass of a course: the rest of an epoch, or of so many steps."""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.course.course import Course
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.route import Route, surplus_of
from tarred_datasets.plan.course.surveyor import LegPlan
from tarred_datasets.plan.deal import REPEAT, repeats_notice
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.laps import Lap
from tarred_datasets.plan.schedule import Seat

# Reading is ahead of training, and fetching ahead of that, by less than one of either.
_REMEMBERED_ROUTES = _REMEMBERED_WINDOWS = 3


class Mark(NamedTuple):
    """So many batches, over all streams, into the route from `origin`."""

    origin: Position
    delivered: int = 0


class Itinerary:
    """It has the interface of `Schedule`. With `steps`, a pass has so many batches, over any number of routes."""

    def __init__(self, course: Course, start: Mark, seat: Seat, steps: int | None) -> None:
        self.course = course
        self.setup = course.setup
        self.salt = seat.salt
        self._seat = seat
        self._steps = steps
        self._origins = [start.origin]
        # Counted in this rank's batches: from the run's start with `steps`, and otherwise from the epoch's.
        self.first = start.origin.step * len(seat.streams) + start.delivered // seat.sharing_ranks
        self.epoch = start.origin.epoch if steps is None else self.first // steps
        self.sample_epoch = self.epoch if steps is None else 0
        is_at_start = start.origin.starts_epoch and not start.delivered
        self.is_whole = is_at_start if steps is None else not self.first % steps
        self._route = functools.lru_cache(_REMEMBERED_ROUTES)(self._plan_route)
        self._window = functools.lru_cache(_REMEMBERED_WINDOWS * len(seat.streams))(_window)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[int, Ints]:
        """The step's number, and its draws."""
        step, turn = divmod(self.first + index, len(self._seat.streams))
        plan, number, steps = self._window_at(step)
        return step, self._window(plan, self._seat.streams[turn], number)[step - steps.start]

    def windows(self) -> Iterator[range]:
        """The indices of one window after another."""
        start, turns = 0, len(self._seat.streams)
        while start < len(self):
            steps = self._window_at((self.first + start) // turns)[2]
            stop = min(steps.stop * turns - self.first, len(self))
            yield range(start, stop)
            start = stop

    def laps(self, draws: Ints) -> dict[int, Lap]:
        """The lap of each draw whose source refits its rows. A repeat may as well be of the first lap."""
        corpora, start, laps = self.course.surveyor.corpora, self._origins[0], dict[int, Lap]()
        for draw in draws.tolist() if corpora.refit else ():
            number, row = divmod(draw, corpora.rows)
            if not (corpus := corpora.holding(row)).refits:
                continue
            lap = laps[draw] = _lap(start.seed, number)
            if corpus.name in start.rests:
                shard = int(corpus.shard_of(row - corpus.first_row))
                laps[draw] = lap._replace(rests=start.rests[corpus.name].get((number, shard), ()))
        return laps

    @property
    def drops(self) -> int:
        """How many draws of this rank's streams `drop_last` leaves out."""
        return 0 if self._steps else sum(map(self._route(0).drops, self._seat.streams))

    def notices(self) -> dict[str, str]:
        """A warning, by topic, if the pass has to repeat samples. It raises if they are known to run out."""
        setup = self.setup
        if self._steps and setup.by_count and setup.batch_size and self._origins[0].scrap is None:
            steps = ceil_div(self.first + len(self), len(self._seat.streams)) - self._origins[0].step
            self.course.require_draws(self._origins[0], (steps - 1) * setup.batch_size * setup.streams + 1)
        if (repeats := sum(max(surplus_of(plan), 0) for plan in self._route(0).legs)) == 0:
            return {}
        return repeats_notice("These samples", setup.streams, "the pass", repeats)

    def mark_after(self, taken: int) -> Mark:
        """Where a pass would start once `taken` of these batches are delivered."""
        if self._steps is None and taken >= len(self):
            return Mark(self.course.after(self._route(0)))
        return self.mark_within(taken)

    def mark_within(self, taken: int) -> Mark:
        """The same, but still in this epoch where that is over."""
        return self._mark_after(taken)[1]

    def position_after(self, taken: int) -> Position:
        """The same for any other set-up or weights."""
        number, (origin, delivered) = self._mark_after(taken)
        return self._route(number).position_after(delivered) if delivered else origin

    @functools.cached_property
    def _length(self) -> int:
        if self._steps is not None:
            return self._steps - self.first % self._steps
        done = self.first - self._origins[0].step * len(self._seat.streams)
        return max(sum(map(self._route(0).stream_steps, self._seat.streams)) - done, 0)

    def _mark_after(self, taken: int) -> tuple[int, Mark]:
        turns = len(self._seat.streams)
        number = self._route_at((self.first + taken) // turns)
        origin = self._origins[number]
        return number, Mark(origin, (self.first + taken - origin.step * turns) * self._seat.sharing_ranks)

    def _route_at(self, step: int) -> int:
        """The number of the route that has a step. No later one is planned, as the sources may be spent."""
        while self._steps is not None and self._origins[-1].step < step:
            route = self._route(len(self._origins) - 1)
            if step < route.start.step + route.steps:
                break
            self._origins.append(self.course.after(route))
        return bisect.bisect_right(self._origins, step, key=lambda origin: origin.step) - 1

    def _window_at(self, step: int) -> tuple[LegPlan, int, range]:
        route = self._route(self._route_at(step))
        plan, first_step = route.leg_at(step - route.start.step)
        first_step += route.start.step
        number, steps = plan.window_at(step - first_step)
        return plan, number, range(first_step + steps.start, first_step + steps.stop)

    def _plan_route(self, number: int) -> Route:
        return self.course.route(self._origins[number], self.salt)


@functools.lru_cache
def _lap(seed: int | None, number: int) -> Lap:
    return Lap.of(seed, number if number < REPEAT else 0)


def _window(plan: LegPlan, stream: int, number: int) -> Batches:
    return plan.window(stream, number)
