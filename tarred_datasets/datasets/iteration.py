"""Direct iteration: the Loader's plan with batches of one, dealt in turn to any DataLoader workers."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from tarred_datasets.datasets.progress import Progress
from tarred_datasets.plan.planner import Planner
from tarred_datasets.reader.reader import Reader, Sources, Task


class Pass(Iterator[Any]):
    """One worker's part of one epoch, which is bound at the first `next`."""

    def __init__(self, sources: Sources, planner: Planner, progress: Progress, rank: int, world_size: int) -> None:
        self._sources = sources
        self._planner = planner
        self._progress = progress
        self._rank = rank
        self._world_size = world_size
        self._reader = Reader(sources)
        self._epoch: int | None = None
        self._taken = 0

    def __next__(self) -> Any:
        if self._epoch is None:
            self._begin()
        assert self._epoch is not None
        while self._taken < len(self._steps):
            step = self._steps[self._taken]
            task = Task([self._draws.item(step)], self._planner.setup.seed, self._epoch, step, self._salt)
            # A rank with no other to keep in step with needs no stand-in for a failed sample.
            samples, report = self._reader.samples(task, substitute=self._world_size > 1)
            self._progress.admit(report, self._sources)
            self._taken += 1
            self._end_if_done()
            if samples:
                return samples[0]
        raise StopIteration

    def _begin(self) -> None:
        planner, worker = self._planner, get_worker_info()
        self._epoch, self._name = self._progress.begin(len(self._sources.sources))
        self._salt, stream = (self._rank, 0) if planner.setup.replicate else (0, self._rank)
        self._progress.warn_once(planner.notices())
        self._draws = planner.epoch(self._epoch, self._salt).stream(stream).draws
        self._steps = range(worker.id, len(self._draws), worker.num_workers) if worker else range(len(self._draws))
        self._end_if_done()

    def _end_if_done(self) -> None:
        """End with the last sample, since a loop that knows the length never asks for more."""
        if self._epoch is not None and self._taken >= len(self._steps):
            self._reader.close()
            self._progress.end(self._epoch, self._name)
