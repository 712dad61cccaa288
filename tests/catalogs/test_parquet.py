"""Speech in Hugging Face's Parquet files, read in place or through the cache."""

import json
import pickle
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import servers
from helpers import LABELS, RATE, assert_covers_and_resumes, encode, flat, noise, peer, write_tar

import tarred_datasets as td
from tarred_datasets.formats.parquet import values

AUDIO = pa.struct({"bytes": pa.binary(), "path": pa.string()})
IN_PLACE, SPOOLED = {"compression": "none", "use_dictionary": False}, {"compression": "snappy"}
both_ways = pytest.mark.parametrize("options", [IN_PLACE, SPOOLED], ids=["in place", "spooled"])


def samples(number):
    return noise(4001 + 700 * (number % 7), number)


def clip(number, path="u{}.flac"):
    return {"bytes": encode(samples(number), format="FLAC"), "path": path and path.format(number)}


def write(path, columns, features=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    pq.write_table(pa.table(columns, metadata=metadata), path, **{"row_group_size": 4} | options)
    return path


def split(folder, shards=3, rows=6, name="train", extra=lambda numbers: {}, **options):
    for shard in range(shards):
        numbers = range(shard * rows, (shard + 1) * rows)
        columns = {"audio": list(map(clip, numbers)), "sentence": ["abc"[number % 3] for number in numbers]}
        write(folder / f"{name}-{shard:05}-of-{shards:05}.parquet", columns | extra(numbers), **options)
    return folder


def seconds(numbers):
    return {"duration": [len(samples(number)) / RATE for number in numbers]}


def speech(data, **options):
    return td.AudioDataset(data, sample_rate=RATE, **options)


def assert_holds(dataset, numbers):
    found = list(dataset)
    assert [sample["key"] for sample in found] == [f"u{number}" for number in numbers]
    for sample, number in zip(found, numbers, strict=True):
        np.testing.assert_array_equal(sample["audio"], samples(number))


@pytest.mark.parametrize("options", [IN_PLACE, SPOOLED, {"compression": "zstd"}, {"compression": "none"}], ids=str)
def test_clips_and_texts_come_as_written_and_only_compressed_files_are_spooled(tmp_path, options):
    dataset = speech(split(tmp_path / "corpus/data", **options).parent, cache_dir=tmp_path / "cache")
    assert_holds(pickle.loads(pickle.dumps(dataset)), range(18))
    assert [sample["text"] for sample in dataset] == list("abc" * 6)
    assert len(list(tmp_path.glob("cache/shards/*.shard"))) == (0 if options["compression"] == "none" else 3)


@both_ways
def test_ranks_cover_the_rows_and_resume(tmp_path, options):
    dataset = speech(split(tmp_path, extra=seconds, **options))
    assert_covers_and_resumes(dataset, [f"u{number}" for number in range(18)], batch_duration=1.6)


def test_a_state_survives_a_move_but_not_another_text(tmp_path):
    state = td.Loader(speech(split(tmp_path / "a")), batch_size=2).state_dict()
    td.Loader(speech(split(tmp_path / "b", **IN_PLACE)), batch_size=2).load_state_dict(state)
    other = speech(split(tmp_path / "c", extra=lambda numbers: {"sentence": ["z"] * len(numbers)}))
    with pytest.raises(td.StateError):
        td.Loader(other, batch_size=2).load_state_dict(state)


def test_a_shuffled_epoch_decodes_each_file_once_and_again_after_eviction(tmp_path, monkeypatch):
    passes, stream = [], values.stream_values
    monkeypatch.setattr(values, "stream_values", lambda file, leaves: passes.append(file) or stream(file, leaves))
    dataset = speech(split(tmp_path / "data"), cache_dir=tmp_path / "cache")
    assert len(flat([batch["key"] for batch in td.Loader(dataset, batch_size=2, shuffle=True)])) == 18
    assert len(passes) == 3
    for path in tmp_path.glob("cache/shards/*.shard"):
        path.unlink()
    assert_holds(speech(tmp_path / "data", cache_dir=tmp_path / "cache"), range(18))
    assert len(passes) == 6


def test_the_cache_stays_within_its_limit(tmp_path):
    dataset = speech(split(tmp_path / "data", 12, extra=seconds), cache_dir=tmp_path / "cache", cache_size=300_000)
    assert len(list(td.Loader(dataset, batch_size=3))) == 24
    assert 0 < sum(path.stat().st_size for path in tmp_path.glob("cache/shards/*.shard")) <= 300_000


@both_ways
def test_with_stated_durations_a_rank_fetches_the_audio_of_its_own_files_alone(tmp_path, options):
    split(tmp_path / "data", 4, 60, extra=seconds, **options | {"row_group_size": 60})
    size = (tmp_path / "data/train-00003-of-00004.parquet").stat().st_size
    with servers.Http(tmp_path / "data") as server:
        url = f"{server.url}/train-{{00000..00003}}-of-00004.parquet"
        speech(url, cache_dir=tmp_path / "cache")
        assert sum(count for name, _, count in server.sent if "train-00003" in name) < size / 4
        dataset = speech(url, cache_dir=tmp_path / "cache")
        server.sent.clear()
        keys = flat([batch["key"] for batch in td.Loader(dataset, batch_size=10, rank=1, world_size=2)])
    assert keys == [f"u{number}" for number in range(120, 240)]
    assert {name[:11] for name, _, _ in server.sent} == {"train-00002", "train-00003"}
    assert sum(count for _, _, count in server.sent) < 2.2 * size


@both_ways
@pytest.mark.parametrize("lacks", ["ranges", "lengths"])
def test_a_server_that_only_streams_is_read_too(tmp_path, options, lacks):
    with servers.Http(split(tmp_path, 1, **options), **{lacks: False}) as server:
        assert_holds(speech(f"{server.url}/train-00000-of-00001.parquet?download=true"), range(6))


@pytest.mark.slow
def test_a_folder_on_s3(tmp_path, s3):
    system = peer("s3fs").S3FileSystem(**s3)
    for path in split(tmp_path).iterdir():
        system.put_file(str(path), f"data/hub/data/{path.name}")
    for url in ("s3://data/hub", "s3://data/hub/data/train-*"):
        assert_holds(speech(url, storage_options=s3), range(18))


@pytest.mark.parametrize(
    ("stated", "is_trusted"),
    [
        (lambda frames: {"duration": pa.array(frames / RATE, pa.float32())}, True),
        (lambda frames: {"num_samples": frames}, True),
        (lambda frames: {"duration_ms": frames * 1000 / RATE}, True),
        (lambda frames: {"begin_time": frames * 0 + 7.5, "end_time": frames / RATE + 7.5}, True),
        (lambda frames: {"duration": [*frames[:-1] / RATE, None]}, True),
        (lambda frames: {"duration": frames * 0 + 1800, "offset": frames * 0 + 95.0}, False),
        (lambda frames: {"duration": frames * 1000 / RATE}, False),
        (lambda frames: {"duration": ["0:01"] * len(frames)}, False),
        (lambda frames: {"num_samples": frames * 3}, False),
    ],
)
def test_a_stated_length_is_trusted_only_if_the_first_clips_bear_it_out(tmp_path, stated, is_trusted):
    frames = np.array([len(samples(number)) for number in range(6)])
    dataset = speech(split(tmp_path, 1, extra=lambda _: stated(frames)), transform=with_line)
    assert_holds(dataset, range(6))
    assert [sample["line"]["duration"] for sample in dataset] == pytest.approx(frames / RATE)
    assert dataset[0]["line"].get("_stated", False) == is_trusted


def with_line(sample, context):
    return sample | {"line": dict(context.line)}


def test_a_clip_that_outlasts_its_stated_duration_is_an_error_and_not_cut(tmp_path):
    split(tmp_path, 1, extra=lambda numbers: {"duration": [*seconds(numbers)["duration"][:-1], 0.1]})
    with pytest.raises(td.DecodeError, match=r"'u5.flac' in .* is 0.46\d+ s long, but its duration is stated as 0.1 s"):
        list(td.Loader(speech(tmp_path), batch_size=3))
    assert_holds(speech(tmp_path, on_error="skip"), range(5))


def test_nemos_classes_read_texts_and_class_labels(tmp_path):
    features = {"audio": {"_type": "Audio"}, "label": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    path = write(
        tmp_path / "a.parquet", {"audio": [clip(0), clip(1)], "transcription": ["ab", "c"], "label": [1, 0]}, features
    )
    texts = td.TarredAudioToCharDataset(path, None, LABELS, RATE)
    assert [sample[2].tolist() for sample in texts] == [[LABELS.index(c) for c in text] for text in ("ab", "c")]
    labelled = td.TarredAudioToClassificationLabelDataset(
        audio_tar_filepaths=path, manifest_filepath=None, labels=["no", "yes"], featurizer=td.WaveformFeaturizer(RATE)
    )
    assert [int(sample[2]) for sample in labelled] == [1, 0]
    batch = next(iter(td.Loader(speech(path, fields=["label", "label_index"]), batch_size=2)))
    assert (batch["label"], batch["label_index"].tolist()) == (["yes", "no"], [1, 0])


def test_columns_of_any_type_reach_the_line_but_those_of_bytes(tmp_path):
    given = {
        "when": pa.array([0], pa.timestamp("s")),
        "words": [[{"word": "a", "at": 0.5}]],
        "meta": [{"age": 3, "tags": ["x"]}],
        "accent": pa.array(["welsh"]).dictionary_encode(),
        "votes": pa.array([2], pa.int8()),
        "a.b": [1],
        "nothing": [None],
    }
    columns = {"wav": [clip(0)["bytes"]], "id": [17], "photo": [{"bytes": b"png", "path": None}], "shard_id": ["x"]}
    path = write(tmp_path / "a.parquet", columns | given, {"photo": {"_type": "Image"}})
    (sample,) = speech(path, transform=with_line)
    assert (sample["key"], sample["line"]["source_shard_id"]) == ("17", "x") and "photo" not in sample["line"]
    assert {name: sample["line"][name] for name in given} == pa.table(given).to_pylist()[0]


def test_rows_without_names_or_with_the_same_get_keys_of_their_own(tmp_path):
    path = write(tmp_path / "a.parquet", {"audio": [clip(0, None), clip(1, "x.flac"), clip(2, "x.flac")]})
    keys = [sample["key"] for sample in speech(path)]
    assert keys == ["a-0", "x#0", "x#1"]


def test_a_row_without_bytes_names_a_file(tmp_path):
    rows = [clip(0), {"bytes": None, "path": "clips/u1.flac"}, {"bytes": None, "path": str(tmp_path / "u2.flac")}]
    write(tmp_path / "data/a.parquet", {"audio": rows})
    (tmp_path / "u2.flac").write_bytes(clip(2)["bytes"])
    with pytest.raises(td.ShardError, match=r"a.parquet, row 1 has no bytes for 'clips/u1.flac', and no such file"):
        speech(tmp_path)
    assert_holds(speech(tmp_path, on_error="skip"), [0, 2])
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/u1.flac").write_bytes(clip(1)["bytes"])
    assert_holds(speech(tmp_path), range(3))
    assert_holds(speech(tmp_path, on_error="skip"), range(3))


def test_splits_are_not_mixed_in_silence(tmp_path):
    split(split(tmp_path / "data", 2), 1, name="test")
    with pytest.raises(td.ShardError, match=r"holds the splits test, train. Choose .*data/train-\*.parquet"):
        speech(tmp_path)
    with pytest.warns(UserWarning, match="mix the train split with the test split"):
        assert len(speech(tmp_path / "data/*.parquet")) == 18
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(speech(tmp_path / "data/train-*.parquet")) == len(speech(tmp_path / "data/train-*")) == 12


def test_a_folder_that_lacks_some_files_says_so(tmp_path):
    (split(tmp_path) / "train-00001-of-00003.parquet").unlink()
    with pytest.warns(UserWarning, match="holds 2 of 3 Parquet files"):
        assert len(speech(tmp_path)) == 12


def test_a_table_beside_tars_leaves_them_the_data(tmp_path):
    write_tar(split(tmp_path, 1) / "a.tar", {"u9.flac": clip(9)["bytes"], "u9.txt": b"a"})
    assert_holds(speech(tmp_path), [9])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "is not sound Parquet"),
        (lambda data: b"", "is not sound Parquet"),
        (lambda data: data[:4] + b"\xff" * 40 + data[44:], "is not sound Parquet"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "is a pointer of Git LFS"),
    ],
)
@both_ways
def test_a_damaged_file_is_named_or_left_out(tmp_path, damage, message, options):
    path = split(tmp_path, 2, **options) / "train-00000-of-00002.parquet"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(td.ShardError, match=f"train-00000-of-00002.parquet {message}"):
        speech(tmp_path)
    with pytest.warns(UserWarning, match=message):
        assert_holds(speech(tmp_path, on_error="skip"), range(6, 12))


