"""A Loader's dataset as plans and states see it: its sources, its recipe, and the digests of both."""

import zlib
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from tarred_datasets.engine.catalog_dataset import CatalogDataset
from tarred_datasets.engine.costs import Cost
from tarred_datasets.engine.dataset import COLUMN_DIGITS, Dataset, digest_of
from tarred_datasets.engine.mix import Mix
from tarred_datasets.engine.reading.source_costs import SourceCosts
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.errors import TarredError
from tarred_datasets.plan.course.corpus import Corpora, Corpus
from tarred_datasets.plan.course.recipe import Recipe
from tarred_datasets.plan.course.stored import Record
from tarred_datasets.plan.sampling import Sampled
from tarred_datasets.plan.state import Identity, checksum

_RECORD_DIGITS = 8  # Two of 300 sources then match by chance in one Mix of 100,000.


class Makeup:
    """With `by_summaries`, digests and costs come from the shards' summaries. Those of `records` always do."""

    def __init__(self, dataset: Dataset, sources: Sources, by_summaries: bool) -> None:
        self.dataset = dataset
        self.sources = sources
        self.by_summaries = by_summaries
        self.costs = SourceCosts(sources, by_summaries)
        self.mix = dataset if isinstance(dataset, Mix) else None
        self.names = [source.name or "" for source in sources.sources]
        self._checksums: dict[tuple[str, int | None], int] = {}

    @cached_property
    def leaves(self) -> list[CatalogDataset]:
        assert isinstance(self.dataset, Mix | CatalogDataset)
        return self.dataset._leaves() if isinstance(self.dataset, Mix) else [self.dataset]

    @cached_property
    def recipe(self) -> Recipe:
        return self.mix._recipe() if self.mix is not None else Recipe.of_one(len(self.dataset))

    @property
    def is_sampled(self) -> bool:
        return self.leaves[0]._is_sampled

    def corpora(self, names: Sequence[str]) -> Corpora:
        """`names` are those by which the run's states know the sources."""
        population = self.leaves[0]._population() if self.is_sampled else None
        sampled = population if isinstance(population, Sampled) else None
        each = enumerate(zip(names, self.sources.starts, self.sources.sources, strict=True))
        named = {
            name: Corpus(name, number, start, source.shards(), sampled, alone=self.mix is None, refits=source.refits)
            for number, (name, start, source) in each
        }
        return Corpora(named, self.costs)

    def identity(self) -> Identity:
        if not self.by_summaries:
            return self.dataset._state_identity()
        each = self._identities
        if self.mix is None:
            return each[0]
        names = sorted({name for own in each for name in own.columns})
        columns = {name: digest_of([own.columns.get(name) for own in each])[:COLUMN_DIGITS] for name in names}
        return Identity(digest_of(self.mix._describe_with([own.rows for own in each])), columns)

    def checksums(self, costs: Iterable[str]) -> dict[str, int]:
        """Of each cost, over all sources."""
        return {name: self._checksum(name, None) for name in sorted(costs)}

    def has_costs(self, stored: dict[str, int]) -> bool:
        return all(self._has(name) for name in stored) and stored == self.checksums(stored)

    def records(self, columns: Collection[str], costs: Collection[str]) -> list[Record]:
        """Of each source, with digests of these columns and costs. A cost that the sources lack counts as changed."""
        if self.mix is None:  # The state's own digests are those of its one source.
            return [Record("", "", "", 1.0)]
        known = sorted(filter(self._has, costs))
        return [
            Record(
                own.rows[:_RECORD_DIGITS],
                _short([own.columns.get(name) for name in sorted(columns)]),
                _short([self._checksum(name, number) for name in known]),
                unit,
            )
            for number, (own, unit) in enumerate(zip(self._identities, self.recipe.units, strict=True))
        ]

    def amounts(self) -> list[str]:
        """The costs that tell how much was consumed: seconds for speech, and tokens for text or if they count."""
        seconds, tokens = Cost.SECONDS.value, Cost.TOKENS.value
        if not self._has(seconds):
            return [tokens] if self._has(tokens) else []
        return [seconds, tokens] if self.mix is not None and self.mix._by == "tokens" else [seconds]

    @cached_property
    def _identities(self) -> list[Identity]:
        return [leaf._summary_identity() for leaf in self.leaves]

    def _has(self, cost: str) -> bool:
        try:
            self._checksum(cost, None)
        except ValueError as error:
            if isinstance(error, TarredError):
                raise
            return False
        return True

    def _checksum(self, cost: str, source: int | None) -> int:
        if (cost, source) not in self._checksums:
            if source is not None:
                found = self.costs.checksum(cost, source)
            elif self.by_summaries:
                found = zlib.crc32(repr([self._checksum(cost, at) for at in range(len(self.leaves))]).encode())
            else:
                found = checksum(self.sources.cost(cost))
            self._checksums[cost, source] = found
        return self._checksums[cost, source]


def _short(values: Sequence[object]) -> str:
    return digest_of(values)[:_RECORD_DIGITS] if any(value is not None for value in values) else ""
