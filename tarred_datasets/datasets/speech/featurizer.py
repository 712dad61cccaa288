"""The settings that turn a member into a waveform."""

import os
from typing import IO, Any

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.audio.augment.augmentor import longest_after
from tarred_datasets.audio.clips import as_channels, read_clip
from tarred_datasets.audio.segment import Segment
from tarred_datasets.datasets.speech.augmentors import process_augmentations
from tarred_datasets.engine.deferred import realise
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike


class WaveformFeaturizer:
    """Decodes, resamples and augments audio. The label datasets take one as their `featurizer`.

    Args:
        sample_rate: The rate of the audio that is delivered, in Hz. Other rates are resampled with soxr at high
            quality.
        int_values: Accepted as in NeMo, and changes nothing: the float32 values are the same either way.
        augmentor: A config for `td.process_augmentations`, or an object with a `perturb(segment)` method.

    Example:
        ```python
        featurizer = td.WaveformFeaturizer(16000)
        audio = featurizer.process("talk.flac", offset=0.5, duration=1)  # 16000 samples
        ```
    """

    def __init__(self, sample_rate: int = 16000, int_values: bool = False, augmentor: Any = None) -> None:
        self.sample_rate = arguments.whole("sample_rate", sample_rate, 1)
        self.int_values = int_values
        self.augmentor = process_augmentations(augmentor)

    def process(
        self,
        file_path: PathLike | IO[bytes],
        offset: float | None = 0,
        duration: float | None = 0,
        trim: bool = False,
        orig_sr: int | None = None,
        channel_selector: Any = "average",
    ) -> torch.Tensor:
        """Read one clip, as the datasets read a member of a tar.

        Args:
            file_path: A path, or a file that is open for reading bytes.
            offset: The second at which the clip starts.
            duration: Its length in seconds. With 0 or None, it runs to the end of the file.
            trim: Cut off the frames at both ends that are more than 60 dB under the loudest.
            orig_sr: The rate at which it was recorded, by which `rir_noise_aug` picks its noise.
            channel_selector: "average", the index of a channel, a list of indices, or None to keep all channels.

        Returns:
            Float32 samples at `sample_rate`, as `[T]`, or as `[T, C]` if several channels are kept.
        """
        with OpenFiles() as files:
            if isinstance(file_path, str | os.PathLike):
                member = Member.of_file(file_path, files)
            else:
                member = Member.of_bytes(file_path.read(), str(getattr(file_path, "name", "The given audio")))
            clip = read_clip(member, offset or 0, duration or 0, self.sample_rate, as_channels(channel_selector), trim)
            segment = Segment(realise(clip, np.float32), self.sample_rate, orig_sr)
        if self.augmentor is not None:
            self.augmentor.perturb(segment)
        return torch.from_numpy(segment.result())

    def max_augmentation_length(self, length: Any) -> Any:
        """The most seconds that a clip can have after augmentation.

        Args:
            length: The clip's seconds before, as a number or an array.
        """
        return longest_after(self.augmentor, length)
