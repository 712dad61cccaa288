"""Subseeds and orders from an integer hash of our own, since NumPy may change its generators between releases.

A *subseed* is a 64-bit hash of the seed and of whatever sets one random choice apart from the others, such as the
epoch, the stream and a `Use`. Stored loader states depend on every constant here.
"""

import enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.integer[Any]]
Floats: TypeAlias = NDArray[np.floating[Any]]
Words: TypeAlias = NDArray[np.uint64]

_MASK = (1 << 64) - 1  # Makes Python's ints wrap as uint64 does.

# These, and the shifts by 30, 27 and 31 that go with them, are SplitMix64's.
_INCREMENT = 0x9E3779B97F4A7C15
_FIRST_FACTOR = 0xBF58476D1CE4E5B9
_SECOND_FACTOR = 0x94D049BB133111EB


class Use(enum.IntEnum):
    """What a subseed is for, so that no two random choices share one."""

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
    FIT = 15
    CROP = 16


def derive(*parts: int) -> int:
    """Hash integers, in order, into one subseed."""
    word = 0
    for part in parts:
        word = ((word + _INCREMENT) & _MASK) ^ (part & _MASK)
        word = ((word ^ (word >> 30)) * _FIRST_FACTOR) & _MASK
        word = ((word ^ (word >> 27)) * _SECOND_FACTOR) & _MASK
        word ^= word >> 31
    return word


def derive_each(*parts: int | Ints) -> Words:
    """`derive` for many subseeds at once. Parts that are arrays are broadcast together."""
    words = np.zeros(1, np.uint64)
    for part in parts:
        own = part.astype(np.uint64) if isinstance(part, np.ndarray) else np.uint64(part & _MASK)
        words = _mix((words + np.uint64(_INCREMENT)) ^ own)
    return words


def hashes(subseed: int, count: int) -> Words:
    """`count` well-mixed 64-bit words."""
    words = np.arange(count, dtype=np.uint64)
    words *= np.uint64(_INCREMENT)
    words ^= np.uint64(subseed)
    return _mix(words)


def hashes_each(subseeds: Words, count: int) -> Words:
    """A row of `hashes` for each subseed."""
    return _mix(np.arange(count, dtype=np.uint64) * np.uint64(_INCREMENT) ^ subseeds[:, None])


def _mix(words: Words) -> Words:
    """Scramble each word, in place."""
    for shift, factor in ((30, _FIRST_FACTOR), (27, _SECOND_FACTOR)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def uniform(subseed: int, count: int) -> NDArray[np.float32]:
    """Numbers in [0, 1). Each has 24 random bits, which is as many as float32 holds exactly."""
    return (hashes(subseed, count) >> np.uint64(64 - 24)).astype(np.float32) * np.float32(2**-24)


def permutation(subseed: int, count: int) -> Ints:
    """The numbers below `count`, shuffled."""
    return _stable_order(hashes(subseed, count) >> np.uint64(32))


def permutation_each(subseeds: Words, count: int) -> Ints:
    """A row with a `permutation` for each subseed."""
    return _stable_order(hashes_each(subseeds, count) >> np.uint64(32))


def ascending(values: Floats) -> Ints:
    """The stable order of non-negative values, compared as float32."""
    # The bits of non-negative floats sort as the floats do.
    return _stable_order(values.astype(np.float32, copy=False).view(np.uint32).astype(np.uint64))


def _stable_order(words: Words) -> Ints:
    """A stable argsort of words below 2**32, along their last axis, which overwrites them."""
    # With its index in the low half every word is distinct, so the quickest sort is as repeatable as a stable one.
    words <<= np.uint64(32)
    words |= np.arange(words.shape[-1], dtype=np.uint64)
    words.sort()
    words &= np.uint64(0xFFFFFFFF)
    return words.view(np.int64)
