"""The clip that an augmentor edits in place. It has what NeMo's own perturbations use of their segments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.engine.deferred import Array, realise


class Move(NamedTuple):
    """A change of timing, to be made to all that runs along a clip of so many `frames`.

    `change` makes it to samples. What then lies at frame t is what lay at `start + step * t`.
    """

    change: Callable[[Array], Array]
    frames: int
    start: float
    step: float


class Segment:
    """Float32 samples, as [T] or [T, C]. A perturbation assigns to `_samples`.

    Within a dataset, `rng` is the sample's keyed generator and `files` the reader's descriptors. `moves` has the
    changes of timing that our own perturbations have made.
    """

    def __init__(
        self,
        samples: Array,
        sample_rate: int,
        orig_sr: int | None = None,
        rng: np.random.Generator | None = None,
        files: object = None,
    ) -> None:
        self._samples = samples
        self.sample_rate = sample_rate
        self.orig_sr = orig_sr or sample_rate
        self.rng = rng
        self.files = files
        self.moves: list[Move] = []

    @property
    def samples(self) -> Array:
        """A copy of the samples."""
        return self._samples.copy()

    def result(self) -> Array:
        """The samples as contiguous float32, whatever a perturbation has left. They are copied only to that end."""
        return realise(self._samples, np.float32)

    @property
    def num_samples(self) -> int:
        return len(self._samples)

    @property
    def num_channels(self) -> int:
        return 1 if self._samples.ndim == 1 else int(self._samples.shape[1])

    @property
    def duration(self) -> float:
        return len(self._samples) / self.sample_rate

    @property
    def rms_db(self) -> Any:
        """The level of each channel; minus infinity for silence."""
        with np.errstate(divide="ignore"):
            return 10 * np.log10(np.einsum("t...,t...->...", self._samples, self._samples) / len(self._samples))

    def __deepcopy__(self, memo: object) -> "Segment":
        return Segment(self.samples, self.sample_rate, self.orig_sr, self.rng, self.files)

    def move(self, change: Callable[[Array], Array], start: float = 0, step: float = 1) -> None:
        """Change the timing, as `Move` describes it."""
        self.moves.append(Move(change, len(self._samples), start, step))
        self._samples = change(self._samples)

    def keep(self, start: int, frames: int) -> None:
        """Move to a part of the clip."""
        self.move(lambda samples: samples[start : start + frames], start)

    def extend(self, before: int, after: int, value: float = 0) -> None:
        """Move to the clip with so many frames of one value around it."""

        def padded(samples: Array) -> Array:
            return np.pad(samples, [(before, after)] + [(0, 0)] * (samples.ndim - 1), constant_values=value)

        self.move(padded, -before)

    def is_empty(self) -> bool:
        return not self._samples.any()

    def gain_db(self, gain: Any) -> None:
        self._samples *= np.asarray(10 ** (gain / 20), np.float32)

    def normalize_db(self, target_db: float = -20, ref_channel: int | None = None) -> None:
        """Scale to an RMS level. Silence stays as it is."""
        level = np.atleast_1d(self.rms_db)
        if np.isfinite(reference := level.mean() if ref_channel is None else level[ref_channel]):
            self.gain_db(target_db - reference)

    def pad(self, pad_size: int, symmetric: bool = False) -> None:
        ends = [(int(pad_size) if symmetric else 0, int(pad_size))] + [(0, 0)] * (self._samples.ndim - 1)
        self._samples = np.pad(self._samples, ends)

    def subsegment(self, start_time: float | None = None, end_time: float | None = None) -> None:
        """Keep the part between two times, which count from the end if negative."""
        start, end = (None if time is None else round(time * self.sample_rate) for time in (start_time, end_time))
        self._samples = self._samples[start:end]
