"""The commands on Lhotse's cuts and Parquet, on lines with several clips, and on data without transcripts."""

import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from cut_files import clip, cut, recording, shar, write_cuts
from helpers import RATE, assert_same, command, encode, noise, read_lines, write_lines, write_tar

import tarred_datasets as td


def report(*arguments):
    done = command(*arguments, "--json")
    assert done.exit_code < 2, done.stderr
    return json.loads(done.stdout)


def findings(*arguments):
    return sorted((found["kind"], found["line"]) for found in report("verify", *arguments)["findings"])


def parquet(folder):
    folder.mkdir()
    for shard, numbers in enumerate([range(6), range(6, 11)]):
        rows = [{"audio": {"bytes": encode(clip(n)), "path": f"c{n}.wav"}, "text": "a b"} for n in numbers]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"train-{shard}.parquet")
    return folder


def over_files(folder):
    folder.mkdir()
    for n in range(11):
        (folder / f"r{n}.wav").write_bytes(encode(clip(n)))
    cuts = [cut(f"c{n}", recording(f"r{n}", f"r{n}.wav", len(clip(n)))) for n in range(11)]
    return write_cuts(folder / "train.jsonl.gz", cuts)


@pytest.fixture(params=[shar, over_files, parquet])
def data(request, tmp_path):
    return request.param(tmp_path / "data")


def test_plan_inspect_and_bench_count_every_sample(data, tmp_path):
    facts = report("inspect", data, "--html", tmp_path / "page.html")
    assert (facts["samples"], facts["characters"], facts["notes"]) == (11, {"a": 11, "b": 11, " ": 11}, [])
    assert facts["per_shard"]["samples"]["min"] >= 3
    assert "<audio" in (tmp_path / "page.html").read_text()
    assert "11 samples" in command("inspect", data).stdout
    assert report("plan", data, "--batch-size", 4)["ranks"][0]["steps"] == 3
    assert report("bench", data, "--seconds", 0.01, "--workers", 0)["samples"] == 11


def test_verify_passes_sound_data_and_checks_labels(data):
    assert findings(data, "--workers", 2) == findings(data, "--quick", "--by-content") == []
    assert report("verify", data, "--labels", "a ")["counts"] == {"characters": 11}
    refused = command("verify", data, "--write-good", "good.json")
    assert refused.exit_code == 2
    assert "not Lhotse's cuts or Parquet" in refused.stderr


def test_get_and_unpack_give_the_clips(data, tmp_path):
    done = command("get", data, "c7", "-o", tmp_path / "one.wav")
    assert '"text": "a b"' in done.stdout
    assert (tmp_path / "one.wav").read_bytes() == encode(clip(7))
    assert command("unpack", data, tmp_path / "loose").exit_code == 0
    loose, given = (td.AudioDataset(own, sample_rate=RATE) for own in (tmp_path / "loose" / "manifest.json", data))
    assert_same([[own["audio"], own["text"]] for own in loose], [[own["audio"], own["text"]] for own in given])


def test_index_fills_a_cache_and_stores_only_beside_tars(data, tmp_path):
    assert command("index", data, "--cache-dir", tmp_path / "cache").exit_code == 0
    assert os.listdir(tmp_path / "cache")
    beside = command("index", data)
    assert (data / "tarred_index").exists() or "Give --cache-dir" in beside.stderr


