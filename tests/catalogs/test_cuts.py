"""Lhotse's Shar and cut manifests, read in place."""

import gzip
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import s3fs
import servers
import yaml
from cut_files import clip, cut, recording, shar, write_cuts
from helpers import LABELS, RATE, assert_covers_and_resumes, assert_same, corpus, encode, noise, write_tar

import tarred_datasets as td
from tarred_datasets.tools.fields import has_targets

KEYS = [f"c{n}" for n in range(11)]


def opened(data, manifest=None, **options):
    return td.AudioDataset(data, manifest, sample_rate=RATE, **options)


def floats(samples):
    return samples / np.float32(32768) if samples.dtype == np.int16 else samples.astype(np.float32)


def assert_has_clips(dataset, numbers=range(11)):
    samples = list(dataset)
    assert [sample["key"] for sample in samples] == [f"c{n}" for n in numbers]
    for number, sample in zip(numbers, samples, strict=True):
        np.testing.assert_allclose(sample["audio"], floats(clip(number)), atol=1e-4)
        assert sample["text"] == "a b"


@pytest.fixture
def folder(tmp_path):
    return shar(tmp_path / "shar")


@pytest.fixture
def long(tmp_path):
    (tmp_path / "long.wav").write_bytes(encode(noise(RATE, channels=2)))
    return recording("long", "long.wav", RATE, channels=(0, 1))


def test_a_shar_opens_by_folder_cuts_recordings_or_fields(folder):
    cuts, tars = f"{folder}/cuts.{{000000..000002}}.jsonl.gz", f"{folder}/recording._OP_000000..000002_CL_.tar"
    for data in (folder, f"{folder}/", f"file://{folder}", [folder], cuts, tars, {"cuts": cuts, "recording": tars}):
        assert_has_clips(opened(data))
    for pattern in (f"{folder}/*.tar", f"{folder.parent}/sh*"):
        assert_has_clips(opened(pattern))
    assert_has_clips(opened(folder.parent.glob("sh*")))
    assert_has_clips(opened(tars, cuts))
    assert_has_clips(opened(None, cuts))
    assert_has_clips(opened(folder / "cuts.000001.jsonl.gz"), range(4, 8))


def test_two_shars_with_the_same_ids_make_one_dataset(folder, tmp_path):
    keys = [sample["key"] for sample in opened([folder, shar(tmp_path / "plain", suffix=".jsonl")])]
    assert len(set(keys)) == 22
    assert [sample["key"] for sample in opened(f"{tmp_path}/{{shar,plain}}")] == keys
    corpus(tmp_path / "nemo", [2])
    for data in ([folder, tmp_path / "nemo"], [tmp_path / "nemo", folder], f"{tmp_path}/{{nemo,shar}}"):
        with pytest.raises(td.ConfigError, match=r"shar is a Shar, but .*nemo is not"):
            opened(data)


def test_a_shar_covers_and_resumes_also_after_a_move(folder, tmp_path):
    assert_covers_and_resumes(opened(folder), KEYS, batch_duration=0.45)
    loader = td.Loader(opened(folder), batch_size=2, shuffle=True)
    batches = iter(loader)
    next(batches)
    moved = td.Loader(opened(shutil.copytree(folder, tmp_path / "moved")), batch_size=2, shuffle=True)
    moved.load_state_dict(loader.state_dict())
    assert_same(list(moved), list(batches))
    assert_has_clips(pickle.loads(pickle.dumps(opened(folder))))


def test_a_start_reads_no_tar_and_a_second_parses_no_cut(folder, monkeypatch):
    monkeypatch.setattr("tarred_datasets.catalogs.lhotse.catalog.index_of", None)
    monkeypatch.setattr("tarred_datasets.catalogs.lhotse.manifest.index_of", None)
    assert len(opened(folder)) == 11
    monkeypatch.setattr("tarred_datasets.catalogs.lhotse.manifest.records", None)
    assert len(td.Loader(opened(folder), batch_duration=9)) == 1


