"""The datasets that one pass reads from, and what a draw means among them."""

import bisect
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tarred_datasets.engine.collation.batching import Collation
from tarred_datasets.engine.collation.padding import Allocate
from tarred_datasets.engine.context import Context, key_in
from tarred_datasets.engine.costs import ShardCost, checked_cost
from tarred_datasets.engine.reading.stats import Report
from tarred_datasets.engine.rows import Rows
from tarred_datasets.engine.traits import Traits
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.laps import UNSHUFFLED, Lap
from tarred_datasets.plan.limits import SOURCE_NUMBER
from tarred_datasets.plan.order import Shards
from tarred_datasets.storage.fetch.space import Space
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

logger = logging.getLogger("tarred_datasets")


class Readable(Protocol):
    """What reading asks of a dataset. `CatalogDataset` describes each part."""

    rows: Rows
    engine_traits: Traits

    def cost(self, name: str) -> Floats: ...

    def _cost_by_shard(self, name: str) -> ShardCost | None: ...

    def load(self, row: int, member: Member, context: Context) -> Any: ...

    def finish(self, sample: Any) -> Any: ...

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any: ...


class Source(NamedTuple):
    """A dataset, the rows chosen from it (None for all), what is done with them, and its name in a Mix."""

    dataset: Readable
    chosen: Ints | None
    skip_errors: bool
    max_errors: int | None
    transform: Callable[[Any, Context], Any] | None
    filtered: Mapping[str, int]
    name: str | None = None

    @property
    def size(self) -> int:
        return len(self.dataset.rows if self.chosen is None else self.chosen)

    @property
    def refits(self) -> bool:
        return self.dataset.engine_traits.refit_length is not None

    def shards(self) -> Shards:
        return Shards(self.dataset.rows.shard_bounds).subset(self.chosen)

    def cost(self, name: str) -> Floats:
        origin = f"The cost {name!r} of {type(self.dataset).__name__}"
        return checked_cost(self.dataset.cost(name), origin, self.dataset.rows, self.chosen)

    def find(self, name: str) -> list[int]:
        """The places among the chosen rows that have this key or file ID."""
        rows = self.dataset.rows.find(name)
        return rows if self.chosen is None else np.flatnonzero(np.isin(self.chosen, rows)).tolist()


