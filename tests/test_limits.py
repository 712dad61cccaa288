"""Hostile sizes are refused quickly, in a process whose memory and CPU time are capped."""

import gzip
import io
import json
import os
import pickle
import resource
import struct
import tarfile

import numpy as np
import psutil
import pytest
import targets
from helpers import RATE, encode, noise, one_shard, write_tar
from hypothesis import given, settings
from hypothesis import strategies as st

import tarred_datasets as td

LINE = b'{"audio_filepath": "a.wav", "duration": 1, "x": %s}\n'


def refusal(action):
    """The error that `action` raises in a fork that may grow by 1 GB and work for 20 s."""
    td.from_config, td.TarredSampleDataset  # noqa: B018 (Imports are not counted.)
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 10**9,) * 2)
            resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
            action()
        except BaseException as error:
            os.write(theirs, f"{isinstance(error, td.TarredError)} {error!r:.2000}".encode())
        finally:
            os._exit(0)
    os.close(theirs)
    with open(ours) as said:
        verdict, _, message = said.read().partition(" ")
    assert (os.waitpid(child, 0)[1], verdict) == (0, "True"), message
    return message


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("a_{0..99999999999}.tar", "more than 1,000,000 paths"),
        ("{a,b}" * 40, "more than 1,000,000 paths"),
        ("{" + "0" * 4000 + "..999999}", "expands to more than"),
        ("{a," * 5000 + "}" * 5000, "do not pair up"),
        ("a_{0..999999}.tar", "1000 or more of the 1000000"),
    ],
    ids=range(5),
)
def test_patterns(pattern, message):
    assert message in refusal(lambda: td.TarredSampleDataset(pattern))


def zeros_gzipped(mebibytes):
    return gzip.compress(bytes(1 << 20)) * mebibytes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: LINE % (b"[" * 200_000 + b"]" * 200_000), "line 1: it is nested more than 100 deep"),
        (lambda: LINE % (b'{"a":\n' * 200_000 + b"1" + b"}" * 200_000), "malformed line"),
        (lambda: b"[" + b'{"a":[' * 200_000, "nested more than 100 deep"),
        (lambda: LINE % (b'"' + b"x" * (65 << 20) + b'"'), "line 1: it is longer than 64 MiB"),
        (lambda: b"".join(LINE % (b'1, "k%d": 1' % n) for n in range(50_000)), "over 1,000 different keys"),
        (lambda: zeros_gzipped(8000), "decompresses to more than 256 MiB"),
    ],
    ids=range(6),
)
def test_manifests(tmp_path, content, message):
    (tmp_path / "m.json").write_bytes(content())
    assert message in refusal(lambda: td.ASRAudioText(tmp_path / "m.json"))


def test_objects_whose_keys_are_data_cost_no_column_each(tmp_path):
    times = [{f"word{n}-{at}": at for at in range(20)} for n in range(2000)]
    (tmp_path / "m.json").write_bytes(b"".join(LINE % json.dumps(own).encode() for own in times))
    manifest = td.ASRAudioText(tmp_path / "m.json").manifest
    assert manifest.field["x"](1999) == times[1999]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize("text", [LAUGHS, "a: " + "[" * 200 + "]" * 200, "a: &a [*a]"], ids=range(3))
def test_yaml(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    for read in (td.from_config, td.TarredSampleDataset):
        assert "over 64 deep or has over 200,000 values" in refusal(lambda read=read: read(tmp_path / "a.yaml"))


def test_lines_of_text(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"x" * (1 << 20)) * 4000)
    assert "line 1 is longer than" in refusal(lambda: td.pack_text(tmp_path / "a.txt.gz", tmp_path, train_vocab_size=9))


