"""Which Parquet files a dataset's path means, and whether they are one split."""

import contextlib
import glob
import os
import re
import warnings
from collections import Counter

from tarred_datasets.errors import ConfigError, ShardError, TarredError
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.gateways import AIS
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import MANIFESTS, TAR_SUFFIXES, Exact, Kind, Paths, in_folder

PARQUET_FILES = Kind("Parquet file", (".parquet",), ShardError)

_NUMBERED = re.compile(r"(.+)-\d{5}-of-(\d{5})")
_SPLITS = {
    "train": re.compile(r"(?<![a-z])train(ing)?(?![a-z])"),
    "validation": re.compile(r"(?<![a-z])(val|valid|validation|dev)(?![a-z])"),
    "test": re.compile(r"(?<![a-z])(test|testing|eval|evaluation)(?![a-z])"),
}
_IN_A_FOLDER = ("*", "data/*")


def find_parquet(data: Paths, storage: Storage) -> list[File] | None:
    """None if `data` names something else."""
    if not isinstance(data, str | os.PathLike | list | tuple):
        return None
    found: list[Paths] = []
    others: list[str] = []
    for path in data if isinstance(data, list | tuple) else [data]:
        if not isinstance(path, str | os.PathLike):
            return None
        text = os.path.expanduser(path)
        if re.search(r"\.parquet($|\s)", urls.split_query(text)[0].lower()) and not os.path.isdir(text):
            found.append(path)
        elif inside := _inside(text, storage):
            _require_one_split(text, inside)
            found += map(Exact, inside)
        else:
            others.append(text)
            if not text.lower().endswith(TAR_SUFFIXES):  # Each further folder would have to be listed.
                break
    if not found:
        return None
    if others:
        raise ConfigError(f"{urls.shown(others[0])} is not Parquet, as other paths are. Join the two in a td.Mix.")
    files = list(dict.fromkeys(storage.find(found, PARQUET_FILES)))
    kinds = {_kind_of_split(_split_of(file.location)) for file in files}
    if "train" in kinds and (held_out := sorted(kinds - {"train", None}, key=str)):
        warnings.warn(
            f"{files[0].location} and the other Parquet files mix the train split with the {held_out[0]} split. To "
            "keep them apart, give a pattern such as 'train-*.parquet'.",
            stacklevel=2,
        )
    return files


def _inside(text: str, storage: Storage) -> list[str]:
    """The Parquet files of a folder, or else of its `data`, or of a pattern. None count beside tars."""
    if text.lower().endswith((*TAR_SUFFIXES, *MANIFESTS.suffixes)) or text.startswith((AIS, urls.PIPE)):
        return []
    if urls.is_http(text):
        return []
    is_pattern = "*" in text and not os.path.exists(text)
    for pattern in [""] if is_pattern else _IN_A_FOLDER:
        paths = []
        if urls.is_local(text):
            paths = glob.glob(text if is_pattern else os.path.join(glob.escape(text), pattern))
        else:
            with contextlib.suppress(TarredError):  # Whichever layout is tried next reports it.
                paths = storage.store.list(text if is_pattern else urls.join(text, pattern))
        if any(path.lower().endswith(TAR_SUFFIXES) for path in paths):
            return []
        if any(path.lower().endswith(PARQUET_FILES.suffixes) for path in paths):
            return in_folder(text, paths, PARQUET_FILES)
    return []


def _require_one_split(folder: str, paths: list[str]) -> None:
    splits = dict(zip(map(_split_of, paths), paths, strict=True))
    if len(splits) > 1:
        example = next((name for name in splits if _kind_of_split(name) == "train"), next(filter(None, splits)))
        pattern = urls.join(urls.parent(splits[example]), f"*{example}*.parquet")
        if _NUMBERED.match(urls.base_name(splits[example])):
            pattern = urls.join(urls.parent(splits[example]), f"{example}-*.parquet")
        raise ShardError(
            f"{urls.shown(folder)} holds the splits {', '.join(sorted(name or '(unnamed)' for name in splits))}. "
            f"Choose one by a pattern, such as {urls.shown(pattern)!r}."
        )
    totals = Counter(int(match[2]) for path in paths if (match := _NUMBERED.match(urls.base_name(path))))
    if len(totals) > 1 or any(count < total for total, count in totals.items()):
        have = " and ".join(f"{count} of {total}" for total, count in totals.items())
        warnings.warn(f"By their names, {urls.shown(folder)} holds {have} Parquet files.", stacklevel=3)


def _split_of(path: str) -> str:
    """`train.360` for train.360-00001-of-00048.parquet, `test` for test/0001.parquet, and "" if nothing tells."""
    name = urls.base_name(path)
    if (match := _NUMBERED.match(name)) and match[1] not in ("data", "part", "shard"):
        return match[1]
    for part in (name, urls.base_name(urls.parent(path))):
        for pattern in _SPLITS.values():
            if match := pattern.search(part.lower()):
                return match[0]
    return ""


def _kind_of_split(name: str) -> str | None:
    return next((kind for kind, pattern in _SPLITS.items() if pattern.search(name.lower())), None)
