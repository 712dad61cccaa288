"""Every cap and bucket rule, reduced to one number per row: its *limit*, the largest batch that the row may be in.

Under `batch_duration=60` a clip of 8 s has a limit of 7, since 8 rows padded to its length would make 64 s. Its
*weight* is the part of a batch that it takes up: 1/7 of `FULL_BATCH`.
"""

import copy
from collections.abc import Callable
from functools import cached_property

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.setup import Setup

Costs = Callable[[str], Floats]
"""Gives a column by name: "duration" or "tokens", which caps count, or "length", which bucketing sorts by."""

SOURCE_NUMBER = "source number"  # A column that the engine gives, not the plugins.

FULL_BATCH = 1 << 24
"""The weight of a full batch, and the largest limit.

Weights are integers so that their sums are the same on every rank. At this scale a weight fits int32, and rounding it
up adds less than 0.01% for any limit up to 1,000.
"""

CHUNK_ROWS = 1 << 16
"""How many rows are worked on at once where all at once would need large temporary arrays. No plan depends on it.

Far fewer spend their time in Python's loop, and far more take memory without being faster.
"""

_LEAST_COST = 1e-12  # Stands in for a cost of 0, which cannot be divided by.
_NUDGE = 1 + 1e-12  # Keeps a cap of 0.3 at three clips of 0.1, which floats would make 2.999...


class Limits:
    """A batch is valid if its rows share a `group` and none has a `limit` below its size. Both are built on demand."""

    def __init__(self, setup: Setup, costs: Costs, rows: int) -> None:
        self._setup = setup
        self._costs = costs
        self._rows = rows

    @cached_property
    def length(self) -> Floats:
        """The cost that rows are sorted by."""
        return self._costs(self._setup.length)

    @cached_property
    def group(self) -> Ints | None:
        """Each row's bin, or its source where sources are batched apart. None if any rows may share a batch."""
        if self._setup.bucket_duration_bins:
            return self._first_bins()
        if self._setup.source_batch_size:
            return self._costs(SOURCE_NUMBER).astype(np.int16)
        return None

    @cached_property
    def limit(self) -> Ints:
        """Each row's limit. It is at least 1, so a row that exceeds a cap gets a batch to itself."""
        setup = self._setup
        limit = np.full(self._rows, min(setup.batch_size or FULL_BATCH, FULL_BATCH), np.int32)
        if setup.batch_duration is not None:
            _lower_to_cap(limit, self._costs("duration"), setup.batch_duration, setup.quadratic_duration)
        if setup.batch_tokens is not None:
            _lower_to_cap(limit, self._costs("tokens"), setup.batch_tokens, quadratic=None)
        if sizes := setup.bucket_batch_size or setup.source_batch_size:
            size_of_group = np.array([*sizes, 1], np.int32)  # The 1 is for rows that no bin holds.
            np.minimum(limit, size_of_group[self.group], out=limit)
        return limit

    def weights(self, rows: Ints | slice) -> Ints:
        """The part of a batch that each row takes up, rounded up."""
        return ceil_div(FULL_BATCH, self.limit[rows])

    def without_groups(self) -> "Limits":
        """The same limits, under which any rows may share a batch."""
        joined = copy.copy(self)
        joined.limit, joined.group = self.limit, None
        return joined

    def _first_bins(self) -> Ints:
        """The first bin that holds each row, or one past the last bin if none does."""
        bins = self._setup.bucket_duration_bins
        names = ["duration"] if len(bins[0]) == 1 else ["duration", "tokens"]
        columns = [self._costs(name) for name in names]
        group = np.full(self._rows, len(bins), np.int16)
        for number in reversed(range(len(bins))):  # Backwards, so that an earlier bin overwrites a later one.
            within = [column <= bound for column, bound in zip(columns, bins[number], strict=True)]
            group[np.all(within, axis=0)] = number
        return group


def _lower_to_cap(limit: Ints, costs: Floats, cap: float, quadratic: float | None) -> None:
    """Lower each limit, in place, to the number of rows of that cost that fit under `cap`."""
    for start in range(0, len(limit), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        cost = costs[chunk].astype(np.float64)
        if quadratic:
            cost += cost * cost / quadratic
        fitting = cap / np.maximum(cost, _LEAST_COST) * _NUDGE
        limit[chunk] = np.clip(fitting, 1, limit[chunk])


def cut(limit: Ints, group: Ints | None) -> Ints:
    """Cut rows, as they stand, into the fewest valid batches, and return their sizes.

    Limits of [4, 4, 2, 4, 4] give [2, 2, 1]: the third row cannot be in a batch of three, so it starts the next.
    """
    group_changes = [] if group is None else (np.flatnonzero(np.diff(group)) + 1).tolist()
    limit_list = limit.tolist()  # Short slices of a list are quicker to search than those of an array.
    sizes = []
    start = 0
    for end in [*group_changes, len(limit)]:
        while start < end:
            # Rows are mostly sorted by limit, so the first row's is nearly the right size.
            size = min(limit_list[start], end - start)
            lowest = min(limit_list[start : start + size])
            if lowest < size:
                # The first `lowest` rows fit. Each further one does while every limit so far has room for it.
                lowest_so_far = np.minimum.accumulate(limit[start : start + size])
                fits = lowest_so_far[lowest:] > np.arange(lowest, size)
                size = lowest + int(np.count_nonzero(fits))
            sizes.append(size)
            start += size
    return np.array(sizes, np.int64)
