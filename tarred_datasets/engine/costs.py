"""The numbers that a plan asks of each row, and the check of a dataset's answer."""

import enum
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.histogram import Histogram


class Cost(enum.StrEnum):
    DURATION = "duration"
    """The most seconds that the sample can come to, for `batch_duration` and bins."""

    TOKENS = "tokens"
    """The most tokens that it can come to, for `batch_tokens` and bins."""

    LENGTH = "length"
    """Its size in any unit, for bucketing under `batch_size` alone."""

    SECONDS = "seconds"
    """Its seconds before augmentation, for mixing by hours."""


class ShardCost(NamedTuple):
    """A cost that can be had without a column of all rows. Shards are numbered as in `Rows.shard_bounds`."""

    histogram: Histogram
    of_shard: Callable[[int], Floats]
    """The checked costs of one shard's rows, equal to their part of the dataset's `cost`."""

    def through(self, longest: Callable[[Floats], Floats]) -> "ShardCost":
        """These costs after a function that keeps their order. The total grows as the tops do."""
        old, counts = self.histogram.tops, self.histogram.counts
        if np.array_equal(tops := np.maximum.accumulate(np.asarray(longest(old), float)), old):
            return ShardCost(self.histogram, partial(_after, longest, self.of_shard))
        rows = counts.sum(axis=0, dtype=np.int64)
        total = self.histogram.total * math.fsum(tops * rows) / (math.fsum(old * rows) or 1)
        tops, firsts = np.unique(tops, return_index=True)
        if len(tops) < len(old):
            counts = np.add.reduceat(counts, firsts, axis=1, dtype=np.int64)
        return ShardCost(Histogram(tops, counts, total), partial(_after, longest, self.of_shard))


def _after(longest: Callable[[Floats], Floats], of_shard: Callable[[int], Floats], shard: int) -> Floats:
    return np.asarray(longest(of_shard(shard)), float)


def checked_cost(given: object, origin: str, rows: Rows, chosen: Ints | None) -> Floats:
    """The chosen rows' part of a column of costs. `origin` says where it is from, for a message."""
    try:
        cost = np.asarray(given, float)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{origin} must give numbers ({error}). Return one for each row.") from None
    if cost.shape != (len(rows),):
        raise ConfigError(
            f"{origin} has the shape {cost.shape}, and the dataset has {len(rows)} rows. Return one number for each "
            "of self.rows, also in a subset."
        )
    if chosen is not None:
        cost = cost[chosen]
    if not cost.min() >= 0:  # A NaN makes the least a NaN.
        at = int(np.argmin(cost >= 0))
        row = at if chosen is None else chosen.item(at)
        raise ConfigError(
            f"{origin} is {cost[at]} for {rows.file_id(row)!r} ({rows.place(row)}). Give every sample a number of at "
            "least 0, or select the others."
        )
    return cost
