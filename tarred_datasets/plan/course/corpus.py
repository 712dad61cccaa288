"""What a course knows of its sources."""

import bisect
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from tarred_datasets.plan.course.places import distinct
from tarred_datasets.plan.hashing import Floats, Ints, Use, derive, permutation
from tarred_datasets.plan.histogram import Histogram
from tarred_datasets.plan.order import Shards, spell_ranges
from tarred_datasets.plan.sampling import Sampled

ORDERS = 8
"""A source of a Mix goes round so many orders of its shards. That they are few is what bounds its heaviest epoch."""

_USES_IN_A_LAP = 1 << 10  # Occurrences that a lap of drawn shards may give to one row. Any further ones are alike.
_MOST_LAPS = 1 << 20  # Keeps those occurrences below the ones that mark repeats.


class ShardParts(NamedTuple):
    """Ranges of a source's rows in shard order, each within one shard."""

    starts: Ints
    stops: Ints
    occurrences: Ints


class CostsBySource(Protocol):
    """The costs of all sources' rows, which are numbered one source after another."""

    def costs_at(self, name: str, rows: Ints) -> Floats: ...

    def histogram(self, name: str, source: int) -> Histogram: ...

    def remembered(self, source: int, costs: list[str], key: object, build: Callable[[], Ints]) -> Ints:
        """What `build` makes of these costs of a source, from an earlier run if that is possible."""


@dataclass(frozen=True)
class Corpus:
    """One source. `name` is what states know it by, and `first_row` is in the numbering of all sources.

    A lap has each of the rows once, or with `sampled`, what that draws for an epoch. Only a source that is `alone` has
    a new order in every lap. One that `refits` has other rows in every lap, which the seed decides.
    """

    name: str
    number: int
    first_row: int
    shards: Shards
    sampled: Sampled | None
    alone: bool
    refits: bool = False

    @property
    def lap_size(self) -> int:
        return (self.sampled or self.shards).size

    def laps(self, seed: int | None, first: int, stop: int) -> ShardParts:
        """The laps from `first` to before `stop`, one after another. No `seed` means unshuffled."""
        numbers = np.arange(first, stop)
        if self.sampled is not None:
            each = [self.sampled.ranges(seed, lap, 0) for lap in numbers.tolist()]
            starts, stops, uses = map(np.concatenate, zip(*each, strict=True))
            lap = np.repeat(numbers, [len(own[0]) for own in each])
            return ShardParts(starts, stops, lap % _MOST_LAPS * _USES_IN_A_LAP + np.minimum(uses, _USES_IN_A_LAP - 1))
        kinds, kind_of_lap = np.unique(numbers if self.alone else numbers % ORDERS, return_inverse=True)
        shards = np.stack([self._order(seed, kind) for kind in kinds.tolist()])[kind_of_lap].ravel()
        return ShardParts(self._bounds[shards], self._bounds[shards + 1], np.repeat(numbers, len(self._bounds) - 1))

    def shard_of(self, places: Ints) -> Ints:
        """The shard of each place in shard order, as `shards.bounds` numbers it."""
        return np.searchsorted(self.shards.bounds, places, side="right") - 1

    def rows_in(self, starts: Ints, stops: Ints) -> Ints:
        """The rows of ranges in shard order, in the numbering of all sources."""
        places = spell_ranges(starts, stops)
        rows = places if self.shards.by_shard is None else self.shards.by_shard[places]
        return rows.astype(np.int64) + self.first_row

    @cached_property
    def _bounds(self) -> Ints:
        return distinct(self.shards.bounds).astype(np.int64)  # Leaves out the empty shards.

    def _order(self, seed: int | None, kind: int) -> Ints:
        count = len(self._bounds) - 1
        if seed is None:
            return np.arange(count)
        return permutation(derive(seed, Use.SOURCE, zlib.crc32(self.name.encode(errors="replace")), kind), count)


@dataclass(frozen=True)
class Corpora:
    """All sources by name, in the order of their rows."""

    named: Mapping[str, Corpus]
    costs: CostsBySource

    @cached_property
    def rows(self) -> int:
        return sum(corpus.shards.rows for corpus in self.named.values())

    @cached_property
    def shards(self) -> int:
        return sum(corpus.shards.shards for corpus in self.named.values())

    @property
    def is_one_dataset(self) -> bool:
        """As against a Mix, even of one."""
        return any(corpus.alone for corpus in self.named.values())

    @cached_property
    def refit(self) -> bool:
        """Whether any of them does."""
        return any(corpus.refits for corpus in self.named.values())

    def holding(self, row: int) -> Corpus:
        return self._listed[bisect.bisect_right(self._first_rows, row) - 1]

    def numbers_of(self, draws: Ints) -> Ints:
        """The number of each draw's source."""
        return np.searchsorted(self._first_rows, draws % self.rows, side="right") - 1

    def count_shards(self, draws: Ints) -> int:
        """About how many shards the draws are from. It is exact unless a subset has put its rows in another order."""
        starts = np.concatenate([corpus.first_row + corpus.shards.bounds[:-1] for corpus in self.named.values()])
        return len(distinct(np.searchsorted(starts, draws % self.rows, side="right")))

    @cached_property
    def _listed(self) -> list[Corpus]:
        return list(self.named.values())

    @cached_property
    def _first_rows(self) -> list[int]:
        return [corpus.first_row for corpus in self._listed]
