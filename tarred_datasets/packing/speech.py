"""Loose audio and its manifest to NeMo's tarred layout."""

import datetime
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError
from tarred_datasets.manifest.labels import LABEL_KEYS
from tarred_datasets.manifest.lines import Record
from tarred_datasets.packing.inputs import Clip, read_manifests
from tarred_datasets.packing.names import Namer
from tarred_datasets.packing.output import new_folder, write_lines, write_tar
from tarred_datasets.shards.files import OpenFiles
from tarred_datasets.shards.member import Member
from tarred_datasets.shards.patterns import PathLike, Paths
from tarred_datasets.shards.progress import progress_bar
from tarred_datasets.shards.writing import whole_file

FORMAT_VERSION = 1

_MANIFEST = "tarred_audio_manifest.json"


@dataclass(frozen=True)
class Packed:
    """What was written. `shards` and `manifest` are a dataset's first two arguments."""

    shards: list[str]
    manifest: str
    samples: int
    hours: float
    filtered: dict[str, int]


def pack(
    manifest: Paths,
    out: PathLike,
    num_shards: int,
    *,
    min_duration: float | None = None,
    max_duration: float | None = None,
    shuffle: bool = False,
    shuffle_seed: int = 0,
    progress: bool = True,
) -> Packed:
    """Pack the clips of `manifest` into `num_shards` tars in the folder `out`.

    Every line that passes the filters is kept, so shards may differ by one line. As in NeMo's converter,
    `max_duration` itself is filtered out.
    """
    num_shards, folder = arguments.whole("num_shards", num_shards, 1), new_folder(out, _MANIFEST)
    counts = Counter[str]()
    clips = _filter(read_manifests(manifest, counts), min_duration, max_duration, counts)
    filtered = dict(counts)
    if len(clips) < num_shards:
        raise ConfigError(
            f"{len(clips)} line(s) of {manifest} cannot fill {num_shards} shard(s) (left out: {filtered})."
        )
    if shuffle:
        random.Random(shuffle_seed).shuffle(clips)  # The order that NeMo's converter gives for this seed.

    namer, lines, shards = Namer(clip.written for clip in clips), [], []
    size, larger = divmod(len(clips), num_shards)
    with progress_bar("Packing", len(clips), progress) as advance, OpenFiles() as files:
        for number in range(num_shards):
            start = number * size + min(number, larger)
            own: list[Record] = []
            members = _members(clips[start : start + size + (number < larger)], number, namer, own, files, advance)
            shards.append(folder / f"audio_{number}.tar")
            write_tar(shards[-1], members)
            write_lines(folder / "sharded_manifests" / f"manifest_{number}.json", own)
            lines += own

    config = {"num_shards": num_shards, "shuffle": shuffle, "max_duration": max_duration, "min_duration": min_duration}
    _write_metadata(folder, config | {"shuffle_seed": shuffle_seed if shuffle else None}, size)
    write_lines(folder / _MANIFEST, lines)  # Last, so that it marks a finished dataset.
    hours = sum(clip.duration for clip in clips) / 3600
    return Packed(list(map(str, shards)), str(folder / _MANIFEST), len(clips), hours, filtered)


def _filter(clips: list[Clip], least: float | None, limit: float | None, filtered: Counter[str]) -> list[Clip]:
    kept = []
    for clip in clips:
        if least is not None and clip.duration < least:
            filtered["min_duration"] += 1
        elif limit is not None and clip.duration >= limit:
            filtered["max_duration"] += 1
        else:
            kept.append(clip)
    return kept


def _members(
    clips: Sequence[Clip],
    shard: int,
    namer: Namer,
    lines: list[Record],
    files: OpenFiles,
    advance: Callable[[int], None],
) -> Iterator[tuple[str, Member]]:
    """Yield each file once, and add each clip's line to `lines`."""
    names: dict[str, str] = {}
    uses = Counter[str]()
    for clip in clips:
        if clip.source not in names:
            names[clip.source] = namer.name(clip.written)
            yield names[clip.source], Member.of_file(clip.source, files)
            files.confirm()
        name = names[clip.source]
        # NeMo's label classes find further segments only as -subN, and its text classes only under the same name.
        if uses[name] and clip.record.keys() & LABEL_KEYS:
            name = f"-sub{uses[name]}".join(os.path.splitext(name))
        uses[names[clip.source]] += 1
        lines.append({"audio_filepath": name, **clip.record, "shard_id": shard})
        advance(1)


def _write_metadata(folder: Path, config: dict[str, Any], per_shard: int) -> None:
    unused = {"sort_in_shards": False, "slice_with_offset": False, "keep_files_together": False, "force_codec": None}
    lhotse = {"use_lhotse": False, "use_bucketing": False, "num_buckets": None, "bucket_duration_bins": None}
    metadata = {
        "created_datetime": datetime.datetime.now().strftime("%m-%d-%Y %H-%M-%S"),
        "version": 0,
        "num_samples_per_shard": per_shard,
        "is_concatenated_manifest": False,
        "dataset_config": config | {"shard_manifests": True} | unused | lhotse,
        "history": [],
    }
    # Our own version stands apart, because NeMo refuses keys in metadata.yaml that it does not know.
    for name, content in (("metadata.yaml", metadata), ("tarred_datasets.yaml", {"format": FORMAT_VERSION})):
        with whole_file(folder / name) as file:
            file.write(yaml.safe_dump(content, sort_keys=False).encode())
