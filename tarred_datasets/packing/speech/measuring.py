"""The durations that lines lack or overstate, from the audio itself."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decode import Probe, decode, peek_header, probe
from tarred_datasets.catalogs.nemo.fields import OwnKeys
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.speech.clip_table import ClipTable
from tarred_datasets.packing.speech.clips import MAIN, Clip, ClipBytes, placed
from tarred_datasets.packing.speech.conversion import Conversion
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

_BATCH, _TOLERANCE = 128, 0.05


class Measured(NamedTuple):
    seconds: float
    fields: Record  # To add to the line.


def measure(table: ClipTable, workers: Executor, decoding: bool, conversion: Conversion) -> list[str]:
    """Set the clips' durations, a bad one's to 0, and return the faults."""
    # A clip can be left out only before the shards are planned, so `skip_bad` has to decode them all now.
    condition = "1" if decoding or conversion.sliced else "duration = 0"
    count = table.count(condition)
    sizes = [min(_BATCH, count - start) for start in range(0, count, _BATCH)]
    faults: dict[int, str] = {}

    def note(_: int, results: list[tuple[int, Measured | str]]) -> None:
        for number, result in results:
            if isinstance(result, str):
                faults[number] = result
            elif result.fields:
                table.add_fields(number, result.fields)
            table.set_duration(number, 0 if isinstance(result, str) else result.seconds)

    work = partial(_measure, decoding=decoding, conversion=conversion)
    workers.run("Measuring", work, table.batches(condition, _BATCH), sizes, note)
    return [faults[number] for number in sorted(faults)]


def _measure(clips: list[tuple[int, Clip]], decoding: bool, conversion: Conversion) -> list[tuple[int, Measured | str]]:
    """Each line's durations, or what is wrong with it."""
    results: list[tuple[int, Measured | str]] = []
    convertible: set[ClipBytes] = set()
    with OpenFiles() as files:
        for number, clip in clips:
            lengths = []
            is_whole = bool(clip.further) and _lists_whole_file(clip, files)
            for part in _parts(clip, is_whole):
                try:
                    lengths.append(_length(part, files, decoding, conversion, convertible))
                except (DecodeError, ShardError) as error:
                    results.append((number, placed(part.place, error)))
                    break
            else:
                fault = _uneven_channels(clip, lengths)
                results.append((number, fault or Measured(lengths[0], _further_durations(clip, lengths, is_whole))))
    return results


def _lists_whole_file(clip: Clip, files: OpenFiles) -> bool:
    if clip.offset or not clip.duration:
        return not clip.offset
    try:
        return probe(clip.source.open(files)).seconds <= clip.duration + _TOLERANCE
    except (DecodeError, ShardError):  # It is reported when the clip is measured.
        return False


def _parts(clip: Clip, is_whole: bool) -> list[Clip]:
    """Beside a whole file the further clips are whole too, as they are when read. Channels keep the line's duration."""
    main, *cut = clip.parts()
    whole = clip._replace(duration=0).parts()[1:] if is_whole else cut
    return [main, *(a if own.key == MAIN else b for own, a, b in zip(clip.further, cut, whole, strict=True))]


def _length(clip: Clip, files: OpenFiles, decoding: bool, conversion: Conversion, convertible: set[ClipBytes]) -> float:
    """The clip's duration, cut to what there is."""
    member = clip.source.open(files)
    there = _decoded_seconds(member, clip.offset, clip.duration) if decoding else _seconds(member, clip)
    if decoding and not conversion.sliced and clip.source not in convertible:
        # A file is converted whole, so damage anywhere in it would stop the shard.
        is_whole = not (clip.offset or clip.duration)
        if not is_whole and conversion.rewrites(member, conversion.extension(clip.extension)):
            _decoded_seconds(member, 0, 0)
        convertible.add(clip.source)
    files.confirm()
    if there <= 0:
        raise DecodeError(f"its offset {clip.offset:g} is past the end. Correct it.")
    return there if not clip.duration or there < clip.duration - _TOLERANCE else clip.duration


def _uneven_channels(clip: Clip, lengths: list[float]) -> str | None:
    for own, seconds in zip(clip.further, lengths[1:], strict=True):
        if own.key == MAIN and abs(seconds - lengths[0]) > _TOLERANCE:
            return (
                f"{clip.place}: its channels {clip.written!r} and {own.written!r} last {lengths[0]:g} and "
                f"{seconds:g} s. Give the line a duration that both have."
            )
    return None


def _further_durations(clip: Clip, lengths: list[float], is_whole: bool) -> Record:
    """Those that the line needs, so that no further clip is cut to the duration that is found for the main one."""
    longest: dict[str, float] = {}
    for own, seconds in zip(clip.further, lengths[1:], strict=True):
        cut = own.own_cut(clip.record)
        stands_alone = is_whole and own.key != MAIN and abs(seconds - lengths[0]) > _TOLERANCE
        if (not cut[1]) if cut else stands_alone:
            key = OwnKeys.of(own.key).duration
            longest[key] = max(seconds, longest.get(key, 0))
    return longest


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
