"""Random, repeatable splits of a dataset."""

import json
import math
import numbers
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.engine.catalog_dataset import CatalogDataset
from tarred_datasets.errors import ManifestError
from tarred_datasets.plan.hashing import Ints, Use, derive, permutation
from tarred_datasets.plan.mixing import apportion

D = TypeVar("D", bound=CatalogDataset)


def random_split(dataset: D, lengths: Iterable[float], seed: int = 0, by: str | None = None) -> list[D]:
    """Split a dataset at random into parts that share no sample. They are the same on every rank and machine.

    Args:
        dataset: A single dataset. Split before mixing.
        lengths: The size of each part, as counts that sum to the dataset's length or as fractions that sum to 1.
        seed: Another seed gives other parts.
        by: A key of the manifest, such as `"speaker"`. Lines that agree in it stay in one part, and the lengths are met
            as nearly as that allows.

    Returns:
        A dataset of the same class for each of `lengths`. No data is copied.

    Example:
        ```python
        train, valid = td.random_split(dataset, [0.75, 0.25], by="speaker")
        ```
    """
    if not isinstance(dataset, CatalogDataset):
        raise ValueError(f"dataset must be a single dataset (split before mixing), got {type(dataset).__name__}")
    wanted = _lengths(list(lengths), dataset._size)
    group = np.arange(dataset._size) if by is None else _groups(dataset, by)
    sizes = np.bincount(group)
    if len(sizes) < len(wanted):
        raise ValueError(f"{len(sizes)} distinct value(s) of {by!r} cannot fill {len(wanted)} parts")
    order = permutation(derive(arguments.whole("seed", seed, None), Use.SPLIT), len(sizes))
    ends, part, start = np.cumsum(sizes[order]), np.empty(len(sizes), int), 0
    for number, target in enumerate(np.cumsum(wanted)):
        # The border nearest the target, leaving a group for this part and for each later one.
        nearest, later_parts = int(np.abs(ends - target).argmin()), len(wanted) - 1 - number
        stop = min(max(nearest, start) + 1, len(sizes) - later_parts)
        part[order[start:stop]] = number
        start = stop
    return [dataset.select(part[group] == number) for number in range(len(wanted))]


def _lengths(given: list[float], total: int) -> list[int]:
    for length in given:
        arguments.positive("each of lengths", length)
    if all(isinstance(length, numbers.Integral) for length in given) and sum(given) == total:
        return [int(length) for length in given]
    if not math.isclose(sum(given), 1, abs_tol=1e-6):
        raise ValueError(f"lengths must be counts that sum to {total}, or fractions that sum to 1, got {given!r}")
    if total < len(given):
        raise ValueError(f"{total} sample(s) cannot fill {len(given)} parts")
    return apportion(total, [float(fraction) for fraction in given])


def _groups(dataset: CatalogDataset, key: str) -> Ints:
    numbers: dict[str, int] = {}
    group = np.empty(dataset._size, int)
    for index, line in enumerate(dataset._records()):
        if (value := line[key]) is None:
            raise ManifestError(
                f"The line of {line['file_id']!r} has no {key!r} to split by. Add it, or select others."
            )
        name = value if isinstance(value, str) else json.dumps(value, default=str)
        group[index] = numbers.setdefault(name, len(numbers))
    return group
