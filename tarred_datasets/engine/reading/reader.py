"""Draws to samples and batches. The Loader, direct iteration and indexing all read through here."""

import contextlib
import itertools
import resource
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.engine.collation.batching import Collation
from tarred_datasets.engine.collation.padding import Allocate
from tarred_datasets.engine.context import Context, generator, seeded_from
from tarred_datasets.engine.reading.heap import keep_freed_memory
from tarred_datasets.engine.reading.sources import Source, Sources
from tarred_datasets.engine.reading.stats import Report, Skipped
from tarred_datasets.engine.traits import Together
from tarred_datasets.errors import DecodeError, ManifestError, ShardChanged, ShardError
from tarred_datasets.plan.deal import REPEAT
from tarred_datasets.plan.hashing import Use, derive
from tarred_datasets.plan.laps import UNSHUFFLED, Lap
from tarred_datasets.storage.files import OpenFiles

DATA_FAULTS = (ShardError, DecodeError, ManifestError)

_SUBSTITUTE = 2 * REPEAT  # An occurrence that no planned draw has, so a stand-in gets randomness of its own.
_SUBSTITUTE_TRIES = 1000  # Where so many scattered rows fail, nearly all do, and that is better said than searched.


class Task(NamedTuple):
    """One batch to read. `salt` tells apart the ranks under `replicate`. `laps` has the draws that need one."""

    draws: list[int]
    seed: int
    epoch: int
    step: int
    salt: int
    laps: Mapping[int, Lap] = {}

    def laps_at(self, places: list[int]) -> list[Lap]:
        if not self.laps:
            return [UNSHUFFLED] * len(places)
        return [self.laps.get(self.draws[place], UNSHUFFLED) for place in places]


def stray_stop(activity: str) -> RuntimeError:
    """What to raise in place of a `StopIteration` from the user's code, which a loop would take for the epoch's end."""
    return RuntimeError(
        f"StopIteration was raised while {activity}. Look in the traceback above for a next() on a spent iterator."
    )


