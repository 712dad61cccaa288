"""Where a source stands.

A source is an endless series of laps, each with all of its rows in some order. A *spot* is a number in that series:
with 100 rows, spot 207 is the eighth row of the third lap. Sets of spots are kept as their *edges*, so that
[3, 5, 9, 10] stands for the spots 3, 4 and 9.
"""

import base64
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.order import spell_ranges

NO_SPOTS: Ints = np.empty(0, np.int64)

_MOST_PLAIN_EDGES = 6  # Up to here a list of numbers is shorter than their packed form.


@dataclass(frozen=True)
class Place:
    """The spots that a source has not used. The last edge has no partner, since all spots from there on are unused."""

    edges: Ints = field(default_factory=lambda: np.zeros(1, np.int64))

    @property
    def first(self) -> int:
        """The first unused spot."""
        return int(self.edges[0])

    @property
    def frontier(self) -> int:
        """The spot after the last used one."""
        return int(self.edges[-1])

    @property
    def used(self) -> int:
        return self.frontier - count_of(self.edges[:-1])

    def unused_before(self, spot: int) -> int:
        return count_of(np.minimum(np.append(self.edges, max(spot, self.frontier)), spot))

    def unused_before_each(self, spots: Ints) -> Ints:
        starts = self.edges[::2]
        sizes = np.append(self.edges[1::2] - starts[:-1], np.iinfo(np.int64).max)
        before = np.concatenate([[0], np.cumsum(sizes[:-1])])
        number = np.maximum(np.searchsorted(starts, spots, side="right") - 1, 0)
        unused: Ints = before[number] + np.clip(spots - starts[number], 0, sizes[number])
        return unused

    def between(self, start: int, stop: int) -> Ints:
        """The unused spots from `start` to before `stop`."""
        edges: Ints = np.clip(np.append(self.edges, max(stop, self.frontier)), start, stop)
        return edges

    def next(self, count: int) -> Ints:
        """The first `count` unused spots."""
        return part_of(np.append(self.edges, self.frontier + count), 0, count)

    def toggled(self, spots: Ints) -> "Place":
        """The place once these unused spots are used, or these used ones are given back."""
        edges, times = np.unique(np.concatenate([self.edges, spots]), return_counts=True)
        return Place(edges[times % 2 == 1])


def distinct(values: Ints) -> Ints:
    """`np.unique`, which from NumPy 2.3 on hashes, and is then far slower on values that are nearly sorted."""
    ordered = np.sort(values, kind="stable")
    return ordered[np.diff(ordered, prepend=-1) > 0]


def count_of(edges: Ints) -> int:
    return int((edges[1::2] - edges[::2]).sum())


def part_of(edges: Ints, start: int, stop: int) -> Ints:
    """The spots from number `start` to before number `stop` of the set."""
    starts, stops = edges[::2], edges[1::2]
    before = np.cumsum(stops - starts) - (stops - starts)
    firsts = starts + np.maximum(start - before, 0)
    ends = np.minimum(stops, starts + stop - before)
    part: Ints = np.stack([firsts, ends], 1)[firsts < ends].ravel()
    return part


def spelled(edges: Ints) -> Ints:
    return spell_ranges(edges[::2], edges[1::2])


def edges_of(spots: Ints) -> Ints:
    """The edges of distinct spots, which may be in any order."""
    spots = np.sort(spots).astype(np.int64)
    starts_a_range = np.diff(spots, prepend=-2) > 1
    return np.stack([spots[starts_a_range], spots[np.roll(starts_a_range, -1)] + 1], 1).ravel()


def edges_to_json(edges: Ints) -> list[int] | str:
    """Many edges are packed, which takes about a bit and a half for each spot where they alternate at random."""
    if len(edges) <= _MOST_PLAIN_EDGES:
        return list(edges.tolist())
    gaps = np.diff(edges, prepend=0).astype("<i8")
    low_bytes_first = gaps.view(np.uint8).reshape(-1, 8).T
    return base64.b64encode(zlib.compress(low_bytes_first.tobytes())).decode()


def edges_from_json(stored: Any, endless: bool) -> Ints:
    """`endless` tells a place from a set."""
    if isinstance(stored, str):
        try:
            planes = np.frombuffer(zlib.decompress(base64.b64decode(stored)), np.uint8).reshape(8, -1)
        except zlib.error as error:
            raise ValueError(f"its packed spots are damaged ({error})") from None
        edges = np.cumsum(planes.T.copy().view("<i8").ravel(), dtype=np.int64)
    else:
        edges = np.array([arguments.whole("a spot", edge) for edge in stored], np.int64)
    if len(edges) % 2 != endless or (np.diff(edges, prepend=0) < 0).any():
        raise ValueError("its spots are out of order")
    return edges
