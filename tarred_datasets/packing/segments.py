"""An offset and a duration from the columns that give a segment by its start and end."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tarred_datasets.audio.decode import Probe
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, first_of, number
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.clips import seconds_in

_BOUND = re.compile(
    r"(?:(?:seg|segment|audio)_)?(?:(?P<start>start|begin|onset)|end|(?P<stop>stop))"
    r"(?:[_ ]?(?P<unit>time|s|secs?|seconds?|ms|samples?|frames?))?"
)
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


def bounds_of(record: Record) -> Bounds | None:
    matches = [(key, own) for key in record if record[key] is not None and (own := _BOUND.fullmatch(key.casefold()))]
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


def segment_of(record: Record, bounds: Bounds, describe: Callable[[], Probe]) -> Record | None:
    """The fields that make the line its segment: none if it is that already. None if the bounds say something else.

    A stated duration decides the unit. Without one the names do, and bounds that do not fit the file are an error.
    """
    duration, offset = seconds_in(record, DURATION_KEYS), seconds_in(record, ("offset",))
    start = _number(record[bounds.start]) if bounds.start else offset
    end = _number(record[bounds.end]) if bounds.end else 0.0
    is_open = not bounds.end or record[bounds.end] in _TO_THE_END or (bounds.unit == "samples" and start == end)
    if start is None or end is None or (end < start and not is_open):
        return _unusable(record, bounds, "which are no segment")
    if start == end and end and not is_open:
        return _unusable(record, bounds, "which leave no audio")
    whole = describe()
    count = round(end - start, 9) if end > start else 0  # No count means to the end.
    units = [bounds.unit]
    if duration and count:
        spans = {unit: _seconds(count, unit, whole) for unit in (bounds.unit, "seconds", "samples", "ms")}
        units = [unit for unit, span in spans.items() if abs(span - duration) <= min(_AGREEMENT, duration / 2)]
    elif start % 1 or end % 1:
        units = ["seconds" if bounds.unit == "samples" else bounds.unit]
    if not units:
        return None
    first, length = _seconds(start, units[0], whole), _seconds(count, units[0], whole)
    if first_of(record, ("offset",)) is not None and (duration or offset) and abs(first - offset) > _AGREEMENT:
        return {} if duration and offset else None  # The line places itself, and the bounds are about its origin.
    reach = first + (length or duration)
    if first and reach > whole.seconds and abs((length or duration) - whole.seconds) <= _AGREEMENT:
        return {}  # The file has been cut out of a longer one already.
    if first >= whole.seconds or reach > whole.seconds + _OVERSHOOT or 0 < length < _SHORTEST:
        return _unusable(record, bounds, f"which as {units[0]} do not fit a file of {whole.seconds:g} s")
    return {"offset": first} | ({"duration": length} if length else {})


def _number(value: Any) -> float | None:
    """A spreadsheet may have a comma for the point."""
    if value in _TO_THE_END:
        return 0.0
    found = number(value.replace(",", ".") if isinstance(value, str) else value)
    return found if found == found else 0.0


def _seconds(amount: float, unit: str, whole: Probe) -> float:
    if unit == "samples":
        return whole._replace(frames=int(amount)).seconds
    return amount / 1000 if unit == "ms" else amount


def _unusable(record: Record, bounds: Bounds, why: str) -> None:
    """A line with a duration can do without them."""
    if not seconds_in(record, DURATION_KEYS):
        values = " and ".join(f"{name} {record[name]!r}" for name in (bounds.start, bounds.end) if name)
        raise ManifestError(
            f"it has {values}, {why}. Correct them, rename them to say their unit (start_time and end_time, start_ms "
            "and end_ms, or start_sample and end_sample), or drop them."
        )
