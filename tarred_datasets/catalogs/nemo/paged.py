"""A manifest that is read by pages. Its whole table is made only for what asks for it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.arranging import PAGE_LINES, Stretch, arrange
from tarred_datasets.catalogs.nemo.fields import with_defaults
from tarred_datasets.catalogs.nemo.manifest import AudioManifest
from tarred_datasets.catalogs.nemo.pages import LinePages, Listing, StoredPages
from tarred_datasets.engine.keys import key_from
from tarred_datasets.engine.lines import FILE_ID, Lines
from tarred_datasets.engine.recent import Recent
from tarred_datasets.formats import columns
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.blocks import BlockFile, BlockWriter, Write
from tarred_datasets.storage.cache import Cache, Stored
from tarred_datasets.storage.files import File


class LinePage(Lines):
    """Its lines are numbered from 0."""

    def __init__(self, manifest: "PagedManifest", number: int) -> None:
        super().__init__(Stored(manifest.pages.table(number)), manifest.name)
        self._manifest, self._number, self._mark = manifest, number, manifest.pages.mark
        self.field = manifest.accessors_of(self.table)

    @cached_property
    def listing(self) -> Listing:
        return self._manifest.pages.listing(self._number)

    def entry(self, line: int) -> int:
        return self.listing.lines.item(line)

    def key(self, line: int) -> str:
        file_id, occurrences = self.field[FILE_ID](line), self.listing.occurrences
        return str(file_id) if occurrences is None else key_from(file_id, self._mark, occurrences.item(line))

    def is_known(self, name: str) -> bool:
        return name in self.names or name in self._manifest.names

    def place(self, line: int) -> str:
        return self._manifest.place(self.entry(line))

    def beside(self, line: int, path: str) -> str:
        return self._manifest.beside(self.entry(line), path)


class PagedManifest(AudioManifest):
    clips: Sequence[str] = ()
    """The keys that its format declares to be clips."""

    def __init__(self, pages: LinePages, files: list[File], cache: Cache | None, content: object = None) -> None:
        """`content` is JSON for all that the lines depend on, besides the files. Without a cache, nothing is kept."""
        self.name, self.files, self.bounds = files[0].location, files, pages.bounds
        self._cache, self._content = cache, content
        self._line_numbers = {}
        self._use(pages)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("listing", "_stored")}

    @cached_property
    def names(self) -> dict[str, None]:
        return dict.fromkeys([*self.pages.schema.names, FILE_ID])

    def page(self, number: int) -> LinePage:
        return self._recent.get(number) or self._recent.remember(number, LinePage(self, number))

    @cached_property
    def listing(self) -> Listing:
        """Of all lines, in the manifest's order."""
        whole = Listing(np.arange(len(self), dtype=np.int32), np.empty(len(self)), np.empty(len(self), bool))
        for own in map(self.pages.listing, self._filled_pages()):
            whole.durations[own.lines], whole.skipped[own.lines] = own.durations, own.skipped
        return whole

    def numbers(self, name: str) -> NDArray[np.float64]:
        if name not in self.names:
            return np.broadcast_to(np.nan, len(self))
        return np.asarray(self.listing.durations, np.float64) if name == "duration" else super().numbers(name)

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return super().derive(kind, [self._content, key], build, quiet)

    def derive_blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        """`derive`, for many tables."""
        if self._cache is None:
            return BlockFile.temporary(write)
        return self._cache.blocks(kind, [self.files, [self._content, key]], write)

    def regrouped(self, key: object, group_ids: Callable[[AudioManifest], Ints]) -> Self:
        """The same lines in other groups, which depend only on them and `key`. The function gives each line's."""

        def stretches() -> Iterator[Stretch]:
            ids, files = group_ids(self), np.repeat(np.arange(len(self.files)), np.diff(self.bounds))
            for own in (slice(start, start + PAGE_LINES) for start in range(0, len(self), PAGE_LINES)):
                yield Stretch(self.table[own], files[own], ids[own].astype(float))

        def write(writer: BlockWriter) -> None:
            arrange(stretches(), np.zeros(len(self.files), int), self.id_column, writer, {"regrouped": True})

        other = copy.copy(self)
        other._use(StoredPages(self.derive_blocks("groups", key, write)))
        return other

    @cached_property
    def _stored(self) -> Stored:  # type: ignore[override]
        return self.derive("lines", None, self._join_pages, quiet=True)

    def _use(self, pages: LinePages) -> None:
        self.pages = pages
        self._recent: Recent[int, LinePage] = Recent(pages.remembered)

    def _filled_pages(self) -> list[int]:
        return np.flatnonzero(self.pages.sizes).tolist()

    def _join_pages(self) -> pa.Table:
        numbers = self._filled_pages()
        table = with_defaults(columns.concatenate(list(map(self.pages.table, numbers))))
        lines = np.concatenate([self.pages.listing(number).lines for number in numbers])
        return table.take(np.argsort(lines)) if (lines[1:] < lines[:-1]).any() else table
