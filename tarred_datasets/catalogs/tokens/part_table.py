"""The cached table of the parts of a tar, or of some loose files. A part is a member or a file that holds tokens."""

import json
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.tokens.omissions import Omissions
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.blocks import as_numpy

VERSION = 4
"""It is in the key of the cached tables, and goes up when they or the tokens that a file gives change."""

DTYPES = [np.dtype(f"{order}{kind}{size}") for size in (1, 2, 4, 8) for kind in "ui" for order in "<>"]
NONE = -1


class PartKind(IntEnum):
    ARRAY = 0
    PACKED = 1
    MEGATRON = 2
    DECODED = 3


class PartFacts(NamedTuple):
    """`file` counts within the table, and the member lies at `start` in it. `checksum` is of some of the content.

    The tokens lie in one piece at `offset` in the member, as `DTYPES[dtype]`, unless that is NONE. `width` is that of
    a matrix's rows, or 0. The member and those that describe it lie between the bytes `low` and `high`. `source` is
    that of a decoded part's shortcut, or NONE.
    """

    file: int
    start: int
    size: int
    crc: int
    low: int
    high: int
    kind: int
    tokens: int
    checksum: int
    offset: int = NONE
    dtype: int = 0
    width: int = 0
    masked: int = False
    has_ids: int = False
    source: int = NONE


class PartEntry(NamedTuple):
    """`lengths` are the documents', if indexing has shown them. `places` are those of its shortcut.

    `sidecars` has the name, start, size and CRC-32 of each member that describes it, by role.
    """

    name: str
    facts: PartFacts
    lengths: Ints | None = None
    places: list[int] | None = None
    sidecars: dict[str, Any] | None = None


class FileEntry(NamedTuple):
    """`content` is the note from which `content_of` makes the file that the parts lie in."""

    parts: list[PartEntry]
    content: list[int] | None
    omissions: Omissions


def table_of(files: Sequence[FileEntry]) -> pa.Table:
    parts = [part for file in files for part in file.parts]
    omissions = Omissions()
    for file in files:
        omissions.extend(file.omissions)
    contents = {number: file.content for number, file in enumerate(files) if file.content}
    facts = np.array([part.facts for part in parts], np.int64).reshape(-1)
    columns = {
        "name": pa.array([part.name for part in parts], pa.large_string()),
        "facts": pa.FixedSizeListArray.from_arrays(facts, len(PartFacts._fields)),
        "lengths": pa.array([part.lengths for part in parts], pa.large_list(pa.int64())),
        "places": pa.array([part.places for part in parts], pa.large_list(pa.int64())),
        "sidecars": pa.array([json.dumps(part.sidecars or {}) for part in parts], pa.large_string()),
    }
    return pa.table(columns, metadata={"notes": json.dumps({"contents": contents, "omissions": omissions})})


class PartTable:
    """`column.tokens` and the like have each part's fact. `borders` has the tokens before each part, then the total."""

    def __init__(self, table: pa.Table) -> None:
        notes = json.loads(table.schema.metadata[b"notes"])
        self.omissions = Omissions(notes["omissions"])
        self.contents: dict[int, list[int]] = {int(number): note for number, note in notes["contents"].items()}
        self._names, facts, lengths, places, self._sidecars = map(_one_chunk, table.columns)
        self._facts = as_numpy(facts.values).reshape(-1, len(PartFacts._fields))
        self.column: Any = PartFacts(*self._facts.T)
        self.borders = np.concatenate([[0], np.cumsum(self.column.tokens)])
        self._lengths, self._length_starts = _flattened(lengths)
        self._places, self._place_starts = _flattened(places)

    def facts(self, part: int) -> PartFacts:
        return PartFacts._make(self._facts[part].tolist())

    def name(self, part: int) -> str:
        return str(self._names[part].as_py())

    def sidecars(self, part: int) -> dict[str, Any]:
        return dict(json.loads(self._sidecars[part].as_py()))

    def lengths_of(self, part: int) -> Ints:
        return self._lengths[self._length_starts[part] : self._length_starts[part + 1]]

    def places_of(self, part: int) -> Ints:
        return self._places[self._place_starts[part] : self._place_starts[part + 1]]

    def sole_places(self, first: int, stop: int) -> Ints:
        """Of each of these parts, the place of its shortcut if it has just one, or else NONE."""
        starts = self._place_starts[first : stop + 1]
        places, has_one = np.full(stop - first, NONE), np.diff(starts) == 1
        places[has_one] = self._places[starts[:-1][has_one]]
        return places

    def lengths(self, first: int, stop: int) -> Ints | None:
        """Those of these parts' documents, if all are known."""
        starts = self._length_starts[first : stop + 1]
        return self._lengths[starts[0] : starts[-1]] if (starts[1:] > starts[:-1]).all() else None


def _flattened(lists: pa.Array) -> tuple[Ints, Ints]:
    """The values, and where each list starts among them."""
    return as_numpy(lists.values), as_numpy(lists.offsets) if len(lists) else np.zeros(1, np.int64)


def _one_chunk(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
