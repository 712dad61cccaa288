"""What an epoch holds, in the order in which it is cut among the ranks.

An epoch is a sequence of *draws*. A draw is `row + occurrence * rows`, so it is the row itself unless that is used
more than once: among 100 rows, the first use of row 7 is draw 7 and the second is draw 107.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tarred_datasets.plan.hashing import Ints, Use, Words, derive, derive_each, hashes_each, permutation_each


class Sharded(Protocol):
    @property
    def rows(self) -> int:
        """How many rows there are to draw from."""

    @property
    def shards(self) -> int:
        """How many shards hold the rows."""


class Population(Sharded, Protocol):
    """The rows that epochs draw from, and the rule by which they do."""

    @property
    def size(self) -> int:
        """How many draws an epoch has."""

    @property
    def source_ends(self) -> Ints | None:
        """Where each source's rows end, if a shuffle must keep the pattern in which the sources alternate."""

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        """One epoch, with each shard's rows together. No `seed` means unshuffled; `salt` changes only the order."""

    def heaviest(self, seed: int | None, weights: Ints) -> int | None:
        """The largest total weight that an epoch can have, or None if every epoch holds the same rows."""


@dataclass(frozen=True)
class Shards:
    """Every row once. Shard i holds the rows at `bounds[i]:bounds[i + 1]` of `by_shard`, or those rows themselves."""

    bounds: Ints
    by_shard: Ints | None = None
    source_ends: None = None

    def subset(self, rows: Ints | None) -> "Shards":
        """The given rows, numbered anew in the given order, or all. These shards' rows must be in shard order."""
        if rows is None:
            return self
        shard = np.searchsorted(self.bounds, rows, side="right")
        bounds = np.cumsum(np.bincount(shard, minlength=len(self.bounds)))  # Shards count from 1, so this starts at 0.
        in_shard_order = (np.diff(shard) >= 0).all()
        return Shards(bounds, None if in_shard_order else np.argsort(shard, kind="stable"))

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
        return self.laps(np.array([derive(seed, epoch, salt)], np.uint64))

    def laps(self, subseeds: Words) -> Ints:
        """Every row once for each subseed, in that subseed's order."""
        bounds = np.unique(self.bounds)  # Leaves out the empty shards.
        places = _shuffle_ranges(bounds[:-1], bounds[1:], subseeds)
        return places if self.by_shard is None else self.by_shard[places]

    def heaviest(self, seed: int | None, weights: Ints) -> None:
        return None


def _shuffle_ranges(starts: Ints, stops: Ints, subseeds: Words) -> Ints:
    """Spell out non-empty ranges, shuffled and rotated, for each subseed: 0:3 and 3:7 may give [5, 6, 3, 4, 1, 2, 0].

    Without the rotation, a shard that two runs share would always give its first rows to one and its last to the other.
    """
    order = permutation_each(derive_each(subseeds, Use.SHARDS), len(starts)).ravel()
    words = hashes_each(derive_each(subseeds, Use.ROTATION), len(starts)).ravel()
    starts = starts[order].astype(np.int64)
    stops = stops[order].astype(np.int64)
    rotations = words % (stops - starts).astype(np.uint64)
    pivots = starts + rotations.astype(int)
    # Each range becomes two: pivot:stop, and then start:pivot.
    return spell_ranges(np.stack([pivots, starts], 1).ravel(), np.stack([stops, pivots], 1).ravel())


def spell_ranges(starts: Ints, stops: Ints) -> Ints:
    """The ranges `starts[i]:stops[i]`, one after another: 5:8 and 1:3 give [5, 6, 7, 1, 2]."""
    filled = stops > starts
    starts, stops = starts[filled], stops[filled]
    lengths = stops - starts
    # The result is the running sum of its own differences, which are 1 except where a range begins.
    differences = np.ones(int(lengths.sum()), index_type(int(stops.max(initial=0))))
    beginnings = np.cumsum(lengths) - lengths
    value_before = np.concatenate([[0], stops[:-1] - 1])
    differences[beginnings] = starts - value_before
    return np.cumsum(differences, out=differences)


def index_type(largest: int) -> type[np.int32 | np.int64]:
    """int32 where it will do, which halves the memory of an epoch's order."""
    return np.int32 if largest < 2**31 else np.int64
