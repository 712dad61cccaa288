"""Worker processes that read batches in turn, and die with the trainer however it ends."""

import contextlib
import gc
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import queue
import select
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from tarred_datasets.engine.loader import signals
from tarred_datasets.engine.loader.patience import Patience
from tarred_datasets.engine.loader.transport import Receiver, Sender
from tarred_datasets.engine.reading.reader import Reader, Task
from tarred_datasets.engine.reading.stats import Report
from tarred_datasets.errors import ConfigError, TarredError, picklable

_SERVER_GONE = 255  # The exit status that multiprocessing gives each child of a dead fork server.

# A worker learns of the trainer's death from its task pipe closing, so no forked child may keep the trainer's ends.
_trainer_ends: "weakref.WeakSet[Connection]" = weakref.WeakSet()
os.register_at_fork(after_in_child=lambda: [end.close() for end in list(_trainer_ends)])  # type: ignore[func-returns-value]


class Workers:
    def __init__(
        self, make_reader: Callable[[], Reader], count: int, prefetch: int, context: Any, patience: Patience
    ) -> None:
        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._workers: list[_Worker] = []
        self._ahead = count * prefetch
        self._waiting: deque[tuple[_Worker, Task]] = deque()
        self._patience = patience
        self._run: object = None
        # At exit this runs before multiprocessing sends SIGTERM and waits, for ever if a worker disregards it.
        self.close = multiprocessing.util.Finalize(self, _stop, (self._workers,), exitpriority=0)
        try:
            for number in range(count):
                self._workers.append(_Worker(context, make_reader, number))
        except BaseException:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        """False once closed, and in a fork of the process that started them."""
        return self.close.still_active() and not self._workers[0].tasks.closed

    def run(self, tasks: Iterable[Task]) -> Generator[tuple[Any, Report], None, None]:
        """Yield each task's result in order, while later ones are being read.

        An error in planning a task, as when a Mix is spent, comes in that task's turn, as it does without workers.
        """
        run = self._run = object()
        while self._waiting:  # Left by an unfinished pass.
            self._exchange(())
        failure: Exception | None = None

        def planned() -> Iterator[Task]:
            nonlocal failure
            try:
                yield from tasks
            except Exception as error:
                failure = error

        turns = zip(planned(), itertools.cycle(self._workers))
        with self._closed_on_failure():
            for task, worker in itertools.islice(turns, self._ahead):
                self._send(task, worker)
        while self._waiting:
            yield _unwrap(self._exchange(itertools.islice(turns, 1)))
            if self._run is not run:
                raise RuntimeError("A newer pass has taken over this Loader's persistent workers. Use that pass.")
        if failure is not None:
            raise failure

    def _send(self, task: Task, worker: "_Worker") -> None:
        self._waiting.append((worker, task))
        worker.send(task, self._patience)

    def _exchange(self, following: Iterable[tuple[Task, "_Worker"]]) -> Any:
        with self._closed_on_failure():
            due, awaited = self._waiting.popleft()
            result = due.receive(awaited, self._patience)
            for task, worker in following:
                self._send(task, worker)
        return result

    @contextlib.contextmanager
    def _closed_on_failure(self) -> Generator[None, None, None]:
        try:
            yield
        except BaseException:  # A dead or stuck worker, or Ctrl-C in the middle of a message.
            self.close()
            raise


class _Parcel:
    """Takes `make_reader` to a worker. A forked one inherits it, and any other gets it through its task pipe.

    multiprocessing's own pipe will not do: `spawn` blocks for ever on a large argument if the child dies unread.
    The worker asks for it once it is listening, so that sending never blocks on one that is stuck as it starts.
    """

    def __init__(self, make_reader: Callable[[], Reader] | None) -> None:
        self._make_reader = make_reader
        self._packed: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Descriptors and locks can be pickled only now, while the process is being started.
        try:
            self._packed = bytes(ForkingPickler.dumps(self._make_reader))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                "Workers that start by spawn or forkserver get a pickled copy of the dataset, its transform, the "
                f"collate_fn and the features, and one of those cannot be pickled ({error}). Replace a lambda or an "
                "inner function or class with one at the top level of a module, and keep no open file or lock in "
                'them. Or pass multiprocessing_context="fork", or num_workers=0.'
            ) from error
        return _Parcel, (None,)

    def take(self) -> bytes | None:
        """What there is to send, the first time."""
        packed, self._packed = self._packed, None
        return packed

    def open(self, results: Connection, inbox: "queue.SimpleQueue[bytes]") -> Callable[[], Reader]:
        if self._make_reader is None:
            with contextlib.suppress(ConnectionError):  # The trainer is gone, as the listener is about to find.
                results.send_bytes(b"ready")
        return self._make_reader or pickle.loads(inbox.get())


