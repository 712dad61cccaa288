"""Runs that meet in one folder. The second starts at a chosen step of the first, so nothing depends on timing."""

import numpy as np
import pytest
from helpers import contents, loose, opened, train_tokenizer

import tarred_datasets as td
from tarred_datasets.packing import claims
from tarred_datasets.packing.job import Job
from tarred_datasets.packing.speech import layout
from tarred_datasets.packing.speech.writer import ShardWriter
from tarred_datasets.storage.writing import Folder


@pytest.fixture(autouse=True)
def without_waiting(monkeypatch):
    monkeypatch.setattr(claims, "_PAUSE_SECONDS", 0)


@pytest.fixture
def two(tmp_path):
    return [loose(tmp_path / name, [f"{name}{n}.wav" for n in range(4)]) for name in "ab"]


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def step(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, step)


def refused(*arguments, **options):
    with pytest.raises(td.ConfigError, match="is being written by another run"):
        td.pack(*arguments, **options)


@pytest.mark.parametrize("step", [(Job, "begin"), (ShardWriter, "run"), (Job, "finish")])
@pytest.mark.parametrize("options", [{}, {"buckets_num": 2}])
def test_a_second_pack_is_refused(two, tmp_path, monkeypatch, step, options):
    def second():
        with pytest.raises(td.ConfigError, match=r"another run|already holds"):
            td.pack(two[1], tmp_path / "out", 2, **options)

    before(monkeypatch, *step, second)
    td.pack(two[0], tmp_path / "out", 2, workers=1)
    td.pack(two[0], tmp_path / "fresh", 2, workers=1)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_pack_that_is_overtaken_before_its_claim_is_refused(two, tmp_path, monkeypatch):
    before(monkeypatch, claims, "claimed", lambda: td.pack(two[1], tmp_path / "out", 2, workers=1))
    with pytest.raises(td.ConfigError, match="already holds a dataset"):
        td.pack(two[0], tmp_path / "out", 2)


def test_a_second_append_is_refused(two, tmp_path, monkeypatch):
    out = tmp_path / "out"
    td.pack(loose(tmp_path, ["c.wav"]), out)
    before(monkeypatch, ShardWriter, "run", lambda: refused(two[1], out, append_to=out))
    assert len(opened(td.pack(two[0], out, append_to=out, workers=1))) == 5


def test_a_second_pack_into_an_object_store_is_refused(two, s3, monkeypatch):
    out = "s3://data/contested"
    before(monkeypatch, ShardWriter, "run", lambda: refused(two[1], out, 2, storage_options=s3))
    assert td.pack(two[0], out, 2, storage_options=s3, workers=1).finished


def test_two_iterables_do_not_mix(tmp_path, monkeypatch):
    first, second = ([{"audio": np.full(8, value), "sample_rate": 16000, "text": "a"}] for value in (0.25, 0.5))
    before(monkeypatch, ShardWriter, "run", lambda: refused(second, tmp_path / "out"))
    assert opened(td.pack(first, tmp_path / "out"))[0][0].tolist() == [0.25] * 8


@pytest.mark.parametrize("step", [(ShardWriter, "run"), (Job, "finish")])
def test_a_part_succeeds_though_another_finishes_first(two, tmp_path, monkeypatch, step):
    td.pack(two[0], tmp_path / "out", 2, part="0/2")
    before(monkeypatch, *step, lambda: td.pack(two[0], tmp_path / "out", 2, part="1/2"))
    assert td.pack(two[0], tmp_path / "out", 2, part="1/2").finished
    td.pack(two[0], tmp_path / "fresh", 2, workers=1)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_the_same_command_takes_over_from_another_machine_which_then_stops(tmp_path, monkeypatch):
    with claims.claimed(Folder(tmp_path), "command", "old") as first:
        monkeypatch.setattr(claims, "_machine", lambda: "elsewhere")
        with pytest.raises(td.ConfigError, match="another run"), claims.claimed(Folder(tmp_path), "other"):
            pass
        first.confirm()
        with claims.claimed(Folder(tmp_path), "command", "mended"), pytest.raises(td.ConfigError, match="taken over"):
            first.confirm()


