"""The timeline that a new Loader starts with, and the one that a stored state gives it."""

import warnings
from dataclasses import replace

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.engine.timeline.base import Timeline
from tarred_datasets.engine.timeline.courses import Courses, Journey
from tarred_datasets.engine.timeline.epochs import Epochs
from tarred_datasets.engine.timeline.makeup import Makeup
from tarred_datasets.engine.timeline.matching import matched
from tarred_datasets.errors import StateError
from tarred_datasets.plan.course import changes, sizes
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.relength import at_other_length
from tarred_datasets.plan.course.stored import Places
from tarred_datasets.plan.course.surveyor import Surveyor
from tarred_datasets.plan.laps import Lap
from tarred_datasets.plan.schedule import Seat
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.state import State
from tarred_datasets.plan.versions import newest_planner

_OTHER_LENGTHS = "other lengths for the same samples, as after a change of tokenizer or augmentor"


def new_timeline(dataset: Dataset, sources: Sources, setup: Setup, steps: int | None) -> Timeline:
    whole = Makeup(dataset, sources, by_summaries=False)
    is_large = sources.rows >= sizes.LARGE
    # Where each rank has all rows, or shards are drawn, or sources are read one by one, only whole epochs are planned.
    is_shared_out = is_large and not (setup.replicate or whole.is_sampled or setup.source_order)
    refits = dataset.engine_traits.refit_length is not None  # Only a course knows which lap a draw is of.
    if not (is_shared_out or steps or refits or whole.recipe.changes or _needs_laps_in_order(whole, setup)):
        return Epochs(whole, newest_planner())
    makeup = Makeup(dataset, sources, by_summaries=True) if is_large else whole
    return Courses.starting(Journey.new(makeup, newest_planner(), steps, setup))


def _needs_laps_in_order(makeup: Makeup, setup: Setup) -> bool:
    """Whole epochs have a source's laps side by side. A list keeps that released order, and a Mix by name need not.

    Under a padded cap, keeping laps apart adds padding, so it is done only where an epoch would have a sample twice.
    Under `replicate`, only a course can change in the middle of an epoch.
    """
    if makeup.mix is None or not makeup.mix._is_named or setup.source_order:
        return False
    shares = list(zip(makeup.recipe.shares, makeup.sources.sources, strict=True))
    ends_a_lap_midway = any(share and source.size % share for share, source in shares)
    repeats = any(share > source.size for share, source in shares)
    return repeats or setup.replicate or (setup.by_count and ends_a_lap_midway)


def resumed_timeline(current: Timeline, state: State, seat: Seat, steps: int | None, strict: bool) -> Timeline:
    makeup, old_length = current.makeup, state.places and state.places.length
    length = makeup.dataset.engine_traits.refit_length
    if old_length and length and length != old_length:
        return _other_length(makeup, old_length, length, state, seat, steps, strict)
    return _same_length(makeup, state, seat, steps, strict)


def _other_length(
    makeup: Makeup, old_length: int, length: int, state: State, seat: Seat, steps: int | None, strict: bool
) -> Courses:
    """The state is first taken up at its `old_length`, which settles any other change."""
    earlier = makeup.dataset._at_length(old_length)
    old = _same_length(Makeup(earlier, earlier._sources(), by_summaries=False), state, seat, steps, strict)
    assert isinstance(old, Courses)
    now = old.now
    if seat.setup.replicate and now.scrap is not None:
        if strict:
            raise StateError(
                f'The state was saved at length {old_length} under shard_strategy="replicate", where each rank has '
                "read other rows. Restore that length, or pass strict=False to pass over the rest of what was begun."
            )
        now = replace(now, scrap=None)
    corpora, leaves = makeup.corpora(old.journey.names), makeup.leaves

    def rows_left(source: int, shard: int, lap: Lap) -> int:
        return leaves[source].rows.count_in(shard, lap)

    start = at_other_length(now, old_length, length, old.journey.surveyor, corpora, rows_left)
    journey = Journey(makeup, Surveyor(corpora, old.journey.surveyor.planner), steps, old.journey.retired, start)
    return replace(Courses.starting(journey), target=old.target)


