"""Everything that is wrong with Lhotse's cuts or Parquet, found by reading each row as a dataset does."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from tarred_datasets.catalogs.lhotse.catalog import Cuts
from tarred_datasets.catalogs.lhotse.manifest import FAULT
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, TRACKS
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedRows
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.parquet.catalog import ParquetClips
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import NothingLeft, ShardError
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.scratch import Scratch
from tarred_datasets.packing.walking import pages_of
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, Span
from tarred_datasets.tools.clip_checks import Checked, ClipCheck, Listed
from tarred_datasets.tools.comparisons import SeenClips
from tarred_datasets.tools.fields import further_part, has_targets, untranscribed_note
from tarred_datasets.tools.findings import Finding, FindingTable, Heading
from tarred_datasets.tools.in_place import InPlace
from tarred_datasets.tools.usable_lines import outside_labels
from tarred_datasets.tools.verify import Verdict

_BLOCK_ROWS = 2000  # Cuts over files are one shard, which the workers share in such parts.


@dataclass
class CatalogLines:
    manifest: PagedManifest

    def __len__(self) -> int:
        return len(self.manifest)

    def place(self, line: int) -> str:
        return self.manifest.place(line)

    def origin(self, line: int) -> tuple[str, int]:
        """The file, and the number of the line or row there."""
        file, _, number = self.place(line).rpartition(", ")
        return file, int(number.split()[-1])


@dataclass
class BlockCheck:
    """The members of some rows, each with its lines."""

    members: dict[Span, list[Listed]]
    clips: ClipCheck

    def run(self) -> Checked:
        result = Checked(members=len(self.members), has_checksums=any(span.crc is not None for span in self.members))
        with OpenFiles() as files:
            for span, lines in self.members.items():
                member = Member(files, span.file, span.name, span.start, span.size)
                try:
                    member.verify(span.crc)
                    result.findings += self.clips.check(member, lines, result)
                except ShardError as error:
                    kind = "checksum" if isinstance(error, ChecksumMismatch) else "missing_member"
                    result.findings += [self.clips.finding(kind, str(error), own.line, span.name) for own in lines]
                files.confirm()
        return result


def verify_in_place(
    found: InPlace,
    labels: Collection[str] | None,
    quick: bool,
    by_content: bool,
    tolerance: float,
    workers: Executor,
    scratch: Scratch,
) -> Verdict:
    manifest, findings = found.catalog.manifest, FindingTable(scratch)
    shards = [shard or manifest.files[0] for shard in found.catalog.shards()]
    lines = CatalogLines(manifest)
    verdict = Verdict(findings, lines, sum(bool(found.catalog.pages_of(shard)) for shard in range(len(shards))))
    findings.add(_refused(manifest, "unsupported" if isinstance(found.catalog, Cuts) else "undecodable"), Heading.LINES)
    findings.add(_damaged(found), Heading.SHARDS)
    try:
        rows = found.rows()
    except NothingLeft as error:
        findings.add([Finding("bad_line", str(error))], Heading.LINES)
        return verdict
    seen, gathering = SeenClips(shards, lines, by_content, scratch), _Gathering(rows, labels, findings)
    blocks = [own[at : at + _BLOCK_ROWS] for _, own in pages_of(rows) for at in range(0, len(own), _BLOCK_ROWS)]
    shard_of, with_checksums = [rows.locate(block[0])[0] for block in blocks], set[int]()

    def note(at: int, checked: Checked) -> None:
        findings.add(checked.findings, Heading.SHARDS, shard_of[at], at)
        seen.add(shard_of[at], checked)
        verdict.members += checked.members
        with_checksums.update([shard_of[at]] if checked.has_checksums else [])

    def check(block: range, shard: int) -> BlockCheck:
        clips = ClipCheck(shards[shard].location, quick, by_content, tolerance, by_place=True)
        return BlockCheck(gathering.members(block, shards[shard]), clips)

    checks = map(check, blocks, shard_of)
    workers.run("Verifying", BlockCheck.run, checks, list(map(len, blocks)), note)
    seen.compare(findings)
    verdict.shards_with_checksums = len(with_checksums)
    verdict.notes += [] if has_targets(manifest) else [untranscribed_note(manifest.names)]
    return verdict


class _Gathering:
    """Finds the members of rows, and adds the findings that need no audio."""

    def __init__(self, rows: ListedRows, labels: Collection[str] | None, findings: FindingTable) -> None:
        self._rows, self._labels, self._findings = rows, labels, findings

    def members(self, block: range, shard: File) -> dict[Span, list[Listed]]:
        users = defaultdict[Span, list[Listed]](list)
        for row in block:
            line = self._rows.line(row)
            if self._labels is not None:
                self._findings.add(outside_labels(line, self._labels, line.entry), Heading.LINES)
            try:
                spans = self._rows.spans(*self._rows.locate(row))
            except ShardError as error:
                message = str(error).removeprefix(f"{line.place}: ").replace(f"{line.place} ", "It ")
                self._findings.add([Finding("missing_member", message, line.entry, shard.location)], Heading.LINES)
                continue
            # Parquet gives its main clip under its column's name too.
            for span, name in {span: name for name, span in reversed(list(spans.items()))}.items():
                users[span].append(self._listed(line, name, span))
        return dict(users)

    def _listed(self, line: Line, name: str, span: Span) -> Listed:
        clip, _, channel = name.partition(".")
        key = CHANNEL_PATHS if clip == AUDIO else clip
        part = (math.nan, math.nan) if self._rows.manifest.whole_clips else further_part(line, key)
        is_main = clip == AUDIO and channel in ("", "0")
        return Listed(line.entry, span.name, *part, False, is_further=not is_main, channels=line.get(TRACKS))


def _refused(manifest: PagedManifest, kind: str) -> Iterator[Finding]:
    for number in np.flatnonzero(manifest.pages.sizes).tolist() if FAULT in manifest.names else ():
        page = manifest.page(number)
        for line in range(len(page.table)):
            if fault := page.field[FAULT](line):
                yield Finding(kind, fault, page.entry(line))


def _damaged(found: InPlace) -> Iterator[Finding]:
    for tar in found.tars():
        if damage := index_of(tar, found.storage).damage:
            yield Finding("damaged_tar", damage, shard=tar.location)
    # A Parquet file that cannot be read has no rows here, and says why when it is opened strictly.
    for shard, file in enumerate([] if isinstance(found.catalog, Cuts) else found.catalog.shards()):
        if file is not None and not found.catalog.summary(shard)["rows"]:
            try:
                ParquetClips([file], found.storage, strict=True)
            except ShardError as error:
                yield Finding("damaged_parquet", str(error), shard=file.location)