def test_nemos_classes_read_a_shar_without_a_manifest(folder):
    assert next(iter(td.TarredAudioToCharDataset(folder, None, LABELS, RATE)))[2].tolist() == [1, 0, 2]
    labelled = td.TarredAudioToSpeechLabelDataset(
        audio_tar_filepaths=folder, manifest_filepath=None, labels=[0, 1], featurizer=td.WaveformFeaturizer(RATE)
    )
    assert [int(sample[2]) for sample in labelled] == [n % 2 for n in range(11)]


def test_a_custom_recording_is_a_further_clip(folder):
    sample = opened(folder, audio={"noisy": "audio_filepath", "clean": "target_audio"}).get("c5")
    assert_same(sample["clean"], sample["noisy"].flip(0))


def test_a_remote_shar_gives_the_local_samples(folder, s3):
    with servers.Http(folder) as server:
        dataset = opened(f"{server.url}/cuts.{{000000..000002}}.jsonl.gz", audio={"audio": "target_audio"})
        assert server.shard_bytes() <= 6 * 512  # A request that tells a tar's size takes its first block.
        assert_same(list(dataset), list(opened(folder, audio={"audio": "target_audio"})))
        assert_has_clips(opened(f"{server.url}/recording.{{000000..000002}}.tar"))
    system = s3fs.S3FileSystem(**s3)
    system.mkdir("lhotse")
    system.put(str(folder), "lhotse/shar", recursive=True)
    remote = opened("s3://lhotse/shar", storage_options=s3, fields=["text", "label"])
    assert_same(list(remote), list(opened(folder, fields=["text", "label"])))
    system.put(str(folder), "lhotse/more", recursive=True)
    assert len(opened("s3://lhotse/{shar,more}", storage_options=s3)) == 22


def test_remote_cuts_find_their_files_beside_them_or_by_url(long, tmp_path):
    with servers.Http(tmp_path) as server:
        linked = recording("long", f"{server.url}/long.wav", RATE, (0, 1), "url")
        write_cuts(tmp_path / "train.jsonl", [cut("a", long, 0.5, 0.25), cut("b", linked, 0.5, 0.25)])
        first, second = opened(f"{server.url}/train.jsonl")
    assert len(first["audio"]) == RATE // 4
    assert_same(first["audio"], second["audio"])


@pytest.mark.parametrize("name", ["cuts.000001.jsonl.gz", "recording.000000.tar", "target_audio.000002.tar"])
def test_a_missing_file_of_a_shar_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(td.ShardError, match=f"but no {name}"):
        opened(folder)


def test_fields_must_have_cuts_and_equally_many_files(folder):
    with pytest.raises(td.ConfigError, match="must include 'cuts'"):
        opened({"recording": f"{folder}/recording.*.tar"})
    with pytest.raises(td.ConfigError, match=r"3 file\(s\) of cuts, but 1 of 'recording'"):
        opened({"cuts": f"{folder}/cuts.*.gz", "recording": f"{folder}/recording.000000.tar"})
    with pytest.raises(td.ManifestError, match="a cut of a Shar without its tar"):
        opened({"cuts": f"{folder}/cuts.*.gz"})


def test_a_cut_or_foreign_tar_raises_or_loses_only_its_own_cuts(folder):
    os.truncate(folder / "recording.000001.tar", 14_000)
    with pytest.raises(td.ShardError, match=r"recording\.000001\.tar"):
        list(opened(folder))
    assert_has_clips(opened(folder, on_error="skip"), [0, 1, 2, 3, 4, 5, 8, 9, 10])
    shutil.copy(folder / "recording.000000.tar", folder / "recording.000001.tar")
    with pytest.raises(td.ShardError, match=r"cuts\.000001\.jsonl\.gz, line 1 lists 'c4', for which .* has no audio"):
        list(opened(folder))


def test_a_fault_in_a_further_clip_costs_only_those_who_ask_for_it(folder):
    os.truncate(folder / "target_audio.000001.tar", 600)
    assert_has_clips(opened(folder))
    with pytest.raises(td.ShardError, match=r"target_audio\.000001\.tar"):
        list(opened(folder, audio={"audio": "audio_filepath", "clean": "target_audio"}))


