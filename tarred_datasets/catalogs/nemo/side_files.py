"""Side files: JSON Lines that say more of a dataset's samples, which they name by one field."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.manifest import place_in
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns, json_tables
from tarred_datasets.formats.json_lines import line_numbers
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.files import File

NO_LINE = -1


class SideFiles:
    """`table` has all their lines, and `names` the field `on` of each as text. `notes` are for warnings."""

    def __init__(self, files: Sequence[File], on: str) -> None:
        self._files, self._on = files, on
        pieces = [(table, numbers) for table, numbers in json_tables.parse(files) if len(table)]
        if not pieces:
            raise ManifestError(f"{files[0].location} has no lines. Check the path, and how the file was written.")
        self._file_of = np.concatenate([numbers for _, numbers in pieces])
        self.table = columns.concatenate([table for table, _ in pieces]).combine_chunks()
        self.names = self._names()
        self.notes = self._repeats()

    def lines_named(self, names: pa.Array) -> Ints:
        """The first line with each of the names, or `NO_LINE`."""
        lines: Ints = pc.index_in(names, value_set=self.names).fill_null(NO_LINE).to_numpy()
        return lines

    def place(self, line: int) -> str:
        number = self._file_of.item(line)
        file = self._files[number]
        return place_in(file.location, line - int(self._file_of.searchsorted(number)), line_numbers(file))

    def _names(self) -> pa.Array:
        present = self.table.column_names
        names = as_names(self.table[self._on]) if self._on in present else pa.nulls(len(self.table))
        if names.null_count:
            line = pc.index(names.is_null(), True).as_py()
            others = "" if self._on in present else f" {arguments.nearest(self._on, present)}"
            raise ManifestError(
                f"{self.place(line)} has no {self._on!r} to join on. Add it, or give another field as `on`.{others}"
            )
        return names

    def _repeats(self) -> list[str]:
        """Ranks that pad their last batch write some samples twice, so lines that agree are no error."""
        firsts = self.lines_named(self.names)
        if not len(later := np.flatnonzero(firsts != np.arange(len(firsts)))):
            return []
        for name in self.table.column_names:
            pairs = zip(*(columns.values(self.table[name].take(own)) for own in (firsts[later], later)), strict=True)
            for line, (first, other) in zip(later.tolist(), pairs, strict=True):
                if _as_text(first) != _as_text(other):
                    raise ManifestError(
                        f"{self.place(line)} repeats the {self._on} {self.names[line].as_py()!r} of "
                        f"{self.place(firsts.item(line))}, with another {name!r}. Remove one of them."
                    )
        line = later.item(0)
        return [
            f"{len(later):,} side line(s) repeat an earlier one, and count once. The first is {self.place(line)}, "
            f"with the {self._on} {self.names[line].as_py()!r}."
        ]


def as_names(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """As text, so that the speaker 17 of one file is the speaker "17" of another."""
    if column.type == pa.large_string():
        return columns.whole(column) if isinstance(column, pa.ChunkedArray) else column
    return pa.array([None if value is None else _as_text(value) for value in columns.values(column)], pa.large_string())


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, default=str, sort_keys=True)
