"""Pickled lists are read without being unpickled, and small ones in bundles. `make test-sanitized` runs this too."""

import gzip
import os
import pickle

import numpy as np
import pytest
from helpers import write_tar
from hypothesis import given, settings
from hypothesis import strategies as st
from token_files import documents_in, stream_of, write_files

import tarred_datasets as td
from tarred_datasets.catalogs.tokens import parts
from tarred_datasets.formats.tokens import shortcuts
from tarred_datasets.formats.tokens.shortcuts import TokenSource, can_follow, find_shortcut, searched_in

pytestmark = pytest.mark.skipif(
    not can_follow(TokenSource.INTEGERS) and not os.environ.get("TARRED_REQUIRE_PEERS"), reason="the scan is not built"
)
LIKE_OPCODES = st.lists(st.sampled_from(b"KMJqr\x95\0"), min_size=1, max_size=3).map(lambda own: int.from_bytes(own))


def small_documents(count=300):
    rng = np.random.default_rng(0)
    return [rng.integers(1, rng.choice([200, 50_000, 200_000]), rng.integers(2, 400)).tolist() for _ in range(count)]


@settings(max_examples=60, deadline=None)
@given(st.lists(LIKE_OPCODES, min_size=1, max_size=30), st.integers(2, 5), st.sampled_from([1, 1500]))
def test_tokens_whose_bytes_look_like_opcodes_are_told_from_them(some, protocol, repeats):
    tokens = np.array([*some, 1] * repeats, np.uint32)
    content, lengths = pickle.dumps(tokens.tolist(), protocol), np.array([len(tokens)])
    shortcut = find_shortcut(content, tokens, lengths)
    assert shortcut.source == TokenSource.INTEGERS
    assert shortcut.follow(content, lengths, tokens.dtype).tolist() == tokens.tolist()


@pytest.mark.parametrize(
    ("data", "expected"),
    [(b"", []), (b"K\7" * 9, [7] * 9), (b"M\1\1J\1", [257, 1]), (b"\x95K\1", []), (b"J\xff\xff\xff\xff", [2**32 - 1])],
)
def test_the_scan_stays_within_any_bytes(data, expected):
    assert np.frombuffer(searched_in(b"\x80\4" + data, TokenSource.INTEGERS), np.uint32).tolist() == expected


def test_a_pickle_without_a_shortcut_is_decoded(tmp_path):
    tokens = [5, 300, 70_000]
    content = pickle.dumps(tokens, 0)
    assert find_shortcut(content, np.array(tokens, np.uint32), np.array([len(tokens)])) is None
    assert documents_in(stream_of(write_files(tmp_path, {"a.pkl": content}))) == [tokens]


def test_small_lists_are_read_without_opening_each(tmp_path, monkeypatch):
    documents = small_documents()
    members = {f"{at:03}.pkl": pickle.dumps({"id": "KMJ", "input_ids": own}) for at, own in enumerate(documents)}
    stream = stream_of(write_tar(tmp_path / "a.tar", members))
    monkeypatch.delattr(parts.DecodedPart, "__init__")
    assert documents_in(stream) == documents


def test_small_members_of_every_kind_keep_their_order(tmp_path):
    documents = small_documents()
    ways = [
        lambda own: ("pkl", pickle.dumps(own, 2)),
        lambda own: ("pkl", pickle.dumps(own, 5)),
        lambda own: ("pkl.gz", gzip.compress(pickle.dumps(own))),
        lambda own: ("pkl", pickle.dumps(np.array(own))),
    ]
    members = {}
    for at, own in enumerate(documents):
        suffix, members[f"{at:03}.{suffix}"] = ways[at // 7 % len(ways)](own)
    stream = stream_of(write_tar(tmp_path / "a.tar", members))
    assert documents_in(stream) == documents
    dataset = td.TokenDataset(tmp_path / "a.tar", 1000)
    read = np.concatenate([dataset[row]["input_ids"] for row in range(len(dataset))])
    assert read[read > 0].tolist() == [token for own in documents for token in own]


def test_a_changed_list_is_named_and_its_neighbours_are_read(tmp_path):
    documents = [[1000 + at] * 50 for at in range(20)]
    path = write_tar(tmp_path / "a.tar", {f"{at:02}.pkl": pickle.dumps(own) for at, own in enumerate(documents)})
    dataset, status = td.TokenDataset(path, 50), os.stat(path)
    with open(path, "r+b") as file:
        file.seek(file.read().index(b"M" + (1007).to_bytes(2, "little")) + 1)
        file.write(b"\0")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert dataset[6]["input_ids"].tolist() == documents[6]
    with pytest.raises(td.ShardError, match=r"'07\.pkl' .* no longer gives the tokens"):
        dataset[7]


def test_a_cache_serves_an_install_without_compiled_code(tmp_path, monkeypatch):
    documents = small_documents(20)
    path = write_tar(tmp_path / "a.tar", {f"{at:02}.pkl": pickle.dumps(own) for at, own in enumerate(documents)})
    stream = stream_of(path)
    monkeypatch.setattr(shortcuts, "_scan", None)
    assert documents_in(stream) == documents
