"""Whether the datasets of a Mix collate alike."""

from functools import partial
from typing import Any, NamedTuple

from tarred_datasets.engine.catalog_dataset import CatalogDataset
from tarred_datasets.engine.collation.padding import is_direct
from tarred_datasets.engine.dataset import Dataset


class Collating(NamedTuple):
    """How a dataset collates, apart from which dataset the function is bound to."""

    code: object
    settings: tuple[object, ...]

    @classmethod
    def of(cls, function: Any, leaf: CatalogDataset) -> "Collating":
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
