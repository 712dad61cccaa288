"""Clips from Python objects: any iterable of samples, a torch dataset, or a Hugging Face dataset."""

import importlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tarred_datasets.audio.encode import encode
from tarred_datasets.catalogs.nemo.matching import AUDIO_EXTENSIONS, is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.text_files import decode_text
from tarred_datasets.packing.speech.clips import MAIN, AudioFile, FurtherClip
from tarred_datasets.packing.speech.columns import ALIASES, CLIP_ENDINGS, as_json, audio_paths, with_aliases
from tarred_datasets.packing.speech.conversion import format_of
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.paths import WORKING_FOLDER
from tarred_datasets.packing.staging import samples_of
from tarred_datasets.storage.member import Member

_RATE_KEYS = ("sample_rate", "sampling_rate")
_MAIN_KEYS = ("audio", *ALIASES[MAIN], *sorted(AUDIO_EXTENSIONS))
_AUDIO_WORDS = re.compile(r"(.*[_.])?(audio|wav|waveform|speech|voice|noisy|clean|noise|mix|mixture|reference|rir)\d*")
_MOST_CHANNELS = 16
_FEWEST_FRAMES = 100
_LONGEST_EMBEDDING = 2048
_DOUBTFUL_VALUES = 8000  # Half a second at 16 kHz.


def gather_samples(source: Any, columns: Sequence[str] | None, gathered: Gathered) -> None:
    # One of our datasets. To import their class would import torch.
    traits = getattr(source, "engine_traits", None)
    if traits and traits.endless:
        raise _for_training(source)
    is_decoded = traits and traits.sample_rate  # Its transform may add the rate, so a sample is tried.
    for number, sample in enumerate(_iterate(source)):
        if is_decoded and columns is None and isinstance(sample, tuple) and not hasattr(sample, "_asdict"):
            raise _for_training(source)
        with gathered.line_at(place := f"sample {number}"):
            record = gathered.renamed(_named(sample, columns))
            if not gathered.skips(record):
                _add(record, number, place, gathered)
        if number == 0 and gathered.faults and is_decoded:
            raise _for_training(source)
        # A Loader, whose class would import torch. Its collate_fn may make each batch a sample, so one is tried.
        if number == 0 and gathered.faults and hasattr(type(source), "steps_left"):
            raise ValueError(
                "A Loader gives batches for training, and its first cannot be packed as a sample. Give the paths that "
                f"it reads, or dicts with 'audio' and 'sample_rate'. The fault was in {gathered.faults[0]}"
            )


def _for_training(dataset: object) -> ValueError:
    return ValueError(
        f"This {type(dataset).__name__} gives samples for training, without a rate. Give the paths that it reads. "
        "To pack the decoded audio, give dicts with 'audio' and 'sample_rate'."
    )


def _add(record: Record, number: int, place: str, gathered: Gathered) -> None:
    key = _main_key(record)
    gathered.further.no_main_column |= key not in _MAIN_KEYS
    rate = next(filter(None, [record.pop(name, None) for name in _RATE_KEYS]), None)
    name = str(record.pop("__key__", None) or record.get("id", number))
    record.pop("__url__", None)
    if isinstance(record.get("txt"), bytes):
        record["txt"] = decode_text(record["txt"], "its 'txt'")
    if "txt" in record:
        record.setdefault("text", record.pop("txt"))

    def stored(audio: Any, key: str, rate: Any) -> list[tuple[int | None, AudioFile]]:
        items = enumerate(audio) if _is_list_of_clips(audio) else [(None, audio)]
        return [(item, _stored(own, key, name, rate, gathered)) for item, own in items]

    audio, main_rate = record.pop(key) if key in _MAIN_KEYS else record[key], record.pop(f"{key}_rate", None)
    rate = rate or main_rate
    (_, main), *channels = stored(audio, key, rate)
    further = [FurtherClip(MAIN, item, *own) for item, own in channels]
    rate = rate or _stated_rate(audio)
    for other, value in list(record.items()):
        if other == key or (other not in ALIASES[MAIN] and _is_clip(other, value, audio, record, place, gathered)):
            own_rate = next(filter(None, (record.get(f"{other}_{own}") for own in ("rate", *_RATE_KEYS))), rate)
            clips = [(None, main)] if other == key and not channels else stored(value, other, own_rate)
            role = os.path.splitext(other)[0] if is_audio(other) else other  # WebDataset's "clean.wav".
            further += [FurtherClip(role, item, *own) for item, own in clips]
            del record[other]
    record = with_aliases({own: as_json(own, value) for own, value in record.items()})
    gathered.add_listed(record, place, main, [WORKING_FOLDER], further)


