"""What a transform adds is collated, features work on dicts, and a Mix collates as its datasets do."""

import numpy as np
import pytest
import torch
from helpers import LABELS, RATE, assert_same, corpus, peer
from torch.utils.data import DataLoader

import tarred_datasets as td


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus(
        tmp_path_factory.mktemp("data"), [4], seconds=lambda i: (1 + i) / 8, extra=lambda i: {"n": i + 1, "label": "a"}
    )


def first(dataset, size=2, **options):
    return next(iter(td.Loader(dataset, batch_size=size, **options)))


def in_a_tuple(data, make):
    return first(data.dataset(transform=lambda sample, context: (*sample, make(context.line["n"]))))[5]


def in_a_dict(data, make, **options):
    return first(data.dicts(transform=lambda sample, context: sample | {"x": make(context.line["n"])}, **options))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda n: torch.full((n,), n), torch.tensor([[1, 0], [2, 2]])),
        (lambda n: np.ones((n, 1), np.float32), torch.tensor([[[1.0], [0]], [[1], [1]]])),
        (lambda n: torch.ones(1, n, dtype=torch.bfloat16), torch.tensor([[[1, 0]], [[1, 1]]], dtype=torch.bfloat16)),
        (lambda n: torch.ones(n, dtype=torch.bool), torch.tensor([[True, False], [True, True]])),
        (lambda n: n, torch.tensor([1, 2])),
        (lambda n: torch.tensor(n / 2), torch.tensor([0.5, 1])),
        (lambda n: "a" * n, ["a", "aa"]),
        (lambda n: None if n == 1 else n, [None, 2]),
    ],
)
def test_an_added_field_is_padded_in_tuples_and_in_dicts(data, make, expected):
    assert_same(in_a_tuple(data, make), expected)
    assert_same(in_a_dict(data, make)["x"], expected)


def test_in_a_tuple_lists_and_dicts_keep_torchs_form_whether_or_not_they_need_padding(data):
    assert_same(in_a_tuple(data, lambda n: [n] * n), [torch.tensor([1, 2]), torch.tensor([0, 2])])
    assert_same(in_a_tuple(data, lambda n: [n, 0]), [torch.tensor([1, 2]), torch.tensor([0, 0])])
    assert_same(in_a_tuple(data, lambda n: {"ids": np.ones(n, int)}), {"ids": torch.tensor([[1, 0], [1, 1]])})


def test_in_a_dict_a_list_of_numbers_is_an_array_with_lengths_and_its_own_padding(data):
    for make in (lambda n: [7] * (n - 1), lambda n: np.full(n - 1, 7, np.uint8)):
        batch = in_a_dict(data, make, pad_values={"x": -100})
        assert (batch["x"].tolist(), batch["x_lengths"].tolist()) == ([[-100], [7]], [0, 1])


def test_what_cannot_be_collated_is_named(data):
    with pytest.raises(ValueError, match=r"added field 1 must have the same number of axes in every sample"):
        in_a_tuple(data, lambda n: np.zeros([1] * n))
    with pytest.raises(ValueError, match=r"added field 1 cannot be collated .* or give a collate_fn"):
        in_a_tuple(data, lambda n: object())
    with pytest.raises(ValueError, match=r"added field 1 must have the same keys .* \['a'\] and \['a', 'b'\]"):
        in_a_tuple(data, lambda n: dict.fromkeys("ab"[:n], 1))
    with pytest.raises(ValueError, match="The field 'x' must have the same number of axes"):
        in_a_dict(data, lambda n: np.zeros([1] * n))


def test_the_class_of_a_feature_module_is_refused_at_once(data):
    with pytest.raises(ValueError, match=r"got its class\. Make one, as in WhisperLogMel\(\)"):
        td.Loader(data.dicts(), batch_size=2, features=td.WhisperLogMel)


@pytest.mark.slow
def test_a_feature_extractor_of_transformers_is_refused_at_once(data):
    with pytest.raises(ValueError, match=r"is a WhisperFeatureExtractor of transformers.*td\.WhisperLogMel"):
        td.Loader(data.dicts(), batch_size=2, features=peer("transformers").WhisperFeatureExtractor())


