"""Which kind of dataset a section is for."""

from tarred_datasets.config.request import Request
from tarred_datasets.config.section import Section

_KIND_BY_CLASS_WORD = {"Speaker": "speaker", "Classification": "classification", "Regression": "classification"}


def kind_of(request: Request) -> str:
    if stated := request.section.get("kind"):
        return str(stated)
    if {"data", "length"} <= set(request.section.keys):
        return "tokens"
    classes = _class_names(request.model)
    if task := _unsupported_task(request, classes):
        raise request.section.error(
            f"this config is for {task}, which needs other batches. If that is wrong, set the key kind."
        )
    return _text_kind(request) or _speech_kind(request, classes)


def _class_names(model: Section) -> str:
    """Those of the model and of its decoder, as one text to look for words in."""
    decoder = model.child("decoder") or model
    return f"{model.peek('target')} {model.peek('_target_')} {decoder.peek('_target_')}"


def _has(request: Request, *keys: str) -> bool:
    return any(request.section.is_set(key) or request.model.is_set(key) for key in keys)


def _unsupported_task(request: Request, classes: str) -> str | None:
    if _has(request, "prompt_format"):
        return "a prompted multitask model (prompt_format)"
    if _has(request, "num_spks", "max_num_of_spks") or "Diar" in classes:
        return "diarization (num_spks)"
    if _has(request, "loss_list", "quantizer", "masking", "batch_augmentor") or "ssl_models" in classes:
        return "self-supervised training"
    if "FrameClassification" in classes or "MultiLayerPerceptron" in classes:
        return "frame-level VAD"
    return None


def _text_kind(request: Request) -> str | None:
    keys = request.section.keys
    if _has(request, "encoder_tokenizer", "src_file_name") or isinstance(request.tokenizer, tuple | list):
        return "translation"
    if "tarred_text_filepaths" in keys:
        return "l2r"
    if "metadata_file" in keys:
        return "sentence"
    if "file_name" in keys:
        return "l2r" if "batch_size" in keys and "tokens_in_batch" not in keys else "sentence"
    return None


def _speech_kind(request: Request, classes: str) -> str:
    for word, kind in _KIND_BY_CLASS_WORD.items():
        if word in classes:
            return kind
    if _has(request, "delimiter", "normalize_audio_db"):
        return "multi_label"
    if _has(request, "window_length_in_sec", "time_length"):
        return "speaker"
    return "classification" if _has(request, "is_regression_task") else "asr"
