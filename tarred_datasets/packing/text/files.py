"""Plain, TSV, JSON Lines and Parquet files, compressed or inside tars too, as slices that can be read by themselves."""

import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import pyarrow as pa
import pyarrow.parquet as pq

from tarred_datasets.errors import ManifestError, ShardError
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.formats.text_files import MOST_LINE_BYTES
from tarred_datasets.packing.text.entries import Entry, Fields, UnusableRecord, arrow_records, by_weight
from tarred_datasets.packing.text.lines import SUFFIXES, form_of, line_entries, named_form
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.compression import codec_of
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, MemberView, Span
from tarred_datasets.storage.patterns import TAR_SUFFIXES, Kind, with_compressed
from tarred_datasets.storage.threads import in_threads

SLICE_BYTES = 64 << 20

TEXTS = Kind("text file", (*itertools.chain(*SUFFIXES.values()), *TAR_SUFFIXES), ManifestError)

_HEAD = 1 << 16
_LINE_END = re.compile(rb"\n[^\0]")  # A slice that began with a line feed and a zero would be taken for UTF-16.
_PARQUET_ROWS = 256
_THREADS = 16


class TextSlice(Protocol):
    """It can be pickled and hashed. The slices of one input follow each other, and only the first `is_first`."""

    @property
    def name(self) -> str: ...

    @property
    def is_first(self) -> bool: ...

    @property
    def size(self) -> int:
        """About so many bytes."""

    @property
    def identity(self) -> object:
        """JSON that changes with its content."""

    def entries(self, skipped: int) -> Generator[Entry, None, None]: ...


@dataclass(frozen=True)
class _FileSlice:
    span: Span
    fields: Fields
    start: int
    stop: int
    size: int

    @property
    def name(self) -> str:
        return str(_opened(self.span, OpenFiles()))

    @property
    def is_first(self) -> bool:
        return self.start == 0

    @property
    def identity(self) -> object:
        file = self.span.file
        return [*file[:3], file.origin and file.origin.key, *self.span[1:], self.start, self.stop, repr(self.fields)]


class _LineSlice(_FileSlice):
    """The lines between the first line ends at or after the bytes `start` and `stop`."""

    def entries(self, skipped: int) -> Generator[Entry, None, None]:
        with OpenFiles() as files:
            whole = _opened(self.span, files)
            form, member = form_of(whole, self.fields), whole
            if self.size < whole.size:  # It starts with the line feed before it, which shows how lines end.
                start = self.start and _line_end(whole, self.start)
                member = Member(files, whole.file, "", start, min(_line_end(whole, self.stop) + 1, whole.size) - start)
                if form == "plain" and not self.is_first:
                    skipped += 1  # That line feed would give an empty entry.
            try:
                yield from line_entries(member, form, self.fields, skipped, 0)
            except ManifestError:
                if not self.is_first:  # Once more, now that it is worth counting the lines before.
                    before = Member(files, whole.file, "", 0, member.start)
                    lines_before = sum(piece.count(b"\n") for piece in before.pieces())
                    for _ in line_entries(member, form, self.fields, 0, lines_before):
                        pass
                raise
            files.confirm()


class _ParquetSlice(_FileSlice):
    """The row groups from `start` up to `stop`."""

    def entries(self, skipped: int) -> Generator[Entry, None, None]:
        with OpenFiles() as files, _parquet(_opened(self.span, files)) as table:
            number = sum(table.metadata.row_group(group).num_rows for group in range(self.start))
            try:
                columns = self.fields.columns_among(table.schema_arrow.names, partial(self._may_have_nulls, table))
            except UnusableRecord as fault:
                raise ManifestError(f"{self.name} {fault}") from None
            for batch in table.iter_batches(_PARQUET_ROWS, range(self.start, self.stop), columns, use_threads=False):
                passed = min(skipped, len(batch))
                number, skipped = number + passed, skipped - passed
                try:
                    for record in arrow_records(batch.slice(passed)):
                        number += 1
                        yield self.fields.entry(record)
                except UnusableRecord as fault:
                    raise ManifestError(f"{self.name}, row {number} {fault}") from None
            files.confirm()

    def _may_have_nulls(self, table: pq.ParquetFile, name: str) -> bool:
        leaves = [at for at in range(len(table.schema)) if f"{table.schema.column(at).path}.".startswith(f"{name}.")]
        groups = map(table.metadata.row_group, range(self.start, self.stop))
        statistics = (group.column(at).statistics for group in groups for at in leaves)
        return any(own is None or not own.has_null_count or own.null_count for own in statistics)


