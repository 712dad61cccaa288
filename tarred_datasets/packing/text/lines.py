"""Whether a file is plain text, TSV or JSON Lines, and the entries that its lines then give."""

import itertools
import json
from collections.abc import Iterator

from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.delimited import tsv_cells
from tarred_datasets.formats.text_files import decode_text, stream_lines
from tarred_datasets.packing.text.entries import NO_TOKENIZER, Entry, Fields, UnusableRecord
from tarred_datasets.storage import urls
from tarred_datasets.storage.fetch.compression import plain
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import with_compressed

SUFFIXES = {
    "plain": with_compressed(".txt"),
    "tsv": with_compressed(".tsv"),
    "json": with_compressed(".jsonl", ".json", ".ndjson"),
    "parquet": (".parquet",),
}

_JSON = json.JSONDecoder(strict=False)
_TRIED_LINES = 5


def line_entries(member: Member, form: str, fields: Fields, skipped: int, lines_before: int) -> Iterator[Entry]:
    """The entries after the first `skipped`. Messages count lines from `lines_before`."""
    lines = stream_lines(member, lines_before)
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
    return ((line.strip(), len(line) + 1, None) for line in itertools.islice(lines, skipped, None))


def _is_piped(member: Member) -> bool:
    return not member.name and member.file.location.startswith(urls.PIPE)


def named_form(member: Member) -> str | None:
    """What a command prints need not be what the files in it are."""
    name = "" if _is_piped(member) else (member.name or member.file.location).lower()
    return next((form for form, suffixes in SUFFIXES.items() if name.endswith(suffixes)), None)


def form_of(member: Member, fields: Fields) -> str:
    """By the name or, if that does not say, by the first lines. A whole file, such as source code, may be any text."""
    form, is_piped = named_form(member), _is_piped(member)
    if form is None and (fields.unit != "file" or is_piped) and _starts_as_json(member, fields):
        return "json"
    if form in (None, "plain"):
        has_columns = fields.field is not None or (is_piped and ".tsv" in member.file.location.lower())
        return "tsv" if has_columns or (fields.is_shared and "\t" in _first_line(member)) else "plain"
    return str(form)


def _first_line(member: Member) -> str:
    return next(filter(str.strip, stream_lines(member)), "")


def _starts_as_json(member: Member, fields: Fields) -> bool:
    """Records that are broken, or spread over several lines, count too. Read as text, their syntax would be packed."""
    head = list(itertools.islice(filter(str.strip, stream_lines(member)), _TRIED_LINES))
    first, *others = head or [""]
    names_a_key = any(f'"{key.partition(".")[0]}":' in line for key in fields.keys for line in head)
    if _is_record(first, fields):  # Prose may start with a line such as "{}".
        return names_a_key or not others or any(line.lstrip().startswith(("{", "[")) for line in others)
    if first.lstrip("[ \t")[:1] not in ("", "{") and not first.rstrip().endswith("}"):
        return False  # It neither starts nor ends a record, so it is prose, which may go on to quote one.
    return names_a_key and any(line.lstrip("[ \t").startswith("{") for line in head)


def _is_record(line: str, fields: Fields) -> bool:
    """A line like "[1]" is text if there is a tokenizer."""
    try:
        value = _JSON.decode(line)
    except (json.JSONDecodeError, RecursionError):
        return False
    if isinstance(value, list):
        return not fields.has_tokenizer or any(isinstance(item, dict) for item in value)
    return isinstance(value, dict)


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
