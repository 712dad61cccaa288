"""Which lines a dataset's limits keep, and a count of them by page."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import SKIPME, LinePages, Listing, Mask
from tarred_datasets.engine.tally import Costs, Tally, count_costs
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.blocks import as_numpy
from tarred_datasets.storage.cache import Stored

REASONS = (SKIPME, "min_duration", "max_duration", "max_utts")
"""A line that is left out counts under the first of these that applies."""


class LineFilter(NamedTuple):
    """Both limits are inclusive. `stop` is the first line of the manifest that is past `max_utts`."""

    shortest: float
    longest: float
    stop: int | None = None

    def keeps(self, listing: Listing) -> Mask:
        return np.equal(self._reasons(listing), len(REASONS))

    def tally(self, manifest: PagedManifest) -> Tally:
        """The durations of each page's kept lines. The others are counted under their reasons, if there are any."""
        every = manifest.pages.durations
        least = max(every.least - manifest.pages.resolution, 0)
        if self.shortest <= least and every.most <= self.longest and self.stop is None:
            return every
        return Tally(
            manifest.derive("kept", [manifest.pages.checksum, self], lambda: self._count(manifest.pages), True)
        )

    def _reasons(self, listing: Listing) -> NDArray[np.int8]:
        """Each line's place in `REASONS`, or one past their end."""
        reasons = np.full(len(listing.durations), len(REASONS), np.int8)
        if self.stop is not None:
            reasons[listing.lines >= self.stop] = 3
        reasons[listing.durations > self.longest] = 2
        reasons[listing.durations < self.shortest] = 1
        reasons[listing.skipped] = 0
        return reasons

    def _count(self, pages: LinePages) -> pa.Table:
        dropped = np.zeros((len(pages.sizes), len(REASONS)), np.int64)

        def kept() -> Iterator[Costs]:
            for page, size in enumerate(pages.sizes.tolist()):
                if not size:
                    yield Costs(np.zeros(0))
                    continue
                stated = pages.stated(page) if self.stop is None else None
                if stated and self._is_settled_by(stated[0][stated[1] > 0], pages.resolution):
                    listing, counts = Listing(stated[1], stated[0], np.zeros(len(stated[0]), bool)), stated[1]
                else:
                    listing, counts = pages.listing(page), None
                reasons = self._reasons(listing)
                dropped[page] = np.bincount(reasons, counts, len(REASONS) + 1)[:-1]
                keep = reasons == len(REASONS)
                yield Costs(listing.durations[keep], None if counts is None else counts[keep])

        table = count_costs(kept())
        for reason, counts in zip(REASONS, dropped.T, strict=True):
            table = table.append_column(reason, pa.array(counts))
        return table

    def _is_settled_by(self, seconds: Floats, resolution: float) -> bool:
        """Whether each of these rounded durations is on the same side of both limits as all that it stands for."""
        if not resolution:
            return True
        lows = np.maximum(seconds - resolution, 0)
        across_shortest = (lows < self.shortest) & (self.shortest <= seconds)
        return not (across_shortest | ((lows < self.longest) & (self.longest < seconds))).any()


class KeptLines:
    def __init__(self, manifest: PagedManifest, limits: LineFilter) -> None:
        self.manifest = manifest
        self.filter = limits

    @cached_property
    def tally(self) -> Tally:
        return self.filter.tally(self.manifest)

    @cached_property
    def dropped(self) -> dict[str, Ints]:
        """How many lines of each page are left out, for each reason that leaves out any."""
        counts = {name: self.tally.column(name) for name in REASONS if name in self.tally.stored.table.column_names}
        return {reason: own for reason, own in counts.items() if own.any()}

    def all(self) -> NDArray[np.int32]:
        """Their numbers in the manifest."""
        return np.flatnonzero(self.filter.keeps(self.manifest.listing)).astype(np.int32)

    def in_page(self, page: int) -> Ints:
        """The numbers of a page's kept lines."""
        kept = np.flatnonzero(self.filter.keeps(self.manifest.pages.listing(page)))
        if len(kept) != (counted := self.tally.rows[page]):
            raise ConfigError(
                f"The limits on duration keep {len(kept)} rows of shard {page}, but by its summary {counted}. "
                'Round each of the summary\'s "durations" up by less than its "resolution", or state a larger one.'
            )
        return kept

    def index_of(self, line: int) -> int:
        """A kept line's place in `all`."""
        if not self.dropped:
            return line
        return line - int(as_numpy(self._dropped_lines.table["line"]).searchsorted(line))

    @cached_property
    def _dropped_lines(self) -> Stored:
        def build() -> pa.Table:
            listings = map(self.manifest.pages.listing, np.flatnonzero(sum(self.dropped.values())).tolist())
            return pa.table({"line": np.sort(np.concatenate([own.lines[~self.filter.keeps(own)] for own in listings]))})

        return self.manifest.derive("dropped", self.filter, build, quiet=True)
