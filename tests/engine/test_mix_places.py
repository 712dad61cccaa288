"""The sources of a Mix go on where they stood, whatever becomes of the Mix."""

import json

import pytest
from made_up import Cluster, MadeUp, assert_laps_in_order, counts_of, force_large, made_up, samples_of

import tarred_datasets as td
from tarred_datasets.engine.reading import prefetch

CAPS = [{"batch_size": 10, "shuffle": True}, {"batch_duration": 60, "shuffle": True}]


@pytest.fixture
def abc():
    return made_up("a", 10, 60), made_up("b", 6, 50), made_up("c", 4, 40)


def begun(mix, steps=9, world=2, **caps):
    cluster = Cluster(mix, world, **caps)
    return cluster.run(steps), cluster.state()


@pytest.mark.parametrize("caps", CAPS, ids=["by count", "by duration"])
@pytest.mark.parametrize("change", ["weights", "epoch_size", "added", "removed", "renamed and reordered"])
def test_no_sample_comes_twice_before_all_have_come_once(abc, change, caps):
    a, b, c = abc
    seen, state = begun(td.Mix({"a": a, "b": b}), **caps)
    changed = {
        "weights": lambda: td.Mix({"a": a, "b": b}, [1, 3]),
        "epoch_size": lambda: td.Mix({"a": a, "b": b}, epoch_size=500),
        "added": lambda: td.Mix({"a": a, "c": c, "b": b}, [1, 1, 1]),
        "removed": lambda: td.Mix({"b": b}, epoch_size=900),
        "renamed and reordered": lambda: td.Mix({"bee": b, "a": a}, [1, 1]),
    }[change]()
    cluster = Cluster(changed, 3, state, **caps)
    rest = cluster.run()
    assert len(samples_of(seen + rest)) == len(changed)
    assert_laps_in_order(seen + rest + cluster.run() + cluster.run(), abc)


def test_new_weights_hold_from_the_next_step(abc):
    a, b, _ = abc
    _, state = begun(td.Mix({"a": a, "b": b}), batch_size=10)
    assert counts_of(Cluster(td.Mix({"a": a, "b": b}, [1, 4]), 1, state, batch_size=10).run(5)) == {"a": 10, "b": 40}


def test_a_source_that_comes_back_goes_on_too(abc):
    a, b, _ = abc
    first, state = begun(td.Mix({"a": a, "b": b}), **CAPS[1])
    without = Cluster(td.Mix({"a": a}), 1, state, **CAPS[1])
    second = without.run(5)
    third = Cluster(td.Mix({"a": a, "b": b}), 2, without.state(), **CAPS[1]).run()
    assert_laps_in_order(first + second + third, abc)


def test_a_list_needs_strict_false_and_knows_its_datasets_by_their_samples(abc):
    a, b, c = abc
    seen, state = begun(td.Mix([a, b, c]), **CAPS[1])
    with pytest.raises(td.StateError, match="pass strict=False, or give the Mix its datasets by name"):
        Cluster(td.Mix([c, a], [1, 1]), 1, state, **CAPS[1])
    assert_laps_in_order(seen + Cluster(td.Mix([c, a], [1, 1]), 1, state, strict=False, **CAPS[1]).run(), abc)


def test_other_samples_under_one_name_are_refused_or_start_afresh(abc):
    a, b, _ = abc
    seen, state = begun(td.Mix({"a": a, "b": b}), batch_size=10)
    grown = made_up("b", 7, 50)
    with pytest.raises(td.StateError, match="other samples or values in 'b'"):
        Cluster(td.Mix({"a": a, "b": grown}), 1, state, batch_size=10)
    cluster = Cluster(td.Mix({"a": a, "b": grown}), 1, state, strict=False, batch_size=10)
    assert [own["samples"] for own in cluster.loaders[0].consumed().values()] == [counts_of(seen)["a"], 0]
    assert_laps_in_order([[samples_of(seen, "a")], *cluster.run()], [a, grown])


@pytest.mark.parametrize("caps", CAPS, ids=["by count", "by duration"])
def test_a_mix_by_name_has_its_laps_in_order_from_the_start(abc, caps):
    cluster = Cluster(td.Mix({own.name: own for own in abc}, [1, 1, 1]), 2, **caps)
    assert_laps_in_order(cluster.run() + cluster.run(), abc)


def test_under_replicate_each_rank_finishes_what_it_had_begun():
    a, b = (made_up(name, 3, 20, shard_strategy="replicate") for name in "ab")
    seen, state = begun(td.Mix({"a": a, "b": b}, epoch_size=40), 1, **CAPS[0])
    rest = Cluster(td.Mix({"a": a, "b": b}, [3, 1]), 3, state, **CAPS[0]).run()
    assert_laps_in_order([step[1:2] for step in seen + rest], [a, b])
    assert counts_of([step[:1] for step in seen + rest]) == {"a": 80, "b": 40}


@pytest.mark.parametrize("key", ["now", "size", "present"])
def test_places_that_were_edited_are_refused(abc, key):
    _, state = begun(td.Mix(abc), **CAPS[0])
    state["places"][key] = state["places"][key] | {"step": 3} if key == "now" else 2
    with pytest.raises(td.StateError, match="its places have been changed"):
        Cluster(td.Mix(abc), 2, state, **CAPS[0])


def test_on_large_data_a_removed_source_costs_nothing_by_count(abc, monkeypatch):
    force_large(monkeypatch)
    a, b, c = abc
    seen, state = begun(td.Mix({"a": a, "b": b, "c": c}), **CAPS[0])
    fewer = Cluster(td.Mix({"a": a, "b": b}), 3, state, **CAPS[0])
    seen += fewer.run(1)
    seen += Cluster(td.Mix({"a": a}, epoch_size=1000), 2, fewer.state(), **CAPS[0]).run()
    assert set(samples_of(seen, "a")) == set(a.samples)
    assert samples_of(seen, "c") == samples_of(seen[:9], "c")


