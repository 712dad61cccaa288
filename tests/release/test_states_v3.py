"""States of format 3 give the batches that were recorded after them. Running this file adds the runs that are new."""

import hashlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import ROOT, encode, noise

import tarred_datasets as td

FIXTURE = ROOT / "tests/fixtures/states_v3.json"


class Regular(td.Catalog):
    """Its durations follow from arithmetic alone, so no library's random numbers can change them."""

    unique_file_ids = True

    def __init__(self, folder, name, count, rows):
        super().__init__()
        if not (folder / "clip.wav").exists():
            (folder / "clip.wav").write_bytes(encode(noise(8)))
        (self.clip,), self.name, self.count, self.rows = self.find(folder / "clip.wav", ".wav"), name, count, rows

    def durations(self, shard):
        return ((np.arange(self.rows) * 37 + shard * 11) % (90 + shard % 7) + 5) / 8

    def shards(self):
        return [None] * self.count

    def summary(self, shard):
        durations = np.unique(self.durations(shard), return_counts=True)
        return {"rows": self.rows, "durations": durations, "digest": f"{self.name} {shard}"}

    def table(self, shard):
        names = [f"{self.name}{shard}-{row}" for row in range(self.rows)]
        return pa.table({"file_id": names, "duration": self.durations(shard)})

    def members(self, shard, row):
        return {"audio": (self.clip, 0, self.clip.size)}


def plain(shards, rows, **options):
    return lambda folder: td.AudioDataset(Regular(folder, "a", shards, rows), sample_rate=16000, **options)


def mix(names, shards, rows, **options):
    return lambda folder: td.Mix(
        {name: td.AudioDataset(Regular(folder, name, shards, rows), sample_rate=16000) for name in names}, **options
    )


PADDED, COUNTED = {"batch_duration": 100}, {"batch_size": 16}

# Each stage is a dataset, a world size, the Loader's options and the steps taken. The last one resumes the state.
RUNS = {
    "a mix of 3 loses a source": [(mix("abc", 5, 60), 2, PADDED, 9), (mix("ab", 5, 60, weights=[1, 3]), 3, PADDED, 0)],
    "a changed mix goes on": [
        (mix("ab", 5, 60), 2, COUNTED, 4),
        (mix("ab", 5, 60, weights=[1, 3]), 3, PADDED, 5),
        (mix("ab", 5, 60, weights=[1, 3]), 3, PADDED, 0),
    ],
    "a schedule by steps": [
        (mix("ab", 5, 60, schedule={0: [1, 0], 500: [1, 2]}), world, COUNTED | {"steps": 900}, steps)
        for world, steps in [(2, 11), (2, 0)]
    ],
    "replicas on more ranks": [
        (plain(5, 60, shard_strategy="replicate"), world, {"batch_duration": cap}, steps)
        for world, cap, steps in [(2, 100, 5), (2, 60, 7), (8, 60, 0)]
    ],
    "large, on the same ranks": [(plain(600, 2000), 4, PADDED, 5000), (plain(600, 2000), 4, PADDED, 0)],
    "large, on ever other ranks": [
        (plain(600, 2000), world, PADDED, steps) for world, steps in [(4, 5000), (3, 7), (5, 0)]
    ],
    "a large mix by count loses a source": [
        (mix("abc", 300, 2000), 4, COUNTED, 1500),
        (mix("ab", 300, 2000), 3, COUNTED, 0),
    ],
    "a large mix gets other weights": [
        (mix("ab", 300, 2000), 4, PADDED, 5000),
        (mix("ab", 300, 2000, weights=[1, 3]), 3, PADDED, 0),
    ],
}


def loader_at(stage, folder, state):
    make, world, options, steps = stage
    loader = td.Loader(make(folder), shuffle=True, rank=world - 1, world_size=world, **options)
    if state:
        loader.load_state_dict(state)
    loader.skip(steps)
    return loader


def what_follows(loader):
    """A digest of steps from all over the rest of the pass and the next."""
    plans = loader.plan(), loader.plan(loader.epoch + 1)
    keys = [plan.keys(step) for plan in plans for step in (0, 1, plan.steps // 2, plan.steps - 1)]
    return [loader.steps_left, len(loader), hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:16]]


@pytest.mark.parametrize("name", RUNS)
def test_a_state_of_format_3_still_resumes(name, tmp_path):
    recorded = json.loads(FIXTURE.read_text())[name]
    assert what_follows(loader_at(RUNS[name][-1], tmp_path, recorded["state"])) == recorded["follows"]


def record(stages, folder):
    state = None
    for stage in stages[:-1]:
        state = loader_at(stage, folder, state).state_dict()
    return {"state": state, "follows": what_follows(loader_at(stages[-1], folder, state))}


if __name__ == "__main__":
    known = json.loads(FIXTURE.read_text()) if FIXTURE.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        known |= {name: record(stages, Path(scratch)) for name, stages in RUNS.items() if name not in known}
    lines = (f"{json.dumps(name)}: {json.dumps(run)}" for name, run in known.items())
    FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
