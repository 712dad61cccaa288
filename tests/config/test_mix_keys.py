"""Named sources, schedules and runs by steps, in configs and in `tarred plan`."""

import importlib
import json
from collections import Counter

import pytest
import yaml
from helpers import LABELS, RATE, command, corpus, flat, train_tokenizer

import tarred_datasets as td

NAMES = ["a", "b", "c"]
FORMS = ["concat", "manifests", "input_cfg", "one group"]


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Datasets of 24, 12 and 8 clips, of 1, 2 and 4 sixteenths of a second."""
    return [
        corpus(tmp_path_factory.mktemp(name), sizes, seconds=lambda _, n=n: 2**n / 16, prefix=name)
        for n, (name, sizes) in enumerate(zip(NAMES, [[14, 10], [12], [8]], strict=True))
    ]


def source(part, **keys):
    files = {"manifest_filepath": str(part.manifest), "tarred_audio_filepaths": str(part.manifest.parent)}
    return {"type": "nemo_tarred"} | files | keys


def section(parts, form="concat", names=NAMES, **keys):
    common = {"sample_rate": RATE, "labels": LABELS, "batch_size": 4}
    if form in ("input_cfg", "one group"):
        sources = [source(part, source_name=names and names[place]) for place, part in enumerate(parts)]
        listed = sources if form == "input_cfg" else [{"type": "group", "input_cfg": sources}]
        return common | {"use_lhotse": True, "input_cfg": listed} | keys
    files = {key: [source(part)[key] for part in parts] for key in ("manifest_filepath", "tarred_audio_filepaths")}
    own = {"is_tarred": True, "is_concat": True} if form == "concat" else {"use_lhotse": True}
    return common | files | own | {"source_names": names} | keys


def keys_of(loader):
    planned = loader.plan()
    return [planned.keys(step) for step in range(planned.steps)]


def counts(batches):
    return Counter(key.rpartition("/")[0] for key in flat(batches))


@pytest.mark.parametrize("form", FORMS)
def test_named_sources_go_on_where_they_stood(parts, form):
    first = td.from_config(section(parts[:2], form, NAMES[:2], schedule={0: [1, 1]}))
    head = keys_of(first)[:3]
    first.skip(3)
    second = td.from_config(section(parts[::-1], form, NAMES[::-1], schedule={0: {"a": 1, "b": 0, "c": 0}}))
    second.load_state_dict(first.state_dict())
    of_a = [key for key in flat(head + keys_of(second)[:4]) if key.startswith("a/")]
    assert len(of_a) == len(set(of_a)) > 16


def test_the_key_name_still_has_no_effect(parts):
    sources = [source(part, name=name) for part, name in zip(parts, NAMES, strict=True)]
    assert set(counts(keys_of(td.from_config(section(parts, "input_cfg", input_cfg=sources))))) == {"0", "1", "2"}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_takes_the_keys_of_a_mix(parts, form):
    def taken(**keys):
        return counts(keys_of(td.from_config(section(parts, form, **keys))))

    assert taken(by="hours", schedule={0: [1, 1, 1]}, epoch_size="28") == {"a": 16, "b": 8, "c": 4}
    assert taken(schedule={0: [1, 0, 0], "2e1": ["0", 1, 0]}, steps=8) == {"a": 20, "b": 12}
    assert taken(schedule={0: [1, 0, 1]}, max_repeats={"c": "1"}, steps=10) == {"a": 32, "c": 8}


def test_by_holds_within_groups_and_for_sizes(parts):
    inner = [source(part, source_name=name) for part, name in zip(parts[1:], "bc", strict=True)]
    sources = [source(parts[0], source_name="a"), {"type": "group", "source_name": "g", "input_cfg": inner}]
    loader = td.from_config(section(parts, "input_cfg", input_cfg=sources, by="hours", epoch_size=44))
    assert counts(keys_of(loader)) == {"a": 32, "g/b": 8, "g/c": 4}
    assert td.from_config(section(parts, "manifests", by="hours")).dataset.shares == [24, 12, 8]


@pytest.mark.parametrize("amount", ["20", "2e1", "2.0e+1", "2_0", "0.02k", "'20'", "0.00002M"])
def test_amounts_are_read_as_people_write_them(parts, tmp_path, amount):
    path, plain = tmp_path / "c.yaml", yaml.safe_dump(section(parts, steps=8))
    path.write_text(f"{plain}schedule:\n  0: [1, 0, 0]\n  {amount}: [0, 1, 0]\n  900B: [0, 0, 1]\n")
    assert counts(keys_of(td.from_config(path))) == {"a": 20, "b": 12}
    path.write_text(plain)
    override = "schedule={0:[1,0,0]," + amount + ":[0,1,0]}"
    assert counts(keys_of(td.from_config(path, overrides=[override]))) == {"a": 20, "b": 12}


def test_the_sections_weights_hold_until_the_schedule_begins(parts):
    weights = {"concat_sampling_technique": "random", "concat_sampling_probabilities": [0, 0, 1]}
    loader = td.from_config(section(parts, steps=4, schedule={8: [1, 0, 0]}, **weights))
    assert counts(keys_of(loader)[:2]) == {"c": 8} and counts(keys_of(loader)[2:]) == {"a": 8}


@pytest.mark.parametrize(("names", "expected"), [(NAMES, {"b": 20, "c": 8}), (None, {"0": 20, "1": 8})])
def test_a_source_that_the_filters_empty_keeps_its_column(parts, names, expected):
    keys = {"min_duration": 0.1, "schedule": {0: [9, 1, 1]}, "max_repeats": [1, None, 1], "steps": 7}
    with pytest.warns(UserWarning, match="A source is left out"):
        assert counts(keys_of(td.from_config(section(parts, names=names, **keys)))) == expected


@pytest.mark.parametrize("form", FORMS)
def test_one_source_can_be_a_mix(parts, form):
    assert counts(keys_of(td.from_config(section(parts[:1], form, ["a"])))) == {"a": 24}
    assert counts(keys_of(td.from_config(section(parts[:1], form, None, epoch_size=8)))) == {"0": 8}


def test_validation_scores_each_sample_once(parts):
    config = {"validation_ds": section(parts, schedule={0: [1, 0, 0]}, epoch_size=4)}
    assert counts(keys_of(td.from_config(config, "validation_ds"))) == {"a": 24, "b": 12, "c": 8}


def test_buckets_on_disk_take_steps_and_names(parts):
    files = {key: [[path] for path in section(parts)[key]] for key in ("manifest_filepath", "tarred_audio_filepaths")}
    batches = keys_of(td.from_config(section(parts, names=None, is_concat=False, steps=30, **files)))
    assert len(batches) == 30 and all(len(counts([batch])) == 1 for batch in batches)
    nested = {key: [paths[:2], paths[2][0]] for key, paths in files.items()}
    first, second = (
        td.from_config(section(parts, names=["x", "y"], concat_sampling_temperature=own, **nested)) for own in (1, 9)
    )
    first.skip(2)
    second.load_state_dict(first.state_dict())
    assert list(second.consumed()) == ["x/0", "x/1", "y"] and second.consumed() == first.consumed()


def test_text_is_mixed_by_tokens(tmp_path):
    for name, words in (("short", 2), ("long", 12)):
        (tmp_path / f"{name}.txt").write_text(("amber " * words + "\n") * 200)
    tokenizer = {"library": "sentencepiece", "tokenizer_model": str(train_tokenizer(tmp_path, pad_id=3))}
    own = {"file_name": [str(tmp_path / "short.txt"), str(tmp_path / "long.txt")], "tokens_in_batch": 256}
    own |= {"source_names": ["short", "long"], "by": "tokens", "schedule": {0: [1, 3]}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"tokenizer": tokenizer, "train_ds": own}))
    sources = json.loads(command("plan", tmp_path / "c.yaml", "--json").stdout)["run"]["sources"]
    assert {own["name"]: round(own["share"]["tokens"], 2) for own in sources} == {"short": 0.25, "long": 0.75}


@pytest.mark.parametrize(
    ("form", "keys", "message"),
    [
        ("concat", {"names": ["a", "b"]}, "one name for each of the 3 sources"),
        ("concat", {"names": ["a", "b", "a"]}, "two sources have the name 'a'"),
        ("input_cfg", {"names": ["a", None, "c"]}, "each source needs a name"),
        ("input_cfg", {"source_names": NAMES}, "give each its source_name"),
        ("concat", {"is_concat": False}, "source_names is for a mix of sources"),
        ("concat", {"schedule": {0: [1, 1, 1], "soon": [1, 1, 1]}}, "must be an amount, .* got 'soon'"),
        ("concat", {"schedule": {"1k": [1, 1, 1], 1000: [1, 1, 1]}}, "two entries for the amount"),
        ("concat", {"schedule": {5: [1, 1, 1]}}, "Add an entry for 0"),
        ("concat", {"schedule": [1, 2, 3]}, "schedule must be a mapping"),
        ("concat", {"schedule": {0: [1, 1]}}, "schedule.0 must have one number for each of the 3"),
        ("concat", {"schedule": {0: {"a": 1, "b": 1}}}, "no weight for 'c'"),
        ("concat", {"max_repeats": {"d": 1}}, "names 'd', which is no source"),
        ("concat", {"names": None, "max_repeats": {"a": 1}}, "the sources have none"),
        ("concat", {"by": "minutes"}, "by must be"),
        ("concat", {"steps": 0}, "steps must be"),
        ("concat", {"epoch_size": 9, "concat_sampling_scale": 2}, "both size the epoch"),
        ("one group", {"epoch_size": 9, "force_finite": True}, "force_finite reads each source once"),
    ],
)
def test_a_wrong_key_is_named(parts, form, keys, message):
    with pytest.raises(td.ConfigError, match=message):
        td.from_config(section(parts, form, **keys))


def planned(tmp_path, config, *options):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    result = command("plan", tmp_path / "c.yaml", "--world-size=2", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in options else result.stdout


@pytest.mark.parametrize(
    ("options", "steps", "epochs"), [([], None, [0]), (["--epoch=1", "--epochs=3"], None, [1, 2, 3]), ([], 25, [0])]
)
def test_plan_counts_what_the_run_takes_from_each_source(parts, tmp_path, options, steps, epochs):
    config = section(parts, schedule={0: [4, 1, 1], 60: [1, 1, 2]}, max_repeats={"c": 3})
    options, seen = [*options, *([f"--steps={steps}"] if steps else [])], Counter()
    for rank in range(2):
        loader = td.from_config(config | {"steps": steps}, rank=rank, world_size=2)
        loader.set_epoch(epochs[0])
        for _ in epochs:
            seen.update(NAMES[frames.bit_length() - 10] for batch in loader for frames in batch[1].tolist())
    run = planned(tmp_path, config, *options, "--json")["run"]
    assert run["steps"] == len(loader) * len(epochs)
    lines = [line.split() for line in planned(tmp_path, config, *options).splitlines()[-3:]]
    for own, line, name, size, seconds in zip(run["sources"], lines, NAMES, [24, 12, 8], [1, 2, 4], strict=True):
        assert (own["name"], own["size"], own["samples"], own["repeats"]) == (name, size, seen[name], seen[name] / size)
        assert own["seconds"] == pytest.approx(seen[name] * seconds / 16)
        assert line[:4] == [name, str(size), str(seen[name]), f"{seen[name] / seen.total():.1%}"]


def test_plan_is_brief_on_large_data(parts, tmp_path, monkeypatch):
    plan = importlib.import_module("tarred_datasets.cli.plan")
    monkeypatch.setattr(plan, "_MANY_SAMPLES", 20)
    config, wide = section(parts), "--world-size=5"
    assert "shows 4 of 5 ranks, without bytes." in planned(tmp_path, config, wide)
    assert all("To be quick" not in planned(tmp_path, config, wide, option) for option in ("--full", "--rank=4"))
    assert ["bytes" in row for row in planned(tmp_path, config, wide, "--json")["ranks"]] == [True] * 5
    monkeypatch.setattr(plan, "_MOST_WALKED", 100)
    report = planned(tmp_path, config | {"steps": 50}, "--json")
    assert report["brief"] and report["ranks"][1] == {"rank": 1, "steps": 50, "drops": 0}


def test_plan_takes_steps_for_a_folder(parts):
    report = json.loads(command("plan", parts[0].manifest.parent, "--batch-size=5", "--steps=9", "--json").stdout)
    assert (report["ranks"][0]["steps"], report["ranks"][0]["samples"]) == (9, 45)
