"""A pass for evaluation, which scores each sample once and has the same batches on any number of ranks."""

import contextlib
import copy
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.engine import ranks
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.errors import ConfigError


class Scored(NamedTuple):
    """A batch, with each row's key and index in the dataset. A batch that only keeps ranks in step has none."""

    batch: Any
    keys: list[str]
    indices: list[int]


class ScoringPass:
    """One rank's share of the batches that a single process would make of a Loader's dataset, unshuffled.

    Every rank takes equally many steps, since a sharded model needs them all. Of 5 batches on 2 ranks, the first reads
    and scores 0 to 2. The second reads 2 to 4, and scores 3 and 4.
    """

    def __init__(self, loader: Loader, rank: int, world_size: int) -> None:
        self.dataset = loader.dataset
        self._whole = _alone(loader)
        self._require_each_sample_once()
        batches = len(self._whole)
        self._steps = ceil_div(batches, world_size)
        self._first_scored = rank * self._steps
        self._first_read = min(self._first_scored, batches - self._steps)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Scored]:
        loader = copy.copy(self._whole)
        plan, schedule = loader.plan(), loader._schedule()
        loader.skip(self._first_read)
        with contextlib.closing(cast(Generator[Any, None, None], iter(loader))) as batches:
            for step in range(self._first_read, self._first_read + self._steps):
                batch, keys, indices = next(batches), [], []
                if step >= self._first_scored:
                    for key, draw in zip(plan.keys(step), schedule[step][1].tolist(), strict=True):
                        if draw not in loader._log.lost:
                            keys.append(key)
                            indices.append(draw % loader._sources.rows)
                yield Scored(batch, keys, indices)

    def _require_each_sample_once(self) -> None:
        schedule, rows = self._whole._schedule(), self._whole._sources.rows
        draws = np.concatenate([schedule[step][1] for step in range(len(schedule))])
        distinct = len(np.unique(draws % rows))
        if not len(draws) == distinct == rows:
            raise ConfigError(
                f"Evaluation scores each sample once, but an epoch of this {type(self.dataset).__name__} makes "
                f"{len(draws):,} draws of {distinct:,} of its {rows:,} samples. Evaluate a dict of datasets, or a Mix "
                "without weights, and do not resample."
            )


def _alone(loader: Loader) -> Loader:
    """A Loader with the same caps and collation, for one whole epoch in one process."""
    other = loader._anew(replace(loader._setup, streams=1, shuffle=False, drop_last=False, costliest_first=False), None)
    other._ranks, other._order_ranks = ranks.RankFinder(ranks.Ranks(0, 1)), None
    other._producer.persistent = False
    return other
