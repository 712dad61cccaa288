"""The base of every kind of dataset, ours and users' own."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Unpack

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.members import MemberRows, Members
from tarred_datasets.catalogs.opening import Data, find_rows
from tarred_datasets.engine.catalog_dataset import CatalogDataset, Options
from tarred_datasets.engine.costs import Cost, ShardCost
from tarred_datasets.engine.rows import Rows
from tarred_datasets.formats.shard_lists import find_shards
from tarred_datasets.formats.tar_index import UncheckedStorage
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import Paths


class TarredDataset(CatalogDataset):
    """The base of every dataset, with the options that they all share. Subclass it for your own kind of batch.

    Give a dataset to a `Loader` to train on it. `dataset[i]` and `dataset.get(key)` read one sample, and `len(dataset)`
    counts the samples of all ranks together. A dataset is also an `IterableDataset` of torch.

    A subclass sets `self.rows` to what `rows_of` or `index` returns, and writes `load` and `collate`. Sharding, equal
    steps, mixing, error handling and resuming then work as for the built-in datasets. It may list in `state_columns`
    the columns that make its samples. A stored state is then refused only once one of those has changed, and by default
    once any column has.

    Args:
        shuffle_n: Above 0, shuffle the shards, and the samples within a window of 8 to 128 shards. A large value widens
            the window.
        shard_strategy: `"scatter"` shares the samples among the ranks. `"replicate"` gives every rank all of them, in
            an order of its own.
        global_rank: This process's rank. It is needed only without a `Loader`, which finds the ranks by itself.
        world_size: The number of ranks, or 0 to leave that to the `Loader`.
        **options: The keyword arguments below. Every dataset takes them.

    Keyword Args:
        seed (int): The seed of the orders and of the random draws, 0 by default. Use the same on all ranks.
        on_error (str): `"raise"`, the default, or `"skip"`, which leaves a sample that fails out of its batch, logs it
            and counts it in `stats`.
        max_errors (int | None): The most samples to skip on each rank in an epoch before raising. By default there is
            no limit.
        transform (Callable | None): `transform(sample, context)` runs on each sample in the workers. It returns a
            sample, or a list of several views of it. The context has the manifest `line`, the sample's `key`, its
            `source` in a Mix, its undecoded `members`, the `epoch`, the `step`, and `rng`, a NumPy generator for this
            use of this sample.
        verify_checksums (bool): Whether to check what is read against stored checksums, where there are any. It is True
            by default.
        cache_dir (str | PathLike | None): The folder for parsed manifests, indexes, and remote or compressed shards. By
            default it is `TARRED_CACHE_DIR`, or else the user's cache folder. Put it on a local disk.
        cache_size (int | str | None): The most that cached shards may take, in bytes or as in `"20GB"`. By default it
            is `TARRED_CACHE_SIZE`, or else 100 GB or half of the free disk, whichever is less. Shards in use may exceed
            it.
        storage_options (Mapping | None): The settings for servers: `timeout` (60 seconds), `retries` (7) and HTTP
            `headers`. Any others go to fsspec, such as `key`, `secret` and `endpoint_url` for S3.

    Example:
        ```python
        class ByteDataset(td.TarredDataset):
            def __init__(self, data, **options):
                super().__init__(**options)
                self.rows = self.rows_of(data)

            def load(self, row, member, context):
                return np.frombuffer(member.read(), np.uint8).copy()

            def collate(self, samples, allocate):
                return td.pad(samples, np.uint8, allocate)


        data, lengths = next(iter(td.Loader(ByteDataset("data/train", on_error="skip"), batch_size=4)))
        ```
    """

    def __init__(
        self,
        shuffle_n: int = 0,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        self._strict = self.on_error == "raise"
        self._storage = (Storage if self.verify_checksums else UncheckedStorage).of(options)

    def rows_of(self, data: Data, manifest: Paths | None = None) -> Rows:
        """Rows for `self.rows`: one for each line of a catalog, or for each kept line of speech in any layout.

        Tars with neither a manifest nor transcripts are read in WebDataset's layout.

        Args:
            data: A `Catalog`, or a folder, paths or patterns.
            manifest: The manifests, if they do not lie beside the data.

        Returns:
            The rows. `rows.line(row)` is one row's line, and `rows.column(name)` is one field of all rows as an Arrow
                array.
        """
        return find_rows(data, manifest, self._storage, self._strict)

    def index(self, tar_filepaths: Paths, suffixes: str | Iterable[str]) -> MemberRows:
        """Rows for `self.rows`: one for each member of the tars with a given suffix, whatever any manifest says.

        Args:
            tar_filepaths: A folder, paths or patterns of tars.
            suffixes: One suffix, such as `".npy"`, or several. Case does not matter.

        Returns:
            The rows. `rows.sizes` has the size of each member in bytes, and `rows.key(row)` is its name.
        """
        endings = tuple(suffix.lower() for suffix in ([suffixes] if isinstance(suffixes, str) else suffixes))
        shards = find_shards(tar_filepaths, self._storage)
        return MemberRows(Members(shards, endings, self._storage, strict=self._strict))

    def cost(self, name: str) -> Floats:
        """One number of at least 0 for each of `self.rows`, by which batches are capped, bucketed and mixed.

        By default it is the column of numbers with that name. For `"length"` and `"seconds"`, the column `duration`
        serves if there is none.

        Args:
            name: `"duration"` for `batch_duration`, `"tokens"` for `batch_tokens`, `"length"` for bucketing under
                `batch_size` alone, or `"seconds"` for mixing by hours.
        """
        if (column := self._cost_column(name)) is None:
            raise ValueError(f"The samples of {type(self).__name__} have no {name!r} to cap, bucket or mix by")
        return np.asarray(self.rows.column(column).to_numpy(zero_copy_only=False), float)

    def _cost_by_shard(self, name: str) -> ShardCost | None:
        return self._column_by_shard(name) if still_runs(self.cost, TarredDataset.cost) else None

    def _column_by_shard(self, name: str) -> ShardCost | None:
        if (column := self._cost_column(name)) is None:
            return None
        histogram = self.rows.histogram(column)
        return None if histogram is None else ShardCost(histogram, partial(self.rows.numbers_of, column))

    def _cost_column(self, name: str) -> str | None:
        for column in [name, Cost.DURATION.value] if name in (Cost.LENGTH, Cost.SECONDS) else [name]:
            if column in self.rows.column_names:
                kind = self.rows.schema.field(str(column)).type
                if pa.types.is_integer(kind) or pa.types.is_floating(kind):
                    return str(column)
        return None


def still_runs(method: object, ours: Callable[..., object]) -> bool:
    """Whether no subclass or assignment has replaced a bound method, so that a faster way may stand in for it."""
    return getattr(method, "__func__", None) is ours
