"""A member, or a part of it, to float32 samples at its own rate. The format is told from the content."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decoders import containers, flac, mp3, ogg, other, plugin
from tarred_datasets.audio.decoders.base import HEAD, MAX_RATE, MAX_VALUES, Decoder, Recording, not_finite
from tarred_datasets.audio.decoders.pcm import wav
from tarred_datasets.engine.deferred import Array, Deferred
from tarred_datasets.errors import DecodeError, NoFrames
from tarred_datasets.storage.member import Member

_BY_HEADER: tuple[Decoder, ...] = (wav, flac)  # These tell a clip's length without reading its samples.
_DECODERS: tuple[Decoder, ...] = (*_BY_HEADER, plugin, ogg, containers, mp3)  # libsndfile gets what they all leave.

_LONG = 16 << 20  # Bytes: nine minutes of 16-bit mono at 16 kHz.


def open_recording(member: Member) -> Recording:
    head = member.peek(0, HEAD)
    for decoder in _DECODERS:
        if recording := decoder.open(member, head):
            return recording
    return other.open(member, head)


def decode(
    member: Member,
    offset: float = 0.0,
    duration: float = 0.0,
    adjust: Callable[[int], tuple[float, float]] | None = None,
) -> tuple[Deferred | Array, int]:
    """Return samples, as [T] or [T, C], and their rate. An `offset` or `duration` of 0 or NaN is none.

    `adjust` gives the exact offset and duration, where those depend on the clip's own rate.
    """
    if member.crc is not None:
        if member.is_fetched and member.size <= _LONG and not offset > 0:
            # A deferred clip has its shape from its header, so a bad copy must be replaced before that is read.
            member = member.in_memory()
        elif member.size > _LONG and offset > 0 and not member.is_fetched:
            member = member.unchecked()  # Or every worker would read hours of a recording for seconds of it.
    try:
        recording = open_recording(member)
        try:
            if adjust is not None:
                offset, duration = adjust(recording.rate)
            return _part(member, recording, offset, duration), recording.rate
        finally:
            recording.close()
    except DecodeError:
        member.verify(member.crc)  # Damage, if there is any, is the better explanation.
        raise


class Probe(NamedTuple):
    rate: int
    channels: int
    frames: int

    @property
    def seconds(self) -> float:
        """Rounded up where it must be, so that a slice of this duration is the whole clip."""
        return as_seconds(self.frames, self.rate)


def as_seconds(frames: int, rate: int) -> float:
    """Seconds that give just these frames when they are truncated, as offsets and durations are."""
    seconds = frames / rate
    return seconds if int(seconds * rate) == frames else math.nextafter(seconds, math.inf)


def peek_header(member: Member, head: bytes | None = None) -> Probe | None:
    """Describe a WAV or FLAC clip without decoding it."""
    head = head or member.peek(0, HEAD)
    for decoder in _BY_HEADER:
        if (recording := decoder.open(member, head)) and recording.frames:
            return Probe(recording.rate, recording.channels, recording.frames)
    return None


def probe(member: Member) -> Probe:
    """Describe a clip. It is decoded only if nothing else tells its length, as in the containers."""
    with contextlib.closing(open_recording(member)) as recording:
        return Probe(recording.rate, recording.channels, recording.frames or len(_part(member, recording, 0, 0)))


def _part(member: Member, recording: Recording, offset: float, duration: float) -> Deferred | Array:
    """Both the first frame and the count are truncated, as NeMo's are."""
    rate, stated = recording.rate, recording.frames
    frames = MAX_VALUES // recording.channels if stated is None else stated
    first = int(min(offset * rate, frames)) if offset > 0 else 0
    count = int(duration * rate) if 0 < duration * rate < frames - first else frames - first
    if not count:
        raise _no_frames(member, recording, offset, duration)
    if count * recording.channels > MAX_VALUES or rate > MAX_RATE:
        raise DecodeError(
            f"{member} claims {count} frames at {rate} Hz, past the limits of {MAX_VALUES} values and {MAX_RATE} Hz. "
            "Replace the clip if it is damaged, or list it as segments."
        )
    samples = recording.read(first, count)
    if isinstance(samples, Deferred):  # It is checked as it is written.
        return samples
    if stated is not None and len(samples) < count:
        raise DecodeError(f"{member} gives {len(samples)} of {count} frames. The clip is damaged or cut; replace it.")
    if not len(samples):
        raise _no_frames(member, recording, offset, duration)
    if not np.isfinite(samples).all():
        raise not_finite(member)
    return samples


def _no_frames(member: Member, recording: Recording, offset: float, duration: float) -> NoFrames:
    if recording.frames == 0 or not (offset > 0 or duration > 0):
        return NoFrames(f"{member} has no frames. Replace the clip, or remove its line.")
    length = "" if recording.frames is None else f"is {recording.frames / recording.rate:g} s long and "
    return NoFrames(
        f"{member} {length}has no frames at offset {offset if offset > 0 else 0:g}"
        f"{f' for duration {duration:g}' if duration > 0 else ''}. Correct its manifest line."
    )
