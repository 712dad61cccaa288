"""Packing the lists of other toolkits, and the columns that place or transcribe the audio."""

import datetime
import decimal
import gzip
import io
import json
import random
import warnings
import zipfile

import numpy as np
import pytest
from helpers import RATE, command, encode, noise, opened, read_lines, write_lines

import tarred_datasets as td

LONG = noise(3 * RATE)
THIRDS = np.split(LONG, 3)
TEXTS = ['"It begins,', "né 007", 'and ends."']


@pytest.fixture(autouse=True)
def audio(tmp_path):
    (tmp_path / "wavs").mkdir()
    (tmp_path / "wavs/long.wav").write_bytes(encode(LONG))
    for n, third in enumerate(THIRDS):
        (tmp_path / f"wavs/{n}.wav").write_bytes(encode(third))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / next(iter(files))


def rows(pattern, head=""):
    """The pattern for each third, with its number, text and bounds in seconds and in samples."""
    fields = ({"n": n, "m": n + 1, "a": n * RATE, "b": (n + 1) * RATE, "t": text} for n, text in enumerate(TEXTS))
    return head + "".join(pattern.format(**own) + "\n" for own in fields)


def check(source, clips=THIRDS, texts=TEXTS, **options):
    """It packs without a warning to those clips and texts. Return the lines."""
    with warnings.catch_warnings(action="error", category=UserWarning):
        packed = td.pack(source, source.parent / f"packed-{source.name}", workers=1, **options)
    with warnings.catch_warnings(action="ignore"):
        for sample, clip in zip(opened(packed), clips, strict=True):
            np.testing.assert_array_equal(sample[0], clip)
    lines = read_lines(packed.manifest)
    assert [line["text"] for line in lines] == texts
    return lines


def refusal(source, **options):
    with pytest.raises(td.TarredError) as caught:
        td.pack(source, source.parent / "refused", workers=1, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "table",
    [
        rows("u{n}\t1.0\t$data_root/wavs/long.wav\t{a}\t{b}\t{t}", "ID\tduration\twav\tstart\tstop\twrd\n"),
        rows("wavs/long.wav\t{a}\t{b}\t{t}", "wav\tstart\tstop\ttxt\n"),
        rows("wavs/long.wav\t{n}\t{m}\t{t}", "path\tStart\tEnd\twords\n"),
        rows("wavs/long.wav\t{n},0\t{m},0\t{t}", "path\tbegin_time\tend_time\ttext\n"),
        rows("wavs/long.wav\t{n}000\t{m}000\t{t}", "path\tstart_ms\tend_ms\ttext\n"),
        rows("wavs/long.wav\t{a}\t{b}\t1\t{t}", "path\tstart\tend\tduration\ttext\n"),
        rows("wavs/long.wav\t{n}\t{m}\t1\t{t}", "path\tstart\tstop\tduration\ttext\n"),
        rows("wavs/long.wav\t{n}\t1\t{t}", "path\tstart\tduration\ttext\n"),
        rows("wavs/long.wav\t{n}\t{m}\t{t}", "path\toffset\tend\ttext\n"),
        rows("wavs/{n}.wav\t10{n}\t10{m}\t{t}", "path\tstart\tend\ttext\n"),
        rows("wavs/{n}.wav\t0\t0\t{t}", "path\tstart\tstop\ttext\n"),
        rows("u{n}\twavs/long.wav:{a}:16000\t16000\t{t}\tspk", "id\taudio\tn_frames\ttgt_text\tspeaker\n"),
        rows("wavs/{n}.wav| {t}", "path|text\n"),
        rows("wavs/{n}.wav|{t}", "sep=|\nTitle\npath|text\n"),
    ],
)
def test_columns_place_and_transcribe_the_audio(tmp_path, table):
    check(write(tmp_path, {"t.csv": table}))


