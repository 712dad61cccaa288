"""Patterns to lists of paths, URLs and commands. A path that exists as written is never treated as a pattern."""

import glob
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from braceexpand import braceexpand

from tarred_datasets.errors import ManifestError, ShardError, TarredError
from tarred_datasets.storage import urls

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable["Paths"]

MAX_PATHS = 1_000_000

_MOST_CHARACTERS = 256 << 20
_MOST_MISSING = 1000

_RANGE = r"-?\d+\.\.-?\d+(?:\.\.-?\d+)?|[A-Za-z]\.\.[A-Za-z]"
_BRACKETED_RANGE = re.compile(rf"[(\[<{{]({_RANGE})[)\]>}}]")
_BRACKETED_SET = re.compile(r"[(\[<]([^()\[\]<>,]*,[^()\[\]<>]*)[)\]>]")
_NUMBER_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?\d+)?\}")
_STRUCTURE = re.compile(rf"{_NUMBER_RANGE.pattern}|\{{[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?\}}|[{{,}}]")
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SEPARATOR = re.compile(rf"\[[0-9A-Fa-f:]+\]|(::|,\s*(?={urls.SCHEME}|{urls.PIPE}))")  # Not in an IPv6 address.
_CHAINED = re.compile(r"\s*(\w*cache|cached|(zip|tar|libarchive)://.*)")  # What fsspec puts before its own "::".


class Exact(str):
    """A path or URL that comes from a data file. It is never expanded, and never a command."""


@dataclass(frozen=True)
class Kind:
    """What a pattern is expected to name: for messages, and for choosing files from a folder."""

    noun: str
    suffixes: tuple[str, ...]
    error: type[TarredError]
    keeps_copies: bool = False  # The caller chooses among compressed copies of one file.

    @property
    def takes_any_name(self) -> bool:
        """The caller then sorts out all that a folder holds, its subfolders too."""
        return "" in self.suffixes


COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")


def with_compressed(*suffixes: str) -> tuple[str, ...]:
    """The suffixes, and each of them followed by that of a compression: .tsv, .tsv.gz, .tsv.bz2 and so on."""
    return (*suffixes, *(suffix + compressed for suffix in suffixes for compressed in COMPRESSED_SUFFIXES))


TAR_SUFFIXES = (*with_compressed(".tar"), ".tgz", ".tbz2", ".txz")
SHARDS = Kind("shard", TAR_SUFFIXES, ShardError)
MANIFESTS = Kind("manifest", with_compressed(".json", ".jsonl"), ManifestError)


def expand(paths: Paths, kind: Kind, remote_glob: Callable[[str], list[str]] | None = None) -> list[str]:
    """Return the absolute paths, URLs and commands that `paths` names, in order. A path may be a broken link."""
    if isinstance(paths, Exact):
        if not (urls.is_url(paths) or os.path.lexists(paths)):
            raise kind.error(f"The {kind.noun} {str(paths)!r} does not exist. Restore it, or name the files yourself.")
        return [str(paths) if urls.is_url(paths) else os.path.abspath(paths)]
    if isinstance(paths, str | os.PathLike):
        if "\0" in os.fspath(paths):
            raise kind.error(f"{urls.shown(paths)!r} holds a null character, which no path can. Check it.")
        text = os.path.expanduser(os.fspath(paths))
        parts = [text] if os.path.exists(text) else _separate(_substitute(text, kind))
        return [location for part in parts for location in _expand_part(part, kind, remote_glob)]
    if isinstance(paths, bytes) or not isinstance(paths, Iterable):
        raise ValueError(f"{kind.noun}s must be given as a path, a pattern or a list of them, got {paths!r}")
    found = [path for item in paths for path in expand(item, kind, remote_glob)]
    if not found:
        raise kind.error(f"The list of {kind.noun}s is empty. Give at least one path or pattern.")
    return found


