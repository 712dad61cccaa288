"""WebDataset's and WeNet's shards as speech: stated durations, samples of several clips, and lists of shards."""

import gzip
import json

import numpy as np
import pytest
import servers
from helpers import LABELS, RATE, assert_covers_and_resumes, encode, noise, tone, write_tar

import tarred_datasets as td
from tarred_datasets.catalogs import tar_clips

SECONDS = [1.0 + number / 8 for number in range(10)]


def speech(data, **options):
    return td.AudioDataset(data, sample_rate=RATE, **options)


def emilia(path, stated):
    members = {}
    for number, (seconds, duration) in enumerate(zip(SECONDS, stated, strict=True)):
        key = f"EN_B00000_S00000_W{number:06}"
        line = {"id": key, "wav": f"EN_B00000/EN_B00000_S00000/mp3/{key}.mp3", "text": " A b.", "duration": duration}
        members[f"{key}.json"] = json.dumps(line | {"speaker": key[:16], "language": "en", "dnsmos": 3.2}).encode()
        members[f"{key}.mp3"] = encode(tone(seconds), format="MP3")
    return write_tar(path / "EN/EN-B000000.tar", members)


@pytest.fixture
def probes(monkeypatch):
    found, probe = [], tar_clips.probe
    monkeypatch.setattr(tar_clips, "probe", lambda member: found.append(member.name) or probe(member))
    return found


def test_stated_durations_spare_measuring_and_hold_the_caps(tmp_path, probes):
    stated = [seconds - 0.05 for seconds in SECONDS]
    dataset = speech(emilia(tmp_path, stated).parent, fields=["text", "speaker", "language", "duration"])
    assert len(probes) <= 3
    assert [float(sample["duration"]) for sample in dataset] == pytest.approx(stated)
    assert [len(sample["audio"]) for sample in dataset] == [round(seconds * RATE) for seconds in stated]
    assert (dataset[0]["text"], dataset[0]["language"]) == (" A b.", "en")
    assert_covers_and_resumes(dataset, [f"EN_B00000_S00000_W{number:06}" for number in range(10)], batch_duration=4.5)


@pytest.mark.parametrize(
    "stated",
    [[600] * 10, [1000 * own for own in SECONDS], [*SECONDS[:6], 0.2, *SECONDS[7:]], [*SECONDS[:9], 60], ["x"] * 10],
    ids=["the source's", "milliseconds", "one too short", "one too long", "no number"],
)
def test_wrong_durations_are_measured(tmp_path, stated):
    dataset = speech(emilia(tmp_path, stated), fields=["duration"])
    assert [float(sample["duration"]) for sample in dataset] == pytest.approx(SECONDS)
    assert [len(sample["audio"]) for sample in dataset] == [seconds * RATE for seconds in SECONDS]


def test_nemos_classes_keep_their_measured_lines(tmp_path):
    dataset = td.TarredAudioToCharDataset(emilia(tmp_path, [own - 0.05 for own in SECONDS]), None, LABELS, RATE)
    assert [int(sample[1]) for sample in dataset] == [seconds * RATE for seconds in SECONDS]


def clips(*names):
    return {name: b"a" if name.endswith(".txt") else encode(noise(4000, at)) for at, name in enumerate(names)}


def test_the_clips_of_a_sample_are_one_line(tmp_path):
    members = clips("a.noisy.wav", "a.clean.wav", "a.txt", "b.clean.wav", "b.noisy.wav", "b.txt")
    tar = write_tar(tmp_path / "a.tar", members)
    dataset = speech(tar, audio={"noisy": "noisy", "clean": "clean"})
    assert [sample["key"] for sample in dataset] == ["a", "b"]
    np.testing.assert_array_equal(dataset.get("a")["noisy"], noise(4000, 0))
    np.testing.assert_array_equal(dataset.get("b")["clean"], noise(4000, 3))
    assert len(td.TarredAudioToCharDataset(tar, None, LABELS, RATE)) == 4


