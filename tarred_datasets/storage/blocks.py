"""Many Arrow tables in one file, of which a reader checks, maps or fetches only those that it uses.

Each table is an Arrow stream. They are followed by one more that has their places and CRC-32s, and by a footer.
"""

import contextlib
import ctypes
import mmap
import struct
import tempfile
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from tarred_datasets.errors import TarredError
from tarred_datasets.storage.files import File, OpenFiles

_MAGIC = b"TARREDB1"
_FOOTER = struct.Struct("<8sqqI4x")  # The magic, and the start, size and CRC-32 of the list of tables.
_ALIGNMENT = 64
_CHECKED_AT_ONCE = 16 << 20  # A local file up to this size is checked when it is opened, so that it can be made again.
_MOST_RESIDENT = 64 << 20


class DamagedBlocks(TarredError):
    """No sample is at fault, so this is never skipped."""


def serialised(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def as_numpy(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Numbers or booleans in one chunk and without nulls. pyarrow's own way imports pandas, which slows a start."""
    array = column
    if isinstance(column, pa.ChunkedArray):
        array = column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)
    data, kind, stop = array.buffers()[1] or b"", array.type, array.offset + len(array)
    if kind == pa.bool_():
        return np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")[array.offset :].view(bool)
    code = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.frombuffer(data, f"{code}{kind.bit_width // 8}", stop)[array.offset :]


class BlockWriter:
    """`scratch` is a folder for temporary files that may be as large as this one, or None for the system's."""

    def __init__(self, file: IO[bytes], scratch: Path | None = None) -> None:
        self.scratch = scratch
        self._file = file
        self._size = 0
        self._places: list[tuple[int, int, int]] = []

    def add(self, table: pa.Table) -> None:
        self._places.append(self._write(table))

    def finish(self) -> int:
        """Return the file's `checksum`."""
        places = np.array(self._places, np.int64).reshape(-1, 3).T
        start, size, crc = self._write(pa.table(list(places), ["start", "size", "crc"]))
        self._file.write(_FOOTER.pack(_MAGIC, start, size, crc))
        self._file.flush()
        return crc

    def _write(self, table: pa.Table) -> tuple[int, int, int]:
        data, start = serialised(table.combine_chunks()), self._size
        self._size += self._file.write(data) + self._file.write(bytes(-len(data) % _ALIGNMENT))
        return start, len(data), crc32(data)


Write = Callable[[BlockWriter], None]


class BlockFile:
    """The tables of a local file, of a remote one, or of bytes. Each comes in one chunk.

    `remedy` says in a message what to do about damage. A spawned worker maps the file, and gets no copy.
    """

    def __init__(
        self, source: Path | File | pa.Buffer, remedy: str = "Start again.", checksum: int | None = None
    ) -> None:
        self._source, self._remedy = source, remedy
        self._mapped = source if isinstance(source, pa.Buffer) else None
        if isinstance(source, Path):
            self._mapped = _mapped(str(source))
        self._touched = 0
        self._size: int = source.size if isinstance(source, File) else len(self._mapped or b"")
        magic, *place = _FOOTER.unpack(self._bytes(self._size - _FOOTER.size, _FOOTER.size))
        if magic != _MAGIC:
            raise self._damaged()
        self.checksum: int = place[-1]  # It changes with any table.
        if checksum not in (None, self.checksum):
            raise DamagedBlocks(f"{source} has been replaced since the dataset was built. Build the dataset again.")
        self._places = np.column_stack(list(map(as_numpy, self._table(*place).columns)))

    @classmethod
    def temporary(cls, write: Write) -> "BlockFile":
        """In a file without a name."""
        with tempfile.TemporaryFile() as file:
            write(writer := BlockWriter(file))
            writer.finish()
            return cls(_mapped(f"/dev/fd/{file.fileno()}"))

    @classmethod
    def if_sound(cls, source: Path | File, remedy: str) -> "BlockFile | None":
        with contextlib.suppress(OSError, DamagedBlocks):
            blocks = cls(source, remedy)
            if blocks.is_local and blocks._size <= _CHECKED_AT_ONCE:
                for start, size, crc in blocks._places.tolist():
                    blocks._checked(start, size, crc)
            return blocks
        return None

    @property
    def is_local(self) -> bool:
        return self._mapped is not None

    def __reduce__(self) -> tuple[Any, ...]:
        is_shared = get_spawning_popen() is not None and self._is_still_at_its_path()
        return BlockFile, (
            self._source if is_shared or not self.is_local else self._mapped,
            self._remedy,
            self.checksum,
        )

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: int) -> pa.Table:
        return self._table(*self._places[number].tolist())

    def release(self) -> None:
        """Let what has been read of a local file leave this process's memory. Its tables stay usable."""
        if isinstance(self._source, Path) and self._mapped is not None:
            _let_go(self._mapped)

    def copy_to(self, writer: BlockWriter) -> None:
        for number in range(len(self)):
            writer.add(self[number])

    def _is_still_at_its_path(self) -> bool:
        with contextlib.suppress(OSError, DamagedBlocks):
            return isinstance(self._source, Path) and BlockFile(self._source).checksum == self.checksum
        return False

    def _table(self, start: int, size: int, crc: int) -> pa.Table:
        try:
            table = pa.ipc.open_stream(self._checked(start, size, crc)).read_all()
            table.validate(full=True)
        except pa.ArrowException:
            raise self._damaged() from None
        return table

    def _checked(self, start: int, size: int, crc: int) -> pa.Buffer:
        if crc32(data := self._bytes(start, size)) == crc:
            return data
        if isinstance(self._source, File):  # It may have been damaged on its way.
            with OpenFiles() as files:
                files.discard(self._source, start, start + size)
            if crc32(data := self._bytes(start, size)) == crc:
                return data
        raise self._damaged()

    def _bytes(self, start: int, size: int) -> pa.Buffer:
        if not 0 <= start <= start + size <= self._size:
            raise self._damaged()
        if self._mapped is not None:
            self._touched += size
            if self._touched > _MOST_RESIDENT and isinstance(self._source, Path):
                self._touched = 0
                _let_go(self._mapped)
            return self._mapped.slice(start, size)
        assert isinstance(self._source, File)
        with OpenFiles() as files:
            return pa.py_buffer(files.read(self._source, start, size))

    def _damaged(self) -> DamagedBlocks:
        name = self._source if isinstance(self._source, Path) else getattr(self._source, "location", "A table")
        return DamagedBlocks(f"{name} is damaged. {self._remedy}")


def _mapped(path: str) -> pa.Buffer:
    with pa.memory_map(path) as file:
        return file.read_buffer()


def _let_go(mapped: pa.Buffer) -> None:
    """Take a file's pages out of this process's resident memory. Those still in use come back from the page cache."""
    ctypes.CDLL(None).madvise(ctypes.c_void_p(mapped.address), ctypes.c_size_t(mapped.size), mmap.MADV_DONTNEED)
