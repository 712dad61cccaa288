"""Which clips go into which shard, in what order and under what names."""

import hashlib
import json
import os
import pickle
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from tarred_datasets.catalogs.nemo.fields import OwnKeys
from tarred_datasets.catalogs.nemo.labels import LABEL_KEYS
from tarred_datasets.errors import ConfigError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.output import json_lines
from tarred_datasets.packing.speech import cuts
from tarred_datasets.packing.speech.clip_table import ClipRange, ClipTable, restored
from tarred_datasets.packing.speech.clips import MAIN, Clip, ClipBytes
from tarred_datasets.packing.speech.conversion import Conversion
from tarred_datasets.packing.speech.names import Namer
from tarred_datasets.storage.files import File


@dataclass(frozen=True)
class Settings:
    """One of `num_shards`, `shard_clips` and `shard_bytes` is set."""

    num_shards: int | None
    shard_clips: int | None
    shard_bytes: int | None
    min_duration: float | None
    max_duration: float | None
    shuffle: bool
    shuffle_seed: int
    sort_in_shards: bool
    sort_by_duration: bool
    keep_files_together: bool
    conversion: Conversion
    dynamic_buckets_num: int
    shard_manifests: bool
    only_manifests: bool


class PlannedMember(NamedTuple):
    """A member to write. `uses` has the place, offset and duration of each of its lines."""

    name: str
    source: ClipBytes
    offset: float
    duration: float
    uses: list[tuple[str, float, float]]


def planned_members(entries: bytes, archives: Mapping[int, File]) -> Iterator[PlannedMember]:
    """The members that a shard's `entries` hold."""
    for name, source, offset, duration, uses in pickle.loads(entries):
        yield PlannedMember(name, restored(source, archives), offset, duration, uses)


class Shard(NamedTuple):
    """A planned shard. Its members and its manifest wait in the scratch database. Equal recipes give equal tars."""

    number: int
    members: int
    samples: int
    recipe: str
    archives: list[int]
    entries: range
    lines: range

    @property
    def name(self) -> str:
        return f"audio_{self.number}.tar"


def plan_shards(clips: ClipRange, settings: Settings, namer: Namer, first: int) -> list[Shard]:
    """Shards numbered from `first`. Only one shard's clips are in memory at a time."""
    order = clips.in_order(settings.shuffle_seed if settings.shuffle else None, settings.sort_by_duration)
    if settings.shard_bytes:
        runs = cuts.by_bytes(order, settings.shard_bytes, settings.conversion)
    elif settings.shard_clips:
        runs = cuts.by_clips(order, settings.shard_clips)
    elif clips.groups < (count := settings.num_shards or 1):
        unit = "file(s)" if settings.keep_files_together else "line(s)"
        raise ConfigError(f"{clips.groups} {unit} cannot fill {count} shard(s). Ask for fewer shards.")
    else:
        runs = cuts.evenly(order, count)
    shards = []
    for number, own in enumerate(runs, first):
        if settings.sort_in_shards:
            own.sort(key=lambda clip: clip.duration)
        shards.append(_shard(number, own, namer, settings, clips.table))
        own.clear()
    return shards


class _Members:
    """The members of one shard, in the order of their first use. A file, or a slice of it, is stored once."""

    def __init__(self, clips: Sequence[Clip], namer: Namer, sliced: bool) -> None:
        self.planned: dict[tuple[ClipBytes, str], PlannedMember] = {}
        self._namer, self._sliced = namer, sliced
        self._names: dict[tuple[ClipBytes, str], str] = {}
        for clip in clips:  # First, since these names are the samples' keys, whatever else a file is used as.
            self._name(clip, clip.written)

    def use(self, clip: Clip, role: str = "") -> str:
        """Return the name of the clip's member. That of a further clip starts with its `role`."""
        path = clip.written
        if role:
            path = f"{role}_{os.path.basename(path).removeprefix(f'{role}_')}"
        name = self._name(clip, path)
        new = PlannedMember(name, clip.source, clip.offset, clip.duration, [])
        self.planned.setdefault(self._key(clip), new).uses.append((clip.place, clip.offset, clip.duration))
        return name

    def _key(self, clip: Clip) -> tuple[ClipBytes, str]:
        return clip.source, f"_{clip.offset}_{clip.duration}".replace(".", "_") if self._sliced else ""

    def _name(self, clip: Clip, path: str) -> str:
        if (key := self._key(clip)) not in self._names:
            self._names[key] = self._namer.name(path, key[1])
        return self._names[key]


def _further_fields(clip: Clip, main: str, members: _Members, sliced: bool) -> Record:
    """The names of the further clips' members, under their keys."""
    fields: Record = {}
    for own, part in zip(clip.further, clip.parts()[1:], strict=True):
        name = members.use(part, "" if own.key == MAIN else own.role)
        if own.item is None:
            fields[own.key] = name
        else:
            fields.setdefault(own.key, [main] if own.key == MAIN else []).append(name)
        if sliced and part.offset and own.own_cut(clip.record):
            fields |= {OwnKeys.of(own.key).offset: 0.0, f"{own.role}_source_audio_offset": part.offset}
    return fields


def _shard(number: int, clips: Sequence[Clip], namer: Namer, settings: Settings, table: ClipTable) -> Shard:
    lines: list[Record] = []
    conversion = settings.conversion
    members, segments = _Members(clips, namer, conversion.sliced), Counter[str]()
    for clip in clips:
        record = clip.record | {"duration": clip.duration}
        if "offset" in record:
            record["offset"] = clip.offset
        if conversion.sliced:
            record["source_audio_offset"] = record.pop("offset", 0.0)
        name = member = members.use(clip)
        # NeMo's label classes find further segments only as -subN, and its text classes only under the same name.
        if segments[member] and record.keys() & LABEL_KEYS:
            name = f"-sub{segments[member]}".join(os.path.splitext(member))
        segments[member] += 1
        if clip.further:
            record |= _further_fields(clip, name, members, conversion.sliced)
        if settings.only_manifests:
            record["abs_audio_filepath"] = clip.source.file.location
        lines.append({MAIN: name, **record, "shard_id": number})
    entries = members.planned
    sources = [(entry.name, entry.offset, entry.duration, entry.source.identity) for entry in entries.values()]
    recipe = hashlib.sha256(json.dumps([sources, asdict(conversion)]).encode()).hexdigest()
    flat = [(name, table.flattened(source), at, seconds, own) for name, source, at, seconds, own in entries.values()]
    archives = list({source[0] for _, source, _, _, _ in flat if isinstance(source[0], int)})
    kept = table.scratch.put(pickle.dumps(flat)), table.scratch.put(json_lines(lines))
    return Shard(number, len(entries), len(lines), recipe, archives, *kept)
