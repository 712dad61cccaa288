"""A line's transcript, its language and its tokens."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.text_files import read_text
from tarred_datasets.text.transformers_parser import TransformersParser

Parser = Callable[..., list[int] | None]


class Transcripts(NamedTuple):
    """Which fields hold them. `default_lang` is for the lines that name no language."""

    text_field: str = "text"
    lang_field: str = "lang"
    default_lang: str | None = None

    @property
    def text_columns(self) -> tuple[str, ...]:
        """Where a transcript is looked for, in this order."""
        return self.text_field, "text_filepath", "normalized_text"

    @property
    def columns(self) -> tuple[str, ...]:
        """All that the tokens depend on."""
        return *self.text_columns, "token_labels", self.lang_field

    def columns_for(self, parser: object) -> tuple[str, ...]:
        """With those in which the parser finds a line's language and task."""
        return *self.columns, *(parser.columns if isinstance(parser, TransformersParser) else ())

    def text(self, line: Line, default: str | None = "") -> Any:
        """A string, or a list of spans with their languages."""
        text = line.get(self.text_field)
        if text is None and (path := line.get("text_filepath")) is not None:
            text = _from_file(line, str(path))
        if text is None:
            text = line.get("normalized_text")
        if text is None:
            return default
        return text if isinstance(text, (str, list)) else str(text)

    def lang(self, line: Line) -> Any:
        return line.get(self.lang_field) or self.default_lang

    def tokens(self, line: Line, parse: Callable[..., Any], aggregate: bool) -> Any:
        """The line's `token_labels`, or else its transcript through `parse`. An `aggregate` one takes languages."""
        if (ready := line.get("token_labels")) is not None:
            if not isinstance(ready, list) or not all(isinstance(i, int | float) and i % 1 == 0 for i in ready):
                raise ManifestError(f"{line.place}: token_labels must be a list of whole numbers.")
            return ready
        text = self.text(line)
        if isinstance(parse, TransformersParser):  # No text still has special tokens, which are the label of silence.
            parse, text = partial(parse, line=line), text or ""
        elif not text:
            return []
        try:
            if aggregate:
                return _by_language(text if isinstance(text, list) else [{"str": text, "lang": self.lang(line)}], parse)
            if isinstance(text, list):
                raise ValueError("a list of spans needs an aggregate tokenizer")
            if (ids := parse(text)) is None:
                raise ValueError("the parser returned None")
        except ValueError as error:
            raise ManifestError(
                f"{line.place}: cannot tokenize the text: {error}. Correct or remove the line."
            ) from error
        return ids


def is_aggregate(parser: object) -> bool:
    return bool(getattr(parser, "is_aggregate", False))


def _from_file(line: Line, path: str) -> str:
    try:
        text = read_text(path if os.path.exists(path) else line.lines.beside(line.number, path))
    except ManifestError as error:
        raise ManifestError(f"{line.place}: its text_filepath {error}") from None
    return text.replace("\r", "").replace("\n", "")


def _by_language(spans: list[Any], parse: Callable[..., Any]) -> list[int]:
    if not all(isinstance(span, dict) and span.get("lang") and "str" in span for span in spans):
        raise ValueError("an aggregate tokenizer needs 'lang' on the line, or 'str' and 'lang' in each span")
    return [index for span in spans for index in parse(span["str"], span["lang"])]
