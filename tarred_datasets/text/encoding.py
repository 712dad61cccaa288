"""Blocks of texts or of conversations to the tokens that are packed."""

import hashlib
import itertools
import os
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import ConfigError
from tarred_datasets.text.any_tokenizer import fingerprint
from tarred_datasets.text.chat_template import ChatTemplate
from tarred_datasets.text.chat_turns import Unclear
from tarred_datasets.text.huggingface import HuggingFaceTokenizer, is_from_transformers
from tarred_datasets.text.opening import open_tokenizer
from tarred_datasets.text.sides import PlainSide, TransformersSide, chosen_language

SPECIAL_TOKENS = ("own", "eos", "none")

_EDGE = 100  # Characters at either end of a text that are searched for special tokens.


class Sequences(NamedTuple):
    """Sequence i is `tokens[borders[i] : borders[i + 1]]`. `mask` is True at the labels, or None if all tokens are."""

    tokens: Array
    borders: Array
    mask: Array | None = None


class BadChat(ValueError):
    """The conversation at `index` of a block cannot be encoded exactly."""

    def __init__(self, index: int, reason: str) -> None:
        super().__init__(index, reason)
        self.index, self.reason = index, reason

    def __str__(self) -> str:
        return f"conversation {self.index}: {self.reason}"


class Encoder:
    """A tokenizer with the settings of one side: a name, a path, an object with `text_to_ids`, or from transformers.

    `head` and `tail` are the tokens that go around each text. `special_tokens` chooses them: "own" for those that
    the tokenizer adds, "eos", "none", or None for its own if those end a text, and otherwise BOS and EOS. Where one
    token is both, as GPT-2's, it only separates texts, unless each `stands_alone` as a row of a batch. None is added
    to a text that has it already.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        special_tokens: str | None = None,
        language: str | None = None,
        prefix: str = "",
        is_target: bool = False,
        stands_alone: bool = False,
        threads: int = 1,
    ) -> None:
        if special_tokens is not None:
            arguments.one_of("special_tokens", special_tokens, SPECIAL_TOKENS)
        if not isinstance(prefix, str):
            raise ValueError(f"the prefix must be text, got {prefix!r}")
        self._special_tokens, self._prefix = special_tokens, prefix
        self._name, self.tokenizer = _opened(tokenizer)
        if special_tokens is None and isinstance(tokenizer, str | os.PathLike):
            _warn_of_unread_config(Path(tokenizer))
        self.pad_id = _special_id(self.tokenizer, "pad_id")
        self._side: PlainSide | TransformersSide
        if isinstance(self.tokenizer, HuggingFaceTokenizer):
            adds_own = special_tokens in (None, "own")
            if language is None and adds_own and is_from_transformers(tokenizer):
                language = chosen_language(tokenizer, is_target)
            self._side = TransformersSide(self.tokenizer, language, is_target, adds_own)
        else:
            self._side = PlainSide(self.tokenizer, language, threads)
        self.head, self.tail = self._ends(stands_alone or is_target)

    def encode(self, texts: list[str]) -> Sequences:
        """Each text, after the prefix, whole and as it is. An empty one gives only the tokens around it."""
        if self._prefix:
            texts = [self._prefix + text for text in texts]
        tokens, borders, _ = bare = _joined(self._side.bare(texts))
        lacking = self._lacking(texts, bare)
        places = np.repeat(np.stack([borders[:-1], borders[1:]], axis=1), [len(self.head), len(self.tail)], axis=1)
        ends = np.broadcast_to(np.array(self.head + self.tail, np.int64), lacking.shape)
        added = np.concatenate([[0], np.cumsum(lacking.sum(axis=1))])
        return Sequences(np.insert(tokens, places[lacking], ends[lacking]), borders + added)

    def encode_chats(self, conversations: list[list[dict[str, Any]]]) -> Sequences:
        """Each conversation as the chat template writes it, with the assistant's turns as labels."""
        template, chats, masks = self._template, [], []
        try:
            for conversation in conversations:
                chats.append(template.render(conversation))
        except Unclear as error:
            raise BadChat(len(chats), str(error)) from None
        encodings = template.tokenize(chats)
        try:
            for chat, encoding in zip(chats, encodings, strict=True):
                masks.append(template.mask(chat, encoding))
        except Unclear as error:
            raise BadChat(len(masks), str(error)) from None
        tokens, borders, _ = _joined([encoding.ids for encoding in encodings])
        return Sequences(tokens, borders, np.concatenate([np.zeros(0, bool), *masks]))

    def describe(self) -> dict[str, Any]:
        """JSON for a pack's metadata."""
        template = self._side.tokenizer.chat_template if isinstance(self._side, TransformersSide) else None
        chats = {"chat_template": hashlib.sha256(repr(template).encode()).hexdigest()[:16]} if template else {}
        return {
            "name": self._name,
            "pad_id": self.pad_id,
            "fingerprint": fingerprint(self.tokenizer),
            "special_tokens": self._special_tokens,
            "language": self._side.language,
            "prefix": self._prefix,
            "head": self.head,
            "tail": self.tail,
            **chats,
        }

    @cached_property
    def _template(self) -> ChatTemplate:
        if not isinstance(self._side, TransformersSide) or not self._side.tokenizer.chat_template:
            raise ConfigError(
                f"The tokenizer {self._name} has no chat template. Give that of a chat model, "
                "or a transformers tokenizer whose chat_template you have set."
            )
        if self._special_tokens == "eos" or self._prefix:
            raise ConfigError("A chat template writes all of a conversation. Leave out special_tokens and the prefix.")
        return ChatTemplate(self._side.tokenizer)

    def _ends(self, stands_alone: bool) -> tuple[list[int], list[int]]:
        bos, eos = _special_id(self.tokenizer, "bos_id"), _special_id(self.tokenizer, "eos_id")
        if self._special_tokens == "none":
            return [], []
        if self._special_tokens == "eos":
            if eos < 0:
                raise ConfigError(
                    f"The tokenizer {self._name} has no EOS token. Give another, or other special_tokens."
                )
            return [], [eos]
        head, tail = self._side.own_ends()
        if self._special_tokens == "own" or tail:
            return head, tail
        if bos >= 0:
            head = [bos] if bos != eos or stands_alone else []
        return head, [eos] if eos >= 0 else []

    def _lacking(self, texts: list[str], bare: Sequences) -> Array:
        """[texts, head and tail]: False where a text has that token already, with at most white space beyond it."""
        lacking = np.ones((len(texts), len(self.head) + len(self.tail)), bool)
        spelt_out = np.flatnonzero(np.isin(bare.tokens, self.head + self.tail, kind="sort"))
        rows = np.unique(np.searchsorted(bare.borders, spelt_out, side="right") - 1).tolist()
        starts = self._side.bare([texts[row].lstrip()[:_EDGE] for row in rows])
        stops = self._side.bare([texts[row].rstrip()[-_EDGE:] for row in rows])
        split = len(self.head)
        for row, start, stop in zip(rows, starts, stops, strict=True):
            lacking[row, split - _overlap(self.head, start) : split + _overlap(stop, self.tail)] = False
        return lacking


