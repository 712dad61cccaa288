"""Speech sections for NeMo's dataset classes: tarred or loose, in buckets, or concatenated."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from tarred_datasets.audio.augment.augmentor import AudioAugmentor
from tarred_datasets.catalogs.nemo.labels import ASRSpeechLabel, label_keys, sort_labels
from tarred_datasets.catalogs.nemo.parsing import read_manifest
from tarred_datasets.config import lhotse_keys, mix_keys
from tarred_datasets.config.request import COMMON, CONCAT_KEYS, Request, as_list, paired, unless_empty
from tarred_datasets.config.section import Keys, Section, names
from tarred_datasets.config.tokenizers import speech_tokenizer
from tarred_datasets.datasets.base import TarredDataset
from tarred_datasets.datasets.speech import to_label, to_text
from tarred_datasets.datasets.speech.augmentors import augmentor_in
from tarred_datasets.datasets.speech.denoising import RepeatToOneSecond
from tarred_datasets.datasets.speech.featurizer import WaveformFeaturizer
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.loader import Loader, with_sources_apart
from tarred_datasets.errors import ManifestError
from tarred_datasets.plan.setup import SOURCE_ORDERS
from tarred_datasets.storage.patterns import MANIFESTS

Make = Callable[..., TarredDataset]

CHARACTER_KEYS = names("labels parser normalize_transcripts blank_index unk_index")
_SHARED = names(
    "manifest_filepath is_tarred tarred_audio_filepaths tarred_shard_strategy sample_rate shuffle_n min_duration "
    "max_duration int_values trim_silence augmentor channel_selector features use_lhotse use_semi_sorted_batching "
    "is_concat concat_sampling_scale concat_sampling_seed"
)
_BUCKET_KEYS = names("bucketing_strategy bucketing_weights bucketing_batch_size")
_WINDOW_KEYS = names("window_length_in_sec shift_length_in_sec normalize_audio time_length shift_length")
_LABEL_KINDS = names("speaker classification multi_label")
_OWN = {
    "characters": CHARACTER_KEYS | names("return_sample_id"),
    "subwords": names("use_start_end_token return_sample_id"),
    "speaker": _WINDOW_KEYS | names("labels"),
    "classification": names("labels is_regression_task vad_stream"),
    "multi_label": names("labels is_regression_task delimiter normalize_audio_db"),
}
ALL_KEYS = _SHARED.union(_BUCKET_KEYS, CONCAT_KEYS, *_OWN.values()) | names(
    "max_utts shard_manifests concat_shuffle normalize shard_strategy use_dali semi_sort_synced_rng "
    "randomization_factor cal_labels_occurrence load_audio add_misc"
)


def build(request: Request, kind: str) -> Loader | dict[str, Loader]:
    section = request.section
    tarred = bool(section.get("is_tarred"))
    manifests = section.get("manifest_filepath")
    in_buckets = (
        tarred and isinstance(manifests, list) and len(manifests) > 1 and any(isinstance(m, list) for m in manifests)
    )
    has_labels = kind in _LABEL_KINDS
    tokenizer = None if has_labels else speech_tokenizer(request)
    own = kind if has_labels else "characters" if tokenizer is None else "subwords"
    section.check(COMMON | mix_keys.known(request.training) | _keys(section, own, in_buckets))
    if not (section.get("tarred_audio_filepaths") if tarred else manifests):
        raise section.error("manifest_filepath is needed or, with is_tarred, tarred_audio_filepaths. Set it.")
    if not tarred and section.peek("tarred_audio_filepaths"):
        warnings.warn(
            f"In {section}, tarred_audio_filepaths is ignored, as it is in NeMo, and the manifest's paths are read as "
            "loose files. To read the tars, set is_tarred to true.",
            stacklevel=1,
        )
    if not section.get("is_concat"):
        request.refuse_mix_keys("Set is_concat to true, and list the sources.")

    options = request.dataset_options() | section.given(
        names("channel_selector" if tarred else "channel_selector max_utts")
    )
    options |= {key: section.get(key) for key in ("min_duration", "max_duration")}
    options["shuffle_n"] = (section.get("shuffle_n") or 1) if request.shuffle else 0
    options["shard_strategy"] = section.get("tarred_shard_strategy", "scatter") if tarred else "scatter"
    make = partial(_label_maker(request, kind) if has_labels else _text_maker(request, kind, tokenizer), **options)

    if isinstance(manifests, list) and not request.training and not section.get("is_concat") and not in_buckets:
        entries = _entries(request, tarred)
        return {
            name: _loader(request, kind, make, [entry])
            for name, entry in zip(request.name_each(manifests), entries, strict=True)
        }
    whole = [(manifests, section.get("tarred_audio_filepaths") if tarred else None)]
    return _loader(request, kind, make, _entries(request, tarred) if section.get("is_concat") else whole)


def _keys(section: Section, own: str, in_buckets: bool) -> Keys:
    supported = _SHARED | _OWN[own] | CONCAT_KEYS
    if in_buckets:
        supported |= _BUCKET_KEYS
    if not section.get("is_tarred"):
        supported = (supported | {"max_utts"}) - {"tarred_audio_filepaths", "tarred_shard_strategy"}
    if own == "classification" and section.get("vad_stream"):
        supported |= _WINDOW_KEYS
    # Without use_lhotse, NeMo ignores Lhotse's keys too. A source of data must not go unnoticed, though.
    inert = ALL_KEYS | (lhotse_keys.NAMES - {"input_cfg"})
    return Keys(supported, inert, {"is_audio_pair": False, "input_cfg": None})


def sample_rate(request: Request, default: int | None = None) -> int:
    for part in (request.section, request.model, request.model.child("preprocessor")):
        if part is not None and (rate := part.get("sample_rate")):
            return int(rate)
    if default is None:
        raise request.section.error("no sample_rate is given, here or in the model. Add it.")
    return default


def character_options(request: Request) -> dict[str, Any]:
    get = request.section.get
    if not (labels := labels_of(request)):
        raise request.section.error("there are neither labels nor a tokenizer. Add one, pass one, or set the key kind.")
    indices = {name: get(name, -1) for name in ("blank_index", "unk_index")}
    return {"labels": labels, "parser": get("parser", "en"), "normalize": get("normalize_transcripts", False)} | indices


def labels_of(request: Request) -> list[Any] | None:
    if request.labels is not None:
        return list(request.labels)
    decoder = request.model.child("decoder")
    found: list[Any] | None = (
        request.section.get("labels") or request.model.get("labels") or (decoder or request.model).peek("vocabulary")
    )
    return found or None


def _text_maker(request: Request, kind: str, tokenizer: Any) -> Make:
    get = request.section.get
    options = request.section.given(names("int_values return_sample_id"))
    options |= {"sample_rate": sample_rate(request), "trim": get("trim_silence", False)}
    options["augmentor"] = augmentor_in(request.storage, get("augmentor"))
    if kind == "denoising":
        steps = [options["augmentor"], RepeatToOneSecond()]
        options["augmentor"] = AudioAugmentor((1, step) for step in steps if step is not None)

    def make(**files: Any) -> TarredDataset:
        dataset: to_text.TarredAudioToCharDataset | to_text.TarredAudioToBPEDataset
        if tokenizer is None:
            dataset = to_text.TarredAudioToCharDataset(**files, **options, **character_options(request))
        else:
            ends = get("use_start_end_token", True)
            dataset = to_text.TarredAudioToBPEDataset(**files, **options, tokenizer=tokenizer, use_start_end_token=ends)
        keys = dataset.rows.manifest.names.keys()
        if (
            kind == "asr"
            and label_keys(dataset.rows.manifest)
            and not keys & {"text", "text_filepath", "normalized_text", "token_labels"}
            and not get("kind")
        ):
            raise request.section.error(
                "the manifest has labels and no text. Set kind to speaker, classification or multi_label."
            )
        return dataset

    return make


def _label_maker(request: Request, kind: str) -> Make:
    section, get = request.section, request.section.get
    is_regression = bool(get("is_regression_task") or request.model.peek("is_regression_task"))
    labels = labels_of(request)
    if labels is None and not is_regression:
        labels = _training_pieces(request) if kind == "multi_label" else _training_classes(request)
    audio = {"sample_rate": sample_rate(request), "int_values": get("int_values", False)}
    audio["augmentor"] = augmentor_in(request.storage, get("augmentor"))
    options: dict[str, Any] = {"labels": labels, "is_regression_task": is_regression}
    if kind == "multi_label":
        options |= audio | section.given(names("trim_silence delimiter normalize_audio_db"))
        return partial(to_label.TarredAudioToMultiLabelDataset, **options)
    options |= {"featurizer": WaveformFeaturizer(**audio), "trim": get("trim_silence", False)}
    if kind == "classification" and not get("vad_stream"):
        return partial(to_label.TarredAudioToClassificationLabelDataset, **options)
    windows: dict[str, Any] = {"shift_length_in_sec": 0.075} | section.given(_WINDOW_KEYS)
    return partial(to_label.TarredAudioToSpeechLabelDataset, **options, **windows)


def _training_classes(request: Request) -> list[Any]:
    """From all of the training manifests, so that every bucket and every validation set numbers them alike."""
    train = request.model.child("train_ds") or request.section
    if labels := train.peek("labels"):
        return list(labels)
    if not (manifests := train.peek("manifest_filepath")):
        raise request.section.error(
            "the classes are those of train_ds, which names no manifest. Set that, or give labels."
        )
    return ASRSpeechLabel(read_manifest(manifests, request.storage)).uniq_labels


def _training_pieces(request: Request) -> list[Any] | None:
    """The classes that a multi-label training set finds in the lines that it keeps, for the other sets to share."""
    if request.training or (train := request.model.child("train_ds")) is None:
        return None
    if labels := train.peek("labels"):
        return list(labels)
    if not (manifests := train.peek("manifest_filepath")):
        return None
    try:
        request.storage.find(manifests, MANIFESTS)
    except ManifestError as error:  # A model is often scored where its training data is not.
        warnings.warn(
            f"In {request.section}, the classes are numbered by its own lines, which is right only if they have all "
            f"those of train_ds. To be sure, give labels. The training manifest was not found: {error}",
            stacklevel=1,
        )
        return None
    kept = ASRSpeechLabel(
        read_manifest(manifests, request.storage),
        min_duration=train.get("min_duration"),
        max_duration=train.get("max_duration"),
        max_number=None if train.get("is_tarred") else train.get("max_utts"),
    )
    delimiter = train.get("delimiter")
    return sort_labels([piece for label in kept.coded.distinct for piece in to_label.split_label(label, delimiter)])


def _entries(request: Request, tarred: bool) -> list[tuple[Any, Any]]:
    if tarred:
        return paired(request.section, "manifest_filepath", "tarred_audio_filepaths")
    return [(manifest, None) for manifest in as_list(request.section.get("manifest_filepath"))]


def _loader(request: Request, kind: str, make: Make, entries: list[tuple[Any, Any]]) -> Loader:
    section = request.section
    parts = [_buckets(request, make, *entry, alone=len(entries) == 1) for entry in entries]
    datasets = [_in_one(request, buckets) for buckets in parts]
    dataset = request.concat(datasets) if section.get("is_concat") else datasets[0] or request.mix(datasets)
    first = next(bucket for buckets in parts for bucket in buckets if bucket is not None)
    options: dict[str, Any] = {"bucketing": True} if section.get("use_semi_sorted_batching") else {}
    if isinstance(first, to_label.TarredAudioToSpeechLabelDataset):
        options["collate_fn"] = first.fixed_seq_collate_fn if kind == "speaker" else first.vad_frame_seq_collate_fn
    if all(len(buckets) == 1 for buckets in parts):
        return request.loader(dataset, options)
    each = (zip(buckets, _bucket_sizes(request, len(buckets)), strict=True) for buckets in parts)
    sizes = [size for pairs in each for bucket, size in pairs if bucket is not None]
    order = "" if section.get("is_concat") else section.get("bucketing_strategy", "synced_randomized")
    if order not in SOURCE_ORDERS:
        raise section.error(f"bucketing_strategy must be one of {SOURCE_ORDERS[1:]}, got {order!r}.")
    return with_sources_apart(request.loader(dataset, options, batch_size=max(sizes)), sizes, order)


def _buckets(request: Request, make: Make, manifests: Any, tars: Any, alone: bool) -> list[TarredDataset | None]:
    """A list of lists is one dataset for each inner list; anything else is one dataset."""
    if tars is None or not isinstance(manifests, list) or not any(isinstance(entry, list) for entry in manifests):
        return [(make if alone else partial(unless_empty, make))(audio_tar_filepaths=tars, manifest_filepath=manifests)]
    if len(manifests) != len(as_list(tars)):
        raise request.section.error(
            f"there are {len(manifests)} buckets of manifests, but {len(as_list(tars))} of tars."
        )
    pairs = zip(manifests, as_list(tars), strict=True)
    return [unless_empty(make, audio_tar_filepaths=own, manifest_filepath=manifest) for manifest, own in pairs]


def _repeats(request: Request, count: int) -> list[int]:
    weights: list[int] = request.section.get("bucketing_weights", [1] * count)
    if len(as_list(weights)) != count or not all(isinstance(weight, int) and weight > 0 for weight in as_list(weights)):
        raise request.section.error(f"bucketing_weights must be {count} whole numbers above 0, got {weights!r}.")
    return weights


def _in_one(request: Request, buckets: list[TarredDataset | None]) -> Dataset | None:
    if len(buckets) == 1 or not any(buckets):
        return buckets[0]
    counts = [len(bucket or ()) * times for bucket, times in zip(buckets, _repeats(request, len(buckets)), strict=True)]
    # A source keeps its place by name only if its parts have names too.
    named = [str(number) for number in range(len(buckets))] if request.section.get("source_names") else None
    return request.mix(buckets, counts, named=named, epoch_size=sum(counts))


def _bucket_sizes(request: Request, count: int) -> list[int]:
    section = request.section
    sizes, plain = section.get("bucketing_batch_size"), section.get("batch_size")
    if sizes is None or count == 1:
        return [plain or 1 << 20] * count
    if plain not in (None, 1):
        raise section.error(
            f"bucketing_batch_size needs batch_size 1, got {plain}. Set that to 1, or bucketing_batch_size to null."
        )
    if not isinstance(sizes, list):
        return [sizes * (sum(_repeats(request, count)) - number) for number in range(count)]
    if len(sizes) != count:
        raise section.error(f"bucketing_batch_size must have one size for each of the {count} buckets, got {sizes!r}.")
    return sizes
