"""Arrays that are converted only once, straight into their place. This needs no torch, so packing starts quickly."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]


class Deferred:
    """An array of float32 whose shape is known and whose values have not been read yet.

    It is no ABC, since every sample is tested for being one, and that test is several times slower on an ABC.
    """

    __slots__ = ()
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def write(self, out: Array) -> None:
        """Fill `out`, which is contiguous float32 of this shape."""
        raise NotImplementedError

    def write_batch(self, items: Sequence[Any], batch: Array, padding: float) -> None:
        """Fill and pad a row of `batch` with each item, of which this is one. A kind may do many at once."""
        for item, row in zip(items, batch, strict=True):
            write_row(item, row, padding)


class Stack:
    """One field of a whole batch: items of one axis, which are written with no Python for each. Indexing gives one."""

    lengths: list[int]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, at: int) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def write(self, batch: Array, padding: float) -> None:
        """Fill and pad a row of `batch` with each item."""
        raise NotImplementedError


class Concatenated(Stack):
    """Items that lie one after another in `values`."""

    def __init__(self, values: Array, lengths: list[int]) -> None:
        self._values, self.lengths = values, lengths
        self._starts = list(itertools.accumulate(lengths, initial=0))

    def __getitem__(self, at: int) -> Array:
        return self._values[self._starts[at] : self._starts[at + 1]]

    def write(self, batch: Array, padding: float) -> None:
        batch[:] = padding
        batch[np.arange(batch.shape[1]) < np.array(self.lengths)[:, None]] = self._values


def write_row(item: Any, row: Array, padding: float) -> None:
    """Put a `Deferred`, an array or a tensor at the start of `row`, and pad the rest."""
    length = len(item)
    if not isinstance(item, Deferred):
        row[:length] = item.numpy() if hasattr(item, "numpy") else item
    elif row.dtype == np.float32:
        item.write(row[:length])
    else:
        row[:length] = realise(item, np.float32)
    row[length:] = padding


def realise(item: Any, dtype: DTypeLike) -> Array:
    """Return a `Deferred`, an array or a tensor as a contiguous, writable array."""
    if isinstance(item, Deferred):
        out = np.empty(item.shape, np.float32)
        item.write(out)
        return out.astype(dtype, copy=False)
    return np.require(item.numpy() if hasattr(item, "numpy") else item, dtype, ("C", "W"))
