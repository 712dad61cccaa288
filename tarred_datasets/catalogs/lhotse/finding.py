"""The files of each shard of cuts, from a Shar's folder, Lhotse's mapping of fields, or the cuts' own paths."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias

import pyarrow as pa

from tarred_datasets.catalogs.lhotse.lines import RECORDING, is_cut, is_placeholder, is_recording
from tarred_datasets.errors import ConfigError, ManifestError, ShardError, TarredError
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.gateways import AIS
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import COMPRESSED_SUFFIXES, MANIFESTS, SHARDS, Exact, Kind, Paths, natural_key
from tarred_datasets.storage.threads import in_threads

CUTS = "cuts"

Fields: TypeAlias = dict[str, File]
"""One shard's file for each field."""

_COMPRESSION = "|".join(map(re.escape, COMPRESSED_SUFFIXES))
_NAME = re.compile(rf"(?P<field>[^.]+)(?P<shard>(?:\.[^.]+)*?)\.(?:tar|jsonl)(?:{_COMPRESSION})?")
_FIELD_FILES = Kind("file of a Shar", SHARDS.suffixes + MANIFESTS.suffixes, ShardError)
_NUMBERED = re.compile(r"\.[0-9]+")
_REQUESTS = 32


def is_tar(file: File) -> bool:
    """As Lhotse tells, by a .tar in its name, which may be a command."""
    return ".tar" in (file.location if file.location.startswith(urls.PIPE) else urls.base_name(file.location))


def has_cuts(file: File, storage: Storage) -> bool:
    """Whether a manifest starts with a cut. Lhotse's other manifests are refused."""

    def build() -> pa.Table:
        first = _first_record(file)
        if is_recording(first) or (
            {"id", "recording_id", "start", "channel"} <= first.keys()
            and not any(key.startswith(("audio_file", "context")) for key in first)
        ):
            raise ManifestError(
                f"{file.location} lists Lhotse's {'recordings' if is_recording(first) else 'supervisions'}, not cuts. "
                "Join the two with CutSet.from_manifests, and give the cuts."
            )
        return pa.table({"cuts": [is_cut(first)]})

    return bool(storage.cache.table("layout", file, build, quiet=True).table["cuts"][0].as_py())


def from_mapping(fields: Mapping[str, Paths], storage: Storage) -> list[Fields]:
    """The files of the fields pair up in order."""
    if CUTS not in fields:
        raise ConfigError(f"The fields of a Shar must include {CUTS!r}, got {list(fields)}.")
    files = {name: storage.find(paths, _FIELD_FILES) for name, paths in fields.items()}
    for name, own in files.items():
        if len(own) != len(files[CUTS]):
            raise ConfigError(
                f"The Shar has {len(files[CUTS])} file(s) of cuts, but {len(own)} of {name!r}, from "
                f"{own[0].location} on. Give each field one file for each shard."
            )
    return [dict(zip(files, shard, strict=True)) for shard in zip(*files.values(), strict=True)]


def from_folder(folder: str, storage: Storage) -> list[Fields] | None:
    """None if the folder is no Shar."""
    shards = _shards_in(folder, storage)
    if not any(CUTS in own and (RECORDING in own or _NUMBERED.fullmatch(shard)) for shard, own in shards.items()):
        return None
    numbered = [shard for shard in shards if _NUMBERED.fullmatch(shard)]
    chosen = numbered or [shard for shard, own in shards.items() if CUTS in own]
    return _described([_complete(folder, shards, shard) for shard in sorted(chosen, key=natural_key)], storage)


def from_cuts(files: list[File], storage: Storage) -> list[Fields]:
    """A file that is named as a Shar's cuts are gets the other files of its shard, which lie beside it."""
    folders: dict[str, dict[str, dict[str, str]]] = {}
    found: list[dict[str, str]] = []
    in_tars = _fields_in_tars(_first_record(files[0]))
    for file in files:
        folder, name = urls.parent(file.address), _NAME.fullmatch(urls.base_name(file.location))
        if name is None or name["field"] != CUTS or not (in_tars or _NUMBERED.fullmatch(name["shard"])):
            found.append({})
        elif _can_be_listed(folder):
            folders[folder] = folders.get(folder) or _shards_in(folder, storage)
            found.append(_complete(folder, folders[folder], name["shard"]))
        else:
            found.append({field: urls.join(folder, f"{field}{name['shard']}.tar") for field in in_tars})
    return [others | {CUTS: file} for others, file in zip(_described(found, storage), files, strict=True)]


