"""Path patterns to lists of paths. A path that exists as written is never treated as a pattern."""

import glob
import itertools
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from braceexpand import braceexpand

from tarred_datasets.errors import ManifestError, ShardError, TarredError

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable["Paths"]

MAX_PATHS = 1_000_000

_RANGE = r"-?\d+\.\.-?\d+(?:\.\.-?\d+)?|[A-Za-z]\.\.[A-Za-z]"
_BRACKETED_RANGE = re.compile(rf"[(\[<{{]({_RANGE})[)\]>}}]")
_BRACKETED_SET = re.compile(r"[(\[<]([^()\[\]<>,]*,[^()\[\]<>]*)[)\]>]")
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?\d+)?\}")


@dataclass(frozen=True)
class Kind:
    """What a pattern is expected to name: for messages, and for choosing files from a folder."""

    noun: str
    suffixes: tuple[str, ...]
    error: type[TarredError]


SHARDS = Kind("shard", (".tar",), ShardError)
MANIFESTS = Kind("manifest", (".json", ".jsonl", ".json.gz", ".jsonl.gz"), ManifestError)


def expand(paths: Paths, kind: Kind) -> list[str]:
    """Return the absolute paths that `paths` names, in order. Every one of them exists."""
    if isinstance(paths, str | os.PathLike):
        return [os.path.abspath(path) for path in _expand_text(os.path.expanduser(os.fspath(paths)), kind)]
    if isinstance(paths, bytes) or not isinstance(paths, Iterable):
        raise ValueError(f"{kind.noun}s must be given as a path, a pattern or a list of them, got {paths!r}")
    found = [path for item in paths for path in expand(item, kind)]
    if not found:
        raise kind.error(f"The list of {kind.noun}s is empty. Give at least one path or pattern.")
    return found


def natural_key(text: str) -> tuple[list[int | str], str]:
    """A sort key that puts audio_2 before audio_10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", text))], text


def _expand_text(text: str, kind: Kind) -> list[str]:
    if os.path.exists(text):
        return _literal(text, kind)
    folder, rest = _existing_folder(text)
    parts = _split_commas(rest)
    if len(parts) > 1:
        return [path for part in (folder + parts[0], *parts[1:]) if part.strip() for path in expand(part.strip(), kind)]

    ranges = _BRACKETED_RANGE.sub(r"{\1}", rest.replace("_OP_", "{").replace("_CL_", "}"))
    sets, replaced = ranges, 1
    while replaced:
        sets, replaced = _BRACKETED_SET.subn(r"{\1}", sets)
    try:
        return _existing(folder, sets, text, kind)
    except kind.error as error:
        if sets == ranges:
            raise
        try:  # "(a,b)" may be part of the name after all.
            return _existing(folder, ranges, text, kind)
        except kind.error:
            raise error from None


def _existing(folder: str, pattern: str, given: str, kind: Kind) -> list[str]:
    found: list[str] = []
    missing = []
    names = [folder + name for name in _braces(pattern, given, kind)]
    for name in names:
        matches = [name] if os.path.exists(name) else _glob(name)
        if not matches:
            missing.append(name)
        found.extend(path for match in matches for path in _literal(match, kind))
    if missing and names == [given]:
        raise kind.error(f"No {kind.noun} matches {given!r} (from {os.getcwd()!r}). Check the path.")
    if missing:
        raise kind.error(
            f"{len(missing)} of the {len(names)} {kind.noun}s that {given!r} names do not exist, the first being "
            f"{missing[0]!r}. Correct the pattern (both ends of a range count) or restore the files."
        )
    return found


def _braces(pattern: str, given: str, kind: Kind) -> list[str]:
    try:
        # braceexpand builds each range in memory, so the size is checked first.
        size = math.prod(abs(int(b) - int(a)) + 1 for a, b in _NUMBER_RANGE.findall(pattern))
        names = list(itertools.islice(braceexpand(pattern, escape=False), MAX_PATHS + 1)) if size <= MAX_PATHS else []
    except ValueError:
        raise kind.error(f"{given!r} does not exist, and its braces do not pair up. Check the pattern.") from None
    if max(size, len(names)) > MAX_PATHS:
        raise kind.error(f"{given!r} expands to more than {MAX_PATHS:,} paths. Check its ranges.")
    return names


def _glob(name: str) -> list[str]:
    folder, rest = _existing_folder(name)
    return sorted(glob.glob(glob.escape(folder) + rest, recursive=True), key=natural_key)


def _literal(path: str, kind: Kind) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    names = [name for name in os.listdir(path) if name.lower().endswith(kind.suffixes) and not name.startswith(".")]
    if not names:
        raise kind.error(f"The folder {path!r} holds no {kind.noun} ({', '.join(kind.suffixes)}). Check the path.")
    return [os.path.join(path, name) for name in sorted(names, key=natural_key)]


def _existing_folder(text: str) -> tuple[str, str]:
    """Split off the longest leading folder that exists: whatever brackets it holds are real."""
    end = len(text)
    while (end := text.rfind("/", 0, end)) >= 0:
        if os.path.isdir(text[: end + 1]):
            return text[: end + 1], text[end + 1 :]
    return "", text


def _split_commas(text: str) -> list[str]:
    """Split at the commas that stand outside every kind of bracket."""
    parts, depth = [""], 0
    for token in re.split(r"(_OP_|_CL_|[,(){}\[\]<>])", text):
        depth += (token in ("_OP_", "(", "{", "[", "<")) - (token in ("_CL_", ")", "}", "]", ">"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts
