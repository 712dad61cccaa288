"""`AudioDataset.crops` and `windows`."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from helpers import (
    RATE,
    assert_covers_and_resumes,
    assert_same,
    corpus,
    encode,
    flat,
    noise,
    read_lines,
    spy_on_reads,
    write_lines,
    write_tar,
)
from made_up import force_large

import tarred_datasets as td
from tarred_datasets.catalogs.nemo.windows import WindowRows, Windows


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clips of 1/32 to 13/32 s."""
    folder = tmp_path_factory.mktemp("data")
    return corpus(folder, [5, 2, 6], seconds=lambda at: (1 + at * 7 % 13) / 32, extra=lambda at: {"speaker": at // 2})


def recording(folder, samples, rate=RATE, format="WAV", options=None, **line):
    name = f"talk.{format.lower()}"
    write_tar(folder / "audio_0.tar", {name: encode(samples, rate, format)})
    line = {"audio_filepath": name, "duration": len(samples) / rate} | line
    write_lines(folder / "tarred_audio_manifest.json", [line])
    return td.AudioDataset(folder, sample_rate=RATE, **options or {})


def part_of(whole, sample):
    return torch.as_tensor(whole[int(sample["offset"] * RATE) :][: len(sample["audio"])])


def keys_of(dataset):
    return [sample["key"] for sample in dataset]


def offsets_by_key(loader):
    return {key: offset for batch in loader for key, offset in zip(batch["key"], batch["offset"].tolist(), strict=True)}


def test_a_crop_is_the_clip_from_its_offset_on_and_a_shorter_clip_is_whole(data):
    for index, sample in enumerate(data.dicts(fields=["duration"]).crops(0.125)):
        assert len(sample["audio"]) == min(2000, len(data.audio(index))) == sample["duration"] * RATE
        assert_same(sample["audio"], part_of(data.audio(index), sample))
        assert sample["key"] == f"u{index}"


def test_crops_follow_from_the_seed_and_the_epoch_and_not_from_the_batches(data):
    crops = data.dicts().crops(0.125)
    loader = td.Loader(crops, batch_size=4)
    first, second = offsets_by_key(loader), offsets_by_key(loader)
    assert first == offsets_by_key(td.Loader(crops, batch_size=3, shuffle=True, num_workers=2))
    assert first == {key: crops.get(key)["offset"] for key in first}
    assert first != second
    assert first != offsets_by_key(td.Loader(crops, batch_size=4, seed=1))


def test_each_use_of_a_clip_has_its_own_crop_and_any_place_can_be_drawn(tmp_path):
    crops = recording(tmp_path, noise(8000), offset=0.25, duration=103 / RATE).crops(100 / RATE)
    for loader in [td.Loader(crops.resampled(64), batch_size=8), td.Loader(crops, batch_size=1, steps=64)]:
        assert {int(offset * RATE) for batch in loader for offset in batch["offset"].tolist()} == {
            4000,
            4001,
            4002,
            4003,
        }


@pytest.mark.parametrize(
    ("seconds", "hop", "expected"),
    [
        (0.4, None, ["0-0.4", "0.4-0.8", "0.8-1"]),
        (0.5, None, ["0-0.5", "0.5-1"]),
        (0.5, 0.3, ["0-0.5", "0.3-0.8", "0.6-1"]),
        (0.1, 0.5, ["0-0.1", "0.5-0.6"]),
        (2, 0.1, ["0-1"]),
    ],
)
def test_windows_run_to_the_end_of_the_lines_own_segment(tmp_path, seconds, hop, expected):
    whole = noise(2 * RATE)
    windows = recording(tmp_path, whole, offset=0.5, duration=1).windows(seconds, hop)
    assert keys_of(windows) == [f"talk@{times}" for times in expected]
    for times in expected:
        start, stop = (round((0.5 + float(time)) * RATE) for time in times.split("-"))
        sample = windows.get(f"talk@{times}")
        assert_same(sample["audio"], torch.from_numpy(whole[start:stop]))
        assert sample["offset"] == pytest.approx(start / RATE)
    assert windows.get("talk")["offset"] == 0.5
    with pytest.raises(KeyError):
        windows.get("talk@0.05-0.1")


def test_windows_cover_every_frame_and_none_is_needless():
    rng = np.random.default_rng(0)
    for size, hop, frames in rng.integers(1, 30, (500, 3)).tolist():
        seconds = np.repeat(*Windows(size, hop, 1).costs(np.array([frames])))
        stops = np.arange(len(seconds)) * hop + seconds
        assert (seconds[:-1] == size).all()
        assert (stops[:-1] < frames).all()
        assert 0 < seconds[-1] <= size
        assert stops[-1] == frames or (hop > size and len(seconds) * hop >= frames)


@pytest.mark.parametrize(
    ("format", "rate"), [("FLAC", RATE), ("WAV", 8000), ("FLAC", 44100), ("OGG", 48000), ("MP3", 22050)]
)
def test_windows_put_together_are_the_clip_at_any_rate(tmp_path, format, rate):
    whole = recording(tmp_path, noise(2 * rate), rate, format)
    together = torch.cat([sample["audio"] for sample in whole.windows(0.3001)])
    torch.testing.assert_close(together, whole[0]["audio"][: 2 * RATE], rtol=0, atol=0 if rate == RATE else 1e-5)


def test_only_the_part_is_read(tmp_path, monkeypatch):
    whole = recording(tmp_path, noise(60 * RATE))
    reads = spy_on_reads(monkeypatch)
    assert len(whole.crops(1)[0]["audio"]) == len(whole.windows(1)[30]["audio"]) == RATE
    assert 4 * RATE <= sum(size for _, size in reads) < 8 * RATE


def test_clips_of_unknown_length_are_measured(tmp_path):
    whole = recording(tmp_path, noise(RATE), offset=0.25, duration=None)
    assert keys_of(whole.windows(0.5)) == ["talk@0-0.5", "talk@0.5-0.75"]
    assert 0.25 <= whole.crops(0.5)[0]["offset"] <= 0.5
    assert whole.crops(0.5).cost("duration").tolist() == [0.5]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("method", ["crops", "windows"])
def test_parts_are_planned_by_their_own_lengths_and_resume(data, monkeypatch, method, large):
    if large:
        force_large(monkeypatch)
    parts = getattr(data.dicts(), method)(0.125)
    assert parts.cost("duration").tolist() == [len(sample["audio"]) / RATE for sample in parts]
    sizes = [batch["audio"].numel() for batch in td.Loader(parts, batch_duration=0.5)]
    assert 3 * 2000 <= max(sizes) <= 4 * 2000
    assert_covers_and_resumes(parts, keys_of(parts), batch_duration=0.5)


@pytest.mark.parametrize("method", ["crops", "windows"])
def test_large_data_starts_without_a_column_of_all_rows(data, monkeypatch, method):
    force_large(monkeypatch)
    expected = len(getattr(data.dicts(), method)(0.125))
    for name in ("_counts", "_count", "seconds", "entries"):
        monkeypatch.setattr(WindowRows, name, lambda *_: pytest.fail("a pass over all rows"))
    monkeypatch.setattr(td.AudioDataset, "_seconds", None)
    loader = td.Loader(getattr(data.dicts(), method)(0.125), batch_duration=0.5, shuffle=True)
    loader.load_state_dict(loader.state_dict())
    assert len(offsets_by_key(loader)) == expected


@pytest.mark.parametrize("large", [False, True])
def test_a_state_is_refused_by_other_parts(data, monkeypatch, large):
    if large:
        force_large(monkeypatch)
    whole = data.dicts(fields=[])
    kinds = [whole, whole.crops(1), whole.crops(2), whole.windows(1), whole.windows(2), whole.windows(1, 0.5)]
    for saved in kinds:
        state = json.loads(json.dumps(td.Loader(saved, batch_size=2).state_dict()))
        for other in (other for other in kinds if other is not saved):
            with pytest.raises(td.TarredError, match="other samples"):
                td.Loader(other, batch_size=2).load_state_dict(state)


def test_parts_compose_with_subsets_either_way_round(data):
    whole = data.dicts(fields=["speaker"])
    windows = whole.windows(0.125)
    assert keys_of(whole.select([3, 0]).windows(0.125)) == [
        "u3@0-0.125",
        "u3@0.125-0.25",
        "u3@0.25-0.28125",
        "u0@0-0.03125",
    ]
    full = windows.select(lambda line: line["duration"] == 0.125)
    assert keys_of(full) == [sample["key"] for sample in windows if len(sample["audio"]) == 2000]
    assert_covers_and_resumes(full, keys_of(full), batch_size=3)
    train, held_out = td.random_split(windows, [0.7, 0.3], by="speaker")
    assert sorted(keys_of(train) + keys_of(held_out)) == sorted(keys_of(windows))
    assert not {sample["speaker"] for sample in train} & {sample["speaker"] for sample in held_out}
    assert keys_of(whole.crops(0.125).select([3])) == keys_of(whole.select([3]).crops(0.125)) == ["u3"]
    assert len(whole) == 13


def test_a_crop_of_a_window_lies_in_it(data):
    windows = data.dicts().windows(0.125)
    for window, crop in zip(windows, pickle.loads(pickle.dumps(windows.crops(0.1))), strict=True):
        assert 0 <= crop["offset"] - window["offset"] <= 0.025 + 1e-9
        assert_same(crop["audio"], part_of(data.audio(int(crop["key"][1:].partition("@")[0])), crop))


@pytest.mark.parametrize("large", [False, True])
def test_a_mix_by_hours_counts_the_parts(tmp_path, monkeypatch, large):
    if large:
        force_large(monkeypatch)
    long = corpus(tmp_path / "long", [10, 10], seconds=lambda _: 0.51).dicts()
    short = corpus(tmp_path / "short", [10, 10], seconds=lambda _: 0.125).dicts(fields=["offset"])
    mix = td.Mix({"crops": long.crops(0.125), "whole": short}, [1, 1], by="hours")
    keys = flat([batch["key"] for batch in td.Loader(mix, batch_size=4)])
    assert sum(key.startswith("crops/") for key in keys) == len(keys) / 2


@pytest.mark.parametrize("cut", [lambda whole: whole.crops(0.1), lambda whole: whole.windows(0.15).crops(0.1)])
def test_a_batch_is_loaded_together_and_equals_its_samples_one_by_one(data, monkeypatch, cut):
    def loaded(**options):
        parts = cut(data.dicts(fields=["duration"], **options))
        return list(td.Loader(td.Mix([parts, parts.select([1, 3])], [1, 0.1]), batch_size=5, shuffle=True))

    singly = loaded(transform=lambda sample, context: sample)
    monkeypatch.setattr(td.AudioDataset, "_loaded", None)
    assert_same(loaded(), singly)


def test_a_line_shorter_than_a_frame_does_not_get_the_rest_of_its_recording(tmp_path):
    whole = recording(tmp_path, noise(RATE), duration=1e-6)
    assert len(whole.crops(1)[0]["audio"]) == len(whole.windows(1)[0]["audio"]) == 1


def test_transform_augmentor_and_features_get_the_part(data):
    slower = {"speed": {"prob": 1, "min_speed_rate": 2, "max_speed_rate": 2}}
    dataset = data.dicts(
        augmentor=slower, transform=lambda sample, context: sample | {"seen": context.line["duration"]}
    )
    windows = dataset.select([1]).windows(0.125)
    (batch,) = td.Loader(windows, batch_size=2, features=lambda audio, lengths: (audio[:, ::4], lengths // 4))
    assert batch["audio_lengths"].tolist() == [1000, 1000]
    assert batch["seen"].tolist() == [0.125, 0.125]
    assert windows.cost("duration").max() == pytest.approx(0.25, abs=1e-3)


def test_a_part_has_its_clips_transcript_only_if_asked(data):
    assert data.dicts().crops(0.1)[1].keys() == data.dicts().windows(0.1)[1].keys() == {"audio", "key", "offset"}
    assert data.dicts(fields=["text"]).crops(0.1)[1]["text"] == "bridge"

    class Letters:
        def text_to_ids(self, text):
            return list(text.encode())

    with pytest.raises(td.ConfigError, match="tokens of its whole clip"):
        data.dicts(tokenizer=Letters()).windows(0.1)
    timed = data.dicts(tokenizer=lambda line: [int(line["offset"] * 32)] * int(line["duration"] * 32)).windows(0.125)
    assert timed.get("u1@0.125-0.25")["tokens"].tolist() == [4] * 4
    assert timed.cost("tokens").tolist() == [len(sample["tokens"]) for sample in timed]


def test_windows_of_a_catalog_of_ones_own_and_of_loose_files(tmp_path):
    (tmp_path / "talk.wav").write_bytes(encode(noise(RATE)))

    class Own(td.Catalog):
        def shards(self):
            return self.find(tmp_path / "talk.wav", ".wav")

        def table(self, shard):
            return pa.table({"file_id": ["talk"]})

        def members(self, shard, row):
            return {"sound": (self.shards()[0], 0, self.shards()[0].size)}

    manifest = write_lines(tmp_path / "loose.json", [{"audio_filepath": "talk.wav", "duration": 1}])
    own, loose = (td.AudioDataset(data, sample_rate=RATE).windows(0.75) for data in (Own(), manifest))
    assert keys_of(own) == ["talk@0-0.75", "talk@0.75-1"]
    assert_same(list(own), list(loose))


def test_saved_windows_are_a_manifest_of_the_same_audio(data, tmp_path):
    windows = data.dicts().windows(0.1)
    windows.save_manifest(tmp_path / "windows.json")
    saved = td.AudioDataset(data.tars, tmp_path / "windows.json", sample_rate=RATE)
    assert_same([sample["audio"] for sample in saved], [sample["audio"] for sample in windows])
    assert "text" not in saved[0]
    data.dicts(fields=["text"]).windows(0.1).save_manifest(tmp_path / "with_text.json")
    assert read_lines(tmp_path / "with_text.json")[0]["text"] == "amber"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda whole: whole.crops(0), "seconds must be a number above 0"),
        (lambda whole: whole.crops("3"), "seconds must be a number above 0"),
        (lambda whole: whole.windows(1, 1e-9), "hop must be from one frame"),
        (lambda whole: whole.crops(1).windows(1), "has crops"),
        (lambda whole: whole.crops(1).crops(1), "has crops"),
        (lambda whole: whole.windows(1).windows(1), "has windows already"),
        (lambda whole: whole.resampled().windows(1), "windows before resampled"),
        (lambda whole: whole.windows(1).join("side.json"), "join before windows"),
    ],
)
def test_what_cannot_be_cut_is_refused(data, make, message):
    with pytest.raises(ValueError, match=message):
        make(data.dicts())
