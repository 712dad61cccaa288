"""What every dataset does, a single one or a Mix: direct iteration, collation, and telling its samples from others."""

import contextlib
import copy
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.utils.data import IterableDataset

from tarred_datasets import arguments
from tarred_datasets.engine import ranks
from tarred_datasets.engine.collation.batching import Collation
from tarred_datasets.engine.direct import accelerate
from tarred_datasets.engine.direct.epochs import Progress
from tarred_datasets.engine.direct.iteration import Pass, endless
from tarred_datasets.engine.reading.reader import Reader, Task, stray_stop
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.engine.reading.stats import Report, Stats
from tarred_datasets.engine.traits import Traits
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.laps import UNSHUFFLED, Lap, split_key
from tarred_datasets.plan.order import Population
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.state import Identity
from tarred_datasets.plan.versions import newest_planner

CollateFn = Callable[..., Any]

COLUMN_DIGITS = 12  # 48 bits make a chance match negligible, and keep a state with many columns small.


class Dataset(IterableDataset[Any], ABC):
    """Anything that a Loader can plan and read."""

    def __init__(self, shuffle_n: int, shard_strategy: str, global_rank: int, world_size: int, seed: int) -> None:
        self.shuffle_n = arguments.whole("shuffle_n", shuffle_n or 0)
        self.shard_strategy = arguments.one_of("shard_strategy", shard_strategy, ("scatter", "replicate"))
        self.world_size = arguments.whole("world_size", world_size)
        self.global_rank = arguments.rank_in("global_rank", global_rank, world_size) if world_size > 1 else 0
        self.seed = arguments.whole("seed", seed, None)
        self.engine_traits = Traits()
        self._progress = Progress()
        self._split_by_trainer = False
        self._column_digests: dict[str, str] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _sources(self) -> Sources: ...

    @abstractmethod
    def _population(self) -> Population: ...

    @abstractmethod
    def _describe(self) -> object:
        """JSON that tells these samples, and their arrangement in shards, from any others."""

    @abstractmethod
    def _further_columns(self) -> list[str]:
        """The columns of the data that `_describe` leaves out."""

    @abstractmethod
    def _depends_on(self, column: str) -> bool: ...

    @abstractmethod
    def _describe_column(self, name: str) -> object:
        """JSON that tells the values of such a column from any others."""

    def __iter__(self) -> Iterator[Any]:
        if not self.world_size and not self._split_by_trainer:
            remedy = "Give the dataset global_rank and world_size, or use td.Loader."
            self._progress.warn_once(ranks.unsplit_notice(remedy))
        sources, world, replicate = self._sources(), max(self.world_size, 1), self.shard_strategy == "replicate"
        setup = Setup(1 if replicate else world, replicate, self.seed, self.shuffle_n > 0, self.shuffle_n, batch_size=1)
        planner = newest_planner()(self._population(), sources.cost, setup)
        if self.engine_traits.endless:
            return endless(sources, planner, self._progress, self.global_rank, self.engine_traits.split_among_workers)
        return Pass(
            sources, planner, self._progress, self.global_rank, world, self._state_identity, self._difference_from
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next direct pass. Without this, each full pass is followed by the next epoch.

        It is for iterating the dataset itself or in a plain `DataLoader`. A `Loader` has its own `set_epoch`.

        Args:
            epoch: Its number, counted from 0.
        """
        # Accelerate calls this at the start of each pass, which is our only chance to object before samples are lost.
        self._split_by_trainer = accelerate.is_being_split(self)
        if self.world_size > 1 and self.shard_strategy == "scatter" and self._split_by_trainer:
            raise ConfigError(
                "Accelerate's prepare() would split this dataset again, though it is already split over "
                f"{self.world_size} ranks. Use td.Loader, which prepare() leaves alone, or leave this unprepared."
            )
        self._progress.set_epoch(arguments.whole("epoch", epoch))

    @property
    def stats(self) -> Stats:
        """The lines that were filtered, and what the latest direct pass on this rank skipped.

        It has the fields of `Loader.stats`, but `skipped` names only the first 200 samples, and `waited` is 0.
        """
        return self._progress.stats(self._sources().filtered())

    def collate_fn(self, batch: Sequence[Any]) -> Any:
        """Make the batch that a `Loader` would make of these samples. Give it to a plain `DataLoader`.

        Args:
            batch: A list of this dataset's samples.
        """
        try:
            return self._collate_fn(batch)
        except StopIteration as error:
            raise stray_stop("collating a batch") from error

    def _collate_fn(self, batch: Sequence[Any]) -> Any:
        """NeMo's name, which subclasses of its datasets override."""
        try:
            return self._sources().collate(batch, np.empty, Collation(self._inherited_collate_fn()))
        except StopIteration as error:
            raise stray_stop("collating a batch") from error

    def _chosen_collate_fn(self, given: CollateFn | None = None) -> CollateFn | None:
        """What a Loader collates with. None stands for `collate`, which takes unfinished samples and is faster."""
        function = given or self.collate_fn
        return self._inherited_collate_fn() if self._is_built_in(function) else function

    def _inherited_collate_fn(self) -> CollateFn | None:
        """The `collate_fn` that a Mix takes over from its datasets."""
        return None

    def _is_built_in(self, function: CollateFn) -> bool:
        """Whether `function` is this dataset's `collate_fn`, unchanged by any subclass or assignment."""
        own = getattr(function, "__self__", None) is self
        entry = getattr(function, "__func__", None) in (Dataset.collate_fn, Dataset._collate_fn)
        return own and entry and getattr(self._collate_fn, "__func__", None) is Dataset._collate_fn

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._progress, other._column_digests = Progress(), {}
        vars(other).pop("_digest", None)
        return other

    def _at_length(self, length: int) -> Self:
        """The same data in rows of another length, as far as it refits them. A subclass arranges this copy."""
        return self if self.engine_traits.refit_length is None else self._copy()

    def _split_key(self, key: str) -> tuple[str, Lap]:
        return (key, UNSHUFFLED) if self.engine_traits.refit_length is None else split_key(key)

    def _read_one(self, sources: Sources, draw: int, lap: Lap = UNSHUFFLED) -> Any:
        """A bad sample raises, whatever `on_error`."""
        report = Report()
        with contextlib.closing(Reader(sources)) as reader:
            sample = reader.sample(draw, Task([draw], self.seed, self._progress.epoch, 0, 0, {draw: lap}), report)
        self._progress.warn_once(report.notices)
        return sample

    def _state_identity(self) -> Identity:
        """What a state records of the data."""
        names = list(filter(self._depends_on, self._further_columns()))
        for name in names:
            if name not in self._column_digests:
                self._column_digests[name] = digest_of(self._describe_column(name))[:COLUMN_DIGITS]
        return Identity(self._digest, {name: self._column_digests[name] for name in names})

    def _difference_from(self, stored: Identity, now: Identity | None = None) -> str | None:
        """What was otherwise when a state was saved. A column that is new, or no longer used, says nothing."""
        now = now or self._state_identity()
        if stored.rows != now.rows:
            return f"other samples (their digest is {stored.rows}, and this dataset's {now.rows})"
        used = filter(self._depends_on, stored.columns)
        if changed := [name for name in used if now.columns.get(name) != stored.columns[name]]:
            return f"other values under {' and '.join(map(repr, changed))}"
        return None

    @cached_property
    def _digest(self) -> str:
        return digest_of(self._describe())


def digest_of(described: object) -> str:
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:32]
