"""Files that appear only when they are complete, and tars whose bytes depend on nothing but their members."""

import contextlib
import json
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tarred_datasets.errors import ShardError
from tarred_datasets.manifest.lines import Record
from tarred_datasets.shards.files import Member
from tarred_datasets.shards.tar import BLOCK

_PIECE = 1 << 20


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


def write_tar(path: Path, members: Iterable[tuple[str, Member]]) -> None:
    with whole_file(path) as file:
        for name, member in members:
            header = tarfile.TarInfo(name)
            header.size = member.size
            file.write(header.tobuf(tarfile.GNU_FORMAT, "utf-8"))
            for start in range(0, member.size, _PIECE):
                file.write(member.borrow(start, min(_PIECE, member.size - start)).data)
            file.write(bytes(-member.size % BLOCK))
        file.write(bytes(2 * BLOCK + -(file.tell() + 2 * BLOCK) % tarfile.RECORDSIZE))
