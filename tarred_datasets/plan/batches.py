"""One stream: a rank's run of draws, shuffled and sorted within windows of shards, as batches in step order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.hashing import Floats, Ints, Use, ascending, derive, permutation, uniform
from tarred_datasets.plan.limits import FULL_BATCH, Limits, cut
from tarred_datasets.plan.order import spell_ranges
from tarred_datasets.plan.setup import Setup

# Sorting alone would put the same rows together in every epoch, so two jitters change who shares a batch. Each is a
# trade-off: more of it adds padding, and less leaves more rows with the batch-mates of the epoch before.

# The first stretches each length by up to this part before the sort. It adds about a third of that in padding.
_LENGTH_JITTER = 0.05
# It fades out as a window shrinks to this many batches, since padding is high there already. A lower number pads small
# windows more, and a higher one leaves larger windows to the second jitter alone.
_FEW_BATCHES = 100

# The second moves a row, after the sort, by up to this part of its batch. It works however far apart lengths are.
_PLACE_JITTER = 0.1
# In small batches it reaches this many places instead. With a reach of 1 or less, no row would pass its neighbour.
_LEAST_PLACE_JITTER = 2.0


@dataclass(frozen=True)
class Batches:
    """Batch i is `draws[bounds[i]:bounds[i + 1]]`."""

    draws: Ints
    bounds: Ints

    @classmethod
    def of(cls, draws: Ints, sizes: Ints) -> "Batches":
        return cls(draws, np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]))

    @classmethod
    def joined(cls, parts: Sequence["Batches"]) -> "Batches":
        return cls.of(np.concatenate([part.draws for part in parts]), np.concatenate([part.sizes for part in parts]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, step: int) -> Ints:
        return self.draws[self.bounds[step] : self.bounds[step + 1]]

    @property
    def sizes(self) -> Ints:
        return np.diff(self.bounds)

    def take(self, steps: Ints) -> "Batches":
        """The batches at `steps`, in that order."""
        places = spell_ranges(self.bounds[steps], self.bounds[steps + 1])
        return Batches.of(self.draws[places], self.sizes[steps])

    def longest(self, length: Floats) -> Floats:
        """The greatest length in each batch, given the length of every row of the dataset."""
        return np.maximum.reduceat(length[self.draws % len(length)], self.bounds[:-1])

    def shortest(self, length: Floats) -> Floats:
        return np.minimum.reduceat(length[self.draws % len(length)], self.bounds[:-1])

    def split(self, count: int, length: Floats | None) -> "Batches":
        """Halve batches until there are `count` or none can be: the most padded by `length`, else the largest."""
        batches = self
        while len(batches) < min(count, len(self.draws)):
            sizes = batches.sizes
            lacking = count - len(batches)
            if length is None:
                gain: Ints | Floats = sizes
                halvings = lacking
            else:
                gain = sizes * (batches.longest(length) - batches.shortest(length))
                halvings = ceil_div(lacking, 2)  # Not all at once, so that a very padded batch can be halved again.
            greatest_gain_first = np.lexsort((sizes, gain))[::-1]
            chosen = greatest_gain_first[:halvings]
            middles = batches.bounds[chosen + 1] - sizes[chosen] // 2
            batches = Batches(self.draws, np.union1d(batches.bounds, middles))
        return batches


@dataclass(frozen=True)
class Batcher:
    """Turns runs into streams.

    `rows` is the number of rows in the dataset, and `windows` the number of windows in a run. With `size`, every batch
    holds that many draws; without, `limits` decide. `source_ends` is the population's.
    """

    setup: Setup
    limits: Limits
    rows: int
    windows: int
    size: int | None
    source_ends: Ints | None

    def form(self, run: Ints, subseed: int, jitter: float) -> tuple[Batches, Ints]:
        """Return the fewest batches, window after window, and the windows' edges. `jitter` scales both jitters."""
        edges = self.window_edges(len(run))
        draws = np.empty_like(run)
        sizes: list[Ints] = [np.empty(0, np.int64)]
        for number, (start, stop) in enumerate(itertools.pairwise(edges.tolist())):
            window = self._arrange(run[start:stop], derive(subseed, number), jitter)
            draws[start:stop] = window
            sizes.append(self._cut(window))
        return Batches.of(draws, np.concatenate(sizes)), edges

    def fewest(self, draws: Ints, subseed: int) -> Batches:
        """The draws sorted by limit, which gives the fewest batches possible."""
        limits = self.limits
        if self.setup.shuffle:
            draws = draws[permutation(derive(subseed, Use.WINDOW), len(draws))]
        rows = draws % self.rows
        group = np.zeros(len(rows), np.int16) if limits.group is None else limits.group[rows]
        order = np.lexsort((-limits.length[rows], limits.limit[rows], group))  # By group, limit, then longest first.
        return Batches.of(draws[order], cut(limits.limit[rows[order]], group[order]))

    def interleave(self, batches: Batches, edges: Ints, own_subseed: int, shared_subseed: int) -> Batches:
        """Mix long and short batches, in a pattern that all streams share so that they wait little for each other.

        Where one stream takes the third longest batch of a stretch of steps, so does every other.
        """
        is_sorted = self.setup.bucketing or self.limits.group is not None
        if not (self.setup.shuffle and is_sorted and len(batches)):
            return batches
        steps = len(batches)
        window = np.searchsorted(edges, batches.bounds[:-1], side="right")
        shuffled = _sort_within(window, permutation(derive(own_subseed, Use.BATCHES), steps))
        # Streams differ a little in where their windows end, so they agree on equal stretches of steps instead.
        stretch = np.arange(steps) * self.windows // steps
        by_length = shuffled[_sort_within(stretch, batches.longest(self.limits.length)[shuffled])]
        pattern = _sort_within(stretch, permutation(derive(shared_subseed, Use.STEPS), steps))
        return batches.take(by_length[pattern])

    def window_edges(self, count: int) -> Ints:
        """Where each window of a run of `count` draws starts, and where the last ends.

        Windows hold whole batches of a fixed size, so that only the last leaves a short one: 22 draws in batches of 4
        and two windows give [0, 12, 22].
        """
        unit = self.size or 1
        units = ceil_div(count, unit)
        units_before = np.arange(self.windows + 1) * units // self.windows
        return np.unique(np.minimum(units_before * unit, count))

    def _arrange(self, draws: Ints, subseed: int, jitter: float) -> Ints:
        """Put one window in the order in which it is cut into batches."""
        setup = self.setup
        if setup.shuffle:
            draws = self._shuffle(draws, derive(subseed, Use.WINDOW))
        if setup.bucketing:
            draws = self._longest_first(draws, derive(subseed, Use.LENGTH_JITTER), jitter)
            if setup.shuffle and jitter:
                draws = self._jitter_places(draws, derive(subseed, Use.PLACE_JITTER), jitter)
        group = self.limits.group
        if group is not None:
            draws = draws[np.argsort(group[draws % self.rows], kind="stable")]
        return draws

    def _shuffle(self, draws: Ints, subseed: int) -> Ints:
        order = permutation(subseed, len(draws))
        if self.source_ends is not None:
            # Each place goes to another draw of the same source, so a pattern of sources such as A B A B survives.
            source = np.searchsorted(self.source_ends, draws % self.rows, side="right")
            places_by_source = np.argsort(source, kind="stable")
            order[places_by_source] = order[np.argsort(source[order], kind="stable")]
        return draws[order]

    @property
    def _lengths_tie(self) -> bool:
        """Token counts tie so often that the shuffle before the sort does most of the jitters' work."""
        return self.setup.length == "tokens"

    def _longest_first(self, draws: Ints, subseed: int, jitter: float) -> Ints:
        length = self.limits.length[draws % self.rows].astype(np.float32)
        if self.setup.shuffle and not self._lengths_tie:
            fade = max(1 - _FEW_BATCHES / self._batches_in(draws), 0)
            spread = np.float32(jitter * _LENGTH_JITTER * fade)
            length *= 1 + spread * uniform(subseed, len(draws))
        return draws[ascending(length)[::-1]]

    def _jitter_places(self, draws: Ints, subseed: int, jitter: float) -> Ints:
        count = len(draws)
        batch_size = np.minimum(self.size or self.limits.limit[draws % self.rows], count).astype(np.float32)
        part_of_batch = np.float32(0 if self._lengths_tie else _PLACE_JITTER)
        reach = np.maximum(batch_size * part_of_batch, np.float32(_LEAST_PLACE_JITTER)) * np.float32(jitter)
        moved = np.arange(count, dtype=np.float32) + reach * uniform(subseed, count)
        return draws[ascending(moved)]

    def _batches_in(self, draws: Ints) -> float:
        """How many batches the draws would fill if every one were full."""
        if self.size:
            return len(draws) / self.size
        return int(self.limits.weights(draws % self.rows).sum(dtype=np.int64)) / FULL_BATCH

    def _cut(self, draws: Ints) -> Ints:
        """The sizes of one arranged window's batches."""
        if self.size:
            starts = np.arange(0, len(draws), self.size)
            return np.diff(np.append(starts, len(draws)))
        rows = draws % self.rows
        group = self.limits.group
        return cut(self.limits.limit[rows], None if group is None else group[rows])


def _sort_within(sections: Ints, values: Ints | Floats) -> Ints:
    """The stable order by section, and within each section by value."""
    return np.lexsort((values, sections))
