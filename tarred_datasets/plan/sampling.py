"""Epochs that take only some of the shards, or take them with replacement."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tarred_datasets.plan.hashing import Ints, Use, derive, hashes, permutation
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.order import Shards, spell_runs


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
    turns: None = None

    @property
    def rows(self) -> int:
        return self.base.rows

    @property
    def size(self) -> int:
        return sum(quota.size for quota in self.quotas)

    @property
    def shards(self) -> int:
        return self.base.shards

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        key = derive(self.seed if seed is None else seed, epoch, salt, Use.PICKS)
        runs = np.array([run for number, quota in enumerate(self.quotas) for run in _runs(quota, derive(key, number))])
        starts, stops, occurrences = runs[permutation(key, len(runs))].T
        places = spell_runs(starts, stops)
        rows = places if self.base.by_shard is None else self.base.by_shard[places]
        draws: Ints = rows + np.repeat(occurrences * self.rows, stops - starts)
        return draws

    def heaviest(self, seed: int | None, weights: Ints) -> int:
        weights, total = weights if self.base.by_shard is None else weights[self.base.by_shard], 0
        for bounds, size, _ in self.quotas:
            own = weights[bounds[0] : bounds[-1]].astype(np.int64)
            sums = np.add.reduceat(own, bounds[:-1] - bounds[0])
            total += min(size * int((-(-sums // np.diff(bounds))).max()) + int(sums.max()), size * int(own.max()))
        return total


def sample(
    bounds: Ints, base: Shards, picks: Sequence[tuple[int, int, float, bool]], size: int | None, seed: int
) -> Sampled:
    """`picks` are in the rows of `bounds`, from which `base` may be a selection. A `size` sets replacement for all."""
    parts = [
        np.unique(base.bounds[slice(*np.searchsorted(bounds, [first, stop + 0.5]))]) for first, stop, _, _ in picks
    ]
    shares = [float(own[-1] - own[0]) * pick[2] for own, pick in zip(parts, picks, strict=True)]
    sizes = apportion(size, shares) if size else [math.ceil(round(share, 6)) for share in shares]
    quotas = (Quota(own, count, bool(size) or pick[3]) for own, count, pick in zip(parts, sizes, picks, strict=True))
    return Sampled(base, [quota for quota in quotas if quota.size], seed)


def _runs(quota: Quota, key: int) -> Iterator[tuple[int, int, int]]:
    """Ranges of rows, each with the number of times that its shard has been drawn before."""
    bounds, left = quota.bounds.tolist(), quota.size
    uses = [0] * (len(bounds) - 1)
    for lap in itertools.count():
        own = derive(key, lap)
        for shard in (
            hashes(own, len(uses)) % np.uint64(len(uses)) if quota.replace else permutation(own, len(uses))
        ).tolist():
            rows = bounds[shard + 1] - bounds[shard]
            start, count = derive(own, Use.ROTATION, left) % rows, min(rows, left)
            yield bounds[shard] + start, bounds[shard] + min(start + count, rows), uses[shard]
            if start + count > rows:
                yield bounds[shard], bounds[shard] + start + count - rows, uses[shard]
            uses[shard] += 1
            if not (left := left - count):
                return
