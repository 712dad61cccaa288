"""A path that is missing, unreadable or of the wrong kind gets one of our errors, which says so."""

import contextlib
import os

import pytest
from helpers import write_tar

import tarred_datasets as td
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.cache import Cache
from tarred_datasets.storage.patterns import MANIFESTS, SHARDS, Exact, expand
from tarred_datasets.storage.writing import Folder

NO_FILES = {
    "it is a link to 'gone', which is not there": lambda path: path.symlink_to("gone"),
    "Too many levels of symbolic links": lambda path: path.symlink_to(path.name),
    "it is a pipe or a device": os.mkfifo,
    "it is a folder": os.mkdir,
}


@contextlib.contextmanager
def locked(folder):
    """No permission stops root, so it acts as nobody meanwhile."""
    user = os.geteuid()
    folder.chmod(0)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


@pytest.mark.parametrize("why", NO_FILES)
def test_what_is_no_file_among_the_shards_is_named(tmp_path, why):
    write_tar(tmp_path / "a_0.tar", {"x.txt": b"x"})
    NO_FILES[why](tmp_path / "a_1.tar")
    with pytest.raises(td.ShardError, match=rf"a_1\.tar' cannot be opened: {why}\."):
        td.TarredSampleDataset(tmp_path)


@pytest.mark.parametrize("why", NO_FILES)
def test_a_manifest_that_is_no_file_does_not_pass_for_an_empty_one(tmp_path, why):
    NO_FILES[why](tmp_path / "m.json")
    for given in (tmp_path, Exact(tmp_path / "m.json")):
        with pytest.raises(td.ManifestError, match=rf"m\.json' cannot be opened: {why}\."):
            Storage().find(given, MANIFESTS)


def test_a_broken_link_to_an_index_is_not_taken_for_no_index(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(range(64)))
    (tmp_path / "a.idx").symlink_to("gone")
    with pytest.raises(td.ShardError, match=r"a\.idx' cannot be opened: it is a link"):
        td.TokenDataset(tmp_path / "a.bin", 4, dtype="uint16")


@pytest.mark.parametrize("pattern", ["", "/a.tar", "/*.tar", "/a_{0..1}.tar"])
def test_a_folder_that_may_not_be_read_is_not_called_empty(tmp_path, pattern):
    (tmp_path / "a.tar").touch()
    with locked(tmp_path), pytest.raises(td.ShardError, match="cannot be listed: Permission denied"):
        expand(f"{tmp_path}{pattern}", SHARDS)


def test_a_file_in_the_place_of_a_folder_to_write_to_is_named(tmp_path):
    (path := tmp_path / "out").touch()
    for write in (Folder(path).touch, Folder(path).remove, lambda name: Folder(path).write(name, b"")):
        with pytest.raises(td.ShardError, match=r"out.* cannot be written: .* in a folder's place"):
            write("a")
    with pytest.raises(td.ConfigError, match="Point cache_dir"):
        Cache(path).text("key", os.mkdir)
    with pytest.raises(td.ShardError, match=r"list\.json cannot be read: Not a directory"):
        next(iter(td.watch(tmp_path, state_dir=path)))


def test_watch_does_not_take_a_shard_that_cannot_be_opened_for_one_that_was_moved(tmp_path):
    write_tar(tmp_path / "a.tar", {"a.txt": b"a"})
    (tmp_path / "moved.tar").symlink_to("gone")
    assert [os.path.basename(path) for path in next(iter(td.watch(tmp_path)))] == ["a.tar"]
    (tmp_path / "loop.tar").symlink_to("loop.tar")
    with pytest.raises(td.ShardError, match=r"loop\.tar' cannot be opened: Too many levels"):
        list(td.watch(tmp_path))


@pytest.mark.parametrize("pattern", ["*/*.tar", "*/a.tar", "**/*.tar"])
def test_a_glob_names_a_subfolder_that_it_may_not_read(tmp_path, monkeypatch, pattern):
    for name in ("open", "shut"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.tar").touch()
    tmp_path.chmod(0o755)
    monkeypatch.chdir(tmp_path)
    with locked(tmp_path / "shut"), pytest.warns(UserWarning, match=r"passes over 1 folder.* being 'shut/'"):
        assert expand(pattern, SHARDS) == [str(tmp_path / "open" / "a.tar")]
