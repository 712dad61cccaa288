"""Which kind of source some paths are."""

import os
from pathlib import Path

from tarred_datasets.catalogs.folders import locate
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.catalogs.opening import open_in_place
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.text_files import universal_lines
from tarred_datasets.packing.speech.clips import MAIN
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.sources import fairseq, kaldi, librispeech, ljspeech
from tarred_datasets.packing.speech.sources.datasets import gather_catalog, gather_tars
from tarred_datasets.packing.speech.sources.manifests import TABLES, gather_manifest
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, describe
from tarred_datasets.storage.patterns import MANIFESTS, TAR_SUFFIXES, Exact, Kind, Paths, with_compressed

_WENET_LISTS = with_compressed(".list", ".lst", ".txt")
_INPUTS = Kind("input", (*MANIFESTS.suffixes, *TABLES, *TAR_SUFFIXES, *with_compressed("data.list")), ManifestError)
_LISTS_ITS_FOLDER = with_compressed("metadata.csv", "metadata.jsonl")  # In Hugging Face's folders, and LJSpeech.


def gather_files(
    source: Paths | Catalog,
    manifest: Paths | None,
    storage: Storage,
    gathered: Gathered,
    run_commands: bool,
    skip_bad: bool,
) -> None:
    if (catalog := open_in_place(source, manifest, storage, strict=not skip_bad)) is not None:
        return gather_catalog(catalog, gathered)
    assert not isinstance(source, Catalog)
    given = [source] if isinstance(source, str | os.PathLike) else list(source)
    folders = [Path(own).expanduser() for own in given if isinstance(own, str | os.PathLike)]
    if all(map(os.path.isdir, folders)) and manifest is None:
        if any(any(folder.glob("bucket[0-9]*/*.tar")) for folder in folders):
            return gather_tars(locate(source, manifest, storage), gathered)
        if all(map(kaldi.is_kaldi, folders)) and not any(any(folder.glob("*.tar")) for folder in folders):
            for folder in folders:
                if manifest_file := _sole_manifest(folder):
                    _gather_file(manifest_file, storage, gathered, run_commands)
                else:
                    kaldi.gather_kaldi(folder, gathered, run_commands)
            return None
        if librispeech.is_librispeech(folders):
            return librispeech.gather_librispeech(folders, gathered)
    files = [] if manifest is not None else storage.find(source, _INPUTS)
    if not files or any(file.location.lower().endswith(TAR_SUFFIXES) for file in files):
        return gather_tars(locate(source, manifest, storage), gathered)
    if len(folders) == 1 and os.path.isdir(folders[0]):
        listed = files[0] if len(files) == 1 else _list_of_folder(files, source)
        return gather_files(Exact(listed.location), None, storage, gathered, run_commands, skip_bad)
    for file in files:
        _gather_file(file, storage, gathered, run_commands)
    return None


def _sole_manifest(folder: Path) -> File | None:
    """The one manifest of NeMo's that a Kaldi folder has been converted to, if it lies there."""
    paths = (path.absolute() for path in folder.iterdir() if path.name.endswith(MANIFESTS.suffixes))
    files = [describe(str(path), ManifestError) for path in paths]
    return files[0] if len(files) == 1 and f'"{MAIN}"' in next(universal_lines(files[0]), "") else None


def _list_of_folder(files: list[File], folder: Paths) -> File:
    """Beside `metadata.csv` there may be JSON that describes the corpus, but no other list."""
    lists = [file for file in files if not file.location.endswith(".json")]
    if len(lists) != 1 or urls.base_name(lists[0].location) not in _LISTS_ITS_FOLDER:
        raise ManifestError(f"{folder} holds {len(files)} manifests or tables, which may overlap. Name those to pack.")
    return lists[0]


def _lists_shards(file: File) -> bool:
    """WeNet's data.list has either a clip or a tar on each line."""
    lines = filter(None, map(str.strip, universal_lines(file))) if file.location.endswith(_WENET_LISTS) else iter(())
    return urls.base_name(next(lines, "")).lower().endswith(TAR_SUFFIXES)


def _gather_file(file: File, storage: Storage, gathered: Gathered, run_commands: bool) -> None:
    name = urls.base_name(file.location)
    if is_audio(name):
        raise ManifestError(f"{file.location} is a clip. Give a manifest or a table that lists the clips.")
    if name in kaldi.RECORDINGS and file.origin is None:
        return kaldi.gather_kaldi(Path(file.location).parent, gathered, run_commands)
    gathered.inputs.append(file.location)
    if (name.startswith("tarred_audio_manifest") and not name.lower().endswith(TABLES)) or _lists_shards(file):
        return gather_tars(locate(file.address, None, storage), gathered)
    if fairseq.is_list(file):
        return fairseq.gather_list(file, gathered)
    if ljspeech.is_ljspeech(file, gathered):
        return ljspeech.gather_ljspeech(file, gathered)
    return gather_manifest(file, gathered)
