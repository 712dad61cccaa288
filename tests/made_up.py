"""Datasets of made-up lengths that read nothing, and a cluster of Loaders in one process."""

import itertools
import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import tarred_datasets as td
from tarred_datasets.plan.course import sizes


class Sample(NamedTuple):
    source: str
    shard: int
    row: int
    duration: float
    tokens: int


class Lengths(td.Catalog):
    def __init__(self, name, durations):
        super().__init__()
        self.name, self.durations = name, durations
        (self.file,) = self.find(__file__, ".py")

    def shards(self):
        return [None] * len(self.durations)

    def table(self, shard):
        durations = np.asarray(self.durations[shard], float)
        ids = [f"{self.name}_{shard}_{row}" for row in range(len(durations))]
        tokens = [int(duration * 3) + 1 + row % 3 for row, duration in enumerate(durations)]
        return pa.table({"file_id": pa.array(ids, pa.string()), "duration": durations, "tokens": tokens})

    def members(self, shard, row):
        return {"nothing": (self.file, 0, 0)}


class MadeUp(td.TarredDataset):
    """A batch is a list of `Sample`. `durations` has those of each shard."""

    def __init__(self, name, durations, **options):
        super().__init__(**options)
        self.name = name
        self.rows = self.rows_of(Lengths(name, durations))
        self.samples = [
            Sample(name, shard, row, float(duration), int(duration * 3) + 1 + row % 3)
            for shard, own in enumerate(durations)
            for row, duration in enumerate(own)
        ]

    def load(self, row, member, context):
        return self.samples[row]

    def collate(self, samples, allocate):
        return list(samples)


def speech_like(rows, seed=0):
    return np.round(np.clip(np.random.default_rng(seed).lognormal(1.5, 0.6, rows), 0.3, 25), 2)


def made_up(name, shards, rows, **options):
    return MadeUp(name, speech_like(shards * rows, sum(name.encode())).reshape(shards, rows), **options)


def force_large(monkeypatch, window_rows=64):
    """Have small data planned as large data is, in windows of about so many rows."""
    for name, value in {
        "LARGE": 1,
        "DRAWS_PER_SPARE": 3,
        "MOST_WINDOW_ROWS": window_rows,
        "LEAST_STEPS": 6,
    }.items():
        monkeypatch.setattr(sizes, name, value)


class Cluster:
    """All ranks of one set-up, which go on from `state`."""

    def __init__(self, dataset, world=1, state=None, strict=True, **options):
        self.loaders = [td.Loader(dataset, rank=rank, world_size=world, **options) for rank in range(world)]
        for loader in self.loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)), strict)

    def run(self, steps=None):
        """The batches of all ranks for each step of a pass, or of its start."""
        return list(zip(*(list(itertools.islice(loader, steps)) for loader in self.loaders), strict=True))

    def state(self):
        states = [loader.state_dict() for loader in self.loaders]
        assert all(state == states[0] for state in states)
        return states[0]


def samples_of(steps, source=None):
    return [sample for step in steps for batch in step for sample in batch if source in (None, sample.source)]


def counts_of(steps):
    return Counter(sample.source for sample in samples_of(steps))


def assert_laps_in_order(steps, datasets):
    """No sample comes again before the step that brings the last of its source's other samples level with it."""
    uses = {dataset.name: Counter(dict.fromkeys(dataset.samples, 0)) for dataset in datasets}
    for number, step in enumerate(steps):
        for sample in samples_of([step]):
            uses[sample.source][sample] += 1
        for name, own in uses.items():
            assert max(own.values()) - min(own.values()) <= 1, f"{name} is uneven after step {number}"
