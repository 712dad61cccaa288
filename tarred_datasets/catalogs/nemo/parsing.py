"""From manifests' files to their pages: those that lie beside them, those in the cache, or else new ones."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.nemo.arranging import Stretch, arrange
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, path_columns, with_checked_columns
from tarred_datasets.catalogs.nemo.manifest import home_of, place_in
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.catalogs.nemo.stored_catalog import StoredCatalog
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.formats import json_tables
from tarred_datasets.formats.json_lines import ParseFunc, line_numbers, records
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockFile, BlockWriter
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import MANIFESTS, PathLike, Paths


def read_manifest(paths: Paths, storage: Storage, parse_func: ParseFunc | None = None) -> PagedManifest:
    files = storage.find(paths, MANIFESTS)
    write = partial(_write, files, parse_func)
    if parse_func:  # What a function returns cannot be told from its name.
        return PagedManifest(StoredPages(BlockFile.temporary(write)), files, None)
    if (pages := StoredCatalog(files, storage).load()) is None:
        pages = StoredPages(storage.cache.blocks("manifest", [files, "pages"], write))
    return PagedManifest(pages, files, storage.cache)


def store_catalog(paths: Paths, storage: Storage) -> None:
    """Store the manifests' pages and summaries beside them, on a disk or in a store, unless they are there."""
    files = storage.find(paths, MANIFESTS)
    if piped := [file.location for file in files if file.size < 0]:
        raise ConfigError(f"{piped[0]} is read anew in each run, so it cannot be indexed. Save it as a file.")
    stored = StoredCatalog(files, storage)
    if (pages := stored.load(to_keep=True)) is None:
        stored.save(partial(_write, files, None))
    else:
        stored.stamp(pages.checksum, pages.tars, stored.content)


def as_manifest(
    given: Paths | PagedManifest,
    cache_dir: PathLike | None,
    storage_options: Mapping[str, Any] | None,
    parse_func: ParseFunc | None = None,
) -> PagedManifest:
    if isinstance(given, PagedManifest):
        return given
    return read_manifest(given, Storage(cache_dir, storage_options), parse_func)


def _write(files: Sequence[File], parse_func: ParseFunc | None, writer: BlockWriter) -> None:
    homes = np.unique([home_of(file.location) for file in files], return_inverse=True)[1]
    arrange(_checked(files, parse_func, writer.scratch), homes, PagedManifest.id_column, writer, {})


def _checked(files: Sequence[File], parse_func: ParseFunc | None, scratch: Path | None) -> Iterator[Stretch]:
    counts = np.zeros(len(files), np.int64)  # The lines of each file so far.
    looked_through: set[int] = set()

    def place(numbers: Ints, row: int) -> str:
        number = numbers.item(row)
        before = counts.item(number) + row - int(numbers.searchsorted(number))
        return place_in(files[number].location, before, line_numbers(files[number]))

    for table, numbers in json_tables.parse(files, parse_func, scratch):
        if not len(table):
            continue
        own_place = partial(place, numbers)
        table = with_checked_columns(table, path_columns(table, own_place), own_place)
        for number in sorted(set(numbers[np.isnan(table["duration"].to_numpy())].tolist()) - looked_through):
            _require_durations(files[number], parse_func)
            looked_through.add(number)
        np.add.at(counts, *np.unique(numbers, return_counts=True))
        yield Stretch(table, numbers, _shard_ids(table))
    if not counts.any():
        raise ManifestError(f"{files[0].location} has no lines. Check the path, and how the manifest was written.")


def _shard_ids(table: pa.Table) -> Any:
    return table["shard_id"].to_numpy() if "shard_id" in table.column_names else np.full(len(table), np.nan)


def _require_durations(file: File, parse_func: ParseFunc | None) -> None:
    """A null duration is allowed and a missing one is not, but a column hides which it was."""
    for line, record in records(file, parse_func):
        if not any(key in record for key in DURATION_KEYS):
            raise ManifestError(
                f"{file.location}, line {line} has no 'duration'. Add it in seconds, or as null if unknown."
            )
