"""Laying noise, or other speakers of the batch, over parts of a clip. The arguments are those of NeMo's classes."""

import math
from collections.abc import Sequence

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.audio.augment.base import span
from tarred_datasets.engine.deferred import Array


class SpeakerNoiseAugmentation:
    """With the chance `prob`, one stretch of a clip is overlaid: by its noise with the chance `noise_ratio`, else by
    another clip. The stretch is a `mix_rate` of the clip, and the clip is `r_noise` or `r_speech` dB above its source.
    """

    def __init__(
        self,
        prob: float = 0.0,
        noise_ratio: float = 0.0,
        min_r_speech: float = -5.0,
        max_r_speech: float = 5.0,
        min_r_noise: float = -5.0,
        max_r_noise: float = 20.0,
        min_mix_rate: float = 0.0,
        max_mix_rate: float = 1.0,
    ) -> None:
        for name, share in (("prob", prob), ("noise_ratio", noise_ratio), ("max_mix_rate", max_mix_rate)):
            if not 0 <= share <= 1:
                raise ValueError(f"{name} must be from 0 to 1, got {share}")
        self._chance = prob
        self._chance_of_noise = noise_ratio
        self._db_above_speech = span("r_speech", min_r_speech, max_r_speech)
        self._db_above_noise = span("r_noise", min_r_noise, max_r_noise)
        self._shares = span("mix_rate", min_mix_rate, max_mix_rate, 0)

    def overlay(self, clip: Array, noise: Array, others: Sequence[Array], rng: np.random.Generator) -> Array:
        """What is to be added to `clip`. If the draw passes the clip over, that is its noise at the recorded level."""
        if rng.random() >= self._chance:
            return noise
        frames = max(int(len(clip) * rng.uniform(*self._shares)), 1)
        if not others or rng.random() < self._chance_of_noise:
            (overlay, power), decibels = self._of_noise(noise, frames, len(clip), rng), self._db_above_noise
        else:
            (overlay, power), decibels = self._of_speech(others, frames, len(clip), rng), self._db_above_speech
        if power > 0:
            overlay *= math.sqrt(_power(clip) / power / 10 ** (rng.uniform(*decibels) / 10))
        return overlay

    def _of_noise(self, noise: Array, frames: int, length: int, rng: np.random.Generator) -> tuple[Array, float]:
        """An overlay of `length` in which `frames` are filled, and the power by which its level is set."""
        piece = _piece(noise, frames, rng)
        return _scattered([piece], length, rng), _power(noise if len(noise) > frames else piece)

    def _of_speech(
        self, others: Sequence[Array], frames: int, length: int, rng: np.random.Generator
    ) -> tuple[Array, float]:
        return self._of_noise(others[int(rng.integers(len(others)))], frames, length, rng)


class MultiSpeakerNoiseAugmentation(SpeakerNoiseAugmentation):
    """The same in several stretches, from several speakers. The level is that of the overlay, its gaps included."""

    def __init__(
        self,
        prob: float = 0.0,
        noise_ratio: float = 0.0,
        min_r_speech: float = -5.0,
        max_r_speech: float = 5.0,
        min_r_noise: float = -5.0,
        max_r_noise: float = 20.0,
        min_mix_rate: float = 0.0,
        max_mix_rate: float = 1.0,
        min_num_segments: int = 1,
        max_num_segments: int = 5,
        min_num_speakers: int = 1,
        max_num_speakers: int = 4,
    ) -> None:
        super().__init__(
            prob, noise_ratio, min_r_speech, max_r_speech, min_r_noise, max_r_noise, min_mix_rate, max_mix_rate
        )
        self._stretches = _counts("num_segments", min_num_segments, max_num_segments)
        self._speakers = _counts("num_speakers", min_num_speakers, max_num_speakers)

    def _of_noise(self, noise: Array, frames: int, length: int, rng: np.random.Generator) -> tuple[Array, float]:
        ends = np.cumsum(self._sizes(frames, rng))
        overlay = _scattered(np.split(np.resize(noise, frames), ends[:-1]), length, rng)
        return overlay, _power(overlay)

    def _of_speech(
        self, others: Sequence[Array], frames: int, length: int, rng: np.random.Generator
    ) -> tuple[Array, float]:
        speakers = rng.permutation(len(others))[: rng.integers(*self._speakers, endpoint=True)]
        pieces, turn = [], 0
        for size in self._sizes(frames, rng):
            pieces.append(_piece(others[speakers[turn]], size, rng))
            turn = turn + 1 if turn + 1 < len(speakers) else int(rng.integers(len(speakers)))
        overlay = _scattered(pieces, length, rng)
        return overlay, _power(overlay)

    def _sizes(self, frames: int, rng: np.random.Generator) -> list[int]:
        count = rng.integers(*self._stretches, endpoint=True)
        sizes: list[int] = rng.multinomial(frames, np.full(count, 1 / count)).tolist()
        return sizes


def _counts(name: str, least: int, most: int) -> tuple[int, int]:
    return arguments.whole(f"min_{name}", least, 1), arguments.whole(f"max_{name}", most, least)


def _piece(source: Array, frames: int, rng: np.random.Generator) -> Array:
    """So many frames from a random place. A source that is too short is repeated."""
    if len(source) <= frames:
        return np.resize(source, frames)
    start = rng.integers(len(source) - frames)
    return source[start : start + frames]


def _scattered(pieces: Sequence[Array], length: int, rng: np.random.Generator) -> Array:
    """Silence with the pieces in it, in their order. Each gap is drawn from the room that is left."""
    overlay = np.zeros(length, np.float32)
    room, end = length - sum(map(len, pieces)), 0
    for piece in pieces:
        gap = int(rng.integers(max(room, 1)))
        room -= gap
        start = end + gap
        end = start + len(piece)
        overlay[start:end] = piece
    return overlay


def _power(samples: Array) -> float:
    return float(np.square(samples).mean())
