"""The lines that a section keeps under `use_lhotse`, by themselves and beside NeMo's own loader."""

import dataclasses
import logging
import tarfile
from collections import Counter

import pytest
import torch
from helpers import RATE, corpus, peer, write_lines

import tarred_datasets as td
from tarred_datasets.config import cuda_allocator, lhotse_keys

BINS = {"bucket_duration_bins": [[0.25, 2], [0.25, 4], [0.5, 3], [0.5, 7], [0.75, 8]], "bucket_batch_size": [3] * 5}
TPS = [10, 20, 7, 14, 9]


class LineNumbers:
    """The text "7 7 7" is three tokens of line 7, so a batch tells which lines it holds."""

    vocab_size = 1000

    def text_to_ids(self, text):
        return [int(word) for word in text.split()]

    __call__ = text_to_ids


def files(data):
    tars = f"{data.manifest.parent}/audio__OP_0..{len(data.tars) - 1}_CL_.tar"
    return {"manifest_filepath": str(data.manifest), "tarred_audio_filepaths": tars}


def source(data, **keys):
    return {"type": "nemo_tarred"} | files(data) | keys


def load(keys):
    return td.from_config({"use_lhotse": True, "batch_size": 4} | keys, tokenizer=LineNumbers())


def kept(batches):
    """How often each (line, frames, tokens) was read."""
    return Counter(
        (int(tokens[0]), int(frames), int(count))
        for batch in batches
        for _, frames, tokens, count in zip(*batch, strict=True)
    )


def numbers(loader):
    return sorted(line for line, _, _ in kept(loader).elements())


def clips(folder, *lines, first=0):
    """A line is (seconds, tokens) and, if it has any, further fields."""

    def fields(index):
        _, tokens, *further = lines[index]
        return {"text": f"{first + index} " * tokens, "other": f"{first + index}"} | dict(*further)

    half = len(lines) // 2
    return corpus(folder, [half, len(lines) - half], seconds=lambda index: lines[index][0], extra=fields)


def dropped(loader):
    return {reason: count for reason, count in loader.stats.filtered.items() if count}


@pytest.mark.parametrize(
    ("keys", "lines", "counts"),
    [
        ({}, [0, 1, 3], {"bucketing_2d_strict_mode": 1, "fits_no_bucket": 2}),
        ({"bucketing_2d_strict_mode": "false"}, [0, 1, 2, 3], {"fits_no_bucket": 2}),
        ({"max_tps": TPS}, [1, 3], {"bucketing_2d_strict_mode": 1, "fits_no_bucket": 2, "max_tps": 1}),
    ],
)
def test_two_dimensional_buckets_count_what_they_drop(tmp_path, keys, lines, counts):
    data = clips(tmp_path, (0.125, 2), (0.25, 4), (0.25, 5), (0.5, 7), (0.75, 9), (1, 1))
    loader = load(files(data) | BINS | keys)
    assert (numbers(loader), dropped(loader)) == (lines, counts)


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [({}, "A list needs"), (BINS | {"bucketing_2d_strict_mode": False}, "A list needs"), (BINS, "each of the 5")],
)
def test_a_list_of_max_tps_that_cannot_apply_warns(tmp_path, keys, remedy):
    with pytest.warns(UserWarning, match=f"max_tps is ignored.*{remedy}"):
        assert numbers(load(files(clips(tmp_path, (0.25, 2), (0.5, 7))) | keys | {"max_tps": [1, 1]})) == [0, 1]


@pytest.mark.parametrize("odd", ["unsure", 0, ["pass"]])
def test_only_lines_with_the_status_to_keep_or_with_none_are_kept(tmp_path, odd):
    statuses = [{"validation_status": status} for status in ("pass", "fail", odd)]
    data = clips(tmp_path, (1, 1, {"_skipme": True}), *((0.125, 1, fields) for fields in [*statuses, {}]))
    assert dropped(load(files(data))) == {"_skipme": 1, "keep": 2}
    assert [numbers(load(files(data) | keys)) for keys in ({}, {"keep": "fail"})] == [[1, 4], [2, 4]]


def test_a_null_tag_hides_the_status_and_drops_no_line(tmp_path):
    data = clips(tmp_path, *((0.125, 1, {"validation_status": status}) for status in ("pass", "fail")))
    assert numbers(load({"input_cfg": [source(data, tags={"validation_status": None})]})) == [0, 1]


def test_null_durations_are_measured_and_counted_with_the_others(tmp_path):
    null = {"duration": None}
    data = clips(tmp_path, (0.125, 1, null), (0.25, 1, null), (1, 1, null), (1, 1))
    loader = load(files(data) | {"min_duration": 0.2, "max_duration": 0.5, "truncate_duration": False})
    assert (numbers(loader), dropped(loader)) == ([1], {"min_duration": 1, "max_duration": 2})


