"""Two numbers by which a pack's metadata knows each of its tars, under any name and in any compression."""

import json
import posixpath
import zlib
from collections.abc import Iterable, Sequence

from tarred_datasets.catalogs.tokens.store import BORDERS, IDS, MASK, TOKENS
from tarred_datasets.formats.tar_index import Index
from tarred_datasets.storage.files import OpenFiles

PROBED = slice(128, 2048)
"""The bytes of the first chunk that a probe covers: its first tokens, after the header."""


def checksum_stamp(names: Sequence[str], crcs: Sequence[int | None]) -> int:
    """It covers every byte, and needs no read, but only a tar with its stored index has it."""
    return zlib.crc32(_listing(names, crcs))


def probe_stamp(names: Sequence[str], sizes: Sequence[int], probed: bytes) -> int:
    """It covers the size of each member, and `PROBED`."""
    return zlib.crc32(_listing(names, sizes) + probed)


def probe_stamp_of(index: Index) -> int:
    chunks = [(chunk_number(name), at) for name, at in _own(index.names) if name.endswith(TOKENS)]
    with OpenFiles() as files:
        probed = index.member(min(chunks)[1], files).head(PROBED.stop)[PROBED] if chunks else b""
    return probe_stamp(index.names, index.sizes, probed)


def chunk_numbers(names: Iterable[str]) -> list[int]:
    return [chunk_number(name) for name, _ in _own(names) if name.endswith(TOKENS)]


def chunk_number(name: str) -> int:
    """-1 for a name that the packer does not give."""
    digits = name.removeprefix("chunk_").removesuffix(TOKENS)
    return int(digits) if digits.isdecimal() else -1


def _own(names: Iterable[str]) -> list[tuple[str, int]]:
    """The base name and place of each member of the format, whatever else a tool has put in the tar."""
    bases = enumerate(map(posixpath.basename, names))
    return [(name, at) for at, name in bases if name.endswith((TOKENS, BORDERS, MASK, IDS)) and name[0] != "."]


def _listing(names: Sequence[str], values: Sequence[int | None]) -> bytes:
    return json.dumps(sorted((name, values[at]) for name, at in _own(names))).encode()
