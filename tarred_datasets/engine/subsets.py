"""Datasets that are made from another, such as subsets whose left-out samples are counted in `stats.filtered`."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.engine.catalog_dataset import CatalogDataset
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import NothingLeft
from tarred_datasets.plan.hashing import Ints

D = TypeVar("D", bound=CatalogDataset)


def passing(dataset: D, masks: Mapping[str, NDArray[np.bool_]]) -> D:
    """The samples that pass every mask, with the others counted under the name of the first that they fail."""
    keep, filtered = np.ones(dataset._size, bool), {}
    for reason, mask in masks.items():
        filtered[reason] = int(np.count_nonzero(keep & ~mask))
        keep &= mask
    if not keep.any():
        raise NothingLeft(f"None of the {len(keep)} samples is left (left out: {filtered}). Loosen those limits.")
    return counting(dataset.select(keep), filtered)


def counting(dataset: D, filtered: Mapping[str, int]) -> D:
    """The same samples, in a dataset that also reports these counts."""
    other = dataset._copy()
    other._filtered = {**dataset._filtered, **filtered}
    return other


def over(dataset: D, rows: Rows, chosen: Ints | None) -> D:
    """A dataset like this one, of the chosen ones of those rows, or with None of all."""
    other = dataset._copy()
    other.rows, other._chosen = rows, chosen
    return other


def subset_rows(dataset: CatalogDataset) -> Ints | None:
    """`chosen_rows`, or None where the dataset is no subset."""
    return dataset._chosen


def chosen_rows(dataset: CatalogDataset) -> Ints:
    """The row of each of the dataset's samples."""
    return np.arange(dataset._size) if dataset._chosen is None else dataset._chosen
