"""Taking up a stored position under another set-up, other weights or other sources."""

from dataclasses import replace

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.corpus import Corpora
from tarred_datasets.plan.course.places import Place, edges_of
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.recipe import Recipe
from tarred_datasets.plan.course.surveyor import Surveyor
from tarred_datasets.plan.course.windowed_leg import WindowedLeg
from tarred_datasets.plan.mixing import apportion


def with_rounds_returned(position: Position, surveyor: Surveyor) -> Position:
    """The rounds that an interrupted leg had not begun go back to their sources, so only the begun one is left over."""
    scrap = position.scrap
    if scrap is None or scrap.begun_only or not scrap.leg.rounds or scrap.leg.scrap is not None:
        return position
    scrap = scrap._replace(begun_only=True)
    plan = surveyor.replay(scrap.leg, 0, scrap.without)
    assert isinstance(plan, WindowedLeg)
    returned = position.after_returning(plan.spots_from(scrap.rounds.stop))
    return replace(returned, scrap=scrap if scrap.rounds else None)


def with_later_laps_returned(position: Position, surveyor: Surveyor) -> Position:
    """Where one dataset's scrap has draws of several laps, as in a run by steps, they all go back to the source.

    That cannot be done under `replicate`, where each rank has left other draws, nor on large data, where no rank lists
    a whole lap.
    """
    scrap, ((name, corpus),) = position.scrap, surveyor.corpora.named.items()
    if scrap is None or scrap.leg.setup.replicate or corpus.lap_size >= sizes.LARGE:
        return position
    left, size = surveyor.draws_left(scrap), corpus.lap_size
    stop = ceil_div(position.places[name].frontier, size)
    first = int(left.min(initial=stop * size)) // size
    if first >= stop - 1:
        return position
    laps = corpus.laps(position.seed, first, stop)
    draws = corpus.rows_in(laps.starts, laps.stops) + np.repeat(laps.occurrences, laps.stops - laps.starts) * size
    spots = first * size + np.flatnonzero(np.isin(draws, left))
    return replace(position.after_returning({name: edges_of(spots)}), scrap=None)


def without_sources(position: Position, gone: set[str], surveyor: Surveyor) -> tuple[Position, bool]:
    """The position less any leftovers of these sources, and whether the others' leftovers had to be given up too."""
    if position.scrap is None or not (gone := gone & position.scrap.leg.sources() - position.scrap.without):
        return with_rounds_returned(position, surveyor), False
    scrap = position.scrap._replace(without=position.scrap.without | gone)
    position = with_rounds_returned(replace(position, scrap=scrap), surveyor)
    if position.scrap is None or scrap.leg.replays_without(gone):
        return position, False
    return replace(position, scrap=None), True


def with_seed(position: Position, seed: int | None, corpora: Corpora) -> Position:
    """The laps take up another seed only if none is under way, since a place means nothing in another order."""
    sizes = {name: corpus.lap_size for name, corpus in corpora.named.items()}
    is_between_laps = all(
        name in sizes and len(place.edges) == 1 and not place.first % sizes[name]
        for name, place in position.places.items()
    )
    has_rows_of_old_seed = corpora.refit and (position.scrap is not None or position.rests)
    return replace(position, seed=seed) if is_between_laps and not has_rows_of_old_seed else position


def without_spent_rests(position: Position, corpora: Corpora) -> Position:
    """For a position without a scrap. Rests of laps that are over are forgotten."""
    rests = dict(position.rests)
    for name in rests.keys() & corpora.named.keys():
        first_lap = position.places[name].first // corpora.named[name].lap_size
        rests[name] = {(lap, shard): own for (lap, shard), own in rests[name].items() if lap >= first_lap}
    return replace(position, rests={name: own for name, own in rests.items() if own})


def with_fresh_places(position: Position, names: set[str]) -> Position:
    """These sources start from their first lap."""
    surplus = {name: count for name, count in position.surplus.items() if name not in names}
    rests = {name: own for name, own in position.rests.items() if name not in names}
    carried = {name: own for name, own in position.carried.items() if name not in names}
    places = {**position.places, **dict.fromkeys(names, Place())}
    return replace(position, places=places, surplus=surplus, rests=rests, carried=carried)


def under_recipe(position: Position, old_size: int, recipe: Recipe, names: list[str]) -> Position:
    """A begun epoch is made up to the new size, under the new weights."""
    if position.due is None:
        return position
    left = max(recipe.size - (old_size - sum(position.due.values())), 0)
    if not left and position.scrap is None:
        return replace(position, epoch=position.epoch + 1, step=0, due=None)
    return replace(position, due=dict(zip(names, apportion(left, recipe.stints[0].weights), strict=True)))
