"""A tokenizer as it is set up for one side of the data: the sources or the targets, in one language."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError
from tarred_datasets.text.any_tokenizer import encode_many
from tarred_datasets.text.huggingface import HuggingFaceTokenizer, language_codes, own_ends, plain_backend


class PlainSide:
    """Of a tokenizer with `text_to_ids`, which adds no tokens of its own. An aggregate one takes a language."""

    def __init__(self, tokenizer: Any, language: str | None, threads: int) -> None:
        _check_language(language, getattr(tokenizer, "tokenizers_dict", ()))
        self.language = language
        self._tokenizer, self._threads = tokenizer, threads

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        if self.language is None:
            return encode_many(self._tokenizer, texts, self._threads)
        return [self._tokenizer.text_to_ids(text, self.language) for text in texts]

    def own_ends(self) -> tuple[list[int], list[int]]:
        return [], []


class TransformersSide:
    """Of a transformers tokenizer. A multilingual one needs a language, unless its own tokens are not wanted."""

    def __init__(self, wrapped: HuggingFaceTokenizer, language: str | None, is_target: bool, adds_own: bool) -> None:
        self.tokenizer = wrapped._tokenizer
        self.language = language
        self._argument = "text_target" if is_target else "text"
        codes = language_codes(self.tokenizer)
        if codes and not adds_own:
            if language is not None:
                raise ConfigError(f'The code of {language!r} is a special token. Give special_tokens="own" with it.')
            self._argument = "text"  # Both sides have the same pieces, and a target cannot be had without a language.
            return
        _check_language(language, codes)
        if codes:
            self.tokenizer = copy.deepcopy(self.tokenizer)
            self.tokenizer.src_lang = self.tokenizer.tgt_lang = language

    def bare(self, texts: Sequence[str]) -> list[list[int]]:
        """Without special tokens, but for those that a text spells out."""
        if not self.tokenizer.is_fast:
            return self._call(texts)
        encodings = plain_backend(self.tokenizer).encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def own_ends(self) -> tuple[list[int], list[int]]:
        return own_ends(self.tokenizer, self._argument)

    def _call(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self.tokenizer(**{self._argument: list(texts)}, **options)["input_ids"])


def chosen_language(tokenizer: Any, is_target: bool) -> str | None:
    """The language that a transformers tokenizer has been given. Its default source language is not a choice."""
    if not language_codes(tokenizer) or tokenizer.tgt_lang in (None, tokenizer.src_lang):
        return None
    return str(tokenizer.tgt_lang if is_target else tokenizer.src_lang).strip("_")


def _check_language(language: str | None, codes: Collection[str]) -> None:
    if codes and language is None:
        raise ConfigError(
            "The tokenizer is multilingual, and has to know each side's language. "
            f"Give src_lang and tgt_lang, as codes like {min(codes)!r}. For pack_text, set two different ones on a "
            'transformers tokenizer, or give special_tokens="eos".'
        )
    if codes and language not in codes:
        raise ConfigError(
            f"The tokenizer has no language {language!r}; its codes are like {min(codes)!r}. "
            f"{arguments.nearest(language, codes)}"
        )
    if not codes and language is not None:
        raise ConfigError(
            f"The tokenizer has no language codes, so {language!r} would change nothing. Leave out src_lang and "
            'tgt_lang. If the model reads its task from the text, give src_prefix, such as ">>fr<< ".'
        )
