"""All that runs along one line's clip, read and cut together: its further clips, its frame labels, and its part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.audio.augment.augmentor import is_built_in, perturbations_of
from tarred_datasets.audio.clips import Channels, loud_part
from tarred_datasets.audio.decode import probe
from tarred_datasets.audio.parts import SLACK, fitted, frames_of, read_files, read_frames
from tarred_datasets.audio.segment import Move, Segment
from tarred_datasets.catalogs.nemo.fields import TRACKS, OwnKeys, number
from tarred_datasets.catalogs.nemo.listed import AUDIO, files_of
from tarred_datasets.catalogs.nemo.windows import Excerpt, whole_line
from tarred_datasets.datasets.speech.frame_labels import FrameLabels, common_step
from tarred_datasets.engine.context import Context, origin_of
from tarred_datasets.engine.deferred import Array, Deferred, realise
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ConfigError, DecodeError, ManifestError
from tarred_datasets.plan.hashing import Use, derive
from tarred_datasets.storage.member import Member

Clip = Deferred | Array
Origin = tuple[int, ...]

ONLY_THE_MAIN_CLIP = {"audio": AUDIO}


class _Place(NamedTuple):
    """A clip is so many `frames` of its files from `first` on, or with 0 all the rest."""

    files: list[Member]
    first: int
    frames: int
    runs_along: bool


@dataclass(frozen=True)
class AlignedReader:
    """Frames are counted at `rate`. `crop` and `window` are those of a part. `whole_clips` is the manifest's."""

    rate: int
    clips: Mapping[str, str]
    labels: tuple[FrameLabels, ...]
    crop: int | None
    window: int | None
    trim: bool
    whole_clips: bool

    @cached_property
    def is_idle(self) -> bool:
        """Whether a sample has just its main clip, whole, so that there is nothing to keep aligned."""
        return self.clips == ONLY_THE_MAIN_CLIP and not (self.labels or self.crop or self.window)

    @cached_property
    def only_cuts(self) -> bool:
        """Whether a sample has just a part of its main clip."""
        return self.clips == ONLY_THE_MAIN_CLIP and not (self.is_idle or self.labels or self.trim)

    def require_following(self, augmentor: Any, pad_values: Mapping[str, float]) -> None:
        """Raise unless the labels and the further clips can follow all that the augmentor does."""
        if not self.labels and len(self.clips) == 1:
            return
        followers = "frame_labels" if self.labels else "the several clips of `audio`"
        for name, perturbation in perturbations_of(augmentor):
            if not is_built_in(perturbation):
                raise ConfigError(
                    f"The perturbation {name!r} cannot be used with {followers}, since it does not tell how it changes "
                    "the timing. Use the built-in ones, or apply it in a transform."
                )
            unfilled = [own.field.name for own in self.labels if own.field.name not in pad_values]
            if perturbation.adds_time and unfilled:
                raise ConfigError(
                    f"The perturbation {name!r} adds audio for which the frame_labels {unfilled[0]!r} have no label. "
                    f"Say which it gets, as in pad_values={{{unfilled[0]!r}: -100}}, or leave it out."
                )

    def read(
        self,
        line: Line,
        main: Member,
        context: Context,
        channels_of: Callable[[Line, str], Channels],
        augment: Callable[[Clip], Segment] | None,
    ) -> tuple[dict[str, Any], Line]:
        """The clips and labels by name, and the line as it describes the part that was read."""
        whole, (start, count) = whole_line(line), self._part(line, main, origin_of(context))
        clips, along = self._clips(whole, main, context, channels_of, start, count)
        lead, *followers = along
        if self.trim:
            clips |= {name: realise(clips[name], np.float32) for name in along}
            loud = loud_part(np.asarray(clips[lead]))
            kept = slice(loud.start // self._step * self._step, loud.stop)
            clips |= {name: np.asarray(clips[name])[kept] for name in along}
            start += kept.start
        described = self._describing(line, start, clips[lead]) if count else line

        moves: list[Move] = []
        if augment is not None:
            segment = augment(clips[lead])
            clips[lead], moves = segment.result(), segment.moves
            for name in followers if moves else ():
                clips[name] = _moved(clips[name], moves)

        sample: dict[str, Any] = dict(clips)
        for own in self.labels:
            labels = own.read(whole, _seconds(whole, main))
            if count or self.trim or moves:
                labels = own.along(labels, start, moves, len(clips[lead]), self.rate)
            sample[own.field.name] = labels
        return sample, described

    def read_parts(
        self, lines: list[Line], members: list[Member], origins: list[Origin], channels: Channels
    ) -> list[tuple[dict[str, Any], Line]]:
        """`read` for a whole batch, one step at a time, where the reader `only_cuts` and nothing is augmented."""
        parts = list(map(self._part, lines, members, origins))
        clips = [
            read_frames(member, int(whole_line(line).get("offset", 0) * self.rate) + start, count, self.rate, channels)
            for line, member, (start, count) in zip(lines, members, parts, strict=True)
        ]
        return [
            ({"audio": clip}, self._describing(line, start, clip))
            for line, clip, (start, _) in zip(lines, clips, parts, strict=True)
        ]

    @cached_property
    def _step(self) -> int:
        return common_step(self.labels, self.rate)

    def _part(self, line: Line, main: Member, origin: Origin) -> tuple[int, int]:
        """The frame of the whole clip at which the sample starts, and its frames. They are 0 if it is no part."""
        if isinstance(line.lines, Excerpt):
            start, frames = line.lines.start, max(line.lines.frames, 1)
        else:
            start, frames = 0, max(int(_seconds(line, main) * self.rate), 1) if self.crop else 0
        if self.crop is None or frames <= self.crop:
            return start, frames
        places = (frames - self.crop) // self._step + 1  # A crop starts where a label does.
        return start + derive(*origin, Use.CROP) % places * self._step, self.crop

    def _describing(self, line: Line, start: int, clip: Clip) -> Line:
        if isinstance(line.lines, Excerpt) and (line.lines.start, line.lines.frames) == (start, len(clip)):
            return line
        return Excerpt(whole_line(line), start, len(clip), self.rate, line.lines.key(line.number)).as_line()

    def _clips(
        self,
        line: Line,
        main: Member,
        context: Context,
        channels_of: Callable[[Line, str], Channels],
        start: int,
        count: int,
    ) -> tuple[dict[str, Clip], list[str]]:
        """Each clip, and the names of those that run along. These are equally long, and cut to any part."""
        clips: dict[str, Clip] = {}
        along: list[str] = []
        for name, key in self.clips.items():
            files, first, frames, runs_along = self._place(key, line, main, context)
            if runs_along and count:
                first, frames = first + start, count
            channels = channels_of(line, TRACKS if key == AUDIO else OwnKeys.of(key).tracks)
            clips[name] = read_files(files, first, frames, self.rate, channels, spare_mono=key != AUDIO)
            if runs_along:
                along.append(name)
                clips[name] = self._as_long(clips[name], len(clips[along[0]]), key, files[0], line)
        if not along:
            raise ManifestError(
                f"No clip that `audio` names runs along the main clip of {line.place}. Name 'audio_filepath' too."
            )
        return clips, along

    def _place(self, key: str, line: Line, main: Member, context: Context) -> _Place:
        files, offset = files_of(context.members, key), line.get("offset", 0)
        frames = 0 if self.whole_clips else frames_of(line.get("duration", 0), self.rate)
        as_main = _Place(files or [main], int(offset * self.rate), frames, runs_along=True)
        if key == AUDIO:
            return as_main
        if not files:
            raise ManifestError(
                f"{line.place} has no clip under {key!r}, which `audio` names. Add it, or select the lines that have "
                f"one. {arguments.nearest(key, context.members)}"
            )
        own = OwnKeys.of(key)
        if own.offset in line or own.duration in line:
            first, seconds = (_time_under(name, line) for name in (own.offset, own.duration))
            is_as_long = seconds > 0 and abs(seconds - _seconds(line, main)) <= SLACK
            return _Place(files, int(first * self.rate), frames_of(seconds, self.rate), is_as_long)
        if (lengths := unlike_lengths(files[0], main, line)) is None:
            return as_main
        seconds, stored = lengths
        context.warn_once(
            f"the length of {key}",
            f"The {key!r} of {line.place} is {seconds:g} s long and its main clip {stored:g} s, so it is read whole, "
            f"and not cut along with that. If this is meant, say so with {own.duration!r} in the line.",
        )
        return _Place(files, 0, 0, runs_along=False)

    def _as_long(self, clip: Clip, frames: int, key: str, file: Member, line: Line) -> Clip:
        if len(clip) == frames:
            return clip
        if abs(len(clip) - frames) > 2 * SLACK * self.rate:  # Each may be off from the line's duration.
            raise DecodeError(
                f"{file} gives {len(clip) / self.rate:g} s where the first clip of {line.place} "
                f"gives {frames / self.rate:g} s. Replace it, or if it is not to run along that clip, give "
                f"the line its {OwnKeys.of(key).duration!r}."
            )
        return fitted(realise(clip, np.float32), frames)


def unlike_lengths(further: Member, main: Member, line: Line) -> tuple[float, float] | None:
    """The seconds of both files, if these show that a further clip with no cut of its own stands by itself."""
    if line.get("offset", 0) > 0:
        return None
    seconds, listed = probe(further).seconds, _seconds(line, main)
    if abs(seconds - listed) <= SLACK:
        return None
    stored = probe(main).seconds
    is_pair = abs(seconds - stored) <= SLACK or listed < stored - SLACK  # Or a segment of one.
    return None if is_pair else (seconds, stored)


def _seconds(line: Line, main: Member) -> float:
    """Of the line's main clip."""
    stated: float | None = line.get("duration")
    return stated or max(probe(main).seconds - line.get("offset", 0), 0)


def _moved(clip: Clip, moves: list[Move]) -> Array:
    samples = realise(clip, np.float32)
    for move in moves:
        samples = move.change(samples)
    return realise(samples, np.float32)


def _time_under(key: str, line: Line) -> float:
    if (seconds := number(line.get(key) or 0)) is None:
        raise ManifestError(f"{line.place} has {key} {line[key]!r}. Write a number of at least 0.")
    return seconds
