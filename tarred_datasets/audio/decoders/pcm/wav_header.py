"""Where the samples of an uncompressed WAV or RF64 file lie, and how they are stored."""

import functools
import struct
from typing import NamedTuple

from tarred_datasets.audio.decoders.base import HEAD
from tarred_datasets.audio.decoders.pcm import extent, headers
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.forgetful import Forgetful
from tarred_datasets.storage.member import Member

_FORMAT = struct.Struct("<HHIIHH")
_SIZE = struct.Struct("<I")
PCM, FLOAT = 1, 3
_STANDARD_GUID_TAIL = bytes.fromhex("000000001000800000aa00389b71")
_ENCODINGS = {(PCM, 1), (PCM, 2), (PCM, 3), (PCM, 4), (FLOAT, 4), (FLOAT, 8)}

_Layout = tuple[int, int, tuple[int, int]]  # The rate, the channels and the encoding.

# The clips of a corpus share a few headers, but for the two sizes. The keys are the bytes between those.
_layouts = Forgetful[bytes, _Layout](256 * HEAD)


class Wav(NamedTuple):
    """`encoding` is the format and the bytes per value. `held` is below `frames` only if the file is faulty."""

    rate: int
    channels: int
    frames: int
    start: int
    encoding: tuple[int, int]
    held: int


def parse(member: Member, head: bytes) -> Wav | None:
    """Describe a file of plain samples. Anything else, sound or not, gives None and is left to libsndfile."""
    if head[:4] != b"RIFF":
        return _walk(member, head) if head[:4] in (b"RF64", b"BW64") else None
    start = head.find(b"data", 36) + 8
    layout = _layouts.get(head[8 : start - 4])
    if layout and start <= len(head):
        (size,) = _SIZE.unpack_from(head, start - 4)
        if 0 <= member.size - start - size <= size % 2:  # Only a pad byte may follow.
            rate, channels, encoding = layout
            frames = size // (channels * encoding[1])
            return Wav(rate, channels, frames, start, encoding, frames)
    return _walk(member, head)


def past_held(member: Member, wav: Wav) -> DecodeError:
    """The error for a read that passes `wav.held`."""
    header = headers.parse(member, member.peek(0, HEAD))
    if header is None:
        return DecodeError(f"{member} has changed while it was read. Leave the shards alone while they are in use.")
    return extent.measure(member, header).fault(member)


def _walk(member: Member, head: bytes) -> Wav | None:
    header = headers.parse(member, head)
    if header is None or (layout := _layout(header.fmt)) is None:
        return None
    if head.startswith(b"RIFF") and header.start <= len(head):
        _layouts.remember(head[8 : header.start - 4], layout, HEAD)
    rate, channels, encoding = layout
    samples = extent.measure(member, header)
    frames, held = samples.lengths(samples.size // (channels * encoding[1]))
    return Wav(rate, channels, frames, samples.start, encoding, held)


@functools.lru_cache(64)
def _layout(chunk: bytes) -> _Layout | None:
    if len(chunk) < _FORMAT.size:
        return None
    kind, channels, rate, _, frame_bytes, bits = _FORMAT.unpack_from(chunk)
    if kind == headers.EXTENSIBLE and chunk[26:40] == _STANDARD_GUID_TAIL:
        kind = chunk[24] | chunk[25] << 8
    encoding = (kind, (bits + 7) // 8)
    if encoding in _ENCODINGS and rate and channels and frame_bytes == channels * encoding[1]:
        return rate, channels, encoding
    return None
