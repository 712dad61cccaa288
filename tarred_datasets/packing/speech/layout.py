"""The files of NeMo's tarred layout, other than the shards: their names, the metadata, and a dataset to append to."""

import datetime
import itertools
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import yaml

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.folders import latest_version, manifest_name
from tarred_datasets.catalogs.nemo.fields import file_id, number
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import safe_yaml
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.formats.text_files import read_text
from tarred_datasets.packing.output import json_lines
from tarred_datasets.packing.scratch import Scratch
from tarred_datasets.packing.speech.clip_table import ClipRange
from tarred_datasets.packing.speech.clips import MAIN
from tarred_datasets.packing.speech.names import TakenStems
from tarred_datasets.packing.speech.sharding import Settings
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import MANIFESTS, Exact, PathLike

OWN = "tarred_datasets.yaml"

_LINES_AT_ONCE = 4096


class Base(NamedTuple):
    """A dataset that is being appended to."""

    folder: str
    lines: list[range]  # In the scratch database.
    stems: TakenStems
    shards: int
    per_shard: int
    metadata: dict[str, Any]
    own: dict[str, Any]  # The settings that NeMo's metadata has no place for.

    @property
    def version(self) -> int:
        return int(self.metadata.get("version") or 0)


def metadata_name(version: int) -> str:
    return f"metadata_version_{version}.yaml" if version else "metadata.yaml"


def read_base(given: PathLike, metadata_path: PathLike | None, storage: Storage, scratch: Scratch) -> Base:
    """`given` is a packed folder, whose latest version is taken, or one of its manifests."""
    manifest = str(given)
    if not urls.base_name(manifest).lower().endswith(MANIFESTS.suffixes):
        manifest = urls.join(manifest, manifest_name(latest_version(manifest, storage) or 0))
    (file,) = storage.find(Exact(manifest), MANIFESTS)
    folder, stems = urls.parent(file.address), TakenStems(scratch)
    lines, count, last_shard = _old_lines(file, stems, scratch)
    suffix = urls.base_name(manifest).partition("_version_")[2].partition(".")[0]
    version = int(suffix) if suffix.isdecimal() else 0
    path = str(metadata_path or urls.join(folder, metadata_name(version)))
    stored = read_text(path, storage) if metadata_path or storage.exists(path) else None
    try:
        metadata: dict[str, Any] = {"version": version} if stored is None else dict(safe_yaml.load(stored))
        config = metadata["dataset_config"] = dict(metadata.get("dataset_config") or {})
        own = dict(safe_yaml.load(storage.read_small(urls.join(folder, OWN)) or "{}"))
        shards = max(last_shard + 1, int(config.get("num_shards") or 0))
        per_shard = int(metadata.get("num_samples_per_shard") or ceil_div(count, shards))
    except (TypeError, ValueError):
        raise ManifestError(f"{urls.shown(path)} is not a dataset's metadata. Check the path.") from None
    return Base(folder, lines, stems, shards, max(per_shard, 1), metadata, own)


def _old_lines(file: File, stems: TakenStems, scratch: Scratch) -> tuple[list[range], int, int]:
    """Keep a manifest's lines and take their names. Return where they are, their count and the last shard's number."""
    kept, numbers, count = [], set(), 0
    lines = (record for _, record in records(file))
    while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
        kept.append(scratch.put(json_lines(batch)))
        count += len(batch)
        for line in batch:
            shard = number(line.get("shard_id"))
            numbers.add(-1 if shard is None or math.isnan(shard) else int(shard))
            for name in _member_names(line):
                stems.take(file_id(name))
    if not count or -1 in numbers:
        raise ManifestError(f"{file.location} has lines without a shard_id. Append to a packed dataset's manifest.")
    return kept, count, max(numbers)


def _member_names(line: Record) -> Iterator[str]:
    """That of the main clip, and those that `pack` has given to further ones."""
    for key, value in line.items():
        for name in value if isinstance(value, list) else [value]:
            if key == MAIN:
                yield str(name)
            elif isinstance(name, str) and is_audio(name) and name.startswith(f"{key.removesuffix('_filepath')}_"):
                yield name


def metadata(
    settings: Settings, clips: ClipRange | None, shards: int, per_shard: int, time: float, base: Base | None = None
) -> bytes:
    """What NeMo's converter writes. NeMo refuses keys here that it does not know."""
    bins = _bins(clips, settings.dynamic_buckets_num) if clips else []
    old = dict(base.metadata) if base else {}
    config = {
        "num_shards": shards + (base.shards if base else 0),
        "shuffle": settings.shuffle,
        "max_duration": settings.max_duration,
        "min_duration": settings.min_duration,
        "shuffle_seed": settings.shuffle_seed if settings.shuffle else None,
        "sort_in_shards": settings.sort_in_shards or settings.sort_by_duration,
        "slice_with_offset": settings.conversion.sliced,
        "shard_manifests": settings.shard_manifests,
        "keep_files_together": settings.keep_files_together,
        "force_codec": settings.conversion.codec,
        "use_lhotse": bool(bins),
        "use_bucketing": bool(bins),
        "num_buckets": len(bins) + 1 if bins else None,
        "bucket_duration_bins": bins or None,
    }
    content = {
        "created_datetime": datetime.datetime.fromtimestamp(time, datetime.UTC).strftime("%m-%d-%Y %H-%M-%S"),
        "version": base.version + 1 if base else 0,
        "num_samples_per_shard": base.per_shard if base else per_shard,
        "is_concatenated_manifest": base is not None,
        "dataset_config": config,
        "history": [*(old.pop("history", None) or []), old] if base else [],
    }
    return yaml.safe_dump(content, sort_keys=False).encode()


def _bins(clips: ClipRange, buckets: int) -> list[float]:
    """Borders between buckets of equal total duration."""
    if buckets < 2:
        return []
    (total,) = deque(itertools.accumulate(clips.durations(ascending=True)), maxlen=1)
    borders: list[float] = []
    reached = 0.0
    for duration in clips.durations(ascending=True):
        reached += duration
        while len(borders) + 1 < buckets and reached >= total * (len(borders) + 1) / buckets:
            borders.append(duration)
    return [float(border) for border in np.unique(np.round(borders, 3)) if border > 0]
