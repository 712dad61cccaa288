"""Where the blocks of a token stream start. Stored states depend on this rule, so it never changes."""

from collections.abc import Mapping, Sequence

import numpy as np

from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.token_blocks import SMALL_BLOCK, block_starts


def cuts_between(borders: Ints) -> list[int]:
    """The starts of the blocks of a file that is cut only at these borders. A short tail joins the block before it."""
    starts = _filled(borders)
    return starts[:-1] if len(starts) > 1 and borders[-1] - starts[-1] < SMALL_BLOCK else starts


def blocks_of(bounds: Ints, cuts: Mapping[int, Sequence[int]]) -> Ints:
    """The tokens before each block, then the total, from those before each file.

    A large file has blocks of its own, which start at its `cuts` if it has any. Small files in a row are joined.
    """
    tokens = np.diff(bounds)
    large = np.flatnonzero(tokens >= SMALL_BLOCK).tolist()
    starts = [bounds[-1:]]
    for file in large:
        starts.append(bounds[file] + np.asarray(cuts.get(file) or block_starts(int(tokens[file])), np.int64))
    for before, after in zip([-1, *large], [*large, len(tokens)], strict=True):
        if after > before + 1:
            starts.append(np.array(_filled(bounds[before + 1 : after + 1]), np.int64))
    return np.sort(np.concatenate(starts))


def _filled(borders: Ints) -> list[int]:
    """The first border, and each next one that is at least SMALL_BLOCK further, short of the last."""
    starts, at = [], 0
    while at < len(borders) and borders[at] < borders[-1]:
        starts.append(int(borders[at]))
        at = int(np.searchsorted(borders, borders[at] + SMALL_BLOCK))
    return starts
