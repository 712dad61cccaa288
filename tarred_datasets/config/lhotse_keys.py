"""Every option of NeMo 3.0's Lhotse loader, as supported, inert or refused."""

import math

from tarred_datasets.config.section import Keys, names

KEYS = Keys(
    supported=names(
        "input_cfg manifest_filepath tarred_audio_filepaths batch_size batch_duration batch_tokens quadratic_duration "
        "use_bucketing bucket_batch_size bucket_duration_bins drop_last reweight_temperature min_duration max_duration "
        "min_tps max_tps min_tokens max_tokens shuffle sample_rate seed num_workers pin_memory channel_selector "
        "noise_path noise_snr noise_mix_prob perturb_speed truncate_duration truncate_offset_type rir_enabled rir_path "
        "rir_prob text_field lang_field keep bucketing_2d_strict_mode pretokenize force_finite "
        "cuda_expandable_segments prompt_format cuts_path shar_path"
    ),
    # These tune buffers and streams that a planned epoch does not have, or belong to a refused switch.
    inert=names(
        "skip_missing_manifest_entries tarred_random_access num_buckets num_cuts_for_bins_estimate bucket_buffer_size "
        "concurrent_bucketing shuffle_buffer_size shard_seed max_open_streams "
        "force_map_dataset force_iterable_dataset sampler_fusion "
        "sampler_weights audio_locator_tag token_equivalent_duration quadratic_factor measure_total_length "
        "concatenate_gap_seconds concatenate_duration_factor concatenate_merge_supervisions db_norm "
        "cut_into_windows_hop pad_direction lowpass_frequencies_interval lowpass_prob compression_prob "
        "compression_level_interval compression_codecs compression_codec_weights compression_enable_for_custom_fields "
        "clipping_gain_db clipping_normalize clipping_oversampling clipping_prob_hard clipping_prob"
    ),
    refused={
        **dict.fromkeys(names("slice_length pad_min_duration")),
        **dict.fromkeys(names("cut_text_into_windows_tokens cut_into_windows_duration")),
        **dict.fromkeys(names("multi_config use_multimodal_sampling concatenate_samples metadata_only"), False),
        **dict.fromkeys(names("lowpass_enabled compression_enabled clipping_enabled"), False),
        "min_tpt": -1,
        "max_tpt": math.inf,
        "max_cer": math.inf,
        "min_context_speaker_similarity": -1,
        "keep_excessive_supervisions": True,
    },
)
NAMES = frozenset((*KEYS.supported, *KEYS.inert, *KEYS.refused))

SOURCE_KEYS = Keys(
    names(
        "type input_cfg manifest_filepath tarred_audio_filepaths weight tags text_field lang_field shuffle "
        "force_finite source_name cuts_path shar_path"
    ),
    names("shard_seed max_open_streams skip_missing_manifest_entries tarred_random_access name"),
    {"slice_length": None, "metadata_only": False},
)
