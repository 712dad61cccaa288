"""How many rows of each shard have about which cost. This is all that large plans know of a shard before they read it.

Costs are rounded up to one fixed grid, which has 32 even steps from each power of two to the next. So 8.3 counts as
8.5, whole numbers up to 64 stay as they are, and no cost grows by more than 1/32. States and indexes depend on it.
"""

from dataclasses import dataclass

import numpy as np

from tarred_datasets.plan.hashing import Floats, Ints

_DROPPED_BITS = 52 - 5  # A float64 keeps its exponent and the first 5 bits of its fraction.


def cells_of(costs: Floats) -> Ints:
    """The number of each cost's cell in the grid. Costs must be at least 0."""
    bits = (np.asarray(costs, np.float64) + 0.0).view(np.int64)  # Adding 0 turns -0 into 0.
    return (bits + ((1 << _DROPPED_BITS) - 1)) >> _DROPPED_BITS


def tops_of(cells: Ints) -> Floats:
    """The greatest cost in each cell."""
    return (np.asarray(cells, np.int64) << _DROPPED_BITS).view(np.float64)


@dataclass(frozen=True)
class Histogram:
    """Shard i has `counts[i, j]` rows that cost at most `tops[j]`, and more than any earlier top.

    `tops` ascend, and some shard has a row under each. `total` is the sum of the costs before they were rounded.
    """

    tops: Floats
    counts: Ints
    total: float

    @classmethod
    def of(cls, costs: Floats, bounds: Ints) -> "Histogram":
        """From the costs of all rows, of which shard i has those at `bounds[i]:bounds[i + 1]`."""
        cells = cells_of(costs)
        lowest = int(cells.min())
        is_used = np.bincount(cells - lowest) > 0
        column = (np.cumsum(is_used) - 1)[cells - lowest]
        shards, width = len(bounds) - 1, int(is_used.sum())
        shard = np.repeat(np.arange(shards), np.diff(bounds))
        counts = np.bincount(shard * width + column, minlength=shards * width).reshape(shards, width)
        return cls(tops_of(np.flatnonzero(is_used) + lowest), counts, float(costs.sum(dtype=np.float64)))
