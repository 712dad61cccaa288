"""`pack`, `verify` and the Loader agree on which lines are good."""

import contextlib
import io
import json
import math
import re

import numpy as np
import pytest
import soundfile
from encoders import decoded, ffmpeg, voice
from helpers import LABELS, RATE, command, encode, opened, read_lines, write_lines, write_tar

import tarred_datasets as td
from tarred_datasets.packing.speech.conversion import Conversion, format_of
from tarred_datasets.storage.member import Member

SOUND = voice(4)
ID3V2 = b"ID3\4\0\0\0\0\1\0" + bytes(128)
PARTS = {
    "whole": {"duration": 4},
    "unmeasured": {"duration": None},
    "early": {"offset": 0.25, "duration": 0.5},
    "middle": {"offset": 1.5, "duration": 2},
    "rest": {"offset": 3.7, "duration": None},
    "beyond": {"offset": 9, "duration": 1},
    "instant": {"offset": 1, "duration": 1e-6},
}
EMPTY = {"beyond", "instant"}
SIZED = {"wav": ("WAV", None), "ima.wav": ("WAV", "IMA_ADPCM"), "aiff": ("AIFF", None), "sph": ("NIST", None)}
CODED = {"flac": ("FLAC", None), "ogg": ("OGG", "VORBIS"), "opus": ("OGG", "OPUS"), "mp3": ("MP3", None)}
UNMEASURED = {  # Only decoding these to the end tells their length.
    "webm": "-c:a libopus -f webm",
    "mka": "-c:a flac -frame_size 1024 -f matroska",
    "aac": "-f adts",
    "mp2": "-f mp2",
    "piped.flac": "-f flac",
}


def recordings():
    with_nan = SOUND.copy()
    with_nan[2 * RATE] = np.nan
    files = {"nan.wav": encode(with_nan, subtype="FLOAT"), "junk.wav": b"junk" * 99}
    for extension, (format, subtype) in (SIZED | CODED).items():
        data = encode(SOUND, RATE, format, subtype)
        at = len(data) * 2 // 3
        files |= {f"sound.{extension}": data, f"cut.{extension}": data[:at], f"joined.{extension}": data + data}
        if extension in CODED:
            files[f"flipped.{extension}"] = data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]
    for extension, options in UNMEASURED.items():
        data = by_ffmpeg(*options.split(), samples=SOUND)
        at = len(data) * 2 // 3
        files |= {f"sound.{extension}": data, f"cut.{extension}": data[:at], f"joined.{extension}": data + data}
        files[f"holed.{extension}"] = data[:at] + data[at + 1001 :]
    return files


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The same files and lines, loose and in a tar. Each line's `case` names its file and its part."""
    folder, files = tmp_path_factory.mktemp("agreement"), recordings()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    write_tar(folder / "audio_0.tar", files)
    lines = [
        {"audio_filepath": name, "text": "a", "case": f"{name} {part}"} | PARTS[part]
        for name in files
        for part in PARTS
    ]
    write_lines(folder / "lines.json", lines)
    return folder


def cases(manifest):
    return [line["case"] for line in read_lines(manifest)]


def loaded(shards, manifest, workers=0):
    """The frames that the Loader gives, by case."""
    dataset = td.TarredAudioToCharDataset(shards, manifest, LABELS, RATE, on_error="skip", return_sample_id=True)
    names, found = cases(manifest), {}
    for _, lengths, _, _, lines in td.Loader(dataset, batch_size=8, num_workers=workers):
        found |= {names[line]: length for line, length in zip(lines.tolist(), lengths.tolist(), strict=True)}
    return found


@pytest.fixture(scope="module")
def readable(folder):
    return loaded(folder / "audio_0.tar", folder / "lines.json")


def findings(folder, *options):
    done = command("verify", folder / "audio_0.tar", folder / "lines.json", "--json", "--workers", 1, *options)
    return json.loads(done.stdout)["findings"]


