"""The parts of one token file. Arrays are sized from their headers, and the other kinds are decoded once."""

import contextlib
from collections.abc import Callable
from functools import partial

import numpy as np
from zlib_ng.zlib_ng import crc32

from tarred_datasets.catalogs.tokens import store
from tarred_datasets.catalogs.tokens.finding import copy_note, is_copy, is_tar
from tarred_datasets.catalogs.tokens.omissions import DAMAGED, UNREAD, UNREADABLE, Omissions
from tarred_datasets.catalogs.tokens.part_table import DTYPES, NONE, FileEntry, PartEntry, PartFacts, PartKind
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats import tar
from tarred_datasets.formats.npy import narrowest
from tarred_datasets.formats.tar_index import Index, content_note, index_of
from tarred_datasets.formats.tokens import names
from tarred_datasets.formats.tokens.arrays import HEAD, TokenArray, describe_array, tokens_in
from tarred_datasets.formats.tokens.decoding import (
    check_first_line,
    checksum_of,
    decode,
    is_compressed,
    is_decoded_whole,
    plain_content,
)
from tarred_datasets.formats.tokens.megatron import MegatronIndex
from tarred_datasets.formats.tokens.options import TokenOptions
from tarred_datasets.formats.tokens.shortcuts import TokenSource, find_shortcut
from tarred_datasets.formats.tokens.values import NoTokens
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.fetch.compression import Undecodable, plain
from tarred_datasets.storage.files import File, OpenFiles, peek, stream
from tarred_datasets.storage.member import Member

INDEX, BORDERS, MASK, IDS = "index", "borders", "mask", "ids"

# By the end of a member's name: the role of each member that describes it, and how that one's name ends.
_SIDECARS = {
    store.TOKENS: {BORDERS: store.BORDERS, MASK: store.MASK, IDS: store.IDS},
    ".bin": {INDEX: ".idx"},
}
_MOST_IN_MEMORY = 16 << 20  # Bytes of a compressed array. A larger one is decompressed into the cache.


