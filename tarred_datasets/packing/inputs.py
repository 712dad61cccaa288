"""The clips to pack, each checked before anything is written."""

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tarred_datasets.audio.decode import probe
from tarred_datasets.errors import ManifestError, TarredError
from tarred_datasets.manifest.audio import DURATION_KEYS, PATH_KEYS, is_set, number
from tarred_datasets.manifest.lines import Record, records
from tarred_datasets.shards.files import OpenFiles, describe
from tarred_datasets.shards.member import Member
from tarred_datasets.shards.patterns import MANIFESTS, Paths, expand


class Clip(NamedTuple):
    """A manifest line. `written` is its path as the line has it, and `source` is where the file was found."""

    written: str
    source: str
    duration: float
    record: Record


def read_manifests(manifests: Paths, filtered: Counter[str]) -> list[Clip]:
    """Return every line but those with `_skipme`, or raise with a list of all that cannot be packed."""
    clips, faults = [], []
    with OpenFiles() as files:
        for path in expand(manifests, MANIFESTS):
            for line, record in records(describe(path)):
                if is_set(record.get("_skipme")):
                    filtered["_skipme"] += 1
                    continue
                try:
                    clips.append(_clip(record, os.path.dirname(path), files))
                except TarredError as error:
                    faults.append(f"{path}, line {line}: {error}")
    if faults:
        raise ManifestError("\n".join([f"{len(faults)} line(s) cannot be packed, so nothing was written:", *faults]))
    return clips


def _clip(record: Record, folder: str, files: OpenFiles) -> Clip:
    written = _first(record, PATH_KEYS)
    if not isinstance(written, str):
        raise ManifestError("it has no 'audio_filepath'. Add the clip's path as text.")
    source = _find(written, folder)
    if not os.path.getsize(source):
        raise ManifestError(f"{written!r} is empty. Replace the file, or remove the line.")
    offset, duration = _seconds(record, ["offset"]), _seconds(record, DURATION_KEYS)
    duration = duration or probe(Member.of_file(source, files)).seconds - offset
    if duration <= 0:
        raise ManifestError(f"its offset {offset:g} is past the end of {written!r}. Correct the line.")
    kept = {key: value for key, value in record.items() if key not in PATH_KEYS[:2]} | {"duration": duration}
    if "offset" in kept:
        kept["offset"] = offset
    if isinstance(text := kept.get("text_filepath"), str):
        kept["text_filepath"] = _find(text, folder)
    return Clip(os.path.expanduser(written), source, duration, kept)


def _find(written: str, folder: str) -> str:
    for spelling in dict.fromkeys([written, written.replace("\\", "/")]):
        for path in (os.path.join(folder, spelling), os.path.expanduser(spelling)):
            if os.path.isfile(path):
                return os.path.abspath(path)
    raise ManifestError(f"{written!r} is neither beside the manifest nor in the working folder. Correct the path.")


def _first(record: Record, keys: Sequence[str]) -> object:
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _seconds(record: Record, keys: Sequence[str]) -> float:
    seconds = number(_first(record, keys))
    if seconds is None:
        raise ManifestError(f"its {keys[0]} is {_first(record, keys)!r}. Write a number of seconds, at least 0.")
    return 0.0 if math.isnan(seconds) else seconds
