"""Translation and language-model sections: tarred, or plain text that is packed into the cache on first use."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tarred_datasets.catalogs.tokens.metadata import FORMAT_VERSION, Metadata
from tarred_datasets.config import mix_keys
from tarred_datasets.config.request import COMMON, CONCAT_KEYS, Request, paired
from tarred_datasets.config.section import Keys, names
from tarred_datasets.config.tokenizers import text_tokenizer
from tarred_datasets.datasets.base import TarredDataset
from tarred_datasets.datasets.tokens.sentences import TarredSentenceDataset, TarredTranslationDataset
from tarred_datasets.datasets.tokens.windows import TarredL2RLanguageModelingDataset
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.engine.subsets import counting
from tarred_datasets.packing.text.files import TEXTS
from tarred_datasets.packing.text.packer import pack_text, pack_translation
from tarred_datasets.storage.urls import shown
from tarred_datasets.text.any_tokenizer import id_of
from tarred_datasets.text.encoding import Encoder

_TARRED = names("metadata_file tar_files tar_shuffle_n shard_strategy trust_pickle")
_PLAIN = names("src_file_name tgt_file_name file_name tokens_in_batch clean max_seq_length num_samples")
_PAIRS = names("reverse_lang_direction prepend_id")
_WINDOWS = names(
    "file_name is_tarred tarred_text_filepaths tarred_shard_strategy shuffle_n num_samples max_seq_length batch_step "
    "trust_pickle"
)
_INERT = names(
    "tar_file_prefix lines_per_dataset_fragment num_batches_per_tarfile n_preproc_jobs load_from_cached_dataset "
    "cache_ids cache_data_per_node use_cache load_from_tarred_dataset"
)


def build(request: Request, kind: str) -> Loader | dict[str, Loader]:
    section, get, pairs = request.section, request.section.get, kind == "translation"
    tarred = bool(get("use_tarred_dataset")) or get("dataset_type") == "tarred"
    section.check(COMMON | mix_keys.known(request.training) | _keys(pairs, tarred, bool(get("clean"))))
    if get("dataset_type", "text") not in ("tarred", "text"):
        raise section.error(f"dataset_type must be tarred or text, got {get('dataset_type')!r}.")
    tokenizers = [
        text_tokenizer(request, key)
        for key in (("encoder_tokenizer", "decoder_tokenizer") if pairs else ("tokenizer",))
    ]

    key = "metadata_file" if tarred else "src_file_name" if pairs else "file_name"
    if not get(key):
        raise section.error(f"{key} is not set. Name the data, and check use_tarred_dataset.")
    several = isinstance(get(key), list)
    other = "tar_files" if tarred else "tgt_file_name"
    entries = paired(request.section, key, other) if several else [(get(key), get(other))]
    datasets: list[TarredDataset] = []
    for (first, second), prepend_id in zip(entries, _prepend_ids(request, tokenizers[0], len(entries)), strict=True):
        options: dict[str, Any] = request.dataset_options() | {"shuffle_n": int(request.shuffle)}
        if tarred:
            if second is not None and not pairs and "tar_files" in Metadata(first, request.storage).content:
                raise section.error(
                    f"tars are named both here and in {shown(first)}. Remove tar_files from one of them."
                )
            files = second, first
            options |= section.given(names("shard_strategy trust_pickle")) | {"shuffle_n": get("tar_shuffle_n", 100)}
        else:
            files = None, _pack_plain(request, [first, second] if pairs else [first], tokenizers)
        if pairs:
            options |= {"reverse_lang_direction": get("reverse_lang_direction", False), "prepend_id": prepend_id}
        dataset = (TarredTranslationDataset if pairs else TarredSentenceDataset)(*files, *tokenizers, **options)
        datasets.append(dataset if tarred else _as_packed(request, dataset, first))

    def loader(dataset: Dataset) -> Loader:
        defaults: dict[str, Any] = {"num_workers": 2}
        if not dataset.engine_traits.whole_batches:
            defaults["batch_tokens"] = get("tokens_in_batch", 512)
        if tarred:  # NeMo shuffles these by tar_shuffle_n, whatever shuffle says, which its own configs set to false.
            defaults["shuffle"] = request.training and dataset.shuffle_n > 0
        return request.loader(dataset, defaults)

    if several and not request.training:
        return dict(zip(request.name_each(get(key)), map(loader, datasets), strict=True))
    return loader(request.concat(datasets) if len(datasets) > 1 or request.wants_mix else datasets[0])


def _keys(pairs: bool, tarred: bool, clean: bool) -> Keys:
    supported = CONCAT_KEYS | names("use_tarred_dataset dataset_type")
    supported |= _TARRED | {"tokens_in_batch"} if tarred else _PLAIN
    if pairs:
        supported |= _PAIRS
    if not clean:
        supported -= {"max_seq_length"}
    return Keys(supported, _INERT | _TARRED | _PLAIN, {"min_seq_length": 1})


def build_windows(request: Request, kind: str) -> Loader:
    section, get = request.section, request.section.get
    section.check(COMMON | Keys(_WINDOWS, _INERT | {"tarred_metadata_path"}))
    shared, tokenizer = request.model.child("dataset") or section, text_tokenizer(request, "tokenizer")
    if get("is_tarred"):
        files = get("tarred_text_filepaths"), get("file_name")
    else:
        files = None, _pack_plain(request, [get("file_name")], [tokenizer], windows=True)
    dataset = TarredL2RLanguageModelingDataset(
        *files,
        tokenizer,
        get("max_seq_length") or shared.get("max_seq_length", 512),
        get("batch_step"),
        (get("shuffle_n") or 1) if request.shuffle else 0,
        get("tarred_shard_strategy", "scatter"),
        **request.dataset_options() | section.given(names("trust_pickle")),
    )
    return request.loader(_first_samples(request, dataset), shared.given(names("num_workers pin_memory drop_last")))


def _as_packed(request: Request, dataset: TarredTranslationDataset | TarredSentenceDataset, path: str) -> TarredDataset:
    """Plain text, with the lines that packing has left out counted."""
    filtered = dataset.metadata["filtered"]
    if filtered and not request.training:
        warnings.warn(f"Lines of {shown(path)} are left out, and will not be scored: {filtered}.", stacklevel=1)
    return _first_samples(request, counting(dataset, filtered))


def _first_samples(request: Request, dataset: TarredDataset) -> TarredDataset:
    count = request.section.get("num_samples", -1)
    return dataset.select(range(count)) if 0 < count < len(dataset) else dataset


def _prepend_ids(request: Request, tokenizer: Any, count: int) -> list[Any]:
    """The section's own, or for a multilingual model the ID of each target language's `<xx>` token."""
    ids, languages = request.section.get("prepend_id"), request.model.peek("tgt_language")
    if ids is None and request.model.peek("multilingual") and isinstance(languages, list):
        ids = [id_of(tokenizer, f"<{language}>") for language in languages]
        if None in ids:
            absent = languages[ids.index(None)]
            raise request.section.error(
                f"the encoder's tokenizer has no token <{absent}>. Give prepend_id for each dataset."
            )
    if isinstance(ids, list) and len(ids) != count:
        raise request.section.error(f"there are {count} datasets, but {len(ids)} target languages or prepend_ids.")
    return ids if isinstance(ids, list) else [ids] * count


def _pack_plain(request: Request, paths: list[Any], tokenizers: list[Any], windows: bool = False) -> Path:
    """Return the metadata of the packed text, which one process packs while the others wait."""
    get = request.section.get
    if None in paths:
        raise request.section.error("a file name is missing. Translation needs src_file_name and tgt_file_name.")
    tokenizers = tokenizers[::-1] if get("reverse_lang_direction") else tokenizers
    options: dict[str, Any] = {"max_tokens": get("max_seq_length", 512) if get("clean") and not windows else None}
    sides = [Encoder(own, is_target=side == 1, stands_alone=True).describe() for side, own in enumerate(tokenizers)]
    key = [FORMAT_VERSION, [request.storage.find(path, TEXTS) for path in paths], sides, options]
    pack: Callable[..., object] = pack_translation if len(paths) == 2 else pack_text
    named = dict(zip(("tokenizer", "tgt_tokenizer"), tokenizers, strict=False))
    pack_into = partial(pack, *paths, storage_options=get("storage_options"), **named, **options)
    try:
        return request.storage.cache.text(key, pack_into) / "metadata.json"
    except OSError as error:
        raise request.section.error(
            f"plain text is packed in the cache, which fails: {error}. Set cache_dir."
        ) from None
