"""A manifest as text: its lines, and their JSON."""

import array
import codecs
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.text_files import MOST_LINE_BYTES, utf8_blocks
from tarred_datasets.storage.files import File

Record = dict[str, Any]
ParseFunc = Callable[[str, str], Record | None]

MOST_DEPTH, MOST_KEYS = 100, 1000

_SHOWN_FAULTS = 5
_BLOCK_BYTES = 1 << 20
_ARRAY = re.compile(rb"\s*\[\s*[{\]]")
_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([][{}])')  # Outside strings.
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def records(
    file: File, parse_func: ParseFunc | None = None, faults: list[str] | None = None
) -> Iterator[tuple[int, Record]]:
    """Yield each line's number and object. At the end, malformed lines are raised together or added to `faults`."""
    path, own, keys = file.location, [], set[str]()
    for number, raw in _lines(file):
        try:
            if len(raw) > MOST_LINE_BYTES:
                raise _PastLimit(f"it is longer than {MOST_LINE_BYTES >> 20} MiB")
            line = raw.decode()
            record = _parse(line) if parse_func is None else _parse_with(parse_func, line, path)
        except UnicodeDecodeError as error:
            own.append(f"line {number}: byte {error.start + 1} is not UTF-8")
        except json.JSONDecodeError as error:
            own.append(f"line {number}: {error.msg} (column {error.colno})")
        except _PastLimit as error:
            own.append(f"line {number}: {error}")
        except Exception as error:  # The user's function may raise anything.
            own.append(f"line {number}: {type(error).__name__}: {error}")
        else:
            keys.update(record)
            if len(keys) > MOST_KEYS:
                raise ManifestError(f"{path} has over {MOST_KEYS:,} different keys by line {number}. Nest them in one.")
            yield number, record
    if faults is not None:
        faults += [f"{path}, {fault}. Each line must be one JSON object, in UTF-8." for fault in own]
    elif own:
        raise ManifestError(
            f"{path} has {len(own)} malformed line(s): {'; '.join(own[:_SHOWN_FAULTS])}"
            f"{'; ...' if len(own) > _SHOWN_FAULTS else ''}. Each line must be one JSON object, in UTF-8."
        )


def line_numbers(file: File) -> Sequence[int]:
    """The number of each line that holds a record; none if the file has gone. Only messages need them."""
    try:
        return array.array("q", (number for number, _ in _lines(file)))
    except ManifestError:
        return ()


class _PastLimit(ValueError):
    pass


def _parse(line: str) -> Record:
    if line.count("[") + line.count("{") > MOST_DEPTH:
        steps = (1 if sign in "[{" else -1 for sign in _BRACKET.findall(line) if sign)
        if any(depth > MOST_DEPTH for depth in itertools.accumulate(steps)):
            raise _PastLimit(f"it is nested more than {MOST_DEPTH} deep")
    record = json.loads(line, strict=False)
    if not isinstance(record, dict):
        raise TypeError(f"expected an object, found {type(record).__name__}")
    if "\\ud" in line or "\\uD" in line:
        json.dumps(record, ensure_ascii=False).encode()  # Half of a surrogate pair is not text.
    return record


def _parse_with(parse_func: ParseFunc, line: str, path: str) -> Record:
    """Rename the function's keys to a manifest's, and keep what the raw line says of its shard."""
    parsed = parse_func(line + "\n", path)
    if parsed is None:
        return {"audio_filepath": "", "duration": None, "_skipme": True}
    try:
        kept = {key: value for key, value in _parse(line).items() if key in ("shard_id", "_skipme")}
    except (ValueError, TypeError):
        kept = {}
    names = {"audio_file": "audio_filename", "orig_sr": "orig_sample_rate"}
    return kept | dict(parsed) | {new: parsed[old] for old, new in names.items() if old in parsed}


def _lines(file: File) -> Iterator[tuple[int, bytes]]:
    blocks = utf8_blocks(file, _BLOCK_BYTES)
    if _ARRAY.match(first := next(blocks, b"")):
        first += b"".join(blocks)
        if (items := _array_items(first)) is not None:
            yield from items
            return
    # Split as bytes: `str.splitlines` would also break at U+2028 or a form feed inside a sentence.
    for number, line in enumerate(
        (line for block in itertools.chain([first], blocks) for line in block.splitlines()), 1
    ):
        line = line.removeprefix(codecs.BOM_UTF8)  # `cat` leaves each part's mark in place.
        if line.strip():
            yield number, line


def _array_items(data: bytes) -> list[tuple[int, bytes]] | None:
    """The items of a file that is one JSON array, as if each were a line."""
    items, decoder = [], json.JSONDecoder(strict=False)
    try:
        text = data.decode()
        at, counted, number = text.index("[") + 1, 0, 1
        while (gap := _BETWEEN_ITEMS.match(text, at)) and text[gap.end()] != "]":
            number += text.count("\n", counted, gap.end())
            counted = gap.end()
            _, at = decoder.raw_decode(text, counted)
            items.append((number, text[counted:at].encode()))
    except (ValueError, IndexError, RecursionError):
        return None
    return None if text[at:].strip(", \t\r\n") != "]" else items
