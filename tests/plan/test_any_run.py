"""Seeded runs that change anything between resumes, judged by counting what comes out."""

import os
import random
from collections import Counter

import numpy as np
import pytest
from made_up import Cluster, MadeUp, force_large, samples_of, speech_like

import tarred_datasets as td

CASES = int(os.environ.get("TARRED_PLAN_CASES", 30))

pytestmark = pytest.mark.filterwarnings("ignore:.*(repeats|round to no sample)")


def random_source(rng, name, strategy):
    sizes = [rng.choice([0, 1, 7, 20, 33, 60]) for _ in range(rng.randint(1, 9))] + [30]
    durations = speech_like(sum(sizes), rng.randrange(1000))
    if rng.random() < 0.25:
        durations.sort()
    dataset = MadeUp(name, np.split(durations, np.cumsum(sizes)[:-1]), shard_strategy=strategy)
    if rng.random() < 0.25:
        rows = rng.sample(range(len(dataset)), rng.randint(20, len(dataset)))
        dataset = dataset.select(rows if rng.random() < 0.5 else sorted(rows))
    return dataset


def random_mix(rng, sources, kind, keeps_all):
    """One of some or all of the sources. Those that it has not, it may have with a weight of 0."""
    if kind == "plain":
        return sources[0]
    chosen = rng.sample(sources, len(sources) if keeps_all else rng.randint(1, len(sources)))
    parts = {dataset.name: dataset for dataset in chosen}
    if kind == "nested" and len(parts) > 2:
        inner = {name: parts.pop(name) for name in list(parts)[:2]}
        parts["inner"] = td.Mix(inner, [rng.randint(1, 3) for _ in inner])
    weights = [rng.choice([0, 1, 1, 2, 5]) for _ in parts]
    weights[rng.randrange(len(parts))] += 1
    options = {"epoch_size": rng.choice([None, rng.randint(150, 700)])}
    datasets = list(parts.values()) if kind == "list" else parts
    style = rng.random()
    if style < 0.15:
        return td.Mix(datasets, schedule={0: weights, rng.randint(1, 900): [1] * len(parts)}, **options)
    if style < 0.25:
        return td.Mix(datasets, round_robin=True, **options)
    return td.Mix(datasets, weights, by=rng.choice(["samples", "hours", "tokens"]), **options)


def random_setup(rng, strategy):
    caps = rng.choice(
        [
            {"batch_size": rng.randint(1, 7)},
            {"batch_size": rng.randint(2, 7), "bucketing": True},
            {"batch_duration": rng.choice([20, 45, 90])},
            {"batch_duration": 60, "bucketing": False},
            {"batch_duration": 120, "quadratic_duration": 15, "batch_size": 9},
            {"batch_tokens": 200, "batch_duration": 70},
            {"bucket_duration_bins": [3, 6, 12, 25], "bucket_batch_size": [8, 9, 4, 2]},
            {"bucket_duration_bins": [[5, 12], [5, 20], [25, 80]], "batch_duration": 80},
        ]
    )
    world = rng.randint(1, 4)
    options = {"shuffle": rng.random() < 0.8, "drop_last": rng.random() < 0.15, "costliest_first": rng.random() < 0.1}
    if strategy == "scatter" and rng.random() < 0.25:
        options["order_ranks"] = world * rng.randint(1, 2)
    return world, caps | options


def assert_within_caps(batch, options):
    longest, size = max(sample.duration for sample in batch), len(batch)
    longest += longest**2 / options.get("quadratic_duration", np.inf)
    assert size <= options.get("batch_size", size)
    assert size == 1 or size * longest <= options.get("batch_duration", np.inf) + 1e-6
    assert size == 1 or size * max(sample.tokens for sample in batch) <= options.get("batch_tokens", np.inf)
    if bins := options.get("bucket_duration_bins"):
        holds = [[(np.array([own.duration, own.tokens])[: np.size(top)] <= top).all() for top in bins] for own in batch]
        (number,) = {own.index(True) for own in holds} if size > 1 else {0}
        assert size <= options.get("bucket_batch_size", [size] * len(bins))[number]


