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
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.job import listing
from tarred_datasets.packing.speech import columns, segments
from tarred_datasets.packing.speech.bounded_lines import BoundedLines
from tarred_datasets.packing.speech.channels import only_channels
from tarred_datasets.packing.speech.clip_table import ClipTable
from tarred_datasets.packing.speech.clips import MAIN, AudioFile, Clip, ClipBytes, FurtherClip, seconds_in
from tarred_datasets.packing.speech.conversion import Conversion
from tarred_datasets.packing.speech.further_files import FurtherFiles
from tarred_datasets.packing.speech.measuring import measure
from tarred_datasets.packing.speech.paths import Finder
from tarred_datasets.packing.speech.staged_audio import NoRoom, StagedAudio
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

    def __post_init__(self) -> None:
        self.probe = functools.lru_cache(_REMEMBERED_RECORDINGS)(_probe)
        self._chosen: dict[tuple[ClipBytes, tuple[int, ...]], AudioFile] = {}
        self._packed_keys: set[str] = set()
        self._doubts: dict[str, tuple[str, int]] = {}
        self.further = FurtherFiles(self.clips, self.finder, self.probe, self.doubt)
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
        except NoRoom:
            raise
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
        passed_over = {*self.keep_paths, *(own.key for own in further)}
        named, unusable = self.further.named_in(record, place, main, folders, passed_over)
        # A column that only ever repeats the main clip's path is a name, unless it is called as clips are.
        sure = {own.key for own in named if own.source != main.source or own.key.endswith(columns.CLIP_ENDINGS)}
        number = self._add(record, place, main, (*further, *named), sure | {own.key for own in further})
        self.further.certain_keys.update(own.key for own in further)
        if bounds:
            self._bounded.add(number, main.source, record, bounds, place, unfit)
        self.further.note(number, place, unusable)

    def add(self, record: Record, place: str, main: AudioFile, further: Sequence[FurtherClip] = ()) -> None:
        """A line of a dataset, whose offset, duration and clips are known."""
        self._add(record, place, main, tuple(further), {own.key for own in further})
        self.further.certain_keys.update(own.key for own in further)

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
        self.faults += self.further.judge(skip_bad)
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

    def _warnings(self, conversion: Conversion) -> Iterator[str]:
        for message, (first, count) in self._doubts.items():
            yield f"In {count} line(s), the first being {first}, {message}"
        if conversion.mono and MAIN in self.clips.further_keys:
            yield "mono averages the channels within each file, so lines with a file for each channel keep them all."
        if self.clips.count() and not self._packed_keys & columns.TARGET_KEYS:
            others = sorted(self._packed_keys - {"duration", "offset"} - self.clips.further_keys)
            advice = f" If one of {others} holds them, rename it to 'text' or 'label'." if others else ""
            yield f"No line has a transcript or a label.{advice}"


def _probe(source: ClipBytes) -> Probe:
    with OpenFiles() as files:
        return probe(source.open(files))
