"""The clips to pack, each checked before anything is written."""

import math
import os
import stat
import unicodedata
import warnings
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decode import Probe, decode, peek_header, probe
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS, first_of, is_set, number_in
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, ManifestError, ShardError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.conversion import Conversion
from tarred_datasets.packing.executor import Executor
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member

_BATCH, _TOLERANCE = 128, 0.05


class ClipBytes(NamedTuple):
    """The bytes of an audio file: all of `file`, or its member `name`."""

    file: File
    name: str
    start: int
    size: int
    staged: int | None = None  # What tells audio that is staged anew in each run from other audio.
    checksum: int | None = None  # From the shard that it comes from.

    @property
    def identity(self) -> object:
        """JSON that changes when the bytes may have."""
        file = self.file
        return self.staged or [file.location, file.version, file.origin and file.origin.key, self.start, self.size]

    def open(self, files: OpenFiles) -> Member:
        member = Member(files, self.file, self.name, self.start, self.size)
        if self.checksum is not None and self not in _verified:  # A recording may have thousands of segments.
            member.verify(self.checksum)
            _verified.append(self)
        return member


_verified: deque[ClipBytes] = deque(maxlen=64)


class Clip(NamedTuple):
    """A line to be. `written` is the path that its name is made from, and `place` is where it was listed."""

    written: str
    source: ClipBytes
    offset: float
    duration: float
    record: Record
    place: str

    @property
    def extension(self) -> str:
        return self.written.rpartition(".")[2].lower()


@dataclass
class Gathered:
    """Clips as they are found, with what is left out by reason and every fault."""

    rename: Mapping[str, str]
    drop: Collection[str]
    clips: list[Clip] = field(default_factory=list)
    filtered: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # With the settings, they tell one command from another.
    keys: set[str] = field(default_factory=set)

    def renamed(self, record: Mapping[str, object]) -> Record:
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
        offset, duration = (_or_zero(number_in(record, keys)) for keys in (["offset"], DURATION_KEYS))
        kept = {key: value for key, value in record.items() if key not in (*PATH_KEYS[:2], "shard_id")}
        self.clips.append(Clip(written, source, offset, duration, kept, place))

    def finish(self, workers: Executor, skip_bad: bool, conversion: Conversion) -> list[Clip]:
        """Measure missing durations. Raise with a list of every fault or, with `skip_bad`, warn with it."""
        unknown = {*self.rename, *self.drop} - self.keys
        if self.keys and unknown:
            raise ValueError(
                f"rename and drop must name columns that exist, got {min(unknown)!r}; there are {sorted(self.keys)}"
            )
        # A clip can be left out only before the shards are planned, so `skip_bad` has to decode them all now.
        places = [at for at, clip in enumerate(self.clips) if skip_bad or conversion.sliced or not clip.duration]
        batches = [[self.clips[at] for at in places[start : start + _BATCH]] for start in range(0, len(places), _BATCH)]
        measure = partial(_measure, decoding=skip_bad, conversion=conversion)
        results = workers.map("Measuring", measure, batches, list(map(len, batches)))
        for at, result in zip(places, (result for batch in results for result in batch), strict=True):
            if isinstance(result, str):
                self.faults.append(placed(self.clips[at].place, result))
            self.clips[at] = self.clips[at]._replace(duration=0 if isinstance(result, str) else result)
        if self.faults and not skip_bad:
            raise ManifestError(listing(self.faults, "cannot be packed, so nothing was written"))
        if self.faults:
            warnings.warn(listing(self.faults, "are left out"), stacklevel=4)
            self.filtered["bad"] = len(self.faults)
        return [clip for clip in self.clips if clip.duration]


def placed(place: str, fault: object) -> str:
    """The place of a clip from a tar is its member, which most faults name already."""
    return str(fault) if place in str(fault) else f"{place}: {fault}"


def listing(faults: Sequence[str], what: str) -> str:
    return "\n".join([f"{len(faults)} line(s) {what}:", *faults])


def _measure(clips: list[Clip], decoding: bool, conversion: Conversion) -> list[float | str]:
    """Each clip's duration, cut to what there is, or what is wrong with it."""
    results: list[float | str] = []
    convertible: set[ClipBytes] = set()
    with OpenFiles() as files:
        for clip in clips:
            try:
                member = clip.source.open(files)
                there = _decoded_seconds(member, clip.offset, clip.duration) if decoding else _seconds(member, clip)
                if decoding and not conversion.sliced and clip.source not in convertible:
                    # A file is converted whole, so damage anywhere in it would stop the shard.
                    is_whole = not (clip.offset or clip.duration)
                    if not is_whole and conversion.rewrites(member, conversion.extension(clip.extension)):
                        _decoded_seconds(member, 0, 0)
                    convertible.add(clip.source)
                seconds = there if not clip.duration or there < clip.duration - _TOLERANCE else clip.duration
                files.confirm()
                results.append(seconds if seconds > 0 else f"its offset {clip.offset:g} is past the end. Correct it.")
            except (DecodeError, ShardError) as error:
                results.append(str(error))
    return results


def _decoded_seconds(member: Member, offset: float, duration: float) -> float:
    samples, rate = decode(member, offset, duration)
    return Probe(rate, 1, len(realise(samples, np.float32))).seconds


def _seconds(member: Member, clip: Clip) -> float:
    """From the line's offset to the end. A given duration is doubted only where a header tells better."""
    whole = peek_header(member) if clip.duration else probe(member)
    if whole is None:
        return clip.duration
    first = int(min(clip.offset * whole.rate, whole.frames))
    return whole._replace(frames=whole.frames - first).seconds


def _find(written: str, folders: Sequence[str]) -> File:
    for spelling in _spellings(written):
        for path in (*(os.path.join(folder, spelling) for folder in folders), os.path.expanduser(spelling)):
            try:
                status = os.stat(path)
            except (OSError, ValueError):
                continue
            if stat.S_ISREG(status.st_mode):
                return File(os.path.abspath(path), status.st_size, status.st_mtime_ns)
    raise ManifestError(f"{written!r} is neither beside the manifest nor in the working folder. Correct the path.")


def _spellings(written: str) -> Iterator[str]:
    yield written
    slashed = written.strip().replace("\\", "/")
    yield from (slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))


def _or_zero(seconds: float) -> float:
    return 0.0 if math.isnan(seconds) else seconds