class _Worker:
    def __init__(self, context: Any, make_reader: Callable[[], Reader], number: int) -> None:
        their_tasks, self.tasks = context.Pipe(duplex=False)
        self.results, their_results = context.Pipe()  # Duplex pipes are sockets, which can carry descriptors.
        _trainer_ends.update((self.tasks, self.results))
        self.receiver = Receiver(self.results)
        self._method = context.get_start_method()
        self._has_answered = False
        self._parcel, handled = _Parcel(make_reader), signals.handled()
        if self._method == "spawn":
            multiprocessing.resource_tracker.ensure_running()  # Starting it unblocks SIGTERM, so that comes first.
        # A fork server would keep the mask, and hand it to every process that anyone starts through it.
        with their_tasks, their_results, signals.held_back(() if self._method == "forkserver" else handled):
            arguments = (self._parcel, their_tasks, their_results, handled)
            self.process = context.Process(target=_serve, args=arguments, daemon=True)
            self.process.start()
        self._name = f"Loader worker {number} (pid {self.process.pid})"
        self._watched = select.poll()
        self._watched.register(self.results, select.POLLIN)
        if self._method != "forkserver":  # There it also fires when the server dies, which a worker outlives.
            self._watched.register(self.process.sentinel, select.POLLIN)

    def send(self, task: Task, patience: Patience) -> None:
        with contextlib.suppress(BrokenPipeError):  # The death is reported when a result is due.
            if (packed := self._parcel.take()) is not None:
                self._await(self.results.recv_bytes, task, patience)
                self.tasks.send_bytes(packed)
            self.tasks.send_bytes(pickle.dumps((task, self.receiver.returned())))

    def receive(self, task: Task, patience: Patience) -> Any:
        result = self._await(self.receiver.receive, task, patience)
        self._has_answered = True
        return result

    def _await(self, read: Callable[[], Any], task: Task, patience: Patience) -> Any:
        if self.results.fileno() in patience.wait(self._watched, self._name, task):
            with contextlib.suppress(EOFError, ConnectionError):
                return read()
        self.process.join(5)
        raise TarredError(self._explain_death(self.process.exitcode or 0))

    def _explain_death(self, code: int) -> str:
        if code == -signal.SIGTERM:
            return f"{self._name} was killed by SIGTERM. To outlast it, install a handler before the workers start."
        if code == _SERVER_GONE and self._method == "forkserver":
            return f"{self._name} ended, and so did the fork server that could tell why. The job may have got a signal."
        if code >= 0 and self._method != "fork" and not self._has_answered:
            return (
                f"{self._name} exited with status {code} as it started; its own error is printed above. The "
                f"{self._method!r} start method imports the script again in each worker, so the likely cause is a "
                'missing main guard. Put the script\'s work under `if __name__ == "__main__":`, and define the '
                "functions and classes that workers use outside of it."
            )
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return (
            f"{self._name} {how}. If memory ran out, lower num_workers or prefetch_factor; "
            "otherwise run with num_workers=0 to see the cause."
        )


def _unwrap(result: Any) -> Any:
    if isinstance(result, BaseException):
        raise result
    return result


def _stop(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()  # A worker holds nothing that needs an orderly end.
    while workers:
        worker = workers.pop()
        worker.process.join()
        worker.process.close()
        worker.tasks.close()  # This ends one that outlived its fork server, which kill() may take for dead.
        worker.results.close()


def _serve(parcel: _Parcel, tasks: Connection, results: Connection, trainer_signals: list[int]) -> None:
    signals.leave_to_trainer(trainer_signals)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(tasks, inbox), daemon=True).start()
    make_reader = parcel.open(results, inbox)
    gc.freeze()  # Or the collector would touch, and so copy, every page inherited by fork.
    torch.set_num_threads(1)
    reader, sender = make_reader(), Sender(results)
    while True:
        task, returned = pickle.loads(inbox.get())
        sender.take_back(returned)
        try:
            sender.send(reader.batch(task, sender.pool.allocate))
        except Exception as error:
            with contextlib.suppress(ConnectionError):  # The trainer is gone, as the listener is about to find.
                sender.send(picklable(error, "Loader worker"))


def _listen(tasks: Connection, inbox: "queue.SimpleQueue[bytes]") -> None:
    """Always ready to receive, so that neither side can block the other and a busy worker still ends at once."""
    try:
        while True:
            inbox.put(tasks.recv_bytes())
    finally:
        os._exit(0)
