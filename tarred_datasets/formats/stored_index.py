"""The index that lies beside a shard, as `tarred_index/NAME.json`, so that nobody has to scan it."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

from tarred_datasets.errors import ShardError
from tarred_datasets.formats.tar import BLOCK
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.files import File, peek, stream

FORMAT_VERSION = 1
FOLDER = "tarred_index"


@dataclass
class StoredIndex:
    """`size` is the shard's, and `content_size` what it decompresses to, if it is compressed.

    `probes` are the start and CRC-32 of a few blocks, which tell this shard from another of its size. `checksums` has
    each member's CRC-32, if they were taken. `links` are as in `TarIndex`.
    """

    size: int
    content_size: int | None
    probes: list[list[int]]
    names: list[str]
    starts: list[int]
    sizes: list[int]
    checksums: list[int] | None
    links: dict[str, int | None] = field(default_factory=dict)

    def to_json(self) -> bytes:
        fields = asdict(self)
        if not self.links:  # Release 0.1 scans a shard whose index has a field that it does not know.
            del fields["links"]
        return json.dumps({"format": FORMAT_VERSION} | fields, separators=(",", ":")).encode()

    def _is_sound(self) -> bool:
        end = self.size if self.content_size is None else self.content_size
        members = zip(self.names, self.starts, self.sizes, self.checksums or self.sizes, strict=True)
        if not all(type(crc) is int and 0 <= crc < 1 << 32 for crc in self.checksums or ()):
            return False
        if not all(at is None or (type(at) is int and 0 <= at < len(self.names)) for at in self.links.values()):
            return False
        return all(
            type(name) is str and type(start) is type(size) is int and 0 <= start <= start + size <= end < 1 << 62
            for name, start, size, _ in members
        ) and all(type(start) is int and 0 <= start <= self.size for start, _ in self.probes)


def name_of(shard_name: str) -> str:
    return f"{FOLDER}/{shard_name}.json"


def location_of(shard: str) -> str:
    return urls.join(urls.parent(shard), name_of(urls.base_name(shard)))


def probes_of(read: Callable[[int, int], bytes], size: int, starts: Sequence[int] | None) -> list[list[int]]:
    """The first block, and the last member's header; without `starts`, for a compressed shard, its last block."""
    places = sorted({0, max((max(starts) if starts else size) - BLOCK, 0)})
    return [[place, zlib.crc32(read(place, min(BLOCK, size - place)))] for place in places]


def load(shard: File, storage: Storage) -> StoredIndex | None:
    """The index beside the shard, whether or not it still fits. None if there is none that this release reads."""
    return _load(shard, storage) if shard.size >= 0 else None


def has_unusable_checksums(shard: File, storage: Storage) -> bool:
    """Whether checksums lie beside a remote shard that cannot be compared with them, since its size is unknown."""
    if shard.size >= 0 or not urls.is_http(shard.location):
        return False
    with contextlib.suppress(ShardError):
        return (index := _load(shard, storage)) is not None and bool(index.checksums)
    return False


def _load(shard: File, storage: Storage) -> StoredIndex | None:
    if data := storage.read_small(location_of(shard.address)):
        with contextlib.suppress(ValueError, TypeError, AttributeError, LookupError, RecursionError):
            fields = json.loads(data)
            if fields.pop("format") == FORMAT_VERSION and (index := StoredIndex(**fields))._is_sound():
                return index
    return None


def stamp(shard: File) -> list[int] | None:
    """JSON that changes with the index beside a local shard. A remote one would cost a request at every start."""
    if shard.origin is None:
        with contextlib.suppress(OSError):
            status = os.stat(location_of(shard.location))
            return [status.st_size, status.st_mtime_ns]
    return None


def is_older_than(shard: File) -> bool:
    """Whether a local shard was written after its index. Copying it does that too, and so may damage."""
    return shard.origin is None and os.stat(location_of(shard.location)).st_mtime_ns < shard.version


def fits(index: StoredIndex, shard: File) -> bool:
    """Whether the shard has the size, and the first and last header, of the one that was indexed."""
    if index.size != shard.size:
        return False
    # A server without ranges would send the whole shard for the sake of its last header.
    probes = index.probes[:1] if isinstance(shard.origin, Remote) and not shard.origin.facts.ranges else index.probes
    return all(_passes(shard, start, crc) for start, crc in probes)


def _passes(shard: File, start: int, crc: int) -> bool:
    """A remote block that fails is fetched once more, since it may have been damaged on its way."""
    if zlib.crc32(peek(shard, start, BLOCK)) == crc:
        return True
    if not isinstance(shard.origin, Remote) or start >= shard.size:
        return False
    return zlib.crc32(b"".join(stream(shard, start, min(start + BLOCK, shard.size)))) == crc
