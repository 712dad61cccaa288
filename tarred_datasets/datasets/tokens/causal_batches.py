"""Rows of tokens to the batch that a causal language model of transformers takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tarred_datasets.engine.collation.dicts import by_field, collate_numeric_field
from tarred_datasets.engine.collation.padding import IGNORED, Allocate
from tarred_datasets.engine.deferred import Array

_NAMES = ("input_ids", "position_ids", "labels")


@dataclass(slots=True)
class TokenRow:
    """A row as it was read. With `apart`, its pieces are documents. `masks` has the labels of each, unless all are."""

    pieces: list[Array]
    masks: list[Array | None] | None
    apart: bool
    pad_id: int


def batch_of(rows: Sequence[TokenRow], positions: Array, allocate: Allocate) -> dict[str, torch.Tensor]:
    """`positions` counts up to the length. Padding after documents is numbered as one more of them."""
    length = len(positions)
    fields = ids, position_ids, labels = [allocate((len(rows), length), np.int64) for _ in _NAMES]
    pieces: list[Array] = []
    counting: list[Array] = []
    firsts: list[int] = []
    paddings: list[slice] = []
    for number, row in enumerate(rows):
        at, end = number * length, (number + 1) * length
        pieces += row.pieces
        for size in map(len, row.pieces):
            if row.apart:
                counting.append(positions[:size])
                firsts.append(at)
            at += size
        if at < end:
            pieces.append(np.full(end - at, row.pad_id))
            paddings.append(slice(at, end))
        counting.append(positions[: end - at] if row.apart else positions)
    np.concatenate(pieces, out=ids.reshape(-1))
    np.concatenate(counting, out=position_ids.reshape(-1))
    labels[:] = ids
    flat_labels = labels.reshape(-1)
    if firsts:
        flat_labels[firsts] = IGNORED
    for padding in paddings:
        flat_labels[padding] = IGNORED
    for number, row in enumerate(rows):
        if row.masks is not None:
            _apply_masks(labels[number], row.pieces, row.masks)
    return dict(zip(_NAMES, map(torch.from_numpy, fields), strict=True))


def _apply_masks(labels: Array, pieces: list[Array], masks: list[Array | None]) -> None:
    at = 0
    for piece, mask in zip(pieces, masks, strict=True):
        if mask is not None:
            np.copyto(labels[at : at + len(piece)], IGNORED, where=~mask)
        at += len(piece)


def batch_of_finished(samples: Sequence[Any], allocate: Allocate) -> dict[str, Any]:
    """A transform may have added fields. Those of one shape are stacked, with no lengths that a model would refuse."""
    batch: dict[str, Any] = {}
    for name, values in by_field(samples).items():
        own = collate_numeric_field(name, values, allocate, IGNORED if name == "labels" else 0)
        are_alike = len({np.shape(value) for value in values}) == 1 if len(own) > 1 else True
        batch |= {name: own[name]} if are_alike else own
    return batch


def flash_attention_keys(position_ids: torch.Tensor) -> dict[str, Any]:
    """Where each document starts in the flattened batch, and the longest one's tokens."""
    flat = position_ids.numpy().reshape(-1)
    borders = np.append(np.flatnonzero(flat == 0), len(flat)).astype(np.int32)
    starts, longest = torch.from_numpy(borders), int(np.diff(borders).max())
    return {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": longest, "max_length_k": longest}
