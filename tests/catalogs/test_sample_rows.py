"""WebDataset's rows, which are stored and read shard by shard."""

import hashlib

import numpy as np
from helpers import assert_covers_and_resumes, write_tar
from made_up import force_large

import tarred_datasets as td
from tarred_datasets.storage.blocks import BlockFile


def shards(folder, counts):
    for shard, count in enumerate(counts):
        members = {f"s{shard}-{row}.{kind}": bytes(1 + row) for row in range(count) for kind in ("bin", "txt")}
        write_tar(folder / f"{shard}.tar", members or {"README.md": b""})
    return folder


def test_the_digest_is_that_of_all_stems_and_then_all_sizes(tmp_path):
    rows = td.TarredSampleDataset(shards(tmp_path, [2, 0, 1])).rows
    whole = b"s0-0s0-1s2-0" + np.array([1, 1, 2, 2, 1, 1], "<i8").tobytes()
    assert rows.digest(None) == hashlib.sha256(whole).hexdigest()
    assert rows.digest(np.array([2, 0])) == hashlib.sha256(whole + np.array([2, 0], "<i8").tobytes()).hexdigest()


def test_a_rank_of_large_data_opens_the_tables_of_few_shards(tmp_path, monkeypatch):
    force_large(monkeypatch)
    shards(tmp_path, [8] * 64)

    def start():
        loader = td.Loader(
            td.TarredSampleDataset(tmp_path), batch_size=4, bucketing=True, shuffle=True, rank=1, world_size=8
        )
        loader.load_state_dict(loader.state_dict())
        return next(iter(loader))["__key__"]

    first, opened, get = start(), set(), BlockFile.__getitem__
    monkeypatch.setattr(BlockFile, "__getitem__", lambda blocks, at: opened.add(at) or get(blocks, at))
    assert start() == first
    assert 0 < len(opened) <= 16


def test_large_data_is_covered_and_resumed(tmp_path, monkeypatch):
    force_large(monkeypatch)
    dataset = td.TarredSampleDataset(shards(tmp_path, [9, 0, 7, 8]), transform=keyed)
    keys = [f"s{shard}-{row}" for shard, count in enumerate([9, 0, 7, 8]) for row in range(count)]
    assert_covers_and_resumes(dataset, keys, batch_size=3, bucketing=True)


def keyed(sample, context):
    return {"key": sample["__key__"]}
