"""How many batches the draws of a pool can need, when only their number and their weight are known.

Sorted by limit, a batch that has no more room still weighs less than a full one if its rows have higher limits than its
first. And the last batch of each group may be nearly empty.
"""

import numpy as np

from tarred_datasets.arithmetic import ceil_div, rough_natural_log
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.limits import FULL_BATCH, Limits


def spare_batches(limits: Limits, draws: int) -> int:
    """The batches that a pool is allowed beyond those that its weight would fill.

    A group's shortfalls add up to less than ln(largest limit / smallest). With its last batch, limits from 2 to 200 are
    allowed 4 + 1. Since each logarithm is rounded down, several groups can need more, up to `most_batches`.
    """
    ratios = (ceil_div(min(int(own[-1]), draws), min(int(own[0]), draws)) for own in _limits_by_group(limits))
    return sum(rough_natural_log(ratio) + 1 for ratio in ratios)


def most_batches(weight: int, limits: Limits, draws: int) -> int:
    """A number of batches that no pool of so many draws and so much weight can exceed.

    If one batch starts at a limit of 4 and the next at 6, three of its rows may weigh 1/6 in place of 1/4.
    """
    for own in _limits_by_group(limits):
        starts = np.append(own[own < draws], own[-1])  # A batch that has room for all the draws is the last.
        lower, higher = starts[:-1], starts[1:]
        shortfalls = (lower - 1) * FULL_BATCH // lower + 1 - (lower - 1) * FULL_BATCH // higher
        weight += int(shortfalls[lower < higher].sum()) + FULL_BATCH - FULL_BATCH // int(own[-1])
    return weight // FULL_BATCH


def _limits_by_group(limits: Limits) -> list[Ints]:
    """The limits that occur in each group, ascending."""
    limit, group = limits.limit, limits.group
    by_group = [limit] if group is None else [limit[group == number] for number in np.unique(group)]
    return [np.unique(own).astype(np.int64) for own in by_group]
