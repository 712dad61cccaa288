"""What the model gave for each batch of an evaluation, and how that becomes arrays in the dataset's order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.trainer_pt_utils import nested_numpify

from tarred_datasets.engine.collation.padding import IGNORED
from tarred_datasets.errors import ConfigError


class BatchOutput(NamedTuple):
    """`loss` is the sum over `weight` labels or rows. `arrays` has the arguments of an `EvalPrediction`."""

    keys: list[str]
    indices: list[int]
    loss: float | None
    weight: int
    arrays: dict[str, Any]


def on_cpu(value: Any) -> Any:
    """Copies, so that no buffer of the Loader's is held."""
    return _across([value], lambda tensors: tensors[0].detach().to("cpu", copy=True))


def in_dataset_order(outputs: Sequence[BatchOutput]) -> tuple[list[str], dict[str, Any]]:
    """The keys, and each array with a row for each of them, padded on the right."""
    keys = [key for output in outputs for key in output.keys]
    order = np.argsort([index for output in outputs for index in output.indices])
    places = np.split(np.argsort(order), np.cumsum([len(output.keys) for output in outputs])[:-1])
    arrays = _across([output.arrays for output in outputs], lambda tensors: _joined(tensors, places, len(keys)))
    return [keys[at] for at in order], arrays


def batch_by_batch(outputs: Sequence[BatchOutput]) -> tuple[list[str], dict[str, Any]]:
    """The keys, and for each array a list with the part of each batch."""
    names = outputs[0].arrays
    arrays = {name: [_across([own.arrays[name]], _as_array) for own in outputs] for name in names}
    return [key for output in outputs for key in output.keys], arrays


def _as_array(tensors: Sequence[torch.Tensor]) -> Any:
    return nested_numpify(tensors[0])


def _joined(tensors: Sequence[torch.Tensor], places: Sequence[np.ndarray], rows: int) -> np.ndarray:
    parts = [nested_numpify(tensor) for tensor in tensors]
    if parts[0].ndim == 0:  # A figure of the whole batch, such as an auxiliary loss.
        return np.stack(parts)
    shape = np.max([part.shape for part in parts], axis=0)
    joined = np.full((rows, *shape[1:]), np.array(IGNORED).astype(parts[0].dtype))
    for part, own in zip(parts, places, strict=True):
        if len(part) != len(own):
            raise ConfigError(
                f"A batch of {len(own)} samples gave an output of shape {part.shape}, whose rows cannot be matched "
                "with them. Name that output in ignore_keys, or evaluate with one row for each sample."
            )
        within: tuple[Any, ...] = own, *map(slice, part.shape[1:])
        joined[within] = part
    return joined


def _across(nests: Sequence[Any], function: Callable[[Sequence[torch.Tensor]], Any]) -> Any:
    """Apply a function to the tensors at each place of nests that have one form."""
    first = nests[0]
    if isinstance(first, torch.Tensor):
        return function(nests)
    if isinstance(first, Mapping):
        return {name: _across([nest[name] for nest in nests], function) for name in first}
    if isinstance(first, tuple | list):
        return tuple(_across(own, function) for own in zip(*nests, strict=True))
    return None
