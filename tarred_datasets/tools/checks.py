"""What is wrong with one shard and the lines that it should hold."""

import hashlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decode import Probe, decode
from tarred_datasets.audio.stated import Stated, is_empty
from tarred_datasets.catalogs.nemo.matching import is_audio, match_with_links
from tarred_datasets.catalogs.sidecars import clips_of
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, NoFrames, ShardError
from tarred_datasets.formats import stored_index
from tarred_datasets.formats.tar_index import Index, scanned
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.tools.findings import Finding


class Listed(NamedTuple):
    """A line. An absent offset or duration is NaN, and a `skipped` line only accounts for its member."""

    line: int
    path: str
    offset: float
    duration: float
    skipped: bool

    @property
    def part(self) -> tuple[float, float]:
        """The offset and duration, each 0 if absent."""
        return 0 if math.isnan(self.offset) else self.offset, 0 if math.isnan(self.duration) else self.duration


@dataclass
class Checked:
    findings: list[Finding] = field(default_factory=list)
    members: int = 0
    damaged: bool = False
    has_checksums: bool = False
    # The line, name, probe and identity of each clip.
    clips: list[tuple[int, str, Probe | None, str]] = field(default_factory=list)


@dataclass
class ShardCheck:
    """Without a manifest, `lines` is None and every audio member is checked by itself."""

    shard: File
    lines: list[Listed] | None
    storage: Storage
    quick: bool
    by_content: bool
    tolerance: float

    def run(self) -> Checked:
        try:
            with OpenFiles() as files:
                return self._run(scanned(self.shard, self.storage), files)
        except ShardError as error:
            lost = (
                self._finding("missing_member", f"{own.path!r} is lost with its shard.", own.line)
                for own in self.lines or ()
            )
            return Checked([self._finding("damaged_tar", str(error)), *lost], damaged=True)

    def _run(self, index: Index, files: OpenFiles) -> Checked:
        result = Checked(members=len(index.names), damaged=bool(index.damage))
        found = result.findings
        if index.damage:
            found.append(self._finding("damaged_tar", index.damage))
        for name, count in Counter(index.names).items():
            if count > 1:
                found.append(
                    self._finding("duplicate", f"{self.shard.location} holds {name!r} {count} times.", -1, name)
                )
        files_count = len(index.names)
        index, users = self._users(index, found)
        linked = {index.starts[at] for at in range(files_count, len(index.names)) if users[at]}
        names_by_start = dict(zip(index.starts[:files_count], index.names, strict=False))
        stored = stored_index.load(self.shard, self.storage)
        sums = dict(zip(stored.names, stored.checksums, strict=True)) if stored and stored.checksums else {}
        result.has_checksums = bool(sums)
        if stored is None and os.path.isfile(unread := stored_index.location_of(self.shard.location)):
            found.append(self._finding("checksum", f"{unread} is damaged, or from a later release. Index the shard."))
        if not index.damage:
            for name in sorted(sums.keys() - set(index.names)):
                found.append(self._finding("checksum", f"{self.shard.location} no longer holds {name!r}.", -1, name))
        for at, place in enumerate(zip(index.names, index.starts, index.sizes, strict=True)):
            member = Member(files, index.file, *place)
            lines = [own for own in users[at] if not own.skipped]
            packed = sums.get(member.name if at < files_count else names_by_start[member.start])
            if packed is not None and member.checksum() != packed:
                message = f"{member} has changed since it was packed."
                numbers = [own.line for own in lines] or [-1]
                found += [self._finding("checksum", message, number, member.name) for number in numbers]
            elif lines:
                found += self._check_clip(member, lines, result)
            unlisted = not users[at] and at < files_count and member.start not in linked
            if unlisted and is_audio(member.name) and not member.name.startswith("__MACOSX/"):
                found.append(self._finding("unlisted_member", f"No line lists {member}.", -1, member.name))
            files.confirm()
        return result

    def _users(self, index: Index, found: list[Finding]) -> tuple[Index, dict[int, list[Listed]]]:
        """The index, with any symbolic links that lines may name, and the lines of each member."""
        users = defaultdict[int, list[Listed]](list)
        if self.lines is None:
            clips = list(clips_of(index, OpenFiles()))
            has_transcripts = any(beside for _, beside in clips)
            for clip, beside in clips:
                if has_transcripts and not beside:
                    message = f"{clip} has no transcript beside it."
                    found.append(self._finding("unlisted_member", message, -1, clip.name))
            for at, name in enumerate(index.names):
                if is_audio(name):
                    users[at].append(Listed(-1, name, math.nan, math.nan, False))
            return index, users
        index, members, faults = match_with_links([own.path for own in self.lines], index, self.shard.location)
        for at, own in enumerate(self.lines):
            users[members.item(at)].append(own._replace(skipped=own.skipped or at in faults))
            if at in faults and not own.skipped:
                kind = "ambiguous" if faults[at].ambiguous else "missing_member"
                found.append(self._finding(kind, f"It lists {own.path!r}, {faults[at].why}", own.line))
        return index, users

    def _check_clip(self, member: Member, lines: list[Listed], result: Checked) -> Iterator[Finding]:
        try:
            probe = self._probe(member)
        except DecodeError as error:
            yield from self._check_parts(member, lines, error, result)
            return
        content = self._content(member)
        for own in lines:
            offset, duration = own.part
            # A lone line without an offset claims the whole clip. Others claim only to lie within it.
            excess = offset + duration - probe.seconds if probe else 0
            whole = len(lines) == 1 and math.isnan(own.offset) and duration
            if probe and is_empty(probe, offset, duration):
                yield self._misfit("empty", member, own, probe.seconds)
            elif probe and (abs(excess) if whole else excess) > self.tolerance:
                yield self._misfit("duration", member, own, probe.seconds)
            result.clips.append(_clip(own, member, probe, content))

    def _probe(self, member: Member) -> Probe | None:
        """Raise if anything is wrong with the member as a whole."""
        if not member.size:
            raise NoFrames(f"{member} is empty. Replace the clip, or remove its line.")
        if not self.quick:
            return self._decoded(member)
        stated = Stated.of(member)
        if stated.fault:
            raise stated.fault
        return stated.probe

    def _check_parts(
        self, member: Member, lines: list[Listed], fault: DecodeError, result: Checked
    ) -> Iterator[Finding]:
        """Of a member that fails as a whole, the Loader still reads the lines that keep clear of the damage."""
        readable: list[tuple[Listed, Probe]] = []
        for own in lines:
            if isinstance(fault, NoFrames) or not any(own.part):
                yield self._unreadable(member, fault, own.line)
                continue
            try:
                readable.append((own, self._decoded(member, *own.part)))
            except DecodeError as error:
                yield self._unreadable(member, error, own.line)
        if not readable:
            return
        yield self._unreadable(member, fault, -1)
        content = self._content(member)
        for own, part in readable:
            offset, duration = own.part
            if duration - part.seconds > self.tolerance:
                yield self._misfit("duration", member, own, offset + part.seconds)
            result.clips.append(_clip(own, member, part, content))

    def _decoded(self, member: Member, offset: float = 0.0, duration: float = 0.0) -> Probe:
        samples, rate = decode(member, offset, duration)
        if not self.quick:
            realise(samples, np.float32)
        return Probe(rate, math.prod(samples.shape[1:]), len(samples))

    def _content(self, member: Member) -> str:
        return hashlib.sha256(member.read()).hexdigest() if self.by_content else member.name

    def _unreadable(self, member: Member, error: DecodeError, line: int) -> Finding:
        return self._finding("empty" if isinstance(error, NoFrames) else "undecodable", str(error), line, member.name)

    def _misfit(self, kind: str, member: Member, own: Listed, seconds: float) -> Finding:
        offset, duration = own.part
        claim = f"{duration:g} s{f' from {offset:g} s' if offset else ''}"
        message = f"It gives {claim}, but {member} is {seconds:g} s long."
        return self._finding(kind, message, own.line, member.name)

    def _finding(self, kind: str, message: str, line: int = -1, member: str | None = None) -> Finding:
        return Finding(kind, message, line, self.shard.location, member)


def _clip(own: Listed, member: Member, probe: Probe | None, content: str) -> tuple[int, str, Probe | None, str]:
    """Packers may store one recording in several shards under one name, each time for other segments."""
    offset, duration = own.part
    return own.line, member.name, probe, f"{content} {offset} {duration}"
