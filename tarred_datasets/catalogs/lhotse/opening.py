"""Whether a dataset's arguments name Lhotse's cuts, and their catalog if they do."""

import os
from collections.abc import Mapping, Sequence

from tarred_datasets.catalogs.folders import is_manifest
from tarred_datasets.catalogs.lhotse import finding
from tarred_datasets.catalogs.lhotse.catalog import Cuts
from tarred_datasets.catalogs.lhotse.finding import CUTS, Fields
from tarred_datasets.catalogs.lhotse.lines import RECORDING
from tarred_datasets.errors import ConfigError
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import MANIFESTS, SHARDS, Exact, Paths


def open_cuts(
    data: Paths | Mapping[str, Paths] | None, manifest: Paths | None, storage: Storage, strict: bool
) -> Cuts | None:
    """None if they name something else.

    `data` is the folders of Shars, a Shar's cuts or recordings, Lhotse's mapping of fields, or cut manifests over
    files. `manifest` may name the cuts in its place, or go with the recordings.
    """
    shards = _shards(data, storage) if manifest is None else _shards_of_manifest(data, manifest, storage)
    return None if shards is None else Cuts(shards, storage, strict)


def _shards(data: Paths | Mapping[str, Paths] | None, storage: Storage) -> list[Fields] | None:
    if isinstance(data, Mapping):
        return finding.from_mapping(data, storage)
    if not (texts := _texts(data)):
        return None
    if is_manifest(texts[0]):
        return finding.from_cuts(storage.find(texts, MANIFESTS), storage) if _lists_cuts(texts, storage) else None
    name = urls.base_name(texts[0])
    if name.endswith(SHARDS.suffixes):
        cuts = name.startswith(f"{RECORDING}.") and finding.cuts_beside(storage.find(texts, SHARDS), storage)
        return finding.from_cuts(cuts, storage) if cuts else None
    if (shards := finding.from_folder(texts[0], storage)) is None:
        return None
    for folder in texts[1:]:
        if (more := finding.from_folder(folder, storage)) is None:
            raise ConfigError(f"{urls.shown(texts[0])} is a Shar, but {urls.shown(folder)} is not. Use a td.Mix.")
        shards += more
    return shards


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
    if (folders := _texts(data)) and finding.from_folder(folders[0], storage):
        raise ConfigError(f"{urls.shown(folders[0])} is a Shar. Give either it or its cuts, and no manifest besides.")
    return finding.from_mapping({CUTS: texts, RECORDING: data}, storage)


def _lists_cuts(texts: list[str], storage: Storage) -> bool:
    first = storage.locations(texts[0], MANIFESTS)[0]
    return not first.startswith(urls.PIPE) and finding.has_cuts(storage.find(Exact(first), MANIFESTS)[0], storage)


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
