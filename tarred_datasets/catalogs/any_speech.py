"""Any catalog as speech: its tables as a manifest, which the filters and NeMo's collections work on."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.nemo.arranging import Stretch, arrange
from tarred_datasets.catalogs.nemo.fields import with_checked_columns
from tarred_datasets.catalogs.nemo.listed import ListedCatalog
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import SKIPME, LinePages, Listing, StoredPages
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.engine.rows import Rows
from tarred_datasets.engine.tally import Tally
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.blocks import BlockFile, BlockWriter, Write
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import File
from tarred_datasets.storage.member import Span


class AsSpeech(ListedCatalog):
    def __init__(self, catalog: Catalog, clips: Sequence[str] = ()) -> None:
        """`clips` are the columns that stand for audio, where the format tells that."""
        self._rows = Rows(catalog)
        manifest = _CatalogManifest(self._rows)
        manifest.clips = clips
        super().__init__(manifest, manifest.pages.group_ids.astype(np.int64), len(self._rows.shards))

    def shards(self) -> Sequence[File | None]:
        return self._rows.shards

    def members(self, shard: int, row: int) -> Mapping[str, Span]:
        return self._rows.spans(shard, row)


class _CatalogManifest(PagedManifest):
    """Where the summaries leave anything to be found out, the pass that finds it stores the tables too."""

    id_column = FILE_ID

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        stated = rows.summaries
        if rows.catalog.unique_file_ids and stated.digest and stated.durations and SKIPME not in rows.column_names:
            pages: LinePages = _StatedPages(rows, stated.durations)
        else:
            pages = StoredPages(rows.derive_blocks("manifest", "pages", self._write))
        super().__init__(pages, [File(rows.shard_name(0), 0, 0)], None)

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        return self._rows.derive(kind, ["as speech", key], build, quiet)

    def derive_blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        return self._rows.derive_blocks(kind, ["as speech", key], write)

    def place(self, line: int) -> str:
        return self._rows.place(line)

    def beside(self, line: int, path: str) -> str:
        return path

    def _write(self, writer: BlockWriter) -> None:
        def stretches() -> Iterator[Stretch]:
            for shard in np.flatnonzero(np.diff(self._rows.starts)).tolist():
                table = _as_lines(self._rows, self._rows.summaries.table(shard), shard)
                yield Stretch(table, np.zeros(len(table), int), np.full(len(table), float(shard)))

        arrange(stretches(), np.zeros(1, int), self.id_column, writer, {})


class _StatedPages(LinePages):
    """Each shard is a page, which the catalog makes when it is read."""

    def __init__(self, rows: Rows, durations: Tally) -> None:
        self._rows = rows
        self.schema = _as_lines(rows, rows.schema.empty_table(), 0).schema
        self.bounds = [0, len(rows)]
        self.durations, self.resolution = durations, rows.summaries.resolution
        self.sizes = durations.rows
        self.groups = np.arange(len(self.sizes))
        self.group_ids = self.groups.astype(float)

    def table(self, page: int) -> pa.Table:
        if SKIPME in (table := self._rows.summaries.table(page)).column_names:
            raise ConfigError(
                f"The table of {self._rows.shard_name(page)} has {SKIPME!r}, and the first has not, so its rows were "
                "counted with those to skip. Give every table that column, or leave those rows out."
            )
        return _as_lines(self._rows, table, page)

    def listing(self, page: int) -> Listing:
        durations = self.table(page)["duration"].to_numpy()
        return Listing(np.arange(*self._rows.starts[page : page + 2]), durations, np.zeros(len(durations), bool))

    def digests(self, pages: Ints) -> Mapping[str, str]:
        return {"": str(self._rows.summaries.digest)}

    def stated(self, page: int) -> tuple[Floats, Ints]:
        return self._rows.summaries.stated_durations(self._rows.catalog.summary(page), page)


def _as_lines(rows: Rows, table: pa.Table, shard: int) -> pa.Table:
    """A line without a `duration` is read to its end, and one without an `audio_filepath` has its file ID there."""
    paths = {} if "audio_filepath" in table.column_names else {"audio_filepath": table[FILE_ID]}
    return with_checked_columns(table, paths, lambda row: rows.place(rows.starts[shard] + row))
