"""Sections with `use_lhotse: true`, mapped onto planned epochs and `Mix`."""

import warnings
from typing import Any

from tarred_datasets.config import lhotse_keys, mix_keys, speech_sections
from tarred_datasets.config.cuda_allocator import expand_segments
from tarred_datasets.config.lhotse_sources import LhotseSources, data_key
from tarred_datasets.config.prompts import prompts_of
from tarred_datasets.config.request import COMMON, Request, as_list
from tarred_datasets.config.section import Keys, names
from tarred_datasets.config.tokenizers import speech_tokenizer
from tarred_datasets.engine.loader.loader import Loader


def build(request: Request) -> Loader | dict[str, Loader]:
    section, get = request.section, request.section.get
    prompts = prompts_of(request)
    tokenizer = prompts.tokenizer if prompts else speech_tokenizer(request)
    own = names("use_lhotse features")
    if tokenizer is None:
        own |= speech_sections.CHARACTER_KEYS
    further = Keys(own, speech_sections.ALL_KEYS, {"enable_chunking": False} if prompts else {})
    section.check(COMMON | lhotse_keys.KEYS | mix_keys.known(request.training) | further)
    for key in ("augmentor", "trim_silence", "is_concat"):
        if get(key):
            warnings.warn(f"In {section}, {key} is ignored under use_lhotse, as it is in NeMo.", stacklevel=3)
    expand_segments(section)

    sources, finite = LhotseSources(request, tokenizer, prompts), get("force_finite", False)
    defaults = {"bucketing": bool(get("use_bucketing") or get("bucket_duration_bins"))}
    overridden: dict[str, Any] = {}
    if get("bucket_batch_size"):
        overridden = dict.fromkeys(("batch_size", "batch_duration", "quadratic_duration"))
        section.pass_over(overridden, "beside bucket_batch_size")
    elif not get("batch_duration"):  # It only changes how that cap counts, so NeMo ignores it.
        overridden = {"quadratic_duration": None}
        section.pass_over(overridden, "without batch_duration")
    fields = section.given(names("text_field lang_field"))
    key = data_key(section, ("input_cfg", "shar_path", "cuts_path", "manifest_filepath"))
    if key == "input_cfg":
        if get("source_names") is not None:
            raise section.error("source_names is for a list of manifests. In input_cfg, give each its source_name.")
        dataset = sources.group(get(key), fields, 0, finite, outermost=True)
    elif not isinstance(entries := get(key), list):
        request.refuse_mix_keys("List the manifests, or use input_cfg.")
        dataset = sources.dataset(key, entries, get("tarred_audio_filepaths"), fields)
    else:
        datasets = sources.each(section, key, fields)
        if not request.training:
            named = zip(request.name_each([_name_of(entry) for entry in entries]), datasets, strict=True)
            return {name: request.loader(part, defaults, **overridden) for name, part in named if part}
        dataset = sources.weighed(entries, datasets, finite, mix_keys.source_names(section, len(datasets)), True)
    return request.loader(dataset, defaults, **overridden)


def _name_of(entry: Any) -> str:
    return str(as_list(entry)[0]).rstrip("/")
