"""Packing the formats that can be read in place loses no transcript, field or clip."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import RATE, encode, noise, opened, peer, read_lines, write_tar

import tarred_datasets as td

NOISY = [noise(8000 + 800 * n, n) for n in range(3)]
CLEAN = [noise(8000 + 800 * n, 10 + n) for n in range(3)]
TEXTS = ["one", "two", "three"]


def check(source, out, main=NOISY):
    """The pack has those clips, the clean ones under "clean", the texts and the speakers. Return its lines."""
    packed = td.pack(source, out, 2, workers=1)
    lines = read_lines(packed.manifest)
    assert [(line["text"], line["speaker"]) for line in lines] == [(text, "007") for text in TEXTS]
    assert packed.further_clips == ["clean"]
    pairs = td.AudioDataset(out, sample_rate=RATE, audio={"noisy": "audio_filepath", "clean": "clean"})
    for n, sample in enumerate(opened(packed)):
        np.testing.assert_array_equal(sample[0], main[n])
        np.testing.assert_array_equal(pairs[n]["clean"], CLEAN[n])
    return lines


def test_parquet(tmp_path):
    def clips(arrays):
        return [{"bytes": encode(own, format="FLAC"), "path": f"{n}.flac"} for n, own in enumerate(arrays)]

    fields = {"sentence": TEXTS, "speaker": ["007"] * 3, "scores": [[0.5, float("nan")]] * 3}
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table({"audio": clips(NOISY), "clean": clips(CLEAN)} | fields), tmp_path / "data/train.parquet")
    line = check(tmp_path / "data", tmp_path / "out")[0]
    assert (line["audio_filepath"], line["clean"], line["scores"]) == ("0.flac", "clean_0.flac", [0.5, None])
    pq.write_table(pa.table({"speech": clips(NOISY)} | fields), tmp_path / "one.parquet")
    assert td.pack(tmp_path / "one.parquet", tmp_path / "alone", workers=1).further_clips == []


@pytest.mark.parametrize("listed", [False, True])
def test_webdataset_and_wenets_list_of_it(tmp_path, listed):
    members = {}
    for n, text in enumerate(TEXTS):
        members |= {f"u{n}.wav": encode(NOISY[n]), f"u{n}.clean.wav": encode(CLEAN[n])}
        members[f"u{n}.json"] = json.dumps({"text": text, "speaker": "007"}).encode()
    tar = write_tar(tmp_path / "shards/a.tar", members)
    (tmp_path / "data.list").write_text(f"{tar}\n")
    line = check(tmp_path / "data.list" if listed else tar, tmp_path / "out")[0]
    assert sorted(line) == ["audio_filepath", "clean", "duration", "shard_id", "speaker", "text"]


def test_a_catalog_of_ones_own(tmp_path):
    class Pairs(td.Catalog):
        def shards(self):
            return self.find(tmp_path / "a.tar", ".tar")

        def table(self, shard):
            return pa.table({"file_id": ["u.0", "u.1", "u.2"], "text": TEXTS, "speaker": ["007"] * 3})

        def members(self, shard, row):
            spans = self.tar(self.shards()[0])
            return {name: spans[f"{name}{row}"][:3] for name in ("audio", "clean")}

    clips = {"audio": NOISY, "clean": CLEAN}
    write_tar(tmp_path / "a.tar", {f"{name}{n}": encode(clips[name][n]) for name in clips for n in range(3)})
    line = check(Pairs(), tmp_path / "out")[0]
    assert (line["audio_filepath"], line["id"], line["clean"]) == ("u_0.wav", "u.0", "clean_u_0.wav")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shar", "cuts"])
def test_lhotses_cuts_of_one_channel_of_a_recording(tmp_path, kind):
    lhotse = peer("lhotse")
    whole = np.concatenate(NOISY)
    (tmp_path / "talk.wav").write_bytes(encode(np.stack([-whole, whole], 1)))
    recording, cuts, start = lhotse.Recording.from_file(tmp_path / "talk.wav"), [], 0
    for n, text in enumerate(TEXTS):
        seconds = len(NOISY[n]) / RATE
        said = lhotse.SupervisionSegment(f"s{n}", "talk", 0, seconds, 1, text=text, speaker="007", language="fr")
        (tmp_path / f"clean{n}.wav").write_bytes(encode(CLEAN[n]))
        custom = {"clean": lhotse.Recording.from_file(tmp_path / f"clean{n}.wav"), "clean_unaligned": True, "snr": n}
        cuts.append(lhotse.MonoCut(f"u.{n}", start, seconds, 1, [said], recording=recording, custom=custom))
        start += seconds
    source = tmp_path / ("shar" if kind == "shar" else "cuts.jsonl.gz")
    if kind == "shar":
        source.mkdir()
        lhotse.CutSet(cuts).to_shar(source, fields={"recording": "flac", "clean": "flac"}, shard_size=2)
    else:
        lhotse.CutSet(cuts).to_file(source)
    last = check(source, tmp_path / "out")[2]
    assert (last["id"], last["lang"], last["snr"]) == ("u.2", "fr", 2)
    assert not [key for key in last if key.startswith("_")]
