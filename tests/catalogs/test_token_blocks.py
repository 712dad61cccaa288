"""How a token stream is cut into blocks, and that neither a start nor a block touches more than it must."""

import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from helpers import spy_on_reads, write_tar
from servers import Http
from token_files import documents_in, llmc, npy, stream_of, write_files

import tarred_datasets as td
from tarred_datasets.catalogs.tokens import indexing, parts
from tarred_datasets.catalogs.tokens.cutting import blocks_of, cuts_between
from tarred_datasets.plan.token_blocks import BLOCK
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles

MEGA = 1 << 20


def sparse(path, size, pieces):
    """A file of zeros that takes no room, with some bytes at their positions."""
    with open(path, "wb") as file:
        file.truncate(size)
        for at, data in pieces.items():
            os.pwrite(file.fileno(), data, at)
    return path


def borders_by_block(stream):
    files = OpenFiles()
    return [stream.open(block, files).borders(files).tolist() for block in range(len(stream.blocks) - 1)]


def test_the_rule_of_blocks_is_pinned():
    tokens = np.array([0, 3, 0, 2, 1, 40, 0, 4, 1, 1, 9, 3, 1, 0]) * MEGA
    blocks = blocks_of(np.cumsum([0, *tokens]), {10: [0, 5 * MEGA]})
    assert (blocks / MEGA).tolist() == [0, 5, 6, 22, 38, 46, 50, 52, 57, 61, 65]
    assert cuts_between(np.array([0, 3, 4, 13, 14, 18, 21]) * MEGA) == [0, 4 * MEGA, 13 * MEGA]


def test_a_tar_with_pickles_is_cut_between_members_and_one_of_arrays_anywhere(tmp_path):
    chunk = np.ones(3 * MEGA, np.uint8)
    pickles = write_tar(tmp_path / "a.tar", {f"{at}.pkl": pickle.dumps(chunk) for at in range(5)})
    arrays = write_tar(tmp_path / "b.tar", {f"{at}.npy": npy(chunk * at) for at in range(9)})
    stream = stream_of([pickles, arrays])
    assert (stream.blocks / MEGA).tolist() == [0, 6, 15, 31, 42]
    assert [stream.file_of(block) for block in range(4)] == [0, 0, 1, 1]
    expected = [[0, 3, 6], [6, 9, 12, 15], [15, 18, 21, 24, 27, 30, 33], [33, 36, 39, 42]]
    assert borders_by_block(stream) == [[border * MEGA for border in own] for own in expected]
    assert stream.open(2, OpenFiles()).read(33 * MEGA - 1, 33 * MEGA, OpenFiles()).tolist() == [5]
    (extent,) = stream.extent(3, OpenFiles())
    assert (extent.file, extent.size // MEGA) == (stream.files[1], 11)


def test_a_document_belongs_to_the_block_that_it_starts_in(tmp_path):
    ends = [7, BLOCK, BLOCK + 2, 3 * BLOCK + 5]
    path = sparse(tmp_path / "a.bin", 4 * BLOCK, {end - 1: b"\x09" for end in ends})
    stream = stream_of(path, dtype="uint8", eos_id=9)
    assert borders_by_block(stream) == [[0, 7, BLOCK], ends[1:], [], [ends[3], 4 * BLOCK]]
    (found,) = stream.open(2, OpenFiles()).documents(2 * BLOCK, 2 * BLOCK + 1, OpenFiles())
    assert (found.start, found.stop) == (ends[2], ends[3])
    assert [len(own) for own in borders_by_block(stream_of(path, dtype="uint8"))] == [2, 0, 0, 0]
    assert [(own.start, own.size) for own in stream.extent(1, OpenFiles())] == [(BLOCK, BLOCK)]


def test_megatrons_index_is_searched_and_never_read_whole(tmp_path, monkeypatch):
    count, length = 200_000, 50_000
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count // 2 + 1) + np.full(count, length, "<i4").tobytes()
    (tmp_path / "a.idx").write_bytes(
        index + (np.arange(count) * length * 2).tobytes() + np.arange(0, count + 1, 2).tobytes()
    )
    sparse(tmp_path / "a.bin", count * length * 2, {})
    reads = spy_on_reads(monkeypatch)
    stream = stream_of(tmp_path)
    borders = stream.open(300, OpenFiles()).borders(OpenFiles())
    assert borders.tolist() == list(range(5_033_200_000, 5_050_000_001, 2 * length))
    assert sum(size for _, size in reads) < 20_000


def test_remote_arrays_are_sized_from_their_heads(tmp_path):
    count = 1 << 30
    header = bytearray(llmc([]))
    header[8:12] = count.to_bytes(4, "little")
    sparse(tmp_path / "a.bin", 1024 + 2 * count, {0: bytes(header), 1024 + 2 * count - 2: b"\7"})
    sparse(tmp_path / "b.bin", 2 * count, {})
    with Http(tmp_path) as server:
        stream = stream_of(f"{server.url}/{{a,b}}.bin", dtype="uint16")
        assert stream.bounds.tolist() == [0, count, 2 * count]
        assert sum(size for _, _, size in server.sent) < 100_000
        assert stream.open(63, OpenFiles()).read(count - 2, count, OpenFiles()).tolist() == [0, 7]


def test_a_large_compressed_array_is_read_by_range_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "_MOST_IN_MEMORY", 10)
    monkeypatch.setattr(indexing, "decode", None)
    stream = stream_of(write_files(tmp_path, {"a.npy.gz": gzip.compress(npy([[1, 2], [3, 4]]))}))
    assert documents_in(stream) == [[1, 2], [3, 4]]


