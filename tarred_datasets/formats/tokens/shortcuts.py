"""Ways to a file's tokens that build none of its objects.

When a file is indexed it is decoded in full, and its tokens are then looked for, byte for byte, among its own bytes
and among the integers of its pickle. What was found there once is there again, so nothing here has to be right for
every file, and a file without a shortcut is simply decoded.
"""

import pickle
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_PROBE = 256  # Bytes by which a document is looked for.
_WINDOW = 1 << 15  # Bytes that are scanned at once, so that the arrays stay in the CPU's cache.
_MOST_STEPS = 256

_INTEGERS = {pickle.BININT1: 2, pickle.BININT2: 3, pickle.BININT: 5}  # The bytes of each opcode with its argument.
_WITH_MEMO = _INTEGERS | {pickle.BINPUT: 2, pickle.LONG_BINPUT: 5}
_WITH_FRAMES = _INTEGERS | {pickle.FRAME: 9}
_OPCODES = {2: _WITH_MEMO, 3: _WITH_MEMO, 4: _WITH_FRAMES, 5: _WITH_FRAMES}
_SIZES = {protocol: bytes(own.get(bytes([code]), 0) for code in range(256)) for protocol, own in _OPCODES.items()}
_VALUE_BITS = np.array([256 ** (_INTEGERS.get(bytes([code]), 1) - 1) - 1 for code in range(256)], np.uint32)


class TokenSource(IntEnum):
    BYTES = 1
    INTEGERS = 2


class Shortcut(NamedTuple):
    """`places` has the byte of the source at which each document starts, or just one if all lie in one piece."""

    source: int
    places: list[int]

    def follow(self, content: bytes, lengths: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        source = memoryview(content if self.source == TokenSource.BYTES else _pickled_integers(content))
        sizes = [int(lengths.sum())] if len(self.places) == 1 else lengths.tolist()
        pieces = [source[at : at + size * dtype.itemsize] for at, size in zip(self.places, sizes, strict=True)]
        data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def find_shortcut(content: bytes, tokens: NDArray[Any], lengths: NDArray[Any]) -> Shortcut | None:
    """Arrays have their bytes in pickles from protocol 3 on and in `torch.save`'s files. Lists have their integers."""
    wanted = np.ascontiguousarray(tokens).view(np.uint8).data
    ends = (np.cumsum(lengths) * tokens.itemsize).tolist()
    for source in TokenSource:
        data = content if source == TokenSource.BYTES else _pickled_integers(content)
        if places := _places(data, wanted, ends[-1:]) or _places(data, wanted, ends):
            return Shortcut(source, places)
    return None


def _places(data: bytes, wanted: memoryview, ends: list[int]) -> list[int]:
    """Where each piece of `wanted` lies in `data`, one after the other. Nothing, unless all are found."""
    places, at, start = [], 0, 0
    for end in ends:
        piece = wanted[start:end]
        at = data.find(piece[:_PROBE], at)
        if at < 0 or not data.startswith(piece, at):
            return []
        places.append(at)
        at, start = at + len(piece), end
    return places


def _pickled_integers(content: bytes) -> bytes:
    """Every integer of a pickle as uint32, with some others among them where it has strings. Or nothing."""
    if len(content) < 2 or content[0] != pickle.PROTO[0] or content[1] not in _SIZES:
        return b""
    found, at = [], 0
    while at < len(content):
        window = content[at : at + _WINDOW]
        sizes = np.frombuffer(window.translate(_SIZES[content[1]]), np.uint8)
        starts = _opcodes_among((sizes != 0).nonzero()[0], sizes)
        if starts is None:
            return b""
        found.append(_integers_at(starts, content[at : at + _WINDOW + 4] + bytes(4)))
        at += max(len(window), int(starts[-1]) + int(sizes[starts[-1]]) if len(starts) else 0)
    return b"".join(integers.data for integers in found)


def _opcodes_among(starts: NDArray[Any], sizes: NDArray[np.uint8]) -> NDArray[Any] | None:
    """Of the bytes that look like opcodes, those that lie in no real opcode's argument.

    One that no earlier one reaches is real. The few others are settled by stepping on from those, all at once. It
    gives up on a long chain of them, such as a run of the token 75, whose byte is that of its own opcode.
    """
    ends = starts + sizes.take(starts)
    is_real = np.ones(len(starts) + 1, bool)  # One more, for what follows the last.
    np.greater_equal(starts[1:], np.maximum.accumulate(ends[:-1]), out=is_real[1:-1])
    settled = (is_real[:-1] > is_real[1:]).nonzero()[0]
    for _ in range(_MOST_STEPS):
        following = starts.searchsorted(ends.take(settled))
        settled = following[~is_real.take(following)]
        if not len(settled):
            return starts[is_real[:-1]]
        is_real[settled] = True
    return None


def _integers_at(starts: NDArray[Any], padded: bytes) -> NDArray[np.uint32]:
    """The arguments of those opcodes that are integers."""
    bits = _VALUE_BITS.take(np.frombuffer(padded, np.uint8).take(starts))
    following = np.ndarray(len(padded) - 4, "<u4", padded, offset=1, strides=(1,))  # The four bytes after each byte.
    return np.asarray((following.take(starts) & bits)[bits != 0])
