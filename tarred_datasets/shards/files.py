"""Files as they were when a dataset was built, and byte ranges read from them."""

import os
import resource
import tempfile
import weakref
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.errors import ShardError
from tarred_datasets.shards.patterns import Kind, PathLike, Paths, expand

MAX_OPEN_FILES = 256


class File(NamedTuple):
    """A location, with the size and version that indexes and catalogs of it are valid for."""

    location: str
    size: int
    version: int


def describe(path: str) -> File:
    status = os.stat(path)
    return File(path, status.st_size, status.st_mtime_ns)


def find(paths: Paths, kind: Kind) -> list[File]:
    """Expand `paths` and note the present size and version of each file."""
    return [describe(path) for path in expand(paths, kind)]


def anonymous_file() -> int:
    """A descriptor of a file in memory that has no name, so nothing is left behind when its holders die."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tarred_datasets")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class OpenFiles:
    """A bounded pool of descriptors. Reads name their position, so a fork shares no file offset."""

    def __init__(self) -> None:
        self._descriptors: OrderedDict[File, int] = OrderedDict()
        self._used: dict[File, int] = {}
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._limit = MAX_OPEN_FILES if allowed < 0 else max(2, min(MAX_OPEN_FILES, allowed // 8))
        self._scratch = np.empty(0, np.uint8)
        weakref.finalize(self, _close_all, self._descriptors)

    def __enter__(self) -> "OpenFiles":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close every descriptor. A later read opens its file again."""
        self._used.clear()
        _close_all(self._descriptors)

    def read(self, file: File, start: int, size: int) -> bytes:
        """Return exactly `size` bytes from `start`."""
        try:
            data = os.pread(self._used.get(file) or self._open(file), size, start)
        except OSError as error:
            raise _unreadable(file, start, error) from error
        if len(data) == size:
            return data
        return data + self.borrow(file, start + len(data), size - len(data)).tobytes()

    def borrow(self, file: File, start: int, size: int) -> NDArray[np.uint8]:
        """Like `read`, into a buffer that the next `borrow` overwrites: no allocation, and warm in the CPU's cache."""
        if size > len(self._scratch):
            self._scratch = np.empty(size + size // 2, np.uint8)
        buffer, done = self._scratch[:size], 0
        while done < size:
            try:
                count = os.preadv(self._used.get(file) or self._open(file), [buffer[done:].data], start + done)
            except OSError as error:
                raise _unreadable(file, start + done, error) from error
            if not count:
                raise _changed(file)
            done += count
        return buffer

    def confirm(self) -> None:
        """Raise if a file read since the last call is no longer the one that was indexed."""
        used, self._used = self._used, {}
        for file, descriptor in used.items():
            self._confirm(file, descriptor)

    def _open(self, file: File) -> int:
        descriptor = self._descriptors.get(file)
        if descriptor is None:
            if len(self._descriptors) >= self._limit:
                self.confirm()
                os.close(self._descriptors.popitem(last=False)[1])
            descriptor = self._descriptors[file] = os.open(file.location, os.O_RDONLY)
            self._confirm(file, descriptor)
        self._descriptors.move_to_end(file)
        self._used[file] = descriptor
        return descriptor

    def _confirm(self, file: File, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_size != file.size or status.st_mtime_ns != file.version:
            os.close(self._descriptors.pop(file))
            raise _changed(file)


class _InMemory:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, file: File, start: int, size: int) -> bytes:
        return self._data[start : start + size]

    def borrow(self, file: File, start: int, size: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._data, np.uint8, size, start)


class Member:
    """A named byte range of a file. Nothing is read until it is asked for."""

    __slots__ = ("file", "files", "name", "size", "start")

    def __init__(self, files: OpenFiles | _InMemory, file: File, name: str, start: int, size: int) -> None:
        self.files = files
        self.file = file
        self.name = name
        self.start = start
        self.size = size

    @classmethod
    def of_file(cls, path: PathLike, files: OpenFiles) -> "Member":
        """A whole loose file."""
        try:
            file = describe(os.fspath(path))
        except OSError as error:
            raise ShardError(f"{os.fspath(path)!r} cannot be opened: {error.strerror}. Check the path.") from None
        return cls(files, file, "", 0, file.size)

    @classmethod
    def of_bytes(cls, data: bytes, label: str) -> "Member":
        return cls(_InMemory(data), File(label, len(data), 0), "", 0, len(data))

    def __str__(self) -> str:
        return f"{self.name!r} in {self.file.location}" if self.name else self.file.location

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Return the member's bytes, or up to `size` of them from `start`."""
        left = max(self.size - start, 0)
        return self.files.read(self.file, self.start + start, left if size is None or size > left else size)

    def borrow(self, start: int, size: int) -> NDArray[np.uint8]:
        """Return `size` bytes from `start`, valid only until the next `borrow` of any member."""
        return self.files.borrow(self.file, self.start + start, size)


def _close_all(descriptors: dict[File, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])


def _changed(file: File) -> ShardError:
    return ShardError(f"{file.location} has changed since the dataset was built. Build the dataset again.")


def _unreadable(file: File, start: int, error: OSError) -> ShardError:
    return ShardError(
        f"{file.location} cannot be read at byte {start}: {error.strerror}. Check the file and its permissions."
    )
