"""Many URLs to a folder at once."""

import contextlib
import hashlib
import itertools
import os
import re
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rich.progress import Progress

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError, ShardError, TarredError
from tarred_datasets.formats.text_files import read_utf8
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch import locks
from tarred_datasets.storage.fetch.origins import Remote
from tarred_datasets.storage.fetch.retries import background
from tarred_datasets.storage.patterns import Kind, PathLike, Paths
from tarred_datasets.storage.progress import bars
from tarred_datasets.storage.threads import thread_pool

_ANY = Kind("file", ("",), ShardError)
_ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256", 128: "sha512"}
_PARTIAL = re.compile(r"\.(.+)\.\w{12}\.partial")
_LISTED = re.compile(r"(?P<digest>[0-9a-fA-F]+) [ *]?(?P<name>.+)")


def download(
    sources: Paths,
    out: PathLike,
    *,
    checksums: Mapping[str, str] | PathLike | None = None,
    workers: int = 8,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> list[str]:
    """Fetch many URLs into a folder at once.

    Sizes are checked, and no file is overwritten. Running it again keeps the finished files and resumes the partial
    ones, where a checksum or the server's ETag or date would show a change. Several processes may run it at once.

    Args:
        sources: A URL or a pattern of URLs, or a list of them.
        out: The local folder. Files keep any folders that are needed to tell their URLs apart.
        checksums: A dict from names to hex digests, or a file or URL as `sha256sum` or `md5sum` writes it. It must then
            list every file.
        workers: The number of files to fetch at a time.
        storage_options: The settings for servers, as for `td.TarredDataset`.
        progress: Whether to show progress bars.

    Returns:
        The paths of the files, in the order of their URLs.

    Raises:
        ShardError: Some downloads failed. It lists them, and is raised once all the others are done.

    Example:
        ```python
        paths = td.download("https://example.org/set/audio_{0..511}.tar", "data/set", checksums="SHA256SUMS")
        ```
    """
    storage, folder = Storage(storage_options=storage_options), Path(out).expanduser().absolute()
    locations = list(dict.fromkeys(storage.locations(sources, _ANY)))
    if local := [location for location in locations if not urls.is_url(location)]:
        raise ValueError(f"sources must be URLs, got {urls.shown(local[0])!r}")
    names, digests = _names(locations), _digests(checksums, storage)
    expected = [next((digests[end] for end in _endings(location) if end in digests), None) for location in locations]
    unlisted = [name for name, digest in zip(names, expected, strict=True) if not digest]
    if checksums is not None and unlisted:
        raise ConfigError(f"The checksums have none for {unlisted[0]!r}. Add it.")

    cancel, partials = threading.Event(), _partials({(folder / name).parent for name in names})
    with bars(progress, of_bytes=True) as shown, thread_pool(arguments.whole("workers", workers, 1)) as pool:

        def fetch(location: str, name: str, digest: str | None) -> str | None:
            background.cancel = cancel
            try:
                _fetch(storage.remote(location), folder / name, digest, partials[folder / name], shown)
            except TarredError as error:
                return str(error)
            except IsADirectoryError:
                return f"{urls.shown(location)} is a folder. Add /** for all of its files."
            except OSError as error:
                return f"{folder / name} cannot be written: {error.strerror}. Check the space and permissions."
            return None

        try:
            faults = [fault for fault in pool.map(fetch, locations, names, expected) if fault]
        finally:
            cancel.set()
            pool.shutdown(cancel_futures=True)
    if faults:
        raise ShardError("\n".join([f"{len(faults)} of {len(names)} downloads failed; the rest are done:", *faults]))
    return [str(folder / name) for name in names]


def _parts(url: str) -> list[str]:
    path = urls.shown(url).partition("://")[2]
    return [part for part in (unquote(path) if urls.is_http(url) else path).split("/") if part not in ("", ".", "..")]


def _endings(url: str) -> list[str]:
    """The ways in which a list of checksums may name a URL, the longest first."""
    return ["/".join(_parts(url)[start:]) for start in range(len(_parts(url)))]


def _names(locations: list[str]) -> list[str]:
    """Each URL's path below the folder that they all share."""
    paths = list(map(_parts, locations))
    columns = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
    names = ["/".join(path[shared:]) for path in paths]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"Several URLs would be saved as {repeated[0]!r}. Download them to different folders.")
    return names