def test_features_replace_the_audio_of_a_dict(data):
    mel = td.AudioToMelSpectrogramPreprocessor().eval()
    features, frames, *_ = first(data.dataset(), features=mel)
    assert_same(first(data.dicts(), features=mel), first(data.dicts()) | {"audio": features, "audio_lengths": frames})
    samples = first(td.TarredSampleDataset(data.tars, decode=True), features=[mel, lambda signal, lengths: -signal])
    assert_same((samples["wav"], samples["wav_lengths"]), (-features, frames))
    with pytest.raises(ValueError, match="built for the dataset's 16000 Hz, got 8000"):
        first(td.Mix([data.dicts()]), features=td.AudioToMelSpectrogramPreprocessor(8000))


class Counting(td.TarredAudioToCharDataset):
    def collate_fn(self, batch):
        return len(batch)


class NemoStyle(td.TarredAudioToCharDataset):
    def _collate_fn(self, batch):
        return len(batch)


class OtherNemoStyle(td.TarredAudioToCharDataset):
    def _collate_fn(self, batch):
        return -len(batch)


class Collating(td.TarredAudioToCharDataset):
    def collate(self, samples, allocate):
        return len(samples)


def assigned(*arguments):
    dataset = td.TarredAudioToCharDataset(*arguments)
    dataset.collate_fn = len
    return dataset


@pytest.mark.parametrize("kind", [Counting, NemoStyle, Collating, assigned])
def test_a_mix_keeps_its_datasets_collation_or_refuses_if_they_differ(data, kind):
    def make(kind):
        return kind(data.tars, data.manifest, LABELS, RATE)

    mix = td.Mix([make(kind), td.Mix([make(kind)])])
    assert list(td.Loader(mix, batch_size=5)) == list(DataLoader(mix, 5, collate_fn=mix.collate_fn)) == [5, 3]
    for other in (td.TarredAudioToCharDataset, OtherNemoStyle):
        differing = td.Mix([make(other), make(kind)])
        with pytest.raises(ValueError, match=r"must collate alike, but '0' uses .* and '1' uses .*give the Loader a"):
            td.Loader(differing, batch_size=5)
        with pytest.raises(ValueError, match="must collate alike"):
            differing.collate_fn([])
        assert list(td.Loader(differing, batch_size=5, collate_fn=len)) == [5, 3]


def test_a_mix_refuses_windows_of_different_lengths(data):
    def windows(seconds):
        files = {"audio_tar_filepaths": data.tars, "manifest_filepath": data.manifest}
        dataset = td.TarredAudioToSpeechLabelDataset(
            **files, labels=None, featurizer=td.WaveformFeaturizer(), window_length_in_sec=seconds
        )
        dataset.collate_fn = dataset.sliced_seq_collate_fn
        return dataset

    assert first(td.Mix([windows(0.1), windows(0.1)]))[0].shape == (2, 1600)
    with pytest.raises(ValueError, match=r"sliced_seq_collate_fn\(0.05, .* uses .*sliced_seq_collate_fn\(0.1, "):
        first(td.Mix([windows(0.05), windows(0.1)]))


def test_none_among_arrays_is_empty_and_arrays_of_text_stay_a_list(data):
    batch = in_a_dict(data, lambda n: None if n == 1 else torch.tensor([0.5]))
    assert_same((batch["x"], batch["x_lengths"]), (torch.tensor([[0], [0.5]]), torch.tensor([0, 1])))
    assert [own.tolist() for own in in_a_dict(data, lambda n: np.array(["a"] * n))["x"]] == [["a"], ["a", "a"]]


def test_a_padding_for_no_field_and_tuples_of_two_sizes_are_reported(data):
    with pytest.warns(UserWarning, match="pad_values names 'y', which no sample of a batch has"):
        in_a_dict(data, lambda n: [n], pad_values={"y": -100})
    with pytest.raises(ValueError, match=r"must have equally many fields, got \[5, 6\]"):
        first(td.Mix([data.dataset(), data.dataset(transform=lambda sample, context: (*sample, 1))]))


def test_features_pass_over_a_field_of_whole_numbers(data):
    renamed = data.dicts(transform=lambda sample, context: {"ids": [1, 2], "input_values": sample["audio"]})
    batch = first(renamed, features=lambda signal, lengths: -signal)
    assert_same((batch["ids"].tolist(), batch["input_values"]), ([[1, 2]] * 2, -first(data.dicts())["audio"]))
