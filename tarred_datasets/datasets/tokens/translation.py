"""Packed pairs as the batches that an encoder-decoder model of transformers takes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from tarred_datasets.catalogs.tokens.metadata import METADATA
from tarred_datasets.datasets.tokens.sentences import SequenceDataset, pair_tokens
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.collation.dicts import by_field, collate_numeric_field
from tarred_datasets.engine.collation.padding import IGNORED, Allocate, pad
from tarred_datasets.engine.context import Context
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage import urls
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike

_PADDED_COSTS = ("source", "target")


class TranslationDataset(SequenceDataset):
    """Packed sentence pairs, for an encoder-decoder model of transformers.

    A sample is a dict of `input_ids`, `attention_mask` and `labels` in int64. A batch has the same keys, and is padded
    on the right. The labels are the whole target, not shifted, and -100 on padding. `batch_tokens` bounds both padded
    sides together by counting twice the longer one. It needs no tokenizer, and shuffles by default.

    Args:
        data: A folder that `pack_translation` wrote, or its `metadata.json`. It may be local or remote.
        with_index: Add `index`, the pair's place in the files that were packed, counted from 0. Use it to put
            translations back in order. It needs a pack that has kept every pair, and `on_error="raise"`.
        shuffle_n: With 0, the dataset does not shuffle.
        **options: These, `shard_strategy`, `global_rank` and `world_size` are described on `td.TarredDataset`.

    Example:
        ```python
        for batch in td.Loader(td.TranslationDataset("data/en-fr"), batch_tokens=8000):
            loss = model(**batch).loss
        ```
    """

    _sides = ("src", "tgt")

    def __init__(
        self,
        data: PathLike,
        *,
        with_index: bool = False,
        shuffle_n: int = 1,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[Options],
    ) -> None:
        path = os.fspath(data)
        metadata = path if urls.base_name(path).lower().endswith(".json") else urls.join(path, METADATA)
        super().__init__(metadata, ("translation",), shuffle_n, shard_strategy, global_rank, world_size, **options)
        self.with_index = bool(with_index)
        if self.with_index:
            self._require_every_pair()
        self.pad_id = self._metadata.pad_id("src", None)
        self._padding = {"input_ids": self.pad_id, "attention_mask": 0, "labels": IGNORED}
        self._pads = tuple(self._padding.values())
        self._open(None, self._sides)
        batch_format = f"pairs as dicts with the padding {self.pad_id} and with_index={self.with_index}"
        self.engine_traits = replace(self.engine_traits, batch_format=batch_format, padded_costs=_PADDED_COSTS)

    def cost(self, name: str) -> Floats:
        source, target = self._lengths().T
        if name in _PADDED_COSTS:
            return np.asarray(source if name == "source" else target)
        return pair_tokens(source, target) if name in ("tokens", "length") else super().cost(name)

    def load(self, row: int, member: Member, context: Context) -> dict[str, Any]:
        source, target = (side.astype(np.int64) for side in self._read(row, member))
        sample = {"input_ids": source, "attention_mask": np.ones_like(source), "labels": target}
        return {**sample, "index": int(row)} if self.with_index else sample

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name, values in by_field(samples).items():
            if name in self._padding:
                batch[name], _ = pad(list(map(np.asarray, values)), np.int64, allocate, self._padding[name])
            else:
                batch |= collate_numeric_field(name, values, allocate, 0)
        return batch

    def _require_every_pair(self) -> None:
        if not self._strict:
            raise ValueError('with_index counts every pair, so it needs on_error="raise"')
        if left_out := self.metadata.get("filtered"):
            raise ConfigError(
                f"{self._metadata.path} lacks some pairs of its files (left out: {left_out}), so an index would name "
                "the wrong line. Pack them with keep_all=True."
            )
