"""Runs by steps, skipping, and what has been consumed."""

import copy
import pickle

import pytest
from helpers import assert_resumes, corpus
from made_up import Cluster, assert_laps_in_order, force_large, made_up, samples_of

import tarred_datasets as td


@pytest.fixture(params=["small", "as large"])
def dataset(request, monkeypatch):
    if request.param == "as large":
        force_large(monkeypatch)
    return made_up("a", 7, 43)


def fails_in_row_five(sample, context):
    if sample.row == 5:
        raise td.DecodeError("It is bad.")
    return sample


def test_steps_give_full_batches_lap_after_lap():
    dataset = made_up("a", 7, 13)
    cluster = Cluster(dataset, 3, steps=50, batch_size=4, shuffle=True)
    steps = cluster.run()
    assert len(steps) == len(cluster.loaders[0]) == 50
    assert {len(batch) for step in steps for batch in step} == {4}
    assert_laps_in_order(steps + cluster.run(), [dataset])


@pytest.mark.parametrize("caps", [{"batch_size": 4}, {"batch_duration": 50}], ids=str)
def test_a_finished_run_can_be_made_longer(dataset, caps):
    whole, first = (
        Cluster(dataset, 2, steps=90, shuffle=True, **caps),
        Cluster(dataset, 2, steps=40, shuffle=True, **caps),
    )
    head = first.run()
    longer = Cluster(dataset, 2, first.state(), steps=90, shuffle=True, **caps)
    assert (first.loaders[0].epoch, longer.loaders[0].epoch, longer.loaders[0].steps_left) == (1, 0, 50)
    assert head + longer.run() == whole.run()


def test_batches_stay_full_on_another_world_size(dataset):
    first = Cluster(dataset, 2, steps=60, batch_size=4, shuffle=True)
    head = first.run(7)
    rest = Cluster(dataset, 3, first.state(), steps=60, batch_size=5, shuffle=True).run()
    assert len(rest) == 53 and {len(batch) for step in rest for batch in step} == {5}
    assert set(samples_of(head + rest)) == set(dataset.samples)


def test_real_clips_resume_bit_for_bit_by_steps(tmp_path):
    data = corpus(tmp_path, [5, 4, 3])
    assert_resumes(data.dataset(), steps=7, batch_duration=0.3, shuffle=True, rank=1, world_size=2)
    assert_resumes(data.dataset().resampled(9), steps=5, batch_size=2, shuffle=True)


@pytest.mark.parametrize("options", [{}, {"steps": 200}, {"num_workers": 2}], ids=str)
def test_skip_passes_over_batches_before_a_pass_and_within_one(dataset, options):
    options |= {"batch_duration": 50, "shuffle": True}
    expected, loader, got = list(td.Loader(dataset, **options)), td.Loader(dataset, **options), []
    loader.skip(3)
    for batch in loader:
        got.append(batch)
        if len(got) == 2:
            loader.skip(10)
            resumed = td.Loader(dataset, **options)
            resumed.load_state_dict(loader.state_dict())
    assert got == expected[3:5] + expected[15:]
    assert list(resumed) == expected[15:]


def test_skip_reads_nothing_and_goes_on_into_the_next_epoch(dataset):
    loader, other = (td.Loader(dataset, batch_size=10, shuffle=True) for _ in range(2))
    other.set_epoch(2)
    expected, samples = list(other), dataset.samples
    for _ in loader:
        dataset.samples = None
        loader.skip(2 * len(loader) + 4)
    dataset.samples = samples
    assert (loader.epoch, list(loader)) == (2, expected[5:])


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"steps": 25}], ids=str)
def test_consumed_counts_all_ranks_across_epochs_and_resumes(options):
    mix = td.Mix({"a": made_up("a", 4, 31), "b": made_up("b", 3, 17)}, [2, 1])
    first = Cluster(mix, 3, batch_size=4, shuffle=True, **options)
    seen = first.run() + first.run(5)
    second = Cluster(mix, 2, first.state(), batch_size=7, shuffle=True, **options)
    seen += second.run() + second.run(2)
    for name, own in second.loaders[1].consumed().items():
        seconds = sum(sample.duration for sample in samples_of(seen, name))
        assert own["samples"] == len(samples_of(seen, name))
        assert own["seconds"] == pytest.approx(seconds, rel=0.05 if "drop_last" in options else 1e-9)


def test_consumed_is_exact_by_count_and_near_in_seconds(dataset):
    cluster = Cluster(dataset, 2, batch_size=4, shuffle=True)
    seen = samples_of(cluster.run() + cluster.run(11))
    seconds = pytest.approx(sum(sample.duration for sample in seen), rel=0.05)
    assert cluster.loaders[0].consumed() == {None: {"samples": len(seen), "seconds": seconds}}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copy_of_a_loader_goes_on_alone(dataset, duplicate):
    loader = td.Loader(dataset, batch_size=4, shuffle=True, steps=30)
    loader.skip(4)
    assert list(duplicate(loader)) == list(loader)


def test_a_pass_that_was_left_behind_adds_nothing_to_the_stats_of_a_newer_one():
    dataset = made_up("a", 1, 8, on_error="skip", transform=fails_in_row_five)
    loader = td.Loader(dataset, batch_size=2)
    older, newer = iter(loader), iter(loader)
    next(older), next(newer)
    assert len(list(older)) == 3 and loader.stats.num_skipped == 0
    assert len(list(newer)) == 3 and loader.stats.num_skipped == 1


def test_by_steps_the_size_of_an_epoch_makes_no_difference():
    sources = {"a": made_up("a", 9, 40), "b": made_up("b", 1, 20)}
    mixes = [td.Mix(sources, [9, 1], epoch_size=size) for size in (40, None)]
    assert Cluster(mixes[0], steps=50, batch_duration=90).run() == Cluster(mixes[1], steps=50, batch_duration=90).run()


def test_ranks_without_equal_steps_skip_to_the_same_step():
    for rows, world in [(7, 2), (2, 3)]:
        loaders = Cluster(made_up("a", 1, rows), world, batch_size=1, equal_steps=False).loaders
        for loader in loaders:
            loader.skip(8)
        assert len({(loader.epoch, loader.consumed()[None]["samples"]) for loader in loaders}) == 1
