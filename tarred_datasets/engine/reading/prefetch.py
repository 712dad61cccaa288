"""Fetches what a pass will read, ahead of it, and keeps each shard in the cache until its last use."""

import contextlib
import functools
import heapq
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from tarred_datasets.engine.reading.sources import Sources, grouped
from tarred_datasets.errors import TarredError
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage import threads
from tarred_datasets.storage.fetch.entries import Entry
from tarred_datasets.storage.fetch.origins import Origin
from tarred_datasets.storage.fetch.retries import Cancelled, background
from tarred_datasets.storage.fetch.space import Space
from tarred_datasets.storage.files import File, OpenFiles, most_open_files
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import COMPRESSED_SUFFIXES

_THREADS = 16
_GAP, _REQUEST = 1 << 16, 16 << 20  # Bytes: ranges this close are one, and none is longer than that.
_LEAST_AHEAD, _BYTES_AHEAD = 8, 1 << 30  # At least so many shards, and so many bytes, are fetched early.
_MOST_AHEAD = 256  # Shards, unless more than that are in use.
_GRACE = 2.0  # Seconds that `close` waits for requests under way.
_NEVER = 1 << 62
_COMPRESSED = (*COMPRESSED_SUFFIXES, ".tgz", ".tbz2", ".txz", ".parquet")


@dataclass
class _Visit:
    """The draws of one shard, and the places in the pass of the first and the last."""

    shard: int
    draws: Ints
    first: int
    last: int
    pins: list[Entry] = field(default_factory=list)
    over: bool = False
    failed: bool = False


