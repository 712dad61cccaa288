"""NeMo 3.0's self-supervised loaders and models beside ours."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import RATE, noise, peer
from omegaconf import OmegaConf
from unlabelled import NEST, noise_manifest, sections

import tarred_datasets as td
from tarred_datasets.datasets.speech import overlapping

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
MODULES, LOSSES = "nemo.collections.asr.modules", "nemo.collections.asr.losses"
WAYS = ["loose", "tarred", "lhotse"]
CONTRASTIVE, MASKED, DENOISING = (
    "SpeechEncDecSelfSupervisedModel",
    "EncDecMaskedTokenPredModel",
    "EncDecDenoiseMaskedTokenPredModel",
)


def model_of(name, trainer=None, **data):
    """A model of a few thousand weights."""
    config = {
        "sample_rate": RATE,
        "preprocessor": {"_target_": f"{MODULES}.AudioToMelSpectrogramPreprocessor", "features": 16, "pad_to": 16},
        "spec_augment": {"_target_": f"{MODULES}.MaskedPatchAugmentation", "patch_size": 16, "mask_patches": 3},
        "encoder": {"_target_": f"{MODULES}.ConformerEncoder", "feat_in": 16, "n_layers": 1, "d_model": 16},
        "optim": {"name": "adamw", "lr": 0.02, "sched": {"name": "CosineAnnealing"}},
    }
    if name == CONTRASTIVE:
        decoder = {"_target_": f"{MODULES}.ConvASRDecoderReconstruction", "feat_hidden": 16, "feat_out": 8}
        loss = {"_target_": f"{LOSSES}.ContrastiveLoss", "in_dim": 16, "proj_dim": 8, "combine_time_steps": 4}
        parts = {"decoder": decoder | {"feat_in": 16}, "loss": loss | {"num_negatives": 4}}
        config["loss_list"] = {"contrastive": parts}
    else:
        quantizer = {"_target_": f"{MODULES}.RandomProjectionVectorQuantizer", "code_dim": 4, "num_books": 1}
        config |= {
            "num_books": 1,
            "squeeze_single": False,
            "masking": {"_target_": f"{MODULES}.RandomBlockMasking", "feat_in": 16, "block_size": 16},
            "quantizer": quantizer | {"feat_in": 16, "num_classes": 64, "combine_time_steps": 4, "dist_fn": "l2"},
            "decoder": {"_target_": f"{MODULES}.MultiSoftmaxDecoder", "feat_in": 16, "num_classes": 64},
            "loss": {"_target_": f"{LOSSES}.MultiMLMLoss", "combine_time_steps": 4},
        }
    return getattr(peer("nemo.collections.asr.models.ssl_models"), name)(OmegaConf.create(config | data), trainer)


def signals(batch):
    return list(vars(batch).values())[1:]


def rows(batches, fields):
    """Each sample, as its part of each pair of a padded field and its lengths."""
    found = Counter()
    for batch in batches:
        values = fields(batch)
        for at in range(len(values[0])):
            pairs = zip(values[::2], values[1::2], strict=True)
            found[tuple(tuple(padded[at, : lengths[at]].tolist()) for padded, lengths in pairs)] += 1
    return found


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("extra", [{}, {"text": "Amber, 2 dunes!"}], ids=["no text", "text"])
def test_masking_models_get_nemos_samples(tmp_path, way, extra):
    model = model_of(MASKED, train_ds=sections(tmp_path, [0.25, 0.5, 0.125, 0.375, 0.75], **extra)[way])
    ours = rows(td.from_config(model.cfg), tuple)
    assert ours == rows(model.train_dataloader(), tuple)
    assert len(ours) == 5


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("noisy", [False, True])
def test_noise_batches_equal_nemos_where_nothing_is_drawn(tmp_path, way, noisy):
    # NeMo's Lhotse path lets noise run on into the padding, so there the clips have one length.
    seconds = [0.5] * 5 if way == "lhotse" and noisy else [0.375, 1.25, 1.0, 1.5, 0.75]
    manifest = noise_manifest(tmp_path, noise(RATE // 4, 50)) if noisy else None
    model = model_of(DENOISING, train_ds=sections(tmp_path, seconds)[way] | {"noise_manifest": manifest})
    ours, theirs = list(td.from_config(model.cfg)), list(model.train_dataloader())
    assert list(vars(ours[0])) == list(vars(theirs[0]))
    assert rows(ours, signals) == rows(theirs, signals)
    assert len(rows(ours, signals)) == 5


def measures(overlay, clip):
    """Its share of the clip, its start and end, its level, its stretches, its sources, and whether it is noise."""
    filled = np.flatnonzero(overlay)
    if not len(filled):
        return [0] * 7
    stretches = 1 + np.count_nonzero(np.diff(filled) > 1)
    level = 10 * np.log10(np.square(overlay).sum() / np.square(clip).sum())
    return len(filled), filled[0], filled[-1], level, stretches, len(np.unique(overlay[filled])), overlay.min() < 0


@pytest.mark.parametrize("name", ["SpeakerNoiseAugmentation", "MultiSpeakerNoiseAugmentation"])
def test_overlays_have_nemos_distribution(name):
    stats, batch_type = peer("scipy.stats"), peer("nemo.collections.asr.data.ssl_dataset").AudioNoiseBatch
    options = {"prob": 0.8, "noise_ratio": 0.3, "min_mix_rate": 0.2, "max_mix_rate": 0.9}
    ours, theirs = getattr(overlapping, name)(**options), getattr(peer(NEST), name)(**options)
    # Each source has a value of its own, by which an overlay shows how many went into it.
    lengths = [600, 200, 500, 350, 600]
    clips = [np.full(length, (at + 1) / 8, np.float32) for at, length in enumerate(lengths)]
    audio = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, clips)), batch_first=True)
    added = np.full(600, -1 / 16, np.float32)
    rng, drawn = np.random.default_rng(0), ([], [])
    random.seed(0)
    for _ in range(1000):
        drawn[0].append(measures(ours.overlay(clips[0], added, clips[1:], rng), clips[0]))
        batch = batch_type(None, audio, torch.tensor(lengths), torch.full((5, 600), -1 / 16), torch.tensor(lengths))
        drawn[1].append(measures(theirs(batch).noise[0].numpy(), clips[0]))
    for own, other in zip(*(np.array(values).T for values in drawn), strict=True):
        assert stats.ks_2samp(own, other).statistic < 0.08


@pytest.mark.parametrize(
    ("name", "way"), [(CONTRASTIVE, "tarred"), (MASKED, "loose"), (DENOISING, "tarred"), (DENOISING, "lhotse")]
)
def test_a_tiny_model_trains_and_validates(tmp_path, name, way):
    lightning, losses = peer("lightning.pytorch"), []

    class Noting(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            losses.append(float(outputs["loss"]))

    section = sections(tmp_path, [1.5, 1.25, 2.0, 1.75] * 2)[way] | {"defer_setup": way == "lhotse"}
    train = section | {"shuffle": True}
    if way == "lhotse":
        train["truncate_duration"] = 1.5
    else:
        train["augmentor"] = {"random_segment": {"prob": 1.0, "duration_sec": 1.5, "pad_to_duration": True}}
    if name == DENOISING:
        train["noise_manifest"] = noise_manifest(tmp_path, noise(3 * RATE, 50) / 8, noise(RATE, 51) / 8)
        train["batch_augmentor"] = {"_target_": f"{NEST}.MultiSpeakerNoiseAugmentation", "prob": 0.5}
    lightning.seed_everything(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=12, callbacks=[Noting()], **quiet)
    model = model_of(name, trainer, train_ds=train, validation_ds=section)
    td.attach_to_nemo(model)
    trainer.fit(model)
    assert isinstance(trainer.train_dataloader, td.Loader)
    assert len(losses) == 24
    assert np.mean(losses[-6:]) < np.mean(losses[:2])
    assert trainer.callback_metrics["val_loss"].isfinite()


@pytest.mark.parametrize("frames", [7, 30, 31, 40])
def test_crop_or_pad_equals_nemos(frames):
    (ours,) = td.features_from_config({"crop_or_pad_augment": {"audio_length": frames}})
    results, features = [], torch.rand(5, 4, 30)
    for module in (ours, peer(MODULES).CropOrPadSpectrogramAugmentation(frames)):
        torch.manual_seed(1)
        results.append(module(input_signal=features, length=torch.tensor([30, 9, 12, 30, 1])))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("key", ["cuts_path", "shar_path"])
def test_cuts_without_supervisions_give_nemos_noise_batches(tmp_path, key):
    lhotse, section = peer("lhotse"), sections(tmp_path, [0.5, 0.25, 0.75])["lhotse"]
    cuts = lhotse.CutSet([lhotse.Recording.from_file(path).to_cut() for path in sorted(tmp_path.glob("*.wav"))])
    cuts.to_file(tmp_path / "cuts.jsonl")
    (tmp_path / "shar").mkdir()
    cuts.to_shar(tmp_path / "shar", {"recording": "wav"})
    path = tmp_path / ("shar" if key == "shar_path" else "cuts.jsonl")
    model = model_of(
        DENOISING, train_ds=section | {"manifest_filepath": None, "tarred_audio_filepaths": None, key: str(path)}
    )
    ours = rows(td.from_config(model.cfg), signals)
    assert ours == rows(model.train_dataloader(), signals)
    assert len(ours) == 3
