"""What the text datasets share."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from tarred_datasets.catalogs.members import MemberRows
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.datasets.base import TarredDataset
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.collation.padding import Allocate, pad
from tarred_datasets.engine.deferred import Array
from tarred_datasets.engine.subsets import chosen_rows
from tarred_datasets.engine.traits import Traits
from tarred_datasets.errors import ConfigError
from tarred_datasets.storage.patterns import PathLike


class TextOptions(Options, total=False):
    trust_pickle: bool


class TextDataset(TarredDataset):
    rows: MemberRows

    def __init__(
        self,
        metadata_path: PathLike,
        kinds: tuple[str | None, ...],
        shuffle_n: int,
        shard_strategy: str,
        global_rank: int,
        world_size: int,
        **options: Unpack[TextOptions],
    ) -> None:
        self._trust = options.pop("trust_pickle", False)
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)  # type: ignore[misc]
        self._metadata = Metadata(metadata_path, self._storage)
        self.metadata = self._metadata.content
        if self._metadata.kind not in kinds:
            held = f"packed {self._metadata.kind} data" if self._metadata.kind else "data in NeMo's layout"
            raise ConfigError(
                f"{self._metadata.path} describes {held}, which {type(self).__name__} does not read. "
                f"Use another class, or pack the text with `tarred pack-{kinds[-1]}`."
            )

    def _traits(self, batch_format: str, sides: Sequence[str] = ("text",)) -> Traits:
        return Traits(batch_format, partial(self._metadata.encodings, sides), identity=(self.metadata.get("sha256"),))


class TupleTextDataset(TextDataset):
    """Those that follow NeMo's classes, whose items are tuples."""

    @property
    def tarpath(self) -> list[str]:
        """The tars that this rank reads when it does not shuffle."""
        ranks = max(self.world_size, 1) if self.shard_strategy == "scatter" else 1
        return self.rows.tars_of(np.array_split(chosen_rows(self), ranks)[self.global_rank % ranks])


def pad_rows(items: Sequence[Any], dtype: type, allocate: Allocate, value: int) -> torch.Tensor:
    """Sequences, or whole batches of them, as the rows of one matrix."""
    if len(items) == 1 and items[0].ndim == 2:
        batch: Array = allocate(tuple(items[0].shape), dtype)
        batch[:] = np.asarray(items[0])
        return torch.from_numpy(batch)
    return pad([row for item in items for row in (item if item.ndim == 2 else [item])], dtype, allocate, value)[0]
