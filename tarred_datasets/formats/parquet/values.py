"""The index of a Parquet file: each value of its columns of bytes as a range, of the file or else of its spool.

A spool is a mark, the values one after another, their places as JSON, and the size of that JSON.
"""

import contextlib
import json
from collections.abc import Generator, Sequence
from functools import partial

import pyarrow as pa

from tarred_datasets.formats.parquet import pages
from tarred_datasets.formats.parquet.pages import NULL, Place
from tarred_datasets.formats.parquet.reading import UnsoundParquet, leaves_of, opened, stream_values
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.compression import LEAST_LIMIT, MOST_RATIO
from tarred_datasets.storage.fetch.origins import Spool
from tarred_datasets.storage.files import File, OpenFiles

_MARK = b"Values of Parquet, version 1\n"  # A spool that began with a gzipped value would be decompressed.
_TRAILER = 8
_PLACES = pa.large_list(pa.list_(pa.int64(), 2))

_Places = dict[str, list[list[Place]]]  # By leaf and by row.


class ValueIndex:
    """The places lie in `content`. It is made once, and then read from the cache."""

    def __init__(self, file: File, leaves: Sequence[str], storage: Storage) -> None:
        key = storage.cache.name([_MARK.decode(), file, leaves])
        spool = File(
            file.location, -1, 0, Spool(key, storage.cache.space, file.location, partial(_spool, file, leaves))
        )
        table = storage.cache.table("index", [spool, "values"], partial(_build, file, leaves, spool)).table
        is_spooled, size, version = json.loads(table.schema.metadata[b"content"])
        self.content = (spool if is_spooled else file)._replace(size=size, version=version)
        self._columns = {leaf: table[leaf].combine_chunks() for leaf in leaves}

    def places(self, leaf: str, row: int) -> list[Place | None]:
        """That of the row's value, or of each in its list. A null has none."""
        return [None if size < 0 else (start, size) for start, size in self._columns[leaf][row].as_py()]


def _build(file: File, leaves: Sequence[str], spool: File) -> pa.Table:
    with opened(file) as parquet:
        metadata, numbers = parquet.metadata, list(map(leaves_of(parquet).index, leaves))
    is_spooled = not all(pages.lies_bare(metadata, number) for number in numbers)
    with OpenFiles() as files:
        content = files.measured(spool if is_spooled else file)
        if is_spooled:
            end = content.size - _TRAILER
            size = int.from_bytes(files.read(content, end, _TRAILER), "little")
            places: _Places = json.loads(files.read(content, end - size, size))
        else:
            read = partial(files.read, content, ahead=content.size)
            try:
                places = {
                    leaf: [[place] for place in pages.places(read, content.size, metadata, number)]
                    for leaf, number in zip(leaves, numbers, strict=True)
                }
            except ValueError as error:
                raise UnsoundParquet.of(file, error) from None
        files.confirm()
    if any(len(own) != metadata.num_rows for own in places.values()):
        raise UnsoundParquet.of(file, f"a column does not have its {metadata.num_rows} rows")
    facts = {"content": json.dumps([is_spooled, content.size, content.version])}
    return pa.table({leaf: pa.array(own, _PLACES) for leaf, own in places.items()}, metadata=facts)


def _spool(file: File, leaves: Sequence[str]) -> Generator[bytes, None, None]:
    with OpenFiles() as files:
        most = max(LEAST_LIMIT, MOST_RATIO * files.measured(file).size)
    places: _Places = {leaf: [] for leaf in leaves}
    size = len(_MARK)
    yield _MARK
    with contextlib.closing(stream_values(file, leaves)) as rows:
        for row in rows:
            for leaf, values in row.items():
                places[leaf].append(own := [])
                for value in values:
                    own.append(NULL if value is None else (size, len(value)))
                    size += len(value or b"")
                    yield value or b""
            if size > most:
                raise UnsoundParquet(
                    f"{file.location} decompresses to more than {LEAST_LIMIT >> 20} MiB and {MOST_RATIO} times its "
                    "size. If that is right, write it again without compression."
                )
    listed = json.dumps(places).encode()
    yield listed + len(listed).to_bytes(_TRAILER, "little")
