"""Features that torchaudio computes. It is given one clip at a time, so that none depends on its batch mates."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from tarred_datasets import arguments
from tarred_datasets.audio.features.base import check_band, clips_of, import_torchaudio, samples_of, stack, window_named


class KaldiFbank(nn.Module):
    """Kaldi's log-mel filterbanks, computed by torchaudio. It needs the `torchaudio` extra.

    Audio is first scaled to the range of 16-bit samples, as Kaldi reads it. A clip's features do not depend on the
    other clips of its batch. A clip that is shorter than one frame is filled up with zeros.

    Args:
        sample_rate: The rate of the audio, in Hz. Nothing is resampled here.
        num_mel_bins: The number of mel bands.
        **options: Any other arguments of `torchaudio.compliance.kaldi.fbank`. `dither` applies only in training mode.

    Example:
        ```python
        loader = td.Loader(speech, batch_size=16, features=td.KaldiFbank(num_mel_bins=80, dither=1.0))
        ```
    """

    def __init__(self, sample_rate: int = 16000, num_mel_bins: int = 80, **options: Any) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self._options = {"sample_frequency": sample_rate, "num_mel_bins": num_mel_bins} | options
        kaldi = import_torchaudio().compliance.kaldi
        known = inspect.signature(kaldi.fbank).parameters
        if unknown := options.keys() - known.keys():
            key = min(unknown)
            raise ValueError(f"KaldiFbank has no option {key!r}. {arguments.nearest(key, known)}")
        arguments.one_of("window_type", options.get("window_type", known["window_type"].default), kaldi.WINDOWS)
        self._window = int(sample_rate * options.get("frame_length", known["frame_length"].default) / 1000)

    @torch.no_grad()
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the features of a batch, on its device.

        Args:
            input_signal: Mono audio `[B, T]`, padded on the right.
            length: The number of samples in each clip, as `[B]`.

        Returns:
            Features `[B, num_mel_bins, frames]`, padded with zeros, and the number of frames in each clip.
        """
        fbank = import_torchaudio().compliance.kaldi.fbank
        options = self._options | ({} if self.training else {"dither": 0})
        clips = (_at_least(clip, self._window) * 32768 for clip in clips_of(input_signal, length))
        return stack([fbank(clip[None], **options) for clip in clips])


