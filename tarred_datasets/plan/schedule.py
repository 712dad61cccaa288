"""One rank's steps through an epoch, or through what is left of it after a resume."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.deal import Deal
from tarred_datasets.plan.hashing import Ints, derive
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.setup import Setup


class Segment(NamedTuple):
    """A stretch of an epoch under one set-up. `delivered` counts batches over all streams, step by step."""

    setup: Setup
    delivered: int


class Schedule:
    """The batches of `rank`, which takes the streams rank, rank + world_size, ... in turn.

    `history` is what the epoch has already delivered. If it ends in this set-up, that plan goes on where it stopped;
    otherwise its plans are replayed and the draws that are left get a new one.
    """

    def __init__(self, planner: Planner, epoch: int, history: Sequence[Segment], rank: int, world_size: int) -> None:
        self.planner = planner
        self.setup = setup = planner.setup
        self.epoch = epoch
        self._world_size = world_size
        self.salt, rank, self._sharing = (rank, 0, 1) if setup.replicate else (0, rank, world_size)
        self._numbers = range(rank, setup.streams, self._sharing)
        self._earlier, self._first = list(history), 0
        if history and history[-1].setup == setup and history[-1].delivered % self._sharing == 0:
            self._first = self._earlier.pop().delivered // self._sharing

    def __len__(self) -> int:
        if self._earlier:
            return max(sum(map(len, self.streams)) - self._first, 0)
        return max(sum(map(self.planner.stream_steps, self._numbers)) - self._first, 0)

    def __getitem__(self, index: int) -> tuple[int, Ints]:
        """The step's number within the epoch's plan, and its draws."""
        step, turn = divmod(self._first + index, len(self._numbers))
        before = sum(-(-segment.delivered // segment.setup.streams) for segment in self._earlier)
        return before + step, self.streams[turn][step]

    def history(self, taken: int) -> list[Segment]:
        """The epoch so far, once `taken` of these steps are delivered."""
        delivered = (self._first + taken) * self._sharing
        return [*self._earlier, Segment(self.setup, delivered)] if delivered else self._earlier

    @cached_property
    def streams(self) -> list[Batches]:
        deal = self._replay(self.salt)
        if self.setup.replicate and self._earlier and not self.setup.by_count:
            # Each rank has consumed its own samples, so what is left may need more steps on another rank.
            deal = self._replay(self.salt, max(self._replay(salt).steps for salt in range(self._world_size)))
        return [deal.stream(number) for number in self._numbers]

    def _replay(self, salt: int, steps: int | None = None) -> Deal:
        setups = [*(segment.setup for segment in self._earlier), self.setup]
        deal = self.planner.under(setups[0]).epoch(self.epoch, salt)
        for number, (segment, setup) in enumerate(zip(self._earlier, setups[1:], strict=True), 1):
            key = derive(setup.seed, self.epoch, salt, number)
            rest = _undelivered(deal, segment)
            deal = self.planner.under(setup).rest(rest, key, steps if number == len(self._earlier) else None)
        return deal


def _undelivered(deal: Deal, segment: Segment) -> Ints:
    steps, further = divmod(segment.delivered, segment.setup.streams)
    delivered = []
    for number in range(min(segment.setup.streams, segment.delivered)):
        stream = deal.stream(number)
        delivered.append(stream.draws[: stream.bounds[min(steps + (number < further), len(stream))]])
    return deal.order[~np.isin(deal.order, np.concatenate(delivered))]
