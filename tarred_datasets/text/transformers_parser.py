"""A tokenizer from transformers as a parser of transcripts."""

import warnings
from collections.abc import Mapping
from typing import Any

from tarred_datasets.text.huggingface import is_ctc
from tarred_datasets.text.line_languages import ends_by_line


class TransformersParser:
    """Gives what `tokenizer.encode` would, if the tokenizer were set to each line's language and task.

    `columns` are the fields that it reads, and `settings` is JSON for what else the special tokens depend on. The
    tokenizer is not copied, since a Mix may have hundreds of datasets, and it is never changed.
    """

    def __init__(self, tokenizer: Any, special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = special_tokens
        self._ends = ends_by_line(tokenizer) if special_tokens else None
        self._watches_unknowns = is_ctc(tokenizer)
        self.columns: tuple[str, ...] = self._ends.columns if self._ends else ()
        self.settings = [special_tokens, self._ends and self._ends.settings]
        self.pad_id: int = tokenizer.pad_token_id or 0

    def __call__(self, text: str, line: Mapping[str, Any]) -> list[int]:
        before, after = self._ends(line) if self._ends else ([], [])
        adds_its_own = self._special_tokens and not self._ends
        ids = self._tokenizer.encode(text, add_special_tokens=adds_its_own, verbose=False)
        if self._watches_unknowns and self._tokenizer.unk_token_id in ids:
            self._warn_of_unknowns(text)
        return [*before, *ids, *after]

    def _warn_of_unknowns(self, text: str) -> None:
        """Lower-case transcripts would otherwise train wav2vec2, whose letters are capitals, to say nothing else."""
        if unknown := sorted(set(self._tokenizer.tokenize(text)) - self._tokenizer.get_vocab().keys()):
            self._watches_unknowns = False
            warnings.warn(
                f"The tokenizer lacks {', '.join(map(repr, unknown))} of {text!r:.100}, and gives "
                f"{self._tokenizer.unk_token} for such characters. Normalise the transcripts. If it has only capitals, "
                "load it with do_lower_case=True.",
                stacklevel=1,
            )
