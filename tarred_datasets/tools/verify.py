"""Everything that is wrong with a dataset, in one list."""

import glob
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tarred_datasets.catalogs.folders import WORK, Located
from tarred_datasets.catalogs.nemo.fields import is_set
from tarred_datasets.catalogs.sidecars import SidecarManifest
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.errors import ConfigError, ManifestError, ShardError, TarredError
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.scratch import Scratch
from tarred_datasets.storage.patterns import MANIFESTS
from tarred_datasets.tools.checks import ShardCheck
from tarred_datasets.tools.clip_checks import Checked, ClipCheck, Listed
from tarred_datasets.tools.comparisons import SeenClips
from tarred_datasets.tools.fields import BARE_CLIPS, has_targets, untranscribed_note
from tarred_datasets.tools.findings import Finding, FindingTable, Heading, LinePlaces
from tarred_datasets.tools.usable_lines import UsableLines


@dataclass
class Verdict:
    """It can be read for as long as its scratch database is open."""

    findings: FindingTable
    manifest: LinePlaces | None
    shards: int
    shards_with_checksums: int = 0
    members: int = 0
    damaged_shards: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # What is no fault, but may be a surprise.

    def totals(self) -> dict[str, Any]:
        return {
            "shards": self.shards,
            "shards_with_checksums": self.shards_with_checksums,
            "members": self.members,
            "lines": None if self.manifest is None else len(self.manifest),
            "counts": dict(self.findings.counts()),
            "notes": self.notes,
        }

    def described(self) -> Iterator[dict[str, Any]]:
        """Each finding as JSON."""
        for kind, message, line, shard, member in self.findings:
            file, number = None, None
            if self.manifest is not None and line >= 0:
                file, number = self.manifest.origin(line)
                message = f"{self.manifest.place(line)}: {message}"
            yield {"kind": kind, "message": message, "manifest": file, "line": number, "shard": shard, "member": member}

    def good_lines(self) -> Iterator[Record]:
        assert isinstance(self.manifest, UsableLines)
        bad_lines = self.findings.bad_lines()
        next_bad = next(bad_lines, None)
        for line, (shard, record) in enumerate(self.manifest.records()):
            if line == next_bad:
                next_bad = next(bad_lines, None)
            elif not is_set(record.get("_skipme")):
                yield record | ({"_salvaged": True} if shard in self.damaged_shards else {})


def verify(
    located: Located,
    labels: Collection[str] | None,
    quick: bool,
    by_content: bool,
    tolerance: float,
    workers: Executor,
    scratch: Scratch,
) -> Verdict:
    shards, storage = located.shards.shards, located.storage
    findings, manifest = FindingTable(scratch), None
    listed: Iterable[list[Listed] | None] = [None] * len(shards)
    if located.manifests is not None:
        manifest = UsableLines(storage.find(located.manifests, MANIFESTS), labels, findings, scratch)
        manifest.assign(shards, storage)
        listed = manifest.by_shard(len(shards))
    verdict, clips = Verdict(findings, manifest, len(shards)), SeenClips(shards, manifest, by_content, scratch)
    with_clips: set[int] = set()

    def note(shard: int, checked: Checked) -> None:
        findings.add(checked.findings, Heading.SHARDS, shard)
        clips.add(shard, checked)
        with_clips.update([shard] if checked.clips else [])
        verdict.members += checked.members
        verdict.shards_with_checksums += checked.has_checksums
        if checked.damaged:
            verdict.damaged_shards.add(shard)

    checks = (
        ShardCheck(shard, lines, storage, ClipCheck(shard.location, quick, by_content, tolerance))
        for shard, lines in zip(shards, listed, strict=True)
    )
    workers.run("Verifying", ShardCheck.run, checks, [1] * len(shards), note)
    findings.add(_incomplete(located, manifest), Heading.FOLDER)
    if located.metadata is not None:
        findings.add(_foreign(located, Metadata(located.metadata, storage)), Heading.FOLDER)
    clips.compare(findings)
    if manifest is not None and len(manifest) and not manifest.has_targets:
        verdict.notes.append(untranscribed_note(manifest.keys))
    elif manifest is None and with_clips:
        verdict.notes += _about_sidecars(located, sorted(with_clips))
    return verdict


def _about_sidecars(located: Located, shards: list[int]) -> list[str]:
    """A note, if nothing beside the clips of these shards gives a transcript or a label."""
    keys: dict[str, None] = {}
    try:
        if not located.has_transcripts():
            return [BARE_CLIPS]
        for shard in shards:
            lines = SidecarManifest([located.shards.shards[shard]], located.storage, strict=True, as_samples=True)
            if has_targets(lines):
                return []
            keys |= lines.names
    except TarredError:  # Such faults are among the findings, and leave the question open.
        return []
    return [untranscribed_note(keys)]


def _foreign(located: Located, metadata: Metadata) -> Iterator[Finding]:
    """The files of packed text that its metadata does not describe."""
    for shard in located.shards.shards if metadata.kind else ():
        try:
            metadata.confirm_tar(index_of(shard, located.storage))
        except ConfigError as error:
            yield Finding("foreign", str(error))
        except ShardError:
            continue  # Its own check has reported that.
    try:
        if metadata.version == 2 and "stated_rows" in metadata.content:
            metadata.stated_table()
    except ManifestError as error:
        yield Finding("foreign", str(error))


def _incomplete(located: Located, manifest: UsableLines | None) -> Iterator[Finding]:
    """What a whole folder lacks."""
    if not os.path.isdir(folder := str(located.paths)):
        return
    if os.path.exists(os.path.join(folder, WORK)):
        yield Finding("incomplete", f"{folder} is not packed to its end. Run the command, or its other parts, again.")
    listed = Metadata(located.metadata, located.storage).content.get("tar_files") if located.metadata else None
    for name in (os.path.basename(str(path)) for path in (listed if isinstance(listed, list) else ())):
        if not os.path.exists(os.path.join(folder, name)):
            yield Finding("incomplete", f"{located.metadata} lists {name!r}, which is not there. Restore it.")
    sharded = os.path.join(folder, "sharded_manifests")
    if (
        manifest is not None
        and glob.glob("*.json", root_dir=sharded)
        and os.path.dirname(manifest.files[0].location) == os.path.abspath(folder)
    ):
        faults: list[str] = []
        count = sum(1 for file in located.storage.find(sharded, MANIFESTS) for _ in records(file, faults=faults))
        yield from (Finding("bad_line", fault) for fault in faults)
        if count < len(manifest):
            yield Finding("incomplete", f"{sharded} has {count} of the {len(manifest)} lines. Pack the data again.")
