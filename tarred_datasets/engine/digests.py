"""Digests of columns that do not depend on how Arrow happens to hold them. Stored states depend on every byte."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets.formats.columns import values
from tarred_datasets.plan.hashing import Ints

CHUNK = 1 << 16
"""So many values are copied at a time, which bounds the memory that a digest takes."""


def digest_column(column: pa.Array, entries: Ints) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(entries), CHUNK):
        digest.update(as_bytes(column.take(entries[start : start + CHUNK])))
    return digest.hexdigest()


def as_bytes(column: pa.Array) -> bytes:
    """The values with a zero after each: text as it is, nothing for none, and anything else as JSON."""
    if column.type != pa.large_string():
        texts = [value if isinstance(value, str | None) else json.dumps(value, default=str) for value in values(column)]
        column = pa.array(texts, pa.large_string())
    empty, zero = (pa.scalar(text, pa.large_string()) for text in ("", "\0"))
    _, offsets, data = pc.binary_join_element_wise(column.fill_null(""), empty, zero).buffers()
    return bytes(data[: np.frombuffer(offsets, np.int64)[len(column)]])


def quick_digest(column: pa.Array) -> int:
    """64 bits for a column of one shard, from its buffers where its type allows. It is 0 if it has no values."""
    if column.null_count == len(column):
        return 0
    digest = hashlib.sha256()
    for part in _content(column):
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little")


def _content(column: pa.Array) -> Iterator[Any]:
    kind = column.type
    if column.null_count:
        yield np.packbits(column.is_null().to_numpy(zero_copy_only=False))
        column = column.drop_null()
    if not len(column):
        return
    if kind in (pa.large_string(), pa.large_binary()):
        _, offsets, data = column.buffers()
        ends = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
        yield from (ends[1:] - ends[:-1], data[ends.item(0) : ends.item(-1)] if data else b"")
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        yield column.to_numpy(zero_copy_only=False)
    elif pa.types.is_list(kind):
        yield pc.list_value_length(column).to_numpy()
        yield from _content(column.flatten())
    elif pa.types.is_struct(kind):
        for field, part in zip(kind, column.flatten(), strict=True):
            yield field.name.encode()
            yield from _content(part)
    else:
        yield as_bytes(column.cast(pa.large_string()) if kind == pa.string() else column)
