"""Files as they were when a dataset was built, and byte ranges read from them."""

import contextlib
import errno
import os
import resource
import stat
import time
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.errors import ConfigError, ShardChanged, ShardError, TarredError
from tarred_datasets.storage.fetch.entries import Entry
from tarred_datasets.storage.fetch.origins import Origin, Remote
from tarred_datasets.storage.fetch.retries import changed
from tarred_datasets.storage.fetch.uncached import Uncached
from tarred_datasets.storage.fetch.uncached import anonymous_file as anonymous_file

MAX_OPEN_FILES = 256

_PIECE = 1 << 20
_READ_AHEAD = 8 << 20
_MOST_UNCACHED = 64 << 20  # Bytes that stay in memory after their use, when the cache cannot be written.
_LOST_FOR, _PINNED_FOR = 60.0, 0.5  # Seconds.


class File(NamedTuple):
    """A location, with the size and version that indexes and catalogs of it are valid for.

    One with an `origin` is read through the cache, and its `location` is only for show. A spool's size is -1 until it
    has been measured, and its version is then a checksum, or 0 if its source has a version of its own.
    """

    location: str
    size: int
    version: int
    origin: Origin | None = None

    @property
    def address(self) -> str:
        """The path, or the URL with any secrets."""
        return self.origin.url if isinstance(self.origin, Remote) else self.location


def describe(path: str, error: type[TarredError] = ShardError, or_folder: bool = False) -> File:
    """A local file as it is now. Raise `error` for anything else, since a pipe or a device would pass for empty.

    The null device is taken, since it is empty.
    """
    try:
        status = os.stat(path)
    except ValueError:
        why = "it holds a character that no path can. Check the path."
    except OSError as fault:
        why = f"{fault.strerror}. Check the path."
        if fault.errno == errno.ENOENT and os.path.islink(path):
            why = f"it is a link to {os.readlink(path)!r}, which is not there. Restore that, or remove the link."
    else:
        if (
            stat.S_ISREG(status.st_mode)
            or os.path.realpath(path) == os.devnull
            or (or_folder and stat.S_ISDIR(status.st_mode))
        ):
            return File(path, status.st_size, status.st_mtime_ns)
        if stat.S_ISDIR(status.st_mode):
            why = "it is a folder. Name the files in it, or move it away."
        else:
            why = "it is a pipe or a device. Save its bytes to a file, and name that."
    raise error(f"{path!r} cannot be opened: {why}")


def stream(file: File, start: int = 0, stop: int = -1) -> Generator[bytes, None, None]:
    """A range of a file, by default all of it. A remote one comes straight from its server."""
    if isinstance(file.origin, Remote):
        yield from file.origin.stream(start, stop)
        return
    with OpenFiles() as files:
        file = files.measured(file)
        stop = file.size if stop < 0 else stop
        for at in range(start, stop, _PIECE):
            yield files.read(file, at, min(_PIECE, stop - at))
        files.confirm()


def peek(file: File, start: int, size: int) -> bytes:
    """Up to `size` bytes, without caching them."""
    stop = min(start + size, file.size)
    if isinstance(file.origin, Remote) and stop <= len(file.origin.facts.head):
        return file.origin.facts.head[start:stop]
    return b"".join(stream(file, start, stop))


