"""Noise and impulse responses, drawn by key from tars or loose files."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tarred_datasets.audio.clips import Channels, among, read_clip
from tarred_datasets.audio.parts import frames_of, read_files
from tarred_datasets.audio.segment import Segment
from tarred_datasets.engine.deferred import Array, realise
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.forgetful import Forgetful
from tarred_datasets.storage.patterns import Paths

OpenClips = Callable[[Paths, Paths | None, float | None], Rows]
"""From a manifest, its tars if there are any, and a least duration, to rows. It knows the dataset's storage.

A row's members are one clip: its file, or that of each of its channels.
"""

_MOST_BYTES = 32 << 20  # The measures of more clips than the usual noise corpora have.
_BYTES_PER_MEASURE = 256


class Bank:
    """Clips come at the rate of the segment that they are for, and as [T, 1] or with its channels."""

    def __init__(
        self, open_clips: OpenClips, manifest: Paths | None, tars: Paths | None, min_duration: float | None = None
    ) -> None:
        if not manifest:
            raise ValueError("a manifest path must be given for the clips to add")
        self._rows = open_clips(manifest, tars or None, min_duration)
        self._measured = Forgetful[tuple[int, int, int], tuple[int, Any]](_MOST_BYTES)

    def pick(self, rng: np.random.Generator) -> int:
        return int(rng.integers(len(self._rows)))

    def whole(self, row: int, segment: Segment) -> Array:
        return self._read(row, segment, 0, 0)

    def measure(self, row: int, segment: Segment) -> tuple[int, Any]:
        """The clip's frames, and the level of its first channel. They are kept, so that later uses read only a part."""
        key = (row, segment.sample_rate, segment.num_channels)
        if key not in self._measured:
            clip = self.whole(row, segment)
            self._measured.remember(key, (len(clip), Segment(clip, segment.sample_rate).rms_db[0]), _BYTES_PER_MEASURE)
        return self._measured[key]

    def part(self, row: int, segment: Segment, start: int, frames: int) -> Array:
        """Up to `frames` from `start`, which must lie within what `measure` gave."""
        total = self.measure(row, segment)[0]
        if start == 0 and frames >= total:
            return self.whole(row, segment)
        start = max(min(start, total - _room(segment) - 1), 0)
        return self._read(row, segment, *_times(segment, start, frames))[: min(frames, total - start)]

    def opening(self, row: int, segment: Segment) -> Array:
        """Up to the segment's length from the clip's start. A longer clip is not measured, which decodes it all."""
        frames = segment.num_samples
        start, seconds = _times(segment, 0, frames)
        if (self._rows.line(row).get("duration") or 0) >= seconds:
            clip = self._read(row, segment, start, seconds)
            if len(clip) > frames:  # Its line may overstate its length.
                return clip[:frames]
        return self.part(row, segment, 0, frames)

    def _read(self, row: int, segment: Segment, start: float, seconds: float) -> Array:
        line = self._rows.line(row)
        offset = (line.get("offset") or 0) + start
        seconds = seconds or line.get("duration") or 0
        rate = segment.sample_rate
        channels: Channels = "average" if segment.num_channels == 1 else None
        if tracks := self._rows.tracks(row):
            channels = among(tracks, channels)
        with _files(segment) as files:
            member, *others = self._rows.members(row, files).values()
            if others:
                clip = read_files([member, *others], int(offset * rate), frames_of(seconds, rate), rate, channels)
            else:
                clip = read_clip(member, offset, seconds, rate, channels)
            samples = realise(clip, np.float32).reshape(len(clip), -1)
        if samples.shape[1] not in (1, segment.num_channels):
            raise DecodeError(
                f"{member} has {samples.shape[1]} channels, and the clip that it is for has {segment.num_channels}. "
                "Use mono, or as many channels as the clips have."
            )
        return samples


def _room(segment: Segment) -> int:
    """Spare frames for a part, since times are truncated to frames at the file's own rate, which may be lower."""
    return segment.sample_rate // 1000


def _times(segment: Segment, start: int, frames: int) -> tuple[float, float]:
    """The offset and duration to read for these frames."""
    return (start + 0.25) / segment.sample_rate, (frames + _room(segment)) / segment.sample_rate


@contextlib.contextmanager
def _files(segment: Segment) -> Iterator[OpenFiles]:
    """The reader's descriptors if there is one, so that none outlives it."""
    if isinstance(segment.files, OpenFiles):
        yield segment.files
    else:
        with OpenFiles() as files:
            yield files