def test_shards_and_members(tmp_path):
    (tmp_path / "bomb.tar.gz").write_bytes(zeros_gzipped(8000))
    assert "decompresses to more than" in refusal(lambda: td.TarredSampleDataset(tmp_path / "bomb.tar.gz"))
    inner = write_tar(tmp_path / "inner.tar", {"a.json.gz": zeros_gzipped(8000)})
    assert "decompresses to more than" in refusal(lambda: td.TarredSampleDataset(inner, decode=True)[0])
    info = tarfile.TarInfo("a.bin")
    info.size = 1 << 36
    (tmp_path / "huge.tar").write_bytes(info.tobuf(tarfile.GNU_FORMAT))
    os.truncate(tmp_path / "huge.tar", info.size + 10240)
    assert "at most 2 GiB are read at once" in refusal(lambda: td.TarredSampleDataset(tmp_path / "huge.tar")[0])


def test_audio_headers(tmp_path):
    flac, wav = encode(noise(RATE), format="FLAC"), encode(noise(10 * RATE))
    claims = {
        "damaged or cut|cannot be decoded": flac[:22] + struct.pack(">I", 2**31 - 1) + flac[26:],
        "past the limits": flac[:21] + bytes([flac[21] | 15]) + flac[22:],
        "claims a rate of 2 Hz": wav[:24] + struct.pack("<I", 2) + wav[28:],
    }
    for number, (messages, data) in enumerate(claims.items()):
        dataset = one_shard(tmp_path / str(number), {"a.wav": data, "b.wav": wav}, ["a.wav", *["b.wav"] * 7])
        said = refusal(lambda dataset=dataset: next(iter(td.Loader(dataset, batch_size=8))))
        assert any(message in said for message in messages.split("|"))


def npy_claiming(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(80)


def folded(levels):
    value = [1] * 999
    for _ in range(levels):
        value = [value] * 999
    return value


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.npy", npy_claiming((10**12,)), "too few for its shape"),
        ("a.pkl", b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".", "claims a length"),
        ("a.pkl", b"\x80\x04})" + b"\x85" * 10**6 + b"K\1s.", "nested past all measure"),
        ("a.pkl", b"\x80\x04})" + b"2\x86" * 60 + b"K\1s.", "nested past all measure"),
        ("a.pkl", pickle.dumps(folded(4)), "not a vector of token IDs"),
        # The frame ends inside a string, past which the unpickler would take the rest for opcodes.
        ("a.pkl", b"\x80\x04\x95\x03" + bytes(7) + b"C\x02_C\x06r\xff\xff\xff\x7f..", "byte 11 claims a length"),
    ],
    ids=range(6),
)
def test_arrays_and_pickles(tmp_path, name, data, message):
    tar = write_tar(tmp_path / "text_0.tar", {name: data})
    (tmp_path / "metadata.json").write_text("{}")
    tokenizer = type("Tokenizer", (), {"pad_id": 0})
    assert message in refusal(lambda: td.TarredL2RLanguageModelingDataset(tar, tmp_path / "metadata.json", tokenizer))


def test_silence_and_many_tuples_are_within_the_limits(tmp_path):
    silent = one_shard(tmp_path, {"a.flac": encode(np.zeros(60 * RATE), format="FLAC")}, ["a.flac"])
    assert len(silent[0][0]) == 60 * RATE
    value = {(n, "x"): (np.arange(n).tolist(), np.float32(n)) for n in range(200)}
    assert (
        td.TarredSampleDataset(write_tar(tmp_path / "a.tar", {"a.pkl": pickle.dumps(value)}), decode=True)[0]["pkl"]
        == value
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", targets.TARGETS)
def test_the_fuzz_targets_take_their_seeds_and_raise_only_our_errors_for_others(name):
    parse, seeds = targets.TARGETS[name][0], targets.TARGETS[name][1]()
    parse(seeds[name == "npy"])

    @settings(max_examples=60)
    @given(st.sampled_from(seeds), st.integers(0, 9999), st.binary(max_size=4), st.integers(0, 4))
    def mutated(seed, at, new, cut):
        targets.attempt(name, seed[: at % len(seed)] + new + seed[at % len(seed) + cut :])

    mutated()
