"""Odd but sound input that 0.1.0 read rightly, and that lies close to something that is refused."""

import os

import pytest
import torch
from helpers import LABELS, RATE, corpus, peer, tarred, write_lines

import tarred_datasets as td


def characters(tars, manifests):
    return td.TarredAudioToCharDataset(tars, manifests, LABELS, RATE)


@pytest.mark.parametrize("word", ["disabled", "per_features"])
def test_an_unknown_word_turns_normalisation_off_with_a_warning(word):
    audio, lengths = torch.linspace(-1, 1, 1600)[None], torch.tensor([1600])
    with pytest.warns(UserWarning, match=f"normalize='{word}' turns normalisation off"):
        own = td.AudioToMelSpectrogramPreprocessor(normalize=word).eval()
    plain = td.AudioToMelSpectrogramPreprocessor(normalize=None).eval()
    assert torch.equal(own(audio, lengths)[0], plain(audio, lengths)[0])


@pytest.mark.slow
def test_a_negative_number_of_masks_means_none():
    peer("torchaudio")
    masks = td.SpectrogramAugmentation(freq_masks=-1, time_masks=-1, rect_masks=-1)
    assert masks(torch.ones(1, 8, 8), torch.tensor([8])).all()


@pytest.mark.slow
def test_the_width_of_masks_that_are_not_used_may_be_anything():
    peer("torchaudio")
    masks = td.SpectrogramAugmentation(freq_masks=0, freq_width=0.5, rect_masks=0, rect_freq=0.5)
    assert masks(torch.ones(1, 8, 8), torch.tensor([8])).all()


def test_a_chance_of_a_room_above_one_means_always(tmp_path):
    rooms = corpus(tmp_path, [1])
    config = {"prob": 1, "rir_manifest_path": str(rooms.manifest), "rir_tar_filepaths": str(rooms.tars[0])}
    with pytest.warns(UserWarning, match="rir_prob is 2, which means always"):
        td.process_augmentations({"rir_noise_aug": config | {"rir_prob": 2}})


def test_a_false_collate_fn_stands_for_none(tmp_path):
    data = corpus(tmp_path, [2])
    batch = next(iter(td.Loader(characters(data.tars, data.manifest), batch_size=2, collate_fn=False)))
    assert len(batch[0]) == 2


def test_a_section_that_is_pythons_none_in_yaml_is_null(tmp_path):
    (tmp_path / "c.yaml").write_text("model:\n  test_ds: None\n")
    with pytest.warns(UserWarning, match="is null"):
        assert td.from_config(tmp_path / "c.yaml", "test_ds") is None


def test_multi_label_validation_needs_no_training_manifest(tmp_path):
    valid = corpus(tmp_path, [2], seconds=lambda i: 0.25, extra=lambda i: {"label": "b a"})
    section = {"kind": "multi_label", "sample_rate": RATE, "batch_size": 2, "is_tarred": True}
    section |= {"tarred_audio_filepaths": str(valid.tars[0]), "manifest_filepath": str(valid.manifest)}
    config = {"train_ds": section | {"manifest_filepath": str(tmp_path / "gone.json")}, "validation_ds": section}
    with pytest.warns(UserWarning, match="numbered by its own lines.*gone.json"):
        assert next(iter(td.from_config(config, "validation_ds")))[2].tolist() == [[1, 0], [1, 0]]


def test_a_pattern_may_name_manifests_in_a_folder_without_tars(tmp_path):
    data = corpus(tmp_path / "a", [3])
    write_lines(tmp_path / "a" / "m.json", data.lines[:2])
    write_lines(tmp_path / "b" / "m.json", data.lines[2:])
    tarred("unpack", f"{tmp_path}/*/m.json", tmp_path / "out")
    assert len(list((tmp_path / "out").rglob("*.wav"))) == 3


def test_a_dataset_whose_transform_gives_dicts_with_rates_is_packed(tmp_path):
    def as_dict(sample, context):
        return {"audio": sample[0].numpy(), "sample_rate": RATE, "text": "a"}

    data, out = corpus(tmp_path / "a", [3]), tmp_path / "out"
    td.pack(td.TarredAudioToCharDataset(data.tars, data.manifest, LABELS, RATE, transform=as_dict), out, 1, workers=1)
    assert len(td.ASRAudioText(out / "tarred_audio_manifest.json")) == 3


def test_the_null_device_is_an_empty_manifest(tmp_path):
    assert len(td.ASRAudioText([str(corpus(tmp_path, [3]).manifest), os.devnull])) == 3


def test_a_longer_copy_of_a_corpus_may_keep_the_originals_durations(tmp_path):
    first = corpus(tmp_path / "a", [2], seconds=lambda i: 0.5, shard_ids=False)
    second = corpus(tmp_path / "b", [2], seconds=lambda i: 1.5, shard_ids=False)
    manifests = [write_lines(tmp_path / name, first.lines) for name in ("a.json", "b.json")]
    assert len(list(characters(first.tars + second.tars, manifests))) == 4


@pytest.mark.parametrize("lines", [["Each line is a record:", '{"text": "hi"}', "That is all."], ["{}", "Hello."]])
def test_prose_that_quotes_a_record_is_packed_as_text(tmp_path, lines):
    (tmp_path / "notes.md").write_text("\n".join(lines))
    (tmp_path / "notes.txt").write_text("\n".join(lines))
    for kind in ("md", "txt"):
        td.pack_text(tmp_path / f"notes.{kind}", tmp_path / kind, tokenizer=Bytes(), workers=1)
    as_md, as_txt = ([tar.read_bytes() for tar in sorted((tmp_path / kind).glob("*.tar"))] for kind in ("md", "txt"))
    assert as_md == as_txt != []


class Bytes:
    vocab_size, bos_id, eos_id, pad_id = 256, 1, 2, 0

    def text_to_ids(self, text):
        return list(text.encode())
