"""Clips out of their shards again."""

import itertools
import os
import posixpath
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tarred_datasets.audio.decode import decode, probe
from tarred_datasets.audio.encode import encode
from tarred_datasets.audio.parts import fitted
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, TRACKS, file_id
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedRows, files_of
from tarred_datasets.catalogs.nemo.matching import whole_recording
from tarred_datasets.catalogs.nemo.tars import ManifestTars
from tarred_datasets.engine.deferred import realise
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.errors import ConfigError, ManifestError, ShardError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.output import json_lines
from tarred_datasets.packing.walking import each_row, portable
from tarred_datasets.storage import urls
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.storage.writing import whole_file, writing_to
from tarred_datasets.tools.fields import further_paths
from tarred_datasets.tools.in_place import Found, InPlace

MANIFEST = "manifest.json"

_LONGEST_PART = 150  # Bytes, which leaves room in a file name for a number and a temporary suffix.
_TOLERANCE = 0.05


def unpack(located: Found, out: str) -> tuple[int, dict[str, int]]:
    """Write each listed member under `out/audio`, and a manifest. Return the lines, and those left out by reason."""
    folder = Path(out).expanduser().absolute()
    with writing_to(folder):
        if folder.exists() and any(folder.iterdir()):  # Nor can a link that is there already lead elsewhere.
            raise ConfigError(f"{folder} is not empty. Choose another folder, or empty it first.")
    rows = located.rows()
    faults, count = [] if isinstance(located, InPlace) else located.missing_shards(rows), 0
    names: dict[tuple[File, int], str] = {}
    free_names = _FreeNames()
    clip_keys, absent = set[str](), dict[str, str]()
    with OpenFiles() as files, progress_bar("Unpacking", len(rows)) as advance, whole_file(folder / MANIFEST) as lines:
        for row in each_row(rows):
            try:
                clips = _clips_of(rows, row, files)
                new = {(own.file, own.start): own for members in clips.values() for own in members}
                new = {key: member for key, member in new.items() if key not in names}
                for member in new.values():
                    member.verify(member.crc)
            except ShardError as error:
                faults.append(str(error))
                continue
            for key, member in new.items():
                names[key] = free_names.take(f"audio/{safe_path(whole_recording(_name_of(member)))}")
                with whole_file(folder / names[key]) as file:
                    file.writelines(member.pieces())
                    files.confirm()
            record = portable(rows, row)
            record.pop("audio_filename", None)
            record.pop(CHANNEL_PATHS, None)
            clip_keys.update(clips)
            for name, path in further_paths(record):
                if name not in clips:
                    absent.setdefault(
                        name, f"{rows.place(row)} is the first whose {name}, {path!r}, is not in its tar."
                    )
            for name, members in clips.items():
                paths = [names[member.file, member.start] for member in members]
                record[name] = paths if len(paths) > 1 or isinstance(record.get(name), list) else paths[0]
            if isinstance(located, InPlace):  # Its key need not be the name of its file.
                record.setdefault("id", rows.file_id(row))
            lines.write(json_lines([{"duration": None} | record]))
            count += 1
            advance(1)
    faults += [fault for name, fault in absent.items() if name in clip_keys]  # Other keys may name any file.
    if faults:
        raise ShardError("\n".join([f"{count} line(s) are unpacked, but not these:", *faults]))
    return count, dict(Counter(rows.filtered))


def _clips_of(rows: ListedRows, row: int, files: OpenFiles) -> dict[str, list[Member]]:
    """The files of each of the row's clips, by its key in the line."""
    line, catalog, members = rows.line(row), rows.catalog, rows.members(row, files)
    clips = {key: own for key in line if key not in (AUDIO, FILE_ID) and (own := files_of(members, key))}
    if isinstance(catalog, ManifestTars) and any(further_paths(line)):
        shard, _ = rows.locate(row)
        for key in catalog.clip_keys_in(shard, line):
            paths = line[key] if isinstance(line[key], list) else [line[key]]
            spans = (catalog.span_named(shard, line, path) for path in paths)
            clips[key] = [Member(files, file, name, start, size, crc) for file, start, size, name, crc in spans]
    return {"audio_filepath": files_of(members, AUDIO)} | clips


def _name_of(member: Member) -> str:
    return member.name or urls.base_name(member.file.location)


def safe_path(name: str) -> str:
    """A relative path that stays inside its folder, whatever the name."""
    parts = [part for part in name.replace("\\", "/").replace("\0", "_").split("/") if part not in ("", ".", "..")]
    return "/".join(part.encode()[-_LONGEST_PART:].decode(errors="ignore") for part in parts[-8:]) or "clip"


class _FreeNames:
    """Paths that differ from all earlier ones, even ignoring case. A file and a folder never share a name."""

    def __init__(self) -> None:
        self._files, self._folders = set[str](), set[str]()
        self._asked = Counter[str]()  # So that the thousandth audio.wav need not try every number.

    def take(self, name: str) -> str:
        *folders, base = name.split("/")
        path = ""
        for folder in folders:
            path = next(own for own in _numbered(path, folder, 1) if own.casefold() not in self._files)
            self._folders.add(path.casefold())
        wanted = posixpath.join(path, base).casefold()
        self._asked[wanted] += 1
        candidates = _numbered(path, base, self._asked[wanted])
        path = next(
            own for own in candidates if (key := own.casefold()) not in self._files and key not in self._folders
        )
        self._files.add(path.casefold())
        return path


def _numbered(folder: str, name: str, first: int) -> Iterator[str]:
    """a.wav, a-2.wav, a-3.wav and so on, from the `first` of those."""
    stem, extension = posixpath.splitext(name)
    return (posixpath.join(folder, f"{stem}-{n}{extension}" if n > 1 else name) for n in itertools.count(first))


def get(located: Found, wanted: str, whole: bool) -> tuple[str, bytes, list[Record]]:
    """A name for the clip, its bytes, and the lines with its file ID. A lone segment is cut out, as WAV.

    So are the channels of a line that has only some of its file's, or has them in several files.
    """
    rows = located.rows()
    found = rows.find(wanted) or rows.find(file_id(wanted))
    found = [row for row in found if rows.line(row)["audio_filepath"] == wanted] or found
    if not found:
        raise ManifestError(
            f"No line has the file ID {wanted!r}: a clip's base name without its last extension, or a cut's ID."
        )
    with OpenFiles() as files:
        members = [rows.member(row, files) for row in found]
        if len({m.checksum() for m in {(m.file, m.start): m for m in members}.values()}) > 1:
            raise ManifestError(f"{wanted!r} names {members[0]} and {members[-1]}. Give the one shard, or a full name.")
        member = members[0]
        lines = [portable(rows, row) for row in found]
        member.verify(member.crc)
        name = os.path.basename(safe_path(_name_of(member)))
        offset, duration = lines[0].get("offset"), lines[0].get("duration") or 0
        is_part = offset is not None and len(lines) == 1
        is_part = is_part and bool(offset or probe(member).seconds - duration > _TOLERANCE)
        channels, tracks = files_of(rows.members(found[0], files), AUDIO), lines[0].get(TRACKS)
        if whole or not (is_part or tracks or len(channels) > 1):
            return name, member.read(), lines
        parts = [decode(own, *((offset or 0, duration) if is_part else ())) for own in channels]
        clip = np.column_stack([fitted(realise(part, np.float32), len(parts[0][0])) for part, _ in parts])
        stem = os.path.basename(safe_path(rows.file_id(found[0])))
        return f"{stem}.wav", encode(clip[:, tracks] if tracks else clip, parts[0][1], "wav", 32), lines
