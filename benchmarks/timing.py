"""How a loader is timed: in a process of its own, over whole epochs, with every batch touched."""

import contextlib
import logging
import multiprocessing
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import psutil

Epoch = Callable[[], Iterable[Any]]

_LEAST_EPOCHS, _LEAST_SECONDS = 3, 2.0
_PAGE = 1024  # In float32 values.


class Speed(NamedTuple):
    """Units of work per second: by the wall clock and by CPU time in steady epochs, and in the first epoch."""

    wall: float
    cpu: float
    first: float
    evidence: Any


def touch(batch: Any) -> float:
    """Read every page of the audio, and return its seconds."""
    batch[0].numpy().reshape(-1)[::_PAGE].sum()
    return int(batch[1].sum()) / 16000


def time_epochs(epoch: Epoch, evidence: Callable[[Iterable[Any]], Any], work: Callable[[Any], float] = touch) -> Speed:
    """The median steady epoch. One more, untimed, goes to `evidence`, so that outputs can be compared."""

    def rate() -> tuple[float, float]:
        start = time.perf_counter()
        done = sum(map(work, epoch()))
        return done, done / (time.perf_counter() - start)

    first, cpu, start, steady = rate()[1], _cpu_seconds(), time.perf_counter(), []
    while len(steady) < _LEAST_EPOCHS or time.perf_counter() - start < _LEAST_SECONDS:
        steady.append(rate())
    per_cpu = sum(done for done, _ in steady) / (_cpu_seconds() - cpu)
    return Speed(statistics.median(speed for _, speed in steady), per_cpu, first, evidence(epoch()))


def isolated(function: Callable[[], Any], method: str = "fork") -> Any:
    """Call `function` in a child, so that no contender inherits another's heap, threads or workers."""
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=_report, args=(function, theirs))
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def quieten() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def describe_machine(packages: Sequence[str]) -> None:
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", end="")
    print("".join(f", {name} {version(name)}" for name in packages), end="\n\n", flush=True)


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:,.0f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)


def header(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))


def _report(function: Callable[[], Any], connection: Any) -> None:
    connection.send(function())
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
    os._exit(0)


def _cpu_seconds() -> float:
    return sum(sum(process.cpu_times()[:4]) for process in [psutil.Process(), *psutil.Process().children(True)])
