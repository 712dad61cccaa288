"""Sections of self-supervised models. They are read as speech to text is, and then adapted."""

import string
from dataclasses import replace

from tarred_datasets.audio.augment.bank import Bank
from tarred_datasets.config import speech_sections
from tarred_datasets.config.request import Request
from tarred_datasets.config.section import Keys, names
from tarred_datasets.config.targets import built_from
from tarred_datasets.datasets.speech.augmentors import clips_in
from tarred_datasets.datasets.speech.denoising import NoiseCollation, WithNoise
from tarred_datasets.datasets.speech.overlapping import MultiSpeakerNoiseAugmentation, SpeakerNoiseAugmentation
from tarred_datasets.engine.collation.padding import direct
from tarred_datasets.engine.dataset import CollateFn

NOISE_KEYS = names("noise_manifest batch_augmentor")


def for_masking(request: Request) -> Request:
    """The models that see only clean audio. Some of their losses take a line's characters or `token_labels`."""
    _refuse_features(request)
    request.section.accept(Keys(inert=NOISE_KEYS))
    if request.tokenizer is not None or request.model.is_set("tokenizer") or speech_sections.labels_of(request):
        return request
    return replace(request, labels=list(string.printable))  # NeMo's default.


def for_denoising(request: Request) -> Request:
    """NEST, whose batches have noise in place of text."""
    section = request.section
    _refuse_features(request)
    section.accept(Keys(NOISE_KEYS, names("use_start_end_token return_sample_id")))
    manifests = section.get("noise_manifest")
    bank = Bank(clips_in(request.storage), manifests, None) if manifests else None
    rate = speech_sections.sample_rate(request, 16000 if section.get("use_lhotse") else None)
    collation: CollateFn = direct(NoiseCollation(_augmentation(request)))
    return replace(
        request,
        tokenizer=_NoTokens(),
        transform=WithNoise(bank, rate, request.transform),
        collate_fn=request.collate_fn or collation,
    )


def _augmentation(request: Request) -> SpeakerNoiseAugmentation | None:
    if not request.section.get("batch_augmentor") or (section := request.section.child("batch_augmentor")) is None:
        return None
    return built_from(section, [MultiSpeakerNoiseAugmentation, SpeakerNoiseAugmentation])


def _refuse_features(request: Request) -> None:
    if request.section.get("features"):
        raise request.section.error(
            "a self-supervised model needs its features both masked and whole, so it computes them itself. "
            "Remove the key features."
        )


class _NoTokens:
    def text_to_ids(self, text: str) -> list[int]:
        return []
