"""A number for each sample, in a temporary file, and exact figures of them from passes over it."""

import math
import os
from collections.abc import Iterator
from typing import IO

import numpy as np

from tarred_datasets.plan.hashing import Floats, Ints

_AT_ONCE = 1 << 17
_DIGIT_BITS = 16


class Lengths:
    """None of them is negative."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._count = 0
        self.least, self.most = math.inf, 0.0

    def __len__(self) -> int:
        return self._count

    def extend(self, lengths: Floats) -> None:
        own = np.asarray(lengths, np.float64) + 0.0  # Adding 0 turns -0 into 0.
        self._file.write(own.data)
        self._file.flush()
        self._count += len(own)
        self.least, self.most = float(own.min(initial=self.least)), float(own.max(initial=self.most))

    def parts(self) -> Iterator[tuple[int, Floats]]:
        """The first sample of each part, and its lengths."""
        for first in range(0, self._count, _AT_ONCE):
            yield first, np.frombuffer(os.pread(self._file.fileno(), 8 * _AT_ONCE, 8 * first))

    def total(self) -> float:
        return sum(float(own.sum()) for _, own in self.parts())

    def mean(self) -> float:
        return self.total() / len(self)

    def count_above(self, length: float) -> int:
        return sum(int(np.count_nonzero(own > length)) for _, own in self.parts())

    def every(self, stride: int) -> Floats:
        return np.concatenate([own[-first % stride :: stride].copy() for first, own in self.parts()])

    def totals_before(self, samples: Ints) -> Floats:
        totals, reached = np.zeros(len(samples)), 0.0
        for first, own in self.parts():
            running = np.cumsum(np.concatenate([[reached], own]))
            here = (first <= samples) & (samples <= first + len(own))
            totals[here], reached = running[samples[here] - first], running[-1]
        return totals

    def quantile(self, share: float) -> float:
        """As NumPy's."""
        rank, between = divmod((len(self) - 1) * share, 1)
        around = [self.ranked(min(int(rank) + step, len(self) - 1))[1] for step in (0, 1)]
        return float(np.quantile(around, between))

    def ranked(self, rank: int) -> tuple[int, float]:
        """The sample that a stable sort puts in that place, and its length.

        Floats without a sign are in the order of their bits, so each pass settles some more of those.
        """
        known = 0
        for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
            counts = np.zeros(1 << _DIGIT_BITS, np.int64)
            for _, own in self.parts():
                bits = own.view(np.int64) >> shift
                counts += np.bincount(bits[bits >> _DIGIT_BITS == known] % len(counts), minlength=len(counts))
            digit = int(np.cumsum(counts).searchsorted(rank, "right"))
            known, rank = known << _DIGIT_BITS | digit, rank - int(counts[:digit].sum())
        for first, own in self.parts():
            equal = np.flatnonzero(own.view(np.int64) == known)
            if rank < len(equal):
                return first + equal.item(rank), own.item(equal.item(rank))
            rank -= len(equal)
        raise IndexError(rank)
