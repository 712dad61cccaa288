"""Datasets without a manifest."""

import gzip
import io
import json
import os
import pickle

import msgpack
import numpy as np
import pytest
import torch
import webdataset as wds
from helpers import LABELS, RATE, assert_resumes, assert_same, corpus, encode, noise, write_tar
from PIL import Image

import tarred_datasets as td


def saved(save, value, *args):
    buffer = io.BytesIO()
    save(value, buffer, *args)
    return buffer.getvalue()


def npy(array):
    return saved(lambda value, file: np.save(file, value), array)


@pytest.fixture
def shards(tmp_path):
    def members(numbers):
        for n in numbers:
            yield f"d.1/{n}.{'flac' if n % 2 else 'WAV'}", encode(noise(100 + n, n), format="FLAC" if n % 2 else "WAV")
            yield from ((f"d.1/{n}.txt", b"text %d" % n), (f"d.1/{n}.seg.cls", b"%d" % n))

    strays = [("README", b"."), ("__meta__/x.txt", b"."), ("._0.txt", b".")]
    return [str(write_tar(tmp_path / f"{i}.tar", [*strays, *members(range(5 * i, 5 * i + 5))])) for i in range(3)]


def test_samples_are_those_of_webdataset(shards):
    theirs = [{k: v for k, v in s.items() if k != "__local_path__"} for s in wds.WebDataset(shards, shardshuffle=False)]
    dataset = td.TarredSampleDataset(shards)
    assert list(dataset) == theirs
    assert len(dataset) == 15
    assert dataset.get("d.1/7") == theirs[7]


def test_it_is_a_first_stage_of_a_webdataset_pipeline(shards):
    stages = [
        wds.shuffle(6, seed=1),
        wds.decode(),
        wds.rename(text="txt", number="seg.cls", audio="wav;flac"),
        wds.map_dict(text=str.upper),
        wds.to_tuple("text", "number", "audio"),
        wds.map_tuple(None, lambda number: number * 2, len),
        wds.batched(4),
        wds.slice(3),
    ]
    ours = list(wds.DataPipeline(td.TarredSampleDataset(shards), *stages))
    assert len(ours) == 3
    assert all([f"TEXT {n // 2}" for n in numbers] == texts for texts, numbers, _ in ours)
    assert len({text for texts, _, _ in ours for text in texts}) == 12


@pytest.mark.parametrize("decode", [False, lambda extension, data: data])
def test_a_sample_rate_that_nothing_heeds_is_warned_of(shards, decode):
    with pytest.warns(UserWarning, match="sample_rate has no effect.*decode=True"):
        dataset = td.TarredSampleDataset(shards, decode=decode, sample_rate=8000)
    assert dataset[0]["wav"] == encode(noise(100, 0))


def only_number(sample, context):
    return {"n": sample["seg.cls"]}


def test_fields_are_chosen_renamed_decoded_and_padded(shards):
    dataset = td.TarredSampleDataset(shards, fields={"audio": "flac;wav", "n": "seg.cls", "text": "txt"}, decode=True)
    batch = next(iter(td.Loader(dataset, batch_size=2, num_workers=1)))
    assert (batch["__key__"], batch["text"], batch["n"].tolist()) == (["d.1/0", "d.1/1"], ["text 0", "text 1"], [0, 1])
    assert (batch["audio_lengths"].tolist(), batch["audio_rate"].tolist()) == ([100, 101], [RATE, RATE])
    assert_same(batch["audio"][0], torch.from_numpy(np.append(noise(100, 0), np.float32(0))))
    assert len(td.TarredSampleDataset(shards, decode=True, sample_rate=8000)[0]["wav"]) == 50
    with pytest.raises(td.DecodeError, match=r"'d\.1/1' in .*0\.tar has no wav member, only flac, txt"):
        list(td.TarredSampleDataset(shards, fields=["wav"]))
    assert len(list(td.TarredSampleDataset(shards, fields=["wav"], on_error="skip"))) == 8
    numbers = td.TarredSampleDataset(shards, fields="seg.cls", decode=True, transform=only_number)
    assert_resumes(numbers, batch_size=4, shuffle=True, bucketing=True)


