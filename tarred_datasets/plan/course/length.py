"""The most that an epoch can weigh, however far the run has come. That is what lets all epochs have one length."""

from collections.abc import Iterator, Sequence

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.corpus import ORDERS, Corpus
from tarred_datasets.plan.course.gauge import Gauge, Scale
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.recipe import UNLIMITED, Recipe
from tarred_datasets.plan.course.stretch import SourceStretch
from tarred_datasets.plan.course.surveyor import Surveyor
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.limits import FULL_BATCH
from tarred_datasets.plan.setup import Setup


def length_bounds(recipe: Recipe, start: Position, surveyor: Surveyor, setup: Setup) -> tuple[int, int]:
    """The steps that suffice for every epoch from `start` on, and the most that each one has the draws to fill."""
    corpora, gauge, size = surveyor.corpora, surveyor.gauge(setup), recipe.size
    is_large = surveyor.is_large(size, setup)
    scale_of = gauge.scale if is_large or corpora.rows >= sizes.LARGE else gauge.exact_scale
    scales = list(map(scale_of, corpora.named.values()))
    weight = _heaviest_epoch(recipe, start, scales, gauge)
    if is_large:
        steps = gauge.window_steps(weight, gauge.rounds(size))
        if recipe.changes:  # Each further leg has a window more, and all windows round up in other places.
            steps += recipe.changes * (gauge.window_spare + 1) + gauge.rounds(size)
        return steps, most_window_steps(size, setup)
    spare = ceil_div(gauge.spare_weight(scales, size), FULL_BATCH * setup.streams)
    steps = ceil_div(weight, FULL_BATCH * setup.streams) + spare
    per_cut = spare + 1  # A further leg has spare steps of its own, and rounds up once more.
    laps = sum(share / corpus.lap_size for share, corpus in zip(recipe.shares, corpora.named.values(), strict=True))
    lap_cuts = 0 if corpora.is_one_dataset else min(int(laps) + 2, sizes.MOST_LAP_CUTS, steps // (2 * per_cut))
    cuts = recipe.changes + lap_cuts
    return steps + cuts * per_cut, size // setup.streams - cuts


def most_window_steps(draws: int, setup: Setup) -> int:
    """Every step needs a draw, and windows of one weight differ in how many they have. So a quarter is kept spare."""
    return draws * 3 // 4 // setup.streams


def _heaviest_epoch(recipe: Recipe, start: Position, scales: Sequence[Scale], gauge: Gauge) -> int:
    """Each source's draws at their mean weight, and what the heaviest stretch of so many weighs beyond that."""
    corpora = list(gauge.corpora.named.values())
    means = [int(scale.weights.sum()) / corpus.shards.rows for corpus, scale in zip(corpora, scales, strict=True)]
    if recipe.changes:
        mixed = max(_mean(weights, means) for weights in _proportions(recipe, start, corpora)) * recipe.size
        counts = [recipe.size] * len(corpora)
    else:
        mixed, counts = sum(share * mean for share, mean in zip(recipe.shares, means, strict=True)), list(recipe.shares)
    beyond = (
        _most_above_mean(corpus, scale, mean, count, bool(recipe.changes), start, gauge)
        for corpus, scale, mean, count in zip(corpora, scales, means, counts, strict=True)
    )
    return int(mixed + sum(beyond)) + FULL_BATCH * bool(recipe.changes) + 1


def _proportions(recipe: Recipe, start: Position, corpora: Sequence[Corpus]) -> Iterator[Sequence[float]]:
    """Those of the rest of the run, which settle once all changes are over."""
    yield recipe.shares
    yield from recipe.portions([start.places[corpus.name].used for corpus in corpora], UNLIMITED // 2)


def _mean(weights: Sequence[float], values: Sequence[float]) -> float:
    return sum(weight * value for weight, value in zip(weights, values, strict=True)) / sum(weights)


def _most_above_mean(
    corpus: Corpus, scale: Scale, mean: float, count: int, or_fewer: bool, start: Position, gauge: Gauge
) -> float:
    place, size = start.places[corpus.name], corpus.lap_size
    is_even = len(place.edges) == 1
    if not count or (is_even and not or_fewer and not count % size and not place.first % size):
        return 0
    any_length = or_fewer or count >= size
    paths = _pairs_of_laps(corpus, scale, start.seed)
    most = max(_steepest(rows, weights, mean, count, any_length) for rows, weights in paths) + 2 * scale.excess
    if not is_even:
        uneven = place.next(place.unused_before(place.frontier) + min(count, size))
        stretch = SourceStretch(corpus, start.seed, uneven, gauge)
        own = _steepest(np.diff(stretch.count_before), stretch.part_weights(scale), mean, count, any_length)
        most = own + most if any_length else max(own + 4 * scale.excess, most)
    return min(most, count * (FULL_BATCH / scale.limits[0] + 1 - mean))


def _pairs_of_laps(corpus: Corpus, scale: Scale, seed: int | None) -> Iterator[tuple[Ints, Ints]]:
    """The rows and the weight of each shard, for each order of shards and the one that follows it."""
    for lap in range(1 if seed is None else ORDERS):
        starts, stops, _ = corpus.laps(seed, lap, lap + 2)
        yield stops - starts, scale.weights[corpus.shard_of(starts)]


def _steepest(rows: Ints, weights: Ints, mean: float, count: int, any_length: bool) -> float:
    """How much more than the mean `count` rows in a row can weigh, if each shard's rows weigh alike."""
    spots = np.concatenate([[0], np.cumsum(rows)])
    above = np.concatenate([[0], np.cumsum(weights)]) - spots * mean
    if any_length:  # Any two laps start level, so a stretch can rise from the lowest point of one to the highest.
        return min(2 * float(np.abs(above).max()), count * max(float((weights / rows).max()) - mean, 0))
    forwards = np.interp(spots + count, spots, above) - above
    backwards = above - np.interp(spots - count, spots, above)
    return max(float(forwards.max()), float(backwards.max()))
