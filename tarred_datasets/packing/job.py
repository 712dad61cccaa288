"""Writing one planned dataset, so that a killed run carries on, parts can share it, and no other is overwritten.

While it is unfinished, `.tarred_pack/` holds the command that owns the folder and a receipt for each finished shard.
The manifest is written last. `tarred_datasets.yaml` then says which contents gave which manifest.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
import warnings
from dataclasses import asdict
from functools import cached_property
from typing import Any

import yaml

from tarred_datasets.catalogs.folders import WORK, manifest_name
from tarred_datasets.catalogs.nemo.parsing import store_catalog
from tarred_datasets.errors import ConfigError, ManifestError, ShardError
from tarred_datasets.formats import safe_yaml, stored_index
from tarred_datasets.packing import layout
from tarred_datasets.packing.claims import Claim
from tarred_datasets.packing.clip_table import ClipRange
from tarred_datasets.packing.names import Namer, TakenStems
from tarred_datasets.packing.shard_writer import ShardWriter
from tarred_datasets.packing.sharding import Settings, Shard, plan_shards
from tarred_datasets.storage.patterns import Exact
from tarred_datasets.storage.writing import Folder

FORMAT_VERSION = 1

_DIGESTED_AT_ONCE = 4096  # Stored digests depend on it.
_SHARD = re.compile(r"audio_(\d+)\.tar")
_DATASET = re.compile(r"audio_\d+\.tar.*|tarred_audio_manifest.*|metadata.*\.(yaml|json)")


class Job:
    """`command` tells runs that may carry on each other's work from others."""

    def __init__(
        self, folder: Folder, clips: ClipRange, settings: Settings, base: layout.Base | None, command: str
    ) -> None:
        self.folder, self.clips, self.settings, self.base, self.command = folder, clips, settings, base, command
        self._scratch = clips.table.scratch
        self._contents, self._newest, common = _overview(clips, settings)
        namer = Namer(common, base.stems if base else TakenStems(self._scratch), settings.conversion.extension)
        self.shards = plan_shards(clips, settings, namer, base.shards if base else 0)

    @cached_property
    def manifest(self) -> str:
        """Its name. Contents that were packed here before keep the manifest that they gave."""
        return self._finished_as() or self.new_manifest

    @property
    def new_manifest(self) -> str:
        return manifest_name(self._version)

    @property
    def is_finished(self) -> bool:
        return self._finished_as() is not None

    def begin(self) -> None:
        self.check_free()
        self.folder.write(f"{WORK}/command", self.command.encode())

    def check_free(self) -> None:
        """Raise unless the folder is free, or holds an unfinished run of this command."""
        names = self.folder.names()  # Before the owner is read: another part writes that first.
        owner = self.folder.read(f"{WORK}/command")
        if self.base:
            names = [name for name in names if name == self.manifest or self._is_new_shard(name)]
        taken = [name for name in names if _DATASET.fullmatch(name)]
        if self.manifest in names or (taken and owner != self.command.encode()):
            if self.is_finished:
                return
            what = "a dataset" if self.manifest in names or owner is None else "an unfinished run of another command"
            raise ConfigError(f"{self.folder} already holds {what}. Choose another folder, or remove it first.")

    def unwritten(self) -> list[Shard]:
        if self.settings.only_manifests:
            return []
        present, receipts = set(self.folder.names()), set(self.folder.names(WORK))
        return [shard for shard in self.shards if shard.name not in present or _receipt(shard) not in receipts]

    def task(self, shard: Shard, claim: Claim) -> ShardWriter:
        entries = b"".join(self._scratch.pieces(shard.entries))
        archives = {number: self.clips.table.archives[number] for number in shard.archives}
        return ShardWriter(self.folder, shard.name, entries, archives, self.settings.conversion, _receipt(shard), claim)

    def finish(self, claim: Claim) -> None:
        claim.confirm()
        folder, own = self.folder, {shard.name for shard in self.shards}
        for name in filter(self._is_new_shard, set(folder.names()) - own):  # From a run on a longer input.
            folder.remove(name)
            folder.remove(stored_index.name_of(name))
        if self.settings.shard_manifests:
            for shard in self.shards:
                claim.confirm()
                with folder.create(f"sharded_manifests/manifest_{shard.number}.json") as file:
                    file.writelines(self._scratch.pieces(shard.lines))
        # Shards that are cut by size end in a remainder, which says nothing of the others.
        has_remainder = len(self.shards) > 1 and not self.settings.num_shards
        per_shard = min(shard.samples for shard in (self.shards[:-1] if has_remainder else self.shards))
        # The time of the newest input, not of this run, so that the same input gives the same bytes.
        described = layout.metadata(self.settings, self.clips, len(own), per_shard, self._newest / 1e9, self.base)
        claim.confirm()
        folder.write(layout.metadata_name(self._version), described)
        # A run that was taken over may have noted this manifest as its own, and would count as finished.
        packed = {contents: name for contents, name in self._packed().items() if name != self.manifest}
        packed[self._contents] = self.manifest
        audio = {"sample_rate": self.settings.conversion.sample_rate, "mono": self.settings.conversion.mono}
        claim.confirm()
        folder.write(layout.OWN, yaml.safe_dump({"format": FORMAT_VERSION, "packed": packed} | audio).encode())
        with folder.create(self.manifest) as file:
            for lines in [*(self.base.lines if self.base else ()), *(shard.lines for shard in self.shards)]:
                file.writelines(self._scratch.pieces(lines))
            claim.confirm()

    def store_catalogs(self) -> None:
        """For either form of the manifest. The dataset is whole without them."""
        names = [[self.manifest]]
        if self.settings.shard_manifests and not self.base:
            names.append([f"sharded_manifests/manifest_{shard.number}.json" for shard in self.shards])
        try:
            for own in names:
                store_catalog([Exact(self.folder / name) for name in own], self.folder.storage)
        except (ManifestError, ShardError) as error:
            warnings.warn(
                f"{self.folder} is packed, but has no stored catalog: {error} Run `tarred index`.", stacklevel=1
            )

    def tidy(self) -> None:
        self.folder.remove_all_partials("sharded_manifests", os.path.dirname(stored_index.name_of(self.shards[0].name)))
        for name in self.folder.names(WORK):
            self.folder.remove(f"{WORK}/{name}")
        with contextlib.suppress(OSError):
            os.rmdir(self.folder / WORK)

    @property
    def outcome(self) -> str:
        """Runs that agree on this write the same files."""
        return f"{self._contents} as {self.new_manifest}"

    @property
    def _version(self) -> int:
        return self.base.version + 1 if self.base else 0

    def _packed(self) -> dict[str, Any]:
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            return dict(safe_yaml.load(self.folder.read(layout.OWN) or b"{}").get("packed", {}))
        return {}

    def _finished_as(self) -> str | None:
        name = self._packed().get(self._contents)
        own = self.shards if name == self.new_manifest and not self.settings.only_manifests else ()
        return name if {name, *(shard.name for shard in own)} <= set(self.folder.names()) else None

    def _is_new_shard(self, name: str) -> bool:
        return (match := _SHARD.fullmatch(name)) is not None and int(match[1]) >= self.shards[0].number


def _receipt(shard: Shard) -> str:
    return f"{shard.number}-{shard.recipe[:32]}"


def _overview(clips: ClipRange, settings: Settings) -> tuple[str, int, str]:
    """A digest of the clips and settings, the newest input's time, and the folder that absolute paths share.

    The digest does not depend on what the clips are appended to.
    """
    digest = hashlib.sha256(json.dumps(asdict(settings)).encode())
    times: list[int] = []
    common: set[str] = set()
    remaining = iter(clips)
    while batch := list(itertools.islice(remaining, _DIGESTED_AT_ONCE)):
        digest.update(json.dumps([(c.written, c.source.identity, c.duration, c.record) for c in batch]).encode())
        times = sorted([*times, *(clip.source.file.version for clip in batch if not clip.source.staged)])[-1:]
        if folders := common | {os.path.dirname(clip.written) for clip in batch if clip.written.startswith("/")}:
            common = {os.path.commonpath(list(folders))}
    return digest.hexdigest()[:32], max(times, default=0), min(common, default="/")
