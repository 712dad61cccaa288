"""The contract of a format on disk."""

import itertools
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa

from tarred_datasets.engine.lines import FILE_ID, Line, Lines
from tarred_datasets.engine.recent import Recent
from tarred_datasets.errors import AbsentMember, ConfigError, ShardError
from tarred_datasets.formats import columns
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockFile, Write
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.fetch.compression import plain
from tarred_datasets.storage.files import File, stream
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.patterns import Kind, PathLike, Paths

Spans: TypeAlias = Mapping[str, Span | tuple[File, int, int]]

_REMEMBERED_SHARDS = 256  # Twice the most that a window holds, which covers the change from one window to the next.


class Catalog(ABC):
    """A format on disk: which samples there are, what is known of each, and where its bytes lie.

    Subclass it and write `shards`, `table` and `members`. The speech datasets, `pack` and `TarredDataset.rows_of` then
    take it in place of paths, and sharding, batching and resuming work as for any other data.

    Shards are numbered from 0, and so are the rows of each. A catalog must be picklable, since workers get a copy.
    Threads that fetch ahead may call `table` and `members`, so those must not share an open file or connection.

    Args:
        cache_dir: The folder of the cache. This and the next two are as for `td.TarredDataset`. A dataset does not pass
            its own on to a catalog that it is given.
        cache_size: The most that cached shards may take.
        storage_options: The settings for servers and object stores.

    Example:
        ```python
        import pyarrow as pa


        class Clips(td.Catalog):
            def __init__(self, folder, **storage):
                super().__init__(**storage)
                self.tars = self.find(folder, ".tar")

            def shards(self):
                return self.tars

            def table(self, shard):
                return pa.table({"file_id": list(self.tar(self.tars[shard]))})

            def members(self, shard, row):
                return {"audio": self.tar(self.tars[shard])[self.line(shard, row)["file_id"]]}


        dataset = td.AudioDataset(Clips("data/train"), sample_rate=16000)
        ```
    """

    unique_file_ids = False
    """A promise that no `file_id` repeats in any shard, so that keys need no pass over all tables."""

    def __init__(
        self,
        *,
        cache_dir: PathLike | None = None,
        cache_size: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._catalog_storage = Storage(cache_dir, storage_options, cache_size)

    @abstractmethod
    def shards(self) -> Sequence[File | None]:
        """The file of each shard, in order, as `find` gives them. A shard is what a rank reads together.

        None stands for a shard whose rows lie in files of their own.
        """

    @abstractmethod
    def table(self, shard: int) -> pa.Table:
        """An Arrow table with a line for each row of a shard.

        The text column `file_id` names the rows, and need not be unique. Every column reaches `context.line`. Start a
        column's name with `_` if it only says where bytes lie, so that stored states ignore it.

        Args:
            shard: The shard's number.
        """

    @abstractmethod
    def members(self, shard: int, row: int) -> Spans:
        """The bytes of a row by name, each as `(file, start, size)` or as a value of `tar`.

        The speech datasets read the member named `audio`, or else the first. A range counts the file's bytes as they
        are stored, so only `tar` sees through compression.

        Args:
            shard: The shard's number.
            row: The row's number in that shard.

        Raises:
            ShardError: Raise it for bytes that are lost, so that the row can be skipped.
        """

    def summary(self, shard: int) -> Mapping[str, Any]:
        """What planning needs to know of a shard. Override it to spare a pass over all tables at the start.

        Args:
            shard: The shard's number.

        Returns:
            A mapping in which only `"rows"`, their count, is required. `"durations"` is `(seconds, counts)`, where
                `counts[i]` rows last `seconds[i]`. The seconds are exact, or rounded up by less than `"resolution"`.
                `"digest"` is text that changes whenever the table does, and not when the data is moved.
        """
        return {"rows": len(self._lines_of(shard).table)}

    def cache_key(self) -> object:
        """All that the tables are made from beside the shards' own files, as a list of files and settings.

        Whatever is worked out from the tables is cached until one of those changes. With None, the default, every start
        works it out again.
        """
        return None

    def line(self, shard: int, row: int) -> Mapping[str, Any]:
        """One line of `table(shard)`, as a mapping. The table is remembered while the shard is in use.

        Args:
            shard: The shard's number.
            row: The row's number in that shard.
        """
        return Line(self._lines_of(shard), row)

    def find(self, paths: Paths, suffix: str) -> list[File]:
        """The local or remote files that paths and patterns name. Each has a `location` and a `size`.

        Args:
            paths: A folder, path, pattern or URL, or a list of them.
            suffix: Which files of a folder to take, such as `".tar"`. They come in natural order.
        """
        return self._catalog_storage.find(paths, Kind(f"{suffix} file", (suffix.lower(),), ShardError))

    def read(self, file: File) -> bytes:
        """The bytes of a whole file, decompressed if it is compressed.

        Args:
            file: A file from `find`.
        """
        return b"".join(plain(stream(file), file.location))

    def tar(self, file: File) -> Mapping[str, Span]:
        """The members of a tar by name and in order, in the form that `members` returns. It is indexed once.

        Args:
            file: A tar from `find`. It may be compressed.

        Raises:
            ShardError: The tar is damaged or holds a name twice. So does looking up a name that it lacks.
        """
        if (spans := self._remembered_tars.get(file)) is not None:
            return spans
        index = index_of(file, self._catalog_storage)
        if index.damage:
            raise ShardError(index.damage)
        if index.links:
            warnings.warn(index.links_note(), stacklevel=2)
        spans = _TarMembers({name: index.span(at) for at, name in enumerate(index.names)})
        spans.location = file.location
        if len(spans) < len(index.names):
            name, count = Counter(index.names).most_common(1)[0]
            raise ShardError(f"{file.location} holds {name!r} {count} times. Pack it again with distinct names.")
        return self._remembered_tars.remember(file, spans)

    @cached_property
    def _catalog_storage(self) -> Storage:
        """For a subclass that does not call our constructor."""
        return Storage()

    @cached_property
    def _remembered_tars(self) -> Recent[File, dict[str, Span]]:
        return Recent(_REMEMBERED_SHARDS)

    @cached_property
    def _remembered_tables(self) -> Recent[int, Lines]:
        return Recent(_REMEMBERED_SHARDS)

    @cached_property
    def _shard_files(self) -> list[File | None]:
        files = list(self.shards())
        if not files or not set(map(type, files)) <= {File, type(None)}:
            raise ConfigError(f"{type(self).__name__}.shards must return files from self.find, got {files!r:.200}.")
        return files

    def _shard_name(self, shard: int) -> str:
        file = self._shard_files[shard]
        return f"shard {shard} of {type(self).__name__}" if file is None else file.location

    def _lines_of(self, shard: int) -> Lines:
        if (lines := self._remembered_tables.get(shard)) is None:
            table = _checked(self.table(shard), f"{type(self).__name__}.table", self._shard_name(shard))
            lines = self._remembered_tables.remember(shard, _ShardLines(table, self, shard))
            # Only now, since the summary may well be made from the table.
            if (stated := self.summary(shard)["rows"]) != len(table):
                self._remembered_tables.pop(shard, None)
                raise ConfigError(
                    f"The table of {self._shard_name(shard)} has {len(table)} rows, but its summary says {stated}. "
                    f"Make {type(self).__name__}.summary agree."
                )
        return lines

    @cached_property
    def _all_names(self) -> set[str]:
        """The columns of the shards that state no digest. Those that do all have the same."""
        shards = itertools.takewhile(lambda shard: not self.summary(shard).get("digest"), range(len(self._shard_files)))
        return {name for shard in shards for name in self._lines_of(shard).names}

    def _derive(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool) -> Stored:
        if (source := self.cache_key()) is None:
            return Stored(build())
        return self._catalog_storage.cache.table(kind, self._whole_cache_key(source, key), build, quiet=quiet)

    def _derive_blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        if (source := self.cache_key()) is None:
            return BlockFile.temporary(write)
        return self._catalog_storage.cache.blocks(kind, self._whole_cache_key(source, key), write)

    def _whole_cache_key(self, source: object, key: object) -> object:
        return [f"{type(self).__module__}.{type(self).__qualname__}", self._shard_files, source, key]


class _ShardLines(Lines):
    def __init__(self, table: pa.Table, catalog: Catalog, shard: int) -> None:
        super().__init__(Stored(table), catalog._shard_name(shard))
        self._catalog = catalog

    def is_known(self, name: str) -> bool:
        return name in self.names or name in self._catalog._all_names


class _TarMembers(dict[str, Span]):
    location = ""

    def __missing__(self, name: str) -> Span:
        raise AbsentMember(f"{self.location} does not hold {name!r}. Pack the shard again, or remove the row.")


def _widened(kind: pa.DataType) -> pa.DataType:
    """One type for each sort of value, so that the shards' columns can be joined."""
    if pa.types.is_dictionary(kind):
        return _widened(kind.value_type)
    if str(kind) in ("string", "string_view"):  # By name, since pyarrow 15 has no views.
        return pa.large_string()
    if pa.types.is_fixed_size_binary(kind) or str(kind) == "binary_view":
        return pa.binary()
    if kind == columns.MIXED:  # That type marks our own columns of JSON.
        return pa.binary()
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return pa.int64()
    return pa.float64() if pa.types.is_floating(kind) else kind


def _checked(table: Any, method: str, shard_name: str) -> pa.Table:
    """The table in the types that `formats.columns` works with, and in one chunk."""
    if type(table) is not pa.Table:
        raise ConfigError(f"{method} must return a pyarrow.Table, but gave a {type(table).__name__} for {shard_name}.")
    if not len(table):
        return pa.table({FILE_ID: pa.array([], pa.large_string())})
    if twice := [name for name, count in Counter(table.column_names).items() if count > 1]:
        raise ConfigError(f"{method} gave {shard_name} several columns named {twice[0]!r}. Rename or drop the others.")
    table = pa.table([columns.as_type(column, _widened(column.type)) for column in table.columns], table.column_names)
    if FILE_ID not in table.column_names or table[FILE_ID].type != pa.large_string() or table[FILE_ID].null_count:
        raise ConfigError(f"{method} gave {shard_name} a row without text under {FILE_ID!r}. Name every row there.")
    return table.combine_chunks()