def test_a_clip_that_is_no_audio_is_named_or_left_out(tmp_path):
    path = write(tmp_path / "a.parquet", {"audio": [clip(0), {"bytes": b"oops", "path": "b.wav"}]})
    with pytest.raises(td.DecodeError, match=r"Row 1: 'b.wav' in .*a.parquet"):
        speech(path)
    with pytest.warns(UserWarning, match=r"1 clip\(s\) are left out"):
        assert_holds(speech(path, on_error="skip"), [0])


def test_files_without_audio_files_or_rows_are_refused_by_name(tmp_path):
    path = write(tmp_path / "a.parquet", {"audio": [{"array": [0.0], "sampling_rate": RATE}]})
    with pytest.raises(td.ManifestError, match=r"a.parquet has no column with one audio file.*audio.sampling_rate"):
        speech(path)
    empty = write(tmp_path / "b.parquet", {"audio": pa.array([], AUDIO)})
    with pytest.raises(td.ManifestError, match="have no rows"):
        speech(empty)
    assert_holds(speech([empty, write(tmp_path / "c.parquet", {"audio": [clip(0)]})]), [0])


@both_ways
def test_further_columns_are_further_clips(tmp_path, options):
    pair = {"noisy": [clip(0), clip(1)], "clean": [clip(7), clip(8)], "voice": [clip(6), clip(5)]}
    dataset = speech(write(tmp_path / "a.parquet", pair, **options), audio={"clean": "clean", "voice": "voice"})
    for name, number in {"clean": 8, "voice": 5}.items():
        np.testing.assert_array_equal(dataset[1][name], samples(number))


