"""A local or remote Parquet file, of which pyarrow reads only the columns that are asked for."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tarred_datasets.errors import ShardError
from tarred_datasets.formats.signatures import PARQUET, binary_kind
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.files import File, OpenFiles, peek
from tarred_datasets.storage.seekable import SeekableView

Values = dict[str, list[bytes | None]]
"""What one row has in each column: a value, or those of a list."""

_BUFFER = 4 << 20
_ROWS_AT_ONCE = 8


class UnsoundParquet(ShardError):
    """The file's bytes are at fault, not the way to them."""

    @classmethod
    def of(cls, file: File, why: object) -> "UnsoundParquet":
        return cls(f"{file.location} is not sound Parquet ({why!s:.200}). It is damaged or cut; copy it again.")


class _Ranges(SeekableView):
    """Unlike a `MemberView`, it fetches nothing ahead: what follows a column of text is the audio."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(size)
        self._read = read

    def read(self, size: int = -1) -> bytes:
        left = max(self.size - self.position, 0)
        size = left if size < 0 else min(size, left)
        data = self._read(self.position, size) if size else b""
        self.position += size
        return data


@contextlib.contextmanager
def opened(file: File, cached: bool = True) -> Iterator[pq.ParquetFile]:
    """Unless `cached`, bytes come straight from a server that has ranges, for a caller that spools them."""
    with OpenFiles() as files:
        file = files.measured(file)
        is_direct = not cached and isinstance(file.origin, Remote) and file.origin.facts.ranges
        read = partial(peek, file) if is_direct else partial(files.read, file)
        try:
            yield pq.ParquetFile(_Ranges(read, file.size), buffer_size=_BUFFER, pre_buffer=False)
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if (kind := binary_kind(peek(file, 0, 512))) not in ("", PARQUET):
                raise UnsoundParquet(f"{file.location} is {kind}, not Parquet. Get the file itself.") from None
            raise UnsoundParquet.of(file, error) from None
        files.confirm()


def leaves_of(parquet: pq.ParquetFile) -> list[str]:
    """The stored columns, by their dotted paths: `audio.bytes`, `audio.path`, `text`."""
    return [parquet.schema.column(number).path for number in range(parquet.metadata.num_columns)]


def by_row(column: pa.Array | pa.ChunkedArray) -> list[list[Any]]:
    """A column that was read with one leaf, as a list of that leaf's values for each row."""

    def leaf(value: object) -> object:
        return next(iter(value.values())) if isinstance(value, dict) else value

    return [list(map(leaf, row)) if isinstance(row, list) else [leaf(row)] for row in column.to_pylist()]


def stream_values(file: File, leaves: Sequence[str]) -> Generator[Values, None, None]:
    """Row by row, from leaves of different columns. It holds a page at a time, whatever the size of a row group."""
    with opened(file, cached=False) as parquet:
        for group in range(parquet.num_row_groups):
            for batch in parquet.iter_batches(_ROWS_AT_ONCE, [group], list(leaves), use_threads=False):
                for row in zip(*map(by_row, batch.columns), strict=True):
                    yield dict(zip(leaves, row, strict=True))
