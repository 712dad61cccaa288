"""Sections with `use_lhotse: true`, mapped onto planned epochs and `Mix`."""

import warnings

from tarred_datasets.config import lhotse_keys, mix_keys, speech_sections
from tarred_datasets.config.cuda_allocator import expand_segments
from tarred_datasets.config.lhotse_sources import LhotseSources
from tarred_datasets.config.prompts import prompts_of
from tarred_datasets.config.request import COMMON, Request, as_list, unless_empty
from tarred_datasets.config.section import Keys, names
from tarred_datasets.config.tokenizers import speech_tokenizer
from tarred_datasets.engine.loader.loader import Loader


def build(request: Request) -> Loader | dict[str, Loader]:
    section, get = request.section, request.section.get
    prompts = prompts_of(request)
    tokenizer = prompts.tokenizer if prompts else speech_tokenizer(request)
    own = names("use_lhotse features") | (speech_sections.CHARACTER_KEYS if tokenizer is None else names(""))
    further = Keys(own, speech_sections.ALL_KEYS, {"enable_chunking": False} if prompts else {})
    section.check(COMMON | lhotse_keys.KEYS | mix_keys.known(request.training) | further)
    for key in ("augmentor", "trim_silence", "is_concat"):
        if get(key):
            warnings.warn(f"In {section}, {key} is ignored under use_lhotse, as it is in NeMo.", stacklevel=3)
    expand_segments(section)

    sources, finite = LhotseSources(request, tokenizer, prompts), get("force_finite", False)
    defaults = {"bucketing": bool(get("use_bucketing") or get("bucket_duration_bins"))}
    overridden = dict.fromkeys(
        ("batch_size", "batch_duration", "quadratic_duration") if get("bucket_batch_size") else ()
    )
    if not get("batch_duration"):  # It only changes how that cap counts, so NeMo ignores it.
        overridden["quadratic_duration"] = None
    manifests, fields = (
        None if get("input_cfg") else get("manifest_filepath"),
        section.given(names("text_field lang_field")),
    )
    if get("input_cfg"):
        if get("source_names") is not None:
            raise section.error("source_names is for a list of manifests. In input_cfg, give each its source_name.")
        dataset = sources.group(get("input_cfg"), fields, 0, finite, outermost=True)
    elif not isinstance(manifests, list):
        request.refuse_mix_keys("List the manifests, or use input_cfg.")
        dataset = sources.dataset(manifests, get("tarred_audio_filepaths"), fields)
    else:
        entries = request.paired("manifest_filepath", "tarred_audio_filepaths")
        datasets = [unless_empty(sources.dataset, as_list(manifest)[0], tars, fields) for manifest, tars in entries]
        if not request.training:
            named = zip(request.name_each(manifests), datasets, strict=True)
            return {name: request.loader(part, defaults, **overridden) for name, part in named if part}
        weights = [[*as_list(entry), len(part or ())][1] for entry, part in zip(manifests, datasets, strict=True)]
        if get("by", "samples") != "samples" and not finite and all(len(as_list(entry)) == 1 for entry in manifests):
            weights = []  # Shares follow size, in that unit.
        dataset = sources.mix(datasets, weights, finite, mix_keys.source_names(section, len(datasets)), outermost=True)
    return request.loader(dataset, defaults, **overridden)
