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
from tarred_datasets.formats.delimited import tsv_cells
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.formats.text_files import MOST_LINE_BYTES, decode_text, stream_lines
from tarred_datasets.packing.text.entries import NO_TOKENIZER, Entry, Fields, UnusableRecord, arrow_records
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.compression import codec_of, plain
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, MemberView, Span
from tarred_datasets.storage.patterns import TAR_SUFFIXES, Kind, with_compressed
from tarred_datasets.storage.threads import in_threads

SLICE_BYTES = 64 << 20

_SUFFIXES = {
    "plain": with_compressed(".txt"),
    "tsv": with_compressed(".tsv"),
    "json": with_compressed(".jsonl", ".json", ".ndjson"),
    "parquet": (".parquet",),
}
TEXTS = Kind("text file", (*itertools.chain(*_SUFFIXES.values()), *TAR_SUFFIXES), ManifestError)

_JSON = json.JSONDecoder(strict=False)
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
            form, member = _form(whole, self.fields), whole
            if self.size < whole.size:  # It starts with the line feed before it, which shows how lines end.
                start = self.start and _line_end(whole, self.start)
                member = Member(files, whole.file, "", start, min(_line_end(whole, self.stop) + 1, whole.size) - start)
            try:
                yield from self._entries(member, form, skipped, 0)
            except ManifestError:
                if not self.is_first:  # Once more, now that it is worth counting the lines before.
                    before = Member(files, whole.file, "", 0, member.start)
                    for _ in self._entries(member, form, 0, sum(piece.count(b"\n") for piece in before.pieces())):
                        pass
                raise
            files.confirm()

    def _entries(self, member: Member, form: str, skipped: int, lines_before: int) -> Iterator[Entry]:
        fields, lines = self.fields, stream_lines(member, lines_before)
        if form == "json" and fields.unit == "line":
            return _json_entries(enumerate(lines, lines_before + 1), fields, member, skipped)
        if not fields.has_tokenizer:
            raise ValueError(NO_TOKENIZER)
        if fields.id_field is not None and (form == "plain" or fields.unit != "line"):
            raise ManifestError(f"{member} is not read as records, so it has no IDs. Leave out the field for IDs.")
        if fields.unit != "line":
            entries = ((text, len(text) + 1, None) for text in _joined_texts(member, lines, form, fields))
            return itertools.islice(entries, skipped, None)
        if form == "tsv":
            rows = itertools.islice(_cells(lines, fields, member), skipped, None)
            return ((text.strip(), len(text) + 1, own_id) for text, own_id in rows)
        lines = itertools.islice(lines, skipped + (0 if self.is_first else 1), None)
        return ((line.strip(), len(line) + 1, None) for line in lines)


class _ParquetSlice(_FileSlice):
    """The row groups from `start` up to `stop`."""

    def entries(self, skipped: int) -> Generator[Entry, None, None]:
        with OpenFiles() as files, _parquet(_opened(self.span, files)) as table:
            number = sum(table.metadata.row_group(group).num_rows for group in range(self.start))
            try:
                columns = self.fields.columns_among(table.schema_arrow.names)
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
            span, form = Span(member.file, member.start, member.size, member.name, member.crc), _named_form(member)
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
    if not is_tar and (_named_form(whole) or whole.head(263)[257:] not in (b"ustar\0", b"ustar ")):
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


def _is_piped(member: Member) -> bool:
    return not member.name and member.file.location.startswith(urls.PIPE)


