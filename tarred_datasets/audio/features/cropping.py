"""Features of one fixed length, as NeMo's keyword-spotting configs ask for."""

import torch
from torch import Tensor, nn

from tarred_datasets import arguments


class CropOrPadSpectrogramAugmentation(nn.Module):
    """Brings a batch [B, F, frames] to `audio_length` frames, in training and evaluation alike.

    As in NeMo, it goes by the batch's width and not by each clip's length. Each row of a wider batch is cropped at a
    random place, and a narrower batch gets zeros on both sides.
    """

    def __init__(self, audio_length: int) -> None:
        super().__init__()
        self._frames = arguments.whole("audio_length", audio_length, 1)

    @torch.no_grad()
    def forward(self, input_signal: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
        missing = self._frames - input_signal.shape[-1]
        if missing >= 0:
            fitted = nn.functional.pad(input_signal, (missing // 2, missing - missing // 2))
        else:
            starts = torch.randint(1 - missing, (len(input_signal),)).tolist()
            rows = zip(input_signal, starts, strict=True)
            fitted = torch.stack([row[:, start : start + self._frames] for row, start in rows])
        return fitted, torch.full_like(length, self._frames)
