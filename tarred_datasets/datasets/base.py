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
    """A kind of batch, over any format. A subclass sets `rows`, and gives `load` and `collate`.

    It may list in `state_columns` the columns that make its samples. A stored state is then refused once one of those
    has changed; by default, once any has.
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
        self._storage = (Storage if self.verify_checksums else UncheckedStorage).of(options)

    def rows_of(self, data: Data, manifest: Paths | None = None) -> Rows:
        """Rows for `self.rows`: those of a catalog, or of a folder or patterns in any layout that can be told."""
        return find_rows(data, manifest, self._storage, self.on_error == "raise")

    def index(self, tar_filepaths: Paths, suffixes: str | Iterable[str]) -> MemberRows:
        """Rows for `self.rows`: one for each member of the tars whose name has one of the suffixes."""
        endings = tuple(suffix.lower() for suffix in ([suffixes] if isinstance(suffixes, str) else suffixes))
        shards = find_shards(tar_filepaths, self._storage)
        return MemberRows(Members(shards, endings, self._storage, strict=self.on_error == "raise"))

    def cost(self, name: str) -> Floats:
        """Each row's "duration" or "tokens", for caps; its "length", for bucketing; or its "seconds", for mixing.

        By default it is the column of numbers with that name, and for the last two, `duration`.
        """
        if (column := self._cost_column(name)) is None:
            raise ValueError(f"The samples of {type(self).__name__} have no {name!r} to cap, bucket or mix by")
        return np.asarray(self.rows.column(column).to_numpy(zero_copy_only=False), float)

    def _cost_by_shard(self, name: str) -> ShardCost | None:
        return self._column_by_shard(name) if self._has_cost(TarredDataset.cost) else None

    def _column_by_shard(self, name: str) -> ShardCost | None:
        if (column := self._cost_column(name)) is None:
            return None
        histogram = self.rows.histogram(column)
        return None if histogram is None else ShardCost(histogram, partial(self.rows.numbers_of, column))

    def _has_cost(self, cost: Callable[..., Floats]) -> bool:
        """Whether no subclass or assignment has replaced that method."""
        return getattr(self.cost, "__func__", None) is cost

    def _cost_column(self, name: str) -> str | None:
        for column in [name, Cost.DURATION.value] if name in (Cost.LENGTH, Cost.SECONDS) else [name]:
            if column in self.rows.column_names:
                kind = self.rows.schema.field(str(column)).type
                if pa.types.is_integer(kind) or pa.types.is_floating(kind):
                    return str(column)
        return None
