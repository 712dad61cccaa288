"""Fitting pieces of known sizes into rows of one length, in many ways that all take the same number of rows.

That number follows from the sizes alone, so a plan can count on it long before any row is fitted. Packs and stored
states depend on every choice that is made here.
"""

import bisect
import itertools
from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from tarred_datasets.plan.hashing import Ints, derive, hashes, permutation

_Row = list[int]  # The sizes of its pieces.

_LEAST_FULL = 996  # In thousandths. Where rows could be fuller than this, the difference is spent on mixing them.
_SNUG = 1024  # A row that lacks at most one part in so many counts as full.
_TRIES = 4  # Random pieces that may fail in turn before a row is given the largest that fits.
_NEIGHBOURS = 16  # How far apart, in the order of size, two pieces may be to change places.


def count_rows(sizes: Ints, length: int) -> int:
    """The rows that `fit` gives these pieces, none of which is empty or longer than a row."""
    values, counts = np.unique(sizes, return_counts=True)
    tightest = sum(times for _, times in _tight_rows(dict(zip(values.tolist(), counts.tolist(), strict=True)), length))
    roomy = int(sizes.sum()) * 1000 // (length * _LEAST_FULL)
    return max(tightest, min(roomy, len(sizes)))


def fit(sizes: Ints, length: int, subseed: int) -> Ints:
    """The row of each piece. Every row below `count_rows` has a piece, and the rows are in random order."""
    count = count_rows(sizes, length)
    shuffled = permutation(derive(subseed, 0), len(sizes))
    rows = _mixed_rows(sizes[shuffled].tolist(), length)
    if len(rows) > count:
        rows = _tightened(rows, length, count)
        _exchange(rows, length, derive(subseed, 1))
    _spread(rows, count)
    # Pieces of one size can take each other's places.
    places = np.fromiter(itertools.chain.from_iterable(rows), np.int64, len(sizes))
    row_of_place = np.repeat(permutation(derive(subseed, 2), count), list(map(len, rows)))
    row_of_piece = np.empty(len(sizes), np.int64)
    row_of_piece[shuffled[np.argsort(sizes[shuffled], kind="stable")]] = row_of_place[np.argsort(places, kind="stable")]
    return row_of_piece


class _Stock:
    """The pieces that have no row yet: their distinct `sizes`, ascending, and the `counts` of those."""

    def __init__(self, counts: dict[int, int]) -> None:
        self.counts = counts
        self.sizes = sorted(counts)

    def take(self, size: int, count: int = 1) -> None:
        self.counts[size] -= count
        if not self.counts[size]:
            del self.sizes[bisect.bisect_left(self.sizes, size)]

    def largest_within(self, room: int) -> int:
        """0 if there is none."""
        fitting = bisect.bisect_right(self.sizes, room)
        return self.sizes[fitting - 1] if fitting else 0


def _tight_rows(counts: dict[int, int], length: int) -> Iterator[tuple[_Row, int]]:
    """Rows that each take the largest piece that fits, again and again, with how many times each occurs.

    Few ways need fewer rows. But this one leaves all short pieces to the last rows, which then hold nothing else.
    """
    stock = _Stock(counts)
    while stock.sizes:
        taken: dict[int, int] = {}
        room, size = length, stock.sizes[-1]
        while size:
            taken[size] = min(counts[size], room // size)
            room -= size * taken[size]
            size = stock.largest_within(min(room, size - 1))
        times = min(counts[size] // count for size, count in taken.items())
        row: _Row = []
        for size, count in taken.items():
            stock.take(size, count * times)
            row += [size] * count
        yield row, times


def _mixed_rows(shuffled: list[int], length: int) -> list[_Row]:
    """Each row starts with the largest piece left, and takes random ones as long as it can still be filled up."""
    stock, waiting, rows = _Stock(dict(Counter(shuffled))), deque(shuffled), []
    sizes, counts, snug = stock.sizes, stock.counts, length // _SNUG
    while sizes:
        row, room, failures = [sizes[-1]], length - sizes[-1], 0
        stock.take(sizes[-1])
        while sizes and room >= sizes[0]:
            if failures >= _TRIES:
                size = stock.largest_within(room)
            elif not counts[size := waiting.popleft()]:
                continue
            elif (rest := room - size) < 0 or (rest <= sizes[-1] and rest - stock.largest_within(rest) > snug):
                waiting.append(size)
                failures += 1
                continue
            stock.take(size)
            row.append(size)
            room -= size
        rows.append(row)
    return rows


def _tightened(rows: list[_Row], length: int, count: int) -> list[_Row]:
    """At most `count` rows. The fullest are kept, as many as can be, and the others are fitted again tightly."""
    rows = sorted(rows, key=sum, reverse=True)
    for sixteenths in (15, 14, 12, 8, 4, 2, 1, 0):
        kept = len(rows) * sixteenths // 16
        tight = list(_tight_rows(dict(Counter(itertools.chain.from_iterable(rows[kept:]))), length))
        if kept + sum(times for _, times in tight) <= count:
            break
    return rows[:kept] + [list(row) for row, times in tight for _ in range(times)]


def _exchange(rows: list[_Row], length: int, subseed: int) -> None:
    """Let pieces of about one size change places where their rows have the room, so that tight rows vary too."""
    places = sorted((size, number, at) for number, row in enumerate(rows) for at, size in enumerate(row))
    room = [length - sum(row) for row in rows]
    distances = (hashes(subseed, len(places)) % np.uint64(_NEIGHBOURS)).tolist()
    for order, (_, one, here) in enumerate(places):
        _, other, there = places[min(order + distances[order], len(places) - 1)]
        growth = rows[other][there] - rows[one][here]
        if -room[other] <= growth <= room[one]:
            rows[one][here], rows[other][there] = rows[other][there], rows[one][here]
            room[one] -= growth
            room[other] += growth


def _spread(rows: list[_Row], count: int) -> None:
    """Halve the rows that have the most pieces, until there are `count`."""
    while len(rows) < count:
        rows.sort(key=len, reverse=True)
        for row in [row for row in rows[: count - len(rows)] if len(row) > 1]:
            rows.append(row[1::2])
            del row[1::2]
