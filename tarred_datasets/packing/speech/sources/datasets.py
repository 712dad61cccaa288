"""A dataset that could be read where it is: tars with or without a manifest, Lhotse's cuts, Parquet or any catalog."""

import os

from tarred_datasets.catalogs.folders import Located
from tarred_datasets.catalogs.lengths import STATED
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS
from tarred_datasets.catalogs.nemo.layout import TAR_KEY
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog, ListedRows, files_of
from tarred_datasets.catalogs.nemo.matching import is_audio, whole_recording
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.nemo.tars import ManifestTars
from tarred_datasets.catalogs.sidecars import SidecarManifest
from tarred_datasets.catalogs.tar_clips import SAMPLE_ID
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.errors import DecodeError, ManifestError, ShardError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.speech.clips import MAIN, AudioFile, ClipBytes, FurtherClip, placed
from tarred_datasets.packing.speech.columns import CLIP_ENDINGS, as_json, audio_paths, may_hold_clips
from tarred_datasets.packing.speech.conversion import format_of
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.staged_audio import NoRoom
from tarred_datasets.packing.walking import each_row, portable
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

_OF_THE_CATALOG = (CHANNEL_PATHS, TAR_KEY, STATED, SAMPLE_ID)


def gather_tars(located: Located, gathered: Gathered) -> None:
    rows = _samples(located) if located.manifests is None else located.rows()
    gathered.inputs += [shard.location for shard in located.shards.shards]
    gathered.faults += located.missing_shards(rows)
    _gather(rows, gathered)


def _samples(located: Located) -> ListedRows:
    """The rows of tars without a manifest, where X.noisy.wav and X.clean.wav are one."""
    needed = () if located.has_transcripts() else None
    lines = SidecarManifest(located.shards.shards, located.storage, True, needed, as_samples=True)
    catalog = ManifestTars(lines, located.shards, located.storage, strict=False)
    return catalog.rows(Selection(catalog.manifest))


def gather_catalog(catalog: ListedCatalog, gathered: Gathered) -> None:
    gathered.inputs += [file.location for file in catalog.manifest.files]
    _gather(catalog.rows(Selection(catalog.manifest)), gathered)


def _gather(rows: ListedRows, gathered: Gathered) -> None:
    gathered.filtered.update(rows.filtered)
    with OpenFiles() as files:
        for row in each_row(rows):
            try:
                _add(rows, row, files, gathered)
            except NoRoom:
                raise
            except (ShardError, ManifestError, DecodeError) as error:
                gathered.faults.append(str(error))


def _add(rows: ListedRows, row: int, files: OpenFiles, gathered: Gathered) -> None:
    record, line = portable(rows, row), rows.line(row)
    if record.get(STATED):  # It was good enough to plan with, but readers of the pack will cut by it.
        record.pop("duration", None)
    record = {key: value for key, value in record.items() if key not in _OF_THE_CATALOG}
    in_tars = isinstance(rows.catalog, ManifestTars)
    members = _members_in_tar(rows, row, record, files, gathered) if in_tars else rows.members(row, files)
    main, *channels = files_of(members, AUDIO) or [rows.main(members)]
    place = f"{main}" if in_tars else rows.place(row)
    try:
        name = line.get(SAMPLE_ID)
        if not in_tars:
            record = {"id": line[FILE_ID]} | {key: as_json(key, value) for key, value in record.items()}
            name = line[FILE_ID] if main.name or "offset" not in record else None  # Else others may share the file.
        further = [FurtherClip(MAIN, item, *_found(own)) for item, own in enumerate(channels, 1)]
        for key, own in _further(members, main).items():
            if key not in gathered.drop and key not in gathered.keep_paths:
                further += [FurtherClip(gathered.rename.get(key, key), item, *_found(one)) for item, one in own]
        first = _found(main, name)
        if main.name and not in_tars and [own.source for own in further] == [first.source]:
            further = []  # Parquet's only clip comes under its column's name as well.
        gathered.add(gathered.renamed(record), place, first, further)
    except (ManifestError, DecodeError) as error:
        gathered.faults.append(placed(place, error))


def _members_in_tar(
    rows: ListedRows, row: int, record: Record, files: OpenFiles, gathered: Gathered
) -> dict[str, Member]:
    """Further clips are looked for only if the line may have some, since that takes an index of the tar's names."""
    members = rows.members(row, files)
    ids = {key for key, value in record.items() if value == record[MAIN] and not may_hold_clips(key)}
    named = [key for key, value in record.items() if key not in ids and audio_paths(value)]
    if not named:
        return members
    assert isinstance(rows.catalog, ManifestTars)
    keys = rows.catalog.clip_keys_in(rows.locate(row)[0], rows.line(row))
    for key in named:
        if key.endswith(CLIP_ENDINGS) and key not in (*keys, *gathered.drop, *gathered.keep_paths):
            gathered.doubt(rows.place(row), f"{key!r} names audio that its tar does not hold, and stays as text.")
    return rows.with_clips(key for key in keys if key in named).members(row, files)


def _further(members: dict[str, Member], main: Member) -> dict[str, list[tuple[int | None, Member]]]:
    """For each key its member, or those of its list with their places."""
    clips: dict[str, list[tuple[int | None, Member]]] = {}
    for name, member in members.items():
        key, _, item = name.rpartition(".")
        if key and item.isdecimal():
            clips.setdefault(key, []).append((int(item), member))
        elif member is not main:
            clips[name] = [(None, member)]
    clips.pop(AUDIO, None)
    return clips


def _found(member: Member, stem: str | None = None) -> AudioFile:
    """A member keeps its name, unless it gets another `stem`."""
    name = whole_recording(member.name)
    written = name or os.path.basename(member.file.location)
    own, extension = os.path.splitext(written)
    if not is_audio(written) and (stem or extension):  # A Shar calls some ".original", and a catalog any after its key.
        extension = f".{known}" if (known := format_of(member)) else extension or ".wav"
    return AudioFile(
        (stem or own) + extension, ClipBytes(member.file, name, member.start, member.size, None, member.crc)
    )
