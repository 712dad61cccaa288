"""A clip to pack, and how its faults are told."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tarred_datasets.catalogs.nemo.fields import OwnKeys, number_in
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member

MAIN = "audio_filepath"


class ClipBytes(NamedTuple):
    """The bytes of an audio file: all of `file`, or its member `name`."""

    file: File
    name: str
    start: int
    size: int
    staged: int | None = None  # What tells audio that is staged anew in each run from other audio.
    checksum: int | None = None  # From the shard that it comes from.

    @property
    def identity(self) -> object:
        """JSON that changes when the bytes may have."""
        file = self.file
        return self.staged or [file.location, file.version, file.origin and file.origin.key, self.start, self.size]

    def open(self, files: OpenFiles) -> Member:
        member = Member(files, self.file, self.name, self.start, self.size)
        if self.checksum is not None and self not in _verified:  # A recording may have thousands of segments.
            member.verify(self.checksum)
            _verified.append(self)
        return member


_verified: deque[ClipBytes] = deque(maxlen=64)


class AudioFile(NamedTuple):
    """An audio file. `written` is the path that a member's name is made from."""

    written: str
    source: ClipBytes


class FurtherClip(NamedTuple):
    """A clip besides the main one: what a line has under `key`, or at `item` of the list there."""

    key: str
    item: int | None
    written: str
    source: ClipBytes

    @property
    def file(self) -> AudioFile:
        return AudioFile(self.written, self.source)

    @property
    def role(self) -> str:
        """The start of its member's name, and of the keys that describe it: `target` for `target_filepath`."""
        return self.key.removesuffix("_filepath")

    def own_cut(self, record: Record) -> tuple[float, float] | None:
        """Its offset and duration, or None if it is cut as the main clip is."""
        keys = OwnKeys.of(self.key)[:2]
        if self.key == MAIN or all(record.get(key) is None for key in keys):
            return None
        return seconds_in(record, keys[:1]), seconds_in(record, keys[1:])


class Clip(NamedTuple):
    """A line to be. `written` is the path that its name is made from, and `place` is where it was listed.

    With a file for each channel, the first is `source`, and the others are among `further`, under `MAIN`.
    """

    written: str
    source: ClipBytes
    offset: float
    duration: float
    record: Record
    place: str
    further: tuple[FurtherClip, ...] = ()

    @property
    def extension(self) -> str:
        return self.written.rpartition(".")[2].lower()

    def parts(self) -> list["Clip"]:
        """The main clip, and then each further one as a clip of its own. A duration of 0 goes to the end."""
        parts = [self]
        for own in self.further:
            offset, duration = own.own_cut(self.record) or (self.offset, self.duration)
            parts.append(Clip(own.written, own.source, offset, duration, self.record, f"{self.place}, its {own.key!r}"))
        return parts


def seconds_in(record: Record, keys: Sequence[str]) -> float:
    """The first of the keys that the line has, or 0."""
    seconds = 0.0 if record.keys().isdisjoint(keys) else number_in(record, keys)
    return 0.0 if math.isnan(seconds) else seconds


def placed(place: str, fault: object) -> str:
    """The place of a clip from a tar is its member, which most faults name already."""
    return str(fault) if place in str(fault) else f"{place}: {fault}"