def marked(folder, found):
    names = cases(folder / "lines.json")
    return {names[own["line"] - 1] for own in found if own["line"] and own["kind"] in ("undecodable", "empty")}


def shown_by_headers(cases):
    return {
        case for case in cases if case.split()[0].partition(".")[2] in SIZED and not case.startswith(("nan", "junk"))
    }


def test_the_loader_reads_all_that_is_sound_and_nothing_that_is_not(readable):
    def parts(name):
        return {part for part in PARTS if f"{name} {part}" in readable}

    for extension in SIZED | CODED | UNMEASURED:
        assert parts(f"sound.{extension}") == PARTS.keys() - EMPTY
    for extension in SIZED:
        assert parts(f"cut.{extension}") == {"early"}
        assert {"early", "middle"} <= parts(f"joined.{extension}") <= {"early", "middle", "whole"}
    for extension in UNMEASURED:
        assert "early" in parts(f"cut.{extension}") & parts(f"holed.{extension}")
    assert all("early" in parts(f"joined.{extension}") for extension in ("webm", "mka", "aac", "mp2"))
    assert (parts("nan.wav"), parts("junk.wav")) == ({"early", "rest"}, set())


def test_workers_read_the_same_lines(folder, readable):
    assert loaded(folder / "audio_0.tar", folder / "lines.json", workers=2) == readable


def test_verify_marks_the_lines_that_the_loader_skips_and_names_their_members(folder, readable):
    found = findings(folder)
    assert marked(folder, found) == set(cases(folder / "lines.json")) - readable.keys()
    partly = {case.split()[0] for case in readable if f"{case.split()[0]} unmeasured" not in readable}
    assert {own["member"] for own in found if not own["line"]} == partly


def test_quick_verify_marks_those_that_headers_show_and_no_others(folder, readable):
    bad = set(cases(folder / "lines.json")) - readable.keys()
    assert shown_by_headers(bad) <= marked(folder, findings(folder, "--quick")) <= bad


def test_skip_bad_keeps_the_lines_that_the_loader_reads_and_measures_what_it_gives(folder, readable, tmp_path):
    with pytest.warns(UserWarning, match="are left out"):
        packed = td.pack(folder / "lines.json", tmp_path, 2, skip_bad=True, workers=1)
    assert loaded(packed.shards, packed.manifest) == readable
    assert packed.samples == len(readable)
    for line in read_lines(packed.manifest):
        if PARTS[line["case"].split()[1]]["duration"] is None:
            rounded = math.ceil if ".webm" in line["case"] else int  # It is resampled from 48 kHz.
            assert rounded(line["duration"] * RATE) == readable[line["case"]]


def test_plain_pack_refuses_the_lines_that_headers_show_to_be_bad(folder, readable, tmp_path):
    chosen = shown_by_headers(cases(folder / "lines.json"))
    lines = [
        line | {"audio_filepath": str(folder / line["audio_filepath"])}
        for line in read_lines(folder / "lines.json")
        if line["case"] in chosen
    ]
    with pytest.raises(td.TarredError) as raised:
        td.pack(write_lines(tmp_path / "all.json", lines), tmp_path / "all", 2, workers=1)
    refused = {lines[int(number) - 1]["case"] for number in re.findall(r"all.json, line (\d+)", str(raised.value))}
    assert refused == chosen - readable.keys()
    good = write_lines(tmp_path / "good.json", [line for line in lines if line["case"] in readable])
    packed = td.pack(good, tmp_path / "good", 2, workers=1)
    assert loaded(packed.shards, packed.manifest) == {case: readable[case] for case in chosen - refused}


