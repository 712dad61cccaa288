"""Where a checksum is stored, damaged bytes never become a sample."""

import io
import os
import shutil

import numpy as np
import pytest
import servers
from helpers import (
    RATE,
    WORDS,
    assert_same,
    command,
    encode,
    noise,
    spy_on_reads,
    train_tokenizer,
    write_lines,
    write_tar,
)

import tarred_datasets as td
from tarred_datasets.audio.decode import decode
from tarred_datasets.engine.deferred import Deferred, realise
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.files import OpenFiles, describe

MISMATCH = "has changed since it was packed"


def flip(tar, name, at, keep_time=False):
    """Flip one bit of a member. A negative `at` counts from its end. Twice gives the sound tar again."""
    index, status = index_of(describe(str(tar)), Storage()), os.stat(tar)
    span = index.span(index.names.index(name))
    with open(tar, "r+b") as file:
        file.seek(span.start + at % span.size)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 2]))
    os.utime(tar, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keep_time else 10**10)))


def take_checksums(tar):
    assert command("index", tar, "--checksums", "--workers", 1).exit_code == 0
    return tar


def speech(folder, format="WAV", frames=100_000, **line):
    clips = {f"{name}.{format.lower()}": encode(noise(frames, seed), format=format) for seed, name in enumerate("abc")}
    lines = [{"audio_filepath": name, "duration": frames / RATE, "text": "a"} | line for name in clips]
    return take_checksums(write_tar(folder / "audio_0.tar", clips)), write_lines(folder / "lines.json", lines)


def clips(tar, manifest, **options):
    return td.TarredAudioToCharDataset(tar, manifest, ["a"], RATE, **options)


def batches(dataset, size=3):
    return list(td.Loader(dataset, batch_size=size, shuffle=False))


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG"])
@pytest.mark.parametrize("at", [1, 24, 41, 5000, -1])
@pytest.mark.parametrize("line", [{}, {"duration": 6.24}, {"offset": 1, "duration": 1}], ids=["whole", "most", "part"])
def test_a_flipped_bit_anywhere_in_a_clip_raises(tmp_path, format, at, line):
    tar, manifest = speech(tmp_path, format, **line)
    flip(tar, f"b.{format.lower()}", at)
    with pytest.raises(td.ShardError, match=rf"'b\.\w+' in .*audio_0.tar {MISMATCH}"):
        batches(clips(tar, manifest))


@pytest.mark.parametrize("keep_time", [False, True])
def test_a_damaged_clip_is_skipped_or_served_on_request(tmp_path, keep_time):
    tar, manifest = speech(tmp_path)
    flip(tar, "b.wav", 5000, keep_time)
    assert len(batches(clips(tar, manifest, on_error="skip"))[0][0]) == 2
    assert len(batches(clips(tar, manifest, verify_checksums=False))[0][0]) == 3


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "DOUBLE"])
def test_a_whole_wav_stays_deferred_and_is_read_once(tmp_path, monkeypatch, subtype):
    samples = noise(200_000)
    tar = take_checksums(write_tar(tmp_path / "a.tar", {"a.wav": encode(samples, subtype=subtype)}))
    index = index_of(describe(str(tar)), Storage())
    reads = spy_on_reads(monkeypatch)
    with OpenFiles() as files:
        clip, _ = decode(index.member(0, files))
        assert index.crcs[0] is not None and isinstance(clip, Deferred)
        np.testing.assert_array_equal(realise(clip, np.float32), samples)
    assert index.sizes[0] <= sum(size for _, size in reads) < index.sizes[0] + 1000


def test_checksums_that_are_taken_or_removed_later_count(tmp_path):
    tar, manifest = speech(tmp_path)
    shutil.rmtree(tmp_path / "tarred_index")
    batches(clips(tar, manifest))
    take_checksums(tar)
    flip(tar, "b.wav", 5000, keep_time=True)
    with pytest.raises(td.ShardError, match=MISMATCH):
        batches(clips(tar, manifest))
    shutil.rmtree(tmp_path / "tarred_index")
    batches(clips(tar, manifest))


