"""What the header of a WAV, W64, AIFF, CAF, AU or SPHERE file says of where its samples lie.

None of these formats has a checksum, so the size that is stated here is all that can show a file to be cut.
"""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tarred_datasets.storage.member import Member

_MOST_CHUNKS = 256
_WRAP = 1 << 32
_NO_FILE_IS_SO_LARGE = 1 << 62
_LONGEST_SPHERE_HEADER = 1 << 16

# Writers that cannot seek back state about one of these, give or take a header and the rounding to whole blocks.
_LARGEST_SIZES, _NEAR = (0x7F000000, 1 << 31, _WRAP), 1 << 17
_USUAL_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000)
_USUAL_FRAME_BYTES = (1, 2, 3, 4, 6, 8, 12)

_AU_WIDTHS = {1: 1, 2: 1, 3: 2, 4: 3, 5: 4, 6: 4, 7: 8, 27: 1}
_SPHERE_NUMBER = re.compile(rb"^(\w+) -\w+ (\d{1,18})\s*$", re.MULTILINE)


class Chunking(NamedTuple):
    """A chunk starts with `lead`, its name and size. The size counts `counted` bytes of that, and no padding."""

    lead: struct.Struct
    counted: int
    alignment: int


RIFF = Chunking(struct.Struct("<4sI"), 0, 2)
_IFF = Chunking(struct.Struct(">4sI"), 0, 2)
_W64 = Chunking(struct.Struct("<4s12xQ"), 24, 8)
_CAF = Chunking(struct.Struct(">4sq"), 0, 1)


class SizeField(NamedTuple):
    """Where the size of the samples is written, in `struct`'s `format`. It counts `counted` bytes of the header too."""

    at: int
    format: str
    counted: int = 0


class SizedHeader(NamedTuple):
    """`size` is None where the writer did not know it. `end` is where the file is said to end, if that is said."""

    start: int
    size: int | None
    field: SizeField | None
    chunking: Chunking | None = None
    end: int = 0
    fmt: bytes = b""  # The start of that chunk, in WAV and W64.
    fmt_start: int = 0  # Where it lies, in W64.


class WavBlocks(NamedTuple):
    """How WAV and W64 store samples. A block of uncompressed ones is one frame."""

    codec: int
    channels: int
    rate: int
    size: int
    frames: int


MS_ADPCM, IMA_ADPCM, GSM, EXTENSIBLE = 0x02, 0x11, 0x31, 0xFFFE


def parse(member: Member, head: bytes) -> SizedHeader | None:
    """None for any other format, and for a header that cannot be followed."""
    parser = _PARSERS.get(head[:4])
    return parser(member, head) if parser and len(head) >= 24 else None


def blocks_of(fmt: bytes, head: bytes) -> WavBlocks:
    order = ">" if head.startswith(b"RIFX") else "<"
    codec, channels, rate, size, frames = struct.unpack_from(f"{order}HHI4xH4xH", fmt.ljust(20, b"\0"))
    if codec == EXTENSIBLE and len(fmt) >= 26:
        (codec,) = struct.unpack_from(f"{order}H", fmt, 24)
    return WavBlocks(codec, channels, rate, size, frames if codec in (MS_ADPCM, IMA_ADPCM, GSM) else 1)


def chunks(member: Member, head: bytes, at: int, chunking: Chunking) -> Iterator[tuple[bytes, int, int, bytes]]:
    """The name of each, the place and size of its content, and the first 40 bytes of that."""
    lead = chunking.lead
    shown = lead.size + 40
    for _ in range(_MOST_CHUNKS):
        chunk = head[at : at + shown] if at + shown <= len(head) else member.peek(at, shown)
        if len(chunk) < lead.size:
            return
        name, size = lead.unpack_from(chunk)
        at += lead.size
        size -= chunking.counted
        yield name, at, size, chunk[lead.size : lead.size + size]
        if size < 0:
            return
        at += size + -size % chunking.alignment


def _wav(member: Member, head: bytes) -> SizedHeader | None:
    if head[8:12] != b"WAVE":
        return None
    chunking, order = (_IFF, ">") if head.startswith(b"RIFX") else (RIFF, "<")
    end = chunking.lead.unpack_from(head)[1] + 8
    fmt, wide = b"", None
    for name, start, size, content in chunks(member, head, 12, chunking):
        if name == b"fmt ":
            fmt = content
        elif name == b"ds64" and len(content) >= 16 and head[2:4] == b"64":
            wide = start, struct.unpack_from("<QQ", content)
        elif name == b"data" and fmt and wide:
            at, (rest, size) = wide
            stated = size if 0 < size < _NO_FILE_IS_SO_LARGE else None
            return SizedHeader(start, stated, SizeField(at + 8, "<Q"), RIFF, rest + 8, fmt)
        elif name == b"data" and fmt:
            blocks = blocks_of(fmt, head)
            stated = _stated(size, member.size - start, blocks.rate / max(blocks.frames, 1), blocks.size)
            # Some writers count the header as samples: all of it, or so much that the RIFF size is right.
            if size == member.size or (end == member.size and member.size - start < size < member.size):
                stated = None
            return SizedHeader(start, stated, SizeField(start - 4, f"{order}I"), chunking, end, fmt)
    return None