class FileIndexer:
    """With `strict`, what cannot be read is an error. Without, it is counted among the omissions."""

    def __init__(self, file: File, number: int, storage: Storage, options: TokenOptions, strict: bool) -> None:
        self._file, self._content = file, file
        self._number = number
        self._storage = storage
        self._options = options
        self._strict = strict
        self._parts: list[PartEntry] = []
        self._omissions = Omissions()

    def run(self, megatron_index: File | None, files: OpenFiles) -> FileEntry:
        if is_tar(self._file):
            self._add_tar(files)
        else:
            self._attempt(self._file.location, partial(self._add_loose, megatron_index, files))
        files.confirm()
        return FileEntry(self._parts, content_note(self._file, self._content), self._omissions)

    def _attempt(self, name: str, add: Callable[[], None]) -> None:
        try:
            add()
        except (DecodeError, ChecksumMismatch, Undecodable) as error:
            if isinstance(error, NoTokens) and names.suffix_of(name) in names.JSONS:
                self._omissions.add(UNREAD, str(error))  # Samples often have such notes beside their tokens.
            elif self._strict:
                raise
            else:
                self._omissions.add(UNREADABLE, str(error))

    def _add_loose(self, megatron_index: File | None, files: OpenFiles) -> None:
        file = self._content = files.measured(self._file)
        if names.suffix_of(file.location) in names.DECODED:
            return self._add_decoded(Member.whole(file, files))
        head = peek(file, 0, HEAD)
        if tar.is_header(_first_block(file) if is_compressed(head) else head[: tar.BLOCK]):
            return self._add_tar(files)
        if is_compressed(head) and file.size > _MOST_IN_MEMORY:
            file = self._content = files.measured(self._storage.decompressed(file))
            head = peek(file, 0, HEAD)
        sidecars = {} if megatron_index is None else {INDEX: Member.whole(megatron_index, files)}
        return self._add(Member.whole(file, files), head, sidecars)

    def _add_tar(self, files: OpenFiles) -> None:
        index = index_of(self._file, self._storage)
        self._content = index.file
        if index.damage and self._strict:
            raise ShardError(index.damage)
        if index.damage:
            self._omissions.add(DAMAGED, index.damage)
        if index.links:
            self._omissions.add(UNREAD, index.links_note(), len(index.links))
        sidecars = _sidecars_in(index)
        describing = {at for own in sidecars.values() for at in own.values()}
        other_fields = names.beside_tokens(index.names, self._options.field)
        present = set(index.names)
        for at, name in enumerate(index.names):
            if at in describing or names.is_side_file(name):
                continue
            member = index.member(at, files)
            if reason := names.why_unread(member, name, self._options.field):
                self._omissions.add(UNREAD, reason)
            elif is_copy(name, present):
                self._omissions.add(UNREAD, copy_note(member))
            elif name in other_fields:
                self._omissions.add(UNREAD, f"{member} lies beside its sample's tokens. To read it, name it as field.")
            elif not names.is_token_file(name):
                self._omissions.add(UNREAD, f"{member} is not named as token files are. If it is one, rename it.")
            else:
                beside = {role: index.member(other, files) for role, other in sidecars.get(at, {}).items()}
                self._attempt(name, partial(self._add_member, member, beside))

    def _add_member(self, member: Member, sidecars: dict[str, Member]) -> None:
        if names.suffix_of(member.name) in names.DECODED:
            return self._add_decoded(member)
        try:
            return self._add(member, member.head(HEAD), sidecars)
        except DecodeError:
            if member.crc is None:
                raise
        # The head was read unchecked, to spare a pass over the member. This replaces a copy that arrived damaged.
        return self._add(member, member.read(0, HEAD), sidecars)

    def _add(self, member: Member, head: bytes, sidecars: dict[str, Member]) -> None:
        array: TokenArray | None = None
        if INDEX in sidecars:
            array = MegatronIndex(sidecars[INDEX], member.size).describe(member, self._options.dtype)
        elif not is_decoded_whole(head):
            array = describe_array(member, head, self._options.dtype)
        if array is None:
            self._add_decoded(member)
        elif array.tokens:
            self._add_array(member, head, array, sidecars)

    def _add_array(self, member: Member, head: bytes, array: TokenArray, sidecars: dict[str, Member]) -> None:
        seen = min(array.tokens, max(len(head) - array.offset, 0) // array.dtype.itemsize)
        tokens_in(head[array.offset :][: seen * array.dtype.itemsize], array.dtype, member)  # A wrong dtype may show.
        kind = PartKind.MEGATRON if INDEX in sidecars else PartKind.PACKED if sidecars else PartKind.ARRAY
        beside = {role: own for role, own in sidecars.items() if own.file == member.file}
        facts = self._facts(member, list(beside.values()), kind, array.tokens, crc32(head))._replace(
            offset=array.offset, dtype=DTYPES.index(array.dtype), width=array.width, masked=MASK in sidecars
        )
        is_one_document = kind == PartKind.ARRAY and not array.width and self._options.eos_id is None
        lengths = np.array([array.tokens]) if is_one_document else None
        spans = {role: [own.name, own.start, own.size, own.crc] for role, own in beside.items()}
        self._parts.append(PartEntry(member.name, facts, lengths, sidecars=spans))

    def _add_decoded(self, member: Member) -> None:
        check_first_line(member, self._options)
        content = plain_content(member)
        tokens, lengths, mask, ids = decode(member, content, self._options)
        if not len(tokens):
            return
        checksum = checksum_of(narrowest(tokens), mask)
        facts = self._facts(member, [], PartKind.DECODED, len(tokens), checksum)._replace(
            dtype=DTYPES.index(tokens.dtype), masked=mask is not None, has_ids=ids is not None
        )
        source, places = find_shortcut(content, tokens, lengths) or (NONE, None)
        if source == TokenSource.BYTES and places and len(places) == 1 and not is_compressed(member.head(tar.BLOCK)):
            facts = facts._replace(offset=places[0])
        self._parts.append(PartEntry(member.name, facts._replace(source=source), lengths, places))

    def _facts(self, member: Member, beside: list[Member], kind: PartKind, tokens: int, checksum: int) -> PartFacts:
        low = min(own.start for own in (member, *beside))
        high = max(own.start + own.size for own in (member, *beside))
        crc = NONE if member.crc is None else member.crc
        return PartFacts(self._number, member.start, member.size, crc, low, high, kind, tokens, checksum)


def _first_block(file: File) -> bytes:
    """Of a compressed file's content."""
    with contextlib.closing(stream(file)) as pieces:
        return next(plain(pieces, file.location), b"")[: tar.BLOCK]


def _sidecars_in(index: Index) -> dict[int, dict[str, int]]:
    """For each member that others describe, their positions by role. Tokens without borders are a plain array."""
    positions = {name: at for at, name in enumerate(index.names)}
    found = {}
    for at, name in enumerate(index.names):
        for ending, others in _SIDECARS.items():
            if name.endswith(ending):
                wanted = {role: name.removesuffix(ending) + other for role, other in others.items()}
                beside = {role: positions[other] for role, other in wanted.items() if other in positions}
                if BORDERS in beside or INDEX in beside:
                    found[at] = beside
    return found