def cuts_beside(tars: list[str], storage: Storage) -> list[File] | None:
    """The cuts of each tar, if these are the recordings of Shars."""
    suffixes: dict[str, str | None] = {}
    paths = []
    for tar in tars:
        if (name := _NAME.fullmatch(urls.base_name(tar))) is None:
            return None
        folder, stem = urls.parent(tar), f"{CUTS}{name['shard']}"
        if folder not in suffixes:
            found = (own for own in (".jsonl", ".jsonl.gz") if storage.exists(urls.join(folder, stem + own)))
            suffixes[folder] = next(found, None)
        paths.append(Exact(urls.join(folder, stem + (suffixes[folder] or ".jsonl.gz"))))
    return storage.find(paths, MANIFESTS) if any(suffixes.values()) else None


def _first_record(file: File) -> Record:
    with contextlib.suppress(ManifestError):  # Whoever reads the whole file says what is wrong with it.
        for _, record in records(file):
            return record
    return {}


def _fields_in_tars(cut: Record) -> list[str]:
    with contextlib.suppress(LookupError, TypeError):  # It is refused with its place when all cuts are read.
        fields = {RECORDING: cut.get(RECORDING), **(cut.get("custom") or {})}
        return [name for name, value in fields.items() if is_recording(value) and is_placeholder(value)]
    return []


def _can_be_listed(folder: str) -> bool:
    return not (urls.is_http(folder) or folder.startswith((AIS, urls.PIPE)))


def _shards_in(folder: str, storage: Storage) -> dict[str, dict[str, str]]:
    """The location of each field, for each part of a name that tells a shard, such as ".000007"."""
    names: list[str] = []
    if urls.is_local(folder):
        with contextlib.suppress(OSError, ValueError):  # It need not be a folder that can be read, or a path at all.
            names = os.listdir(folder)
    elif _can_be_listed(folder):
        with contextlib.suppress(TarredError):  # It need not be a folder, and whoever opens it says what is wrong.
            names = list(map(urls.base_name, storage.store.list(urls.join(folder, "*"))))
    shards = defaultdict[str, dict[str, str]](dict)
    for match in filter(None, map(_NAME.fullmatch, sorted(names))):  # A plain file precedes its compressed copy.
        shards[match["shard"]].setdefault(match["field"], urls.join(folder, match[0]))
    return dict(shards)


def _complete(folder: str, shards: dict[str, dict[str, str]], shard: str) -> dict[str, str]:
    """A shard's files. A numbered one must have the fields that the first has, and the first must have theirs."""
    first = next((own for own in shards if _NUMBERED.fullmatch(own)), shard) if _NUMBERED.fullmatch(shard) else shard
    if uneven := shards[first].keys() ^ shards[shard].keys():
        field = min(uneven)
        lacking, other = (shard, first) if field in shards[first] else (first, shard)
        name = urls.base_name(shards[other][field])
        raise ShardError(
            f"The Shar {urls.shown(folder)} has {name} but no {name.replace(other, lacking, 1)}. Restore that, or "
            'name the files to read, as in {"cuts": ..., "recording": ...}.'
        )
    return shards[shard]


def _described(shards: list[dict[str, str]], storage: Storage) -> list[Fields]:
    def describe(shard: dict[str, str]) -> Fields:
        return {field: storage.find(Exact(location), _FIELD_FILES)[0] for field, location in shard.items()}

    is_remote = any(urls.is_url(location) for shard in shards for location in shard.values())
    return in_threads(describe, shards, _REQUESTS) if is_remote else list(map(describe, shards))
