"""The catalog of Parquet files. Each is a shard."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from tarred_datasets.catalogs.members import report_damage, report_faults
from tarred_datasets.catalogs.parquet.finding import find_parquet
from tarred_datasets.catalogs.parquet.shard import RowMembers, Trust, lines_of, trust_in
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.recent import Recent
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.parquet.reading import UnsoundParquet
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.storage.threads import in_threads

_VERSION = 2  # Of what the cache holds.
_THREADS = 8
_REMEMBERED_SHARDS = 256


def open_parquet(data: Paths, storage: Storage, strict: bool) -> "ParquetClips | None":
    """None if `data` is not Parquet. Unless `strict`, unsound files and clips are left out, with a warning."""
    files = find_parquet(data, storage)
    return None if files is None else ParquetClips(files, storage, strict)


class ParquetClips(Catalog):
    """The lines of all files are read once. Where a file's clips lie is found when one of them is first asked for."""

    clip_keys: list[str]
    """The names of the columns of audio."""

    def __init__(self, files: list[File], storage: Storage, strict: bool) -> None:
        self._catalog_storage = self._storage = storage
        self._files, self._strict = files, strict
        self._clips: Recent[int, RowMembers | str] = Recent(_REMEMBERED_SHARDS)
        survey = storage.cache.table("parquet", [self.cache_key(), files], self._survey).table
        self._counts: list[int] = survey["rows"].to_pylist()
        self._trust: dict[str, Trust] = json.loads(survey.schema.metadata[b"trust"])
        self.clip_keys = survey["clips"].combine_chunks().flatten().unique().to_pylist()
        for damage in survey["damage"].drop_null().to_pylist():
            report_damage(damage, strict, {})
        report_faults(survey["faults"].combine_chunks().flatten())

    def shards(self) -> list[File]:
        return self._files

    def cache_key(self) -> object:
        return [_VERSION, self._strict]

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self._counts[shard]}

    def table(self, shard: int) -> pa.Table:
        return self._lines(self._files[shard], self._trust) if self._counts[shard] else pa.table({})

    def members(self, shard: int, row: int) -> Mapping[str, Span]:
        if (clips := self._clips.get(shard)) is None:
            try:
                clips = RowMembers(self._files[shard], self._storage)
            except UnsoundParquet as error:  # Remembered, or skipping its rows would spool it again for each.
                clips = str(error)
            self._clips.remember(shard, clips)
        if isinstance(clips, str):
            raise ShardError(clips)
        return clips.of(row, self.line(shard, row))

    def _lines(self, file: File, trust: Mapping[str, Trust]) -> pa.Table:
        own = trust[urls.parent(file.location)]
        key = [self.cache_key(), file, own]
        return self._storage.cache.table("parquet", key, lambda: lines_of(file, own, self._storage, self._strict)).table

    def _survey(self) -> pa.Table:
        """The files of a folder were written alike, so its first tells whether their durations can be trusted."""

        def one(file: File) -> dict[str, Any]:
            try:
                lines = self._lines(file, trust)
            except UnsoundParquet as error:
                if self._strict:
                    raise
                return {"rows": 0, "damage": str(error), "faults": [], "clips": []}
            faults = lines["_fault"].drop_null().to_pylist() if "_fault" in lines.column_names else []
            clips = json.loads(lines.schema.metadata[b"clips"]) if len(lines) else []
            return {"rows": len(lines), "damage": None, "faults": faults, "clips": clips}

        firsts = {urls.parent(file.location): file for file in reversed(self._files)}
        trust = dict(zip(firsts, in_threads(trust_in, firsts.values(), _THREADS), strict=True))
        texts = pa.list_(pa.string())
        kinds = {"rows": pa.int64(), "damage": pa.string(), "faults": texts, "clips": texts}
        return pa.Table.from_pylist(
            in_threads(one, self._files, _THREADS), pa.schema(kinds, {"trust": json.dumps(trust)})
        )
