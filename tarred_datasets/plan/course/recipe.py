"""How many draws each source gives next, from the weights and from what has been drawn so far."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.mixing import apportion

UNLIMITED = 1 << 62


class Stint(NamedTuple):
    """The weights, in samples, that hold once `start` has been consumed."""

    start: float
    weights: Sequence[float]


@dataclass(frozen=True)
class Recipe:
    """Each list has an item for each source. `shares` are an epoch's draws under the first weights.

    A sample counts for its source's `units` towards the starts of `stints`, and `head_start` was consumed beyond that:
    by sources that are gone, or at another length. A source is *spent* once it has given its `most` draws.
    """

    shares: Sequence[int]
    stints: Sequence[Stint]
    units: Sequence[float]
    most: Sequence[int]
    in_turn: bool = False
    head_start: float = 0.0

    @classmethod
    def of_one(cls, size: int) -> "Recipe":
        return cls([size], [Stint(0, [1.0])], [1.0], [UNLIMITED])

    @property
    def size(self) -> int:
        return sum(self.shares)

    @property
    def changes(self) -> int:
        """How often at most the proportions change over a run."""
        return len(self.stints) - 1 + sum(most < UNLIMITED for most in self.most)

    def first_epoch(self) -> list[int]:
        """The draws of each source in a run's first epoch."""
        nothing = [0] * len(self.shares)
        return [sum(own) for own in zip(nothing, *self.portions(nothing, self.size), strict=True)]

    def portions(self, used: Sequence[int], draws: int, per_step: int = 1, begun: int = 0) -> Iterator[list[int]]:
        """The next `draws` by source, with a portion for each set of proportions. They end early if all is spent.

        Proportions change only between steps of `per_step` draws, the first of which has `begun` draws already.
        """
        if not self.changes:
            yield list(self.shares) if draws == self.size else apportion(draws, self.stints[0].weights)
            return
        used = list(used)
        while draws:
            room = [max(most - own, 0) for most, own in zip(self.most, used, strict=True)]
            weights, until_change = self._now(used, room)
            if not any(weights):
                return
            count = min(draws, ceil_div(begun + until_change, per_step) * per_step - begun)
            portion = _within(count, weights, room)
            yield portion
            used = [before + own for before, own in zip(used, portion, strict=True)]
            draws, begun = draws - sum(portion), (begun + sum(portion)) % per_step

    def _now(self, used: Sequence[int], room: Sequence[int]) -> tuple[list[float], int]:
        """The weights of the sources that are not spent, and in how many draws those may change."""
        consumed = Fraction(self.head_start) + sum(
            Fraction(unit) * own for unit, own in zip(self.units, used, strict=True)
        )
        number = bisect.bisect_right([stint.start for stint in self.stints], consumed) - 1
        weights = [weight if own else 0.0 for weight, own in zip(self.stints[number].weights, room, strict=True)]
        if not any(weights):
            return weights, 0
        whole = sum(map(Fraction, weights))
        parts = [Fraction(weight) / whole for weight in weights]
        until = [own / part for own, part in zip(room, parts, strict=True) if part]
        if number + 1 < len(self.stints):
            per_draw = sum(part * Fraction(unit) for part, unit in zip(parts, self.units, strict=True))
            until.append((Fraction(self.stints[number + 1].start) - consumed) / per_draw)
        return weights, math.ceil(min(until))


def _within(count: int, weights: list[float], room: Sequence[int]) -> list[int]:
    """`apportion`, where what a source has no room for goes to the others."""
    full = [0] * len(weights)
    while any(weights):
        shares = apportion(count - sum(full), weights)
        if not (over := [at for at, share in enumerate(shares) if share > room[at]]):
            return [own + share for own, share in zip(full, shares, strict=True)]
        for at in over:
            full[at], weights[at] = room[at], 0.0
    return full