def test_rows_that_lack_a_further_clip_can_be_left_out(tmp_path):
    path = write(tmp_path / "a.parquet", {"audio": [clip(0), clip(1)], "clean": [None, clip(8)]})
    assert_holds(speech(path), range(2))
    pairs = speech(path, audio={"clean": "clean"})
    with pytest.raises(td.ManifestError, match="row 0 has no clip under 'clean'"):
        pairs[0]
    assert [sample["key"] for sample in pairs.select(lambda line: "clean" in line)] == ["u1"]


def test_a_list_of_clips_is_a_clip_with_channels(tmp_path):
    path = write(tmp_path / "a.parquet", {"mics": [[clip(7), clip(14)]], "audio": [clip(0)]})
    (sample,) = speech(path, audio={"mics": "mics"}, channel_selector=None)
    np.testing.assert_array_equal(sample["mics"], np.column_stack([samples(7), samples(14)]))
    np.testing.assert_array_equal(speech(path, audio={"far": "mics.1"})[0]["far"], samples(14))


@pytest.mark.slow
def test_rows_equal_those_of_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = peer("datasets")
    kinds = {"audio": datasets.Audio(decode=False), "label": datasets.ClassLabel(names=["no", "yes"])}
    kinds |= {"text": datasets.Value("string"), "grid": datasets.Array2D((1, 2), "int32")}
    table = {"audio": list(map(clip, range(40))), "label": [0, 1] * 20, "text": ["é", " b "] * 20}
    features = datasets.Features(kinds)
    written = datasets.Dataset(pa.table(table | {"grid": [[[1, 2]]] * 40})).cast(features)
    written.to_parquet(path := tmp_path / "data/train-00000-of-00001.parquet", batch_size=16)
    theirs = datasets.Dataset.from_parquet(str(path), cache_dir=tmp_path / "theirs")
    ours = speech(tmp_path, fields=["text", "label", "label_index"], cache_dir=tmp_path / "cache")
    assert_holds(ours, range(40))
    for sample, row in zip(ours, theirs, strict=True):
        assert row["audio"]["path"] == f"{sample['key']}.flac"
        assert (sample["text"], sample["label_index"]) == (row["text"], row["label"])
        assert sample["label"] == theirs.features["label"].int2str(row["label"])
    is_compressed = pq.read_metadata(path).row_group(0).column(0).compression != "UNCOMPRESSED"
    assert any(tmp_path.glob("cache/shards/*.shard")) == is_compressed


