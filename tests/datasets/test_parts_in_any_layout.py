"""Pairs, frame labels, crops, windows and relabelling, on the same recordings in each layout that is read in place."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from cut_files import cut, recording, write_cuts
from helpers import RATE, assert_covers_and_resumes, assert_same, encode, noise, read_lines, write_lines, write_tar

import tarred_datasets as td

HOP = 320  # Frames to a label, at 50 a second.
NOISY = {f"c{number}": noise(HOP * (15 + 3 * number), number) for number in range(12)}
CLEAN = {key: noise(len(clip), 100 + number) for number, (key, clip) in enumerate(NOISY.items())}
PAIR = {"noisy": "audio_filepath", "clean": "clean"}
SHARDS = [list(NOISY)[:7], list(NOISY)[7:]]


def units(key):
    return list(range(len(NOISY[key]) // HOP))


def webdataset(folder):
    def members(key):
        line = json.dumps({"text": "a b", "units": units(key)}).encode()
        return [(f"{key}.clean.wav", encode(CLEAN[key])), (f"{key}.json", line), (f"{key}.wav", encode(NOISY[key]))]

    for shard, keys in enumerate(SHARDS):
        write_tar(folder / f"shard-{shard}.tar", [member for key in keys for member in members(key)])
    return folder


def parquet(folder):
    for shard, keys in enumerate(SHARDS):
        audio = {
            name: [{"bytes": encode(clips[key]), "path": f"{key}.wav"} for key in keys]
            for name, clips in (("audio", NOISY), ("clean", CLEAN))
        }
        table = pa.table(audio | {"text": ["a b"] * len(keys), "units": list(map(units, keys))})
        pq.write_table(table, folder / f"train-{shard:05}-of-00002.parquet")
    return folder


def cuts(folder):
    def over_files(key):
        for name, clips in (("noisy", NOISY), ("clean", CLEAN)):
            (folder / f"{name}_{key}.wav").write_bytes(encode(clips[key]))
        noisy, clean = (recording(f"r{key}", f"{name}_{key}.wav", len(NOISY[key])) for name in ("noisy", "clean"))
        return cut(key, noisy, custom={"clean": clean, "units": units(key)})

    return write_cuts(folder / "cuts.jsonl.gz", map(over_files, NOISY))


def shar(folder):
    for shard, keys in enumerate(SHARDS):
        held = {key: recording(f"r{key}", "", len(NOISY[key]), kind="shar") for key in keys}
        lines = [cut(key, held[key], custom={"clean": held[key], "units": units(key)}) for key in keys]
        write_cuts(folder / f"cuts.{shard:06}.jsonl.gz", lines)
        for field, clips in (("recording", NOISY), ("clean", CLEAN)):
            pairs = (((f"{key}.wav", encode(clips[key])), (f"{key}.json", b"{}")) for key in keys)
            write_tar(folder / f"{field}.{shard:06}.tar", [member for pair in pairs for member in pair])
    return folder


@pytest.fixture(params=[webdataset, parquet, cuts, shar])
def data(request, tmp_path):
    (tmp_path / "data").mkdir()
    return request.param(tmp_path / "data")


def opened(data, manifest=None, **options):
    return td.AudioDataset(data, manifest, sample_rate=RATE, **options)


def assert_aligned(sample, key, frames):
    start = int(sample["offset"] * RATE)
    for name, clips in (("noisy", NOISY), ("clean", CLEAN)):
        np.testing.assert_allclose(sample[name], clips[key][start : start + frames], atol=1e-4)
    assert sample["units"].tolist() == units(key)[start // HOP : (start + frames) // HOP]


def test_pairs_and_labels_are_cropped_together(data):
    crops = opened(data, audio=PAIR, frame_labels={"units": 50}).crops(0.2)
    for sample in crops:
        assert_aligned(sample, sample["key"], RATE // 5)
    assert any(sample["offset"] for sample in crops)
    assert_covers_and_resumes(crops, list(NOISY), batch_duration=0.45)


def test_windows_of_pairs_and_labels_cover_each_clip(data):
    windows = opened(data, audio=PAIR, frame_labels={"units": 50}).windows(0.2)
    for sample in windows:
        assert_aligned(sample, sample["key"].partition("@")[0], RATE // 5)
    assert sum(len(sample["clean"]) for sample in windows) == sum(map(len, CLEAN.values()))


def test_a_batch_of_windows_has_what_each_has_alone(data):
    windows = opened(data).windows(0.2, hop=0.1)
    (batch,) = td.Loader(windows, batch_size=100)
    assert len(batch["key"]) == len(windows)
    for key, audio, length in zip(batch["key"], batch["audio"], batch["audio_lengths"], strict=True):
        assert_same(audio[:length], windows.get(key)["audio"])


def test_joined_labels_follow_the_windows(data, tmp_path):
    side = write_lines(tmp_path / "side.jsonl", [{"key": key, "again": units(key)} for key in NOISY])
    joined = opened(data, frame_labels={"units": 50}).join(side, frame_labels={"again": 50})
    for sample in joined.windows(0.2):
        assert_same(sample["again"], sample["units"])


@pytest.mark.parametrize("layout", [webdataset, cuts])
@pytest.mark.parametrize("audio", [PAIR, None], ids=["as pairs", "as single clips"])
def test_saved_windows_keep_their_pairs_and_labels(layout, audio, tmp_path):
    (tmp_path / "data").mkdir()
    data = layout(tmp_path / "data")
    windows = opened(data, audio=audio, frame_labels={"units": 50}).windows(0.2)
    windows.save_manifest(saved := tmp_path / "saved.json")
    where = (saved,) if layout is cuts else (f"{data}/*.tar", saved)
    again = opened(*where, audio=PAIR, frame_labels={"units": 50}, fields=["offset"])
    assert len(again) == len(windows) == len(read_lines(saved))
    for sample, window in zip(again, windows, strict=True):
        assert_aligned(sample, window["key"].partition("@")[0], RATE // 5)


def test_pairs_outlast_a_join(data, tmp_path):
    side = write_lines(tmp_path / "side.jsonl", [{"key": key, "again": units(key)} for key in NOISY])
    for sample in opened(data, audio=PAIR, frame_labels={"units": 50}).join(side).crops(0.2):
        assert_aligned(sample, sample["key"], RATE // 5)


def test_a_misspelt_clip_gets_a_suggestion(data):
    with pytest.raises(td.ManifestError, match="Did you mean 'clean'"):
        opened(data, audio=PAIR | {"clean": "claen"})[0]
