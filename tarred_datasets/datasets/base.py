"""What every dataset does, given a plugin's rows, `load` and `collate`."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from torch.utils.data import IterableDataset

from tarred_datasets import arguments
from tarred_datasets.datasets.iteration import Pass
from tarred_datasets.datasets.progress import Progress
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.order import Population, Shards
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.setup import Setup
from tarred_datasets.reader.arrays import Allocate
from tarred_datasets.reader.protocol import Context, Rows
from tarred_datasets.reader.reader import Reader, Source, Sources, Task
from tarred_datasets.reader.stats import Report, Stats
from tarred_datasets.shards.cache import Cache
from tarred_datasets.shards.files import Member
from tarred_datasets.shards.patterns import PathLike


class Options(TypedDict, total=False):
    """The keyword arguments that every dataset takes."""

    seed: int
    on_error: Literal["raise", "skip"]
    max_errors: int | None
    cache_dir: PathLike | None


class Dataset(IterableDataset[Any], ABC):
    """Anything that a Loader can plan and read."""

    def __init__(self, shuffle_n: int, shard_strategy: str, global_rank: int, world_size: int, seed: int) -> None:
        self.shuffle_n = arguments.whole("shuffle_n", shuffle_n or 0)
        self.shard_strategy = arguments.one_of("shard_strategy", shard_strategy, ("scatter", "replicate"))
        self.world_size = arguments.whole("world_size", world_size)
        self.global_rank = arguments.rank_in("global_rank", global_rank, world_size) if world_size > 1 else 0
        self.seed = arguments.whole("seed", seed, None)
        self._progress = Progress()

    @abstractmethod
    def _sources(self) -> Sources: ...

    @abstractmethod
    def _population(self) -> Population: ...

    def __iter__(self) -> Iterator[Any]:
        sources, ranks, replicate = self._sources(), max(self.world_size, 1), self.shard_strategy == "replicate"
        setup = Setup(1 if replicate else ranks, replicate, self.seed, self.shuffle_n > 0, self.shuffle_n, batch_size=1)
        return Pass(sources, Planner(self._population(), sources.cost, setup), self._progress, self.global_rank, ranks)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each full pass is followed by the next epoch."""
        self._progress.set_epoch(arguments.whole("epoch", epoch))

    @property
    def stats(self) -> Stats:
        """The lines that were filtered, and what the latest direct pass on this rank skipped."""
        return self._progress.stats(self._sources().filtered())

    def collate_fn(self, batch: Sequence[Any]) -> Any:
        """Make a batch of samples, for a plain `DataLoader`."""
        return self._collate_fn(batch)

    def _collate_fn(self, batch: Sequence[Any]) -> Any:
        return self._sources().sources[0].plugin.collate(batch, np.empty)

    def _is_built_in(self, collate_fn: object) -> bool:
        """Whether `collate_fn` is ours, not overridden, so that a Loader may collate unfinished samples instead."""
        plain = type(self).collate_fn is Dataset.collate_fn and type(self)._collate_fn is Dataset._collate_fn
        return plain and collate_fn in (self.collate_fn, self._collate_fn)


class TarredDataset(Dataset):
    """A dataset that is its own plugin: a subclass sets `rows` and gives `cost`, `load`, `finish` and `collate`."""

    rows: Rows

    def __init__(
        self,
        shuffle_n: int = 0,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[Options],
    ) -> None:
        for name in sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, options.get("seed", 0))
        self.on_error = arguments.one_of("on_error", options.get("on_error", "raise"), ("raise", "skip"))
        most = options.get("max_errors")
        self.max_errors = None if most is None else arguments.whole("max_errors", most)
        self._cache = Cache(options.get("cache_dir"))
        self._chosen: Ints | None = None

    @abstractmethod
    def cost(self, name: str) -> Floats: ...

    @abstractmethod
    def load(self, row: int, member: Member, context: Context) -> Any: ...

    @abstractmethod
    def finish(self, sample: Any) -> Any: ...

    @abstractmethod
    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any: ...

    def __len__(self) -> int:
        """The samples of all ranks together, as in NeMo."""
        return len(self.rows if self._chosen is None else self._chosen)

    def __getitem__(self, index: int) -> Any:
        """Sample `index` of the unshuffled dataset, whatever the rank. A bad one raises, whatever `on_error`."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index must be within the {len(self)} samples, got {index}")
        reader, report, draw = Reader(self._sources()), Report(), operator.index(index) % len(self)
        try:
            sample = reader.sample(draw, Task([draw], self.seed, self._progress.epoch, 0, 0), report)
        finally:
            reader.close()
        self._progress.warn_once(report.notices)
        return sample

    def get(self, file_id: str) -> Any:
        """The sample with this file ID; the first, if several lines share it."""
        rows = self.rows.find(file_id)
        found = rows if self._chosen is None else np.flatnonzero(np.isin(self._chosen, rows)).tolist()
        if not found:
            raise KeyError(f"No kept sample has the file ID {file_id!r}: a base name without its last extension")
        return self[found[0]]

    def _sources(self) -> Sources:
        return Sources([Source(self, self._chosen, self.on_error == "skip", self.max_errors)])

    def _population(self) -> Population:
        return Shards(self.rows.shard_bounds)
