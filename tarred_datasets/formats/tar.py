"""A scanner for ustar, GNU and PAX archives that reads only headers and never stops silently.

Python's `tarfile` takes a damaged header, or a file cut between two members, for the end of the archive.
"""

import posixpath
import unicodedata
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.formats import signatures

BLOCK = 512
MAX_EXTENDED_HEADER = 1 << 20

_ZEROS = bytes(BLOCK)
_READ_AHEAD = 3 * BLOCK  # A PAX header, its records and the header that they describe.
_SEARCH_CHUNK = 1 << 20
_REGULAR = b"0\x007"
_HARD_LINK = ord("1")
_SYMBOLIC_LINK = ord("2")
_MOST_HOPS = 40  # As on Linux.
_SPARSE = ord("S")
_WITHOUT_DATA = b"123456"
_PAX = b"xX"
_GNU_NAME = ord("L")
_GNU_LINK = ord("K")


@dataclass
class TarIndex:
    """The regular files of an archive, in order, and the first fault met (empty if there is none).

    `links` has each symbolic link, with the position of the file that it leads to, or None if that is not in here.
    """

    names: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    damage: str = ""
    links: dict[str, int | None] = field(default_factory=dict)


def clean_name(name: str) -> str:
    """The one spelling of a path: NFC, forward slashes, no leading `./` or `/`."""
    if not name.isascii():
        name = unicodedata.normalize("NFC", name)
    if "/" in name or "\\" in name:
        name = posixpath.normpath(name.replace("\\", "/")).lstrip("/")
    return name


def scan(read: Callable[[int, int], bytes], size: int) -> TarIndex:
    """Index an archive of `size` bytes. Past a damaged header the scan goes on at the next sound one."""
    return _Scanner(read, size).run()


