"""Large data, runs by steps, and mixes that change: each pass goes on from where the sources stand."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tarred_datasets.engine.timeline.base import Consumed, Steps
from tarred_datasets.engine.timeline.epochs import last_countable_epoch, no_steps
from tarred_datasets.engine.timeline.makeup import Makeup
from tarred_datasets.plan.course.changes import with_later_laps_returned, with_rounds_returned, with_seed
from tarred_datasets.plan.course.consumption import Consumption
from tarred_datasets.plan.course.course import Course
from tarred_datasets.plan.course.itinerary import Itinerary, Mark
from tarred_datasets.plan.course.places import Place
from tarred_datasets.plan.course.position import Carried, Position
from tarred_datasets.plan.course.stored import Places, Record, Underway
from tarred_datasets.plan.course.surveyor import Surveyor
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.schedule import Seat
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.state import State


@dataclass(frozen=True)
class Journey:
    """What all passes share since the Loader was made or loaded: the sources, and the position that it began at.

    `retired` has the sources that the run has had and has no longer. `steps` is the Loader's.
    """

    makeup: Makeup
    surveyor: Surveyor
    steps: int | None
    retired: Mapping[str, Record]
    start: Position
    underway: Underway | None = None
    _courses: dict[tuple[Setup, int], Course] = field(default_factory=dict, init=False)

    @classmethod
    def new(cls, makeup: Makeup, planner: type[Planner], steps: int | None, setup: Setup) -> "Journey":
        start = Position(setup.order_seed, dict.fromkeys(makeup.names, Place()))
        return cls(makeup, Surveyor(makeup.corpora(makeup.names), planner), steps, {}, start)

    @property
    def names(self) -> list[str]:
        """Those by which states know the present sources."""
        return list(self.surveyor.corpora.named)

    def course(self, seat: Seat) -> Course:
        key = seat.setup, seat.world_size
        if key not in self._courses:
            recipe = replace(self.makeup.recipe, head_start=self._head_start)
            length = self.underway.length if self.underway and self.underway.setup == seat.setup else None
            base = self.mark_for(seat, self.start, self.underway).origin
            self._courses[key] = Course(
                self.surveyor, recipe, seat.setup, base, bool(self.steps), seat.world_size, length
            )
        return self._courses[key]

    def mark_for(self, seat: Seat, now: Position, underway: Underway | None) -> Mark:
        """Where a course that is under way goes on, or else where a new one starts."""
        if underway is not None and underway.goes_on_for(seat):
            return underway.mark
        corpora, now = self.surveyor.corpora, with_rounds_returned(now, self.surveyor)
        if self.steps and corpora.is_one_dataset and not (seat.setup.by_count or self.makeup.is_sampled):
            now = with_later_laps_returned(now, self.surveyor)  # Sorting by length would put a row's uses together.
        return Mark(with_seed(now, seat.setup.order_seed, corpora))

    @property
    def _head_start(self) -> float:
        """What the run has consumed towards a schedule that the places of the present sources do not show."""
        gone = sum(record.unit * self.start.places[name].used for name, record in self.retired.items())
        by_tokens = self.makeup.mix is not None and self.makeup.mix._by == "tokens"
        return gone + sum(own.tokens if by_tokens else own.samples for own in self.start.carried.values())


@dataclass(frozen=True)
class Courses:
    """The pass starts at `now`, or where an epoch was chosen since, at the start of that `target`."""

    journey: Journey
    now: Position
    underway: Underway | None
    target: int | None = None
    _marks: dict[Seat, Mark] = field(default_factory=dict, init=False)

    @classmethod
    def starting(cls, journey: Journey) -> "Courses":
        return cls(journey, journey.start, journey.underway)

    @property
    def makeup(self) -> Makeup:
        return self.journey.makeup

    def epoch_for(self, seat: Seat) -> int:
        if self.target is not None:
            return self.target
        return self.pass_for(seat).epoch if self.journey.steps else self.now.epoch

    def length(self, seat: Seat) -> int:
        if self.journey.steps:
            return self.journey.steps
        course = self.journey.course(seat)
        if not course.stream_steps(0):
            raise no_steps(course.recipe.size, seat.setup)
        return sum(map(course.stream_steps, seat.streams))

    def pass_for(self, seat: Seat) -> Itinerary:
        if seat not in self._marks:
            self.length(seat)  # An epoch of no steps is an error.
            own = self.journey.mark_for(seat, self.now, self.underway)
            self._marks[seat] = own if self.target is None else self._start_of(self.target, seat, own)
        return self._itinerary(self._marks[seat], seat)

    def whole_pass(self, epoch: int, seat: Seat) -> Itinerary:
        return self.at_epoch(epoch).pass_for(seat)

    def at_epoch(self, epoch: int) -> "Courses":
        if not self.journey.steps and epoch > (last := last_countable_epoch(self.makeup.recipe.size)):
            raise ValueError(f"epoch must be at most {last:,} for this dataset, got {epoch}. To reshuffle, use seed.")
        return replace(self, target=epoch)

    def after(self, seat: Seat, steps: Steps, taken: int) -> "Courses":
        assert isinstance(steps, Itinerary)
        mark = steps.mark_after(taken)
        now = steps.position_after(taken) if mark.delivered else mark.origin
        return Courses(self.journey, now, self._underway(mark, seat))

    def state(self, seat: Seat, steps: Steps, taken: int) -> State:
        assert isinstance(steps, Itinerary)
        journey, makeup, mark, now = self.journey, self.makeup, steps.mark_within(taken), steps.position_after(taken)
        data, costs = makeup.identity(), makeup.checksums(seat.setup.costs | now.costs | mark.origin.costs)
        records = dict(zip(journey.names, makeup.records(data.columns, costs), strict=True))
        places = Places(
            {**records, **journey.retired},
            present=len(records),
            now=now,
            rows=makeup.sources.rows,
            size=makeup.recipe.size,
            is_begun=bool(taken) or not steps.is_whole,
            by_summaries=makeup.by_summaries,
            steps=journey.steps,
            course=self._underway(mark, seat),
            length=makeup.dataset.engine_traits.refit_length,
        )
        return State(steps.epoch, [], journey.surveyor.planner, data, costs, places=places)

    def consumed(self, seat: Seat, steps: Steps, taken: int) -> Consumed:
        assert isinstance(steps, Itinerary)
        journey, makeup, now = self.journey, self.makeup, steps.position_after(taken)
        consumption, consumed = Consumption(now, journey.surveyor), Consumed()
        for source, corpus in zip(makeup.sources.sources, journey.surveyor.corpora.named.values(), strict=True):
            means = {name: makeup.costs.mean(name, corpus.number) for name in makeup.amounts()}
            amounts = {name: consumption.amount(corpus, name, mean) for name, mean in means.items()}
            own = {"samples": consumption.samples(corpus.name), **amounts}
            carried = now.carried.get(corpus.name, Carried())._asdict()
            consumed[source.name] = {unit: amount + carried.get(unit, 0) for unit, amount in own.items()}
        return consumed

    def _underway(self, mark: Mark, seat: Seat) -> Underway:
        has_length = not (self.journey.steps or seat.setup.by_count)
        ranks = seat.world_size if seat.setup.replicate and mark.origin.scrap else 0
        return Underway(mark, seat.setup, ranks, self.journey.course(seat).length if has_length else None)

    def _itinerary(self, mark: Mark, seat: Seat) -> Itinerary:
        return Itinerary(self.journey.course(seat), mark, seat, self.journey.steps)

    def _start_of(self, epoch: int, seat: Seat, own: Mark) -> Mark:
        """From the latest known mark that is not past it. That keeps the sources' places whenever it can."""
        journey, course = self.journey, self.journey.course(seat)
        loaded = journey.mark_for(seat, journey.start, journey.underway)
        known = (own, Mark(own.origin), loaded, Mark(loaded.origin), Mark(course.fresh()))
        for mark in known:
            steps = self._itinerary(mark, seat)
            if steps.epoch == epoch and steps.is_whole:
                return mark
            if steps.epoch < epoch:
                break
        if journey.steps:
            return steps.mark_after(epoch * journey.steps - steps.first)
        return Mark(course.epoch_start(mark.origin, epoch))
