"""Members that hold one array, such as a vector of tokens, as `.npy` or as a pickle."""

import io
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats.pickles import unpickle, warn_of_rest
from tarred_datasets.storage.member import Member

PICKLE_SUFFIXES = (".pkl", ".pickle")

_MOST_HEADER = 4096
_MOST_AXES = 32
# Version 3 differs from 2 only in allowing UTF-8, which the header of a numeric array has no use for.
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, **dict.fromkeys([(2, 0), (3, 0)], npy.read_array_header_2_0)}


class Header(NamedTuple):
    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


def read_header(member: Member) -> Header:
    """The header of a numeric `.npy` member, whose data is all there. One that makes sense is not checked."""
    try:
        return parse_header(member.head(_MOST_HEADER), member)
    except DecodeError:
        if member.crc is None:
            raise
    return parse_header(member.read(0, _MOST_HEADER), member)


def parse_header(data: bytes, member: Member) -> Header:
    head = io.BytesIO(data)
    try:
        shape, fortran, dtype = _HEADER_READERS[npy.read_magic(head)](head)
    except Exception as error:  # NumPy evaluates the header as a Python literal, which fails in many ways.
        raise DecodeError(f"{member} is not a sound .npy file ({error!r:.200}). Pack it again.") from None
    if dtype.kind not in "biufc" or len(shape) > _MOST_AXES or not all(0 <= length < 1 << 48 for length in shape):
        raise DecodeError(f"{member} holds {dtype} of shape {shape!s:.200}, not an array of numbers. Check the shards.")
    if head.tell() + math.prod(shape) * dtype.itemsize > member.size or math.prod(filter(None, shape)) > 1 << 48:
        raise DecodeError(f"{member} has {member.size} bytes, too few for its shape {shape}. Pack it again.")
    return Header(head.tell(), dtype, tuple(map(int, shape)), fortran)


def read_array(member: Member) -> NDArray[Any]:
    """A numeric `.npy` member as a writable array, in the machine's byte order."""
    data = member.borrow(0, member.size)
    start, dtype, shape, fortran = header = parse_header(data[:_MOST_HEADER].tobytes(), member)
    if header.end < member.size:
        warn_of_rest(member, "array")
    flat = data[start : header.end].view(dtype)
    return flat.reshape(shape, order="F" if fortran else "C").astype(dtype.newbyteorder("="), order="C")


def describe_npy(member: Member) -> tuple[int, np.dtype[Any], int]:
    """Where the tokens start, their type, and their count."""
    start, dtype, shape, _ = header = read_header(member)
    if dtype.kind not in "iu" or math.prod(shape) != max(shape, default=-1):
        raise DecodeError(f"{member} holds {dtype} of shape {shape}, not a vector of token IDs. Check the shards.")
    if header.end < member.size:
        warn_of_rest(member, "array")
    return start, dtype, math.prod(shape)


def confirm_header(member: Member, start: int, dtype: np.dtype[Any], count: int) -> None:
    """Raise unless what `describe_npy` once gave, from a fetched header that could not be checked yet, was right."""
    if member.crc is None or not member.is_fetched:
        return
    header = parse_header(member.read(0, _MOST_HEADER), member)
    if (header.start, header.dtype, math.prod(header.shape)) != (start, dtype, count):
        raise ShardError(f"The header of {member} arrived damaged when it was indexed. Run `tarred cache --clear`.")


def read_npy(member: Member) -> NDArray[Any]:
    member = member.in_memory()
    start, dtype, count = describe_npy(member)
    return np.frombuffer(member.read(start, count * dtype.itemsize), dtype)


def read_pickled(member: Member, trust: bool) -> NDArray[Any]:
    return as_tokens(unpickle(member, trust), 1, member)


def as_tokens(value: Any, axes: int, member: Member) -> NDArray[Any]:
    """A list or an array as integers with so many axes."""
    try:
        claimed = 1
        first = value
        for _ in range(_MOST_AXES * 2):  # A list may hold one and the same list many times.
            if not (isinstance(first, list | tuple) and first):
                break
            claimed, first = claimed * len(first), first[0]
        if claimed * np.size(first) > member.size + (1 << 20):
            raise ValueError
        array = np.asarray(value) if len(value) else np.zeros((0,) * axes, np.int64)
    except (TypeError, ValueError, OverflowError):
        array = np.asarray(None)
    if array.ndim != axes or array.dtype.kind not in "iu":
        wanted = "vector" if axes == 1 else "matrix"
        raise DecodeError(
            f"{member} holds a {type(value).__name__} that is not a {wanted} of token IDs. Check the shards."
        )
    return array


def narrowest(tokens: NDArray[Any]) -> NDArray[Any]:
    least = tokens.min(initial=0) if tokens.dtype.kind == "i" else 0
    dtype = np.min_scalar_type(tokens.max(initial=0))
    return tokens.astype(np.result_type(np.min_scalar_type(least), dtype) if least else dtype)
