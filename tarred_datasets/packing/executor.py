"""Where the work of a command runs: here, in forked processes, or on a Ray cluster."""

import contextlib
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError, TarredError
from tarred_datasets.packing.processes import in_processes
from tarred_datasets.storage.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")

_MOST_BY_DEFAULT = 32
_FEWEST_ON_RAY = 16
# A container's share of the CPU, as a quota and its period, under versions 2 and 1 of cgroups.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in _QUOTAS:
        with contextlib.suppress(OSError, ValueError):  # No limit is "max" in one version, and -1 in the other.
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in names).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


@dataclass
class Executor:
    count: int | None = None
    progress: bool = True
    ray: str | None = None

    def __post_init__(self) -> None:
        if self.count is not None:
            self.count = arguments.whole("workers", self.count, 1)

    def map(self, title: str, function: Callable[[T], R], items: Iterable[T], sizes: Sequence[int]) -> list[R]:
        """The results in order. The progress bar counts `sizes`, of which each item has one."""
        results: dict[int, R] = {}
        self.run(title, function, items, sizes, results.__setitem__)
        return [results[at] for at in range(len(sizes))]

    def run(
        self,
        title: str,
        function: Callable[[T], R],
        items: Iterable[T],
        sizes: Sequence[int],
        done: Callable[[int, R], object],
    ) -> None:
        """Give `done` each item's index and result as it ends. An item is drawn only when there is room to run it."""
        count = self.count or min(usable_cores(), _MOST_BY_DEFAULT)
        running: AbstractContextManager[Iterator[tuple[int, R]]]
        if self.ray and sizes:
            running = contextlib.closing(_on_ray(self.ray, function, items))
        elif min(count, len(sizes)) > 1 and not multiprocessing.current_process().daemon:
            running = in_processes(min(count, len(sizes)), function, items)
        else:
            running = contextlib.nullcontext(enumerate(map(function, items)))
        # Workers are forked before the bar has a thread.
        with running as finished, progress_bar(title, sum(sizes), self.progress and bool(sizes)) as advance:
            for at, result in finished:
                done(at, result)
                advance(sizes[at])


def _on_ray(address: str, function: Callable[[T], R], items: Iterable[T]) -> Generator[tuple[int, R], None, None]:
    try:
        import ray
    except ImportError:
        raise ConfigError("Running on Ray needs the 'ray' extra. Install it.") from None
    connected = ray.is_initialized()
    try:
        if not connected:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        task = ray.remote(max_retries=5)(lambda item: function(item))  # A task whose worker dies is run again.
        waiting = enumerate(items)
        pending: dict[Any, int] = {}
        while True:
            # More than can run, so that no core waits and a cluster that scales itself sees the demand.
            room = max(2 * int(ray.cluster_resources().get("CPU", 0)), _FEWEST_ON_RAY) - len(pending)
            pending |= {task.remote(item): at for at, item in itertools.islice(waiting, max(room, 0))}
            if not pending:
                break
            (done,), _ = ray.wait(list(pending))
            yield pending.pop(done), ray.get(done)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except (ray.exceptions.RayError, ConnectionError) as error:
        raise TarredError(f"Ray at {address} has failed: {' '.join(str(error).split())[:500]}") from None
    finally:
        if not connected:
            ray.shutdown()
