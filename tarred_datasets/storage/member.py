"""The bytes of one sample, wherever they are."""

import os
from array import array
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tarred_datasets.errors import DecodeError, TarredError
from tarred_datasets.storage.checksums import STRIDE, ChecksumMismatch, Failed, Identity, Marks
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.files import File, OpenFiles, describe
from tarred_datasets.storage.forgetful import Forgetful
from tarred_datasets.storage.patterns import PathLike
from tarred_datasets.storage.seekable import SeekableView

MOST_READ = 2 << 30
MARGIN = 1 << 16  # So much is read along with a range, if that makes it the whole member.

_PIECE = 1 << 20
_BYTES_PER_PASSED = 300  # What remembering a member takes, besides its marks.
_ALIGNED = 512  # A range that starts within so many bytes is read from the member's start, which is faster.

Extent: TypeAlias = tuple[int | bytes, int, int, int, int, int]
"""A descriptor or memory; the start, size and CRC-32 (or -1) to read; and the start and size of a part of it."""

_Bytes = TypeVar("_Bytes", bytes, NDArray[np.uint8])

# The members that were sound, each with its marks if it was fetched. It holds those of over 100 GB.
_passed = Forgetful[Identity, Marks](64 << 20)
_failed = Failed()


class Span(NamedTuple):
    """Where some bytes lie, and what messages call them. A `Member` is a span that can be read."""

    file: File
    start: int
    size: int
    name: str = ""
    crc: int | None = None


class _InMemory:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, file: File, start: int, size: int, ahead: int) -> bytes:
        return self._data[start : start + size]

    def borrow(self, file: File, start: int, size: int, ahead: int) -> NDArray[np.uint8]:
        return np.frombuffer(self._data, np.uint8, size, start)

    def ready(self, file: File) -> bytes:
        return self._data

    def discard(self, file: File, start: int, stop: int) -> bool:
        return False


