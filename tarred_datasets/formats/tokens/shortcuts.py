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

try:
    from tarred_datasets.formats.tokens import _scan
except ImportError:  # There was no compiler at the install, so lists are unpickled.
    _scan = None  # type: ignore[assignment]

_PROBE = 256  # Bytes by which a document is looked for.

_INTEGERS = {pickle.BININT1: 2, pickle.BININT2: 3, pickle.BININT: 5}  # The bytes of each opcode with its argument.
_WITH_MEMO = _INTEGERS | {pickle.BINPUT: 2, pickle.LONG_BINPUT: 5}
_WITH_FRAMES = _INTEGERS | {pickle.FRAME: 9}
_OPCODES = {2: _WITH_MEMO, 3: _WITH_MEMO, 4: _WITH_FRAMES, 5: _WITH_FRAMES}
_STEPS = {
    pickle.PROTO + bytes([protocol]): bytes(own.get(bytes([code]), 1) for code in range(256))
    for protocol, own in _OPCODES.items()
}


class TokenSource(IntEnum):
    BYTES = 1
    INTEGERS = 2


class Shortcut(NamedTuple):
    """`places` has the byte of the source at which each document starts, or just one if all lie in one piece."""

    source: int
    places: list[int]

    def follow(self, content: bytes, lengths: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        source = memoryview(searched_in(content, self.source))
        sizes = [int(lengths.sum())] if len(self.places) == 1 else lengths.tolist()
        pieces = [source[at : at + size * dtype.itemsize] for at, size in zip(self.places, sizes, strict=True)]
        data = pieces[0] if len(pieces) == 1 else b"".join(pieces)
        return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def can_follow(source: int) -> bool:
    """A cache may be shared with an install that has no compiled code."""
    return source == TokenSource.BYTES or (source == TokenSource.INTEGERS and _scan is not None)


def find_shortcut(content: bytes, tokens: NDArray[Any], lengths: NDArray[Any]) -> Shortcut | None:
    """Arrays have their bytes in pickles from protocol 3 on and in `torch.save`'s files. Lists have their integers."""
    wanted = np.ascontiguousarray(tokens).view(np.uint8).data
    ends = (np.cumsum(lengths) * tokens.itemsize).tolist()
    for source in TokenSource:
        data = searched_in(content, source)
        if places := _places(data, wanted, ends[-1:]) or _places(data, wanted, ends):
            return Shortcut(source, places)
    return None


def searched_in(content: bytes, source: int) -> bytes:
    return content if source == TokenSource.BYTES else _pickled_integers(content)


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
    steps = _STEPS.get(content[:2])
    return _scan.integers(content + bytes(4), steps) if steps and _scan else b""
