"""Subword tokenizers. A dataset takes any object with `text_to_ids`; these two need no NeMo."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sentencepiece

from tarred_datasets.errors import ConfigError
from tarred_datasets.storage.patterns import PathLike
from tarred_datasets.text.huggingface import HuggingFaceTokenizer, is_from_transformers, real_ids
from tarred_datasets.text.transformers_parser import TransformersParser


class TokenizerParser:
    """A tokenizer as a parser. NeMo's aggregate tokenizer is known, like ours, by its `tokenizers_dict`."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "text_to_ids"):
            raise ValueError(
                "tokenizer must have a text_to_ids method, as SentencePieceTokenizer has, or be a tokenizer from "
                f"transformers, got {tokenizer!r:.200}"
            )
        self._tokenizer = tokenizer
        self.is_aggregate = hasattr(tokenizer, "tokenizers_dict")
        self.pad_id: int = max(getattr(tokenizer, "pad_id", None) or 0, 0)

    def __call__(self, *text_and_lang: str) -> list[int]:
        ids: list[int] = self._tokenizer.text_to_ids(*text_and_lang)
        return ids


def parser_of(tokenizer: Any, special_tokens: bool = False) -> TokenizerParser | TransformersParser:
    """`special_tokens` are those that a tokenizer from transformers adds by itself. No other adds any."""
    if is_from_transformers(tokenizer):
        return TransformersParser(tokenizer, special_tokens)
    return TokenizerParser(tokenizer)


class SentencePieceTokenizer:
    """A SentencePiece model with the interface of NeMo's tokenizers. It does not need NeMo.

    Args:
        model_path: The `.model` file.
        special_tokens: Tokens that are matched whole in the text. Those that the model lacks get IDs after its own.
            Give a list, or a mapping such as `{"bos_token": "<s>"}`, which also sets `bos_id`.
        legacy: It must be True if `special_tokens` are given, as in NeMo, and changes nothing else.

    Attributes:
        vocab_size: The number of IDs, with those of added special tokens.
        bos_id: The ID that starts a text, or -1 if there is none.
        eos_id: The ID that ends a text, or -1.
        pad_id: The ID of padding, or -1.
        unk_id: The ID of unknown pieces.

    Raises:
        ConfigError: If the file is missing or is not a SentencePiece model.

    Example:
        ```python
        tokenizer = td.SentencePieceTokenizer("tokenizer.model")
        assert tokenizer.ids_to_text(tokenizer.text_to_ids("a small dog")) == "a small dog"
        ```
    """

    def __init__(
        self,
        model_path: PathLike,
        special_tokens: Mapping[str, str] | Iterable[str] | None = None,
        legacy: bool = False,
    ) -> None:
        if special_tokens and not legacy:
            raise ValueError("special_tokens need legacy=True; otherwise give them when the model is trained")
        try:
            self._model = sentencepiece.SentencePieceProcessor(model_file=os.fspath(model_path))
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"{model_path} is no SentencePiece model: {error}. Give its .model file.") from None
        self.vocab_size: int = self._model.get_piece_size()
        self.bos_id: int = self._model.bos_id()
        self.eos_id: int = self._model.eos_id()
        self.pad_id: int = self._model.pad_id()
        self.unk_id: int = self._model.unk_id()
        self._special: dict[str, int] = {}
        roles = special_tokens if isinstance(special_tokens, Mapping) else {}
        for token in dict.fromkeys(roles.values() or special_tokens or ()):
            self._special[token] = self._model.piece_to_id(token)
            if self._special[token] == self.unk_id:
                self._special[token], self.vocab_size = self.vocab_size, self.vocab_size + 1
        for role, token in roles.items():
            setattr(self, role.removesuffix("_token") + "_id", self._special[token])

    def text_to_ids(self, text: str) -> list[int]:
        """The IDs of a text, with no BOS or EOS added.

        Args:
            text: The text.
        """
        ids: list[int] = []
        while self._special and (found := [(text.index(token), token) for token in self._special if token in text]):
            at, token = min(found, key=lambda match: match[0])
            between = self._model.encode(text[:at])
            if ids and between[:1] == [self._model.piece_to_id("▁")]:  # NeMo drops a bare word mark here.
                del between[0]
            ids += [*between, self._special[token]]
            text = text[at + len(token) :]
        ids += self._model.encode(text)
        return ids

    def _encode_many(self, texts: Sequence[str], threads: int) -> list[list[int]]:
        return (
            list(map(self.text_to_ids, texts))
            if self._special
            else self._model.encode(list(texts), num_threads=threads)
        )

    def _pieces(self) -> list[str]:
        return [*self._model.id_to_piece(list(range(self._model.get_piece_size()))), *self._special]

    def ids_to_text(self, ids: Iterable[int]) -> str:
        """The text of some IDs. Any `special_tokens` are written out, with spaces around them.

        Args:
            ids: Token IDs, as a list, an array or a tensor with one axis. Negative ones, such as the -100 that pads
                labels, are passed over.
        """
        names = {index: token for token, index in self._special.items()}
        runs = itertools.groupby(real_ids(ids), names.__contains__)
        return " ".join(
            " ".join(names[i] for i in run) if special else self._model.decode(list(run)) for special, run in runs
        )


