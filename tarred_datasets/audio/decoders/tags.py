"""The tags and padding that programs put before, after and between the audio of a file."""

import re
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tarred_datasets.storage.member import Member

Read: TypeAlias = Callable[[int, int], bytes]
"""Given a position and a size, it returns those bytes, or fewer at the end."""

ID3V1_SIZE = 128

_BLOCK = 1 << 20
_ZEROS = 1 << 12
_LONGEST_LYRICS = 1 << 20
_APE, _APE_FRAMING = b"APETAGEX", 32
_APE_IS_HEADER = 0x20  # In the last byte of the flags.
_ID3V1_EXTENSION = 227  # It stands before the tag.
_ID3V2 = (b"ID3\2", b"ID3\3", b"ID3\4")
_ID3_HAS_FOOTER = 0x10
_ENDS = re.compile(rb"APETAGEX.{4}(?P<ape>.{4}).{16}|(?P<lyrics>\d{6})LYRICS200|3DI(?P<id3>\x04.{6})", re.DOTALL)


class Window:
    """Reads a member up to `stop` in blocks, and a short one at once, for a parser that asks for small ranges."""

    def __init__(self, member: Member, block_size: int = _BLOCK) -> None:
        self.stop = member.size
        self._block_size = block_size
        self._member = member
        self._start, self._block = 0, b""

    def read(self, start: int, size: int) -> bytes:
        size = min(size, self.stop - start)
        if size <= 0:
            return b""
        if start < self._start or start + size > self._start + len(self._block):
            is_short = self._member.size <= _BLOCK
            self._start = 0 if is_short else start
            self._block = self._member.read() if is_short else self._member.read(start, max(size, self._block_size))
        return self._block[start - self._start : start - self._start + size]


def id3v2_size(head: bytes) -> int:
    """The size of the ID3v2 tag that starts with these bytes, or 0 if none does."""
    if len(head) < 10 or not head.startswith(_ID3V2):
        return 0
    framing = 20 if head[3] >= 4 and head[5] & _ID3_HAS_FOOTER else 10
    return framing + sum((byte & 0x7F) << shift for byte, shift in zip(head[6:10], (21, 14, 7, 0), strict=True))


def tag_size(head: bytes) -> int:
    """The size of the ID3 or APE tag that starts with these 32 bytes, or 0. Taggers put them on files of any format."""
    if head.startswith(_APE):
        return _APE_FRAMING + int.from_bytes(head[12:16], "little")
    return ID3V1_SIZE if head.startswith(b"TAG") else id3v2_size(head)


def after_tags(read: Read, at: int) -> int:
    """The first position from `at` that is neither in a tag nor a zero. A cut tag takes it past the end."""
    while size := _size(read, at):
        at += size
    return at


def after_leading_tags(member: Member, head: bytes) -> int:
    """Where the file proper starts. `head` spares most members a further read."""
    return after_tags(member.peek, 0) if head.startswith((b"ID3", b"TAG", _APE, b"\0")) else 0


def only_tags_follow(member: Member, at: int) -> bool:
    """Whether whole tags and padding fill the member from `at` on."""
    return after_tags(member.peek, after_bare_ape(member.peek, at)) == member.size


def starts_by_footers(tail: bytes) -> Iterator[int]:
    """Where the tags that end within `tail` say that they start, counted from its start. That may be before it."""
    for end in _ENDS.finditer(tail):
        if end["ape"]:
            start = end.end() - int.from_bytes(end["ape"], "little")
            yield from (start, start - _APE_FRAMING)  # The size leaves out the header, if there is one.
        elif end["lyrics"]:
            yield end.start() - int(end["lyrics"])
        else:
            yield end.end() - id3v2_size(b"ID3" + end["id3"])


def after_bare_ape(read: Read, at: int) -> int:
    """The end of an APE tag that starts at `at` and has only a footer, or else `at`."""
    data = read(at, _BLOCK)
    footer = data.find(_APE)
    size = int.from_bytes(data[footer + 12 : footer + 16], "little")
    return at + size if footer >= 0 and size == footer + _APE_FRAMING else at


def _size(read: Read, at: int) -> int:
    head = read(at, _APE_FRAMING)
    if head.startswith(b"\0"):
        data = read(at, _ZEROS)
        return len(data) - len(data.lstrip(b"\0"))
    if head.startswith(b"TAG+") and read(at + _ID3V1_EXTENSION, 3) == b"TAG":
        return _ID3V1_EXTENSION
    if head.startswith(_APE) and len(head) < _APE_FRAMING:
        return 0
    if head.startswith(_APE) and not head[23] & _APE_IS_HEADER:  # A footer, whose tag lies before it.
        return _APE_FRAMING
    return _lyrics_size(read, at) if head.startswith(b"LYRICSBEGIN") else tag_size(head)


def _lyrics_size(read: Read, at: int) -> int:
    for most in (1 << 8, 1 << 14, _LONGEST_LYRICS):
        data = read(at, most)
        if ends := [data.find(end) + len(end) for end in (b"LYRICS200", b"LYRICSEND") if end in data]:
            return min(ends)
    return 0
