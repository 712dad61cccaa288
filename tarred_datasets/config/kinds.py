"""Which kind of dataset a section is for."""

from tarred_datasets.config.request import Request


def kind_of(request: Request) -> str:
    section, model = request.section, request.model
    if stated := section.get("kind"):
        return str(stated)
    decoder = model.child("decoder")
    classes = " ".join(
        str(part.peek(key)) for part, key in ((model, "target"), (model, "_target_"), (decoder or model, "_target_"))
    )

    def has(*keys: str) -> bool:
        return any(part.is_set(key) for part in (section, model) for key in keys)

    others = {
        "a prompted multitask model (prompt_format)": has("prompt_format"),
        "diarization (num_spks)": has("num_spks", "max_num_of_spks") or "Diar" in classes,
        "self-supervised training": has("loss_list", "quantizer", "masking", "batch_augmentor")
        or "ssl_models" in classes,
        "frame-level VAD": "FrameClassification" in classes or "MultiLayerPerceptron" in classes,
    }
    for name in (name for name, matches in others.items() if matches):
        raise section.error(
            f"this config is for {name}, which needs other batches. If that is wrong, set the key kind."
        )

    if has("encoder_tokenizer", "src_file_name") or isinstance(request.tokenizer, tuple | list):
        return "translation"
    if "tarred_text_filepaths" in section.keys:
        return "l2r"
    if "metadata_file" in section.keys or "file_name" in section.keys:
        windows = "batch_size" in section.keys and not {"tokens_in_batch", "metadata_file"} & set(section.keys)
        return "l2r" if windows else "sentence"
    named = {"Speaker": "speaker", "Classification": "classification", "Regression": "classification"}
    hinted = {
        "multi_label": has("delimiter", "normalize_audio_db"),
        "speaker": has("window_length_in_sec", "time_length"),
        "classification": has("is_regression_task"),
    }
    found = [kind for word, kind in named.items() if word in classes] + [kind for kind in hinted if hinted[kind]]
    return found[0] if found else "asr"
