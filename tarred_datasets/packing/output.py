"""Files that appear only when they are complete, and tars whose bytes depend on nothing but their members."""

import contextlib
import json
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tarred_datasets.errors import ConfigError
from tarred_datasets.manifest.lines import Record
from tarred_datasets.shards import stored_index
from tarred_datasets.shards.member import Member
from tarred_datasets.shards.patterns import PathLike
from tarred_datasets.shards.stored_index import StoredIndex
from tarred_datasets.shards.tar import BLOCK
from tarred_datasets.shards.writing import whole_file

_PIECE = 1 << 20


def new_folder(out: PathLike, finished: str) -> Path:
    """The output folder, unless a file that matches `finished` shows that it holds a dataset."""
    folder = Path(out).expanduser().absolute()
    if any(folder.glob(finished)):
        raise ConfigError(f"{folder} already holds a dataset. Choose another folder, or remove it first.")
    return folder


def write_lines(path: Path, records: Iterable[Record]) -> None:
    with whole_file(path) as file:
        # As ASCII, which NeMo reads correctly in any locale.
        file.writelines(json.dumps(record).encode() + b"\n" for record in records)


class TarWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._headers: dict[int, bytes] = {}  # The first and the last.
        self._checksums: list[int] = []
        self.index = StoredIndex(0, None, [], [], [], [], self._checksums)

    @classmethod
    @contextlib.contextmanager
    def to(cls, path: Path) -> Iterator["TarWriter"]:
        with whole_file(path) as file:
            yield (writer := cls(file))
            writer._end()
        with whole_file(Path(stored_index.location_of(str(path)))) as file:
            file.write(writer.index.to_json())

    def add(self, name: str, member: Member) -> None:
        header = tarfile.TarInfo(name)
        header.size = member.size
        blocks, index, checksum = header.tobuf(tarfile.GNU_FORMAT, "utf-8"), self.index, 0
        self._file.write(blocks)
        for at in range(0, member.size, _PIECE):
            piece = member.borrow(at, min(_PIECE, member.size - at)).data
            checksum = zlib.crc32(piece, checksum)
            self._file.write(piece)
        self._file.write(bytes(-member.size % BLOCK))
        start = index.size + len(blocks)
        self._headers = {start - BLOCK: blocks[-BLOCK:], 0: self._headers.get(0, blocks[:BLOCK])}
        index.size = start + member.size + -member.size % BLOCK
        index.names.append(name)
        index.starts.append(start)
        index.sizes.append(member.size)
        self._checksums.append(checksum)

    def _end(self) -> None:
        index = self.index
        index.size += self._file.write(bytes(2 * BLOCK + -(index.size + 2 * BLOCK) % tarfile.RECORDSIZE))
        index.probes = stored_index.probes_of(lambda start, _: self._headers[start], index.size, index.starts)


def write_tar(path: Path, members: Iterable[tuple[str, Member]]) -> None:
    with TarWriter.to(path) as writer:
        for name, member in members:
            writer.add(name, member)
