"""The members of a whole batch, held as columns, so that reading them needs no Python for each."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member

NO_CRC = -1


@dataclass
class MemberColumns:
    """Member i lies in `places[i]`, and `name(i)` is its name. Indexing and iterating give each as a `Member`."""

    files: OpenFiles
    places: Sequence[File]
    name: Callable[[int], str]
    starts: Sequence[int]
    sizes: Sequence[int]
    crcs: Sequence[int]

    @classmethod
    def of(cls, members: Sequence[Member], files: OpenFiles) -> "MemberColumns":
        rows = [(one.file, one.name, one.start, one.size, NO_CRC if one.crc is None else one.crc) for one in members]
        places, names, starts, sizes, crcs = zip(*rows, strict=True)
        return cls(files, places, names.__getitem__, starts, sizes, crcs)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, at: int) -> Member:
        crc = None if self.crcs[at] == NO_CRC else self.crcs[at]
        return Member(self.files, self.places[at], self.name(at), self.starts[at], self.sizes[at], crc)

    def __iter__(self) -> Iterator[Member]:
        return map(self.__getitem__, range(len(self)))

    def descriptors(self) -> list[int] | None:
        """One for each member, if all their files are open. The next read of another file may close them."""
        ready = {file: found for file in set(self.places) if (found := self.files.ready(file)) is not None}
        try:
            return list(map(ready.__getitem__, self.places))
        except KeyError:
            return None

    def heads(self, size: int) -> list[bytes] | None:
        """So many bytes from each one's start, unchecked. None if that needs the care of a `Member`'s own read."""
        if (descriptors := self.descriptors()) is None:
            return None
        try:
            return list(map(os.pread, descriptors, itertools.repeat(size), self.starts))
        except OSError:
            return None
