"""NeMo's log-mel spectrogram, with torch alone."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.features.base import check_band, check_batch, energies, row_groups, samples_of, window_named
from tarred_datasets.engine.deferred import Array

_DEVIATION_GUARD = 1e-5
_GUARDS = {"tiny": torch.finfo(torch.float32).tiny, "eps": torch.finfo(torch.float32).eps}
_AXES = {"per_feature": (1,), "all_features": (1, 2)}  # Of [B, frames, F], over which each way normalises.
_FIXED = ("fixed_mean", "fixed_std")
# NeMo takes any other word for "off", so a misspelling passes there. Its own configs say "NA" or "None".
_OFF = ("na", "n/a", "none", "null", "no", "off", "false")
# Slaney's mel scale is linear up to a knee and logarithmic above it.
_KNEE_HERTZ = 1000.0
_KNEE_MELS = 15.0
_MELS_PER_NEPER = 27 / np.log(6.4)


class AudioToMelSpectrogramPreprocessor(nn.Module):
    """NeMo 3.0's log-mel spectrogram, from NeMo's arguments, with torch alone.

    Give it to a Loader as `features` to run it in the workers, or keep it in the model. A clip's features do not depend
    on the other clips of its batch. Dither and narrow-band augmentation apply only in training mode, which is a new
    module's mode, so call `.eval()` for validation.

    The values are within 1e-3 of NeMo's, unless some mel bands are empty. For 8 kHz speech read at 16 kHz, the bands
    above 4 kHz hardly vary, and normalising them magnifies rounding errors to as much as 0.3.

    Args:
        sample_rate: The rate of the audio, in Hz. Nothing is resampled here.
        window_size: The length of a frame in seconds. It must be None if `n_window_size` is given.
        window_stride: The seconds from one frame to the next. It must be None if `n_window_stride` is given.
        n_window_size: The length of a frame in samples.
        n_window_stride: The samples from one frame to the next.
        window: "hann", "hamming", "blackman", "bartlett", or "none" or None for a rectangle.
        normalize: "per_feature" gives each band of a clip a mean of 0 and a deviation of 1, and "all_features" does so
            for all bands together. A mapping with `fixed_mean` and `fixed_std` gives the values to use for each band.
            None turns normalisation off, and so do NeMo's "NA" and "None". Any other string does so with a warning.
        n_fft: The size of the Fourier transform. By default it is the smallest power of two that holds a frame.
        preemph: The coefficient of pre-emphasis, or None for none.
        features: The number of mel bands.
        lowfreq: The lower edge of the mel bands, in Hz.
        highfreq: Their upper edge, by default half of `sample_rate`.
        log: Take the natural logarithm of the bands.
        log_zero_guard_type: How the logarithm of 0 is avoided: "add" adds the guard value, and "clamp" raises smaller
            values to it.
        log_zero_guard_value: A number, or "tiny" or "eps" for those constants of float32.
        dither: The standard deviation of the noise that is added to the audio in training mode.
        pad_to: Pad the batch to a multiple of this many frames. 0 turns that off.
        frame_splicing: Repeat the bands this many times along their axis, which is what NeMo's splicing comes to.
        exact_pad: Pad each end of a clip with `(n_fft - stride) // 2` samples, in place of `n_fft // 2`.
        pad_value: The value of the frames past a clip's end.
        mag_power: The power to which magnitudes are raised. 2 gives energies.
        rng: Accepted as in NeMo, and changes nothing: draws come from torch's generator.
        nb_augmentation_prob: The chance, in training mode, that a clip loses all frequencies above `nb_max_freq`.
        nb_max_freq: That limit, in Hz.
        mel_norm: "slaney" gives all mel filters the same area, and None gives them the same peak.

    Example:
        ```python
        mel = td.AudioToMelSpectrogramPreprocessor(features=80).eval()
        features, frames = mel(torch.randn(2, 16000), torch.tensor([16000, 8000]))  # frames is [100, 50]
        ```
    """

    _window: Tensor
    _filters: Tensor

    def __init__(
        self,
        sample_rate: int = 16000,
        window_size: float | None = 0.02,
        window_stride: float | None = 0.01,
        n_window_size: int | None = None,
        n_window_stride: int | None = None,
        window: str | None = "hann",
        normalize: str | Mapping[str, Any] | None = "per_feature",
        n_fft: int | None = None,
        preemph: float | None = 0.97,
        features: int = 64,
        lowfreq: float = 0,
        highfreq: float | None = None,
        log: bool = True,
        log_zero_guard_type: str = "add",
        log_zero_guard_value: float | str = 2**-24,
        dither: float = 1e-5,
        pad_to: int = 16,
        frame_splicing: int = 1,
        exact_pad: bool = False,
        pad_value: float = 0,
        mag_power: float = 2.0,
        rng: object = None,
        nb_augmentation_prob: float = 0.0,
        nb_max_freq: float = 4000,
        mel_norm: str | None = "slaney",
    ) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.win_length = samples_of("window_size", window_size, n_window_size, sample_rate)
        self.hop_length = samples_of("window_stride", window_stride, n_window_stride, sample_rate)
        self.n_fft = arguments.whole("n_fft", n_fft or 1 << (self.win_length - 1).bit_length(), self.win_length)
        self._edge = (self.n_fft - self.hop_length if exact_pad else self.n_fft) // 2
        self._exact_pad = exact_pad
        self._normalize = _normalisation(normalize)
        self._preemph = preemph
        self._dither = dither
        self._power = mag_power
        self._log = arguments.one_of("log_zero_guard_type", log_zero_guard_type, ("add", "clamp")) if log else None
        self._guard = _guard(log_zero_guard_value)
        self._pad_to = arguments.whole("pad_to", pad_to or 0) or 1
        self._pad_value = pad_value
        self._splicing = arguments.whole("frame_splicing", frame_splicing, 1)
        self._narrow_chance = nb_augmentation_prob if nb_max_freq < sample_rate / 2 else 0
        self._narrow_bin = int(nb_max_freq / sample_rate * self.n_fft)

        taper = window_named(window)(self.win_length, periodic=False)
        left = (self.n_fft - self.win_length) // 2
        self.register_buffer("_window", nn.functional.pad(taper, (left, self.n_fft - self.win_length - left)), False)
        equal_areas = mel_norm is not None and bool(arguments.one_of("mel_norm", mel_norm, ["slaney"]))
        check_band(lowfreq, highfreq, sample_rate)
        filters = mel_filters(sample_rate, self.n_fft, features, lowfreq, highfreq or sample_rate / 2, equal_areas)
        self.register_buffer("_filters", torch.from_numpy(filters).float(), False)

    @torch.no_grad()
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the features of a batch, on its device.

        Args:
            input_signal: Mono audio `[B, T]`, padded on the right.
            length: The number of samples in each clip, as `[B]`.

        Returns:
            Float32 features `[B, features * frame_splicing, frames]`, and the number of frames in each clip.
        """
        check_batch(input_signal, length)
        audio = input_signal.float()
        length = length.to(input_signal.device, torch.int64)
        frames = self._frames(length).clamp(min=0)
        columns = ceil_div(max(self._frames(audio.shape[1]) + 1, 1), self._pad_to) * self._pad_to
        out = audio.new_full((len(audio), self._filters.shape[1] * self._splicing, columns), self._pad_value)
        for rows in row_groups(audio):
            if most := int(frames[rows].max()):
                with torch.autocast(audio.device.type, enabled=False):
                    values = self._compute(audio[rows, : int(length[rows].max())], length[rows], frames[rows], most)
                out[rows, :, :most] = values.transpose(1, 2)
        return out, frames

    def _frames(self, length: Any) -> Any:
        return (length + 2 * self._edge - self.n_fft) // self.hop_length

    def _compute(self, audio: Tensor, length: Tensor, frames: Tensor, most: int) -> Tensor:
        """Features as [B, most, F]."""
        if self.training and self._dither:
            audio = torch.randn_like(audio).mul_(self._dither).add_(audio)
        padded = nn.functional.pad(audio, (self._edge, self._edge))
        if self._preemph is not None:
            padded[:, self._edge + 1 : self._edge + audio.shape[1]].sub_(audio[:, :-1], alpha=self._preemph)
        # With exact_pad, NeMo counts a clip's length from the start of its padding, and so silences its last samples.
        ends = length + (0 if self._exact_pad and self._preemph is not None else self._edge)
        if len(audio) == 1:
            padded[:, int(ends) :] = 0
        else:
            padded.masked_fill_(torch.arange(padded.shape[1], device=audio.device) >= ends[:, None], 0)

        energy = energies(padded, self._window, self.hop_length, most)
        if self._power != 2:
            energy.pow_(self._power / 2)
        if self.training and self._narrow_chance:
            energy[..., self._narrow_bin :] *= torch.rand(len(audio), 1, 1, device=audio.device) >= self._narrow_chance
        values = energy @ self._filters.float()
        if self._log:
            (values.add_(self._guard) if self._log == "add" else values.clamp_(min=self._guard)).log_()
        if self._splicing > 1:  # What NeMo's splicing comes to.
            values = values.repeat(1, 1, self._splicing)
        invalid = (torch.arange(most, device=audio.device) >= frames[:, None])[..., None]
        return self._normalised(values, frames, invalid).masked_fill_(invalid, self._pad_value)

    def _normalised(self, values: Tensor, frames: Tensor, invalid: Tensor) -> Tensor:
        if self._normalize is None:
            return values
        if isinstance(self._normalize, Mapping):
            mean, deviation = (values.new_tensor(list(self._normalize[key])).flatten() for key in _FIXED)
            return (values - mean) / deviation
        axes = _AXES[self._normalize]
        count = frames[:, None, None] * (1 if len(axes) == 1 else values.shape[2])
        values.sub_(values.masked_fill_(invalid, 0).sum(axes, keepdim=True) / count.clamp(min=1))
        variance = values.masked_fill_(invalid, 0).square().sum(axes, keepdim=True) / (count - 1).clamp(min=1)
        return values.div_(variance.sqrt_().add_(_DEVIATION_GUARD))


