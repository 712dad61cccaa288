"""Where the draws of a route are cut into legs: where the proportions change, and where a source ends a lap."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course.places import Place
from tarred_datasets.plan.mixing import spread


class Portions:
    """Draws in a row: one portion after another, with the sources spread evenly through each."""

    def __init__(self, portions: Sequence[Sequence[int]], sources: int) -> None:
        self._portions = portions
        self._before = list(itertools.accumulate(portions, _added, initial=[0] * sources))
        self.ends = [sum(counts) for counts in self._before[1:]]
        self.counts = list(self._before[-1])
        self.total = sum(self.counts)

    def counts_before(self, draw: int) -> Sequence[int]:
        if (number := bisect.bisect_right(self.ends, draw)) == len(self._portions):
            return self.counts
        before = self._before[number]
        return _added(before, spread(self._portions[number], draw - sum(before)))

    def lap_ends(self, places: Sequence[Place], lap_sizes: Sequence[int], most: int) -> list[int]:
        """After which draws some source has finished a lap and goes on. Those of the largest sources come first."""
        largest_first = sorted(range(len(places)), key=lambda at: -lap_sizes[at])
        ends = (end for at in largest_first for end in self._lap_ends_of(at, places[at], lap_sizes[at]))
        return list(itertools.islice(ends, most))

    def _lap_ends_of(self, source: int, place: Place, lap_size: int) -> Iterator[int]:
        for lap in itertools.count(place.first // lap_size + 1):
            if (count := place.unused_before(lap * lap_size)) >= self.counts[source]:
                return
            yield bisect.bisect_left(range(self.total), count, key=lambda draw: self.counts_before(draw)[source])


def leg_ends(wanted: Sequence[int], total: int, unit: int, least: int, begun: int) -> list[int]:
    """The wanted cuts and then `total`, moved up to whole `unit`s, and without any that leave a leg under `least`.

    The first leg has `begun` draws already.
    """
    ends, last = [], -begun
    for cut in sorted({ceil_div(begun + cut, unit) * unit - begun for cut in wanted}):
        if cut - last >= least and total - cut >= least:
            ends.append(last := cut)
    return [*ends, total]


def _added(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [one + other for one, other in zip(first, second, strict=True)]
