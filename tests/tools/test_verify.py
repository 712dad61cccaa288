"""`tarred verify` and `tarred index`."""

import gzip
import json
import os
import shutil
import warnings

import numpy as np
import pytest
from helpers import (
    LABELS,
    RATE,
    ROOT,
    assert_same,
    command,
    corpus,
    encode,
    loose,
    noise,
    read_lines,
    tarred,
    write_lines,
    write_tar,
)

import tarred_datasets as td
from tarred_datasets.cli import main
from tarred_datasets.formats import tar_index as index


def verify(*arguments):
    done = command("verify", *arguments, "--json")
    report = json.loads(done.stdout)
    assert done.exit_code == bool(report["findings"])
    return {
        (found["kind"], found["line"] or found["member"] or os.path.basename(found["shard"] or ""))
        for found in report["findings"]
    }


@pytest.fixture
def faulty(tmp_path):
    second, flac = encode(noise(RATE)), encode(noise(RATE), format="FLAC")
    members = {f"{name}.wav": second for name in ("fine", "short", "long", "twice", "stray", "skipped", "odd")}
    members |= {"empty.wav": b"", "silent.wav": encode(noise(0)), "junk.wav": b"junk" * 99, "cut.flac": flac[:9000]}
    members |= {"slow.wav": encode(noise(8000), 8000), "wide.wav": encode(noise(RATE, channels=2)), "README": b"."}
    members["nan.wav"] = encode(np.full(RATE, np.nan), subtype="FLOAT")
    write_tar(tmp_path / "audio_0.tar", [*members.items(), ("same.wav", second), ("same.wav", second)])
    os.truncate(write_tar(tmp_path / "audio_1.tar", {"kept.wav": second, "lost.wav": second}), 40_000)
    names = "fine.wav short.wav long.wav twice.wav twice.wav ghost.wav empty.wav silent.wav junk.wav cut.flac slow.wav"
    names += " wide.wav nan.wav same.wav odd.wav skipped.wav kept.wav lost.wav far.wav"
    changes = {2: {"duration": 2}, 3: {"duration": 0.5}, 15: {"text": "Né"}, 16: {"_skipme": 1}}
    changes |= {17: {"shard_id": 1}, 18: {"shard_id": 1}, 19: {"shard_id": 2}}
    lines = [
        {"audio_filepath": name, "duration": 1, "text": "a b", "shard_id": 0} | changes.get(n, {})
        for n, name in enumerate(names.split(), 1)
    ]
    manifest = write_lines(
        tmp_path / "tarred_audio_manifest.json", [*lines, {"audio_filepath": "a", "duration": "1,5"}]
    )
    manifest.write_text(manifest.read_text() + "{broken\n")
    return tmp_path


EXPECTED = {
    *(("duration", 2), ("duration", 3), ("duplicate", 5), ("missing_member", 6), ("empty", 7), ("empty", 8)),
    *(("undecodable", 9), ("undecodable", 10), ("mixed_rate", 11), ("mixed_channels", 12), ("undecodable", 13)),
    *(("ambiguous", 14), ("characters", 15), ("missing_member", 18), ("missing_member", 19), ("bad_line", "")),
    *(("damaged_tar", "audio_1.tar"), ("duplicate", "same.wav"), ("unlisted_member", "same.wav")),
    ("unlisted_member", "stray.wav"),
}


def test_every_fault_is_listed_and_the_good_lines_load(faulty):
    good = faulty / "good.jsonl"
    assert verify(faulty, "--labels", "".join(LABELS), "--write-good", good, "--workers", 2) == EXPECTED
    assert [line["audio_filepath"] for line in read_lines(good)] == [
        "fine.wav",
        "twice.wav",
        "slow.wav",
        "wide.wav",
        "kept.wav",
    ]
    assert len(list(td.TarredAudioToCharDataset(faulty, good, LABELS, RATE))) == 5
    said = command("verify", f"{faulty}/audio_{{0..1}}.tar", faulty / "tarred_audio_manifest.json").stdout
    assert "line 20: its duration is '1,5'" in said
    assert "line 21: Expecting property name" in said
    assert "line 2: It gives 2 s, but 'short.wav' in" in said


