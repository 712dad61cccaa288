"""The fields that a transform adds to the end of a tuple."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from tarred_datasets.engine.collation.padding import pad_every_axis


def further_fields(fields: Sequence[Sequence[Any]]) -> list[Any]:
    """Collate each field as torch does, once whatever varies in length is padded with zeros."""
    batch = []
    for number, values in enumerate(fields, 1):
        name = f"The transform's added field {number}"
        if any(value is None for value in values):
            batch.append(list(values))
            continue
        try:
            batch.append(default_collate(_evened(list(values), name)))
        except (TypeError, KeyError, RuntimeError) as error:
            raise ValueError(
                f"{name} cannot be collated ({error}). Return numbers, text or arrays, or give a collate_fn."
            ) from error
    return batch


def _evened(values: list[Any], name: str) -> list[Any]:
    """The same values in one shape."""
    first = values[0]
    if all(isinstance(value, np.ndarray | torch.Tensor) for value in values):
        if len({tuple(value.shape) for value in values}) > 1:
            return list(pad_every_axis(values, np.empty, 0, name)[0])
    elif type(first) is dict and all(isinstance(value, Mapping) for value in values):
        for value in values:
            if value.keys() != first.keys():  # torch would drop the keys that the first one lacks.
                raise ValueError(f"{name} must have the same keys in every sample, got {[*first]} and {[*value]}")
        fields = {key: _evened([value[key] for value in values], name) for key in first}
        return [{key: field[at] for key, field in fields.items()} for at in range(len(values))]
    elif all(map(_is_list, values)) and len(set(map(len, values))) > 1:
        longest = max(values, key=len)
        blank = "" if isinstance(longest[0], str) else np.zeros_like(longest[0]).tolist()
        return [[*value, *[blank] * (len(longest) - len(value))] for value in values]
    return values


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
