"""The pages of manifests, stored beside them as `tarred_index/catalog_NAME.arrow`, so that nobody has to parse them.

NAME is a hash of the manifests' paths from their folder. `catalog_NAME.json` says what content the pages are for.
"""

import contextlib
import hashlib
import json
import logging
import posixpath
from collections.abc import Sequence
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
from tarred_datasets.storage.blocks import BlockFile
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.files import File, stream
from tarred_datasets.storage.threads import in_threads
from tarred_datasets.storage.writing import Folder

FORMAT_VERSION = 1

_ALWAYS_READ = 64 << 20  # Local manifests up to this size in all get no stamps, so equal data gives equal files.
_THREADS = 16

logger = logging.getLogger("tarred_datasets")


def load(files: Sequence[File], storage: Storage) -> StoredPages | None:
    """None if there are no pages that this release reads, or if the manifests have changed since."""
    if any(file.size < 0 for file in files):
        return None
    location = urls.join(_folder_of(files), _name_of(files))
    if not (data := storage.read_small(_with_suffix(location, ".json"))):
        return None
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError, OSError, ShardError):
        stored = json.loads(data)
        if stored["format"] == FORMAT_VERSION and _are_unchanged(files, stored, storage):
            tables = _with_suffix(location, ".arrow")
            source = Path(tables) if urls.is_local(tables) else storage.describe(tables)
            blocks = BlockFile.if_sound(source, "Remove it, and run `tarred index`.")
            if blocks and blocks.checksum == stored["tables"]:
                return StoredPages(blocks, stored["tars"])
    logger.warning("The stored catalog of %s does not fit it, and is not used. Run `tarred index`.", files[0].location)
    return None


def save(files: Sequence[File], pages: StoredPages, tars: str | None, storage: Storage) -> None:
    """`tars` is from `describe_tars`, for pages that are grouped by the tars' members."""
    folder, name = Folder(_folder_of(files), storage), _name_of(files)
    has_stamps = any(file.origin for file in files) or sum(file.size for file in files) > _ALWAYS_READ
    stored = {
        "format": FORMAT_VERSION,
        "tables": pages.blocks.checksum,
        "tars": tars,
        "sizes": [file.size for file in files],
        "checksums": _checksums(files),
        "stamps": [_stamp(file) if has_stamps else None for file in files],
    }
    with folder.create(f"{name}.arrow") as file:
        file.writelines(pages.blocks.pieces())
    folder.write(f"{name}.json", json.dumps(stored, separators=(",", ":")).encode())


def describe_tars(files: Sequence[File], tars: Sequence[File]) -> str:
    """What tells these tars from others, wherever they and the manifests are moved."""
    return _hash([_relative(files, tars), [tar.size for tar in tars]])


def _folder_of(files: Sequence[File]) -> str:
    parent = urls.parent(files[0].address)
    return urls.join(urls.parent(parent) if urls.base_name(parent) == "sharded_manifests" else parent, FOLDER)


def _name_of(files: Sequence[File]) -> str:
    return f"catalog_{_hash(_relative(files, files))}"


def _with_suffix(location: str, suffix: str) -> str:
    return urls.join(urls.parent(location), urls.base_name(location) + suffix)


def _relative(manifests: Sequence[File], files: Sequence[File]) -> list[str]:
    home = home_of(urls.split_query(manifests[0].location)[0]) + "/"
    paths = (urls.split_query(file.location)[0] for file in files)
    return [path[len(home) :] if path.startswith(home) else posixpath.relpath(path, home) for path in paths]


def _hash(described: object) -> str:
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def _stamp(file: File) -> object:
    """What the file system or the server changes when the file is written."""
    return (file.origin.facts.version if isinstance(file.origin, Remote) else file.version) or None


def _are_unchanged(files: Sequence[File], stored: dict[str, Any], storage: Storage) -> bool:
    """A file whose stamp is another, as after a copy, is read once for its checksum."""
    if stored["sizes"] != [file.size for file in files]:
        return False
    known = zip(files, stored["stamps"], stored["checksums"], strict=True)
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
