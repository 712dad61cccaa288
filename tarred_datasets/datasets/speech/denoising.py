"""Clean speech, noise and their sum, on which NeMo's NEST models train.

These are a transform and a collation, so that they serve any speech dataset that a config can name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tarred_datasets.audio.augment.bank import Bank
from tarred_datasets.audio.augment.base import Perturbation
from tarred_datasets.audio.augment.level import WhiteNoise
from tarred_datasets.audio.segment import Segment
from tarred_datasets.datasets.speech.overlapping import SpeakerNoiseAugmentation
from tarred_datasets.engine.collation.padding import Allocate, columns, pad
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.deferred import Array, realise

_TRIES = 100  # To find a part of a noise clip that is not silent.


@dataclass
class AudioNoiseBatch:
    """The fields of NeMo's class of this name. Signals are float32 [B, T], and lengths int64 [B]."""

    sample_id: None
    audio: torch.Tensor
    audio_len: torch.Tensor
    noise: torch.Tensor
    noise_len: torch.Tensor
    noisy_audio: torch.Tensor
    noisy_audio_len: torch.Tensor

    def pin_memory(self) -> "AudioNoiseBatch":
        return AudioNoiseBatch(None, *(value.pin_memory() for value in vars(self).values() if value is not None))


class RepeatToOneSecond(Perturbation):
    """A perturbation, so that the caps of a batch count the length that it gives."""

    def max_augmentation_length(self, length: Any) -> Any:
        return np.maximum(length, 1.0)

    def _apply(self, segment: Segment, rng: np.random.Generator) -> None:
        if segment.num_samples < segment.sample_rate:
            segment._samples = np.resize(segment._samples, (segment.sample_rate, *segment._samples.shape[1:]))


@dataclass(frozen=True)
class WithNoise:
    """Makes (audio, its length, noise, its length) of a sample, and gives that to the user's transform, `then`.

    The noise is no longer than the audio. Without a bank it is silence.
    """

    bank: Bank | None
    sample_rate: int
    then: Callable[[Any, Context], Any] | None

    def __call__(self, sample: tuple[Any, ...], context: Context) -> Any:
        audio, length = sample[:2]
        if audio.ndim != 1:
            raise ValueError(f"Noise batches need mono audio, and {context.key} is not. Change channel_selector.")
        if self.bank is None:
            noise = torch.zeros_like(audio)
        else:
            files = next(iter(context.members.values())).files
            noise = torch.from_numpy(_draw(self.bank, Segment(audio.numpy(), self.sample_rate, files=files), context))
        sample = audio, length, noise, torch.tensor(len(noise))
        return sample if self.then is None else self.then(sample, context)


def _draw(bank: Bank, speech: Segment, context: Context) -> Array:
    """A random part of a random clip. Faint white noise stands in for digital silence, which has no level to scale."""
    row = bank.pick(context.rng)
    frames, level = bank.measure(row, speech)
    spare = max(frames - speech.num_samples, 0)
    for _ in range(_TRIES if spare and np.isfinite(level) else 1):
        noise = bank.part(row, speech, int(context.rng.integers(spare + 1)), speech.num_samples)[:, 0]
        if noise.any():
            return noise
    silence = Segment(noise, speech.sample_rate, rng=context.rng)
    WhiteNoise().perturb(silence)
    return silence.result()


@dataclass
class NoiseCollation:
    """From what `WithNoise` gives to an `AudioNoiseBatch`."""

    augmentation: SpeakerNoiseAugmentation | None

    def __call__(self, samples: Sequence[Any], allocate: Allocate) -> AudioNoiseBatch:
        audios, _, noises, _, *further = columns(samples, 4)
        if further:
            raise ValueError("A noise batch has no place for the fields that the transform adds. Give a collate_fn.")
        clips = [realise(audio, np.float32) for audio in audios]
        added = [realise(noise, np.float32)[: len(clip)] for noise, clip in zip(noises, clips, strict=True)]
        if self.augmentation is not None:
            rng = np.random.default_rng(np.random.randint(1 << 31, size=4))  # The Loader has seeded this by the batch.
            for at, clip in enumerate(clips):
                added[at] = self.augmentation.overlay(clip, added[at], clips[:at] + clips[at + 1 :], rng)

        audio, lengths = pad(clips, np.float32, allocate)
        noise, noisy = (allocate(tuple(audio.shape), np.float32) for _ in range(2))
        for row, own in zip(noise, added, strict=True):
            row[: len(own)] = own
            row[len(own) :] = 0
        np.add(audio.numpy(), noise, out=noisy)
        noise_lengths = torch.tensor([len(own) for own in added])
        return AudioNoiseBatch(
            None, audio, lengths, torch.from_numpy(noise), noise_lengths, torch.from_numpy(noisy), lengths.clone()
        )
