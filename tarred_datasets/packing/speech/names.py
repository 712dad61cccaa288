"""Member names that are short and unique, and that NeMo's readers can all match."""

import hashlib
import itertools
import os
import re
from collections.abc import Callable
from functools import lru_cache

from tarred_datasets.formats.tar import clean_name
from tarred_datasets.packing.scratch import Scratch, as_key

_LONGEST_STEM = 80  # Bytes. With its number and extension, a name fits a plain tar header.
_UNSAFE = re.compile(r"[/.\x00-\x1f\x7f]|-(?=sub)")  # To NeMo a dot ends the key, and "-sub" marks a segment.
_EXTENSIONS = {"": "wav", "wave": "wav", "sph": "nist", "aif": "aiff", "aifc": "aiff", "oga": "ogg"}


class TakenStems:
    """The stems that members have, on disk and whatever their case."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._table = scratch.table("stem BLOB PRIMARY KEY, last_number INTEGER", "WITHOUT ROWID")
        self._insert = f"INSERT OR IGNORE INTO {self._table} VALUES (?, 1)"

    def take(self, stem: str) -> bool:
        """Return whether it was free."""
        return self._scratch.execute(self._insert, (as_key(stem.lower()),)).rowcount > 0

    def take_like(self, stem: str) -> str:
        """The stem itself if it is free, and otherwise the stem with a number."""
        if self.take(stem):
            return stem
        key = as_key(stem.lower())
        (last,) = self._scratch.column(f"SELECT last_number FROM {self._table} WHERE stem = ?", key)
        number = next(own for own in itertools.count(last + 1) if self.take(f"{stem}-{own}"))
        self._scratch.execute(f"UPDATE {self._table} SET last_number = ? WHERE stem = ?", (number, key))
        return f"{stem}-{number}"


class Namer:
    """Flattens a path as NeMo does (`a.b/c.wav` becomes `a_b_c.wav`), less the folder that absolute paths share."""

    def __init__(self, common: str, taken: TakenStems, converted: Callable[[str], str]) -> None:
        """`converted` gives a member's extension from its file's."""
        self._common = common
        self._taken = taken
        self._extension = lru_cache(lambda own: converted(_usual(own)))

    def name(self, path: str, ending: str) -> str:
        """A name that no earlier call has given, even without its extension or on a file system that ignores case.

        `ending` follows the stem.
        """
        relative = clean_name(os.path.normpath(path).removeprefix(self._common) if path.startswith("/") else path)
        stem, extension = os.path.splitext(relative)
        stem = _UNSAFE.sub("_", stem.replace("../", "")).strip("_") or "clip"
        stem += ending
        if len(encoded := stem.encode()) > _LONGEST_STEM:
            stem = f"{hashlib.sha256(encoded).hexdigest()[:8]}_{encoded[9 - _LONGEST_STEM :].decode(errors='ignore')}"
        return f"{self._taken.take_like(stem)}.{self._extension(extension)}"


def _usual(extension: str) -> str:
    own = extension[1:].lower() if re.fullmatch(r"\.[A-Za-z0-9]{1,5}", extension) else ""
    return _EXTENSIONS.get(own, own)