class Reader:
    """Owns the descriptors of one process, and applies each source's `on_error`."""

    def __init__(self, sources: Sources, collation: Collation | None = None) -> None:
        self._sources = sources
        self._collation = collation or Collation()
        self._files = OpenFiles(remember_losses=any(source.skip_errors for source in sources.sources))
        self._blocks_read = -1
        keep_freed_memory()

    def close(self) -> None:
        self._files.close()

    def batch(self, task: Task, allocate: Allocate) -> tuple[Any, Report]:
        # If the last batch had to wait for a disk, this one's reads are all begun at once.
        before, self._blocks_read = self._blocks_read, resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        if before != self._blocks_read:
            self._announce(task.draws)
        if self._collation.takes_unfinished:
            report = Report(len(task.draws))
            try:
                batch = self._collate(self._unfinished(task, report), task, allocate, report)
                self._files.confirm()
                return batch, report
            except DATA_FAULTS as error:
                # A deferred read fails in the middle of the batch. Reading one by one sorts out whose fault it is.
                if isinstance(error, ShardChanged) or not any(source.skip_errors for source in self._sources.sources):
                    raise
        samples, report = self.samples(task, substitute=True)
        return self._collate(samples, task, allocate, report), report

    def samples(self, task: Task, substitute: bool) -> tuple[list[Any], Report]:
        """The task's readable samples, finished. With `substitute` there is always at least one."""
        samples, report = [], Report(len(task.draws))
        for draw in task.draws:
            try:
                samples.append(self.sample(draw, task, report))
            except DATA_FAULTS as error:
                number, source, _ = self._sources.resolve(draw)
                if not source.skip_errors or isinstance(error, ShardChanged):
                    raise
                kind = next(kind.__name__ for kind in DATA_FAULTS if isinstance(error, kind))
                report.skipped.append(Skipped(self._sources.file_id(draw), str(error), kind, number))
                report.lost.append(draw)
        if substitute and not samples:
            samples.append(self._substitute(task, report))
        return samples, report

    def sample(self, draw: int, task: Task, report: Report) -> Any:
        sample = self._load(draw, task, report, finish=True)
        self._files.confirm()
        return sample

    def _announce(self, draws: list[int]) -> None:
        with contextlib.suppress(*DATA_FAULTS):  # It is met again, in its turn.
            members = (member for draw in draws for member in self._sources.members(draw, self._files))
            for span in dict.fromkeys((member.file, member.start, member.size) for member in members):
                self._files.announce(*span)

    def _unfinished(self, task: Task, report: Report) -> Sequence[Any]:
        samples: list[Any] = [None] * len(task.draws)
        for source, places, rows in self._sources.by_source(task.draws):
            loaded = self._load_together(source, rows, places, task, report)
            if loaded is not None and len(self._sources.sources) == 1:
                return loaded
            for at, place in enumerate(places):
                samples[place] = loaded[at] if loaded else self._load(task.draws[place], task, report, finish=False)
        return samples

    def _load_together(
        self, source: Source, rows: list[int], places: list[int], task: Task, report: Report
    ) -> Sequence[Any] | None:
        def origin(at: int) -> tuple[int, ...]:
            draw = task.draws[places[at]]
            return self._origin(draw, self._sources.resolve(draw)[0], rows[at], task)

        load = source.dataset.engine_traits.load_together
        if load is None or source.transform is not None:
            return None
        together = Together(rows, task.laps_at(places), self._files, source.name, report.notices.setdefault, origin)
        try:
            return load(source.dataset, together)
        except StopIteration as error:
            raise stray_stop("loading a batch") from error

    def _load(self, draw: int, task: Task, report: Report, finish: bool) -> Any:
        number, source, row = self._sources.resolve(draw)
        dataset, rows = source.dataset, source.dataset.rows
        members = rows.members(row, self._files)
        origin = self._origin(draw, number, row, task)
        lap = task.laps.get(draw, UNSHUFFLED)
        context = Context(task.epoch, task.step, origin, report.notices, source.name, rows, row, members, lap)
        try:
            sample = dataset.load(row, rows.main(members), context)
            if source.transform is not None:
                with context.seeded():
                    return source.transform(dataset.finish(sample), context)
            return dataset.finish(sample) if finish else sample
        except StopIteration as error:
            raise stray_stop(f"loading {context.key}") from error

    def _origin(self, draw: int, source: int, row: int, task: Task) -> tuple[int, ...]:
        """All that a sample's randomness follows from."""
        return task.seed, task.epoch, task.salt, Use.SAMPLE, source, row, draw // self._sources.rows

    def _collate(self, samples: Sequence[Any], task: Task, allocate: Allocate, report: Report) -> Any:
        try:
            if self._collation.function is None and not self._collation.features:
                return self._sources.collate(samples, allocate, self._collation)
            with seeded_from(generator((task.seed, task.epoch, task.salt, Use.COLLATE, task.draws[0])), report.notices):
                return self._sources.collate(samples, allocate, self._collation)
        except StopIteration as error:
            raise stray_stop("collating a batch") from error

    def _substitute(self, task: Task, report: Report) -> Any:
        rows = self._sources.rows
        for row in itertools.islice(self._stand_ins(task), _SUBSTITUTE_TRIES):
            try:
                sample = self.sample(row + (_SUBSTITUTE + task.step) * rows, task, report)
            except DATA_FAULTS:
                continue
            report.substituted += 1
            return sample
        first = report.skipped[0]
        raise first.as_error("No other sample that was tried in its place could be read either.")

    def _stand_ins(self, task: Task) -> Iterator[int]:
        """Distinct rows, from a keyed start and far apart, so that a few steps leave a bad shard behind."""
        rows = self._sources.rows
        start = derive(task.seed, task.epoch, task.salt, Use.SUBSTITUTE, task.draws[0])
        stride = next(stride for stride in itertools.count(rows * 5 // 8) if np.gcd(stride, rows) == 1)
        return ((start + tried * stride) % rows for tried in range(rows))
