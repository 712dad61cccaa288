"""An offset and a duration from the columns that give a segment by its start and end."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tarred_datasets.audio.decode import Probe
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, first_of, number
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.speech.clips import seconds_in

_BOUND = re.compile(
    r"(?:(?:seg|segment|audio)_)?(?:(?P<start>start|begin|onset)|end|(?P<stop>stop))"
    r"(?:[_ ]?(?P<unit>time|s|secs?|seconds?|ms|samples?|frames?))?"
)
_LIKE_A_START = re.compile(r"(.*[_ ]|t)?(start|begin|onset)([_ (].*)?|offset[_ (].*|from")
_TO_THE_END = (-1, "-1", "")
_OVERSHOOT = 0.5  # Seconds that a segment may run past the end, as in Kaldi.
_AGREEMENT = 0.1  # Seconds by which two statements of one length may differ.
_SHORTEST = 0.01  # Seconds. Below this, the numbers were not samples.


class Bounds(NamedTuple):
    """The columns of a line that hold its start and end. It may lack either."""

    start: str | None
    end: str | None
    unit: str  # What their names suggest: "seconds", "samples" or "ms".

    def __str__(self) -> str:
        return " and ".join(repr(name) for name in (self.start, self.end) if name)


@functools.lru_cache(1024)
def _as_bound(key: str) -> re.Match[str] | None:
    return _BOUND.fullmatch(key.casefold())


def bounds_of(record: Record) -> Bounds | None:
    matches = [(key, own) for key in record if (own := _as_bound(key)) and record[key] is not None]
    if not matches:
        return None
    start = next((key for key, match in matches if match["start"]), None)
    end = next((key for key, match in matches if not match["start"]), None)
    unit = next((match["unit"] for _, match in matches if match["unit"]), None)
    if unit is None:  # SpeechBrain's start and stop count samples.
        return Bounds(start, end, "samples" if any(match["stop"] for _, match in matches) else "seconds")
    return Bounds(
        start, end, "samples" if unit.startswith(("sample", "frame")) else "ms" if unit == "ms" else "seconds"
    )


def unread_start(record: Record) -> str | None:
    """For a line that starts with its file: a column of another name that seems to say otherwise."""
    if record.get("offset") is not None:
        return None
    return next((key for key in record if _seems_a_start(key) and (_number(record[key]) or 0) > 0), None)


@functools.lru_cache(1024)
def _seems_a_start(key: str) -> bool:
    return not _as_bound(key) and _LIKE_A_START.fullmatch(key.casefold()) is not None


class UnfitBounds(ManifestError):
    """Bounds that cannot be the segment, in a line that does not say otherwise which audio it has."""


class _Unfit(Exception):
    """Bounds that cannot be the segment. The message goes on from their values."""


def segment_of(record: Record, bounds: Bounds, describe: Callable[[], Probe]) -> Record | None:
    """The fields that make the line its segment, which are none if it is that already.

    Bounds that do not fit raise `UnfitBounds`, or give None if the line says without them which audio it has.
    """
    try:
        return _segment(record, bounds, describe)
    except _Unfit as why:
        duration = seconds_in(record, DURATION_KEYS)
        if duration and (record.get("offset") is not None or describe().seconds <= duration + _OVERSHOOT):
            return None
        values = " and ".join(f"{name} {record[name]!r}" for name in (bounds.start, bounds.end) if name)
        raise UnfitBounds(
            f"it has {values}, {why}. Correct them, rename them to say their unit (start_time and end_time, start_ms "
            "and end_ms, or start_sample and end_sample), or drop them."
        ) from None


def _segment(record: Record, bounds: Bounds, describe: Callable[[], Probe]) -> Record:
    duration, offset = seconds_in(record, DURATION_KEYS), seconds_in(record, ("offset",))
    if duration and offset:
        return {}  # The line places itself in full.
    start, count = _start_and_count(record, bounds, offset)
    whole = describe()
    unit = _unit(bounds, start, count, duration, whole)
    first, length = _seconds(start, unit, whole), _seconds(count, unit, whole)
    reach = first + (length or duration)
    if first and reach > whole.seconds and abs((length or duration) - whole.seconds) <= _AGREEMENT:
        return {}  # The file has been cut out of a longer one already.
    if first_of(record, ("offset",)) is not None and abs(first - offset) > _AGREEMENT:
        raise _Unfit(f"which do not start at its offset, {offset:g}")
    if first >= whole.seconds or reach > whole.seconds + _OVERSHOOT or 0 < length < _SHORTEST:
        raise _Unfit(f"which as {unit} do not fit a file of {whole.seconds:g} s")
    return {"offset": first} | ({"duration": length} if length else {})


def _start_and_count(record: Record, bounds: Bounds, offset: float) -> tuple[float, float]:
    """In the line's own unit. A count of 0 goes to the end of the file."""
    start = _number(record[bounds.start]) if bounds.start else offset
    if start is not None and (bounds.end is None or record[bounds.end] in _TO_THE_END):
        return start, 0
    end = _number(record[bounds.end]) if bounds.end else None
    if start is None or end is None or end < start:
        raise _Unfit("which are no segment")
    if end and start == end and bounds.unit != "samples":  # To SpeechBrain it means the rest of the file.
        raise _Unfit("which leave no audio")
    return start, round(end - start, 9)


def _unit(bounds: Bounds, start: float, count: float, duration: float, whole: Probe) -> str:
    """The one in which the bounds span the stated duration, or without that the one that their names suggest."""
    if not (duration and count):
        return "seconds" if bounds.unit == "samples" and (start % 1 or count % 1) else bounds.unit
    for unit in (bounds.unit, "seconds", "samples", "ms"):
        if abs(_seconds(count, unit, whole) - duration) <= min(_AGREEMENT, duration / 2):
            return unit
    raise _Unfit("which do not span its duration")


def _number(value: Any) -> float | None:
    """A spreadsheet may have a comma for the point."""
    found = number(value.replace(",", ".") if isinstance(value, str) else value)
    return found if found == found else 0.0


def _seconds(amount: float, unit: str, whole: Probe) -> float:
    if unit == "samples":
        return whole._replace(frames=int(amount)).seconds
    return amount / 1000 if unit == "ms" else amount
