"""The type of every key that is read from a config."""

from collections.abc import Mapping
from typing import Any, Literal

from tarred_datasets.audio.augment.augmentor import perturbation_named
from tarred_datasets.config.conversion import Converter, Word, parameter_types

# The inner lists are buckets on disk, or under use_lhotse a manifest and its weight.
_Paths = str | list[str | list[Any]]

_BY_TYPE: list[tuple[Any, str]] = [
    (
        bool,
        "shuffle bucketing drop_last equal_steps costliest_first pin_memory persistent_workers features is_tarred "
        "is_concat int_values trim_silence use_semi_sorted_batching normalize_transcripts use_start_end_token "
        "return_sample_id is_regression_task normalize_audio vad_stream is_audio_pair use_tarred_dataset trust_pickle "
        "clean reverse_lang_direction multilingual shared_tokenizer use_lhotse use_bucketing perturb_speed rir_enabled "
        "multi_config use_multimodal_sampling concatenate_samples metadata_only lowpass_enabled compression_enabled "
        "clipping_enabled keep_excessive_supervisions bucketing_2d_strict_mode pretokenize force_finite "
        "cuda_expandable_segments verify_checksums cu_seqlens with_index enable_chunking defer_setup",
    ),
    (
        int,
        "batch_size batch_tokens order_ranks num_workers prefetch_factor max_errors sample_rate shuffle_n max_utts "
        "blank_index unk_index concat_sampling_seed tar_shuffle_n tokens_in_batch max_seq_length min_seq_length "
        "num_samples batch_step slice_length cut_text_into_windows_tokens steps epoch_size length eos_id pad_id",
    ),
    (
        float,
        "batch_duration quadratic_duration min_duration max_duration concat_sampling_temperature concat_sampling_scale "
        "window_length_in_sec shift_length_in_sec time_length shift_length normalize_audio_db bpe_dropout weight "
        "min_tokens max_tokens truncate_duration pad_min_duration cut_into_windows_duration min_tpt max_tpt max_cer "
        "min_context_speaker_similarity timeout",
    ),
    (
        str,
        "kind on_error cache_dir multiprocessing_context shard_strategy tarred_shard_strategy parser delimiter "
        "bucketing_strategy concat_sampling_technique dataset_type text_field lang_field truncate_offset_type keep "
        "prompt_format type dir model_path vocab_path library tokenizer_name tokenizer_model model_name _target_ "
        "by source_name packing field dtype overlong",
    ),
    (
        _Paths,
        "manifest_filepath tarred_audio_filepaths rir_path cuts_path metadata_file tar_files file_name "
        "src_file_name tgt_file_name tarred_text_filepaths noise_manifest",
    ),
    (float | bool, "noise_mix_prob rir_prob"),
    (int | list[int], "bucket_batch_size bucketing_batch_size bucketing_weights prepend_id"),
    (float | list[float], "concat_sampling_probabilities noise_snr reweight_temperature min_tps max_tps"),
    (list[float | list[float]], "bucket_duration_bins"),
    (str | list[str], "tgt_language source_names"),
    (float | list[float] | dict[str, float], "max_repeats"),
    (dict[Any, list[float] | dict[str, float]], "schedule"),
    (int | Literal["trng", "randomized"], "seed"),
    (int | Word | list[int], "channel_selector"),  # A word is "average", or a key of the manifest.
    (float | Word, "cache_size"),
    (_Paths | dict[str, Any], "noise_path shar_path data"),
    (str | list[Any], "input_cfg"),  # Each source is read as a section of its own, by this table.
    (dict[str, Any], "augmentor batch_augmentor tags"),  # The options of a perturbation are typed by its class.
    # As written: the label "1" is not the label 1, and only a file system knows the types of its options.
    (Any, "labels vocabulary name target storage_options"),
]
TYPES: Mapping[str, Any] = {key: annotation for annotation, keys in _BY_TYPE for key in keys.split()}

_convert_key = Converter(strict=True)
convert_option = Converter(guesses=True)  # For perturbations and feature modules, whose options are mostly numbers.


def typed(key: str, value: Any) -> Any:
    """`value` as the type that `key` has. Raises `Misfit`."""
    value = _convert_key(key, value, TYPES.get(key, Any))
    if key == "augmentor" and isinstance(value, dict):
        return {name: _perturbation_options(name, options) for name, options in value.items()}
    return value


def _perturbation_options(name: str, options: Any) -> Any:
    """What is wrong with an entry, other than the type of a value, is left for the augmentor to report."""
    if not isinstance(options, dict):
        return options
    perturbation = perturbation_named(name)
    types = (parameter_types(perturbation) if perturbation else {}) | {"prob": float | bool}
    return {key: convert_option(f"augmentor.{name}.{key}", own, types.get(key, Any)) for key, own in options.items()}
