"""A place in an epoch as a small JSON-able dict, and back.

A state holds no sample lists: it names each set-up of the epoch so far and the batches delivered under it, and the
plans are replayed. Under "segments", a phase is [delivered, streams, the settings that differ from the phase before],
and then its `ranks` where it has them.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.errors import StateError
from tarred_datasets.plan.course.stored import Places
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.schedule import Phase
from tarred_datasets.plan.setup import MOST_STREAMS, setup_changes, setup_from
from tarred_datasets.plan.versions import PLANNERS, version_of

VERSION = 3

# What brings a state of each version up to this one.
_UPGRADES: dict[int, Callable[[Mapping[str, Any]], Mapping[str, Any]]] = {
    1: lambda stored: {**stored, "columns": {}},
    2: lambda stored: stored,
    VERSION: lambda stored: stored,
}


class Identity(NamedTuple):
    """A digest of a dataset's rows, and one of each further column that makes its samples."""

    rows: str
    columns: Mapping[str, str]


class State(NamedTuple):
    """`costs` has a checksum of each cost that the plans used.

    `surplus` has each source's repeats less its drops in earlier epochs. With `places`, a run can go on under other
    weights, and where those have a `course` it goes on from them in any case, and `history` is empty.
    """

    epoch: int
    history: Sequence[Phase]
    planner: type[Planner]
    data: Identity
    costs: Mapping[str, int]
    surplus: Sequence[int] = ()
    places: Places | None = None

    @property
    def is_begun(self) -> bool:
        """Whether any batch of the epoch has been delivered."""
        return self.places.is_begun if self.places else bool(self.history)

    def to_dict(self) -> dict[str, Any]:
        phases, before = [], None
        for setup, delivered, ranks in self.history:
            changes = {name: value for name, value in setup_changes(setup, before).items() if name != "streams"}
            phases.append([delivered, setup.streams, changes, *([ranks] if ranks else [])])
            before = setup
        return {
            "version": VERSION,
            "planner": version_of(self.planner),
            "data": self.data.rows,
            "columns": dict(self.data.columns),
            "costs": dict(self.costs),
            "epoch": self.epoch,
            "segments": phases,
            **({"surplus": list(self.surplus)} if any(self.surplus) else {}),
            **({"places": self.places.to_json()} if self.places else {}),
        }

    @classmethod
    def from_dict(cls, stored: Any) -> "State":
        try:
            if stored["version"] not in _UPGRADES or stored["planner"] not in PLANNERS:
                raise StateError(
                    f"The state has format {stored['version']!r} and planner {stored['planner']!r}, and this release "
                    f"reads the formats {list(_UPGRADES)} and the planners {list(PLANNERS)}. Upgrade tarred_datasets."
                )
            stored = _UPGRADES[stored["version"]](stored)
            history, setup = [], None
            for delivered, streams, changes, *ranks in stored["segments"]:
                setup = setup_from({**changes, "streams": streams}, setup)
                batches = arguments.whole("a count of batches", delivered, 1)
                history.append(Phase(setup, batches, *(_ranks(count) for count in ranks)))
            epoch, data = (
                arguments.whole("epoch", stored["epoch"]),
                Identity(str(stored["data"]), {**stored["columns"]}),
            )
            surplus = [arguments.whole("surplus", count, None) for count in stored.get("surplus", ())]
            places = Places.from_json(stored["places"]) if "places" in stored else None
            return cls(epoch, history, PLANNERS[stored["planner"]], data, dict(stored["costs"]), surplus, places)
        except (LookupError, TypeError, ValueError, OverflowError, AttributeError) as error:
            raise StateError(
                f"This is not a state of this package ({type(error).__name__}: {error}). "
                "Pass what state_dict() returned, unchanged."
            ) from None


def _ranks(stored: Any) -> int:
    if arguments.whole("a count of ranks", stored, 1) > MOST_STREAMS:
        raise ValueError(f"it names {stored} ranks")
    return int(stored)


def checksum(cost: Floats) -> int:
    return zlib.crc32(np.ascontiguousarray(cost, "<f8").data)
