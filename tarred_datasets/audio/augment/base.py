"""What the built-in perturbations share."""

import numbers
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tarred_datasets.audio.segment import Segment
from tarred_datasets.engine.deferred import realise


class Drawing:
    """Takes its draws from the segment, where a dataset has keyed them; elsewhere from `rng`, an integer seed."""

    def __init__(self, rng: int | None = None) -> None:
        self._own = None if rng is None else np.random.default_rng(rng)

    def _generator(self, segment: Any) -> np.random.Generator:
        keyed: np.random.Generator | None = getattr(segment, "rng", None)
        return keyed or self._own or np.random.default_rng(np.random.randint(1 << 31, size=4))


class Perturbation(Drawing, ABC):
    """One that changes the timing does so through `Segment.move`, so that other clips and labels can follow."""

    adds_time = False
    """Whether the result may have frames that are not from any part of the clip."""

    def perturb(self, segment: Any) -> None:
        """Edit a segment in place. It may be one of NeMo's."""
        own = Segment(realise(segment._samples, np.float32), segment.sample_rate, getattr(segment, "orig_sr", None))
        own.files, own.moves = getattr(segment, "files", None), getattr(segment, "moves", [])
        self._apply(own, self._generator(segment))
        segment._samples = realise(own._samples, np.float32)

    def max_augmentation_length(self, length: Any) -> Any:
        """The most seconds that a clip of `length` seconds (a number or an array) can have afterwards."""
        return length

    @abstractmethod
    def _apply(self, segment: Segment, rng: np.random.Generator) -> None: ...


def checked_chance(name: str, chance: float) -> float:
    if not (isinstance(chance, numbers.Real) and 0 <= float(chance) <= 1):
        raise ValueError(f"{name} must be a number from 0 to 1, got {chance!r}")
    return chance


def span(name: str, low: float, high: float, least: float = -np.inf) -> tuple[float, float]:
    """Check the options `min_<name>` and `max_<name>`."""
    if not least <= float(low) <= float(high) < np.inf:
        floor = "" if least == -np.inf else f"{least} <= "
        raise ValueError(f"the options must satisfy {floor}min_{name} <= max_{name}, got {low} and {high}")
    return float(low), float(high)
