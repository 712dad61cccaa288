"""Which lines a section with `use_lhotse: true` keeps."""

import math
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tarred_datasets.config.request import as_list
from tarred_datasets.config.section import Section
from tarred_datasets.datasets.speech.lhotse_batches import LhotseStyleDataset
from tarred_datasets.engine.subsets import passing
from tarred_datasets.formats import columns
from tarred_datasets.plan.hashing import Floats

Mask = NDArray[np.bool_]

_STATUS = "validation_status"
_LEAST_SECONDS = 1e-9  # Stands in for a length of 0, which cannot be divided by.


class LhotseFilters:
    """NeMo truncates a clip before it filters, so every limit here sees the truncated length."""

    def __init__(self, section: Section) -> None:
        get = section.get
        self._section = section
        self._status = get("keep", "pass")
        self._truncation = get("truncate_duration") or math.inf
        self._shortest = get("min_duration", 0)
        self._longest = get("max_duration", math.inf)
        # Without sizes, bins only group the clips, and there is one more bucket for those past the last.
        self._bins = [as_list(own) for own in get("bucket_duration_bins") or []] if get("bucket_batch_size") else []
        self._has_token_bins = bool(self._bins) and all(len(bounds) == 2 for bounds in self._bins)
        self._strict = self._has_token_bins and get("bucketing_2d_strict_mode", True)
        self._token_limits = self._read_token_limits()
        self._max_tps_of_bins = self._read_max_tps_of_bins()

    @property
    def max_duration(self) -> float | None:
        """The limit on the durations in the manifest. There is none if truncation brings every clip within it."""
        return None if self._truncation <= self._longest else self._longest

    def apply(self, dataset: LhotseStyleDataset) -> LhotseStyleDataset:
        """The dataset less what the filters drop, which is counted in `stats.filtered`."""
        masks = self._by_duration(dataset) | self._by_status(dataset)
        masks = {reason: mask for reason, mask in masks.items() if not mask.all()}
        if self._token_limits or self._bins:
            masks |= self._by_tokens_and_bins(dataset)
        return passing(dataset, masks) if masks else dataset

    def _read_token_limits(self) -> dict[str, float]:
        keys = ["min_tokens", "max_tokens"]
        if self._section.get("pretokenize", True):  # NeMo has no tokens to count by the second without it.
            keys += ["min_tps", "max_tps"]
        given = self._section.given(keys).items()
        return {key: limit for key, limit in given if isinstance(limit, int | float) and 0 < limit < math.inf}

    def _read_max_tps_of_bins(self) -> list[float] | None:
        limits = self._section.get("max_tps")
        if not limits or not isinstance(limits, list):
            return None
        if self._strict and len(limits) == len(self._bins):
            return [math.inf if limit is None else limit for limit in limits]
        if self._strict:
            remedy = f"It has {len(limits)} limits. Give one for each of the {len(self._bins)} bucket_duration_bins"
        else:
            remedy = (
                "A list needs [duration, tokens] pairs in bucket_duration_bins, bucket_batch_size and "
                "bucketing_2d_strict_mode. Set those"
            )
        warnings.warn(f"In {self._section}, max_tps is ignored. {remedy}, or give a single number.", stacklevel=1)
        self._section.account["max_tps"] = "has no effect here"
        return None

    def _seconds(self, dataset: LhotseStyleDataset) -> Floats:
        return np.minimum(dataset.cost("seconds"), self._truncation)

    def _by_duration(self, dataset: LhotseStyleDataset) -> dict[str, Mask]:
        """For what the manifest cannot tell: clips that are truncated, or whose duration is null."""
        if self._shortest <= 0 and self.max_duration is None:
            return {}
        if self._shortest <= self._truncation and not dataset.rows.kept.tally.unknown[dataset.rows.pages].any():
            return {}
        seconds = self._seconds(dataset)
        return {"min_duration": seconds >= self._shortest, "max_duration": seconds <= self._longest}

    def _by_status(self, dataset: LhotseStyleDataset) -> dict[str, Mask]:
        """A line without a status passes. A source's tag stands for the status of all its lines."""
        if _STATUS in dataset.tags or _STATUS not in dataset.rows.column_names:
            is_kept = dataset.tags.get(_STATUS) in (None, self._status)
            return {} if is_kept else {"keep": np.zeros(len(dataset.rows), bool)}
        column = dataset.rows.whole_column(_STATUS)
        if column.type == pa.large_string():
            passes = pc.equal(column, self._status).fill_null(True).to_numpy(zero_copy_only=False)
        else:
            passes = np.array([status in (None, self._status) for status in columns.values(column)])
        return {"keep": passes[dataset.rows.entries()]}

    def _by_tokens_and_bins(self, dataset: LhotseStyleDataset) -> dict[str, Mask]:
        seconds = self._seconds(dataset)
        tokens = dataset.cost("tokens") if self._token_limits or self._has_token_bins else np.zeros_like(seconds)
        per_second = tokens / np.maximum(seconds, _LEAST_SECONDS)
        masks = {}
        for key, limit in self._token_limits.items():
            measure = per_second if key.endswith("tps") else tokens
            masks[key] = measure >= limit if key.startswith("min") else measure <= limit
        if not self._bins:
            return masks

        # With the bins [1, 5] and [2, 9], a clip of 0.8 s and 7 tokens fits the second. Strict mode drops it, since
        # only the bins of the shortest duration that holds the clip may take it.
        own_bin = _first_bin(self._bins, seconds, tokens)
        masks["fits_no_bucket"] = own_bin < len(self._bins)
        if self._strict:
            durations = np.array([*(bounds[0] for bounds in self._bins), math.inf])
            masks["bucketing_2d_strict_mode"] = durations[own_bin] == durations[np.searchsorted(durations, seconds)]
        if self._max_tps_of_bins:
            masks["max_tps"] = per_second <= np.array([*self._max_tps_of_bins, math.inf])[own_bin]
        return masks


def _first_bin(bins: list[list[float]], seconds: Floats, tokens: Floats) -> NDArray[np.int32]:
    """The first bin that holds each clip, or one past the last if none does."""
    first = np.full(len(seconds), len(bins), np.int32)
    for number in reversed(range(len(bins))):
        longest, most_tokens = [*bins[number], math.inf][:2]
        first[(seconds <= longest) & (tokens <= most_tokens)] = number
    return first
