"""From a stream of lines in any order to `StoredPages`, by a sort on disk. Stored catalogs depend on the result."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets.catalogs.nemo.fields import base_names, file_ids_in, with_defaults
from tarred_datasets.catalogs.nemo.pages import SKIPME
from tarred_datasets.engine.digests import quick_digest
from tarred_datasets.engine.keys import RepeatFinder
from tarred_datasets.engine.tally import Costs, count_costs
from tarred_datasets.formats import columns
from tarred_datasets.formats.spill import SortedSpill, Spill
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.blocks import BlockWriter

PAGE_LINES = 1 << 14

_HELD_BYTES = 24 << 20
_NUMBER_BITS = 36  # A line is sorted by its group and, in so many low bits, by its number there.
_LINE = "\0line"


class Stretch(NamedTuple):
    """Consecutive lines with checked columns. Each has the number of its file, and the ID of its group or NaN."""

    table: pa.Table
    files: Ints
    group_ids: Floats


def arrange(
    stretches: Iterable[Stretch],
    homes: Ints,
    id_column: str | None,
    writer: BlockWriter,
    facts: Mapping[str, Any],
) -> None:
    """Write the pages of at least one line. Lines of files with different `homes` are in different groups.

    `id_column` is the manifest's. `facts` is JSON that is stored with them, as it is when the last line has come.
    """
    groups, types, counts = _Groups(homes), columns.Types(), np.zeros(len(homes), np.int64)
    with SortedSpill(writer.scratch) as spill:
        with RepeatFinder(writer.scratch) as finder:
            for table, files, ids in _joined(stretches):
                types.add(table)
                finder.see(file_ids_in(table, id_column))
                lines = np.arange(len(table)) + counts.sum()
                spill.add(table.append_column(_LINE, pa.array(lines)), groups.keys(files, ids))
                counts += np.bincount(files, minlength=len(homes))
            occurrences = finder.occurrences()
        pages = [
            (group << _NUMBER_BITS | first, min(PAGE_LINES, size - first))
            for group, size in enumerate(groups.sizes.tolist())
            for first in range(0, size, PAGE_LINES)
        ]
        summary = _write_pages(_sorted(spill, types.schema(), pages), occurrences, writer)
    own = {
        "bounds": [0, *np.cumsum(counts).tolist()],
        "group_ids": groups.ids,
        "group_files": groups.files,
        "mark": finder.mark,
    }
    summary = summary.append_column("group", pa.array([key >> _NUMBER_BITS for key, _ in pages]))
    writer.add(summary.replace_schema_metadata(summary.schema.metadata | {b"facts": json.dumps({**facts, **own})}))
    writer.add(types.schema().empty_table())
    pa.default_memory_pool().release_unused()


class _Groups:
    """Numbers the groups as they come. `files` has each one's first file. All lines without an ID are one group."""

    def __init__(self, homes: Ints) -> None:
        self._homes = homes
        self._numbers: dict[tuple[int, float | None], int] = {}
        self.files: list[int] = []
        self.sizes = np.zeros(0, np.int64)

    @property
    def ids(self) -> list[float | None]:
        return [own for _, own in self._numbers]

    def keys(self, files: Ints, ids: Floats) -> Ints:
        homes = np.where(np.isnan(ids), 0, self._homes[files])
        id_codes = pc.dictionary_encode(pa.array(ids + 0.0)).indices.to_numpy()  # Adding 0 turns -0 into 0.
        codes = pc.dictionary_encode(pa.array(homes << 32 | id_codes))
        order, counts = pc.sort_indices(codes.indices).to_numpy(), np.bincount(codes.indices.to_numpy())
        starts = np.cumsum(counts) - counts
        firsts = (column[order[starts]].tolist() for column in (homes, ids, files))
        numbers = np.array(list(map(self._number, *firsts)))
        self.sizes = np.pad(self.sizes, (0, len(self.files) - len(self.sizes)))
        keys = np.empty(len(ids), np.int64)
        keys[order] = np.arange(len(ids)) + np.repeat((numbers << _NUMBER_BITS) + self.sizes[numbers] - starts, counts)
        self.sizes[numbers] += counts
        return keys

    def _number(self, home: int, group_id: float, file: int) -> int:
        number = self._numbers.setdefault((home, group_id if group_id == group_id else None), len(self.files))
        if number == len(self.files):
            self.files.append(file)
        return number


def _joined(stretches: Iterable[Stretch]) -> Iterator[Stretch]:
    def join() -> Stretch:
        tables, files, ids = zip(*held, strict=True)
        held.clear()
        return Stretch(columns.concatenate(tables), np.concatenate(files), np.concatenate(ids, dtype=float))

    held: list[Stretch] = []
    size = 0
    for stretch in (own for own in stretches if len(own.table)):
        held.append(stretch)
        if (size := size + stretch.table.nbytes) > _HELD_BYTES:
            size = 0
            yield join()
    if held:
        yield join()


def _sorted(spill: SortedSpill, schema: pa.Schema, pages: list[tuple[int, int]]) -> Iterator[tuple[pa.Table, pa.Array]]:
    """The table of each page, which is given as its first key and its size, and the base names of its paths."""
    schema = schema.append(pa.field(_LINE, pa.int64()))
    ends = np.cumsum([size for _, size in pages])
    rounds = (ends * (spill.size / ends[-1]) // (2 * _HELD_BYTES)).tolist()
    for _, same in itertools.groupby(zip(rounds, pages, strict=True), lambda pair: pair[0]):
        own = [page for _, page in same]
        tables, keys = zip(*spill.between(own[0][0], sum(own[-1]) - 1), strict=True)
        table = pa.concat_tables([columns.conform(part, schema) for part in tables])
        del tables
        table = with_defaults(table)
        if (np.diff(places := np.concatenate(keys)) < 0).any():
            table = table.take(np.argsort(places))
        names, start = base_names(table["audio_filepath"].chunk(0)), 0
        for _, size in own:
            yield table.slice(start, size), names.slice(start, size)
            start += size


def _write_pages(pages: Iterable[tuple[pa.Table, pa.Array]], occurrences: Ints | None, writer: BlockWriter) -> pa.Table:
    """Write the tables and then the listings, which so lie together. Return the summaries."""
    digests: list[Ints] = []
    skipped_counts: list[int] = []

    def write(table: pa.Table, names: pa.Array) -> Costs:
        lines, table = table[_LINE].to_numpy(), table.drop_columns([_LINE])
        writer.add(table)
        parts = dict(zip(table.column_names, (column.chunk(0) for column in table.columns), strict=True))
        digests.append(np.array(list(map(quick_digest, (parts | {"audio_filepath": names}).values())), np.uint64))
        durations = parts["duration"].to_numpy()
        skipped = parts[SKIPME].to_numpy(zero_copy_only=False) if SKIPME in parts else np.zeros(len(table), bool)
        listing = {"line": lines, "duration": durations, "skipped": skipped}
        listings.append(pa.table(listing if occurrences is None else listing | {"occurrence": occurrences[lines]}))
        skipped_counts.append(int(skipped.sum()))
        return Costs(durations[~skipped])

    with Spill(writer.scratch) as listings:
        summary = count_costs(itertools.starmap(write, pages))
        for listing in listings:
            writer.add(listing)
    summary = summary.append_column(SKIPME, pa.array(skipped_counts, pa.int64()))
    return summary.append_column("digests", pa.FixedSizeListArray.from_arrays(np.concatenate(digests), len(digests[0])))
