"""Speech manifests as one table, with aliases resolved and the columns that every reader needs checked."""

import bisect
import itertools
import json
import os
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.fields import file_id, with_defaults
from tarred_datasets.engine.lines import FILE_ID, Lines, accessors
from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import line_numbers
from tarred_datasets.storage.cache import Cache, Stored
from tarred_datasets.storage.files import File


class AudioManifest(Lines):
    """All lines of one or more manifests, in order. A *line* is an index into them that skips blank lines.

    Whatever the files call them, `audio_filepath` holds the path, and `duration`, `offset` and `shard_id` are floats
    with NaN for none. Every other key is a column as written.
    """

    whole_clips = False  # Whether the durations only describe the clips, which are then read to their ends.

    id_column: str | None = None
    """The column that has the lines' file IDs. A line without one there goes by its path."""

    def __init__(self, stored: Stored, files: list[File], cache: Cache | None) -> None:
        """`stored` is from `combine`, with a part for each of `files`. Without a cache, nothing derived is kept."""
        super().__init__(stored, files[0].location)
        self.files = files
        self.bounds: list[int] = json.loads(self.table.schema.metadata[b"bounds"])
        self._cache = cache
        self._line_numbers: dict[int, Sequence[int]] = {}

    def __len__(self) -> int:
        return self.bounds[-1]

    @cached_property
    def field(self) -> dict[str, columns.Column]:
        return self.accessors_of(self.table)

    def accessors_of(self, table: pa.Table) -> dict[str, columns.Column]:
        """`field`, for a table with some of the lines."""
        field = accessors(table)
        path = field["audio_filepath"]
        if self.id_column is not None and self.id_column in table.column_names:
            given = field[self.id_column]
            field[FILE_ID] = lambda line: file_id(path(line)) if (own := given(line)) is None else own
        else:
            field[FILE_ID] = lambda line: file_id(path(line))
        return field

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        """A table that depends only on these manifests and `key`, from the cache if it can be there."""
        return Stored(build()) if self._cache is None else self._cache.table(kind, [self.files, key], build, quiet)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """The whole of `duration`, `offset` or `shard_id`, without a copy."""
        if name not in self.table.column_names:
            return np.broadcast_to(np.nan, len(self))
        array: NDArray[np.float64] = self.table[name].chunk(0).to_numpy()
        return array

    def beside(self, line: int, path: str) -> str:
        """A path from the line, made absolute if it exists beside the line's manifest."""
        near = os.path.join(os.path.dirname(self.files[self.file_of(line)].location), path)
        return os.path.abspath(near) if os.path.isfile(near) else os.path.expanduser(path)

    def place(self, line: int) -> str:
        """The file and line number, for a message."""
        file = self.file_of(line)
        if file not in self._line_numbers:  # Once per file: a lost shard asks for thousands of its lines.
            self._line_numbers[file] = line_numbers(self.files[file])
        return place_in(self.files[file].location, line - self.bounds[file], self._line_numbers[file])

    def file_of(self, line: int) -> int:
        return bisect.bisect_right(self.bounds, line) - 1


def combine(tables: list[pa.Table]) -> pa.Table:
    """The files' tables as one, in one chunk. The list is emptied."""
    bounds = list(itertools.accumulate(map(len, tables), initial=0))
    table = columns.concatenate(tables)
    tables.clear()
    return with_defaults(table).replace_schema_metadata({"bounds": json.dumps(bounds)})


def home_of(manifest: str) -> str:
    """The folder whose tars a manifest is usually for."""
    return os.path.dirname(manifest).removesuffix("/sharded_manifests")


def place_in(path: str, row: int, numbers: Sequence[int]) -> str:
    return f"{path}, line {numbers[row]}" if row < len(numbers) else f"{path}, entry {row + 1}"
