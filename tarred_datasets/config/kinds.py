"""Which kind of dataset a section is for."""

from tarred_datasets.config.other_tasks import class_names, refuse_other_tasks
from tarred_datasets.config.request import Request
from tarred_datasets.config.self_supervised import NOISE_KEYS

_KIND_BY_CLASS_WORD = {"Speaker": "speaker", "Classification": "classification", "Regression": "classification"}


def kind_of(request: Request) -> str:
    if stated := request.section.get("kind"):
        return str(stated)
    if {"data", "length"} <= set(request.section.keys):
        return "tokens"
    refuse_other_tasks(request.model, request.section)
    classes = class_names(request.model)
    return _text_kind(request) or _self_supervised_kind(request, classes) or _speech_kind(request, classes)


def _has(request: Request, *keys: str) -> bool:
    return any(request.section.is_set(key) or request.model.is_set(key) for key in keys)


def _self_supervised_kind(request: Request, classes: str) -> str | None:
    """NEST's config also serves the model without noise, so the model's class decides wherever it is known."""
    if "DenoiseMaskedTokenPred" in classes:
        return "denoising"
    if "ssl_models" in classes:
        return "self_supervised"
    train = request.model.child("train_ds") or request.section
    if not NOISE_KEYS.isdisjoint([*request.section.keys, *train.keys]):
        return "denoising"
    if _has(request, "loss_list", "quantizer", "masking") or "DecoderReconstruction" in classes:
        return "self_supervised"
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
