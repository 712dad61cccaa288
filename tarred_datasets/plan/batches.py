"""One stream: a rank's run of draws, shuffled and sorted within windows of shards, as batches in step order."""

from dataclasses import dataclass

import numpy as np

from tarred_datasets.plan.hashing import Floats, Ints, Use, ascending, derive, permutation, uniform
from tarred_datasets.plan.limits import FULL_BATCH, Limits, cut
from tarred_datasets.plan.order import spell_runs
from tarred_datasets.plan.setup import Setup

# Two jitters change who shares a batch. One scales lengths; it fades out in windows of few batches, whose padding is
# high already. The other moves a row by a part of its batch, and works however far apart lengths are.
_LENGTH_JITTER, _FEW_BATCHES = 0.05, 100
_PLACE_JITTER, _LEAST_PLACE_JITTER = 0.1, 2.0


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

    def shortest(self, length: Floats) -> Floats:
        return np.minimum.reduceat(length[self.draws % len(length)], self.bounds[:-1])

    def split(self, count: int, length: Floats | None) -> "Batches":
        """Halve batches until there are `count` or none can be: the most padded by `length`, else the largest."""
        batches = self
        while len(batches) < min(count, len(self.draws)):
            sizes = batches.sizes
            gain = sizes if length is None else sizes * (batches.longest(length) - batches.shortest(length))
            order = np.lexsort((sizes, gain))[::-1]
            chosen = order[: count - len(batches) if length is None else (count - len(batches) + 1) // 2]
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
    turns: Ints | None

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
        if not (self.setup.shuffle and (self.setup.bucketing or self.limits.group is not None) and len(batches)):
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
        smooth = setup.length != "tokens"  # Token counts have ties enough to need little jitter.
        if setup.shuffle:
            draws = self._shuffle(draws, derive(key, Use.WINDOW))
        if setup.bucketing:
            length = self.limits.length[draws % self.rows].astype(np.float32)
            if setup.shuffle and smooth:
                spread = np.float32(jitter * _LENGTH_JITTER * max(1 - _FEW_BATCHES / self._batches_in(draws), 0))
                length *= 1 + spread * uniform(derive(key, Use.LENGTH_JITTER), count)
            draws = draws[ascending(length)[::-1]]
        if setup.bucketing and setup.shuffle and jitter:
            size = np.minimum(self.size or self.limits.limit[draws % self.rows], count).astype(np.float32)
            reach = np.maximum(size * np.float32(_PLACE_JITTER * smooth), np.float32(_LEAST_PLACE_JITTER)) * np.float32(
                jitter
            )
            moved = np.arange(count, dtype=np.float32) + reach * uniform(derive(key, Use.PLACE_JITTER), count)
            draws = draws[ascending(moved)]
        if (group := self.limits.group) is not None:
            draws = draws[np.argsort(group[draws % self.rows], kind="stable")]
        return draws

    def _batches_in(self, draws: Ints) -> float:
        if self.size:
            return len(draws) / self.size
        return int(self.limits.weights(draws % self.rows).sum(dtype=np.int64)) / FULL_BATCH

    def _shuffle(self, draws: Ints, key: int) -> Ints:
        order = permutation(key, len(draws))
        if self.turns is not None:  # Each place goes to another draw of the same source.
            source = np.searchsorted(self.turns, draws % self.rows, side="right")
            order[np.argsort(source, kind="stable")] = order[np.argsort(source[order], kind="stable")]
        return draws[order]

    def _cut(self, draws: Ints) -> Ints:
        if self.size:
            return np.diff(np.append(np.arange(0, len(draws), self.size), len(draws)))
        rows, group = draws % self.rows, self.limits.group
        return cut(self.limits.limit[rows], None if group is None else group[rows])
