"""The last resort for an order that overruns its steps: the fewest batches that keep each rank near its own run."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.deal import Deal
from tarred_datasets.plan.hashing import Ints, Use, derive, permutation


def in_local_pools(deal: Deal) -> Deal:
    """The deal in the narrowest pools that fit its steps: of one window, of two, of four, and at last of them all."""
    width = 1
    while width < deal.batcher.windows * deal.batcher.setup.streams:
        attempt = _LocalPools(deal.batcher, deal.order, deal.subseed, deal.step_subseed, deal.steps, width=width)
        if attempt.needed <= deal.steps:
            return attempt
        width *= 2
    return replace(deal, pooled=True)


@dataclass(frozen=True)
class _LocalPools(Deal):
    """Each `width` neighbouring windows are a pool, which is cut into the fewest batches possible.

    A stream that then has too many hands some to its neighbours. So the steps need only suffice for the mean of the
    streams, and not for the fullest.
    """

    width: int = 1

    @cached_property
    def needed(self) -> int:
        return ceil_div(sum(map(len, self._pools)), self.batcher.setup.streams)

    def _share(self, number: int) -> tuple[Batches, Ints, int]:
        first, stop = np.minimum([number * self.steps, (number + 1) * self.steps], len(self._halved))
        batches = self._halved.take(np.arange(first, stop))
        return batches, self._edges - self._halved.bounds[first], ceil_div(self.batcher.windows, self.width)

    @cached_property
    def _edges(self) -> Ints:
        """Where each pool starts in the order, and where the last ends."""
        runs = itertools.pairwise(self.cuts.tolist())
        windows = np.concatenate([start + self.batcher.window_edges(stop - start)[:-1] for start, stop in runs])
        return np.append(windows[:: self.width], len(self.order))

    @cached_property
    def _pools(self) -> list[Batches]:
        pools = []
        for number, (start, stop) in enumerate(itertools.pairwise(self._edges.tolist())):
            subseed = derive(self.subseed, number)
            pool = self.batcher.fewest(self.order[start:stop], subseed)
            if self.batcher.setup.shuffle:  # Streams that share a pool each get batches of all lengths.
                pool = pool.take(permutation(derive(subseed, Use.BATCHES), len(pool)))
            pools.append(pool)
        return pools

    @cached_property
    def _halved(self) -> Batches:
        """All batches, halved until there are `steps` for each stream. They lie stream after stream."""
        batches = Batches.joined(self._pools)
        batches_before = np.cumsum([0, *map(len, self._pools)])
        pool = np.searchsorted(self._edges, self.cuts[:-1], side="right") - 1
        into_pool = (self.cuts[:-1] - self._edges[pool]) * np.diff(batches_before)[pool] // np.diff(self._edges)[pool]
        cuts = _hand_on(np.append(batches_before[pool] + into_pool, len(batches)), self.steps)
        shares = [self._split(batches.take(np.arange(*own)), self.steps) for own in itertools.pairwise(cuts.tolist())]
        # Where a stream has fewer draws than steps, others halve more.
        return self._split(Batches.joined(shares), self.steps * len(shares))


def _hand_on(cuts: Ints, most: int) -> Ints:
    """Move cuts until no more than `most` lie between any two. With 3, [0, 4, 6, 7, 11] becomes [0, 3, 6, 8, 11]."""
    room = np.arange(len(cuts)) * most
    # The room that is left unused before each cut may only grow, and no further than what is unused in all.
    unused = np.minimum(np.maximum.accumulate(room - cuts), room[-1] - cuts[-1])
    moved: Ints = room - unused
    return moved