class AudioToMFCCPreprocessor(nn.Module):
    """Mel-frequency cepstral coefficients, from NeMo's arguments. It needs the `torchaudio` extra.

    A clip's features do not depend on the other clips of its batch. The arguments from `sample_rate` to `highfreq`,
    which set the frames and the edges of the bands, are those of `td.AudioToMelSpectrogramPreprocessor`.

    Args:
        n_mels: The number of mel bands.
        n_mfcc: The number of coefficients to keep, which is at most `n_mels`.
        dct_type: The type of the cosine transform. torchaudio has only type 2.
        norm: The scaling of the cosine transform. "ortho" makes it orthonormal.
        log: Take the natural logarithm of the bands. False takes decibels.

    Example:
        ```python
        loader = td.Loader(speech, batch_size=16, features=td.AudioToMFCCPreprocessor(n_mfcc=40))
        ```
    """

    def __init__(
        self,
        sample_rate: int = 16000,
        window_size: float | None = 0.02,
        window_stride: float | None = 0.01,
        n_window_size: int | None = None,
        n_window_stride: int | None = None,
        window: str | None = "hann",
        n_fft: int | None = None,
        lowfreq: float = 0.0,
        highfreq: float | None = None,
        n_mels: int = 64,
        n_mfcc: int = 64,
        dct_type: int = 2,
        norm: str = "ortho",
        log: bool = True,
    ) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        size = samples_of("window_size", window_size, n_window_size, sample_rate)
        self._n_fft = n_fft or 1 << (size - 1).bit_length()
        check_band(lowfreq, highfreq, sample_rate)
        mel = {
            "win_length": size,
            "hop_length": samples_of("window_stride", window_stride, n_window_stride, sample_rate),
            "n_fft": self._n_fft,
            "window_fn": window_named(window),
            "f_min": lowfreq,
            "f_max": highfreq,
            "n_mels": n_mels,
        }
        self._mfcc = import_torchaudio().transforms.MFCC(sample_rate, n_mfcc, dct_type, norm, log, mel)

    @torch.no_grad()
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the features of a batch, on its device.

        Args:
            input_signal: Mono audio `[B, T]`, padded on the right.
            length: The number of samples in each clip, as `[B]`.

        Returns:
            Features `[B, n_mfcc, frames]`, padded with zeros, and the number of frames in each clip.
        """
        return stack([self._mfcc(_at_least(clip, self._n_fft // 2 + 1)).T for clip in clips_of(input_signal, length)])


class SpectrogramAugmentation(nn.Module):
    """SpecAugment, from NeMo's arguments. It needs the `torchaudio` extra.

    Each clip gets masks of its own, which lie within its own frames and never in the padding. A mask's size is drawn at
    random, up to the given width. Nothing is masked after `.eval()`.

    Args:
        freq_masks: The number of masks that cover some bands for the whole clip.
        time_masks: The number of masks that cover all bands for some frames.
        freq_width: The most bands that a frequency mask covers.
        time_width: The most frames that a time mask covers. A float is a fraction of the clip: 0.05 allows 20 frames in
            a clip of 400.
        rect_masks: The number of rectangular masks.
        rect_time: The most frames that a rectangle covers.
        rect_freq: The most bands that a rectangle covers.
        rng: Accepted as in NeMo, and changes nothing: draws come from torch's generator.
        mask_value: The value that masked features get.

    Example:
        ```python
        masks = td.SpectrogramAugmentation(freq_masks=2, time_masks=10, freq_width=27, time_width=0.05)
        loader = td.Loader(speech, batch_size=16, features=[td.AudioToMelSpectrogramPreprocessor(features=80), masks])
        ```
    """

    def __init__(
        self,
        freq_masks: int = 0,
        time_masks: int = 0,
        freq_width: int = 10,
        time_width: float = 10,
        rect_masks: int = 0,
        rect_time: int = 5,
        rect_freq: int = 20,
        rng: object = None,
        mask_value: float = 0.0,
    ) -> None:
        super().__init__()
        import_torchaudio()
        if isinstance(time_width, float) and not 0 <= time_width <= 1:
            raise ValueError(f"time_width must be whole frames, or a fraction from 0 to 1, got {time_width}")
        self._freq_masks = arguments.whole("freq_masks", freq_masks, least=None)  # Below 0 means none, as in NeMo.
        self._time_masks = arguments.whole("time_masks", time_masks, least=None)
        self._rect_masks = arguments.whole("rect_masks", rect_masks, least=None)
        widths = {"freq_width": freq_width} if self._freq_masks > 0 else {}
        widths |= {"rect_freq": rect_freq, "rect_time": rect_time} if self._rect_masks > 0 else {}
        for name, width in widths.items():
            if isinstance(width, float) and 0 < width < 1:
                raise ValueError(f"{name} must be a whole number, got {width}. Only time_width may be a fraction.")
        self._freq_width = freq_width
        self._time_width = time_width
        self._rect = (rect_freq, rect_time)
        self._value = mask_value

    @torch.no_grad()
    def forward(self, input_spec: Tensor, length: Tensor) -> Tensor:
        """Mask the features of a batch.

        Args:
            input_spec: Features `[B, F, frames]`. They are not changed.
            length: The number of frames in each clip, as `[B]`.

        Returns:
            A masked copy, or `input_spec` itself after `.eval()`.
        """
        if not self.training:
            return input_spec
        out = input_spec.clone()
        for row, frames in zip(out, length.tolist(), strict=True):
            clip = row[:, :frames]
            time_width = self._time_width
            time_width = max(int(frames * time_width), 1) if isinstance(time_width, float) else time_width
            for _ in range(self._freq_masks):
                clip[_band(len(clip), self._freq_width)] = self._value
            for _ in range(self._time_masks):
                clip[:, _band(frames, time_width)] = self._value
            for _ in range(self._rect_masks):
                clip.masked_fill_(
                    _band(len(clip), self._rect[0], clip.device)[:, None] & _band(frames, self._rect[1], clip.device),
                    self._value,
                )
        return out


def _band(size: int, widest: int, device: torch.device | None = None) -> Tensor:
    """A mask of one random band along an axis."""
    band: Tensor = import_torchaudio().functional.mask_along_axis(torch.zeros(1, size), min(widest, size) + 1, 1.0, 1)
    return band[0].bool().to(device)


def _at_least(clip: Tensor, samples: int) -> Tensor:
    return nn.functional.pad(clip, (0, samples - len(clip))) if len(clip) < samples else clip
