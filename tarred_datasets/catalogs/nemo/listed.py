"""Catalogs of speech whose rows are the lines of a manifest, and the rows that a dataset's filters keep of them."""

import bisect
import copy
import hashlib
import itertools
import json
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.digest import DIGESTED, digest_lines
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, TRACKS, file_ids_in, is_path_list
from tarred_datasets.catalogs.nemo.layout import TAR_KEY
from tarred_datasets.catalogs.nemo.paged import LinePage, PagedManifest
from tarred_datasets.catalogs.nemo.pages import Listing
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.lines import FILE_ID, Line, LineBatch
from tarred_datasets.engine.recent import Recent
from tarred_datasets.engine.rows import Rows
from tarred_datasets.engine.tally import Costs, Tally, count_costs
from tarred_datasets.errors import ManifestError, NothingLeft
from tarred_datasets.formats import columns
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.histogram import Histogram
from tarred_datasets.storage.blocks import BlockFile, Write
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member, Span
from tarred_datasets.storage.member_columns import MemberColumns

AUDIO = "audio"
"""The name of a row's clip among its members."""

logger = logging.getLogger("tarred_datasets")


def channel_name(clip: str, channel: int) -> str:
    """The name among a row's members of one file of a clip that has a file for each channel."""
    return f"{clip}.{channel}"


def files_of(members: Mapping[str, Member], clip: str) -> list[Member]:
    """A clip's one member, or that of each of its channels. It is empty if the row has no such clip."""
    if clip in members:
        return [members[clip]]
    names = (channel_name(clip, channel) for channel in itertools.count())
    return [members[name] for name in itertools.takewhile(members.__contains__, names)]


class ListedCatalog(Catalog):
    """Shard i has the manifest's pages from `firsts[i]` up to `stops[i]`."""

    lines_name_clips = False
    """Whether a line gives each further clip as a path, which `span_named` finds. Otherwise `members` has them all."""

    def __init__(self, manifest: PagedManifest, shard_of_group: Ints, shard_count: int) -> None:
        """A shard has at most one group. A group whose shard is negative has no rows."""
        self.manifest = manifest
        self.shard_of_page = shard_of_group[manifest.pages.groups]
        used = np.flatnonzero(shard_of_group >= 0)
        self.firsts, self.stops = np.zeros((2, shard_count), np.int64)
        self.firsts[shard_of_group[used]] = manifest.pages.groups.searchsorted(used)
        self.stops[shard_of_group[used]] = manifest.pages.groups.searchsorted(used, "right")
        self.page_starts: list[int] = [0, *np.cumsum(manifest.pages.sizes).tolist()]
        self.starts: list[int] = self.shard_bounds(manifest.pages.sizes).tolist()

    def shard_bounds(self, counts: Ints) -> Ints:
        """The rows before each shard and then the total, if each page has so many."""
        before = np.concatenate([[0], np.cumsum(counts)])
        return np.concatenate([[0], np.cumsum(before[self.stops] - before[self.firsts])])

    def pages_of(self, shard: int) -> range:
        return range(self.firsts.item(shard), self.stops.item(shard))

    def table(self, shard: int) -> pa.Table:
        tables = [self.manifest.page(page).table for page in self.pages_of(shard) if self.manifest.pages.sizes[page]]
        table = columns.concatenate(tables or [self.manifest.pages.schema.empty_table()])
        ids = file_ids_in(table, self.manifest.id_column) if len(table) else pa.array([], pa.large_string())
        return pa.table({name: table[name] for name in table.column_names} | {FILE_ID: ids})

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self.starts[shard + 1] - self.starts[shard]}

    def line(self, shard: int, row: int) -> Line:
        place = self.page_starts[self.firsts.item(shard)] + row
        page = bisect.bisect_right(self.page_starts, place) - 1
        return Line(self.manifest.page(page), place - self.page_starts[page])

    @abstractmethod
    def members(self, shard: int, row: int) -> Mapping[str, Span]: ...

    def span_named(self, shard: int, line: Line, path: str) -> Span:
        """The file or member that a path in one of the shard's lines means."""
        raise NotImplementedError

    def rows(self, selection: Selection[Any]) -> "ListedRows":
        """The rows of a selection from `self.manifest`, which may be grouped otherwise than the one that was given."""
        return ListedRows(self, selection, {})


class PageView(NamedTuple):
    """A page whose `kept` lines are the rows from `first` on. Its shard has so many lines `before` it."""

    page: LinePage
    first: int
    kept: Sequence[int]
    shard: int
    before: int