def _opened(given: Any) -> tuple[str, Any]:
    """A name for messages, and an object with `text_to_ids`."""
    if isinstance(given, str | os.PathLike):
        return _last_part(os.fspath(given)), open_tokenizer(given)
    if is_from_transformers(given):
        return _last_part(given.name_or_path) or type(given).__name__, HuggingFaceTokenizer(given)
    if not hasattr(given, "text_to_ids"):
        raise ValueError(
            f"tokenizer must be a path, a name, a transformers tokenizer or an object with text_to_ids, "
            f"got {given!r:.80}"
        )
    return type(given).__name__, given


def _warn_of_unread_config(path: Path) -> None:
    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").is_file():
        warnings.warn(
            f"{path} is read without the tokenizer_config.json beside it, which names its EOS, its padding and its "
            "languages. Give their folder instead, or choose special_tokens.",
            stacklevel=1,
        )


def _last_part(path: str) -> str:
    return os.path.basename(path.rstrip("/"))


def _special_id(tokenizer: Any, name: str) -> int:
    """Negative if the tokenizer has no such token."""
    found = getattr(tokenizer, name, None)
    return -1 if found is None else int(found)


def _joined(rows: Sequence[Sequence[int]]) -> Sequences:
    borders = np.cumsum([0, *map(len, rows)], dtype=np.int64)
    return Sequences(np.fromiter(itertools.chain.from_iterable(rows), np.int64, borders[-1]), borders)


def _overlap(first: list[int], second: list[int]) -> int:
    """The most tokens that both end `first` and start `second`."""
    sizes = range(min(len(first), len(second)), 0, -1)
    return next((size for size in sizes if first[-size:] == second[:size]), 0)
