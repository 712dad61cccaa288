"""The durations that lines lack or overstate, from the audio itself."""

from functools import partial

import numpy as np

from tarred_datasets.audio.decode import Probe, decode, peek_header, probe
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.packing.clip_table import ClipTable
from tarred_datasets.packing.clips import Clip, ClipBytes, placed
from tarred_datasets.packing.conversion import Conversion
from tarred_datasets.packing.executor import Executor
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

_BATCH, _TOLERANCE = 128, 0.05


def measure(table: ClipTable, workers: Executor, decoding: bool, conversion: Conversion) -> list[str]:
    """Set the clips' durations, a bad one's to 0, and return the faults."""
    # A clip can be left out only before the shards are planned, so `skip_bad` has to decode them all now.
    condition = "1" if decoding or conversion.sliced else "duration = 0"
    count = table.count(condition)
    sizes = [min(_BATCH, count - start) for start in range(0, count, _BATCH)]
    faults: dict[int, str] = {}

    def note(_: int, results: list[tuple[int, float | str]]) -> None:
        for number, result in results:
            if isinstance(result, str):
                faults[number] = result
            table.set_duration(number, 0 if isinstance(result, str) else result)

    work = partial(_measure, decoding=decoding, conversion=conversion)
    workers.run("Measuring", work, table.batches(condition, _BATCH), sizes, note)
    return [faults[number] for number in sorted(faults)]


def _measure(clips: list[tuple[int, Clip]], decoding: bool, conversion: Conversion) -> list[tuple[int, float | str]]:
    """Each clip's duration, cut to what there is, or what is wrong with it."""
    results: list[tuple[int, float | str]] = []
    convertible: set[ClipBytes] = set()
    with OpenFiles() as files:
        for number, clip in clips:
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
                fault = None if seconds > 0 else f"its offset {clip.offset:g} is past the end. Correct it."
            except (DecodeError, ShardError) as error:
                fault = str(error)
            results.append((number, seconds if fault is None else placed(clip.place, fault)))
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
