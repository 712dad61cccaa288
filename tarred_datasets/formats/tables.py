"""CSV and TSV files with a header, as corpora and spreadsheets have them."""

import csv
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.delimited import next_row, tsv_rows
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.text_files import universal_lines
from tarred_datasets.storage.files import File

_DECIMAL_COMMA = re.compile(r"\s*\d+,\d+\s*")
_TITLE_ROWS = 10


def table_records(
    file: File, path_columns: Iterable[str], faults: list[str], endings: tuple[str, ...] = ()
) -> Iterator[tuple[int, Record]]:
    """Each row's line and its filled cells.

    The header is the first row that has one of `path_columns`, or among others a column with one of the `endings`.
    """
    head = list(itertools.islice(universal_lines(file), _TITLE_ROWS))
    start, delimiter = _find_header(head, {name.casefold() for name in path_columns}, endings, file)
    header = [name.strip() for name in next(_rows(file, start, delimiter))[1]]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ManifestError(f"{file.location}, line {start + 1} has the column {repeated[0]!r} twice. Rename one.")

    def body() -> Iterator[tuple[int, list[str]]]:
        rows = itertools.islice(_rows(file, start, delimiter), 1, None)
        return ((line, cells) for line, cells in rows if any(cell.strip() for cell in cells))

    @functools.cache
    def is_padded() -> bool:
        """Rows may all end in a delimiter. One that does so alone has one too many further up."""
        widths = Counter(len(cells) for _, cells in body())
        return widths.total() > 1 and len(widths) == 1

    for line, cells in body():
        if any(cell.strip() or not is_padded() for cell in cells[len(header) :]):
            faults.append(
                f"{file.location}, line {line}: it has {len(cells)} cells, and the header {len(header)}. Put quotes "
                f"around any text with a {delimiter!r} in it."
            )
        elif [cell.strip() for cell in cells] != header:
            yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell != ""}


def with_decimal_points(record: Record) -> Record:
    """A duration or offset of 1,5 is no thousands."""
    for key, value in record.items():
        clip, _, time = key.rpartition("_")
        is_of_a_clip = not clip or clip in record or f"{clip}_filepath" in record
        if time in ("duration", "offset") and is_of_a_clip and _DECIMAL_COMMA.fullmatch(value):
            record[key] = value.replace(",", ".")
    return record


def _find_header(lines: list[str], wanted: set[str], endings: tuple[str, ...], file: File) -> tuple[int, str]:
    for start, line in enumerate(lines):
        counts = {delimiter: line.count(delimiter) for delimiter in "\t;|,"}
        delimiter = max(counts, key=counts.__getitem__) if any(counts.values()) else ","
        names = {name.strip().strip('"').strip().casefold() for name in line.split(delimiter)}
        if wanted & names or (len(names - {""}) > 1 and any(name.endswith(endings) for name in names)):
            return start, delimiter
    raise ManifestError(
        f"{file.location} has no header with a column for the audio, such as 'path'; its first line is "
        f"{''.join(lines[:1])!r:.200}. Add a header, or rename that column to audio_filepath."
    )


def _rows(file: File, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row, from the header on."""
    lines = itertools.islice(universal_lines(file), start, None)
    if delimiter == "|":  # People put a space after a bar, as after a comma.
        return ((line, [cell.lstrip(" ") for cell in cells]) for line, cells in tsv_rows(lines, start + 1, "|"))
    return tsv_rows(lines, start + 1) if delimiter == "\t" else _csv_rows(lines, start, delimiter, file)


def _csv_rows(lines: Iterable[str], start: int, delimiter: str, file: File) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        while (cells := next_row(reader)) is not None:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ManifestError(f"{file.location}, line {line} is not CSV ({error}). Check its quotes.") from None
