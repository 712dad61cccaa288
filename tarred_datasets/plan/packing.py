"""Fitting documents into rows of a fixed length."""

import bisect

import numpy as np

from tarred_datasets.plan.hashing import Ints


def pack_documents(borders: Ints, width: int) -> tuple[Ints, Ints]:
    """Return pieces as [start, stop, end of the document], row after row, and how many pieces each row has.

    A document is cut only if it is longer than a row. The longest piece goes first, into the fullest row that holds it.
    """
    pieces = [
        (start, min(start + width, end), end)
        for first, end in zip(borders[:-1].tolist(), borders[1:].tolist(), strict=True)
        for start in range(first, end, width)
    ]
    rows: list[list[tuple[int, int, int]]] = []
    spaces: list[tuple[int, int]] = []  # (tokens free, row), ascending
    for piece in sorted(pieces, key=lambda piece: piece[0] - piece[1]):
        size = piece[1] - piece[0]
        if (at := bisect.bisect_left(spaces, (size, 0))) < len(spaces):
            free, row = spaces.pop(at)
        else:
            free, row = width, len(rows)
            rows.append([])
        rows[row].append(piece)
        if free > size:
            bisect.insort(spaces, (free - size, row))
    placed = [piece for row in rows for piece in sorted(row)]
    return np.array(placed, np.int64).reshape(-1, 3), np.array(list(map(len, rows)), np.int64)
