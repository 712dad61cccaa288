"""Windows as lines that stand by themselves, for a saved manifest. What describes a whole clip is cut or left out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tarred_datasets.audio.decode import as_seconds
from tarred_datasets.audio.parts import SLACK
from tarred_datasets.catalogs.lengths import STATED
from tarred_datasets.catalogs.nemo.fields import OwnKeys, number
from tarred_datasets.catalogs.nemo.windows import Excerpt, WindowRows
from tarred_datasets.datasets.speech.contents import TRANSCRIPTS
from tarred_datasets.datasets.speech.frame_labels import FrameLabels


def standing_alone(rows: WindowRows, labels: Sequence[FrameLabels], keeps_text: bool) -> WindowRows:
    dropped = [STATED] if keeps_text else [STATED, *TRANSCRIPTS.text_columns, "token_labels"]
    return rows.restating(partial(_own_values, rows.windows.rate, labels, dropped))


def _own_values(
    rate: int, labels: Sequence[FrameLabels], dropped: list[str], window: Excerpt, whole_seconds: float
) -> dict[str, Any]:
    whole, values = window.whole, dict[str, Any].fromkeys(dropped)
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