class AggregateTokenizer:
    """One tokenizer for each language, joined into one vocabulary as in NeMo.

    A language's IDs follow the vocabularies before it: if the first tokenizer has 1000 IDs, ID 5 of the second becomes
    1005. In a dataset, each line's `lang` picks the tokenizer. A line's `text` may also be a list of spans, each of the
    form `{"str": "bonjour", "lang": "fr"}`.

    Args:
        tokenizers: The tokenizer of each language, in the order of their IDs. Each has `text_to_ids`, `ids_to_text` and
            `vocab_size`, or comes from transformers. One from transformers is copied, and adds no special tokens.

    Attributes:
        vocab_size: The number of IDs over all languages.
        tokenizers_dict: The tokenizer of each language.
        token_id_offset: The first ID of each language.

    Example:
        ```python
        english, french = td.SentencePieceTokenizer("en.model"), td.SentencePieceTokenizer("fr.model")
        tokenizer = td.AggregateTokenizer({"en": english, "fr": french})
        assert min(tokenizer.text_to_ids("bonjour", "fr")) >= english.vocab_size
        ```
    """

    def __init__(self, tokenizers: Mapping[str, Any]) -> None:
        self.tokenizers_dict: dict[str, Any] = {
            lang: HuggingFaceTokenizer(part) if is_from_transformers(part) else part
            for lang, part in tokenizers.items()
        }
        if not self.tokenizers_dict:
            raise ValueError("tokenizers must map at least one language to its tokenizer")
        sizes = (getattr(part, "vocab_size", None) or len(part.vocab) for part in self.tokenizers_dict.values())
        *offsets, self.vocab_size = itertools.accumulate(sizes, initial=0)
        self.token_id_offset: dict[str, int] = dict(zip(self.tokenizers_dict, offsets, strict=True))

    @property
    def langs(self) -> list[str]:
        """The languages, in the order of their IDs."""
        return list(self.tokenizers_dict)

    def text_to_ids(self, text: str, lang: str) -> list[int]:
        """The IDs of a text in the joint vocabulary.

        Args:
            text: The text.
            lang: Its language, which must be one of `langs`.
        """
        if lang not in self.tokenizers_dict:
            raise ValueError(f"lang must be one of {self.langs}, got {lang!r}")
        offset = self.token_id_offset[lang]
        return [offset + index for index in self.tokenizers_dict[lang].text_to_ids(text)]

    def ids_to_text(self, ids: Iterable[int]) -> str:
        """The text of some IDs, with a space wherever the language changes.

        Args:
            ids: Token IDs, as a list, an array or a tensor with one axis. Negative ones, such as the -100 that pads
                labels, are passed over.
        """

        def language(index: int) -> str:
            return next(lang for lang, offset in reversed(self.token_id_offset.items()) if index >= offset)

        return " ".join(
            self.tokenizers_dict[lang].ids_to_text([index - self.token_id_offset[lang] for index in run])
            for lang, run in itertools.groupby(real_ids(ids), language)
        )
