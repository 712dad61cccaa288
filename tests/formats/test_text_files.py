"""Every text input takes the same compressions, encodings and storage options."""

import bz2
import gzip
import hashlib
import json
import lzma

import pyarrow as pa
import pytest
from helpers import command, corpus, encode, noise, read_lines, write_tar
from servers import Http

import tarred_datasets as td
from tarred_datasets.formats.text_files import read_text, stream_lines, universal_lines, utf8_blocks
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import describe
from tarred_datasets.storage.member import Member

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
LINE = b'{"audio_filepath": "%s", "duration": 1}\n'


class Numbers:
    pad_id, bos_id, eos_id = 0, 1, 2

    def text_to_ids(self, text):
        return [int(word) if word.isdecimal() else 3 for word in text.split()]


def documents(packed):
    dataset = td.TarredSentenceDataset(None, packed.metadata, None)
    return [dataset[row][0].tolist()[1:-1] for row in range(len(dataset))]


def streamed(data):
    return list(stream_lines(Member.of_bytes(data, "a.txt")))


@pytest.mark.parametrize("suffix", COMPRESS)
def test_text_is_packed_from_any_compression_in_a_folder_or_a_tar(tmp_path, suffix):
    files = {"a.txt": b"4 5\n", "b.tsv": b"6\t99\n", "c.jsonl": b'{"text": "7"}\n'}
    files = {f"{name}.{suffix}": COMPRESS[suffix](data) for name, data in files.items()}
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).write_bytes(data)
    for source in (tmp_path / "in", write_tar(tmp_path / "in.tar", files)):
        assert documents(td.pack_text(source, f"{source}-out", tokenizer=Numbers())) == [[4, 5], [6], [7]]


@pytest.mark.parametrize("suffix", COMPRESS)
def test_manifests_and_shard_lists_are_known_under_any_compression(tmp_path, suffix):
    (tmp_path / f"m.jsonl.{suffix}").write_bytes(COMPRESS[suffix](LINE % b"a.wav"))
    assert [entry.audio_file for entry in td.ASRAudioText(tmp_path)] == ["a.wav"]
    write_tar(tmp_path / "a.tar", {"x.txt": "né".encode("utf-32")})
    (tmp_path / f"s.yaml.{suffix}").write_bytes(COMPRESS[suffix]("datasets: [{shards: a.tar}]".encode("utf-32")))
    assert td.TarredSampleDataset(tmp_path / f"s.yaml.{suffix}", decode=True)[0]["txt"] == "né"


def test_a_compressed_copy_in_a_folder_is_not_read_as_well(tmp_path):
    (tmp_path / "a.json").write_bytes(LINE % b"a")
    for name in ("a.json.zst", "b.json.gz", "b.json.xz", "c.json.bz2"):
        (tmp_path / name).write_bytes(COMPRESS[name.rpartition(".")[2]](LINE % name[0].encode()))
    assert [entry.audio_file for entry in td.ASRAudioText(tmp_path)] == ["a", "b", "c"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_and_characters_may_cross_the_pieces_that_are_read(tmp_path, encoding, end):
    lines = ["a上\u2028b", "", "é😀" * 400_000, "last"]
    (tmp_path / "a.txt").write_bytes(data := end.join(lines).encode(encoding))
    assert streamed(data) == lines
    assert read_text(str(tmp_path / "a.txt")) == end.join(lines)
    file = describe(str(tmp_path / "a.txt"))
    assert "".join(universal_lines(file)) == "\n".join(lines)
    assert b"".join(utf8_blocks(file, 1)) == end.join(lines).encode()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_were_joined_lose_their_marks_and_come_in_blocks(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(("é" * 999 + "\n").encode(encoding) * 2000)
    file = describe(str(tmp_path / "a.txt"))
    assert set(universal_lines(file)) == {"é" * 999 + "\n"}
    assert max(map(len, utf8_blocks(file, 1 << 20))) < 2 << 20


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\n" * 700_000 + b"caf\xe9\n", "line 700001 is not UTF-8"),
        (b"abcdef\r\n" * 1024 + b"\xe9\r\n", "line 1025 is not UTF-8"),
        (b"\xef\xbb\xbfa\rb\rcaf\xe9\r", "line 3 is not UTF-8"),
        ("a\n上\nb".encode("utf-16")[:-1], "line 3 is not UTF-16-LE"),
    ],
    ids=range(4),
)
def test_bytes_that_are_not_text_are_named_with_their_line(tmp_path, data, message):
    (tmp_path / "a.txt").write_bytes(data)
    file = describe(str(tmp_path / "a.txt"))
    for read in (lambda: streamed(data), lambda: read_text(file), lambda: list(universal_lines(file))):
        with pytest.raises(td.ManifestError, match=rf"a\.txt, {message}\. Save the file as UTF-8\.$"):
            read()


