"""Hugging Face tokenizers, with the interface that the datasets use."""

import copy
import os
from collections.abc import Iterable, Sequence
from typing import Any

from tarred_datasets.errors import ConfigError
from tarred_datasets.formats.text_files import read_text

_PROBE = "a 1"


class HuggingFaceTokenizer:
    """A Hugging Face tokenizer with the interface of NeMo's tokenizers. It needs the `hf` extra.

    It never runs code that comes with a model, and it adds no special tokens to a text.

    Args:
        name_or_path: A model's name on the Hub, a folder, a `tokenizer.json`, a cased WordPiece `vocab.txt`, or a
            tokenizer from transformers, which is copied.

    Attributes:
        vocab_size: The number of IDs, with those of added tokens.
        bos_id: The ID of the BOS token, or else of CLS, or -1 if there is neither.
        eos_id: The ID of the EOS token, or else of SEP, or -1.
        pad_id: The ID of padding, or -1.
        unk_id: The ID of unknown pieces, or -1.

    Raises:
        ConfigError: If transformers is not installed, or the tokenizer cannot be loaded.

    Example:
        ```python
        tokenizer = td.HuggingFaceTokenizer("gpt2")
        ids = [*tokenizer.text_to_ids("A small dog."), tokenizer.eos_id]
        ```
    """

    def __init__(self, name_or_path: Any) -> None:
        is_loaded = is_from_transformers(name_or_path)
        self._tokenizer = copy.deepcopy(name_or_path) if is_loaded else _load(os.fspath(name_or_path))
        self.vocab_size = len(self._tokenizer)
        self.bos_id, self.eos_id = self._id("bos", "cls"), self._id("eos", "sep")
        self.pad_id, self.unk_id = self._id("pad"), self._id("unk")

    def text_to_ids(self, text: str) -> list[int]:
        """The IDs of a text, with no BOS or EOS added.

        Args:
            text: The text.
        """
        return self._encode_many([text], 1)[0]

    def ids_to_text(self, ids: Iterable[int]) -> str:
        """The text of some IDs, without special tokens. A CTC tokenizer does not merge repeated IDs here.

        Args:
            ids: Token IDs, as a list, an array or a tensor with one axis. Negative ones, such as the -100 that pads
                labels, are passed over.
        """
        options = {"group_tokens": False} if is_ctc(self._tokenizer) else {}  # Or HELLO would come back as HELO.
        return str(self._tokenizer.decode(real_ids(ids), skip_special_tokens=True, **options))

    def _encode_many(self, texts: Sequence[str], threads: int) -> list[list[int]]:
        """The library chooses its own number of threads."""
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def _pieces(self) -> list[str]:
        return all_pieces(self._tokenizer)

    def _id(self, *roles: str) -> int:
        return next((i for role in roles if (i := getattr(self._tokenizer, f"{role}_token_id", None)) is not None), -1)


def real_ids(ids: Iterable[int]) -> list[int]:
    """Without padding such as -100 or -1, which no vocabulary has."""
    return [index for index in map(int, ids) if index >= 0]


def is_from_transformers(tokenizer: object) -> bool:
    return hasattr(tokenizer, "convert_tokens_to_ids") and not hasattr(tokenizer, "text_to_ids")


def is_ctc(tokenizer: object) -> bool:
    return hasattr(tokenizer, "word_delimiter_token_id")


def all_pieces(tokenizer: Any) -> list[str]:
    return list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))


def language_codes(tokenizer: Any) -> set[str]:
    """As `src_lang` takes them: some tokenizers write `en` as the token `__en__`."""
    if not hasattr(tokenizer, "set_src_lang_special_tokens"):
        return set()
    tokens = [*getattr(tokenizer, "lang_code_to_id", ()), *tokenizer.get_added_vocab()]
    return {token.strip("_") for token in tokens if not token.startswith("<")}


def own_ends(tokenizer: Any, argument: str) -> tuple[list[int], list[int]]:
    """The tokens that it puts before and after a text that it is given as "text" or as "text_target"."""
    whole, bare = (tokenizer(**{argument: _PROBE}, add_special_tokens=adds)["input_ids"] for adds in (True, False))
    start = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def plain_backend(tokenizer: Any) -> Any:
    """The `tokenizers` object of a fast tokenizer, set up as a call without options sets it up."""
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()  # A tokenizer.json may have been saved with either.
    backend.no_padding()
    backend.encode_special_tokens = tokenizer.split_special_tokens
    return backend


def _load(name: str) -> Any:
    try:
        import tokenizers
        import transformers
    except ImportError:
        raise ConfigError("Hugging Face tokenizers need transformers: install the 'hf' extra.") from None
    try:
        if not os.path.isfile(name):
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if name.endswith(".json"):
            return transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        # The library's own reader would take a BOM for a part of the first piece, which is usually [PAD].
        lines = read_text(name, error=ConfigError).removesuffix("\n").split("\n")
        vocabulary = {line.rstrip(): index for index, line in enumerate(lines)}
        pieces = tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(vocabulary, lowercase=False).to_str())
        roles = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk")}
        return transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, **roles)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise ConfigError(f"{name!r} gives no Hugging Face tokenizer: {error}") from None