def _w64(member: Member, head: bytes) -> SizedHeader | None:
    fmt, fmt_start, end = b"", 0, _W64.lead.unpack_from(head)[1]
    for name, start, size, content in chunks(member, head, 40, _W64):
        if name == b"fmt ":
            fmt, fmt_start = content, start
        elif name == b"data" and fmt:
            field = SizeField(start - 8, "<Q", _W64.counted)
            return SizedHeader(
                start, size if 0 < size < _NO_FILE_IS_SO_LARGE else None, field, _W64, end, fmt, fmt_start
            )
    return None


def _aiff(member: Member, head: bytes) -> SizedHeader | None:
    if head[8:12] not in (b"AIFF", b"AIFC"):
        return None
    rate = frame_bytes = 0
    for name, at, size, content in chunks(member, head, 12, _IFF):
        if name == b"COMM" and len(content) >= 18:
            channels, bits, exponent, mantissa = struct.unpack_from(">H4xHHQ", content)  # The rate has 80 bits.
            rate, frame_bytes = mantissa >> max(16383 + 63 - exponent, 0), channels * (bits // 8)
        elif name == b"SSND":
            counted = 8 + int.from_bytes(content[:4])
            stated = _stated(max(size - counted, 0), member.size - at - counted, rate, frame_bytes)
            return SizedHeader(
                at + counted, stated, SizeField(at - 4, ">I", counted), _IFF, int.from_bytes(head[4:8]) + 8
            )
    return None


def _caf(member: Member, head: bytes) -> SizedHeader | None:
    edit_count = 4
    for name, at, size, _ in chunks(member, head, 8, _CAF):
        if name == b"data":
            stated = size - edit_count if size > edit_count else None
            return SizedHeader(at + edit_count, stated, SizeField(at - 8, ">Q", edit_count), _CAF)
    return None


def _au(member: Member, head: bytes) -> SizedHeader:
    order = ">" if head.startswith(b".snd") else "<"
    start, size, encoding, rate, channels = struct.unpack_from(f"{order}5I", head, 4)
    stated = _stated(size, member.size - start, rate, channels * _AU_WIDTHS.get(encoding, 0))
    return SizedHeader(max(start, 24), stated, SizeField(8, f"{order}I"))


def _sphere(member: Member, head: bytes) -> SizedHeader | None:
    if not head[8:16].strip().isdigit() or not 16 < (start := int(head[8:16])) <= _LONGEST_SPHERE_HEADER:
        return None
    text = member.peek(0, start).partition(b"end_head")[0]
    if b"embedded-" in text:  # Compressed, so its size is not known.
        return None
    numbers = {name.decode(): int(value) for name, value in _SPHERE_NUMBER.findall(text)}
    frame_bytes = numbers.get("channel_count", 1) * numbers.get("sample_n_bytes", 0)
    size, left = numbers.get("sample_count", 0) * frame_bytes, member.size - start
    if size == left * numbers.get("channel_count", 1):  # The count may be that of all channels together.
        size = left
    known = size and (size <= left or _stated(size % _WRAP, left, numbers.get("sample_rate", 0), frame_bytes))
    return SizedHeader(start, size if known else None, None)


def _stated(size: int, left: int, block_rate: float, block_bytes: int) -> int | None:
    """What a size of 32 bits means, where `left` bytes follow the header. Past 4 GiB it has wrapped around."""
    may_be_false = size > left or left > min(_LARGEST_SIZES) - _NEAR
    if not size or (may_be_false and _is_placeholder(size, block_rate, block_bytes)):
        return None
    return size + max(left - size, 0) // _WRAP * _WRAP


@functools.lru_cache(64)
def _is_placeholder(size: int, block_rate: float, block_bytes: int) -> bool:
    if any(abs(size - largest) < _NEAR for largest in _LARGEST_SIZES):
        return True
    # Between two pipes, sox believes ffmpeg's 0xFFFFFFFF, and states what that would be at its own rate and width.
    return any(
        abs((_WRAP - 1) // frame_bytes * block_rate / rate * block_bytes % _WRAP - size) <= block_bytes
        for rate in _USUAL_RATES
        for frame_bytes in _USUAL_FRAME_BYTES
    )


_PARSERS: dict[bytes, Callable[[Member, bytes], SizedHeader | None]] = {
    **dict.fromkeys((b"RIFF", b"RIFX", b"RF64", b"BW64"), _wav),
    **dict.fromkeys((b".snd", b"dns."), _au),
    b"riff": _w64,
    b"FORM": _aiff,
    b"caff": _caf,
    b"NIST": _sphere,
}
