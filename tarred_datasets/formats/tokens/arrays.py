"""Files whose tokens lie in one piece: `.npy`, llm.c's, and raw ones. Their first bytes and their size tell it all."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.errors import ConfigError, DecodeError
from tarred_datasets.formats import signatures
from tarred_datasets.formats.npy import parse_header
from tarred_datasets.formats.tokens import names
from tarred_datasets.storage.member import Member

HEAD = 4096
"""So many first bytes are looked at."""

_FEW_BYTES, _VARIED = 16, 32  # Counts of different values in a head.
_HIGH_HALVES = 8  # The upper 16 bits of the IDs of a vocabulary of half a million are below this.
_LARGEST_VOCABULARY = 1 << 24

_LLMC_HEADER = struct.Struct("<4sii1012x")  # The magic, a version and the count of tokens.
_LLMC_TYPES = {(20240520).to_bytes(4, "little"): "<u2", (20240801).to_bytes(4, "little"): "<u4"}


class TokenArray(NamedTuple):
    """`tokens` values from byte `offset` on. `width` is that of a matrix's rows, and 0 for a vector."""

    offset: int
    dtype: np.dtype[Any]
    tokens: int
    width: int = 0


def describe_array(member: Member, head: bytes, dtype: str | None) -> TokenArray | None:
    """None for a matrix that is stored column by column, since none of its rows is in one piece."""
    if signatures.binary_kind(head) == signatures.NPY:
        return _npy(member, head, dtype)
    if head[:4] in _LLMC_TYPES:
        return _llmc(member, head, dtype)
    return _raw(member, head, dtype)


def check_dtype(what: object, stated: np.dtype[Any], given: str | None) -> None:
    if stated.kind not in "iu":
        raise DecodeError(f"{what} holds {stated.name}, and token IDs are integers. Check the files.")
    if given is not None and np.dtype(given).name != stated.name:
        raise ConfigError(
            f"The header of {what} says that it holds {stated.name}, but dtype is {np.dtype(given).name}. "
            "Leave dtype out: only files without a header need it."
        )


def tokens_in(data: bytes, dtype: np.dtype[Any], what: object) -> NDArray[Any]:
    """Bytes as token IDs, in a type that int64 holds."""
    if dtype.kind == "u" and dtype.itemsize < 8:
        return np.frombuffer(data, dtype)
    tokens = np.frombuffer(data, dtype.str.replace("u", "i"))
    if len(tokens) and (least := tokens.min()) < 0:
        raise DecodeError(
            f"{what} holds {least}, read as {dtype.name}, and no token ID is negative. Check the file and its dtype."
        )
    return tokens


def _npy(member: Member, head: bytes, given: str | None) -> TokenArray | None:
    start, dtype, shape, fortran = parse_header(head, member)
    tokens = math.prod(shape)
    if extra := member.size - start - tokens * dtype.itemsize:
        raise DecodeError(
            f"{member} has {extra} bytes after the array that its header describes, as when a file is appended to. "
            "Save each array in a file of its own."
        )
    if tokens:  # NumPy saves an empty list as floats.
        check_dtype(member, dtype, given)
    if shape and tokens in (0, max(shape)):
        return TokenArray(start, dtype, tokens)
    if len(shape) != 2:
        raise DecodeError(f"{member} has the shape {shape}. Save token IDs as a vector or a matrix.")
    return None if fortran else TokenArray(start, dtype, tokens, shape[1])


def _llmc(member: Member, head: bytes, given: str | None) -> TokenArray:
    magic, _version, tokens = _LLMC_HEADER.unpack_from(head.ljust(_LLMC_HEADER.size, b"\0"))
    dtype = np.dtype(_LLMC_TYPES[magic])
    check_dtype(member, dtype, given)
    if (expected := _LLMC_HEADER.size + tokens * dtype.itemsize) != member.size or tokens < 0:
        raise DecodeError(
            f"{member} has llm.c's header for {tokens} tokens of {dtype.name}, which make {expected} bytes, but it "
            f"has {member.size}. Copy it again."
        )
    return TokenArray(_LLMC_HEADER.size, dtype, tokens)


def _raw(member: Member, head: bytes, given: str | None) -> TokenArray:
    # Wider tokens look like text only by chance, which takes very few different ones.
    by_chance = names.suffix_of(member.name or member.file.location) in names.ARRAYS and len(set(head)) < _FEW_BYTES
    may_look_like_text = given is not None and (by_chance or np.dtype(given).itemsize == 1)
    if kind := signatures.binary_kind(head) or ("" if may_look_like_text else signatures.text_kind(head)):
        raise DecodeError(names.refusal(member, kind))
    if given is None:
        raise DecodeError(
            f"{member} has no header that says what it holds. If it is raw token IDs, as nanoGPT's .bin and OLMo's "
            '.npy are, pass their type, such as dtype="uint16". A .bin of Megatron needs its .idx beside it.'
        )
    dtype = np.dtype(given)
    if member.size % dtype.itemsize:
        raise DecodeError(
            f"{member} has {member.size} bytes, which is no whole number of {dtype.name}. Check dtype, or copy the "
            "file again."
        )
    if sign := _sign_of_another_width(np.frombuffer(head, dtype, len(head) // dtype.itemsize)):
        raise ConfigError(
            f"{member} does not seem to hold {dtype.name}: {sign}. Check dtype. If it is right, save the file with "
            "np.save, whose header states the type."
        )
    return TokenArray(0, dtype, member.size // dtype.itemsize)


def _sign_of_another_width(first: NDArray[Any]) -> str:
    """Too narrow a type splits each token in two, and too wide a type joins neighbours. Otherwise ""."""
    if len(np.unique(first)) < _VARIED:
        return ""
    if first.itemsize > 1 and first[1::2].max() < _HIGH_HALVES:
        return f"every second value is below {_HIGH_HALVES}, as when its type is wider"
    if np.median(np.abs(np.diff(first.astype(float)))) > _LARGEST_VOCABULARY:
        return f"it gives IDs as large as {first.max()}, as when its type is narrower"
    return ""
