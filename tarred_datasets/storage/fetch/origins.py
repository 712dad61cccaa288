"""How a cache entry is filled: by ranges from a server, or all at once from a stream."""

import contextlib
import errno
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from functools import partial

from tarred_datasets.errors import ShardError
from tarred_datasets.storage.fetch.compression import plain
from tarred_datasets.storage.fetch.disks import FULL
from tarred_datasets.storage.fetch.entries import Entry
from tarred_datasets.storage.fetch.retries import Client, Facts, pause
from tarred_datasets.storage.fetch.space import Space

MOST_SPOOLED = 1 << 40

_RESERVED = 4 << 20
_FULL_FOR = 60.0  # Seconds.


class Origin(ABC):
    """`key` names the entry. It is a hash, so it shows no secret."""

    entry_size = -1

    def __init__(self, key: str, space: Space) -> None:
        self.key = key
        self.space = space

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def open(self) -> Entry:
        return self.space.open(self.key, self.entry_size)

    def open_with(self, start: int, stop: int, ahead: int) -> Entry:
        """The entry, with a range in it. If that has to be fetched, the bytes up to `ahead` come along."""
        try:
            return self._open_with(start, stop, ahead)
        except OSError as error:
            if error.errno != errno.ESTALE:  # Another machine has removed the entry from a cache on NFS.
                raise
        return self._open_with(start, stop, ahead)

    def fill(self, entry: Entry, start: int, stop: int) -> None:
        """See that the entry has a range. An `OSError` means that the cache cannot be written."""
        try:
            self._fill(entry, start, stop)
        except OSError as error:
            if error.errno not in FULL:
                raise
            self.space.evict(0)
            self._fill(entry, start, stop)

    def _open_with(self, start: int, stop: int, ahead: int) -> Entry:
        entry = self.open()
        try:
            if not entry.has(start, stop):
                self.fill(entry, start, ahead)
        except BaseException:
            entry.close()
            raise
        return entry

    @abstractmethod
    def _fill(self, entry: Entry, start: int, stop: int) -> None: ...


class Remote(Origin):
    def __init__(self, key: str, space: Space, client: Client, url: str, facts: Facts) -> None:
        super().__init__(key, space)
        self.client = client
        self.url = url
        self.facts = facts
        self.entry_size = facts.size

    def stream(self, start: int = 0, stop: int = -1) -> Generator[bytes, None, None]:
        """Bytes straight from the server."""
        return self.client.stream(self.url, self.facts, start, stop)

    def fill(self, entry: Entry, start: int, stop: int) -> None:
        # A quota may show only when fetched bytes are written, so every try would waste some.
        if time.monotonic() < self.space.full_until:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            super().fill(entry, start, stop)
        except OSError as error:
            if error.errno in FULL:
                self.space.full_until = time.monotonic() + _FULL_FOR
            raise

    def _fill(self, entry: Entry, start: int, stop: int) -> None:
        wanted = (start, stop) if self.facts.ranges else (0, entry.size)
        with contextlib.closing(entry.gaps(*wanted)) as gaps:
            for first, end in gaps:
                self.space.reserve(end - first, take=partial(entry.claim, first, end))
                with contextlib.closing(self.stream(first, end)) as pieces:
                    entry.write(first, pieces)


class Spool(Origin):
    """What `source` yields, decompressed if it is compressed."""

    def __init__(self, key: str, space: Space, location: str, source: Callable[[], Generator[bytes, None, None]]):
        super().__init__(key, space)
        self._location = location
        self._source = source

    def _fill(self, entry: Entry, start: int, stop: int) -> None:
        with contextlib.closing(self._source()) as pieces:
            entry.spool(self._counted(plain(pieces, self._location)))

    def _counted(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        size, reserved = 0, 0
        for piece in pieces:
            pause()
            size += len(piece)
            if size > MOST_SPOOLED:
                raise ShardError(f"{self._location} gives more than {MOST_SPOOLED >> 40} TiB. Check that it ends.")
            if size > reserved:
                more = size - reserved + min(size // 8, _RESERVED)
                self.space.reserve(more)
                reserved += more
            yield piece
