"""Side files are joined to a dataset, and its lines are saved, without touching a tar."""

import gzip
import json
import pickle

import cut_files
import made_up
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import (
    LABELS,
    RATE,
    assert_covers_and_resumes,
    assert_same,
    corpus,
    encode,
    noise,
    read_lines,
    write_lines,
    write_tar,
)

import tarred_datasets as td

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def data(tmp_path):
    return corpus(tmp_path / "data", [5, 4, 3], extra=lambda index: {"speaker": index % 3})


def guesses(folder, indices=range(12), name="side.jsonl", **more):
    return write_lines(folder / name, [{"key": f"u{i}", "guess": f"g{i}", "score": i / 10} | more for i in indices])


def test_joined_fields_are_delivered_under_every_guarantee(data, tmp_path):
    guesses(tmp_path, range(11, 0, -2), "side_0.jsonl"), guesses(tmp_path, range(0, 12, 2), "side_1.jsonl")
    plain = data.dicts()
    joined = pickle.loads(pickle.dumps(plain.join(tmp_path / "side_*.jsonl")))
    for index, sample in enumerate(joined):
        assert_same(sample, plain[index] | {"guess": f"g{index}", "score": index / 10})
    assert_covers_and_resumes(joined, [f"u{i}" for i in range(12)], batch_duration=0.3)
    assert "guess" not in plain[0] and joined.get("u7")["guess"] == "g7"


def test_join_takes_what_depends_on_the_new_fields(data, tmp_path):
    side = write_lines(tmp_path / "s.jsonl", [{"key": f"u{i}", "ids": [7] * (i + 1), "no": 1} for i in range(12)])
    joined = data.dicts().join(side, fields=["ids"], pad_values={"ids": -100}, costs={"tokens": "ids"})
    batches = list(td.Loader(joined, batch_tokens=24))
    assert all(batch["ids"].numel() <= 24 and "no" not in batch and "text" not in batch for batch in batches)
    assert set(torch.cat([batch["ids"].ravel() for batch in batches]).tolist()) == {7, -100}


def test_a_new_text_replaces_the_old_and_its_tokens(tmp_path):
    class Lengths:
        def text_to_ids(self, text):
            return [len(text)]

    data = corpus(tmp_path, [3], extra=lambda index: {"token_labels": [9, 9]})
    side = write_lines(
        tmp_path / "s.jsonl", [{"key": f"u{i}", "text": text} for i, text in enumerate(["abc", None, ""])]
    )
    joined = data.dicts(tokenizer=Lengths()).join(side)
    expected = [("abc", [3]), (data.lines[1]["text"], [9, 9]), ("", [])]
    assert [(sample["text"], sample["tokens"].tolist()) for sample in joined] == expected


def test_one_side_line_serves_all_lines_with_its_value(data, tmp_path):
    side = write_lines(tmp_path / "s.jsonl", [{"speaker": own, "age": 20 + int(own)} for own in (0, "1", 2.0)])
    assert [sample["age"] for sample in data.dicts().join(side, on="speaker")] == [20, 21, 22] * 4


def test_missing_and_unknown_keys_are_reported_at_every_start(data, tmp_path):
    side = guesses(tmp_path, [0, 1, 2, 3, 77, 4, 5, 6, 7, 9])
    for _ in range(2):
        with pytest.warns(UserWarning) as caught:
            joined = data.dicts().join(side, fields=["guess"])
        unknown, missing = (str(own.message) for own in caught)
        assert "1 side line(s) name no line" in unknown and "side.jsonl, line 5 has the key 'u77'" in unknown
        assert missing.startswith("3 sample(s) have no line") and "The first is 'u8'" in missing
    assert joined[8]["guess"] is None and len(joined.select(lambda line: "guess" in line)) == 9


def test_lines_that_a_filter_or_subset_leaves_out_are_not_missed(data, tmp_path):
    short = [index for index, line in enumerate(data.lines) if line["duration"] <= 0.05]
    assert len(data.dicts(max_duration=0.05).join(guesses(tmp_path, short))) == len(short) < 12
    assert data.dicts().select([7, 2]).join(guesses(tmp_path, [2, 7], "two.jsonl"))[0]["guess"] == "g7"


