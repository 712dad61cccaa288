"""The rows of `TarredDocumentDataset`, which are the same in every epoch and have been released.

`TokenDataset` fits its rows anew in each lap, with `fitting`.
"""

import bisect

import numpy as np

from tarred_datasets.plan.hashing import Ints

_Piece = tuple[int, int, int]  # Start, stop, end of the document. A plain tuple, since there is one for each document.


def pack_documents(borders: Ints, width: int) -> tuple[Ints, Ints]:
    """Return pieces as [start, stop, end of the document], row after row, and how many pieces each row has.

    A document is cut only if it is longer than a row. The longest piece goes first, into the fullest row that holds it.
    Documents of 5, 3 and 10 tokens fill rows of 8 as [8], [5, 3] and [2].
    """
    pieces = [
        (start, min(start + width, end), end)
        for first, end in zip(borders[:-1].tolist(), borders[1:].tolist(), strict=True)
        for start in range(first, end, width)
    ]
    rows: list[list[_Piece]] = []
    spaces: list[tuple[int, int]] = []  # (tokens free, row), ascending
    for piece in sorted(pieces, key=_size, reverse=True):
        start, stop, _ = piece
        size = stop - start
        tightest = bisect.bisect_left(spaces, (size, 0))
        if tightest < len(spaces):
            free, row = spaces.pop(tightest)
        else:
            free = width
            row = len(rows)
            rows.append([])
        rows[row].append(piece)
        if free > size:
            bisect.insort(spaces, (free - size, row))
    placed = [piece for row in rows for piece in sorted(row)]
    counts = [len(row) for row in rows]
    return np.array(placed, np.int64).reshape(-1, 3), np.array(counts, np.int64)


def _size(piece: _Piece) -> int:
    start, stop, _ = piece
    return stop - start
