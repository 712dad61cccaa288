"""Epochs that take only some of the shards, or take them with replacement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.hashing import (
    Ints,
    Use,
    Words,
    derive,
    derive_each,
    hashes_each,
    permutation,
    permutation_each,
)
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.order import Shards, spell_ranges

# A share is rounded to this many decimals before it is rounded up, so that 100 * 0.07 = 7.000000000000001 gives 7.
_SHARE_DECIMALS = 6


class Picks(NamedTuple):
    """Shards as they were drawn. Each gives `counts` rows, from a place that its word decides, and wraps round.

    So a shard that is taken in part does not always lose its end.
    """

    shards: Ints
    counts: Ints
    words: Words


@dataclass(frozen=True)
class Quota:
    """`size` draws from the shards that start at `bounds[:-1]`, none of which is empty."""

    bounds: Ints
    size: int
    replace: bool

    def ranges(self, subseed: int) -> Ints:
        """The quota's rows as lines of (start, stop, the number of times that the shard has been drawn before)."""
        shards, counts, words = self._picks(subseed)
        firsts, ends = self.bounds[shards].astype(np.int64), self.bounds[shards + 1].astype(np.int64)
        starts = firsts + (words % (ends - firsts).astype(np.uint64)).astype(np.int64)
        uses = _times_before(shards)
        up_to_the_end = [starts, np.minimum(starts + counts, ends), uses]
        wrapped = [firsts, firsts + starts + counts - ends, uses]
        ranges = np.stack([*up_to_the_end, *wrapped], 1).reshape(-1, 3)
        filled: Ints = ranges[ranges[:, 1] > ranges[:, 0]]
        return filled

    def most_weight(self, weights: Ints) -> int:
        """A weight that the quota's draws cannot exceed in any epoch. `weights` are in shard order."""
        shard_weights = self.shard_weights(weights)
        highest_mean = int(ceil_div(shard_weights, np.diff(self.bounds)).max())
        # Whole shards weigh no more than that mean for each row. The one taken in part weighs no more than whole.
        bound_by_shards = self.size * highest_mean + int(shard_weights.max())
        bound_by_rows = self.size * int(weights[self.bounds[0] : self.bounds[-1]].max())
        return min(bound_by_shards, bound_by_rows)

    def shard_weights(self, weights: Ints) -> Ints:
        return np.add.reduceat(weights[: self.bounds[-1]], self.bounds[:-1], dtype=np.int64)

    def _picks(self, subseed: int) -> Picks:
        """Whole shards until the quota is met, the last in part. A lap draws as many shards as there are."""
        sizes = np.diff(self.bounds).astype(np.int64)
        laps = ceil_div(self.size, int(sizes.sum()))
        shards: Ints
        while True:
            lap_subseeds = derive_each(subseed, np.arange(laps))
            if self.replace:
                shards = (hashes_each(lap_subseeds, len(sizes)) % np.uint64(len(sizes))).astype(np.int64).ravel()
            else:
                shards = permutation_each(lap_subseeds, len(sizes)).ravel()
            if sizes[shards].sum() >= self.size:
                break
            laps *= 2
        left = self.size - (np.cumsum(sizes[shards]) - sizes[shards])
        shards, left = shards[left > 0], left[left > 0]
        words = derive_each(lap_subseeds[np.arange(len(shards)) // len(sizes)], Use.ROTATION, left)
        return Picks(shards, np.minimum(sizes[shards], left), words)


@dataclass(frozen=True)
class Sampled:
    """Whole shards are drawn until a quota is met, the last in part. `seed` serves when nothing is shuffled."""

    base: Shards
    quotas: Sequence[Quota]
    seed: int
    source_ends: None = None

    @property
    def rows(self) -> int:
        return self.base.rows

    @property
    def size(self) -> int:
        return sum(quota.size for quota in self.quotas)

    @property
    def shards(self) -> int:
        return self.base.shards

    def ranges(self, seed: int | None, epoch: int, salt: int) -> tuple[Ints, Ints, Ints]:
        """The epoch as ranges of rows in shard order: their starts, their stops, and the occurrence of each."""
        subseed = derive(self.seed if seed is None else seed, epoch, salt, Use.PICKS)
        ranges = np.concatenate([quota.ranges(derive(subseed, number)) for number, quota in enumerate(self.quotas)])
        starts, stops, occurrences = ranges[permutation(subseed, len(ranges))].T
        return starts, stops, occurrences

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        starts, stops, occurrences = self.ranges(seed, epoch, salt)
        places = spell_ranges(starts, stops)
        rows = places if self.base.by_shard is None else self.base.by_shard[places]
        draws: Ints = rows + np.repeat(occurrences * self.rows, stops - starts)
        return draws

    def heaviest(self, seed: int | None, weights: Ints) -> int:
        weights = self.in_shard_order(weights)
        return sum(quota.most_weight(weights) for quota in self.quotas)

    def in_shard_order(self, column: Ints) -> Ints:
        return column if self.base.by_shard is None else column[self.base.by_shard]


def sample(
    bounds: Ints, base: Shards, picks: Sequence[tuple[int, int, float, bool]], size: int | None, seed: int
) -> Sampled:
    """Turn picks, each (first row, end row, the part of those rows that an epoch takes, replace), into quotas.

    `picks` are in the rows of `bounds`, from which `base` may be a selection. With a `size`, the picks share that many
    draws in proportion, and all draw with replacement.
    """
    picked_bounds, shares, replacements = [], [], []
    for first_row, end_row, part, replace in picks:
        first = np.searchsorted(bounds, first_row, side="left")
        stop = np.searchsorted(bounds, end_row, side="right")
        own_bounds = np.unique(base.bounds[first:stop])  # Leaves out the empty shards.
        picked_bounds.append(own_bounds)
        shares.append(float(own_bounds[-1] - own_bounds[0]) * part)
        replacements.append(bool(size) or replace)
    sizes = apportion(size, shares) if size else [math.ceil(round(share, _SHARE_DECIMALS)) for share in shares]
    quotas = map(Quota, picked_bounds, sizes, replacements)
    return Sampled(base, [quota for quota in quotas if quota.size], seed)


def _times_before(values: Ints) -> Ints:
    """How often each value has come before: [7, 2, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(values, kind="stable")
    times = np.empty(len(values), np.int64)
    times[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return times
