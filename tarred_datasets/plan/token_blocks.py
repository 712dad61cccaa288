"""Blocks of tokens: the shards of a token dataset, which are the same whatever the length of its rows.

A document belongs to the block that it starts in. Packs and stored states depend on the sizes here.
"""

import numpy as np

from tarred_datasets.plan.fitting import count_rows
from tarred_datasets.plan.hashing import Ints

BLOCK = 1 << 24
"""Enough that the one row which a block leaves short hardly counts, and few enough to fit in a moment."""

SMALL_BLOCK = 1 << 22
"""Smaller files are joined up to so many tokens. So are members that are decoded whole, and then stay in memory."""

STATED_LENGTHS = tuple(1 << power for power in range(9, 19))
"""The lengths for which a pack states how many rows each block has."""


def block_counts(tokens: Ints) -> Ints:
    """The blocks of files of so many tokens. The last of several has from half a `BLOCK` to one and a half."""
    return np.maximum((tokens + BLOCK // 2) // BLOCK, 1)


def block_starts(tokens: int) -> Ints:
    """Where the blocks of one file start."""
    return np.arange(int(block_counts(np.array(tokens))), dtype=np.int64) * BLOCK


def rows_of_documents(sizes: Ints, length: int) -> int:
    """The rows that documents of these sizes take. A longer one fills whole rows, and its end is fitted like others."""
    whole_rows, ends = np.divmod(sizes, length)
    return int(whole_rows.sum()) + count_rows(ends[ends > 0], length)


def stated_rows(borders: Ints) -> Ints:
    """The rows of each block of one file, whose documents have these borders, at each of `STATED_LENGTHS`."""
    borders = np.asarray(borders, np.int64)
    firsts = np.searchsorted(borders[:-1], block_starts(int(borders[-1])))
    blocks = np.split(np.diff(borders), firsts[1:])
    return np.array([[rows_of_documents(sizes, length) for length in STATED_LENGTHS] for sizes in blocks], np.int64)
