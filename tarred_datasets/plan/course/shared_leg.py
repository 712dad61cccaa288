"""A leg that is small enough for every rank to plan all of it, as a small dataset's epoch is planned."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from tarred_datasets.arithmetic import equal_part
from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.course.bundle import Bundle
from tarred_datasets.plan.course.corpus import Corpora
from tarred_datasets.plan.course.leg import Leg
from tarred_datasets.plan.course.places import edges_of, spelled
from tarred_datasets.plan.course.stretch import SourceStretch, Supply
from tarred_datasets.plan.deal import Deal
from tarred_datasets.plan.hashing import Ints, Use, derive, hashes
from tarred_datasets.plan.planner import Planner

_NEVER = np.iinfo(np.int64).max


class SharedLeg:
    """To callers, all of a stream is its window number 0. `salt` tells apart the ranks under `replicate`."""

    def __init__(
        self,
        leg: Leg,
        stretches: Mapping[str, SourceStretch],
        leftovers: Supply | None,
        corpora: Corpora,
        planner: type[Planner],
        salt: int,
    ) -> None:
        self.leg = leg
        self._subseed = derive(leg.subseed, salt)
        self._stretches = stretches
        self._corpora = corpora
        self._orders = [self._shard_order(stretch) for stretch in stretches.values()]
        parts = [own.draws(0, own.count)[order] for own, order in zip(stretches.values(), self._orders, strict=True)]
        shards = sum(len(np.unique(own.corpus.shard_of(own.shard_parts.starts))) for own in stretches.values())
        if leftovers is not None:
            parts.append(leftovers.take(0, leftovers.measure))
            shards += corpora.count_shards(parts[-1])
        self._bundle = Bundle(parts, shards, leg.in_turn, corpora)
        self._planner = planner(self._bundle, self._bundle.cost, leg.setup)
        self.count = self._bundle.rows

    def settled(self, steps: int, size: int | None) -> "SharedLeg":
        """The same draws in so many steps. What has been worked out of them is kept."""
        other = copy.copy(self)
        other.leg = replace(self.leg, steps=steps, size=size)
        return other

    def natural_shape(self) -> tuple[int, int | None]:
        """The fewest steps in which each stream keeps to a run of its own, and the batches' size if it is uniform."""
        if not self.count:
            return 0, None
        deal = self._planner.rest(self._bundle.order, self._subseed)
        return deal.steps, deal.batcher.size

    def fewest_steps(self) -> int:
        """The steps that the draws need when all are sorted together."""
        return replace(self._planner.fitted(self._bundle.order, self._subseed, 1, 1), pooled=True).needed

    def stream_steps(self, stream: int) -> int:
        setup = self.leg.setup
        draws = equal_part(self.count, stream, setup.streams)
        return self.leg.steps if setup.equal_steps else min(self.leg.steps, draws)

    def drops(self, stream: int) -> int:
        return self._deal.drops(stream)

    def drops_by_source(self) -> dict[str, int]:
        numbers = self._corpora.numbers_of(self.draws_left(_NEVER))
        return {name: int(np.count_nonzero(numbers == own.number)) for name, own in self._corpora.named.items()}

    def window_at(self, step: int) -> tuple[int, range]:
        """The number of the window that has this step, and its steps."""
        return 0, range(self.leg.steps)

    def window(self, stream: int, number: int) -> Batches:
        return self._bundle.translated(self._streams[stream] if self._has_laps_to_sort else self._deal.stream(stream))

    def draws_left(self, delivered: int) -> Ints:
        """The draws that are not among the first `delivered` batches, those that `drop_last` leaves out included."""
        order = self._bundle.order
        return self._bundle.members[order[self._batch_numbers[order] >= delivered]]

    def spots_left(self, delivered: int) -> dict[str, Ints]:
        """The same as edges for each source, less any leftovers of an earlier leg."""
        is_left, left, start = self._batch_numbers >= delivered, {}, 0
        for (name, stretch), order in zip(self._stretches.items(), self._orders, strict=True):
            left[name] = edges_of(spelled(stretch.edges)[order[is_left[start : start + stretch.count]]])
            start += stretch.count
        return left

    def _shard_order(self, stretch: SourceStretch) -> Ints:
        """The stretch's draws by their numbers, with the shards of each lap shuffled once more."""
        if not self.leg.setup.shuffle:
            return np.arange(stretch.count)
        corpus, parts, before = stretch.corpus, stretch.shard_parts, stretch.count_before
        subseed = derive(self._subseed, Use.SHARDS, stretch.count)
        turn = hashes(subseed, len(corpus.shards.bounds))[corpus.shard_of(parts.starts)]
        order = np.lexsort((turn, parts.occurrences))
        return spelled(np.stack([before[order], before[order + 1]], 1).ravel())

    @cached_property
    def _deal(self) -> Deal:
        deal = self._planner.fitted(self._bundle.order, self._subseed, self.leg.steps, self.leg.size)
        # Only a rank that joined later, under replicate, can need more than was agreed.
        return replace(deal, steps=deal.needed) if deal.pooled and deal.needed > deal.steps else deal

    @cached_property
    def _has_laps_to_sort(self) -> bool:
        """Whether a source ends a lap in this leg, and its draws can change places without overfilling a batch."""
        if not self.leg.size or any(corpus.sampled for corpus in self._corpora.named.values()):
            return False
        ranges = ((own.edges, own.corpus.lap_size) for own in self._stretches.values())
        return bool(self.leg.scrap) or any(edges[0] // size != (edges[-1] - 1) // size for edges, size in ranges)

    @cached_property
    def _streams(self) -> list[Batches]:
        streams = [self._deal.stream(number) for number in range(self.leg.setup.streams)]
        if not self._has_laps_to_sort:
            return streams
        rows = np.concatenate([stream.draws for stream in streams]).astype(np.int64)
        slots = np.flatnonzero(rows < self.count)  # Repeats stay where they are.
        draws = self._bundle.members[rows[slots]]
        source, lap = self._corpora.numbers_of(draws), draws // self._corpora.rows
        by_time = np.lexsort((_numbers_of_batches(streams)[slots], source))
        rows[slots[by_time]] = _with_laps_in_order(rows[slots[by_time]], source[by_time], lap[by_time])
        each = np.split(rows, np.cumsum([len(stream.draws) for stream in streams])[:-1])
        return [Batches(own, stream.bounds) for own, stream in zip(each, streams, strict=True)]

    @cached_property
    def _batch_numbers(self) -> Ints:
        """For each row of the bundle, how many batches are delivered before its own."""
        rows = np.concatenate([stream.draws for stream in self._streams])
        numbers, is_first_use = np.full(self.count, _NEVER), rows < self.count
        numbers[rows[is_first_use]] = _numbers_of_batches(self._streams)[is_first_use]
        return numbers


def _numbers_of_batches(streams: list[Batches]) -> Ints:
    """For each draw of each stream, the number of its batch when all go out step by step."""
    return np.concatenate(
        [np.repeat(np.arange(len(own)) * len(streams) + number, own.sizes) for number, own in enumerate(streams)]
    )


def _with_laps_in_order(rows: Ints, source: Ints, lap: Ints) -> Ints:
    """Rows that are sorted by source, with as few of them exchanged as it takes for each source's laps to ascend."""
    misplaced = np.flatnonzero(lap != lap[np.lexsort((lap, source))])
    sorted_rows = rows.copy()
    sorted_rows[misplaced] = rows[misplaced[np.lexsort((lap[misplaced], source[misplaced]))]]
    return sorted_rows