class Oracle:
    """It counts the uses of each sample: by all ranks together, or under replicate by the first."""

    def __init__(self, sources, strategy):
        self.uses = {
            dataset.name: Counter(dict.fromkeys(map(dataset.__getitem__, range(len(dataset))), 0))
            for dataset in sources
        }
        self.ranks = slice(1 if strategy == "replicate" else None)
        self.may_repeat = self.may_drop = 0
        self.head_start = dict.fromkeys(self.uses, 0)

    def allow_for_laps_under_way(self):
        """An epoch of an unchanged Mix has its laps side by side, so one that is cut short may leave some ahead."""
        self.head_start = {name: np.array(list(own.values())) for name, own in self.uses.items()}

    def note(self, cluster, options, steps):
        """Run some steps or the rest of the pass, and check each."""
        loaders = cluster.loaders[self.ranks]
        plans, left = [loader.plan() for loader in loaders], loaders[0].steps_left
        if (count := min(left, left if steps is None else steps)) == left:
            self.may_drop += sum(plan.drops for plan in plans)
        self.may_repeat += sum(plan.repeats for plan in plans)
        assert options["drop_last"] or not any(plan.drops for plan in plans)
        delivered = cluster.run(steps)
        assert len(delivered) == count
        for step in delivered:
            for batch in step:
                assert_within_caps(batch, options)
            for sample in samples_of([step[self.ranks]]):
                self.uses[sample.source][sample] += 1

    def assert_even(self):
        """Any two samples of a source have been used equally often, to within one, but for repeats and drops."""
        for name, own in self.uses.items():
            uses = np.array(list(own.values()))
            assert any(
                np.maximum(level - uses, 0).sum() <= self.may_drop
                and np.maximum(uses - np.maximum(level + 1, self.head_start[name]), 0).sum() <= self.may_repeat
                for level in range(uses.max() + 1)
            ), (name, Counter(uses.tolist()))

    def assert_consumed(self, loader):
        consumed = loader.consumed()
        by_source = {(name or "a").split("/")[-1]: own for name, own in consumed.items()}
        for name, own in by_source.items() if not any(name.isdigit() for name in by_source) else ():
            assert own["samples"] == self.uses[name].total()
            assert own["seconds"] == pytest.approx(
                sum(key.duration * n for key, n in self.uses[name].items()), abs=1e-6
            )


@pytest.mark.parametrize("large", [False, True], ids=["small", "as large"])
@pytest.mark.parametrize("case", range(CASES))
def test_a_run_that_changes_anything_uses_its_sources_evenly(case, large, monkeypatch):
    rng = random.Random(case)
    if large:
        force_large(monkeypatch, rng.choice([32, 64, 200]))
    strategy, kind = rng.choice(["scatter"] * 3 + ["replicate"]), rng.choice(["plain", "list", "named", "nested"])
    sources = [random_source(rng, name, strategy) for name in "abcd"[: 1 if kind == "plain" else rng.randint(2, 4)]]
    # Windows that only their own ranks have formed cannot be replayed without a source's lengths.
    keeps_all = large or strategy == "replicate"
    dataset, state, oracle = random_mix(rng, sources, kind, keeps_all), None, Oracle(sources, strategy)
    world, options = random_setup(rng, strategy)
    by_steps = {"steps": 120} if rng.random() < 0.25 else {}
    for _ in range(rng.randint(1, 5)):
        cluster = Cluster(dataset, world, state, kind != "list", **options, **by_steps)
        try:
            len(cluster.loaders[0])
        except td.ConfigError:
            assert options["drop_last"]
            return
        for _ in range(rng.choice([1, 1, 2])):
            turns = options.get("order_ranks", world) // world
            steps = rng.choice([1, 2, 5, 11, 30]) * rng.choice([1, turns])
            oracle.note(cluster, options, steps)
            state = cluster.state()
            ahead = [loader.plan() for loader in cluster.loaders]
            done = [plan.steps - loader.steps_left for plan, loader in zip(ahead, cluster.loaders, strict=True)]
            cluster = Cluster(dataset, world, state, **options, **by_steps)
            for loader, plan, first in zip(cluster.loaders, ahead, done, strict=True):
                again = loader.plan()
                assert again.steps == plan.steps - first
                assert all(again.keys(step) == plan.keys(first + step) for step in range(min(again.steps, 40)))
        if not large and not oracle.may_repeat + oracle.may_drop:
            oracle.assert_consumed(cluster.loaders[0])
        if state["segments"]:
            oracle.allow_for_laps_under_way()
        last = world, options
        if rng.random() < 0.4:
            world, options = (
                rng.randint(1, 4),
                {name: value for name, value in options.items() if name != "order_ranks"},
            )
        elif rng.random() < 0.8:
            world, options = random_setup(rng, strategy)
        may_change = strategy == "scatter" or "course" in state.get("places", ()) or not state["segments"]
        if not may_change:
            options["shuffle"] = last[1]["shuffle"]
        if rng.random() < 0.6 and may_change:
            dataset = random_mix(rng, sources, kind, keeps_all)

    # Epochs end level, so a run by steps is finished as one by epochs.
    world, options = last
    options["drop_last"] = False
    cluster = Cluster(dataset, world, state, kind != "list", **options)
    oracle.note(cluster, options, None)
    for _ in range(2):
        assert cluster.loaders[0].steps_left == len(cluster.loaders[0])
        oracle.note(cluster, options, None)
    oracle.assert_even()
    if kind == "plain":
        (uses,) = oracle.uses.values()
        assert abs(uses.total() - len(uses) * cluster.loaders[0].epoch) <= oracle.may_repeat + oracle.may_drop
