"""From a dataset's arguments to the catalog of its data."""

import os
from collections.abc import Iterable, Mapping, Sequence

from tarred_datasets.catalogs.any_speech import AsSpeech
from tarred_datasets.catalogs.folders import Located, is_manifest, locate
from tarred_datasets.catalogs.lhotse.opening import open_cuts
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog
from tarred_datasets.catalogs.nemo.loose import LooseFiles
from tarred_datasets.catalogs.nemo.parsing import read_manifest
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.nemo.tars import ManifestTars
from tarred_datasets.catalogs.parquet.catalog import open_parquet
from tarred_datasets.catalogs.sidecars import SidecarManifest
from tarred_datasets.catalogs.webdataset import SampleRows
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import ConfigError, ManifestError, ShardError
from tarred_datasets.formats.json_lines import ParseFunc
from tarred_datasets.formats.shard_lists import find_shards
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import Paths

Data = Paths | Mapping[str, Paths] | Catalog | None


class _AudioFirst(Rows):
    main_member = AUDIO


class _ByExtension(SampleRows):
    main = Rows.main  # One member, as from any other layout.


def open_in_place(data: Data, manifest: Paths | None, storage: Storage, strict: bool) -> ListedCatalog | None:
    """Speech in a format that has its own lines: a `Catalog`, Lhotse's cuts or Parquet. None for any other.

    Every function here asks this first, so a new format of that kind is added here alone.
    """
    if isinstance(data, Catalog):
        _require_no_manifest(data, manifest)
        return AsSpeech(data)
    if (cuts := open_cuts(data, manifest, storage, strict)) is not None:
        return cuts
    # With a manifest a folder means its tars, so it is not listed for Parquet.
    if data is None or (manifest is not None and ".parquet" not in str(data)):
        return None
    if (parquet := open_parquet(data, storage, strict)) is None:
        return None
    _require_no_manifest(parquet, manifest)
    return AsSpeech(parquet, parquet.clip_keys)


def open_speech(
    tars: Data,
    manifests: Paths | None,
    storage: Storage,
    strict: bool,
    needed: Sequence[str] = (),
    parse_func: ParseFunc | None = None,
) -> ListedCatalog:
    """Just what is named: without tars the clips are loose, and without a manifest they need a key of `needed`."""
    tars = _as_list(tars)
    is_users_own = parse_func is not None and manifests is not None and not isinstance(tars, Catalog)
    if not is_users_own and (catalog := open_in_place(tars, manifests, storage, strict)) is not None:
        return catalog
    assert not isinstance(tars, Catalog)
    if manifests is not None:
        manifest = read_manifest(manifests, storage, parse_func)
        return (
            LooseFiles(manifest)
            if tars is None
            else ManifestTars(manifest, find_shards(tars, storage), storage, strict)
        )
    if tars is None:
        raise ValueError("Give the tars, a manifest, or both")
    shards = find_shards(tars, storage)
    return ManifestTars(SidecarManifest(shards.shards, storage, strict, needed), shards, storage, strict)


def find_speech(data: Data, manifest: Paths | None, storage: Storage, strict: bool) -> ListedCatalog:
    """The layout is told from what is there."""
    found = _find(data, manifest, storage, strict)
    if not isinstance(found, Located):
        return found
    return _from_sidecars(found, () if found.has_transcripts() else None, strict)


def find_rows(data: Data, manifest: Paths | None, storage: Storage, strict: bool) -> Rows:
    """The same for any medium. Tars with neither a manifest nor transcripts are read in WebDataset's layout."""
    if isinstance(data, Catalog):
        _require_no_manifest(data, manifest)
        return _AudioFirst(data)
    found = _find(data, manifest, storage, strict)
    if isinstance(found, Located):
        if not found.has_transcripts():
            return _ByExtension(found.shards, storage, strict)
        found = _from_sidecars(found, (), strict)
    return found.rows(Selection(found.manifest))


def _find(data: Data, manifest: Paths | None, storage: Storage, strict: bool) -> ListedCatalog | Located:
    """The catalog, or else the tars for which there is no manifest."""
    data = _as_list(data)
    if data is None or isinstance(data, Catalog) or manifest is not None:
        return open_speech(data, manifest, storage, strict)
    if (catalog := open_in_place(data, None, storage, strict)) is not None:
        return catalog
    if is_manifest(data):
        return _from_manifest(data, storage, strict)
    located = locate(data, None, storage)
    if located.metadata is not None:
        raise ConfigError(f"{located.metadata} describes token shards. Read them with one of the text datasets.")
    if located.manifests is None:
        if (unnamed := located.unnamed_manifest()) and not located.has_transcripts():
            raise ManifestError(
                f"{unnamed} lies beside the tars and lists clips, but is not named as their manifest would be. "
                "Pass it as the manifest."
            )
        return located
    return ManifestTars(read_manifest(located.manifests, storage), located.shards, storage, strict)


def _from_sidecars(located: Located, needed: Sequence[str] | None, strict: bool) -> ListedCatalog:
    lines = SidecarManifest(located.shards.shards, located.storage, strict, needed, as_samples=True)
    return ManifestTars(lines, located.shards, located.storage, strict)


def _from_manifest(path: Paths, storage: Storage, strict: bool) -> ListedCatalog:
    """The clips are in the tars beside the manifests, unless there are none or the first line names a file."""
    manifest = read_manifest(path, storage)
    if os.path.isfile(manifest.beside(0, manifest.page(0).field["audio_filepath"](0))):
        return LooseFiles(manifest)
    try:
        shards = locate(path, None, storage).shards
    except ShardError:
        if manifest.files[0].origin is not None:
            raise
        return LooseFiles(manifest)
    return ManifestTars(manifest, shards, storage, strict)


def _as_list(data: Data) -> Data:
    """Each format looks at the paths in turn, which it could not do with an iterator such as `Path.glob` gives."""
    if isinstance(data, str | bytes | tuple | Mapping | Catalog) or not isinstance(data, Iterable):
        return data
    return list(data)


def _require_no_manifest(catalog: Catalog, manifest: Paths | None) -> None:
    if manifest is not None:
        raise ValueError(f"A {type(catalog).__name__} has its own lines, so the manifest must be None")
