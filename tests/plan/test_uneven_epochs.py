"""Epochs that differ from the probes keep their length and their locality, and the first planner keeps its plans."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest

from tarred_datasets.plan.bounds import most_batches
from tarred_datasets.plan.hashing import derive, derive_each
from tarred_datasets.plan.mixing import Mixture
from tarred_datasets.plan.order import Shards
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.planner_1 import Planner1
from tarred_datasets.plan.pools import in_local_pools
from tarred_datasets.plan.sampling import sample
from tarred_datasets.plan.schedule import Schedule
from tarred_datasets.plan.setup import Setup

CAP = Setup(shuffle=True, bucketing=True, batch_duration=300)


def shards(sizes):
    return Shards(np.cumsum([0, *sizes]))


def resampled(base, size):
    return sample(base.bounds, base, [(0, base.rows, 1.0, True)], size, 0)


def lognormal(count, seed=0):
    return np.clip(np.random.RandomState(seed).lognormal(1.8, 0.7, count), 0.3, 40)


def planners(population, durations, setup):
    return [kind(population, lambda _: durations, setup) for kind in (Planner1, Planner)]


def checked(deal, within_bins=True):
    """The deal's streams, which must hold each draw once, in equal steps and within the limits."""
    streams = [deal.stream(number) for number in range(deal.batcher.setup.streams)]
    limits = deal.batcher.limits
    assert {len(stream) for stream in streams} == {deal.steps}
    assert (np.sort(np.concatenate([stream.draws for stream in streams])) == np.unique(deal.order)).all()
    for stream in streams:
        assert (stream.sizes <= stream.shortest(limits.limit)).all()
        if within_bins and deal.batcher.setup.bucket_duration_bins:
            assert (stream.shortest(limits.group) == stream.longest(limits.group)).all()
    return streams


def listed(deal):
    return [(stream.draws.tolist(), stream.bounds.tolist()) for stream in checked(deal)]


