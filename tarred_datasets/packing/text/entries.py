"""What is packed of one record, be it a line of JSON, a row of a table or a Python object."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa

from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.tokens.options import FIELDS, TokenOptions
from tarred_datasets.formats.tokens.values import MARKING_KEYS, documents_of


class ReadyIds(NamedTuple):
    """`mask` is True on the labels, or None if all are."""

    tokens: Array
    mask: Array | None = None


Content: TypeAlias = str | ReadyIds | list[dict[str, Any]]
"""A text, ready token IDs, or a conversation."""

Entry: TypeAlias = tuple[Content, int, str | int | None]
"""The content, its weight and its ID. The weight, at least 1, is its characters or its tokens: what work is cut by."""

NO_TOKENIZER = "Give either a tokenizer, or train_vocab_size to have one trained"

T = TypeVar("T")

_MISSING = object()
_MOST_ID = (1 << 32) - 1


class UnusableRecord(Exception):
    """The message goes on from the record's place: "a.jsonl, line 2 ..."."""


@dataclass(frozen=True)
class Fields:
    """`field` and `id_field` are keys (dotted if nested), columns from 0, or names in a TSV header.

    Without a `field`, a record gives the first of `default_keys` that is not null, and a row its `default_column`.
    With `is_shared`, the other side of a pair comes from the same records. With `reads_marks`, padding and labels of
    ready token IDs are told by the keys beside them, as in token files.
    """

    field: str | int | None
    id_field: str | int | None
    default_keys: tuple[str, ...]
    default_column: int
    has_tokenizer: bool
    unit: str = "line"
    is_shared: bool = False
    reads_marks: bool = False

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return self.default_keys if self.field is None else (str(self.field),)

    @property
    def column(self) -> str | int:
        return self.default_column if self.field is None else self.field

    def columns_among(self, names: Collection[str], may_have_nulls: Callable[[str], bool]) -> list[str]:
        """The columns of a table that have to be read. A later default is needed only where the earlier are null."""
        columns = (key if key in names else key.partition(".")[0] for key in self.keys)
        found = [name for name in columns if name in names]
        if not found:
            raise UnusableRecord(f"has no column {self.keys[0]!r}, only {list(names)!r:.300}. Name the right field.")
        last = next((at for at, name in enumerate(found[:-1]) if not may_have_nulls(name)), len(found))
        contents = found[: last + 1]
        ids = () if self.id_field is None else (str(self.id_field), str(self.id_field).partition(".")[0])
        marks = MARKING_KEYS if self.reads_marks and any(name in FIELDS for name in contents) else ()
        return list(dict.fromkeys([*contents, *(name for name in (*ids, *marks) if name in names)]))

    def entry(self, record: Any) -> Entry:
        """A record that is no dict and no row of texts is the content itself."""
        value, own_id, marks = record, _MISSING, {}
        if type(record) is dict or isinstance(record, Mapping):
            key = self.keys[0]
            if type(value := _looked_up(record, key)) is not str:
                key, value = self._first_filled(record)
            if self.field is None and key == "messages" and isinstance(value, str):
                raise UnusableRecord(
                    "has a string under 'messages'. Make it a list of messages, or name the field to pack it as text."
                )
            if self.id_field is not None:
                own_id = _looked_up(record, str(self.id_field))
            if self.reads_marks and key in FIELDS:
                marks = {name: record[name] for name in MARKING_KEYS if record.get(name) is not None}
        elif isinstance(record, tuple) and any(isinstance(cell, str) for cell in record):
            value, own_id = _cell(record, self.column), _cell(record, self.id_field)
        elif isinstance(record, int | float):
            value = _MISSING
        content, weight = self._content(value)
        if marks and isinstance(content, ReadyIds):
            content = _marked(content.tokens, marks)
        return content, weight, None if self.id_field is None else self._id(own_id)

    def _first_filled(self, record: Mapping[str, Any]) -> tuple[str, Any]:
        """A key and its value. Where texts and conversations are mixed, each record has null for the other."""
        otherwise = _MISSING
        for key in self.keys:
            if (value := _looked_up(record, key)) is _MISSING:
                continue
            if not _is_null(value):
                return key, value
            otherwise = None
        return "", otherwise

    def _content(self, value: Any) -> tuple[Content, int]:
        if type(value) is not str:
            if hasattr(value, "__array__") and not isinstance(value, np.generic):
                return _token_ids(value)
            if isinstance(value, list | tuple):
                return self._conversation(value) if value and isinstance(value[0], Mapping) else _token_ids(value)
            if _is_null(value):
                return ("", 1) if self.has_tokenizer else _token_ids([])
            if not isinstance(value, str | bytes | int | float | np.generic):
                raise UnusableRecord(f"is not a JSON object with text under {self.keys[0]!r}. Name the right field.")
        if not self.has_tokenizer:
            raise ValueError(NO_TOKENIZER)
        try:
            text = value.decode() if isinstance(value, bytes) else str(value)
            if not text.isascii():
                text.encode()  # Half of a surrogate pair is not text.
        except UnicodeError:
            raise UnusableRecord("has text that is not valid Unicode. Mend it.") from None
        return text, len(text) + 1

    def _conversation(self, messages: Iterable[Any]) -> tuple[Content, int]:
        if not all(isinstance(message, Mapping) and ("role" in message or "from" in message) for message in messages):
            raise UnusableRecord(
                "has a list that is no conversation, whose messages each have a 'role' and 'content'. Convert it, or "
                "if this is a file with one JSON array, save it with one record on each line."
            )
        if not self.has_tokenizer:
            raise ValueError("Conversations need a tokenizer with a chat template")
        conversation = list(map(dict, messages))
        try:
            return conversation, len(json.dumps(conversation, ensure_ascii=False).encode())
        except (TypeError, ValueError) as error:
            raise UnusableRecord(f"has a conversation that is not JSON text ({error}). Mend it.") from None

    def _id(self, value: Any) -> str | int:
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, str | int):
            raise UnusableRecord(f"has no text or whole number under {self.id_field!r}. Name the right field for IDs.")
        return value


