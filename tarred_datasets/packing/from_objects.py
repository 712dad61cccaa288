"""Clips from Python objects: any iterable of samples, a torch dataset, or a Hugging Face dataset."""

import importlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tarred_datasets.audio.encode import encode
from tarred_datasets.catalogs.nemo.matching import AUDIO_EXTENSIONS, is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.text_files import decode_text
from tarred_datasets.packing.clips import ClipBytes
from tarred_datasets.packing.conversion import format_of
from tarred_datasets.packing.from_files import ALIASES, with_aliases
from tarred_datasets.packing.gathering import Gathered
from tarred_datasets.packing.staging import samples_of, stage
from tarred_datasets.storage.files import File, describe
from tarred_datasets.storage.member import Member

_RATE_KEYS = ("sample_rate", "sampling_rate")


def gather_samples(source: Any, columns: Sequence[str] | None, staging: str, gathered: Gathered) -> None:
    """Audio that is not a file yet is written to the file `staging`, so that memory stays bounded."""
    file, samples = File(staging, 0, 0), _iterate(source)
    with open(staging, "wb", buffering=0) as staged:
        for number, sample in enumerate(samples):
            place = f"sample {number}"
            try:
                record = gathered.renamed(_named(sample, columns))
                if gathered.skips(record):
                    continue
                name, audio = _take_audio(record, number)
                record = {key: _plain(key, value) for key, value in with_aliases(record).items()}
                if isinstance(audio, str):
                    gathered.add_file(record | {"audio_filepath": audio}, place, [])
                else:
                    size_and_checksum = len(audio) << 32 | zlib.crc32(audio)
                    own = ClipBytes(file, name, staged.tell(), len(audio), size_and_checksum)
                    gathered.add(record, place, name, own)
                    stage(staged, audio)
            except ManifestError as error:
                gathered.faults.append(f"{place}: {error}")
    gathered.clips.replace_archive(file, describe(staging))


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


def _take_audio(record: Record, number: int) -> tuple[str, bytes | str]:
    """Remove the audio from the record. Return a name for it, and its bytes or its path."""
    keys = ("audio", *ALIASES["audio_filepath"], *sorted(AUDIO_EXTENSIONS))
    key = next((key for key in keys if record.get(key) is not None), None)
    if key is None:
        raise ManifestError(f"none of its columns {list(record)} is the audio. Rename one to 'audio'.")
    audio, rates = record.pop(key), [record.pop(name, None) for name in (*_RATE_KEYS, f"{key}_rate")]
    name = str(record.pop("__key__", None) or record.get("id", number))
    record.pop("__url__", None)
    if "txt" in record:
        text = record.pop("txt")
        if "text" not in record:
            record["text"] = decode_text(text, "its 'txt'") if isinstance(text, bytes) else text
    if isinstance(audio, Mapping):
        path, rates = audio.get("path"), [*map(audio.get, _RATE_KEYS), *rates]
        name = os.path.splitext(os.path.basename(path))[0] if path else name
        key = path.rpartition(".")[2] if path and is_audio(path) else key
        audio = next((audio[own] for own in ("bytes", "array", "path") if audio.get(own) is not None), None)
    if isinstance(audio, tuple) and len(audio) == 2 and np.ndim(audio[0]):
        audio, rates = audio[0], [audio[1]]
    if isinstance(audio, str | os.PathLike):
        return name, os.fspath(audio)
    if not isinstance(audio, bytes | bytearray):
        return f"{name}.wav", _encoded(audio, next(filter(None, rates), None))
    data = bytes(audio)
    extension = key if key.lower() in AUDIO_EXTENSIONS else format_of(Member.of_bytes(data, name)) or "wav"
    return f"{name}.{extension}", data


def _encoded(audio: Any, rate: Any) -> bytes:
    """WAV in 16 bits if that is exact, and else in float32."""
    samples = np.asarray(audio.detach().cpu().numpy() if hasattr(audio, "detach") else audio)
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


def _plain(key: object, value: Any) -> Any:
    def convert(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode()
        return item.tolist() if hasattr(item, "tolist") else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=convert), parse_constant=lambda _: None)  # JSON has no NaN.
    except (TypeError, ValueError):
        raise ManifestError(f"its column {key!r} holds a {type(value).__name__}, which is not JSON. Drop it.") from None
