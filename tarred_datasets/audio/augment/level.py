"""Perturbations of a clip's level and extent."""

from functools import partial
from typing import Any

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.audio.augment.base import Perturbation, span
from tarred_datasets.audio.segment import Segment
from tarred_datasets.engine.deferred import Array


class Gain(Perturbation):
    def __init__(self, min_gain_dbfs: float = -10, max_gain_dbfs: float = 10, rng: int | None = None) -> None:
        super().__init__(rng)
        self._gain = span("gain_dbfs", min_gain_dbfs, max_gain_dbfs)

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        segment.gain_db(rng.uniform(*self._gain))


class WhiteNoise(Perturbation):
    def __init__(self, min_level: int = -90, max_level: int = -46, rng: int | None = None) -> None:
        super().__init__(rng)
        self._low, self._high = map(int, span("level", min_level, max_level))

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        deviation = np.float32(10 ** (rng.integers(self._low, max(self._high, self._low + 1)) / 20))
        segment._samples += deviation * rng.standard_normal(segment._samples.shape, np.float32)


class Shift(Perturbation):
    """A positive shift is earlier. A clip that is shorter than the shift is left as it is."""

    adds_time = True

    def __init__(self, min_shift_ms: float = -5, max_shift_ms: float = 5, rng: int | None = None) -> None:
        super().__init__(rng)
        self._shift = span("shift_ms", min_shift_ms, max_shift_ms)

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        frames = int(rng.uniform(*self._shift) * segment.sample_rate // 1000)
        if 0 < abs(frames) < segment.num_samples:
            segment.move(partial(_shifted, frames), frames)


def _shifted(frames: int, samples: Array) -> Array:
    rolled = np.roll(samples, -frames, axis=0)
    wrapped_around = slice(-frames, None) if frames > 0 else slice(-frames)
    rolled[wrapped_around] = 0
    return rolled


class Silence(Perturbation):
    adds_time = True

    def __init__(
        self,
        min_start_silence_secs: float = 0,
        max_start_silence_secs: float = 0,
        min_end_silence_secs: float = 0,
        max_end_silence_secs: float = 0,
        rng: int | None = None,
        value: float = 0,
    ) -> None:
        super().__init__(rng)
        self._start = span("start_silence_secs", min_start_silence_secs, max_start_silence_secs, 0)
        self._end = span("end_silence_secs", min_end_silence_secs, max_end_silence_secs, 0)
        self._value = value

    def max_augmentation_length(self, length: Any) -> Any:
        return length + self._start[1] + self._end[1]

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        before, after = (int(rng.uniform(*seconds) * segment.sample_rate) for seconds in (self._start, self._end))
        segment.extend(before, after, self._value)


class RandomSegment(Perturbation):
    """Keeps `duration_sec` from a random place, trying again while that part is quieter than `min_rms_db`."""

    def __init__(
        self,
        duration_sec: float = 32.0,
        pad_to_duration: bool = False,
        rng: int | None = None,
        min_rms_db: float | None = None,
        max_trials: int = 10,
        verbose: bool = False,
    ) -> None:
        super().__init__(rng)
        self._seconds = arguments.positive("duration_sec", duration_sec)
        self._pad = self.adds_time = pad_to_duration
        self._least_db = min_rms_db
        self._retries = arguments.whole("max_trials", max_trials)

    def max_augmentation_length(self, length: Any) -> Any:
        return np.clip(length, self._seconds * self._pad, self._seconds)

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        whole = segment._samples
        frames = max(int(self._seconds * segment.sample_rate), 1)
        if len(whole) <= frames:
            segment.extend(0, (frames - len(whole)) * self._pad)
            return
        for _ in range(1 + self._retries):
            start = int(rng.integers(len(whole) - frames + 1))
            part = Segment(whole[start : start + frames], segment.sample_rate)
            if self._least_db is None or np.min(part.rms_db) >= self._least_db:
                break
        segment.keep(start, frames)
