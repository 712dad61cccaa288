"""One pass over the rows of a speech dataset, which holds a page of its manifest at a time."""

from collections.abc import Iterator

from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.formats.json_lines import Record

_OF_THE_SHARDS = (FILE_ID, "shard_id", "_skipme", "_salvaged")


def pages_of(rows: ListedRows) -> Iterator[tuple[int, range]]:
    """The number of each page, and its rows."""
    first = 0
    for page in rows.pages.tolist():
        stop = first + rows.kept.tally.rows.item(page)
        yield page, range(first, stop)
        first = stop
        if isinstance(rows.manifest.pages, StoredPages):
            rows.manifest.pages.blocks.release()


def each_row(rows: ListedRows) -> Iterator[int]:
    return (row for _, own in pages_of(rows) for row in own)


def portable(rows: ListedRows, row: int) -> Record:
    """The keys that a row's line has, less those that say where it lay in its shards."""
    line = rows.line(row)
    values = ((key, line.get(key)) for key in rows.manifest.names if key not in _OF_THE_SHARDS)
    return {key: value for key, value in values if value is not None}
