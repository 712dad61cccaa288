"""All that runs along one line's clip, read and cut together: its further clips, its frame labels, and its part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets import arguments
from tarred_datasets.audio.augment.augmentor import is_built_in, perturbations_of
from tarred_datasets.audio.clips import Channels, loud_part
from tarred_datasets.audio.decode import as_seconds, probe
from tarred_datasets.audio.parts import SLACK, fitted, read_files
from tarred_datasets.audio.segment import Move, Segment
from tarred_datasets.catalogs.nemo.fields import TRACKS, OwnKeys, number
from tarred_datasets.catalogs.nemo.listed import AUDIO, files_of
from tarred_datasets.catalogs.nemo.windows import Excerpt, whole_line
from tarred_datasets.datasets.speech.frame_labels import FrameLabels, common_step
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.deferred import Array, Deferred, realise
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ConfigError, DecodeError, ManifestError
from tarred_datasets.storage.member import Member

Clip = Deferred | Array

ONLY_THE_MAIN_CLIP = {"audio": AUDIO}


class _Place(NamedTuple):
    """A clip is `count` frames of its files from `first` on, or with 0 all the rest."""

    files: list[Member]
    first: int
    count: int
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
        context: Context,
        channels_of: Callable[[Line, str], Channels],
        augment: Callable[[Clip], Segment] | None,
    ) -> tuple[dict[str, Any], Line]:
        """The clips and labels by name, and the line as it describes the part that was read."""
        window = line.lines if isinstance(line.lines, Excerpt) else None
        whole = whole_line(line)
        start, count = (0, 0) if window is None else (window.start, window.frames)
        if self.crop is not None:
            start, count = self._cropped(start, count or int(self._seconds(whole, context) * self.rate), context)

        clips: dict[str, Clip] = {}
        along: list[str] = []
        for name, key in self.clips.items():
            place = self._place(key, whole, context)
            first, frames = place.first, place.count
            if place.runs_along and count:
                first, frames = first + start, count
            channels = channels_of(whole, TRACKS if key == AUDIO else OwnKeys.of(key).tracks)
            clips[name] = clip = read_files(place.files, first, frames, self.rate, channels, spare_mono=key != AUDIO)
            if place.runs_along:
                along.append(name)
                clips[name] = self._as_long(clip, len(clips[along[0]]), key, place, whole)
        if not along:
            raise ManifestError(
                f"No clip that `audio` names runs along the main clip of {whole.place}. Name 'audio_filepath' too."
            )

        lead, *followers = along
        is_part, frames = bool(count), len(clips[lead])
        moves: list[Move] = []
        if self.trim:
            clips[lead] = samples = realise(clips[lead], np.float32)
            loud = loud_part(samples)
            kept = slice(loud.start // self._step * self._step, loud.stop)
            clips |= {name: realise(clips[name], np.float32)[kept] for name in along}
            start, frames = start + kept.start, len(clips[lead])
        if augment is not None:
            segment = augment(clips[lead])
            clips[lead], moves = segment.result(), segment.moves
            for name in followers if moves else ():
                clips[name] = _moved(clips[name], moves)

        sample: dict[str, Any] = dict(clips)
        seconds = self._seconds(whole, context) if self.labels else 0
        is_as_stored = not (is_part or self.trim or moves)
        for own in self.labels:
            labels = own.read(whole, seconds)
            moved = labels if is_as_stored else own.along(labels, start, moves, len(clips[lead]), self.rate)
            sample[own.field.name] = moved
        return sample, Excerpt(
            whole, start, frames, self.rate, line.lines.key(line.number)
        ).as_line() if is_part else line

    @cached_property
    def _step(self) -> int:
        return common_step(self.labels, self.rate)

    def _cropped(self, start: int, frames: int, context: Context) -> tuple[int, int]:
        """A crop starts where a label does."""
        assert self.crop is not None
        if frames <= self.crop:
            return start, frames
        return start + self._step * int(context.rng.integers((frames - self.crop) // self._step + 1)), self.crop

    def _seconds(self, line: Line, context: Context) -> float:
        """Of the line's main clip."""
        stated: float | None = line.get("duration")
        return stated or max(probe(self._files(AUDIO, line, context)[0]).seconds - line.get("offset", 0), 0)

    def _place(self, key: str, line: Line, context: Context) -> _Place:
        files, offset = self._files(key, line, context), line.get("offset", 0)
        as_main = _Place(
            files, int(offset * self.rate), 0 if self.whole_clips else int(line.get("duration", 0) * self.rate), True
        )
        if key == AUDIO:
            return as_main
        own = OwnKeys.of(key)
        if own.offset in line or own.duration in line:
            first, seconds = (_time_under(name, line) for name in (own.offset, own.duration))
            is_as_long = seconds > 0 and abs(seconds - self._seconds(line, context)) <= SLACK
            return _Place(files, int(first * self.rate), int(seconds * self.rate), is_as_long)
        if offset > 0:
            return as_main
        seconds, listed = probe(files[0]).seconds, self._seconds(line, context)
        if abs(seconds - listed) <= SLACK:
            return as_main
        main = probe(self._files(AUDIO, line, context)[0]).seconds
        if abs(seconds - main) <= SLACK or listed < main - SLACK:  # A pair, or a segment of one.
            return as_main
        context.warn_once(
            f"the length of {key}",
            f"The {key!r} of {line.place} is {seconds:g} s long and its main clip {main:g} s, so it is read whole, and "
            f"not cut along with that. If this is meant, say so with {own.duration!r} in the line.",
        )
        return _Place(files, 0, 0, False)

    def _files(self, key: str, line: Line, context: Context) -> list[Member]:
        if not (files := files_of(context.members, key)) and key == AUDIO:
            return [next(iter(context.members.values()))]  # A catalog need not call its main clip so.
        if not files:
            raise ManifestError(
                f"{line.place} has no clip under {key!r}, which `audio` names. Add it, or select the lines that have "
                f"one. {arguments.nearest(key, context.members)}"
            )
        return files

    def _as_long(self, clip: Clip, frames: int, key: str, place: _Place, line: Line) -> Clip:
        if len(clip) == frames:
            return clip
        if abs(len(clip) - frames) > 2 * SLACK * self.rate:  # Each may be off from the line's duration.
            raise DecodeError(
                f"{place.files[0]} gives {as_seconds(len(clip), self.rate):g} s where the first clip of {line.place} "
                f"gives {as_seconds(frames, self.rate):g} s. Replace it, or if it is not to run along that clip, give "
                f"the line its {OwnKeys.of(key).duration!r}."
            )
        return fitted(realise(clip, np.float32), frames)


def _moved(clip: Clip, moves: list[Move]) -> Array:
    samples = realise(clip, np.float32)
    for move in moves:
        samples = move.change(samples)
    return realise(samples, np.float32)


def _time_under(key: str, line: Line) -> float:
    if (seconds := number(line.get(key) or 0)) is None:
        raise ManifestError(f"{line.place} has {key} {line[key]!r}. Write a number of at least 0.")
    return seconds
