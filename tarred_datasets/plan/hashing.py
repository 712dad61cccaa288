"""Keys and orders from an integer hash of our own, since NumPy may change its generators between releases.

Stored loader states depend on every constant here.
"""

import enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.floating[Any]]

_MASK = (1 << 64) - 1
_ODD, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's constants.


class Use(enum.IntEnum):
    """What a key is for, so that no two draws share one."""

    SHARDS = 1
    ROTATION = 2
    WINDOW = 3
    LENGTH_JITTER = 4
    PLACE_JITTER = 5
    BATCHES = 6
    STEPS = 7
    DROPS = 8
    SAMPLE = 9
    COLLATE = 10
    SUBSTITUTE = 11
    SOURCE = 12
    SPLIT = 13
    PICKS = 14


def derive(*parts: int) -> int:
    """Hash integers, in order, into one 64-bit key."""
    key = 0
    for part in parts:
        key = ((key + _ODD) & _MASK) ^ (part & _MASK)
        key = ((key ^ key >> 30) * _FIRST) & _MASK
        key = ((key ^ key >> 27) * _SECOND) & _MASK
        key ^= key >> 31
    return key


def hashes(key: int, count: int) -> NDArray[np.uint64]:
    """`count` well-mixed words for `key`."""
    words = np.arange(count, dtype=np.uint64)
    words *= np.uint64(_ODD)
    words ^= np.uint64(key)
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def uniform(key: int, count: int) -> NDArray[np.float32]:
    """Numbers in [0, 1), exact in float32."""
    return (hashes(key, count) >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)


def permutation(key: int, count: int) -> Ints:
    return _order(hashes(key, count) >> np.uint64(32))


def ascending(values: Floats) -> Ints:
    """The stable order of non-negative values, compared as float32."""
    return _order(values.astype(np.float32, copy=False).view(np.uint32).astype(np.uint64))


def _order(words: NDArray[np.uint64]) -> Ints:
    # With its index in the low half every word is distinct, so the quickest sort is as repeatable as a stable one.
    words <<= np.uint64(32)
    words |= np.arange(len(words), dtype=np.uint64)
    words.sort()
    words &= np.uint64(0xFFFFFFFF)
    return words.view(np.int64)
