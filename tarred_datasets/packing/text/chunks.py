"""Entries to chunks of tokens. The tokenizer works on one chunk while the next is read and the last is written."""

import itertools
from collections import Counter, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.packing.text.entries import Content, Entry, ReadyIds, by_weight
from tarred_datasets.packing.text.survey import Passage, entries_of
from tarred_datasets.storage.threads import thread_pool
from tarred_datasets.text.encoding import BadChat, Encoder, Sequences

CHUNK_TOKENS = 1 << 20


class TokenChunk(NamedTuple):
    """The kept rows of so many `entries`, with their sides in turn. `faults` are by a row's place among all those."""

    sequences: Sequences
    ids: list[str | int | None]
    entries: int
    dropped: Counter[str]
    faults: dict[int, str]


@dataclass(frozen=True)
class ChunkMaker:
    """A side without an encoder has only ready token IDs. Lengths count the special tokens."""

    encoders: Sequence[Encoder | None]
    max_tokens: int | None
    max_ratio: float | None
    keep_all: bool
    adds_tokens: bool = False  # Whether special tokens or a prefix were asked for by name.

    def chunks(self, sides: Sequence[Sequence[Passage]], weight: int) -> Generator[TokenChunk, None, None]:
        with thread_pool(1) as pool:  # Only one, since a user's tokenizer may not bear more.
            pending: deque[Future[TokenChunk]] = deque()
            for block in blocks_of(sides, weight):
                pending.append(pool.submit(self.chunk, block))
                if len(pending) > 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def chunk(self, block: Sequence[Sequence[Entry]]) -> TokenChunk:
        """`block` has the entries of each side."""
        count = len(block[0])
        faults: dict[int, str] = {}
        pairs = zip(block, self.encoders, strict=True)
        sides, empty = zip(
            *(self._side([entry[0] for entry in own], encoder, faults) for own, encoder in pairs), strict=True
        )
        kept, dropped = self._kept(np.stack([np.diff(side.borders) for side in sides]), np.any(empty, axis=0))
        in_turn = (kept[:, None] + count * np.arange(len(sides))).ravel()
        ids = [block[0][row][2] for row in kept.tolist()]
        return TokenChunk(_taken(_concatenated(sides), in_turn), ids, count, dropped, faults)

    def _kept(self, lengths: Array, empty: Array) -> tuple[Array, Counter[str]]:
        longest, shortest = lengths.max(axis=0), lengths.min(axis=0)
        reasons = {} if self.keep_all else {"empty": empty}
        if self.max_tokens:
            reasons["max_tokens"] = longest > self.max_tokens
        if self.max_ratio:
            reasons["max_ratio"] = longest > self.max_ratio * shortest
        kept, dropped = np.ones(len(empty), bool), Counter[str]()
        for reason, applies in reasons.items():
            dropped[reason] = int(np.count_nonzero(kept & applies))
            kept &= ~applies
        return np.flatnonzero(kept), +dropped

    def _side(
        self, contents: list[Content], encoder: Encoder | None, faults: dict[int, str]
    ) -> tuple[Sequences, Array]:
        """The sequence of each content, and whether that has no token of its own."""
        kinds: dict[str, list[int]] = {"text": [], "blank": [], "chat": [], "ids": []}
        for row, content in enumerate(contents):
            if isinstance(content, str):
                kinds["text" if self.keep_all or (content and not content.isspace()) else "blank"].append(row)
            else:
                kinds["chat" if isinstance(content, list) else "ids"].append(row)
        parts, added = [], np.zeros(len(contents), np.int64)
        for kind, rows in kinds.items():
            own: list[Any] = [contents[row] for row in rows]
            if kind == "blank" or not rows:
                parts.append(_nothing(len(rows)))
            elif kind == "ids" or encoder is None:
                parts.append(self._ready(own))
            elif kind == "chat":
                parts.append(_chats(encoder, dict(zip(rows, own, strict=True)), faults))
            else:
                parts.append(encoder.encode(own))
                added[rows] = len(encoder.head) + len(encoder.tail)
        sequences = _taken(_concatenated(parts), np.argsort([*itertools.chain(*kinds.values())], kind="stable"))
        return sequences, np.diff(sequences.borders) <= added

    def _ready(self, rows: list[ReadyIds]) -> Sequences:
        tokens = np.concatenate([row.tokens for row in rows], dtype=np.int64, casting="unsafe")
        if self.adds_tokens and len(tokens):
            raise ConfigError("Ready token IDs are stored as they are. Leave out special_tokens, languages and prefix.")
        mask = None
        if any(row.mask is not None for row in rows):
            mask = np.concatenate([np.ones(len(row.tokens), bool) if row.mask is None else row.mask for row in rows])
        return Sequences(tokens, np.cumsum([0, *(len(row.tokens) for row in rows)]), mask)


def blocks_of(sides: Sequence[Sequence[Passage]], weight: int) -> Iterator[list[list[Entry]]]:
    """The entries of each side, in blocks in which the first side has that weight."""
    first, *others = map(entries_of, sides)
    for block in by_weight(first, weight):
        yield [block, *(list(itertools.islice(other, len(block))) for other in others)]
    for other in others:
        next(other, None)  # Its last passage checks its count, and keeps its place.


def nothing_left(total: int, dropped: Mapping[str, int]) -> ManifestError:
    return ManifestError(f"None of the {total} lines is left (left out: {dict(dropped)}). Check the files and fields.")


def _chats(encoder: Encoder, conversations: dict[int, Any], faults: dict[int, str]) -> Sequences:
    """With a bad one among them, each is tried alone, so that all are found."""
    try:
        return encoder.encode_chats(list(conversations.values()))
    except BadChat as error:
        if len(conversations) > 1:
            return _concatenated([_chats(encoder, {row: own}, faults) for row, own in conversations.items()])
        faults[next(iter(conversations))] = error.reason
        return _nothing(1)


def _nothing(count: int) -> Sequences:
    return Sequences(np.zeros(0, np.int64), np.zeros(count + 1, np.int64), None)


def _concatenated(parts: Sequence[Sequences]) -> Sequences:
    parts = [part for part in parts if len(part.borders) > 1]
    if len(parts) == 1:
        return parts[0]
    borders = np.concatenate([[0], np.cumsum(np.concatenate([np.diff(part.borders) for part in parts]))])
    mask = None
    if any(part.mask is not None for part in parts):
        mask = np.concatenate([np.ones(len(part.tokens), bool) if part.mask is None else part.mask for part in parts])
    return Sequences(np.concatenate([part.tokens for part in parts]), borders, mask)


def _taken(sequences: Sequences, rows: Array) -> Sequences:
    if np.array_equal(rows, np.arange(len(sequences.borders) - 1)):
        return sequences
    lengths = np.diff(sequences.borders)[rows]
    borders = np.concatenate([[0], np.cumsum(lengths)])
    places = np.repeat(sequences.borders[rows] - borders[:-1], lengths) + np.arange(borders[-1])
    return Sequences(sequences.tokens[places], borders, None if sequences.mask is None else sequences.mask[places])
