"""A dataset's lines with the columns of side files. Those are stored page by page, beside the manifest's own."""

import hashlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, DURATION_KEYS, PATH_KEYS
from tarred_datasets.catalogs.nemo.layout import TAR_KEY
from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.catalogs.nemo.paged import LinePage, PagedManifest
from tarred_datasets.catalogs.nemo.pages import SKIPME, LinePages, Listing
from tarred_datasets.catalogs.nemo.side_files import NO_LINE, SideFiles, as_names
from tarred_datasets.engine.digests import quick_digest
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockFile, BlockWriter, Write, as_numpy
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import Kind, Paths, with_compressed

KEY = "key"

_SIDE_FILES = Kind("side file", with_compressed(".json", ".jsonl"), ManifestError)
# The plan and the keys were made from these. A `context` is a path only where a manifest has no other.
_FIXED = {*PATH_KEYS, CHANNEL_PATHS, *DURATION_KEYS, "offset", "shard_id", TAR_KEY, SKIPME, FILE_ID} - {"context"}


def joined(
    rows: ListedRows, chosen: Ints | None, paths: Paths, on: str, storage: Storage
) -> tuple[ListedRows, list[str]]:
    """The same rows with the side files' columns, and the names of those. `chosen` are the rows of a subset."""
    inner = rows.manifest
    if on != KEY and on not in inner.names:
        raise ManifestError(f"No line of {inner.name} has the {on!r} to join on. {arguments.nearest(on, inner.names)}")
    files = storage.find(paths, _SIDE_FILES)
    content = [inner.pages.checksum, files, on]
    pages = _JoinedPages(inner.pages, inner.derive_blocks("joined", content, partial(_write, inner, files, on)))
    other = rows.with_manifest(_JoinedManifest(inner, pages, content))
    for note in [*pages.facts["notes"], *_missing(other, chosen, pages, files[0].location)]:
        warnings.warn(note, stacklevel=3)
    return other, pages.facts["given"]


class _JoinedPages(LinePages):
    """The blocks are each page's joined columns, the lines that have no side line, and a digest of each column."""

    def __init__(self, inner: LinePages, blocks: BlockFile) -> None:
        self._inner, self._blocks = inner, blocks
        self._digests = blocks[len(blocks) - 1]
        self.facts: dict[str, Any] = json.loads(self._digests.schema.metadata[b"facts"])
        self.schema = _overlaid(inner.schema.empty_table(), blocks[0].slice(0, 0)).schema
        self.bounds, self.sizes, self.groups, self.group_ids = inner.bounds, inner.sizes, inner.groups, inner.group_ids
        self.durations, self.resolution = inner.durations, inner.resolution
        self.checksum, self.mark, self.remembered = inner.checksum, inner.mark, inner.remembered

    def __reduce__(self) -> tuple[Any, ...]:
        return _JoinedPages, (self._inner, self._blocks)

    @property
    def unmatched(self) -> Ints:
        return as_numpy(self._blocks[len(self._blocks) - 2]["line"])

    def table(self, page: int) -> pa.Table:
        return _overlaid(self._inner.table(page), self._blocks[page])

    def listing(self, page: int) -> Listing:
        return self._inner.listing(page)

    def digests(self, pages: Ints) -> Mapping[str, str]:
        own = {name: self._digests[name].to_numpy()[pages] for name in self._digests.column_names}
        return {**self._inner.digests(pages), **{name: hashlib.sha256(own[name].data).hexdigest() for name in own}}

    def stated(self, page: int) -> tuple[Floats, Ints] | None:
        return self._inner.stated(page)


class _JoinedManifest(PagedManifest):
    def __init__(self, inner: PagedManifest, pages: _JoinedPages, content: object) -> None:
        super().__init__(pages, inner.files, None, content)
        self._inner = inner
        self.whole_clips, self.id_column, self.clips = inner.whole_clips, inner.id_column, inner.clips

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self._inner.derive(kind, ["joined", self._content, key], build, quiet)

    def derive_blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        return self._inner.derive_blocks(kind, ["joined", self._content, key], write)

    def place(self, line: int) -> str:
        return self._inner.place(line)

    def beside(self, line: int, path: str) -> str:
        return self._inner.beside(line, path)


def _overlaid(table: pa.Table, over: pa.Table) -> pa.Table:
    return pa.table({name: own[name] for own in (table, over) for name in own.column_names})