def weighted(*pairs):
    """The keys that list corpora, each with its weight."""
    return {
        "manifest_filepath": [[str(data.manifest), weight] for data, weight in pairs],
        "tarred_audio_filepaths": [[files(data)["tarred_audio_filepaths"]] for data, _ in pairs],
    }


def test_a_source_may_weigh_its_manifests_as_a_section_does(tmp_path):
    many, few = clips(tmp_path / "a", *[(0.125, 1)] * 6), clips(tmp_path / "b", *[(0.125, 1)] * 2, first=6)
    keys = weighted((many, 1), (few, 3))
    for form in (keys, {"input_cfg": [{"type": "nemo_tarred"} | keys]}):
        assert numbers(load(form))[2:] == [6, 6, 6, 7, 7, 7]


def test_force_finite_reads_every_line_once_whatever_the_weights(tmp_path):
    many, few = clips(tmp_path / "a", *[(0.125, 1)] * 6), clips(tmp_path / "b", *[(0.125, 1)] * 2, first=6)
    keys = {"input_cfg": [source(many, weight=1), source(few, weight=3)]}
    assert numbers(load(keys))[2:] == [6, 6, 6, 7, 7, 7]
    assert numbers(load(keys | {"force_finite": True})) == list(range(8))


def test_force_finite_leaves_a_source_of_weight_zero_off(tmp_path):
    on, off = clips(tmp_path / "a", *[(0.125, 1)] * 6), clips(tmp_path / "b", *[(0.125, 1)] * 2, first=6)
    keys = {"input_cfg": [source(on, weight=1), source(off, weight=0)], "force_finite": True}
    assert numbers(load(keys)) == list(range(6))


def test_further_texts_of_a_line_are_not_lost_in_silence(tmp_path):
    data = clips(tmp_path, (0.125, 1), (0.125, 1, {"alt_text": {"de": {"text": "1", "lang": "de"}}}))
    with pytest.warns(UserWarning, match="has alt_text"):
        load(files(data))


def test_cuda_segments_expand_by_default_and_other_options_stay(tmp_path, monkeypatch, caplog):
    keys, calls = files(clips(tmp_path, (0.125, 1), (0.125, 1))), []
    monkeypatch.setattr(cuda_allocator, "_configure", calls.append)
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    load(keys)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    load(keys | {"cuda_expandable_segments": "false"})
    load(keys | {"use_lhotse": False, "is_tarred": True, "sample_rate": RATE})
    assert calls == []

    load(keys)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False, max_split_size_mb:64")
    with pytest.warns(UserWarning, match="set cuda_expandable_segments: false"):
        load(keys)
    assert calls == ["expandable_segments:True", "max_split_size_mb:64,expandable_segments:True"]

    def refuse(settings):
        raise RuntimeError("not on this platform")

    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF")
    monkeypatch.setattr(cuda_allocator, "_configure", refuse)
    with caplog.at_level(logging.INFO, "tarred_datasets"):
        load(keys)
    assert "not on this platform" in caplog.text


# Each differs from NeMo's default, so that a key which is wrongly called inert shows.
INERT = {
    **dict.fromkeys(("skip_missing_manifest_entries", "tarred_random_access"), True),
    **dict.fromkeys(("force_map_dataset", "force_iterable_dataset", "compression_enable_for_custom_fields"), True),
    **dict.fromkeys(("concurrent_bucketing", "measure_total_length", "concatenate_merge_supervisions"), False),
    **dict.fromkeys(("num_buckets", "num_cuts_for_bins_estimate", "shuffle_buffer_size", "shard_seed"), 7),
    **dict.fromkeys(("bucket_buffer_size", "max_open_streams", "clipping_oversampling"), 20),
    **dict.fromkeys(("token_equivalent_duration", "quadratic_factor", "cut_into_windows_hop", "db_norm"), 0.2),
    **dict.fromkeys(("concatenate_gap_seconds", "concatenate_duration_factor"), 0.2),
    **dict.fromkeys(("lowpass_prob", "compression_prob", "clipping_prob", "clipping_prob_hard"), 1.0),
    **{key: [0.1, 0.2] for key in ("lowpass_frequencies_interval", "compression_level_interval", "clipping_gain_db")},
    "clipping_normalize": False,
    "sampler_fusion": "zip",
    "sampler_weights": {"a": 1.0},
    "audio_locator_tag": "<audio>",
    "pad_direction": "left",
    "compression_codecs": ["mp3"],
    "compression_codec_weights": [1.0],
}


