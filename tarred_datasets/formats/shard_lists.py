"""The shards of a dataset, from patterns, from WeNet's list, or from WebDataset's YAML of several sources."""

import os
import posixpath
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.formats import safe_yaml
from tarred_datasets.formats.text_files import read_text, stream_lines
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.compression import plain
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import SHARDS, TAR_SUFFIXES, Exact, Kind, Paths, with_compressed
from tarred_datasets.storage.urls import PIPE, base_name, is_local, is_url, join, parent, shown

_SUFFIXES = with_compressed(".yaml", ".yml")
_LISTS = Kind("list of shards", with_compressed(".list", ".lst", ".txt"), ShardError)
_TOP_KEYS = ("prefix", "datasets", "buckets")
_SOURCE_KEYS = ("name", "buckets", "shards", "choose", "perepoch", "resample")


class Pick(NamedTuple):
    """An epoch takes `taken` of the shards from `first` up to `stop`."""

    first: int
    stop: int
    taken: int
    replace: bool


class ShardList(NamedTuple):
    """Distinct shards. There are `picks` only if an epoch is not simply all of them."""

    shards: list[File]
    picks: list[Pick]


def row_picks(picks: Sequence[Pick], bounds: Any) -> list[tuple[int, int, float, bool]]:
    """The picks as (first row, end, the part of them that an epoch takes, replacement), given each shard's rows."""
    return [(int(bounds[p.first]), int(bounds[p.stop]), p.taken / (p.stop - p.first), p.replace) for p in picks]


def find_shards(paths: Paths | ShardList, storage: Storage) -> ShardList:
    if isinstance(paths, ShardList):
        return paths
    if isinstance(paths, list) and len(paths) == 1:
        paths = paths[0]
    path = os.path.expanduser(paths) if isinstance(paths, str | os.PathLike) else ""
    if not (path.lower().endswith(_SUFFIXES) and is_local(path)):
        return ShardList(list(dict.fromkeys(storage.find(_unlisted(paths, storage), SHARDS))), [])
    text = read_text(path, error=ConfigError)
    try:
        return _from_sources(safe_yaml.load(text), os.path.dirname(path), storage)
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a usable list of shards: {shown(error).rstrip('.')}.") from None


def _unlisted(paths: Paths, storage: Storage) -> Paths:
    """The same, with the shards that each of WeNet's lists names in its place."""
    if isinstance(paths, list | tuple):
        return [_unlisted(own, storage) for own in paths]
    text = os.path.expanduser(paths) if isinstance(paths, str | os.PathLike) else ""
    if not base_name(text).lower().endswith(_LISTS.suffixes) or text.startswith(PIPE) or os.path.isdir(text):
        return paths
    return [shard for file in storage.find(paths, _LISTS) for shard in _listed_in(file)]


def _listed_in(file: File) -> list[str]:
    """A line is one path or URL, and never a pattern or a command. A file that is itself a tar stands for itself."""
    with OpenFiles() as files:
        member = Member.whole(file, files)
        if b"ustar" in next(plain(member.pieces(), file.location), b"")[257:262]:
            return [Exact(file.address)]
        lines = ((number, line.strip()) for number, line in enumerate(stream_lines(member), 1))
        shards = [_listed_shard(file, number, line) for number, line in lines if line]
    if not shards:
        raise ShardError(f"{file.location} lists no shards. Write the path or URL of a tar on each line.")
    if len(set(shards)) < len(shards):
        warnings.warn(f"{file.location} lists a shard again, which is read once. Weigh data in a td.Mix.", stacklevel=2)
    return shards


def _listed_shard(file: File, number: int, line: str) -> str:
    if not base_name(line).lower().endswith(TAR_SUFFIXES) or line.startswith(PIPE):
        raise ShardError(
            f"{file.location}, line {number} is not the path or URL of a tar: {shown(line)!r:.100}. If it lists clips, "
            "make shards of them with `tarred pack`."
        )
    if is_url(line) or (file.origin is None and os.path.isfile(line)):
        return Exact(line)
    near = join(parent(file.address), line.removeprefix("./"))
    if line.startswith("/") or not (is_url(near) or os.path.isfile(near)):
        raise ShardError(
            f"{file.location}, line {number} lists {line!r}, which is not there. Correct it: a relative path is taken "
            "from the working folder, or else from the list's."
        )
    return Exact(near)


def _from_sources(top: Any, folder: str, storage: Storage) -> ShardList:
    _check(top, _TOP_KEYS, "datasets")
    shards: dict[File, None] = {}
    picks = []
    for number, source in enumerate(top["datasets"], 1):
        _check(source, _SOURCE_KEYS, "shards")
        name, buckets = source.get("name", f"source {number}"), _listed(source.get("buckets", top.get("buckets")))
        if len(buckets) > 1:
            raise ValueError(f"{name} has {len(buckets)} buckets; give it one")
        patterns = [(top.get("prefix") or "") + posixpath.join(*buckets, own) for own in _listed(source["shards"])]
        own = dict.fromkeys(storage.find([_beside(folder, pattern) for pattern in patterns], SHARDS))
        if repeated := own.keys() & shards.keys():
            raise ValueError(f"{name} names {repeated.pop().location} again; use resample to weigh a source")
        choose, resample = _count(source.get("choose", source.get("perepoch"))), _count(source.get("resample"))
        if (choose and resample) or choose > len(own):
            raise ValueError(f"{name} must have either resample, or a choose of at most its {len(own)} shards")
        picks.append(Pick(len(shards), len(shards) + len(own), resample or choose or len(own), bool(resample)))
        shards |= own
    return ShardList(list(shards), picks if any(p.replace or p.taken < p.stop - p.first for p in picks) else [])


def _check(mapping: Any, known: tuple[str, ...], needed: str) -> None:
    if isinstance(mapping, dict) and (unknown := [key for key in mapping if key not in known]):
        raise ValueError(f"{unknown[0]!r} is not a known key. {arguments.nearest(unknown[0], known)}")
    if not isinstance(mapping, dict) or not mapping.get(needed):
        raise ValueError(f"the key {needed!r} is missing")


def _listed(value: Any) -> list[str]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _count(value: Any) -> int:
    return 0 if value in (None, -1) else arguments.whole("choose or resample", value)


def _beside(folder: str, pattern: str) -> str:
    """A relative pattern is taken from the working folder if it starts with something there, else from the list's."""
    first = pattern.partition("/")[0]
    if not is_local(pattern) or pattern.startswith(("/", "~", "$")) or os.path.exists(first):
        return pattern
    return os.path.join(folder, pattern)
