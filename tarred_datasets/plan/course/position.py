"""Where a run stands, in terms that hold under any set-up and any weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from tarred_datasets import arguments
from tarred_datasets.plan.course.leg import Scrap
from tarred_datasets.plan.course.places import Place, count_of, edges_from_json, edges_to_json
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.laps import Rest
from tarred_datasets.plan.setup import Setup

Rests: TypeAlias = Mapping[tuple[int, int], tuple[Rest, ...]]
"""What earlier lengths left of a source's begun shards, by lap and shard."""


class Carried(NamedTuple):
    """What a source has delivered, less what its place and surplus stand for now that rows have another length."""

    samples: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Position:
    """`places` has every source that the run has ever had, and `seed` orders their laps.

    The draws of `scrap` count as used there, and come first. `due` has the draws that the epoch has still to take after
    those, or is None at an epoch's start. `surplus` is what each source has delivered beyond its used spots: repeats
    less drops. In a run by steps, `step` counts from the run's start and `epoch` only tells its routes apart.
    `rests` has the sources whose rows had another length earlier in a lap that is not over. `Places` stores them.
    `carried` keeps the counts of a run whole across such changes.
    """

    seed: int | None
    places: Mapping[str, Place]
    epoch: int = 0
    step: int = 0
    due: Mapping[str, int] | None = None
    scrap: Scrap | None = None
    surplus: Mapping[str, int] = field(default_factory=dict)
    rests: Mapping[str, Rests] = field(default_factory=dict)
    carried: Mapping[str, Carried] = field(default_factory=dict)

    @property
    def starts_epoch(self) -> bool:
        return self.due is None and self.scrap is None

    @property
    def setups(self) -> list[Setup]:
        """Those of the legs that must be replayed to find the leftovers."""
        setups, scrap = [], self.scrap
        while scrap is not None:
            setups.append(scrap.leg.setup)
            scrap = scrap.leg.scrap
        return setups

    @property
    def costs(self) -> set[str]:
        """The costs that such a replay depends on."""
        return {name for setup in self.setups for name in setup.costs}

    @property
    def replayed(self) -> set[str]:
        """The sources whose costs it asks for."""
        return self.scrap.leg.sources() - self.scrap.without if self.scrap and self.costs else set()

    def after_taking(self, spots: Mapping[str, Ints]) -> "Position":
        return self._moved(spots, -1)

    def after_returning(self, spots: Mapping[str, Ints]) -> "Position":
        return self._moved(spots, 1)

    def to_json(self, names: Sequence[str]) -> dict[str, Any]:
        """Sources are listed in the order of `names`, which spares repeating those."""
        places = [self.places[name] for name in names]
        carried = [self.carried.get(name, Carried()) for name in names]
        stored = {
            "seed": self.seed,
            "epoch": self.epoch,
            "step": self.step,
            "places": [place.first if len(place.edges) == 1 else edges_to_json(place.edges) for place in places],
            "due": None if self.due is None else [self.due.get(name, 0) for name in names],
            "scrap": self.scrap and self.scrap.to_json(),
            "surplus": [self.surplus.get(name, 0) for name in names] if any(self.surplus.values()) else None,
            "carried": [list(own) for own in carried] if any(map(any, carried)) else None,
        }
        return {key: value for key, value in stored.items() if value is not None}

    @classmethod
    def from_json(cls, stored: Any, names: Sequence[str]) -> "Position":
        def by_name(key: str, least: int | None) -> dict[str, int]:
            return {name: arguments.whole(key, count, least) for name, count in zip(names, stored[key], strict=True)}

        edges = (edges_from_json([own] if isinstance(own, int) else own, endless=True) for own in stored["places"])
        carried = (Carried(*(arguments.whole("carried", n, None) for n in own)) for own in stored.get("carried", ()))
        return cls(
            arguments.whole("seed", stored["seed"], None) if "seed" in stored else None,
            dict(zip(names, map(Place, edges), strict=True)),
            arguments.whole("epoch", stored["epoch"]),
            arguments.whole("step", stored["step"]),
            by_name("due", 0) if "due" in stored else None,
            Scrap.from_json(stored["scrap"]) if "scrap" in stored else None,
            by_name("surplus", None) if "surplus" in stored else {},
            carried=dict(zip(names, carried, strict=True)) if "carried" in stored else {},
        )

    def _moved(self, spots: Mapping[str, Ints], sign: int) -> "Position":
        places = {name: self.places[name].toggled(edges) for name, edges in spots.items()}
        due = self.due and {
            **self.due,
            **{name: self.due.get(name, 0) + sign * count_of(edges) for name, edges in spots.items()},
        }
        return replace(self, places={**self.places, **places}, due=due)
