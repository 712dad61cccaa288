"""The frames of MPEG audio: what their headers say, what a Xing frame states, and frames of silence."""

import functools
import re
from itertools import accumulate, product
from typing import NamedTuple

HEADER, CRC = 4, 2
LARGEST_FRAME = 3456  # mpg123's limit, which only the free format comes near.
XING_NAMES = frozenset((b"Xing", b"Info"))

_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # MPEG-1, 2 and 2.5.
_LOW_KILOBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_KILOBITS = {  # By whether it is MPEG-1, and by layer. The first stands for the free format.
    (True, 1): (0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448),
    (True, 2): (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): _LOW_KILOBITS,
    (False, 3): _LOW_KILOBITS,
}
_HIGHEST_BITRATE = 14
_DECODER_DELAY = 529  # Samples.


class Format(NamedTuple):
    """What all frames of a stream share. `free_size` is that of an unpadded frame in the free format, or else 0."""

    version: int
    layer: int
    rate: int
    channels: int
    free_size: int = 0

    def __str__(self) -> str:
        return f"layer {self.layer} with {self.channels} channel(s) at {self.rate} Hz"

    @property
    def is_mpeg1(self) -> bool:
        return self.version == 3

    @property
    def samples(self) -> int:
        """Per frame and channel."""
        return 384 if self.layer == 1 else 1152 if self.layer == 2 or self.is_mpeg1 else 576

    @property
    def side_size(self) -> int:
        """The bytes of side information in a frame of layer 3. The main data, which frames share, comes after."""
        return ((9, 17), (17, 32))[self.is_mpeg1][self.channels - 1]

    @property
    def reservoir(self) -> int:
        """How many bytes before its own frame the main data may start."""
        return 0 if self.layer < 3 else 511 if self.is_mpeg1 else 255

    @property
    def largest_frame(self) -> int:
        return max(self.size(_HIGHEST_BITRATE, 1), self.size(0, 1))

    def kilobits(self, bitrate_index: int) -> int:
        return _KILOBITS[self.is_mpeg1, self.layer][bitrate_index]

    def size(self, bitrate_index: int, padding: int = 0) -> int:
        """The bytes of a frame, with its header."""
        slot = 4 if self.layer == 1 else 1
        if not bitrate_index:
            return self.free_size and self.free_size + padding * slot
        return (self.samples * self.kilobits(bitrate_index) * 125 // (self.rate * slot) + padding) * slot

    def silence(self, bitrate_index: int = 1, reservoir: bytes = b"") -> bytes:
        """A frame that decodes to zeros, and leaves these bytes to the next frame as its reservoir."""
        second = 0xE1 | self.version << 3 | (4 - self.layer) << 1
        third = bitrate_index << 4 | _RATES[self.version].index(self.rate) << 2
        header = bytes((0xFF, second, third, 0xC0 if self.channels == 1 else 0))
        return header + reservoir.rjust(self.size(bitrate_index) - HEADER, b"\0")

    def reservoir_carrier(self, main_data: bytes) -> bytes:
        return self.silence(_HIGHEST_BITRATE, main_data[-self.reservoir :])


@functools.lru_cache(256)
def format_of(header: bytes) -> Format | None:
    """None if these four bytes are no frame's header."""
    if len(header) < HEADER or header[0] != 0xFF or header[1] < 0xE0:
        return None
    version, layer, rate = header[1] >> 3 & 3, 4 - (header[1] >> 1 & 3), header[2] >> 2 & 3
    if version not in _RATES or layer == 4 or rate == 3 or header[2] >> 4 > _HIGHEST_BITRATE:
        return None
    return Format(version, layer, _RATES[version][rate], 1 if header[3] >= 0xC0 else 2)


class _Sizes(dict[bytes, int]):
    def __init__(self, format: Format) -> None:
        self._format = format

    def __missing__(self, header: bytes) -> int:
        if format_of(header) != self._format._replace(free_size=0):
            return 0
        size = self[header] = self._format.size(header[2] >> 4, header[2] >> 1 & 1)
        return size


@functools.lru_cache(32)
def sizes(format: Format) -> dict[bytes, int]:
    """The size of a frame by its header. Any other four bytes give 0."""
    return _Sizes(format)


def walk(data: bytes, format: Format) -> list[int]:
    """The bounds of the whole frames of audio that `data` starts with: 0, and the end of each."""
    return [0, *accumulate(filter(None, map(len, _frame_or_rest(format).findall(data))))]


@functools.lru_cache(32)
def _frame_or_rest(format: Format) -> re.Pattern[bytes]:
    """It captures one frame of audio, or else skips to the end. That is some three times faster than a loop."""
    _, second, third, _ = format.silence()[:HEADER]
    mode = rb"[\xc0-\xff]" if format.channels == 1 else rb"[\x00-\xbf]"
    bodies = []
    for bitrate_index, padding in product(range(_HIGHEST_BITRATE + 1), (0, 1)):
        if size := format.size(bitrate_index, padding):
            value = bitrate_index << 4 | third & 0x0C | padding << 1
            bodies.append(rb"[\x%02x\x%02x]%b.{%d}" % (value, value + 1, mode, size - HEADER))
    no_xing = rb"(?!.{%d}\0{%d}(?:Xing|Info))" % (HEADER + CRC, format.side_size - CRC) if format.layer == 3 else b""
    sync = rb"\xff[\x%02x\x%02x]" % (second - 1, second)
    return re.compile(b"(%b%b(?:%b))|.+" % (no_xing, sync, b"|".join(bodies)), re.DOTALL)


def main_data(frame: bytes, format: Format) -> bytes:
    return frame[HEADER + (0 if frame[1] & 1 else CRC) + format.side_size :]


class XingFacts(NamedTuple):
    """What a first frame says of its file, or 0: the frames of audio, the bytes, and the samples to trim."""

    frames: int = 0
    size: int = 0
    lead: int = 0
    tail: int = 0


def xing(frame: bytes, format: Format) -> XingFacts | None:
    """Read a Xing or Info frame, which holds no audio, and trim by its LAME tag just as mpg123 does.

    The tag's CRC is no guide: repair tools such as mp3val correct the counts and leave it stale.
    """
    at = HEADER + format.side_size
    if format.layer != 3 or frame[at : at + 4] not in XING_NAMES or any(frame[HEADER + CRC : at]):
        return None
    flags = int.from_bytes(frame[at + 4 : at + 8])
    at += 8
    fields = []
    for bit, size in enumerate((4, 4, 100, 4)):  # Frames, bytes, a table for seeking, and the quality.
        size *= flags >> bit & 1
        fields.append(int.from_bytes(frame[at : at + size]))
        at += size
    if not fields[0]:
        return XingFacts()
    lame = frame[at : at + 24]
    delay, padding = divmod(int.from_bytes(lame[21:]), 1 << 12) if len(lame) == 24 and lame[0] else (0, 0)
    return XingFacts(fields[0], fields[1], delay + _DECODER_DELAY, padding - _DECODER_DELAY)


def vbri(frame: bytes) -> XingFacts:
    """Read Fraunhofer's header. Its frame counts as audio, since mpg123 decodes it, as silence."""
    return XingFacts(int.from_bytes(frame[50:54])) if frame[36:40] == b"VBRI" else XingFacts()