def test_verify_finds_a_shars_damage_in_any_tar(tmp_path):
    folder = shar(tmp_path / "shar")
    assert command("index", folder, "--checksums").exit_code == 0
    with open(folder / "recording.000000.tar", "r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    os.truncate(folder / "target_audio.000002.tar", 16_000)
    assert report("verify", folder)["counts"] == {"checksum": 1, "damaged_tar": 1, "missing_member": 1}


def test_verify_lists_each_bad_cut_and_get_takes_a_cuts_channel(tmp_path):
    (tmp_path / "long.wav").write_bytes(encode(noise(RATE, channels=2)))
    long = recording("long", "long.wav", RATE, (0, 1))
    cuts = [cut("left", long, 0.5, 0.25), cut("right", long, 0.5, 0.25, 1), cut("again", long, 0.5, 0.25, 1)]
    cuts += [cut("over", long, 0.5, 2), cut("gone", recording("r", "gone.wav", 9)), {"id": "m", "type": "MixedCut"}]
    path = write_cuts(tmp_path / "cuts.jsonl", cuts)
    assert findings(path) == [("duplicate", 3), ("duration", 4), ("missing_member", 5), ("unsupported", 6)]
    command("get", path, "right", "-o", tmp_path)
    whole = soundfile.read(io.BytesIO(encode(noise(RATE, channels=2))))[0]
    assert_same(soundfile.read(tmp_path / "right.wav")[0], whole[8000:12000, 1])


def test_verify_finds_a_cut_parquet_file(tmp_path):
    os.truncate(parquet(tmp_path / "data") / "train-1.parquet", 5000)
    assert report("verify", tmp_path / "data")["counts"] == {"damaged_parquet": 1}


@pytest.fixture
def pairs(tmp_path):
    """Two lines with a `target_filepath`, the second with a file for each channel."""
    members = {f"{name}.wav": encode(clip(0) // n) for n, name in enumerate(["a", "a.t", "b", "b.1", "b.t"], 1)}
    lines = [
        {"audio_filepath": "a.wav", "target_filepath": "a.t.wav", "source": "old/a.wav"},
        {"audio_filepath": ["b.wav", "b.1.wav"], "target_filepath": "b.t.wav", "source": "old/gone.wav"},
    ]
    (folder := tmp_path / "pairs").mkdir()
    write_tar(folder / "audio_0.tar", members)
    write_lines(folder / "tarred_audio_manifest.json", [own | {"duration": 0.1, "shard_id": 0} for own in lines])
    return folder, members


def test_verify_covers_further_clips(pairs):
    folder, members = pairs
    assert findings(folder) == []
    write_tar(folder / "audio_0.tar", {**members, "a.t.wav": b"junk" * 99, "b.1.wav": encode(noise(RATE))})
    assert findings(folder) == [("duration", 2), ("undecodable", 1)]
    write_tar(folder / "audio_0.tar", {name: data for name, data in members.items() if name != "b.t.wav"})
    assert findings(folder) == [("missing_member", 2)]
    assert command("unpack", folder, folder / "loose").exit_code == 1


def test_unpack_writes_further_clips(pairs, tmp_path):
    for number, (data, key) in enumerate([(pairs[0], "target_filepath"), (shar(tmp_path / "shar"), "target_audio")]):
        command("unpack", data, tmp_path / str(number))
        options = {"sample_rate": RATE, "audio": {"a": "audio_filepath", "b": key}, "channel_selector": None}
        loose, given = (td.AudioDataset(own, **options) for own in (tmp_path / str(number) / "manifest.json", data))
        assert_same(list(loose), list(given))
    assert read_lines(tmp_path / "0" / "manifest.json")[1]["source"] == "old/gone.wav"


def test_verify_and_inspect_say_when_nothing_is_transcribed(pairs, tmp_path):
    described = write_tar(tmp_path / "a.tar", {"a.wav": encode(clip(0)), "a.json": b'{"spoken": "a b"}'})
    cuts = shar(tmp_path / "shar", text=None)
    for data, column in ((pairs[0], "source"), (cuts, "recording_id"), (described, "spoken")):
        for name in ("verify", "inspect"):
            done = command(name, data)
            assert done.exit_code == 0
            (note,) = [line for line in done.stdout.splitlines() if "No line has a transcript or a label" in line]
            assert column in note
    bare = write_tar(tmp_path / "b.tar", {"a.wav": encode(clip(0))})
    assert all("No clip has a transcript" in command(name, bare).stdout for name in ("verify", "inspect"))
    transcribed = write_tar(tmp_path / "c.tar", {"a.wav": encode(clip(0)), "a.txt": b"a b"})
    assert report("verify", transcribed)["notes"] == []