class Sources:
    """The chosen rows of several sources, numbered one after another."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = list(sources)
        *self.starts, self.rows = itertools.accumulate((source.size for source in sources), initial=0)
        self._transformed = any(source.transform for source in sources)
        self._costs: dict[tuple[str, int | None], Floats] = {}
        # What prefetching knows from earlier passes: the cache entries, with their inodes, of each shard that is whole.
        self.cached: dict[int, list[tuple[Space, str, int]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Sources, (self.sources,)  # A worker needs no costs.

    def resolve(self, draw: int) -> tuple[int, Source, int]:
        """The source's number, the source, and the row of its dataset."""
        place = draw % self.rows
        number = bisect.bisect_right(self.starts, place) - 1
        source, place = self.sources[number], place - self.starts[number]
        return number, source, place if source.chosen is None else source.chosen.item(place)

    def numbers(self, draws: Ints) -> Ints:
        """The number of each draw's source."""
        return np.searchsorted(self.starts, draws % self.rows, side="right") - 1

    def by_source(self, draws: list[int]) -> Iterable[tuple[Source, list[int], list[int]]]:
        """Each source among the draws, with their places in the list and its dataset's rows."""
        if len(self.sources) == 1:
            source, places = self.sources[0], np.array(draws) % self.rows
            return [
                (source, list(range(len(draws))), (places if source.chosen is None else source.chosen[places]).tolist())
            ]
        groups: dict[int, tuple[Source, list[int], list[int]]] = {}
        for at, (number, source, row) in enumerate(map(self.resolve, draws)):
            _, own_places, rows = groups.setdefault(number, (source, [], []))
            own_places.append(at)
            rows.append(row)
        return groups.values()

    def file_id(self, draw: int) -> str:
        _, source, row = self.resolve(draw)
        return source.dataset.rows.file_id(row)

    def key(self, draw: int, lap: Lap = UNSHUFFLED) -> str:
        _, source, row = self.resolve(draw)
        return key_in(source.name, lap.key(source.dataset.rows.sample_key(row)))

    def find(self, key: str) -> int | None:
        """The draw of the sample with this key; or else of the first with this file ID."""
        for start, source in zip(self.starts, self.sources, strict=True):
            prefix = key_in(source.name, "")
            if key.startswith(prefix) and (found := source.find(key.removeprefix(prefix))):
                return start + found[0]
        return None

    def members(self, draw: int, files: OpenFiles) -> Iterable[Member]:
        _, source, row = self.resolve(draw)
        return source.dataset.rows.members(row, files).values()

    def members_in_shard(
        self, draws: Sequence[int], files: OpenFiles, tolerated: tuple[type[Exception], ...]
    ) -> Iterator[Iterable[Member]]:
        """The members of draws of one shard, draw by draw; or all at once, where its rows cannot be told apart.

        What cannot be found for a `tolerated` error is left out.
        """
        _, source, row = self.resolve(draws[0])
        rows = source.dataset.rows
        with contextlib.suppress(*tolerated):
            if (together := rows.shard_members(rows.locate(row)[0], files)) is not None:
                yield together
                return
        for draw in draws:
            with contextlib.suppress(*tolerated):
                yield self.members(draw, files)

    def laps_in_epoch(self, draw: int, seed: int | None, epoch: int) -> dict[int, Lap]:
        """For direct iteration. An epoch of a Mix may take part of a lap, so there the seed alone decides the rows."""
        source = self.resolve(draw)[1]
        return {draw: Lap.of(seed, epoch if source.name is None else 0)} if source.refits else {}

    def shard_numbers(self, draws: Ints) -> Ints:
        """A number for each draw's shard, distinct over all sources."""
        places, numbers, first = draws % self.rows, np.empty(len(draws), np.int64), 0
        for start, source in zip(self.starts, self.sources, strict=True):
            own = np.flatnonzero((places >= start) & (places < start + source.size))
            rows = places[own] - start if source.chosen is None else source.chosen[places[own] - start]
            bounds = source.dataset.rows.shard_bounds
            numbers[own] = first + np.searchsorted(bounds, rows, side="right")
            first += len(bounds)
        return numbers

    def cost(self, name: str) -> Floats:
        if name == SOURCE_NUMBER:
            return np.repeat(np.arange(len(self.sources), dtype=np.float32), [source.size for source in self.sources])
        if len(self.sources) == 1:
            return self.cost_of(name, 0)
        if (name, None) not in self._costs:
            whole = np.concatenate([self.cost_of(name, number) for number in range(len(self.sources))])
            parts = np.split(whole, self.starts[1:])  # Views, so that the costs are not held twice.
            self._costs |= {(name, None): whole} | {(name, number): part for number, part in enumerate(parts)}
        return self._costs[name, None]

    def cost_of(self, name: str, number: int) -> Floats:
        """One source's part of `cost`."""
        if (name, number) not in self._costs:
            self._costs[name, number] = self.sources[number].cost(name)
        return self._costs[name, number]

    def collate(self, samples: Sequence[Any], allocate: Allocate, collation: Collation) -> Any:
        return collation(samples, self.sources[0].dataset.collate, self._transformed, allocate)

    def filtered(self) -> dict[str, int]:
        counts = Counter[str]()
        for source in self.sources:
            counts += Counter(source.dataset.rows.filtered) + Counter(source.filtered)
        return dict(counts)

    def admit(self, report: Report, counts: list[int]) -> None:
        """Log what a delivered batch skipped, add it to each source's count, and raise past `max_errors`."""
        for skipped in report.skipped:
            counts[skipped.source] += 1
            most = self.sources[skipped.source].max_errors
            if most is not None and counts[skipped.source] > most:
                raise skipped.as_error(f"That is more than max_errors={most} failed samples in this epoch.")
            logger.warning("Skipped %r: %s", skipped.file_id, skipped.reason)


def grouped(numbers: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct number, with the places that have it."""
    order = np.argsort(numbers, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(numbers) else []:
        yield int(numbers[places[0]]), places
