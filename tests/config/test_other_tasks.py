import pytest
from helpers import LABELS, RATE, corpus

import tarred_datasets as td

MODELS = "nemo.collections.asr.models"


@pytest.mark.parametrize(
    ("keys", "model", "name", "remedy"),
    [
        ({"num_spks": 4, "soft_targets": False}, {}, "diarization (it has num_spks)", "frame_labels"),
        ({}, {"target": f"{MODELS}.SortformerEncLabelModel"}, "diarization", "frame_labels"),
        ({}, {"decoder": {"_target_": "nemo.collections.common.parts.MultiLayerPerceptron"}}, "frame-level", "frame_"),
        ({"num_speakers": 2}, {}, "multi-talker", "frame_labels"),
        ({"num_sources": 2, "dataset": "mixtures"}, {"loss_list": {"a": 1}}, "target-speaker", "audio="),
        ({}, {"spk_kernel_type": "ff"}, "multi-talker", "frame_labels"),
        ({"random_padding": {"prob": 0.5}}, {}, "end-of-utterance", "frame_labels"),
        ({}, {"target": f"{MODELS}.asr_eou_models.EncDecRNNTBPEEOUModel"}, "end-of-utterance", "frame_labels"),
        ({}, {"model_defaults": {"initialize_prompt_feature": True}}, "language prompts", "transform"),
        ({"input_key": "noisy", "target_key": "clean"}, {}, "audio-to-audio", "audio="),
        ({"text_data": {"manifest_filepath": "???"}}, {}, "synthesized speech", "Synthesize"),
        ({"dataset": {"dataset_meta": "???"}, "dataloader_params": {}}, {}, "text to speech", "crops"),
        ({"hf_data_cfg": {"path": "a/b"}, "streaming": False}, {}, "Hugging Face", "Parquet"),
        (
            {"prompt_format": "llama3"},
            {"perception": {"modality_adapter": {"d_model": 8}}},
            "a speech LLM",
            "td.AudioDataset",
        ),
    ],
)
def test_a_family_that_stays_out_is_refused_by_name_before_its_data_is_asked_for(keys, model, name, remedy):
    with pytest.raises(td.ConfigError, match=r"^In model.train_ds of the config: this config is for") as caught:
        td.from_config({"model": model | {"train_ds": {"manifest_filepath": "???"} | keys}})
    assert name in str(caught.value)
    assert remedy in str(caught.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": {"pretrained_llm": "a/b"}, "data": {"train_ds": {"batch_size": 2}}}, "is for a speech LLM"),
        ({"diarizer": {"manifest_filepath": "???"}, "sample_rate": RATE}, "is for diarization"),
        ({"batch_size": 64, "diarizer": {"manifest_filepath": "???"}}, "is for diarization"),
        ({"model": {"l1_loss_factor": 1}, "defaults": [{"model/train_ds": "a"}]}, "a vocoder"),
        ({"model": {"labels": LABELS}, "defaults": [{"model/train_ds": "a"}]}, "Compose it with Hydra"),
        ({"vad": {"model_path": "a.nemo"}}, "like a config for inference"),
        ({"model": {"trian_ds": {}}}, "Did you mean 'trian_ds'"),
    ],
)
def test_a_config_without_the_section_is_told_why(config, message):
    with pytest.raises(td.ConfigError, match=message):
        td.from_config(config)


@pytest.mark.parametrize(
    ("keys", "model"),
    [
        ({"kind": "asr"}, {"spk_kernel_type": "ff"}),
        ({}, {"model_defaults": {"initialize_prompt_feature": False}, "spk_kernel_type": None}),
        ({}, {"classifier": {"_target_": "nemo.collections.common.parts.MultiLayerPerceptron"}}),  # Intents and slots.
        ({}, {"tts_model_path": "a.nemo"}),  # Without text_data, that model takes the batches of ASR.
        ({}, {"pretrained_llm": "a/b", "perception": "conformer", "text_tokenizer": "a/b", "l1_loss_factor": 1}),
        ({}, {"diarizer": {"threshold": 0.5}, "model_defaults": 3}),
        ({}, {"target": "speechlm.models.CTCWithPromptTuning", "decoder": {"_target_": "own.MultiTalkerHead"}}),
    ],
)
def test_a_model_that_takes_plain_batches_is_not_refused(tmp_path, keys, model):
    data = corpus(tmp_path, [3])
    section = {"is_tarred": True, "manifest_filepath": str(data.manifest), "tarred_audio_filepaths": str(data.tars[0])}
    config = model | {"labels": LABELS, "sample_rate": RATE, "train_ds": section | keys | {"batch_size": 3}}
    assert [len(batch[0]) for batch in td.from_config(config)] == [3]
