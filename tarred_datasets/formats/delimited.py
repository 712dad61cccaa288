"""Lines to cells. CSV is read as the `csv` module reads it; in TSV, a quote is text unless it must be a spreadsheet's.

Corpora such as Common Voice never quote, and their sentences may open a quote and not close it. So in TSV, `csv` is
given one candidate cell at a time: over a whole file, it would let such a sentence swallow the rows below.
Tables with bars between their cells, as LJSpeech has, are read as TSV is.
"""

import csv
import itertools
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator

_MOST_CELL_LINES = 100
_FIELD_LIMIT_LOCK = threading.Lock()
_STRICT = {own: csv.reader((), delimiter=own, strict=True).dialect for own in "\t|"}  # Made once, not for each cell.


def next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """A `csv` reader's next row, with cells of any length. The limit is the whole process's, so it is put back."""
    with _FIELD_LIMIT_LOCK:
        limit = csv.field_size_limit(sys.maxsize)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(limit)


def tsv_cells(lines: Iterable[str], tab: str = "\t") -> Iterator[list[str]]:
    """Each line's cells, and none for a blank one.

    Quotes are a spreadsheet's if they are doubled, around a tab or a line break, or on every cell of the first line.
    """
    width, all_quoted = 0, False
    for line in lines:
        cells = line.split(tab) if line.strip() else []
        if cells and not width:
            width = len(cells)
            all_quoted = all(_unquoted(cell, tab) != cell for cell in cells)
        if '"' in line:
            if len(cells) > width:
                cells = list(_joined_at_quoted_tabs(cells, tab))
            cells = [_unquoted(c, tab) if all_quoted or '""' in c or tab in c or "\n" in c else c for c in cells]
        yield cells


def tsv_rows(lines: Iterable[str], first_number: int, tab: str = "\t") -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row, from the header on. A row may take several lines."""
    for_numbers, for_cells = itertools.tee(_rows_of(lines, first_number, tab))
    return zip((number for number, _ in for_numbers), tsv_cells((row for _, row in for_cells), tab), strict=True)


def _rows_of(lines: Iterable[str], number: int, tab: str) -> Iterator[tuple[int, str]]:
    unread = (line.rstrip("\n") for line in lines)
    ahead = deque(itertools.islice(unread, _MOST_CELL_LINES))
    tabs = ahead[0].count(tab)
    while ahead:
        count = _lines_in_row(ahead, tabs, tab)
        yield number, "\n".join(ahead.popleft() for _ in range(count))
        ahead.extend(itertools.islice(unread, count))
        number += count


def _lines_in_row(lines: deque[str], tabs: int, tab: str) -> int:
    """A quote that is left open goes on to the line that closes it, but only over lines too short to be rows."""
    closed = lines[0].rpartition(tab)[2] + '"'
    if _unquoted(closed, tab) != closed:
        for at in range(1, len(lines)):
            if lines[at].count(tab) >= tabs:
                break
            if lines[at].count('"') % 2:
                return at + 1
    return 1


def _joined_at_quoted_tabs(parts: list[str], tab: str) -> Iterator[str]:
    """The cells, still in their quotes, of a line that was split at every tab."""
    start = 0
    while start < len(parts):
        stop = _end_of_cell(parts, start, tab)
        yield tab.join(parts[start:stop])
        start = stop


def _end_of_cell(parts: list[str], start: int, tab: str) -> int:
    # Given the parts as lines, the reader takes as many as the cell's quotes span.
    reader = csv.reader((parts[at] for at in range(start, len(parts))), _STRICT[tab])
    try:
        next_row(reader)
    except csv.Error:
        return start + 1
    stop = start + reader.line_num
    return stop if parts[stop - 1].endswith('"') else start + 1


def _unquoted(cell: str, tab: str) -> str:
    """What is inside the quotes, if the whole cell is quoted as a spreadsheet would; else the cell."""
    if not (cell.startswith('"') and cell.endswith('"')):
        return cell
    try:
        row = next_row(csv.reader([cell], _STRICT[tab]))
    except csv.Error:
        return cell
    return row[0] if row and len(row) == 1 else cell
