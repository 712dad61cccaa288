"""Files that appear only when they are complete, on a disk or in an object store."""

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.fetch.retries import Absent
from tarred_datasets.storage.patterns import PathLike

_ATOMIC_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss")
_NAME_IN_PARTIAL = 200  # So many characters of a name are kept in that of its partial file.
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")


@contextlib.contextmanager
def writing_to(path: PathLike) -> Iterator[None]:
    """Around work on a local file or folder: what the system refuses becomes a `ShardError` that names it."""
    try:
        yield
    except OSError as error:
        is_blocked = isinstance(error, FileExistsError | NotADirectoryError)
        remedy = (
            "Move the file or link that is in a folder's place." if is_blocked else "Check the space and permissions."
        )
        raise ShardError(f"{path} cannot be written: {error.strerror}. {remedy}") from error


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    # Others may write the same file.
    partial = path.with_name(f".{path.name[:_NAME_IN_PARTIAL]}.{secrets.token_hex(4)}.partial")
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


class Folder:
    """A folder to write to. Names are relative to it, and may have subfolders."""

    def __init__(self, location: PathLike, storage: Storage | None = None) -> None:
        text = os.fspath(location).removeprefix("file://")
        if urls.is_http(text) or text.startswith(urls.PIPE):
            raise ConfigError(f"{urls.shown(text)} cannot be written to. Give a folder, or an object store's URL.")
        self.storage = storage or Storage()
        self.is_local = not urls.is_url(text)
        self.location = os.path.abspath(os.path.expanduser(text)) if self.is_local else text.removesuffix("/")

    def __str__(self) -> str:
        return urls.shown(self.location)

    def __truediv__(self, name: str) -> str:
        return urls.join(self.location, name)

    def matches(self, pattern: str) -> list[str]:
        """The base names of the files that a glob matches."""
        if self.is_local:
            with writing_to(self.location):
                return [path.name for path in Path(self.location).glob(pattern) if not path.is_dir()]
        with contextlib.suppress(Absent):
            return list(map(urls.base_name, self.storage.store.list(self / pattern)))
        return []

    def names(self, subfolder: str = "") -> list[str]:
        """The files directly in the folder, or in a subfolder."""
        return self.matches(f"{subfolder}/*".lstrip("/"))

    def read(self, name: str) -> bytes | None:
        return self.storage.read_small(self / name)

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def touch(self, name: str) -> None:
        """Make an empty file, which needs no partial one first."""
        if not self.is_local:
            self.write(name, b"")
            return
        with writing_to(self.location):
            Path(self.location).mkdir(parents=True, exist_ok=True)
            Path(self / name).touch()

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        if self.is_local:
            with whole_file(Path(self / name)) as file:
                yield file
            return
        try:
            with tempfile.TemporaryFile() as staged:
                yield staged
                staged.flush()
                self.storage.store.call(self / name, lambda system, path: self._upload(staged, system, path))
        except OSError as error:
            raise ShardError(
                f"{self}/{name} cannot be staged: {error.strerror}. Set TMPDIR to a larger disk."
            ) from None

    def remove(self, name: str) -> None:
        if self.is_local:
            with writing_to(self / name):
                Path(self / name).unlink(missing_ok=True)
            return
        with contextlib.suppress(Absent):
            self.storage.store.call(self / name, lambda system, path: system.rm_file(path))

    def remove_partials(self, *names: str) -> None:
        """Remove what killed writers have left of these files."""
        wanted = {name[:_NAME_IN_PARTIAL] for name in names}
        for name in self.matches(".*.partial") if self.is_local else ():
            if (match := _PARTIAL.fullmatch(name)) and match[1] in wanted:
                self.remove(name)

    def remove_all_partials(self, *subfolders: str) -> None:
        """Remove what killed writers have left of any file, here and in the subfolders. Nobody may be writing."""
        for prefix in ("", *(f"{subfolder}/" for subfolder in subfolders)):
            for name in self.matches(f"{prefix}*.partial"):
                if not self.is_local or _PARTIAL.fullmatch(name):
                    self.remove(prefix + name)

    def _upload(self, staged: BinaryIO, system: Any, path: str) -> None:
        staged.seek(0)
        source = f"/dev/fd/{staged.fileno()}"
        if self.location.partition("://")[0] in _ATOMIC_STORES:
            system.put_file(source, path)
        else:
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
            system.put_file(source, f"{path}.partial")
            system.mv(f"{path}.partial", path)
