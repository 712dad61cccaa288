"""Ogg's pages (RFC 3533): reading them with their CRCs checked, finding them, and writing them."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from tarred_datasets.audio.decoders.tags import after_tags, tag_size
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

CONTINUED, BEGINS, ENDS = 1, 2, 4
MAGIC = b"OggS"
NO_GRANULE = -1
SHORT = 1 << 20
"""A member of up to so many bytes is read in one piece."""

WINDOW = 1 << 14

_HEADER = struct.Struct("<4sxBqIIIB")
_SERIAL = slice(14, 18)
_CRC = slice(22, 26)
_FULL = 255  # Bytes in a segment that does not end its packet, and the most segments in a page.
_LARGEST_PAGE = _HEADER.size + _FULL + _FULL * _FULL
_MOST_FALSE_STARTS = 16
_MOST_TAGS = 16
_MOST_JUNK = 1 << 10
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Page(NamedTuple):
    start: int
    stop: int
    flags: int
    granule: int  # The time at which the last packet that ends here does so.
    serial: int
    number: int
    lacing: bytes
    body: bytes

    def split(self) -> tuple[list[bytes], bytes]:
        """The packets that end here, and the start of one that does not."""
        body = io.BytesIO(self.body)
        return list(map(body.read, _packet_sizes(self.lacing))), body.read()


def _packet_sizes(lacing: bytes) -> Sequence[int]:
    if _FULL not in lacing:
        return lacing
    sizes, size = [], 0
    for segment in lacing:
        size += segment
        if segment != _FULL:
            sizes.append(size)
            size = 0
    return sizes


def checksum(page: bytes) -> bytes:
    """Ogg's CRC is zlib's with every bit order turned round, and without its two inversions."""
    mirrored = (page[: _CRC.start] + bytes(4) + page[_CRC.stop :]).translate(_MIRRORED)
    return (crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF).to_bytes(4).translate(_MIRRORED)


def damaged(member: Member, at: int, fault: str) -> DecodeError:
    return DecodeError(f"{member} {fault} at byte {at}. The clip is damaged or cut; replace it.")


class Pages:
    def __init__(self, member: Member) -> None:
        self.member = member
        self._last: Page | None = None
        self._window_start = 0
        self._window = member.read() if member.size <= SHORT else b""

    def walk(self, at: int) -> Iterator[Page]:
        """Every page from byte `at` to the end. Only tags may lie between them, and padding after a stream's end."""
        ended = False
        while at < self.member.size:
            if not self._window.startswith(MAGIC, at - self._window_start) or at < self._window_start:
                at = self._after_tags(at) if at else after_tags(self._read, 0)
                if at == self.member.size or (ended and self._is_padding(at)):
                    return
            page = self._page(at)
            yield page
            at, ended = page.stop, bool(page.flags & ENDS)

    def find(self, at: int) -> Page | None:
        """The first sound page from byte `at` on, if there is one nearby."""
        stop = min(at + 2 * _LARGEST_PAGE, self.member.size)
        false_starts = 0
        while at < stop and false_starts < _MOST_FALSE_STARTS:
            found = self._read(at, WINDOW // 2).find(MAGIC)
            if found < 0:
                at += WINDOW // 2 - len(MAGIC)
                continue
            try:
                return self._page(at + found)
            except DecodeError:
                at += found + 1
                false_starts += 1
        return None

    def _page(self, at: int) -> Page:
        if self._last and self._last.start == at:
            return self._last
        head = self._read(at, _HEADER.size + _FULL)
        if not MAGIC.startswith(head[:4]):
            raise damaged(self.member, at, "has something other than an Ogg page")
        if len(head) < _HEADER.size:
            raise damaged(self.member, at, "ends inside the Ogg page")
        _, flags, granule, serial, number, _, segments = _HEADER.unpack_from(head)
        body_start = _HEADER.size + segments
        lacing = head[_HEADER.size : body_start]
        size = body_start + sum(lacing)
        data = self._read(at, size)
        if len(data) < size:
            raise damaged(self.member, at, "ends inside the Ogg page")
        if checksum(data) != data[_CRC]:
            raise damaged(self.member, at, "fails the CRC of the Ogg page")
        self._last = Page(at, at + size, flags, granule, serial, number, lacing, data[body_start:])
        return self._last

    def _after_tags(self, at: int) -> int:
        for _ in range(_MOST_TAGS):
            head = self._read(at, 32)
            if head.startswith(MAGIC) or not (size := tag_size(head)) or at + size > self.member.size:
                break
            at += size
        return at

    def _is_padding(self, at: int) -> bool:
        """Whether the rest is zeros, or too little to be audio in any format and no trace of a page."""
        head = self._read(at, _MOST_JUNK)
        if MAGIC.startswith(head[:4]) or MAGIC in head:
            return False
        rest = range(at, self.member.size, WINDOW)
        return len(head) < _MOST_JUNK or not any(self._read(start, WINDOW).strip(b"\0") for start in rest)

    def _read(self, at: int, size: int) -> bytes:
        stop = min(at + size, self.member.size)
        if at < self._window_start or stop > self._window_start + len(self._window):
            self._window_start, self._window = at, self.member.read(at, max(size, WINDOW))
        return self._window[at - self._window_start : stop - self._window_start]


def write_stream(groups: Iterable[tuple[list[bytes], list[int]]]) -> bytes:
    """One stream, from groups of packets and their granules. Each group begins a page."""
    contents = [content for packets, granules in groups for content in _paginate(packets, granules)]
    pages = []
    continued = False
    for number, (granule, lacing, body) in enumerate(contents):
        flags = CONTINUED * continued | BEGINS * (number == 0) | ENDS * (number == len(contents) - 1)
        page = _HEADER.pack(MAGIC, flags, granule, 0, number, 0, len(lacing)) + lacing + body
        pages += [page[: _CRC.start], checksum(page), page[_CRC.stop :]]
        continued = lacing[-1] == _FULL
    return b"".join(pages)


def with_serial(data: bytes, serial: int) -> bytes:
    """A file of one stream, under another serial number. Every page has that, under the page's checksum."""
    pages = []
    for old in Pages(Member.of_bytes(data, "The encoder's output")).walk(0):
        page = bytearray(data[old.start : old.stop])
        page[_SERIAL] = serial.to_bytes(4, "little")
        page[_CRC] = checksum(bytes(page))
        pages.append(page)
    return b"".join(pages)


def _paginate(packets: list[bytes], granules: list[int]) -> Iterator[tuple[int, bytes, bytes]]:
    """The granule, lacing and body of each page."""
    lacing = bytearray()
    for size in map(len, packets):
        if size >= _FULL:
            lacing += b"\xff" * (size // _FULL)
        lacing.append(size % _FULL)
    body = b"".join(packets)
    done = at = 0
    for start in range(0, len(lacing), _FULL):
        sizes = bytes(lacing[start : start + _FULL])
        ending = len(sizes) - sizes.count(_FULL)
        done += ending
        stop = at + sum(sizes)
        yield granules[done - 1] if ending else NO_GRANULE, sizes, body[at:stop]
        at = stop