def test_plain_pack_takes_every_line_that_the_loader_reads(folder, readable, tmp_path):
    lines = [line for line in read_lines(folder / "lines.json") if line["case"] in readable]
    packed = td.pack(write_lines(folder / "good.json", lines), tmp_path, 2, workers=1)
    assert loaded(packed.shards, packed.manifest) == readable


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_cut_file_that_needs_no_converting_keeps_its_sound_segment(folder, tmp_path, skip_bad):
    line = {"audio_filepath": str(folder / "cut.piped.flac"), "text": "a"} | PARTS["early"]
    options = {"force_codec": "flac", "skip_bad": skip_bad, "workers": 1}
    packed = td.pack(write_lines(tmp_path / "lines.json", [line]), tmp_path / "out", 1, **options)
    assert [len(sample[0]) for sample in opened(packed)] == [RATE // 2]


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_bad_member_of_a_tar_is_named_once(tmp_path, skip_bad):
    tar = write_tar(tmp_path / "audio_0.tar", {"good.wav": encode(SOUND), "junk.wav": b"junk" * 99})
    lines = [{"audio_filepath": name, "text": "a", "duration": 4} for name in ("good.wav", "junk.wav")]
    manifest = write_lines(tmp_path / "lines.json", lines)
    done = command("pack", tar, tmp_path / "out", "--manifest", manifest, "--workers", 1, *["--skip-bad"] * skip_bad)
    assert (done.exit_code == 0, done.stderr.count("'junk.wav' in")) == (skip_bad, 1)


@pytest.mark.parametrize(("sliced", "kept"), [(False, 1), (True, 2)])
def test_skip_bad_leaves_out_a_damaged_recording_that_must_be_converted_whole(folder, tmp_path, sliced, kept):
    lines = [{"audio_filepath": str(folder / name), "text": "a"} | PARTS["early"] for name in ("sound.wav", "cut.wav")]
    options = {"force_codec": "flac", "slice_with_offset": sliced, "skip_bad": True, "workers": 1}
    with contextlib.nullcontext() if sliced else pytest.warns(UserWarning, match="is cut"):
        packed = td.pack(write_lines(tmp_path / "lines.json", lines), tmp_path / "out", 1, **options)
    assert [len(sample[0]) for sample in opened(packed)] == [RATE // 2] * kept


def by_ffmpeg(*options, samples=SOUND[:RATE]):
    return ffmpeg("-f", "f32le", "-ar", RATE, "-i", "-", *options, "-", input=samples.tobytes())


def test_a_format_is_told_whatever_comes_before_it():
    mp3, aac = by_ffmpeg("-id3v2_version", 0, "-f", "mp3"), by_ffmpeg("-f", "adts")
    expected = [
        (mp3, "mp3"),
        (ID3V2 + ID3V2 + mp3, "mp3"),
        (bytes(300) + mp3, "mp3"),
        (mp3[50:], "mp3"),
        (by_ffmpeg("-f", "mp2"), None),
        (ID3V2 + aac, None),
        (ID3V2 + encode(SOUND, format="FLAC"), "flac"),
        (by_ffmpeg("-c:a", "flac", "-f", "ogg"), "oga"),
        (encode(SOUND, format="OGG"), "ogg"),
        (encode(SOUND, format="OGG", subtype="OPUS"), "opus"),
        (encode(SOUND, format="RF64"), "wav"),
        (encode(SOUND, format="AIFF"), None),
        (ID3V2 + b"junk" * 99, None),
    ]
    assert [format_of(Member.of_bytes(data, "clip")) for data, _ in expected] == [own for _, own in expected]


@pytest.mark.parametrize(
    ("options", "subtype"),
    [
        ("-c:a pcm_s24be -f aiff", "PCM_24"),
        ("-c:a pcm_s16be -f aiff", "PCM_16"),
        ("-c:a pcm_s24le -f w64", "PCM_24"),
        ("-c:a flac -sample_fmt s32 -f ogg", "PCM_24"),
        ("-c:a flac -sample_fmt s16 -f ogg", "PCM_16"),
    ],
)
def test_a_lossless_conversion_keeps_the_depth(options, subtype):
    data = by_ffmpeg(*options.split())
    converted = Conversion("flac").apply(Member.of_bytes(data, "clip"), "flac", 0, 0).read()
    assert soundfile.info(io.BytesIO(converted)).subtype == subtype
    np.testing.assert_array_equal(decoded(converted)[0], decoded(data)[0])