def test_the_checksums_of_another_tar_are_not_used(tmp_path):
    tar = take_checksums(write_tar(tmp_path / "a.tar", {"a.txt": b"old", "b.txt": b"b"}))
    write_tar(tar, {"a.txt": b"new", "c.txt": b"c"})
    with pytest.warns(UserWarning, match="was made for another tar"):
        assert td.TarredSampleDataset(tar)[0]["txt"] == b"new"


@pytest.mark.parametrize(("name", "at"), [("b.npy", -1), ("b.npy", 20), ("b.txt", 0), ("b.wav", 99)])
def test_every_member_of_a_sample_is_checked(tmp_path, name, at):
    np.save(array := io.BytesIO(), np.arange(9))
    parts = {"npy": array.getvalue(), "txt": b"one\ntwo", "wav": encode(noise(999))}
    members = {f"{key}.{kind}": data for key in "ab" for kind, data in parts.items()}
    flip(tar := take_checksums(write_tar(tmp_path / "a.tar", members)), name, at)
    for options in ({}, {"decode": True}, {"lines": "txt"}):
        with pytest.raises(td.ShardError, match=MISMATCH):
            list(td.TarredSampleDataset(tar, **options))
    assert len(list(td.TarredSampleDataset(tar, lines="txt", verify_checksums=False))) == 4
    if name != "b.npy":
        with pytest.raises(td.ShardError, match=MISMATCH):
            list(td.AudioDataset(tar, sample_rate=RATE))


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"{a} {b} {c}\n" for a in WORDS for b in WORDS for c in WORDS) * 2)
    tokenizer = train_tokenizer(tmp_path / "tokenizer")
    return td.pack_text(tmp_path / "in.txt", tmp_path / "out", tokenizer=tokenizer, workers=1, progress=False)


@pytest.mark.parametrize("name", ["chunk_0.tokens.npy", "chunk_0.borders.npy"])
@pytest.mark.parametrize("at", [3, -1])
def test_one_window_notices_damage_anywhere_in_its_chunk(tokens, name, at):
    flip(tokens.shards[0], name, at)
    windows = [td.TarredL2RLanguageModelingDataset] if "tokens" in name else []
    for kind in [td.TarredSentenceDataset, td.TarredDocumentDataset, *windows]:
        with pytest.raises(td.ShardError, match=MISMATCH):
            kind(tokens.shards, tokens.metadata, None)[0]


def heal_on_second_fetch(server, tar, name, at):
    """Damage a member until the server has sent it once."""
    index = index_of(describe(str(tar)), Storage())
    span = index.span(index.names.index(name))
    place, sound = span.start + at % span.size, tar.read_bytes()
    flip(tar, name, at, keep_time=True)

    def fault(*_):
        if any(own == tar.name and start <= place < start + count and count > 512 for own, start, count in server.sent):
            status = os.stat(tar)
            with open(tar, "r+b") as file:
                file.write(sound)
            os.utime(tar, ns=(status.st_atime_ns, status.st_mtime_ns))

    server.fault = fault


@pytest.mark.parametrize("at", [24, 41, -1])
@pytest.mark.parametrize("line", [{}, {"offset": 1, "duration": 1}], ids=["whole", "part"])
def test_a_bad_copy_is_fetched_again(tmp_path, at, line):
    tar, manifest = speech(tmp_path, **line)
    expected = batches(clips(tar, manifest))
    with servers.Http(tmp_path) as server:
        heal_on_second_fetch(server, tar, "b.wav", at)
        assert_same(batches(clips(f"{server.url}/{tar.name}", manifest, cache_dir=tmp_path / "cache")), expected)


def test_a_part_that_is_fetched_anew_is_checked_anew(tmp_path):
    tar = take_checksums(write_tar(tmp_path / "a.tar", {"a.bin": bytes(300_000)}))
    with servers.Http(tmp_path) as server, OpenFiles() as files:
        storage = Storage(tmp_path / "cache")
        member = index_of(storage.describe(f"{server.url}/a.tar"), storage).member(0, files)
        assert member.read(200_000, 10) == bytes(10)
        files.discard(member.file, member.start, member.start + member.size)
        flip(tar, "a.bin", 200_005, keep_time=True)
        with pytest.raises(td.ShardError, match=r"in a fresh copy too.*tarred cache --clear"):
            member.read(200_000, 10)


