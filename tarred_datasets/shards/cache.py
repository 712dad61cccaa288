"""Tables that are built once, stored as checksummed Arrow files, and mapped by every rank and worker."""

import contextlib
import hashlib
import json
import os
import struct
import warnings
import zlib
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

import filelock
import platformdirs
import pyarrow as pa

from tarred_datasets.shards.patterns import PathLike

FORMAT_VERSION = 1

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
    """A folder of tables, each named by a hash of all that it was built from."""

    def __init__(self, folder: PathLike | None = None) -> None:
        chosen = folder or os.environ.get("TARRED_CACHE_DIR") or platformdirs.user_cache_dir("tarred_datasets")
        self.folder = Path(chosen).expanduser().absolute()

    def table(self, kind: str, key: object, build: Callable[[], pa.Table]) -> Stored:
        """Return the stored table for `key`. If there is no sound one, a single process builds it as the rest wait."""
        digest = hashlib.sha256(json.dumps([FORMAT_VERSION, key]).encode()).hexdigest()[:40]
        path = self.folder / kind / f"{digest}.arrow"
        if stored := _load_if_sound(path):
            return stored
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path.with_suffix(".lock")))
            except (OSError, NotImplementedError) as error:
                self._warn(error)
                return Stored(build())
            if stored := _load_if_sound(path):
                return stored
            table = build()
            try:
                _save(table, path)
                return _load(path, verify=False)
            except OSError as error:
                self._warn(error)
                return Stored(table)

    def _warn(self, error: Exception) -> None:
        warnings.warn(
            f"Cannot write to the cache in {self.folder} ({getattr(error, 'strerror', None) or error}), so every "
            "start builds its indexes again. Point cache_dir or TARRED_CACHE_DIR at a writable folder.",
            stacklevel=1,
        )


def _save(table: pa.Table, path: Path) -> None:
    partial = path.with_suffix(".partial")  # Only the holder of the lock writes it.
    try:
        with open(partial, "w+b") as file:
            file.seek(_HEADER.size)
            sink = _Checksummed(file)
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
            file.seek(0)
            file.write(_HEADER.pack(_MAGIC, FORMAT_VERSION, sink.checksum))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
