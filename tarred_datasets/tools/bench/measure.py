"""The passes that `tarred bench` makes, in an order that lets none gain from another's reading."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tarred_datasets.audio import kernel
from tarred_datasets.engine.loader.feed import Delivery, Feed
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.packing.executor import usable_cores
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.tools.bench.contents import BatchContents, Clips, count_samples
from tarred_datasets.tools.bench.findings import Breakdown, Findings, Trial
from tarred_datasets.tools.bench.machine import Traffic
from tarred_datasets.tools.bench.stages import Profile, profiling
from tarred_datasets.tools.bench.timing import Pipeline, time_steady

_MOST_BY_DEFAULT = 32
_CAPS = ("batch_size", "batch_duration", "batch_tokens")


def default_workers(cores: int, configured: int) -> list[int]:
    """None, powers of two, one for each core, and what the Loader was given."""
    most = min(cores, _MOST_BY_DEFAULT)
    return sorted({0, *(1 << power for power in range(most.bit_length())), most, configured})


def measure(loader: Loader, counts: Sequence[int], seconds: float, step_seconds: float = 0) -> Findings:
    """Profile an unused Loader, and time it for about `seconds` with each of the `counts` of workers.

    Each pass goes on where the last stopped, so all meet data that we have not read. If the data runs out, later
    passes would find it in a cache, so those that did not are made again.
    """
    feed = Feed(loader)
    with OpenFiles() as files, contextlib.closing(BatchContents(feed.sources, files)) as contents:
        passes = _Passes(feed, contents, seconds, step_seconds)
        profiled = passes.profile()
        first_read: Breakdown | None = None
        trials: dict[int, Trial] = {}
        on_unread_data = []
        for workers in sorted(counts):  # Each then warms up on all that the one before read ahead.
            if not feed.ran_out:
                on_unread_data.append(workers)
            trials[workers] = passes.trial(workers)
        if feed.ran_out:
            profiled, first_read = passes.profile(), profiled.whole
            trials |= {workers: passes.trial(workers) for workers in on_unread_data}
        padding = contents.padding(profiled.deliveries)

    return Findings(
        dataset=type(loader.dataset).__name__,
        samples=len(loader.dataset),
        steps=feed.steps,
        sample_rate=loader.dataset.engine_traits.sample_rate,
        caps={name: cap for name in _CAPS if (cap := getattr(feed.setup, name))},
        could_bucket=not (feed.setup.bucketing or hasattr(loader.dataset, "max_seq_length")),
        padding=padding,
        unit=contents.unit,
        cores=usable_cores(),
        kernel=kernel.variant(),
        step_seconds=step_seconds,
        trials=list(trials.values()),
        breakdown=profiled.steady,
        first_read=first_read,
        formats=profiled.clips.formats,
        skipped=len(feed.skipped),
        first_error=next(iter(feed.skipped.values()), None),
    )


class _Profiled(NamedTuple):
    """`steady` leaves out the first batch, which `whole` includes."""

    steady: Breakdown
    whole: Breakdown
    deliveries: list[Delivery]
    clips: Clips


class _Passes:
    def __init__(self, feed: Feed, contents: BatchContents, seconds: float, step_seconds: float) -> None:
        self._feed, self._contents = feed, contents
        self._seconds, self._step_seconds = seconds, step_seconds

    def trial(self, workers: int) -> Trial:
        pipeline = Pipeline(workers, self._feed.prefetch, self._feed.steps)
        with self._reading(workers) as (deliveries, traffic):
            timing = time_steady(deliveries, pipeline, self._seconds, self._step_seconds)
            cold = traffic.cold_share()
        return Trial(
            workers=workers,
            per_second=self._contents.amount(timing.deliveries) / timing.seconds,
            samples_per_second=count_samples(timing.deliveries) / timing.seconds,
            batches_per_second=len(timing.deliveries) / timing.seconds,
            first_batch_seconds=timing.first_batch,
            waited=timing.waited / timing.seconds,
            cold=cold,
        )

    def profile(self) -> _Profiled:
        """A pass on unread data stops at the end of the epoch, so that it holds no repeats."""
        repeating = self._feed.ran_out
        with self._reading(0) as (deliveries, traffic):
            with profiling() as start:
                taken = [next(deliveries)]
            deadline = time.perf_counter() + self._seconds
            with profiling() as rest:
                while repeating or taken[-1].left:
                    taken.append(next(deliveries))
                    if time.perf_counter() >= deadline:
                        break
            cold = traffic.cold_share()
        clips = self._contents.clips(taken)

        def breakdown(profile: Profile, batches: list[Delivery]) -> Breakdown:
            if not batches or not (seconds := sum(profile.seconds.values())):
                return Breakdown(0.0, cold, {})
            shares = profile.shares(read_by_kernel=clips.read_by_kernel * count_samples(batches))
            return Breakdown(self._contents.amount(batches) / seconds, cold, shares)

        return _Profiled(breakdown(rest, taken[1:]), breakdown(start + rest, taken), taken, clips)

    @contextlib.contextmanager
    def _reading(self, workers: int) -> Iterator[tuple[Iterator[Delivery], Traffic]]:
        self._feed.skip_delivered()
        traffic = Traffic(shard for source in self._feed.sources.sources for shard in source.dataset.rows.shards)
        with contextlib.closing(self._feed.deliveries(workers)) as deliveries:
            yield deliveries, traffic
