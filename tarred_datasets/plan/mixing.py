"""Epochs that take a fixed number of draws from each of several sources."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from tarred_datasets.plan.hashing import Ints, Use, derive, uniform
from tarred_datasets.plan.order import Shards


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares of `total`, each within one of its exact share. Ties go to the earlier."""
    whole = sum(map(Fraction, weights))
    exact = [total * Fraction(weight) / whole for weight in weights]
    shares = [int(share) for share in exact]
    for at in sorted(range(len(exact)), key=lambda at: shares[at] - exact[at])[: total - sum(shares)]:
        shares[at] += 1
    return shares


@dataclass(frozen=True)
class Mixture:
    """Each source is a ring of its rows, and each epoch takes the next `counts[i]` of ring i.

    A ring's order is fixed by the seed. That is what bounds the heaviest epoch, and with it a step count for them all.
    The sources are spread evenly through the epoch, so every rank and window gets its share of each.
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
    def turns(self) -> Ints | None:
        return np.cumsum([source.rows for source in self.sources]) if self.in_turn else None

    def draws(self, seed: int | None, epoch: int, salt: int) -> Ints:
        phases = np.zeros(len(self.sources))
        if seed is not None and not self.in_turn:
            phases += uniform(derive(seed, epoch, salt, Use.SOURCE), len(phases))
        draws, times, total = [], [], self.rows
        for number, source, count, offset in self._each():
            start = epoch * count % source.rows
            if seed is None:
                rows, laps = (start + np.arange(count)) % source.rows, np.arange(count) // source.rows
            else:
                whole, extra = divmod(count, source.rows)
                orders = [source.draws(derive(seed, Use.SOURCE, number, lap), epoch, salt) for lap in range(whole + 1)]
                taken = np.zeros(source.rows, bool)
                taken[np.roll(self._ring(seed, number), -start)[:extra]] = True
                orders[-1] = orders[-1][taken[orders[-1]]]
                rows, laps = np.concatenate(orders), np.arange(count) // source.rows
            draws.append(rows + laps * total + offset)
            times.append((np.arange(count) + phases[number]) / max(count, 1))
        return np.concatenate(draws)[np.argsort(np.concatenate(times), kind="stable")]

    def heaviest(self, seed: int | None, weights: Ints) -> int | None:
        if not any(count % source.rows for _, source, count, _ in self._each()):
            return None
        total = 0
        for number, source, count, offset in self._each():
            whole, extra = divmod(count, source.rows)
            ring = weights[offset : offset + source.rows][self._ring(seed, number)]
            sums = np.cumsum(np.concatenate([[0], ring, ring[:extra]]), dtype=np.int64)
            total += whole * int(sums[source.rows]) + int((sums[extra:] - sums[: len(sums) - extra]).max())
        return total

    def _ring(self, seed: int | None, number: int) -> Ints:
        return self.sources[number].draws(None if seed is None else derive(seed, Use.SOURCE, number), 0, 0)

    def _each(self) -> Iterator[tuple[int, Shards, int, int]]:
        offset = 0
        for number, (source, count) in enumerate(zip(self.sources, self.counts, strict=True)):
            yield number, source, count, offset
            offset += source.rows
