"""The pages of manifests, stored beside them as `tarred_index/catalog_NAME.arrow`, so that nobody has to parse them.

NAME is a hash of the manifests' paths from their folder. `catalog_NAME.json` says what content the pages are for.
"""

import contextlib
import hashlib
import json
import logging
import posixpath
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from tarred_datasets.catalogs.nemo.manifest import home_of
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.stored_index import FOLDER
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockFile, BlockWriter, Write
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.files import File, stream
from tarred_datasets.storage.threads import in_threads
from tarred_datasets.storage.writing import Folder

FORMAT_VERSION = 1

# Manifests that are quick to read get no stamps and are always checked by content, so equal data gives equal files.
_ALWAYS_READ = 64 << 20
_ALWAYS_FETCHED = 1 << 20
_THREADS = 16

logger = logging.getLogger("tarred_datasets")


class StoredCatalog:
    """That of these manifests, whether or not there is one yet."""

    def __init__(self, files: Sequence[File], storage: Storage) -> None:
        self._files, self._storage = files, storage
        parent = urls.parent(files[0].address)
        self._folder = urls.join(
            urls.parent(parent) if urls.base_name(parent) == "sharded_manifests" else parent, FOLDER
        )
        name = f"catalog_{_hash(_relative(files, files))}"
        self._tables, self._note = f"{name}.arrow", f"{name}.json"

    def load(self, to_keep: bool = False) -> StoredPages | None:
        """None if there are no pages that this release reads, or if the manifests have changed since.

        Pages that are `to_keep` for later runs are checked against the manifests' bytes, whatever their times say.
        """
        if any(file.size < 0 for file in self._files):
            return None
        if not (data := self._storage.read_small(urls.join(self._folder, self._note))):
            return None
        with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError, OSError, ShardError):
            note, tables = json.loads(data), urls.join(self._folder, self._tables)
            if note["format"] == FORMAT_VERSION and (
                note["checksums"] == self.content if to_keep else _are_unchanged(self._files, note, self._storage)
            ):
                source = Path(tables) if urls.is_local(tables) else self._storage.describe(tables)
                blocks = BlockFile.if_sound(source, "Remove it, and run `tarred index`.")
                if blocks and blocks.checksum == note["tables"]:
                    return StoredPages(blocks, note["tars"])
        if not to_keep:
            name = self._files[0].location
            logger.warning("The stored catalog of %s does not fit it, and is not used. Run `tarred index`.", name)
        return None

    def save(self, write: Write, tars: str | None = None) -> None:
        """`tars` is from `describe_tars`, for pages that are grouped by the tars' members."""
        # The content is taken first, so that an edit while the manifests are parsed is noticed later.
        folder, content = Folder(self._folder, self._storage), self.content
        with folder.create(self._tables) as file:
            write(writer := BlockWriter(file, Path(folder.location) if folder.is_local else None))
            checksum = writer.finish()
        self.stamp(checksum, tars, content)

    def stamp(self, checksum: int, tars: str | None, content: list[int]) -> None:
        """Note that the tables with this checksum are for manifests of that content."""
        files, folder = self._files, Folder(self._folder, self._storage)
        has_stamps = not _are_quick_to_read(files)
        note = {
            "format": FORMAT_VERSION,
            "tables": checksum,
            "tars": tars,
            "sizes": [file.size for file in files],
            "checksums": content,
            "stamps": [_stamp(file) if has_stamps else None for file in files],
        }
        if (data := json.dumps(note, separators=(",", ":")).encode()) != folder.read(self._note):
            folder.write(self._note, data)

    @cached_property
    def content(self) -> list[int]:
        """The CRC-32 of each manifest."""
        return _checksums(self._files)


def describe_tars(files: Sequence[File], tars: Sequence[File]) -> str:
    """What tells these tars from others, wherever they and the manifests are moved."""
    return _hash([_relative(files, tars), [tar.size for tar in tars]])


def _relative(manifests: Sequence[File], files: Sequence[File]) -> list[str]:
    home = home_of(urls.split_query(manifests[0].location)[0]) + "/"
    paths = (urls.split_query(file.location)[0] for file in files)
    return [path[len(home) :] if path.startswith(home) else posixpath.relpath(path, home) for path in paths]


def _hash(described: object) -> str:
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def _are_quick_to_read(files: Sequence[File]) -> bool:
    size = sum(file.size for file in files)
    if any(file.origin for file in files):
        return size <= _ALWAYS_FETCHED and len(files) <= _THREADS
    return size <= _ALWAYS_READ


def _stamp(file: File) -> object:
    """What the file system or the server changes when the file is written."""
    return (file.origin.facts.version if isinstance(file.origin, Remote) else file.version) or None


def _are_unchanged(files: Sequence[File], note: dict[str, Any], storage: Storage) -> bool:
    """A file whose stamp is another, as after a copy, is read once for its checksum."""
    if note["sizes"] != [file.size for file in files]:
        return False
    known = zip(files, note["stamps"], note["checksums"], strict=True)
    doubtful = [(file, checksum) for file, stamp, checksum in known if stamp is None or stamp != _stamp(file)]
    if not doubtful:
        return True
    own, expected = map(list, zip(*doubtful, strict=True))
    found = storage.cache.table("checksums", own, lambda: pa.table({"crc": _checksums(own)}), quiet=True)
    return bool(found.table["crc"].to_pylist() == expected)


def _checksums(files: Sequence[File]) -> list[int]:
    def of(file: File) -> int:
        checksum = 0
        for piece in stream(file):
            checksum = crc32(piece, checksum)
        return checksum

    return in_threads(of, files, _THREADS) if any(file.origin for file in files) else list(map(of, files))
