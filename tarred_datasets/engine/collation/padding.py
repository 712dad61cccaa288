"""Samples to padded batches, in memory from an allocator."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike

from tarred_datasets.engine.deferred import Array, Deferred, Stack

F = TypeVar("F", bound=Callable[..., Any])
Allocate: TypeAlias = Callable[[tuple[int, ...], DTypeLike], Array]
"""Like `numpy.empty`. A Loader hands out recycled memory, which its workers share with the trainer."""

IGNORED = -100  # The label that torch's losses leave out.

_CHEAP_TO_FILL = 1 << 17  # Bytes. Writing so few twice, as with tokens, costs less than a call for each row's padding.


def direct(collate_fn: F) -> F:
    """Mark a collation that takes unfinished samples and an allocator, as a plugin's `collate` does."""
    vars(collate_fn)["direct"] = True
    return collate_fn


def is_direct(collate_fn: object) -> bool:
    return getattr(collate_fn, "direct", False) is True


class SampleColumns(Sequence[tuple[Any, ...]]):
    """Samples that are tuples, held as a list or a `Stack` for each field."""

    def __init__(self, *fields: Sequence[Any] | Stack) -> None:
        self.fields = list(fields)

    def __len__(self) -> int:
        return len(self.fields[0])

    def __getitem__(self, at: Any) -> Any:
        return self._samples[at]

    @cached_property
    def _samples(self) -> list[tuple[Any, ...]]:
        return list(zip(*self.fields, strict=True))


def columns(samples: Sequence[Any], fields: int) -> list[Any]:
    """Samples that are tuples of at least so many fields, as one sequence per field."""
    if type(samples) is SampleColumns:
        return samples.fields
    if not isinstance(samples[0], tuple | list) or len(samples[0]) < fields:
        raise ValueError(
            f"The built-in collation needs tuples that start with the dataset's own {fields} fields. "
            "Keep that form in the transform, or give a collate_fn."
        )
    if len(counts := set(map(len, samples))) > 1:
        raise ValueError(
            f"The samples of a batch must have equally many fields, got {sorted(counts)}. Let every transform, also "
            "of a Mix's other datasets, add the same ones."
        )
    return list(zip(*samples, strict=True))


def require_same_inner_shape(shapes: Sequence[Sequence[int]]) -> None:
    if max(map(len, shapes)) > 1 and len(inner := {tuple(shape[1:]) for shape in shapes}) > 1:
        raise ValueError(
            f"Items of a batch must agree past their first axis, got {sorted(inner)}. Mix audio down (by a speech "
            "dataset's channel_selector, or a sample dataset's sample_rate), or give a collate_fn."
        )


def pad(
    items: Sequence[Deferred | Array | torch.Tensor] | Stack, dtype: DTypeLike, allocate: Allocate, value: float = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stack arrays into one tensor, padded on the right of their first axis. It is meant for your own `collate`.

    Args:
        items: Arrays or tensors, which must agree in every axis but the first.
        dtype: The NumPy type of the result.
        allocate: The function that `collate` was given. Elsewhere, pass `numpy.empty`.
        value: What to pad with.

    Returns:
        The padded tensor, and the items' lengths as an int64 tensor.

    Example:
        ```python
        batch, lengths = td.pad([np.array([1, 2, 3]), np.array([4])], np.int64, np.empty)
        assert batch.tolist() == [[1, 2, 3], [4, 0, 0]] and lengths.tolist() == [3, 1]
        ```
    """
    if isinstance(items, Stack):
        batch = allocate((len(items), max(items.lengths)), dtype)
        items.write(batch, value)
        return torch.from_numpy(batch), torch.from_numpy(np.array(items.lengths, np.int64))
    shapes = [item.shape for item in items]
    require_same_inner_shape(shapes)
    lengths = [shape[0] for shape in shapes]
    batch = allocate((len(items), max(lengths), *shapes[0][1:]), dtype)
    if batch.nbytes <= _CHEAP_TO_FILL and all(type(item) is np.ndarray for item in items):
        batch[:] = value
        for row, length in enumerate(lengths):
            batch[row, :length] = items[row]
    else:
        next((item for item in items if isinstance(item, Deferred)), Deferred()).write_batch(items, batch, value)
    return torch.from_numpy(batch), torch.from_numpy(np.array(lengths, np.int64))


def pad_every_axis(items: Sequence[Any], allocate: Allocate, value: float, name: str) -> tuple[torch.Tensor, ...]:
    """Like `pad`, for arrays or tensors of any type that may differ in any axis. `name` is for a message."""
    arrays, dtypes = items, {item.dtype for item in items}
    if any(dtype is torch.bfloat16 for dtype in dtypes):  # NumPy has no such type.
        padded, lengths = pad_every_axis([item.float() for item in items], allocate, value, name)
        return padded.bfloat16(), lengths
    if any(isinstance(dtype, torch.dtype) for dtype in dtypes):
        arrays = [item if isinstance(item, np.ndarray) else item.detach().numpy() for item in items]
        dtypes = {array.dtype for array in arrays}
    if len(axes := {array.ndim for array in arrays}) > 1:
        raise ValueError(f"{name} must have the same number of axes in every sample, got {sorted(axes)}")
    dtype = np.result_type(*dtypes)
    if dtype.kind != "f" and np.array(value).astype(dtype) != value:
        dtype = np.result_type(dtype, np.min_scalar_type(value))  # Such as -100 among unsigned bytes.
    if axes == {1} or len({array.shape[1:] for array in arrays}) == 1:
        return pad(arrays, dtype, allocate, value)
    shapes = [array.shape for array in arrays]
    batch = allocate((len(arrays), *np.max(shapes, axis=0).tolist()), dtype)
    batch[:] = value
    for row, array in zip(batch, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return torch.from_numpy(batch), torch.tensor([shape[0] for shape in shapes])
