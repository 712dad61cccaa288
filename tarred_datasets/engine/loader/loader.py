"""The Loader: planned epochs of padded batches."""

import atexit
import contextlib
import copy
import math
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from tarred_datasets import arguments
from tarred_datasets.engine import ranks
from tarred_datasets.engine.collation.batching import Collation, checked_features
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.patience import Patience
from tarred_datasets.engine.loader.producer import Producer
from tarred_datasets.engine.loader.summary import Plan
from tarred_datasets.engine.reading.stats import PassLog, Stats
from tarred_datasets.engine.timeline.base import Consumed, Steps, Timeline
from tarred_datasets.engine.timeline.resuming import new_timeline, resumed_timeline
from tarred_datasets.plan.schedule import Seat
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.state import State

_passes: "weakref.WeakSet[Generator[Any, None, None]]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_passes.clear)


@atexit.register
def _close_passes() -> None:
    """End unfinished passes while the modules that their clean-up needs are still whole."""
    for batches in list(_passes):
        with contextlib.suppress(ValueError):  # A daemon thread is in the middle of it.
            batches.close()


class Loader:
    """Batches of a dataset for one rank.

    - The ranks together yield each sample once an epoch, for any number of shards, ranks and workers. A `Mix` or a
      resampled dataset has its own rule for which samples an epoch holds.
    - Every rank takes the same number of steps, and `len(loader)` is exact. Some batches are made smaller to that end.
      Only where that is impossible, as with batches of one, are up to `world_size - 1` samples repeated, with a
      warning.
    - The batches do not depend on the number of workers, and `state_dict` saves the place in mid-epoch.
    - A batch stays valid for as long as you hold it. A Loader never changes its dataset.

    Each pass is one epoch. The epoch advances when its last batch is delivered, and a new pass after an unfinished one
    starts that epoch again. A loop that cuts epochs short must therefore call `set_epoch`.

    Give at least one cap on a batch. All caps that are given apply together. A Loader is not a subclass of torch's
    `DataLoader`, because trainers rebuild those.

    Args:
        dataset: Any dataset of this package, or a `Mix`.
        batch_size: The most samples in a batch.
        batch_duration: The most seconds in a batch, padding included: its rows times its longest duration. With 60, a
            batch holds six clips of 10 s, but only three once one of them has 20 s. A clip over the cap goes alone.
            Null durations are measured, once.
        batch_tokens: The same cap, in tokens. For speech, all transcripts are tokenized once to count them, and the
            counts are cached.
        quadratic_duration: Allows for the cost of attention. With `q`, a duration `d` counts as `d + d * d / q`, so at
            30 a clip of 15 s counts as 22.5 s.
        bucket_duration_bins: The upper bounds of bins, ascending and inclusive, as durations or as `[duration, tokens]`
            pairs. A sample belongs to the first bin that it fits, and a batch comes from one bin.
        bucket_batch_size: The batch size of each bin. A sample that fits no bin goes alone.
        bucketing: Whether to put samples of similar length together. By default it is off with `batch_size` alone, and
            on with any other cap.
        shuffle: Whether each epoch has another order. By default it does if the dataset's `shuffle_n` is above 0.
        seed: The seed of the orders and of the random draws. By default it is the dataset's. Use the same on all ranks.
        drop_last: Give only full batches. Fewer than `world_size * batch_size` samples are dropped, and other ones in
            each shuffled epoch. Under a cap on seconds or tokens, samples are dropped only where the ranks could not
            otherwise take equally many steps without repeating some.
        equal_steps: With False, no sample is ever repeated, so a rank may take one step fewer than another. Use that
            only if no step has a collective operation. NeMo's validation has one.
        costliest_first: Start each epoch with its largest padded batch, so that a run that will run out of memory does
            so at once.
        steps: Make a pass exactly so many batches long on each rank, with no epochs. It goes through the data as often
            as that takes.
        order_ranks: Plan as for this many ranks, and deal their batches in turn to the real ones. It must be a multiple
            of the world size. Two GPUs with `order_ranks=8` and 4 steps of accumulation then train as eight do.
        rank: This process's rank. Give it together with `world_size`.
        world_size: The number of ranks that share the data. By default it is the dataset's if that is above 0, else
            that of torch.distributed, else that of the variables `RANK` and `WORLD_SIZE`, else 1.
        group: The data-parallel process group, in place of `rank` and `world_size`.
        num_workers: The number of processes that read batches. With 0, this process reads them.
        pin_memory: Put batches into pinned memory, for faster copies to a GPU. With workers it stays one batch ahead,
            so a batch is handed over once the next has arrived.
        timeout: The seconds to wait for a worker's batch before raising. With 0 or infinity there is no limit. It has
            no effect without workers.
        prefetch_factor: The batches that each worker makes ahead. The default is 2.
        persistent_workers: Keep the workers from one pass to the next.
        multiprocessing_context: How workers start: `"fork"`, `"spawn"`, `"forkserver"` or a context of
            `multiprocessing`.
        collate_fn: A function that makes a batch from a list of samples. The built-in collation is faster, since it
            converts each clip straight into its row.
        features: A module such as `td.WhisperLogMel()`, or a list of them, to run on each batch in the workers.

    Example:
        ```python
        loader = td.Loader(dataset, batch_duration=60, shuffle=True, num_workers=2)
        while loader.epoch < 3:
            for batch in loader:
                state = loader.state_dict()  # Save it with the weights.
        ```
    """

    def __init__(
        self,
        dataset: Dataset,
        *,
        batch_size: int | None = None,
        batch_duration: float | None = None,
        batch_tokens: int | None = None,
        quadratic_duration: float | None = None,
        bucket_duration_bins: Sequence[float] | Sequence[Sequence[float]] | None = None,
        bucket_batch_size: Sequence[int] | None = None,
        bucketing: bool | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        equal_steps: bool = True,
        costliest_first: bool = False,
        steps: int | None = None,
        order_ranks: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        timeout: float = 0,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        features: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise ValueError(f"dataset must be one of this package's datasets, got {type(dataset).__name__}")
        self.dataset = dataset
        if dataset.engine_traits.whole_batches and not (batch_duration or batch_tokens or batch_size is not None):
            batch_size = 1
        setup = Setup(
            streams=1 if order_ranks is None else arguments.whole("order_ranks", order_ranks, 1),
            replicate=dataset.shard_strategy == "replicate",
            seed=dataset.seed if seed is None else seed,
            shuffle=dataset.shuffle_n > 0 if shuffle is None else shuffle,
            window=max(dataset.shuffle_n, dataset.engine_traits.least_window),
            batch_size=batch_size,
            batch_duration=batch_duration,
            batch_tokens=batch_tokens,
            quadratic_duration=quadratic_duration,
            bucket_duration_bins=cast(Any, bucket_duration_bins),  # Setup brings both lists to its own form.
            bucket_batch_size=cast(Any, bucket_batch_size),
            drop_last=drop_last,
            equal_steps=equal_steps,
            costliest_first=costliest_first,
        )
        self._setup = replace(setup, bucketing=not setup.by_count if bucketing is None else bucketing)
        self._steps = None if steps is None else arguments.whole("steps", steps, 1)
        self._order_ranks = order_ranks
        if order_ranks and setup.replicate:
            raise ValueError('order_ranks shares the data among ranks, so it needs shard_strategy="scatter"')
        stated = ranks.given(rank, world_size, group)
        if stated is None and dataset.world_size:
            stated = ranks.Ranks(dataset.global_rank, dataset.world_size)
        self._ranks = ranks.RankFinder(stated)
        self.num_workers = arguments.whole("num_workers", num_workers)
        self.pin_memory = pin_memory
        self._timeout = 0.0 if timeout in (0, None, math.inf) else arguments.positive("timeout", timeout)
        prefetch = 2 if prefetch_factor is None else arguments.whole("prefetch_factor", prefetch_factor, 1)
        if isinstance(multiprocessing_context, str):
            arguments.one_of("multiprocessing_context", multiprocessing_context, ("fork", "spawn", "forkserver"))
        if collate_fn and not callable(collate_fn):
            raise ValueError(f"collate_fn must be a function or None, got {collate_fn!r}")

        self._sources = dataset._sources()
        modules = checked_features(features, dataset.engine_traits.sample_rate)
        collation = Collation(dataset._chosen_collate_fn(collate_fn), modules)
        patience = Patience(self._timeout, self._sources.key)
        self._producer = Producer(
            self._sources, collation, prefetch, persistent_workers, multiprocessing_context, patience
        )
        self._log = PassLog()
        self._pass: _Iteration | None = None
        self._taken = 0
        self._start(new_timeline(dataset, self._sources, self._setup, self._steps))

    @property
    def batch_size(self) -> int | None:
        """The most samples in a batch, or None if only other caps were given."""
        return self._setup.batch_size

    @property
    def drop_last(self) -> bool:
        """Whether only full batches are given."""
        return self._setup.drop_last

    @property
    def sampler(self) -> "_Sampler":
        """An object with this Loader's `set_epoch`, since trainers look for it here."""
        return _Sampler(self)

    @property
    def stats(self) -> Stats:
        """What was left out, and how long this rank's current or latest pass kept the loop waiting.

        `filtered` counts the manifest lines that were left out, by reason. `skipped` has the `file_id` and `reason` of
        each sample that failed under `on_error="skip"`, and `num_skipped` counts them. `substituted` counts the batches
        that were left empty and got a stand-in. `waited` is in seconds.
        """
        return self._log.stats(self._sources.filtered())

    @property
    def epoch(self) -> int:
        """The epoch of the current pass, or of the next one once its last batch is delivered."""
        return self._timeline.epoch_for(self._seat())

    @property
    def steps_left(self) -> int:
        """The batches that the current pass will still yield."""
        return len(self._schedule()) - self._taken

    def __len__(self) -> int:
        """This rank's exact steps in a whole epoch, the same in every epoch. After a resume, see `steps_left`."""
        return self._timeline.length(self._seat())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Choosing the current epoch keeps a place that was loaded.

        Args:
            epoch: Its number, counted from 0.
        """
        if arguments.whole("epoch", epoch) != self.epoch:
            self._start(self._timeline.at_epoch(int(epoch)))

    def skip(self, batches: int) -> None:
        """Pass over batches without reading them, before a pass or within one. Call it on every rank.

        It counts from the last batch delivered, and goes on into the next epoch if this one has fewer left.

        Args:
            batches: How many to pass over.
        """
        left, running = arguments.whole("batches", batches), self._pass
        if left and running is not None:
            running.has_skipped = True
        while left:
            steps, seat = self._schedule(), self._seat()
            # Without equal steps, all ranks count by the first, which has the most.
            longest = len(steps if self._setup.equal_steps else self._timeline.pass_for(seat._replace(rank=0)))
            taken = min(self._taken + left, longest)
            left -= taken - self._taken
            running = running if taken < len(steps) else None
            self._start(self._timeline.after(seat, steps, min(taken, len(steps))))
            self._pass = running

    def consumed(self) -> Consumed:
        """What all ranks together have had of each source since the run began, skipped batches included.

        Returns:
            The amounts by source, such as `{"web": {"samples": 640, "tokens": 2621440.0}}`. Speech has `"seconds"`.
                Outside a Mix, the one source is None.
        """
        steps = self._schedule()
        return self._timeline.consumed(self._seat(), steps, self._taken)

    def plan(self, epoch: int | None = None, *, rank: int | None = None) -> Plan:
        """Describe a pass without running it.

        Args:
            epoch: The whole epoch to describe. By default it is the current pass, from its start.
            rank: The rank to describe. By default it is this one.

        Returns:
            A plan. It has the counts `steps`, `samples`, `repeats`, `drops` and `bytes`, and the fraction `padding`.
                Its `keys(step)` and `file_ids(step)` name the samples of a step. For a `TokenDataset`, `documents(step,
                tokenizer=None)` gives a dict for each document of a step.

        Example:
            ```python
            plan = loader.plan(3)
            print(plan.steps, plan.padding, plan.keys(0))
            ```
        """
        seat, timeline = self._seat(rank), self._timeline
        steps = timeline.pass_for(seat) if epoch is None else timeline.whole_pass(arguments.whole("epoch", epoch), seat)
        return Plan(steps, self._sources, timeline.makeup.costs, self.dataset.engine_traits.padded_costs)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was delivered, whatever the workers have read ahead.

        Returns:
            A small dict that JSON can hold. Ranks that are at the same step have the same one, so save any one rank's.
        """
        steps = self._schedule()
        return self._timeline.state(self._seat(), steps, self._taken).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Start the next pass at a saved place, on any world size, batch size or worker count.

        On the same set-up, the batches are those of an unbroken run. On another, the rest of the epoch is still seen
        exactly once. The sources of a Mix by name go on where they stood, even if the weights have changed.

        Args:
            state_dict: What `state_dict` returned.
            strict: With False, a state of other data starts its next epoch and is not refused. A Mix of a list needs
                False to go on under other weights or sources.

        Raises:
            StateError: The state is damaged, or with `strict` it was saved on other data.

        Example:
            ```python
            resumed = td.Loader(dataset, batch_size=32, shuffle=True)
            resumed.load_state_dict(loader.state_dict())
            ```
        """
        state = State.from_dict(state_dict)
        self._start(resumed_timeline(self._timeline, state, self._seat(), self._steps, strict))

    def __iter__(self) -> Iterator[Any]:
        batches = self._batches()
        _passes.add(batches)
        return batches

    def _batches(self) -> Generator[Any, None, None]:
        log = self._log = PassLog()
        log.waiting.start()
        schedule, own, this_pass = self._schedule(), self._ranks.own(), _Iteration()
        warn_once = self.dataset._progress.warn_once
        if self._ranks.find() is None:
            warn_once(ranks.unsplit_notice(ranks.GROUP_REMEDY))
        self._pass, self._taken = this_pass, 0
        warn_once(schedule.notices())
        errors = [0] * len(self._sources.sources)
        while True:  # Once, and again after each skip.
            seat, steps, this_pass.has_skipped = self._seat(), len(schedule), False
            results = self._producer.batches(schedule, self.num_workers, self.pin_memory)
            with contextlib.ExitStack() as resources:
                resources.callback(log.waiting.stop)  # For the last batch, or an error.
                resources.callback(results.close)
                for taken, (batch, report) in enumerate(results, 1):
                    warn_once(report.notices)
                    log.add(report)
                    self._sources.admit(report, errors)
                    if taken == steps:
                        break
                    if self._pass is this_pass:
                        self._taken = taken
                    log.waiting.stop()
                    yield batch
                    log.waiting.start()
                    self._ranks.require(own)
                    if this_pass.has_skipped:
                        break
            if not this_pass.has_skipped:
                break
            if self._pass is not this_pass:  # The skip went past the end.
                return
            log.waiting.start()
            schedule = self._schedule()
        # The pass ends before its last batch is handed over, since trainers that know the length never ask for more.
        if self._pass is this_pass:
            self._start(self._timeline.after(seat, schedule, steps))
        if steps:
            yield batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_producer": replace(self._producer), "_current": None, "_pass": None}

    def _anew(self, setup: Setup, steps: int | None) -> "Loader":
        """A copy that starts a new run under another set-up."""
        other = copy.copy(self)
        other._setup, other._steps = setup, steps
        other._start(new_timeline(self.dataset, self._sources, setup, steps))
        return other

    def _start(self, timeline: Timeline) -> None:
        self._timeline, self._taken = timeline, 0
        self._current: tuple[ranks.Ranks, Steps] | None = None
        self._pass = None

    def _schedule(self) -> Steps:
        own = self._ranks.own()
        if self._current is not None and self._current[0] != own:
            self._start(self._timeline)  # Steps that were taken under other ranks count for nothing.
        if self._current is None:
            self._current = own, self._timeline.pass_for(self._seat())
        return self._current[1]

    def _seat(self, rank: int | None = None) -> Seat:
        own, world_size = self._ranks.own()
        rank = own if rank is None else arguments.rank_in("rank", rank, world_size)
        if self._order_ranks and self._order_ranks % world_size:
            raise ValueError(f"order_ranks must be a multiple of the world size {world_size}, got {self._order_ranks}")
        streams = 1 if self._setup.replicate else self._order_ranks or world_size
        return Seat(replace(self._setup, streams=streams), rank, world_size)


def with_sources_apart(loader: Loader, batch_sizes: Sequence[int], order: str) -> Loader:
    """A copy of an unused Loader that batches each source of its Mix by itself, as NeMo does with buckets on disk."""
    return loader._anew(replace(loader._setup, source_batch_size=tuple(batch_sizes), source_order=order), loader._steps)


class _Iteration:
    """A pass that is being iterated."""

    has_skipped = False


class _Sampler:
    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