class ListedRows(Rows):
    """The kept lines in shard order. An entry is a line of the manifest, so no filter changes a key."""

    catalog: ListedCatalog
    main_member = AUDIO
    digested = (*DIGESTED, "audio_filename", "text_filepath", "shard_id", TAR_KEY)

    clip_keys: tuple[str, ...] = ()
    """The keys of the further clips that a row's members are to include."""

    def __init__(self, catalog: ListedCatalog, selection: Selection[Any], filtered: Mapping[str, int]) -> None:
        super().__init__(catalog, catalog.starts)
        self.manifest = catalog.manifest
        self.kept = selection.kept
        counts, shards = selection.kept.tally.rows, catalog.shard_of_page
        used = np.flatnonzero((counts > 0) & (shards >= 0))
        self.pages: Ints = used[np.argsort(shards[used], kind="stable")]  # Those with rows, in the rows' order.
        self._bounds: list[int] = [0, *np.cumsum(counts[self.pages]).tolist()]
        self._views: Recent[int, PageView] = Recent(self.manifest.pages.remembered)
        self.shard_bounds = catalog.shard_bounds(counts)
        self.filtered = {**selection.filtered, **filtered}
        if self.filtered:
            logger.info("Kept %d of %d manifest lines; left out: %s", len(self), len(self.manifest), self.filtered)
        if not len(self):
            raise NothingLeft(
                f"No line of {self.manifest.name} is left (left out: {self.filtered}). "
                "Loosen the filters, or check that any shards belong to this manifest."
            )

    def with_manifest(self, manifest: PagedManifest) -> Self:
        """These rows, from a manifest with the same pages and lines, and further columns."""
        other = copy.copy(self)
        other.catalog = copy.copy(self.catalog)
        other.manifest = other.catalog.manifest = manifest
        other._views = Recent(manifest.pages.remembered)
        return other

    def with_clips(self, keys: Iterable[str]) -> Self:
        """These rows, with the further clips under those keys among their members."""
        other = copy.copy(self)
        other.clip_keys = tuple(keys)
        return other

    def locate(self, row: int) -> tuple[int, int]:
        at = bisect.bisect_right(self._bounds, row) - 1
        _, first, kept, shard, before = self._views.get(at) or self._view(at)
        return shard, before + kept[row - first]

    def line(self, row: int) -> Line:
        at = bisect.bisect_right(self._bounds, row) - 1
        page, first, kept, _, _ = self._views.get(at) or self._view(at)
        return Line(page, kept[row - first])

    def together(self, rows: list[int], files: OpenFiles) -> tuple[MemberColumns, LineBatch] | None:
        """The main members and the lines of many rows. None if one of them has a file for each channel."""
        bounds, known = self._bounds, self._views.get
        views = [known(at := bisect.bisect_right(bounds, row) - 1) or self._view(at) for row in rows]
        numbers = [view.kept[row - view.first] for view, row in zip(views, rows, strict=True)]
        if (members := self._known_members(views, numbers, files)) is None:
            each, second_channel = [self.members(row, files) for row in rows], channel_name(AUDIO, 1)
            if any(second_channel in own for own in each):
                return None
            members = MemberColumns.of(list(map(self.main, each)), files)
        return members, LineBatch([view.page for view in views], numbers)

    def _known_members(self, views: list[PageView], numbers: list[int], files: OpenFiles) -> MemberColumns | None:
        """The members of those lines of those pages, if there is a quicker way than row by row."""
        return None

    def spans(self, shard: int, number: int) -> Mapping[str, Span]:
        catalog = self.catalog
        spans = catalog.members(shard, number)  # Ours need no check.
        if not (catalog.lines_name_clips and (self.clip_keys or CHANNEL_PATHS in self.manifest.names)):
            return spans
        line = catalog.line(shard, number)
        paths = _paths_under(line, CHANNEL_PATHS, AUDIO)
        named = {} if paths else dict(spans)
        for key in self.clip_keys:
            paths |= _paths_under(line, key, key)
        return named | {name: catalog.span_named(shard, line, path) for name, path in paths.items()}

    def tracks(self, row: int) -> list[int] | None:
        return self.line(row).get(TRACKS) or None

    def entry(self, row: int) -> int:
        return self.line(row).entry

    def entries(self) -> NDArray[np.int32]:
        return np.concatenate([self.kept_listing(page).lines for page in self.pages.tolist()], dtype=np.int32)

    def kept_listing(self, page: int) -> Listing:
        listing = self.manifest.pages.listing(page)
        if self.kept.tally.rows[page] == len(listing.lines):
            return listing
        kept = self.kept.filter.keeps(listing)
        return Listing(listing.lines[kept], listing.durations[kept], listing.skipped[kept])

    def sample_key(self, row: int) -> str:
        line = self.line(row)
        return line.lines.key(line.number)

    def place(self, row: int) -> str:
        return self.line(row).place

    @property
    def schema(self) -> pa.Schema:
        return self.manifest.pages.schema

    def whole_column(self, name: str) -> pa.Array:
        table = self.manifest.table
        return file_ids_in(table, self.manifest.id_column) if name == FILE_ID else table[name].chunk(0)

    def digest(self, rows: Ints | None) -> str:
        return digest_lines(self.manifest, self.entries() if rows is None else self.entries()[rows])

    def shard_digests(self) -> tuple[str, Mapping[str, str]]:
        """Filters drop the shortest, the longest and the last lines, so their counts say which are kept."""
        digests = dict(self.manifest.pages.digests(self.pages))
        dropped = {reason: counts[self.pages] for reason, counts in self.kept.dropped.items()}
        counts = {reason: hashlib.sha256(own.tobytes()).hexdigest() for reason, own in dropped.items() if own.any()}
        covered = {name: digests.pop(name, None) for name in ("", *DIGESTED, *counts)}
        return hashlib.sha256(json.dumps([covered, counts]).encode()).hexdigest(), digests

    def histogram(self, column: str) -> Histogram | None:
        def build() -> pa.Table:
            return count_costs(Costs(self._numbers(column, page)) for page in range(len(self.manifest.pages.sizes)))

        if column == "duration":
            return self.histogram_from(self.kept.tally)
        return self.histogram_from(Tally(self.derive("tally", [self.extent, column], build, quiet=True)))

    def histogram_from(self, tally: Tally) -> Histogram | None:
        """From a tally with a part for each page of the manifest."""
        return None if tally.unknown[self.pages].any() else tally.histogram(self.catalog.firsts, self.catalog.stops)

    def numbers_of(self, column: str, shard: int) -> Floats:
        return np.concatenate([np.zeros(0), *(self._numbers(column, page) for page in self.catalog.pages_of(shard))])

    def lines_in(self, page: int) -> Iterable[Line]:
        """The rows that a page of the manifest has."""
        if not self._has_rows(page):
            return []
        lines = self.manifest.page(page)
        return (Line(lines, number) for number in self.kept.in_page(page).tolist())

    @property
    def extent(self) -> object:
        """JSON that says which lines of which pages are rows, for the key of what is derived from them."""
        return [
            self.manifest.pages.checksum,
            self.kept.filter,
            hashlib.sha256(np.sort(self.pages).data).hexdigest(),
        ]

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self.manifest.derive(kind, key, build, quiet)

    def derive_blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        return self.manifest.derive_blocks(kind, key, write)

    def _file_id_parts(self) -> list[pa.Array]:
        return [self.file_ids]

    def _has_rows(self, page: int) -> bool:
        return bool(self.kept.tally.rows[page] and self.catalog.shard_of_page[page] >= 0)

    def _numbers(self, column: str, page: int) -> Floats:
        if not self._has_rows(page):
            return np.zeros(0)
        if column == "duration":
            return self.kept_listing(page).durations
        return np.asarray(self.manifest.pages.table(page)[column].to_numpy(), float)[self.kept.in_page(page)]

    def _view(self, at: int) -> PageView:
        number, catalog = self.pages.item(at), self.catalog
        page, (first, stop) = self.manifest.page(number), self._bounds[at : at + 2]
        kept = range(stop - first) if len(page.table) == stop - first else memoryview(self.kept.in_page(number).data)
        shard = catalog.shard_of_page.item(number)
        before = catalog.page_starts[number] - catalog.page_starts[catalog.firsts.item(shard)]
        return self._views.remember(at, PageView(page, first, kept, shard, before))


def _paths_under(line: Line, key: str, clip: str) -> dict[str, str]:
    """The paths of a clip by their names as members."""
    if (value := line.get(key)) is None:
        return {}
    if isinstance(value, str):
        return {clip: value}
    if not is_path_list(value):
        raise ManifestError(
            f"{line.place} has {value!r:.100} under {key!r}. Give a clip's path, or a list with one for each channel."
        )
    return {channel_name(clip, channel): path for channel, path in enumerate(value)}
