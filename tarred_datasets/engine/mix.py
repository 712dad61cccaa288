"""Several datasets as one, in chosen proportions."""

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.engine import agreement
from tarred_datasets.engine.catalog_dataset import CatalogDataset
from tarred_datasets.engine.costs import Cost
from tarred_datasets.engine.dataset import CollateFn, Dataset
from tarred_datasets.engine.reading.source_costs import SourceCosts
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.engine.weights import UNITS, Weights, checked_repeats, checked_schedule, checked_weights
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.course.recipe import UNLIMITED, Recipe, Stint
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.mixing import Mixture, apportion

T = TypeVar("T")

_MANY_REPEATS = 10


class Mix(Dataset):
    """Several datasets as one, in chosen proportions.

    Each epoch takes a fixed number of samples from each dataset, and goes on where the epoch before stopped. At the end
    of any epoch, any two samples of a dataset have therefore been used equally often, to within one.

    Give at most one of `weights`, `temperature`, `round_robin` and `schedule`. With none, shares follow size. The
    datasets must agree in their ranks, `shard_strategy` and kind of batch. Each keeps its own augmentor, transform and
    `on_error`, and the Mix shuffles if any of them does.

    Args:
        datasets: A list of datasets or other mixes, or a dict of them by name. With names, the weights and the sources
            may change when a run is resumed.
        weights: The relative shares, as a list or by name.
        temperature: Makes shares follow `size ** (1 / temperature)`, so values above 1 favour small datasets. At 2,
            datasets of 900 and 100 samples are mixed 3 to 1.
        round_robin: Give the datasets equal shares, and take their samples in turn unless bucketing reorders them.
        by: The unit of shares and sizes: `"samples"`, `"hours"` or `"tokens"`. Hours and tokens are turned into counts
            of samples by each dataset's mean.
        schedule: Weights that change as the run goes on. It maps an amount that all ranks together have consumed, in
            the unit of `by`, to the weights from there on. It starts at 0, and needs a `Loader`.
        max_repeats: How many times over a dataset may be read in the whole run, as one number or as some by name. After
            that, the others share its weight. It needs a `Loader`.
        epoch_size: The samples of an epoch, over all ranks. By default it is the sum of the datasets' lengths. A run by
            `steps` has no use for it.
        seed: The seed of the order. By default it is the first dataset's.

    Attributes:
        shares (list[int]): The number of samples that each dataset gives in the first epoch.

    Example:
        ```python
        mix = td.Mix({"web": web, "code": code}, by="tokens", schedule={0: [7, 3], 900e9: [3, 7]})
        loader = td.Loader(mix, batch_size=8, steps=500_000)
        ```
    """

    def __init__(
        self,
        datasets: Iterable[Dataset] | Mapping[str, Dataset],
        weights: Weights | None = None,
        *,
        temperature: float | None = None,
        round_robin: bool = False,
        by: str = "samples",
        schedule: Mapping[float, Weights] | None = None,
        max_repeats: float | Mapping[str, float] | None = None,
        epoch_size: int | None = None,
        seed: int | None = None,
    ) -> None:
        named = _named(datasets)
        self._names, self.datasets = list(named), list(named.values())
        self._is_named: bool = isinstance(datasets, Mapping) and all(mix._is_named for mix in self._inner_mixes())
        if sum([weights is not None, temperature is not None, bool(round_robin), schedule is not None]) > 1:
            raise ValueError("Give at most one of weights, temperature and round_robin, or else a schedule")
        if arguments.one_of("by", by, UNITS) != "samples" and round_robin:
            raise ValueError(f'round_robin takes samples in turn; for equal {by}, give equal weights with by="{by}"')
        if any(isinstance(dataset, CatalogDataset) and dataset._is_sampled for dataset in self.datasets):
            raise ValueError("A Mix does its own sampling, so give it datasets without resampled, choose or resample")
        if any(len(mix._stints) > 1 for mix in self._inner_mixes()):
            raise ValueError("A Mix with a schedule cannot be part of another. Give the schedule to the outer Mix.")
        first = self.datasets[0]
        super().__init__(
            max(dataset.shuffle_n for dataset in self.datasets),
            *(first.shard_strategy, first.global_rank, first.world_size),
            first.seed if seed is None else seed,
        )
        agreement.require_same_ranks(self.datasets)
        self.engine_traits = agreement.shared_traits(self._leaves())

        self._by = by
        self._round_robin = round_robin
        self._repeats = checked_repeats(max_repeats, self._names)
        self._weights = None if weights is None else checked_weights(weights, self._names)
        self._schedule = None if schedule is None else checked_schedule(schedule, self._names)
        self._temperature = None if temperature is None else arguments.positive("temperature", temperature)
        self._epoch_size = None if epoch_size is None else arguments.whole("epoch_size", epoch_size, 1)
        self._share_out()
        self._warn_of(self._recipe().first_epoch())

    def __len__(self) -> int:
        return self._size

    def get(self, key: str) -> Any:
        """Read one sample by its key.

        Args:
            key: The source's name or its place in the list, a slash, and the key there, such as `"clean/utt7"` or
                `"0/utt7"`.

        Raises:
            KeyError: No sample has that key.
        """
        sources, (name, lap) = self._sources(), self._split_key(str(key))
        if (draw := sources.find(name)) is None:
            names = ", ".join(f"{source.name}/" for source in sources.sources[:20])
            raise KeyError(f"No sample of this Mix has the key {key!r}. Its keys start with their source: {names}")
        return self._read_one(sources, draw, lap)

    def _share_out(self) -> None:
        """Work out all that depends on the datasets' sizes."""
        cost, costs = UNITS[self._by].cost, SourceCosts(self._sources())
        self._leaf_means = [1.0 if cost is None else _mean(costs, cost, at) for at in range(len(self._leaves()))]
        lengths = np.array([len(dataset) for dataset in self.datasets])
        self._stints: list[Stint] = self._stints_of(lengths)
        self._size = self._epoch_size or int(lengths.sum())
        first_epoch = self._recipe().first_epoch()
        if self._epoch_size is None:
            self._size = sum(first_epoch)  # Less than all lengths only if max_repeats leaves no more.
        self.shares = [sum(own) for own in self._by_dataset(first_epoch)]

    def _at_length(self, length: int) -> Self:
        other = self._copy()
        other.datasets = [dataset._at_length(length) for dataset in self.datasets]
        if self.engine_traits.refit_length is not None:
            other.engine_traits = replace(self.engine_traits, refit_length=length)
        other._share_out()
        return other

    def _leaves(self) -> list[CatalogDataset]:
        """The datasets at the bottom of any nesting."""
        return [leaf for dataset in self.datasets for leaf in _leaves_of(dataset)]

    def _inner_mixes(self) -> list["Mix"]:
        return [dataset for dataset in self.datasets if isinstance(dataset, Mix)]

    def _by_dataset(self, of_leaves: Iterable[T]) -> list[list[T]]:
        """A value for each leaf, as a list for each of `datasets`."""
        values = iter(of_leaves)
        return [list(itertools.islice(values, len(_leaves_of(dataset)))) for dataset in self.datasets]

    def _leaf_shares(self, size: int, weights: Sequence[float] | None = None) -> list[int]:
        """How many of `size` samples each leaf gives, under these weights or else the first."""
        shares = []
        for dataset, count in zip(self.datasets, apportion(size, weights or self._stints[0].weights), strict=True):
            shares += dataset._leaf_shares(count) if isinstance(dataset, Mix) else [count]
        return shares

    def _leaf_repeats(self) -> list[float]:
        """How many times over each leaf may be read."""
        repeats = []
        for dataset, own in zip(self.datasets, self._repeats, strict=True):
            repeats += [min(own, inner) for inner in dataset._leaf_repeats()] if isinstance(dataset, Mix) else [own]
        return repeats

    def _stints_of(self, lengths: Ints) -> list[Stint]:
        """The weights of `datasets` in samples, with the amounts from which they hold."""
        leaf_means = zip(self.datasets, self._by_dataset(self._leaf_means), strict=True)
        unit = np.array([_mean_of(dataset, means) for dataset, means in leaf_means])
        if self._schedule is not None:
            return [Stint(start, (own / unit).tolist()) for start, own in self._schedule]
        if self._weights is not None:
            shares = self._weights / unit
        elif self._temperature is not None:
            sizes = lengths * unit
            shares = (sizes / sizes.max()) ** (1 / self._temperature) / unit
        else:
            shares = np.ones(len(lengths)) if self._round_robin else lengths
        return [Stint(0, shares.tolist())]

    def _recipe(self) -> Recipe:
        limits = zip(self._leaves(), self._leaf_repeats(), strict=True)
        return Recipe(
            self._leaf_shares(self._size),
            # In an epoch that is large enough, the shares are the weights.
            [Stint(start, self._leaf_shares(UNLIMITED, weights)) for start, weights in self._stints],
            [mean / UNITS[self._by].size for mean in self._leaf_means],
            [int(min(leaf._size * repeats, UNLIMITED)) for leaf, repeats in limits],
            self._round_robin,
        )

    def _warn_of(self, first_epoch: list[int]) -> None:
        recipe, names = self._recipe(), [source.name for source in self._sources().sources]
        wanted = zip(recipe.stints[0].weights, recipe.shares, strict=True)
        if unused := [number for number, (ever, now) in enumerate(wanted) if ever and not now]:
            warnings.warn(
                f"The shares of source(s) {unused} round to no sample in an epoch of {self._size}, so they are never "
                "used. Raise epoch_size or their weights.",
                stacklevel=3,
            )
        laps = {name: count / leaf._size for name, count, leaf in zip(names, first_epoch, self._leaves(), strict=True)}
        if often := [f"{name!r} {own:,.1f} times" for name, own in laps.items() if own > _MANY_REPEATS]:
            warnings.warn(
                f"An epoch of this Mix repeats {', '.join(often[:5])}{' and others' * (len(often) > 5)}, which a model "
                "may learn by heart. Lower their weights or epoch_size, or set max_repeats.",
                stacklevel=3,
            )

    def _sources(self) -> Sources:
        return Sources(
            [
                source._replace(name=name if source.name is None else f"{name}/{source.name}")
                for name, dataset in zip(self._names, self.datasets, strict=True)
                for source in dataset._sources().sources
            ]
        )

    def _population(self) -> Mixture:
        if self._recipe().changes:
            raise ConfigError(
                "A Mix with a schedule or max_repeats cannot be iterated directly. Give it to a td.Loader."
            )
        return Mixture([leaf._shards() for leaf in self._leaves()], self._leaf_shares(len(self)), self._round_robin)

    def _describe(self) -> object:
        return self._describe_with([leaf._digest for leaf in self._leaves()])

    def _describe_with(self, digests: list[str]) -> object:
        recipe = self._recipe()
        changes = [recipe.stints, recipe.units, recipe.most] if recipe.changes else []
        return [self._round_robin, list(zip(digests, recipe.shares, strict=True)), *changes]

    def _further_columns(self) -> list[str]:
        return sorted({name for leaf in self._leaves() for name in leaf._further_columns()})

    def _depends_on(self, column: str) -> bool:
        return any(leaf._depends_on(column) for leaf in self._leaves())

    def _describe_column(self, name: str) -> object:
        """Over every source that has the column, so that the state stays small however many there are."""
        return [leaf._describe_column(name) if name in leaf._further_columns() else None for leaf in self._leaves()]

    def _inherited_collate_fn(self) -> CollateFn | None:
        """This is asked only when it is needed, since a Loader's own `collate_fn` settles any difference."""
        firsts = [_leaves_of(dataset)[0] for dataset in self.datasets]
        return agreement.shared_collate_fn(self._names, self.datasets, firsts)


