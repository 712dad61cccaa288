"""Every sample has a unique key, and a transform is told its line, key and source."""

import io
import pickle
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from helpers import RATE, ROOT, assert_same, corpus, encode, noise, write_lines, write_tar
from hypothesis import given
from hypothesis import strategies as st

import tarred_datasets as td
from tarred_datasets.catalogs.nemo.fields import file_id, file_ids
from tarred_datasets.engine.keys import Repeats, count_repeats
from tarred_datasets.storage.cache import Stored

DATA = ROOT / "tests/fixtures/runs_0.1.0/data"


@given(st.lists(st.text("a#01", max_size=4), min_size=1, max_size=12))
def test_keys_are_unique_and_lead_back_whatever_the_ids(ids):
    column = pa.array(ids, pa.large_string())
    repeats, counts = Repeats(Stored(count_repeats([column]))), Counter(ids)
    keys = [repeats.key(name, entry) for entry, name in enumerate(ids)]
    assert [repeats.entries(column, key).tolist() for key in keys] == [[entry] for entry in range(len(ids))]
    assert [key == name for key, name in zip(keys, ids, strict=True)] == [counts[name] == 1 for name in ids]


@given(st.lists(st.text("aé./\\\n", max_size=6), min_size=1, max_size=8))
def test_a_column_of_paths_gives_the_file_ids_that_each_path_does(paths):
    column = pa.array(["left/out.wav", *paths], pa.large_string())[1:]
    assert file_ids(column).to_pylist() == list(map(file_id, paths))


@pytest.fixture
def segments(tmp_path):
    """Three lines share one recording, and one has its own."""
    write_tar(tmp_path / "data/audio_0.tar", {"long.wav": encode(noise(RATE)), "short.wav": encode(noise(99))})
    lines = [{"audio_filepath": "long.wav", "offset": n / 4, "duration": (1 + n) / 16, "n": n} for n in range(3)]
    lines.insert(1, {"audio_filepath": "short.wav", "duration": 0.01, "n": 9})
    return write_lines(tmp_path / "data/tarred_audio_manifest.json", lines).parent


def numbered(folder, **options):
    return td.AudioDataset(folder, sample_rate=RATE, fields=["n"], **options)


def test_a_key_outlasts_filters_subsets_and_a_move(segments, tmp_path):
    numbers = {"long#0": 0, "short": 9, "long#1": 1, "long#2": 2}
    whole = numbered(segments)
    assert {sample["key"]: sample["n"] for sample in whole} == numbers
    moved = numbered(shutil.copytree(segments, tmp_path / "moved"))
    for dataset in (numbered(segments, min_duration=0.1), whole.select([3, 2]), moved.select([2, 3])):
        assert {sample["key"]: sample["n"] for sample in dataset} == {"long#1": 1, "long#2": 2}
        assert [dataset.get(key)["n"] for key in ("long#1", "long#2")] == [1, 2]
        with pytest.raises(KeyError, match="No kept sample has the key or file ID 'long#0'"):
            dataset.get("long#0")
    assert (whole.get("long")["n"], whole.select([3, 2]).get("long")["n"]) == (0, 2)


def test_in_a_mix_a_key_starts_with_its_source(segments):
    dataset = numbered(segments, transform=lambda sample, context: sample | {"source": context.source})
    mix = td.Mix({"clean": dataset.select([1]), "noisy": td.Mix([dataset.select([0]), dataset.select([2])])})
    loader = td.Loader(mix, batch_size=3)
    (batch,) = loader
    assert batch["key"] == loader.plan(0).keys(0) == ["clean/short", "noisy/0/long#0", "noisy/1/long#1"]
    assert batch["source"] == ["clean", "noisy/0", "noisy/1"]
    assert [(mix.get(key)["key"], mix.get(key)["n"]) for key in batch["key"]] == list(
        zip(batch["key"], [9, 0, 1], strict=True)
    )
    assert dataset[0]["source"] is None
    with pytest.raises(KeyError, match="start with their source: clean/, noisy/0/, noisy/1/"):
        mix.get("short")


def test_a_mix_takes_its_weights_by_name(segments):
    sources = {"a": numbered(segments), "b": numbered(segments)}
    assert td.Mix(sources, {"b": 1, "a": 3}).shares == td.Mix(sources, [3, 1]).shares == [6, 2]
    with pytest.raises(ValueError, match=r"one number for each of \['a', 'b'\]"):
        td.Mix(sources, {"a": 1, "c": 1})
    with pytest.raises(ValueError, match="without a slash"):
        td.Mix({"a/b": sources["a"]})


