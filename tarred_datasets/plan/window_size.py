"""How large a window is: what a rank shuffles and sorts together, and so reads from at one time.

A larger one keeps more shards in use, so each number here is a trade-off. Stored states depend on them all.
"""

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.order import Sharded

# A batch mixes no more shards than its window has, however large they are.
LEAST_WINDOW_SHARDS = 8
# Bounds the shards in use when they are tiny. Lower, it leaves bucketing too few rows to sort, and padding grows.
_MOST_WINDOW_SHARDS = 128
# With fewer rows a batch mixes fewer shards. With more, a batch of a few dozen mixes hardly any more.
_WINDOW_ROWS = 2048
# With fewer rows to sort, padding grows. More gain little, since most of the padding left comes from the length jitter.
_BUCKETING_WINDOW_ROWS = 16384


def window_rows(population: Sharded, least: int, bucketing: bool) -> int:
    """About how many draws are shuffled, and sorted, together. The bounds in shards overrule `least`."""
    per_shard = ceil_div(population.rows, population.shards)
    wanted = max(least, _BUCKETING_WINDOW_ROWS if bucketing else _WINDOW_ROWS)
    return min(max(wanted, LEAST_WINDOW_SHARDS * per_shard), _MOST_WINDOW_SHARDS * per_shard)


def is_one_small_window(population: Sharded, draws: int) -> bool:
    """Whether so many draws have no locality to keep."""
    return population.shards <= LEAST_WINDOW_SHARDS and draws <= _WINDOW_ROWS
