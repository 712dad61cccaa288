import json

import numpy as np
import pytest
import torch
from helpers import RATE, assert_same, noise
from unlabelled import NEST, noise_manifest, sections

import tarred_datasets as td

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WAYS = ["loose", "tarred", "lhotse"]
SECONDS = [1.0, 1.25, 1.5, 1.125, 1.375, 1.0625]
MIXING = {"_target_": f"{NEST}.MultiSpeakerNoiseAugmentation", "prob": 0.7, "noise_ratio": 0.5}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return sections(tmp_path_factory.mktemp("speech"), SECONDS, label="a speaker")


def batches(section, **options):
    return list(td.from_config({"train_ds": section}, **options))


def decibels(signal, other):
    return 10 * np.log10(float(signal.square().mean() / other.square().mean()))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "model",
    [
        {"loss_list": {"contrastive": {}}},
        {"quantizer": {}, "masking": {}},
        {"decoder": {"_target_": "nemo.collections.asr.modules.ConvASRDecoderReconstruction"}},
    ],
)
def test_a_masking_model_needs_neither_text_nor_labels(speech, way, model):
    audio, lengths, tokens, counts = next(iter(td.from_config(model | {"train_ds": speech[way]})))
    assert lengths.tolist() == [own * RATE for own in SECONDS[:4]]
    assert audio[2].tolist() == noise(24000, 2).tolist()
    assert tokens.shape == (4, 0)
    assert counts.tolist() == [0] * 4


def test_the_class_of_the_model_decides_whether_there_is_noise(speech):
    def first(name, **keys):
        config = {"target": f"nemo.collections.asr.models.ssl_models.{name}", "train_ds": speech["loose"] | keys}
        return next(iter(td.from_config(config)))

    assert len(first("EncDecMaskedTokenPredModel", noise_manifest="???", batch_augmentor=MIXING)) == 4
    quiet = first("EncDecDenoiseMaskedTokenPredModel")
    assert quiet.noisy_audio.equal(quiet.audio)


def test_validation_has_noise_batches_if_training_has(speech):
    config = {"train_ds": speech["loose"] | {"noise_manifest": None}, "validation_ds": speech["loose"]}
    assert next(iter(td.from_config(config, "validation_ds"))).noise_len.tolist() == [16000, 20000, 24000, 18000]


