"""Perturbations of a clip's speed."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tarred_datasets import arguments
from tarred_datasets.audio.augment.base import Perturbation, span
from tarred_datasets.audio.clips import resample
from tarred_datasets.audio.segment import Segment
from tarred_datasets.engine.deferred import Array

_ROUNDING = 1 / 4000  # Seconds: at least the one frame that a length may be rounded up by.


class _Rates(Perturbation):
    def __init__(self, min_speed_rate: float, max_speed_rate: float, num_rates: int, rng: int | None) -> None:
        super().__init__(rng)
        self._slowest, self._fastest = span("speed_rate", min_speed_rate, max_speed_rate, 0.01)
        self._grid = np.linspace(self._slowest, self._fastest, num_rates) if num_rates > 0 else None

    def _rate(self, rng: np.random.Generator) -> float:
        if self._grid is None:
            return rng.uniform(self._slowest, self._fastest)
        return round(float(self._grid[rng.integers(len(self._grid))]), 12)


class Speed(_Rates):
    """Resamples, so the pitch moves too. As in NeMo, a rate above 1 gives a longer clip. Every type is soxr's."""

    def __init__(
        self,
        sr: int | None = None,
        resample_type: str = "kaiser_best",
        min_speed_rate: float = 0.9,
        max_speed_rate: float = 1.1,
        num_rates: int = 5,
        rng: int | None = None,
    ) -> None:
        super().__init__(min_speed_rate, max_speed_rate, num_rates, rng)
        arguments.one_of("resample_type", resample_type, ("kaiser_best", "kaiser_fast", "fft", "scipy"))
        self._sr = sr

    def max_augmentation_length(self, length: Any) -> Any:
        return length * self._fastest + _ROUNDING

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        source = self._sr or segment.sample_rate
        if (target := int(source * self._rate(rng))) != source:
            segment.move(lambda samples: resample(samples, source, target), step=source / target)


class TimeStretch(_Rates):
    """A phase vocoder, so the pitch stays. A rate above 1 gives a shorter clip."""

    def __init__(
        self,
        min_speed_rate: float = 0.9,
        max_speed_rate: float = 1.1,
        num_rates: int = 5,
        n_fft: int = 512,
        rng: int | None = None,
    ) -> None:
        super().__init__(min_speed_rate, max_speed_rate, num_rates, rng)
        self._hop = arguments.whole("n_fft", n_fft, 2) // 2

    def max_augmentation_length(self, length: Any) -> Any:
        return length / self._slowest + _ROUNDING

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        if (rate := self._rate(rng)) != 1:
            hop = self._hop * (2 if rate < 1 else 1)
            segment.move(lambda samples: np.apply_along_axis(_stretch, 0, samples, rate, hop), step=rate)


def _stretch(signal: Array, rate: float, hop: int) -> Array:
    """Frames of two hops are read at `rate` and written one hop apart, each bin's phase running on without a jump."""
    length = max(round(len(signal) / rate), 1)
    places = np.arange(length // hop + 2) * rate
    before = places.astype(int)
    blend = (places % 1).astype(np.float32)[:, None]
    window = np.hanning(2 * hop + 1)[:-1].astype(np.float32)
    padded = np.pad(signal, (hop, max((before[-1] + 2) * hop - len(signal), 0)))
    spectra = np.fft.rfft(sliding_window_view(padded, 2 * hop)[::hop] * window)
    size = np.abs(spectra)
    turn = np.divide(spectra, size, out=np.ones_like(spectra), where=size > 1e-20)
    steps = (turn[1:] * turn[:-1].conj())[before[:-1]]
    phases = np.cumprod(np.concatenate([turn[:1], steps]), axis=0)
    frames = np.fft.irfft((size[before] * (1 - blend) + size[before + 1] * blend) * phases) * window
    out: Array = (frames[:-1, hop:] + frames[1:, :hop]) / (window[hop:] ** 2 + window[:hop] ** 2)
    return out.ravel()[:length]
