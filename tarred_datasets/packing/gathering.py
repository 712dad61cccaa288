"""Clips as a source gives them, each checked before anything is written."""

import math
import os
import stat
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS, first_of, is_set, number_in
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.clip_table import ClipTable
from tarred_datasets.packing.clips import Clip, ClipBytes, listing
from tarred_datasets.packing.conversion import Conversion
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.measuring import measure
from tarred_datasets.storage.files import File

_REWRITTEN = frozenset([*PATH_KEYS[:2], "shard_id"])


@dataclass
class Gathered:
    """Clips as they are found, with what is left out by reason and every fault."""

    rename: Mapping[str, str]
    drop: Collection[str]
    clips: ClipTable
    filtered: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # With the settings, they tell one command from another.
    keys: set[str] = field(default_factory=set)

    def renamed(self, record: Mapping[str, object]) -> Record:
        if not (self.rename or self.drop):
            return dict(zip(map(str, record), record.values(), strict=True))
        self.keys.update(map(str, record))
        kept = {str(key): value for key, value in record.items() if key not in self.drop and key not in self.rename}
        return kept | {new: record[old] for old, new in self.rename.items() if old in record}

    def add_file(self, record: Record, place: str, folders: Sequence[str]) -> None:
        """A line whose audio is a loose file: in one of `folders`, or else in the working folder."""
        try:
            if not self.skips(record):
                written = first_of(record, PATH_KEYS)
                if not isinstance(written, str) or not written:
                    raise ManifestError("it has no 'audio_filepath'. Add the clip's path as text.")
                if isinstance(text := record.get("text_filepath"), str):
                    record["text_filepath"] = _find(text, folders).location
                file = _find(written, folders)
                self.add(record, place, os.path.expanduser(written), ClipBytes(file, "", 0, file.size))
        except ManifestError as error:
            self.faults.append(f"{place}: {error}")

    def skips(self, record: Record) -> bool:
        if skipped := is_set(record.get("_skipme")):
            self.filtered["_skipme"] += 1
        return skipped

    def add(self, record: Record, place: str, written: str, source: ClipBytes) -> None:
        if not source.size:
            raise ManifestError(f"{written!r} is empty. Replace the file, or remove the line.")
        offset, duration = _seconds(record, ("offset",)), _seconds(record, DURATION_KEYS)
        kept = {key: value for key, value in record.items() if key not in _REWRITTEN}
        self.clips.add(Clip(written, source, offset, duration, kept, place))

    def finish(self, workers: Executor, skip_bad: bool, conversion: Conversion) -> None:
        """Measure missing durations. Raise with a list of every fault or, with `skip_bad`, warn with it."""
        unknown = {*self.rename, *self.drop} - self.keys
        if self.keys and unknown:
            raise ValueError(
                f"rename and drop must name columns that exist, got {min(unknown)!r}; there are {sorted(self.keys)}"
            )
        self.faults += measure(self.clips, workers, skip_bad, conversion)
        if self.faults and not skip_bad:
            raise ManifestError(listing(self.faults, "cannot be packed, so nothing was written"))
        if self.faults:
            warnings.warn(listing(self.faults, "are left out"), stacklevel=4)
            self.filtered["bad"] = len(self.faults)


def _find(written: str, folders: Sequence[str]) -> File:
    for path in _candidates(written, folders):
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            return File(os.path.abspath(path), status.st_size, status.st_mtime_ns)
    raise ManifestError(f"{written!r} is neither beside the manifest nor in the working folder. Correct the path.")


def _candidates(written: str, folders: Sequence[str]) -> Iterator[str]:
    for spelling in _spellings(written):
        for folder in folders:
            yield os.path.join(folder, spelling)
        yield os.path.expanduser(spelling)


def _spellings(written: str) -> Iterator[str]:
    yield written
    slashed = written.strip().replace("\\", "/")
    yield from (slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))


def _seconds(record: Record, keys: Sequence[str]) -> float:
    """The first of the keys that the line has, or 0."""
    seconds = 0.0 if record.keys().isdisjoint(keys) else number_in(record, keys)
    return 0.0 if math.isnan(seconds) else seconds