def most_open_files() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN_FILES if allowed < 0 else max(2, min(MAX_OPEN_FILES, allowed // 8))


class OpenFiles:
    """A bounded pool of descriptors. Reads name their position, so a fork shares no file offset.

    A cache entry counts as in use from a read until a later `confirm`. With `remember_losses`, a file that could not
    be fetched fails at once for a while, so that skipping its samples does not repeat every retry.
    """

    def __init__(self, remember_losses: bool = False) -> None:
        self._open: OrderedDict[File, int | Entry | Uncached] = OrderedDict()
        self._used: dict[File, int] = {}  # Descriptors that can be read as they are, anywhere.
        self._local: dict[File, int] = {}  # Those of them that `confirm` has to look at.
        self._pinned: dict[File, Entry] = {}
        self._uncached_bytes = 0
        self._unpin_at = 0.0
        self._pinned_bytes = 0
        self._lost: dict[Origin | str, tuple[float, str]] | None = {} if remember_losses else None
        self._limit = most_open_files()
        self._scratch = np.empty(0, np.uint8)
        weakref.finalize(self, _close_all, self._open)

    def __enter__(self) -> "OpenFiles":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close every descriptor. A later read opens its file again."""
        for known in (self._used, self._local, self._pinned):
            known.clear()
        _close_all(self._open)

    def measured(self, file: File) -> File:
        """The file with its size. A spool is filled to find that."""
        if file.size >= 0:
            return file
        self._descriptor(file, 0, 0)
        entry = self._open[file]
        assert isinstance(entry, Entry)
        return file._replace(size=entry.size, version=entry.digest)

    def hold(self, file: File) -> None:
        """Count a remote file as in use, so that what others fetch of it now is not evicted before it is read."""
        if isinstance(file.origin, Remote):
            self._descriptor(file, 0, 0)

    def read(self, file: File, start: int, size: int, ahead: int = 0) -> bytes:
        """Return exactly `size` bytes from `start`. If they have to be fetched, some up to `ahead` come along."""
        try:
            data = os.pread(self._used.get(file) or self._descriptor(file, start, start + size, ahead), size, start)
        except OSError as error:
            self._recover(file, start, error)
            data = b""
        if len(data) == size:
            return data
        return data + self.borrow(file, start + len(data), size - len(data)).tobytes()

    def ready(self, file: File) -> int | None:
        """A descriptor that all of the file can be read from, if one is open. The next read of another may close it."""
        if (descriptor := self._used.get(file)) is None and isinstance(self._open.get(file), int):
            return self._descriptor(file, 0, 0)
        return descriptor

    def borrow(self, file: File, start: int, size: int, ahead: int = 0) -> NDArray[np.uint8]:
        """Like `read`, into a buffer that the next `borrow` overwrites: no allocation, and warm in the CPU's cache."""
        if size > len(self._scratch):
            self._scratch = np.empty(size + size // 2, np.uint8)
        buffer = self._scratch[:size]
        done, recovered = 0, False
        while done < size:
            try:
                descriptor = self._used.get(file) or self._descriptor(file, start, start + size, ahead)
                count = os.preadv(descriptor, [buffer[done:].data], start + done)
            except OSError as error:
                if recovered:
                    raise _unreadable(file, start + done, error) from error
                self._recover(file, start + done, error)
                recovered = True
                continue
            if not count:
                raise changed(file.location)
            done += count
        return buffer

    def discard(self, file: File, start: int, stop: int) -> bool:
        """Forget the cached copy of a range, or all of a spool, so that the next read fetches it again.

        Return False for a local file, which has no copy.
        """
        if file.origin is None:
            return False
        self._drop(file)
        with contextlib.suppress(OSError):  # The next read reports a cache that cannot be written.
            if isinstance(file.origin, Remote):
                with contextlib.closing(file.origin.open()) as entry:
                    entry.forget(start, stop)
            else:
                file.origin.space.drop(file.origin.key)
        return True

    def announce(self, file: File, start: int, size: int) -> None:
        """Have the system begin to read a range of a local file, unless it is so long that only part may be wanted."""
        if file.origin is None and 0 < size <= _READ_AHEAD and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(
                    self._used.get(file) or self._descriptor(file, 0, 0), start, size, os.POSIX_FADV_WILLNEED
                )

    def confirm(self) -> None:
        """Raise if a file read since the last call is no longer the one that was indexed."""
        if self._pinned and time.monotonic() >= self._unpin_at:
            self._unpin()
        if self._uncached_bytes > _MOST_UNCACHED:
            self._trim_uncached()
        local, self._local = self._local, {}
        for file in local:
            del self._used[file]
        for file, descriptor in local.items():
            self._confirm(file, descriptor)

    @contextlib.contextmanager
    def fetching(self, file: File, loss: type[ShardError] = ShardError) -> Iterator[None]:
        """Around anything that may have to fetch from `file`. An error of the type `loss` concerns the whole file."""
        until, why = (self._lost or {}).get(file.origin or file.location, (0, ""))
        if why and time.monotonic() < until:
            raise ShardError(why)
        try:
            yield
        except loss as error:
            if self._lost is not None and not isinstance(error, ShardChanged):
                self._lost[file.origin or file.location] = time.monotonic() + _LOST_FOR, str(error)
            raise

    def _drop(self, file: File) -> None:
        self._used.pop(file, None)
        self._pinned.pop(file, None)
        if file in self._open:
            _close(self._open.pop(file))

    def _recover(self, file: File, start: int, error: OSError) -> None:
        """Raise, unless the read failed because another machine has removed the file's entry from a cache on NFS."""
        if file.origin is None or error.errno != errno.ESTALE:
            raise _unreadable(file, start, error) from error
        self._drop(file)

    def _descriptor(self, file: File, start: int, stop: int, ahead: int = 0) -> int:
        if file not in self._open and len(self._open) >= self._limit:
            self._unpin()
            self.confirm()
            while len(self._open) >= self._limit:
                _close(self._open.popitem(last=False)[1])
        if file.origin is not None:
            entry = self._entry(file, file.origin, start, stop, max(stop, min(ahead, start + _READ_AHEAD)))
            descriptor = entry.descriptor
            if isinstance(entry, Entry):
                if entry.whole:
                    self._used[file] = descriptor
                if file not in self._pinned:
                    self._pin(file, entry, file.origin.space.limit)
        elif isinstance(known := self._open.get(file), int):
            descriptor = self._used[file] = self._local[file] = known
        else:
            descriptor = self._open[file] = os.open(file.location, os.O_RDONLY)
            self._confirm(file, descriptor)
            self._used[file] = self._local[file] = descriptor
        self._open.move_to_end(file)
        return descriptor

    def _pin(self, file: File, entry: Entry, limit: int) -> None:
        """Pinning costs system calls, so pins are kept for a moment if they take little of the cache."""
        if not self._pinned:
            self._unpin_at = time.monotonic() + _PINNED_FOR
            self._pinned_bytes = 0
        self._pinned[file] = entry
        self._pinned_bytes += entry.size
        if self._pinned_bytes > limit // 8:
            self._unpin_at = 0

    def _unpin(self) -> None:
        while self._pinned:
            file, entry = self._pinned.popitem()
            self._used.pop(file, None)
            entry.unpin()

    def _trim_uncached(self) -> None:
        """Drop the least recently used. The last stays if its server has no ranges, and would send it all again."""
        copies = [(file, copy) for file, copy in self._open.items() if isinstance(copy, Uncached)]
        if copies and not copies[-1][1].origin.facts.ranges:
            copies.pop()
        self._uncached_bytes = sum(copy.held for _, copy in copies)
        for file, copy in copies:
            if self._uncached_bytes > _MOST_UNCACHED:
                self._uncached_bytes -= copy.held
                self._drop(file)

    def _entry(self, file: File, origin: Origin, start: int, stop: int, ahead: int) -> Entry | Uncached:
        entry = self._open.get(file)
        if isinstance(entry, Entry) and (file in self._pinned or entry.pin()) and entry.has(start, stop):
            return entry
        if not isinstance(entry, Uncached):
            self._drop(file)  # Afresh, since it may have been evicted.
            with self.fetching(file):
                entry = self._open[file] = _opened(file, origin, start, stop, ahead)
        if isinstance(entry, Uncached) and not entry.has(start, stop):
            before = entry.held
            with self.fetching(file):
                entry.fill(start, ahead)
            self._uncached_bytes += entry.held - before
        return entry

    def _confirm(self, file: File, descriptor: int) -> None:
        status = os.fstat(descriptor)
        if status.st_size != file.size or status.st_mtime_ns != file.version:
            _close(self._open.pop(file))
            raise changed(file.location)


def _opened(file: File, origin: Origin, start: int, stop: int, ahead: int) -> Entry | Uncached:
    """The entry with a range in it; or, if the cache cannot be written, an empty stand-in."""
    try:
        entry = origin.open_with(start, stop, ahead)
    except OSError as error:
        trouble = f"The cache in {origin.space.folder} cannot be written ({error.strerror})"
        if not isinstance(origin, Remote):
            raise ConfigError(  # Not a ShardError, or on_error="skip" would leave out every shard.
                f"{trouble}, and {file.location} has to be spooled there. Free some space, or set cache_dir."
            ) from None
        warnings.warn(f"{trouble}, so remote shards are read without it, slowly.", stacklevel=1)
        return Uncached(origin)
    if file.size >= 0 and (entry.size != file.size or (file.version and entry.digest != file.version)):
        entry.close()
        raise changed(file.location)
    return entry


def _close(handle: int | Entry | Uncached) -> None:
    if isinstance(handle, int):
        os.close(handle)
    else:
        handle.close()


def _close_all(handles: dict[File, int | Entry | Uncached]) -> None:
    while handles:
        _close(handles.popitem()[1])


def _unreadable(file: File, start: int, error: OSError) -> ShardError:
    return ShardError(
        f"{file.location} cannot be read at byte {start}: {error.strerror}. Check the file and its permissions."
    )
