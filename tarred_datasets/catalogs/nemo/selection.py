"""The lines that pass a dataset's filters, and a count of the rest by reason."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.filters import KeptLines, LineFilter
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.engine.lines import FILE_ID, Line

Item = TypeVar("Item")


class Selection(Sequence[Item]):
    """A read-only sequence over the kept lines. An entry is built when it is asked for."""

    def __init__(
        self,
        manifest: PagedManifest,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_number: int | None = None,
        sort_by_duration: bool = False,
        indexed: bool = False,
    ) -> None:
        self.manifest = manifest
        arguments.seconds_or_none("min_duration", min_duration)
        arguments.seconds_or_none("max_duration", max_duration)
        limits = LineFilter(float(min_duration or 0), math.inf if max_duration is None else float(max_duration))
        if max_number and arguments.whole("max_number", max_number) < len(lines := KeptLines(manifest, limits).all()):
            limits = limits._replace(stop=lines.item(max_number))
        self.kept = KeptLines(manifest, limits)
        self._indexed = indexed
        self._sorted = sort_by_duration and not indexed  # NeMo does not sort an indexed collection either.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lines"}

    def __len__(self) -> int:
        return int(self.kept.tally.rows.sum())

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self._entry(Line(self.manifest, line)) for line in self._lines[index].tolist()]
        return self._entry(Line(self.manifest, int(self._lines[index])))

    @property
    def filtered(self) -> dict[str, int]:
        """How many lines were left out for each reason, as in `{"max_duration": 12}`.

        The reasons are "_skipme", "min_duration", "max_duration" and "max_utts", which is the datasets' name for
        `max_number`. A line counts under the first that applies, and a reason that left out no line is not listed.
        """
        return {reason: int(counts.sum()) for reason, counts in self.kept.dropped.items()}

    @cached_property
    def _lines(self) -> NDArray[np.int32]:
        """Each entry's number among all lines of the manifests, counted from 0."""
        lines = self.kept.all()
        return lines[np.argsort(self.manifest.listing.durations[lines], kind="stable")] if self._sorted else lines

    def _entry(self, line: Line) -> Item:
        raise NotImplementedError

    def _clip(self, line: Line) -> tuple[str, float | None, float | None]:
        """An entry's `audio_file`, `duration` and `offset`."""
        return line.lines.beside(line.number, line["audio_filepath"]), line["duration"], line.get("offset")

    def _index(self) -> dict[str, list[int]]:
        if not self._indexed:
            raise AttributeError("mapping needs index_by_file_id=True")
        return self._indices_by_file_id

    @cached_property
    def _indices_by_file_id(self) -> dict[str, list[int]]:
        file_id, found = self.manifest.field[FILE_ID], defaultdict(list)
        for index, line in enumerate(self._lines.tolist()):
            found[file_id(line)].append(index)
        return dict(found)
