"""The tokenizers that a model section names."""

import os
import warnings
from typing import Any

from tarred_datasets.config.request import Request
from tarred_datasets.config.section import Section
from tarred_datasets.text.huggingface import HuggingFaceTokenizer
from tarred_datasets.text.tokenizers import AggregateTokenizer, SentencePieceTokenizer

# type -> (the class, the file in `dir`, the key that names the file within an archive)
_SPEECH = {
    "bpe": (SentencePieceTokenizer, "tokenizer.model", "model_path"),
    "wpe": (HuggingFaceTokenizer, "vocab.txt", "vocab_path"),
}


def speech_tokenizer(request: Request) -> Any:
    """None for a model of characters."""
    if request.tokenizer is not None or request.labels is not None:
        return request.tokenizer
    section = request.model.child("tokenizer")
    return None if section is None else _speech(request, section)


def text_tokenizer(request: Request, key: str) -> Any:
    """For `key` of "tokenizer", "encoder_tokenizer" or "decoder_tokenizer". The caller may give one, or a pair."""
    if isinstance(request.tokenizer, tuple | list):
        return request.tokenizer[1 if key == "decoder_tokenizer" else 0]
    if request.tokenizer is not None:
        return request.tokenizer
    if key == "decoder_tokenizer" and request.model.peek("shared_tokenizer"):
        key = "encoder_tokenizer"
    if (section := request.model.child(key)) is None:
        raise request.model.error(f"there is no {key} section. Add it, or pass tokenizer=.")
    if section.peek("bpe_dropout") and request.training:
        warnings.warn(
            f"In {section}, bpe_dropout has no effect: text is tokenized once, when it is packed.", stacklevel=1
        )
    library = section.get("library") or section.get("tokenizer_name", "yttm")
    if library == "sentencepiece" and (model := section.get("tokenizer_model")):
        return SentencePieceTokenizer(request.document.artifact(model, request.storage.cache))
    if library == "huggingface":
        side = request.model.child(key.removesuffix("_tokenizer"))
        if name := section.get("model_name") or section.get("tokenizer_model") or (side and side.get("model_name")):
            return HuggingFaceTokenizer(name)
    raise section.error(
        f"the {library!r} tokenizer cannot be loaded from this. Pass tokenizer=, an object with text_to_ids and pad_id "
        "(or a pair of them, for the encoder and the decoder)."
    )


def _speech(request: Request, section: Section) -> Any:
    kind = str(section.get("type", "bpe")).lower()
    if kind == "agg" and (langs := section.child("langs")):
        return AggregateTokenizer({lang: _speech(request, own) for lang in langs.keys if (own := langs.child(lang))})
    if kind not in _SPEECH:
        raise section.error(
            f"a tokenizer of type {kind!r} cannot be loaded. Pass tokenizer=, an object with text_to_ids."
        )
    return _SPEECH[kind][0](tokenizer_file(request, section, kind))


def tokenizer_file(request: Request, section: Section, kind: str) -> str:
    """The model or vocabulary of a speech tokenizer of the type "bpe" or "wpe"."""
    _, file, key = _SPEECH[kind]
    folder = None if request.document.is_archive else section.get("dir")
    named = os.path.join(folder, file) if folder else section.get(key, file)
    path = request.document.artifact(named, request.storage.cache)
    if not os.path.isfile(path):
        raise section.error(f"{path!r} does not exist. Correct dir, or pass tokenizer=.")
    return path
