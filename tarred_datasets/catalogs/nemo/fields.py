"""The fields of a manifest that every reader needs: their aliases, their checks, and the names of clips."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns

PATH_KEYS = ("audio_filename", "audio_filepath", "context")
DURATION_KEYS = ("duration", "context_duration")

CHANNEL_PATHS = "_channel_filepaths"
"""Where a line's path is a list, with a file for each channel, this column has it. `audio_filepath` has the first."""

TRACKS = "_channels"
"""The channels of its file that a line's clip is made of, if not all."""

_DEFAULTS = {"offset": math.nan, "shard_id": math.nan, "_skipme": False}


class OwnKeys(NamedTuple):
    """The keys by which a line gives a further clip a cut of its own, and its own `TRACKS`."""

    offset: str
    duration: str
    tracks: str

    @classmethod
    def of(cls, key: str) -> "OwnKeys":
        """For "target_filepath" or "target" they are `target_offset`, `target_duration` and `_target_channels`."""
        stem = key.removesuffix("_filepath")
        return cls(f"{stem}_offset", f"{stem}_duration", f"_{stem}{TRACKS}")


def file_id(path: str) -> str:
    """The base name without its last extension."""
    base = path.rpartition("/")[2].rpartition("\\")[2] if "/" in path or "\\" in path else path
    return base.rpartition(".")[0] or base


def file_ids(paths: pa.Array) -> pa.Array:
    """`file_id` of each path."""
    return base_names(paths, with_extensions=False)


def file_ids_in(table: pa.Table, id_column: str | None) -> pa.Array:
    """Each line's value in `id_column`, and where it has none, the `file_id` of its path."""
    given = columns.whole(table[id_column]) if id_column in table.column_names else None
    if given is not None and not given.null_count:
        return given
    of_paths = file_ids(columns.whole(table["audio_filepath"]))
    return of_paths if given is None else pc.coalesce(given, of_paths)


def base_names(paths: pa.Array, with_extensions: bool = True) -> pa.Array:
    """From the bytes of the whole column at once."""
    _, offsets, data = paths.buffers()
    bounds = np.frombuffer(offsets, np.int64)[paths.offset :][: len(paths) + 1]
    first = bounds.item(0)
    codes = np.frombuffer(data or b"", np.uint8)[first : bounds.item(-1)]

    def last_before_each_end(found: NDArray[np.bool_]) -> NDArray[np.int64]:
        places = np.concatenate([[-1], np.flatnonzero(found) + first])
        return places[np.searchsorted(places, bounds[1:]) - 1]

    starts, stops = bounds[:-1], bounds[1:]
    if (separators := (codes == ord("/")) | (codes == ord("\\"))).any():
        starts = np.maximum(last_before_each_end(separators) + 1, starts)
    elif with_extensions:
        return paths
    if not with_extensions:
        dots = last_before_each_end(codes == ord("."))
        stops = np.where(dots > starts, dots, stops)
    # Over the same bytes, every other string of this array is a name, and the rest are what lies between them.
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


def with_defaults(table: pa.Table) -> pa.Table:
    """Stacked tables in one chunk, with values for the checked columns that only some of them had."""
    for at, name in enumerate(table.column_names):
        column = table[name].fill_null(_DEFAULTS[name]) if name in _DEFAULTS else table[name]
        table = table.set_column(at, name, columns.whole(column))
    return table


def with_checked_columns(table: pa.Table, given: Mapping[str, Any], place: Callable[[int], str]) -> pa.Table:
    """The table with its numbers and `_skipme` in the form that `AudioManifest` promises, and the given columns."""
    present = set(table.column_names)
    fixed = {**given, "duration": _numbers(table, DURATION_KEYS, place)}
    fixed |= {key: _numbers(table, [key], place) for key in present & {"offset", "shard_id"}}
    if "_skipme" in present:
        fixed["_skipme"] = pa.array(map(is_set, columns.values(table["_skipme"])), pa.bool_())
    return pa.table({name: table[name] for name in table.column_names} | dict(sorted(fixed.items())))


def path_columns(table: pa.Table, place: Callable[[int], str]) -> dict[str, Any]:
    """`audio_filepath`, and `CHANNEL_PATHS` if any line has several files."""
    found = {"audio_filepath": paths_in(table, place)}
    if "audio_filepath" in table.column_names and table["audio_filepath"].type != pa.large_string():
        lists = [own if is_path_list(own) and len(own) > 1 else None for own in columns.values(table["audio_filepath"])]
        if any(lists):
            found[CHANNEL_PATHS] = columns.from_records([{CHANNEL_PATHS: own} for own in lists])[CHANNEL_PATHS]
    return found


def is_path_list(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def paths_in(table: pa.Table, place: Callable[[int], str]) -> pa.ChunkedArray:
    merged = pa.nulls(len(table), pa.large_string())
    for key in PATH_KEYS:
        if key in table.column_names and merged.null_count:
            column = table[key]
            if column.type != pa.large_string():
                firsts = (name[0] if is_path_list(name) else name for name in columns.values(column))
                names = [str(name) if isinstance(name, str | int) else None for name in firsts]
                column = pa.array(names, pa.large_string())
            merged = column if merged.null_count == len(table) else pc.coalesce(merged, column)
    if merged.null_count:
        row = pc.index(merged.is_null(), True).as_py()
        if "type" in table.column_names and str(columns.values(table["type"].slice(row, 1))[0]).endswith("Cut"):
            raise ManifestError(
                f"{place(row)} is one of Lhotse's cuts, where a line of a NeMo manifest is expected. Give the cuts by "
                "themselves as a dataset's data. To read both kinds, join two datasets in a td.Mix."
            )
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
