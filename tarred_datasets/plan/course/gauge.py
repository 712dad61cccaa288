"""What a set-up makes of the sources: the weight of each shard, and the size and the steps of a window."""

from dataclasses import asdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.bounds import spare_weight_between
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.corpus import Corpora, Corpus
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.plan.limits import FULL_BATCH, SOURCE_NUMBER, Limits
from tarred_datasets.plan.setup import Setup
from tarred_datasets.plan.window_size import LEAST_WINDOW_SHARDS, window_rows

_SHARDS_AT_ONCE = 512  # Bounds the temporary copy of a histogram. No plan depends on it.
_ROWS_AT_ONCE = 1 << 20  # The same for rows.
_COARSE_WEIGHT = 1 << 12


class Scale(NamedTuple):
    """One source under one set-up. No shard is heavier than its `weights` says.

    No rows of a shard weigh more than their share of that, by count, plus `excess`. All limits are within `limits`.
    """

    weights: Ints
    excess: int
    limits: tuple[int, int]


def caps_of(setup: Setup) -> Setup:
    """The part of a set-up that says what fits in a batch."""
    caps = ("batch_size", "batch_duration", "batch_tokens", "quadratic_duration", "bucket_duration_bins")
    return Setup(**{name: getattr(setup, name) for name in (*caps, "bucket_batch_size", "source_batch_size")})


