import gzip
import json
import os

import pytest
from helpers import write_lines

import tarred_datasets as td

LINES = [
    {"audio_filepath": "a/é.wav", "duration": 1.5, "text": "one\u2028two", "speaker": "2020-01-01"},
    {"audio_filepath": "b.x.wav", "duration": 2, "text": "", "offset": 0.25, "lang": "en", "orig_sample_rate": 8000},
]
TEXT = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)
ENTRIES = [
    (0, "a/é.wav", 1.5, None, None, "one\u2028two", "2020-01-01", None, None),
    (1, "b.x.wav", 2.0, None, 0.25, "", None, 8000, "en"),
]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n \n" + TEXT.replace("\n", "\n\n")).encode(),
        TEXT.strip().encode(),
        TEXT.replace("\n", "\n\ufeff", 1).encode(),
        TEXT.replace("1.5", '"1.5"').encode(),
        gzip.compress(TEXT.encode(), mtime=0),
        json.dumps(LINES, indent=2).encode(),
    ],
    ids=lambda data: str(data[:6]),
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "m.json").write_bytes(data)
    assert list(td.ASRAudioText(tmp_path / "m.json")) == ENTRIES


def test_aliases_have_nemos_precedence(tmp_path):
    (tmp_path / "t.txt").write_text("from a\nfile\n")
    lines = [
        {"audio_filename": "1.wav", "audio_filepath": "no", "duration": 1, "context_duration": 9, "text": "a"},
        {"context": "2.wav", "context_duration": 2, "text_filepath": "t.txt", "normalized_text": "no"},
        {"audio_filepath": "3.wav", "context": "no", "duration": None, "normalized_text": "c"},
        {"audio_filepath": "4.wav", "duration": 4, "text": 1984, "token_labels": [7, 8]},
    ]
    collection = td.ASRAudioText(write_lines(tmp_path / "m.json", lines), parser=lambda text: [len(text)])
    assert [(e.audio_file, e.duration, e.text_raw, e.text_tokens) for e in collection] == [
        ("1.wav", 1, "a", [1]),
        ("2.wav", 2, "from afile", [10]),
        ("3.wav", None, "c", [1]),
        ("4.wav", 4, "1984", [7, 8]),
    ]


def test_filters_are_inclusive_counted_and_indexed(tmp_path):
    durations = [0.5, 1, 2, None, 3, 1.5, 1.5, 1.5]
    lines = [{"audio_filepath": f"d/u{i % 5}.wav", "duration": d} for i, d in enumerate(durations)]
    lines[5]["_skipme"], lines[6]["_skipme"] = "noisy", 0
    manifests = [write_lines(tmp_path / "a.json", lines[:3]), write_lines(tmp_path / "b.json", lines[3:])]
    collection = td.ASRAudioText(manifests, min_duration=1, max_duration=2, max_number=4, index_by_file_id=True)
    assert [entry.id for entry in collection] == [1, 2, 3, 6]
    assert collection.mapping == {"u1": [0, 3], "u2": [1], "u3": [2]}
    assert collection.filtered == {"_skipme": 1, "min_duration": 1, "max_duration": 1, "max_utts": 1}


def test_columns_may_differ_in_type_within_and_between_manifests(tmp_path):
    speakers = [[1, 2], ["x", 3, None], [{"a": 1}], [None]]
    for number, own in enumerate(speakers):
        write_lines(tmp_path / f"m{number}.json", [{"audio_filepath": "a", "duration": 1, "speaker": s} for s in own])
    (tmp_path / "m4.json").touch()
    assert [entry.speaker for entry in td.ASRAudioText(tmp_path)] == [1, 2, "x", 3, None, {"a": 1}, None]


def test_a_relative_path_is_resolved_beside_the_manifest(tmp_path):
    (tmp_path / "a.wav").touch()
    manifest = write_lines(tmp_path / "m.json", [{"audio_filepath": "a.wav", "duration": 1}])
    assert td.ASRAudioText(manifest)[-1].audio_file == str(tmp_path / "a.wav")


@pytest.mark.parametrize(
    ("line", "message", "built_in"),
    [
        (b'{"audio_filepath": "b", \n[1]', r"2 malformed line\(s\): line 3: .*; line 4: .*found list", RuntimeError),
        (b'{"audio_filepath": "caf\xe9", "duration": 1}', "line 3: byte 24 is not UTF-8", RuntimeError),
        (b'{"audio_filepath": "b"}', "line 3 has no 'duration'", ValueError),
        (b'{"duration": 1}', "line 3 has no 'audio_filepath'", ValueError),
        (b'{"audio_filepath": "b", "duration": "1,5"}', "line 3 has duration '1,5'", ValueError),
        (b'{"audio_filepath": "b", "duration": 1, "offset": -2}', "line 3 has offset -2", ValueError),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message, built_in):
    (tmp_path / "m.json").write_bytes(b'{"audio_filepath": "a", "duration": 1}\n\n' + line)
    with pytest.raises(td.ManifestError, match=f"m.json.*{message}") as caught:
        td.ASRAudioText(tmp_path / "m.json")
    assert isinstance(caught.value, built_in)


def test_the_cache_follows_the_file_and_survives_damage(tmp_path):
    manifest, cache = write_lines(tmp_path / "m.json", LINES), tmp_path / "cache"
    td.ASRAudioText(manifest, cache_dir=cache)
    (stored,) = cache.glob("manifest/*.arrow")
    built = stored.stat().st_mtime_ns
    assert list(td.ASRAudioText(manifest, cache_dir=cache)) == ENTRIES
    assert stored.stat().st_mtime_ns == built

    stored.write_bytes(stored.read_bytes().replace(b"one", b"eno"))
    assert list(td.ASRAudioText(manifest, cache_dir=cache)) == ENTRIES

    manifest.write_text(TEXT.replace("one", "six"), encoding="utf-8")
    os.utime(manifest, ns=(0, built + 1))
    assert td.ASRAudioText(manifest, cache_dir=cache)[0].text_raw == "six\u2028two"


def test_no_writable_cache_only_warns(tmp_path):
    manifest = write_lines(tmp_path / "m.json", LINES)
    with pytest.warns(UserWarning, match="Cannot write to the cache"):
        assert list(td.ASRAudioText(manifest, cache_dir=manifest / "below a file")) == ENTRIES


@pytest.mark.parametrize("kind", [td.ASRAudioText, td.ASRSpeechLabel])
def test_a_bad_max_number_is_reported_by_that_name(tmp_path, kind):
    with pytest.raises(ValueError, match="max_number must be a whole number of at least 0, got -1"):
        kind(write_lines(tmp_path / "m.json", LINES), max_number=-1)
