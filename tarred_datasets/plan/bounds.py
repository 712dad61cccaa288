"""How many batches the draws of a pool can need, when only their number and their weight are known.

Sorted by limit, a batch that has no more room still weighs less than a full one if its rows have higher limits than its
first: it weighs at least its own limit over the next batch's. Those shortfalls add up to less than ln(largest limit /
smallest). And the last batch of each group may be nearly empty.

The logarithms are worked out in integers, since every rank must agree on a step count and `math.log` may round
differently from one machine to the next. Stored states depend on how each is rounded.
"""

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.limits import FULL_BATCH, Limits
from tarred_datasets.plan.setup import Setup


def spare_batches(limits: Limits, draws: int) -> int:
    """The batches that a pool is allowed beyond those that its weight would fill.

    A group with limits from 2 to 200 is allowed 4 for its shortfalls and 1 for its last batch. Since each logarithm is
    rounded down, several groups can need more, up to `most_batches`.
    """
    ratios = (ceil_div(min(int(own[-1]), draws), min(int(own[0]), draws)) for own in _limits_by_group(limits))
    return sum(_log(ratio) + 1 for ratio in ratios)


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


def spare_weight_between(smallest: int, largest: int, caps: Setup) -> int:
    """Sorted draws with limits in this range fit in the batches that their weight and this would fill, rounded up.

    It serves large data, where no rank knows every limit. Bins of one cost share the logarithm, since they divide the
    limits among them.
    """
    groups = len(caps.source_batch_size) or len(caps.bucket_duration_bins) + 1
    further_last_batches = (groups - 1) * FULL_BATCH
    if not (caps.batch_duration or caps.batch_tokens):
        return further_last_batches
    # The logarithm of the eighth power is eight times as large, so it is rounded eight times as finely.
    shortfalls = _log(ceil_div(largest**8, smallest**8), FULL_BATCH // 8)
    is_shared = len(caps.costs) == 1 and not caps.source_batch_size
    return further_last_batches + (shortfalls if is_shared else groups * shortfalls)


def _log(number: int, factor: int = 1) -> int:
    """Near `factor` * ln(`number`), and never below the whole part of that: 100 gives 4, and 129 gives 5."""
    doublings = (number - 1).bit_length()  # The base-2 logarithm, rounded up.
    return doublings * factor * 7 // 10  # 7/10 is just above ln 2.


def _limits_by_group(limits: Limits) -> list[Ints]:
    """The limits that occur in each group, ascending."""
    limit, group = limits.limit, limits.group
    by_group = [limit] if group is None else [limit[group == number] for number in np.unique(group)]
    return [np.unique(own).astype(np.int64) for own in by_group]