def _write(manifest: PagedManifest, files: Sequence[File], on: str, writer: BlockWriter) -> None:
    side, sizes = SideFiles(files, on), manifest.pages.sizes
    filled = np.flatnonzero(sizes).tolist()
    # In one call, since each hashes all of the side files' names.
    names = pa.concat_arrays([_names_in(manifest.page(page), on) for page in filled])
    matches = side.lines_named(names)
    notes = [*side.notes, *_unknown(side, matches, names, on)]
    given = [name for name in side.table.column_names if name not in (on, KEY, *_FIXED)]
    if not given:
        raise ManifestError(
            f"{files[0].location} has only {side.table.column_names}, which a join never changes. Add the new fields."
        )
    schema = _schema(manifest.pages.schema, side.table.select(given))
    added, digests = columns.conform(side.table, schema), []
    unmatched: list[Ints] = []
    differences: dict[str, int] = {}
    for page, own in enumerate(np.split(matches, np.cumsum(sizes)[:-1])):
        table = schema.empty_table()
        if len(own):
            lines = manifest.page(page)
            table = _merged(columns.conform(lines.table, schema), added.take(pa.array(own, mask=own == NO_LINE)))
            unmatched.append(lines.listing.lines[own == NO_LINE])
            differences = _differences(lines, side, own) | differences
        writer.add(table)
        digests.append([quick_digest(columns.whole(column)) for column in table.columns])
    notes += [
        f"{side.place(line)} has another {name!r} than the dataset, which keeps its own: a join changes neither the "
        "samples nor their audio. To change those, use select, or edit a saved manifest."
        for name, line in differences.items()
    ]
    writer.add(pa.table({"line": np.concatenate(unmatched)}))
    facts = {"facts": json.dumps({"given": given, "notes": notes})}
    writer.add(pa.table(list(np.array(digests, np.uint64).T), schema.names, metadata=facts))


def _names_in(lines: LinePage, on: str) -> pa.Array:
    name_of = lines.key if on == KEY else lines.field[on]
    return as_names(columns.from_records([{on: name_of(line)} for line in range(len(lines.table))])[on])


def _schema(own: pa.Schema, given: pa.Table) -> pa.Schema:
    """The joined columns, in types that hold the values of both sides."""
    stale = ["token_labels"] if "text" in given.column_names else []
    types = columns.Types()
    types.add(given)
    types.add(own.empty_table().select([name for name in own.names if name in (*given.column_names, *stale)]))
    return types.schema()


def _merged(own: pa.Table, side: pa.Table) -> pa.Table:
    """The side lines' values, and elsewhere the lines' own. Ready tokens go with the text that they were made from."""
    merged, places = {}, np.arange(len(own))
    for name in own.column_names:
        is_given = side[name].is_valid()
        if name == "token_labels" and "text" in side.column_names:
            is_given = pc.or_(is_given, side["text"].is_valid())
        both = pa.concat_arrays([columns.whole(own[name]), columns.whole(side[name])])
        merged[name] = both.take(places + len(own) * is_given.to_numpy())
    return pa.table(merged)


def _differences(lines: LinePage, side: SideFiles, matches: Ints) -> dict[str, int]:
    """For each field that a join leaves alone, a side line that disagrees with this page."""
    found, own = {}, np.flatnonzero(matches != NO_LINE)
    for name in (name for name in ("duration", "offset", SKIPME) if name in side.table.column_names):
        given = columns.values(side.table[name].take(matches[own]))
        for line, value in zip(own.tolist(), given, strict=True):
            if value and value != lines.field[name](line):
                found[name] = matches.item(line)
                break
    return found


def _unknown(side: SideFiles, matches: Ints, names: pa.Array, on: str) -> list[str]:
    """A note on the side lines that name no line of the manifest."""
    firsts = side.lines_named(side.names)
    if not len(unknown := np.flatnonzero(~np.isin(firsts, matches))):
        return []
    first = f"{side.place(unknown.item(0))} has the {on} {side.names[unknown.item(0)].as_py()!r}"
    if len(unknown) == len(firsts):
        raise ManifestError(
            f"No side line belongs to this dataset: {first}, and the dataset's first is {names[0].as_py()!r}. Check "
            "`on`. Keys from a Mix start with a source's name and a slash, which have to go. For keys of windows, "
            "save the windows with save_manifest, and label and join the dataset over that manifest."
        )
    return [f"{len(unknown):,} side line(s) name no line of the dataset, and are not used: {first}."]


def _missing(rows: ListedRows, chosen: Ints | None, pages: _JoinedPages, name: str) -> list[str]:
    """A note on the samples that no side line names."""

    def build() -> pa.Table:
        own = np.arange(len(rows)) if chosen is None else chosen
        lacking = own[np.isin(rows.entries()[own], pages.unmatched)]
        return pa.table({"count": [len(lacking)], "first": [lacking.item(0) if len(lacking) else 0]})

    if not len(pages.unmatched):
        return []
    key = [rows.extent, None if chosen is None else hashlib.sha256(chosen.tobytes()).hexdigest()]
    ((count, first),) = (found.values() for found in rows.derive("unjoined", key, build, quiet=True).table.to_pylist())
    note = (
        f"{count:,} sample(s) have no line in {name} or the other side files, and keep what they had. The first is "
        f"{rows.sample_key(first)!r}. To leave them out, select the lines that have a joined field."
    )
    return [note] if count else []