def most_shards(deal, per_shard, steps=slice(None)):
    taken = (stream.take(np.arange(len(stream))[steps]) for stream in checked(deal))
    return max(len(np.unique(stream.draws % deal.batcher.rows // per_shard)) for stream in taken)


@pytest.mark.parametrize("kind", ["mix", "resampled"])
def test_an_epoch_that_overruns_keeps_each_rank_near_its_run(kind):
    sources = [shards([50] * 100), shards([50] * 20)]
    population = Mixture(sources, [2500, 1700], False) if kind == "mix" else resampled(shards([50] * 120), 4200)
    setup = replace(CAP, streams=32, bucket_duration_bins=np.linspace(2, 40, 30).tolist())
    # Shards that are scaled to one mean are drawn without strata.
    durations = lognormal(6000).reshape(-1, 50)
    durations = (8 * durations / durations.mean(1, keepdims=True)).ravel()
    pooled = 0
    for seed in range(4):
        old, new = planners(population, durations, replace(setup, seed=seed))
        assert old.steps == new.steps
        for epoch in range(6, 16):
            if old.epoch(epoch).pooled:
                pooled += 1
                assert most_shards(new.epoch(epoch), 50) <= 14 < most_shards(old.epoch(epoch), 50)
            else:
                assert listed(old.epoch(epoch)) == listed(new.epoch(epoch))
    assert pooled


def test_one_rank_keeps_its_windows_when_it_has_to_sort():
    planner = Planner(shards([100] * 200), lambda _: lognormal(20_000), replace(CAP, bucketing=False))
    deal = planner.fitted(planner.order(0, 0), 1, planner.steps // 2, None)
    assert most_shards(deal, 100, slice(deal.steps // 20)) <= 22


def test_rows_that_mostly_go_alone_stay_local_without_repeats():
    durations = np.where(np.random.RandomState(0).rand(6006) < 0.996, 200.0, 100.0)
    old, new = planners(shards([50] * 120 + [6]), durations, replace(CAP, streams=16))
    assert most_shards(new.epoch(0), 50) <= 20 < most_shards(old.epoch(0), 50)


@pytest.mark.parametrize("seed", range(40))
def test_local_pools_meet_any_count_of_steps_that_one_pool_meets(seed):
    random = np.random.RandomState(seed)
    base = shards(random.randint(1, 30, random.choice([20, 300])))
    durations = lognormal(base.rows, seed)
    bins = [[], [3, 9]][seed % 2]
    setup = Setup(
        random.randint(1, 9), shuffle=seed % 3, batch_duration=random.randint(10, 90), bucket_duration_bins=bins
    )
    planner = Planner(base, lambda _: np.sort(durations) if seed % 5 < 2 else durations, setup)
    deal = planner.fitted(planner.order(0, 0), seed, 1, 1)
    deal = replace(deal, batcher=replace(deal.batcher, size=None, windows=1 + seed % 4))
    fewest, most = replace(deal, pooled=True).needed, base.rows // setup.streams
    for steps in {fewest, min(fewest + 1, most), most}:
        assert len(checked(in_local_pools(replace(deal, steps=steps)))) == setup.streams


def ragged_bins(seed, even_shards):
    """Epochs of one shard each. All but the last fill one batch exactly, and the last spreads over four bins."""
    lows = np.array([4, 9, 19, 40])
    limits, random = [*lows, *(2 * lows)], np.random.RandomState(seed)
    last = np.repeat(limits, [1, 1, 1, 1, 4, 9, 19, 44])
    last[random.randint(80, size=3)] = random.choice(limits, 3)
    durations = 600 / np.append(np.full(80 * even_shards, 80), last)
    setup = Setup(bucketing=True, batch_duration=600, bucket_duration_bins=sorted(600 / lows))
    return planners(Mixture([shards([80] * (even_shards + 1))], [80], False), durations, setup)


def overruns(planner, epoch):
    deal = planner.fitted(planner.order(epoch, 0), 0, planner.steps, None)
    return deal.needed > planner.steps


def test_the_length_grows_just_where_several_bins_need_more_spare_batches():
    found = 0
    for seed in range(30):
        old, new = ragged_bins(seed, 9)
        found += overruns(old, 9)
        assert (new.steps > old.steps) == overruns(old, 9)
        checked(new.epoch(9))
    assert 3 <= found < 30


def test_an_epoch_that_no_trial_foresaw_joins_bins_and_keeps_the_caps():
    found = 0
    for seed in range(8):
        old, new = ragged_bins(seed, 250)
        if overruns(old, 250):
            found += 1
            assert new.steps == old.steps
            for planner in old, new:
                checked(planner.epoch(250), within_bins=False)
    assert found


def test_no_pool_needs_more_than_the_most_batches():
    random = np.random.RandomState(0)
    for _ in range(1000):
        durations = 600 / random.choice(random.randint(1, 40, 6), random.randint(1, 60))
        bins = sorted(set(600 / random.randint(1, 40, random.randint(4))))
        planner = Planner(shards([len(durations)]), {"duration": durations}.get, Setup(batch_duration=600))
        planner = planner.under(replace(planner.setup, bucket_duration_bins=bins))
        pool = planner.fitted(planner.order(0, 0), 0, 1, 1).batcher.fewest(np.arange(len(durations)), 0)
        assert len(pool) <= most_batches(int(planner.limits.weights(slice(None)).sum()), planner.limits, len(durations))


@pytest.mark.parametrize(("count", "per_shard", "ranks"), [(20, 500, 1), (50, 200, 4), (200, 50, 8)])
def test_shards_sorted_by_length_are_resampled_into_full_batches(count, per_shard, ranks):
    durations = np.sort(lognormal(count * per_shard))
    population = resampled(shards([per_shard] * count), len(durations))
    old, new = planners(population, durations, replace(CAP, streams=ranks))
    assert new.steps < old.steps / 3
    for epoch in range(0, 300, 30):
        padded = sum((stream.longest(durations) * stream.sizes).sum() for stream in checked(new.epoch(epoch)))
        assert padded >= 0.85 * 300 * new.steps * ranks
    assert (new.order(0, 0) >= len(durations)).any()  # Some rows come twice.


@pytest.mark.parametrize("size", [30, 700])
def test_strata_make_every_row_equally_likely_and_bound_every_epoch(size):
    sizes = [5, 60, 10, 35] * 5
    durations = np.sort(lognormal(sum(sizes)))
    planner = Planner(resampled(shards(sizes), size), lambda _: durations, replace(CAP, batch_duration=40))
    assert planner._drawn is not planner.population
    rows = np.array([planner.order(epoch, 0) for epoch in range(1000)]) % len(durations)
    assert planner.limits.weights(rows).sum(1).max() <= planner._bound.weight
    uses = np.bincount(rows.ravel()) / rows.size * len(durations)
    by_size = np.repeat(sizes, sizes)
    assert [uses[by_size == own].mean() for own in sizes[:4]] == pytest.approx([1] * 4, abs=0.1)
    assert uses.reshape(10, -1).mean(1) == pytest.approx(1, abs=0.15)


def test_shards_that_weigh_alike_are_resampled_as_released():
    old, new = planners(resampled(shards([500] * 20), 3000), lognormal(10_000), CAP)
    assert listed(old.epoch(2)) == listed(new.epoch(2))


@pytest.mark.parametrize("later", [{"batch_duration": 77}, {"batch_duration": None, "batch_size": 9}])
@pytest.mark.parametrize("kind", [Planner1, Planner])
def test_an_epoch_of_strata_resumes_under_another_cap(kind, later):
    base = shards([100] * 30).subset(np.arange(3000)[::-1])
    first = kind(resampled(base, 2500), lambda _: np.sort(lognormal(3000)), replace(CAP, streams=2))
    before = [Schedule(first, 1, [], rank, 2) for rank in range(2)]
    second = first.under(replace(CAP, streams=3, **later))
    after = [Schedule(second, 1, before[0].history(11), rank, 3) for rank in range(3)]
    seen = [schedule[step][1] for schedule in before for step in range(11)]
    seen += [schedule[step][1] for schedule in after for step in range(len(schedule))]
    assert type(second) is kind
    assert sorted(np.concatenate(seen)) == sorted(first.order(1, 0))


def test_many_laps_keep_their_released_order():
    base = shards([2, 0, 1, 4]).subset(np.array([6, 0, 3, 2, 4]))
    chosen = sample(base.bounds, base, [(0, 5, 700.3, False)], None, 0)
    populations = Mixture([base, shards([3])], [4003, 3001], False), resampled(base, 5001), chosen
    digests = [hashlib.sha256(str(own.draws(-7, 3, 1).tolist()).encode()).hexdigest()[:8] for own in populations]
    assert digests == ["432d9270", "12c1bd6a", "c52b400d"]
    assert derive_each(-7, np.arange(3), 2**63).tolist() == [derive(-7, lap, 2**63) for lap in range(3)]
