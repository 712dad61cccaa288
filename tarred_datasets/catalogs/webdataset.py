"""Members grouped into samples by their names, as WebDataset does."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from zlib_ng.zlib_ng import crc32

from tarred_datasets.catalogs.members import report_damage, report_links
from tarred_datasets.engine.catalog import Catalog, Spans
from tarred_datasets.engine.costs import ShardCost
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.engine.recent import Recent
from tarred_datasets.engine.rows import Rows
from tarred_datasets.engine.tally import Costs, Tally, count_costs
from tarred_datasets.errors import ShardError
from tarred_datasets.formats import columns
from tarred_datasets.formats.shard_lists import ShardList, row_picks
from tarred_datasets.formats.tar_index import Index, checks_of, content_note, content_of, index_of
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockWriter, as_numpy
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, Span
from tarred_datasets.storage.threads import ahead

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
_REMEMBERED_SHARDS = 1024  # They are only mapped.


class _ShardSamples(NamedTuple):
    """One shard's table of `_SCHEMA`, for reading a row at a time."""

    stems: pa.Array
    lines: Ints
    extensions: pa.Array
    span_offsets: Ints
    spans: Ints
    crcs: Ints

    @classmethod
    def of(cls, table: pa.Table) -> "_ShardSamples":
        stems, lines, extensions, spans, crcs = map(columns.whole, table.columns)
        return cls(stems, as_numpy(lines), extensions, *map(as_numpy, (spans.offsets, spans.values, crcs.values)))

    def file_id(self, row: int) -> str:
        stem, line = self.stems[row].as_py(), self.lines.item(row)
        return str(stem) if line < 0 else f"{stem}#{line}"

    def file_ids(self) -> pa.Array:
        if self.lines[0] < 0:
            return self.stems
        kind = self.stems.type
        return pc.binary_join_element_wise(self.stems, pa.array(self.lines).cast(kind), pa.scalar("#", kind))

    def sizes(self) -> Floats:
        return np.add.reduceat(self.spans[1::2], self.span_offsets[:-1] // 2).astype(float)


class WebDataset(Catalog):
    """Neighbouring members whose paths agree up to the first dot of the base name, their *stem*, are one sample.

    With `lines`, each line of the member with that extension is a sample, which shares the other members. The cache
    has a table for each shard and then a summary of all, so a reader opens only the tables of its own shards.
    """

    def __init__(self, tars: list[File], storage: Storage, strict: bool, lines: str | None) -> None:
        self._tars, self._storage, self._lines = tars, storage, lines
        self._checks = checks_of(tars, storage)
        self._blocks = storage.cache.blocks("samples", self._key("by shard"), self._write)
        self._recent: Recent[int, _ShardSamples] = Recent(_REMEMBERED_SHARDS)
        summary = self._blocks[len(tars)]
        self.sizes = Tally(Stored(summary))
        damage, contents, links = zip(*json.loads(summary.schema.metadata[b"shards"]), strict=True)
        self.filtered: dict[str, int] = {}
        for own in damage:
            report_damage(own, strict, self.filtered)
        for note in links:
            report_links(note)
        self._contents = [content_of(tar, storage, note) for tar, note in zip(tars, contents, strict=True)]
        self.starts: list[int] = [0, *np.cumsum(self.sizes.rows).tolist()]
        if not self.starts[-1]:
            raise ShardError(
                f"{tars[0].location} and the other shards hold no member named KEY.{lines or 'EXTENSION'}. "
                "Check that they are for this kind of dataset."
            )

    def shards(self) -> list[File]:
        return self._tars

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self.starts[shard + 1] - self.starts[shard]}

    def table(self, shard: int) -> pa.Table:
        return pa.Table.from_pylist([self.line(shard, row) for row in range(self.summary(shard)["rows"])])

    def line(self, shard: int, row: int) -> Mapping[str, Any]:
        samples, url = self.samples(shard), self._tars[shard].location
        extensions = samples.extensions[row].as_py().split("/")
        return {FILE_ID: samples.file_id(row), "shard": shard, "url": url, "extensions": extensions}

    def members(self, shard: int, row: int) -> Spans:
        """By their extensions."""
        file, samples = self._contents[shard], self.samples(shard)
        file_id, extensions = samples.file_id(row), samples.extensions[row].as_py().split("/")
        first, stop = samples.span_offsets.item(row), samples.span_offsets.item(row + 1)
        numbers, crcs = samples.spans[first:stop].tolist(), samples.crcs[first // 2 : stop // 2].tolist()
        spans: dict[str, Span] = {}
        for extension, start, size, crc in zip(extensions, numbers[::2], numbers[1::2], crcs, strict=True):
            if extension in spans:
                raise ShardError(
                    f"{file_id!r} in {file.location} has two {extension!r} members. Pack it again with distinct keys."
                )
            spans[extension] = Span(file, start, size, f"{file_id}.{extension}", None if crc < 0 else crc)
        return spans

    def samples(self, shard: int) -> _ShardSamples:
        """Of a shard that has some."""
        return self._recent.get(shard) or self._recent.remember(shard, _ShardSamples.of(self._blocks[shard]))

    def all_samples(self) -> Iterator[_ShardSamples]:
        return (_ShardSamples.of(self._blocks[shard]) for shard in np.flatnonzero(self.sizes.rows).tolist())

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self._storage.cache.table(kind, self._key(key), build, quiet=quiet)

    def _key(self, key: object) -> object:
        return [self._tars, self._checks, self._lines, key]

    def _write(self, writer: BlockWriter) -> None:
        def sizes() -> Iterator[Costs]:
            for table, own in ahead(self._table_of, self._tars, _THREADS):
                writer.add(table)
                facts.append(own)
                yield Costs(_ShardSamples.of(table).sizes() if len(table) else np.zeros(0))

        facts: list[object] = []
        summary = count_costs(sizes())
        writer.add(summary.replace_schema_metadata(summary.schema.metadata | {b"shards": json.dumps(facts)}))

    def _table_of(self, shard: File) -> tuple[pa.Table, object]:
        index = index_of(shard, self._storage)
        rows = _group(index)
        if self._lines and (whole := [row[0] for row in rows if self._lines not in row[2]]):
            index.damage = index.damage or f"{whole[0]!r} in {shard.location} has no {self._lines!r} member to split."
        rows = list(_split(index, rows, self._lines)) if self._lines else rows
        records = [[key, line, "/".join(names), spans, crcs] for key, line, names, spans, crcs in rows]
        table = pa.table(list(map(list, zip(*records, strict=True))) or [[]] * len(_SCHEMA), schema=_SCHEMA)
        return table, [index.damage, content_note(shard, index.file), index.links_note()]


class SampleRows(Rows):
    catalog: WebDataset
    digested = (FILE_ID, "shard", "url", "extensions")

    def __init__(self, shard_list: ShardList, storage: Storage, strict: bool, lines: str | None = None) -> None:
        catalog = WebDataset(shard_list.shards, storage, strict, lines)
        super().__init__(catalog, catalog.starts)
        self.filtered = catalog.filtered
        self.picks = row_picks(shard_list.picks, self.shard_bounds)

    def file_id(self, row: int) -> str:
        shard, number = self.locate(row)
        return self.catalog.samples(shard).file_id(number)

    def place(self, row: int) -> str:
        return f"{self.file_id(row)!r} in {self.shard_name(self.locate(row)[0])}"

    def main(self, members: Mapping[str, Member]) -> Member:
        """All that lies between the sample's first byte and its last, under its file ID."""
        extension, first = next(iter(members.items()))
        start = min(member.start for member in members.values())
        stop = max(member.start + member.size for member in members.values())
        crc = first.crc if len(members) == 1 else None
        return Member(first.files, first.file, first.name.removesuffix(f".{extension}"), start, stop - start, crc)

    def sizes(self) -> Floats:
        """The bytes of each sample."""
        return np.concatenate([samples.sizes() for samples in self.catalog.all_samples()])

    def sizes_by_shard(self) -> ShardCost:
        return ShardCost(self.catalog.sizes.histogram(), self._sizes_in)

    @property
    def column_names(self) -> list[str]:
        return list(self.digested)

    def whole_column(self, name: str) -> pa.Array:
        return pa.concat_arrays(list(self._file_id_parts())) if name == FILE_ID else super().whole_column(name)

    def shard_digests(self) -> None:
        return None

    def digest(self, rows: Ints | None) -> str:
        """Of all stems, then the sizes of all members, and then the chosen rows. Stored states depend on that."""

        def build() -> pa.Table:
            digest = hashlib.sha256()
            for samples in self.catalog.all_samples():
                _, offsets, text = samples.stems.buffers()
                digest.update(text[: np.frombuffer(offsets, np.int64)[len(samples.stems)]])
            for samples in self.catalog.all_samples():
                digest.update(np.array(samples.spans[1::2], "<i8").data)
            digest.update(chosen.data)
            return pa.table({"digest": [digest.hexdigest()]})

        chosen = np.array(() if rows is None else rows, "<i8")
        stored = self.derive("digest", ["samples", hashlib.sha256(chosen.data).hexdigest()], build, quiet=True)
        return str(stored.table["digest"][0])

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self.catalog.derive(kind, key, build, quiet)

    def _file_id_parts(self) -> Iterator[pa.Array]:
        return (samples.file_ids() for samples in self.catalog.all_samples())

    def _sizes_in(self, shard: int) -> Floats:
        return self.catalog.samples(shard).sizes() if self.catalog.sizes.rows[shard] else np.zeros(0)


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
