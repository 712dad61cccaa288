"""Lines with a start or an end, which are judged once it is known which of them share a file."""

from collections.abc import Iterator

from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.scratch import Scratch, as_key, from_key
from tarred_datasets.packing.speech.clips import ClipBytes
from tarred_datasets.packing.speech.segments import Bounds


class BoundedLines:
    """A file that lines give different bounds is a recording to cut. Any other may have been cut already."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._table = scratch.table("clip INTEGER, file TEXT, bounds TEXT, place BLOB, fault BLOB")

    def add(self, number: int, source: ClipBytes, record: Record, bounds: Bounds, place: str, fault: str) -> None:
        """`fault` is empty if the bounds fit."""
        values = ascii([record[name] for name in (bounds.start, bounds.end) if name])
        row = number, ascii((source.file.location, source.start)), values, as_key(place), as_key(fault)
        self._scratch.execute(f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?)", row)

    def unfit(self) -> Iterator[tuple[int, str, str, bool]]:
        """Each such line's number, place and fault, and whether its file is a recording to cut."""
        recordings = f"SELECT file FROM {self._table} GROUP BY file HAVING min(bounds) != max(bounds)"
        query = f"SELECT clip, place, fault, file IN ({recordings}) FROM {self._table} WHERE fault != ? ORDER BY rowid"
        for number, place, fault, is_recording in self._scratch.execute(query, (as_key(""),)):
            yield number, from_key(place), from_key(fault), bool(is_recording)