def _normalisation(given: str | Mapping[str, Any] | None) -> str | Mapping[str, Any] | None:
    if isinstance(given, Mapping):
        if all(key in given for key in _FIXED):
            return given
    elif not given or str(given).lower() in _OFF:
        return None
    elif isinstance(given, str):
        if given in _AXES:
            return given
        warnings.warn(
            f"normalize={given!r} turns normalisation off, as it does in NeMo. If that is meant, give None. If not, "
            "give 'per_feature' or 'all_features'.",
            stacklevel=3,
        )
        return None
    raise ValueError(
        f"normalize must be 'per_feature', 'all_features', a mapping with fixed_mean and fixed_std, or None or 'NA' "
        f"for none, got {given!r}"
    )


def _guard(given: float | str) -> float:
    try:
        return float(_GUARDS.get(str(given), given))
    except ValueError:
        raise ValueError(f"log_zero_guard_value must be a number, 'tiny' or 'eps', got {given!r}") from None


def mel_filters(rate: int, n_fft: int, count: int, low: float, high: float, equal_areas: bool) -> Array:
    """Triangles that are evenly spaced in mels, as [bins, count]."""

    def mels(hertz: float) -> float:
        ratio = hertz / _KNEE_HERTZ
        return _KNEE_MELS * ratio if ratio < 1 else float(_KNEE_MELS + _MELS_PER_NEPER * np.log(ratio))

    points = np.linspace(mels(low), mels(high), arguments.whole("features", count, 1) + 2)
    corners = _KNEE_HERTZ * np.where(
        points < _KNEE_MELS, points / _KNEE_MELS, np.exp((points - _KNEE_MELS) / _MELS_PER_NEPER)
    )
    bins = np.fft.rfftfreq(n_fft, 1 / rate)
    filters: Array = np.stack([np.interp(bins, corners[at : at + 3], [0, 1, 0]) for at in range(count)], axis=1)
    return filters * 2 / (corners[2:] - corners[:-2]) if equal_areas else filters
