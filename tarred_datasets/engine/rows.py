"""A catalog as a dataset sees it: the rows of all shards, numbered one after another."""

import bisect
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets import arguments
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.digests import digest_column
from tarred_datasets.engine.keys import Repeats, count_repeats
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.engine.recent import Recent
from tarred_datasets.engine.summaries import Summaries
from tarred_datasets.engine.tags import Tags
from tarred_datasets.errors import ConfigError, ManifestError, NothingLeft, ShardError, Unreachable
from tarred_datasets.formats import columns
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.histogram import Histogram
from tarred_datasets.plan.laps import Lap
from tarred_datasets.storage.blocks import BlockFile, Write
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, Span

_REMEMBERED_SHARDS = 1024  # No fewer than any catalog remembers, so that a shard which it has forgotten is met anew.


class Rows:
    """Everything here follows from the catalog's contract. A subclass may filter, or know a quicker way.

    An *entry* is a place in `whole_column`, which has the rows that were filtered too. Without a filter it is the row.
    """

    main_member: str | None = None
    """The member that `load` is given, where a row has it. Otherwise that is the row's first."""

    digested: Collection[str] = (FILE_ID,)
    """The columns that need no digest of their own: `digest` covers them, or they only say where the data lies."""

    verify_checksums = True
    """Whether members are checked against the checksums that the catalog gives. The dataset sets it."""

    tags: Tags | None = None
    """What users' code sees in every line besides its own fields. The dataset sets them."""

    fullness = 1.0
    """The part of the rows' lengths that is not padding, where they come padded already."""

    def __init__(self, catalog: Catalog, starts: list[int] | None = None) -> None:
        """`starts` has the rows before each shard and then the total, if the caller knows them."""
        self.catalog = catalog
        self.shards = catalog._shard_files
        self.starts = self.summaries.starts if starts is None else starts
        if starts is None and not self.starts[-1]:
            raise NothingLeft(f"{self.shard_name(0)} and the other shards have no rows. Check the paths.")
        self.shard_bounds: Ints = np.array(self.starts)
        self.filtered: dict[str, int] = {}
        # If an epoch is a sample of the shards: ranges of rows, the part of each to take, and whether with replacement.
        self.picks: list[tuple[int, int, float, bool]] = []
        self._met: Recent[int, bool] = Recent(_REMEMBERED_SHARDS)

    def __len__(self) -> int:
        return int(self.shard_bounds[-1])

    def locate(self, row: int) -> tuple[int, int]:
        """The row's shard, and its number there."""
        shard = bisect.bisect_right(self.starts, row) - 1
        return shard, row - self.starts[shard]

    def line(self, row: int) -> Mapping[str, Any]:
        return self.catalog.line(*self.locate(row))

    def tagged_line(self, row: int) -> Mapping[str, Any]:
        line = self.line(row)
        return self.tags.on(line) if self.tags and isinstance(line, Line) else line

    def place(self, row: int) -> str:
        """Where the row is listed, for a message."""
        return self._place(*self.locate(row))

    def shard_name(self, shard: int) -> str:
        return self.catalog._shard_name(shard)

    def spans(self, shard: int, number: int) -> Mapping[str, Span]:
        """The catalog's answer for a row of a shard, checked."""
        given = self.catalog.members(shard, number)
        if not isinstance(given, Mapping) or not given:
            raise self._bad_members(given, shard, number)
        return {
            name: span if type(span) is Span else self._checked(span, name, shard, number)
            for name, span in given.items()
        }

    def members(self, row: int, files: OpenFiles) -> dict[str, Member]:
        shard, number = self.locate(row)
        spans = self.spans(shard, number) if shard in self._met else self._meet(shard, number, files)
        members = {}
        for name, (file, start, size, shown, crc) in spans.items():
            members[name] = Member(files, file, shown, start, size, crc if self.verify_checksums else None)
        return members

    def shard_members(self, shard: int, files: OpenFiles) -> list[Member] | None:
        """The bytes that a shard's rows lie in, if `members` cannot tell them since each lap has other rows."""
        return None

    def count_in(self, shard: int, lap: Lap) -> int:
        """How many of the shard's last rows hold what the lap has of it."""
        return self.starts[shard + 1] - self.starts[shard]

    def documents(self, row: int, lap: Lap, files: OpenFiles) -> list[dict[str, Any]]:
        """What `Plan.documents` tells of a row."""
        raise ValueError("Only the rows of a TokenDataset are made of documents. Ask for the step's keys instead.")

    def main(self, members: Mapping[str, Member]) -> Member:
        return members.get(self.main_member) or next(iter(members.values()))  # type: ignore[arg-type]

    def member(self, row: int, files: OpenFiles) -> Member:
        return self.main(self.members(row, files))

    def tracks(self, row: int) -> list[int] | None:
        """The channels of its main member that a row is made of, if not all."""
        return None

    def file_id(self, row: int) -> str:
        return str(self.line(row)[FILE_ID])

    def key(self, row: int) -> str:
        """The name under which users' datasets know `file_id`."""
        return self.file_id(row)

    def sample_key(self, row: int) -> str:
        """The row's file ID, with a number where other entries have it too."""
        return self.repeats.key(self.file_id(row), self.entry(row))

    def find(self, name: str) -> list[int]:
        """The rows with this key or file ID."""
        return np.flatnonzero(np.isin(self.entries(), self.repeats.entries(self.file_ids, name))).tolist()

    @cached_property
    def file_ids(self) -> pa.Array:
        return self.whole_column(FILE_ID)

    @cached_property
    def repeats(self) -> Repeats:
        if self.catalog.unique_file_ids:
            return Repeats(Stored(count_repeats([])))
        return Repeats(self.derive("keys", "by parts", lambda: count_repeats(self._file_id_parts()), quiet=True))

    @cached_property
    def summaries(self) -> Summaries:
        return Summaries(self.catalog)

    def entry(self, row: int) -> int:
        return row

    def entries(self) -> Ints:
        return np.arange(len(self))

    @property
    def column_names(self) -> list[str]:
        return list(self.schema.names)

    @property
    def schema(self) -> pa.Schema:
        return self.summaries.schema

    def whole_column(self, name: str) -> pa.Array:
        return self._whole.table[name].chunk(0)

    def column(self, name: str) -> pa.Array:
        """Every row's value of one field, as `line` gives it."""
        if name != FILE_ID and name not in (names := self.column_names):
            raise KeyError(f"No line has {name!r}. {arguments.nearest(name, names)}")
        column = self.whole_column(name).take(self.entries())
        return _from_json(column, name) if column.type == columns.MIXED else column

    def digest(self, rows: Ints | None) -> str:
        """What tells these rows, or all, from others. It depends on no path or time."""
        return self.column_digest(FILE_ID, rows)

    def column_digest(self, name: str, rows: Ints | None) -> str:
        entries = self.entries() if rows is None else self.entries()[rows]

        def build() -> pa.Table:
            return pa.table({"digest": [digest_column(self.whole_column(name), entries)]})

        key = [name, hashlib.sha256(np.ascontiguousarray(entries).data).hexdigest()]
        return str(self.derive("digest", key, build, quiet=True).table["digest"][0])

    def shard_digests(self) -> tuple[str, Mapping[str, str]] | None:
        """`digest` of all rows, and one for each further column, from summaries. None if there are none."""
        if (stated := self.summaries.digest) is not None:
            return stated, {}
        digests = self.summaries.column_digests
        return digests.pop(FILE_ID), digests

    def histogram(self, column: str) -> Histogram | None:
        """Of a column of numbers. None if some row has no number of at least 0 there."""
        tally = self.summaries.tally(column)
        return None if tally.unknown.any() else tally.histogram()

    def numbers_of(self, column: str, shard: int) -> Floats:
        """A shard's part of such a column."""
        return self.summaries.numbers(shard, column)

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        """A table that depends only on the catalog and `key`, from the cache if it can be there."""
        return self.catalog._derive(kind, key, build, quiet)

    def derive_blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        """The same for many tables."""
        return self.catalog._derive_blocks(kind, key, write)

    @cached_property
    def _whole(self) -> Stored:
        return self.derive("tables", None, lambda: columns.concatenate(list(self.summaries.tables())).combine_chunks())

    def _file_id_parts(self) -> Iterable[pa.Array]:
        return (table[FILE_ID].combine_chunks() for table in self.summaries.tables())

    def _meet(self, shard: int, number: int, files: OpenFiles) -> Mapping[str, Span]:
        """The first row of a shard may make the catalog fetch it."""
        if (file := self.shards[shard]) is None:
            return self.spans(shard, number)
        files.hold(file)
        with files.fetching(file, Unreachable):
            spans = self.spans(shard, number)
        self._met.remember(shard, True)
        return spans

    def _place(self, shard: int, number: int) -> str:
        return f"{self.shard_name(shard)}, row {number}"

    def _checked(self, span: Any, name: str, shard: int, number: int) -> Span:
        """A plain (file, start, size), which messages then call by its row."""
        file, start, size = span if isinstance(span, tuple) and len(span) == 3 else (None, None, None)
        if not (isinstance(file, File) and isinstance(start, int | np.integer) and isinstance(size, int | np.integer)):
            raise self._bad_members({name: span}, shard, number)
        file_id = self.catalog.line(shard, number)[FILE_ID]
        if start < 0 or size < 0 or 0 <= file.size < start + size:
            raise ShardError(
                f"{self._place(shard, number)} puts the {name} of {file_id!r} at bytes {start} to {start + size} of "
                f"{file.location}, which has {file.size}. The file is cut, or its table is wrong; copy it again."
            )
        return Span(file, int(start), int(size), f"{file_id}.{name}")

    def _bad_members(self, given: object, shard: int, number: int) -> ConfigError:
        return ConfigError(
            f"{type(self.catalog).__name__}.members must return a dict of (file, start, size), with files from "
            f"self.find, but gave {given!r:.200} for {self._place(shard, number)}."
        )


def _from_json(column: pa.Array, name: str) -> pa.Array:
    """A column that is stored as JSON, in a type that holds its values."""
    values = columns.values(column)
    # Arrow never infers unsigned integers, which hashes need.
    is_unsigned = all(value is None or type(value) is int for value in values) and any(
        value is not None and value >= 1 << 63 for value in values
    )
    try:
        return pa.array(values, pa.uint64() if is_unsigned else None)
    except (pa.ArrowException, OverflowError) as error:
        raise ManifestError(
            f"No one Arrow type holds all values under {name!r} ({error}). Give them one type, or read them one by "
            f"one with rows.line(row)[{name!r}]."
        ) from error
