"""Speech manifests as one table, with aliases resolved and the columns that every reader needs checked."""

import bisect
import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tarred_datasets.engine.lines import FILE_ID, Line, Lines, accessors
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import ParseFunc, Record, line_numbers, records
from tarred_datasets.formats.stored_index import catalog_folder
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.cache import Cache, Stored
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import MANIFESTS, PathLike, Paths
from tarred_datasets.storage.threads import in_threads

PATH_KEYS = ("audio_filename", "audio_filepath", "context")
DURATION_KEYS = ("duration", "context_duration")

_DOWNLOADS = 16  # Remote manifests that are fetched at once.
_NOT_OF_THE_CLIP = (FILE_ID, "shard_id", "_skipme", "_salvaged")


class AudioManifest(Lines):
    """All lines of one or more manifests, in order. A *line* is an index into them that skips blank lines.

    Whatever the files call them, `audio_filepath` holds the path, and `duration`, `offset` and `shard_id` are floats
    with NaN for none. Every other key is a column as written.
    """

    whole_clips = False  # Whether the durations only describe the clips, which are then read to their ends.

    def __init__(self, stored: Stored, files: list[File], cache: Cache | None) -> None:
        """`stored` is from `combine`, with a part for each of `files`. Without a cache, nothing derived is kept."""
        super().__init__(stored, files[0].location)
        self.files = files
        self.bounds: list[int] = json.loads(self.table.schema.metadata[b"bounds"])
        self._cache = cache
        self._line_numbers: dict[int, Sequence[int]] = {}
        pa.default_memory_pool().release_unused()

    def __len__(self) -> int:
        return self.bounds[-1]

    @cached_property
    def field(self) -> dict[str, columns.Column]:
        field = accessors(self.table)
        path = field["audio_filepath"]
        field[FILE_ID] = lambda line: file_id(path(line))
        return field

    def file_ids(self) -> pa.Array:
        """The file ID of every line."""
        return file_ids(self.table["audio_filepath"].chunk(0))

    def portable(self, line: int) -> Record:
        """The keys that a line has, less those that say where it lay in its shards."""
        return {
            key: value for key, value in Line(self, line).items() if value is not None and key not in _NOT_OF_THE_CLIP
        }

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        """A table that depends only on these manifests and `key`, from the cache if it can be there."""
        return derived(self.files, self._cache, kind, key, build, quiet)

    def numbers(self, name: str) -> NDArray[np.float64]:
        """The whole of `duration`, `offset` or `shard_id`, without a copy."""
        if name not in self.table.column_names:
            return np.broadcast_to(np.nan, len(self))
        array: NDArray[np.float64] = self.table[name].chunk(0).to_numpy()
        return array

    def numbers_at(self, name: str, lines: list[int]) -> list[float]:
        return list(map(self.field[name], lines)) if name in self.names else [math.nan] * len(lines)

    def beside(self, line: int, path: str) -> str:
        """A path from the line, made absolute if it exists beside the line's manifest."""
        near = os.path.join(os.path.dirname(self.files[self.file_of(line)].location), path)
        return os.path.abspath(near) if os.path.isfile(near) else os.path.expanduser(path)

    def place(self, line: int) -> str:
        """The file and line number, for a message."""
        file = self.file_of(line)
        if file not in self._line_numbers:  # Once per file: a lost shard asks for thousands of its lines.
            self._line_numbers[file] = line_numbers(self.files[file])
        return _place(self.files[file].location, line - self.bounds[file], self._line_numbers[file])

    def file_of(self, line: int) -> int:
        return bisect.bisect_right(self.bounds, line) - 1


def read_manifest(paths: Paths, storage: Storage, parse_func: ParseFunc | None = None) -> AudioManifest:
    files = storage.find(paths, MANIFESTS)
    cache = None if parse_func else storage.cache  # What a function returns cannot be told from its name.

    def build() -> pa.Table:
        return _build(files, parse_func)

    stored = derived(files, cache, "manifest", None, build)
    if cache is not None and columns.may_be_rounded(stored.table):  # Release 0.1.0 stored large integers as floats.
        stored = derived(files, cache, "manifest", "exact", build)
    return AudioManifest(stored, files, cache)


def derived(
    files: list[File], cache: Cache | None, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False
) -> Stored:
    """A table that depends only on the files and `key`. `tarred index` may have left it beside them."""
    if cache is None:
        return Stored(build())
    beside = None if files[0].origin else catalog_folder(files[0].location)
    return cache.table(kind, [files, key], build, beside, quiet)


def as_manifest(
    given: Paths | AudioManifest,
    cache_dir: PathLike | None,
    storage_options: Mapping[str, Any] | None,
    parse_func: ParseFunc | None = None,
) -> AudioManifest:
    if isinstance(given, AudioManifest):
        return given
    return read_manifest(given, Storage(cache_dir, storage_options), parse_func)


def file_id(path: str) -> str:
    """The base name without its last extension."""
    base = path.rpartition("/")[2].rpartition("\\")[2] if "/" in path or "\\" in path else path
    return base.rpartition(".")[0] or base


