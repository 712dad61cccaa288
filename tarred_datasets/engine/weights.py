"""The arguments of a Mix that say how much each dataset gives."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.engine.costs import Cost
from tarred_datasets.plan.hashing import Floats

Weights: TypeAlias = Iterable[float] | Mapping[str, float]


class Unit(NamedTuple):
    """It is `size` of this cost, or of samples if there is none."""

    cost: str | None
    size: int


UNITS = {"samples": Unit(None, 1), "hours": Unit(Cost.SECONDS.value, 3600), "tokens": Unit(Cost.TOKENS.value, 1)}


def checked_weights(given: Weights, names: list[str], argument: str = "weights") -> Floats:
    if not isinstance(given, Iterable) or (isinstance(given, Mapping) and set(given) != set(names)):
        raise ValueError(f"{argument} must have one number for each of {names}, got {given!r}")
    weights = [given[name] for name in names] if isinstance(given, Mapping) else list(given)
    if len(weights) != len(names) or not any(weights):
        raise ValueError(
            f"{argument} must have one number for each of the {len(names)} datasets, not all 0, got {weights!r}"
        )
    return np.array([0.0 if own == 0 else arguments.positive("each weight that is not 0", own) for own in weights])


def checked_schedule(given: Mapping[float, Weights], names: list[str]) -> list[tuple[float, Floats]]:
    """Each amount with its weights, in ascending order."""
    is_amount = isinstance(given, Mapping) and all(
        isinstance(key, numbers.Real) and 0 <= key < math.inf for key in given
    )
    if not is_amount or 0 not in given:
        raise ValueError(
            "schedule must map amounts to the weights that hold from there on, starting at 0, as in "
            f"{{0: [7, 3], 1e9: [3, 7]}}, got {given!r}"
        )
    return [(float(start), checked_weights(given[start], names, f"schedule[{start!r}]")) for start in sorted(given)]


def checked_repeats(given: float | Mapping[str, float] | None, names: list[str]) -> list[float]:
    """A limit for each dataset, which is infinite where none is given."""
    limits = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if unknown := [name for name in limits if name not in names]:
        raise ValueError(
            f"max_repeats names {unknown[0]!r}, which is no dataset of the Mix. {arguments.nearest(unknown[0], names)}"
        )
    return [
        math.inf if limits.get(name) in (None, math.inf) else arguments.positive("max_repeats", limits[name])
        for name in names
    ]
