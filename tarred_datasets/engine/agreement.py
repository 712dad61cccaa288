"""What the datasets of a Mix must have in common: their ranks, their kind of batch and their collation."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tarred_datasets.engine.catalog_dataset import CatalogDataset
from tarred_datasets.engine.collation.padding import is_direct
from tarred_datasets.engine.dataset import CollateFn, Dataset
from tarred_datasets.engine.traits import Traits


def require_same_ranks(datasets: Iterable[Dataset]) -> None:
    ranks = ((dataset.shard_strategy, dataset.global_rank, dataset.world_size) for dataset in datasets)
    _require_same("shard_strategy, global_rank and world_size", ranks)


def shared_traits(leaves: list[CatalogDataset]) -> Traits:
    each = [leaf.engine_traits for leaf in leaves]
    formats = (leaf.engine_traits.batch_format or type(leaf).collate.__qualname__ for leaf in leaves)
    _require_same("kind of batch", formats)
    if len({traits.vocabulary() for traits in each if traits.vocabulary} - {None}) > 1:
        warnings.warn(
            "The datasets of this Mix have different labels or tokenizers, so one token ID means different things "
            "within a batch. Give them all the same.",
            stacklevel=3,
        )
    return Traits(
        sample_rate=each[0].sample_rate,
        refit_length=next(filter(None, (traits.refit_length for traits in each)), None),
        has_documents=each[0].has_documents,
        whole_batches=each[0].whole_batches,
        padded_costs=each[0].padded_costs,
        least_window=max(traits.least_window for traits in each),
    )


def shared_collate_fn(
    names: Sequence[str], datasets: Sequence[Dataset], first_leaves: Sequence[CatalogDataset]
) -> CollateFn | None:
    """What all of the datasets collate with. None stands for their `collate`."""
    own = [dataset._chosen_collate_fn() for dataset in datasets]
    used = list(map(_Collating.of, own, first_leaves))
    for name, collating in zip(names, used, strict=True):
        if collating != used[0]:
            raise ValueError(
                f"The datasets of a Mix must collate alike, but {names[0]!r} uses {used[0]} and {name!r} uses "
                f"{collating}. Give them the same, or give the Loader a collate_fn."
            )
    return own[0]


def _require_same(what: str, values: Iterable[object]) -> None:
    if len(distinct := list(dict.fromkeys(values))) > 1:
        raise ValueError(f"The datasets of a Mix must have the same {what}, got {distinct[0]} and {distinct[1]}")


class _Collating(NamedTuple):
    """How a dataset collates, apart from which dataset the function is bound to."""

    code: object
    settings: tuple[object, ...]

    @classmethod
    def of(cls, function: Any, leaf: CatalogDataset) -> "_Collating":
        """`function` is None for the leaf's `collate`."""
        if function is None:
            return cls(getattr(leaf.collate, "__func__", leaf.collate), ())
        if isinstance(function, partial):
            inner = cls.of(function.func, leaf)
            return cls(inner.code, (*inner.settings, *function.args, *sorted(function.keywords.items())))
        if getattr(function, "__func__", None) is Dataset.collate_fn:  # It only passes the batch on.
            function = function.__self__._collate_fn
        settings = leaf.engine_traits.collation_settings if is_direct(function) else ()
        return cls(getattr(function, "__func__", function), settings)

    def __str__(self) -> str:
        return f"{getattr(self.code, '__qualname__', self.code)}{self.settings or ''}"
