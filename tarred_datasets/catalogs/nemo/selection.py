"""The lines that pass a dataset's filters, and a count of the rest by reason."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeVar, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.filters import REASONS, LineFilter
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.engine.tally import Tally
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.cache import Stored

Item = TypeVar("Item")


class Selection(Sequence[Item]):
    """A read-only sequence over the kept lines. An entry is built when it is asked for."""

    def __init__(
        self,
        manifest: PagedManifest,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_utts: int | None = None,
        sort_by_duration: bool = False,
        indexed: bool = False,
    ) -> None:
        self.manifest = manifest
        arguments.seconds_or_none("min_duration", min_duration)
        arguments.seconds_or_none("max_duration", max_duration)
        self.filter = LineFilter(float(min_duration or 0), math.inf if max_duration is None else float(max_duration))
        if max_utts and arguments.whole("max_utts", max_utts) < len(lines := self._kept_lines()):
            self.filter = self.filter._replace(stop=lines.item(max_utts))
        self._indexed = indexed
        self._sorted = sort_by_duration and not indexed  # NeMo does not sort an indexed collection either.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "lines"}

    def __len__(self) -> int:
        return int(self.tally.rows.sum())

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if isinstance(index, slice):
            return [self.entry_of(Line(self.manifest, line)) for line in self.lines[index].tolist()]
        return self.entry_of(Line(self.manifest, int(self.lines[index])))

    @cached_property
    def tally(self) -> Tally:
        return self.filter.tally(self.manifest)

    @cached_property
    def dropped(self) -> dict[str, Ints]:
        """How many lines of each page are left out, for each reason that leaves out any."""
        counts = {name: self.tally.column(name) for name in REASONS if name in self.tally.stored.table.column_names}
        return {reason: own for reason, own in counts.items() if own.any()}

    @property
    def filtered(self) -> dict[str, int]:
        return {reason: int(counts.sum()) for reason, counts in self.dropped.items()}

    @cached_property
    def lines(self) -> NDArray[np.int32]:
        lines = self._kept_lines()
        return lines[np.argsort(self.manifest.listing.durations[lines], kind="stable")] if self._sorted else lines

    def kept_in(self, page: int) -> Ints:
        """The numbers of a page's kept lines."""
        return np.flatnonzero(self.filter.keeps(self.manifest.pages.listing(page)))

    def index_of(self, line: int) -> int:
        """A kept line's index here, unless they are sorted."""
        if not self.dropped:
            return line
        return line - int(self._dropped_lines.table["line"].chunk(0).to_numpy().searchsorted(line))

    def entry_of(self, line: Line) -> Item:
        raise NotImplementedError

    def _kept_lines(self) -> NDArray[np.int32]:
        return np.flatnonzero(self.filter.keeps(self.manifest.listing)).astype(np.int32)

    @cached_property
    def _dropped_lines(self) -> Stored:
        def build() -> pa.Table:
            listings = map(self.manifest.pages.listing, np.flatnonzero(sum(self.dropped.values())).tolist())
            return pa.table({"line": np.sort(np.concatenate([own.lines[~self.filter.keeps(own)] for own in listings]))})

        return self.manifest.derive("dropped", self.filter, build, quiet=True)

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
        for index, line in enumerate(self.lines.tolist()):
            found[file_id(line)].append(index)
        return dict(found)
