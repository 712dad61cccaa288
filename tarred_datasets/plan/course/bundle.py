"""Draws that are batched together, as a small dataset of their own for the one `Planner`."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.course.corpus import Corpora
from tarred_datasets.plan.hashing import Floats, Ints


class Bundle:
    """A population whose row i is `members[i]`: the parts' draws, one part after another.

    The parts are spread evenly through its order. With `in_turn`, a shuffle keeps the pattern in which they alternate.
    """

    def __init__(self, parts: Sequence[Ints], shards: int, in_turn: bool, corpora: Corpora) -> None:
        self.members = np.concatenate(parts)
        self.rows = self.size = len(self.members)
        self.shards = shards
        self._counts = [len(part) for part in parts]
        self.source_ends = np.cumsum(self._counts) if in_turn else None
        self._corpora = corpora
        self._costs: dict[str, Floats] = {}

    @cached_property
    def order(self) -> Ints:
        delay = 0.5 if self.source_ends is None else 0.0
        times = [(np.arange(count) + delay) / max(count, 1) for count in self._counts]
        return np.argsort(np.concatenate(times), kind="stable")

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        return self.order

    def heaviest(self, seed: int | None, weights: Ints) -> None:
        return None

    def cost(self, name: str) -> Floats:
        if name not in self._costs:
            self._costs[name] = self._corpora.costs.costs_at(name, self.members % self._corpora.rows)
        return self._costs[name]

    def translated(self, batches: Batches) -> Batches:
        """Batches of this bundle's rows as batches of the sources' draws. A repeat stays marked as one."""
        repeats, own = np.divmod(batches.draws.astype(np.int64), self.rows)
        draws, all_rows = self.members[own], self._corpora.rows
        return Batches(np.where(repeats > 0, draws % all_rows + repeats * all_rows, draws), batches.bounds)
