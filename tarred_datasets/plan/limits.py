"""Every cap and bucket rule, reduced to one number per row: the largest batch that the row may be in."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.setup import Setup

Costs = Callable[[str], Floats]
"""Gives a column by name: "duration" or "tokens", which caps count, or "length", which bucketing sorts by."""

SOURCE_NUMBER = "source number"  # A column that the engine gives, not the plugins.
FULL_BATCH = 1 << 24  # The weight of a full batch. It also bounds the size of one.

_CHUNK = 1 << 16


class Limits:
    """A batch is valid if its rows share a `group` and none has a `limit` below its size. Both are built on demand."""

    def __init__(self, setup: Setup, costs: Costs, rows: int) -> None:
        self._setup = setup
        self._costs = costs
        self._rows = rows

    @cached_property
    def length(self) -> Floats:
        return self._costs(self._setup.length)

    @cached_property
    def group(self) -> Ints | None:
        """The first bin that holds each row; one past the last if none does; or else its source."""
        bins = self._setup.bucket_duration_bins
        if not bins:
            return self._costs(SOURCE_NUMBER).astype(np.int16) if self._setup.source_batch_size else None
        columns = [self._costs(name) for name in ("duration", "tokens")[: len(bins[0])]]
        group = np.full(self._rows, len(bins), np.int16)
        for number, bounds in reversed(list(enumerate(bins))):
            group[np.all([column <= bound for column, bound in zip(columns, bounds, strict=True)], axis=0)] = number
        return group

    @cached_property
    def limit(self) -> Ints:
        setup = self._setup
        limit = np.full(self._rows, min(setup.batch_size or FULL_BATCH, FULL_BATCH), np.int32)
        for name, cap in (("duration", setup.batch_duration), ("tokens", setup.batch_tokens)):
            if cap is None:
                continue
            column = self._costs(name)
            for start in range(0, self._rows, _CHUNK):
                cost, part = column[start : start + _CHUNK].astype(np.float64), limit[start : start + _CHUNK]
                if name == "duration" and setup.quadratic_duration:
                    cost += cost * cost / setup.quadratic_duration
                # The nudge keeps a cap of 0.3 at three clips of 0.1, which floats would make 2.999...
                part[:] = np.clip(cap / np.maximum(cost, 1e-12) * (1 + 1e-12), 1, part)
        if sizes := setup.bucket_batch_size or setup.source_batch_size:
            np.minimum(limit, np.array([*sizes, 1], np.int32)[self.group], out=limit)
        return limit

    def weights(self, rows: Ints | slice) -> Ints:
        """The part of a batch that each row takes up, rounded up."""
        return -(-FULL_BATCH // self.limit[rows])


def cut(limit: Ints, group: Ints | None) -> Ints:
    """Cut rows, as they stand, into the fewest valid batches, and return their sizes."""
    ends = [len(limit)] if group is None else [*(np.flatnonzero(np.diff(group)) + 1).tolist(), len(limit)]
    sizes, start, limits = [], 0, limit.tolist()
    for end in ends:
        while start < end:
            size = min(limits[start], end - start)
            # Rows are mostly sorted by limit, so the first guess is nearly right.
            if (lowest := min(limits[start : start + size])) < size:
                allowed = np.minimum.accumulate(limit[start : start + size])[lowest:]
                size = lowest + int(np.count_nonzero(allowed > np.arange(lowest, size)))
            sizes.append(size)
            start += size
    return np.array(sizes, np.int64)
