"""Plans of large data, which are made from the shards' summaries and a rank's own window."""

import json

import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_covers_and_resumes, corpus, encode, noise
from made_up import Cluster, MadeUp, force_large, made_up, samples_of, speech_like

import tarred_datasets as td
from tarred_datasets.plan.course import stretch
from tarred_datasets.plan.course.places import Place, edges_from_json, edges_of, edges_to_json, spelled
from tarred_datasets.plan.histogram import Histogram, cells_of, tops_of
from tarred_datasets.plan.mixing import spread

ROWS = 2000
DURATIONS = speech_like(ROWS)


class OnDemand(td.Catalog):
    unique_file_ids = True

    def __init__(self, folder, count):
        super().__init__()
        if not (folder / "clip.wav").exists():
            (folder / "clip.wav").write_bytes(encode(noise(25 * 8000), 8000))
        (self.clip,), self.count, self.made = self.find(folder / "clip.wav", ".wav"), count, set()
        self.durations = np.unique(DURATIONS, return_counts=True)

    def shards(self):
        return [None] * self.count

    def summary(self, shard):
        return {"rows": ROWS, "durations": self.durations, "digest": f"{shard} of {self.count}"}

    def table(self, shard):
        self.made.add(shard)
        return pa.table({"file_id": [f"{shard}-{row}" for row in range(ROWS)], "duration": np.roll(DURATIONS, shard)})

    def members(self, shard, row):
        return {"audio": (self.clip, 0, self.clip.size)}


def loader_of(catalog, world, **options):
    dataset = td.AudioDataset(catalog, sample_rate=8000)
    return td.Loader(dataset, shuffle=True, rank=world - 1, world_size=world, **{"batch_duration": 300} | options)


