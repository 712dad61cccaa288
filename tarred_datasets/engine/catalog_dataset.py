"""The contract of a kind of batch: a dataset over the rows of one catalog."""

import difflib
import hashlib
import operator
import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self, TypedDict, Unpack

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.engine.collation.padding import Allocate
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.costs import ShardCost
from tarred_datasets.engine.dataset import COLUMN_DIGITS, Dataset, digest_of
from tarred_datasets.engine.reading.sources import Source, Sources
from tarred_datasets.engine.rows import Rows
from tarred_datasets.engine.tags import IN_STATE
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.laps import UNSHUFFLED
from tarred_datasets.plan.order import Shards
from tarred_datasets.plan.sampling import Sampled, sample
from tarred_datasets.plan.state import Identity
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike

_ALIKE = 0.8  # One wrong letter in five.


class Options(TypedDict, total=False):
    """The keyword arguments that every dataset takes."""

    seed: int
    on_error: Literal["raise", "skip"]
    max_errors: int | None
    verify_checksums: bool
    cache_dir: PathLike | None
    cache_size: int | str | None
    storage_options: Mapping[str, Any] | None
    transform: Callable[[Any, Context], Any] | None


class CatalogDataset(Dataset):
    rows: Rows

    state_columns: Collection[str] | None = None
    """The columns that make the samples, so that a state notices when they change. None stands for all."""

    def __init__(
        self, shuffle_n: int, shard_strategy: str, global_rank: int, world_size: int, **options: Unpack[Options]
    ) -> None:
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {unknown[0]!r}")
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, options.get("seed", 0))
        self.on_error = arguments.one_of("on_error", options.get("on_error", "raise"), ("raise", "skip"))
        most = options.get("max_errors")
        self.max_errors = None if most is None else arguments.whole("max_errors", most)
        self.verify_checksums = options.get("verify_checksums", True)
        if not isinstance(self.verify_checksums, bool):
            raise ValueError(f"verify_checksums must be True or False, got {self.verify_checksums!r}")
        self.transform = options.get("transform")
        if self.transform is not None and not callable(self.transform):
            raise ValueError(f"transform must be a function of a sample and its context, got {self.transform!r}")
        self._epoch_size: int | None = None
        self._chosen: Ints | None = None
        self._filtered: dict[str, int] = {}

    @abstractmethod
    def cost(self, name: str) -> Floats:
        """One number for each of `rows`, under one of the names of `Cost`."""

    @abstractmethod
    def load(self, row: int, member: Member, context: Context) -> Any:
        """Make a sample from a row's bytes. A subclass writes it, and it runs in the workers.

        Args:
            row: The row's number in `self.rows`.
            member: The row's member named `audio`, or else its first. It has `name`, `size` and `read(start=0,
                size=None)`, and prints as its place.
            context: What a transform is given too, with the row's `line` and all of its `members`.

        Raises:
            DecodeError: Raise it for bad data, so that the sample can be skipped.
        """

    def finish(self, sample: Any) -> Any:
        """Turn what `load` returned into the sample that users and transforms see. By default it is unchanged.

        Override it only if `load` leaves some work for `collate`, which must then take both forms.

        Args:
            sample: What `load` returned.
        """
        return sample

    @abstractmethod
    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        """Make a batch of samples. A subclass writes it, and it runs in the workers.

        Args:
            samples: The samples, as `load`, `finish` or a transform returned them.
            allocate: `allocate(shape, dtype)` is like `numpy.empty`, but its memory reaches the trainer without a copy.
                `td.pad` takes it.
        """

    def __len__(self) -> int:
        """The samples of all ranks together, as in NeMo."""
        return self._population().size if self._is_sampled else self._size

    def __getitem__(self, index: int) -> Any:
        """Sample `index` of the unshuffled dataset, whatever the rank. A bad one raises, whatever `on_error`."""
        if not -self._size <= operator.index(index) < self._size:
            raise IndexError(f"index must be within the {self._size} samples, got {index}")
        return self._read_one(self._sources(), operator.index(index) % self._size)

    def get(self, file_id: str) -> Any:
        """Read one sample by name. A bad sample raises, whatever `on_error` is.

        Args:
            file_id: A sample's key, or a file ID: a base name without its last extension. If several lines share the
                file ID `talk`, their keys are `talk#0`, `talk#1` and so on, and `talk` gives the first.

        Raises:
            KeyError: No kept sample has that key or file ID.
        """
        name, lap = self._split_key(str(file_id))
        if (index := self._sources().find(name)) is None:
            raise KeyError(f"No kept sample has the key or file ID {file_id!r}: a base name without its last extension")
        return self[index] if lap == UNSHUFFLED else self._read_one(self._sources(), index, lap)

    def select(self, which: Iterable[int] | Iterable[bool] | Callable[[Mapping[str, Any]], object]) -> Self:
        """A dataset of some of these samples. No data is copied, and this dataset stays as it is.

        Args:
            which: Indices, whose order is kept; a boolean mask; or a function that says of each manifest line whether
                to keep it.

        Example:
            ```python
            short = dataset.select(lambda line: line["duration"] < 2)
            ```
        """
        if callable(which):
            which = np.fromiter((bool(which(line)) for line in self._records()), bool, self._size)
        indices = np.asarray(which if hasattr(which, "__array__") else list(which))
        if indices.dtype == bool and indices.shape == (self._size,):
            indices = np.flatnonzero(indices)
        if not indices.size:
            raise ValueError(f"The selection holds none of the {self._size} samples")
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise ValueError(
                f"Select by indices, a mask of {self._size} or a function, got {indices.dtype} {indices.shape}"
            )
        if len(outside := indices[(indices < -self._size) | (indices >= self._size)]):
            raise IndexError(f"Indices must be within the {self._size} samples, got {outside[0]}")
        subset, indices = self._copy(), indices.astype(np.int64) % self._size
        subset._chosen = indices if self._chosen is None else self._chosen[indices]
        # Rows that were formed anew would bring in what was left out.
        subset.engine_traits = replace(self.engine_traits, refit_length=None)
        return subset

    def resampled(self, epoch_size: int | None = None) -> Self:
        """This dataset with its shards drawn at random, with replacement, as in WebDataset.

        An epoch may then repeat some samples and miss others. Iterated directly, the result never ends. It cannot go
        into a `Mix`.

        Args:
            epoch_size: The samples of a Loader's epoch, over all ranks. By default it is the dataset's length.
        """
        endless = self._copy()
        endless._epoch_size = len(self) if epoch_size is None else arguments.whole("epoch_size", epoch_size, 1)
        endless.engine_traits = replace(self.engine_traits, endless=True, refit_length=None)
        return endless

    @property
    def _size(self) -> int:
        """The samples that there are, whether or not an epoch takes each once."""
        return len(self.rows if self._chosen is None else self._chosen)

    @property
    def _is_sampled(self) -> bool:
        return bool(self._epoch_size or self.rows.picks)

    def _records(self) -> Iterator[Mapping[str, Any]]:
        return map(self.rows.tagged_line, range(self._size) if self._chosen is None else self._chosen.tolist())

    def _sources(self) -> Sources:
        if not isinstance(rows := getattr(self, "rows", None), Rows):
            raise ConfigError(
                f"{type(self).__name__} must set self.rows to what self.rows_of or self.index returns, got {rows!r}."
            )
        rows.verify_checksums = self.verify_checksums
        skip = self.on_error == "skip"
        return Sources([Source(self, self._chosen, skip, self.max_errors, self.transform, self._filtered)])

    def _shards(self) -> Shards:
        return Shards(self.rows.shard_bounds).subset(self._chosen)

    def _population(self) -> Shards | Sampled:
        if not self._is_sampled:
            return self._shards()
        picks = self.rows.picks or [(0, len(self.rows), 1.0, True)]
        return sample(self.rows.shard_bounds, self._shards(), picks, self._epoch_size, self.seed)

    def _cost_by_shard(self, name: str) -> ShardCost | None:
        """`cost(name)` shard by shard, for all of `rows`. None where only the whole column can be had."""
        return None

    def _summary_identity(self) -> Identity:
        """What a state records of large data. It tells apart what `_state_identity` does, from summaries."""
        if self._chosen is not None or (found := self.rows.shard_digests()) is None:
            return self._state_identity()
        rows, columns = found
        columns = {**columns, **{name: digest_of(tag) for name, tag in self._tag_columns().items()}}
        names = [name for name in self._further_columns() if name in columns and self._depends_on(name)]
        return Identity(digest_of(self._described(rows)), {name: columns[name][:COLUMN_DIGITS] for name in names})

    def _describe(self) -> object:
        return self._described(self.rows.digest(self._chosen))

    def _described(self, digest: str) -> object:
        shards = self._shards()
        by_shard = None if shards.by_shard is None else hashlib.sha256(shards.by_shard.astype("<i8").data).hexdigest()
        sampling = [self._epoch_size, self.rows.picks, self.seed] if self._is_sampled else []
        described = [digest, np.unique(shards.bounds).tolist(), by_shard, *sampling]
        for fact in self.engine_traits.identity:
            described = [described, fact]
        return described

    def _further_columns(self) -> list[str]:
        present = self.rows.column_names
        for name in self._declared_columns() - {*present, *self.rows.digested, *self._tag_names()}:
            # A column that is simply absent may be an optional one, such as `offset`.
            if close := difflib.get_close_matches(name, present, n=1, cutoff=_ALIKE):
                warnings.warn(f"No line has the {name!r} of state_columns. Did you mean {close[0]!r}?", stacklevel=1)
        return sorted({*present, *self._tag_columns()}.difference(self.rows.digested))

    def _tag_names(self) -> set[str]:
        return {*tags.values, *tags.read} if (tags := self.rows.tags) else set()

    def _tag_columns(self) -> dict[str, str]:
        """Each tag as text, since YAML has values that JSON has not."""
        values = self.rows.tags.values if self.rows.tags else {}
        return {f"{IN_STATE}{name}": repr(values.get(name)) for name in self._tag_names()}

    def _declared_columns(self) -> set[str]:
        return {self.state_columns} if isinstance(self.state_columns, str) else set(self.state_columns or ())

    def _depends_on(self, column: str) -> bool:
        if self.rows.tags and column.startswith(IN_STATE):
            name = column.removeprefix(IN_STATE)
            return self.transform is not None or name in self.rows.tags.read or name in self._declared_columns()
        if column in self.engine_traits.columns or column in self._declared_columns():
            return True
        return self.state_columns is None and self.engine_traits.reads_any_column and not column.startswith("_")

    def _describe_column(self, name: str) -> object:
        return self._tag_columns().get(name) or self.rows.column_digest(name, self._chosen)
