"""The documents in a decoded value: a vector, a matrix, a list of vectors, a dict of one, or a list of dicts."""

import itertools
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.tokens.options import FIELDS, TokenOptions

DocumentId: TypeAlias = str | int | None

_LABEL_MASKS = ("loss_mask", "assistant_masks", "assistant_mask", "completion_mask", "label_mask")
MARKING_KEYS = ("attention_mask", "labels", *_LABEL_MASKS)
"""The keys beside the tokens that say which are padding, and which are labels."""

_IGNORED_LABEL = -100
_EMPTY = np.zeros(0, np.uint8)

# A small pickle can refer to one list any number of times, so what a value may come to is bounded by its bytes.
_FREE_VALUES, _VALUES_PER_BYTE, _VALUES_PER_VECTOR = 1 << 24, 32, 32


class NoTokens(DecodeError):
    """The value is sound, but is something other than token IDs."""


class SeveralValues(list[Any]):
    """The values of a file that was written to more than once. Each counts as a line of JSON does."""


class TokenDocuments(NamedTuple):
    """Documents end to end. `lengths` has the empty ones too. `mask` is True on labels, or None if all are labels."""

    tokens: NDArray[Any]
    lengths: NDArray[Any]
    mask: NDArray[np.bool_] | None = None
    ids: list[DocumentId] | None = None


class _Rows(NamedTuple):
    """Vectors end to end. A lone vector `is_flat`."""

    values: NDArray[Any]
    lengths: list[int]
    is_flat: bool


def documents_of(value: Any, what: object, size: int, options: TokenOptions) -> TokenDocuments:
    """`what` names the file of `size` bytes that the value comes from."""
    gatherer, value = _Gatherer(what, size, options.field), _listed(value)
    if isinstance(value, SeveralValues):
        return gatherer.records(record for own in map(_listed, value) for record in (own if _has_dicts(own) else [own]))
    if _has_dicts(value):
        return gatherer.records(value)
    documents, is_flat = gatherer.record(value)
    if is_flat and options.eos_id is not None:
        return _cut_after(options.eos_id, documents)
    return documents


def documents_of_records(records: Iterable[Any], what: object, size: int, options: TokenOptions) -> TokenDocuments:
    """The same for the lines of a file, each of which is a document or several."""
    return _Gatherer(what, size, options.field).records(records)


def _cut_after(eos_id: int, vector: TokenDocuments) -> TokenDocuments:
    ends = np.flatnonzero(vector.tokens[:-1] == eos_id) + 1
    lengths = np.diff(ends, prepend=0, append=len(vector.tokens))
    return vector._replace(lengths=lengths, ids=vector.ids and vector.ids * len(lengths))


