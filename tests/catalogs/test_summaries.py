"""A catalog that states its summaries is planned without its tables."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from helpers import RATE, encode, noise, write_tar

import tarred_datasets as td

SECONDS = np.array([0.3, 0.7, 1.0, 1.2, 2.0, 2.0])


class Unstated(td.Catalog):
    def __init__(self, folder, resolution=0, version="1"):
        super().__init__(cache_dir=folder / "cache")
        self.clip = self.tar(self.find(folder, ".tar")[0])["a.wav"]
        self.resolution, self.version, self.made = resolution, version, []

    def shards(self):
        return [None] * 40

    def seconds(self, shard):
        return SECONDS[: shard % 7]

    def table(self, shard):
        self.made.append(shard)
        names = pa.array([f"{shard}-{row}" for row in range(shard % 7)], pa.string())
        return pa.table({"file_id": names, "duration": self.seconds(shard), "text": names})

    def members(self, shard, row):
        return {"audio": self.clip}

    def cache_key(self):
        return [self.resolution, self.version]


class Stated(Unstated):
    unique_file_ids = True

    def summary(self, shard):
        seconds = SECONDS[: shard % 7]
        rounded = np.ceil(seconds / self.resolution) * self.resolution if self.resolution else seconds
        stated = {"rows": len(seconds), "durations": np.unique(rounded, return_counts=True)}
        return stated | {"resolution": self.resolution, "digest": f"{self.version} {shard}"}


class Keys(td.TarredDataset):
    def __init__(self, data):
        super().__init__()
        self.rows = self.rows_of(data)

    def load(self, row, member, context):
        return {"key": context.key}

    def collate(self, samples, allocate):
        return samples


def speech(catalog, **options):
    return td.AudioDataset(catalog, sample_rate=RATE, **options)


@pytest.fixture
def folder(tmp_path):
    return write_tar(tmp_path / "a.tar", {"a.wav": encode(noise(2 * RATE))}).parent


def summarised(dataset):
    histogram = dataset._cost_by_shard("duration").histogram
    counts = histogram.counts
    return dataset.rows.shard_bounds.tolist(), histogram.tops.tobytes(), counts.dtype, counts.tobytes(), histogram.total


@pytest.mark.parametrize("make", [Keys, speech, lambda catalog: speech(catalog, min_duration=0.7, max_duration=1.2)])
def test_only_the_first_table_and_those_that_are_read_are_made(folder, make):
    catalog = Stated(folder)
    dataset, derived = make(catalog), make(Unstated(folder))
    assert summarised(dataset) == summarised(derived)
    assert dataset.rows.filtered == derived.rows.filtered
    assert dataset._summary_identity() != make(Stated(folder, version="2"))._summary_identity()
    assert catalog.made == [1]
    assert dataset[-1]["key"] == derived[-1]["key"] == "39-3"
    assert catalog.made == [1, 39]
    assert [sample["key"] for sample in pickle.loads(pickle.dumps(dataset))] == [sample["key"] for sample in derived]
    assert dataset._state_identity() == derived._state_identity()


def test_a_second_start_asks_for_no_summary(folder, monkeypatch):
    expected = summarised(speech(Stated(folder), max_duration=1))
    monkeypatch.setattr(Stated, "summary", None)
    assert summarised(speech(Stated(folder), max_duration=1)) == expected


@pytest.mark.parametrize(
    ("limits", "tables"), [({"max_duration": 1}, 1), ({"max_duration": 1.3}, 17), ({"min_duration": 0.4}, 34)]
)
def test_rounded_durations_answer_a_limit_unless_it_falls_within_them(folder, limits, tables):
    catalog = Stated(folder, resolution=0.5)
    dataset, derived = speech(catalog, **limits), speech(Unstated(folder), **limits)
    assert len({1, *catalog.made}) == tables
    assert (len(dataset), dataset.rows.filtered) == (len(derived), derived.rows.filtered)
    assert dataset.cost("duration").tolist() == derived.cost("duration").tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": None}, 'must be a dict with the count of "rows"'),
        ({"durations": [1.0]}, "durations must be a list of seconds and one of whole counts that add up"),
        ({"durations": ([1.0], [99])}, "add up to its rows"),
        ({"durations": ([1.0, 2.0], [4, -1])}, "add up to its rows"),
        ({"durations": ([0.3], [3])}, "durations have 0.3 where its table has 0.7"),
        ({"digest": 7}, "digest must be text"),
        ({"resolution": -1}, "resolution must be a number of at least 0"),
    ],
)
def test_a_wrong_summary_is_named(folder, change, message):
    class Wrong(Stated):
        def summary(self, shard):
            return super().summary(shard) | (change if shard == 3 else {})

    with pytest.raises(td.ConfigError, match=f"Wrong.summary fails for shard 3 of Wrong: .*{message}"):
        list(speech(Wrong(folder)))


def test_durations_that_are_rounded_up_by_a_whole_step_lose_no_row_in_silence(folder):
    class TooFar(Stated):
        def summary(self, shard):
            return super().summary(shard) | ({"durations": ([0.5, 1.0, 1.5], [1, 1, 1])} if shard == 3 else {})

    with pytest.raises(td.ConfigError, match="keep 3 rows of shard 3, but by its summary 2"):
        list(speech(TooFar(folder, resolution=0.5), max_duration=1))


def test_rows_to_skip_in_a_later_table_are_refused(folder):
    class Skipping(Stated):
        def table(self, shard):
            table = super().table(shard)
            return table.append_column("_skipme", [[True, False]]) if shard == 2 else table

    with pytest.raises(td.ConfigError, match="shard 2 of Skipping has '_skipme', and the first has not"):
        list(speech(Skipping(folder)))