def test_the_quick_mode_decodes_nothing(faulty, monkeypatch):
    monkeypatch.setattr("tarred_datasets.tools.clip_checks.decode", None)
    needs_decoding = {("undecodable", 9), ("undecodable", 10), ("undecodable", 13)}
    assert verify(faulty, "--quick", "--labels", json.dumps(LABELS), "--workers", 1) == EXPECTED - needs_decoding


def test_one_changed_byte_is_found_even_after_indexing_again(tmp_path):
    packed = td.pack(loose(tmp_path, ["a.wav", "b.wav"]), tmp_path / "out", 1)
    assert verify(tmp_path / "out") == set()
    with open(packed.shards[0], "r+b") as shard:
        shard.seek(999)
        shard.write(b"??")
    assert verify(tmp_path / "out", "--quick") == {("checksum", 1)}
    command("index", tmp_path / "out", "--checksums")
    assert verify(tmp_path / "out") == {("checksum", 1)}


def test_copies_are_found_by_content_on_request_and_other_datasets_are_checked_too(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.wav": encode(noise(99)), "b.wav": encode(noise(99))})
    assert (verify(tmp_path), verify(tmp_path, "--by-content")) == (set(), {("duplicate", "b.wav")})
    assert verify(ROOT / "tests/fixtures/text_v1") == set()


def test_misuse_exits_with_2_in_one_line(tmp_path):
    corpus(tmp_path, [1])
    for arguments in (
        [tmp_path / "nowhere"],
        [tmp_path, "--nonsense"],
        [],
        [tmp_path, "--write-good", tmp_path / "audio_0.tar"],
    ):
        done = command("verify", *arguments)
        assert (done.exit_code, done.stderr.count("\n"), done.stderr[:7]) == (2, 1, "Error: ")


@pytest.mark.parametrize("name", sorted(main.commands))
def test_every_command_has_examples(name):
    assert f"Examples:\n    tarred {name}" in command(name, "--help").stdout


@pytest.mark.parametrize("shard_ids", [True, False])
@pytest.mark.parametrize("beside", [True, False])
def test_after_indexing_nothing_is_scanned_parsed_or_written(tmp_path, monkeypatch, shard_ids, beside):
    data, cache = corpus(tmp_path / "data", [3, 2], shard_ids=shard_ids), tmp_path / "cache"
    data.tars[1].write_bytes(gzip.compress(data.tars[1].read_bytes()))
    expected = list(td.Loader(data.dataset(), batch_size=2))
    done = command("index", tmp_path / "data", *([] if beside else ["--cache-dir", cache]))
    assert "Indexed 5 members of 2 shards" in done.stdout
    assert (tmp_path / "data/tarred_index").exists() == beside
    monkeypatch.setattr(index, "scan", None)
    monkeypatch.setattr("tarred_datasets.formats.json_tables.parse", None)
    if not beside:
        monkeypatch.setattr("tarred_datasets.storage.cache._made", None)
    with warnings.catch_warnings(action="error"):
        loader = td.Loader(data.dataset(cache_dir=cache), batch_size=2)
        assert_same(list(loader), expected)
        assert loader.state_dict()["epoch"] == 1


def test_a_damaged_shard_gets_no_index_and_index_format_1_still_serves(tmp_path, monkeypatch):
    os.truncate(corpus(tmp_path / "data", [3, 2]).tars[0], 2000)
    assert "1 shard(s) are damaged, and the rest are indexed" in command("index", tmp_path / "data").stderr
    assert os.listdir(tmp_path / "data/tarred_index") == ["audio_1.tar.json"]

    copy = shutil.copytree(ROOT / "tests/fixtures/packed_v1", tmp_path / "copy")
    for path in copy.glob("tarred_index/*"):
        path.touch()
    assert "(2 with checksums)" in command("verify", copy).stdout
    monkeypatch.setattr(index, "scan", None)
    assert len(td.TarredSampleDataset(copy)) == 3


def test_a_folder_that_is_not_whole_is_not_clean(tmp_path):
    manifest = loose(tmp_path, ["a.wav", "b.wav"])
    td.pack(manifest, tmp_path / "out", 2, part="0/2")
    assert verify(tmp_path / "out") == {("incomplete", "")}
    td.pack(manifest, tmp_path / "out", 2, part="1/2")
    for name in ("sharded_manifests/manifest_0.json", "tarred_index/audio_1.tar.json"):
        (tmp_path / "out" / name).write_text("garbage")
    assert verify(tmp_path / "out") == {("incomplete", ""), ("bad_line", ""), ("checksum", "audio_1.tar")}
    text = shutil.copytree(ROOT / "tests/fixtures/text_v1", tmp_path / "text")
    (text / "tokens_0.tar").rename(text / "other.tar")
    assert verify(text) == {("incomplete", "")}


@pytest.mark.parametrize("shard_ids", [True, False])
def test_findings_keep_their_order_and_lines_though_the_manifest_mixes_its_shards(tmp_path, shard_ids):
    data = corpus(tmp_path, [2, 1, 2], shard_ids=shard_ids)
    first, second, _, fourth, fifth = data.lines
    lines = [fifth | {"duration": 9}, first, {"duration": 1}, fourth, second | {"duration": 9}, fourth, first]
    write_lines(data.manifest, lines)
    report = json.loads(command("verify", tmp_path, "--json", "--workers", 2, "--write-good", tmp_path / "good").stdout)
    assert [(found["kind"], found["line"]) for found in report["findings"]] == [
        *(("bad_line", None), ("duration", 5), ("unlisted_member", None), ("duration", 1)),
        *(("duplicate", 7), ("duplicate", 6)),
    ]
    assert report["findings"][-1]["message"].endswith(f"repeats the clip of {data.manifest}, line 4.")
    assert (read_lines(tmp_path / "good"), report["good_lines"]) == ([first, fourth], 2)


def test_lines_that_name_their_tar_are_checked_in_that_tar(tmp_path):
    seconds = {"a": 1, "b": 2}
    for name, length in seconds.items():
        write_tar(tmp_path / name / "audio_0.tar", {"x.wav": encode(noise(length * RATE))})
    lines = [
        {"audio_filepath": "x.wav", "duration": length, "text": "a", "shard_id": 0, "_tar": f"{name}/audio_0.tar"}
        for name, length in seconds.items()
    ]
    write_lines(tmp_path / "all.json", lines)
    assert verify(tmp_path / "*/audio_0.tar", tmp_path / "all.json") == set()
    assert verify(tmp_path / "a/audio_0.tar", tmp_path / "all.json") == {("missing_member", 2)}


@pytest.mark.parametrize("name", ["verify", "inspect", "index", "bench", "plan"])
@pytest.mark.parametrize("given", ["", "*.npy", "0.npy"])
def test_loose_token_files_are_not_called_damaged_or_missing(tmp_path, name, given):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.arange(999))
    done = command(name, tmp_path / given)
    assert done.exit_code
    assert "0.npy is a loose token file, not a tar. Look at such files with `tarred plan" in done.stderr


def test_a_tar_that_is_named_like_a_token_file_is_a_tar(tmp_path):
    assert verify(write_tar(tmp_path / "a.dat", {"a.wav": encode(noise(99))})) == set()


def test_members_of_one_name_keep_their_own_checksums(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.txt", b"one"), ("a.txt", b"two")])
    assert command("index", tmp_path, "--checksums").exit_code == 0
    assert [kind for kind, _ in verify(tmp_path)] == ["duplicate"]


@pytest.mark.parametrize("workers", [1, 2])
def test_indexing_says_when_it_drops_checksums(tmp_path, workers):
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", {f"{number}.txt": b"one"})
    assert "checksums" not in tarred("index", tmp_path, "--checksums").stderr
    write_tar(tmp_path / "1.tar", {"other.txt": b"two"})
    said = tarred("index", tmp_path, "--workers", workers).stderr
    assert "1.tar' has other members than when its checksums were taken" in said
    assert "0.tar" not in said
