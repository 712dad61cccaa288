"""Pairs of stored arrays, such as embeddings and their targets."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

import numpy as np
import pyarrow as pa
import torch

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.webdataset import SampleRows
from tarred_datasets.datasets.base import TarredDataset
from tarred_datasets.datasets.samples import choose
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.collation.padding import IGNORED, Allocate, columns, pad
from tarred_datasets.engine.collation.tuples import further_fields
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats.npy import read_array, read_header
from tarred_datasets.formats.shard_lists import ShardList, find_shards
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import Paths

_SURVEYED = 16  # Samples whose headers are read at the start. It would be odd for so many to have one step of time.


class TarredArrayDataset(TarredDataset):
    """Pairs of NumPy arrays, such as embeddings and their targets, from tars in WebDataset's layout.

    A sample is the input, its length, the target and its length, where a length is the size of the first axis. A batch
    has the same four fields, and pads inputs with 0 and targets with -100. Inputs keep their dtype. Targets become
    int64 unless they are floats or complex. `batch_tokens` counts the longer array of each pair.

    A leading axis of size one is dropped, so `[1, T, D]` becomes `[T, D]`. It is kept if other samples show it to be
    time, as for `[1, D]` among `[T, D]`.

    Args:
        shards: The tars, as a folder, path, URL or pattern, or a list of those.
        input: The extension of the inputs: with "input.npy", the input of the sample `X` is `X.input.npy`.
        output: The extension of the targets.
        **options: These, `shuffle_n`, `shard_strategy`, `global_rank` and `world_size` are described on
            `td.TarredDataset`.

    Example:
        ```python
        dataset = td.TarredArrayDataset("data/embeddings")
        for inputs, input_lengths, targets, target_lengths in td.Loader(dataset, batch_tokens=8000, shuffle=True):
            ...
        ```
    """

    rows: SampleRows

    def __init__(
        self,
        shards: Paths,
        *,
        input: str = "input.npy",
        output: str = "output.npy",
        shuffle_n: int = 0,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        self._extensions = input.lower(), output.lower()
        self.rows = SampleRows(find_shards(shards, self._storage), self._storage, self._strict)
        self._axes = self._count_axes()

    @classmethod
    def from_folder(
        cls, folder: Paths, prefixes: Sequence[str] = ("train", "val", "test"), **options: Any
    ) -> list[Self]:
        """Split the shards of a folder into datasets by how their names start.

        Args:
            folder: The folder of the tars.
            prefixes: The start of the names for each dataset. No shard may match two, and one that matches none is left
                out.
            **options: Arguments for each dataset. Only the first dataset takes `shuffle_n`.

        Returns:
            A dataset for each prefix, in their order.

        Raises:
            ShardError: If no shard starts with one of the prefixes.

        Example:
            ```python
            train, valid, test = td.TarredArrayDataset.from_folder("data/embeddings", shuffle_n=1000)
            ```
        """
        shards = find_shards(folder, Storage.of(options)).shards
        parts = [
            [shard for shard in shards if urls.base_name(shard.location).startswith(prefix)] for prefix in prefixes
        ]
        if not all(parts):
            prefix = prefixes[parts.index([])]
            raise ShardError(f"No shard of {urls.shown(folder)} starts with {prefix!r}. Give prefixes that do.")
        if sum(map(len, parts)) > len({shard for part in parts for shard in part}):
            raise ValueError(f"prefixes must not overlap, got {prefixes!r}")
        return cls._each(parts, options)

    @classmethod
    def k_fold(cls, shards: Paths, folds: int, fold: int, **options: Any) -> list[Self]:
        """Split shards into a training, a validation and a test set, for one fold of a cross-validation.

        The shards are cut, in order, into `folds` groups. Group `fold` is the test set, the next one is the validation
        set, and the rest are for training. With 10 shards and 5 folds, fold 4 tests on shards 8 and 9, validates on 0
        and 1, and trains on 2 to 7.

        Args:
            shards: The tars, as a folder, path, URL or pattern, or a list of those.
            folds: The number of groups, from 3 up to the number of shards.
            fold: Which group is the test set, counted from 0.
            **options: Arguments for each dataset. Only the first dataset takes `shuffle_n`.

        Returns:
            The training, validation and test sets, in that order.

        Example:
            ```python
            train, valid, test = td.TarredArrayDataset.k_fold("data/embeddings", folds=5, fold=4)
            ```
        """
        found, folds = find_shards(shards, Storage.of(options)).shards, arguments.whole("folds", folds, 3)
        if len(found) < folds or arguments.whole("fold", fold) >= folds:
            raise ValueError(f"folds must be at most the {len(found)} shards and above fold, got {folds} and {fold}")
        runs = [found[len(found) * n // folds : len(found) * (n + 1) // folds] for n in range(folds)]
        held_out = runs[(fold + 1) % folds], runs[fold]
        return cls._each([[shard for run in runs if run not in held_out for shard in run], *held_out], options)

    @classmethod
    def _each(cls, parts: Sequence[list[File]], options: dict[str, Any]) -> list[Self]:
        held_out: dict[str, Any] = options | {"shuffle_n": 0}
        lists: list[Any] = [ShardList(part, []) for part in parts]
        return [cls(lists[0], **options), *(cls(own, **held_out) for own in lists[1:])]

    def cost(self, name: str) -> Floats:
        if name not in ("tokens", "length"):
            return super().cost(name)
        return np.asarray(self.rows.derive("lengths", self._extensions, self._measure).table["length"], float)

    def load(self, row: int, member: Member, context: Context) -> tuple[Any, ...]:
        arrays = map(read_array, self._pair(row, context.members))
        inputs, targets = (
            own.reshape(_squeezed(own.shape, axes)) for own, axes in zip(arrays, self._axes, strict=True)
        )
        return inputs, None, targets if targets.dtype.kind in "fc" else targets.astype(np.int64), None

    def finish(self, sample: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
        inputs, targets = torch.from_numpy(sample[0]), torch.from_numpy(sample[2])
        return inputs, torch.tensor(len(inputs)), targets, torch.tensor(len(targets))

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> tuple[torch.Tensor, ...]:
        inputs, _, targets, _, *further = columns(samples, 4)
        return *_padded(inputs, 0, allocate), *_padded(targets, IGNORED, allocate), *further_fields(further)

    def _pair(self, row: int, members: Mapping[str, Member]) -> list[Member]:
        return [members[choose(members, [extension], self.rows, row)] for extension in self._extensions]

    def _shapes(self, rows: Iterable[int]) -> Iterator[tuple[int, list[tuple[int, ...]]]]:
        with OpenFiles() as files:
            for row in rows:
                # A fault is raised or skipped when the row is read.
                with contextlib.suppress(DecodeError, ChecksumMismatch):
                    yield row, [read_header(own).shape for own in self._pair(row, self.rows.members(row, files))]
                files.confirm()

    def _count_axes(self) -> list[int]:
        """The axes of an input and of a target. Only other samples can tell one step of time from a spare axis."""
        pairs = [pair for _, pair in self._shapes(range(0, len(self.rows), ceil_div(len(self.rows), _SURVEYED)))]
        sides = ([pair[side] for pair in pairs] for side in range(2))
        return [max([1, *(len(shape) - (shape[:1] == (1,)) for shape in shapes)]) for shapes in sides]

    def _measure(self) -> pa.Table:
        lengths = np.ones(len(self.rows))
        for row, pair in self._shapes(range(len(self.rows))):
            lengths[row] = max(_squeezed(shape, axes)[0] for shape, axes in zip(pair, self._axes, strict=True))
        return pa.table({"length": lengths})


def _squeezed(shape: tuple[int, ...], axes: int) -> tuple[int, ...]:
    return shape[1:] if len(shape) > axes and shape[0] == 1 else shape or (1,)


def _padded(items: Sequence[Any], value: int, allocate: Allocate) -> tuple[torch.Tensor, torch.Tensor]:
    arrays: list[Array] = [np.asarray(item) for item in items]
    return pad(arrays, np.result_type(*{array.dtype for array in arrays}), allocate, value)
