"""Files that appear only when they are complete, and tars whose bytes depend on nothing but their members."""

import contextlib
import json
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.manifest.lines import Record
from tarred_datasets.shards.files import Member
from tarred_datasets.shards.patterns import PathLike
from tarred_datasets.shards.tar import BLOCK

_PIECE = 1 << 20


def new_folder(out: PathLike, finished: str) -> Path:
    """The output folder, unless a file that matches `finished` shows that it holds a dataset."""
    folder = Path(out).expanduser().absolute()
    if any(folder.glob(finished)):
        raise ConfigError(f"{folder} already holds a dataset. Choose another folder, or remove it first.")
    return folder


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ShardError(f"{path} cannot be written: {error.strerror}. Check the space and permissions.") from error


def write_lines(path: Path, records: Iterable[Record]) -> None:
    with whole_file(path) as file:
        # As ASCII, which NeMo reads correctly in any locale.
        file.writelines(json.dumps(record).encode() + b"\n" for record in records)


class TarWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    @classmethod
    @contextlib.contextmanager
    def to(cls, path: Path) -> Iterator["TarWriter"]:
        with whole_file(path) as file:
            yield cls(file)
            file.write(bytes(2 * BLOCK + -(file.tell() + 2 * BLOCK) % tarfile.RECORDSIZE))

    def add(self, name: str, member: Member) -> None:
        header = tarfile.TarInfo(name)
        header.size = member.size
        self._file.write(header.tobuf(tarfile.GNU_FORMAT, "utf-8"))
        for start in range(0, member.size, _PIECE):
            self._file.write(member.borrow(start, min(_PIECE, member.size - start)).data)
        self._file.write(bytes(-member.size % BLOCK))


def write_tar(path: Path, members: Iterable[tuple[str, Member]]) -> None:
    with TarWriter.to(path) as writer:
        for name, member in members:
            writer.add(name, member)
