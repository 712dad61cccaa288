"""Megatron's index, the `.idx` beside a `.bin`. It may list billions of documents, so it is only ever read by range.

After its header come three arrays: each sequence's length (int32), each sequence's first byte in the `.bin` (int64),
and each document's first sequence (int64), followed by the number of sequences. A byte per sequence may end it.
"""

import bisect
import struct

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.tokens.arrays import TokenArray, check_dtype
from tarred_datasets.storage.member import Member

_HEADER = struct.Struct("<9sQBQQ")  # The magic, a version, the type's code, and the lengths of the arrays.
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_ENTRY = 8  # Bytes, in the second and third array.


class MegatronIndex:
    """The documents of a `.bin` of `data_size` bytes. Positions count tokens."""

    def __init__(self, index: Member, data_size: int) -> None:
        self._index = index
        head = index.read(0, _HEADER.size).ljust(_HEADER.size, b"\xff")
        magic, version, code, self._sequences, self._listed = _HEADER.unpack(head)
        if magic != _MAGIC or version != 1 or code not in _TYPES:
            raise DecodeError(
                f"{index} is not an index in Megatron's mmap format, version 1. Write the data again with "
                "megatron-core. If its .bin is raw token IDs, move the index away and pass dtype."
            )
        self.dtype = np.dtype(_TYPES[code])
        self._data_size = data_size
        self._pointers_at = _HEADER.size + 4 * self._sequences
        self._firsts_at = self._pointers_at + _ENTRY * self._sequences
        expected = self._firsts_at + _ENTRY * self._listed
        if index.size not in (expected, expected + self._sequences):
            raise DecodeError(f"{index} has {index.size} bytes, and its header describes {expected}. Copy it again.")
        # A writer that ends no document leaves only the first entry. Each sequence is then a document.
        self._documents = self._listed if self._listed > 1 else self._sequences

    def describe(self, data: Member, given: str | None) -> TokenArray:
        """The `.bin`, once it is known to end where the last sequence does."""
        check_dtype(self._index, self.dtype, given)
        end = 0
        if self._sequences:
            length = int.from_bytes(self._index.read(self._pointers_at - 4, 4), "little")
            end = self._pointers(self._sequences - 1, self._sequences).item() + length * self.dtype.itemsize
        if end != data.size or end % self.dtype.itemsize:
            raise DecodeError(f"{data} has {data.size} bytes, and {self._index} describes {end}. Copy both again.")
        if self._starts(0, 1).item():
            raise self._damaged()
        return TokenArray(0, self.dtype, end // self.dtype.itemsize)

    def overlapping(self, start: int, stop: int) -> tuple[int, NDArray[np.int64]]:
        """The number of the document that has token `start`, and the borders from it to the one with `stop - 1`."""
        numbers = range(self._documents)
        first = bisect.bisect_right(numbers, start, key=self._start) - 1
        end = bisect.bisect_left(numbers, stop, lo=max(first, 0), key=self._start)
        borders = self._starts(max(first, 0), end + 1)
        if not borders[0] <= start < stop <= borders[-1]:
            raise self._damaged()
        return first, borders

    def _start(self, document: int) -> int:
        return int(self._starts(document, document + 1)[0])

    def _starts(self, first: int, stop: int) -> NDArray[np.int64]:
        """Where these documents start. One past the last starts at the end of the data."""
        if self._listed > 1:
            sequences = self._entries(self._firsts_at, self._listed, first, stop, self._sequences)
        else:
            sequences = np.arange(first, stop)
        self._check_order(sequences, self._sequences)
        pointers = self._pointers(int(sequences[0]), int(sequences[-1]) + 1)[sequences - sequences[0]]
        self._check_order(pointers, self._data_size)
        return np.asarray(pointers // self.dtype.itemsize)

    def _pointers(self, first: int, stop: int) -> NDArray[np.int64]:
        return self._entries(self._pointers_at, self._sequences, first, stop, self._data_size)

    def _entries(self, at: int, count: int, first: int, stop: int, beyond: int) -> NDArray[np.int64]:
        """A range of the array of `count` entries at byte `at`, with `beyond` for the entry after its last."""
        entries = np.frombuffer(self._index.read(at + _ENTRY * first, _ENTRY * (min(stop, count) - first)), "<i8")
        return np.append(entries, beyond) if stop > count else entries

    def _check_order(self, entries: NDArray[np.int64], most: int) -> None:
        if entries[0] < 0 or entries[-1] > most or (entries[1:] < entries[:-1]).any():
            raise self._damaged()

    def _damaged(self) -> DecodeError:
        return DecodeError(f"{self._index} is damaged: its documents are out of order. Copy it again.")