def told(sample, context):
    return context.key, context.line, context.source


def tokens(kind, name, *arguments):
    return lambda **options: kind(None, DATA / name / "metadata.json", *arguments, **options)


FILES = {"audio_tar_filepaths": DATA / "audio_{0..3}.tar", "manifest_filepath": DATA / "manifest.json"}
DATASETS = {
    "dicts": lambda **options: td.AudioDataset(*FILES.values(), sample_rate=RATE, **options),
    "characters": lambda **options: td.TarredAudioToCharDataset(**FILES, labels=None, sample_rate=RATE, **options),
    "labels": lambda **options: td.TarredAudioToMultiLabelDataset(**FILES, sample_rate=RATE, min_duration=0, **options),
    "noise": lambda **options: td.AugmentationDataset(*reversed(FILES.values()), **options),
    "samples": lambda **options: td.TarredSampleDataset(DATA / "beside.tar", **options),
    "arrays": lambda **options: td.TarredArrayDataset(DATA / "arrays.tar", **options),
    "pairs": tokens(td.TarredTranslationDataset, "pairs", None, None),
    "sentences": tokens(td.TarredSentenceDataset, "text", None),
    "windows": tokens(td.TarredL2RLanguageModelingDataset, "text", None, 16),
    "documents": tokens(td.TarredDocumentDataset, "text", None, 16),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_every_datasets_transform_is_told_its_key_line_and_source(kind):
    dataset = DATASETS[kind](transform=told)
    mix = td.Mix({"only": dataset})
    samples = [sample for batch in td.Loader(mix, batch_size=9, num_workers=1, collate_fn=list) for sample in batch]
    assert len({key for key, _, _ in samples}) == len(dataset)
    for key, line, source in samples[::7]:
        assert (key, source) == (f"only/{line['file_id']}", "only")
        assert dict(mix.get(key)[1]) == dict(dataset.get(line["file_id"])[1]) == line


def test_the_line_has_every_field_and_travels_without_its_manifest(tmp_path):
    data = corpus(tmp_path, [300], extra=lambda index: {"prompt": {"ask": index}} if index else {})
    _, line, _ = data.dataset(transform=told)[1]
    assert dict(line) == data.lines[1] | {"file_id": "u1"}
    assert data.dataset(transform=told)[0][1]["prompt"] is None
    assert len(pickle.dumps(line)) < 300


def test_equal_names_in_two_tars_get_keys_of_their_own(tmp_path):
    def npy(first):
        np.save(file := io.BytesIO(), np.arange(first, first + 9))
        return file.getvalue()

    tars = [write_tar(tmp_path / f"{n}.tar", {"a.npy": npy(100 * n)}) for n in range(2)]
    samples = td.TarredSampleDataset(tars, decode=True)
    assert (td.Loader(samples, batch_size=2).plan().keys(0), samples.get("a#1")["npy"][0]) == (["a#0", "a#1"], 100)
    (tmp_path / "metadata.json").write_text("{}")
    pad = type("Tokenizer", (), {"pad_id": 0})
    windows = td.TarredL2RLanguageModelingDataset(tars, tmp_path / "metadata.json", pad, 4, shuffle_n=0)
    keys = td.Loader(windows, batch_size=4).plan().keys(0)
    assert keys == ["a.npy#0#0", "a.npy#0#1", "a.npy#1#0", "a.npy#1#1"]
    assert_same([windows.get(key) for key in keys], [windows[index] for index in range(4)])
    assert_same(windows.get("a.npy#1"), windows[1])


def test_get_and_in_take_a_field_of_other_lines_for_absent(tmp_path):
    dataset = corpus(tmp_path, [2], extra=lambda index: {"prompt": "ask"} if index else {}).dataset(transform=told)
    lines = [line for _, line, _ in dataset]
    assert [(line.get("prompt", "none"), "prompt" in line) for line in lines] == [("none", False), ("ask", True)]


def test_a_subclass_of_the_sample_dataset_is_given_the_whole_sample():
    class Whole(td.TarredSampleDataset):
        def load(self, row, member, context):
            return self.rows.key(row), member.name, member.read()

    key, name, data = Whole(DATA / "beside.tar")[0]
    assert (key, name, data[:4], data[-5:]) == ("s0", "s0", b"RIFF", b"amber")
