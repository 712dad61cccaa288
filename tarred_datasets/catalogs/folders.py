"""What a folder, a pattern of tars or a manifest holds, for the commands that take any of them."""

import contextlib
import glob
import itertools
import os
from dataclasses import dataclass

from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.catalogs.nemo.parsing import read_manifest, store_catalog
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.nemo.stored_catalog import StoredCatalog, describe_tars
from tarred_datasets.catalogs.nemo.tars import ManifestTars
from tarred_datasets.catalogs.sidecars import SidecarManifest, clips_of
from tarred_datasets.errors import ManifestError, ShardError, TarredError, Unreachable
from tarred_datasets.formats.shard_lists import ShardList, find_shards
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.formats.text_files import stream_lines
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import MANIFESTS, SHARDS, Exact, Paths, natural_key

WORK = ".tarred_pack"
"""The subfolder that a dataset has for as long as it is being packed."""

_FIRST_LINES = 50  # Enough for the first entry of a manifest that is one indented JSON array.


@dataclass
class Located:
    """Speech has `manifests`, unless its transcripts are in the tars. Text has `metadata`."""

    paths: Paths
    shards: ShardList
    manifests: Paths | None
    metadata: str | None
    storage: Storage

    def has_transcripts(self) -> bool:
        """Whether the first tar that has clips has a transcript or label beside one of them."""
        for shard in self.shards.shards:
            if clips := list(clips_of(index_of(shard, self.storage), OpenFiles())):
                return any(sidecars for _, sidecars in clips)
        return False

    def unnamed_manifest(self) -> str | None:
        """A local file beside the first tar that starts as a manifest does, whatever its name."""
        first = self.shards.shards[0]
        names = [] if first.origin else sorted(glob.glob("*", root_dir=os.path.dirname(first.location)))
        for name in (name for name in names if name.lower().endswith(MANIFESTS.suffixes)):
            path = os.path.join(os.path.dirname(first.location), name)
            with contextlib.suppress(TarredError), OpenFiles() as files:
                lines = itertools.islice(stream_lines(Member.of_file(path, files)), _FIRST_LINES)
                if any('"audio_file' in line for line in lines):
                    return path
        return None

    def rows(self) -> ListedRows:
        """Every line. A fault of a shard is raised only for the rows that it has taken away."""
        if self.manifests is None:
            manifest: PagedManifest = SidecarManifest(self.shards.shards, self.storage, strict=True)
        else:
            manifest = read_manifest(self.manifests, self.storage)
        catalog = ManifestTars(manifest, self.shards, self.storage, strict=False)
        return catalog.rows(Selection(catalog.manifest))

    def store_catalog(self) -> None:
        """Beside the manifests. Where only the members' names tell a line's tar, that is stored too."""
        assert self.manifests is not None
        store_catalog(self.manifests, self.storage)
        manifest, tars = read_manifest(self.manifests, self.storage), self.shards.shards
        assert isinstance(manifest.pages, StoredPages)
        manifest.pages.tars = None  # The tars may have been packed again, to the same sizes.
        pages = ManifestTars(manifest, self.shards, self.storage, strict=False).manifest.pages
        if pages is not manifest.pages and isinstance(pages, StoredPages):
            StoredCatalog(manifest.files, self.storage).save(pages.blocks.copy_to, describe_tars(manifest.files, tars))

    def missing_shards(self, rows: ListedRows) -> list[str]:
        """A fault, if a whole folder lacks shards that its lines name. A pattern may well choose only some."""
        count = rows.filtered.get("shard_not_given") if os.path.isdir(str(self.paths)) else 0
        return [f"{self.paths}: {count} line(s) name a shard that is not there. Restore it."] if count else []


def manifest_name(version: int) -> str:
    return f"tarred_audio_manifest_version_{version}.json" if version else "tarred_audio_manifest.json"


def latest_version(folder: str, storage: Storage) -> int | None:
    """The version of the folder's last manifest: each append adds one."""
    if urls.is_local(folder):
        names = (name.removesuffix(".json") for name in glob.glob("tarred_audio_manifest*.json", root_dir=folder))
        suffixes = (name.removeprefix("tarred_audio_manifest").removeprefix("_version_") or "0" for name in names)
        return max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=None)
    version = 0
    while storage.exists(urls.join(folder, manifest_name(version))):
        version += 1
    return version - 1 if version else None


def is_manifest(dataset: Paths) -> bool:
    """Whether a dataset is given by its manifests or its metadata, not by its shards."""
    if isinstance(dataset, list | tuple):
        return bool(dataset) and all(map(is_manifest, dataset))
    text = os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else ""
    return urls.base_name(text).lower().endswith(MANIFESTS.suffixes) and not text.startswith(urls.PIPE)


def locate(dataset: Paths, manifest: Paths | None, storage: Storage) -> Located:
    metadata, text = None, os.path.expanduser(dataset) if isinstance(dataset, str | os.PathLike) else ""
    if is_manifest(dataset):
        files = [file.address for file in storage.find(dataset, MANIFESTS)]
        is_metadata = urls.base_name(files[0]).startswith("metadata")
        metadata, manifest = (files[0], None) if is_metadata else (None, text or dataset)
        homes = list(dict.fromkeys(urls.parent(file).removesuffix("/sharded_manifests") for file in files))
        if len(homes) > 1:  # Further manifests of the same tars may be kept elsewhere.
            homes = [home for home in homes if _has_shards(home, storage)] or homes
        dataset = homes[0] if len(homes) == 1 else homes
    elif text and (buckets := glob.glob(os.path.join(glob.escape(text), "bucket[0-9]*/"))):
        dataset = sorted(buckets, key=natural_key)
    shards = find_shards(dataset, storage)
    piped = any(shard.location.startswith(urls.PIPE) for shard in shards.shards)
    if manifest is None and metadata is None and not piped:
        folders = list(dict.fromkeys(urls.parent(shard.address) for shard in shards.shards))
        found = [_manifest_in(folder, storage) for folder in folders]
        if any(found) and not all(found):
            bare = urls.shown(folders[found.index(None)])
            raise ManifestError(f"{bare} has no manifest, though other folders have. Name the manifests yourself.")
        manifest = [own for own in found if own] or None
        metadata = None if manifest else _metadata_in(folders[0], storage)
    return Located(dataset, shards, manifest, metadata, storage)


def _has_shards(folder: str, storage: Storage) -> bool:
    try:
        return bool(storage.locations(folder, SHARDS) if urls.is_local(folder) else storage.find(folder, SHARDS))
    except Unreachable:
        raise
    except ShardError:
        return False


def _manifest_in(folder: str, storage: Storage) -> str | None:
    if (version := latest_version(folder, storage)) is not None:
        return Exact(urls.join(folder, manifest_name(version)))
    if urls.is_local(folder) and os.path.isdir(sharded := urls.join(folder, "sharded_manifests")):
        return sharded
    return _only(folder, "*manifest*.json*")


def _metadata_in(folder: str, storage: Storage) -> str | None:
    plain = urls.join(folder, "metadata.json")
    return Exact(plain) if storage.exists(plain) else _only(folder, "metadata*.json")


def _only(folder: str, pattern: str) -> str | None:
    names = glob.glob(pattern, root_dir=folder) if urls.is_local(folder) else []
    return Exact(urls.join(folder, names[0])) if len(names) == 1 else None