def test_each_extension_decodes(tmp_path):
    value, array = {"a": [1, "é"]}, np.arange(6, dtype=">i2").reshape(2, 3).T
    members = {
        "json": json.dumps(value).encode("utf-16"),
        "json.gz": gzip.compress(json.dumps(value).encode()),
        "jsonl": b'{"a": 1}\r\n\n[2]',
        "msgpack": msgpack.packb(value),
        "pkl": pickle.dumps(value),
        "pth": saved(torch.save, {"w": torch.ones(2)}),
        "npy": npy(array),
        "png": saved(Image.Image.save, Image.new("RGB", (3, 2), (1, 2, 3)), "PNG"),
        "bin": b"\0",
    }
    tar = write_tar(tmp_path / "a.tar", {f"k.{extension}": data for extension, data in members.items()})
    sample = td.TarredSampleDataset(tar, decode=True)[0]
    assert [sample[name] for name in ("json", "json.gz", "msgpack", "pkl")] == [value] * 4
    assert (sample["jsonl"], sample["pth"]["w"].tolist(), sample["bin"]) == ([{"a": 1}, [2]], [1, 1], b"\0")
    assert (sample["npy"].tolist(), sample["png"].getpixel((2, 1))) == (array.tolist(), (1, 2, 3))
    own = td.TarredSampleDataset(tar, decode={"bin": list})[0]
    assert (own["bin"], own["pkl"]) == ([0], value)
    assert td.TarredSampleDataset(tar, decode=lambda extension, data: (extension, data))[0]["bin"] == ("bin", b"\0")


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("extension", ["pkl", "pth", "npy"])
def test_members_cannot_run_code(tmp_path, monkeypatch, extension):
    monkeypatch.chdir(tmp_path)
    data = {"pkl": pickle.dumps(Runs()), "pth": saved(torch.save, Runs()), "npy": npy(np.array([Runs()]))}[extension]
    with pytest.raises(td.DecodeError, match=rf"'k\.{extension}' in"):
        td.TarredSampleDataset(write_tar(tmp_path / "a.tar", {f"k.{extension}": data}), decode=True)[0]
    assert not os.path.exists("ran")


def test_each_json_line_may_be_a_sample(tmp_path):
    members = {"a.jsonl": '\ufeff{"t": "x\u2028y"}\r\n\r\n {"t": 2}'.encode(), "a.txt": b"shared", "b.jsonl": b"3\n"}
    dataset = td.TarredSampleDataset(write_tar(tmp_path / "a.tar", members), lines="jsonl", decode=True)
    found = [(sample["__key__"], sample["jsonl"], sample.get("txt")) for sample in dataset]
    assert found == [("a#0", {"t": "x\u2028y"}, "shared"), ("a#1", {"t": 2}, "shared"), ("b#0", 3, None)]
    assert dataset.get("a#1")["jsonl"] == {"t": 2}


def test_transcripts_beside_the_audio_need_no_manifest(tmp_path):
    data, tars = corpus(tmp_path, [3, 3]), []
    for shard in range(2):
        members = {}
        for index in range(3 * shard, 3 * shard + 3):
            text, stem = data.lines[index]["text"], f"v1.2_u{index % 3}"
            sidecar = (
                f"{text}\r\n" if shard else json.dumps({"text": text, "duration": 99, "speaker": index})
            ).encode()
            members[f"{stem}.{'txt' if shard else 'json'}"] = sidecar
            members[f"{stem}.flac"] = encode(data.audio(index).numpy(), format="FLAC")
        tars.append(write_tar(tmp_path / f"wenet/shards_{shard}.tar", members))
    ours = td.TarredAudioToCharDataset(tars, None, LABELS, RATE, max_duration=0.07, return_sample_id=True)
    assert_same(*(list(td.Loader(d, batch_duration=0.1)) for d in (ours, data.dataset(max_duration=0.07))))
    assert ours.stats.filtered == {"max_duration": 2}
    assert ours.get_manifest_sample(1).speaker == 1
    with pytest.raises(td.DecodeError, match=r"'u0\.wav' in .* has no \.txt.* Give the dataset's manifest"):
        td.TarredAudioToCharDataset(data.tars, None, LABELS, RATE)