def test_cuts_with_one_id_take_their_members_in_turn(tmp_path):
    write_cuts(tmp_path / "cuts.jsonl", [cut("c", recording("r", "", len(clip(n)), kind="shar")) for n in (0, 1)])
    write_tar(tmp_path / "recording.tar", [("c.wav", encode(clip(n))) for n in (0, 1)])
    for number, sample in enumerate(opened(tmp_path)):
        np.testing.assert_allclose(sample["audio"], floats(clip(number)), atol=1e-4)


def test_stray_cuts_do_not_make_nemos_folder_a_shar(long, tmp_path):
    corpus(tmp_path / "nemo", [2, 2])
    write_cuts(tmp_path / "nemo" / "cuts.jsonl.gz", [cut("a", long)])
    assert len(opened(tmp_path / "nemo")) == 4


@pytest.mark.parametrize("form", ["train.jsonl", "train.jsonl.gz", "train.json"])
def test_cuts_over_a_file_have_their_offsets_and_channels(long, tmp_path, form):
    cuts = [cut("right", long, 0.25, 0.5, channel=1), cut("both", long, 0.1, 0.2, channel=[0, 1])]
    path = write_cuts(tmp_path / form, cuts)
    if form.endswith(".json"):
        path.write_text(json.dumps(cuts, indent=2))
    right, both = opened(path, channel_selector=None)
    np.testing.assert_allclose(right["audio"], floats(noise(RATE, channels=2))[4000:12000, 1], atol=1e-4)
    np.testing.assert_allclose(both["audio"], floats(noise(RATE, channels=2))[1600:4800], atol=1e-4)


def test_any_start_and_duration_give_the_nearest_samples(tmp_path):
    (tmp_path / "a.wav").write_bytes(encode(noise(RATE)))
    parts = np.random.default_rng(0).uniform(0.001, 0.5, (200, 2)).round(5).tolist()
    cuts = [cut(str(at), recording("a", "a.wav", RATE), *part) for at, part in enumerate(parts)]
    for (start, duration), sample in zip(parts, opened(write_cuts(tmp_path / "c.jsonl", cuts)), strict=True):
        expected = floats(noise(RATE))[round(start * RATE) :][: round(duration * RATE)]
        np.testing.assert_allclose(sample["audio"], expected, atol=1e-4)


def test_supervisions_are_joined_and_custom_fields_never_move_the_audio(long, tmp_path):
    one = cut("a", long, 0.5, 0.25, custom={"offset": 9.0, "text": "old", "pnc": "yes"})
    first = one["supervisions"][0] | {"speaker": "x", "custom": {"mood": "calm", "pnc": "no"}}
    one["supervisions"] = [first, first | {"text": "c", "speaker": "y"}]
    line = opened(write_cuts(tmp_path / "c.jsonl", [one])).rows.line(0)
    expected = {"text": "a b c", "custom_text": "old", "offset": 0.5, "custom_offset": 9.0, "lang": "en"}
    expected |= {"speaker": None, "pnc": "yes", "mood": "calm", "supervisions": one["supervisions"]}
    assert {key: line.get(key) for key in expected} == expected


def unsupported(long, marker):
    def sourced(kind, source):
        return cut("bad", recording("r", source, RATE, kind=kind))

    return {
        "a MixedCut": {"id": "bad", "tracks": [], "type": "MixedCut"},
        "a PaddingCut": {"id": "bad", "duration": 1, "sampling_rate": RATE, "type": "PaddingCut"},
        "the transform Speed": cut("bad", long | {"transforms": [{"name": "Speed", "kwargs": {"factor": 1.1}}]}),
        "source is a command": sourced("command", f"touch {marker}"),
        "never run": sourced("url", f"pipe:touch {marker}"),
        "the type 'memory'": sourced("memory", ""),
        "only features": cut("bad", long, recording=None, features={"type": "fbank"}),
        "has no channel 5": cut("bad", long, channel=5),
        "its start is -1": cut("bad", long, start=-1),
        "'type' is missing": {"id": "bad"},
    }