class Gauge:
    """It adds to `scales`, which gauges of the same caps may share."""

    def __init__(self, corpora: Corpora, setup: Setup, scales: dict[str, Scale]) -> None:
        self.corpora = corpora
        self.setup = setup
        self._caps = caps_of(setup)
        self._scales = scales

    def weights(self, draws: Ints) -> Ints:
        """The part of a batch that each draw takes up."""
        return ceil_div(FULL_BATCH, self._limits(draws % self.corpora.rows)).astype(np.int64)

    def scale(self, corpus: Corpus) -> Scale:
        """From the shards' summaries. Where those cannot tell, as of two costs at once, it takes one cached pass."""
        if corpus.name not in self._scales:
            names = sorted(self._caps.costs - {"length"} if self._has_lengths else ())
            scale = self._from_histogram(corpus, names) if len(names) < 2 else None
            if scale is None:
                stored = self.corpora.costs.remembered(
                    corpus.number, names, asdict(self._caps), lambda: _flat(self.exact_scale(corpus))
                )
                scale = Scale(stored[3:], int(stored[0]), (int(stored[1]), int(stored[2])))
            self._scales[corpus.name] = scale
        return self._scales[corpus.name]

    def exact_scale(self, corpus: Corpus) -> Scale:
        """From every row's costs. Its `excess` holds only for rows that are next to each other."""
        bounds = corpus.shards.bounds.astype(np.int64)
        weights, excess, least, most = np.zeros(len(bounds) - 1, np.int64), 0, FULL_BATCH, 1
        filled = np.flatnonzero(np.diff(bounds))
        for shards in np.split(filled, np.flatnonzero(np.diff(bounds[filled] // _ROWS_AT_ONCE)) + 1):
            limit = self._limits(corpus.rows_in(bounds[shards], bounds[shards + 1]))
            own, rows = ceil_div(FULL_BATCH, limit).astype(np.int64), bounds[shards + 1] - bounds[shards]
            weights[shards] = np.add.reduceat(own, np.cumsum(rows) - rows)
            above_mean = np.cumsum(own - np.repeat(weights[shards] / rows, rows))  # It is 0 at each shard's end.
            excess = max(excess, int(np.ptp(above_mean)) + 1)
            least, most = min(least, int(limit.min())), max(most, int(limit.max()))
        return Scale(weights, excess, (least, most))

    def spare_weight(self, scales: list[Scale], draws: int) -> int:
        """What so many draws of these sources are allowed beyond their weight, once they are sorted."""
        smallest = min(scale.limits[0] for scale in scales)
        largest = min(max(scale.limits[1] for scale in scales), draws)
        return spare_weight_between(smallest, largest, self._caps)

    @property
    def window_spare(self) -> int:
        """The most steps that a window has beyond its weight."""
        return ceil_div(self._window_spare_weight, FULL_BATCH) + 1

    @cached_property
    def window_rows(self) -> int:
        corpora, setup = self.corpora, self.setup
        wanted = window_rows(corpora, setup.window, setup.bucketing)
        if not setup.by_count:
            weight = sum(int(self.scale(corpus).weights.sum()) for corpus in corpora.named.values())
            wanted = max(wanted, sizes.BATCHES_PER_SPARE * self.window_spare * FULL_BATCH * corpora.rows // weight)
        # The windows of one round must span enough shards between them, however large those are.
        enough_shards = LEAST_WINDOW_SHARDS * ceil_div(corpora.rows, corpora.shards) // setup.streams
        return min(wanted, max(sizes.MOST_WINDOW_ROWS, enough_shards, setup.window))

    def rounds(self, draws: int) -> int:
        """How many windows each stream has of so many draws."""
        return max(draws // (self.setup.streams * self.window_rows), 1)

    def window_steps(self, weight: int, rounds: int) -> int:
        """The steps in which windows that weigh so much together are sure to fit."""
        slack = weight // sizes.SLACK if self.setup.shuffle else 0
        per_window = ceil_div(weight + slack, self.setup.streams * rounds)
        return rounds * ceil_div(per_window + self._window_spare_weight, FULL_BATCH)

    @cached_property
    def _window_spare_weight(self) -> int:
        """`spare_weight` of a window, and room for the last row of each of its pieces, which may overhang."""
        scales = list(map(self.scale, self.corpora.named.values()))
        heaviest_rows = [ceil_div(FULL_BATCH, scale.limits[0]) for scale in scales]
        overhang = sum(heaviest_rows) + (LEAST_WINDOW_SHARDS + 1) * max(heaviest_rows)
        return self.spare_weight(scales, FULL_BATCH) + overhang

    @property
    def _has_lengths(self) -> bool:
        setup = self.setup
        return bool(setup.batch_duration or setup.batch_tokens or setup.bucket_duration_bins)

    def _limits(self, rows: Ints) -> Ints:
        return Limits(self._caps, lambda name: self.corpora.costs.costs_at(name, rows), len(rows)).limit

    def _from_histogram(self, corpus: Corpus, names: list[str]) -> Scale | None:
        """None if too much of the weight is in doubt, because many rows are in cells that reach into several bins."""
        rows = np.diff(corpus.shards.bounds)
        tops: Floats = np.zeros(1)
        counts: Ints = rows[:, None]
        if names:
            histogram = self.corpora.costs.histogram(names[0], corpus.number)
            tops, counts = histogram.tops, histogram.counts
        lowest, highest = self._limits_of(tops, corpus), self._limits_of(tops, corpus)
        bin_tops = np.array([top for (top,) in self._caps.bucket_duration_bins if top < tops[-1]])
        np.minimum.at(lowest, tops.searchsorted(bin_tops), self._limits_of(bin_tops, corpus))
        np.maximum.at(highest, tops.searchsorted(bin_tops), self._limits_of(bin_tops, corpus))
        cell_weights = ceil_div(FULL_BATCH, lowest), ceil_div(FULL_BATCH, highest)
        chunks = (counts[first : first + _SHARDS_AT_ONCE] for first in range(0, len(rows), _SHARDS_AT_ONCE))
        weights, least_weights, excess = np.concatenate([_weighed(own, *cell_weights) for own in chunks], axis=1)
        if int((weights - least_weights).sum()) * sizes.MOST_DOUBT > int(weights.sum()):
            return None
        most = max(*highest, *self._limits_of(tops[:1] / 2, corpus))  # Half the first top is less than any row costs.
        return Scale(weights, int(excess.max()), (int(lowest.min()), int(most)))

    def _limits_of(self, costs: Floats, corpus: Corpus) -> Ints:
        source = np.full(len(costs), corpus.number, float)
        limits = Limits(self._caps, lambda name: source if name == SOURCE_NUMBER else costs, len(costs))
        return limits.limit.astype(np.int64)


def _weighed(counts: Ints, most: Ints, least: Ints) -> Ints:
    """Given the most and the least that a row of each cell weighs: the same of each shard, and a bound on its excess.

    That bound is half of the shard's rows times their standard deviation.
    """
    # Whole numbers below 2**53 are exact as floats in any order of summing, and floats multiply far faster.
    coarse = ceil_div(most, _COARSE_WEIGHT)  # Small enough to be squared.
    columns = np.stack([np.ones(len(most)), most, least, coarse, coarse * coarse], 1)
    rows, heaviest, lightest, coarse_sum, coarse_squares = (counts.astype(np.float64) @ columns).T
    spread = np.sqrt(np.maximum(rows * coarse_squares - coarse_sum * coarse_sum, 0))
    return np.stack([heaviest, lightest, (spread + rows + 2) // 2 * _COARSE_WEIGHT]).astype(np.int64)


def _flat(scale: Scale) -> Ints:
    return np.concatenate([[scale.excess, *scale.limits], scale.weights])
