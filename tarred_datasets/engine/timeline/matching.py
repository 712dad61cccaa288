"""Which source of a stored state each source of a changed Mix is."""

from typing import NamedTuple

from tarred_datasets.engine.timeline.makeup import Makeup
from tarred_datasets.plan.course.stored import Places, Record
from tarred_datasets.plan.state import State


class Matches(NamedTuple):
    """The state's name for each present source, and those of these names whose data is not as it was."""

    names: list[str]
    other_samples: list[str]
    other_lengths: set[str]


def matched(makeup: Makeup, state: State, places: Places) -> Matches:
    stored, own = places.records, makeup.records(state.data.columns, state.costs)
    names = _stored_names(makeup, own, places)
    pairs = [(name, stored[name], own[number]) for number, name in sorted(names.items())]
    # A digest of columns says nothing once one of them is no longer used, and a retired source's may be of others.
    still_used = state.data.columns.keys() <= makeup.identity().columns.keys()
    comparable = set(list(stored)[: places.present]) if still_used else set()
    other_samples = [
        name for name, was, now in pairs if was.rows != now.rows or (name in comparable and was.columns != now.columns)
    ]
    other_lengths = {name for name, was, now in pairs if was.costs != now.costs} - set(other_samples)
    taken = set(stored)
    for number, name in enumerate(makeup.names):
        if number not in names:
            while name in taken:  # By a source that has been renamed, or has moved in a list.
                name += "+"
            names[number] = name
            taken.add(name)
    return Matches([names[number] for number in range(len(own))], other_samples, other_lengths)


def _stored_names(makeup: Makeup, own: list[Record], places: Places) -> dict[int, str]:
    """A source is known by its name and its rows, else by its rows, and else by its name if the user gave it one."""
    free, names = dict(places.records), dict[int, str]()
    ways = [(True, True), (False, True)]
    if makeup.mix is not None and makeup.mix._is_named:
        ways.append((True, False))
    for by_name, by_rows in ways:
        for number, (given, record) in enumerate(zip(makeup.names, own, strict=True)):
            candidates = free.keys() & {given} if by_name else free
            fitting = (name for name in candidates if not by_rows or free[name].rows == record.rows)
            if number not in names and (name := next(fitting, None)) is not None:
                names[number] = name
                del free[name]
    return names