class Prefetcher:
    """It only ever saves time. Whatever fails here is tried again, and reported, by the reader that needs it.

    `windows` gives the pass's draws part by part, and is asked for the next when the reading enters the last.
    """

    def __init__(self, sources: Sources, windows: Iterable[Ints]) -> None:
        self._sources = sources
        self._windows = iter(windows)
        self._known = self._last_window = 0  # The draws that have been looked at, and where the last part starts.
        self._owner, self._thread = os.getpid(), threading.current_thread()
        # A shard that an earlier pass found whole needs no visit, unless its cache is about to evict.
        roomy = functools.cache(lambda space: not space.is_over(0.75))
        self._settled = {
            shard
            for shard, entries in list(sources.cached.items())
            if all(roomy(space) and space.holds(name, size) for space, name, size in entries)
        }
        self._waiting: list[_Visit] = []
        self._spaces = frozenset[Space]()
        self._started: list[_Visit] = []
        self._jobs: list[tuple[int, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._cancel = threading.Event()
        self._fitting, self._largest = 2, 0  # How many shards the cache has room for, going by the largest so far.
        self._place = self._next_change = 0
        self._threads: list[threading.Thread] = []
        self._idle, self._spare_pins = 0, most_open_files()
        self.advance(0)

    def advance(self, place: int) -> None:
        """Note that the draws before `place` have been read."""
        self._place = place
        while place >= self._last_window:
            self._look_further()
        if place >= self._next_change:
            with self._changed:
                self._review()

    def close(self) -> None:
        if os.getpid() != self._owner:  # A fork has none of the threads, and may have their lock held.
            return
        with self._changed:
            self._cancel.set()
            self._changed.notify_all()
        deadline = time.monotonic() + _GRACE
        for thread in self._threads:
            if thread is not threading.current_thread():
                threads.join(thread, max(deadline - time.monotonic(), 0))
        with self._changed:
            self._release(self._started)
        # The collector may get here in any thread, even one that holds the lock that trimming takes.
        for space in self._spaces if threading.current_thread() is self._thread else ():
            if space.is_over(0.5):
                space.reserve(0, recount=True)

    def _look_further(self) -> None:
        try:
            draws = next(self._windows)
        except (StopIteration, TarredError):  # A window that cannot be planned raises when the reading gets there.
            self._last_window = _NEVER
            return
        visits = [visit for visit in _visits(self._sources, draws, self._known) if visit.shard not in self._settled]
        self._last_window, self._known = self._known, self._known + len(draws)
        with self._changed:
            self._waiting[:0] = reversed(visits)
            self._next_change = 0

    def _review(self) -> None:
        self._release([visit for visit in self._started if visit.last < self._place])
        self._started = [visit for visit in self._started if not visit.over]
        in_use = sum(visit.first <= self._place for visit in self._started)
        ahead = max(in_use, _LEAST_AHEAD, min(_BYTES_AHEAD // max(self._largest, 1), _MOST_AHEAD))
        most = min(in_use + ahead, self._fitting)
        while self._waiting:
            if len(self._started) >= most and self._waiting[-1].first > self._place:
                break
            self._started.append(visit := self._waiting.pop())
            self._submit(visit, partial(self._locate, visit))
        changes = [visit.first if visit.first > self._place else visit.last + 1 for visit in self._started]
        self._next_change = min([*changes, *(visit.first for visit in self._waiting[-1:])], default=_NEVER)

    def _release(self, visits: list[_Visit]) -> None:
        for visit in visits:
            visit.over = True
            while visit.pins:
                visit.pins.pop().close()
                self._spare_pins += 1

    def _submit(self, visit: _Visit, job: Callable[[], None]) -> None:
        with self._changed:
            heapq.heappush(self._jobs, (visit.first, next(self._numbers), job))
            self._changed.notify()
            if len(self._jobs) > self._idle and len(self._threads) < _THREADS and not self._cancel.is_set():
                self._threads.append(threading.Thread(target=self._work, daemon=True))
                self._threads[-1].start()

    def _work(self) -> None:
        background.cancel = self._cancel
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._jobs or self._cancel.is_set())
                self._idle -= 1
                if self._cancel.is_set():
                    return
                job = heapq.heappop(self._jobs)[2]
            with contextlib.suppress(Exception, Cancelled):  # A user's catalog may raise anything.
                job()

    def _locate(self, visit: _Visit) -> None:
        """Pin the files that the visit's first row lies in, and ask for what the cache lacks of them."""
        rows = self._members(visit)
        members = next(rows, [])
        entries = {}
        for file in dict.fromkeys(member.file for member in members):
            if file.origin is not None:
                if (entry := self._pin(visit, file, file.origin)) is None:
                    return
                entries[file] = entry, file.origin
        if not (lacking := [file for file, (entry, _) in entries.items() if not entry.whole]):
            if entries:
                names = [(origin.space, origin.key) for _, origin in entries.values()]
                whole = [(space, name, space.taken_by(name)) for space, name in names]
                self._sources.cached[visit.shard] = whole
            return
        members += itertools.chain.from_iterable(rows)
        for file in lacking:
            spans = [(member.start, member.start + member.size) for member in members if member.file == file]
            for piece in _requests(spans):
                self._submit(visit, partial(_fetch, visit, file, *piece))

    def _pin(self, visit: _Visit, file: File, origin: Origin) -> Entry | None:
        """None if the visit is no longer wanted.

        When descriptors run short the entry is closed again. It is fetched all the same, and only its age protects it.
        """
        entry = origin.open()
        with self._changed:
            if self._spare_pins > 0:
                visit.pins.append(entry)
                self._spare_pins -= 1
            else:
                entry.close()
            self._spaces |= {origin.space}
            if visit.over or self._cancel.is_set():
                self._release([visit])
                return None
            if file.size > self._largest:
                self._largest, self._fitting = file.size, origin.space.limit * 7 // 8 // file.size
                self._review()
        return entry

    def _members(self, visit: _Visit) -> Iterator[list[Member]]:
        """Those of each row that can be found."""
        with OpenFiles(remember_losses=True) as files:
            yield from map(list, self._sources.members_in_shard(visit.draws.tolist(), files, (TarredError,)))


@contextlib.contextmanager
def prefetching(sources: Sources, windows: Iterable[Ints]) -> Iterator[Callable[[int], None]]:
    """Yield `Prefetcher.advance`. Plain local files need none, since the system reads ahead by itself."""
    shards = (shard for source in sources.sources for shard in source.dataset.rows.shards if shard is not None)
    if all(shard.origin is None and not shard.location.lower().endswith(_COMPRESSED) for shard in shards):
        yield lambda place: None
    else:
        with contextlib.closing(Prefetcher(sources, windows)) as prefetcher:
            yield prefetcher.advance


def _visits(sources: Sources, draws: Ints, start: int) -> list[_Visit]:
    """In the order of their first draws. `start` is the place of these draws in the pass."""
    parts = grouped(sources.shard_numbers(draws))
    return sorted(
        (_Visit(shard, draws[part], start + int(part[0]), start + int(part[-1])) for shard, part in parts),
        key=lambda visit: visit.first,
    )


def _requests(spans: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    merged: list[list[int]] = []
    for start, stop in sorted(set(spans)):
        if merged and start <= merged[-1][1] + _GAP:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    for start, stop in merged:
        # Cut at whole blocks, so that no two requests wait for each other's lock.
        cuts = range(start // _REQUEST * _REQUEST + _REQUEST, stop, _REQUEST)
        yield from itertools.pairwise([start, *cuts, stop])


def _fetch(visit: _Visit, file: File, start: int, stop: int) -> None:
    if file.origin is not None and not (visit.over or visit.failed):
        with contextlib.closing(file.origin.open()) as entry:
            try:
                if not entry.has(start, stop):
                    file.origin.fill(entry, start, stop)
            except (TarredError, OSError):
                visit.failed = True  # The other ranges would only fail in the same slow way.
                raise
