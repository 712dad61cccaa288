"""Packing several clips to a line."""

import io
import tarfile
import warnings

import numpy as np
import pytest
import soundfile
import torch
from helpers import RATE, ROOT, command, contents, encode, noise, opened, peer, read_lines, write_lines

import tarred_datasets as td

NOISY = [noise(8000 + 800 * n, n) for n in range(4)]
CLEAN = [noise(8000 + 800 * n, 10 + n) for n in range(4)]
STORED_CLIPS = {"noisy": "audio_filepath", "clean": "target_filepath"}


def stored(packed, key):
    """The samples of the members that each line names under the key, from its own tar."""
    found = []
    for line in read_lines(packed.manifest):
        with tarfile.open(packed.shards[line["shard_id"]]) as tar:
            names = line[key] if isinstance(line[key], list) else [line[key]]
            files = [io.BytesIO(tar.extractfile(name).read()) for name in names]
        found.append(np.stack([soundfile.read(file, dtype="float32")[0] for file in files], -1).squeeze())
    return found


def assert_clips(packed, key, expected):
    for ours, theirs in zip(stored(packed, key), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def members(packed):
    names = []
    for shard in packed.shards:
        with tarfile.open(shard) as tar:
            names += tar.getnames()
    return names


@pytest.fixture
def lines(tmp_path):
    for folder, clips in (("noisy", NOISY), ("clean", CLEAN)):
        (tmp_path / folder).mkdir()
        for n, clip in enumerate(clips):
            (tmp_path / f"{folder}/{n}.wav").write_bytes(encode(clip))
    return [{"audio_filepath": f"noisy/{n}.wav", "target_filepath": f"clean/{n}.wav", "text": "a"} for n in range(4)]


def pack(tmp_path, lines, out="out", **options):
    return td.pack(write_lines(tmp_path / f"{out}.json", lines), tmp_path / out, workers=1, **options)


def test_a_pair_is_one_sample_with_both_members_side_by_side(tmp_path, lines):
    packed = pack(tmp_path, lines, num_shards=2)
    assert (packed.samples, len(opened(packed)), packed.further_clips) == (4, 4, ["target_filepath"])
    assert members(packed)[:4] == ["noisy_0.wav", "target_0.wav", "noisy_1.wav", "target_1.wav"]
    assert_clips(packed, "audio_filepath", NOISY)
    assert_clips(packed, "target_filepath", CLEAN)
    assert "Further clips: target_filepath" in command("pack", tmp_path / "out.json", tmp_path / "again").stdout


@pytest.mark.parametrize(
    "header", ["path,clean", "noisy_wav,clean_wav", "input_file_name,clean_file_name", "noisy_filepath,clean_filepath"]
)
def test_tables_of_pairs(tmp_path, lines, header):
    rows = [f"{n},noisy/{n}.wav,clean/{n}.wav,a" for n in range(4)]
    (tmp_path / "t.csv").write_text("\n".join([f"ID,{header},text", *rows]))
    packed, (first, second) = td.pack(tmp_path / "t.csv", tmp_path / "out"), header.split(",")
    assert_clips(packed, "audio_filepath" if first == "path" else first, NOISY)
    assert_clips(packed, second, CLEAN)
    assert len(members(packed)) == 8


def test_the_made_up_duration_of_a_separation_recipe_cuts_nothing(tmp_path, lines):
    (tmp_path / "t.csv").write_text("ID,duration,mix_wav,mix_wav_format,s1_wav\n0,0.1,noisy/0.wav,wav,clean/0.wav")
    with pytest.warns(match="No line has a transcript"):
        assert read_lines(td.pack(tmp_path / "t.csv", tmp_path / "out").manifest)[0]["duration"] == 0.5


@pytest.mark.parametrize(
    "form",
    [
        lambda clip: clip,
        lambda clip: torch.from_numpy(clip)[None],
        lambda clip: (clip, RATE),
        lambda clip: clip.tolist(),
        lambda clip: {"array": clip, "sampling_rate": RATE},
        lambda clip: {"bytes": encode(clip, format="FLAC"), "path": None},
        encode,
    ],
)
@pytest.mark.parametrize("main", ["audio", "noisy"])
def test_a_second_clip_in_memory_is_a_member_and_not_numbers(tmp_path, form, main):
    samples = [
        {main: form(noisy), "target": form(clean), "sample_rate": RATE, "text": "a", "voice": np.ones(192, "float32")}
        for noisy, clean in zip(NOISY, CLEAN, strict=True)
    ]
    packed = td.pack(samples, tmp_path / "out", workers=1)
    assert_clips(packed, "audio_filepath", NOISY)
    assert_clips(packed, "target", CLEAN)
    assert len(members(packed)) == 8
    assert read_lines(packed.manifest)[0]["voice"] == [1.0] * 192


def test_a_long_array_that_may_be_audio_is_not_written_as_numbers_in_silence(tmp_path):
    with pytest.warns(match="'other' is a long array.*'other_sample_rate'"):
        td.pack([{"audio": (NOISY[0], RATE), "other": CLEAN[3], "text": "a"}], tmp_path / "out")
    sample = {"audio": (NOISY[0], RATE), "other": CLEAN[3], "other_sample_rate": 8000, "text": "a"}
    assert read_lines(td.pack([sample], tmp_path / "said").manifest)[0]["other_duration"] == 1.3


@pytest.mark.slow
def test_a_hugging_face_dataset_with_two_audio_columns(tmp_path):
    datasets = peer("datasets")
    columns = {"noisy": NOISY, "clean": CLEAN}
    source = datasets.Dataset.from_dict(
        {name: [{"bytes": encode(own), "path": f"{n}.wav"} for n, own in enumerate(columns[name])] for name in columns}
    )
    packed = td.pack(source.cast(datasets.Features(dict.fromkeys(columns, datasets.Audio()))), tmp_path / "out")
    assert_clips(packed, "noisy", NOISY)
    assert_clips(packed, "clean", CLEAN)


def test_a_file_for_each_channel(tmp_path, lines):
    lines = [{"audio_filepath": [f"noisy/{n}.wav", f"clean/{n}.wav"], "text": "a"} for n in range(4)]
    both = [np.stack(pair, 1) for pair in zip(NOISY, CLEAN, strict=True)]
    packed = pack(tmp_path, lines, num_shards=2)
    assert_clips(packed, "audio_filepath", both)
    assert_clips(td.pack(tmp_path / "out", tmp_path / "again", 3), "audio_filepath", both)
    with pytest.warns(match="a file for each channel keep them all"):
        pack(tmp_path, lines, "mono", mono=True)
    with pytest.raises(td.ManifestError, match=r"line 1: its channels .* last 0\.5 and 0\.65 s"):
        pack(tmp_path, [{"audio_filepath": ["noisy/0.wav", "noisy/3.wav"]}], "uneven")


def test_a_reference_keeps_its_length_and_is_stored_once_in_a_shard(tmp_path, lines):
    lines = [{"audio_filepath": f"noisy/{n}.wav", "reference": "noisy/3.wav", "label": "x"} for n in range(4)]
    packed = pack(tmp_path, lines, num_shards=2)
    assert members(packed) == ["noisy_0.wav", "reference_3.wav", "noisy_1.wav", "noisy_2.wav", "noisy_3.wav"]
    assert_clips(packed, "audio_filepath", NOISY)
    assert_clips(packed, "reference", [NOISY[3]] * 4)
    assert [line.get("reference_duration") for line in read_lines(packed.manifest)] == [0.65, 0.65, 0.65, None]


def test_each_clip_is_sliced_at_its_own_place_and_converted(tmp_path, lines):
    lines = [line | {"offset": 0.25, "duration": 0.125} for line in lines[:2]]
    lines[1] |= {"target_offset": 0.125, "target_duration": 0.25}
    packed = pack(tmp_path, lines, slice_with_offset=True, force_codec="flac")
    assert_clips(packed, "audio_filepath", [own[4000:6000] for own in NOISY[:2]])
    assert_clips(packed, "target_filepath", [CLEAN[0][4000:6000], CLEAN[1][2000:6000]])
    last = read_lines(packed.manifest)[1]
    assert (last["target_offset"], last["target_source_audio_offset"], last["target_duration"]) == (0, 0.125, 0.25)
    assert all(name.endswith(".flac") for name in members(packed))
    assert len(stored(pack(tmp_path, lines, "slow", sample_rate=8000), "target_filepath")[0]) == 4000


def test_a_bad_further_clip_costs_its_whole_line(tmp_path, lines):
    (tmp_path / "clean/1.wav").unlink()
    (tmp_path / "clean/2.wav").write_bytes(b"not audio" * 99)
    pairs = [{"input_filepath": line["audio_filepath"], "target_filepath": line["target_filepath"]} for line in lines]
    with pytest.raises(
        td.ManifestError, match=r"line 2: its 'target_filepath' 'clean/1.wav' is neither.*\n.*line 3, its"
    ):
        pack(tmp_path, pairs)
    with pytest.raises(td.TarredError, match="line 1, its 'target_filepath'"):
        pack(tmp_path, [lines[2] | {"duration": 0.5}], "copied")
    with pytest.warns(match=r"2 line\(s\) are left out"):
        packed = pack(tmp_path, lines, skip_bad=True)
    assert (packed.filtered, len(members(packed))) == ({"bad": 2}, 4)
    assert_clips(packed, "target_filepath", [CLEAN[0], CLEAN[3]])


def test_appending_and_packing_again_keep_the_pairs(tmp_path, lines):
    pack(tmp_path, lines)
    swapped = [line | {"target_filepath": line["audio_filepath"].replace("noisy", "clean")} for line in lines[::-1]]
    packed = td.pack(write_lines(tmp_path / "more.json", swapped), tmp_path / "out", append_to=tmp_path / "out")
    assert len(set(members(packed))) == 16
    again = td.pack(tmp_path / "out", tmp_path / "again", 3, rename={"target_filepath": "clean"})
    assert_clips(again, "audio_filepath", NOISY + NOISY[::-1])
    assert_clips(again, "clean", CLEAN + CLEAN[::-1])
    assert len(members(td.pack(tmp_path / "out", tmp_path / "alone", drop=["target_filepath"]))) == 8


def test_a_changed_further_clip_is_no_finished_pack_and_sizes_count_it(tmp_path, lines):
    packed = pack(tmp_path, lines, shard_size="60KB")
    assert len(packed.shards) == 4
    (tmp_path / "clean/0.wav").write_bytes(encode(noise(8001)))
    with pytest.raises(td.ConfigError, match="already holds a dataset"):
        pack(tmp_path, lines, shard_size="60KB")


def test_columns_that_only_look_like_clips_stay_as_they_are(tmp_path, lines):
    (tmp_path / "a.rttm").write_text("SPEAKER")
    extra = {"rttm_filepath": "a.rttm", "original_path": "clean/0.wav", "text": "see clean/0.wav", "tags": []}
    lines = [line | extra | {"utterance": line["audio_filepath"]} for line in lines]
    with warnings.catch_warnings(action="error"):
        packed = pack(tmp_path, lines, keep_paths=["target_filepath"])
    assert (packed.further_clips, len(members(packed))) == ([], 4)
    assert read_lines(packed.manifest)[0] == lines[0] | {
        "audio_filepath": "noisy_0.wav",
        "duration": 0.5,
        "shard_id": 0,
    }
    with pytest.warns(match=r"In 4 line\(s\).*'target_filepath' names audio files that do not exist"):
        packed = pack(tmp_path, [line | {"target_filepath": "gone/0.wav"} for line in lines], "gone")
    assert read_lines(packed.manifest)[0]["target_filepath"] == "gone/0.wav"


def test_an_id_that_is_the_members_name_stays_when_packed_again(tmp_path, lines):
    pack(tmp_path, [{"audio_filepath": "noisy/0.wav", "id": "noisy_0.wav", "text": "a"}])
    again = td.pack(tmp_path / "out", tmp_path / "again", force_codec="flac", workers=1)
    assert (again.further_clips, read_lines(again.manifest)[0]["id"]) == ([], "noisy_0.wav")
    with pytest.raises(ValueError, match="columns that exist, got 'target'"):
        pack(tmp_path, lines, "misspelled", keep_paths=["target"])


def test_pairs_give_the_same_bytes_on_any_workers(tmp_path, lines):
    manifest = write_lines(tmp_path / "pairs.json", lines)
    for workers in (1, 2):
        td.pack(manifest, tmp_path / f"out{workers}", 2, workers=workers, shuffle=True, force_codec="flac")
    first, second = ({k: v for k, v in contents(tmp_path / f"out{n}").items() if "catalog_" not in k} for n in (1, 2))
    assert first == second


@pytest.mark.slow
def test_nemo_reads_the_main_clips_of_pairs(tmp_path, lines):
    classes = peer("nemo.collections.asr.data.audio_to_text")
    adapters = peer("nemo.collections.common.data.lhotse.nemo_adapters")
    packed = pack(tmp_path, lines, num_shards=2)
    tars = str(tmp_path / "out/audio_{0..1}.tar")
    dataset = classes.TarredAudioToCharDataset(tars, packed.manifest, ["a"], RATE)
    cuts = adapters.LazyNeMoTarredIterator(packed.manifest, tars, skip_missing_manifest_entries=True)
    for read in ([sample[0].numpy() for sample in dataset], [cut.load_audio()[0] for cut in cuts]):
        for ours, theirs in zip(NOISY, read, strict=True):
            np.testing.assert_array_equal(ours, theirs)


def test_stored_pairs_and_channels_still_open():
    speech = td.AudioDataset(ROOT / "tests/fixtures/packed_clips_v1", sample_rate=RATE, audio=STORED_CLIPS)
    found = [[(sample[name] * 32768).tolist() for name in STORED_CLIPS] for sample in speech]
    assert found == [[[1, 2], [3, 4]], [[5.5], [7]]]  # The second line's two channels are averaged.


def test_slicing_keeps_a_reference_whole_beside_a_whole_file(tmp_path, lines):
    line = {"audio_filepath": "noisy/0.wav", "duration": 0.5, "reference": "clean/3.wav", "text": "a"}
    assert_clips(pack(tmp_path, [line], slice_with_offset=True), "reference", [CLEAN[3]])
    segment = pack(tmp_path, [line | {"duration": 0.25}], "segment", slice_with_offset=True)
    assert_clips(segment, "reference", [CLEAN[3][:4000]])
