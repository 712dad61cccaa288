"""The tags of `input_cfg`, in `context.line` and in states."""

import pickle
from types import SimpleNamespace

import pytest
from helpers import LABELS, corpus

import tarred_datasets as td
from tarred_datasets.plan.course import sizes


def with_line(sample, context):
    return context.line


@pytest.fixture
def section(tmp_path):
    data = corpus(tmp_path, [2, 2], extra=lambda index: {"domain": "own", "lang": "fr"} if index == 1 else {})
    source = {
        "type": "nemo_tarred",
        "manifest_filepath": str(data.manifest),
        "tarred_audio_filepaths": list(map(str, data.tars)),
    }

    def section(own, group=None):
        outer = {"type": "group", "input_cfg": [source | {"tags": own}], "tags": group}
        return {"use_lhotse": True, "labels": LABELS, "batch_size": 1, "shuffle": False, "input_cfg": [outer]}

    return section


def lines(section):
    return [line for (line,) in td.from_config(section, transform=with_line, collate_fn=list)]


def test_a_tag_beats_the_line_and_a_groups_beats_its_sources(section):
    own, group = {"domain": "news", "task": "asr", "level": 0}, {"task": "ast", "topics": ["a"]}
    for line in lines(section(own, group) | {"num_workers": 1}):
        assert [line[name] for name in ("domain", "task", "level", "topics")] == ["news", "ast", 0, ["a"]]


def test_a_tagged_line_is_a_mapping_like_any_other(section):
    line = lines(section({"task": "asr", "domain": None}))[1]
    assert ("task" in line, "domain" in line, line["domain"], line.get("domain", "none")) == (True, False, None, "none")
    assert pickle.loads(pickle.dumps(line)) == dict(line)
    assert len(line) == len(dict(line))
    with pytest.raises(KeyError, match="task"):
        line["tsak"]


def test_the_nearest_lang_is_for_lines_that_name_none(section):
    assert [line["lang"] for line in lines(section({"lang": "en"}, {"lang": "de"}))] == ["en", "fr", "en", "en"]


def test_select_sees_tags(section):
    assert len(td.from_config(section({"task": "asr"})).dataset.select(lambda line: line["task"] == "asr")) == 4


ONE = SimpleNamespace(text_to_ids=lambda text: [1], vocab_size=10)
BY_LANGUAGE = {"tokenizer": td.AggregateTokenizer(dict.fromkeys(["en", "de", "fr"], ONE))}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("before", "after", "options", "changed"),
    [
        ({"task": "asr"}, {"task": "ast"}, {}, None),
        ({"task": "asr"}, {"task": "asr"}, {"transform": with_line}, None),
        ({"task": "asr"}, {"task": "ast"}, {"transform": with_line}, "task"),
        ({"task": "asr"}, {}, {"transform": with_line}, "task"),
        ({"lang": "en", "task": "asr"}, {"lang": "en"}, BY_LANGUAGE, None),
        ({"lang": "en"}, {"lang": "de"}, BY_LANGUAGE, "lang"),
    ],
)
def test_a_state_notices_the_tags_that_make_the_samples(
    section, monkeypatch, large, mixed, before, after, options, changed
):
    if large:
        monkeypatch.setattr(sizes, "LARGE", 1)

    def load(tags):
        keys = section(tags)
        return td.from_config(keys | {"input_cfg": keys["input_cfg"] * (1 + mixed)}, **options)

    saved, resumed = load(before), load(after)
    saved.skip(1)
    if changed:
        with pytest.raises(td.StateError, match=f"tags.{changed}"):
            resumed.load_state_dict(saved.state_dict())
    else:
        resumed.load_state_dict(saved.state_dict())
        assert resumed.steps_left == len(saved) - 1


def test_a_state_without_digests_of_tags_still_loads(section):
    keys = section({"task": "asr"})
    saved, resumed = td.from_config(keys), td.from_config(keys, transform=with_line)
    saved.skip(1)
    resumed.load_state_dict(saved.state_dict())
    assert resumed.steps_left == 3
