"""The part of a state that says where each source stands."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tarred_datasets import arguments
from tarred_datasets.plan.course.itinerary import Mark
from tarred_datasets.plan.course.position import Position, Rests
from tarred_datasets.plan.laps import Rest
from tarred_datasets.plan.schedule import Seat
from tarred_datasets.plan.setup import Setup, setup_changes, setup_from


class Record(NamedTuple):
    """Short digests of a source's rows, of its further columns and of its costs, and what a sample counts for."""

    rows: str
    columns: str
    costs: str
    unit: float


class Underway(NamedTuple):
    """Where a course goes on bit for bit, which it does only under this set-up.

    `ranks` is the world's size if the plan depends on that too, and otherwise 0. `length` is the course's, if any.
    """

    mark: Mark
    setup: Setup
    ranks: int
    length: int | None

    def goes_on_for(self, seat: Seat) -> bool:
        """Whether these ranks have the same plan, and would each have had as many batches of it."""
        same_plan = self.setup == seat.setup and self.ranks in (0, seat.world_size)
        return same_plan and self.mark.delivered % seat.sharing_ranks == 0


class Places(NamedTuple):
    """`records` has every source that the run has had, and the first `present` of them are the dataset's, in its order.

    `now` is exact unless `is_rounded_up` to the end of its epoch. `rows` are the present sources', `size` is an
    epoch's, and `steps` a pass's in a run by steps. `by_summaries` says how the state's own digests were taken.
    `length` is that of the rows, where sources refit them.
    """

    records: Mapping[str, Record]
    present: int
    now: Position
    rows: int
    size: int
    is_begun: bool
    by_summaries: bool
    steps: int | None = None
    is_rounded_up: bool = False
    course: Underway | None = None
    length: int | None = None

    def to_json(self) -> dict[str, Any]:
        names = list(self.records)
        stored = {
            "sources": [[name, *record] for name, record in self.records.items()],
            "present": self.present,
            "now": self.now.to_json(names),
            "rows": self.rows,
            "size": self.size,
            "begun": self.is_begun,
            "summaries": self.by_summaries,
            "steps": self.steps,
            "rounded": self.is_rounded_up,
            "course": self.course and _course_to_json(self.course, names),
            "length": self.length,
            "rests": _rests_to_json(self.now.rests),
        }
        stored = {key: value for key, value in stored.items() if value}
        return stored | {"check": _check_of(stored)}

    @classmethod
    def from_json(cls, stored: Any) -> "Places":
        records = {
            str(name): Record(str(rows), str(columns), str(costs), float(unit))
            for name, rows, columns, costs, unit in stored["sources"]
        }
        names = list(records)
        now = replace(Position.from_json(stored["now"], names), rests=_rests_from_json(stored.get("rests", ())))
        course = _course_from_json(stored["course"], names, now) if "course" in stored else None
        places = cls(
            records,
            arguments.whole("present", stored["present"], 1),
            now,
            arguments.whole("rows", stored["rows"], 1),
            arguments.whole("size", stored["size"], 1),
            "begun" in stored,
            "summaries" in stored,
            arguments.whole("steps", stored["steps"], 1) if "steps" in stored else None,
            "rounded" in stored,
            course,
            arguments.whole("length", stored["length"], 1) if "length" in stored else None,
        )
        # Written anew, they have the decimal points that a JSON tool may drop, but zlib-ng packs them unlike zlib.
        if stored["check"] != places.to_json()["check"] and stored["check"] != _check_of(stored):
            raise ValueError("its places have been changed")
        return places


def _check_of(stored: Mapping[str, Any]) -> int:
    """The numbers only mean something together, and one that is wrong would lose samples in silence."""
    content = {key: value for key, value in stored.items() if key != "check"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _course_to_json(course: Underway, names: Sequence[str]) -> list[Any]:
    origin, delivered = course.mark
    # Before any batch is delivered, the origin is the same as `now`.
    stored_origin = origin.to_json(names) if delivered else None
    return [stored_origin, delivered, setup_changes(course.setup), course.ranks, course.length]


def _course_from_json(stored: Any, names: Sequence[str], now: Position) -> Underway:
    origin, delivered, setup, ranks, length = stored
    start = replace(Position.from_json(origin, names), rests=now.rests) if origin else now
    mark = Mark(start, arguments.whole("a count of batches", delivered))
    checked_length = None if length is None else arguments.whole("length", length)
    return Underway(mark, setup_from(setup), arguments.whole("ranks", ranks), checked_length)


def _rests_to_json(rests: Mapping[str, Rests]) -> list[Any]:
    return [
        [name, lap, shard, list(map(list, chain))] for name, own in rests.items() for (lap, shard), chain in own.items()
    ]


def _rests_from_json(stored: Any) -> dict[str, Rests]:
    rests: dict[str, dict[tuple[int, int], tuple[Rest, ...]]] = {}
    for name, lap, shard, chain in stored:
        rests.setdefault(str(name), {})[int(lap), int(shard)] = tuple(Rest(int(own), str(rows)) for own, rows in chain)
    return dict(rests)