def pairs(folder, name, numbers):
    members = {}
    for n in numbers:
        members[f"{n}.input.npy"] = npy(np.full((1, n + 1, 2), -100, np.float16))
        members[f"{n}.output.npy"] = npy(np.full((1, n + 1), n, np.uint8))
    return write_tar(folder / name, members)


def test_arrays_lose_a_leading_one_and_only_targets_are_padded_with_minus_100(tmp_path):
    dataset = td.TarredArrayDataset(pairs(tmp_path, "a.tar", range(6)))
    inputs, input_lengths, targets, target_lengths = next(iter(td.Loader(dataset, batch_size=2)))
    assert_same(inputs, torch.tensor([[[-100, -100], [0, 0]], [[-100, -100], [-100, -100]]], dtype=torch.float16))
    assert_same(targets, torch.tensor([[0, -100], [1, 1]]))
    assert input_lengths.tolist() == target_lengths.tolist() == [1, 2]
    assert_same(dataset.collate_fn([dataset[0], dataset[1]])[2], targets)
    assert max(batch[2].numel() for batch in td.Loader(dataset, batch_tokens=8)) <= 8
    assert_resumes(dataset, batch_tokens=8, shuffle=True)


def test_arrays_split_by_prefix_and_by_fold(tmp_path):
    for number, name in enumerate(["train_0", "train_1", "train_2", "valid_0", "test_0"]):
        pairs(tmp_path, f"{name}.tar", [number])

    def numbers(datasets):
        return [sorted(sample[2][0].item() for sample in dataset) for dataset in datasets]

    split = td.TarredArrayDataset.from_folder(tmp_path, shuffle_n=4)
    assert (numbers(split), [part.shuffle_n for part in split]) == ([[0, 1, 2], [3], [4]], [4, 0, 0])
    folds = [numbers(td.TarredArrayDataset.k_fold(tmp_path, 3, fold)) for fold in range(3)]
    assert folds == [[[2, 3], [0, 1], [4]], [[4], [2, 3], [0, 1]], [[0, 1], [4], [2, 3]]]
    with pytest.raises(td.ShardError, match="starts with 'dev'"):
        td.TarredArrayDataset.from_folder(tmp_path, ["train", "dev"])


def test_a_sequence_of_one_step_keeps_its_axis_and_numbers_their_digits(tmp_path):
    members = {}
    for n, steps in enumerate([1, 1, 3]):
        members |= {f"{n}.{side}.npy": npy(np.ones((steps, 8))) for side in ("input", "output")}
        members[f"{n}.json"] = b"1700000000.25"
    tar = write_tar(tmp_path / "a.tar", members)
    inputs, lengths, *_ = next(iter(td.Loader(td.TarredArrayDataset(tar), batch_size=2)))
    assert (inputs.shape, lengths.tolist()) == ((2, 1, 8), [1, 1])
    assert next(iter(td.Loader(td.TarredSampleDataset(tar, decode=True), batch_size=1)))["json"].item() == 1700000000.25


def test_a_clip_without_its_transcript_raises_or_is_named(tmp_path):
    clip = encode(noise(99))
    tar = write_tar(tmp_path / "a.tar", {"a.wav": clip, "a.TXT": b"a", "b.wav": clip, "b.json": b'{"caption": "b"}'})
    section = {
        "is_tarred": True,
        "tarred_audio_filepaths": str(tar),
        "labels": LABELS,
        "sample_rate": RATE,
        "batch_size": 2,
    }
    with pytest.raises(td.DecodeError, match=r"beside 'b\.wav' in .* gives no 'text'"):
        td.from_config(section)
    with pytest.warns(UserWarning, match=r"1 clip\(s\) are left out:\n.*'b\.wav'"):
        assert [batch[2].tolist() for batch in td.from_config(section | {"on_error": "skip"})] == [[[1]]]