class Member:
    """A named byte range of a file. Nothing is read until it is asked for.

    With a stored `crc`, a read of the whole is checked each time. The first read of a part in a process checks the
    whole. Later parts of a fetched member are checked against marks taken then, since the cache may have fetched anew.
    """

    __slots__ = ("crc", "file", "files", "name", "size", "start")

    def __init__(
        self, files: OpenFiles | _InMemory, file: File, name: str, start: int, size: int, crc: int | None = None
    ) -> None:
        self.files = files
        self.file = file
        self.name = name
        self.start = start
        self.size = size
        self.crc = crc

    @classmethod
    def of_file(cls, path: PathLike, files: OpenFiles) -> "Member":
        """A whole loose file."""
        return cls.whole(describe(os.fspath(path)), files)

    @classmethod
    def whole(cls, file: File, files: OpenFiles) -> "Member":
        file = files.measured(file)
        return cls(files, file, "", 0, file.size)

    @classmethod
    def of_bytes(cls, data: bytes, label: str) -> "Member":
        return cls(_InMemory(bytes(data)), File(label, len(data), 0), "", 0, len(data))

    def __str__(self) -> str:
        return f"{self.name!r} in {self.file.location}" if self.name else self.file.location

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """Return the member's bytes, or up to `size` of them from `start`."""
        left = max(self.size - start, 0)
        size = left if size is None or size > left else size
        if size > MOST_READ:
            raise self._too_large()
        return self._checked(self.files.read, start, size)

    def borrow(self, start: int, size: int) -> NDArray[np.uint8]:
        """Return `size` bytes from `start`, valid only until the next `borrow` of any member."""
        if size > MOST_READ:
            raise self._too_large()
        return self._checked(self.files.borrow, start, size)

    def borrow_pieces(self, start: int, size: int, step: int) -> Iterator[NDArray[np.uint8]]:
        """Borrow a range, `step` bytes at a time. Trust none of them until the iterator has ended.

        Nearly all of a local member is checked as it passes, and so is read only once.
        """
        stop = start + size
        if self.crc is None or self.is_fetched or self.size - size > MARGIN or not size:
            for at in range(start, stop, step):
                yield self.borrow(at, min(step, stop - at))
            return
        crc = 0
        for at in range(start, stop, step):
            low = 0 if at == start else at
            high = self.size if at + step >= stop else at + step
            piece = self.files.borrow(self.file, self.start + low, high - low, 0)
            crc = crc32(piece, crc)
            yield piece[at - low : min(at + step, stop) - low]
        if crc != self.crc:
            raise self._mismatch()

    def extent(self, start: int, size: int) -> Extent | None:
        """How compiled code can read a range and check it as `read` would. None where only `read` can."""
        source = self.files.ready(self.file)
        if source is None:
            return None
        if self.crc is None:
            lead = start if start < _ALIGNED else 0
            return source, self.start + start - lead, lead + size, -1, lead, size
        if self.size - size <= MARGIN:
            return source, self.start, self.size, self.crc, start, size
        if self.file.origin is None and (self.file, self.start, self.crc) in _passed:
            return source, self.start + start, size, -1, 0, size
        return None

    def pieces(self) -> Iterator[bytes]:
        return (self.read(start, _PIECE) for start in range(0, self.size, _PIECE))

    def peek(self, start: int, size: int) -> bytes:
        """Like `read`, for a header. A local one is checked later, along with what it describes: that spares a read."""
        if self.file.origin is not None:
            return self.read(start, size)
        size = min(size, self.size - start)
        return self.files.read(self.file, self.start + start, size, 0) if size > 0 else b""

    def head(self, size: int) -> bytes:
        """The first bytes, unchecked, for when the rest is not wanted now and so should not be fetched along."""
        return self.files.read(self.file, self.start, min(size, self.size), 0)

    @property
    def is_fetched(self) -> bool:
        """Whether it is read from a copy in the cache."""
        return self.file.origin is not None

    def unchecked(self) -> "Member":
        return Member(self.files, self.file, self.name, self.start, self.size)

    def in_memory(self) -> "Member":
        """The member, read and checked now."""
        return self.holding(self.read())

    def holding(self, data: bytes) -> "Member":
        """A member of the same name with these bytes, such as its own once they are decompressed."""
        return Member(_InMemory(data), File(self.file.location, len(data), 0), self.name, 0, len(data))

    def checksum(self) -> int:
        """The CRC-32 that it has now."""
        return self._marks(_PIECE)[-1]

    def verify(self, checksum: int | None) -> None:
        """Raise unless the whole has this CRC-32, if there is one."""
        if checksum is not None:
            self._verified_marks(checksum, _PIECE)

    def _checked(self, read: Callable[[File, int, int, int], _Bytes], start: int, size: int) -> _Bytes:
        if self.crc is not None and size:
            if size == self.size:
                return self._matching(read, 0, size, 0, self.crc)
            marks = _passed.get((self.file, self.start, self.crc))
            if marks is None:
                marks = self._first_check(self.crc)
            if marks:
                first, last = start // STRIDE, (start + size - 1) // STRIDE
                low, high = first * STRIDE, min((last + 1) * STRIDE, self.size)
                data = self._matching(read, low, high, marks[first], marks[last + 1])
                return data[start - low : start - low + size]
        return read(self.file, self.start + start, size, self.start + self.size)

    def _matching(
        self, read: Callable[[File, int, int, int], _Bytes], start: int, stop: int, before: int, after: int
    ) -> _Bytes:
        """A range that takes the running CRC-32 from `before` to `after`."""
        for _ in self._attempts(start, stop):
            data = read(self.file, self.start + start, stop - start, self.start + self.size)
            if crc32(data, before) == after:
                return data
        raise self._mismatch()

    def _first_check(self, crc: int) -> Marks:
        """A local file needs no marks, since a change to it shows in its time."""
        identity = (self.file, self.start, crc)
        if _failed.has(self.files, identity):
            raise self._mismatch()
        try:
            marks = self._verified_marks(crc, STRIDE if self.is_fetched else _PIECE)
        except ChecksumMismatch:
            _failed.remember(self.files, identity)
            raise
        kept = marks if self.is_fetched else array("I")
        _passed.remember(identity, kept, _BYTES_PER_PASSED + len(kept) * kept.itemsize)
        return kept

    def _verified_marks(self, crc: int, stride: int) -> Marks:
        for _ in self._attempts(0, self.size):
            if (marks := self._marks(stride))[-1] == crc:
                return marks
        raise self._mismatch()

    def _marks(self, stride: int) -> Marks:
        """It does not borrow, since a decoder that holds borrowed bytes may be the caller."""
        marks = array("I", [0])
        end = self.start + self.size
        for start in range(self.start, end, _PIECE):
            piece = memoryview(self.files.read(self.file, start, min(_PIECE, end - start), end))
            for at in range(0, len(piece), stride):
                marks.append(crc32(piece[at : at + stride], marks[-1]))
        return marks

    def _attempts(self, start: int, stop: int) -> Iterator[None]:
        """One, and for a fetched range a second with a fresh copy. A copy that fails is not left in the cache."""
        yield
        if self.files.discard(self.file, self.start + start, self.start + stop):
            yield
            if isinstance(self.file.origin, Remote):  # A spool would be made again in full for its next sound member.
                self.files.discard(self.file, self.start + start, self.start + stop)

    def _mismatch(self) -> ChecksumMismatch:
        again = ", in a fresh copy too" if self.is_fetched else ""
        cached = " If the shard is sound, the cached index is not: run `tarred cache --clear`." if again else ""
        return ChecksumMismatch(
            f"{self} has changed since it was packed: bytes {self.start} to {self.start + self.size} fail their "
            f"CRC-32{again}. Restore the shard, or leave the sample out. If the change was meant, remove the shard's "
            f"file from tarred_index, or pass verify_checksums=False.{cached}"
        )

    def _too_large(self) -> DecodeError:
        return DecodeError(
            f"{self} has {self.size:,} bytes, and at most {MOST_READ >> 30} GiB are read at once. Split it."
        )


class MemberView(SeekableView):
    """A member as a seekable file, so that a decoder reads only the parts that it visits.

    An exception cannot pass through a C decoder, so a failed read is raised when the `with` block ends.
    """

    def __init__(self, member: Member) -> None:
        super().__init__(member.size)
        self._member = member
        self._fault: TarredError | None = None

    def __exit__(self, *_: object) -> None:
        if self._fault is not None:
            raise self._fault

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = self._member.read(self.position, len(buffer))
        except TarredError as error:
            self._fault = error
            return 0
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