def test_other_cuts_are_refused_by_name_or_counted(long, tmp_path):
    kinds = unsupported(long, tmp_path / "ran")
    for number, (words, bad) in enumerate(kinds.items()):
        path = write_cuts(tmp_path / f"{number}.jsonl", [cut("good", long), bad])
        with pytest.raises(td.ManifestError, match=rf"{number}\.jsonl, line 2: 'bad' is .*{words}"):
            opened(path)
    skipped = cut("marked", long, custom={"_skipme": "noisy"})
    path = write_cuts(tmp_path / "all.jsonl", [*kinds.values(), cut("good", long), skipped])
    with pytest.warns(UserWarning, match="10 of 12 cuts cannot be read"):
        dataset = opened(path, on_error="skip")
    assert [sample["key"] for sample in dataset] == ["good"]
    assert dataset.rows.filtered == {"unsupported_cuts": 10, "_skipme": 1}
    assert not (tmp_path / "ran").exists()


def test_lhotses_other_manifests_are_refused_by_name(long, tmp_path):
    for name, line in {"recordings": long, "supervisions": cut("a", long)["supervisions"][0]}.items():
        with pytest.raises(td.ManifestError, match=f"lists Lhotse's {name}, not cuts"):
            opened(write_cuts(tmp_path / f"{name}.jsonl.gz", [line]))


def test_a_path_that_exists_as_written_is_the_one_that_lhotse_reads(tmp_path, monkeypatch):
    (tmp_path / "cuts").mkdir()
    (tmp_path / "a.wav").write_bytes(encode(clip(0)))
    (tmp_path / "cuts/a.wav").write_bytes(encode(clip(1)))
    path = write_cuts(tmp_path / "cuts/c.jsonl", [cut("c0", recording("a", "a.wav", len(clip(0))))])
    monkeypatch.chdir(tmp_path)
    assert_has_clips(opened(path), [0])


def test_a_recording_named_target_is_no_label(tmp_path):
    def shar_with(name, **custom):
        (folder := tmp_path / name).mkdir()
        held = recording("r", "", len(clip(0)), kind="shar")
        write_cuts(folder / "cuts.000000.jsonl", [cut("c", held, text="", custom={"target": held, **custom})])
        for field in ("recording", "target"):
            write_tar(folder / f"{field}.000000.tar", [("c.wav", encode(clip(0)))])
        return folder

    def labels(tars, manifest=None):
        return td.TarredAudioToSpeechLabelDataset(
            audio_tar_filepaths=tars, manifest_filepath=manifest, labels=None, featurizer=td.WaveformFeaturizer(RATE)
        ).labels

    labelled, bare = shar_with("labelled", label="yes"), shar_with("bare")
    packed = td.pack(labelled, tmp_path / "packed")
    assert labels(labelled) == labels(packed.shards, packed.manifest) == ["yes"]
    with pytest.raises(td.ManifestError, match="has no 'label'"):
        labels(bare)
    assert not has_targets(opened(bare).rows.manifest)


def test_a_nemo_manifest_among_cuts_is_named_as_one(long, tmp_path):
    lines = write_cuts(tmp_path / "m.json", [{"audio_filepath": "long.wav", "duration": 1}])
    with pytest.raises(td.ManifestError, match=r"m\.json, line 1: .* a line of a NeMo manifest.*td\.Mix"):
        opened([write_cuts(tmp_path / "c.jsonl", [cut("a", long)]), lines])


def test_cuts_after_a_nemo_manifest_are_named_as_cuts(long, tmp_path):
    lines = write_cuts(tmp_path / "m.json", [{"audio_filepath": "long.wav", "duration": 1}])
    both = [lines, write_cuts(tmp_path / "c.jsonl", [cut("a", long)])]
    for arguments in ([both], [None, both]):
        with pytest.raises(td.ManifestError, match=r"c\.jsonl, line 1 is one of Lhotse's cuts.*td\.Mix"):
            opened(*arguments)


@pytest.mark.parametrize(("name", "pack"), [("cuts.yaml", bytes), ("cuts.yml.gz", gzip.compress)])
def test_cuts_in_yaml_are_refused_with_a_remedy(long, tmp_path, name, pack):
    (path := tmp_path / name).write_bytes(pack(yaml.safe_dump([cut("a", long)]).encode()))
    for arguments in ([path], [None, path], [{"cuts": path}]):
        with pytest.raises(td.ManifestError, match=r"cuts\.y.* is a manifest of Lhotse's in YAML.*to_file"):
            opened(*arguments)