def _named_form(member: Member) -> str | None:
    """What a command prints need not be what the files in it are."""
    name = "" if _is_piped(member) else (member.name or member.file.location).lower()
    return next((form for form, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)


def _form(member: Member, fields: Fields) -> str:
    """By the name or, if that does not say, by the first line. A whole file, such as source code, may be any text."""
    form, is_piped = _named_form(member), _is_piped(member)
    if form is None and (fields.unit != "file" or is_piped) and _is_record(_first_line(member), fields):
        return "json"
    if form in (None, "plain"):
        has_columns = fields.field is not None or (is_piped and ".tsv" in member.file.location.lower())
        return "tsv" if has_columns or (fields.is_shared and "\t" in _first_line(member)) else "plain"
    return str(form)


def _first_line(member: Member) -> str:
    return next(filter(str.strip, stream_lines(member)), "")


def _is_record(line: str, fields: Fields) -> bool:
    """A line like "[1]" is text if there is a tokenizer."""
    try:
        value = _JSON.decode(line)
    except (json.JSONDecodeError, RecursionError):
        return False
    if isinstance(value, list):
        return not fields.has_tokenizer or any(isinstance(item, dict) for item in value)
    return isinstance(value, dict)


def _can_be_cut(member: Member, fields: Fields) -> bool:
    """Whether it is large, and any of its lines can be read without those before."""
    if member.size <= SLICE_BYTES or member.name or fields.unit != "line":
        return False
    head = member.head(_HEAD)
    is_utf8 = not codec_of(head) and json.detect_encoding(head).startswith("utf-8")
    return is_utf8 and (b"\n" in head or b"\r" not in head) and _form(member, fields) != "tsv"


def _line_end(member: Member, at: int) -> int:
    """Where the first line feed from there on is. Past a line that is too long anyway, any place will do."""
    limit = min(at + MOST_LINE_BYTES + _HEAD, member.size)
    for start in range(at, limit, _HEAD):
        if match := _LINE_END.search(member.read(start, _HEAD + 1)):
            return start + match.start()
    return limit


def _json_entries(lines: Iterator[tuple[int, str]], fields: Fields, member: Member, skipped: int) -> Iterator[Entry]:
    filled = (numbered for numbered in lines if numbered[1] and not numbered[1].isspace())
    for number, line in itertools.islice(filled, skipped, None):
        try:
            try:
                record = _JSON.decode(line)
            except (ValueError, RecursionError):
                raise UnusableRecord("is not a JSON object. Each line must hold one whole record.") from None
            yield fields.entry(record)
        except UnusableRecord as fault:
            raise ManifestError(f"{member}, line {number} {fault}") from None


def _joined_texts(member: Member, lines: Iterator[str], form: str, fields: Fields) -> Iterator[str]:
    """Its paragraphs, or all of it."""
    if form == "plain" and fields.unit == "file":
        yield decode_text(b"".join(plain(member.pieces(), str(member))), member)
        return
    if form == "json":
        lines = (_text_of(entry, member) for entry in _json_entries(enumerate(lines, 1), fields, member, 0))
    elif form == "tsv":
        lines = (text for text, _ in _cells(lines, fields, member))
    if fields.unit == "file":
        yield "\n".join(lines)
    else:
        yield from (
            "\n".join(own) for filled, own in itertools.groupby(lines, lambda line: bool(line.strip())) if filled
        )


def _text_of(entry: Entry, member: Member) -> str:
    if not isinstance(entry[0], str):
        raise ManifestError(f"{member} has conversations or token IDs, which cannot be joined. Pack each by itself.")
    return entry[0]


def _cells(lines: Iterator[str], fields: Fields, member: Member) -> Iterator[tuple[str, str | None]]:
    """Each row's text and ID. There is a header if either is given by name."""
    wanted = [str(field) for field in (fields.column, fields.id_field) if field is not None]
    columns = list(map(int, wanted)) if all(map(str.isdecimal, wanted)) else None
    width = 0
    for number, cells in enumerate(tsv_cells(lines), 1):
        width = width or len(cells)
        if not cells:
            if columns is not None:  # Blank lines above a header are no entries.
                yield "", None
        elif columns is None:
            columns = [_column_in(cells, field, member) for field in wanted]
        elif not max(columns) < len(cells) <= width:
            raise ManifestError(
                f"{member}, line {number} has {len(cells)} column(s), where the first line has {width} and column "
                f"{max(columns)} is wanted. Remove any tab or line break from its text."
            )
        else:
            yield cells[columns[0]], None if fields.id_field is None else cells[columns[1]]


def _column_in(header: list[str], field: str, member: Member) -> int:
    names = [name.strip().casefold() for name in header]
    if field.isdecimal():
        return int(field)
    if field.casefold() not in names:
        raise ManifestError(f"{member} has no column {field!r} in its first line, {header!r:.200}. Name another.")
    return names.index(field.casefold())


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
    start, total = 0, 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= SLICE_BYTES or stop == len(sizes):
            yield start, stop, total
            start, total = stop, 0