def test_bounds_in_samples_are_exact(tmp_path):
    chance = random.Random(0)
    (tmp_path / "odd.wav").write_bytes(encode(LONG, 44100))
    bounds = [(start := chance.randrange(40000), start + chance.randrange(500, 8000)) for _ in range(200)]
    table = write(tmp_path, {"t.csv": "wav,start,stop,wrd\n" + "".join(f"odd.wav,{a},{b},x\n" for a, b in bounds)})
    packed = td.pack(table, tmp_path / "out", workers=1)
    for sample, (start, stop) in zip(td.TarredAudioToCharDataset(packed.shards, packed.manifest, "x", 44100), bounds):  # noqa: B905
        np.testing.assert_array_equal(sample[0], LONG[start:stop])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("path,start,end\nwavs/long.wav,16000,32000", "line 2: it has start '16000' and end '32000', which as seconds"),
        ("path,start,stop\nwavs/long.wav,1,2", "as samples do not fit a file of 3 s.*start_time and end_time"),
        ("path;start;stop;duration\nwavs/long.wav;16.000;32.000;1", "which do not span its duration"),
        ("path,start,end\nwavs/long.wav,2,1", "which are no segment"),
        ("path,start,end\nwavs/long.wav,2,0", "which are no segment"),
        ("path,start,end\nwavs/long.wav,0:01,0:02", "which are no segment"),
        ("path,start,end\nwavs/long.wav,1,1", "which leave no audio"),
        ('path,text\nwavs/0.wav,"a\nwavs/1.wav,b\nwavs/2.wav,c"', "line 2: a quote opens here"),
        ('text,path\n"a,wavs/0.wav\nb,wavs/1.wav\nc",wavs/2.wav', "line 2: a quote opens here"),
        ('text,path\n"a,wavs/0.wav\nc",wavs/2.wav', "line 2: a quote opens here"),
        ("id,audio\nu,feats/u.npy", "holds features, not audio"),
        ("wavs/0.wav|3|Hello there", "names its columns, such as path.speaker.text"),
        ("0|a|a|b", "line 1: it is not ID.text"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, table, message):
    if "long.wav" in table:  # A second segment shows that the file is a recording to cut.
        table += "\nwavs/long.wav;0;0" if ";" in table else "\nwavs/long.wav,0,0"
    with pytest.raises(td.ManifestError, match=message):
        td.pack(write(tmp_path, {"t.csv": table}), tmp_path / "out", workers=1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"start": 0.2, "end": 0.4, "text": "a"}, "'start' and 'end' did not cut the audio"),
        ({"utt_start": 0.2, "text": "a"}, "'utt_start' did not cut the audio"),
        ({"offset_ms": 200, "text": "a"}, "'offset_ms' did not cut the audio"),
        ({"channel": 1, "text": "a"}, "'channel' stays as a field"),
        ({"Satz": "a"}, r"No line has a transcript or a label\. If one of \['Satz'\]"),
        ({"words": [{"word": "a"}]}, "No line has a transcript"),
    ],
)
def test_a_column_that_is_not_used_is_named(tmp_path, fields, message):
    manifest = write_lines(tmp_path / "m.json", [{"audio_filepath": "wavs/0.wav", "duration": 1} | fields])
    with pytest.warns(match=message):
        packed = td.pack(manifest, tmp_path / "out", workers=1)
    assert read_lines(packed.manifest) == [{"audio_filepath": "wavs_0.wav", "duration": 1, "shard_id": 0} | fields]


def test_aliases_apply_to_json_and_a_nemo_manifest_keeps_its_fields(tmp_path):
    lines = [{"audio_filepath": f"wavs/{n}.wav", "sentence": text} for n, text in enumerate(TEXTS)]
    assert check(write_lines(tmp_path / "nemo.json", lines))[0]["sentence"] == TEXTS[0]
    lines = [{"audio": {"path": f"wavs/{n}.wav"}, "Transcript": text} for n, text in enumerate(TEXTS)]
    check(write_lines(tmp_path / "nested.jsonl", lines))
    check(write_lines(tmp_path / "one.jsonl", lines[:1]), THIRDS[:1], TEXTS[:1])


def test_dates_and_decimals_become_json(tmp_path):
    sample = {"audio": (LONG, RATE), "text": "a", "at": datetime.datetime(2020, 1, 2, 3), "mos": decimal.Decimal("4.5")}
    (line,) = read_lines(td.pack([sample], tmp_path / "out", workers=1).manifest)
    assert (line["at"], line["mos"]) == ("2020-01-02T03:00:00", 4.5)


