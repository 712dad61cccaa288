"""Clips out of their shards again."""

import os
import posixpath
from collections import Counter
from pathlib import Path

import numpy as np

from tarred_datasets.audio.decode import decode, probe
from tarred_datasets.audio.encode import encode
from tarred_datasets.catalogs.folders import Located
from tarred_datasets.catalogs.nemo.fields import file_id
from tarred_datasets.catalogs.nemo.matching import whole_recording
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import ConfigError, ManifestError, ShardError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.output import json_lines
from tarred_datasets.packing.walking import each_row, portable
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.storage.writing import whole_file

MANIFEST = "manifest.json"

_LONGEST_PART = 150  # Bytes, which leaves room in a file name for a number and a temporary suffix.
_TOLERANCE = 0.05


def unpack(located: Located, out: str) -> tuple[int, dict[str, int]]:
    """Write each listed member under `out/audio`, and a manifest. Return the lines, and those left out by reason."""
    folder = Path(out).expanduser().absolute()
    if folder.exists() and any(folder.iterdir()):  # Nor can a link that is there already lead elsewhere.
        raise ConfigError(f"{folder} is not empty. Choose another folder, or empty it first.")
    rows = located.rows()
    faults, count = located.missing_shards(rows), 0
    names: dict[tuple[File, int], str] = {}
    taken: dict[str, bool] = {}
    with OpenFiles() as files, progress_bar("Unpacking", len(rows)) as advance, whole_file(folder / MANIFEST) as lines:
        for row in each_row(rows):
            try:
                member = rows.member(row, files)
                if (key := (member.file, member.start)) not in names:
                    member.verify(member.crc)
            except ShardError as error:
                faults.append(str(error))
                continue
            if key not in names:
                names[key] = _free_name(f"audio/{safe_path(whole_recording(member.name))}", taken)
                with whole_file(folder / names[key]) as file:
                    file.writelines(member.pieces())
                    files.confirm()
            record = portable(rows, row)
            record.pop("audio_filename", None)
            lines.write(json_lines([{"duration": None} | record | {"audio_filepath": names[key]}]))
            count += 1
            advance(1)
    if faults:
        raise ShardError("\n".join([f"{count} line(s) are unpacked, but not these:", *faults]))
    return count, dict(Counter(rows.filtered))


def safe_path(name: str) -> str:
    """A relative path that stays inside its folder, whatever the name."""
    parts = [part for part in name.replace("\\", "/").replace("\0", "_").split("/") if part not in ("", ".", "..")]
    return "/".join(part.encode()[-_LONGEST_PART:].decode(errors="ignore") for part in parts[-8:]) or "clip"


def _free_name(name: str, taken: dict[str, bool]) -> str:
    """`taken` tells files from folders, ignoring case, since neither may take the other's name."""
    path = ""
    parts = name.split("/")
    for depth, part in enumerate(parts, 1):
        stem, extension = posixpath.splitext(part)
        is_file = depth == len(parts)
        number = 1
        while (held := taken.get(posixpath.join(path, part).casefold())) is not None and (held or is_file):
            number += 1
            part = f"{stem}-{number}{extension}"
        path = posixpath.join(path, part)
        taken[path.casefold()] = is_file
    return path


def get(located: Located, wanted: str, whole: bool) -> tuple[str, bytes, list[Record]]:
    """A name for the clip, its bytes, and the lines with its file ID. A lone segment is cut out, as WAV."""
    rows = located.rows()
    found = rows.find(wanted) or rows.find(file_id(wanted))
    found = [row for row in found if rows.line(row)["audio_filepath"] == wanted] or found
    if not found:
        raise ManifestError(f"No line has the file ID {wanted!r}: a clip's base name without its last extension.")
    with OpenFiles() as files:
        members = [rows.member(row, files) for row in found]
        if len({m.checksum() for m in {(m.file, m.start): m for m in members}.values()}) > 1:
            raise ManifestError(f"{wanted!r} names {members[0]} and {members[-1]}. Give the one shard, or a full name.")
        member = members[0]
        lines = [portable(rows, row) for row in found]
        member.verify(member.crc)
        name = os.path.basename(safe_path(member.name))
        offset, duration = lines[0].get("offset"), lines[0].get("duration") or 0
        is_part = offset is not None and len(lines) == 1
        if whole or not is_part or not (offset or probe(member).seconds - duration > _TOLERANCE):
            return name, member.read(), lines
        clip, rate = decode(member, offset or 0, duration)
        return f"{file_id(name)}.wav", encode(realise(clip, np.float32), rate, "wav", 32), lines