def test_a_rank_makes_only_the_tables_of_its_own_windows(tmp_path):
    catalog, later = OnDemand(tmp_path, 4000), OnDemand(tmp_path, 4000)
    loader, resumed = loader_of(catalog, 32), loader_of(later, 24)
    loader.skip(len(loader) // 2 + 3)
    assert next(iter(loader))["audio"].numel() <= 300 * 8000
    state = loader.state_dict()
    resumed.load_state_dict(state)
    assert next(iter(resumed))["audio"].numel() <= 300 * 8000
    assert resumed.consumed()[None]["samples"] == pytest.approx(4000 * ROWS / 2, rel=0.01)
    assert len(catalog.made) < 60 and len(later.made) < 200
    assert len(json.dumps(resumed.state_dict())) < 2000


def test_padding_and_steps_stay_near_the_ideal(tmp_path):
    loader = loader_of(OnDemand(tmp_path, 600), 8)
    assert loader.plan().padding < 0.02
    assert len(loader) * 8 * 300 < 1.06 * 600 * DURATIONS.sum()


def test_a_batch_draws_on_eight_shards_where_ranks_outnumber_shards(tmp_path):
    plan = loader_of(OnDemand(tmp_path, 512), 1024, batch_duration=None, batch_size=100).plan()
    assert min(len({name.split("-")[0] for name in plan.file_ids(step)}) for step in range(plan.steps)) >= 8


def test_a_huge_source_joins_a_small_mix_without_being_read(tmp_path):
    (tmp_path / "small").mkdir()
    catalog = OnDemand(tmp_path, 4000)
    small, huge = (td.AudioDataset(own, sample_rate=8000) for own in (OnDemand(tmp_path / "small", 1), catalog))
    before = td.Loader(td.Mix({"small": small}), batch_duration=300, shuffle=True)
    before.skip(3)
    after = td.Loader(td.Mix({"small": small, "huge": huge}), batch_duration=300, shuffle=True)
    after.load_state_dict(before.state_dict())
    assert after.plan().keys(0) and after.state_dict()
    assert after.consumed()["small"]["samples"] == before.consumed()["small"]["samples"]
    assert len(catalog.made) < 50


@pytest.mark.parametrize("sizes", [[75, 40, 16], [16, 75, 40]])
def test_clips_at_the_bound_of_a_bin_cost_no_steps(sizes, monkeypatch):
    dataset = MadeUp("a", np.minimum(speech_like(40_000), 10.1).reshape(40, -1))
    options = {"bucket_duration_bins": [4, 8, 10.1], "bucket_batch_size": sizes, "shuffle": True}
    exact = len(td.Loader(dataset, **options))
    force_large(monkeypatch, 1 << 18)
    assert len(td.Loader(dataset, **options)) < 1.06 * exact


@pytest.mark.parametrize("caps", [{"batch_size": 8}, {"batch_duration": 60}], ids=str)
@pytest.mark.filterwarnings("ignore:An epoch of this Mix repeats")
def test_laps_that_are_not_spelled_out_give_the_same_batches(caps, monkeypatch):
    force_large(monkeypatch, 200)
    mix = td.Mix({"big": made_up("a", 20, 60), "tiny": made_up("b", 2, 3)}, [1, 1])
    cluster = Cluster(mix, 2, shuffle=True, **caps)
    cluster.run(7)
    lapped = Cluster(mix, 3, cluster.state(), shuffle=True, **caps).run()
    monkeypatch.setattr(stretch, "_MANY_LAPS", 1 << 40)
    assert Cluster(mix, 3, cluster.state(), shuffle=True, **caps).run() == lapped


def test_real_tars_are_covered_and_resume(tmp_path, monkeypatch):
    force_large(monkeypatch, 24)
    data = corpus(tmp_path, [30, 25, 0, 35, 30])
    assert_covers_and_resumes(data.dicts(), [f"u{index}" for index in range(120)], batch_duration=0.8)


def test_unshuffled_ranks_get_whole_shards_in_order(monkeypatch):
    force_large(monkeypatch, 20)
    dataset = made_up("a", 8, 30)
    steps = Cluster(dataset, 4, batch_size=7).run()
    assert [sample for rank in range(4) for step in steps for sample in step[rank]] == dataset.samples


def test_without_equal_steps_nothing_is_repeated(monkeypatch):
    force_large(monkeypatch, 20)
    dataset = made_up("a", 7, 29)
    loaders = Cluster(dataset, 4, batch_size=1, shuffle=True, equal_steps=False).loaders
    assert [len(loader) for loader in loaders] == [51, 51, 51, 50]
    assert sorted(samples_of(loaders)) == dataset.samples


def test_a_cost_grows_by_a_32nd_at_most_and_whole_numbers_not_at_all():
    costs = np.concatenate([[0.0, -0.0], np.random.default_rng(0).lognormal(0, 5, 1000)])
    assert ((costs <= tops_of(cells_of(costs))) & (tops_of(cells_of(costs)) <= costs * 33 / 32)).all()
    histogram = Histogram.of(np.array([8.3, 64, 8.5, 1]), np.array([0, 3, 3, 4]))
    assert (histogram.tops.tolist(), histogram.counts.tolist()) == ([1, 8.5, 64], [[0, 2, 1], [0, 0, 0], [1, 0, 0]])


@pytest.mark.parametrize("seed", range(20))
def test_a_place_is_a_set_of_spots(seed):
    rng = np.random.default_rng(seed)
    used = np.flatnonzero(rng.random(200) < rng.random())
    place = Place(edges_from_json(edges_to_json(Place().toggled(edges_of(used)).edges), endless=True))
    unused = np.setdiff1d(np.arange(500), used)
    assert (place.used, place.unused_before(77)) == (len(used), np.count_nonzero(unused < 77))
    assert spelled(place.next(250)).tolist() == unused[:250].tolist()


@pytest.mark.parametrize("seed", range(10))
def test_spreading_adds_one_draw_at_a_time(seed):
    counts = np.random.default_rng(seed).integers(0, 30, 6).tolist()
    steps = np.diff([spread(counts, part) for part in range(sum(counts) + 1)], axis=0)
    assert steps.min() == 0 and (steps.sum(axis=1) == 1).all() and steps.sum(axis=0).tolist() == counts
