"""What the speech datasets share: a catalog for their rows, and the clip of each."""

import hashlib
import io
import math
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from tarred_datasets.audio.augment.augmentor import is_built_in, longest_after
from tarred_datasets.audio.clips import Channels, among, as_channels, read_clip, read_clips, trim_silence
from tarred_datasets.audio.decode import probe
from tarred_datasets.audio.parts import frames_of, read_files
from tarred_datasets.audio.segment import Segment
from tarred_datasets.audio.stated import confirm_duration
from tarred_datasets.catalogs.lengths import STATED
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, TRACKS
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog, ListedRows, files_of
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.nemo.windows import whole_line
from tarred_datasets.datasets.base import TarredDataset, still_runs
from tarred_datasets.datasets.speech.augmentors import augmentor_in
from tarred_datasets.datasets.speech.featurizer import WaveformFeaturizer
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.context import Context, skip_seeding
from tarred_datasets.engine.costs import Cost, ShardCost
from tarred_datasets.engine.deferred import Array, Deferred, Stack, realise
from tarred_datasets.engine.lines import FILE_ID, Line, LineBatch
from tarred_datasets.engine.reading.reader import DATA_FAULTS
from tarred_datasets.engine.traits import Together, Traits
from tarred_datasets.errors import ConfigError, DecodeError, ManifestError, TarredError
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.member_columns import MemberColumns
from tarred_datasets.text.normalise import Warn


class SpeechOptions(Options, total=False):
    channel_selector: str | int | Iterable[int] | None


