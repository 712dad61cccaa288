"""The job of packing speech. Once it is finished, `tarred_datasets.yaml` says which contents gave which manifest."""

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

from tarred_datasets.catalogs.folders import manifest_name
from tarred_datasets.catalogs.nemo.parsing import store_catalog
from tarred_datasets.errors import ManifestError, ShardError
from tarred_datasets.formats import safe_yaml
from tarred_datasets.packing.claims import Claim
from tarred_datasets.packing.job import Job, receipt_of
from tarred_datasets.packing.speech import layout
from tarred_datasets.packing.speech.clip_table import ClipRange
from tarred_datasets.packing.speech.names import Namer, TakenStems
from tarred_datasets.packing.speech.sharding import Settings, Shard, plan_shards
from tarred_datasets.packing.speech.writer import ShardWriter
from tarred_datasets.storage.patterns import Exact
from tarred_datasets.storage.writing import Folder

FORMAT_VERSION = 1

_DIGESTED_AT_ONCE = 4096  # Stored digests depend on it.
_DATASET = re.compile(r"audio_\d+\.tar.*|tarred_audio_manifest.*|metadata.*\.(yaml|json)")


class SpeechJob(Job[Shard]):
    noun = "clips"
    shard_names = re.compile(r"audio_(\d+)\.tar")
    subfolders = ("sharded_manifests",)

    def __init__(
        self, folder: Folder, clips: ClipRange, settings: Settings, base: layout.Base | None, command: str
    ) -> None:
        self.clips, self.settings, self.base = clips, settings, base
        self._scratch = clips.table.scratch
        self._contents, self._newest, common = _overview(clips, settings)
        namer = Namer(common, base.stems if base else TakenStems(self._scratch), settings.conversion.extension)
        super().__init__(folder, plan_shards(clips, settings, namer, base.shards if base else 0), command)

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

    def unwritten(self) -> list[Shard]:
        return [] if self.settings.only_manifests else super().unwritten()

    def task(self, shard: Shard, claim: Claim) -> ShardWriter:
        entries = b"".join(self._scratch.pieces(shard.entries))
        archives = {number: self.clips.table.archives[number] for number in shard.archives}
        return ShardWriter(
            self.folder, shard.name, entries, archives, self.settings.conversion, receipt_of(shard), claim
        )

    def _in_the_way(self, names: list[str]) -> tuple[bool, bool]:
        is_taken = any(map(self._is_new_shard if self.base else _DATASET.fullmatch, names))
        return is_taken, self.manifest in names

    def _conclude(self, claim: Claim) -> None:
        folder = self.folder
        if self.settings.shard_manifests:
            for shard in self.shards:
                claim.confirm()
                with folder.create(f"sharded_manifests/manifest_{shard.number}.json") as file:
                    file.writelines(self._scratch.pieces(shard.lines))
        # Shards that are cut by size end in a remainder, which says nothing of the others.
        has_remainder = len(self.shards) > 1 and not self.settings.num_shards
        per_shard = min(shard.samples for shard in (self.shards[:-1] if has_remainder else self.shards))
        # The time of the newest input, not of this run, so that the same input gives the same bytes.
        seconds = self._newest / 1e9
        described = layout.metadata(self.settings, self.clips, len(self.shards), per_shard, seconds, self.base)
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

    @property
    def outcome(self) -> str:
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
        further = [own for clip in batch for own in clip.further]
        if further:
            digest.update(json.dumps([(own.key, own.written, own.source.identity) for own in further]).encode())
        sources = [clip.source for clip in batch] + [own.source for own in further]
        times = sorted([*times, *(source.file.version for source in sources if not source.staged)])[-1:]
        if folders := common | {os.path.dirname(clip.written) for clip in batch if clip.written.startswith("/")}:
            common = {os.path.commonpath(list(folders))}
    return digest.hexdigest()[:32], max(times, default=0), min(common, default="/")
