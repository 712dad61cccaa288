"""Whether a dataset's arguments name Lhotse's cuts, and their catalog if they do."""

import os
import re
from collections.abc import Mapping, Sequence

from tarred_datasets.catalogs.folders import is_manifest
from tarred_datasets.catalogs.lhotse import finding
from tarred_datasets.catalogs.lhotse.catalog import Cuts
from tarred_datasets.catalogs.lhotse.finding import CUTS, Fields
from tarred_datasets.catalogs.lhotse.lines import RECORDING
from tarred_datasets.errors import ConfigError, ManifestError, TarredError
from tarred_datasets.formats.text_files import stream_lines
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import MANIFESTS, SHARDS, Exact, Paths, with_compressed

_OF_FILES = (*SHARDS.suffixes, ".parquet")  # A list of these may be long, and none is worth listing as a folder.
_YAML = with_compressed(".yaml", ".yml")
_START_OF_YAML = re.compile(r"- (channel|channel_ids|custom|duration|id):")  # Lhotse sorts the keys.


def open_cuts(
    data: Paths | Mapping[str, Paths] | None, manifest: Paths | None, storage: Storage, strict: bool
) -> Cuts | None:
    """None if they name something else.

    `data` is the folders of Shars, a Shar's cuts or recordings, Lhotse's mapping of fields, or cut manifests over
    files. `manifest` may name the cuts in its place, or go with the recordings.
    """
    for paths in (data.get(CUTS) if isinstance(data, Mapping) else data, manifest):
        _refuse_yaml(paths)
    shards = _shards(data, storage) if manifest is None else _shards_of_manifest(data, manifest, storage)
    return None if shards is None else Cuts(shards, storage, strict)


def _refuse_yaml(paths: object) -> None:
    """Cuts that are saved as YAML would be taken for WebDataset's list of shards, or for malformed JSON."""
    path = next(iter(_texts(paths)), "")
    if not (path.lower().endswith(_YAML) and os.path.isfile(path)):
        return
    with OpenFiles() as files:
        first = next(stream_lines(Member.of_file(path, files)), "")
    if _START_OF_YAML.match(first):
        raise ManifestError(
            f"{path} is a manifest of Lhotse's in YAML, which is not read. Save its cuts as JSON lines, with "
            'CutSet.from_file(path).to_file("cuts.jsonl.gz").'
        )


def _shards(data: Paths | Mapping[str, Paths] | None, storage: Storage) -> list[Fields] | None:
    if isinstance(data, Mapping):
        return finding.from_mapping(data, storage)
    if not (texts := _texts(data)):
        return None
    if is_manifest(texts[0]):
        return finding.from_cuts(storage.find(texts, MANIFESTS), storage) if _lists_cuts(texts, storage) else None
    name = urls.base_name(texts[0])
    if name.endswith(SHARDS.suffixes):
        return _of_pattern(texts, storage) if name.startswith((f"{RECORDING}.", "*", "{")) else None
    if name.endswith(_OF_FILES):
        return None
    return _of_folders(texts, storage) or (None if os.path.isdir(texts[0]) else _of_pattern(texts, storage))


def _of_folders(folders: list[str], storage: Storage) -> list[Fields] | None:
    found = {folder: finding.from_folder(folder, storage) for folder in folders}
    if not (shars := [folder for folder in folders if found[folder]]):
        return None
    if others := [folder for folder in folders if not found[folder]]:
        raise _not_all_shars(shars[0], others[0])
    return [shard for own in found.values() for shard in own or ()]


def _of_pattern(texts: list[str], storage: Storage) -> list[Fields] | None:
    """A pattern that takes in a Shar's recordings means their cuts. As plain tars they would have no transcripts."""
    try:
        locations = storage.locations(texts, SHARDS)
    except TarredError:  # It may be a pattern of another format, and whoever opens it says what is wrong.
        return None
    tars = [own for own in locations if urls.base_name(own).startswith(f"{RECORDING}.") and not _is_command(own)]
    if not tars:
        is_of_folders = locations != texts and not urls.base_name(locations[0]).endswith(_OF_FILES)
        return _of_folders(locations, storage) if is_of_folders else None
    if (cuts := finding.cuts_beside(tars, storage)) is None:
        return None
    if others := set(map(urls.parent, locations)) - set(map(urls.parent, tars)):
        raise _not_all_shars(urls.parent(tars[0]), min(others))
    return finding.from_cuts(cuts, storage)


def _not_all_shars(shar: str, other: str) -> ConfigError:
    return ConfigError(f"{urls.shown(shar)} is a Shar, but {urls.shown(other)} is not. Join the two in a td.Mix.")


def _is_command(location: str) -> bool:
    return location.startswith(urls.PIPE)


def _shards_of_manifest(
    data: Paths | Mapping[str, Paths] | None, manifest: Paths, storage: Storage
) -> list[Fields] | None:
    if isinstance(data, Mapping):
        raise ValueError(f"The fields of a Shar have their lines under {CUTS!r}, so the manifest must be None")
    if data is None:
        return _shards(manifest, storage)
    # Only the name makes it worth a look: a manifest of tars need not be read at all once it is indexed.
    texts = _texts(manifest)
    if not (texts and CUTS in urls.base_name(texts[0]) and _lists_cuts(texts, storage)):
        return None
    if (folders := _texts(data)) and os.path.isdir(folders[0]) and finding.from_folder(folders[0], storage):
        raise ConfigError(f"{urls.shown(folders[0])} is a Shar. Give either it or its cuts, and no manifest besides.")
    return finding.from_mapping({CUTS: texts, RECORDING: data}, storage)


def _lists_cuts(texts: list[str], storage: Storage) -> bool:
    first = storage.locations(texts[0], MANIFESTS)[0]
    return not _is_command(first) and finding.has_cuts(storage.find(Exact(first), MANIFESTS)[0], storage)


def _texts(paths: object) -> list[str]:
    """The paths of one or of a list, less a scheme that means the local disk. None of anything else."""
    if isinstance(paths, Exact):
        return [paths]
    if isinstance(paths, str | os.PathLike):
        return [os.path.expanduser(os.fspath(paths).removeprefix("file://"))]
    if isinstance(paths, Sequence) and not isinstance(paths, bytes):
        each = list(map(_texts, paths))
        return [text for own in each for text in own] if all(each) else []
    return []
