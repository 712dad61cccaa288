"""From what a user names to token files: folders, patterns, Megatron's prefixes and pairs, and our own packs."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.catalogs.tokens.inner_folders import is_data_file, local_with_tokens, remote_with_tokens
from tarred_datasets.catalogs.tokens.metadata import METADATA, Metadata
from tarred_datasets.catalogs.tokens.omissions import UNREAD, Omissions
from tarred_datasets.errors import ConfigError, DecodeError, ManifestError, ShardError
from tarred_datasets.formats.tokens import names
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import COMPRESSED_SUFFIXES, TAR_SUFFIXES, Exact, Kind, Paths
from tarred_datasets.storage.threads import in_threads

_ANY_FILE = Kind("token file", (".tar", ""), ShardError, keeps_copies=True)
_REQUESTS = 32
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


class TokenFiles(NamedTuple):
    """`indexes` has Megatron's `.idx` for each `.bin` that has one. `metadata` is there if all files are one pack.

    `listed` has, for each tar of a pack that was named, that pack's metadata and the tar's place in it.
    """

    files: list[File]
    indexes: dict[File, File]
    metadata: Metadata | None
    listed: dict[File, tuple[Metadata, int]]
    omissions: Omissions


def is_tar(file: File) -> bool:
    return file.location.lower().endswith(TAR_SUFFIXES)


def find_token_files(data: Paths, storage: Storage, field: str | None) -> TokenFiles:
    found: dict[File, None] = {}
    named: set[str] = set()
    packs: dict[Metadata, list[File]] = {}
    inner_folders: list[str] = []
    for item in _items(data):
        metadata = _metadata_at(item, storage)
        if metadata is not None:
            packs[metadata] = metadata.tars(None).shards
            found |= dict.fromkeys(packs[metadata])
        else:
            _refuse_unfinished(item, storage)
            own, folders = _without_folders(item, _find(item, storage), storage)
            found |= dict.fromkeys(own)
            inner_folders += folders
            named.add(os.path.abspath(os.path.expanduser(item)) if urls.is_local(item) else urls.shown(item))
    if not (named or packs):
        raise ShardError("The list of token files is empty. Give at least one path or pattern.")
    _check_tokenizers(list(packs))
    omissions = Omissions()
    paired, indexes = _paired(list(found), storage)
    files = _chosen(paired, named, field, omissions)
    unread = _not_named(inner_folders, paired)
    if unread and not files:
        raise ShardError(
            f"{urls.parent(unread[0])} holds no token file that is read, but {len(unread)} folder(s) within it hold "
            f"some. Name those, such as {unread[0]}, or give a pattern such as '**/*.npy'."
        )
    for folder in unread:
        omissions.add(UNREAD, f"{folder} is a folder within the folder. To read it, name it too.")
    if not files:
        raise DecodeError(omissions.first() or f"{urls.shown(data)!r:.300} names no token file. Check the path.")
    _warn_of_splits([file for file in files if file.location not in named])
    if not packs and is_tar(files[0]):
        _metadata_at(urls.parent(files[0].address), storage)  # It refuses the tars of sentence pairs.
    whole = next((metadata for metadata, tars in packs.items() if metadata.kind and tars == files), None)
    listed = {tar: (metadata, place) for metadata, tars in packs.items() for place, tar in enumerate(tars)}
    return TokenFiles(files, indexes, whole, listed, omissions)


def _items(data: Paths) -> Iterator[str]:
    if isinstance(data, str | os.PathLike):
        yield os.fspath(data)
    elif isinstance(data, Iterable) and not isinstance(data, bytes):
        for item in data:
            yield from _items(item)
    else:
        raise ValueError(f"data must be a folder, a path, a pattern or a list of them, got {data!r}")


def _metadata_at(item: str, storage: Storage) -> Metadata | None:
    """The metadata that the item is, or that of our pack in the folder that it is."""
    name = urls.base_name(item).lower()
    if item.startswith(urls.PIPE):
        return None
    if name.startswith("metadata.") and name.endswith(".json"):
        metadata = Metadata(item, storage)
    elif not is_data_file(name) and _is_ours(inside := urls.join(os.path.expanduser(item), METADATA), storage):
        metadata = Metadata(Exact(inside), storage)
    else:
        return None
    if metadata.kind not in (None, "text"):
        raise ConfigError(
            f"{metadata.path} describes a {metadata.kind} pack, not running text. Read it with td.TranslationDataset."
        )
    return metadata


def _refuse_unfinished(item: str, storage: Storage) -> None:
    is_folder = not item.startswith(urls.PIPE) and not is_data_file(item)
    if is_folder and storage.exists(urls.join(os.path.expanduser(item), f"{WORK}/command")):
        raise ShardError(
            f"The pack in {urls.shown(item)} is not finished, and has only some of its tars. Run its command again, "
            "or wait for its other parts."
        )


def _is_ours(metadata: str, storage: Storage) -> bool:
    """Other tools write a metadata.json too."""
    return storage.exists(metadata) and b'"tarred_datasets"' in (storage.read_small(metadata) or b"")


def _check_tokenizers(packs: list[Metadata]) -> None:
    by_encoding = {encodings: pack for pack in packs if (encodings := pack.encodings(["text"]))}
    if len(by_encoding) > 1:
        first, second, *_ = by_encoding.values()
        raise ManifestError(f"{first.path} and {second.path} were packed with different tokenizers. Pack one again.")


def _find(item: str, storage: Storage) -> list[File]:
    """What names nothing may be the prefix of a Megatron pair, or a pattern of prefixes."""
    try:
        return [_past_megatron_cache(file, storage) for file in storage.find(item, _ANY_FILE)]
    except ShardError as error:
        if is_data_file(item):
            raise
        try:
            return storage.find(_with_suffix(item, "", ".idx"), _ANY_FILE)
        except ShardError:
            raise error from None


def _without_folders(item: str, found: list[File], storage: Storage) -> tuple[list[File], list[str]]:
    """The files among what the item names, and the folders within its folders that hold tokens."""
    doubtful = (file.location for file in found if file.origin is None and not is_data_file(file.location))
    local = dict.fromkeys(filter(os.path.isdir, doubtful))
    folders = local_with_tokens(local)
    parents = {urls.parent(file.address) for file in found if file.origin is not None}
    if parents and "*" not in item:  # A store lists only files, so its folders have to be looked into.
        addresses = {file.address for file in found}
        for location in storage.locations(item, _ANY_FILE):
            if location not in addresses and urls.parent(urls.join(location, "*")) in parents:
                folders += remote_with_tokens(location, storage)
    return [file for file in found if file.location not in local], folders


def _not_named(folders: list[str], files: list[File]) -> list[str]:
    """Those of the folders under which none of the files lies."""
    parents = {urls.parent(file.location) for file in files} if folders else set()
    above = {parent.rsplit("/", levels)[0] for parent in parents for levels in range(parent.count("/"))}
    return [folder for folder in dict.fromkeys(folders) if folder not in above]


def _past_megatron_cache(file: File, storage: Storage) -> File:
    """Training with Megatron makes a folder of each prefix, with a folder "cache" in it."""
    prefix, name = os.path.split(file.location)
    is_cache = name == "cache" and file.origin is None and os.path.isfile(f"{prefix}.idx")
    return storage.describe(f"{prefix}.idx") if is_cache else file


def _with_suffix(location: str, old: str, new: str) -> str:
    base, query = urls.split_query(location)
    return base.removesuffix(old) + new + query


def _paired(files: list[File], storage: Storage) -> tuple[list[File], dict[File, File]]:
    """The files with each `.idx` replaced by its `.bin`, and the `.idx` of each `.bin`."""
    listed = {file.location: file for file in files}

    def partner(file: File) -> File | None:
        own, other = (".idx", ".bin") if file.location.endswith(".idx") else (".bin", ".idx")
        if known := listed.get(file.location.removesuffix(own) + other):
            return known
        address = _with_suffix(file.address, own, other)
        return storage.describe(address) if storage.exists(address) else None

    halves = [file for file in files if file.location.endswith((".bin", ".idx")) and not _is_piped(file)]
    partners = in_threads(partner, halves, _REQUESTS) if any(file.origin for file in halves) else map(partner, halves)
    pairs = [(file, other) for file, other in zip(halves, partners, strict=True) if other is not None]
    data_of = {file: other for file, other in pairs if file.location.endswith(".idx")}
    indexes = dict(pair[::-1] if pair[0] in data_of else pair for pair in pairs)
    return list(dict.fromkeys(data_of.get(file, file) for file in files)), indexes


def _is_piped(file: File) -> bool:
    return file.location.startswith(urls.PIPE)


def _chosen(files: list[File], named: set[str], field: str | None, omissions: Omissions) -> list[File]:
    """A file that was named by itself is read or refused. Of those in a folder or a pattern, the names decide."""
    locations = {file.location for file in files}
    chosen, unknown = [], []
    for file in files:
        location = file.location
        if _is_piped(file) or (len(files) == 1 and names.other_field(location, field)):
            chosen.append(file)
        elif location in named:
            if reason := names.why_unread(location, location, field):
                raise DecodeError(reason)
            chosen.append(file)
        elif names.is_side_file(location) and not is_tar(file):
            continue
        elif reason := names.why_unread(location, location, field):
            omissions.add(UNREAD, reason)
        elif is_copy(location, locations):
            omissions.add(UNREAD, copy_note(location))
        elif is_data_file(location):
            chosen.append(file)
        else:
            unknown.append(file)
    # A pattern such as part_{0..9}.tok names files of one kind, whatever their suffix.
    if not chosen and len({names.suffix_of(file.location).rstrip(".0123456789") for file in unknown}) == 1:
        return unknown
    for file in unknown:
        omissions.add(UNREAD, f"{file.location} is not named as token files are. To read it, name it by itself.")
    return chosen


def is_copy(location: str, present: set[str]) -> bool:
    """Of one name in several compressions, the plain file is read, or else the first of them."""
    original, suffix = os.path.splitext(location)
    if suffix not in COMPRESSED_SUFFIXES:
        return False
    earlier = ("", *COMPRESSED_SUFFIXES[: COMPRESSED_SUFFIXES.index(suffix)])
    return any(original + other in present for other in earlier)


def copy_note(what: object) -> str:
    return f"{what} is taken for a copy of the file beside it. If it is none, rename it."


def _warn_of_splits(files: list[File]) -> None:
    """nanoGPT and llm.c write all splits into one folder."""
    by_name = {names.plain_name(file.location): file for file in files}
    held_out = [file for name, file in by_name.items() if _HELD_OUT.search(name) and not _TRAINING.search(name)]
    if held_out and any(_TRAINING.search(name) and not _HELD_OUT.search(name) for name in by_name):
        warnings.warn(
            f"{held_out[0].location} is named as held-out data, and is read along with the training files. Give a "
            "pattern for one split, such as *train*. To read both without this warning, list the files.",
            stacklevel=5,
        )
