"""Rows that are windows of a manifest's lines. They are counted once, and worked out from a page when it is read."""

import bisect
import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.decode import as_seconds
from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.engine.lines import Line, LineBatch, Lines
from tarred_datasets.engine.recent import Recent
from tarred_datasets.engine.rows import Rows
from tarred_datasets.engine.tally import Costs, Tally, count_costs
from tarred_datasets.formats.columns import Column
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.histogram import Histogram
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.member_columns import MemberColumns

_MARK = "@"


class _Overlaid(dict[str, Column]):
    def __init__(self, under: Mapping[str, Column]) -> None:
        self._under = under

    def __missing__(self, name: str) -> Column:
        return self._under[name]


def _constant(value: Any, line: int) -> Any:
    return value


class Excerpt(Lines):
    """A line as it would be if it listed only so many `frames` of its clip, from `start` on."""

    def __init__(self, whole: Line, start: int, frames: int, rate: int, key: str) -> None:
        self.whole, self.start, self.frames, self._key = whole, start, frames, key
        offset, duration = as_seconds(int(whole.get("offset", 0) * rate) + start, rate), as_seconds(frames, rate)
        self.name, self.names = whole.lines.name, whole.lines.names
        self.field = _Overlaid(whole.lines.field)
        self.restate({"offset": offset, "duration": duration})

    def restate(self, values: Mapping[str, Any]) -> None:
        """Give fields other values. None takes one away."""
        self.names = {**self.names, **dict.fromkeys(values)}
        for name, value in values.items():
            self.field[name] = partial(_constant, value)

    def as_line(self) -> Line:
        return Line(self, self.whole.number)

    def is_known(self, name: str) -> bool:
        return name in self.names or self.whole.lines.is_known(name)

    def entry(self, line: int) -> int:
        return self.whole.entry

    def key(self, line: int) -> str:
        return self._key

    def place(self, line: int) -> str:
        return self.whole.place

    def beside(self, line: int, path: str) -> str:
        return self.whole.lines.beside(line, path)


def whole_line(line: Line) -> Line:
    """The line that an excerpt is from, or else the line itself."""
    return line.lines.whole if isinstance(line.lines, Excerpt) else line


class Windows(NamedTuple):
    """Of `size` frames at `rate`, which start `hop` apart. A clip's last one is the first that reaches its end."""

    size: int
    hop: int
    rate: int

    def counts(self, frames: Ints) -> Ints:
        """A clip with no frames has one too, so that reading it reports the fault."""
        to_reach_the_end = 1 + ceil_div(frames - self.size, self.hop)
        return np.maximum(np.minimum(to_reach_the_end, ceil_div(frames, self.hop)), 1)

    def costs(self, frames: Ints) -> Costs:
        """The seconds of the windows of all these clips, in order: each one's full windows, and then its last."""
        full = self.counts(frames) - 1
        last = np.minimum(frames - full * self.hop, self.size)
        seconds = np.column_stack([np.full(len(frames), self.size), last]) / self.rate
        return Costs(seconds.ravel(), np.column_stack([full, np.ones_like(full)]).ravel())

    def key(self, whole: str, start: int, frames: int) -> str:
        times = (f"{frame / self.rate:.6f}".rstrip("0").rstrip(".") for frame in (start, start + frames))
        return f"{whole}{_MARK}{'-'.join(times)}"


class _Cut(NamedTuple):
    """The kept lines of a page: their `frames`, and the windows of the page `before` each."""

    frames: Ints
    before: Ints


