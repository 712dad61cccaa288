"""What is wrong with one clip and the lines that name it, in any layout."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decode import Probe, decode
from tarred_datasets.audio.stated import Stated, is_empty
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, NoFrames
from tarred_datasets.storage.member import Member
from tarred_datasets.tools.findings import Finding


class Listed(NamedTuple):
    """A line. An absent offset or duration is NaN, and a `skipped` line only accounts for its member.

    `further` has the line's other paths that may name clips, as (key, path, offset, duration). Such a clip is checked
    as a line that `is_further`: many lines may share it, and it need not be like the main clips.
    """

    line: int
    path: str
    offset: float
    duration: float
    skipped: bool
    further: Sequence[tuple[str, str, float, float]] = ()
    is_further: bool = False
    channels: list[int] | None = None  # Those of the file that the line takes, if not all.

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

    def note(self, own: Listed, member: Member, probe: Probe | None, content: str) -> None:
        """Packers may store one recording in several shards under one name, each time for other segments."""
        offset, duration = own.part
        if probe and own.channels:
            probe = probe._replace(channels=len(own.channels))
        if not own.is_further:
            name = member.name or member.file.location
            self.clips.append((own.line, name, probe, f"{content} {offset} {duration} {own.channels}"))


@dataclass
class ClipCheck:
    """`location` is the shard's, for the findings. `by_place` tells clips apart by where they lie, not by name."""

    location: str
    quick: bool
    by_content: bool
    tolerance: float
    by_place: bool = False

    def check(self, member: Member, lines: list[Listed], result: Checked) -> Iterator[Finding]:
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
            result.note(own, member, probe, content)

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
            result.note(own, member, part, content)

    def _decoded(self, member: Member, offset: float = 0.0, duration: float = 0.0) -> Probe:
        samples, rate = decode(member, offset, duration)
        if not self.quick:
            realise(samples, np.float32)
        return Probe(rate, math.prod(samples.shape[1:]), len(samples))

    def _content(self, member: Member) -> str:
        if self.by_content:
            return hashlib.sha256(member.read()).hexdigest()
        return f"{member.file.location} {member.start}" if self.by_place else member.name

    def _unreadable(self, member: Member, error: DecodeError, line: int) -> Finding:
        return self.finding("empty" if isinstance(error, NoFrames) else "undecodable", str(error), line, member.name)

    def _misfit(self, kind: str, member: Member, own: Listed, seconds: float) -> Finding:
        offset, duration = own.part
        claim = f"{duration:g} s{f' from {offset:g} s' if offset else ''}"
        message = f"It gives {claim}, but {member} is {seconds:g} s long."
        return self.finding(kind, message, own.line, member.name)

    def finding(self, kind: str, message: str, line: int = -1, member: str | None = None) -> Finding:
        return Finding(kind, message, line, self.location, member)
