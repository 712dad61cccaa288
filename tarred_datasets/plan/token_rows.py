"""The rows of one block of tokens in one lap, as ranges of the token stream."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.fitting import fit
from tarred_datasets.plan.hashing import Ints, Use, derive, permutation
from tarred_datasets.plan.laps import Lap
from tarred_datasets.plan.order import spell_ranges
from tarred_datasets.plan.token_blocks import rows_of_documents


class Ranges(NamedTuple):
    """Ranges of tokens that do not overlap."""

    starts: Ints
    stops: Ints

    @property
    def sizes(self) -> Ints:
        return self.stops - self.starts

    def chosen(self, which: Ints | NDArray[np.bool_]) -> "Ranges":
        return Ranges(self.starts[which], self.stops[which])


class RowLayout(NamedTuple):
    """Row i is made of the `pieces` from `bounds[i]` to before `bounds[i + 1]`."""

    pieces: Ranges
    bounds: Ints

    @classmethod
    def of(cls, pieces: Ranges, rows: Ints) -> "RowLayout":
        """From the row of each piece. Pieces keep their order within a row, and rows without any are left out."""
        counts = np.bincount(rows)
        return cls(pieces.chosen(np.argsort(rows, kind="stable")), _sums(counts[counts > 0]))

    @property
    def rows(self) -> int:
        return len(self.bounds) - 1

    @property
    def row_of_piece(self) -> Ints:
        return np.repeat(np.arange(self.rows), np.diff(self.bounds))


@dataclass(frozen=True)
class Packing:
    """How tokens become rows. With `whole_documents` and `drop`, documents that are longer than a row are left out."""

    length: int
    whole_documents: bool
    drop: bool

    def count(self, borders: Ints) -> int:
        """The rows of a block of whole documents with these borders, in any lap."""
        return rows_of_documents(self._kept(borders).sizes, self.length)

    def layout(self, borders: Ints, block: int, lap: Lap) -> RowLayout:
        """`borders` are those of the block's documents, or without `whole_documents`, its start and its end."""
        subseed = None if lap.seed is None else derive(lap.seed, Use.FIT, lap.number, block)
        read = Ranges(np.empty(0, np.int64), np.empty(0, np.int64))
        for rest in lap.rests:
            earlier = replace(self, length=rest.length)._of_unread(borders, read, subseed)
            is_read = ~np.isin(earlier.row_of_piece - earlier.rows, rest.unread())
            read = Ranges(*map(np.concatenate, zip(read, earlier.pieces.chosen(is_read), strict=True)))
        return self._of_unread(borders, read, subseed)

    def _of_unread(self, borders: Ints, read: Ranges, subseed: int | None) -> RowLayout:
        """It never has more rows than the whole block, since the plan has no more places for them."""
        arrange = _fitted if self.whole_documents else _concatenated
        documents = self._kept(borders)
        if not len(read.starts):
            return arrange(documents, self.length, subseed)
        layout = arrange(_without(documents, read)[0], self.length, subseed)
        if not self.whole_documents or layout.rows <= self.count(borders):
            return layout
        whole = arrange(documents, self.length, subseed)  # Fewer pieces can happen to fit worse.
        pieces, origins = _without(whole.pieces, read)
        return RowLayout.of(pieces, whole.row_of_piece[origins])

    def _kept(self, borders: Ints) -> Ranges:
        documents = Ranges(borders[:-1], borders[1:])
        return documents.chosen(documents.sizes <= self.length) if self.drop and self.whole_documents else documents


def _fitted(documents: Ranges, length: int, subseed: int | None) -> RowLayout:
    counts = ceil_div(documents.sizes, length)
    offsets = spell_ranges(np.zeros_like(counts), counts).astype(np.int64) * length
    starts = np.repeat(documents.starts, counts) + offsets
    pieces = Ranges(starts, np.minimum(starts + length, np.repeat(documents.stops, counts)))
    is_whole_row = pieces.sizes == length
    whole_rows = int(np.count_nonzero(is_whole_row))
    rows = np.empty(len(starts), np.int64)
    rows[is_whole_row] = np.arange(whole_rows)
    rows[~is_whole_row] = whole_rows + fit(pieces.sizes[~is_whole_row], length, subseed or 0)
    # A rank takes neighbouring rows, so their order must not tell what they hold. Unshuffled, it follows the data.
    first_pieces = np.unique(rows, return_index=True)[1]
    numbers = first_pieces if subseed is None else permutation(derive(subseed, Use.FIT), len(first_pieces))
    return RowLayout.of(pieces, numbers[rows])


def _concatenated(ranges: Ranges, length: int, subseed: int | None) -> RowLayout:
    """The ranges are taken as a ring. A subseed moves the first cut, and the tokens before it then come last."""
    before = _sums(ranges.sizes)
    if not (total := int(before[-1])):
        return RowLayout(ranges, before[:1])
    first = 0 if subseed is None else subseed % min(length, total)
    cuts = np.union1d(np.arange(0, total, length), (before[:-1] - first) % total)  # In the order of the rows.
    places = (cuts + first) % total
    numbers = np.searchsorted(before, places, side="right") - 1
    starts = ranges.starts[numbers] + places - before[numbers]
    return RowLayout.of(Ranges(starts, starts + np.diff(cuts, append=total)), cuts // length)


def _without(ranges: Ranges, gone: Ranges) -> tuple[Ranges, Ints]:
    """What is left of the ranges, in the order of the stream, with the number of the range that each part is from."""
    cuts = np.unique(np.concatenate([*ranges, *gone]))
    parts = Ranges(cuts[:-1], cuts[1:])
    origins = _holders(ranges, parts.starts)
    is_left = (origins >= 0) & (_holders(gone, parts.starts) < 0)
    return parts.chosen(is_left), origins[is_left]


def _holders(ranges: Ranges, tokens: Ints) -> Ints:
    """The number of the range that holds each token, or -1."""
    if not len(ranges.starts):
        return np.full(len(tokens), -1)
    order = np.argsort(ranges.starts)
    nearest = order[np.maximum(np.searchsorted(ranges.starts[order], tokens, side="right") - 1, 0)]
    return np.where((ranges.starts[nearest] <= tokens) & (tokens < ranges.stops[nearest]), nearest, -1)


def _sums(counts: Ints) -> Ints:
    """The sum before each count, and then that of all."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)
