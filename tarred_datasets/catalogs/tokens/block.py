"""One block of a token stream, open for reading. Positions count tokens over all files."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tarred_datasets.catalogs.tokens.groups import FileGroup
from tarred_datasets.catalogs.tokens.part_table import DTYPES, NONE, PartKind
from tarred_datasets.catalogs.tokens.parts import TokenPart, opened
from tarred_datasets.catalogs.tokens.small_lists import SmallLists, bundles_among
from tarred_datasets.engine.deferred import Array
from tarred_datasets.formats.tokens.values import DocumentId
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member


class Found(NamedTuple):
    """A document. `source` names its file and member, and `number` is its place there, if that is known."""

    source: str
    number: int | None
    id: DocumentId
    start: int
    stop: int


class PartRun(NamedTuple):
    """The parts of a group from `first` up to `stop`. The group's first token is at `origin` in the stream."""

    group: FileGroup
    origin: int
    first: int
    stop: int

    @classmethod
    def within(cls, group: FileGroup, origin: int, start: int, stop: int) -> "PartRun":
        """Those that have tokens in a range of the stream."""
        borders = group.table.borders
        first = max(int(np.searchsorted(borders, start - origin, "right")) - 1, 0)
        return cls(group, origin, first, min(int(np.searchsorted(borders, stop - origin)), len(borders) - 1))

    @property
    def borders(self) -> Ints:
        return np.asarray(self.origin + self.group.table.borders[self.first : self.stop + 1])

    def extent(self, start: int, stop: int, files: OpenFiles) -> Iterator[Member]:
        """A byte range of each file. Of an array that no checksum covers, only the tokens in the range are needed."""
        table, own = self.group.table, slice(self.first, self.stop)
        numbers, lows, highs = table.column.file[own], table.column.low[own].copy(), table.column.high[own].copy()
        borders = self.borders
        for at in (0, len(numbers) - 1):
            facts = table.facts(self.first + at)
            is_alone = facts.high - facts.low == facts.size
            if facts.kind != PartKind.DECODED and facts.crc == NONE and is_alone:
                wanted = np.clip([start - borders[at], stop - borders[at]], 0, facts.tokens)
                lows[at], highs[at] = facts.start + facts.offset + wanted * DTYPES[facts.dtype].itemsize
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        ranges = numbers[firsts], np.minimum.reduceat(lows, firsts), np.maximum.reduceat(highs, firsts)
        for number, low, high in np.column_stack(ranges).tolist():
            yield Member(files, self.group.contents[number], "", low, high - low)


class TokenBlock:
    """It holds what it has decoded for as long as it lives. No document reaches from one part into another."""

    def __init__(self, start: int, stop: int, runs: list[PartRun]) -> None:
        self._start, self._stop = start, stop
        self._runs = runs
        self._run_starts = [0]  # Counted in the block's parts.
        self._starts: list[int] = []  # Of the parts, in tokens, then the end of the last.
        for run in runs:
            self._run_starts.append(self._run_starts[-1] + run.stop - run.first)
            self._starts[-1:] = run.borders.tolist()
        self._parts: list[TokenPart | None] = [None] * self._run_starts[-1]
        self._bundles: dict[int, tuple[SmallLists, int]] = {}  # By part, with the position of the bundle's first token.
        for run, first_part in zip(runs, self._run_starts, strict=False):
            for bundle in bundles_among(run.group, run.first, run.stop):
                numbers = range(first_part + bundle.first - run.first, first_part + bundle.stop - run.first)
                self._bundles |= dict.fromkeys(numbers, (bundle, self._starts[numbers.start]))
        self.is_masked = any(run.group.table.column.masked[run.first : run.stop].any() for run in runs)

    def borders(self, files: OpenFiles) -> Ints:
        """The start of each document that starts in the block and is not empty, then the end of the last."""
        found: list[Ints] = [np.zeros(0, np.int64)]
        for run, first_part in zip(self._runs, self._run_starts, strict=False):
            low, high = self._starts[first_part], self._starts[first_part + run.stop - run.first]
            if (lengths := run.group.table.lengths(run.first, run.stop)) is not None:
                borders = low + np.concatenate([[0], np.cumsum(lengths)])
                found.append(borders[np.searchsorted(borders, self._start) : np.searchsorted(borders, self._stop) + 1])
                continue
            for part, origin, start, stop in self._pieces(max(low, self._start), min(high, self._stop)):
                found.append(origin + part.starting(start, stop, files))
        borders = np.concatenate(found)
        borders = borders[np.diff(borders, prepend=-1) > 0]
        return borders if len(borders) > 1 else borders[:0]  # A lone border ends a document of an earlier block.

    def read(self, start: int, stop: int, files: OpenFiles) -> Array:
        """Tokens, in any integer type. The range may go on past the block, to the end of its last document."""
        if not self._starts[0] <= start <= stop <= self._starts[-1]:
            raise self._outside(start, stop)
        pieces = []
        while start < stop:
            pieces.append(self._read_first(start, stop, files))
            start += len(pieces[-1])
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces) if pieces else np.zeros(0, np.uint8)

    def mask(self, start: int, stop: int, files: OpenFiles) -> Array | None:
        """True where a token is a label. None stands for all of them."""
        if not self.is_masked:
            return None
        mask = np.ones(stop - start, bool)
        for part, origin, low, high in self._pieces(start, stop):
            if (own := part.mask(low, high, files)) is not None:
                mask[origin + low - start : origin + high - start] = own
        return None if mask.all() else mask

    def documents(self, start: int, stop: int, files: OpenFiles) -> list[Found]:
        """Each document that overlaps the range, with its whole extent."""
        found = []
        for part, origin, low, high in self._pieces(start, stop):
            first, borders = part.overlapping(low, high, files)
            source = str(opened(part.span, files))
            for at in np.flatnonzero(np.diff(borders)).tolist():
                number = None if first is None else first + at
                name = None if number is None else part.id_of(number, files)
                found.append(Found(source, number, name, origin + int(borders[at]), origin + int(borders[at + 1])))
        return found

    def _read_first(self, start: int, stop: int, files: OpenFiles) -> Array:
        """As much of the range as lies in the bundle or the part where it starts."""
        number = bisect.bisect_right(self._starts, start) - 1
        if number in self._bundles:
            bundle, origin = self._bundles[number]
            if (tokens := bundle.tokens(files)) is not None:
                return tokens[start - origin : stop - origin]
        origin, end = self._starts[number], min(self._starts[number + 1], stop)
        return (self._parts[number] or self._open(number)).read(start - origin, end - origin, files)

    def _outside(self, start: int, stop: int) -> IndexError:
        return IndexError(f"Tokens {start} to {stop} are not those of the block from {self._start} to {self._stop}")

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[TokenPart, int, int, int]]:
        """Each part in the range, the position of its first token, and the piece of it that is in the range."""
        starts = self._starts
        if not starts[0] <= start <= stop <= starts[-1]:
            raise self._outside(start, stop)
        number = bisect.bisect_right(starts, start) - 1
        while start < stop:
            origin, end = starts[number], min(starts[number + 1], stop)
            yield self._parts[number] or self._open(number), origin, start - origin, end - origin
            start, number = end, number + 1

    def _open(self, number: int) -> TokenPart:
        at = bisect.bisect_right(self._run_starts, number) - 1
        run = self._runs[at]
        part = self._parts[number] = run.group.part(run.first + number - self._run_starts[at])
        return part