class WindowRows(ListedRows):
    """The windows of `whole`'s rows, which lie in the same pages and shards.

    `measured` has the seconds of every row of `whole`, where its lines do not tell them all.
    """

    _restate: Callable[[Excerpt, int, float], Mapping[str, Any]] | None = None

    def __init__(self, whole: ListedRows, windows: Windows, measured: Floats | None) -> None:
        Rows.__init__(self, whole.catalog, whole.starts)
        self.whole, self.windows, self._measured = whole, windows, measured
        self.manifest, self.kept, self.pages, self.filtered = whole.manifest, whole.kept, whole.pages, whole.filtered
        self.clip_keys, self.tags = whole.clip_keys, whole.tags
        self._first_wholes = np.zeros(len(self.manifest.pages.sizes), np.int64)
        self._first_wholes[self.pages] = whole._bounds[:-1]
        self._cuts: Recent[int, _Cut] = Recent(self.manifest.pages.remembered)
        self._tally = Tally(self.derive("windows", self.extent, self._count, quiet=True))
        self._bounds = [0, *np.cumsum(self._tally.rows[self.pages]).tolist()]
        self.shard_bounds = self.catalog.shard_bounds(self._tally.rows)
        moved = dict(zip(whole.shard_bounds.tolist(), self.shard_bounds.tolist(), strict=True))
        self.picks = [(moved[start], moved[stop], *others) for start, stop, *others in whole.picks]  # type: ignore[misc]

    def restating(self, values: Callable[[Excerpt, int, float], Mapping[str, Any]]) -> "WindowRows":
        """These rows, with the values that a function gives for a window, its row of `whole` and its clip's seconds."""
        other = copy.copy(self)
        other._restate = values
        return other

    def rows_of(self, wholes: Ints) -> Ints:
        """The windows of those rows of `whole`, in their order."""
        counts = self._counts()
        own = counts[wholes]
        firsts, places = (np.cumsum(counts) - counts)[wholes], np.cumsum(own) - own
        rows: Ints = np.repeat(firsts - places, own) + np.arange(own.sum())
        return rows

    def seconds(self) -> Floats:
        """Of every window."""
        return np.concatenate([self._numbers("duration", page) for page in self.pages.tolist()])

    def locate(self, row: int) -> tuple[int, int]:
        return self.whole.locate(self._window(row)[0])

    def line(self, row: int) -> Line:
        whole_row, start, frames = self._window(row)
        whole = self.whole.line(whole_row)
        key = self.windows.key(whole.lines.key(whole.number), start, frames)
        window = Excerpt(whole, start, frames, self.windows.rate, key)
        if self._restate is not None:
            seconds = whole["duration"] if self._measured is None else self._measured.item(whole_row)
            window.restate(self._restate(window, whole_row, seconds))
        return window.as_line()

    def together(self, rows: list[int], files: OpenFiles) -> tuple[MemberColumns, LineBatch] | None:
        """The lines are those of the whole clips."""
        self.whole.verify_checksums = self.verify_checksums
        return self.whole.together([self._window(row)[0] for row in rows], files)

    def spans(self, shard: int, number: int) -> Mapping[str, Span]:
        return self.whole.spans(shard, number)

    def find(self, name: str) -> list[int]:
        """The window with this key, or else all of the clips with this key or file ID."""
        windows = self.rows_of(np.array(self.whole.find(name.rpartition(_MARK)[0]), int)).tolist()
        own = [row for row in windows if self.sample_key(row) == name]
        return own or self.rows_of(np.array(self.whole.find(name), int)).tolist()

    def entries(self) -> NDArray[np.int32]:
        return np.repeat(self.whole.entries(), self._counts())

    def digest(self, rows: Ints | None) -> str:
        """The dataset adds the windows' sizes, and with those the lines say which windows there are."""
        if rows is None:
            return self.whole.digest(None)
        counts = self._counts()
        wholes = np.searchsorted(np.cumsum(counts), rows, "right")
        numbers = rows - (np.cumsum(counts) - counts)[wholes]
        return hashlib.sha256(self.whole.digest(wholes).encode() + numbers.astype("<i8").tobytes()).hexdigest()

    def column_digest(self, name: str, rows: Ints | None) -> str:
        wholes = None if rows is None else np.unique(np.searchsorted(np.cumsum(self._counts()), rows, "right"))
        return self.whole.column_digest(name, wholes)

    def histogram(self, column: str) -> Histogram | None:
        return self.histogram_from(self._tally) if column == "duration" else super().histogram(column)

    def lines_in(self, page: int) -> Iterable[Line]:
        if not self._has_rows(page):
            return []
        at = int(np.flatnonzero(self.pages == page)[0])
        return map(self.line, range(*self._bounds[at : at + 2]))

    @property
    def extent(self) -> object:
        measured = None if self._measured is None else hashlib.sha256(self._measured.tobytes()).hexdigest()
        return [self.whole.extent, self.windows, measured]

    def _window(self, row: int) -> tuple[int, int, int]:
        """Its row of `whole`, the frame at which it starts there, and its frames."""
        at = bisect.bisect_right(self._bounds, row) - 1
        page, place = self.pages.item(at), row - self._bounds[at]
        frames, before = self._cuts.get(page) or self._cut(page)
        kept = int(before.searchsorted(place, "right")) - 1
        start = (place - before.item(kept)) * self.windows.hop
        return self._first_wholes.item(page) + kept, start, min(frames.item(kept) - start, self.windows.size)

    def _cut(self, page: int) -> _Cut:
        counts = self.windows.counts(frames := self._frames(page))
        return self._cuts.remember(page, _Cut(frames, np.cumsum(counts) - counts))

    def _frames(self, page: int) -> Ints:
        if not self._has_rows(page):
            return np.zeros(0, np.int64)
        if self._measured is None:
            seconds = self.kept_listing(page).durations
        else:
            seconds = self._measured[self._first_wholes[page] :][: self.kept.tally.rows[page]]
        return (np.asarray(seconds, np.float64) * self.windows.rate).astype(np.int64)

    def _counts(self) -> Ints:
        """The windows of each row of `whole`."""
        return self.windows.counts(np.concatenate([self._frames(page) for page in self.pages.tolist()]))

    def _count(self) -> pa.Table:
        return count_costs(self.windows.costs(self._frames(page)) for page in range(len(self.manifest.pages.sizes)))

    def _numbers(self, column: str, page: int) -> Floats:
        frames = self._frames(page)
        if column == "duration":
            return np.repeat(*self.windows.costs(frames))  # type: ignore[arg-type]
        return np.repeat(self.whole._numbers(column, page), self.windows.counts(frames))
