"""What an epoch holds, in the order in which it is cut among the ranks.

An epoch is a sequence of *draws*. A draw is `row + occurrence * rows`, so it is the row itself unless that is used
more than once.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tarred_datasets.plan.hashing import Ints, Use, derive, hashes, permutation


class Population(Protocol):
    @property
    def rows(self) -> int:
        """How many rows there are to draw from."""

    @property
    def size(self) -> int:
        """How many draws an epoch has."""

    @property
    def shards(self) -> int:
        """How many shards hold the rows."""

    @property
    def turns(self) -> Ints | None:
        """Where each source's rows end, if the sources must keep their turns through a shuffle."""

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        """One epoch, with each shard's rows together. No `seed` means unshuffled; `salt` changes only the order."""

    def heaviest(self, seed: int | None, weights: Ints) -> int | None:
        """The largest total weight that an epoch can have, or None if every epoch holds the same rows."""


@dataclass(frozen=True)
class Shards:
    """Every row once. Shard i holds the rows at `bounds[i]:bounds[i + 1]` of `by_shard`, or those rows themselves."""

    bounds: Ints
    by_shard: Ints | None = None
    turns: None = None

    def subset(self, rows: Ints) -> "Shards":
        """The given rows, numbered anew in the given order. These shards' rows must be in shard order."""
        shard = np.searchsorted(self.bounds, rows, side="right")
        bounds = np.cumsum(np.bincount(shard, minlength=len(self.bounds)))
        return Shards(bounds, np.argsort(shard, kind="stable") if (np.diff(shard) < 0).any() else None)

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])

    @property
    def size(self) -> int:
        return self.rows

    @property
    def shards(self) -> int:
        return int(np.count_nonzero(np.diff(self.bounds)))

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        if seed is None:
            return np.arange(self.rows, dtype=index_type(self.rows))
        bounds = np.unique(self.bounds)
        places = shuffle_runs(bounds[:-1], bounds[1:], derive(seed, epoch, salt))
        return places if self.by_shard is None else self.by_shard[places]

    def heaviest(self, seed: int | None, weights: Ints) -> None:
        return None


def shuffle_runs(starts: Ints, stops: Ints, key: int) -> Ints:
    """Spell out non-empty ranges in a shuffled order, each rotated so that a cut through it moves with the key."""
    order = permutation(derive(key, Use.SHARDS), len(starts))
    starts, stops = starts[order].astype(np.int64), stops[order].astype(np.int64)
    turns = starts + (hashes(derive(key, Use.ROTATION), len(starts)) % (stops - starts).astype(np.uint64)).astype(int)
    return spell_runs(np.stack([turns, starts], 1).ravel(), np.stack([stops, turns], 1).ravel())


def spell_runs(starts: Ints, stops: Ints) -> Ints:
    """The ranges `starts[i]:stops[i]`, one after another."""
    starts, stops = starts[stops > starts], stops[stops > starts]
    lengths = stops - starts
    steps = np.ones(int(lengths.sum()), index_type(int(stops.max(initial=0))))
    steps[np.cumsum(lengths) - lengths] = starts - np.concatenate([[1], stops[:-1]]) + 1
    return np.cumsum(steps, out=steps)


def index_type(largest: int) -> type[np.int32 | np.int64]:
    return np.int32 if largest < 2**31 else np.int64
