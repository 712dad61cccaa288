"""Where a pass starts after a resume: on going back to an epoch, from steps to epochs, and on another machine."""

import functools
import json
import zlib
from collections import Counter

import pytest
from made_up import Cluster, assert_laps_in_order, force_large, made_up, samples_of

import tarred_datasets as td

CAPS = [{"batch_size": 4, "shuffle": True}, {"batch_duration": 50, "shuffle": True}]


@pytest.fixture(params=["small", "by steps", "as large", "a Mix by name"])
def run(request, monkeypatch):
    """A dataset, and the options that choose its timeline."""
    dataset = made_up("a", 7, 43)
    if request.param == "as large":
        force_large(monkeypatch)
    if request.param == "a Mix by name":
        dataset = td.Mix({"a": dataset, "b": made_up("b", 2, 20)}, [1, 1])
    return dataset, {"steps": 30} if request.param == "by steps" else {}


@pytest.mark.parametrize("caps", CAPS, ids=["by count", "by duration"])
@pytest.mark.parametrize("saved_on", [1, 2])
@pytest.mark.parametrize("leave", [list, lambda loader: loader.set_epoch(3)], ids=["finished", "left"])
def test_going_back_to_a_resumed_epoch_gives_all_of_it(run, caps, saved_on, leave):
    dataset, options = run
    first = Cluster(dataset, saved_on, **caps, **options)
    first.run(5)
    (resumed,) = Cluster(dataset, 1, first.state(), **caps, **options).loaders
    leave(resumed)
    resumed.set_epoch(0)
    assert list(resumed) == list(td.Loader(dataset, **caps, **options))


@pytest.mark.parametrize("caps", CAPS, ids=["by count", "by duration"])
@pytest.mark.parametrize("steps", [[3], [8], [20], [100], [91], [100, 1], [7, 9]], ids=str)
def test_a_run_by_steps_goes_on_by_epochs_with_the_rest_of_its_lap(caps, steps):
    dataset, state, seen = made_up("a", 7, 13), None, []
    for world, count in enumerate(steps, 2):
        cluster = Cluster(dataset, world, state, steps=1000, **caps)
        seen += samples_of(cluster.run(count))
        state = cluster.state()
    lap = len(seen) // len(dataset)
    by_epochs = Cluster(dataset, 1, state, **caps)
    assert by_epochs.loaders[0].epoch == lap
    seen += samples_of(by_epochs.run(1))
    by_epochs = Cluster(dataset, 1, by_epochs.state(), **caps)
    if by_epochs.loaders[0].epoch == lap:
        seen += samples_of(by_epochs.run())
    assert Counter(seen) == dict.fromkeys(dataset.samples, lap + 1)
    assert by_epochs.loaders[0].consumed()[None]["samples"] == len(seen)


def test_laps_stay_apart_when_a_run_by_steps_goes_on_under_a_padded_cap():
    dataset = made_up("a", 7, 13)
    first = Cluster(dataset, 2, steps=1000, **CAPS[0])
    seen = first.run(120)
    assert_laps_in_order(seen + Cluster(dataset, 2, first.state(), steps=1000, **CAPS[1]).run(30), [dataset])


def test_a_state_loads_where_zlib_packs_the_same_places_into_other_bytes(monkeypatch):
    mix = td.Mix([made_up("a", 10, 60), made_up("b", 6, 50)])
    first = Cluster(mix, 2, **CAPS[1])
    first.run(9)
    usual = first.state()
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(zlib, "compress", functools.partial(zlib.compress, level=1))
        state = first.state()
    assert state != usual
    assert Cluster(mix, 2, state, **CAPS[1]).run() == Cluster(mix, 2, usual, **CAPS[1]).run()


def test_a_state_loads_after_a_json_tool_has_dropped_its_decimal_points():
    mix = td.Mix([made_up("a", 3, 20), made_up("b", 2, 20)])
    first = Cluster(mix, steps=9, **CAPS[1])
    first.run(2)
    state = json.loads(json.dumps(first.state()), parse_float=lambda text: json.loads(text.removesuffix(".0")))
    assert Cluster(mix, 1, state, steps=9, **CAPS[1]).loaders[0].steps_left == 7
