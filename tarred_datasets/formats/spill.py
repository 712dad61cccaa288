"""Tables that wait in a temporary file, because together they may not fit into memory."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.storage.blocks import serialised

_RUN_BYTES = 256 << 10  # The least that is read back at a time.

Keys = NDArray[np.integer[Any]]


class Spill:
    """A list of tables."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._ends = [0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[pa.Table]:
        return map(self.table, range(len(self._ends) - 1))

    @property
    def size(self) -> int:
        return self._ends[-1]

    def append(self, table: pa.Table) -> None:
        self._ends.append(self.size + self._file.write(serialised(table)))

    def table(self, number: int) -> pa.Table:
        self._file.flush()
        start, stop = self._ends[number : number + 2]
        return pa.ipc.open_stream(os.pread(self._file.fileno(), stop - start, start)).read_all()


class SortedSpill(Spill):
    """Rows that go in with a key each, and come back by ranges of keys."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder)
        self._least: list[int] = []
        self._most: list[int] = []

    def add(self, table: pa.Table, keys: Keys) -> None:
        table = table.append_column("", pa.array(keys))
        if (keys[1:] < keys[:-1]).any():
            order = np.argsort(keys)
            table, keys = table.take(order), keys[order]
        step = max(1, len(table) * _RUN_BYTES // table.nbytes)
        for start in range(0, len(table), step):
            self.append(table.slice(start, step))
            self._least.append(keys.item(start))
            self._most.append(keys[start : start + step].item(-1))

    def between(self, least: int, most: int) -> Iterator[tuple[pa.Table, Keys]]:
        """The rows with keys from `least` to `most`, both included, in parts that are each in order."""
        for number in np.flatnonzero((np.array(self._least) <= most) & (np.array(self._most) >= least)).tolist():
            table = self.table(number)
            last = table.num_columns - 1
            keys = table.column(last).to_numpy()
            start, stop = keys.searchsorted(least), keys.searchsorted(most, "right")
            if start < stop:
                yield table.remove_column(last).slice(start, stop - start), keys[start:stop]
