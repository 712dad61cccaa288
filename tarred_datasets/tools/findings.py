"""What `verify` finds, kept on disk, since every line may have something."""

import enum
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from tarred_datasets.packing.scratch import Scratch


class Finding(NamedTuple):
    """`line` is an index into the manifest's lines, or -1 for a finding about a shard or a member."""

    kind: str
    message: str
    line: int = -1
    shard: str | None = None
    member: str | None = None


class LinePlaces(Protocol):
    """The lines that findings are about."""

    def __len__(self) -> int: ...

    def place(self, line: int) -> str: ...

    def origin(self, line: int) -> tuple[str, int]:
        """The line's file, and its number there."""


class Heading(enum.IntEnum):
    """Findings are listed in this order."""

    LINES = enum.auto()
    SHARDS = enum.auto()
    FOLDER = enum.auto()
    DUPLICATES = enum.auto()
    MIXED = enum.auto()


class FindingTable:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._table = scratch.table(
            "heading INTEGER, shard INTEGER, place INTEGER, line INTEGER, kind TEXT, whole BLOB"
        )

    def add(self, found: Iterable[Finding], heading: Heading, shard: int = 0, place: int = 0) -> None:
        """Within a heading they are listed by `shard`, then by `place`, and then as they came."""
        for own in found:
            row = int(heading), shard, place, own.line, own.kind, pickle.dumps(tuple(own))
            self._scratch.execute(f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?, ?)", row)

    def __iter__(self) -> Iterator[Finding]:
        return (Finding(*pickle.loads(own)) for own in self._in_order("whole"))

    def counts(self) -> Counter[str]:
        return Counter(self._in_order("kind"))

    def bad_lines(self) -> Iterator[int]:
        """In order, the lines with a finding other than a rate or channel count, which loading evens out."""
        query = f"SELECT DISTINCT line FROM {self._table} WHERE line >= 0 AND heading != ? ORDER BY line"
        return self._scratch.column(query, int(Heading.MIXED))

    def _in_order(self, column: str) -> Iterator[Any]:
        return self._scratch.column(f"SELECT {column} FROM {self._table} ORDER BY heading, shard, place, rowid")