class SpeechDataset(TarredDataset):
    """A subclass opens its catalog with `_storage`, and then calls `_read_from`."""

    rows: ListedRows
    state_columns: Collection[str] | None = ()
    _level: float | None = None  # The RMS level that clips are brought to before augmentation.

    def __init__(
        self, shuffle_n: int, shard_strategy: str, global_rank: int, world_size: int, **options: Unpack[SpeechOptions]
    ) -> None:
        selector = options.pop("channel_selector", "average")
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)  # type: ignore[misc]
        self._channel_key = selector if isinstance(selector, str) and selector != "average" else None
        self._channels = as_channels("average" if self._channel_key else selector)

    def cost(self, name: str) -> Floats:
        if name in (Cost.DURATION, Cost.LENGTH):
            return longest_after(self.featurizer, self._seconds())
        return self._seconds() if name == Cost.SECONDS else super().cost(name)

    def _cost_by_shard(self, name: str) -> ShardCost | None:
        return self._speech_cost(name) if still_runs(self.cost, self._cost_owner().cost) else None

    def _cost_owner(self) -> type[TarredDataset]:
        """The class whose `cost` equals `_speech_cost`."""
        return SpeechDataset

    def _speech_cost(self, name: str) -> ShardCost | None:
        if name not in (Cost.DURATION, Cost.LENGTH, Cost.SECONDS):
            return self._column_by_shard(name)
        seconds = self._column_by_shard(Cost.DURATION)
        if seconds is None or seconds.histogram.tops[0] == 0:  # Such clips have to be measured.
            return None
        return seconds if name == Cost.SECONDS else self._augmented_cost(seconds)

    def _augmented_cost(self, seconds: ShardCost) -> ShardCost:
        return seconds.through(partial(longest_after, self.featurizer))

    def load(self, row: int, member: Member, context: Context) -> Any:
        line = self.rows.line(row)
        if STATED in line.lines.names:
            _confirm(member, whole_line(line))
        return self._loaded(row, line, member, context)

    def _loaded(self, row: int, line: Line, member: Member, context: Context) -> Any:
        return self._sample(row, line, self._clip(line, member, context), context.source, context.warn_once)

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> Any:
        """An unfinished sample."""
        raise NotImplementedError

    def _members_together(self, together: Together) -> tuple[MemberColumns, LineBatch] | None:
        """The main members and their lines, but only where no step needs a sample's context."""
        names = self.rows.manifest.names
        plain = self._decodes_itself() and not (self._changes_clips() or self._channel_key or TRACKS in names)
        if not plain or not still_runs(self.load, SpeechDataset.load):
            return None
        found = self.rows.together(together.rows, together.files)
        if found is not None and STATED in names:
            for member, line in zip(*found, strict=True):
                _confirm(member, line)
        return found

    def _load_together(self, together: Together) -> Sequence[Any] | None:
        if (found := self._members_together(together)) is None:
            return None
        rows, manifest, (members, lines) = together.rows, self.rows.manifest, found
        offsets = lines.values("offset") if "offset" in manifest.names else [math.nan] * len(rows)
        durations = [0.0] * len(rows) if manifest.whole_clips else lines.values("duration")
        clips = read_clips(members, offsets, durations, self.featurizer.sample_rate, self._channels, self.trim)
        return self._samples(rows, lines, clips, together.source, together.warn)

    def _samples(
        self, rows: list[int], lines: LineBatch, clips: Stack | list[Any], source: str | None, warn: Warn
    ) -> Sequence[Any]:
        return [self._sample(row, line, clip, source, warn) for row, line, clip in zip(rows, lines, clips, strict=True)]

    def _traits(self, batch_format: str, **others: Any) -> Traits:
        rate = self.featurizer.sample_rate
        return Traits(batch_format, sample_rate=rate, load_together=type(self)._load_together, **others)

    def _featurizer(self, sample_rate: int, int_values: bool, augmentor: Any) -> WaveformFeaturizer:
        return WaveformFeaturizer(sample_rate, int_values, augmentor_in(self._storage, augmentor))

    def _read_from(self, catalog: ListedCatalog, selection: Selection[Any], featurizer: Any, trim: bool) -> None:
        if not (hasattr(featurizer, "process") and hasattr(featurizer, "sample_rate")):
            raise ValueError(
                f"featurizer must have process and sample_rate, as WaveformFeaturizer has, got {featurizer!r}"
            )
        if self._channel_key and self._channel_key not in catalog.manifest.pages.schema.names:
            raise ValueError(
                'channel_selector must be None, "average", an index, indices or a manifest key, '
                f"got {self._channel_key!r}"
            )
        self.featurizer = featurizer
        self.trim = trim
        self.rows = catalog.rows(selection).with_clips(())

    def _clip_columns(self) -> tuple[str, ...]:
        """The columns that say which audio a row has."""
        named = (FILE_ID, "duration", "offset", "orig_sample_rate", CHANNEL_PATHS, TRACKS)
        return (*named, self._channel_key) if self._channel_key else named

    def _seconds(self) -> Floats:
        manifest, lines = self.rows.manifest, self.rows.entries()
        durations = manifest.numbers("duration")[lines]
        if len(unknown := np.flatnonzero(~(durations > 0))):
            shards = [shard for shard in self.rows.shards if shard is not None]
            key = [shards, self.on_error, hashlib.sha256(lines[unknown].data).hexdigest()]
            build = partial(self._measure, unknown)
            # Loose files can change unnoticed, so their lengths are not stored.
            table = manifest.derive("durations", key, build).table if shards else build()
            offsets = np.nan_to_num(manifest.numbers("offset")[lines[unknown]])
            durations[unknown] = np.maximum(table["seconds"].to_numpy() - offsets, 0)
        return durations

    def _decodes_itself(self) -> bool:
        return still_runs(self.featurizer.process, WaveformFeaturizer.process)

    def _changes_clips(self) -> bool:
        return self.featurizer.augmentor is not None or self._level is not None

    def _clip(self, line: Line, member: Member, context: Context) -> Deferred | Array:
        offset, duration = line.get("offset") or 0, 0 if self.rows.manifest.whole_clips else line.get("duration") or 0
        files = files_of(context.members, AUDIO) if len(context.members) > 1 else []
        if not self._decodes_itself():
            if len(files) > 1 or TRACKS in line:
                raise ConfigError(f"The clip of {line.place} is not one file's channels. Use WaveformFeaturizer.")
            return self._process(member, offset, duration, context)
        rate, channels = self.featurizer.sample_rate, self._channels_of(line)
        if len(files) > 1:
            clip = read_files(files, int(offset * rate), frames_of(duration, rate), rate, channels)
            clip = trim_silence(realise(clip, np.float32)) if self.trim else clip
        else:
            clip = read_clip(member, offset, duration, rate, channels, self.trim)
        return self._augmented(clip, line, member, context).result() if self._changes_clips() else clip

    def _augmented(self, clip: Deferred | Array, line: Line, member: Member, context: Context) -> Segment:
        featurizer = self.featurizer
        rate, orig_sr = featurizer.sample_rate, line.get("orig_sample_rate")
        segment = Segment(realise(clip, np.float32), rate, orig_sr, context.rng, member.files)
        if self._level is not None:
            segment.normalize_db(self._level)
        if is_built_in(featurizer.augmentor):
            skip_seeding(context.rng)
            featurizer.augmentor.perturb(segment)
        elif featurizer.augmentor is not None:
            with context.seeded():
                featurizer.augmentor.perturb(segment)
        return segment

    def _process(self, member: Member, offset: float, duration: float, context: Context) -> Array:
        """Hand the encoded file to a featurizer that is not ours."""
        file = io.BytesIO(member.read())
        try:
            with context.seeded():
                clip = self.featurizer.process(file, offset=offset, duration=duration, trim=self.trim)
        except (TarredError, TypeError):  # A TypeError is the program's fault, not the clip's, and is never skipped.
            raise
        except Exception as error:
            raise DecodeError(f"{member} failed in the featurizer: {error!r}. Check the clip.") from error
        if not len(clip):
            raise DecodeError(f"{member} has no frames. Replace the clip, or correct its line.")
        return realise(clip, np.float32)

    def _channels_of(self, line: Line, tracks_key: str = TRACKS) -> Channels:
        """What to take of the clip's file. A further clip of one channel is left as it is."""
        channels = self._selector_of(line)
        if not (tracks := line.get(tracks_key)):
            return channels
        try:
            return among(tracks, None if tracks_key != TRACKS and len(tracks) == 1 else channels)
        except (TypeError, ValueError) as error:
            raise ManifestError(f"{line.place}, {tracks_key!r}: {error}.") from None

    def _selector_of(self, line: Line) -> Channels:
        if not self._channel_key:
            return self._channels
        selector = line.get(self._channel_key)
        try:
            return as_channels("average" if selector is None else selector)
        except ValueError as error:
            raise ManifestError(f"{line.place}, {self._channel_key!r}: {error}.") from None

    def _measure(self, rows: Ints) -> pa.Table:
        seconds = np.zeros(len(rows))
        with OpenFiles() as files:
            for at, row in enumerate(rows.tolist()):
                try:
                    seconds[at] = probe(self.rows.member(row, files)).seconds
                except DATA_FAULTS:
                    if self._strict:
                        raise
                files.confirm()
        return pa.table({"seconds": seconds})


def _confirm(member: Member, line: Line) -> None:
    """A clip is cut to its duration, so one that was only trusted must not be too short."""
    if line.get(STATED):
        confirm_duration(member, line["duration"])
