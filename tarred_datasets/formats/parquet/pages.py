"""Where the values of an uncompressed column of bytes lie in its file. pyarrow gives only the values themselves.

The layout is that of Apache's parquet-format: page headers in Thrift's compact protocol, and levels and dictionary
indices in runs that are either repeated or bit-packed. Whatever does not fit it is a `ValueError`.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import pyarrow.parquet as pq

Read: TypeAlias = Callable[[int, int], bytes]
Place: TypeAlias = tuple[int, int]
"""A start and a size."""

NULL: Place = (0, -1)

_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 0, 2, 3
_PLAIN = 0
_READABLE = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE"}
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_PAGE_TYPE, _PAGE_SIZE = 1, 3
_OWN_HEADER = {_DATA_PAGE: 5, _DICTIONARY_PAGE: 7, _DATA_PAGE_V2: 8}  # The numbers of Thrift's fields.
_COUNT, _ENCODING, _ENCODING_V2, _LEVELS_SIZE_V2 = 1, 2, 4, 5
_DEEPEST = 4
_WINDOW = 256


def lies_bare(metadata: pq.FileMetaData, leaf: int) -> bool:
    """Whether each row has one value of the leaf at most, and the file holds it as it is."""
    chunks = (metadata.row_group(group).column(leaf) for group in range(metadata.num_row_groups))
    return not metadata.schema.column(leaf).max_repetition_level and all(
        chunk.compression == "UNCOMPRESSED" and _READABLE.issuperset(chunk.encodings) for chunk in chunks
    )


def places(read: Read, size: int, metadata: pq.FileMetaData, leaf: int) -> Iterator[Place]:
    """Of each row's value, for a leaf that `lies_bare` in a file of `size` bytes."""
    defined = metadata.schema.column(leaf).max_definition_level
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunk = group.column(leaf)
        start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
        yield from _in_chunk(_Cursor(read, start, size), group.num_rows, defined)


class _Cursor:
    """Reads forward in a range of a file."""

    def __init__(self, read: Read, start: int, stop: int) -> None:
        self._read, self._at, self._stop = read, start, stop
        self._held, self._held_at = b"", start

    def skip(self, size: int) -> Place:
        if size < 0 or not 0 <= self._at <= self._stop - size:
            raise ValueError(f"{size} bytes from byte {self._at} run past their end at {self._stop}")
        self._at += size
        return self._at - size, size

    def part(self, size: int) -> "_Cursor":
        return _Cursor(self._read, self.skip(size)[0], self._at)

    def number(self, size: int) -> int:
        """Little-endian."""
        start, _ = self.skip(size)
        if self._at > self._held_at + len(self._held):
            self._held, self._held_at = self._read(start, max(size, min(_WINDOW, self._stop - start))), start
        return int.from_bytes(self._held[start - self._held_at : self._at - self._held_at], "little")

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.number(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError(f"a number does not end at byte {self._at}")

    def signed(self) -> int:
        value = self.varint()
        return (value >> 1) ^ -(value & 1)

    def value(self) -> Place:
        """One in the plain encoding, which is its size and then its bytes."""
        return self.skip(self.number(4))


def _in_chunk(chunk: _Cursor, rows: int, defined: int) -> Iterator[Place]:
    """A row whose level is below `defined` is null, and has no value in its page."""
    dictionary: list[Place] = []
    while rows > 0:
        header = _struct(chunk)
        try:
            kind, page = header[_PAGE_TYPE], chunk.part(header[_PAGE_SIZE])
            own = header[_OWN_HEADER[kind]]
            if kind == _DICTIONARY_PAGE:
                dictionary = [page.value() for _ in range(own[_COUNT])]
                continue
            if not 0 <= own[_COUNT] <= rows:
                raise ValueError(f"a page has {own[_COUNT]} of {rows} rows")
            rows -= own[_COUNT]
            levels: Iterator[int] = itertools.repeat(0)
            if defined:
                size = page.number(4) if kind == _DATA_PAGE else own[_LEVELS_SIZE_V2]
                levels = _runs(page.part(size), defined.bit_length())
            is_plain = own[_ENCODING if kind == _DATA_PAGE else _ENCODING_V2] == _PLAIN
            values = iter(page.value, None) if is_plain else _looked_up(page, dictionary)
            for level in itertools.islice(levels, own[_COUNT]):
                yield next(values) if level == defined else NULL
        except (LookupError, TypeError):
            raise ValueError("a page does not fit its header") from None


def _looked_up(page: _Cursor, dictionary: list[Place]) -> Iterator[Place]:
    for index in _runs(page, page.number(1)):
        yield dictionary[index]


def _runs(cursor: _Cursor, bits: int) -> Iterator[int]:
    """It never ends, but raises when it is asked for more than there is."""
    while True:
        length, is_packed = divmod(cursor.varint(), 2)
        if is_packed:
            for _ in range(length):
                eight = cursor.number(bits)
                yield from ((eight >> at * bits) & ((1 << bits) - 1) for at in range(8))
        else:
            value = cursor.number((bits + 7) // 8)
            yield from (value for _ in range(length))


def _struct(cursor: _Cursor, depth: int = 0) -> dict[int, Any]:
    """The numbers and structs of a page header, by field. Its bytes are only statistics, and are passed over."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := cursor.number(1):
        step, kind = divmod(byte, 16)
        number = number + step if step else cursor.signed()
        if kind in (_I16, _I32, _I64):
            fields[number] = cursor.signed()
        elif kind == _STRUCT and depth < _DEEPEST:
            fields[number] = _struct(cursor, depth + 1)
        elif kind == _BINARY:
            cursor.skip(cursor.varint())
        elif kind not in (_TRUE, _FALSE):
            raise ValueError(f"a page header has a field of type {kind}")
    return fields
