"""Direct iteration: the Loader's plan with batches of one, dealt in turn to any DataLoader workers."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import get_worker_info

from tarred_datasets.engine.direct.epochs import Progress
from tarred_datasets.engine.reading.prefetch import prefetching
from tarred_datasets.engine.reading.reader import Reader, Task
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.errors import StateError
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.schedule import Phase
from tarred_datasets.plan.state import Identity, State

_LAP = 1 << 24  # Later laps of an endless pass are numbered far from the epochs of other passes.


class Pass(Iterator[Any]):
    """One worker's part of one epoch, which is bound at the first `next`."""

    def __init__(
        self,
        sources: Sources,
        planner: Planner,
        progress: Progress,
        rank: int,
        world_size: int,
        identity: Callable[[], Identity],
        difference_from: Callable[[Identity], str | None],
    ) -> None:
        self._identity = identity
        self._difference_from = difference_from
        self._sources = sources
        self._planner = planner
        self._progress = progress
        self._rank = rank
        self._world_size = world_size
        self._reader = Reader(sources)
        self._epoch: int | None = None
        self._taken = 0
        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)

    def __next__(self) -> Any:
        if self._epoch is None:
            self._begin()
        assert self._epoch is not None
        while self._taken < len(self._steps):
            step = self._steps[self._taken]
            task = _task(self._sources, self._planner, self._draws.item(step), self._epoch, step, self._salt)
            # A rank with no other to keep in step with needs no stand-in for a failed sample.
            samples, report = self._reader.samples(task, substitute=self._world_size > 1)
            self._progress.admit(report, self._sources)
            self._taken += 1
            self._advance(step - self._first)
            self._end_if_done()
            if samples:
                return samples[0]
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        """This worker's place, for torchdata's `StatefulDataLoader`. It fits only the same ranks and workers."""
        epoch = self._progress.epoch if self._epoch is None else self._epoch
        history = [Phase(self._planner.setup, self._taken)] if self._taken else []
        return State(epoch, history, type(self._planner), self._identity(), {}).to_dict() | {"worker": _worker()}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        state = State.from_dict(stored)
        if difference := self._difference_from(state.data):
            raise StateError(
                f"The state was saved on other data, with {difference}. Start afresh, or restore the dataset as it was."
            )
        if stored.get("worker") != _worker() or any(s.setup != self._planner.setup for s in state.history):
            raise StateError(
                "The state was saved with another world size, worker count, seed or shuffle. Restore those; only "
                "td.Loader can resume on another set-up."
            )
        self._planner = state.planner(self._planner.population, self._planner.costs, self._planner.setup)
        self._progress.set_epoch(state.epoch)
        self._taken = sum(phase.delivered for phase in state.history)
        self._begin()

    def _begin(self) -> None:
        planner, (worker, workers) = self._planner, _worker()
        self._epoch, self._name = self._progress.begin(len(self._sources.sources))
        self._salt, stream = _salt_and_stream(planner, self._rank)
        self._progress.warn_once(planner.notices())
        self._draws = planner.epoch(self._epoch, self._salt).stream(stream).draws
        self._steps = range(worker, len(self._draws), workers)
        self._first = self._taken * workers
        self._resources.close()
        self._advance = self._resources.enter_context(_prefetching(self._sources, self._draws[self._first :], worker))
        self._end_if_done()

    def _end_if_done(self) -> None:
        """End with the last sample, since a loop that knows the length never asks for more."""
        if self._epoch is not None and self._taken >= len(self._steps):
            self._reader.close()
            self._resources.close()
            self._progress.end(self._epoch, self._name)


def endless(sources: Sources, planner: Planner, progress: Progress, rank: int, split: bool) -> Iterator[Any]:
    """The epoch, and then ever new orders of it. The next call starts from the next epoch."""
    epoch, name = progress.begin(len(sources.sources))
    progress.end(epoch, name)
    worker, workers = _worker()
    salt, stream = _salt_and_stream(planner, rank)
    with contextlib.closing(Reader(sources)) as reader:
        for lap in itertools.count(epoch, _LAP):
            draws = planner.epoch(lap if split else lap + worker * _LAP**2, salt).stream(stream).draws
            # A worker without a sample of its own ends, where waiting for one would hang.
            if not (steps := range(worker, len(draws), workers) if split else range(len(draws))):
                return
            with _prefetching(sources, draws, worker if split else 0) as advance:
                for step in steps:
                    task = _task(sources, planner, draws.item(step), lap, step, salt)
                    samples, report = reader.samples(task, substitute=True)
                    progress.admit(report, sources)
                    advance(step)
                    yield samples[0]
            progress.forget_errors()


def _task(sources: Sources, planner: Planner, draw: int, epoch: int, step: int, salt: int) -> Task:
    setup = planner.setup
    return Task([draw], setup.seed, epoch, step, salt, sources.laps_in_epoch(draw, setup.order_seed, epoch))


def _salt_and_stream(planner: Planner, rank: int) -> tuple[int, int]:
    """Under `replicate` a rank has the only stream of a plan of its own; otherwise, its stream of the shared plan."""
    return (rank, 0) if planner.setup.replicate else (0, rank)


def _prefetching(sources: Sources, draws: Ints, worker: int) -> AbstractContextManager[Callable[[int], None]]:
    """The first worker fetches for all, since they take the draws in turn."""
    return contextlib.nullcontext(lambda place: None) if worker else prefetching(sources, [draws])


def _worker() -> list[int]:
    return [worker.id, worker.num_workers] if (worker := get_worker_info()) else [0, 1]
