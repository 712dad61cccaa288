"""A first pass over the input, which finds its faults and tells where shards can be cut, and then any range of it."""

import hashlib
import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.errors import ManifestError
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.text.entries import Content, Entry, by_weight
from tarred_datasets.packing.text.files import SLICE_BYTES, TextSlice
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.writing import Folder

_WEIGHT_AT_ONCE = 1 << 18
_MOST_LEFT_OPEN = 2  # One for each side.

_left_open: dict[TextSlice, tuple[int, Generator[Entry, None, None]]] = {}
"""Where this process stopped reading a slice. A compressed file is one slice, however many shards it gives, and each
worker gets those in order: so it goes through the file once, and not from its start for each."""


class Passage(NamedTuple):
    """Entries of one slice. `before` counts those of its file in earlier slices."""

    slice: TextSlice
    start: int
    stop: int
    before: int
    is_last: bool

    def entries(self) -> Iterator[Entry]:
        at, stream = _left_open.pop(self.slice, (0, None))
        if stream is None or at > self.start:
            at, stream = self.start, self.slice.entries(self.start)
        count = 0
        for entry in itertools.islice(stream, self.start - at, None if self.is_last else self.stop - at):
            count += 1
            yield entry
        if count != self.stop - self.start:
            raise ManifestError(f"{self.slice.name} has changed while it was packed. Run the command again.")
        if not self.is_last:
            _left_open[self.slice] = self.stop, stream
            for old in list(_left_open)[:-_MOST_LEFT_OPEN]:
                _left_open.pop(old, None)


def entries_of(passages: Sequence[Passage]) -> Iterator[Entry]:
    return itertools.chain.from_iterable(passage.entries() for passage in passages)


def close_slices() -> None:
    _left_open.clear()


class SurveyedSide:
    """The input of one side in tallies: runs of entries of about one weight, none of which spans two slices."""

    def __init__(self, slices: Sequence[TextSlice], tallies: Sequence[Ints]) -> None:
        self.slices = slices
        self.tallies: Ints = np.concatenate([np.zeros((0, 3), np.int64), *tallies])  # Entries, weight and CRC-32.
        self.tally_starts: Ints = np.concatenate([[0], np.cumsum(self.tallies[:, 0])])
        self.slice_starts: Ints = np.cumsum([0, *(own[:, 0].sum() for own in tallies)], dtype=np.int64)
        self._firsts = np.flatnonzero([own.is_first for own in slices])

    def __len__(self) -> int:
        return int(self.tally_starts[-1])

    @property
    def weight(self) -> int:
        return int(self.tallies[:, 1].sum())

    def files(self) -> list[tuple[str, int]]:
        """The name and the entries of each."""
        firsts = self._firsts.tolist()
        counts = np.diff(self.slice_starts[[*firsts, -1]]).tolist()
        return [(self.slices[first].name, count) for first, count in zip(firsts, counts, strict=True)]

    def digest(self, start: int, stop: int) -> str:
        """Of a range of entries, with the rest of the tallies that they are in."""
        first, end = _spanning(self.tally_starts, start, stop)
        place = [start - int(self.tally_starts[first]), stop - start]
        return hashlib.sha256(repr(place).encode() + self.tallies[first:end].astype("<i8").tobytes()).hexdigest()

    def passages(self, start: int, stop: int) -> list[Passage]:
        found = []
        for number in range(*_spanning(self.slice_starts, start, stop)):
            low, high = self.slice_starts[number : number + 2].tolist()
            file_start = int(self.slice_starts[self._firsts[np.searchsorted(self._firsts, number, "right") - 1]])
            if low < high:
                own = max(start, low) - low, min(stop, high) - low
                found.append(Passage(self.slices[number], *own, low - file_start, stop >= high))
        return found


@dataclass
class _Section:
    """Slices that one task goes through. With `notes`, it shares what it finds with the other parts of the command."""

    slices: list[TextSlice]
    weight: int
    notes: Folder | None

    def run(self) -> list[list[list[int]]]:
        identities = [own.identity for own in self.slices]
        if self.notes is None or None in identities:
            return [list(_tallies(own, self.weight)) for own in self.slices]
        name = f"{WORK}/survey-{hashlib.sha256(json.dumps([identities, self.weight]).encode()).hexdigest()[:32]}"
        if (note := self.notes.read(name)) is not None:
            return list(json.loads(note))
        found = [list(_tallies(own, self.weight)) for own in self.slices]
        self.notes.write(name, json.dumps(found).encode())
        return found


def survey_side(
    slices: Sequence[TextSlice], weight: int, pool: Executor, share: tuple[int, int], notes: Folder | None
) -> SurveyedSide:
    """Each part starts with the sections that are its own, so parts that run at once find the others' done."""
    sections = [_Section(own, weight, notes) for own in by_weight(slices, SLICE_BYTES, attrgetter("size"))]
    part, parts = share
    order = sorted(range(len(sections)), key=lambda number: (number - part) % parts)
    found: dict[int, list[Ints]] = {}

    def keep(at: int, tallies: list[list[list[int]]]) -> None:
        found[order[at]] = [np.array(own, np.int64).reshape(-1, 3) for own in tallies]

    pool.run("Checking", _Section.run, (sections[number] for number in order), [1] * len(order), keep)
    return SurveyedSide(slices, [own for number in range(len(sections)) for own in found[number]])


def _tallies(text_slice: TextSlice, tally_weight: int) -> Iterator[list[int]]:
    count, weight, crc = 0, 0, 0
    for block in by_weight(text_slice.entries(0), min(tally_weight, _WEIGHT_AT_ONCE)):
        contents, weights, ids = zip(*block, strict=True)
        count, weight = count + len(block), weight + sum(weights)
        crc = crc32(json.dumps([weights, ids]).encode(), crc32(b"".join(map(_as_bytes, contents)), crc))
        if weight >= tally_weight:
            yield [count, weight, crc]
            count, weight, crc = 0, 0, 0
    if count:
        yield [count, weight, crc]


def _as_bytes(content: Content) -> bytes:
    if isinstance(content, str):
        return content.encode()
    if isinstance(content, list):
        return json.dumps(content).encode()
    return content.tokens.astype("<u4").tobytes() + (b"" if content.mask is None else content.mask.tobytes())


def _spanning(starts: Ints, start: int, stop: int) -> tuple[int, int]:
    """The first and the end of the runs that hold a range."""
    return int(np.searchsorted(starts, start, "right")) - 1, int(np.searchsorted(starts, stop))