def test_a_path_from_a_data_file_is_never_a_command(tmp_path):
    with pytest.raises(td.ManifestError, match="cannot be read"):
        read_text(f"pipe:touch {tmp_path}/ran", Storage())
    assert not (tmp_path / "ran").exists()


def test_text_packing_sends_the_callers_headers(tmp_path):
    (tmp_path / "a.tsv.bz2").write_bytes(bz2.compress(b"4 5\t6\n"))
    options = {"storage_options": {"headers": {"X-Token": "dummy"}}, "tokenizer": Numbers()}
    with Http(tmp_path) as server:
        url = f"{server.url}/a.tsv.bz2"
        assert documents(td.pack_text(url, tmp_path / "lm", **options)) == [[4, 5]]
        pairs = td.pack_translation(url, url, tmp_path / "mt", **options)
        flags = "--train-vocab-size", 20, "--storage-options", json.dumps(options["storage_options"])
        assert command("pack-text", url, tmp_path / "cli-lm", *flags).exit_code == 0
        assert command("pack-translation", url, url, tmp_path / "cli-mt", *flags).exit_code == 0
    assert {headers["X-Token"] for headers in server.headers} == {"dummy"}
    assert td.TarredTranslationDataset(None, pairs.metadata, None, None)[0][4].tolist() == [6, 2]


def test_checksums_and_labels_may_be_remote_compressed_and_in_utf_16(tmp_path):
    (tmp_path / "é.bin").write_bytes(b"data")
    (tmp_path / "SUMS.xz").write_bytes(lzma.compress(f"{hashlib.md5(b'data').hexdigest()}  é.bin\r\n".encode("utf-16")))
    (tmp_path / "labels.txt.gz").write_bytes(gzip.compress("abcdefghijklmnopqrstuvwxyz' ".encode("utf-16")))
    (tmp_path / "few.txt").write_text("#")
    data, options = corpus(tmp_path / "data", [2]), {"headers": {"X-Token": "dummy"}}
    with Http(tmp_path) as server:
        sums = f"{server.url}/SUMS.xz"
        td.download(f"{server.url}/%C3%A9.bin", tmp_path / "out", checksums=sums, storage_options=options)
        verify = "verify", tmp_path / "data", data.manifest, "--quick", "--storage-options", json.dumps(options)
        assert command(*verify, "--labels", f"{server.url}/labels.txt.gz").exit_code == 0
        assert command(*verify, "--labels", f"{server.url}/few.txt").exit_code == 1
    assert (tmp_path / "out/é.bin").read_bytes() == b"data"
    assert {headers["X-Token"] for headers in server.headers} == {"dummy"}


def test_a_samples_text_may_be_bytes(tmp_path):
    audio = encode(noise(99))
    packed = td.pack([{"wav": audio, "txt": "né".encode("utf-16")}], tmp_path / "out")
    assert read_lines(packed.manifest)[0]["text"] == "né"
    with pytest.raises(td.ManifestError, match="sample 0: its 'txt', line 1 is not UTF-8"):
        td.pack([{"wav": audio, "txt": b"n\xe9"}], tmp_path / "other")