def by_weight(items: Iterable[T], weight: int, weight_of: Callable[[Any], int] = itemgetter(1)) -> Iterator[list[T]]:
    """Consecutive items, until their weights add up to so much. By default the items are entries."""
    block, total = [], 0
    for item in items:
        block.append(item)
        total += weight_of(item)
        if total >= weight:
            yield block
            block, total = [], 0
    if block:
        yield block


def is_id_list(kind: pa.DataType) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and bool(pa.types.is_integer(kind.value_type))


def arrow_records(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Its rows. Token IDs stay in their arrays."""
    columns = map(_values, batch.columns)
    return (dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True))


def _values(column: pa.Array) -> list[Any]:
    if not is_id_list(column.type) or column.null_count or column.flatten().null_count:
        return list(column.to_pylist())
    stops = np.cumsum(column.value_lengths().to_numpy())
    return list(np.split(column.flatten().to_numpy(), stops[:-1])) if len(column) else []


def _is_null(value: Any) -> bool:
    """pandas has NaN for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _looked_up(record: Any, key: str) -> Any:
    if key in record:
        return record[key]
    for part in key.split("."):
        if not isinstance(record, Mapping) or part not in record:
            return _MISSING
        record = record[part]
    return record


def _cell(row: tuple[Any, ...], column: object) -> Any:
    return row[int(str(column))] if str(column).isdecimal() and int(str(column)) < len(row) else _MISSING


def _marked(tokens: Array, marks: dict[str, Any]) -> ReadyIds:
    try:
        found = documents_of({FIELDS[0]: tokens} | marks, "", len(tokens), TokenOptions())
    except DecodeError as error:
        raise UnusableRecord(str(error).strip()) from None
    return ReadyIds(found.tokens, found.mask)


def _token_ids(value: Any) -> tuple[ReadyIds, int]:
    try:
        ids = np.asarray(value) if len(value) else np.zeros(0, np.int64)
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min(initial=0) < 0 or int(ids.max(initial=0)) > _MOST_ID:
        raise UnusableRecord(
            f"has a list that is neither a conversation nor token IDs from 0 to {_MOST_ID}. Name the right field."
        )
    return ReadyIds(ids), len(ids) + 1
