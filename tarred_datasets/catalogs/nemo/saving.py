"""A dataset's lines, written as a NeMo manifest over the same tars or files."""

import gzip
import json
import os
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, TRACKS, file_id
from tarred_datasets.catalogs.nemo.layout import TAR_KEY, shard_number
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedRows
from tarred_datasets.catalogs.nemo.loose import LooseFiles
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.catalogs.nemo.pages import SKIPME
from tarred_datasets.catalogs.nemo.tars import ManifestTars
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.patterns import COMPRESSED_SUFFIXES, TAR_SUFFIXES, PathLike
from tarred_datasets.storage.writing import Folder

_PLACING = ("audio_filepath", "audio_filename", "duration", "offset", "shard_id", TAR_KEY)
_WORKED_OUT_ANEW = (FILE_ID, SKIPME, "audio_filename", "shard_id", TAR_KEY)


def save_manifest(rows: ListedRows, chosen: Ints, path: PathLike, rename: Mapping[str, str], storage: Storage) -> None:
    """The file appears only when it is complete."""
    _check_renaming(rename, rows)
    location = os.fspath(path)
    folder, name = Folder(urls.parent(location) if "/" in location else ".", storage), urls.base_name(location)
    if any(_is_same(file, folder / name) for file in (*rows.manifest.files, *filter(None, rows.shards))):
        raise ConfigError(f"{urls.shown(location)} is a file of this dataset, which reads it. Save under another name.")
    if name.lower().endswith(COMPRESSED_SUFFIXES) and not name.lower().endswith(".gz"):
        raise ConfigError(f"{urls.shown(location)} would not be what its name says. End it with .json or .json.gz.")
    with folder.create(name) as file:
        lines = (_encoded(_renamed(record, rename)) for record in _records(rows, chosen.tolist()))
        if name.lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed:
                compressed.writelines(lines)
        else:
            file.writelines(lines)


def _check_renaming(rename: Mapping[str, str], rows: ListedRows) -> None:
    if not isinstance(rename, Mapping) or not all(isinstance(name, str) for pair in rename.items() for name in pair):
        raise ValueError(f'rename must be a dict such as {{"prediction": "text"}}, got {rename!r}')
    names = rows.manifest.names
    for old, new in rename.items():
        if old not in names:
            raise ManifestError(
                f"No line of {rows.manifest.name} has the {old!r} that rename names. {arguments.nearest(old, names)}"
            )
        if old in _PLACING or new in _PLACING:
            raise ValueError(f"rename cannot make {new!r} of {old!r}, since that would change which audio a line has")
    if repeated := [new for new, count in Counter(rename.values()).items() if count > 1]:
        raise ValueError(f"rename gives the name {repeated[0]!r} to several fields")


def _is_same(file: File, location: str) -> bool:
    return file.location == urls.shown(location) or os.path.realpath(location) == os.path.realpath(file.location)


def _records(rows: ListedRows, chosen: Iterable[int]) -> Iterator[Record]:
    locations = [shard.location for shard in rows.shards if shard is not None]
    tars = _TarKeys(locations, may_have_namesakes=not isinstance(rows.catalog, ManifestTars))
    for row in chosen:
        line, (shard, number) = rows.line(row), rows.locate(row)
        record: Record = {"audio_filepath": None, "duration": None}
        record |= {name: line[name] for name in line if name in line and name not in _WORKED_OUT_ANEW}
        if CHANNEL_PATHS in record:
            record["audio_filepath"] = record.pop(CHANNEL_PATHS)
        if "text_filepath" in record:
            record["text_filepath"] = _absolute(line, record["text_filepath"])
        if isinstance(rows.catalog, LooseFiles):
            yield _with_absolute_clips(record, line)
        elif isinstance(rows.catalog, ManifestTars):
            tar = rows.shards[shard]  # None for a line that no tar holds, which is as bad in the new manifest.
            yield record if tar is None else record | tars.of(tar.location)
        else:
            yield _of_another_format(record, line, rows.spans(shard, number), tars)


def _of_another_format(record: Record, line: Line, spans: Mapping[str, Span], tars: "_TarKeys") -> Record:
    """Of a catalog's own columns, only those that choose a clip's channels mean the same in a manifest."""
    own = {name: value for name, value in record.items() if not name.startswith("_") or name.endswith(TRACKS)}
    places = _places(spans, tars, line)
    if not places.keys() & {"shard_id", TAR_KEY}:
        own = _with_absolute_clips(own, line)  # The spans have only the clips that this dataset reads.
    paths = places["audio_filepath"]
    if file_id(paths[0] if isinstance(paths, list) else paths) != line[FILE_ID]:
        own.setdefault("id", line[FILE_ID])  # A manifest's keys follow from its paths.
    return own | places


def _with_absolute_clips(record: Record, line: Line) -> Record:
    return {name: _absolute(line, value) if _names_clips(name, value) else value for name, value in record.items()}


def _names_clips(name: str, value: Any) -> bool:
    paths = value if isinstance(value, list) else [value]
    return name == "audio_filepath" or any(isinstance(path, str) and is_audio(path) for path in paths)


def _absolute(line: Line, path: Any) -> Any:
    """The new manifest may lie anywhere."""
    if isinstance(path, list):
        return [_absolute(line, own) for own in path]
    found = line.lines.beside(line.number, path) if isinstance(path, str) else path
    return os.path.abspath(found) if isinstance(found, str) and os.path.isfile(found) else path


def _places(spans: Mapping[str, Span], tars: "_TarKeys", line: Line) -> Record:
    """Where the members of another format's row lie, in a manifest's terms."""
    main = AUDIO if AUDIO in spans else next(iter(spans))
    in_tars = spans[main].file.location.lower().endswith(TAR_SUFFIXES)
    if in_tars:
        can_be_named = all(span.file == spans[main].file for span in spans.values())
    else:
        can_be_named = all(span.size == span.file.size and span.file.origin is None for span in spans.values())
    if not can_be_named:
        raise ConfigError(
            f"The audio of {line.place} is neither in one tar nor in local files of its own, so no manifest can name "
            "it. Keep the side files and join them at each start, or pack the data with `tarred pack` first."
        )
    places: Record = tars.of(spans[main].file.location) if in_tars else {}
    for member, span in spans.items():
        path = span.name if in_tars else span.file.location
        key, _, item = member.rpartition(".")
        if key and item.isdecimal():
            places.setdefault("audio_filepath" if key == AUDIO else key, []).append(path)
        else:
            places["audio_filepath" if member == main else member] = path
    return places


class _TarKeys:
    """The keys that tell a line's tar: its number, and where several have that, as much of its path as differs.

    Tars `may_have_namesakes` beside them with equal numbers and members, as those of a Shar's custom recordings.
    """

    def __init__(self, locations: Sequence[str], may_have_namesakes: bool) -> None:
        numbers = list(map(shard_number, locations))
        self._is_told_by_number = not may_have_namesakes and None not in numbers and len(set(numbers)) == len(numbers)
        self._shared = posixpath.commonprefix(locations).rfind("/") + 1

    def of(self, location: str) -> Record:
        number = shard_number(location)
        keys: Record = {} if number is None else {"shard_id": number}
        return keys if self._is_told_by_number else keys | {TAR_KEY: location[self._shared :]}


def _renamed(record: Record, rename: Mapping[str, str]) -> Record:
    """A line that lacks the old field keeps what it has under the new name."""
    moved = {new: record.pop(old) for old, new in rename.items() if old in record}
    if "text" in moved:
        record.pop("token_labels", None)  # They were made from the old text, and would be used in place of the new.
    return record | moved


def _encoded(record: Record) -> bytes:
    return json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n"
