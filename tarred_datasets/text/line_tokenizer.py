"""Any tokenizer as a function from a manifest line to token IDs."""

from typing import Any

import numpy as np

from tarred_datasets.engine.deferred import Array
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ConfigError
from tarred_datasets.text.huggingface import is_from_transformers
from tarred_datasets.text.tokenizers import parser_of
from tarred_datasets.text.transcripts import Transcripts, is_aggregate


class LineTokenizer:
    """One with `text_to_ids`, or one from transformers, is given the transcript. A function is given the line.

    `columns` are those that the tokens depend on, or none if that cannot be told.
    """

    def __init__(self, tokenizer: Any, transcripts: Transcripts) -> None:
        self._tokenizer = tokenizer
        self._transcripts = transcripts
        is_tokenizer = hasattr(tokenizer, "text_to_ids") or is_from_transformers(tokenizer)
        if not is_tokenizer and is_from_transformers(getattr(tokenizer, "tokenizer", None)):
            raise ValueError(f"tokenizer is a {type(tokenizer).__name__}. Give its .tokenizer instead.")
        if not (is_tokenizer or callable(tokenizer)):
            raise ValueError(
                "tokenizer must have text_to_ids, come from transformers, or be a function of the line, "
                f"got {tokenizer!r}"
            )
        self.parser = parser_of(tokenizer, special_tokens=True) if is_tokenizer else None
        self.columns = transcripts.columns_for(self.parser) if self.parser else ()
        self.pad_id = self.parser.pad_id if self.parser else getattr(tokenizer, "pad_token_id", None) or 0

    def __call__(self, line: Line) -> Array:
        if self.parser is None:
            return _checked(self._tokenizer(line), line)
        return np.array(self._transcripts.tokens(line, self.parser, is_aggregate(self.parser)), np.int64)


def _checked(ids: Any, line: Line) -> Array:
    array = np.asarray(ids)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ConfigError(f"The tokenizer gave {ids!r:.100} for {line.place}. Return a list of whole numbers.")
    return array.astype(np.int64, copy=False)
