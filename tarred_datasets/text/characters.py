"""Character parsers: a token's ID is its position in `labels`."""

import string
from collections.abc import Iterable
from typing import Any

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.engine.deferred import Array, Concatenated
from tarred_datasets.text.normalise import Normaliser, Warn, unheard

_SYMBOLS = {"en": {"+": "plus", "&": "and", "%": "percent"}, "ru": {"+": "плюс"}}
_LATIN = 256
_DEPENDS = 255  # In place of an ID: the text needs the whole parser.


class CharParser:
    """Call it with a transcript to get its IDs, or None if it cannot be normalised."""

    def __init__(self, labels: Iterable[str] | None, name: str, unk_id: int, blank_id: int, do_normalize: bool) -> None:
        self.labels = list(string.printable if labels is None else labels)
        if not self.labels or not all(isinstance(label, str) for label in self.labels):
            raise ValueError(
                f"labels must be a list of strings, with YAML's digits and 'y' quoted, got {self.labels!r}"
            )
        self.name = arguments.one_of("parser", name, ("base", *_SYMBOLS))
        self._unk_id, self._blank_id, self._do_normalize = unk_id, blank_id, do_normalize
        self._normaliser = Normaliser(self.labels, _SYMBOLS[name]) if name in _SYMBOLS else None
        self._ids = {label: index for index, label in enumerate(self.labels)}
        self._words = {label for label in self.labels if len(label) > 1}
        characters = {ord(label): index for label, index in self._ids.items() if len(label) == 1}
        # The last entry stands for every code point above the labels'.
        self._table = np.full(max([_LATIN, *characters]) + 2, unk_id, np.int64)
        self._table[list(characters)] = list(characters.values())
        self._plain = bytes(code for code in range(128) if self._table[code] != blank_id)
        self._lone_ids = bytes(map(self._lone_id, range(256)))
        self._space = self._lone_ids[ord(" ")]
        self._two_spaces = bytes([self._space] * 2)

    def __call__(self, text: str) -> list[int] | None:
        try:
            ids: list[int] = self.encode(text, unheard)[0].tolist()
        except ValueError:
            return None
        return ids

    def encode(self, text: str, warn: Warn) -> tuple[Array, bool]:
        """Return the IDs, and whether any were removed."""
        if lone := self._plain_ids(text):
            return np.frombuffer(lone, np.uint8).astype(np.int64), False
        text = self._normalise(text, warn)
        if self._words and not self._words.isdisjoint(text.split(" ")):
            ids = np.array([self._ids.get(piece, self._unk_id) for piece in self._pieces(text)], np.int64)
        elif text.isascii() and not (data := text.encode()).translate(None, self._plain):
            return self._table.take(np.frombuffer(data, np.uint8)), False
        else:
            ids = self._table.take(np.frombuffer(text.encode("utf-32-le"), "<u4"), mode="clip")
        kept = ids[ids != self._blank_id]
        return kept, len(kept) < len(ids)

    def encode_plain(self, texts: list[Any]) -> Concatenated | None:
        """The IDs of all, if each is a text of only letters and single spaces."""
        if set(map(type, texts)) != {str} or not self._plain_ids(" ".join(texts)):
            return None
        ids = np.frombuffer("".join(texts).encode().translate(self._lone_ids), np.uint8)
        return Concatenated(ids.astype(np.int64), list(map(len, texts)))

    def vanishing(self, text: str) -> set[str]:
        """The characters of `text` that give no token because they are not labels."""
        if self._unk_id != self._blank_id:
            return set()
        try:
            return set(self._pieces(self._normalise(text, unheard))) - self._ids.keys()
        except ValueError:
            return set()

    def advice(self, lost: set[str]) -> str:
        if self._do_normalize and self._normaliser and not "".join(self.labels).isascii():
            return f'The {self.name!r} parser turns all text into ASCII, as NeMo\'s does; parser="base" does not.'
        if not self._do_normalize and any(character.lower() in self._ids for character in lost):
            return "Turn on normalize (normalize_transcripts in a config) to lower-case them, or add them to labels."
        return "Add them to labels, or set unk_index."

    def _plain_ids(self, text: str) -> bytes:
        """Nothing if the text needs the whole parser."""
        lone, space = text.encode("ascii", "replace").translate(self._lone_ids), self._space
        if not lone or _DEPENDS in lone or lone[0] == space or lone[-1] == space or self._two_spaces in lone:
            return b""
        return lone

    def _lone_id(self, code: int) -> int:
        """The ID of a letter, an apostrophe or a single space between words, which nothing around it changes."""
        character = chr(code)
        if self._words or character not in string.ascii_letters + " '":
            return _DEPENDS
        normalised = self._normalise(f"a{character}a", unheard)[1:-1]
        index = self._ids.get(normalised, _DEPENDS)
        return index if index != self._blank_id and index < _DEPENDS else _DEPENDS

    def _normalise(self, text: str, warn: Warn) -> str:
        if not self._do_normalize:
            return text
        return self._normaliser(text, warn) if self._normaliser else text.strip().lower()

    def _pieces(self, text: str) -> list[str]:
        pieces: list[str] = []
        for word in text.split(" "):
            pieces += [" ", word] if word in self._words else [" ", *word]
        return pieces[1:]
