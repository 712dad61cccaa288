"""The families of NeMo's configs whose batches we do not build: how each is known, and what to use in its place."""

from typing import NamedTuple

from tarred_datasets.config.section import Section


class _Task(NamedTuple):
    """Any one sign tells it. The signs are words with spaces between; a key of the model may be a dotted path.

    Anyone's model may have one of the `common_keys` and still take plain batches, so they only explain why a config has
    no section. For the same reason, `class_words` are looked for only in NeMo's own classes.
    """

    name: str
    remedy: str
    section_keys: str = ""
    model_keys: str = ""
    common_keys: str = ""
    class_words: str = ""


_FRAME_LABELS = "Use td.AudioDataset with frame_labels"
_TASKS = (
    _Task(
        "a speech LLM",
        "Use td.AudioDataset with a tokenizer and a transform that builds the prompt",
        model_keys="perception.modality_adapter",
        common_keys="pretrained_llm perception",
        class_words="speechlm speech_llm",
    ),
    _Task(
        "multi-talker or target-speaker recognition",
        "Use td.AudioDataset with a tokenizer, frame_labels for who speaks, and audio= for a reference voice",
        section_keys="num_speakers num_sources num_mel_frame_per_asr_frame",
        model_keys="spk_kernel_type spk_kernel_layers",
        class_words="MultiTalker",
    ),
    _Task(
        "diarization",
        _FRAME_LABELS,
        section_keys="num_spks max_num_of_spks diarizer",
        model_keys="num_spks max_num_of_spks",
        common_keys="diarizer",
        class_words="Diar Sortformer",
    ),
    _Task("frame-level VAD", _FRAME_LABELS, class_words="FrameClassification MultiLayerPerceptron"),
    _Task(
        "end-of-utterance detection",
        "Use td.AudioDataset with a tokenizer and frame_labels",
        section_keys="random_padding add_eou_to_text ignore_eob_label pad_eou_label_secs",
        class_words="EOUModel",
    ),
    _Task(
        "a transducer with language prompts",
        "Use td.AudioDataset with a tokenizer and a transform that adds the prompt",
        section_keys="prompt_dictionary prompt_field num_prompts",
        model_keys="model_defaults.initialize_prompt_feature",
        class_words="WithPrompt",
    ),
    _Task(
        "audio-to-audio training, such as enhancement",
        'Use td.AudioDataset with audio={"target": "target_filepath"} and crops',
        section_keys="input_key target_key audio_duration",
        class_words="collections.audio. AudioToAudio",
    ),
    _Task(
        "recognition trained on synthesized speech",
        "Synthesize the text first, and train on its manifest with a plain ASR config",
        section_keys="text_data",
        common_keys="tts_model_path",
    ),
    _Task(
        "text to speech, a vocoder or an audio codec",
        "Use td.AudioDataset, with a tokenizer for text and crops for segments of one length",
        section_keys="dataset dataloader_params dataset_meta",
        common_keys="text_tokenizer text_tokenizers l1_loss_factor",
        class_words="collections.tts.",
    ),
    _Task(
        "a dataset that Hugging Face's library downloads",
        "Give its Parquet files to td.AudioDataset or td.TarredAudioToBPEDataset",
        section_keys="hf_data_cfg",
    ),
)


def refuse_other_tasks(model: Section, section: Section | None) -> None:
    """`section` is None where the config has none in the usual place, as those of speech LLMs have not."""
    for task in _TASKS:
        if sign := _sign_of(task, model, section):
            way_out = "" if section is None else " If that is wrong, set the key kind."
            raise (section or model).error(
                f"this config is for {task.name} (it has {sign}), which from_config does not load. "
                f"{task.remedy}.{way_out}"
            )


def class_names(model: Section) -> str:
    """Those of the model and of its decoder, as one text to look for words in."""
    decoder = model.child("decoder") or model
    return f"{model.peek('target')} {model.peek('_target_')} {decoder.peek('_target_')}"


def _sign_of(task: _Task, model: Section, section: Section | None) -> str | None:
    signs = [key for key in task.section_keys.split() if section is not None and section.is_set(key)]
    paths = task.model_keys.split() + (task.common_keys.split() if section is None else [])
    signs += [path for path in paths if _is_on(model, path)]
    classes = [name for name in class_names(model).split() if name.startswith("nemo.")]
    signs += [name for name in classes if any(word in name for word in task.class_words.split())]
    return signs[0] if signs else None


def _is_on(model: Section, path: str) -> bool:
    parent, _, key = path.rpartition(".")
    holder = model.child(parent) if parent else model
    return holder is not None and holder.is_set(key) and holder.peek(key) is not False
