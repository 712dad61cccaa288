"""Tars whose bytes depend on nothing but their members, each with its stored index."""

import contextlib
import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tarred_datasets.formats import stored_index
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.tar import BLOCK
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.writing import Folder

_PIECE = 1 << 19  # It stays in the CPU's cache between the read, the checksum and the write.
_ENCODER = json.JSONEncoder(check_circular=False)
_BLANK = tarfile.TarInfo("").tobuf(tarfile.GNU_FORMAT)
_BLANK_SUM = sum(_BLANK[100:124] + _BLANK[136:148] + b" " * 8 + _BLANK[156:])


def json_lines(records: Iterable[Record]) -> bytes:
    """As ASCII, which NeMo reads correctly in any locale."""
    return "\n".join([*map(_ENCODER.encode, records), ""]).encode()


def npy_bytes(array: NDArray[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


class TarWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._headers: dict[int, bytes] = {}  # The first and the last.
        self._checksums: list[int] = []
        self.index = stored_index.StoredIndex(0, None, [], [], [], [], self._checksums)

    @classmethod
    @contextlib.contextmanager
    def to(cls, folder: Folder, name: str) -> Iterator["TarWriter"]:
        with folder.create(name) as file:
            writer = cls(file)
            yield writer
            writer._end()
        folder.write(stored_index.name_of(name), writer.index.to_json())

    def add(self, name: str, member: Member) -> None:
        header, index, checksum = _header(name, member.size), self.index, 0
        self._file.write(header)
        for at in range(0, member.size, _PIECE):
            piece = member.borrow(at, min(_PIECE, member.size - at)).data
            checksum = crc32(piece, checksum)
            self._file.write(piece)
        self._file.write(bytes(-member.size % BLOCK))
        start = index.size + len(header)
        self._headers = {start - BLOCK: header[-BLOCK:], 0: self._headers.get(0, header[:BLOCK])}
        index.size = start + member.size + -member.size % BLOCK
        index.names.append(name)
        index.starts.append(start)
        index.sizes.append(member.size)
        self._checksums.append(checksum)

    def _end(self) -> None:
        index = self.index
        end_mark = 2 * BLOCK
        padding = -(index.size + end_mark) % tarfile.RECORDSIZE
        index.size += self._file.write(bytes(end_mark + padding))
        index.probes = stored_index.probes_of(lambda start, _: self._headers[start], index.size, index.starts)


def _header(name: str, size: int) -> bytes:
    """What `tarfile` gives, which for a short name is made here in a tenth of its time."""
    encoded, digits = name.encode(), b"%011o\0" % size
    if len(encoded) > 100 or len(digits) > 12:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.GNU_FORMAT, "utf-8")
    checksum = b"%06o\0 " % (_BLANK_SUM + sum(encoded) + sum(digits))
    return b"".join([encoded.ljust(100, b"\0"), _BLANK[100:124], digits, _BLANK[136:148], checksum, _BLANK[156:]])
