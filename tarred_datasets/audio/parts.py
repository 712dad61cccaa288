"""Parts of recordings, counted in frames at the wanted rate, so that they line up whatever rate each is stored at."""

import math
from collections.abc import Sequence

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.clips import Channels, choose_channels, converted
from tarred_datasets.audio.decode import as_seconds, decode
from tarred_datasets.engine.deferred import Array, Deferred, realise
from tarred_datasets.errors import DecodeError, NoFrames
from tarred_datasets.storage.member import Member

SLACK = 0.05
"""The seconds by which clips may differ and still count as equally long. Codecs pad, and manifests round."""

_FILTER_REACH = 256  # Frames at the lower rate, beyond which the resampler's filter has died away.


def read_files(
    files: Sequence[Member], first: int, count: int, rate: int, channels: Channels, spare_mono: bool = False
) -> Deferred | Array:
    """`read_frames` of a clip that is one file, or has a file for each channel."""
    if len(files) == 1:
        return read_frames(files[0], first, count, rate, channels, spare_mono)
    parts = [realise(read_frames(file, first, count, rate, None), np.float32) for file in files]
    frames = len(parts[0])
    for file, part in zip(files, parts, strict=True):
        if abs(len(part) - frames) > SLACK * rate:
            raise DecodeError(
                f"{file} gives {len(part) / rate:g} s, and the first channel of its clip {frames / rate:g} s. "
                "Give the channels of a clip the same length."
            )
    return choose_channels(np.column_stack([fitted(part, frames) for part in parts]), channels, files[0])


def read_frames(
    member: Member, first: int, count: int, rate: int, channels: Channels, spare_mono: bool = False
) -> Deferred | Array:
    """Up to `count` frames, or with 0 all, from `first` on of the whole recording as it is at `rate`.

    Only they are decoded, with a little around them if they are resampled. With `spare_mono`, no channel is chosen
    from a recording that has just one.
    """

    def adjust(own_rate: int) -> tuple[float, float]:
        start, stop = _with_margins(first, count, own_rate, rate)
        own_start, own_stop = start * own_rate // rate, ceil_div(stop * own_rate, rate)
        return as_seconds(own_start, own_rate), as_seconds(own_stop - own_start, own_rate) if count else 0

    samples, own_rate = decode(member, first / rate, count / rate, adjust)
    if spare_mono and len(samples.shape) == 1:
        channels = None
    samples = converted(samples, own_rate, rate, channels, member)
    if own_rate == rate:
        return samples
    start, _ = _with_margins(first, count, own_rate, rate)
    if not len(part := realise(samples, np.float32)[first - start :][: count or None]):
        raise NoFrames(f"{member} has no frames at offset {first / rate:g}. Correct its manifest line.")
    return part


def frames_of(duration: float, rate: int) -> int:
    """A line's duration as a `count`. Only a duration of 0 stands for all."""
    return max(int(duration * rate), 1) if duration > 0 else 0


def fitted(samples: Array, frames: int) -> Array:
    """Cut to so many frames, or filled up with silence."""
    if len(samples) >= frames:
        return samples[:frames]
    return np.pad(samples, [(0, frames - len(samples))] + [(0, 0)] * (samples.ndim - 1))


def _with_margins(first: int, count: int, own_rate: int, rate: int) -> tuple[int, int]:
    """The range to decode, in frames at `rate`. It starts at an instant where both rates have a frame."""
    if own_rate == rate:
        return first, first + count
    margin = ceil_div(_FILTER_REACH * rate, min(own_rate, rate))
    period = rate // math.gcd(own_rate, rate)
    return max(first - margin, 0) // period * period, first + count + margin
