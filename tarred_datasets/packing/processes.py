"""A function over items in forked processes, which can be ended at any moment.

Each worker has a pipe of its own, so killing one can leave no lock held and no other's result half sent. The standard
pools share one queue, and offer no way to end a task that has begun.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from tarred_datasets.errors import TarredError, picklable

T = TypeVar("T")
R = TypeVar("R")

_PARENT_POLL_SECONDS = 0.2


@contextlib.contextmanager
def in_processes(count: int, function: Callable[[T], R], items: Iterable[T]) -> Iterator[Iterator[tuple[int, R]]]:
    """Fork `count` workers, and give each item's index and result as it is done. Leaving the block kills them."""
    context = multiprocessing.get_context("fork")
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:  # Once only the worker holds this end, its death ends the pipe.
                worker = context.Process(target=_serve, args=(theirs, os.getpid()))
                worker.start()
                stack.callback(worker.join)
                stack.callback(worker.kill)
        yield _results(pipes, function, items)


def _results(pipes: list[Connection], function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[int, R]]:
    waiting = enumerate(items)
    running: dict[Any, int] = {}

    def give_work(pipe: Connection) -> None:
        if (task := next(waiting, None)) is not None:
            running[pipe], item = task
            with _reporting_death():
                pipe.send((function, item))

    for pipe in pipes:
        give_work(pipe)
    while running:
        ready: Any = wait(list(running))[0]
        index = running.pop(ready)
        with _reporting_death():
            outcome, failed = ready.recv()
        if failed:
            raise outcome
        give_work(ready)
        yield index, outcome


@contextlib.contextmanager
def _reporting_death() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        raise TarredError("A worker was killed. If memory ran out, use fewer workers; then run this again.") from None


def _serve(pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    while True:
        try:
            function, item = pipe.recv()
            pipe.send((function(item), False))
        except BaseException as error:
            pipe.send((picklable(error, "worker"), True))


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)