def test_loose_files_share_their_tables_and_a_warm_start_reads_one(tmp_path, monkeypatch):
    folder = write_files(tmp_path / "a", {f"{at}.pkl": [at, at] for at in range(1100)})
    storage = Storage(tmp_path / "cache")
    assert documents_in(stream_of(folder, storage)) == [[at, at] for at in range(1100)]
    assert {kind: count for kind, (count, _) in storage.cache.contents().items()} == {
        "token_files": 1,
        "token_parts": 2,
    }
    for path in (tmp_path / "cache/token_parts").iterdir():
        path.unlink()
    reads = spy_on_reads(monkeypatch)
    assert (stream_of(folder, storage).bounds[-1], reads) == (2200, [])


def test_an_interrupted_indexing_keeps_the_tars_that_it_has_done(tmp_path, monkeypatch):
    tars = [write_tar(tmp_path / f"{at}.tar", {"a.pkl": pickle.dumps([at] if at < 2 else "text")}) for at in range(3)]
    with pytest.raises(td.DecodeError):
        stream_of(tars)
    write_tar(tars[2], {"b.pkl": pickle.dumps([2, 2, 2])})
    reads = spy_on_reads(monkeypatch)
    stream = stream_of(tars)
    assert {Path(file.location) for file, _ in reads} == {tars[2]}
    assert documents_in(stream) == [[0], [1], [2, 2, 2]]


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_usual_pickles_are_not_unpickled_again_and_an_array_is_read_by_range(tmp_path, monkeypatch, protocol):
    rng = np.random.default_rng(0)
    documents = [rng.integers(0, 2 ** rng.integers(7, 19), 1000).tolist() for _ in range(40)]
    dicts = [
        {"input_ids": own, "attention_mask": [1] * len(own), "id": f"doc {at}"} for at, own in enumerate(documents)
    ]
    values = [np.array(documents), documents, list(map(np.array, documents)), dicts]
    stream = stream_of(
        write_files(tmp_path, {f"{at}.pkl": pickle.dumps(own, protocol) for at, own in enumerate(values)})
    )
    monkeypatch.setattr(parts, "decode", None)
    assert documents_in(stream) == documents * 4
    reads = spy_on_reads(monkeypatch)
    block = stream.open(0, OpenFiles())
    block.borders(OpenFiles())
    block.read(5, 15, OpenFiles())
    assert [size for _, size in reads] == [80]
