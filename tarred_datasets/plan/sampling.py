"""Epochs that take only some of the shards, or take them with replacement."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.hashing import Ints, Use, derive, hashes, permutation
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.order import Shards, spell_ranges

# A share is rounded to this many decimals before it is rounded up, so that 100 * 0.07 = 7.000000000000001 gives 7.
_SHARE_DECIMALS = 6


class Quota(NamedTuple):
    """`size` draws from the shards that start at `bounds[:-1]`, none of which is empty."""

    bounds: Ints
    size: int
    replace: bool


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
        ranges: list[tuple[int, int, int]] = []
        for number, quota in enumerate(self.quotas):
            ranges.extend(_ranges(quota, derive(subseed, number)))
        starts, stops, occurrences = np.array(ranges)[permutation(subseed, len(ranges))].T
        return starts, stops, occurrences

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        starts, stops, occurrences = self.ranges(seed, epoch, salt)
        places = spell_ranges(starts, stops)
        rows = places if self.base.by_shard is None else self.base.by_shard[places]
        draws: Ints = rows + np.repeat(occurrences * self.rows, stops - starts)
        return draws

    def heaviest(self, seed: int | None, weights: Ints) -> int:
        if self.base.by_shard is not None:
            weights = weights[self.base.by_shard]
        return sum(_most_weight(quota, weights) for quota in self.quotas)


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


def _most_weight(quota: Quota, weights: Ints) -> int:
    """A weight that the quota's draws cannot exceed in any epoch. `weights` are in shard order."""
    first, stop = quota.bounds[0], quota.bounds[-1]
    row_weights = weights[first:stop].astype(np.int64)
    shard_weights = np.add.reduceat(row_weights, quota.bounds[:-1] - first)
    highest_mean = int(ceil_div(shard_weights, np.diff(quota.bounds)).max())
    # Whole shards weigh no more than that mean for each row. The one that is taken in part weighs no more than whole.
    bound_by_shards = quota.size * highest_mean + int(shard_weights.max())
    bound_by_rows = quota.size * int(row_weights.max())
    return min(bound_by_shards, bound_by_rows)


def _ranges(quota: Quota, subseed: int) -> Iterator[tuple[int, int, int]]:
    """The quota's rows as (start, stop, the number of times that the shard has been drawn before).

    A shard is read from a random row on and wraps round, so one that is taken in part does not always lose its end.
    """
    bounds = quota.bounds.tolist()
    shards = len(bounds) - 1
    uses = [0] * shards
    left = quota.size
    for lap in itertools.count():
        lap_subseed = derive(subseed, lap)
        drawn = hashes(lap_subseed, shards) % np.uint64(shards) if quota.replace else permutation(lap_subseed, shards)
        for shard in drawn.tolist():
            first, end = bounds[shard], bounds[shard + 1]
            rows = end - first
            count = min(rows, left)
            start = first + derive(lap_subseed, Use.ROTATION, left) % rows
            yield start, min(start + count, end), uses[shard]
            wrapped = start + count - end
            if wrapped > 0:
                yield first, first + wrapped, uses[shard]
            uses[shard] += 1
            left -= count
            if not left:
                return
