"""The builder of each kind of section."""

import warnings
from collections.abc import Callable, Mapping

from tarred_datasets import arguments, plugins
from tarred_datasets.config import (
    lhotse,
    plugin_sections,
    self_supervised,
    speech_sections,
    text_sections,
    token_sections,
)
from tarred_datasets.config.request import Request
from tarred_datasets.datasets.speech.transcribed import UntranscribedWarning
from tarred_datasets.engine.loader.loader import Loader

Loaders = Loader | dict[str, Loader]
Builder = Callable[[Request, str], Loaders]


def _speech_to_text(request: Request, kind: str) -> Loaders:
    is_prompted = request.section.is_set("prompt_format") or request.model.is_set("prompt_format")
    if is_prompted or request.section.get("use_lhotse"):
        return lhotse.build(request)
    return speech_sections.build(request, kind)


def _self_supervised(request: Request, kind: str) -> Loaders:
    adapt = self_supervised.for_denoising if kind == "denoising" else self_supervised.for_masking
    with warnings.catch_warnings(action="ignore", category=UntranscribedWarning):  # These models need no text.
        return _speech_to_text(adapt(request), kind)


def _speech_to_label(request: Request, kind: str) -> Loaders:
    if request.section.get("use_lhotse"):
        raise request.section.error(
            f"use_lhotse is supported only for speech to text, not for {kind}. Set it to false."
        )
    return speech_sections.build(request, kind)


def _translation(request: Request, kind: str) -> Loaders:
    if "data" in request.section.keys:
        return token_sections.build(request, kind)
    return text_sections.build(request, kind)


BUILT_IN: Mapping[str, Builder] = {
    "asr": _speech_to_text,
    "self_supervised": _self_supervised,
    "denoising": _self_supervised,
    "speaker": _speech_to_label,
    "classification": _speech_to_label,
    "multi_label": _speech_to_label,
    "translation": _translation,
    "sentence": text_sections.build,
    "l2r": text_sections.build_windows,
    "tokens": token_sections.build,
}


def build_kind(request: Request, kind: str) -> Loaders:
    # Ours come last, so that installing a package cannot change what an existing config means.
    builders = {**dict.fromkeys(plugins.names("datasets"), plugin_sections.build), **BUILT_IN}
    if kind not in builders:
        raise request.section.error(f"there is no kind {kind!r}. {arguments.nearest(kind, builders)}")
    return builders[kind](request, kind)
