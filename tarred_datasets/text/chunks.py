"""Members that hold one vector of tokens, as `.npy` or as a pickle."""

import io
import math
from typing import Any

import numpy as np
from numpy.lib import format as npy

from tarred_datasets.errors import DecodeError
from tarred_datasets.reader.arrays import Array
from tarred_datasets.shards.files import Member
from tarred_datasets.text.pickles import unpickle

PICKLE_SUFFIXES = (".pkl", ".pickle")

_MOST_HEADER = 4096
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def describe_npy(member: Member) -> tuple[int, np.dtype[Any], int]:
    """Where the tokens start, their type, and their count."""
    head = io.BytesIO(member.read(0, _MOST_HEADER))
    try:
        shape, _, dtype = _HEADER_READERS[npy.read_magic(head)](head)
    except Exception as error:  # NumPy evaluates the header as a Python literal, which fails in many ways.
        raise DecodeError(f"{member} is not a sound .npy file ({error!r:.200}). Pack it again.") from None
    count = math.prod(shape)
    if dtype.kind not in "iu" or count != max(shape, default=-1) or min(shape) < 0:
        raise DecodeError(f"{member} holds {dtype} of shape {shape}, not a vector of token IDs. Check the shards.")
    if head.tell() + count * dtype.itemsize > member.size:
        raise DecodeError(f"{member} has {member.size} bytes, too few for its {count} tokens. Pack it again.")
    return head.tell(), dtype, count


def read_npy(member: Member) -> Array:
    start, dtype, count = describe_npy(member)
    return np.frombuffer(member.read(start, count * dtype.itemsize), dtype)


def read_pickled(member: Member, trust: bool) -> Array:
    return as_tokens(unpickle(member, trust), 1, member)


def as_tokens(value: Any, axes: int, member: Member) -> Array:
    """A list or an array as integers with so many axes."""
    try:
        array = np.asarray(value) if len(value) else np.zeros((0,) * axes, np.int64)
    except (TypeError, ValueError, OverflowError):
        array = np.asarray(None)
    if array.ndim != axes or array.dtype.kind not in "iu":
        wanted = "vector" if axes == 1 else "matrix"
        raise DecodeError(
            f"{member} holds a {type(value).__name__} that is not a {wanted} of token IDs. Check the shards."
        )
    return array


def narrowest(tokens: Array) -> Array:
    return tokens.astype(np.result_type(*map(np.min_scalar_type, (tokens.min(initial=0), tokens.max(initial=0)))))