def test_a_path_that_exists_as_written_is_used_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "wavs")
    names = ["0.wav", "$data_root/1.wav", "a.wav:1:2"]
    write(tmp_path, {"clips/0.wav": encode(LONG), "1.wav": encode(LONG), "a.wav": encode(LONG)})
    write(tmp_path, {name: encode(third) for name, third in zip(names[1:], THIRDS[1:], strict=True)})
    table = write(tmp_path, {"t.tsv": "path\ttext\n" + "".join(f"{name}\ta\n" for name in names)})
    check(table, texts=["a"] * 3)
    write(tmp_path, {"0.wav": encode(LONG)})
    with pytest.warns(match="a file beside the manifest, and another from here"):
        td.pack(table, tmp_path / "out")


@pytest.mark.parametrize("indent", [None, 2])
def test_speechbrains_json(tmp_path, indent):
    clips = ["{data_root}/0.wav", {"file": "{data_root}/long.wav", "start": RATE, "stop": 2 * RATE}]
    clips.append({"files": ["{data_root}/long.wav"], "start": 2 * RATE})
    entries = {f"u{n}": {"wav": clip, "length": 1, "words": TEXTS[n]} for n, clip in enumerate(clips)}
    entries["u0"]["prompt"] = clips[1]
    source = write(tmp_path, {"save/train.json": json.dumps(entries, indent=indent)})
    assert "entry 'u0': '{data_root}/0.wav' is neither" in refusal(source)
    lines = check(source, data_root=tmp_path / "wavs")
    assert [lines[0][key] for key in ("id", "prompt", "prompt_offset", "prompt_duration")] == ["u0", "long.wav", 1, 1]
    assert "has 'u0' twice" in refusal(write(tmp_path, {"twice.json": json.dumps(entries).replace("u1", "u0")}))


def test_wenets_list(tmp_path):
    lines = [{"key": f"u{n}", "wav": "../wavs/long.wav", "txt": TEXTS[n], "start": n, "end": n + 1.0} for n in range(3)]
    (tmp_path / "train").mkdir()
    check(write_lines(tmp_path / "train/data.list", lines).parent)
    check(tmp_path / "train/data.list")


def test_a_hugging_face_folder(tmp_path):
    write_lines(tmp_path / "wavs/metadata.jsonl", [{"file_name": f"{n}.wav", "sentence": TEXTS[n]} for n in range(3)])
    write(tmp_path, {"wavs/dataset_info.json": "{}"})
    check(tmp_path / "wavs")


def test_ljspeech(tmp_path):
    (tmp_path / "lj").mkdir()
    (tmp_path / "wavs").rename(tmp_path / "lj/wavs")
    write(tmp_path, {"lj/metadata.csv": "\ufeff" + rows("{n}|{t}|{t} spelled\r")})
    assert check(tmp_path / "lj")[0]["normalized_text"] == f"{TEXTS[0]} spelled"
    check(write(tmp_path, {"lj/filelist.txt": rows("wavs/{n}.wav|{t}")}))


def test_fairseqs_list_with_its_labels(tmp_path):
    listed = rows("{n}.wav\t16000", f"{tmp_path}/wavs\n")
    source = write(tmp_path, {"m/train.tsv": listed, "m/train.wrd": rows("{t}"), "m/train.km": rows("{n} 7")})
    assert check(source)[2]["km"] == [2, 7]
    letters = {"m/dev.tsv": listed.replace("/wavs", "/moved"), "m/dev.ltr": "A | B C |\n\nD |\n"}
    check(write(tmp_path, letters), texts=["A BC", "", "D"], data_root=tmp_path / "wavs")
    write(tmp_path, {"m/train.wrd": "a\nb\n"})
    assert "train.wrd has 2 lines, and" in refusal(source)


