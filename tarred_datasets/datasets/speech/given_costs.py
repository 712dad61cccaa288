"""The `costs` of an `AudioDataset`: for each name, a field or a function of the line."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.datasets.speech.line_costs import LineCost
from tarred_datasets.engine.costs import ShardCost
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ManifestError

CostOfLine = str | Callable[[Mapping[str, Any]], float]


def given_cost(rows: ListedRows, name: str, source: CostOfLine) -> LineCost:
    return LineCost(rows, partial(_cost_of, name, source), None if callable(source) else ["field", source])


def capped(costs: ShardCost | None, most: float) -> ShardCost | None:
    """The costs of parts that are at most so long."""
    if costs is None or most >= costs.histogram.tops[-1]:
        return costs
    old, parts = costs.histogram, costs.through(partial(np.minimum, most))
    # Tops are rounded up, so they are scaled to the true total. A part that is cut is exactly as long as the cap.
    rows = old.counts.sum(axis=0, dtype=np.int64)
    scaled = old.tops * (old.total / math.fsum(old.tops * rows))
    total = math.fsum(np.minimum(scaled, most) * rows)
    return ShardCost(replace(parts.histogram, total=total), parts.of_shard)


def _cost_of(name: str, source: CostOfLine, line: Line) -> float:
    """A line's number under a field, the length of its list there, or what a function gives."""
    value = source(line) if callable(source) else line.get(source)
    if isinstance(source, str) and isinstance(value, list):
        value = len(value)
    if not isinstance(value, numbers.Real | None):
        raise ManifestError(f"{line.place} gives {value!r:.100} for the cost {name!r}. Give a number.")
    return np.nan if value is None else float(value)
