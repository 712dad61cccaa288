"""What corpora call NeMo's keys, which columns may hold further clips, and values as a manifest can hold them."""

import datetime
import decimal
import functools
import json
import os
import re
from typing import Any

from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS
from tarred_datasets.catalogs.nemo.labels import LABEL_KEYS
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.speech.clips import MAIN
from tarred_datasets.text.transcripts import Transcripts

ALIASES = {
    MAIN: (
        *PATH_KEYS,
        *("path", "audio", "audio_path", "wav", "wav_filename", "file", "file_name", "filename"),
        *("wav_path", "file_path", "filepath", "audio_file", "file_names"),
    ),
    "text": ("text", "sentence", "transcript", "transcription", "wrd", "txt", "words", "tgt_text"),
    "duration": DURATION_KEYS,
    "offset": ("offset",),
    "label": ("label",),
}
CLIP_ENDINGS = ("_filepath", "_file_name", "_file_names", "_wav")
"""How NeMo, Hugging Face and SpeechBrain name the columns of a line's several clips."""

TEXT_KEYS = (*Transcripts().text_columns, "token_labels")
TARGET_KEYS = frozenset([*TEXT_KEYS, *LABEL_KEYS])
"""Where datasets look for a transcript or a label."""

_NEVER_CLIPS = frozenset([*ALIASES[MAIN], *ALIASES["text"], *TEXT_KEYS, "id", "key", "name", "url"])
_ABOUT_THE_ORIGIN = re.compile(r"(orig|abs_|old_).*|.*_(id|url)")
_LIKE_AN_ORIGIN = re.compile(r"(source|src|parent|recording|long|full)(_?(audio|recording|file|path|name))*")
_ALWAYS_COPIED = ("wrd", "txt", "words", "tgt_text")  # A config may name them as the text field.


def with_aliases(record: Record, keep_names: bool = False) -> Record:
    """A column is renamed to a key that the line lacks. With `keep_names` it is copied, as a few always are."""
    for key, given in _candidates(tuple(record), keep_names):
        found = next((name for name in given if key != "text" or _is_transcript(name, record[name])), None)
        if found and (keep_names or found.casefold() in _ALWAYS_COPIED):
            record = record | {key: record[found]}
        elif found:
            record = {key if name == found else name: value for name, value in record.items()}
    return record


def _is_transcript(name: str, value: Any) -> bool:
    """Under `words`, a list has their times, and a number is their count. `txt` may name a file."""
    if name.casefold() == "words":
        return isinstance(value, str) and not value.strip().isdecimal()
    return not isinstance(value, list | dict) and not (name.casefold() == "txt" and str(value).endswith(".txt"))


@functools.lru_cache(256)
def _candidates(columns: tuple[str, ...], keep_names: bool) -> list[tuple[str, list[str]]]:
    """Each key that is lacking, with the columns that may stand for it. Most lines of a file have the same."""
    names = {name.casefold(): name for name in columns}
    has_text = keep_names and not set(columns).isdisjoint(TEXT_KEYS)
    lacking = (key for key in ALIASES if key not in columns and not (key == "text" and has_text))
    pairs = ((key, [names[name] for name in ALIASES[key] if name in names]) for key in lacking)
    return [(key, given) for key, given in pairs if given]


@functools.lru_cache(1024)
def may_hold_clips(key: str) -> bool:
    """Not another name for the main clip, nor a note of where it came from."""
    return key.casefold() not in _NEVER_CLIPS and not _ABOUT_THE_ORIGIN.fullmatch(key.casefold())


def seems_an_origin(key: str) -> bool:
    """Beside a main clip, `source_file` is more often the recording that it was cut from than a clip."""
    return _LIKE_AN_ORIGIN.fullmatch(key.casefold()) is not None


def audio_paths(value: Any) -> list[tuple[int | None, str]]:
    """If the value is a path that is named as audio is, or a list of such: each place in the list, and path."""
    if isinstance(value, str):
        return [(None, value)] if _is_audio_path(value) else []
    return list(enumerate(value)) if isinstance(value, list) and all(map(_is_audio_path, value)) else []


def _is_audio_path(value: Any) -> bool:
    return isinstance(value, str) and "." in value and is_audio(value.rstrip())


def as_json(key: object, value: Any) -> Any:
    def convert(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode()
        if isinstance(item, datetime.date | datetime.time):
            return item.isoformat()
        if isinstance(item, decimal.Decimal):
            return float(item)
        return item.tolist() if hasattr(item, "tolist") else os.fspath(item)

    try:
        return json.loads(json.dumps(value, default=convert), parse_constant=lambda _: None)  # JSON has no NaN.
    except (TypeError, ValueError):
        raise ManifestError(f"its column {key!r} holds a {type(value).__name__}, which is not JSON. Drop it.") from None