def in_folder(folder: str, paths: Iterable[str], kind: Kind) -> list[str]:
    """Those of a folder's files that are of this kind and not hidden, in natural order."""
    names = {path: path.rpartition("/")[2].lower() for path in paths}
    found = [path for path, name in names.items() if name.endswith(kind.suffixes) and not name.startswith(".")]
    present = set(found)
    found = [path for path in found if kind.keeps_copies or not _is_compressed_copy(path, present)]
    if not found:
        raise kind.error(
            f"The folder {urls.shown(folder)!r} holds no {kind.noun} ({kind.suffixes[0]}). Check the path."
        )
    return sorted(found, key=natural_key)


def natural_key(text: str) -> tuple[list[int | str], str]:
    """A sort key that puts audio_2 before audio_10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]+)", text))], text


def _is_compressed_copy(path: str, present: set[str]) -> bool:
    """Whether it is a text such as a.txt.zst beside a.txt or a.txt.gz: zstd and lz4 leave the original in place.

    Tars and gzipped files are never taken for copies, since stored states count every one of them.
    """
    original, suffix = os.path.splitext(path)
    if suffix == ".gz" or suffix not in COMPRESSED_SUFFIXES or path.lower().endswith(TAR_SUFFIXES):
        return False
    return original in present or f"{original}.gz" in present


def _substitute(text: str, kind: Kind) -> str:
    def value(match: re.Match[str]) -> str:
        if (found := os.environ.get(f"WDS_{match[1]}")) is None and urls.PIPE not in text:  # Else it is the shell's.
            raise kind.error(f"{urls.shown(text)!r} needs the environment variable WDS_{match[1]}. Set it.")
        return match[0] if found is None else found

    return _VARIABLE.sub(value, text)


def _separate(text: str) -> Iterator[str]:
    start = 0
    for match in _SEPARATOR.finditer(text):
        before, after = text[start : match.start()], text[match.end() :]
        in_query = urls.split_query(before)[1] and urls.is_local(after) and not after.startswith("/")
        if match[1] and not (match[1] == "::" and (in_query or _CHAINED.fullmatch(before.split("::")[-1]))):
            yield before.strip()
            start = match.end()
    yield text[start:].strip() if start else text


def _expand_part(text: str, kind: Kind, remote_glob: Callable[[str], list[str]] | None) -> list[str]:
    if text.startswith("file://") or urls.is_local(text) or os.path.exists(text):
        return list(map(os.path.abspath, _expand_text(os.path.expanduser(text.removeprefix("file://")), kind)))
    base, query = urls.split_query(text)
    pattern = _BRACKETED_RANGE.sub(r"{\1}", base.replace("_OP_", "{").replace("_CL_", "}"))
    if text.startswith(urls.PIPE):  # Other brackets are the shell's.
        return _braces(pattern, text, kind)
    pattern = _BRACKETED_SET.sub(r"{\1}", pattern)
    if _NUMBER_RANGE.search(query):
        return _braces(pattern + query, text, kind)
    found = []
    for name in _braces(pattern, text, kind):
        if "*" not in name or urls.is_http(name) or remote_glob is None:
            found.append(name + query)
        elif matches := remote_glob(name):
            found += sorted(matches, key=natural_key)
        else:
            raise kind.error(f"No {kind.noun} matches {urls.shown(name)!r}. Check the URL.")
    return found


def _expand_text(text: str, kind: Kind) -> list[str]:
    if os.path.exists(text):
        return _literal(text, kind)
    folder, rest = _existing_folder(text)
    parts = _split_commas(rest)
    if len(parts) > 1:
        parts = [os.path.expanduser(part.strip()) for part in (folder + parts[0], *parts[1:]) if part.strip()]
        return [path for part in parts for path in _expand_text(part, kind)]

    ranges = _BRACKETED_RANGE.sub(r"{\1}", rest.replace("_OP_", "{").replace("_CL_", "}"))
    sets = ranges
    replaced = 1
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
        if len(missing) == _MOST_MISSING:
            break
        found.extend(path for match in matches for path in _literal(match, kind))
    if missing:  # A folder that may not be read looks empty.
        _entries(_existing_folder(missing[0])[0] or ".", kind).close()
    if missing and names == [given]:
        raise kind.error(f"No {kind.noun} matches {given!r} (from {os.getcwd()!r}). Check the path.")
    if missing:
        count = f"{len(missing)} or more" if len(missing) == _MOST_MISSING else len(missing)
        raise kind.error(
            f"{count} of the {len(names)} {kind.noun}s that {given!r} names do not exist, the first being "
            f"{missing[0]!r}. Correct the pattern (both ends of a range count) or restore the files."
        )
    return found


def _braces(pattern: str, given: str, kind: Kind) -> list[str]:
    most = min(MAX_PATHS, _MOST_CHARACTERS // max(len(pattern), 1))
    try:
        if _count(pattern) <= most:  # First, since braceexpand builds each range in memory.
            return list(braceexpand(pattern, escape=False)) if "{" in pattern or "}" in pattern else [pattern]
    except (ValueError, IndexError, RecursionError):
        what = "does not exist, and its braces do not pair up"
    else:
        what = f"expands to more than {most:,} paths"
    raise kind.error(f"{urls.shown(given)!r:.300} {what}. Check the pattern.")


def _count(pattern: str) -> int:
    """No fewer than the names that the pattern gives, or than the length of any of its ranges."""
    levels = [[0, 1]]  # For each open brace: the names of its finished choices, and of the current one.
    for match in _STRUCTURE.finditer(pattern):
        if match[0] == "{":
            levels.append([0, 1])
        elif match[0] == "," and len(levels) > 1:
            levels[-1] = [sum(levels[-1]), 1]
        elif match[0] != ",":
            count = sum(levels.pop()) if match[0] == "}" else abs(int(match[2]) - int(match[1])) + 1 if match[1] else 52
            levels[-1][1] = min(levels[-1][1] * count, MAX_PATHS + 1)
    return max(map(sum, levels))


def _glob(name: str) -> list[str]:
    folder, rest = _existing_folder(name)
    if locked := sorted(set(_locked_folders(glob.escape(folder), rest)), key=natural_key):
        # It is no error, since the root of many a disk has a lost+found that only root may read.
        warnings.warn(
            f"{name!r} passes over {len(locked)} folder(s) that may not be read, the first being {locked[0]!r}. Check "
            "the permissions, or narrow the pattern.",
            stacklevel=1,
        )
    return sorted(glob.glob(glob.escape(folder) + rest, recursive=True), key=natural_key)


def _locked_folders(start: str, pattern: str) -> Iterator[str]:
    """The folders on the pattern's way that `glob` takes for empty, since it may not look into them."""
    parts = pattern.split("/")
    for depth in range(1, len(parts)):
        is_listed = glob.has_magic(parts[depth]) or parts[depth - 1] == "**"
        needed = os.R_OK | os.X_OK if is_listed else os.X_OK
        folders = glob.iglob(start + "/".join(parts[:depth]) + "/", recursive=True)
        yield from (folder for folder in folders if not os.access(folder, needed, effective_ids=True))


def _literal(path: str, kind: Kind) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    with _entries(path, kind) as entries:
        return in_folder(path, (entry.path for entry in entries), kind)


def _entries(folder: str, kind: Kind) -> "os._ScandirIterator[str]":
    try:
        return os.scandir(folder)
    except OSError as error:
        raise kind.error(f"The folder {folder!r} cannot be listed: {error.strerror}. Check its permissions.") from None


def _existing_folder(text: str) -> tuple[str, str]:
    """Split off the longest leading folder that exists: whatever brackets it holds are real."""
    end = len(text)
    while (end := text.rfind("/", 0, end)) >= 0:
        if os.path.isdir(text[: end + 1]):
            return text[: end + 1], text[end + 1 :]
    return "", text


def _split_commas(text: str) -> list[str]:
    """Split at the commas that stand outside every kind of bracket."""
    parts = [""]
    depth = 0
    for token in re.split(r"(_OP_|_CL_|[,(){}\[\]<>])", text):
        depth += (token in ("_OP_", "(", "{", "[", "<")) - (token in ("_CL_", ")", "}", "]", ">"))
        if token == "," and depth <= 0:
            parts.append("")
        else:
            parts[-1] += token
    return parts
