"""One file's bytes in the cache, which any number of processes read and fill at once.

An entry is a sparse file: the bytes at their own offsets, then a checksum for each block (0 while it is absent), and
last a footer with the size. Before its footer, a remote file has a byte for each block that takes room on the disk. A
checksum is written after its block, so a kill leaves nothing half there. A shared lock on byte 0 marks the entry as in
use, and a lock on byte 1 + n reserves block n for whoever is fetching it.

Writers set the entry's modification time to a mark of this boot. Any other write, a kill or a power cut leaves another
time, and the checksums are then verified before the entry is used, unless one of its present users vouches for it.
"""

import contextlib
import errno
import functools
import os
import struct
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng as zlib

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.storage.fetch import disks, locks

BLOCK = 1 << 15

_WRITE = 1 << 20
_MOST_OPENS = 100
_MAGIC, _SPARSE_MAGIC = b"TARRED\0\1", b"TARRED\0\2"
_FOOTER = struct.Struct("<8sq")
_SECOND = 10**9
_VOUCHED = 1 << 30  # Those who know the entry to be sound share a lock on this byte.


class Entry:
    """`size` is -1 for a spool until it is whole. `present` has a byte for each block, as last seen."""

    def __init__(self, path: str, size: int) -> None:
        """Open the entry, marked as in use. A damaged one is replaced."""
        self._path = path
        self._spool = size < 0
        self._owner = os.getpid()
        self._seen = (0, 0)
        self.size = size
        self.present = b""
        self.whole = False
        self.descriptor = -1
        self._open()

    def _open(self) -> None:
        try:
            for _ in range(_MOST_OPENS):
                self.close()
                self.size = -1 if self._spool else self.size
                self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
                if self._adopt():
                    return
                self._unlink()
            raise OSError(errno.EIO, "its files do not stay as they are written", self._path)
        except BaseException:
            self.close()
            raise

    def _adopt(self) -> bool:
        """Pin a file that has just been opened. False if it is damaged, or is being removed."""
        if not locks.wait(self.descriptor, locks.SHARED):
            return False
        if (status := disks.status_if_named(self.descriptor, self._path)) is None:
            return False
        marked = status.st_mtime_ns == _boot_mark()
        if marked or not locks.holder(self.descriptor, _VOUCHED):
            if not (marked or self._is_sound()):
                return False
            self._mark()
        self.refresh()
        return True

    def _unlink(self) -> None:
        if disks.status_if_named(self.descriptor, self._path):
            Path(self._path).unlink(missing_ok=True)

    def pin(self) -> bool:
        """Mark the entry as in use, and return whether it is still in the cache."""
        try:
            status = locks.lock(self.descriptor, locks.SHARED) and disks.status_if_named(self.descriptor, self._path)
            if not status or status.st_size < self._seen[0]:  # NFS may go on showing the name of an evicted entry.
                return False
            if (status.st_size, status.st_ctime_ns) != self._seen:
                self.refresh()
        except OSError:
            return False
        return True

    def unpin(self) -> None:
        if self._owner == os.getpid():  # A fork shares its parent's locks.
            with contextlib.suppress(OSError):  # Another machine may have removed the file.
                locks.lock(self.descriptor, locks.FREE, 0, _VOUCHED + 1)

    def close(self) -> None:
        if self.descriptor >= 0:
            self.unpin()
            descriptor, self.descriptor = self.descriptor, -1
            with contextlib.suppress(OSError):  # NFS repeats here the error of a write that failed.
                os.close(descriptor)

    def has(self, start: int, stop: int) -> bool:
        return self.whole or (self.size >= 0 and self.present.find(0, start // BLOCK, _blocks(stop)) < 0)

    def refresh(self) -> None:
        status = os.fstat(self.descriptor)
        self._seen = status.st_size, status.st_ctime_ns
        self.present = (self._checksums() != 0).tobytes()
        self._synchronize()
        self.whole = self.size >= 0 and 0 not in self.present

    @property
    def digest(self) -> int:
        return zlib.crc32(self._checksums().data)

    def gaps(self, start: int, stop: int) -> Generator[tuple[int, int], None, None]:
        """The absent stretches of a range. Each stays reserved until the next is asked for."""
        first, last = start // BLOCK, _blocks(min(stop, self.size))
        self.refresh()
        if (first := self.present.find(0, first, last)) < 0:
            return

        def has_arrived() -> bool:
            self.refresh()
            return self.has(start, stop)

        # Whoever fetches a block writes the same bytes, so it is safe to go on beside a holder that is suspended.
        with locks.turn(self.descriptor, 1 + first, last - first, has_arrived):
            self.refresh()
            while (first := self.present.find(0, first, last)) >= 0:
                end = (self.present[:last] + b"\1").index(1, first)
                yield first * BLOCK, min(end * BLOCK, self.size)
                first = end
        self.refresh()

    def forget(self, start: int, stop: int) -> None:
        """Count the blocks of a range as absent. Their bytes stay, since another process may be reading them."""
        first, last = start // BLOCK, _blocks(min(stop, self.size))
        self._write(bytes(4 * max(last - first, 0)), self.size + 4 * first)
        self._mark()

    def claim(self, start: int, stop: int) -> None:
        """Count a stretch as taking room from now on. Raise if the disk is known to lack it."""
        blocks = _blocks(self.size)
        claims = self.size + 4 * blocks
        try:
            disks.set_aside(self.descriptor, start, stop - start)
            self._write(_FOOTER.pack(_SPARSE_MAGIC, self.size), claims + blocks)
            if 1 in self.present and 1 not in os.pread(self.descriptor, blocks, claims):
                self._write(self.present, claims)  # Version 0.1 made no claims for what it fetched.
            self._write(b"\1" * (_blocks(stop) - start // BLOCK), claims + start // BLOCK)
        finally:
            self._mark()

    def write(self, start: int, pieces: Iterable[bytes]) -> None:
        """Store a stretch that `gaps` gave. What has arrived stays, whatever stops the rest."""
        for at, checksums in self._store(start, pieces):
            self._synchronize()
            self._write(checksums, self.size + 4 * (at // BLOCK))
            self._mark()

    def spool(self, pieces: Iterable[bytes]) -> None:
        """Store all of a stream, unless another process does so first."""
        while True:
            with locks.turn(self.descriptor, 1) as mine:
                self.refresh()
                if mine and not self.whole:
                    self._write_spool(pieces)
                if self.whole:
                    return
            # The holder is suspended. It keeps its file, which it may yet write to, and the name goes to a new one.
            self._unlink()
            self._open()

    def _write_spool(self, pieces: Iterable[bytes]) -> None:
        try:
            os.ftruncate(self.descriptor, 0)
            checksums = b"".join(own for _, own in self._store(0, pieces))
            self._synchronize()
            size = os.fstat(self.descriptor).st_size
            self._write(checksums + _FOOTER.pack(_MAGIC, size), size)
        except BaseException:
            os.ftruncate(self.descriptor, 0)
            raise
        self._mark()
        self.refresh()

    def _synchronize(self) -> None:
        """Vouch for the entry. On taking any lock, NFS sends what was written and forgets what was read.

        So this stands between a block and its checksum, for writers and for readers.
        """
        locks.lock(self.descriptor, locks.SHARED, _VOUCHED)

    def _store(self, at: int, pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
        for data in _in_blocks(pieces):
            self._write(data, at)
            yield at, _checksums_of(data).tobytes()
            at += len(data)

    def _write(self, data: bytes | memoryview, at: int) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self.descriptor, data[done:], at + done)

    def _checksums(self) -> "np.ndarray[tuple[int], np.dtype[np.uint32]]":
        if self._spool and self.size < 0:
            end = os.fstat(self.descriptor).st_size - _FOOTER.size
            magic, size = _FOOTER.unpack(os.pread(self.descriptor, _FOOTER.size, max(end, 0)).ljust(_FOOTER.size))
            self.size = size if magic == _MAGIC and size >= 0 and size + 4 * _blocks(size) == end else -1
        length = 4 * _blocks(max(self.size, 0))
        return np.frombuffer(os.pread(self.descriptor, length, max(self.size, 0)).ljust(length, b"\0"), "<u4")

    def _is_sound(self) -> bool:
        stored = self._checksums()
        for at in range(0, self.size, _WRITE):
            own = stored[at // BLOCK : (at + _WRITE) // BLOCK]
            if own.any():
                found = _checksums_of(memoryview(os.pread(self.descriptor, min(_WRITE, self.size - at), at)))
                if len(found) != len(own) or (own != found)[own != 0].any():
                    return False
        return True

    def _mark(self) -> None:
        with contextlib.suppress(PermissionError):  # It may be another user's.
            os.utime(self.descriptor, ns=(time.time_ns(), _boot_mark()))


def room_taken(path: str | Path) -> int:
    """An entry's bytes, with those on their way. A disk's count of blocks lags behind on NFS and Lustre."""
    with open(path, "rb", buffering=0) as file:
        length = os.fstat(file.fileno()).st_size
        end = length - _FOOTER.size
        magic, size = _FOOTER.unpack(os.pread(file.fileno(), _FOOTER.size, max(end, 0)).ljust(_FOOTER.size))
        if magic != _SPARSE_MAGIC or size < 0 or size + 5 * _blocks(size) != end:
            return length
        return min(size, BLOCK * os.pread(file.fileno(), _blocks(size), end - _blocks(size)).count(1))


def _blocks(size: int) -> int:
    return ceil_div(size, BLOCK)


def _in_blocks(pieces: Iterable[bytes]) -> Iterator[memoryview]:
    """The same bytes, in runs of whole blocks but for the last."""
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= _WRITE:
            data = memoryview(b"".join(held))
            cut = size // BLOCK * BLOCK
            yield data[:cut]
            held = [data[cut:].tobytes()]
            size = size - cut
    if size:
        yield memoryview(b"".join(held))


def _checksums_of(data: memoryview) -> "np.ndarray[tuple[int], np.dtype[np.uint32]]":
    return np.array([zlib.crc32(data[at : at + BLOCK]) or 1 for at in range(0, len(data), BLOCK)], "<u4")


@functools.cache
def _boot_mark() -> int:
    """A time between 2001 and 2005, in whole seconds, since Lustre keeps no fractions."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        boot = b""
    return (10**9 + zlib.crc32(boot) % 10**8) * _SECOND
