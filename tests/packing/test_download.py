import gzip
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import s3fs
from helpers import tarred
from servers import Http

import tarred_datasets as td

FILES = {"a/x_0.bin": os.urandom(300_000), "a/x_1.bin": b"", "b/x_0.bin": b"short"}


@pytest.fixture
def server(tmp_path):
    for name, content in FILES.items():
        (tmp_path / "served" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "served" / name).write_bytes(content)
    with Http(tmp_path / "served") as running:
        yield running


def test_two_downloads_at_once_fetch_each_file_once_and_keep_folders_apart(server, tmp_path):
    sources = [f"{server.url}/a/x_{{0..1}}.bin", f"{server.url}/b/x_0.bin"]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: td.download(sources, tmp_path / "out"), range(2))
    assert first == second == [str(tmp_path / "out" / name) for name in FILES]
    assert [Path(path).read_bytes() for path in first] == list(FILES.values())
    assert sum(count for _, _, count in server.sent) < 302_000


def test_a_broken_download_resumes_unless_the_object_has_changed(server, tmp_path):
    for out, content in (("same", FILES["a/x_0.bin"]), ("changed", os.urandom(300_000))):
        faults = iter([None, "drop"])
        server.fault = lambda name, start, faults=faults: next(faults, 404)
        with pytest.raises(td.ShardError, match="1 of 1 downloads failed"):
            td.download(f"{server.url}/a/x_0.bin", tmp_path / out)
        assert not (tmp_path / out / "x_0.bin").exists()
        if out == "changed":
            (server.folder / "a/x_0.bin").write_bytes(content)
        server.fault = lambda name, start: None
        assert Path(td.download(f"{server.url}/a/x_0.bin", tmp_path / out)[0]).read_bytes() == content
        assert server.sent[-1][1] == (150_000 if out == "same" else 0)
        assert not list((tmp_path / out).glob("*.partial"))


@pytest.mark.parametrize(("has_checksum", "start"), [(False, 0), (True, 150_000)])
def test_without_a_version_only_a_checksum_lets_a_download_resume(server, tmp_path, has_checksum, start):
    server.versions, faults = False, iter([None, "drop"])
    server.fault = lambda name, start: next(faults, 404)
    with pytest.raises(td.ShardError, match="1 of 1 downloads failed"):
        td.download(f"{server.url}/a/x_0.bin", tmp_path / "out")
    content = FILES["a/x_0.bin"] if has_checksum else os.urandom(300_000)
    (server.folder / "a/x_0.bin").write_bytes(content)
    server.fault = lambda name, start: None
    checksums = {"x_0.bin": hashlib.sha256(content).hexdigest()} if has_checksum else None
    (path,) = td.download(f"{server.url}/a/x_0.bin", tmp_path / "out", checksums=checksums)
    assert (Path(path).read_bytes(), server.sent[-1][1]) == (content, start)


def test_the_command_checks_sums_and_overwrites_nothing(server, tmp_path):
    sums = tmp_path / "SUMS"
    sums.write_text(f"{hashlib.sha256(FILES['a/x_0.bin']).hexdigest()}  x_0.bin\r\n{'0' * 32} *x_1.bin\r\n")
    done = tarred("download", f"{server.url}/a/x_[0..1].bin", tmp_path / "out", "--checksums", sums, check=False)
    assert done.returncode == 1
    assert f"x_1.bin gave has the md5 {hashlib.md5().hexdigest()}, not 0000" in done.stderr
    assert [path.name for path in (tmp_path / "out").glob("x*")] == ["x_0.bin"]
    with pytest.raises(td.ShardError, match="exists already, and has 300000 bytes where the server has 5"):
        td.download(f"{server.url}/b/x_0.bin", tmp_path / "out")


def test_a_tree_comes_from_s3(s3, tmp_path):
    s3fs.S3FileSystem(**s3).pipe({f"data/tree/{name}": content for name, content in FILES.items()})
    paths = td.download("s3://data/tree/**", tmp_path, storage_options=s3)
    assert {os.path.relpath(path, tmp_path): Path(path).read_bytes() for path in paths} == FILES


def test_without_a_size_the_bytes_are_kept_as_they_are_with_a_warning(tmp_path):
    (tmp_path / "a b.tar.gz").write_bytes(content := gzip.compress(b"data"))
    with Http(tmp_path, lengths=False) as server, pytest.warns(UserWarning, match="gives no size"):
        td.download(f"{server.url}/a%20b.tar.gz", tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == {"a b.tar.gz": content}
