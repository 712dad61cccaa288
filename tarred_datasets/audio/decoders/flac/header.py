"""What a FLAC stream says of itself (RFC 9639): its description, and the headers of its frames."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tarred_datasets.audio.decoders.tags import after_leading_tags
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

MARKER = b"fLaC"
DESCRIPTION_BYTES = 42  # The marker, and the STREAMINFO block with its header.
MOST_HEADER_BYTES = 16
# By a block's size code: its frames, or else the bytes after its number that state them.
BLOCK_FRAMES = (0, 192, 576, 1152, 2304, 4608, 0, 0, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
BYTES_OF_STATED_SIZE = {6: 1, 7: 2}

_MOST_BLOCKS = 1 << 16
_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_RATES = (0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
_RATE_UNITS = {12: (1, 1000), 13: (2, 1), 14: (2, 10)}  # By code: the bytes that follow, and what they count.
_DEPTHS = (0, 8, 12, None, 16, 20, 24, 32)


class Flac(NamedTuple):
    rate: int
    channels: int
    frames: int  # 0 if the encoder could not seek back to write it.
    bits: int
    start: int
    description: bytes

    @property
    def least_block(self) -> int:
        return int.from_bytes(self.description[8:10])

    @property
    def most_block_bytes(self) -> int:
        """As the encoder noted it; or else the longest block's size uncompressed, which no encoder passes by much."""
        plain = int.from_bytes(self.description[10:12]) * self.channels * (self.bits + 1) // 8 + 64
        return int.from_bytes(self.description[15:18]) or plain


class Block(NamedTuple):
    """The header of what FLAC calls a frame. Elsewhere in this package a frame is one sample of each channel.

    `number` counts blocks, or else the frames before this one. `at` is its byte. A rate or bits of 0 are the stream's.
    """

    at: int
    number: int
    frames: int
    counts_frames: bool
    rate: int
    channels: int
    bits: int

    def belongs_to(self, flac: Flac) -> bool:
        return self.rate in (0, flac.rate) and self.channels == flac.channels and self.bits in (0, flac.bits)


def parse(member: Member, head: bytes) -> Flac | None:
    """Read the stream's description, which may follow tags."""
    if start := after_leading_tags(member, head):
        head = member.peek(start, DESCRIPTION_BYTES)
    return described(head, start)


def described(head: bytes, start: int = 0) -> Flac | None:
    """From the first bytes of the stream proper, which lie at `start`."""
    if not head.startswith(MARKER) or len(head) < DESCRIPTION_BYTES:
        return None
    packed = int.from_bytes(head[18:26])
    rate, channels, bits = packed >> 44, (packed >> 41 & 7) + 1, (packed >> 36 & 31) + 1
    return Flac(rate, channels, packed & (1 << 36) - 1, bits, start, head[:DESCRIPTION_BYTES]) if rate else None


def bare_start(flac: Flac, frames: int = 0) -> bytes:
    """A start for any run of the stream's blocks: its description as the only metadata, stating these frames."""
    known = flac.description
    length = (known[21] & 0xF0) << 32 | frames
    return b"".join([MARKER, b"\x80\0\0\x22", known[8:21], length.to_bytes(5), known[26:]])


def audio_start(member: Member, flac: Flac) -> int:
    """The byte after the metadata."""
    at = flac.start + len(MARKER)
    for _ in range(_MOST_BLOCKS):
        header = member.peek(at, 4)
        at += 4 + int.from_bytes(header[1:])
        if at > member.size:
            break
        if header[0] & 0x80:
            return at
    raise DecodeError(f"{member} has FLAC metadata that is damaged or cut. Replace the clip.")


def blocks_in(data: bytes, base: int) -> Iterator[Block]:
    """All that looks like a block's header in bytes that lie at `base`. Now and then that is chance."""
    for sync in _SYNC.finditer(data):
        if block := _block(data[sync.start() : sync.start() + MOST_HEADER_BYTES], base + sync.start()):
            yield block


def passes_crc16(data: bytes) -> bool:
    """Whether these are whole blocks, perhaps with zeros after them.

    The CRC's polynomial is (x + 1)(x^15 + x + 1). Modulo the second factor, x^(15n) is x^n + 1 where n is a power of
    two, so big integers can shorten the data in a few steps.
    """
    value = int.from_bytes(data)
    if value.bit_count() % 2:
        return False
    while (length := value.bit_length()) > 15:
        step = 1 << ((length - 1) // 15).bit_length() - 1
        high = value >> 15 * step
        value ^= high << 15 * step ^ high << step ^ high
    return not value


def _crc8_of_byte(value: int) -> int:
    for _ in range(8):
        value = min(value << 1, value << 1 ^ 0x107)
    return value


_CRC8 = bytes(map(_crc8_of_byte, range(256)))


def _block(header: bytes, at: int) -> Block | None:
    if len(header) < 6:
        return None
    (size_code, rate_code), (channel_code, depth_code) = divmod(header[2], 16), divmod(header[3], 16)
    bits = _DEPTHS[depth_code >> 1]
    ones = 8 - (header[4] ^ 0xFF).bit_length()  # The number is coded as UTF-8 codes a character.
    if not size_code or rate_code == 15 or channel_code > 10 or depth_code & 1 or bits is None or ones in (1, 8):
        return None
    size_at = 4 + max(ones, 1)
    rate_at = size_at + BYTES_OF_STATED_SIZE.get(size_code, 0)
    rate_bytes, rate_unit = _RATE_UNITS.get(rate_code, (0, 0))
    end, crc = rate_at + rate_bytes + 1, 0
    for byte in header[:end]:
        crc = _CRC8[crc ^ byte]
    if crc or end > len(header):
        return None
    number = header[4] & 0x7F >> ones
    for byte in header[5:size_at]:
        number = number << 6 | byte & 0x3F
    frames = BLOCK_FRAMES[size_code] or int.from_bytes(header[size_at:rate_at]) + 1
    rate = int.from_bytes(header[rate_at : end - 1]) * rate_unit if rate_bytes else _RATES[rate_code]
    return Block(at, number, frames, bool(header[1] & 1), rate, channel_code + 1 if channel_code < 8 else 2, bits)
