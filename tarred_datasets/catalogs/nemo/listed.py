"""Catalogs of speech whose rows are the lines of one table, and the rows that a dataset's filters keep of them."""

import bisect
import logging
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.digest import DIGESTED, digest_lines
from tarred_datasets.catalogs.nemo.manifest import AudioManifest
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import NothingLeft
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.member import Span

AUDIO = "audio"
"""The name of a row's clip among its members."""

logger = logging.getLogger("tarred_datasets")


class ListedCatalog(Catalog):
    """Shard i has the manifest's lines `order[starts[i]:starts[i + 1]]`."""

    def __init__(self, manifest: AudioManifest, order: NDArray[np.int32], starts: list[int]) -> None:
        self.manifest = manifest
        self.order = order
        self.starts = starts

    def table(self, shard: int) -> pa.Table:
        lines = self.lines_of(shard)
        ids = pa.array(map(self.manifest.field[FILE_ID], lines.tolist()), pa.large_string())
        table = self.manifest.table.take(lines)
        return pa.table({name: table[name] for name in table.column_names} | {FILE_ID: ids})

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self.starts[shard + 1] - self.starts[shard]}

    def line(self, shard: int, row: int) -> Line:
        return Line(self.manifest, self.order.item(self.starts[shard] + row))

    @abstractmethod
    def members(self, shard: int, row: int) -> Mapping[str, Span]: ...

    def lines_of(self, shard: int) -> NDArray[np.int32]:
        return self.order[self.starts[shard] : self.starts[shard + 1]]

    def rows(self, selection: Selection[Any]) -> "ListedRows":
        """The rows of the selected lines."""
        return ListedRows(self, selection, {})


class ListedRows(Rows):
    """The kept lines in shard order. An entry is a line of the manifest, so no filter changes a key."""

    catalog: ListedCatalog
    main_member = AUDIO
    digested = (*DIGESTED, "audio_filename", "text_filepath", "shard_id")

    def __init__(self, catalog: ListedCatalog, selection: Selection[Any], filtered: Mapping[str, int]) -> None:
        super().__init__(catalog, catalog.starts)
        self.manifest = catalog.manifest
        self.selection = selection
        self._order = catalog.order
        kept = np.zeros(len(self.manifest), bool)
        kept[selection.lines] = True
        self._places = np.arange(len(self._order), dtype=np.int32)[kept[self._order]]  # Of each row, in `_order`.
        self.shard_bounds = np.searchsorted(self._places, np.array(self.starts, np.int32))
        self.filtered = {**selection.filtered, **filtered}
        if self.filtered:
            logger.info("Kept %d of %d manifest lines; left out: %s", len(self), len(self.manifest), self.filtered)
        if not len(self):
            raise NothingLeft(
                f"No line of {self.manifest.name} is left (left out: {self.filtered}). "
                "Loosen the filters, or check that any shards belong to this manifest."
            )

    def locate(self, row: int) -> tuple[int, int]:
        place = self._places.item(row)
        shard = bisect.bisect_right(self.starts, place) - 1
        return shard, place - self.starts[shard]

    def spans(self, shard: int, number: int) -> Mapping[str, Span]:
        return self.catalog.members(shard, number)  # Ours need no check.

    def entry(self, row: int) -> int:
        return self._order.item(self._places.item(row))

    def entries(self) -> NDArray[np.int32]:
        return self._order[self._places]

    def line(self, row: int) -> Line:
        return Line(self.manifest, self._order.item(self._places.item(row)))

    def entries_of(self, rows: list[int]) -> list[int]:
        entries: list[int] = self._order[self._places[rows]].tolist()
        return entries

    def file_id(self, row: int) -> str:
        return str(self.manifest.field[FILE_ID](self.entry(row)))

    def sample_key(self, row: int) -> str:
        return self.key_of(self.entry(row))

    def key_of(self, line: int) -> str:
        return self.repeats.key(self.manifest.field[FILE_ID](line), line)

    def place(self, row: int) -> str:
        return self.manifest.place(self.entry(row))

    def kept_index(self, row: int) -> int:
        """The row's index in the selection, which is in the manifest's order."""
        return int(self.selection.lines.searchsorted(np.int32(self.entry(row))))

    @property
    def column_names(self) -> list[str]:
        return list(self.manifest.table.column_names)

    def whole_column(self, name: str) -> pa.Array:
        return self.manifest.file_ids() if name == FILE_ID else self.manifest.table[name].chunk(0)

    def digest(self, rows: Ints | None) -> str:
        return digest_lines(self.manifest, self.entries() if rows is None else self.entries()[rows])

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self.manifest.derive(kind, key, build, quiet)
