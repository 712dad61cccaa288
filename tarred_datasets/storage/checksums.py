"""What a process remembers of the members that it has checked, so that a part of one needs no second pass over all."""

import time
import weakref
from array import array
from typing import TypeAlias

from tarred_datasets.errors import ShardError
from tarred_datasets.storage.files import File

STRIDE = 1 << 13
"""The bytes from one mark to the next. Mark i is the CRC-32 of a member's first `i * STRIDE` bytes, or of all."""

Marks: TypeAlias = "array[int]"
Identity: TypeAlias = tuple[File, int, int | None]  # A member's file, start and stored CRC-32.

_FAILED_FOR = 60.0  # Seconds.


class ChecksumMismatch(ShardError):
    """A member's bytes do not have the CRC-32 that is stored for them."""


class Failed:
    """The members that each reader has lately found damaged, so that skipping a thousand windows fetches none again."""

    def __init__(self) -> None:
        self._until: weakref.WeakKeyDictionary[object, dict[Identity, float]] = weakref.WeakKeyDictionary()

    def remember(self, reader: object, member: Identity) -> None:
        self._until.setdefault(reader, {})[member] = time.monotonic() + _FAILED_FOR

    def has(self, reader: object, member: Identity) -> bool:
        return time.monotonic() < self._until.get(reader, {}).get(member, 0)
