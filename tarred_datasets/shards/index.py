"""Tar indexes, scanned once and then read from the cache."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from tarred_datasets.shards.cache import Cache
from tarred_datasets.shards.files import File, OpenFiles
from tarred_datasets.shards.tar import TarIndex, scan

_THREADS = 8  # A scan mostly waits for the file system.


def index_of(shard: File, cache: Cache) -> TarIndex:
    """Return the members of `shard`. Damage is reported in the result, as a whole sentence."""
    table = cache.table("index", shard, partial(_scan, shard)).table
    damage = table.schema.metadata[b"damage"].decode()
    names, starts, sizes = (column.to_pylist() for column in table.columns)
    return TarIndex(names, starts, sizes, damage and f"{shard.location} {damage}")


def indexes_of(shards: Sequence[File], cache: Cache) -> list[TarIndex]:
    """Index many shards at once."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(partial(index_of, cache=cache), shards))


def _scan(shard: File) -> pa.Table:
    with OpenFiles() as files:
        index = scan(partial(files.read, shard), shard.size)
        files.confirm()
    schema = pa.schema({"name": pa.string(), "start": pa.int64(), "size": pa.int64()}, {"damage": index.damage})
    return pa.table([index.names, index.starts, index.sizes], schema=schema)
