"""Perturbations that add recorded noise and reverberation.

`shuffle_n` and the rank options are accepted for NeMo's configs. They mean nothing here, since any clip can be drawn.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.augment.bank import Bank, OpenClips
from tarred_datasets.audio.augment.base import Perturbation, span
from tarred_datasets.audio.segment import Segment
from tarred_datasets.engine.deferred import Array
from tarred_datasets.storage.patterns import Paths


class Recorded(Perturbation):
    """One that draws on recordings. Its constructor takes an `OpenClips` before the options of a config."""


def _columns(segment: Segment) -> Array:
    """The samples as a [T, C] view."""
    return segment._samples.reshape(segment.num_samples, -1)


def _level(segment: Segment) -> float:
    return float(np.atleast_1d(segment.rms_db)[0])


class Noise(Recorded):
    """Longer noise is cropped at random, and shorter noise is added once at a random place."""

    def __init__(
        self,
        open_clips: OpenClips,
        /,
        manifest_path: Paths | None = None,
        min_snr_db: float = 10,
        max_snr_db: float = 50,
        max_gain_db: float = 300.0,
        rng: int | None = None,
        audio_tar_filepaths: Paths | None = None,
        shuffle_n: int = 100,
        orig_sr: int = 16000,
    ) -> None:
        super().__init__(rng)
        self._snr = span("snr_db", min_snr_db, max_snr_db)
        self._most_gain = max_gain_db
        self.bank = Bank(open_clips, manifest_path, audio_tar_filepaths)

    def factor(self, signal_db: float, noise_db: float, rng: np.random.Generator) -> np.float32:
        snr = rng.uniform(*self._snr)
        return np.float32(10 ** (min(signal_db - noise_db - snr, self._most_gain) / 20) if noise_db > -np.inf else 0)

    def add(self, segment: Segment, signal_db: float, rng: np.random.Generator) -> None:
        row = self.bank.pick(rng)
        frames, noise_db = self.bank.measure(row, segment)
        place = int(rng.integers(abs(frames - segment.num_samples) + 1))
        start, at = (place, 0) if frames > segment.num_samples else (0, place)
        noise = self.bank.part(row, segment, start, segment.num_samples)
        noise *= self.factor(signal_db, noise_db, rng)
        _columns(segment)[at : at + len(noise)] += noise

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        self.add(segment, _level(segment), rng)


class NoiseNorm(Recorded):
    """Noise of at least a second, looped to cover the clip, which is first brought to `norm_to_db` if that is given."""

    _shortest: float | None = 1.0
    _gap = 0.25  # Seconds between the repeats of a short noise.

    def __init__(
        self,
        open_clips: OpenClips,
        /,
        manifest_path: Paths | None = None,
        min_snr_db: float = 10,
        max_snr_db: float = 50,
        snr_samples: Iterable[float] | None = None,
        norm_to_db: float | None = None,
        rng: int | None = None,
        audio_tar_filepaths: Paths | None = None,
        shuffle_n: int = 128,
        orig_sr: int = 16000,
        global_rank: int = 0,
        world_size: int = 1,
        shard_strategy: str = "replicate",
        epsilon: float = 0.01,
    ) -> None:
        super().__init__(rng)
        self._snr = span("snr_db", min_snr_db, max_snr_db)
        self._snr_samples = list(snr_samples or ())
        self._target_db = norm_to_db
        self._bank = Bank(open_clips, manifest_path, audio_tar_filepaths, min_duration=self._shortest)

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        snr = rng.choice(self._snr_samples) if self._snr_samples else rng.uniform(*self._snr)
        if self._target_db is not None:
            segment.normalize_db(self._target_db)
        level = _level(segment) if self._target_db is None else self._target_db
        noise = Segment(self._bank.opening(self._bank.pick(rng), segment), segment.sample_rate)
        if noise.num_samples < segment.num_samples:
            noise.pad(int(self._gap * segment.sample_rate))
            noise._samples = np.resize(noise._samples, (segment.num_samples, noise.num_channels))
        noise.normalize_db(level - snr)
        _columns(segment)[:] += noise._samples


class Impulse(Recorded):
    """Convolves with an impulse response, keeps the length, and scales the peak to 1."""

    def __init__(
        self,
        open_clips: OpenClips,
        /,
        manifest_path: Paths | None = None,
        audio_tar_filepaths: Paths | None = None,
        shuffle_n: int = 128,
        normalize_impulse: bool = False,
        shift_impulse: bool = False,
        rng: int | None = None,
    ) -> None:
        super().__init__(rng)
        self._normalise = normalize_impulse
        self._shift = shift_impulse
        self._bank = Bank(open_clips, manifest_path, audio_tar_filepaths)

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        response = self._bank.whole(self._bank.pick(rng), segment)
        if self._normalise:  # Its scale is left, since the result is scaled anyway.
            response -= response.mean(axis=0)
        start = int(np.abs(response[:, 0]).argmax()) if self._shift else 0
        response = response[: start + segment.num_samples]
        size = _fft_size(segment.num_samples + len(response))
        product = np.fft.rfft(_columns(segment).T, size) * np.fft.rfft(response.T, size)
        wet = np.fft.irfft(product, size).T[start : start + segment.num_samples]
        if (peak := np.abs(wet).max()) > 0:
            _columns(segment)[:] = wet / peak


class RirAndNoise(Recorded):
    """Reverberation, then bursts of foreground noise, then background noise, each at its own probability."""

    def __init__(
        self,
        open_clips: OpenClips,
        /,
        rir_manifest_path: Paths | None = None,
        rir_prob: float = 0.5,
        noise_manifest_paths: Sequence[Paths] | None = None,
        noise_prob: float = 1.0,
        min_snr_db: Any = 0,
        max_snr_db: Any = 50,
        rir_tar_filepaths: Paths | None = None,
        rir_shuffle_n: int = 100,
        noise_tar_filepaths: Any = None,
        apply_noise_rir: bool = False,
        orig_sample_rate: Any = None,
        max_additions: int = 5,
        max_duration: float = 2.0,
        bg_noise_manifest_paths: Sequence[Paths] | None = None,
        bg_noise_prob: float = 1.0,
        bg_min_snr_db: Any = 10,
        bg_max_snr_db: Any = 50,
        bg_noise_tar_filepaths: Any = None,
        bg_orig_sample_rate: Any = None,
        rng: int | None = None,
    ) -> None:
        super().__init__(rng)
        needs_room = rir_manifest_path or apply_noise_rir
        self._room = (
            Impulse(open_clips, rir_manifest_path, rir_tar_filepaths, shift_impulse=True) if needs_room else None
        )
        chances = {"rir_prob": rir_prob, "noise_prob": noise_prob, "bg_noise_prob": bg_noise_prob}
        for name, chance in chances.items():
            if not 0 <= chance <= 1:
                meaning = "always" if chance > 1 else "never"
                warnings.warn(f"{name} is {chance!r}, which means {meaning}. A chance is from 0 to 1.", stacklevel=1)
        self._chances = list(chances.values())
        self._noise_in_room = apply_noise_rir
        self._most_bursts = arguments.whole("max_additions", max_additions, 1)
        self._longest_burst = arguments.positive("max_duration", max_duration)
        self._front = _by_rate(
            open_clips, noise_manifest_paths, noise_tar_filepaths, min_snr_db, max_snr_db, orig_sample_rate
        )
        self._back = _by_rate(
            open_clips,
            bg_noise_manifest_paths,
            bg_noise_tar_filepaths,
            bg_min_snr_db,
            bg_max_snr_db,
            bg_orig_sample_rate,
        )

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        room, front, back = rng.random(3) < self._chances
        if room and self._room:
            self._room._apply(segment, rng)
        level = _level(segment)
        if front and self._front:
            self._add_bursts(_choose(self._front, segment, rng), segment, level, rng)
        if back and self._back:
            _choose(self._back, segment, rng).add(segment, level, rng)

    def _add_bursts(self, source: Noise, segment: Segment, level: float, rng: np.random.Generator) -> None:
        noise = Segment(source.bank.whole(source.bank.pick(rng), segment), segment.sample_rate, files=segment.files)
        if self._noise_in_room and self._room:
            self._room._apply(noise, rng)
        factor = source.factor(level, _level(noise), rng)
        for _ in range(rng.integers(1, self._most_bursts + 1)):
            frames = min(int(rng.uniform(0, self._longest_burst) * segment.sample_rate), segment.num_samples)
            burst = noise._samples[rng.integers(noise.num_samples) :][:frames]
            at = rng.integers(segment.num_samples - len(burst) + 1)
            _columns(segment)[at : at + len(burst)] += factor * burst


def _by_rate(
    open_clips: OpenClips, manifests: Any, tars: Any, least: Any, most: Any, rates: Any
) -> dict[int, list[Noise]]:
    """One source for each of `manifests`. The other options are lists of the same length, or one value for all."""
    manifests = list(manifests) if _is_list(manifests) else [manifests] if manifests else []
    columns = [list(given) if _is_list(given) else [given] * len(manifests) for given in (tars, least, most, rates)]
    if manifests and any(len(column) != len(manifests) for column in columns):
        raise ValueError(f"the lists of tars, SNRs and sample rates must match the {len(manifests)} noise manifest(s)")
    sources: dict[int, list[Noise]] = {}
    for manifest, tar, low, high, rate in zip(manifests, *columns, strict=False):
        sources.setdefault(rate or 16000, []).append(Noise(open_clips, manifest, low, high, audio_tar_filepaths=tar))
    return sources


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _choose(sources: dict[int, list[Noise]], segment: Segment, rng: np.random.Generator) -> Noise:
    fitting = sources.get(segment.orig_sr) or sources[max(sources)]
    return fitting[rng.integers(len(fitting))]


def _fft_size(least: int) -> int:
    """A size with small factors, at most a quarter above `least`."""
    unit = 1 << max(least.bit_length() - 3, 0)
    return ceil_div(least, unit) * unit
