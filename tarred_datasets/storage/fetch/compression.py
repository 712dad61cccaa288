"""Compressed streams, told by their first bytes."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from tarred_datasets.errors import ShardError

LEAST_LIMIT = 256 << 20
MOST_RATIO = 200
"""A stream may decompress to so many bytes, or to so many times what has been read of it, whichever is more."""

HEAD = 10
"""So many first bytes tell the compression."""

_PIECE = 1 << 20
_FEED = 128 << 10
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),  # With its block's mark, since "BZh" may start a name.
    "xz": re.compile(rb"\xfd7zXZ\0"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18"),  # The second is the skippable frame of pzstd.
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
}


class Undecodable(ShardError):
    """The compressed bytes are at fault, not the way to them."""


def codec_of(head: bytes) -> str:
    """The compression of a file that starts so, or "" for none."""
    return next((codec for codec, magic in _MAGIC.items() if magic.match(head)), "")


def plain(pieces: Iterator[bytes], location: str, limited: bool = True) -> Iterator[bytes]:
    """The stream, decompressed if it is compressed. It needs no limit if the caller neither holds nor stores it."""
    head = b""
    while len(head) < HEAD and (piece := next(pieces, None)) is not None:
        head += piece
    pieces = itertools.chain([head], pieces)
    if not (codec := codec_of(head)):
        yield from pieces
        return
    source = PiecesAsFile(pieces)
    size = 0
    try:
        for piece in _content(codec, io.BufferedReader(source, _PIECE)):
            size += len(piece)
            if limited and size > max(LEAST_LIMIT, MOST_RATIO * source.taken):
                raise Undecodable(
                    f"{location} decompresses to more than {LEAST_LIMIT >> 20} MiB and {MOST_RATIO} times its "
                    "size. If that is right, decompress it yourself."
                )
            yield piece
    except (OSError, EOFError, zlib.error) as error:
        raise Undecodable(
            f"{location} is not sound {codec} past byte {size} of its content ({error}). It is damaged or cut; copy "
            "it again."
        ) from None


def _content(codec: str, file: io.BufferedReader) -> Iterator[bytes]:
    """The content of every frame. Zeros may follow a frame: bsdtar fills up the last block that it writes to a pipe.

    As in Python's `bz2` and `lzma`, other bytes after a bzip2 or xz frame end the content. Their `open` does not serve,
    since it also ends in silence at a later frame that is damaged. All but bzip2's refuse the zeros, too.
    """
    if codec == "gzip":
        with gzip.open(file) as stream:
            yield from iter(partial(stream.read, _PIECE), b"")
        return
    data, may_end = b"", False
    while data or (data := file.read(_FEED)):
        if not (data := data.lstrip(b"\0")):
            continue
        if may_end:
            data += file.read(max(HEAD - len(data), 0))
            if codec_of(data) != codec:
                return
        may_end = codec in ("bzip2", "xz")
        frame, damage = _decompressor(codec)
        while not frame.eof:
            if frame.needs_input and not (data := data or file.read(_FEED)):
                raise EOFError("it ends inside a frame")
            try:
                piece = frame.decompress(data, _PIECE)
            except damage as error:
                raise OSError(str(error)) from None
            data = b""
            if piece:
                yield piece
        data = frame.unused_data or b""


def _decompressor(codec: str) -> tuple[Any, type[Exception]]:
    """A decompressor for one frame, and what it raises for damage."""
    if codec == "bzip2":
        return bz2.BZ2Decompressor(), OSError
    if codec == "xz":
        return lzma.LZMADecompressor(), lzma.LZMAError
    if codec == "lz4":
        import lz4.frame  # type: ignore[import-untyped]

        return lz4.frame.LZ4FrameDecompressor(), RuntimeError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # By default it refuses the windows above 128 MiB that `zstd --long` may use.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]}), zstd.ZstdError


class PiecesAsFile(io.RawIOBase):
    """A stream for a library that reads files. `taken` counts the bytes that it has read."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = filter(None, pieces)
        self._rest = memoryview(b"")
        self.taken = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count] = self._rest[:count]
        self._rest = self._rest[count:]
        self.taken += count
        return count