def _same_length(makeup: Makeup, state: State, seat: Seat, steps: int | None, strict: bool) -> Timeline:
    places = state.places
    if (by_summaries := bool(places and places.by_summaries)) != makeup.by_summaries:
        makeup = Makeup(makeup.dataset, makeup.sources, by_summaries)
    difference = _difference(makeup, state, seat.setup, steps)
    if difference is None:
        return _same_data(makeup, state, seat, steps)
    if places is not None and makeup.mix is not None and _is_mix(places):
        if strict and not makeup.mix._is_named:
            raise StateError(
                f"The state was saved with {difference}. Restore the Mix as it was, or let each of its datasets go on "
                "where it stood: pass strict=False, or give the Mix its datasets by name."
            )
        makeup = Makeup(makeup.dataset, makeup.sources, by_summaries=makeup.sources.rows >= sizes.LARGE)
        return _changed_mix(makeup, state, places, seat, steps, strict)
    if strict:
        raise StateError(
            f"The state was saved with {difference}, so its epoch cannot be finished. Restore the dataset as it "
            "was, or pass strict=False to go on with the next epoch."
        )
    fresh = new_timeline(makeup.dataset, makeup.sources, seat.setup, steps)
    if isinstance(fresh, Courses) and steps and places is not None and places.steps:
        start = replace(fresh.now, epoch=places.now.epoch + 1, step=places.now.step)
        return Courses.starting(replace(fresh.journey, start=start))
    return fresh.at_epoch(state.epoch + state.is_begun)


def _difference(makeup: Makeup, state: State, setup: Setup, steps: int | None) -> str | None:
    """Why the state's pass cannot be finished as it was planned, if it cannot."""
    places = state.places
    if makeup.mix is not None and places is not None and places.rows != makeup.sources.rows:
        return f"{places.rows:,} samples in place of {makeup.sources.rows:,}"  # This needs no digest of a large one.
    if difference := makeup.dataset._difference_from(state.data, makeup.identity()):
        return difference
    if obstacle := _obstacle(makeup, state, setup):
        return obstacle
    if (state.surplus and len(state.surplus) != len(makeup.names)) or (places and places.present != len(makeup.names)):
        return "another number of sources"
    if bool(places and places.steps) != bool(steps):
        if makeup.is_sampled:
            return "epochs in place of steps" if steps else "steps in place of epochs"
        if state.history and setup.replicate:
            return 'epochs in place of steps, in the middle of an epoch under shard_strategy="replicate"'
    return None if makeup.has_costs(dict(state.costs)) else _OTHER_LENGTHS


def _obstacle(makeup: Makeup, state: State, setup: Setup) -> str | None:
    """What keeps the state's plans from being replayed here, whatever the data."""
    setups = [phase.setup for phase in state.history]
    if state.places and state.places.course:
        setups += [state.places.course.setup, *state.places.now.setups]
    if any(own.replicate != setup.replicate for own in setups):
        return "another shard_strategy"
    if any(len(own.source_batch_size) not in (0, len(makeup.names)) for own in setups):
        return "another number of buckets on disk"
    return None


def _is_mix(places: Places) -> bool:
    return "" not in places.records


def _same_data(makeup: Makeup, state: State, seat: Seat, steps: int | None) -> Timeline:
    places = state.places
    if places is None or places.course is None:
        epochs = Epochs(makeup, state.planner, state.epoch, state.history, state.surplus)
        if not (steps or _loses_its_places(makeup, state, seat.setup)):
            return epochs
        places = places or epochs.places(seat, epochs.pass_for(seat), 0, state)
    journey = _journey(makeup, state, places, list(places.records)[: places.present], steps)
    return _starting(replace(journey, underway=places.course), places, seat)


