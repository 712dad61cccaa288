"""What the tools tell from a line's keys: which may name further clips, and whether any has a transcript."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, PATH_KEYS, OwnKeys, is_path_list, number
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.engine.lines import Line
from tarred_datasets.packing.speech.columns import TARGET_KEYS

BARE_CLIPS = "No clip has a transcript or a label beside it, and no manifest was found. Name any with --manifest."


def has_target(record: Mapping[str, Any], keys: Iterable[str] = TARGET_KEYS) -> bool:
    """A `target` that names a clip is no label."""
    values = (record.get(key) for key in keys)
    return any(value not in (None, "") and not (isinstance(value, str) and is_audio(value)) for value in values)


def has_targets(manifest: PagedManifest) -> bool:
    """Whether any line has one. It reads only as far as the first that does."""
    keys = [key for key in TARGET_KEYS if key in manifest.names and key not in manifest.clips]
    numbers = np.flatnonzero(manifest.pages.sizes).tolist() if keys else []
    pages = map(manifest.page, numbers)
    return any(has_target(Line(page, line), keys) for page in pages for line in range(len(page.table)))


def untranscribed_note(keys: Iterable[str]) -> str:
    shown = ", ".join(key for key in keys if not key.startswith("_"))
    return (
        f"No line has a transcript or a label. The columns are: {shown}. If one of them holds it, pack the data "
        "again with --rename COLUMN=text, or name it in td.AudioDataset's fields."
    )


def further_paths(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each key and path that is named as audio is, besides the main clip's first file."""
    for key, value in record.items():
        if is_path_list(value):
            own = CHANNEL_PATHS if key in PATH_KEYS else key
            yield from ((own, path) for path in value if own == CHANNEL_PATHS or is_audio(path))
        elif isinstance(value, str) and key not in PATH_KEYS and is_audio(value):
            yield key, value


def further_part(record: Mapping[str, Any], key: str) -> tuple[float, float]:
    """The offset and duration that a further clip must have, or NaN. Only a channel must be as long as the line."""
    offset, duration = map(record.get, ("offset", "duration") if key == CHANNEL_PATHS else OwnKeys.of(key)[:2])
    if offset is None and duration is None:
        offset = record.get("offset")
    return or_nan(number(offset)), or_nan(number(duration))


def or_nan(seconds: float | None) -> float:
    return math.nan if seconds is None else seconds