def test_a_repeated_key_must_agree(data, tmp_path):
    files = [guesses(tmp_path), guesses(tmp_path, [3], "again.jsonl")]
    with pytest.warns(UserWarning, match=r"1 side line\(s\) repeat.*again.jsonl, line 1, with the key 'u3'"):
        assert data.dicts().join(files)[3]["guess"] == "g3"
    guesses(tmp_path, [3], "again.jsonl", guess="other")
    with pytest.raises(
        td.ManifestError, match=r"again.jsonl, line 1 repeats the key 'u3' of .*line 4, with another 'gu"
    ):
        data.dicts().join(files)


@pytest.mark.parametrize(
    ("lines", "on", "message"),
    [
        ([{"key": "web/u0", "a": 1}], "key", r"No side line belongs.*'web/u0'.*first is 'u0'.*from a Mix"),
        ([{"key": "u0", "a": 1}, {"a": 2}], "key", r"s.jsonl, line 2 has no 'key'"),
        ([{"keys": "u0", "a": 1}], "key", r"line 1 has no 'key'.*Did you mean 'keys'"),
        ([{"speakr": 0, "a": 1}], "speakr", r"No line of .* has the 'speakr'.*Did you mean 'speaker'"),
        ([{"key": "u0", "duration": 1}], "key", r"has only \['key', 'duration'\]"),
        ([], "key", r"s.jsonl has no lines"),
    ],
)
def test_side_files_that_cannot_be_joined_say_why(data, tmp_path, lines, on, message):
    with pytest.raises(td.ManifestError, match=message):
        data.dicts().join(write_lines(tmp_path / "s.jsonl", lines), on=on)


def test_a_join_changes_no_audio(data, tmp_path):
    lines = [line | {"pred_text": "x"} for line in data.lines]
    assert data.dicts().join(write_lines(tmp_path / "a.json", lines), on="audio_filepath")[0]["pred_text"] == "x"
    lines[4]["duration"] = 0.001
    with pytest.warns(UserWarning, match=r"b.json, line 5 has another 'duration'"):
        joined = data.dicts().join(write_lines(tmp_path / "b.json", lines), on="audio_filepath")
    assert_same(joined[4]["audio"], data.audio(4))


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("field", ["guess", "text"])
def test_a_state_notices_other_side_files(data, tmp_path, monkeypatch, field, is_large):
    if is_large:
        made_up.force_large(monkeypatch)

    def loader(value):
        side = write_lines(tmp_path / f"{value}.jsonl", [{"key": f"u{i}", field: value} for i in range(12)])
        return td.Loader(data.dicts().join(side), batch_size=2)

    state = loader("a").state_dict()
    loader("a").load_state_dict(state)
    with pytest.raises(td.StateError):
        loader("b").load_state_dict(state)


def test_joins_follow_one_another_and_mix_types(data, tmp_path):
    first = data.dicts().join(guesses(tmp_path))
    with pytest.warns(UserWarning, match="11 sample"):
        second = first.join(write_lines(tmp_path / "s.jsonl", [{"key": "u1", "guess": [1, 2], "score": 5}]))
    assert [(second[i]["guess"], second[i]["score"]) for i in range(2)] == [("g0", 0.0), ([1, 2], 5.0)]


@pytest.mark.parametrize("name", ["out/new.json", "new.json.gz"])
def test_a_saved_manifest_has_the_kept_lines(data, tmp_path, name):
    kept = data.dicts(max_duration=0.09).join(guesses(tmp_path)).select(lambda line: line["score"] > 0.25)
    kept.save_manifest(tmp_path / name, rename={"guess": "text"})
    content = (tmp_path / name).read_bytes()
    lines = list(map(json.loads, (gzip.decompress(content) if name.endswith(".gz") else content).splitlines()))
    indices = [index for index, line in enumerate(data.lines) if line["duration"] <= 0.09 and index > 2]
    assert lines == [data.lines[i] | {"text": f"g{i}", "score": i / 10} for i in indices]
    assert all(type(line["shard_id"]) is int for line in lines)
    again = td.TarredAudioToCharDataset(data.tars, tmp_path / name, [*LABELS, *"0123456789"], RATE, parser="base")
    assert_same([sample[0] for sample in again], list(map(data.audio, indices)))


