"""Everything that is wrong with a dataset, in one list."""

import array
import glob
import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from tarred_datasets.catalogs.folders import WORK, Located
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS, first_of, is_set, number_in
from tarred_datasets.catalogs.nemo.layout import AMBIGUOUS, NOT_GIVEN, Layout
from tarred_datasets.catalogs.nemo.manifest import AudioManifest, combine
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.packing.executor import Executor
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import MANIFESTS
from tarred_datasets.tools.checks import Checked, Finding, Listed, ShardCheck

_MIXED_KINDS = ("mixed_rate", "mixed_channels")


class _UsableLines(AudioManifest):
    """The lines that can be used, with only what says where their audio is. The others become findings."""

    def __init__(self, files: list[File], labels: Collection[str] | None, findings: list[Finding]) -> None:
        self.numbers_in_file = array.array("q")
        tables = [columns.from_stream(self._read(file, labels, findings)) for file in files]
        if not any(tables):
            findings.append(Finding("bad_line", f"{files[0].location} has no usable line."))
        super().__init__(Stored(combine([table if len(table) else pa.table({}) for table in tables])), files, None)

    def place(self, line: int) -> str:
        return "{}, line {}".format(*self.origin(line))

    def origin(self, line: int) -> tuple[str, int]:
        """The line's file, and its number there."""
        return self.files[self.file_of(line)].location, self.numbers_in_file[line]

    def records(self) -> Iterator[Record]:
        for file, start, stop in zip(self.files, self.bounds, self.bounds[1:], strict=False):
            usable = set(self.numbers_in_file[start:stop])
            yield from (record for line, record in records(file, faults=[]) if line in usable)

    def _read(self, file: File, labels: Collection[str] | None, findings: list[Finding]) -> Iterator[Record]:
        malformed: list[str] = []
        for line, record in records(file, faults=malformed):
            try:
                usable = _usable(record)
            except ManifestError as error:
                findings.append(Finding("bad_line", f"{file.location}, line {line}: {error}"))
                continue
            if labels is not None and not usable["_skipme"] and (outside := _outside(record, labels)):
                message = f"Its text has characters that are not labels: {', '.join(map(repr, outside))}."
                findings.append(Finding("characters", message, len(self.numbers_in_file)))
            self.numbers_in_file.append(line)
            yield usable
        findings += [Finding("bad_line", fault) for fault in malformed]


@dataclass
class Verdict:
    findings: list[Finding]
    checked: list[Checked]
    manifest: _UsableLines | None
    shard_of_line: Any

    def to_json(self) -> dict[str, Any]:
        return {
            "shards": len(self.checked),
            "shards_with_checksums": sum(own.has_checksums for own in self.checked),
            "members": sum(own.members for own in self.checked),
            "lines": None if self.manifest is None else len(self.manifest),
            "counts": dict(Counter(finding.kind for finding in self.findings)),
            "findings": [self._described(finding) for finding in self.findings],
        }

    def good_lines(self) -> Iterator[Record]:
        """The lines without a finding, other than a rate or channel count, which loading evens out."""
        bad = {finding.line for finding in self.findings if finding.kind not in _MIXED_KINDS}
        for line, record in enumerate(self.manifest.records() if self.manifest is not None else ()):
            if line not in bad and not is_set(record.get("_skipme")):
                yield record | ({"_salvaged": True} if self.checked[self.shard_of_line[line]].damaged else {})

    def _described(self, finding: Finding) -> dict[str, Any]:
        kind, message, line, shard, member = finding
        file, number = None, None
        if self.manifest is not None and line >= 0:
            file, number = self.manifest.origin(line)
            message = f"{self.manifest.place(line)}: {message}"
        return {"kind": kind, "message": message, "manifest": file, "line": number, "shard": shard, "member": member}


