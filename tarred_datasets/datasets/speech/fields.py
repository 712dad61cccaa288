"""The manifest fields that a sample carries. A field's whole column decides its form, so every batch has the same."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.catalogs.nemo.pages import LinePages
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns

NUMBERS, ARRAYS, VALUES = "numbers", "arrays", "values"


class Field(NamedTuple):
    """`dtype` is that of its numbers, `str` for plain text, or else `object`.

    `absent` is the number of a line that has none, and `inner` is an array's shape past its first axis.
    """

    name: str
    form: str
    dtype: type = object
    inner: tuple[int, ...] = ()
    absent: float | None = None

    @classmethod
    def of(cls, name: str, rows: ListedRows, pad_values: Mapping[str, float]) -> "Field":
        if name == "offset":  # Every sample has one, whether or not a line says so.
            return cls(name, NUMBERS, np.float64, absent=pad_values.get(name, 0.0))
        kind = pa.large_string() if name == FILE_ID else rows.schema.field(name).type
        inner = None
        if kind == columns.MIXED or _is_list(kind):
            found = rows.derive("form", name, lambda: _survey(rows.manifest.pages, name), quiet=True).table
            kind, inner = found.schema.types[0], json.loads(found.schema.metadata[b"inner"])
        if (dtype := _dtype_of(kind)) is None:
            return cls(name, VALUES, str if inner is None and kind in (pa.string(), pa.large_string()) else object)
        if inner is not None:
            return cls(name, ARRAYS, dtype, tuple(inner))
        absent = pad_values.get(name)
        whole = absent is None or (math.isfinite(absent) and dtype(absent) == absent)
        return cls(name, NUMBERS, dtype if whole else np.float64, absent=absent)

    def read(self, line: Line) -> Any:
        value = line.get(self.name)
        if self.form == VALUES:
            return value
        if self.form == ARRAYS:
            return np.array(value, self.dtype) if value else np.zeros((0, *self.inner), self.dtype)
        if value is None and (value := self.absent) is None:
            raise ManifestError(
                f"{line.place} has no number under {self.name!r}. Add it, select the other lines, or say what stands "
                f"in for it: pad_values={{{self.name!r}: -1}}."
            )
        return self.dtype(value).item()


def require_column(rows: ListedRows, name: str, argument: str) -> None:
    manifest = rows.manifest
    if name not in manifest.names:
        raise ManifestError(
            f"No line of {manifest.name} has the {name!r} that {argument} names. "
            f"{arguments.nearest(name, manifest.names)}"
        )


def _survey(pages: LinePages, name: str) -> pa.Table:
    """An empty table with the type of a column's innermost values, or null if they are not alike.

    Its metadata has the shape of the column's lists past their first axis, or null if it has no lists.
    """
    schema, lengths, has_gaps = pa.schema({name: pa.null()}), defaultdict[int, set[int | None]](set), False
    try:
        for table in map(pages.table, np.flatnonzero(pages.sizes).tolist()):
            column = table[name].chunk(0) if name in table.column_names else pa.nulls(0)
            if column.type == columns.MIXED:  # Lists are stored so too, unless Arrow itself has parsed the file.
                column = pa.array(columns.values(column))
            schema = pa.unify_schemas([schema, pa.schema({name: column.type})], promote_options="permissive")
            depth = 0
            while _is_list(column.type):
                lengths[depth].update(pc.unique(pc.list_value_length(column)).to_pylist())
                column, depth = pc.list_flatten(column), depth + 1
            has_gaps |= bool(depth and column.null_count)
        kind = schema.types[0]
    except (pa.ArrowException, OverflowError):
        kind = pa.null()
    while _is_list(kind):
        kind = kind.value_type
    inner = [own for depth, own in sorted(lengths.items()) if depth]
    if has_gaps or any(len(own) != 1 for own in inner):
        kind, inner = pa.null(), []
    shape = [own.pop() for own in inner] if lengths else None
    return pa.schema({name: kind}, {"inner": json.dumps(shape)}).empty_table()


def _dtype_of(kind: pa.DataType) -> type | None:
    if pa.types.is_boolean(kind):
        return np.bool_
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return np.int64
    return np.dtype(f"float{kind.bit_width}").type if pa.types.is_floating(kind) else None


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
