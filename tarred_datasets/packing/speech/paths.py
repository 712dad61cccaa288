"""The file that a line means by a path."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterator, Sequence

from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.packing.speech.clips import AudioFile, ClipBytes
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import PathLike

WORKING_FOLDER = ""

_PLACEHOLDER = re.compile(r"(?:\$[\w.]+|\$?\{\w+\})/+")  # SpeechBrain's $data_root/ and {data_root}/.


class Finder:
    """Every folder is tried with the path as it is written, before any is tried with another spelling."""

    def __init__(self, data_root: PathLike | None) -> None:
        self._roots = [] if data_root is None else [os.path.expanduser(data_root)]
        if not all(map(os.path.isdir, self._roots)):
            raise ConfigError(f"data_root must be a local folder, got {os.fspath(data_root or '')!r}. Check the path.")

    @property
    def has_root(self) -> bool:
        return bool(self._roots)

    def find(self, written: str, folders: Sequence[str]) -> AudioFile:
        if (found := self.look_for(written, folders)) is None:
            raise ManifestError(self.absence(written))
        return found

    def look_for(self, written: str, folders: Sequence[str]) -> AudioFile | None:
        for name, spelling in _spellings(written):
            for folder in (*self._roots, *folders):
                path = os.path.join(folder, spelling) if folder else os.path.expanduser(spelling)
                try:
                    status = os.stat(path)
                except (OSError, ValueError):
                    continue
                if stat.S_ISREG(status.st_mode):
                    file = File(os.path.abspath(path), status.st_size, status.st_mtime_ns)
                    return AudioFile(os.path.expanduser(name), ClipBytes(file, "", 0, file.size))
        return None

    def absence(self, written: str) -> str:
        places = "".join(f"in {root} nor " for root in self._roots) + "beside the manifest nor in the working folder"
        is_rooted = self.has_root or os.path.isabs(written)
        return f"{written!r} is neither {places}. Correct the path{'' if is_rooted else ', or give --data-root'}."


def names_a_file(path: PathLike) -> bool:
    """A broken link counts, so that an optional file that is lost is reported and not passed over."""
    return os.path.lexists(path) and not os.path.isdir(path)


def _spellings(written: str) -> Iterator[tuple[str, str]]:
    """What to name the member after, and what to look for."""
    yield written, written
    slashed = written.strip().replace("\\", "/")
    for spelling in (slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
        yield written, spelling
    if placeholder := _PLACEHOLDER.match(slashed):
        yield slashed[placeholder.end() :], slashed[placeholder.end() :]
