"""One planned shard to its tar, with a receipt once it is whole."""

import contextlib
from dataclasses import dataclass

from tarred_datasets.audio.stated import Stated
from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.packing.claims import Claim
from tarred_datasets.packing.job import Abandoned
from tarred_datasets.packing.output import TarWriter
from tarred_datasets.packing.speech.clips import placed
from tarred_datasets.packing.speech.conversion import Conversion, format_of
from tarred_datasets.packing.speech.sharding import planned_members
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.writing import Folder

_KNOWN_BY_SIGNATURE = ("mp3", "ogg", "opus", "m4a")  # These are copied unopened, so M4A needs no PyAV.


@dataclass
class ShardWriter:
    """One shard to write, in any process."""

    folder: Folder
    name: str
    entries: bytes
    archives: dict[int, File]
    conversion: Conversion
    receipt: str
    claim: Claim

    def run(self) -> list[str]:
        """Return the faults of all its bad clips. With any, the shard is not written."""
        self.claim.confirm()
        faults: list[str] = []
        with contextlib.suppress(Abandoned), OpenFiles() as files, TarWriter.to(self.folder, self.name) as writer:
            for name, source, offset, duration, uses in planned_members(self.entries, self.archives):
                try:
                    member = self.conversion.apply(source.open(files), name.rpartition(".")[2], offset, duration)
                    if not self.conversion.sliced:
                        faults += _unreadable(member, uses)
                    if not faults:
                        writer.add(name, member)
                    files.confirm()
                except (DecodeError, ShardError) as error:
                    faults += [placed(place, error) for place, _, _ in uses]
            if faults:
                raise Abandoned
            self.claim.confirm()
        if not faults:
            self.folder.write(f"{WORK}/{self.receipt}", b"")
        return faults


def _unreadable(member: Member, uses: list[tuple[str, float, float]]) -> list[str]:
    """The faults of the lines that the member's header rules out."""
    stated, faults = Stated.of(member), []
    if not stated.probe and format_of(member) not in _KNOWN_BY_SIGNATURE:
        stated = stated.tried()
    for place, offset, duration in uses:
        try:
            stated.check(offset, duration)
        except DecodeError as error:
            faults.append(placed(place, error))
    return faults
