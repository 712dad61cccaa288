"""The catalog that `tarred index` leaves beside a manifest."""

import os
import shutil

import pytest
import servers
from helpers import RATE, ROOT, assert_same, command, contents, corpus, loose, write_lines

import tarred_datasets as td
from tarred_datasets.catalogs.nemo import stored_catalog
from tarred_datasets.formats import json_tables

FIXTURE = ROOT / "tests/fixtures/catalog_v1"


def opened(folder, **options):
    return td.AudioDataset(folder, sample_rate=RATE, **options)


def indexed(folder, *arguments):
    assert command("index", folder, "--workers", 1, *arguments).exit_code == 0
    return folder


@pytest.mark.parametrize("shard_ids", [True, False])
def test_it_serves_after_a_copy_with_new_times(tmp_path, monkeypatch, shard_ids):
    corpus(tmp_path / "a", [3, 2], shard_ids=shard_ids)
    expected = list(opened(indexed(tmp_path / "a")))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    monkeypatch.setattr(json_tables, "parse", None)
    monkeypatch.setattr("tarred_datasets.catalogs.nemo.tars.Layout", None)
    assert_same(list(opened(tmp_path / "b")), expected)


def test_it_serves_any_choice_of_the_tars(tmp_path, monkeypatch):
    data = corpus(tmp_path / "a", [3, 2, 1], shard_ids=False)
    indexed(tmp_path / "a")
    monkeypatch.setattr(json_tables, "parse", None)
    dataset = td.AudioDataset(data.tars[::-1], data.manifest, sample_rate=RATE)
    assert [sample["key"] for sample in dataset] == ["u5", "u3", "u4", "u0", "u1", "u2"]


@pytest.mark.parametrize("always_read", [0, 1 << 20])
def test_an_edit_of_the_same_size_is_noticed(tmp_path, monkeypatch, caplog, always_read):
    monkeypatch.setattr(stored_catalog, "_ALWAYS_READ", always_read)
    data = corpus(tmp_path / "a", [3, 2])
    assert opened(indexed(tmp_path / "a"))[1]["text"] == data.lines[1]["text"]
    data.manifest.write_text(data.manifest.read_text().replace(data.lines[1]["text"], data.lines[1]["text"].upper()))
    os.utime(data.manifest, ns=(0, 1))
    assert opened(tmp_path / "a")[1]["text"] == data.lines[1]["text"].upper()
    assert "does not fit it, and is not used. Run `tarred index`" in caplog.text
    indexed(tmp_path / "a")
    monkeypatch.setattr(json_tables, "parse", None)
    assert opened(tmp_path / "a", cache_dir=tmp_path / "new")[1]["text"] == data.lines[1]["text"].upper()


def test_a_large_manifest_that_has_kept_its_time_is_not_even_read(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_catalog, "_ALWAYS_READ", 0)
    corpus(tmp_path / "a", [3, 2])
    shutil.move(indexed(tmp_path / "a"), tmp_path / "b")
    monkeypatch.setattr(json_tables, "parse", None)
    monkeypatch.setattr(stored_catalog, "_checksums", None)
    assert len(opened(tmp_path / "b")) == 5


@pytest.mark.parametrize("suffix", ["json", "arrow"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"[1]", lambda data: data.replace(b"u1", b"u2")]
)
def test_one_that_is_damaged_is_passed_over(tmp_path, suffix, damage):
    corpus(tmp_path / "a", [3, 2])
    (path,) = indexed(tmp_path / "a").glob(f"tarred_index/catalog_*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [sample["key"] for sample in opened(tmp_path / "a")] == [f"u{n}" for n in range(5)]


def test_a_rank_fetches_only_the_pages_that_it_reads(tmp_path, monkeypatch):
    corpus(tmp_path / "a", [2] * 12, extra=lambda index: {"note": "x" * 1_000_000})
    expected = opened(indexed(tmp_path / "a"), max_duration=0.1)[9]
    (tables,) = tmp_path.glob("a/tarred_index/*.arrow")
    monkeypatch.setattr(json_tables, "parse", None)
    with servers.Http(tmp_path / "a") as server:
        dataset = opened(f"{server.url}/audio_{{0..11}}.tar", max_duration=0.1, cache_dir=tmp_path / "cache")
        assert dataset._cost_by_shard("duration") and dataset._summary_identity()
        assert_same(dataset[9], expected)
    assert 0 < sum(count for name, _, count in server.sent if name.endswith(".arrow")) < tables.stat().st_size / 3


def test_in_an_object_store_a_first_start_does_not_fetch_the_manifest(tmp_path, monkeypatch, s3):
    url = f"s3://data/{tmp_path.name}"
    monkeypatch.setattr(stored_catalog, "_ALWAYS_FETCHED", 0)
    td.pack(loose(tmp_path, ["a.wav", "b.wav"]), url, num_shards=2, storage_options=s3, workers=1)
    monkeypatch.setattr(json_tables, "parse", None)
    monkeypatch.setattr(stored_catalog, "_checksums", None)
    for manifest in (None, f"{url}/sharded_manifests/manifest__OP_0..1_CL_.json"):
        assert len(list(opened(url, manifest=manifest, storage_options=s3, cache_dir=tmp_path / "cache"))) == 2


def test_parts_together_write_what_one_run_does(tmp_path):
    for name in "ab":
        corpus(tmp_path / name, [3, 2, 1])
    assert "Indexed 2 members of 1 shards" in command("index", tmp_path / "a", "--part", "1/2").stdout
    assert os.listdir(tmp_path / "a/tarred_index") == ["audio_1.tar.json"]
    assert contents(indexed(tmp_path / "a", "--part", "2/2")) == contents(indexed(tmp_path / "b"))


def test_format_1_still_serves(tmp_path, monkeypatch):
    def described():
        dataset = opened(tmp_path / "a", fields=["text", "units"], max_duration=0.07)
        histogram = dataset._cost_by_shard("duration").histogram
        return list(dataset), dataset._summary_identity(), histogram.tops.tolist(), histogram.counts.tolist()

    shutil.copytree(FIXTURE, tmp_path / "a")
    with monkeypatch.context() as patch:
        patch.setattr(json_tables, "parse", None)
        samples, *summaries = described()
    assert [sample["key"] for sample in samples] == ["u0#0", "u1", "u0#1", "u4"]
    shutil.rmtree(tmp_path / "a/tarred_index")
    parsed, *own = described()
    assert_same(samples, parsed)
    assert summaries == own


def test_indexing_again_notices_an_edit_that_kept_the_size_and_the_time(tmp_path):
    data = corpus(tmp_path / "a", [3, 2])
    os.utime(data.manifest, (1, 1))
    assert opened(indexed(tmp_path / "a"))[1]["text"] == "bridge"
    data.manifest.write_text(data.manifest.read_text().replace("bridge", "BRIDGE"))
    os.utime(data.manifest, (1, 1))
    assert opened(indexed(tmp_path / "a"), cache_dir=tmp_path / "new")[1]["text"] == "BRIDGE"


def test_spawned_workers_keep_the_lines_that_the_dataset_was_built_with(tmp_path):
    data = corpus(tmp_path / "a", [3, 2])
    loader = td.Loader(opened(indexed(tmp_path / "a")), batch_size=5, num_workers=1, multiprocessing_context="spawn")
    write_lines(data.manifest, data.lines[::-1])
    indexed(tmp_path / "a")
    assert [batch["key"] for batch in loader] == [[f"u{number}" for number in range(5)]]
