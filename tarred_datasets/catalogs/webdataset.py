"""Members grouped into samples by their names, as WebDataset does."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tarred_datasets.catalogs.members import report_damage, report_links
from tarred_datasets.engine.catalog import Catalog, Spans
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.shard_lists import ShardList, row_picks
from tarred_datasets.formats.tar_index import Index, checks_of, content_note, content_of, index_of
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, Span
from tarred_datasets.storage.threads import in_threads

_SCHEMA = pa.schema(
    {
        "key": pa.large_string(),
        "line": pa.int64(),
        "extensions": pa.large_string(),  # Joined by "/", which none can hold.
        "spans": pa.large_list(pa.int64()),  # The start and size of each.
        "crcs": pa.large_list(pa.int64()),  # The CRC-32 of each, or -1.
    }
)
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_NOT_A_SAMPLE = re.compile(r"__[^/]*__(/.*)?|(.*/)?(README|LICEN[CS]E)\.(md|txt|rst)|__MACOSX/.*")
_LINE = re.compile(rb"(?:\xef\xbb\xbf)?+[ \t\r]*+([^\n]+)")
_THREADS = 8


class _Columns(NamedTuple):
    """`_SCHEMA`, for reading a row at a time."""

    stems: pa.Array
    lines: NDArray[np.int64]
    extensions: pa.Array
    span_offsets: NDArray[np.int64]
    spans: NDArray[np.int64]
    crcs: NDArray[np.int64]


class WebDataset(Catalog):
    """Neighbouring members whose paths agree up to the first dot of the base name, their *stem*, are one sample.

    With `lines`, each line of the member with that extension is a sample, which shares the other members.
    """

    def __init__(self, tars: list[File], storage: Storage, strict: bool, lines: str | None) -> None:
        self._tars, self._storage, self._lines = tars, storage, lines
        self._checks = checks_of(tars, storage)
        self._stored = self.derive("samples", None, self._build)
        damage, contents, counts, links = zip(*json.loads(self._stored.table.schema.metadata[b"shards"]), strict=True)
        self.filtered: dict[str, int] = {}
        for own in damage:
            report_damage(own, strict, self.filtered)
        for note in links:
            report_links(note)
        self._contents = [content_of(tar, storage, note) for tar, note in zip(tars, contents, strict=True)]
        self.starts: list[int] = np.cumsum([0, *counts]).tolist()
        if not self.starts[-1]:
            raise ShardError(
                f"{tars[0].location} and the other shards hold no member named KEY.{lines or 'EXTENSION'}. "
                "Check that they are for this kind of dataset."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "columns"}

    def shards(self) -> list[File]:
        return self._tars

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self.starts[shard + 1] - self.starts[shard]}

    def table(self, shard: int) -> pa.Table:
        return pa.Table.from_pylist([self.line(shard, row) for row in range(self.summary(shard)["rows"])])

    def line(self, shard: int, row: int) -> Mapping[str, Any]:
        at, url = self.starts[shard] + row, self._tars[shard].location
        extensions = self.columns.extensions[at].as_py().split("/")
        return {FILE_ID: self.file_id(at), "shard": shard, "url": url, "extensions": extensions}

    def members(self, shard: int, row: int) -> Spans:
        """By their extensions."""
        at, file, columns = self.starts[shard] + row, self._contents[shard], self.columns
        file_id, extensions = self.file_id(at), columns.extensions[at].as_py().split("/")
        first, stop = columns.span_offsets.item(at), columns.span_offsets.item(at + 1)
        numbers, crcs = columns.spans[first:stop].tolist(), columns.crcs[first // 2 : stop // 2].tolist()
        spans: dict[str, Span] = {}
        for extension, start, size, crc in zip(extensions, numbers[::2], numbers[1::2], crcs, strict=True):
            if extension in spans:
                raise ShardError(
                    f"{file_id!r} in {file.location} has two {extension!r} members. Pack it again with distinct keys."
                )
            spans[extension] = Span(file, start, size, f"{file_id}.{extension}", None if crc < 0 else crc)
        return spans

    def file_id(self, at: int) -> str:
        """Of a row that is counted over all shards."""
        stem, line = self.columns.stems[at].as_py(), self.columns.lines.item(at)
        return str(stem) if line < 0 else f"{stem}#{line}"

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self._storage.cache.table(kind, [self._tars, self._checks, self._lines, key], build, quiet=quiet)

    @cached_property
    def columns(self) -> _Columns:
        stems, lines, extensions, spans, crcs = (column.chunk(0) for column in self._stored.table.columns)
        return _Columns(
            stems,
            lines.to_numpy(),
            extensions,
            spans.offsets.to_numpy(),
            spans.values.to_numpy(),
            crcs.values.to_numpy(),
        )

    def _build(self) -> pa.Table:
        def one(shard: File) -> tuple[pa.Table, list[Any]]:
            index = index_of(shard, self._storage)
            rows = _group(index)
            if self._lines and (whole := [row[0] for row in rows if self._lines not in row[2]]):
                index.damage = (
                    index.damage or f"{whole[0]!r} in {shard.location} has no {self._lines!r} member to split."
                )
            rows = list(_split(index, rows, self._lines)) if self._lines else rows
            columns = [[key, line, "/".join(names), spans, crcs] for key, line, names, spans, crcs in rows]
            table = pa.table(list(map(list, zip(*columns, strict=True))) or [[]] * len(_SCHEMA), schema=_SCHEMA)
            return table, [index.damage, content_note(shard, index.file), len(table), index.links_note()]

        tables, facts = zip(*in_threads(one, self._tars, _THREADS), strict=True)
        return pa.concat_tables(tables).combine_chunks().replace_schema_metadata({"shards": json.dumps(facts)})


class SampleRows(Rows):
    catalog: WebDataset
    digested = (FILE_ID, "shard", "url", "extensions")

    def __init__(self, shard_list: ShardList, storage: Storage, strict: bool, lines: str | None = None) -> None:
        catalog = WebDataset(shard_list.shards, storage, strict, lines)
        super().__init__(catalog, catalog.starts)
        self.filtered = catalog.filtered
        self.picks = row_picks(shard_list.picks, self.shard_bounds)

    def file_id(self, row: int) -> str:
        return self.catalog.file_id(row)

    def place(self, row: int) -> str:
        return f"{self.file_id(row)!r} in {self.shard_name(self.locate(row)[0])}"

    def main(self, members: Mapping[str, Member]) -> Member:
        """All that lies between the sample's first byte and its last, under its file ID."""
        extension, first = next(iter(members.items()))
        start = min(member.start for member in members.values())
        stop = max(member.start + member.size for member in members.values())
        crc = first.crc if len(members) == 1 else None
        return Member(first.files, first.file, first.name.removesuffix(f".{extension}"), start, stop - start, crc)

    def sizes(self) -> NDArray[np.float64]:
        """The bytes of each sample."""
        columns = self.catalog.columns
        return np.add.reduceat(columns.spans[1::2], columns.span_offsets[:-1] // 2).astype(float)

    @property
    def column_names(self) -> list[str]:
        return list(self.digested)

    def whole_column(self, name: str) -> pa.Array:
        if name != FILE_ID:
            return super().whole_column(name)
        stems, lines, *_ = self.catalog.columns
        if lines[0] < 0:
            return stems
        return pc.binary_join_element_wise(stems, pa.array(lines).cast(stems.type), pa.scalar("#", stems.type))

    def shard_digests(self) -> None:
        return None

    def _file_id_parts(self) -> list[pa.Array]:
        return [self.whole_column(FILE_ID)]

    def digest(self, rows: Ints | None) -> str:
        stems, spans = self.catalog.columns.stems, self.catalog.columns.spans
        _, offsets, text = stems.buffers()
        digest = hashlib.sha256(text[: np.frombuffer(offsets, np.int64)[len(stems)]])
        for numbers in (spans[1::2], () if rows is None else rows):
            digest.update(np.array(numbers, "<i8").data)
        return digest.hexdigest()

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self.catalog.derive(kind, key, build, quiet)


_Row = tuple[str, int, list[str], list[int], list[int]]


def _group(index: Index) -> list[_Row]:
    rows: list[_Row] = []
    for name, start, size, crc in zip(index.names, index.starts, index.sizes, index.crcs, strict=True):
        if (match := _NAME.fullmatch(name)) and not _NOT_A_SAMPLE.fullmatch(name):
            if not rows or rows[-1][0] != match[1]:
                rows.append((match[1], -1, [], [], []))
            rows[-1][2].append(match[2].lower())
            rows[-1][3].extend((start, size))
            rows[-1][4].append(-1 if crc is None else crc)
    return rows


def _split(index: Index, rows: list[_Row], extension: str) -> Iterator[_Row]:
    """Each line of a checked member gets a checksum of its own. A member that fails its check is the shard's damage."""
    with OpenFiles() as files:
        for key, _, names, spans, crcs in (row for row in rows if extension in row[2]):
            at = names.index(extension)
            start, size = spans[2 * at : 2 * at + 2]
            try:
                if crcs[at] < 0:
                    data = files.read(index.file, start, size, index.file.size)
                else:
                    data = b"".join(Member(files, index.file, f"{key}.{extension}", start, size, crcs[at]).pieces())
            except ChecksumMismatch as error:
                index.damage = index.damage or str(error)
                continue
            for number, line in enumerate(_LINE.finditer(data)):
                text = line[1].rstrip()
                own_spans, own_crcs = spans.copy(), crcs.copy()
                own_spans[2 * at : 2 * at + 2] = start + line.start(1), len(text)
                own_crcs[at] = -1 if crcs[at] < 0 else crc32(text)
                yield key, number, names, own_spans, own_crcs
