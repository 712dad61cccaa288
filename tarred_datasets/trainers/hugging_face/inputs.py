"""From a Loader's batch to the arguments of a model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from tarred_datasets.engine.collation.dicts import lengths_name
from tarred_datasets.engine.collation.padding import IGNORED
from tarred_datasets.errors import ConfigError

_AUDIO_INPUTS = ("input_features", "input_values")
# Models take these through **kwargs, so no signature names them.
_UNNAMED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels")


def bare_model(trainer: Any) -> Any:
    """The model without any wrapper for distribution, compilation or adapters."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class ModelInputs:
    """Renames what the model knows by another name, and drops what it does not take."""

    def __init__(self, trainer: Any, training: bool = False) -> None:
        model = self._model = bare_model(trainer)
        parameters = inspect.signature(model.forward).parameters
        self._convert = trainer.tarred.inputs
        self._config = getattr(model, "config", None)
        self._keeps_unused = not trainer.args.remove_unused_columns
        self._taken = {*parameters, *trainer.label_names}
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            self._taken.update(_UNNAMED)
        self._is_encoder_decoder = getattr(self._config, "is_encoder_decoder", False)
        self._withholds_labels = trainer.compute_loss_func is not None or trainer.label_smoother is not None
        if self._withholds_labels:
            self._taken.add("labels")
        # A class or a loss of the user's may do without labels.
        is_stock = type(model).__module__.startswith("transformers.") and not trainer.has_own_loss()
        self._needs_labels = training and is_stock and "labels" in parameters
        self._classifies = type(model).__name__.endswith(("Classification", "XVector"))

    def __call__(self, batch: Any) -> dict[str, Any]:
        if self._convert is not None:
            batch = self._convert(batch)
        if not isinstance(batch, Mapping):
            raise ConfigError(
                f"The Trainer needs each batch as a dict, got a {type(batch).__name__}. Use td.AudioDataset or "
                "td.TokenDataset, or give attach_to_trainer inputs=, a function from a batch to a dict."
            )
        inputs = dict(batch)
        self._rename_audio(inputs)
        if "labels" in self._taken and "labels" not in inputs:
            self._find_labels(inputs)
        if self._withholds_labels and self._is_encoder_decoder and "labels" in inputs:
            inputs.setdefault("decoder_input_ids", self._decoder_inputs(inputs["labels"]))
        if self._keeps_unused:
            unwanted = {"key", "text", *map(lengths_name, batch)} - self._taken
        else:
            unwanted = inputs.keys() - self._taken
        if unwanted >= inputs.keys():
            raise ConfigError(
                f"The model takes none of the batch's {list(batch)}. Give attach_to_trainer inputs=, a function from "
                "a batch to the model's arguments."
            )
        if self._needs_labels and not any("label" in name for name in inputs.keys() - unwanted):
            raise ConfigError(
                f"The model needs labels to train, and the batch's {list(batch)} give none. Give the dataset a "
                "tokenizer=, or fields=['label'] with a number on each line, or make `labels` in a transform."
            )
        return {name: value for name, value in inputs.items() if name not in unwanted}

    def _rename_audio(self, inputs: dict[str, Any]) -> None:
        name = next((name for name in _AUDIO_INPUTS if name in self._taken), None)
        if name is None or name in inputs or "audio" not in inputs or "audio" in self._taken:
            return
        audio = inputs[name] = inputs.pop("audio")
        if name == "input_features" and audio.ndim == 2:
            raise ConfigError(
                "The model takes input_features, but the batch has waveforms. Give attach_to_trainer features=, such "
                "as td.WhisperLogMel()."
            )
        mels = getattr(self._config, "num_mel_bins", None)
        is_whisper = getattr(self._config, "model_type", None) == "whisper"
        if is_whisper and audio.shape[1] != mels:
            raise ConfigError(
                f"This Whisper takes {mels} mels, but the batch's features have the shape {tuple(audio.shape)}. Give "
                f"attach_to_trainer features=td.WhisperLogMel({mels})."
            )
        lengths = inputs.get(lengths_name("audio"))
        # Beside input_ids the mask is that of the text, and wav2vec2 with group norm was trained without one.
        wants_mask = "input_ids" not in inputs and getattr(self._config, "feat_extract_norm", None) != "group"
        if lengths is not None and wants_mask and "attention_mask" in self._taken:
            has_time_last = audio.shape[1] == mels
            inputs.setdefault("attention_mask", _within(lengths, audio.shape[-1 if has_time_last else 1]).long())

    def _find_labels(self, inputs: dict[str, Any]) -> None:
        has_tokens = "tokens" in inputs and lengths_name("tokens") in inputs and "tokens" not in self._taken
        has_label = isinstance(inputs.get("label"), torch.Tensor) and "label" not in self._taken
        if has_label and (self._classifies or not has_tokens):
            inputs["labels"] = inputs.pop("label")
        elif has_tokens:
            inputs["labels"] = self._labels_of(inputs.pop("tokens"), inputs[lengths_name("tokens")])

    def _labels_of(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        # By length and not by ID, since Whisper pads with its end token, which it has to learn.
        labels = tokens.masked_fill(~_within(lengths, tokens.shape[1]), IGNORED)
        start = getattr(self._config, "decoder_start_token_id", None) if self._is_encoder_decoder else None
        if start is not None and labels.shape[1] > 1 and bool((labels[:, 0] == start).all()):
            return labels[:, 1:].contiguous()  # The model puts it in front again.
        return labels

    def _decoder_inputs(self, labels: torch.Tensor) -> Any:
        """What the model would make of the labels, if the Trainer did not keep them for its own loss."""
        if hasattr(self._model, "prepare_decoder_input_ids_from_labels"):
            return self._model.prepare_decoder_input_ids_from_labels(labels=labels)
        shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=self._model.config.decoder_start_token_id)
        return shifted.masked_fill(shifted == IGNORED, self._model.config.pad_token_id)


def _within(lengths: torch.Tensor, width: int) -> torch.Tensor:
    return torch.arange(width) < lengths[:, None]