def verify(
    located: Located, labels: Collection[str] | None, quick: bool, by_content: bool, tolerance: float, workers: Executor
) -> Verdict:
    shards, storage = located.shards.shards, located.storage
    findings: list[Finding] = []
    manifest, shard_of_line = None, None
    listed: list[list[Listed] | None] = [None] * len(shards)
    if located.manifests is not None:
        manifest = _UsableLines(storage.find(located.manifests, MANIFESTS), labels, findings)
        listed = [[] for _ in shards]
    if manifest is not None and len(manifest):
        layout = Layout(manifest, shards, storage)
        field = manifest.field
        shard_of_line = layout.shard
        for line, shard in enumerate(layout.shard.tolist()):
            own = Listed(line, *(field[key](line) for key in ("audio_filepath", "offset", "duration", "_skipme")))
            if shard >= 0:
                listed[shard].append(own)
            elif shard == AMBIGUOUS and not own.skipped:
                findings.append(Finding("ambiguous", layout.ambiguity(line), line))
            elif not own.skipped:
                where = (
                    f"shard {field['shard_id'](line):g} is not among the tars"
                    if shard == NOT_GIVEN
                    else "no tar holds it"
                )
                findings.append(Finding("missing_member", f"It lists {own.path!r}, but {where}.", line))
    checks = [ShardCheck(*pair, storage, quick, by_content, tolerance) for pair in zip(shards, listed, strict=True)]
    checked = workers.map("Verifying", ShardCheck.run, checks, [1] * len(checks))
    findings += [finding for own in checked for finding in own.findings]
    findings += _incomplete(located, manifest)
    findings += [*_duplicates(shards, checked, manifest, by_content), *_mixed(shards, checked)]
    return Verdict(findings, checked, manifest, shard_of_line)


def _incomplete(located: Located, manifest: _UsableLines | None) -> Iterator[Finding]:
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


def _usable(record: Record) -> Record:
    path = first_of(record, PATH_KEYS)
    if not isinstance(path, str | int):
        raise ManifestError("it has no 'audio_filepath'. Add the clip's path as text.")
    if not record.keys() & DURATION_KEYS:
        raise ManifestError("it has no 'duration'. Add it in seconds, or as null if unknown.")
    numbers = {keys[0]: number_in(record, keys) for keys in (DURATION_KEYS, ["offset"], ["shard_id"])}
    return {"audio_filepath": str(path), "_skipme": is_set(record.get("_skipme"))} | numbers


def _outside(record: Record, labels: Collection[str]) -> list[str]:
    text = first_of(record, ("text", "normalized_text")) or ""
    spans = (
        [span.get("str", "") if isinstance(span, dict) else span for span in text] if isinstance(text, list) else [text]
    )
    words = [word for span in spans for word in str(span).split(" ")]
    used = {character for word in words if word not in labels for character in word}
    return sorted((used | {" "} if len(words) > len(spans) else used).difference(labels))


def _duplicates(
    shards: list[File], checked: list[Checked], manifest: AudioManifest | None, by_content: bool
) -> Iterator[Finding]:
    first: dict[str, str | int] = {}
    for shard, own in zip(shards, checked, strict=True):
        # Datasets in different folders may well use the same names, and so may shards without a manifest.
        if by_content:
            scope = ""
        elif manifest is None:
            scope = shard.location
        else:
            scope = shard.location.rpartition("/")[0]
        for line, name, _, identity in own.clips:
            if (key := json.dumps([scope, identity])) not in first:
                first[key] = line if line >= 0 else f"{name!r} in {shard.location}"
            elif manifest is not None or by_content:
                earlier = manifest.place(first[key]) if manifest is not None else first[key]  # type: ignore[arg-type]
                message = f"{name!r} in {shard.location} repeats the clip of {earlier}."
                yield Finding("duplicate", message, line, shard.location, name)


def _mixed(shards: list[File], checked: list[Checked]) -> Iterator[Finding]:
    for kind, at, unit in (("mixed_rate", 0, "Hz"), ("mixed_channels", 1, "channel(s)")):
        counts = Counter(probe[at] for own in checked for _, _, probe, _ in own.clips if probe)
        usual = max(counts, key=lambda value: (counts[value], -value), default=math.nan)
        for shard, own in zip(shards, checked, strict=True):
            for line, name, probe, _ in own.clips:
                if probe and probe[at] != usual:
                    message = f"{name!r} in {shard.location} has {probe[at]} {unit}, where most clips have {usual}."
                    yield Finding(kind, message, line, shard.location, name)
