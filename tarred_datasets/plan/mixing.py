"""Epochs that take a fixed number of draws from each of several sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tarred_datasets.plan.hashing import Ints, Use, derive, derive_each, uniform
from tarred_datasets.plan.order import Shards


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares of `total`, each within one of its exact share. Ties go to the earlier: 10 in three is [4, 3, 3]."""
    whole = sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / whole for weight in weights]
    shares = [int(share) for share in exact]
    left_over = total - sum(shares)
    most_rounded_first = sorted(range(len(exact)), key=lambda at: shares[at] - exact[at])
    for at in most_rounded_first[:left_over]:
        shares[at] += 1
    return shares


def spread(counts: Sequence[int], part: int) -> list[int]:
    """How many of each count are among the first `part`, when all are spread evenly: 5 of [6, 3, 1] is [3, 2, 0].

    Unlike `apportion`, it never gives a count less of a larger part.
    """
    left, shares = sum(counts), []
    for count in counts:
        shares.append((2 * part * count + left) // (2 * left) if left else 0)
        part, left = part - shares[-1], left - count
    return shares


class _Source(NamedTuple):
    """One source of a mixture, which gives `per_epoch` draws. `first_row` is in the mixture's numbering."""

    number: int
    shards: Shards
    per_epoch: int
    first_row: int

    def ring(self, seed: int | None) -> Ints:
        """The source's rows, in the one order that all epochs go round."""
        ring_seed = None if seed is None else derive(seed, Use.SOURCE, self.number)
        return self.shards.draws(ring_seed, epoch=0, salt=0)

    def rows_of_epoch(self, seed: int | None, epoch: int, salt: int) -> Ints:
        """Whole laps of the source, and then the part of a lap that the ring gives to this epoch."""
        size = self.shards.rows
        start = epoch * self.per_epoch % size
        if seed is None:
            return (start + np.arange(self.per_epoch)) % size
        whole_laps, extra = divmod(self.per_epoch, size)
        lap_seeds = derive_each(seed, Use.SOURCE, self.number, np.arange(whole_laps + 1))
        laps, last_lap = np.split(self.shards.laps(derive_each(lap_seeds, epoch, salt)), [whole_laps * size])
        # The ring decides which rows the last lap has, and the epoch's own shuffle decides their order.
        taken = np.zeros(size, bool)
        taken[np.roll(self.ring(seed), -start)[:extra]] = True
        return np.concatenate([laps, last_lap[taken[last_lap]]])

    def heaviest(self, seed: int | None, weights: Ints) -> int:
        """The weight of the whole laps, plus that of the heaviest part of a lap, wherever on the ring it starts."""
        size = self.shards.rows
        whole_laps, extra = divmod(self.per_epoch, size)
        ring_weights = weights[self.first_row : self.first_row + size][self.ring(seed)]
        # The ring's start comes again at the end, for the parts that wrap round.
        weight_before = np.cumsum(np.concatenate([[0], ring_weights, ring_weights[:extra]]), dtype=np.int64)
        lap_weight = int(weight_before[size])
        part_weights = weight_before[extra:] - weight_before[: size + 1]
        return whole_laps * lap_weight + int(part_weights.max())


@dataclass(frozen=True)
class Mixture:
    """Each source is a ring of its rows, and each epoch takes the next `counts[i]` of ring i.

    From a ring of 10 rows, a count of 4 takes places 0 to 3, then 4 to 7, then 8, 9, 0 and 1. A count of 24 takes the
    same, after two whole laps. A ring's order is fixed by the seed. That is what bounds the heaviest epoch, and with it
    a step count for them all.

    The sources are spread evenly through the epoch, so every rank and window gets its share of each. With `in_turn`
    they alternate in a fixed pattern, which shuffling keeps.
    """

    sources: Sequence[Shards]
    counts: Sequence[int]
    in_turn: bool

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self.sources)

    @property
    def size(self) -> int:
        return sum(self.counts)

    @property
    def shards(self) -> int:
        return sum(source.shards for source in self.sources)

    @property
    def source_ends(self) -> Ints | None:
        return np.cumsum([source.rows for source in self.sources]) if self.in_turn else None

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        # A source's draws get evenly spaced times between 0 and 1, and all are merged by time. Its delay, a part of
        # one such space, changes which source comes first.
        delays = np.zeros(len(self.sources))
        if seed is not None and not self.in_turn:
            delays += uniform(derive(seed, epoch, salt, Use.SOURCE), len(delays))
        all_rows = self.rows
        draws, times = [], []
        for source in self._each():
            laps = np.arange(source.per_epoch) // source.shards.rows
            draws.append(source.rows_of_epoch(seed, epoch, salt) + laps * all_rows + source.first_row)
            times.append((np.arange(source.per_epoch) + delays[source.number]) / max(source.per_epoch, 1))
        return np.concatenate(draws)[np.argsort(np.concatenate(times), kind="stable")]

    def heaviest(self, seed: int | None, weights: Ints) -> int | None:
        only_whole_laps = all(source.per_epoch % source.shards.rows == 0 for source in self._each())
        if only_whole_laps:
            return None
        return sum(source.heaviest(seed, weights) for source in self._each())

    def uses_before(self, seed: int | None, epoch: int) -> Ints:
        """How often all epochs before this one have used each row."""
        parts = []
        for source in self._each():
            laps, extra = divmod(epoch * source.per_epoch, source.shards.rows)
            parts.append(np.full(source.shards.rows, laps, np.int64))
            if extra:
                parts[-1][source.ring(seed)[:extra]] += 1
        return np.concatenate(parts)

    def _each(self) -> Iterator[_Source]:
        first_row = 0
        for number, (shards, count) in enumerate(zip(self.sources, self.counts, strict=True)):
            yield _Source(number, shards, count, first_row)
            first_row += shards.rows