class _Scanner:
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._index = TarIndex()
        self._buffer, self._buffer_start = b"", 0
        self._extended: dict[bytes, bytes] = {}
        self._links: list[tuple[int, str]] = []
        self._symbolic: dict[str, str] = {}

    def run(self) -> TarIndex:
        position: int | None = 0
        while position is not None:
            header = self._bytes(position, BLOCK)
            if header == _ZEROS:
                position = self._after_end_marker(position)
            elif is_header(header):
                try:
                    following = self._entry(header, position)
                except ValueError:
                    following = self._after_damage(position)
                position = following
            elif len(header) == BLOCK or position == 0:
                position = self._after_damage(position)
            else:
                self._fault(f"ends at byte {self._size}{self._after()}, without an end-of-archive marker", "truncated")
                break
        self._resolve_links()
        self._resolve_symbolic_links()
        return self._index

    def _entry(self, header: bytes, position: int) -> int | None:
        kind = header[156]
        start = position + BLOCK
        size = _number(header[124:136])
        if kind in _PAX or kind in (_GNU_NAME, _GNU_LINK):
            if size > MAX_EXTENDED_HEADER:
                raise ValueError("oversized extended header")
            if start + size <= self._size:
                self._extend(kind, self._bytes(start, size))
            return start + _padded(size)

        extended, self._extended = self._extended, {}
        name = _text(extended.get(b"path") or _header_name(header))
        size = 0 if kind in _WITHOUT_DATA else int(extended.get(b"size", size))
        if size < 0:
            raise ValueError("negative size")
        if start + size > self._size:
            self._fault(f"ends at byte {self._size}, inside {name!r}, which runs to {start + size}", "truncated")
            return None
        if kind == _SPARSE or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
            self._note(f"stores {name!r} as a sparse file. Pack it again without tar's --sparse.")
        elif kind == _SYMBOLIC_LINK:
            raw = _link_target(header, extended)
            # An absolute target lies outside, whatever the archive holds under the same name.
            inside = clean_name(posixpath.join(posixpath.dirname(name), _text(raw)))
            self._symbolic[name] = "/" if raw.startswith(b"/") else inside
        elif kind in _REGULAR or kind == _HARD_LINK:
            if kind == _HARD_LINK:
                self._links.append((len(self._index.names), _text(_link_target(header, extended))))
            self._index.names.append(name)
            self._index.starts.append(start)
            self._index.sizes.append(size)
        return start + _padded(size)

    def _extend(self, kind: int, data: bytes) -> None:
        if kind not in _PAX:
            self._extended[b"path" if kind == _GNU_NAME else b"linkpath"] = data.partition(b"\0")[0]
            return
        at = 0
        while at < len(data) and data[at]:  # Each record is "<length> <key>=<value>\n".
            space = data.index(b" ", at)
            end = at + int(data[at:space])
            if not space < end <= len(data):
                raise ValueError("bad record length")
            key, _, value = data[space + 1 : end - 1].partition(b"=")
            self._extended[key] = value
            at = end

    def _after_end_marker(self, position: int) -> int | None:
        """Only zeros, or another archive (as `cat` leaves it), may follow the marker."""
        for at in range(position, self._size, _SEARCH_CHUNK):
            chunk = self._bytes(at, _SEARCH_CHUNK)
            if rest := len(chunk.lstrip(b"\0")):
                following = (at + len(chunk) - rest) // BLOCK * BLOCK
                if following >= position + 2 * BLOCK and is_header(self._bytes(following, BLOCK)):
                    return following
                return self._after_damage(position)
        return None

    def _after_damage(self, position: int) -> int | None:
        self._extended = {}
        if position == 0 and (kind := _other_kind(self._bytes(0, BLOCK))):
            self._note(f"does not start with a tar header: it is {kind}. Check the path, or pack the data into tars.")
        if position == 0:
            self._fault("does not start with a tar header", "damaged, empty or not a tar")
        self._fault(f"has a bad header at byte {position}{self._after()}", "damaged")
        for at in range(position + BLOCK, self._size, _SEARCH_CHUNK):
            chunk = self._bytes(at, _SEARCH_CHUNK)
            for block in range(0, len(chunk), BLOCK):
                if chunk.startswith(b"ustar", block + 257) and is_header(chunk[block : block + BLOCK]):
                    return at + block
        return None

    def _resolve_links(self) -> None:
        """Give each hard link its target's bytes. A link to its own name, or to nothing, is no member."""
        index = self._index
        first = {name: at for at, name in reversed(list(enumerate(index.names)))} if self._links else {}
        useless = []
        for at, target in self._links:
            source = first.get(target, at)
            index.starts[at], index.sizes[at] = index.starts[source], index.sizes[source]
            if source >= at or target == index.names[at]:
                useless.append(at)
        for at in reversed(useless):
            del index.names[at], index.starts[at], index.sizes[at]

    def _resolve_symbolic_links(self) -> None:
        positions = {name: at for at, name in enumerate(self._index.names)} if self._symbolic else {}
        for name, target in self._symbolic.items():
            for _ in range(_MOST_HOPS):
                if target in positions or target not in self._symbolic:
                    break
                target = self._symbolic[target]
            if name not in positions:
                self._index.links[name] = positions.get(target)

    def _bytes(self, start: int, size: int) -> bytes:
        at = start - self._buffer_start
        if at < 0 or at + size > len(self._buffer):
            count = min(max(size, _READ_AHEAD), self._size - start)
            self._buffer = self._read(start, count) if count > 0 else b""
            self._buffer_start = start
            at = 0
        return self._buffer[at : at + size]

    def _after(self) -> str:
        return f", after {self._index.names[-1]!r}" if self._index.names else ""

    def _fault(self, what: str, state: str) -> None:
        self._note(f"{what}. The shard is {state}; copy or pack it again.")

    def _note(self, damage: str) -> None:
        self._index.damage = self._index.damage or damage


def _other_kind(head: bytes) -> str:
    """What the file is instead. A tar that is cut within its first member's name only looks like text."""
    may_be_a_name = len(head) <= 100 and b"\n" not in head
    return signatures.binary_kind(head) or ("" if may_be_a_name else signatures.text_kind(head))


def is_header(header: bytes) -> bool:
    if len(header) < BLOCK:
        return False
    try:
        stored = _number(header[148:156])
    except ValueError:
        return False
    # The checksum is the sum of the bytes, with its own field as spaces. Adler-32 adds bytes ten times faster than
    # `sum` does, and is exact for the sums that fit its modulus; the rest, and old signed sums, go the slow way.
    blanked = header[:148] + b"        " + header[156:]
    if stored == (zlib.adler32(blanked) & 0xFFFF) - 1:
        return True
    return stored in (sum(blanked), sum(memoryview(blanked).cast("b")))


def _number(digits: bytes) -> int:
    value = int.from_bytes(digits[1:]) if digits[0] == 0x80 else int(digits.strip(b"\0 ") or b"0", 8)
    if value < 0:
        raise ValueError("negative number")
    return value


def _header_name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header.startswith(b"ustar\0", 257):
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _link_target(header: bytes, extended: dict[bytes, bytes]) -> bytes:
    return extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]


def _text(raw: bytes) -> str:
    try:
        return clean_name(raw.decode())
    except UnicodeDecodeError:
        return clean_name(raw.decode("latin-1"))


def _padded(size: int) -> int:
    return ceil_div(size, BLOCK) * BLOCK
