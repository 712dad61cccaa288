"""When the duration that a dataset states of a clip may stand in for measuring it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tarred_datasets.audio.decode import Probe
from tarred_datasets.audio.parts import SLACK
from tarred_datasets.audio.stated import TOLERANCE
from tarred_datasets.catalogs.nemo.fields import OwnKeys, number

STATED = "_stated"
"""Set in a line whose `duration` was trusted. Its clip is checked against that when it is read."""

DURATION_SOURCES = (
    *("duration", "duration_s", "duration_sec", "duration_seconds", "audio_duration", "duration_ms"),
    *("num_samples", "end_time"),
)
"""The keys that may give a clip's length. Which one does is found by measuring a few clips."""

STARTS = ("begin_time", "start_time")


def stated_seconds(record: Mapping[str, Any], source: str, rate: int) -> float | None:
    """What one of `DURATION_SOURCES` says, rounded to a whole frame so that float error cuts none off."""
    value = number(record.get(source)) or math.nan
    if source == "end_time":
        start = number(next((record[key] for key in STARTS if key in record), None))
        value -= math.nan if start is None else start
    frames = value if source == "num_samples" else value * rate / (1000 if source == "duration_ms" else 1)
    return Probe(rate, 1, round(frames)).seconds if 1 <= frames < math.inf else None


def trusted_source(measured: Sequence[tuple[Mapping[str, Any], Probe]]) -> tuple[str, int] | None:
    """The first source that is right about all of these clips, and the first clip's rate.

    A duration may be in another unit, or be that of the recording which the clip was cut from.
    """

    def is_right(source: str, rate: int) -> bool:
        pairs = ((stated_seconds(record, source, rate), clip.seconds) for record, clip in measured)
        return all(stated is not None and abs(stated - seconds) <= TOLERANCE for stated, seconds in pairs)

    if not measured:
        return None
    rate = measured[0][1].rate
    return next(((source, rate) for source in DURATION_SOURCES if is_right(source, rate)), None)


def own_durations(seconds: float, further: Mapping[str, float]) -> dict[str, float]:
    """`KEY_duration` for each further clip of another length than the main one, which it would else be cut to."""
    return {OwnKeys.of(key).duration: own for key, own in further.items() if abs(own - seconds) > SLACK}
