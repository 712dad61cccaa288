"""Lists whose further columns are only information pack as they did before such columns were read."""

import warnings

import pytest
from helpers import RATE, encode, noise, read_lines, write_lines

import tarred_datasets as td


@pytest.fixture(autouse=True)
def audio(tmp_path):
    for name, seconds in {"a": 1, "b": 1, "short": 0.25, "long": 3}.items():
        (tmp_path / f"{name}.wav").write_bytes(encode(noise(int(seconds * RATE))))
    (tmp_path / "empty.wav").touch()


def assert_packs_whole(tmp_path, first, second, **options):
    lines = [{"audio_filepath": "a.wav", "text": "a"} | first, {"audio_filepath": "b.wav", "text": "b"} | second]
    packed = td.pack(write_lines(tmp_path / "m.json", lines), tmp_path / "out", workers=1, **options)
    assert packed.further_clips == []
    assert read_lines(packed.manifest) == [line | {"duration": 1, "shard_id": 0} for line in lines]


@pytest.mark.parametrize(
    "fields",
    [
        {"start": 61.0, "end": 61.7},
        {"start": 61000, "end": 62000},
        {"start": "00:01:01", "end": "00:01:02"},
        {"start_time": "2020-01-01 10:00"},
        {"start": [0.1, 0.5], "end": [0.4, 0.9]},
        {"start": -1, "end": -1},
        {"end": 63},
        {"stop": "p"},
    ],
)
def test_bounds_that_fit_no_file_of_their_own_are_information(tmp_path, fields):
    with pytest.warns(match=r"In 2 line\(s\).*line 1, the start and end did not cut the audio.*it has"):
        assert_packs_whole(tmp_path, fields, fields)


@pytest.mark.parametrize("absent", ["gone.wav", "empty.wav"])
@pytest.mark.parametrize(("key", "skip_bad"), [("prompt", False), ("prompt", True), ("noise_filepath", False)])
def test_a_column_whose_files_exist_in_part_stays_text(tmp_path, key, skip_bad, absent):
    with pytest.warns(match=f"line 2, '{key}' names audio files that do not exist.*--skip-bad"):
        assert_packs_whole(tmp_path, {key: "long.wav"}, {key: absent}, skip_bad=skip_bad)


@pytest.mark.parametrize("key", ["source", "source_audio_filepath", "recording"])
def test_the_recording_that_a_clip_was_cut_from_is_not_packed(tmp_path, key):
    with pytest.warns(match=f"'{key}' seems to name recordings"):
        assert_packs_whole(tmp_path, {key: "long.wav"}, {key: "long.wav"})


def test_only_manifests_leaves_further_paths_as_text(tmp_path):
    manifest = write_lines(tmp_path / "m.json", [{"audio_filepath": "a.wav", "text": "a", "target_filepath": "b.wav"}])
    packed = td.pack(manifest, tmp_path / "out", workers=1, only_manifests=True)
    assert read_lines(packed.manifest)[0]["target_filepath"] == "b.wav"


@pytest.mark.parametrize("column", ["wrd", "txt", "Words"])
def test_a_column_that_a_config_may_name_as_the_text_keeps_its_name(tmp_path, column):
    (tmp_path / "t.csv").write_text(f"path,{column}\na.wav,one")
    (line,) = read_lines(td.pack(tmp_path / "t.csv", tmp_path / "out", workers=1).manifest)
    assert line[column] == line["text"] == "one"


def test_a_count_of_words_is_no_transcript(tmp_path):
    manifest = write_lines(tmp_path / "m.json", [{"audio_filepath": "a.wav", "label": "x", "words": 5}])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert "text" not in read_lines(td.pack(manifest, tmp_path / "out", workers=1).manifest)[0]


@pytest.mark.parametrize("fields", [{"words": "5"}, {"txt": "a.txt"}])
def test_a_count_or_a_path_in_a_table_is_no_transcript(tmp_path, fields):
    ((column, value),) = fields.items()
    (tmp_path / "t.csv").write_text(f'path,label,{column},video_duration\na.wav,x,{value},"1,500"')
    (line,) = read_lines(td.pack(tmp_path / "t.csv", tmp_path / "out", workers=1).manifest)
    assert ("text" in line, line[column], line["video_duration"]) == (False, value, "1,500")


@pytest.mark.parametrize(
    "note", [{"file": "long.wav", "speaker": "x"}, {"file": "long.wav", "start": 61.5, "stop": 63}]
)
def test_an_object_that_describes_a_file_stays_whole(tmp_path, note):
    assert_packs_whole(tmp_path, {"meta": note}, {"meta": note})


def test_a_file_that_ends_before_the_lines_offset_is_no_clip_until_it_has_its_own(tmp_path):
    line = {"audio_filepath": "long.wav", "text": "a", "offset": 2, "duration": 1, "voice": "short.wav"}
    with pytest.warns(match="'short.wav' ends before the line's offset.*set 'voice_offset' to 0"):
        packed = td.pack(write_lines(tmp_path / "m.json", [line]), tmp_path / "text", workers=1)
    assert read_lines(packed.manifest) == [line | {"shard_id": 0}]
    td.pack(write_lines(tmp_path / "m.json", [line | {"voice_offset": 0}]), tmp_path / "out", workers=1)
    (sample,) = td.AudioDataset(tmp_path / "out", sample_rate=RATE, audio={"audio": "audio_filepath", "voice": "voice"})
    assert len(sample["voice"]) == RATE // 4


def test_a_folder_with_a_manifest_means_that_even_beside_kaldis_files(tmp_path):
    write_lines(tmp_path / "m.json", [{"audio_filepath": "a.wav", "text": "a"}])
    (tmp_path / "wav.scp").write_text("u cat a.wav |")
    assert read_lines(td.pack(tmp_path, tmp_path / "out", workers=1).manifest)[0]["text"] == "a"
