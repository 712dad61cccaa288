"""MP3 and the other layers of MPEG audio, decoded by the mpg123 in libsndfile.

Left to itself, that guesses a file's length, skips damage, and starts a segment without the data that it depends on.
So the frames are found and checked here, and it is handed a bare stream of just those that a read needs.
"""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.decoders.base import Recording
from tarred_datasets.audio.decoders.mp3 import frames as mp3_frames
from tarred_datasets.audio.decoders.mp3 import layout as mp3_layout
from tarred_datasets.audio.decoders.mp3 import start as mp3_start
from tarred_datasets.audio.decoders.mp3.checks import is_concealed
from tarred_datasets.audio.decoders.mp3.frames import CRC, HEADER, Format
from tarred_datasets.audio.decoders.mp3.layout import MpegLayout, MpegTrack
from tarred_datasets.audio.decoders.mp3.library import decode_into
from tarred_datasets.audio.decoders.remembered import Remembered
from tarred_datasets.audio.decoders.tags import ID3V1_SIZE, Window
from tarred_datasets.engine.deferred import Array, Deferred
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_LONG = 1 << 18  # Bytes. The layout of a shorter member is found again each time.
_WARM_UP = 2  # The frames that fill the filter banks.
_CYCLE = 8  # mpg123's synthesis adds in an order that repeats after so many frames, and the order shows in rounding.

_layouts = Remembered[MpegLayout]()


class _Part(NamedTuple):
    """`silent` zeros for frames whose data is not in the file, then `decoded` samples of `stream`, after `skip`."""

    silent: int
    decoded: int = 0
    stream: bytes = b""
    skip: int = 0


def open(member: Member, head: bytes) -> Recording | None:
    if head.startswith(mp3_start.OTHER_FORMATS):
        return None
    is_long = member.size > _LONG
    if is_long and (layout := _layouts.get(member)):
        return Mpeg(member, layout, None)
    window = Window(member)
    if (start := mp3_start.find(member, window)) is None:
        return None
    layout = mp3_layout.scan(window, start)
    if is_long:
        _layouts.put(member, layout, layout.memory)
    return Mpeg(member, layout, window)


class Mpeg(Recording):
    """`window` is that of the scan, if there was one just now: it still holds all of a short member."""

    def __init__(self, member: Member, layout: MpegLayout, window: Window | None) -> None:
        self._member = member
        self._layout = layout
        self._read = window.read if window else member.read
        self.rate, self.channels = layout.format.rate, layout.format.channels
        self.frames = None if layout.fault else layout.length

    @property
    def decoder(self) -> str:
        return f"MP{self._layout.format.layer} by libsndfile"

    def read(self, first: int, count: int) -> Deferred:
        layout = self._layout
        if layout.fault and first + count > layout.length:
            raise DecodeError(f"{self._member} {layout.fault}. Replace the clip, or convert it with ffmpeg.")
        parts = []
        for track in layout.tracks:
            low, high = max(first, 0), min(first + count, track.length)
            if low < high:
                parts.append(self._part(track, track.stated.lead + low, track.stated.lead + high))
            first -= track.length
        shape = (count,) if self.channels == 1 else (count, self.channels)
        return _Samples(self._member, layout.format.layer, parts, shape)

    def _part(self, track: MpegTrack, low: int, high: int) -> _Part:
        """For a range of the samples that a track's frames decode to."""
        format = self._layout.format
        first = max(low // format.samples - _WARM_UP, track.orphans)
        stop = ceil_div(high, format.samples)
        if first >= stop:
            return _Part(high - low)
        earlier, wanted = self._frames(track, first, stop)
        lead_in = _lead_in(format, first, earlier)
        # mpg123 looks for a second header after the first, and for a tag in the last bytes.
        stream = b"".join([*lead_in, wanted, format.silence(), bytes(ID3V1_SIZE)])
        # libsndfile stops at the length that it guesses from the first frame and the size, so the size must be ample.
        ample = (len(lead_in) + stop - first + 2) * (mp3_frames.sizes(format)[stream[:HEADER]] + HEADER)
        silent = max(first * format.samples - low, 0)
        skip = low + silent - (first - len(lead_in)) * format.samples
        return _Part(silent, high - low - silent, stream.ljust(ample, b"\0"), skip)

    def _frames(self, track: MpegTrack, first: int, stop: int) -> tuple[bytes, bytes]:
        """The reservoir of frame `first`, and the frames from that one to `stop` or beyond."""
        format = self._layout.format
        reach = 0
        if first and format.reservoir:
            smallest = min(format.size(1), format.free_size or format.size(1))
            reach = min(ceil_div(format.reservoir, smallest - HEADER - CRC - format.side_size), first)
        runs = range(bisect_right(track.firsts, first - reach) - 1, bisect_left(track.firsts, stop))
        data = b"".join(self._read(track.starts[run], track.stops[run] - track.starts[run]) for run in runs)
        before = first - track.firsts[runs[0]]
        if not before:
            return b"", data
        bounds = mp3_frames.walk(data[: before * format.largest_frame], format)[before - reach : before + 1]
        if len(bounds) <= reach:
            raise DecodeError(f"{self._member} has changed while it was being read. Read it again.")
        earlier = b"".join(mp3_frames.main_data(data[low:high], format) for low, high in pairwise(bounds))
        return earlier, data[bounds[-1] :]


def _lead_in(format: Format, first: int, earlier: bytes) -> list[bytes]:
    """Silent frames that leave mpg123 with the reservoir and the order of sums that it has at frame `first`."""
    # mpg123 measures the free format by the first two headers that are alike, and those of real frames may differ.
    opening = [format.silence(0)] * 2 if format.free_size else []
    closing = [format.reservoir_carrier(earlier)] if earlier else []
    return opening + [format.silence()] * ((first - len(opening) - len(closing)) % _CYCLE) + closing


class _Samples(Deferred):
    __slots__ = ("_layer", "_member", "_parts", "shape")

    def __init__(self, member: Member, layer: int, parts: list[_Part], shape: tuple[int, ...]) -> None:
        self._member, self._layer, self._parts, self.shape = member, layer, parts, shape

    def write(self, out: Array) -> None:
        at = 0
        for part in self._parts:
            out[at : at + part.silent] = 0
            at += part.silent
            if part.decoded:
                self._decode(part, out[at : at + part.decoded])
            at += part.decoded

    def _decode(self, part: _Part, out: Array) -> None:
        skipped = np.empty((part.skip, *out.shape[1:]), np.float32)
        if not decode_into(skipped, out, part.stream) or (self._layer == 3 and is_concealed(skipped, out)):
            raise DecodeError(f"{self._member} has a frame that mpg123 cannot decode. Replace or convert the clip.")
