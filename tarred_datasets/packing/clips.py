"""A clip to pack, and how its faults are told."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tarred_datasets.formats.json_lines import Record
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member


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


class Clip(NamedTuple):
    """A line to be. `written` is the path that its name is made from, and `place` is where it was listed."""

    written: str
    source: ClipBytes
    offset: float
    duration: float
    record: Record
    place: str

    @property
    def extension(self) -> str:
        return self.written.rpartition(".")[2].lower()


def placed(place: str, fault: object) -> str:
    """The place of a clip from a tar is its member, which most faults name already."""
    return str(fault) if place in str(fault) else f"{place}: {fault}"


def listing(faults: Sequence[str], what: str) -> str:
    return "\n".join([f"{len(faults)} line(s) {what}:", *faults])