def test_a_further_clip_keeps_its_own_length_and_its_channels(tmp_path):
    members = clips("a.wav", "a.mic.1.wav", "a.mic.0.wav") | {"a.voice.wav": encode(noise(9000))}
    tar = write_tar(tmp_path / "a.tar", members)
    (sample,) = speech(tar, audio={"audio": "audio_filepath", "voice": "voice", "mic": "mic"}, channel_selector=None)
    np.testing.assert_array_equal(sample["audio"], noise(4000, 0))
    np.testing.assert_array_equal(sample["voice"], noise(9000))
    np.testing.assert_array_equal(sample["mic"], np.column_stack([noise(4000, 2), noise(4000, 1)]))


@pytest.mark.parametrize(
    "names",
    [
        ["s.a.wav", "s.a.txt", "s.b.wav", "s.b.txt"],
        ["s.001.wav", "s.002.wav"],
        ["s.wav", "s.flac"],
        [f"talk.part{number}.wav" for number in range(9)],
    ],
)
def test_clips_that_only_share_a_stem_stay_apart(tmp_path, names):
    assert len(speech(write_tar(tmp_path / "a.tar", clips(*names)))) == sum(".txt" not in name for name in names)


@pytest.fixture
def wenet(tmp_path):
    for shard in range(3):
        write_tar(tmp_path / f"shards/shards {{{shard}}}.tar", clips(f"u.{shard}.txt", f"u.{shard}.wav"))
    return tmp_path


@pytest.mark.parametrize(
    "saved",
    [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")],
)
def test_a_list_names_shards_in_its_own_order(wenet, saved):
    with servers.Http(wenet) as server:
        lines = f"{wenet}/shards/shards {{2}}.tar\n\nshards/shards {{0}}.tar \n{server.url}/shards/shards%20%7B1%7D.tar"
        (wenet / "data.list").write_bytes(saved(lines))
        assert [sample["key"] for sample in speech(wenet / "data.list")] == ["u.2", "u.0", "u.1"]
        assert len(td.TarredAudioToCharDataset(str(wenet / "data.list"), None, LABELS, RATE)) == 3


def test_a_remote_list_names_shards_beside_it(tmp_path):
    write_tar(tmp_path / "shards/a.tar", clips("u.txt", "u.wav"))
    (tmp_path / "data.list.gz").write_bytes(gzip.compress(b"./shards/a.tar\n"))
    with servers.Http(tmp_path) as server:
        assert [sample["text"] for sample in speech(f"{server.url}/data.list.gz")] == ["a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no shards"),
        ("\nshards/gone.tar", "line 2 lists 'shards/gone.tar', which is not there"),
        ('{"key": "a", "wav": "a.wav", "txt": "b"}', "line 1 is not the path or URL of a tar.*tarred pack"),
        ("pipe:cat a.tar", "line 1 is not the path or URL of a tar"),
    ],
)
def test_a_bad_list_is_refused_by_line(wenet, text, message):
    (wenet / "data.list").write_text(text)
    with pytest.raises(td.ShardError, match=message):
        speech(wenet / "data.list")


def test_a_shard_that_is_listed_twice_is_reported(wenet):
    (wenet / "data.list").write_text("shards/shards {0}.tar\n" * 2)
    with pytest.warns(UserWarning, match="lists a shard again"):
        assert len(speech(wenet / "data.list")) == 1


def test_a_sidecar_cannot_set_the_keys_that_name_and_place_its_clip(tmp_path):
    described = json.dumps({"text": "a", "_sample_id": 7, "_fault": 3, "_tar": "b.tar"}).encode()
    tars = [write_tar(tmp_path / f"{n}.tar", {f"{n}.wav": encode(noise(5)), f"{n}.json": described}) for n in "ab"]
    assert [sample["key"] for sample in td.AudioDataset(tars, sample_rate=RATE)] == ["a", "b"]
