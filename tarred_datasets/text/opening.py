"""A tokenizer from the path or name that a user gives."""

import os

from tarred_datasets.storage.patterns import PathLike
from tarred_datasets.text.huggingface import HuggingFaceTokenizer
from tarred_datasets.text.tokenizers import SentencePieceTokenizer


def open_tokenizer(given: PathLike) -> SentencePieceTokenizer | HuggingFaceTokenizer:
    return SentencePieceTokenizer(given) if os.fspath(given).endswith(".model") else HuggingFaceTokenizer(given)