def file_ids(paths: pa.Array) -> pa.Array:
    """`file_id` of each path, from the bytes of the whole column at once."""
    _, offsets, data = paths.buffers()
    bounds = np.frombuffer(offsets, np.int64)[paths.offset :][: len(paths) + 1]
    codes = np.frombuffer(data or b"", np.uint8)

    def last_before_each_end(found: NDArray[np.bool_]) -> NDArray[np.int64]:
        places = np.concatenate([[-1], np.flatnonzero(found)])
        return places[np.searchsorted(places, bounds[1:]) - 1]

    starts = np.maximum(last_before_each_end((codes == ord("/")) | (codes == ord("\\"))) + 1, bounds[:-1])
    dots = last_before_each_end(codes == ord("."))
    stops = np.where(dots > starts, dots, bounds[1:])
    # Over the same bytes, every other string of this array is an ID, and the rest are what lies between them.
    cuts = np.stack([starts, stops], axis=1).ravel()
    pieces = pa.LargeStringArray.from_buffers(len(cuts) - 1, pa.py_buffer(cuts), data or pa.py_buffer(b""))
    return pieces.take(np.arange(0, len(cuts), 2))


def number(value: object) -> float | None:
    """A duration, offset or shard number as people write it: NaN for none, None if it is not one."""
    if value is None or value == "":
        return math.nan
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value) if 0 <= float(value) < math.inf else None
    return None


def first_of(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def number_in(record: Mapping[str, Any], keys: Sequence[str]) -> float:
    """The first of the keys as `number` reads it. The error names no place."""
    if (found := number(value := first_of(record, keys))) is None:
        raise ManifestError(f"its {keys[0]} is {value!r}. Write a number of at least 0, with a point for decimals.")
    return found


def is_set(flag: object) -> bool:
    """Whether a `_skipme` value drops its line. Any reason does; a quoted "false" or "0" does not."""
    return bool(flag) and not (isinstance(flag, str) and flag.strip().lower() in ("false", "0"))


def _build(files: Sequence[File], parse_func: ParseFunc | None) -> pa.Table:
    def parse(file: File) -> pa.Table:
        return _normalise(columns.parse(file, parse_func), file, parse_func)

    remote = parse_func is None and any(file.origin for file in files)
    tables = in_threads(parse, files, _DOWNLOADS) if remote else list(map(parse, files))
    if not any(tables):
        raise ManifestError(f"{files[0].location} has no lines. Check the path, and how the manifest was written.")
    return combine(tables)


def combine(tables: list[pa.Table]) -> pa.Table:
    """The files' tables as one, in one chunk. The list is emptied."""
    bounds = list(itertools.accumulate(map(len, tables), initial=0))
    table = columns.concatenate(tables)
    tables.clear()
    for at, name in enumerate(table.column_names):  # One column at a time, so that memory does not double.
        column = table[name].fill_null(math.nan) if name in ("offset", "shard_id") else table[name]
        table = table.set_column(at, name, column.combine_chunks())
    return table.replace_schema_metadata({"bounds": json.dumps(bounds)})


def _normalise(table: pa.Table, file: File, parse_func: ParseFunc | None) -> pa.Table:
    if not len(table):
        return pa.table({})

    def place(row: int) -> str:
        return _place(file.location, row, line_numbers(file))

    paths = _paths(table, place)
    table = with_checked_columns(table, {"audio_filepath": paths}, place)
    # A null duration is allowed and a missing one is not, but a column hides which it was.
    if np.isnan(table["duration"].to_numpy()).any():
        for line, record in records(file, parse_func):
            if not any(key in record for key in DURATION_KEYS):
                raise ManifestError(
                    f"{file.location}, line {line} has no 'duration'. Add it in seconds, or as null if unknown."
                )
    return table


def with_checked_columns(table: pa.Table, given: Mapping[str, Any], place: Callable[[int], str]) -> pa.Table:
    """The table with its numbers and `_skipme` in the form that `AudioManifest` promises, and the given columns."""
    present = set(table.column_names)
    fixed = {**given, "duration": _numbers(table, DURATION_KEYS, place)}
    fixed |= {key: _numbers(table, [key], place) for key in present & {"offset", "shard_id"}}
    if "_skipme" in present:
        fixed["_skipme"] = pa.array(map(is_set, columns.values(table["_skipme"])), pa.bool_())
    return pa.table({name: table[name] for name in table.column_names} | dict(sorted(fixed.items())))


def _paths(table: pa.Table, place: Callable[[int], str]) -> pa.ChunkedArray:
    merged = pa.nulls(len(table), pa.large_string())
    for key in PATH_KEYS:
        if key in table.column_names and merged.null_count:
            column = table[key]
            if column.type != pa.large_string():
                names = [str(name) if isinstance(name, str | int) else None for name in columns.values(column)]
                column = pa.array(names, pa.large_string())
            merged = column if merged.null_count == len(table) else pc.coalesce(merged, column)
    if merged.null_count:
        row = pc.index(merged.is_null(), True).as_py()
        raise ManifestError(f"{place(row)} has no 'audio_filepath'. Add the clip's path as text.")
    return merged


def _numbers(table: pa.Table, keys: Sequence[str], place: Callable[[int], str]) -> NDArray[np.float64]:
    merged = np.full(len(table), np.nan)
    for key in (key for key in keys if key in table.column_names):
        column = table[key]
        if column.type in (pa.float64(), pa.int64()):
            found = column.cast(pa.float64(), safe=False).to_numpy()
        else:
            found = np.array([-1 if (parsed := number(item)) is None else parsed for item in columns.values(column)])
        if (wrong := (found < 0) | np.isinf(found)).any():
            row = int(wrong.argmax())
            raise ManifestError(
                f"{place(row)} has {key} {columns.values(column.slice(row, 1))[0]!r}. Write a number of at least 0, "
                "with a point for decimals."
            )
        merged = np.where(np.isnan(merged), found, merged)
    return merged


def _place(path: str, row: int, numbers: Sequence[int]) -> str:
    return f"{path}, line {numbers[row]}" if row < len(numbers) else f"{path}, entry {row + 1}"