def _iterate(source: Any) -> Iterable[Any]:
    if hasattr(source, "cast_column") and not isinstance(source, Mapping):  # Undecoded, audio is packed as stored.
        audio = importlib.import_module("datasets").Audio
        for name, feature in (source.features or {}).items():
            source = source.cast_column(name, audio(decode=False)) if isinstance(feature, audio) else source
    return samples_of(source)


def _named(sample: Any, columns: Sequence[str] | None) -> Mapping[str, Any]:
    sample = sample._asdict() if hasattr(sample, "_asdict") and columns is None else sample
    if isinstance(sample, Mapping):
        return sample
    if columns is None or not isinstance(sample, tuple | list) or len(sample) < len(columns):
        raise ValueError(
            "A sample must be a dict, or a tuple whose fields are named by columns, such as "
            f"['audio', 'sample_rate', 'text']; got a {type(sample).__name__} and columns={columns!r}"
        )
    return dict(zip(columns, sample, strict=False))


def _main_key(record: Record) -> str:
    """Without a column of a known name, the first that can only be audio."""
    known = (key for key in _MAIN_KEYS if record.get(key) is not None)
    plain = (key for key, value in record.items() if _is_surely_audio(key, value) or _is_named_path(key, value))
    if (key := next(itertools.chain(known, plain), None)) is None:
        raise ManifestError(f"none of its columns {list(record)} is the audio. Rename one to 'audio'.")
    return key


def _is_named_path(key: str, value: Any) -> bool:
    return key.endswith(CLIP_ENDINGS) and bool(
        audio_paths(os.fspath(value) if isinstance(value, os.PathLike) else value)
    )


def _is_clip(key: str, value: Any, main: Any, record: Record, place: str, gathered: Gathered) -> bool:
    """Whether a column holds audio in memory. Paths are left to the rule for manifests.

    A bare array could as well be an embedding or labels, so it needs a telling name, a rate, or the main clip's length.
    """
    if key in gathered.keep_paths:
        return False
    if _is_surely_audio(key, value):
        return True
    if not (frames := _frames(value)):
        return False
    is_as_long = frames == _frames(_samples_in(main)) and frames >= _FEWEST_FRAMES
    if is_as_long or key in gathered.clips.further_keys or any(f"{key}_{own}" in record for own in _RATE_KEYS):
        return True
    if frames >= _DOUBTFUL_VALUES:
        advice = f"If it is audio, give it as (samples, rate), or add '{key}_sample_rate'."
        gathered.doubt(place, f"{key!r} is a long array, which is written into the manifest as numbers. {advice}")
    return False


def _is_surely_audio(key: str, value: Any) -> bool:
    if _is_list_of_clips(value):
        return all(_is_surely_audio(key, own) for own in value)
    if isinstance(value, Mapping):
        data = value.get("bytes")
        is_file = value.keys() == {"bytes", "path"} and is_audio(str(value["path"]))
        return is_file or _is_audio_file(data) or ("array" in value and bool(_stated_rate(value)))
    if _frames(value) > _LONGEST_EMBEDDING:
        return bool(_AUDIO_WORDS.fullmatch(key.casefold()))
    return bool(_stated_rate(value) and _frames(value[0]) >= _FEWEST_FRAMES) or _is_audio_file(value)