def test_a_damaged_chunk_is_not_fetched_for_each_of_its_windows(tokens, tmp_path):
    flip(tar := tokens.shards[0], "chunk_0.tokens.npy", -1, keep_time=True)
    with servers.Http(tmp_path / "out") as server:
        dataset = td.TarredSentenceDataset(None, f"{server.url}/metadata.json", None, on_error="skip")
        assert list(dataset.select(range(50))) == []
        assert server.shard_bytes() < 5 * os.path.getsize(tar)


def damage_once(monkeypatch, place):
    """Flip a bit of a shard the first time that it is fetched with more than its block."""
    own, due = Remote.stream, [place]

    def stream(remote, start=0, stop=-1):
        data = bytearray(b"".join(own(remote, start, stop)))
        if remote.url.endswith(".tar") and due and start <= place < start + len(data) and len(data) > 512:
            data[due.pop() - start] ^= 1
        yield bytes(data)

    monkeypatch.setattr(Remote, "stream", stream)
    return due


def test_a_header_that_arrives_damaged_is_scanned_again(tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", {"a.bin": bytes(512), "b.bin": b"b"})
    due = damage_once(monkeypatch, 1025)
    with servers.Http(tmp_path) as server:
        storage = Storage(tmp_path / "cache")
        index = index_of(storage.describe(f"{server.url}/a.tar"), storage)
    assert (index.names, index.damage, due) == (["a.bin", "b.bin"], "", [])


def test_a_probe_that_arrives_damaged_is_repeated(tmp_path):
    take_checksums(write_tar(tmp_path / "a.tar", {"a.bin": b"a"}))
    with servers.Http(tmp_path) as server:
        storage = Storage(tmp_path / "cache")
        shard = storage.describe(f"{server.url}/a.tar")
        shard.origin.facts = shard.origin.facts._replace(head=b"?" * 512)
        assert index_of(shard, storage).crcs[0] is not None


def test_a_chunk_header_that_arrives_damaged_is_fetched_again(tokens, tmp_path, monkeypatch):
    index = index_of(describe(str(tokens.shards[0])), Storage())
    with OpenFiles() as files:
        member = index.member(index.names.index("chunk_0.tokens.npy"), files)
        due = damage_once(monkeypatch, member.start + member.head(128).index(b",)") - 1)
    with servers.Http(tmp_path / "out") as server:
        dataset = td.TarredSentenceDataset(None, f"{server.url}/metadata.json", None)
        assert_same(dataset[0], td.TarredSentenceDataset(tokens.shards, tokens.metadata, None)[0])
    assert not due


def test_checksums_beside_a_shard_of_unknown_size_give_a_warning(tmp_path):
    take_checksums(write_tar(tmp_path / "a.tar", {"a.txt": b"a"}))
    with servers.Http(tmp_path, lengths=False) as server, pytest.warns(UserWarning, match="does not tell the size"):
        assert td.TarredSampleDataset(f"{server.url}/a.tar")[0]["txt"] == b"a"


@pytest.mark.parametrize("channels", [1, 2])
def test_a_short_part_of_a_long_flac_is_read_alone_and_is_never_wrong(tmp_path, monkeypatch, channels):
    samples = noise(60 * RATE, channels=channels)
    tar = take_checksums(write_tar(tmp_path / "a.tar", {"a.flac": encode(samples, format="FLAC")}))

    def part():
        with OpenFiles() as files:
            return realise(decode(index_of(describe(str(tar)), Storage()).member(0, files), 30, 1)[0], np.float32)

    size, outcomes = index_of(describe(str(tar)), Storage()).sizes[0], set()
    reads = spy_on_reads(monkeypatch)
    np.testing.assert_array_equal(part(), samples[30 * RATE : 31 * RATE])
    assert size > 1 << 20 and sum(count for _, count in reads) < size / 4
    for at in [*range(0, 100, 2), *range(size // 2 - 20_000, size // 2 + 60_000, 4001)]:
        flip(tar, "a.flac", at, keep_time=True)
        try:
            np.testing.assert_array_equal(part(), samples[30 * RATE : 31 * RATE])
            outcomes.add("right")
        except (td.DecodeError, td.ShardError):
            outcomes.add("raised")
        flip(tar, "a.flac", at, keep_time=True)
    assert outcomes == {"right", "raised"}