def _loses_its_places(makeup: Makeup, state: State, setup: Setup) -> bool:
    """Where an epoch of a Mix takes part of a lap, the seed says which part. So under another, laps would overlap."""
    places = state.places
    if places is None or places.is_rounded_up or places.now.seed == setup.order_seed:
        return False
    shares = zip(makeup.recipe.shares, makeup.sources.sources, strict=True)
    return bool(state.epoch or state.history) and any(share % source.size for share, source in shares)


def _changed_mix(makeup: Makeup, state: State, places: Places, seat: Seat, steps: int | None, strict: bool) -> Timeline:
    """Each source that the state knows goes on where it stood."""
    found, now = matched(makeup, state, places), places.now
    obstacle = _obstacle(makeup, state, seat.setup)
    if obstacle is None and found.other_lengths & now.replayed:
        obstacle = _OTHER_LENGTHS
    if strict and found.other_samples:
        raise StateError(
            f"The state was saved with other samples or values in {', '.join(map(repr, found.other_samples))}. Restore "
            "them, give the changed data a new name, or pass strict=False to read it from its start."
        )
    if strict and (obstacle or places.is_rounded_up):
        why = obstacle or 'other weights or sources, in the middle of an epoch under shard_strategy="replicate"'
        raise StateError(
            f"The state was saved with {why}, so what it had begun cannot be finished. Restore that, or pass "
            "strict=False to pass over those samples until their next lap."
        )
    journey = _journey(makeup, state, places, found.names, steps)
    unreadable = set(places.records) if obstacle else {*journey.retired, *found.other_samples}
    now, is_lost = changes.without_sources(now, unreadable, journey.surveyor)
    if obstacle and now.scrap is not None:
        now, is_lost = replace(now, scrap=None), True
    if is_lost:
        warnings.warn(
            "The windows that were begun cannot be replayed without the data that has changed or gone, so the rest of "
            "them is passed over until the next lap. To lose nothing, keep a source with a weight of 0 for one more "
            "window.",
            stacklevel=5,
        )
    now = changes.with_fresh_places(now, {*found.other_samples, *(set(found.names) - places.records.keys())})
    start = changes.under_recipe(now, places.size, makeup.recipe, found.names)
    return _starting(replace(journey, start=start), places, seat)


def _journey(makeup: Makeup, state: State, places: Places, names: list[str], steps: int | None) -> Journey:
    retired = {name: record for name, record in places.records.items() if name not in names}
    return Journey(makeup, Surveyor(makeup.corpora(names), state.planner), steps, retired, places.now)


def _starting(journey: Journey, places: Places, seat: Seat) -> Courses:
    if bool(places.steps) != bool(journey.steps):
        journey = replace(journey, start=_recounted(journey, seat), underway=None)
    return Courses.starting(journey)


def _recounted(journey: Journey, seat: Seat) -> Position:
    """The journey's start, where the state counted epochs and the Loader counts steps, or the other way round."""
    now, size = changes.with_rounds_returned(journey.start, journey.surveyor), journey.makeup.recipe.size
    if journey.steps:
        length = replace(journey, steps=None, start=now, underway=None).course(seat).stream_steps(0)
        return replace(now, step=now.step + now.epoch * length, due=None)
    if journey.makeup.mix is not None:
        return replace(now, epoch=sum(place.used for place in now.places.values()) // size, step=0)
    # The epochs of one dataset are its laps, so the lap that is begun is finished.
    now = changes.with_later_laps_returned(now, journey.surveyor)
    ((name, place),) = now.places.items()
    laps = ceil_div(place.frontier, size)
    due = laps * size - place.used
    if not due and now.scrap is None:
        return replace(now, epoch=laps, step=0)
    return replace(now, epoch=laps - 1, step=0, due={name: due})
