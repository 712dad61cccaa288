"""Clips as a source gives them, each checked before anything is written."""

import contextlib
import functools
import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tarred_datasets.audio.decode import Probe, probe
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS, TRACKS, OwnKeys, first_of, is_set
from tarred_datasets.errors import DecodeError, ManifestError, ShardError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing import columns, segments
from tarred_datasets.packing.bounded_lines import BoundedLines
from tarred_datasets.packing.channels import only_channels
from tarred_datasets.packing.clip_table import ClipTable
from tarred_datasets.packing.clips import MAIN, AudioFile, Clip, ClipBytes, FurtherClip, listing, seconds_in
from tarred_datasets.packing.conversion import Conversion
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.measuring import measure
from tarred_datasets.packing.paths import Finder
from tarred_datasets.packing.scratch import as_key, from_key
from tarred_datasets.packing.staging import StagedAudio
from tarred_datasets.storage.files import OpenFiles, describe

_REWRITTEN = frozenset([*PATH_KEYS[:2], "shard_id"])
_REMEMBERED_RECORDINGS = 1024
_HOW_TO_CUT = "If that is the segment, give it as 'offset' and 'duration', in seconds."


@dataclass
class Gathered:
    """Clips as they are found, with what is left out by reason and every fault."""

    rename: Mapping[str, str]
    drop: Collection[str]
    keep_paths: Collection[str]
    clips: ClipTable
    finder: Finder
    staged: StagedAudio
    filtered: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)  # With the settings, they tell one command from another.
    keys: set[str] = field(default_factory=set)  # As the source has them.
    lists_clips: bool = False  # Whether its lines have no main column, but only clips such as `noisy_wav`.

    def __post_init__(self) -> None:
        self.probe = functools.lru_cache(_REMEMBERED_RECORDINGS)(_probe)
        self._chosen: dict[tuple[ClipBytes, tuple[int, ...]], AudioFile] = {}
        self._packed_keys: set[str] = set()
        self._doubts: dict[str, tuple[str, int]] = {}
        # Paths that name no file. They are faults only if their column turns out to hold clips.
        self._absent = self.clips.scratch.table("clip INTEGER, key BLOB, place BLOB, fault BLOB")
        self._certain_keys: set[str] = set()  # Those of clips that were not told from a path alone.
        self._bounded = BoundedLines(self.clips.scratch)

    def renamed(self, record: Mapping[str, object]) -> Record:
        if not (self.rename or self.drop or self.keep_paths):
            return dict(zip(map(str, record), record.values(), strict=True))
        self.keys.update(map(str, record))
        kept = {str(key): value for key, value in record.items() if key not in self.drop and key not in self.rename}
        for old, new in self.rename.items():
            if isinstance(record.get(old), str | list) and new not in columns.ALIASES:  # A clip takes its cut along.
                pairs = zip(OwnKeys.of(old), OwnKeys.of(new), strict=True)
                kept |= {theirs: kept.pop(ours) for ours, theirs in pairs if ours in kept}
        return kept | {new: record[old] for old, new in self.rename.items() if old in record}

    @contextlib.contextmanager
    def line_at(self, place: str) -> Iterator[None]:
        """What goes wrong inside is that line's fault, and the others go on."""
        try:
            yield
        except (ManifestError, DecodeError, ShardError) as error:
            self.faults.append(f"{place}: {error}")

    def doubt(self, place: str, message: str) -> None:
        """One warning for all lines of which this can be said."""
        first, count = self._doubts.get(message, (place, 0))
        self._doubts[message] = first, count + 1

    def skips(self, record: Record) -> bool:
        if skipped := is_set(record.get("_skipme")):
            self.filtered["_skipme"] += 1
        return skipped

    def add_file(self, record: Record, place: str, folders: Sequence[str]) -> None:
        """A line whose audio is a loose file in one of `folders`, or a list of them, one for each channel."""
        with self.line_at(place):
            if self.skips(record):
                return
            written = first_of(record, PATH_KEYS)
            paths = written if isinstance(written, list) else [written]
            if not paths or not all(isinstance(path, str) and path for path in paths):
                raise ManifestError("it has no 'audio_filepath'. Add the clip's path as text.")
            main, *others = (self.finder.find(path, folders) for path in paths)
            channels = [FurtherClip(MAIN, item, *own) for item, own in enumerate(others, 1)]
            self.add_listed(record, place, main, folders, channels)

    def add_listed(
        self, record: Record, place: str, main: AudioFile, folders: Sequence[str], further: Sequence[FurtherClip] = ()
    ) -> None:
        """A line as people write it: it may give a segment by its bounds, and name more files in `folders`."""
        if isinstance(text := record.get("text_filepath"), str):
            record["text_filepath"] = self.finder.find(text, folders).source.file.location
        bounds = segments.bounds_of(record) if main.source.size else None
        unfit = self._cut(record, bounds, place, main.source) if bounds else ""
        if not bounds and (start := segments.unread_start(record)):
            self.doubt(place, f"{start!r} did not cut the audio, and stays as a field. {_HOW_TO_CUT}")
        named, absent = self._named_files(record, place, main, folders, {own.key for own in further})
        # A column that only ever repeats the main clip's path is a name, unless it is called as clips are.
        sure = {own.key for own in named if own.source != main.source or own.key.endswith(columns.CLIP_ENDINGS)}
        number = self._add(record, place, main, (*further, *named), sure | {own.key for own in further})
        self._certain_keys.update(own.key for own in further)
        if bounds:
            self._bounded.add(number, main.source, record, bounds, place, unfit)
        rows = [(number, as_key(key), as_key(place), as_key(fault)) for key, fault in absent]
        if rows:
            self.clips.scratch.executemany(f"INSERT INTO {self._absent} VALUES (?, ?, ?, ?)", rows)

    def add(self, record: Record, place: str, main: AudioFile, further: Sequence[FurtherClip] = ()) -> None:
        """A line of a dataset, whose offset, duration and clips are known."""
        self._add(record, place, main, tuple(further), {own.key for own in further})
        self._certain_keys.update(own.key for own in further)

    def leave_paths_as_text(self) -> None:
        """Keep only the further clips that a manifest of loose files could not name."""
        self.clips.further_keys &= self._certain_keys

    def finish(self, workers: Executor, skip_bad: bool, conversion: Conversion) -> None:
        """Measure missing durations. Raise with a list of every fault or, with `skip_bad`, warn with it."""
        unknown = {*self.rename, *self.drop, *(set(self.keep_paths) - set(self.rename.values()))} - self.keys
        if self.keys and unknown:
            raise ValueError(
                f"rename, drop and keep_paths must name columns that exist, got {min(unknown)!r}; "
                f"there are {sorted(self.keys)}"
            )
        if self.staged.file is not None:
            self.clips.replace_archive(self.staged.file, describe(self.staged.file.location))
        self._judge_bounds()
        self._judge_absent_files(skip_bad)
        self.faults += measure(self.clips, workers, skip_bad, conversion)
        if self.faults and not skip_bad:
            raise ManifestError(listing(self.faults, "cannot be packed, so nothing was written"))
        if self.faults:
            warnings.warn(listing(self.faults, "are left out"), stacklevel=4)
            self.filtered["bad"] = len(self.faults)
        for message in self._warnings(conversion):
            warnings.warn(message, stacklevel=3)

    def _cut(self, record: Record, bounds: segments.Bounds, place: str, source: ClipBytes) -> str:
        """Make the line its segment. Return what is wrong with the bounds, if the line is unclear without them."""
        try:
            # Audio that comes in memory is its own clip, and such columns tell where that was cut from.
            fields = None if source.staged else segments.segment_of(record, bounds, lambda: self.probe(source))
        except segments.UnfitBounds as error:
            return str(error)
        if fields is None:
            self.doubt(place, f"{bounds} did not cut the audio, and stay as fields. {_HOW_TO_CUT}")
        record |= fields or {}
        return ""

    def _judge_bounds(self) -> None:
        first = None
        for number, place, fault, is_recording in self._bounded.unfit():
            if is_recording:
                self.faults.append(f"{place}: {fault}")
                self.clips.remove(number)
            else:
                first = first or fault
                self.doubt(place, f"the start and end did not cut the audio, and stay as fields: {first}")

    def _add(
        self, record: Record, place: str, main: AudioFile, further: tuple[FurtherClip, ...], keys: set[str]
    ) -> int:
        if empty := [own.written for own in (main, *(clip.file for clip in further)) if not own.source.size]:
            raise ManifestError(f"{empty[0]!r} is empty. Replace the file, or remove the line.")
        offset, duration = seconds_in(record, ("offset",)), seconds_in(record, DURATION_KEYS)
        kept = {key: value for key, value in record.items() if key not in _REWRITTEN}
        main = self._with_channels(main, kept.pop(TRACKS, None))
        if further:
            further = tuple(self._settled(own, record, kept) for own in further)
        self._packed_keys.update(key for key, value in kept.items() if value is not None)
        self.clips.further_keys |= keys
        return self.clips.add(Clip(*main, offset, duration, kept, place, further))

    def _settled(self, clip: FurtherClip, record: Record, kept: Record) -> FurtherClip:
        """The clip with just its channels. In `kept`, its cut becomes numbers, which a table gives as text."""
        keys = OwnKeys.of(clip.key)
        if cut := clip.own_cut(record):
            kept |= {key: value for key, value in zip(keys[:2], cut, strict=True) if record.get(key) is not None}
        kept.pop(keys.tracks, None)
        return FurtherClip(clip.key, clip.item, *self._with_channels(clip.file, record.get(keys.tracks)))

    def _with_channels(self, found: AudioFile, wanted: object) -> AudioFile:
        """Just those channels of a file, staged once for all its lines."""
        if not wanted:
            return found
        if not isinstance(wanted, list) or not all(isinstance(channel, int) for channel in wanted):
            raise ManifestError(f"its channels are {wanted!r}. Write a list of numbers, counted from 0.")
        if (key := (found.source, tuple(wanted))) not in self._chosen:
            with OpenFiles() as files:
                alone = only_channels(self.staged.readable(found.source).open(files), key[1])
            if alone:
                name = "_".join([os.path.splitext(found.written)[0], *map(str, wanted)]) + f".{alone[1]}"
                found = AudioFile(name, self.staged.add(name, alone[0]))
            self._chosen[key] = found
        return self._chosen[key]

    def _named_files(
        self, record: Record, place: str, main: AudioFile, folders: Sequence[str], known: Collection[str]
    ) -> tuple[list[FurtherClip], list[tuple[str, str]]]:
        """The audio files that other columns name, and the key and fault of each that is missing or empty."""
        named, absent = [], []
        for key, value in record.items():
            if columns.may_hold_clips(key) and key not in known and key not in self.keep_paths:
                for item, path in columns.audio_paths(value):
                    found = self.finder.look_for(path, folders)
                    if columns.seems_an_origin(key) and not self.lists_clips:
                        if found and found.source != main.source:
                            advice = "If they are clips, rename it; if not, give --keep-paths."
                            self.doubt(place, f"{key!r} seems to name recordings, and stays as text. {advice}")
                    elif found and found.source.size:
                        named.append(FurtherClip(key, item, *found))
                    else:
                        absent.append((key, f"{path!r} is empty. Replace it." if found else self.finder.absence(path)))
        return named, absent

    def _judge_absent_files(self, skip_bad: bool) -> None:
        """A column with a missing file stays text, unless it surely holds clips. Then that line is bad."""
        keys = map(from_key, self.clips.scratch.column(f"SELECT DISTINCT key FROM {self._absent}"))
        partial = self.clips.further_keys.intersection(keys)
        for key in () if self.lists_clips else partial - self._certain_keys:
            if not (skip_bad and key.endswith(columns.CLIP_ENDINGS)):
                self.clips.further_keys.remove(key)
        removed = None
        for number, *texts in self.clips.scratch.execute(f"SELECT * FROM {self._absent} ORDER BY rowid"):
            key, place, fault = map(from_key, texts)
            if key not in self.clips.further_keys:
                self.doubt(place, _left_as_text(key, key in partial))
            elif number != removed:
                advice = "If that column holds no clips, name it in --keep-paths."
                self.faults.append(f"{place}: its {key!r} {fault} {advice}")
                self.clips.remove(number)
                removed = number

    def _warnings(self, conversion: Conversion) -> Iterator[str]:
        for message, (first, count) in self._doubts.items():
            yield f"In {count} line(s), the first being {first}, {message}"
        if conversion.mono and MAIN in self.clips.further_keys:
            yield "mono averages the channels within each file, so lines with a file for each channel keep them all."
        if self.clips.count() and not self._packed_keys & columns.TARGET_KEYS:
            others = sorted(self._packed_keys - {"duration", "offset"} - self.clips.further_keys)
            advice = f" If one of {others} holds them, rename it to 'text' or 'label'." if others else ""
            yield f"No line has a transcript or a label.{advice}"


def _left_as_text(key: str, some_exist: bool) -> str:
    renaming = "" if key.endswith(columns.CLIP_ENDINGS) else f" --rename {key}={key}_filepath"
    remedy = f"{renaming} --skip-bad to leave those lines out" if some_exist else " --data-root"
    return (
        f"{key!r} names audio files that do not exist or are empty, so none of its files is packed, and it stays as "
        f"text. If they are clips, correct the paths or give{remedy}; if not, give --keep-paths."
    )


def _probe(source: ClipBytes) -> Probe:
    with OpenFiles() as files:
        return probe(source.open(files))