def file_slices(found: Sequence[File], storage: Storage, fields: Fields) -> list[TextSlice]:
    tables = [file.location for file in found if file.location.lower().endswith(with_compressed(".csv"))]
    if tables and fields.unit != "file":
        warnings.warn(
            f"{tables[0]} is not split at its commas. Save a table as TSV, JSON Lines or Parquet.", stacklevel=1
        )
    threads = _THREADS if any(file.origin for file in found) else 1
    return [*itertools.chain(*in_threads(partial(_slices_of, storage, fields), found, threads))]


def _slices_of(storage: Storage, fields: Fields, file: File) -> list[TextSlice]:
    slices: list[TextSlice] = []
    with OpenFiles() as files:
        for member in _members(file, storage, files):
            span, form = Span(member.file, member.start, member.size, member.name, member.crc), named_form(member)
            if form == "parquet" or (form is None and _is_parquet(member)):
                slices += [_ParquetSlice(span, fields, *groups) for groups in _row_groups(member)]
            elif _can_be_cut(member, fields):
                cuts = itertools.pairwise([*range(0, member.size, SLICE_BYTES), member.size])
                slices += [_LineSlice(span, fields, start, stop, stop - start) for start, stop in cuts]
            else:
                slices.append(_LineSlice(span, fields, 0, member.size, member.size))
    return slices


def _members(file: File, storage: Storage, files: OpenFiles) -> Iterator[Member]:
    whole = Member.whole(file, files)
    is_tar = file.location.lower().endswith(TAR_SUFFIXES)
    if not is_tar and (named_form(whole) or whole.head(263)[257:] not in (b"ustar\0", b"ustar ")):
        yield whole
        return
    index = index_of(file, storage)
    if index.damage:
        raise ShardError(index.damage)
    if note := index.links_note():
        warnings.warn(note, stacklevel=1)
    for at, name in enumerate(index.names):
        if not name.rpartition("/")[2].startswith("."):
            yield index.member(at, files)


def _opened(span: Span, files: OpenFiles) -> Member:
    return Member(files, span.file, span.name, span.start, span.size, span.crc)


def _can_be_cut(member: Member, fields: Fields) -> bool:
    """Whether it is large, and any of its lines can be read without those before."""
    if member.size <= SLICE_BYTES or member.name or fields.unit != "line":
        return False
    head = member.head(_HEAD)
    is_utf8 = not codec_of(head) and json.detect_encoding(head).startswith("utf-8")
    return is_utf8 and (b"\n" in head or b"\r" not in head) and form_of(member, fields) != "tsv"


def _line_end(member: Member, at: int) -> int:
    """Where the first line feed from there on is. Past a line that is too long anyway, any place will do."""
    limit = min(at + MOST_LINE_BYTES + _HEAD, member.size)
    for start in range(at, limit, _HEAD):
        if match := _LINE_END.search(member.read(start, _HEAD + 1)):
            return start + match.start()
    return limit


def _is_parquet(member: Member) -> bool:
    return member.head(4) == b"PAR1" == member.read(max(member.size - 4, 0))


@contextlib.contextmanager
def _parquet(member: Member) -> Iterator[pq.ParquetFile]:
    with MemberView(member) as view:
        try:
            yield pq.ParquetFile(view, buffer_size=1 << 20, pre_buffer=False)  # Page by page, whatever a group's size.
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise ManifestError(f"{member} is not sound Parquet ({error!s:.200}). Copy it again.") from None


def _row_groups(member: Member) -> Iterator[tuple[int, int, int]]:
    """The first and the end of each run of row groups that makes a slice, and its bytes."""
    with _parquet(member) as table:
        sizes = [table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups)]
    for groups in by_weight(range(len(sizes)), SLICE_BYTES, sizes.__getitem__):
        yield groups[0], groups[-1] + 1, sum(sizes[group] for group in groups)