def _digests(checksums: Mapping[str, str] | PathLike | None, storage: Storage) -> dict[str, str]:
    if isinstance(checksums, str | os.PathLike):
        listed = read_utf8(os.path.expanduser(checksums), storage, ConfigError)
        # A name that is not UTF-8 matters only if that file is wanted, which then has no checksum.
        entries = (_LISTED.fullmatch(line.decode(errors="replace")) for line in listed.splitlines())
        checksums = {entry["name"]: entry["digest"] for entry in entries if entry}
    digests = {name.removeprefix("./"): own.rpartition(":")[2].lower() for name, own in (checksums or {}).items()}
    if unknown := [name for name, digest in digests.items() if len(digest) not in _ALGORITHMS]:
        raise ValueError(f"the checksum of {unknown[0]!r} must be MD5, SHA-1, SHA-256 or SHA-512 in hex")
    return digests


def _partials(folders: set[Path]) -> defaultdict[Path, list[Path]]:
    """What earlier runs have left of each file, in any version."""
    found = defaultdict[Path, list[Path]](list)
    for folder in folders:
        for path in folder.glob(".*.partial"):
            if match := _PARTIAL.fullmatch(path.name):
                found[folder / match[1]].append(path)
    return found


def _fetch(remote: Remote, path: Path, digest: str | None, earlier: list[Path], shown: Progress) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Its name holds the object's version, so the bytes of two versions are never joined.
    partial, size = path.with_name(f".{path.name}.{remote.key[-12:]}.partial"), remote.facts.size
    if size < 0 and digest is None:
        warnings.warn(f"The server gives no size for {path.name!r}, so only a checksum could check it.", stacklevel=1)
    lock = path.with_name(f".{path.name}.lock")
    with open(lock, "ab") as held, locks.turn(held.fileno()) as is_ours:
        if not is_ours:
            raise ShardError(f"{path} is being downloaded by a process that seems suspended. Resume or end that one.")
        if not path.exists():
            for other in earlier:
                if other != partial:
                    other.unlink(missing_ok=True)
            if not remote.facts.version and digest is None:  # Nothing would show that the object has changed since.
                partial.unlink(missing_ok=True)
            with open(partial, "ab") as out:
                start = out.tell() if out.tell() <= size else out.truncate(0)
                task = shown.add_task(ascii(path.name)[1:-1], total=size if size >= 0 else None, completed=start)
                with contextlib.closing(remote.stream(start, size)) as pieces:
                    for piece in pieces:
                        shown.advance(task, out.write(piece))
                shown.remove_task(task)
            if fault := _mismatch(partial, size, digest):
                partial.unlink()
                raise ShardError(f"What {urls.shown(remote.url)} gave {fault}. Check the checksum, and try again.")
            partial.replace(path)
        elif fault := _mismatch(path, size, digest):
            raise ShardError(f"{path} exists already, and {fault}. Remove it to download it again.")
        lock.unlink(missing_ok=True)  # With the file there, nobody needs to be kept out.


def _mismatch(path: Path, size: int, digest: str | None) -> str | None:
    if 0 <= size != path.stat().st_size:
        return f"has {path.stat().st_size} bytes where the server has {size}"
    if digest is None:
        return None
    with open(path, "rb") as data:
        found = hashlib.file_digest(data, _ALGORITHMS[len(digest)]).hexdigest()
    return None if found == digest else f"has the {_ALGORITHMS[len(digest)]} {found}, not {digest}"
