"""Files of JSON lines as a stream of Arrow tables: parsed by pyarrow in threads if it can, else line by line.

A column gets the type that it would if its file were parsed in one piece, since stored digests depend on that.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import MOST_KEYS, ParseFunc, records
from tarred_datasets.formats.screening import is_tame
from tarred_datasets.formats.spill import Spill
from tarred_datasets.formats.text_files import read_utf8, utf8_blocks
from tarred_datasets.storage.files import File
from tarred_datasets.storage.threads import ahead, in_threads

Piece = tuple[pa.Table, NDArray[np.int64]]
"""Some lines, and for each the number of its file."""

PIECE_BYTES = 8 << 20

_BLOCK_BYTES = 4 << 20
_SCREENED_BYTES = 1 << 20
_THREADS = 4
_DOWNLOADS = 8  # Remote files that each thread fetches at once.
_USUAL_RATIO = 8  # Of a compressed file's content to its size.
_LONG_INTEGER = re.compile(rb"[:,\[]\s*+-?\d{16,}+(?![.eE])")


def parse(files: Sequence[File], parse_func: ParseFunc | None = None, scratch: Path | None = None) -> Iterator[Piece]:
    """All lines in order. Small files are parsed together, and a large one in parts that wait in `scratch`."""
    batches = list(_batches(files))
    parsed = ([] for _ in batches) if parse_func else ahead(partial(_of_small, files), batches, _THREADS)
    for batch, pieces in zip(batches, parsed, strict=True):
        yield from pieces
        for number in () if pieces else batch:
            for table in _of_any(files[number], parse_func, scratch):
                yield table, np.full(len(table), number)


def _text_bytes(file: File) -> int:
    """A guess."""
    if file.size < 0:
        return PIECE_BYTES + 1
    return file.size * (1 if file.location.lower().endswith((".json", ".jsonl")) else _USUAL_RATIO)


def _batches(files: Sequence[File]) -> Iterator[range]:
    first, size = 0, 0
    for number, own in enumerate(map(_text_bytes, files)):
        if size + own > PIECE_BYTES and number > first:
            yield range(first, number)
            first, size = number, 0
        size += own
    yield range(first, len(files))


def _of_small(files: Sequence[File], batch: range) -> list[Piece]:
    """Nothing for a large file."""
    own = files[batch.start : batch.stop]
    if _text_bytes(own[0]) > PIECE_BYTES:
        return []
    texts = in_threads(read_utf8, own, _DOWNLOADS) if any(file.origin for file in own) else list(map(read_utf8, own))
    texts = [text if text.endswith(b"\n") or not text else text + b"\n" for text in texts]
    if len(texts) > 1 and (table := _quickly(b"".join(texts))) is not None:
        counts = [text.count(b"\n") for text in texts]
        if sum(counts) == len(table) and all(map(_is_same_in_any_file, table.schema.types)):
            return [(table, np.repeat(batch, counts))]
    pieces = []
    for number, text in zip(batch, texts, strict=True):
        if (table := _quickly(text)) is None:
            table = columns.from_stream(record for _, record in records(files[number]))
        pieces.append((table, np.full(len(table), number)))
    return pieces


def _is_same_in_any_file(kind: pa.DataType) -> bool:
    """Objects get the keys of all others that are parsed with them, and whole numbers in lists may become floats."""
    if pa.types.is_list(kind):
        return kind.value_type != pa.float64() and _is_same_in_any_file(kind.value_type)
    return not pa.types.is_struct(kind)


def _of_any(file: File, parse_func: ParseFunc | None, scratch: Path | None) -> Iterator[pa.Table]:
    if parse_func is None:
        with Spill(scratch) as spill:
            if (schema := _spill_quickly(file, spill)) is not None:
                yield from (columns.conform(table, schema) for table in spill)
                return
    with Spill(scratch) as spill:
        types = columns.Types()
        for table in columns.in_blocks(record for _, record in records(file, parse_func)):
            types.add(table)
            spill.append(table)
        yield from (columns.conform(table, types.schema()) for table in spill)


def _spill_quickly(file: File, spill: Spill) -> pa.Schema | None:
    """The schema of the whole file, or None if pyarrow cannot parse it."""
    types = columns.Types()
    for table in ahead(_quickly, utf8_blocks(file, PIECE_BYTES), _THREADS):
        if table is None:
            return None
        types.add(table)
        spill.append(table)
    schema = types.inferred_schema()
    return None if schema is None or len(schema) > MOST_KEYS else schema


def _quickly(data: bytes) -> pa.Table | None:
    if not is_tame(data[at : at + _SCREENED_BYTES] for at in range(0, len(data), _SCREENED_BYTES)):
        return None

    def read(schema: pa.Schema | None) -> pa.Table:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES),
            pyarrow.json.ParseOptions(explicit_schema=schema),
        )

    try:
        table = read(None)
        # pyarrow takes text such as "2020-01-01" for a time.
        schema = pa.schema([field.with_type(_without_times(field.type)) for field in table.schema])
        if schema != table.schema:
            table = read(schema)
        table.validate(full=True)
        table = _with_large_strings(table)
        rounded = columns.may_be_rounded(table)
    except pa.ArrowException:
        return None
    # pyarrow makes floats of integers past int64, and of all integers in a column that also has fractions.
    return _with_exact_columns(table, rounded, data) if rounded and _LONG_INTEGER.search(data) else table


def _with_large_strings(table: pa.Table) -> pa.Table:
    parts = [columns.as_type(part, pa.large_string()) if part.type == pa.string() else part for part in table.columns]
    return pa.table(parts, table.column_names)


def _with_exact_columns(table: pa.Table, names: list[str], data: bytes) -> pa.Table | None:
    """Read some columns again, line by line. The others keep their types."""
    lines = (json.loads(line) for line in data.splitlines() if line.strip())
    try:
        exact = columns.from_stream({name: line.get(name) for name in names} for line in lines)
    except (ValueError, AttributeError):
        return None
    if len(exact) != len(table):
        return None
    return pa.table({name: (exact if name in names else table)[name] for name in table.column_names})


def _without_times(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_without_times(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_times(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind
