"""A round trip through a lossy codec, in this process."""

import io
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import soundfile

from tarred_datasets import arguments
from tarred_datasets.audio.augment.base import Perturbation
from tarred_datasets.audio.clips import resample
from tarred_datasets.audio.encode import written
from tarred_datasets.audio.segment import Segment
from tarred_datasets.engine.deferred import Array

_PEAK = 0.8
_PHONE_RATE, _PHONE_LOW, _PHONE_HIGH = 8000, 300, 3400
_NO_AMR = "amr-nb cannot be encoded in process: neither libsndfile nor PyAV's builds have an encoder for it"


class Transcode(Perturbation):
    def __init__(self, codecs: Iterable[str] | None = None, rng: int | None = None) -> None:
        super().__init__(rng)
        if codecs is None:
            warnings.warn(
                f"{_NO_AMR}, so transcode_aug uses only g711 and ogg. List them to silence this.", stacklevel=1
            )
        self._codecs = ["g711", "ogg"] if codecs is None else list(codecs)
        if "amr-nb" in self._codecs:
            raise ValueError(f"{_NO_AMR}; remove it from codecs")
        for codec in self._codecs or [""]:
            arguments.one_of("each of codecs", codec, ("g711", "ogg"))

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        samples, rate = segment._samples, segment.sample_rate
        samples = samples * np.float32(_PEAK / max(np.abs(samples).max(), _PEAK))
        if self._codecs[rng.integers(len(self._codecs))] == "g711":
            narrow = _phone_band(resample(samples, rate, _PHONE_RATE))
            coded = resample(_round_trip(narrow, _PHONE_RATE, "WAV", "ALAW"), _PHONE_RATE, rate)
        else:
            coded = _round_trip(samples, rate, "OGG", "VORBIS", compression_level=int(rng.integers(3, 11)) / 10)
        segment._samples = coded[: len(samples)]


def _phone_band(samples: Array) -> Array:
    """The magnitude of second-order Butterworth filters at both edges."""
    size = 1 << (len(samples) + _PHONE_RATE // 50).bit_length()
    hertz = np.maximum(np.fft.rfftfreq(size, 1 / _PHONE_RATE), 1e-3)
    gain = ((1 + (_PHONE_LOW / hertz) ** 4) * (1 + (hertz / _PHONE_HIGH) ** 4)) ** -0.5
    filtered: Array = np.fft.irfft(np.fft.rfft(samples.T, size) * gain).T[: len(samples)]
    return filtered.clip(-1, 1)


def _round_trip(samples: Array, rate: int, container: str, subtype: str, **options: Any) -> Array:
    file = io.BytesIO(written(samples, rate, container, subtype, **options))
    decoded: Array = soundfile.read(file, dtype="float32")[0]
    return decoded
