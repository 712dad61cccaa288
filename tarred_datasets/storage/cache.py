"""The cache folder. Its tables are built once, stored as checksummed Arrow files, and mapped by every process."""

import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import struct
import warnings
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import platformdirs
import pyarrow as pa
from zlib_ng import zlib_ng as zlib

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError
from tarred_datasets.storage.blocks import BlockFile, BlockWriter, Write
from tarred_datasets.storage.fetch import locks
from tarred_datasets.storage.fetch.entries import room_taken
from tarred_datasets.storage.fetch.origins import Origin
from tarred_datasets.storage.fetch.space import Space, remove
from tarred_datasets.storage.patterns import PathLike
from tarred_datasets.storage.runs import RUN, end_run, new_run, remove_ended

T = TypeVar("T")

FORMAT_VERSION = 1

_OURS = re.compile(
    rf"\w+/({RUN.pattern})?[0-9a-f]{{40}}(\.(arrow|shard|lock|(\d+\.)?partial)|(\.\d+\.partial)?/.*)"
    r"|tokenizers/[0-9a-f]{32}.*"
)
_held: dict[Path, int] = {}

_MAGIC = b"TARREDDS"
_HEADER = struct.Struct("<8sII48x")  # Magic, format version, CRC-32 of the rest; padded to Arrow's alignment.


class Stored:
    """A table and the file that backs it, if any. A spawned worker maps that file and gets no copy."""

    def __init__(self, table: pa.Table, path: Path | None = None) -> None:
        self.table = table
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is not None and get_spawning_popen() is not None and self.path.exists():
            return _load, (self.path, False)
        return Stored, (self.table,)