@pytest.mark.parametrize("way", WAYS)
def test_noise_is_a_part_of_a_noise_clip_and_never_longer_than_its_speech(speech, tmp_path, way):
    long, short = noise(3 * RATE, 50), noise(RATE // 2, 51)
    loader = td.from_config({"train_ds": speech[way] | {"noise_manifest": noise_manifest(tmp_path, long, short)}})
    starts = []
    for batch in (batch for _ in range(3) for batch in loader):
        assert batch.noisy_audio.equal(batch.audio + batch.noise)
        assert batch.noisy_audio_len.equal(batch.audio_len)
        for row, frames, length in zip(batch.noise.numpy(), batch.noise_len, batch.audio_len, strict=True):
            assert frames in (length, len(short))
            assert not row[frames:].any()
            starts.append((long if frames == length else short).tobytes().index(row[:frames].tobytes()))
    assert 0 in starts
    assert len(set(starts)) > 4


def test_silent_parts_are_passed_over_and_a_silent_clip_becomes_faint_noise(speech, tmp_path):
    mostly_silent = np.concatenate([np.zeros(4 * RATE, np.float32), noise(RATE)])
    for signal, least, most in ((mostly_silent, 0.1, 1), (np.zeros(2 * RATE), 0, 0.05)):
        for batch in batches(speech["loose"] | {"noise_manifest": noise_manifest(tmp_path / str(most), signal)}):
            assert all(least < peak < most for peak in batch.noise.abs().amax(1))


def test_short_clips_are_repeated_to_a_second_within_the_cap(tmp_path):
    section = sections(tmp_path, [0.25] * 6)["tarred"] | {"noise_manifest": None, "batch_duration": 2}
    found = batches(section)
    assert [tuple(batch.audio.shape) for batch in found] == [(2, RATE)] * 3
    assert noise(RATE // 4).tolist() * 4 in [row.tolist() for batch in found for row in batch.audio]


@pytest.mark.parametrize("source", ["noise", "speech"])
def test_an_overlay_has_the_share_and_the_level_that_were_asked_for(speech, tmp_path, source):
    mixing = MIXING | {"prob": 1, "noise_ratio": int(source == "noise"), "min_mix_rate": 0.25, "max_mix_rate": 0.25}
    mixing |= {f"min_r_{source}": 6, f"max_r_{source}": 6}
    keys = {"batch_augmentor": mixing, "noise_manifest": noise_manifest(tmp_path, np.full(100, 0.25))}
    for batch in batches(speech["tarred"] | keys):
        assert batch.noise_len.equal(batch.audio_len)
        for audio, added, length in zip(batch.audio, batch.noise, batch.audio_len, strict=True):
            assert added[:length].count_nonzero() / length == pytest.approx(0.25, abs=0.001)
            assert decibels(audio, added) == pytest.approx(6, abs=0.01)
            assert (len(added.unique()) == 2) == (source == "noise")


@pytest.mark.parametrize("name", ["SpeakerNoiseAugmentation", "MultiSpeakerNoiseAugmentation"])
@pytest.mark.parametrize("share", [0, 1])
@pytest.mark.parametrize("size", [1, 3])
def test_the_least_and_the_greatest_share_work_in_any_batch(speech, tmp_path, name, share, size):
    mixing = {"_target_": f"{NEST}.{name}", "prob": 1, "min_mix_rate": share, "max_mix_rate": share}
    keys = {"batch_augmentor": mixing, "noise_manifest": noise_manifest(tmp_path, noise(900)), "batch_size": size}
    for batch in batches(speech["loose"] | keys):
        assert batch.noise.isfinite().all()
        assert (batch.noise.count_nonzero(1) / batch.audio_len).tolist() == pytest.approx([share] * size, abs=0.01)


@pytest.mark.parametrize(("way", "start"), [("loose", None), ("tarred", "forkserver"), ("lhotse", None)])
def test_a_resume_repeats_the_noise_with_any_number_of_workers(speech, tmp_path, way, start):
    section = speech[way] | {"shuffle": True, "batch_size": 2, "batch_augmentor": MIXING}
    section["noise_manifest"] = noise_manifest(tmp_path, noise(3 * RATE, 50), noise(RATE, 51))
    loader = td.from_config({"train_ds": section | {"num_workers": 2, "multiprocessing_context": start}})
    states, whole = [], []
    for batch in (batch for _ in range(2) for batch in loader):
        whole.append(vars(batch))
        states.append(json.dumps(loader.state_dict()))
    for done in (1, 4):
        resumed = td.from_config({"train_ds": section})
        resumed.load_state_dict(json.loads(states[done - 1]))
        assert_same([vars(batch) for _ in range(resumed.epoch, 2) for batch in resumed], whole[done:])


@pytest.mark.parametrize("way", ["buckets", "concat", "input_cfg"])
def test_several_sources_share_the_noise(speech, tmp_path, way):
    one = speech["tarred"]
    manifest, tar = one["manifest_filepath"], one["tarred_audio_filepaths"]
    source = {"type": "nemo_tarred", "manifest_filepath": manifest, "tarred_audio_filepaths": tar}
    no_files = {"manifest_filepath": None, "tarred_audio_filepaths": None}
    keys = {
        "buckets": {"manifest_filepath": [[manifest]] * 2, "tarred_audio_filepaths": [[tar]] * 2},
        "concat": {"is_concat": True, "manifest_filepath": [manifest] * 2, "tarred_audio_filepaths": [tar] * 2},
        "input_cfg": {"use_lhotse": True, "input_cfg": [source] * 2, **no_files},
    }[way]
    found = batches(one | keys | {"noise_manifest": noise_manifest(tmp_path, noise(RATE)), "batch_augmentor": MIXING})
    assert sorted(length for batch in found for length in batch.audio_len) == sorted(2 * [s * RATE for s in SECONDS])
    assert all(batch.noise.any(1).all() for batch in found)


def test_noise_stays_within_its_line_and_comes_at_the_speechs_rate(speech, tmp_path):
    steps = np.repeat([0.125, 0.25, 0.5], 2 * RATE)
    section = speech["loose"] | {"noise_manifest": noise_manifest(tmp_path, steps, offset=2, duration=2)}
    for batch in batches(section | {"sample_rate": RATE // 2}):
        for row, frames, length in zip(batch.noise, batch.noise_len, batch.audio_len, strict=True):
            assert frames == length
            assert row[200 : frames - 200].numpy() == pytest.approx(0.25, abs=0.01)


def test_noise_that_cannot_be_read_is_named(speech, tmp_path):
    section = speech["loose"] | {"noise_manifest": noise_manifest(tmp_path, noise(RATE))}
    (tmp_path / "noise/c0.wav").write_bytes(b"not audio")
    with pytest.raises(td.TarredError, match=r"noise/c0\.wav"):
        batches(section)


def test_quoted_options_mean_what_they_say(speech):
    plain, quoted = (speech["loose"] | {"batch_augmentor": MIXING | {"max_num_segments": most}} for most in (2, "2"))
    assert_same(list(map(vars, batches(quoted))), list(map(vars, batches(plain))))


def test_pinning_keeps_every_field_in_its_place(speech, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.neg)
    batch = batches(speech["loose"] | {"batch_augmentor": MIXING})[0]
    expected = {name: None if value is None else -value for name, value in vars(batch).items()}
    assert_same(vars(batch.pin_memory()), expected)


def halved(sample, context):
    audio, length, *rest = sample
    return audio[: length // 2], length // 2, *rest


def test_a_transform_and_a_collate_fn_get_audio_and_noise(speech, tmp_path):
    section = speech["loose"] | {"noise_manifest": noise_manifest(tmp_path, noise(2 * RATE))}
    assert batches(section, transform=halved)[0].noise_len.tolist() == [8000, 10000, 12000, 9000]
    audio, _, added, _ = batches(section, collate_fn=list)[0][0]
    assert torch.equal(audio + added, batches(section)[0].noisy_audio[0, :RATE])
    with pytest.raises(ValueError, match="no place for the fields that the transform adds"):
        batches(section, transform=lambda sample, context: (*sample, 1))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batch_augmentor": {"_target_": "mine.Mixer"}}, "Mixer is not supported"),
        ({"batch_augmentor": MIXING | {"porb": 1}}, "Did you mean 'prob'"),
        ({"batch_augmentor": MIXING | {"prob": 2}}, "prob must be from 0 to 1"),
        ({"batch_augmentor": MIXING | {"min_r_noise": 30}}, "min_r_noise <= max_r_noise"),
        ({"batch_augmentor": MIXING | {"min_num_speakers": 0}}, "min_num_speakers must be"),
        ({"noise_manifest": "???"}, "noise_manifest is still"),
        ({"noise_manifest": "nowhere.json"}, "nowhere.json"),
        ({"noise_manifest": None, "features": True}, "computes them itself"),
        ({"noise_manifest": None, "kind": "asr", "labels": ["a"]}, "'noise_manifest' is not a known key"),
    ],
)
def test_a_wrong_key_is_refused_at_the_start(speech, keys, message):
    with pytest.raises(td.TarredError, match=message):
        td.from_config({"train_ds": speech["loose"] | keys})
