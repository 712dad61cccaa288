"""The steps from a member to a clip: decode a part, choose channels, resample, trim."""

import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
import soxr

from tarred_datasets import arguments
from tarred_datasets.audio.decode import decode
from tarred_datasets.audio.decoders.base import MAX_VALUES
from tarred_datasets.audio.decoders.pcm.alike import open_alike
from tarred_datasets.engine.deferred import Array, Deferred, Stack, realise
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.member_columns import MemberColumns

Channels: TypeAlias = str | int | tuple[int, ...] | None

_ANY_MONO = ("average", None, 0)  # The selectors that leave a mono clip as it is.
_TRIM_FRAME = 2048
_TRIM_HOP = 512
_TRIM_DB = 60
_TRIM_FLOOR = 1e-5
_MOST_UPSAMPLING = 100


class Averaged(tuple[int, ...]):
    """The selector of the mean of some channels."""


def read_clip(
    member: Member, offset: float, duration: float, rate: int, channels: Channels = "average", trim: bool = False
) -> Deferred | Array:
    """Return float32 samples at `rate`. Mono audio that needs no work stays deferred."""
    samples = converted(*decode(member, offset, duration), rate, channels, member)
    return trim_silence(realise(samples, np.float32)) if trim else samples


def converted(
    samples: Deferred | Array, own_rate: int, rate: int, channels: Channels, member: Member
) -> Deferred | Array:
    """A member's decoded samples with the chosen channels, at `rate`."""
    if len(samples.shape) > 1 or channels not in _ANY_MONO:
        samples = choose_channels(realise(samples, np.float32), channels, member)
    if own_rate != rate:
        if len(samples) * rate > (MAX_VALUES if rate <= _MOST_UPSAMPLING * own_rate else 1 << 20) * own_rate:
            raise DecodeError(f"{member} claims a rate of {own_rate} Hz, too low for its length. Replace the clip.")
        samples = resample(realise(samples, np.float32), own_rate, rate)
    return samples


def read_clips(
    members: MemberColumns,
    offsets: Sequence[float],
    durations: Sequence[float],
    rate: int,
    channels: Channels,
    trim: bool,
) -> Stack | list[Deferred | Array]:
    """`read_clip` for a whole batch."""
    as_stored = channels in _ANY_MONO and not trim and not any(offset > 0 for offset in offsets)
    if as_stored and (alike := open_alike(members, durations, rate)):
        return alike
    return [
        read_clip(member, offset, duration, rate, channels, trim)
        for member, offset, duration in zip(members, offsets, durations, strict=True)
    ]


def as_channels(selector: object) -> Channels:
    """Check a channel selector: None, "average", an index, or a list of indices."""
    if selector is None or (isinstance(selector, str) and selector == "average"):
        return selector
    items = selector if isinstance(selector, Iterable) and not isinstance(selector, str) else [selector]
    indices = tuple(arguments.whole('a channel_selector other than None or "average"', item) for item in items)
    if not indices:
        raise ValueError("channel_selector must name at least one channel, got an empty list")
    return indices[0] if len(indices) == 1 else indices


def among(tracks: Sequence[int], channels: Channels) -> Channels:
    """The selector that does to a file what `channels` would do to a clip of just those channels of it."""
    if isinstance(channels, str):
        return Averaged(tracks) if len(tracks) > 1 else tracks[0]
    if channels is not None and np.max(channels) >= len(tracks):
        raise ValueError(f"the clip has {len(tracks)} channel(s), but channel_selector asks for {channels}")
    return as_channels(tracks if channels is None else np.take(tracks, channels).tolist())


def resample(samples: Array, source: float, target: float) -> Array:
    """soxr at high quality, to exactly ceil(n * target / source) frames."""
    frames = math.ceil(len(samples) * (target / source))
    out: Array = soxr.resample(samples, source, target, quality="HQ")[:frames]
    return (
        out if len(out) == frames else np.concatenate([out, np.zeros((frames - len(out), *out.shape[1:]), out.dtype)])
    )


def trim_silence(samples: Array) -> Array:
    """Cut the frames at both ends that are more than 60 dB under the loudest."""
    return samples[loud_part(samples)]


def loud_part(samples: Array) -> slice:
    count = len(samples)
    per_frame = _TRIM_FRAME // _TRIM_HOP
    frames = 1 + count // _TRIM_HOP
    padded = np.zeros(((frames + per_frame - 1) * _TRIM_HOP, samples[0].size), np.float32)
    padded[_TRIM_FRAME // 2 :][:count] = samples.reshape(count, -1)
    hops = padded.reshape(-1, _TRIM_HOP, padded.shape[1])
    energy = np.einsum("hsc,hsc->hc", hops, hops).astype(np.float64)
    power = np.sum([energy[at : at + frames] for at in range(per_frame)], axis=0).max(axis=1) / _TRIM_FRAME
    power = np.maximum(power, _TRIM_FLOOR**2)
    loud = np.flatnonzero(power > power.max() * 10 ** (-_TRIM_DB / 10))
    return slice(loud.item(0) * _TRIM_HOP, (loud.item(-1) + 1) * _TRIM_HOP) if len(loud) else slice(0, count)


def choose_channels(samples: Array, channels: Channels, member: Member) -> Array:
    frames = samples.reshape(len(samples), -1)
    if channels is None:
        return samples
    if isinstance(channels, str):
        # Adding columns is many times faster than a mean over so short an axis, and gives the same floats.
        total: Array = frames[:, 0] + frames[:, 1] if frames.shape[1] > 1 else frames[:, 0].copy()
        for channel in range(2, frames.shape[1]):
            total += frames[:, channel]
        total /= np.float32(frames.shape[1])
        return total
    if np.max(channels) >= frames.shape[1]:
        raise DecodeError(
            f"{member} has {frames.shape[1]} channel(s), but channel_selector asks for {channels}. Count them from 0."
        )
    chosen = np.ascontiguousarray(frames[:, channels])
    return choose_channels(chosen, "average", member) if isinstance(channels, Averaged) else chosen
