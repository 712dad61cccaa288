"""Text from Python objects: any iterable of records, a torch dataset, or a Hugging Face dataset."""

import itertools
import os
import pickle
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.errors import ManifestError
from tarred_datasets.packing.staging import samples_of, stage
from tarred_datasets.packing.text.entries import Entry, Fields, UnusableRecord, arrow_records, by_weight, is_id_list
from tarred_datasets.packing.text.files import SLICE_BYTES, TEXTS, TextSlice
from tarred_datasets.storage import urls

_LOOKED_AT = 100
_STAGED_WEIGHT = 1 << 22
_ROWS_AT_ONCE = 256


def told_apart(source: Any) -> tuple[bool, Any]:
    """Whether it names files, and the source with anything put back that was taken from it to tell.

    Strings are paths, unless the first is no file and one of the first hundred cannot be a path at all.
    """
    if isinstance(source, str | os.PathLike | bytes):
        return True, source
    if is_indexed_dataset(source):
        return False, source
    rest = iter(samples_of(source))
    first = list(itertools.islice(rest, _LOOKED_AT))
    is_paths = all(map(_may_be_paths, first)) or (isinstance(first[0], str | os.PathLike) and os.path.exists(first[0]))
    return (True, [*first, *rest]) if is_paths else (False, itertools.chain(first, rest))


def is_indexed_dataset(source: Any) -> bool:
    """Whether it is a Hugging Face dataset whose rows are those of its Arrow table, and so need no copy."""
    is_dataset = hasattr(source, "cast_column") and hasattr(source, "select") and not isinstance(source, Mapping)
    return is_dataset and source.format["type"] != "custom"


@dataclass(frozen=True, eq=False)
class _DatasetSlice:
    dataset: Any
    fields: Fields
    start: int
    stop: int
    size: int
    name = "the dataset"
    identity = None

    @property
    def is_first(self) -> bool:
        return self.start == 0

    def entries(self, skipped: int) -> Generator[Entry, None, None]:
        for start in range(self.start + skipped, self.stop, _ROWS_AT_ONCE):
            rows = self.dataset[start : min(start + _ROWS_AT_ONCE, self.stop)]
            if isinstance(rows, Mapping):
                records: Iterable[Any] = (dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True))
            else:
                records = itertools.chain(*map(arrow_records, rows.to_batches()))
            yield from _entries(records, self.fields, start)


@dataclass(frozen=True)
class _StagedSlice:
    path: str
    start: int
    size: int
    is_first: bool
    name = "the iterable"
    identity = None

    def entries(self, skipped: int) -> Generator[Entry, None, None]:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            entries = pickle.load(file)
        yield from entries[skipped:]


def dataset_slices(dataset: Any, fields: Fields) -> list[TextSlice]:
    try:
        columns = fields.columns_among(dataset.column_names, lambda name: dataset.data.column(name).null_count > 0)
    except UnusableRecord as fault:
        raise ManifestError(f"The dataset {fault}") from None
    dataset = dataset.select_columns(columns)
    dataset = dataset.with_format("arrow" if any(map(is_id_list, dataset.data.schema.types)) else None)
    row_bytes = max(ceil_div(dataset.data.nbytes, max(len(dataset.data), 1)), 1)
    cuts = itertools.pairwise([*range(0, len(dataset), ceil_div(SLICE_BYTES, row_bytes)), len(dataset)])
    return [_DatasetSlice(dataset, fields, start, stop, (stop - start) * row_bytes) for start, stop in cuts]


def staged_slices(records: Iterable[Any], sides: Sequence[Fields], path: str) -> list[list[TextSlice]]:
    """Go through the records once, and copy the entries of each side to the file at `path`."""
    copies = itertools.tee(records, len(sides))
    first, *others = (_entries(own, fields, 0) for own, fields in zip(copies, sides, strict=True))
    slices: list[list[TextSlice]] = [[] for _ in sides]
    with open(path, "ab", buffering=0) as staged:
        for block in by_weight(first, _STAGED_WEIGHT):
            blocks = [block, *(list(itertools.islice(other, len(block))) for other in others)]
            for own, content in zip(slices, map(pickle.dumps, blocks), strict=True):
                own.append(_StagedSlice(path, staged.tell(), len(content), not own))
                stage(staged, content)
    return slices


def _entries(records: Iterable[Any], fields: Fields, first: int) -> Iterator[Entry]:
    for number, record in enumerate(records, first):
        try:
            yield fields.entry(record)
        except UnusableRecord as fault:
            raise ManifestError(f"Record {number} {fault}") from None


def _may_be_paths(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and all(map(_may_be_paths, item))
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if len(item.split()) <= 1 or not urls.is_local(item) or item.lower().endswith(TEXTS.suffixes):
        return True
    top, slash, _ = os.path.expanduser(item).partition("/")
    return os.path.exists(item) or (bool(slash) and "\n" not in item and os.path.isdir(top or "/"))