@pytest.mark.parametrize("step", ["begin", "finish", "tidy"])
def test_a_rerun_leaves_nothing_of_a_run_that_was_killed_on_another_machine(two, tmp_path, monkeypatch, recwarn, step):
    out = tmp_path / "out"

    def kill():
        monkeypatch.setattr(Folder, "remove", lambda *_: None)
        raise KeyboardInterrupt

    monkeypatch.setattr(claims, "_machine", lambda: "elsewhere")
    before(monkeypatch, Job, step, kill)
    with pytest.raises(KeyboardInterrupt):
        td.pack(two[0], out, 2, workers=1)
    monkeypatch.undo()
    for name in (
        ".audio_7.tar",
        ".metadata.yaml",
        "tarred_index/.audio_0.tar.json",
        "sharded_manifests/.manifest_0.json",
    ):
        Folder(out).write(f"{name}.0123abcd.partial", b"half")
    td.pack(two[0], out, 2, workers=1)
    td.pack(two[0], tmp_path / "fresh", 2, workers=1)
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_second_text_pack_is_refused_and_no_partial_file_stays(tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("a cat\nthe dog\n")
    tokenizer, out = train_tokenizer(tmp_path), tmp_path / "out"
    out.mkdir()
    (out / ".tokens_7.tar.0123abcd.partial").touch()

    def pack(**options):
        return td.pack_text(tmp_path / "in.txt", out, tokenizer=tokenizer, workers=1, progress=False, **options)

    def second():
        for other in ({"special_tokens": "none"}, {"nemo_layout": True}):
            with pytest.raises(td.ConfigError, match="is being written by another run"):
                pack(**other)

    before(monkeypatch, Job, "finish", second)
    assert pack().samples == 2
    assert not list(out.glob(".*"))


@pytest.mark.parametrize("step", ["finish", "metadata", "manifest"])
def test_a_run_that_is_taken_over_while_it_finishes_fails(two, tmp_path, monkeypatch, step):
    out, create = tmp_path / "out", Folder.create

    def take_over():
        monkeypatch.setattr(Folder, "create", create)
        monkeypatch.setattr(claims, "_machine", lambda: "elsewhere")
        two[0].write_bytes(two[1].read_bytes().replace(b'"b', f'"{two[1].parent}/b'.encode()))
        assert td.pack(two[0], out, 2, workers=1).finished

    def creating(folder, name):
        if name == "tarred_audio_manifest.json":
            take_over()
        return create(folder, name)

    if step == "manifest":
        monkeypatch.setattr(Folder, "create", creating)
    else:
        before(monkeypatch, Job if step == "finish" else layout, step, take_over)
    with pytest.raises(td.ConfigError, match="taken over"):
        td.pack(two[0], out, 2, workers=1)
    td.pack(two[0], tmp_path / "fresh", 2, workers=1)
    assert contents(out) == contents(tmp_path / "fresh")


def test_folders_are_listed_equally_often_for_any_number_of_shards(tmp_path, monkeypatch):
    manifest, listed, matches = loose(tmp_path, [f"{n}.wav" for n in range(8)]), [], Folder.matches
    monkeypatch.setattr(
        Folder, "matches", lambda folder, pattern: listed.append(str(folder)) or matches(folder, pattern)
    )
    for shards in (1, 8):
        td.pack(manifest, tmp_path / f"out{shards}", shards, workers=1)
    assert listed.count(str(tmp_path / "out1")) == listed.count(str(tmp_path / "out8")) > 0


def test_an_old_receipt_does_not_vouch_for_a_shard_that_was_written_again(two, tmp_path):
    out, first = tmp_path / "out", two[0].read_bytes()
    for lines in (first, b"".join(reversed(first.splitlines(keepends=True)))):
        two[0].write_bytes(lines)
        td.pack(two[0], out, 2, part="0/2")
    two[0].write_bytes(first)
    td.pack(two[0], out, 2, workers=1)
    td.pack(two[0], tmp_path / "fresh", 2, workers=1)
    assert contents(out) == contents(tmp_path / "fresh")
