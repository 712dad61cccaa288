"""What feature modules share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError

_WINDOWS: dict[str, Callable[..., Tensor]] = {
    "hann": torch.hann_window,
    "hamming": torch.hamming_window,
    "blackman": torch.blackman_window,
    "bartlett": torch.bartlett_window,
    "none": lambda size, periodic=False: torch.ones(size),
}


def window_named(window: str | None) -> Callable[..., Tensor]:
    return _WINDOWS[arguments.one_of("window", window or "none", _WINDOWS)]


def check_band(lowfreq: float, highfreq: float | None, rate: int) -> None:
    if not lowfreq < (high := highfreq or rate / 2):
        raise ValueError(f"lowfreq must be below highfreq, which is {high:g} Hz, got {lowfreq!r}")


def samples_of(name: str, seconds: float | None, samples: int | None, rate: int) -> int:
    """A window's size or stride, which NeMo takes either in seconds or in samples."""
    if bool(seconds) == bool(samples):
        raise ValueError(f"Give one of {name} and n_{name}, and None for the other, got {seconds!r} and {samples!r}")
    return arguments.whole(f"n_{name}", samples or int((seconds or 0) * rate), 1)


def clips_of(input_signal: Tensor, length: Tensor) -> list[Tensor]:
    check_batch(input_signal, length)
    return [row[:count].float() for row, count in zip(input_signal, length.tolist(), strict=True)]


def check_batch(input_signal: Tensor, length: Tensor) -> None:
    if input_signal.ndim != 2 or length.shape != input_signal.shape[:1]:
        shapes = f"{list(input_signal.shape)} and {list(length.shape)}"
        raise ValueError(f"Features need mono audio [B, T] and its lengths [B], got {shapes}")


def row_groups(audio: Tensor) -> list[slice]:
    """The rows to compute together. On a CPU that is one: no padding is transformed, and the work stays in cache."""
    return [slice(row, row + 1) for row in range(len(audio))] if audio.device.type == "cpu" else [slice(None)]


def energies(padded: Tensor, window: Tensor, hop: int, frames: int) -> Tensor:
    """The squared magnitudes of the first frames of audio [B, T], as [B, frames, bins]."""
    spectrum = torch.fft.rfft(padded.unfold(1, len(window), hop)[:, :frames] * window.float())
    squares = torch.view_as_real(spectrum).square_()
    return squares[..., 0] + squares[..., 1]


def stack(features: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Clips' [frames, F] as a zero-padded [B, F, frames], with their lengths."""
    batch = torch.nn.utils.rnn.pad_sequence(list(features), batch_first=True).transpose(1, 2)
    return batch.contiguous(), torch.tensor([len(clip) for clip in features], device=batch.device)


def import_torchaudio() -> Any:
    try:
        import torchaudio
        import torchaudio.compliance.kaldi
    except Exception as error:  # Beside a torch that it was not built for, it fails in many ways.
        raise ConfigError(
            f"This feature needs torchaudio, which does not import beside torch {torch.__version__} ({error}). Install "
            "a matching pair in one command, from one index: pip install --force-reinstall torch torchaudio"
        ) from error
    return torchaudio