def _is_audio_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray) and format_of(Member.of_bytes(bytes(value), "")) is not None


def _is_list_of_clips(value: Any) -> bool:
    kinds = (str, os.PathLike, bytes, Mapping)
    return isinstance(value, list) and bool(value) and all(isinstance(own, kinds) for own in value)


def _stated_rate(audio: Any) -> Any:
    if isinstance(audio, Mapping):
        return next(filter(None, map(audio.get, _RATE_KEYS)), None)
    is_pair = isinstance(audio, tuple) and len(audio) == 2 and np.ndim(audio[0]) and not np.ndim(audio[1])
    return audio[1] if is_pair else None


def _samples_in(audio: Any) -> Any:
    return audio.get("array") if isinstance(audio, Mapping) else audio[0] if _stated_rate(audio) else audio


def _frames(value: Any) -> int:
    """The length of what could be samples, and otherwise 0. Labels have another type, and features more columns."""
    if isinstance(value, list) and value:
        is_channels = len(value) <= _MOST_CHANNELS and not isinstance(value[0], float)
        return min(map(_frames, value)) if is_channels else len(value) if isinstance(value[0], float) else 0
    shape = getattr(value, "shape", ())
    is_signal = len(shape) == 1 or (len(shape) == 2 and min(shape) <= _MOST_CHANNELS)
    return int(max(shape)) if is_signal and re.search("float|int16", str(value.dtype)) else 0


def _stored(audio: Any, key: str, name: str, rate: Any, gathered: Gathered) -> AudioFile:
    """One clip as a file: the one that it names, or a staged one."""
    rate, extension = _stated_rate(audio) or rate, key.rpartition(".")[2]
    if isinstance(audio, Mapping):
        path = audio.get("path")
        name = os.path.splitext(os.path.basename(path))[0] if path else name
        extension = path.rpartition(".")[2] if path and is_audio(path) else extension
        audio = next((audio[own] for own in ("bytes", "array", "path") if audio.get(own) is not None), None)
    else:
        audio = _samples_in(audio)
    if isinstance(audio, str | os.PathLike):
        return gathered.finder.find(os.fspath(audio), [WORKING_FOLDER])
    if isinstance(audio, bytes | bytearray):
        data = bytes(audio)
        if extension.lower() not in AUDIO_EXTENSIONS:
            extension = format_of(Member.of_bytes(data, name)) or "wav"
    else:
        data, extension = _encoded(audio, rate), "wav"
    return AudioFile(f"{name}.{extension}", gathered.staged.add(f"{name}.{extension}", data))


def _encoded(audio: Any, rate: Any) -> bytes:
    """WAV in 16 bits if that is exact, and else in float32."""
    try:
        samples = np.asarray(audio.detach().cpu().numpy() if hasattr(audio, "detach") else audio)
    except ValueError:
        raise ManifestError("its channels differ in length. Pad them, or give each a column of its own.") from None
    known_type = samples.dtype.name in ("int16", "int32") or samples.dtype.kind == "f"
    if not known_type or samples.ndim not in (1, 2):
        raise ManifestError(f"its audio is {samples.dtype} of shape {samples.shape}. Give floats, int16 or a file.")
    if not samples.size or not np.isfinite(samples).all():
        raise ManifestError("its audio is empty, or has values that are not finite. Correct or remove it.")
    if rate is None:
        raise ManifestError("its audio is an array without a rate. Add a 'sample_rate' column.")
    if samples.ndim == 2 and len(samples) < samples.shape[1]:  # Channels first, as torchaudio has them.
        samples = samples.T
    if samples.dtype.kind == "i":
        samples = samples / 2 ** (8 * samples.itemsize - 1)
    samples = samples.astype(np.float32)
    exact = not (samples * 32768 % 1).any() and samples.min() >= -1 and samples.max() < 1
    try:
        return encode(samples, int(rate), "wav", 16 if exact else 32)
    except (TypeError, ValueError) as error:
        raise ManifestError(f"its audio cannot be stored: {error}. Check its shape and rate.") from None
