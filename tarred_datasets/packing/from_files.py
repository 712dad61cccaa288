"""Clips from files: manifests, tables, a LibriSpeech-style folder, or existing tars."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from tarred_datasets.catalogs.folders import Located, locate
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS
from tarred_datasets.catalogs.nemo.matching import is_audio, whole_recording
from tarred_datasets.errors import ManifestError, ShardError
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.formats.tables import table_records, with_decimal_points
from tarred_datasets.formats.text_files import read_text
from tarred_datasets.packing.clips import ClipBytes
from tarred_datasets.packing.gathering import Gathered
from tarred_datasets.packing.scratch import as_key, from_key
from tarred_datasets.packing.walking import each_row, portable
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.patterns import MANIFESTS, TAR_SUFFIXES, Kind, Paths, natural_key, with_compressed

# What corpora call NeMo's keys. A column is renamed only if the key itself is absent.
ALIASES = {
    "audio_filepath": (
        *PATH_KEYS,
        "path",
        "audio",
        "audio_path",
        "wav",
        "wav_filename",
        "file",
        "file_name",
        "filename",
    ),
    "text": ("text", "sentence", "transcript", "transcription"),
    "duration": DURATION_KEYS,
    "offset": ("offset",),
    "label": ("label",),
}

_TABLES = with_compressed(".csv", ".tsv")
_INPUTS = Kind("input", (*MANIFESTS.suffixes, *_TABLES, *TAR_SUFFIXES), ManifestError)


def gather_files(source: Paths, manifest: Paths | None, storage: Storage, gathered: Gathered) -> None:
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    folders = [Path(own).expanduser() for own in given if isinstance(own, str | os.PathLike)]
    if all(folder.is_dir() for folder in folders) and manifest is None:
        if any(any(folder.glob("bucket[0-9]*/*.tar")) for folder in folders):
            return _from_tars(locate(source, manifest, storage), gathered)
        if any(path.name.endswith(".trans.txt") for path in _walk(folders)):
            return _from_librispeech(folders, gathered)
    files = [] if manifest is not None else storage.find(source, _INPUTS)
    if not files or any(file.location.lower().endswith(TAR_SUFFIXES) for file in files):
        return _from_tars(locate(source, manifest, storage), gathered)
    if len(files) > 1 and len(folders) == 1 and folders[0].is_dir():
        raise ManifestError(f"{source} holds {len(files)} manifests or tables, which may overlap. Name those to pack.")
    for file in files:
        if is_audio(file.location):
            raise ManifestError(f"{file.location} is a clip. Give a manifest or a table that lists the clips.")
        _from_manifest(file, storage, gathered)
    return None


def _walk(folders: list[Path]) -> Iterator[Path]:
    """Every file, through links to folders too, but through no folder twice."""
    seen = set()
    for folder, subfolders, names in (step for top in folders for step in os.walk(top.absolute(), followlinks=True)):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (Path(folder, name) for name in names)


def with_aliases(record: Record) -> Record:
    names = {key.casefold(): key for key in record}
    for key, aliases in ALIASES.items():
        if key not in record and (found := next((names[name] for name in aliases if name in names), None)):
            record = {key if name == found else name: value for name, value in record.items()}
    return record


def _from_manifest(file: File, storage: Storage, gathered: Gathered) -> None:
    folder = os.path.dirname(file.location)
    gathered.inputs.append(file.location)
    if not file.location.lower().endswith(_TABLES):
        lines = ((line, gathered.renamed(record)) for line, record in records(file, faults=gathered.faults))
        if urls.base_name(file.location).startswith("tarred_audio_manifest"):
            return _from_tars(locate(file.address, None, storage), gathered)
    else:
        renamed = [old for old, new in gathered.rename.items() if new in ALIASES["audio_filepath"]]
        rows = table_records(file, renamed or ALIASES["audio_filepath"], gathered.faults)
        lines = ((line, with_decimal_points(with_aliases(gathered.renamed(row)))) for line, row in rows)
    folders = [folder, os.path.join(folder, "clips")]
    for line, record in lines:
        gathered.add_file(record, f"{file.location}, line {line}", folders)
    return None


def _from_librispeech(folders: list[Path], gathered: Gathered) -> None:
    gathered.inputs += [str(folder.absolute()) for folder in folders]
    scratch, transcripts = gathered.clips.scratch, []
    unlisted = scratch.table("stem BLOB, path BLOB, PRIMARY KEY (stem, path)", "WITHOUT ROWID")
    for path in _walk(folders):
        if is_audio(path.name):
            keys = as_key(str(path.with_suffix(""))), as_key(str(path))
            scratch.execute(f"INSERT INTO {unlisted} VALUES (?, ?)", keys)
        elif path.name.endswith(".trans.txt") and not path.name.startswith("."):
            transcripts.append(str(path))

    def take(stem: bytes) -> str | None:
        """The audio file of that name, or the last of several, which are all listed from now on."""
        paths = list(map(from_key, scratch.column(f"SELECT path FROM {unlisted} WHERE stem = ?", stem)))
        scratch.execute(f"DELETE FROM {unlisted} WHERE stem = ?", (stem,))
        return sorted(paths, key=natural_key)[-1] if paths[1:] else next(iter(paths), None)

    for path in map(Path, sorted(transcripts, key=natural_key)):
        for line, name, text in _transcripts(path):
            audio = os.path.basename(take(as_key(str(path.parent / name))) or f"{name}.flac")
            record = {"audio_filepath": audio, "text": text, "speaker": name.partition("-")[0]}
            gathered.add_file(gathered.renamed(record), f"{path}, line {line}", [str(path.parent)])
    left = map(from_key, scratch.column(f"SELECT max(path) FROM {unlisted} GROUP BY stem"))
    gathered.faults += [
        f"{own}: no .trans.txt beside it lists it. Add its line." for own in sorted(left, key=natural_key)
    ]


def _transcripts(path: Path) -> Iterator[tuple[int, str, str]]:
    for line, text in enumerate(io.StringIO(read_text(str(path)), newline=None), 1):
        if words := text.split(None, 1):
            yield line, words[0], "".join(words[1:]).strip()


def _from_tars(located: Located, gathered: Gathered) -> None:
    rows = located.rows()
    gathered.inputs += [shard.location for shard in located.shards.shards]
    gathered.filtered.update(rows.filtered)
    gathered.faults += located.missing_shards(rows)
    with OpenFiles() as files:
        for row in each_row(rows):
            try:
                member = rows.member(row, files)
                record = gathered.renamed(portable(rows, row))
                name = whole_recording(member.name)
                source = ClipBytes(member.file, name, member.start, member.size, None, member.crc)
                gathered.add(record, f"{member}", source.name, source)
            except (ShardError, ManifestError) as error:
                gathered.faults.append(str(error))
