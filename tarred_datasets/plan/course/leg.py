"""A leg: some draws that are planned together, in a form that a state can hold and any rank can replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div, equal_part
from tarred_datasets.plan.course.places import edges_from_json, edges_to_json
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.setup import Setup, setup_changes, setup_from


@dataclass(frozen=True)
class Leg:
    """`takes` has the spots of each source, and `seed` orders their laps. All of an earlier leg's `scrap` goes in too.

    Each stream has `steps` batches, of `size` draws each if that is not None. With `rounds`, each stream has so many
    windows of its own. With none, the leg is small enough for every rank to plan all of it.
    """

    setup: Setup
    seed: int | None
    subseed: int
    in_turn: bool
    takes: Mapping[str, Ints]
    scrap: "Scrap | None"
    steps: int = 0
    size: int | None = None
    rounds: int = 0

    def round_start(self, number: int) -> int:
        """The first step of a round."""
        return self.steps * number // self.rounds

    def round_of(self, step: int) -> int:
        return ceil_div((step + 1) * self.rounds, self.steps) - 1

    def sources(self) -> set[str]:
        """All that a replay of the leg draws from."""
        return {*self.takes, *(self.scrap.leg.sources() - self.scrap.without if self.scrap else ())}

    def replays_without(self, names: set[str]) -> bool:
        """Whether the other sources' part of the leg can be told once these are gone. Their counts must suffice."""
        if names.isdisjoint(self.sources()):
            return True
        by_counts_alone = bool(self.rounds) and self.setup.by_count and not self.setup.costs
        return by_counts_alone and (self.scrap is None or self.scrap.leg.replays_without(names))

    def to_json(self) -> list[Any]:
        takes = [[name, edges_to_json(edges)] for name, edges in self.takes.items()]  # Their order matters.
        shape = [self.seed, str(self.subseed), self.in_turn, self.steps, self.size, self.rounds]
        return [setup_changes(self.setup), *shape, takes, self.scrap and self.scrap.to_json()]

    @classmethod
    def from_json(cls, stored: Any) -> "Leg":
        setup, seed, subseed, in_turn, steps, size, rounds, takes, scrap = stored
        return cls(
            setup_from(setup),
            None if seed is None else arguments.whole("seed", seed, None),
            int(subseed),
            bool(in_turn),
            {name: edges_from_json(edges, endless=False) for name, edges in takes},
            scrap and Scrap.from_json(scrap),
            arguments.whole("steps", steps, 1),
            None if size is None else arguments.whole("size", size, 1),
            arguments.whole("rounds", rounds),
        )


class Scrap(NamedTuple):
    """What a leg has left once it has delivered so many batches over all streams.

    With `begun_only`, that is the rest of the round that it stopped in, since the later ones went back to the sources.
    The draws of the sources that `without` names are no part of it.
    """

    leg: Leg
    delivered: int
    begun_only: bool = False
    without: frozenset[str] = frozenset()

    @property
    def rounds(self) -> range:
        """The rounds that it is made of."""
        leg = self.leg
        step = self.delivered // leg.setup.streams
        first = leg.round_of(step)
        if not self.begun_only:
            return range(first, leg.rounds)
        is_begun = self.delivered > leg.round_start(first) * leg.setup.streams
        return range(first, first + is_begun)

    def steps_done(self, stream: int) -> int:
        """Batches go out step by step, so 7 over 3 streams are three of the first stream's and two of each other's."""
        return equal_part(self.delivered, stream, self.leg.setup.streams)

    def to_json(self) -> list[Any]:
        return [self.leg.to_json(), self.delivered, self.begun_only, sorted(self.without)]

    @classmethod
    def from_json(cls, stored: Any) -> "Scrap":
        leg, delivered, begun_only, without = stored
        batches = arguments.whole("a count of batches", delivered)
        return cls(Leg.from_json(leg), batches, bool(begun_only), frozenset(map(str, without)))
