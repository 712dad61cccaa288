"""What can be asked of any tokenizer, and is answered more fully or more quickly for our own."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tarred_datasets.text.characters import CharParser
from tarred_datasets.text.huggingface import HuggingFaceTokenizer, all_pieces, is_from_transformers
from tarred_datasets.text.tokenizers import AggregateTokenizer, SentencePieceTokenizer, TokenizerParser
from tarred_datasets.text.transformers_parser import TransformersParser

_METHODS = ("text_to_ids", "encode")
_NEMO_SETTINGS = (
    "legacy",
    "ignore_extra_whitespaces",
    "special_token_to_id",
    "trim_spm_separator_after_special_token",
    "spm_separator",
)

# Stored fingerprints depend on this text.
_PROBE = (
    "The 12 quick zebras, jumping 3.5 m, vexed Dwight's fox! Où naît l'été? Größe, añejo, ação. Съешь ещё. "
    "Γειά σου. שלום مرحبا नमस्ते สวัสดี 你好世界 こんにちは 안녕 abcdefghijklmnopqrstuvwxyz in the of and to"
)


def pieces_of(tokenizer: Any) -> list[str] | None:
    """The vocabulary and then any special tokens, or None for a tokenizer of others. Stored fingerprints hash it."""
    return tokenizer._pieces() if isinstance(tokenizer, SentencePieceTokenizer | HuggingFaceTokenizer) else None


def vocabulary_of(parser: object) -> tuple[str, ...] | None:
    """What the IDs of a parser or a tokenizer mean, or None if that cannot be told."""
    if isinstance(parser, CharParser):
        return tuple(parser.labels)
    if isinstance(parser, TokenizerParser | TransformersParser):
        return vocabulary_of(parser._tokenizer)
    pieces = all_pieces(parser) if is_from_transformers(parser) else pieces_of(parser)
    return None if pieces is None else tuple(pieces)


def id_of(tokenizer: Any, piece: str) -> int | None:
    """None if the tokenizer lacks that piece, or does not tell its vocabulary."""
    if isinstance(tokenizer, SentencePieceTokenizer) and piece in tokenizer._special:
        return tokenizer._special[piece]
    vocabulary = vocabulary_of(tokenizer) or getattr(tokenizer, "vocab", ())
    if piece not in vocabulary:
        return None
    return int(vocabulary[piece]) if isinstance(vocabulary, Mapping) else list(vocabulary).index(piece)


def encode_many(tokenizer: Any, texts: Sequence[str], threads: int) -> list[list[int]]:
    if isinstance(tokenizer, SentencePieceTokenizer | HuggingFaceTokenizer):
        return tokenizer._encode_many(texts, threads)
    return [list(tokenizer.text_to_ids(text)) for text in texts]


def fingerprint(tokenizer: Any) -> dict[str, str]:
    """What can be told of a tokenizer, whichever class wraps it."""
    if is_from_transformers(tokenizer):
        tokenizer = HuggingFaceTokenizer(tokenizer)
    facts: dict[str, object] = {}
    with contextlib.suppress(Exception):  # It may be None, need a language, or have no token for unknown text.
        facts["encoding"] = list(map(int, tokenizer.text_to_ids(_PROBE)))
    if (pieces := pieces_of(tokenizer)) is not None:
        facts["vocabulary"] = pieces
    return {name: hashlib.sha256(json.dumps(fact).encode()).hexdigest()[:16] for name, fact in facts.items()}


def definition(tokenizer: Any) -> object:
    """JSON from which all of a parser's or tokenizer's IDs follow. None unless its code and its data are known."""
    kind = type(tokenizer)
    if not getattr(tokenizer, "__dict__", {}).keys().isdisjoint(_METHODS):  # It has been given other code.
        return None
    if kind is CharParser:
        return [tokenizer.labels, tokenizer.name, tokenizer._unk_id, tokenizer._blank_id, tokenizer._do_normalize]
    if kind is SentencePieceTokenizer:
        return [hashlib.sha256(tokenizer._model.serialized_model_proto()).hexdigest(), tokenizer._special]
    if kind in (TokenizerParser, HuggingFaceTokenizer):
        inner = definition(tokenizer._tokenizer)
        return inner and [kind.__name__, inner]
    if kind is TransformersParser:
        inner = definition(tokenizer._tokenizer)
        return inner and [kind.__name__, inner, tokenizer.settings]
    if kind is AggregateTokenizer:
        parts = {lang: definition(part) for lang, part in tokenizer.tokenizers_dict.items()}
        return [parts, tokenizer.token_id_offset] if all(parts.values()) else None
    if is_nemos(kind):
        rules = _nemo_rules(tokenizer)
        return rules and [kind.__name__, sys.modules["nemo"].__version__, rules]
    if kind.__module__.startswith("transformers.") and (rules := _rules(tokenizer)):
        facts = [kind.__name__, sys.modules["transformers"].__version__, tokenizer.split_special_tokens]
        return [*facts, hashlib.sha256(json.dumps(rules).encode()).hexdigest()]
    return None


def is_nemos(code: Any) -> bool:
    """Whether a class or function is NeMo's own, so that NeMo's version says what it does."""
    return str(code.__module__).startswith("nemo.")


def _nemo_rules(tokenizer: Any) -> object:
    """The data of one of NeMo's tokenizers, or None for a class that is not known."""
    name = type(tokenizer).__name__
    if name in ("SentencePieceTokenizer", "CanaryBPETokenizer"):
        model = hashlib.sha256(tokenizer.tokenizer.serialized_model_proto()).hexdigest()
        return [model, [getattr(tokenizer, setting, None) for setting in _NEMO_SETTINGS]]
    if name in ("AggregateTokenizer", "CanaryTokenizer"):
        parts = [[lang, definition(part)] for lang, part in tokenizer.tokenizers_dict.items()]
        return parts if all(known for _, known in parts) else None
    return None


def _rules(tokenizer: Any) -> object:
    """The data of a tokenizer from transformers, or None if not all of it can be had."""
    if type(tokenizer).__name__ == "Wav2Vec2CTCTokenizer":
        added = sorted((index, repr(token)) for index, token in tokenizer.added_tokens_decoder.items())
        return [tokenizer.encoder, added, tokenizer.do_lower_case, tokenizer.word_delimiter_token]
    with contextlib.suppress(Exception):  # A slow one has no backend, and parts written in Python cannot be saved.
        return json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    return None