def cases(folder):
    """Sections by name. The lines pair 8 lengths with 9 token counts, and have the fields that NeMo's filters name."""

    def fields(index):
        status = [{}, {"validation_status": "pass"}, {}, {"validation_status": "fail"}, {}][index % 5]
        return status | {"_skipme": index % 23 == 22, "cer": 0.9, "context_speaker_similarity": -2}

    lines = [((1 + index % 8) / 8, 1 + index % 9, fields(index)) for index in range(72)]
    big, small = clips(folder / "a", *lines), clips(folder / "b", *lines[:12], first=100)
    unmeasured = clips(folder / "c", *((seconds, tokens, {"duration": None}) for seconds, tokens, _ in lines[:12]))
    loose = write_lines(folder / "b" / "loose.json", small.lines)
    for tar in small.tars:
        with tarfile.open(tar) as members:
            for member in members:
                (folder / "b" / member.name).write_bytes(members.extractfile(member).read())

    def group(*sources, **keys):
        return {"input_cfg": [{"type": "group", "input_cfg": list(sources)} | keys]}

    passed, failed = ({"tags": {"validation_status": status}} for status in ("pass", "fail"))
    truncated = {"truncate_duration": 0.5}
    over_one_source = [
        {},
        {"keep": "fail"},
        {"keep": "other"},
        {"min_duration": 0.25, "max_duration": 0.75},
        {"min_tps": 4, "max_tps": 16},
        {"min_tps": 4, "max_tps": 16, "pretokenize": False},
        {"max_tps": 4, "text_field": "other", "lang_field": "other"},
        {"max_tps": TPS},
        {"max_tps": TPS, "bucket_duration_bins": [0.1, 0.2, 0.25, 0.5, 0.75], "bucket_batch_size": [2] * 5},
        BINS,
        BINS | {"max_tps": TPS},
        BINS | {"max_tps": TPS, "min_tps": 5, "max_duration": 0.5},
        BINS | {"max_tps": 12},
        BINS | {"bucketing_2d_strict_mode": False},
        BINS | {"bucketing_2d_strict_mode": False, "max_tps": TPS},
        BINS | truncated | {"max_tps": TPS},
        {"bucket_duration_bins": [0.25, 0.5]},
        {"use_bucketing": True, "max_duration": 0.75, "num_buckets": 3},
        {"batch_size": None, "batch_duration": 0.5, "quadratic_duration": 1},
        {"quadratic_duration": 1, "batch_tokens": 5},
        {"shuffle": True, "seed": 5, "pin_memory": False, "cuda_expandable_segments": False},
        {"batch_size": 1, "drop_last": True},
        {"sample_rate": 8000, "channel_selector": 0, "max_duration": 0.5},
        truncated | {"max_duration": 0.5, "min_duration": 0.25},
        truncated | {"max_duration": 0.375, "truncate_offset_type": "start"},
        truncated | {"max_tps": 12, "min_tps": 4, "truncate_offset_type": "end"},
        {"rir_prob": 1.0, "noise_mix_prob": 1.0, "noise_snr": [0, 1]},
    ]
    # All inert keys at once, but for the two that NeMo does not allow together.
    bucketed = {"use_bucketing": True, "max_duration": 0.75, "shuffle": True}
    over_one_source += [bucketed | INERT | {key: False} for key in ("force_map_dataset", "force_iterable_dataset")]
    return {str(keys): files(big) | keys for keys in over_one_source} | {
        "null durations": files(unmeasured) | {"min_duration": 0.25, "max_duration": 0.75},
        "loose": {"manifest_filepath": str(loose), "max_tps": TPS} | BINS,
        "weighted manifests": weighted((big, 1), (small, 9)),
        "weighted manifests of a source": {"input_cfg": [{"type": "nemo_tarred"} | weighted((big, 1), (small, 9))]},
        "sources": {"input_cfg": [source(big), source(small, text_field="other")], "max_tps": 8},
        "weighted group": group(source(big, weight=1), source(small, weight=9)) | {"reweight_temperature": 0.5},
        "status as a tag": group(source(big, **failed), source(small, **passed)),
        "status of a group": group(source(big, **failed), source(small), **passed),
    }


class TokensAndLengths(torch.utils.data.Dataset):
    """NeMo's batch for its cuts, without the cost of importing its ASR collection."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def __getitem__(self, cuts):
        tokens = [self.tokenizer(cut.supervisions[0].text) for cut in cuts]
        return list(cuts), [cut.num_samples for cut in cuts], tokens, [len(own) for own in tokens]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_lines_kept_are_those_of_nemos_loader(tmp_path):
    nemo = peer("nemo.collections.common.data.lhotse.dataloader")
    assert INERT.keys() == set(lhotse_keys.KEYS.inert)
    sections = cases(tmp_path)
    defaults = {field.name: field.default for field in dataclasses.fields(nemo.LhotseDataLoadingConfig)}
    sections["every default"] = defaults | sections["{}"] | {"batch_size": 4}

    differences = {}
    for name, keys in sections.items():
        keys = {"batch_size": 4} | keys | {"force_finite": True}
        dataset = TokensAndLengths(LineNumbers())
        theirs = kept(nemo.get_lhotse_dataloader_from_config(keys, 0, 1, dataset, LineNumbers()))
        ours = kept(load(keys))
        assert theirs, name
        if ours != theirs:
            differences[name] = {"only ours": ours - theirs, "only theirs": theirs - ours}
    assert differences == {}
