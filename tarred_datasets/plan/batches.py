"""One stream: a rank's run of draws, shuffled and sorted within windows of shards, as batches in step order."""

from dataclasses import dataclass

import numpy as np

from tarred_datasets.plan.hashing import Floats, Ints, Use, ascending, derive, permutation, uniform
from tarred_datasets.plan.limits import Limits, cut
from tarred_datasets.plan.order import spell_runs
from tarred_datasets.plan.setup import Setup

# Two jitters change who shares a batch. One scales lengths, and mixes most where many are alike; the other moves a
# row by a part of its batch, and works however far apart lengths are.
_LENGTH_JITTER = 0.008
_PLACE_JITTER, _LEAST_PLACE_JITTER = 0.15, 2.0


@dataclass(frozen=True)
class Batches:
    """Batch i is `draws[bounds[i]:bounds[i + 1]]`."""

    draws: Ints
    bounds: Ints

    @classmethod
    def of(cls, draws: Ints, sizes: Ints) -> "Batches":
        return cls(draws, np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, step: int) -> Ints:
        return self.draws[self.bounds[step] : self.bounds[step + 1]]

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def take(self, steps: Ints) -> "Batches":
        return Batches.of(self.draws[spell_runs(self.bounds[steps], self.bounds[steps + 1])], self.sizes[steps])

    def longest(self, length: Floats) -> Floats:
        return np.maximum.reduceat(length[self.draws % len(length)], self.bounds[:-1])

    def split(self, count: int) -> "Batches":
        """Halve the largest batches, the later first, until there are `count` or none can be halved."""
        batches = self
        while len(batches) < min(count, len(self.draws)):
            sizes = batches.sizes
            chosen = np.argsort(sizes, kind="stable")[::-1][: count - len(batches)]
            batches = Batches(self.draws, np.union1d(batches.bounds, batches.bounds[chosen + 1] - sizes[chosen] // 2))
        return batches


@dataclass(frozen=True)
class Batcher:
    """Turns runs into streams. With `size`, every batch holds that many; without, `limits` decide."""

    setup: Setup
    limits: Limits
    rows: int
    windows: int
    size: int | None

    def form(self, run: Ints, key: int, jitter: float) -> tuple[Batches, Ints]:
        """Return the fewest batches, window after window, and the place in the draws where each window starts."""
        unit = self.size or 1  # A window of whole batches leaves no short one behind.
        edges = np.unique(
            np.minimum(np.arange(self.windows + 1) * -(-len(run) // unit) // self.windows * unit, len(run))
        )
        draws = np.empty_like(run)
        sizes: list[Ints] = [np.empty(0, np.int64)]
        for number, (start, stop) in enumerate(zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)):
            window = draws[start:stop] = self._arrange(run[start:stop], derive(key, number), jitter)
            sizes.append(self._cut(window))
        return Batches.of(draws, np.concatenate(sizes)), edges

    def schedule(self, batches: Batches, edges: Ints, own_key: int, shared_key: int) -> Batches:
        """Interleave long and short batches, in a pattern that all streams share so that they wait little."""
        if not (self.setup.shuffle and self.setup.bucketing and len(batches)):
            return batches
        steps = len(batches)
        window = np.searchsorted(edges, batches.bounds[:-1], side="right")
        order = np.lexsort((permutation(derive(own_key, Use.BATCHES), steps), window))
        # Streams differ a little in where their windows end, so they agree on stretches of steps instead.
        stretch = np.arange(steps) * self.windows // steps
        order = order[np.lexsort((batches.longest(self.limits.length)[order], stretch))]
        return batches.take(order[np.lexsort((permutation(derive(shared_key, Use.STEPS), steps), stretch))])

    def _arrange(self, draws: Ints, key: int, jitter: float) -> Ints:
        setup, count = self.setup, len(draws)
        if setup.shuffle:
            draws = draws[permutation(derive(key, Use.WINDOW), count)]
        if setup.bucketing:
            length = self.limits.length[draws % self.rows].astype(np.float32)
            if setup.shuffle:
                length *= 1 + np.float32(jitter * _LENGTH_JITTER) * uniform(derive(key, Use.LENGTH_JITTER), count)
            draws = draws[ascending(length)[::-1]]
        if setup.bucketing and setup.shuffle and jitter:
            size = np.minimum(self.size or self.limits.limit[draws % self.rows], count).astype(np.float32)
            reach = np.maximum(size * np.float32(_PLACE_JITTER), np.float32(_LEAST_PLACE_JITTER)) * np.float32(jitter)
            moved = np.arange(count, dtype=np.float32) + reach * uniform(derive(key, Use.PLACE_JITTER), count)
            draws = draws[ascending(moved)]
        if (group := self.limits.group) is not None:
            draws = draws[np.argsort(group[draws % self.rows], kind="stable")]
        return draws

    def _cut(self, draws: Ints) -> Ints:
        if self.size:
            return np.diff(np.append(np.arange(0, len(draws), self.size), len(draws)))
        rows, group = draws % self.rows, self.limits.group
        return cut(self.limits.limit[rows], None if group is None else group[rows])
