"""The steps of a pass to its batches: fetched ahead, read here or in workers, and pinned."""

import contextlib
import warnings
from collections.abc import Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tarred_datasets.engine.collation.batching import Collation
from tarred_datasets.engine.loader.buffers import Pool
from tarred_datasets.engine.loader.patience import Patience
from tarred_datasets.engine.loader.pinning import pinned
from tarred_datasets.engine.loader.summary import windows_of
from tarred_datasets.engine.loader.workers import Workers
from tarred_datasets.engine.reading.prefetch import prefetching
from tarred_datasets.engine.reading.reader import Reader, Task
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.engine.reading.stats import Report
from tarred_datasets.engine.timeline.base import Steps

Results = Generator[tuple[Any, Report], None, None]


@dataclass(eq=False)
class Producer:
    """It keeps its buffers and any persistent workers between passes. `dataclasses.replace` gives one without them."""

    sources: Sources
    collation: Collation
    prefetch: int
    persistent: bool
    context: Any
    patience: Patience
    _workers: Workers | None = field(default=None, init=False)
    _pool: Pool = field(default_factory=partial(Pool, shared=False), init=False)

    def batches(self, schedule: Steps, num_workers: int, pin_memory: bool) -> Results:
        """Each step's batch with its report. Closing this ends all that the pass has started."""
        with contextlib.ExitStack() as resources:
            results = self._read(schedule, num_workers, resources)  # Any workers are forked before threads start.
            if pin_memory and torch.cuda.is_available():
                results = pinned(results, ahead=num_workers > 0)
            elif pin_memory:
                warnings.warn("pin_memory=True does nothing here, since there is no CUDA device.", stacklevel=3)
            resources.callback(results.close)
            windows = (window.draws for window in windows_of(schedule))
            advance, place = resources.enter_context(prefetching(self.sources, windows)), 0
            for batch, report in results:
                place += report.draws
                advance(place)
                yield batch, report

    def close(self) -> None:
        """Stop any persistent workers."""
        if self._workers is not None:
            self._workers.close()

    def _read(self, schedule: Steps, num_workers: int, resources: contextlib.ExitStack) -> Results:
        tasks = (
            Task(draws.tolist(), schedule.setup.seed, schedule.sample_epoch, step, schedule.salt, schedule.laps(draws))
            for step, draws in map(schedule.__getitem__, range(len(schedule)))
        )
        make_reader = partial(Reader, self.sources, self.collation)
        if not num_workers:
            reader = resources.enter_context(contextlib.closing(make_reader()))
            return (reader.batch(task, self._pool.allocate) for task in tasks)
        if self._workers is not None and self._workers.usable:
            return self._workers.run(tasks)
        workers = Workers(make_reader, num_workers, self.prefetch, self.context, self.patience)
        if self.persistent:
            self._workers = workers
        else:
            resources.callback(workers.close)
        return workers.run(tasks)
