"""What is SpeechBrain's own: a JSON file that is one object of entries by ID, and clips that are objects."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.text_files import read_text, utf8_blocks
from tarred_datasets.packing.speech import segments
from tarred_datasets.packing.speech.clips import MAIN, ClipBytes
from tarred_datasets.packing.speech.columns import ALIASES, CLIP_ENDINGS, audio_paths, may_hold_clips, seems_an_origin
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.storage.files import File

_OBJECT_OF_OBJECTS = re.compile(rb'\s*\{\s*"(?:[^"\\]|\\.)*+"\s*:\s*\{')
_HEAD = 1 << 16


def entries(file: File) -> Iterator[tuple[str, Record]] | None:
    """The place and fields of each entry, or None if the file is not of this kind."""
    head = next(utf8_blocks(file, _HEAD), b"")
    if not _OBJECT_OF_OBJECTS.match(head) or _starts_with_a_line(head):
        return None
    try:
        whole = json.loads(read_text(file), strict=False, object_pairs_hook=_without_repeats)
        json.dumps(whole, ensure_ascii=False).encode()  # Half of a surrogate pair is not text.
    except (ValueError, RecursionError) as error:
        raise ManifestError(f"{file.location} is not one JSON object of entries ({error}). Correct it.") from None
    if wrong := [name for name, entry in whole.items() if not isinstance(entry, dict)]:
        raise ManifestError(f"{file.location}: the entry {wrong[0]!r} is not an object. Correct or remove it.")
    return ((f"entry {name!r}", {"id": name} | entry) for name, entry in whole.items())


def _starts_with_a_line(head: bytes) -> bool:
    """JSON Lines may start with a nested object too, as in {"audio": {"path": ...}, "text": ...}."""
    first, *others = itertools.islice(filter(bytes.strip, head.splitlines()), 2)
    try:
        line = json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    is_clip = any(key in ALIASES[MAIN] or key.endswith(CLIP_ENDINGS) for key in line)
    return bool(others) or is_clip or not all(isinstance(value, dict) for value in line.values())


def _without_repeats(pairs: list[tuple[str, Any]]) -> Record:
    found: Record = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it has {name!r} twice")
        found[name] = value
    return found


def flattened(record: Record, folders: Sequence[str], gathered: Gathered) -> Record:
    """The line with a path in place of each {"file": ..., "start": ..., "stop": ...}, whose bounds count samples."""
    for key, value in [(key, value) for key, value in record.items() if isinstance(value, dict)]:
        given = value.get("file", value.get("files"))
        bounds = {"start": value.get("start", 0), "stop": value.get("stop", value.get("start", 0))}
        has_bounds = not value.keys().isdisjoint(bounds)
        if key == MAIN:
            record |= {key: given or value.get("path")} | (bounds if has_bounds else {})
        elif (paths := audio_paths(given)) and _is_clip(key, value) and key not in gathered.keep_paths:
            record[key] = given
            if has_bounds and (found := gathered.finder.look_for(paths[0][1], folders)):
                cut = _cut(bounds, found.source, gathered)
                record |= {f"{key.removesuffix('_filepath')}_{name}": seconds for name, seconds in cut.items()}
    return record


def _is_clip(key: str, value: Record) -> bool:
    """An object with anything else in it is a note, which a path could not stand for."""
    is_bare = value.keys() <= {"file", "files", "start", "stop"}
    counts_samples = all(isinstance(value.get(name, 0), int) for name in ("start", "stop"))
    return is_bare and counts_samples and may_hold_clips(key) and not seems_an_origin(key)


def _cut(given: Record, source: ClipBytes, gathered: Gathered) -> Record:
    bounds = segments.Bounds("start", "stop", "samples")
    return segments.segment_of(given, bounds, lambda: gathered.probe(source)) or {}
