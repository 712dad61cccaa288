"""Windows as lines that stand by themselves, for a saved manifest. What describes a whole clip is cut or left out."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from tarred_datasets.audio.decode import as_seconds
from tarred_datasets.audio.parts import SLACK
from tarred_datasets.catalogs.lengths import STATED
from tarred_datasets.catalogs.nemo.fields import OwnKeys, number
from tarred_datasets.catalogs.nemo.listed import ListedRows, files_of
from tarred_datasets.catalogs.nemo.windows import Excerpt, WindowRows
from tarred_datasets.datasets.speech.aligned import unlike_lengths
from tarred_datasets.datasets.speech.contents import TRANSCRIPTS
from tarred_datasets.datasets.speech.frame_labels import FrameLabels
from tarred_datasets.storage.files import OpenFiles


def standing_alone(rows: WindowRows, labels: Sequence[FrameLabels], keeps_text: bool, files: OpenFiles) -> WindowRows:
    dropped = [STATED] if keeps_text else [STATED, *TRANSCRIPTS.text_columns, "token_labels"]
    uncut = lru_cache(maxsize=1)(partial(_uncut_clips, rows.whole, files))
    return rows.restating(partial(_own_values, rows.windows.rate, labels, dropped, uncut))


def _uncut_clips(rows: ListedRows, files: OpenFiles, row: int) -> dict[str, float]:
    """A whole line shows by its length that a further clip stands by itself. A window's line has to say so."""
    line, values = rows.line(row), {}
    for key in rows.clip_keys:
        own = OwnKeys.of(key)
        if own.offset not in line and own.duration not in line:
            members = rows.members(row, files)
            if (further := files_of(members, key)) and unlike_lengths(further[0], rows.main(members), line):
                values[own.offset] = 0.0
    return values


def _own_values(
    rate: int,
    labels: Sequence[FrameLabels],
    dropped: list[str],
    uncut: Callable[[int], dict[str, float]],
    window: Excerpt,
    whole_row: int,
    whole_seconds: float,
) -> dict[str, Any]:
    whole, values = window.whole, dict[str, Any].fromkeys(dropped) | uncut(whole_row)
    for own in labels:
        cut = own.along(own.read(whole, whole_seconds), window.start, [], window.frames, rate).tolist()
        values[own.field.name] = " ".join(map(str, cut)) if isinstance(whole[own.field.name], str) else cut
    for key in (key for key in whole if isinstance(whole[key], str | list)):
        # A further clip with a cut of its own runs along if it is as long, so that cut has to move too.
        offset, duration, _ = OwnKeys.of(key)
        seconds, first = number(whole.get(duration)), number(whole.get(offset, 0))
        if seconds and first is not None and abs(seconds - whole_seconds) <= SLACK:
            values[offset] = as_seconds(int(first * rate) + window.start, rate)
            values[duration] = as_seconds(window.frames, rate)
    return values