def test_fairseqs_table_over_a_zip(tmp_path):
    features = io.BytesIO()
    np.save(features, np.zeros((9, 80)))
    data = [*(encode(third, format="FLAC") for third in THIRDS), features.getvalue()]
    with zipfile.ZipFile(tmp_path / "flac.zip", "w") as archive:
        for n, own in enumerate(data):
            archive.writestr(str(n), own)
    whole = (tmp_path / "flac.zip").read_bytes()
    table = [f"u{n}\tflac.zip:{whole.index(own)}:{len(own)}\t{[*TEXTS, 'x'][n]}\n" for n, own in enumerate(data)]
    lines = check(write(tmp_path, {"t.tsv": "".join(["id\taudio\ttgt_text\n", *table[:3]])}))
    assert (lines[0]["audio_filepath"], lines[0]["tgt_text"]) == ("u0.flac", TEXTS[0])
    assert "holds features" in refusal(write(tmp_path, {"f.tsv": "id\taudio\ttgt_text\n" + table[3]}))


def kaldi(tmp_path, **files):
    files = {"wav.scp": files.pop("scp", "rec wavs/long.wav\n"), "text": rows("u{n} {t}")} | files
    return write(tmp_path / "data/train", files).parent


def test_a_kaldi_folder_with_segments(tmp_path):
    folder = kaldi(
        tmp_path,
        segments="u0 rec 0 1.0\r\nu1\trec 1.00 2 0\r\n\r\nu2 rec 2 -1\r\n",
        utt2spk="u2 b\nu1 007\nu0 007\n",
        utt2dur=rows("u{n} 9"),
        spk2gender="007 f\n",
        **{"utt2lang.gz": gzip.compress(rows("u{n} fr").encode())},
    )
    fields = {"id": "u1", "text": TEXTS[1], "speaker": "007", "lang": "fr", "gender": "f", "offset": 1, "duration": 1}
    assert check(folder)[1] == {"audio_filepath": "rec.wav", "shard_id": 0} | fields


def test_a_kaldi_folder_of_whole_files(tmp_path):
    lines = check(kaldi(tmp_path, scp=rows("u{n} wavs/{n}.wav")) / "wav.scp")
    assert [line["audio_filepath"] for line in lines] == ["u0.wav", "u1.wav", "u2.wav"]


def test_a_kaldi_segment_takes_its_channel(tmp_path):
    write(tmp_path, {"wavs/long.wav": encode(np.stack([LONG, -LONG], 1))})
    folder = kaldi(tmp_path, segments="u0 rec 0 1 0\nu1 rec 1 2 1\nu2 rec 2 3 0\n")
    check(folder, [THIRDS[0], -THIRDS[1], THIRDS[2]])


def test_a_command_in_wav_scp_runs_only_when_asked_and_once(tmp_path):
    scp = f"rec echo >> {tmp_path}/ran; cat {tmp_path}/wavs/long.wav |\n"
    folder = kaldi(tmp_path, scp=scp, segments=rows("u{n} rec {n} {m}"))
    assert "wav.scp, line 1 is a shell command" in command("pack", folder, tmp_path / "out", "--skip-bad").stderr
    assert not (tmp_path / "ran").exists()
    check(folder, run_commands=True)
    assert (tmp_path / "ran").read_text() == "\n"
    write(folder, {"wav.scp": "rec echo broken >&2; false |"})
    assert "exited with status 1. Its stderr: 'broken'" in refusal(folder, run_commands=True)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"scp": "rec raw_wav.1.ark:17"}, "'raw_wav.1.ark:17' is an offset into a Kaldi archive"),
        ({"scp": "other wavs/long.wav"}, "wav.scp has no line for 'rec'"),
        ({"text": "u0 a\nu1 b\n"}, "text has no line for 'u2'"),
        ({"text": rows("u{n} a") + "u3 b"}, "segments has no line for 'u3'"),
        ({"text": rows("u{n} a") + "u1 b"}, "text, line 4: 'u1' has a line already"),
        ({"segments": rows("u{n} rec {m} {n}")}, "segments, line 1: 'rec 1 0' is not a recording, a start"),
        ({"segments": rows("u{n} rec {n} {m} A")}, "and perhaps a channel"),
        ({"segments": rows("u{n} rec {n} {m} 1")}, "has 1 channel(s), counted from 0, and so no 1"),
    ],
)
def test_a_fault_in_a_kaldi_folder_is_placed(tmp_path, files, message):
    assert message in refusal(kaldi(tmp_path, **{"segments": rows("u{n} rec {n} {m}")} | files))
