"""Indexes and the catalog of existing tars, made ahead of time."""

import warnings
from functools import partial

from tarred_datasets.catalogs.folders import Located
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.catalogs.tokens.store import TokenStore
from tarred_datasets.catalogs.webdataset import SampleRows
from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.formats import stored_index
from tarred_datasets.formats.tar_index import index_of, scanned
from tarred_datasets.packing.executor import Executor
from tarred_datasets.plan.course.sizes import LARGE
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles, peek
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.writing import Folder
from tarred_datasets.tools.in_place import Found, InPlace


def build_indexes(
    located: Found, beside: bool, checksums: bool, workers: Executor, share: tuple[int, int] = (0, 1)
) -> list[int]:
    """Index a share of the shards, beside them or in the storage's cache. Return the count of each one's members.

    Part 0 then makes the catalog. That of a format that is read in place is only ever in the cache.
    """
    part, parts = share
    tars = located.tars() if isinstance(located, InPlace) else located.shards.shards
    if beside and not tars:
        raise ConfigError("Nothing is stored beside Parquet or cuts over files. Give --cache-dir to fill a cache.")
    shards, storage = tars[part::parts], located.storage
    if piped := [shard.location for shard in shards if shard.size < 0]:
        raise ConfigError(f"{piped[0]} is read anew in each run, so it cannot be indexed. Save it as a file.")
    work = partial(_store, storage, checksums) if beside else partial(_cache, storage)
    results = workers.map("Indexing", work, shards, [1] * len(shards))
    if damage := [result for result in results if isinstance(result, str)]:
        raise ShardError("\n".join([f"{len(damage)} shard(s) are damaged, and the rest are indexed:", *damage]))
    if part == 0 and not isinstance(located, InPlace):
        _build_catalog(located, beside)
    return list(map(int, results))


def _build_catalog(located: Located, beside: bool) -> None:
    storage = located.storage
    if located.manifests is not None:
        if beside:
            located.store_catalog()
        elif len(rows := located.rows()) < LARGE:  # States of more rows are told apart by the summaries alone.
            rows.digest(None)
    elif not beside and located.metadata is not None:
        if Metadata(located.metadata, storage).kind:
            TokenStore(located.shards, storage, strict=True)
    elif not beside:
        SampleRows(located.shards, storage, strict=True)
        if located.has_transcripts():
            located.rows()


def _cache(storage: Storage, shard: File) -> int | str:
    index = index_of(shard, storage)
    return index.damage or len(index.names)


def _store(storage: Storage, take_checksums: bool, shard: File) -> int | str:
    index = scanned(shard, storage)
    old = stored_index.load(shard, storage)
    if index.damage:
        return index.damage
    members = index.names, index.starts, index.sizes
    # The checksums from packing are the only witness of later damage, so they are never taken again.
    checksums = old.checksums if old and (old.names, old.starts, old.sizes) == members else None
    if checksums is None and old and old.checksums:
        warnings.warn(
            f"{shard.location!r} has other members than when its checksums were taken, so those are dropped. If you "
            "did not mean to change it, restore it and its index from a backup.",
            stacklevel=1,
        )
    if checksums is None and take_checksums:
        with OpenFiles() as files:
            checksums = [Member(files, index.file, *member).checksum() for member in zip(*members, strict=True)]
    plain = index.file == shard
    probes = stored_index.probes_of(partial(peek, shard), shard.size, index.starts if plain else None)
    stored = stored_index.StoredIndex(
        shard.size, None if plain else index.file.size, probes, *members, checksums, index.links
    )
    name = stored_index.name_of(urls.base_name(shard.location))
    Folder(urls.parent(shard.address), storage).write(name, stored.to_json())
    return len(index.names)
