"""From what a user names to token files: folders, patterns, Megatron's prefixes and pairs, and our own packs."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.catalogs.tokens.metadata import METADATA, Metadata
from tarred_datasets.catalogs.tokens.omissions import UNREAD, Omissions
from tarred_datasets.errors import ConfigError, DecodeError, ManifestError, ShardError
from tarred_datasets.formats import stored_index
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
    """`indexes` has Megatron's `.idx` for each `.bin` that has one. `metadata` is there if all files are one pack."""

    files: list[File]
    indexes: dict[File, File]
    metadata: Metadata | None
    omissions: Omissions


def is_tar(file: File) -> bool:
    return file.location.lower().endswith(TAR_SUFFIXES)


def find_token_files(data: Paths, storage: Storage, field: str | None) -> TokenFiles:
    found: dict[File, None] = {}
    named: set[str] = set()
    packs: dict[Metadata, list[File]] = {}
    for item in _items(data):
        metadata = _metadata_at(item, storage)
        if metadata is not None:
            packs[metadata] = metadata.tars(None).shards
            found |= dict.fromkeys(packs[metadata])
        else:
            _refuse_unfinished(item, storage)
            found |= dict.fromkeys(_find(item, storage))
            named.add(os.path.abspath(os.path.expanduser(item)) if urls.is_local(item) else urls.shown(item))
    if not found:
        raise ShardError("The list of token files is empty. Give at least one path or pattern.")
    _check_tokenizers(list(packs))
    omissions = Omissions()
    paired, indexes = _paired(list(found), storage)
    files = _chosen(paired, named, field, omissions)
    if not files:
        raise DecodeError(omissions.first() or f"{urls.shown(data)!r:.300} names no token file. Check the path.")
    _warn_of_splits([file for file in files if file.location not in named])
    if not packs and is_tar(files[0]):
        _metadata_at(urls.parent(files[0].address), storage)  # It refuses the tars of sentence pairs.
    whole = next((metadata for metadata, tars in packs.items() if metadata.kind and tars == files), None)
    return TokenFiles(files, indexes, whole, omissions)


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
    elif not _is_data_file(name) and _is_ours(inside := urls.join(os.path.expanduser(item), METADATA), storage):
        metadata = Metadata(Exact(inside), storage)
    else:
        return None
    if metadata.kind not in (None, "text"):
        raise ConfigError(
            f"{metadata.path} describes a {metadata.kind} pack, not running text. Read it with td.TranslationDataset."
        )
    return metadata


def _refuse_unfinished(item: str, storage: Storage) -> None:
    is_folder = not item.startswith(urls.PIPE) and not _is_data_file(item)
    if is_folder and storage.exists(urls.join(os.path.expanduser(item), f"{WORK}/command")):
        raise ShardError(
            f"The pack in {urls.shown(item)} is not finished, and has only some of its tars. Run its command again, "
            "or wait for its other parts."
        )


def _is_data_file(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES) or names.is_token_file(name)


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
        if _is_data_file(item):
            raise
        try:
            return storage.find(_with_suffix(item, "", ".idx"), _ANY_FILE)
        except ShardError:
            raise error from None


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
        elif _is_copy(location, locations):
            omissions.add(UNREAD, f"{location} is taken for a copy of the file beside it. If it is none, rename it.")
        elif _is_data_file(location):
            chosen.append(file)
        elif file.origin is not None or not os.path.isdir(location):
            unknown.append(file)
        elif _holds_tokens(location):
            omissions.add(UNREAD, f"{location} is a folder within the folder. To read it, name it too.")
    # A pattern such as part_{0..9}.tok names files of one kind, whatever their suffix.
    if not chosen and len({names.suffix_of(file.location).rstrip(".0123456789") for file in unknown}) == 1:
        return unknown
    for file in unknown:
        omissions.add(UNREAD, f"{file.location} is not named as token files are. To read it, name it by itself.")
    return chosen


def _is_copy(location: str, present: set[str]) -> bool:
    """Of one name in several compressions, the plain file is read, or else the first of them."""
    original, suffix = os.path.splitext(location)
    if suffix not in COMPRESSED_SUFFIXES:
        return False
    earlier = ("", *COMPRESSED_SUFFIXES[: COMPRESSED_SUFFIXES.index(suffix)])
    return any(original + other in present for other in earlier)


def _holds_tokens(folder: str) -> bool:
    inside = (name for _, _, own in os.walk(folder) for name in own if not names.is_side_file(name))
    is_index = os.path.basename(folder) == stored_index.FOLDER
    return not is_index and any(_is_data_file(name) and not names.other_field(name, None) for name in inside)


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
