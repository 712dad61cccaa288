"""Whisper's log-mel spectrogram, with torch alone."""

import torch
from torch import Tensor, nn

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.features.base import check_batch, energies, row_groups
from tarred_datasets.audio.features.mel import mel_filters

_RATE = 16000
_WINDOW = 400
_HOP = 160
_EDGE = _WINDOW // 2  # Frames are centred, so each reaches this far to either side.
_SAMPLES = 30 * _RATE
_FRAMES = _SAMPLES // _HOP
_LEAST_ENERGY = 1e-10
_DECADES = 8.0  # What lies further below a clip's peak is raised to that.


class WhisperLogMel(nn.Module):
    """Whisper's log-mel spectrogram, with torch alone.

    The features always span 30 s, and are within 1e-3 of those of transformers' `WhisperFeatureExtractor`. A clip's
    features do not depend on the other clips of its batch. A clip of more than 30 s is refused, never cut.

    Args:
        n_mels: The model's `num_mel_bins`: 80, or 128 for large-v3.

    Attributes:
        sample_rate: The rate that the audio must have, which is 16000 Hz.

    Example:
        ```python
        speech = td.AudioDataset("data/train", sample_rate=16000, max_duration=30)
        for batch in td.Loader(speech, batch_size=16, features=td.WhisperLogMel()):
            features = batch["audio"]  # [B, 80, 3000]
        ```
    """

    sample_rate = _RATE
    _window: Tensor
    _filters: Tensor

    def __init__(self, n_mels: int = 80) -> None:
        super().__init__()
        self.n_mels = arguments.whole("n_mels", n_mels, 1)
        filters = mel_filters(_RATE, _WINDOW, self.n_mels, 0, _RATE / 2, equal_areas=True)
        self.register_buffer("_window", torch.hann_window(_WINDOW), False)
        self.register_buffer("_filters", torch.from_numpy(filters.T).float().contiguous(), False)

    @torch.no_grad()
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the features of a batch, on its device.

        Args:
            input_signal: Mono audio `[B, T]`, padded on the right.
            length: The number of samples in each clip, as `[B]`.

        Returns:
            Float32 features `[B, n_mels, 3000]`, and the number of frames that hold each clip, which is the sum of the
                attention mask that transformers gives.

        Raises:
            ValueError: If a clip is longer than 30 s.
        """
        check_batch(input_signal, length)
        audio = input_signal.float()
        length = length.to(audio.device, torch.int64)
        if (longest := max(length.tolist(), default=0)) > _SAMPLES:
            raise ValueError(
                f"Whisper hears 30 s ({_SAMPLES} samples), and a clip has {longest / _RATE:.3f} s ({longest}). Split "
                "such clips, or leave them out with max_duration=30; with less, if the manifest's durations are "
                "rounded or an augmentor slows clips down."
            )
        out = audio.new_empty((len(audio), self.n_mels, _FRAMES))
        with torch.autocast(audio.device.type, enabled=False):
            for rows in row_groups(audio):
                self._fill(out[rows], audio[rows], length[rows])
        return out, (length + _HOP - 1) // _HOP

    def _fill(self, out: Tensor, audio: Tensor, length: Tensor) -> None:
        """Whisper pads a clip to 30 s with zeros. The frames that see only those all have one value."""
        audio = audio[:, : int(length.max())]
        if len(audio) > 1:
            audio = audio.masked_fill(torch.arange(audio.shape[1], device=audio.device) >= length[:, None], 0)
        heard = min(ceil_div(audio.shape[1] + _EDGE, _HOP), _FRAMES)
        padded = nn.functional.pad(audio, (0, heard * _HOP - audio.shape[1]))
        padded = nn.functional.pad(padded, (_EDGE, _EDGE), mode="reflect")

        energy = self._filters.float() @ energies(padded, self._window, _HOP, heard).transpose(1, 2)
        floor = (energy.amax((1, 2), keepdim=True) * 10**-_DECADES).clamp_(min=_LEAST_ENERGY)
        out[:, :, :heard] = _scaled(energy.clamp_(min=floor))
        out[:, :, heard:] = _scaled(floor)


def _scaled(energy: Tensor) -> Tensor:
    """The logarithm, brought to about -1 to 1."""
    return energy.log10_().add_(4).div_(4)
