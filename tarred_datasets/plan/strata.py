"""Drawing shards with replacement so that all epochs weigh about the same.

The steps of an epoch must allow for the heaviest. Where shards are sorted by length, that one draws only the longest
shard, and the batches of a usual epoch are mostly empty. So shards of like mean weight form a *stratum*, and every
epoch takes each stratum's share of the draws from within it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.hashing import Ints, Use, derive, hashes
from tarred_datasets.plan.sampling import Picks, Quota, Sampled

# Shards are drawn freely while the mean weight of a row is at least this percentage of that in the heaviest shard.
_FULL_ENOUGH = 85
# The means within a stratum differ by up to one part in so many of the mean of all rows, and batches are emptier by
# about half of that. Narrower strata hold fewer shards, so that epochs differ less.
_FINENESS = 10


def stratified(sampled: Sampled, weights: Ints) -> Sampled | None:
    """The population with strata in each quota whose shards differ much in weight. None if there is none."""
    weights = sampled.in_shard_order(weights)
    quotas = [_with_strata(quota, weights) for quota in sampled.quotas]
    return replace(sampled, quotas=quotas) if any(isinstance(quota, _StratifiedQuota) for quota in quotas) else None


def _with_strata(quota: Quota, weights: Ints) -> Quota:
    shard_weights, sizes = quota.shard_weights(weights), np.diff(quota.bounds)
    means = ceil_div(shard_weights, sizes)
    mean, highest = int(shard_weights.sum() // sizes.sum()), int(means.max())
    if not quota.replace or 100 * mean >= _FULL_ENOUGH * highest:
        return quota
    stratum = (highest - means) * _FINENESS // mean
    strata = [np.flatnonzero(stratum == number) for number in np.unique(stratum)]
    return _StratifiedQuota(quota.bounds, quota.size, quota.replace, strata)


@dataclass(frozen=True)
class _StratifiedQuota(Quota):
    """`strata` has the shards of each stratum."""

    strata: Sequence[Ints]

    def most_weight(self, weights: Ints) -> int:
        """The sum of the most that each stratum's share can weigh."""
        sizes = np.diff(self.bounds)
        means = ceil_div(self.shard_weights(weights), sizes)
        highest_mean = np.empty_like(means)  # Of each shard's stratum.
        for shards in self.strata:
            highest_mean[shards] = means[shards].max()
        own, starts = weights[self.bounds[0] : self.bounds[-1]], self.bounds[:-1] - self.bounds[0]
        heaviest_row = np.maximum.reduceat(own, starts)
        excess = np.add.reduceat(np.maximum(own - np.repeat(highest_mean, sizes), 0), starts)
        weight = 0
        for shards in self.strata:
            count = ceil_div(self.size * int(sizes[shards].sum()), len(own))
            # Two shards are taken in part, and may give only their rows that are above the mean.
            bound_by_shards = count * int(highest_mean[shards[0]]) + 2 * int(excess[shards].max())
            weight += min(bound_by_shards, count * int(heaviest_row[shards].max()))
        return weight

    def _picks(self, subseed: int) -> Picks:
        sizes = np.diff(self.bounds).astype(np.int64)
        rows_before = np.cumsum([0, *(sizes[shards].sum() for shards in self.strata)]).tolist()
        # A random offset rounds each share up or down, so that it is exact on average.
        offset = derive(subseed, Use.SPLIT) % rows_before[-1]
        shares = np.diff([(rows * self.size + offset) // rows_before[-1] for rows in rows_before]).tolist()
        picked, counts = [], []
        for number, (shards, share) in enumerate(zip(self.strata, shares, strict=True)):
            places, own_counts = _draw(sizes[shards], share, derive(subseed, Use.PICKS, number))
            picked.append(shards[places])
            counts.append(own_counts)
        words = hashes(derive(subseed, Use.ROTATION), sum(map(len, picked)))
        return Picks(np.concatenate(picked), np.concatenate(counts), words)


def _draw(sizes: Ints, share: int, subseed: int) -> tuple[Ints, Ints]:
    """Shards with replacement, and how many rows each gives, up to `share` in all.

    The draws begin as if they had been going on for ever: at a random row, with what is left of its shard. Beginning
    with a whole shard would favour the rows of small shards.
    """
    ends = np.cumsum(sizes)
    row = derive(subseed, Use.ROTATION) % int(ends[-1])
    first = np.searchsorted(ends, row, side="right")
    further = ceil_div(share * len(sizes), int(ends[-1]))
    while True:
        shards = np.append(first, (hashes(subseed, further) % np.uint64(len(sizes))).astype(np.int64))
        rows_so_far = np.cumsum(np.append(ends[first] - row, sizes[shards[1:]]))
        if rows_so_far[-1] >= share:
            break
        further *= 2
    counts = np.diff(np.minimum(rows_so_far, share), prepend=0)
    return shards[counts > 0], counts[counts > 0]