def _named(datasets: object) -> dict[str, Dataset]:
    """The datasets by their names or, in a list, by their places."""
    named: dict[Any, Any] = {}
    if isinstance(datasets, Mapping):
        named = dict(datasets)
    elif isinstance(datasets, Iterable) and not isinstance(datasets, Dataset):
        named = {str(place): dataset for place, dataset in enumerate(datasets)}
    if not named or not all(isinstance(dataset, Dataset) for dataset in named.values()):
        raise ValueError(f"datasets must be a list of this package's datasets, or a dict of them, got {datasets!r}")
    if not all(isinstance(name, str) and name and "/" not in name for name in named):
        raise ValueError(f"The names in a Mix must be text without a slash, since keys start so, got {list(named)}")
    return named


def _leaves_of(dataset: Dataset) -> list[CatalogDataset]:
    assert isinstance(dataset, Mix | CatalogDataset)
    return dataset._leaves() if isinstance(dataset, Mix) else [dataset]


def _mean(costs: SourceCosts, name: str, source: int) -> float:
    what = "duration" if name == Cost.SECONDS else "number of tokens"
    return arguments.positive(f"a dataset's mean {what}", costs.mean(name, source))


def _mean_of(dataset: Dataset, leaf_means: list[float]) -> float:
    if not isinstance(dataset, Mix):
        return leaf_means[0]
    shares = zip(leaf_means, dataset._leaf_shares(len(dataset)), strict=True)
    return sum(mean * count for mean, count in shares) / len(dataset)