def test_on_large_data_a_removed_source_takes_begun_windows_with_it_under_a_padded_cap(monkeypatch):
    force_large(monkeypatch, 200)
    a, b = made_up("a", 40, 30), made_up("b", 20, 30)
    seen, state = begun(td.Mix({"a": a, "b": b}), 3, **CAPS[1])
    with pytest.warns(UserWarning, match="keep a source with a weight of 0"):
        rest = Cluster(td.Mix({"a": a}), 1, state, **CAPS[1]).run(10)
    assert not set(samples_of(seen)) & set(samples_of(rest))


def test_the_state_stays_small_with_300_sources():
    sources = {f"source_{number}": made_up(f"s{number}", 1, 30) for number in range(300)}
    state = None
    for change in range(3):
        mix = td.Mix(sources, [1 + (at + change) % 5 for at in range(300)])
        cluster = Cluster(mix, 1, state, **CAPS[0])
        cluster.run(40)
        state = cluster.state()
        assert len(json.dumps(state)) < 35_000


def test_a_schedule_takes_effect_at_its_step(abc):
    a, b, _ = abc
    mix = td.Mix({"a": a, "b": b}, schedule={0: [1, 0], 195: {"a": 0, "b": 1}, 1000: [1, 0]})
    steps = Cluster(mix, 2, steps=70, **CAPS[0]).run()
    assert [set(counts_of([step])) for step in steps] == [{"a"}] * 10 + [{"b"}] * 40 + [{"a"}] * 20
    by_epochs = Cluster(mix, 2, **CAPS[0])
    assert [counts_of(by_epochs.run()) for _ in range(2)] == [{"a": 200, "b": 700}, {"b": 100, "a": 800}]
    assert_laps_in_order(steps, abc)


def test_a_schedule_counts_tokens_and_survives_a_resume():
    short, long = MadeUp("short", [[0.0] * 300]), MadeUp("long", [[2.0] * 300])  # 2 and 8 tokens in the mean.
    mix = td.Mix({"short": short, "long": long}, by="tokens", schedule={0: [1, 1], 1600: [0, 1]})
    first = Cluster(mix, 2, steps=1000, batch_size=5)
    seen = first.run(20)
    seen += Cluster(mix, 5, first.state(), steps=1000, batch_size=5).run(20)
    assert counts_of(seen[:32]) == {"short": 400, "long": 100}
    assert counts_of(seen[32:]) == {"long": 200}


@pytest.mark.parametrize("caps", CAPS, ids=["by count", "by duration"])
def test_a_spent_source_passes_its_share_on(abc, caps):
    a, b, c = abc
    mix = td.Mix({"a": a, "b": b, "c": c}, [2, 1, 3], max_repeats={"c": 1.5}, epoch_size=900)
    cluster = Cluster(mix, 2, **caps)
    assert mix.shares == [440, 220, 240]
    assert [counts_of(cluster.run()) for _ in range(2)] == [{"a": 440, "b": 220, "c": 240}, {"a": 600, "b": 300}]


def test_a_mix_that_runs_out_says_so_before_it_starts(abc):
    mix = td.Mix(abc, max_repeats=1)
    assert len(samples_of(Cluster(mix, steps=106, batch_size=10).run())) == 1060
    with pytest.raises(td.ConfigError, match=r"1,060 samples left to give.*Raise max_repeats"):
        Cluster(mix, steps=200, batch_size=10).run(1)
    with pytest.raises(td.ConfigError, match="cannot be iterated directly"):
        iter(mix)


@pytest.mark.parametrize("how", ["in workers", "fetching ahead"])
def test_a_mix_that_runs_out_in_a_pass_first_gives_every_batch_that_is_due(abc, how, monkeypatch):
    def delivered(**options):
        batches, loader = [], td.Loader(td.Mix(abc, max_repeats=1), steps=900, batch_duration=60, **options)
        with pytest.raises(td.ConfigError, match="Raise max_repeats"):
            batches.extend(loader)
        return batches, loader.state_dict()

    expected = delivered()
    assert sum(map(len, expected[0])) == 1060
    if how == "fetching ahead":
        abc[0].rows.shards = [abc[0].rows.catalog.file] * 10
        monkeypatch.setattr(prefetch, "_COMPRESSED", (".py",))
    assert delivered(num_workers=0 if how == "fetching ahead" else 2) == expected


def test_more_than_ten_repeats_get_a_warning(abc):
    a, _, c = abc
    with pytest.warns(UserWarning, match="repeats 'c' 12.5 times"):
        td.Mix({"a": a, "c": c}, [1, 1], epoch_size=4000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": {5: [1, 1, 1]}}, "starting at 0"),
        ({"schedule": {0: [1, 1, 1], "1e9": [1, 1, 1]}}, "must map amounts"),
        ({"schedule": {0: [1, 1, 1], 9: [0, 0, 0]}}, r"schedule\[9\] must have one number"),
        ({"schedule": {0: [1, 1, 1]}, "weights": [1, 1, 1]}, "at most one"),
        ({"weights": [1, None, 1]}, "each weight that is not 0 must be a number above 0, got None"),
        ({"max_repeats": 0}, "max_repeats"),
        ({"max_repeats": {"x": 1}}, "names 'x'"),
        ({"by": "tokens", "round_robin": True}, "equal tokens"),
    ],
)
def test_wrong_arguments_are_named(abc, options, message):
    with pytest.raises(ValueError, match=message):
        td.Mix(abc, **options)
