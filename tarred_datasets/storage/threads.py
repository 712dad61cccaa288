"""Threads that are wholly gone when their work is done, so that the process can fork.

Before Python 3.13, `join` returns while the thread still runs the clean-up of C libraries. OpenSSL's takes a lock, and
a child that is forked at that moment waits for the lock for ever.
"""

import contextlib
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_POLL = 0.0001  # Seconds.


def join(thread: threading.Thread, timeout: float | None = None) -> None:
    """Like `Thread.join`, but the system's thread has ended too. Only Linux shows that."""
    thread.join(timeout)
    while not thread.is_alive() and os.path.exists(f"/proc/self/task/{thread.native_id}"):
        time.sleep(_POLL)


@contextlib.contextmanager
def thread_pool(size: int) -> Iterator[ThreadPoolExecutor]:
    """At its end, work that has not begun is dropped."""
    started: list[threading.Thread] = []
    pool = ThreadPoolExecutor(size, initializer=lambda: started.append(threading.current_thread()))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        for thread in started:
            join(thread)


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """`map`, for work that mostly waits. The first error ends what has not begun."""
    rest = iter(items)
    rounds = iter(lambda: list(itertools.islice(rest, 256 * threads)), [])
    with thread_pool(threads) as pool:
        return [result for some in rounds for result in pool.map(function, some)]


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """A lazy `map` that works on so many items in advance."""
    with thread_pool(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