class _Gatherer:
    def __init__(self, what: object, size: int, field: str | None) -> None:
        self._what = what
        self._fields = FIELDS if field is None else (field,)
        self._allowed = _FREE_VALUES + _VALUES_PER_BYTE * size
        self._entry: int | None = None

    def records(self, records: Iterable[Any]) -> TokenDocuments:
        found = []
        for self._entry, record in enumerate(records):
            found.append(self.record(record)[0])
        masks, ids = None, None
        if any(own.mask is not None for own in found):
            masks = np.concatenate([np.ones(len(own.tokens), bool) if own.mask is None else own.mask for own in found])
        if any(own.ids for own in found):
            ids = [name for own in found for name in own.ids or [None] * len(own.lengths)]
        tokens = np.concatenate([_EMPTY, *(own.tokens for own in found)])
        lengths = np.concatenate([np.zeros(0, np.int64), *(own.lengths for own in found)])
        return TokenDocuments(tokens, lengths, masks, ids)

    def record(self, value: Any) -> tuple[TokenDocuments, bool]:
        """The documents of a dict or of a bare value, and whether they are one flat vector."""
        if isinstance(value, Mapping):
            rows = self._rows(value[self._field_of(value)])
            documents = self._with_fields(rows, value)
        else:
            rows = self._rows(value)
            documents = TokenDocuments(rows.values, np.array(rows.lengths, np.int64))
        if documents.tokens.dtype.kind == "i" and (least := documents.tokens.min(initial=0)) < 0:
            raise DecodeError(f"{self._place()} holds {least}, and no token ID is negative. Check the files.")
        return documents, rows.is_flat

    def _field_of(self, record: Mapping[Any, Any]) -> str:
        for field in self._fields:
            if field in record:
                return field
        if not record:  # An Encoding's state is not rebuilt, so it comes as an empty dict.
            raise self._no_tokens("is an empty dict, or an Encoding of the tokenizers package. Save each one's `ids`.")
        keys = ", ".join(f"{key!r:.40}" for key in itertools.islice(record, 20) if isinstance(key, str))
        raise self._no_tokens(
            f"has no key {self._fields[0]!r}, only [{keys}]. Pass the key of the token IDs as field. Text is "
            "tokenized by `tarred pack-text`."
        )

    def _with_fields(self, rows: _Rows, record: Mapping[Any, Any]) -> TokenDocuments:
        """Padding is left out, and what marks the labels becomes the mask."""
        tokens, lengths = rows.values, np.array(rows.lengths, np.int64)
        mask = self._labelled(rows, record)
        for key in _LABEL_MASKS:
            if (marks := self._marks(rows, record, key)) is not None:
                mask = marks if mask is None else mask & marks
        kept = self._marks(rows, record, "attention_mask")
        if kept is not None and not kept.all():
            kept_before = np.concatenate([[0], np.cumsum(kept)])
            lengths = np.diff(kept_before[np.cumsum(lengths)], prepend=0)
            tokens, mask = tokens[kept], None if mask is None else mask[kept]
        return TokenDocuments(tokens, lengths, None if mask is None or mask.all() else mask, _ids(record, len(lengths)))

    def _marks(self, rows: _Rows, record: Mapping[Any, Any], key: str) -> NDArray[np.bool_] | None:
        if record.get(key) is None:
            return None
        marks = self._rows(record[key], any_numbers=True)
        if marks.lengths == rows.lengths:
            return np.asarray(marks.values != 0)
        if self._field_of(record) in FIELDS:  # Beside another field, it may well be that of input_ids.
            raise DecodeError(f"{self._place()} has a {key!r} of another shape than its tokens. Check the files.")
        return None

    def _labelled(self, rows: _Rows, record: Mapping[Any, Any]) -> NDArray[np.bool_] | None:
        """Where `labels` are not -100. Labels of another shape or type, such as a class, are not about the tokens."""
        try:
            labels = self._rows(record["labels"]) if "labels" in record else None
        except NoTokens:
            return None
        if labels is None or labels.lengths != rows.lengths or (mask := labels.values != _IGNORED_LABEL).all():
            return None
        for shift in (0, 1):  # Some pipelines store each label at the token before it.
            shifted: NDArray[np.bool_] = np.roll(mask, shift)
            if shift:
                starts = np.cumsum([0, *rows.lengths[:-1]])
                shifted[starts[starts < len(shifted)]] = False
            if (np.roll(labels.values, shift) == rows.values)[shifted].all():
                return shifted
        raise DecodeError(
            f"{self._place()} has 'labels' that are neither its tokens nor -100, and only tokens can be labels. "
            "Save it without them."
        )

    def _rows(self, value: Any, any_numbers: bool = False) -> _Rows:
        if isinstance(value := _listed(value), list | tuple):
            if not value or not _is_sequence(value[0]):
                return _Rows(self._vector(value, any_numbers), [len(value)], True)
            vectors = [self._vector(item, any_numbers) for item in value]
            return _Rows(np.concatenate(vectors), list(map(len, vectors)), False)
        array = self._array(value, any_numbers)
        if array.ndim and array.size in (0, max(array.shape)):
            return _Rows(array.reshape(-1), [array.size], True)
        if array.ndim != 2:
            raise self._other(f"an array of shape {array.shape}")
        return _Rows(array.reshape(-1), [array.shape[1]] * len(array), False)

    def _vector(self, value: Any, any_numbers: bool) -> NDArray[Any]:
        if not isinstance(value, list | tuple):
            array = self._array(value, any_numbers)
            if not array.ndim or array.size not in (0, max(array.shape)):
                raise self._other(f"a list with an array of shape {array.shape}")
            return array.reshape(-1)
        self._spend(len(value))
        if value and type(value[0]) is bool and not any_numbers:
            raise self._other("truth values")
        for code in "Iqd" if any_numbers else "Iq":
            try:  # Five times as fast as NumPy's conversion, and it takes nothing but integers.
                return np.frombuffer(struct.Struct(f"{len(value)}{code}").pack(*value), code)
            except (struct.error, TypeError, OverflowError):
                continue
        odd = next((item for item in value if not isinstance(item, int)), None)
        raise self._other(
            f"a list with a {type(odd).__name__}" if odd is not None else "a list with None or a huge number"
        )

    def _array(self, value: Any, any_numbers: bool) -> NDArray[Any]:
        if not hasattr(value, "__array__") and not hasattr(value, "typecode"):  # NumPy's, torch's or Python's.
            raise self._other("text" if isinstance(value, str) else f"a value of type {type(value).__name__}")
        try:
            array = np.asarray(value)
        except (TypeError, RuntimeError):
            raise self._other(f"a tensor of {value.dtype}") from None
        self._spend(array.size)
        if not array.size:
            return _EMPTY
        if array.dtype.kind not in ("biuf" if any_numbers else "iu"):
            raise self._other(f"an array of {array.dtype.name}")
        return array.astype(np.int64) if array.dtype.name == "uint64" else array

    def _spend(self, values: int) -> None:
        self._allowed -= values + _VALUES_PER_VECTOR
        if self._allowed < 0:
            raise DecodeError(f"{self._what} repeats its values far beyond its own size. Save each document once.")

    def _other(self, found: str) -> DecodeError:
        return self._no_tokens(
            f"holds {found} where token IDs should be. Check the files and field. Text is tokenized by "
            "`tarred pack-text`."
        )

    def _no_tokens(self, fault: str) -> DecodeError:
        """After an entry with tokens it is damage, and no longer a file of another kind."""
        return (DecodeError if self._entry else NoTokens)(f"{self._place()} {fault}")

    def _place(self) -> str:
        return str(self._what) if self._entry is None else f"{self._what}, entry {self._entry + 1}"


def _listed(value: Any) -> Any:
    """A trusted pickle may hold an array of objects, or pandas' Series or DataFrame."""
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    return value.tolist() if getattr(value, "dtype", None) == np.dtype(object) else value


def _has_dicts(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "typecode") or bool(getattr(value, "ndim", 0))


def _ids(record: Mapping[Any, Any], count: int) -> list[DocumentId] | None:
    """One ID for all of a dict's documents, or one for each."""
    given = record.get("id")
    if given is not None and hasattr(given, "tolist"):
        given = given.tolist()
    ids = given if isinstance(given, list | tuple) and len(given) == count else [given] * count
    return [own if isinstance(own, str | int) else None for own in ids] if given is not None else None