def test_saved_lines_of_loose_files_work_from_anywhere(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/é.wav").write_bytes(encode(noise(800)))
    (tmp_path / "in/a.txt").write_text("words")
    lines = [{"audio_filename": "é.wav", "duration": None, "offset": 0.025, "text_filepath": "a.txt"}]
    before = td.AudioDataset(write_lines(tmp_path / "in/m.json", lines), sample_rate=RATE)
    before.save_manifest(tmp_path / "m.json")
    assert_same(list(td.AudioDataset(tmp_path / "m.json", sample_rate=RATE)), list(before))


@pytest.mark.parametrize("names", [("shard_0", "shard_1"), ("one", "two"), ("en/a_0", "fr/a_0")])
def test_tars_without_a_manifest_get_one(tmp_path, names):
    members = [{"x.wav": encode(noise(100 + at, at)), "x.txt": b"text %d" % at} for at in range(2)]
    tars = [write_tar(tmp_path / f"{name}.tar", own) for name, own in zip(names, members, strict=True)]
    before = td.AudioDataset(tars, sample_rate=RATE)
    before.save_manifest(tmp_path / "saved/m.json")
    assert_same(list(td.AudioDataset(tars, tmp_path / "saved/m.json", sample_rate=RATE)), list(before))
    second = td.AudioDataset(tars[1], tmp_path / "saved/m.json", sample_rate=RATE)
    assert [sample["text"] for sample in second] == ["text 1"]


def test_a_saved_manifest_of_windows_has_their_offsets(tmp_path):
    data = corpus(tmp_path / "data", [2], seconds=lambda index: 1.25)
    windows = data.dicts(fields=[]).windows(0.5)
    windows.save_manifest(tmp_path / "m.json")
    assert [line["offset"] for line in read_lines(tmp_path / "m.json")] == [own["offset"] for own in windows]
    again = td.AudioDataset(data.tars, tmp_path / "m.json", sample_rate=RATE)
    assert_same([own["audio"] for own in again], [own["audio"] for own in windows])


def test_what_would_spoil_a_manifest_is_refused(data, tmp_path):
    dataset, content = data.dicts(), data.manifest.read_bytes()
    with pytest.raises(td.ConfigError, match="is a file of this dataset"):
        dataset.save_manifest(data.manifest)
    with pytest.raises(td.ManifestError, match=r"'speakr' that rename names. Did you mean 'speaker'"):
        dataset.save_manifest(tmp_path / "m.json", rename={"speakr": "label"})
    with pytest.raises(ValueError, match="which audio a line has"):
        dataset.save_manifest(tmp_path / "m.json", rename={"speaker": "offset"})
    assert data.manifest.read_bytes() == content and not (tmp_path / "m.json").exists()


def relabelled(dataset, folder):
    return dataset.join(write_lines(folder / "s.jsonl", [{"key": own["key"], "text": own["key"]} for own in dataset]))


def test_a_shar_is_relabelled_over_its_own_tars(tmp_path):
    cut_files.shar(tmp_path / "shar")
    joined = relabelled(td.AudioDataset(tmp_path / "shar", sample_rate=RATE), tmp_path)
    assert all(own["text"] == own["key"] for own in pickle.loads(pickle.dumps(joined)))
    joined.save_manifest(tmp_path / "m.json")
    for tars in ("shar", "shar/recording.*.tar"):
        assert_same(list(td.AudioDataset(tmp_path / tars, tmp_path / "m.json", sample_rate=RATE)), list(joined))


def test_parquet_is_joined_but_has_no_manifest(tmp_path):
    rows = [{"audio": {"bytes": encode(noise(100 + i, i)), "path": f"{i}.wav"}, "text": "a"} for i in range(5)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    joined = relabelled(td.AudioDataset(tmp_path / "train.parquet", sample_rate=RATE), tmp_path)
    assert [(own["text"], len(own["audio"])) for own in joined] == [(str(i), 100 + i) for i in range(5)]
    with pytest.raises(td.ConfigError, match="no manifest can name it"):
        joined.save_manifest(tmp_path / "m.json")
    assert not (tmp_path / "m.json").exists()


def test_saved_cuts_keep_their_channels_and_ids(tmp_path):
    (tmp_path / "call.wav").write_bytes(encode(noise(RATE, channels=2)))
    call = cut_files.recording("call", "call.wav", RATE, channels=(0, 1))
    sides = [cut_files.cut(name, call, 0.25, 0.5, channel) for channel, name in enumerate(["agent", "caller"])]
    cuts = td.AudioDataset(cut_files.write_cuts(tmp_path / "cuts.jsonl", sides), sample_rate=RATE)
    cuts.save_manifest(tmp_path / "m.json")
    again = td.AudioDataset(tmp_path / "m.json", sample_rate=RATE, fields=["id"])
    assert_same([(own["id"], own["audio"]) for own in again], [(own["key"], own["audio"]) for own in cuts])
