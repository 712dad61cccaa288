"""Samples that are dicts, to a batch that is one."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tarred_datasets.engine.collation.padding import Allocate, pad_every_axis


def lengths_name(name: str) -> str:
    return f"{name}_lengths"


def by_field(samples: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Each field's values, with None for a sample that lacks it."""
    if not all(issubclass(kind, Mapping) for kind in set(map(type, samples))):
        raise ValueError("The built-in collation needs dicts. Return one from the transform, or give a collate_fn.")
    names = dict.fromkeys(itertools.chain.from_iterable(samples))
    return {name: [sample.get(name) for sample in samples] for name in names}


def collate_field(name: str, values: list[Any], allocate: Allocate, pad_value: float = 0) -> dict[str, Any]:
    """Arrays are padded and get their lengths, numbers become a tensor, and all else stays a list."""
    if all(map(_is_array_of_numbers, values)):
        padded, lengths = pad_every_axis(values, allocate, pad_value, f"The field {name!r}")
        return {name: padded, lengths_name(name): lengths}
    if all(isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63) for value in values):
        return {name: torch.from_numpy(np.array(values))}
    return {name: values}


def collate_numeric_field(name: str, values: list[Any], allocate: Allocate, pad_value: float) -> dict[str, Any]:
    """The same, where NumPy's and torch's scalars count as numbers too, and lists of numbers as arrays."""
    if all(isinstance(value, torch.Tensor | np.number | np.bool_ | np.ndarray) and not value.ndim for value in values):
        return {name: torch.stack(list(map(torch.as_tensor, values)))}
    if set(map(type, values)) not in ({np.ndarray}, {str}):  # The usual fields need no conversion.
        values = _as_arrays(values)
    return collate_field(name, values, allocate, pad_value)


def _is_array_of_numbers(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _as_arrays(values: list[Any]) -> list[Any]:
    """Lists of numbers as arrays, and None among arrays as an empty one. Other values stay as they are."""
    present = [value for value in values if value is not None]
    if not present or not isinstance(present[0], list | tuple | np.ndarray | torch.Tensor):
        return values
    try:
        arrays = [np.array(value) if isinstance(value, list | tuple) else value for value in values]
    except ValueError:  # Its inner lists differ in length.
        return values
    # NumPy takes an empty list for one of floats, so such a list has no say in the type.
    blank = [value is None or (isinstance(value, list | tuple) and not value) for value in values]
    if not any(blank):
        return arrays if all(map(_is_array_of_numbers, arrays)) else values
    filled = [array for array, is_blank in zip(arrays, blank, strict=True) if not is_blank]
    if not all(map(_is_array_of_numbers, filled)):
        return values
    empty = filled[0][:0] if filled else np.zeros(0, np.int64)
    return [empty if is_blank else array for array, is_blank in zip(arrays, blank, strict=True)]
