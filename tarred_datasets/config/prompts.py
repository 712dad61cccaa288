"""The prompt formatter of a multitask model (Canary), from its config."""

import importlib
from typing import Any

from tarred_datasets.config.request import Request
from tarred_datasets.config.section import Section
from tarred_datasets.config.tokenizers import tokenizer_file
from tarred_datasets.datasets.speech.prompts import Prompts

_FORMATS = ("canary", "canary2")
_TOKENIZERS = "nemo.collections.common.tokenizers"


def prompts_of(request: Request) -> Prompts | None:
    """None for a config without a `prompt_format`. The caller's tokenizer may be a model's formatter."""
    section, given = request.section, request.tokenizer
    formatter = given if hasattr(given, "encode_dialog") else None
    # NeMo formats the lines before it counts their tokens only if the section itself names the format.
    early = section.get("prompt_format") if section.get("pretokenize", True) else None
    name = (
        early or getattr(formatter, "NAME", None) or request.model.get("prompt_format") or section.get("prompt_format")
    )
    if name is None:
        return None
    if name != getattr(formatter, "NAME", None) and name not in _FORMATS:
        raise section.error(
            f"the prompt_format {name!r} is not supported, nor are speech language models. Multitask models have "
            f"{' or '.join(_FORMATS)}; for a format of your own, pass tokenizer=model.prompt."
        )
    if not section.get("use_lhotse"):
        raise section.error("a prompted multitask model (prompt_format) needs use_lhotse: true, as in NeMo. Set it.")
    if section.get("features"):
        raise section.error("a prompted multitask model takes only audio, and makes its own features. Remove features.")
    try:
        if name != getattr(formatter, "NAME", None):
            formatter = _formatter(request, name, formatter.tokenizer if formatter else given)
        return Prompts(formatter, counts_prompt=bool(early))
    except ImportError as error:
        raise section.error(
            f"a prompted multitask model (prompt_format) needs NeMo's formatter and batch type ({error}). Install "
            "nemo_toolkit[asr]."
        ) from error


def _formatter(request: Request, name: str, tokenizer: Any) -> Any:
    kind = importlib.import_module("nemo.collections.common.prompts").PromptFormatter.resolve(name)
    if tokenizer is None:
        if (section := request.model.child("tokenizer")) is None:
            raise request.section.error("prompts need a tokenizer section. Add it, or pass tokenizer=model.tokenizer.")
        tokenizer = _tokenizer(request, section)
    elif not isinstance(tokenizer, importlib.import_module(_TOKENIZERS).TokenizerSpec):
        raise request.section.error(
            f"NeMo's prompt formatter needs one of NeMo's tokenizers, got a {type(tokenizer).__name__} of "
            f"{type(tokenizer).__module__}. Pass tokenizer=model.tokenizer, or none."
        )
    try:
        return kind(tokenizer, request.model.get("prompt_defaults"))
    except AssertionError as error:
        raise request.model.error(f"prompt_defaults does not fit the format {name!r}. NeMo says: {error}") from error


def _tokenizer(request: Request, section: Section) -> Any:
    """Only Canary's own classes stand for a `custom_tokenizer`, since nothing that a config names is imported."""
    plain, canary = map(importlib.import_module, (_TOKENIZERS, f"{_TOKENIZERS}.canary_tokenizer"))
    classes = {
        ("agg", ""): plain.AggregateTokenizer,
        ("agg", "CanaryTokenizer"): canary.CanaryTokenizer,
        ("bpe", ""): plain.SentencePieceTokenizer,
        ("bpe", "CanaryBPETokenizer"): canary.CanaryBPETokenizer,
    }
    kind, custom = str(section.get("type", "bpe")).lower(), section.child("custom_tokenizer")
    target = custom.get("_target_", "") if custom else ""
    load = classes.get((kind, target.rpartition(".")[2] if target.startswith(_TOKENIZERS) else target))
    if load is None:
        raise section.error(f"the tokenizer {target or kind!r} cannot be loaded. Pass tokenizer=model.tokenizer.")
    if kind == "bpe":
        return load(tokenizer_file(request, section, kind))
    if (langs := section.child("langs")) is None:
        raise section.error("a tokenizer of type agg needs langs. Add them, or pass tokenizer=model.tokenizer.")
    return load({lang: _tokenizer(request, own) for lang in langs.keys if (own := langs.child(lang))})