@pytest.mark.parametrize("name", ["Text", "TRANSCRIPT", "wrd", "tgt_text", "raw_text"])
def test_the_text_is_found_under_other_names(tmp_path, name):
    path = write(tmp_path / "a.parquet", {"audio": [clip(0)], "words": [["a", "b"]], name: ["a b"]})
    assert [sample["text"] for sample in speech(path)] == ["a b"]


def test_the_json_of_a_converted_webdataset_gives_its_keys(tmp_path):
    about = [{"text": text, "speaker": "inner", "language": "en", "duration": 99.0} for text in "ab"]
    columns = {"flac": [clip(0, None), clip(1, None)], "json": about, "__key__": ["u0", "u1"], "speaker": ["x", "y"]}
    dataset = speech(write(tmp_path / "a.parquet", columns), fields=["text", "speaker", "language"])
    assert_holds(dataset, range(2))
    assert [(own["text"], own["speaker"], own["language"]) for own in dataset] == [("a", "x", "en"), ("b", "y", "en")]


def test_parquet_and_tars_in_one_list_are_sent_to_a_mix(tmp_path):
    paths = [write(tmp_path / "a.parquet", {"audio": [clip(0)]}), tmp_path / "b.tar"]
    write_tar(paths[1], [("u1.flac", clip(1)["bytes"])])
    for data in (paths, paths[::-1]):
        with pytest.raises(td.ConfigError, match=r"b\.tar is not Parquet.*td\.Mix"):
            speech(data)


@pytest.mark.parametrize("path", [None, "t{}"])
def test_a_column_of_audio_named_target_is_no_label(tmp_path, path):
    def labels(data):
        return td.TarredAudioToSpeechLabelDataset(
            audio_tar_filepaths=data, manifest_filepath=None, labels=None, featurizer=td.WaveformFeaturizer(RATE)
        ).labels

    pair = {"audio": pa.array([clip(0)], AUDIO), "target": pa.array([clip(1, path)], AUDIO)}
    assert labels(write(tmp_path / "labelled.parquet", pair | {"label": ["yes"]})) == ["yes"]
    with pytest.raises(td.ManifestError, match="has no 'label'"):
        labels(write(tmp_path / "bare.parquet", pair))
    with pytest.raises(td.ManifestError, match=r"a clip under 'targt'.*Did you mean 'target'"):
        speech(tmp_path / "bare.parquet", audio={"clean": "targt"})


def test_the_paths_may_come_from_an_iterator(tmp_path):
    assert_holds(speech(split(tmp_path, shards=1).glob("*.parquet")), range(6))
