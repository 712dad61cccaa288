"""Records to Arrow columns and back. A column whose values differ in type is stored as their JSON."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets.formats.json_lines import Record
from tarred_datasets.storage.blocks import as_numpy

Column = Callable[[int], Any]

MIXED = pa.large_binary()  # JSON has no bytes, so this type is free to mark such columns.

_BLOCK_RECORDS = 50_000
_EXACT_IN_FLOAT = 1 << 53  # From here on, neighbouring integers share a float.
_PLAIN = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def in_blocks(lines: Iterator[Record]) -> Iterator[pa.Table]:
    return map(from_records, iter(lambda: list(islice(lines, _BLOCK_RECORDS)), []))


def from_stream(lines: Iterator[Record]) -> pa.Table:
    return concatenate(list(in_blocks(lines)))


class Types:
    """The types that columns have in any number of tables, and the schema that holds them all."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[pa.DataType, None]] = {}
        self._large: set[str] = set()

    def add(self, table: pa.Table) -> None:
        for name, kind in zip(table.column_names, table.schema.types, strict=True):
            seen = self._seen.setdefault(name, {})
            if kind != pa.null():
                seen[kind] = None
            if _has_large(table[name], pa.int64()):
                self._large.add(name)

    def schema(self) -> pa.Schema:
        return pa.schema({name: self._common(name) for name in self._seen})

    def inferred_schema(self) -> pa.Schema | None:
        """What pyarrow's parser makes of all lines at once, where it merges objects. None if it would fail."""
        types = {name: self._common(name) for name in self._seen}
        for name in [name for name, kind in types.items() if kind == MIXED]:
            parsed = [pa.schema({name: kind}) for kind in (pa.null(), *self._seen[name]) if kind != MIXED]
            try:
                merged = pa.unify_schemas(parsed, promote_options="permissive")
            except pa.ArrowException:
                return None
            if MIXED not in self._seen[name] and name not in self._large:  # Large integers have to stay exact.
                types[name] = merged.types[0]
        return pa.schema(types)

    def _common(self, name: str) -> pa.DataType:
        seen = self._seen[name].keys()
        if seen == {pa.int64(), pa.float64()} and name not in self._large:
            return pa.float64()
        return MIXED if len(seen) > 1 else next(iter(seen), pa.null())


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with all columns of a schema from `Types`."""
    if table.schema == schema:
        return table
    parts, present = [], set(table.column_names)
    for name, kind in zip(schema.names, schema.types, strict=True):
        part = table[name] if name in present else pa.nulls(len(table))
        if part.type not in (kind, pa.null()) and (kind == MIXED or pa.types.is_nested(kind)):
            part = _as_json(values(part)) if kind == MIXED else pa.array(values(part), kind)
        parts.append(as_type(part, kind))
    return pa.table(parts, schema=schema)


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Stack tables whose columns may differ in presence and type."""
    if not tables:
        return pa.table({})
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables).replace_schema_metadata(None)
    types = Types()
    for table in tables:
        types.add(table)
    schema = types.schema()
    return pa.concat_tables([conform(table, schema) for table in tables]).replace_schema_metadata(None)


def as_type(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == kind:  # pyarrow breaks a list of nulls by casting it, even to its own type.
        return column
    return pa.nulls(len(column), kind) if column.type == pa.null() else column.cast(kind)


def whole(column: pa.ChunkedArray) -> pa.Array:
    """In one chunk, without a copy if it is so already."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def may_be_rounded(table: pa.Table) -> list[str]:
    """The columns with floats so large that they may stand for integers which they do not equal."""
    return [name for name in table.column_names if _has_large(table[name], pa.float64())]


def values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """The column as Python objects, None where a line has none."""
    items: list[Any] = column.to_pylist()
    return [item and json.loads(item) for item in items] if column.type == MIXED else items


def accessor(table: pa.Table, name: str) -> Column:
    """Return a quick function from a row to its value. The table must be in one chunk."""
    if name not in table.column_names or table[name].null_count == len(table):
        return lambda row: None
    array = table[name].chunk(0)
    if array.type == MIXED:
        return lambda row: json.loads(array[row].as_py() or "null")
    if array.type == pa.large_string() and not array.null_count:
        _, offsets, data = array.buffers()
        ends, text = memoryview(np.frombuffer(offsets, np.int64)[array.offset :].data), memoryview(data or b"")
        return lambda row: str(text[ends[row] : ends[row + 1]], "utf-8")
    if array.type in (pa.float64(), pa.int64()) and not array.null_count:
        item: Column = as_numpy(array).item
        return item
    return lambda row: array[row].as_py()


def _has_large(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> bool:
    """Whether a number of that type, at any depth, is too large for a float to tell it from the next integer."""
    if pa.types.is_list(column.type):
        return _has_large(pc.list_flatten(column), kind)
    if pa.types.is_struct(column.type):
        return any(_has_large(field, kind) for field in column.flatten())
    if column.type != kind:
        return False
    ends = pc.min_max(column).as_py().values()
    return any(end is not None and abs(end) >= _EXACT_IN_FLOAT for end in ends)


def from_records(block: list[Record]) -> pa.Table:
    names = dict.fromkeys(name for record in block for name in record) or {"": None}
    return pa.table({str(name): _from_values([record.get(name) for record in block]) for name in names})


def _from_values(items: list[Any]) -> pa.Array:
    types = set(map(type, items)) - {type(None)}
    if not types:
        return pa.nulls(len(items))
    if types == {int, float} and all(type(item) is not int or abs(item) < _EXACT_IN_FLOAT for item in items):
        types = {float}
    kind = _PLAIN.get(types.pop()) if len(types) == 1 else None
    try:
        return _as_json(items) if kind is None else pa.array(items, kind)
    except (OverflowError, pa.ArrowInvalid):
        return _as_json(items)


def _as_json(items: Iterable[Any]) -> pa.Array:
    return pa.array([None if item is None else json.dumps(item, default=_plain).encode() for item in items], MIXED)


def _plain(value: object) -> object:
    """What a parse function may return beyond JSON: NumPy values, tensors and paths."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
