"""The perturbations of NeMo's Lhotse loader, where they differ from those of its classes."""

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.audio.augment.acoustics import Impulse, NoiseNorm
from tarred_datasets.audio.augment.level import RandomSegment
from tarred_datasets.audio.augment.tempo import Speed
from tarred_datasets.audio.segment import Segment


class CoveringNoise(NoiseNorm):
    """Noise of any length, looped without a gap."""

    _shortest = None
    _gap = 0.0


class ThreeSpeeds(Speed):
    def __init__(self) -> None:
        super().__init__(min_speed_rate=1 / 1.1, max_speed_rate=1 / 0.9)
        self._grid = np.array([1 / 1.1, 1, 1 / 0.9])


class Truncate(RandomSegment):
    def __init__(self, seconds: float, place: str) -> None:
        super().__init__(seconds)
        self._place = arguments.one_of("truncate_offset_type", place, ("random", "start", "end"))

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        frames = int(self._seconds * segment.sample_rate)
        if self._place == "random":
            super()._apply(segment, rng)
        else:
            segment.keep(0 if self._place == "start" else max(segment.num_samples - frames, 0), frames)


class Reverberation(Impulse):
    """Keeps the clip's level, as Lhotse does."""

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        level = np.mean(segment.rms_db)
        super()._apply(segment, rng)
        segment.normalize_db(level)