class Cache:
    """A folder of tables and of shards' bytes, each named by a hash of all that it was made from."""

    def __init__(self, folder: PathLike | None = None, size: int | str | None = None) -> None:
        chosen = folder or os.environ.get("TARRED_CACHE_DIR") or platformdirs.user_cache_dir("tarred_datasets")
        self.folder = Path(chosen).expanduser().absolute()
        size = os.environ.get("TARRED_CACHE_SIZE") or None if size is None else size
        self.space = Space(self.folder / "shards", None if size is None else arguments.size("cache_size", size))
        self._run = new_run()
        self._swept = False

    def name(self, key: object, this_run: bool = False) -> str:
        """A name for JSON that may hold files. What comes from a file that serves one run only does so too."""
        runs = [self._run] if this_run else []

        def origin_key(origin: Origin) -> str:
            runs.extend(RUN.findall(origin.key))
            return origin.key

        text = json.dumps([FORMAT_VERSION, key], default=origin_key)
        if this_run and not self._swept:
            self._swept = True
            remove_ended(self.folder)
            weakref.finalize(self.space, end_run, self.folder, self._run, os.getpid())
        return "".join(runs[:1]) + hashlib.sha256(text.encode()).hexdigest()[:40]

    def table(self, kind: str, key: object, build: Callable[[], pa.Table], quiet: bool = False) -> Stored:
        """Return the stored table for `key`. If there is no sound one, a single process builds it as the rest wait.

        A `quiet` table is too cheap to warn about if it cannot be stored.
        """
        build = functools.cache(build)  # What cannot be stored is not built again.
        path = self.folder / kind / f"{self.name(key)}.arrow"
        return self._entry(path, _load_if_sound, lambda file: _save(build(), file), lambda: Stored(build()), quiet)

    def blocks(self, kind: str, key: object, write: Write) -> BlockFile:
        """The same for many tables, which are written one by one."""
        path = self.folder / kind / f"{self.name(key)}.arrow"

        def save(file: BinaryIO) -> None:
            write(writer := BlockWriter(file, path.parent))
            writer.finish()

        return self._entry(path, _blocks_if_sound, save, lambda: BlockFile.temporary(write), quiet=False)

    def _entry(
        self,
        path: Path,
        load: Callable[[Path], T | None],
        save: Callable[[BinaryIO], None],
        unstored: Callable[[], T],
        quiet: bool,
    ) -> T:
        if (found := load(path)) is not None:
            return found
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with _building(path) as partial:
                return load(path) or _made(path, partial, load, save)
        except OSError as error:
            found = unstored()  # First, since it raises the error again if that was not the cache's.
            self._warn(error, quiet)
            return found

    def contents(self) -> dict[str, tuple[int, int]]:
        """The files and their bytes on disk, by kind."""
        found: dict[str, tuple[int, int]] = {}
        for kind, path in self._files():
            with contextlib.suppress(OSError):
                count, used = found.get(kind, (0, 0))
                size = room_taken(path) if path.suffix == ".shard" else path.stat().st_size
                found[kind] = count + (path.suffix != ".lock"), used + size
        return {kind: held for kind, held in sorted(found.items()) if held[0]}

    def text(self, key: object, pack: Callable[[Path], object]) -> Path:
        """The folder of packed text for `key`, which one process has `pack` write while the others wait."""
        folder = self.folder / "text" / self.name(key)
        try:
            if not (folder / "metadata.json").exists():
                _pack_once(folder, pack)
            self._hold(folder)
        except OSError as error:
            raise ConfigError(
                f"Text cannot be packed into the cache in {self.folder} ({error}). Point cache_dir or "
                "TARRED_CACHE_DIR at a writable folder."
            ) from error
        return folder

    def _hold(self, folder: Path) -> None:
        """Keep a folder of packed text from being cleared, for as long as this process lives."""
        if folder not in _held:
            _held[folder] = os.open(folder / "metadata.json", os.O_RDONLY)
            locks.wait(_held[folder], locks.SHARED)

    def clear(self) -> None:
        """Remove all that is not in use. The folder may hold other things too, and those stay."""
        for kind, path in list(self._files()):
            path = self.folder.joinpath(*path.relative_to(self.folder).parts[:2])
            if path.suffix == ".shard":
                remove(path)
                continue
            lock = path.with_name(f"{path.name.partition('.')[0]}.lock")
            with contextlib.suppress(OSError), _idle(lock):
                if kind == "text" and path.is_dir() and remove(path / "metadata.json", empty=False):
                    shutil.rmtree(path)
                lock.unlink()
                path.unlink()
        (self.folder / "shards/used").unlink(missing_ok=True)

    def _files(self) -> Iterator[tuple[str, Path]]:
        for path in (*self.folder.glob("*/*"), *self.folder.glob("text/*/**/*")):
            if _OURS.fullmatch(name := path.relative_to(self.folder).as_posix()) and path.is_file():
                yield name.partition("/")[0], path

    def _warn(self, error: Exception, quiet: bool) -> None:
        if quiet:
            return
        warnings.warn(
            f"Cannot write to the cache in {self.folder} ({getattr(error, 'strerror', None) or error}), so every "
            "start builds its indexes again. Point cache_dir or TARRED_CACHE_DIR at a writable folder.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _building(path: Path) -> Iterator[Path]:
    """Wait for the turn to build a table or a folder, and yield the path to write it at.

    Past a builder that is suspended there is a next turn, with a path of its own, so that still only one builds.
    """
    with open(path.with_suffix(".lock"), "ab") as file:
        for number in itertools.count():
            with locks.turn(file.fileno(), number) as mine:
                if mine:
                    yield path.with_suffix(f".{number}.partial")
                    return


def _pack_once(folder: Path, pack: Callable[[Path], object]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _building(folder) as partial:
        if not (folder / "metadata.json").exists():
            shutil.rmtree(partial, ignore_errors=True)
            pack(partial)
            _put_in_place(partial, folder)


def _put_in_place(partial: Path, folder: Path) -> None:
    if (folder / "metadata.json").exists():  # This job was suspended, and another did the work.
        shutil.rmtree(partial)
        return
    shutil.rmtree(folder, ignore_errors=True)  # What a killed run of release 0.1.0 left.
    partial.rename(folder)


@contextlib.contextmanager
def _idle(lock: Path) -> Iterator[None]:
    """Keep builders out, or raise an `OSError` if one is at work."""
    with open(lock, "ab") as file:
        if not locks.lock(file.fileno(), locks.EXCLUSIVE, 0, 0):  # A length of 0 covers every turn.
            raise BlockingIOError
        yield


def _made(path: Path, partial: Path, load: Callable[[Path], T | None], save: Callable[[BinaryIO], None]) -> T:
    try:
        with open(partial, "w+b") as file:
            save(file)
        # A job that was suspended finds the entry built. On NFS, replacing it would break others' maps of it.
        if (found := load(path)) is not None:
            return found
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if (found := load(path)) is None:
        raise OSError(f"{path} is damaged")
    return found


def _save(table: pa.Table, file: BinaryIO) -> None:
    file.seek(_HEADER.size)
    sink = _Checksummed(file)
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, sink.checksum))


class _Checksummed:
    closed = False

    def __init__(self, file: Any) -> None:
        self._file = file
        self.checksum = 0

    def write(self, data: bytes) -> None:
        self.checksum = zlib.crc32(data, self.checksum)
        self._file.write(data)


def _load(path: Path, verify: bool) -> Stored:
    with pa.memory_map(str(path)) as file:
        header, body = file.read(_HEADER.size), file.read_buffer()
    if verify and header != _HEADER.pack(_MAGIC, FORMAT_VERSION, zlib.crc32(body)):
        raise OSError(f"{path} is damaged")
    return Stored(pa.ipc.open_stream(body).read_all(), path)


def _load_if_sound(path: Path) -> Stored | None:
    try:
        return _load(path, verify=True)
    except (OSError, pa.ArrowException):
        return None


def _blocks_if_sound(path: Path) -> BlockFile | None:
    return BlockFile.if_sound(path, "Remove it, and start again.")
