"""The tokens of some files, end to end and in blocks, read where they lie."""

import bisect
import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike
from zlib_ng.zlib_ng import crc32

from tarred_datasets.catalogs.tokens.block import PartRun, TokenBlock
from tarred_datasets.catalogs.tokens.cutting import blocks_of, cuts_between
from tarred_datasets.catalogs.tokens.finding import find_token_files
from tarred_datasets.catalogs.tokens.groups import REMOTE_THREADS, FileGroup, cache_key, group_starts
from tarred_datasets.catalogs.tokens.omissions import Omissions
from tarred_datasets.catalogs.tokens.part_table import PartKind
from tarred_datasets.engine.recent import Recent
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.formats.tokens.options import TokenOptions
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.token_blocks import SMALL_BLOCK
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import as_numpy
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.storage.threads import in_threads

_RECENT_GROUPS = 64


class _FileLines(NamedTuple):
    """Each file's tokens and checksum, and the starts of the blocks of those that are cut only between members."""

    tokens: Ints
    checksums: Ints
    cuts: dict[int, list[int]]
    omissions: Omissions


class TokenStream:
    """Positions count tokens over all `files`. `bounds` has those before each file and `blocks` those before each
    block, and both end with the total. `filtered` counts what is left out.

    `digest` tells this data from other data, wherever it lies. A warm start reads a line for each file, and no more.
    """

    def __init__(
        self,
        data: Paths,
        storage: Storage,
        *,
        strict: bool,
        field: str | None,
        dtype: DTypeLike | None,
        eos_id: int | None,
        trust_pickle: bool,
    ) -> None:
        self._storage = storage
        self._strict = strict
        self._options = TokenOptions.checked(field, dtype, eos_id, trust_pickle)
        self.files, self._indexes, self.metadata, self._listed, omissions = find_token_files(data, storage, field)
        self._group_starts = group_starts(self.files)
        self._groups: Recent[int, FileGroup] = Recent(_RECENT_GROUPS)

        tokens, checksums, cuts, left_out = self._stated_summary() or self._cached_summary()
        omissions.extend(left_out)
        self.bounds: Ints = np.concatenate([[0], np.cumsum(tokens)])
        if not self.bounds[-1]:
            raise DecodeError(omissions.first() or f"{self.files[0].location} holds no tokens. Check the files.")
        self.blocks = blocks_of(self.bounds, cuts)
        self.filtered = omissions.report()
        self.digest = self._digest(checksums)
        if self.metadata is not None:
            self.metadata.compare("num_text", int(self.bounds[-1]))

    def file_of(self, block: int) -> int:
        """The number of the file that the block starts in."""
        return int(np.searchsorted(self.bounds, self.blocks[block], "right")) - 1

    def extent(self, block: int, files: OpenFiles) -> list[Member]:
        """The byte ranges that reading the block needs, one for each file."""
        start, stop = self.blocks[block : block + 2].tolist()
        return [member for run in self._runs(block) for member in run.extent(start, stop, files)]

    def open(self, block: int, files: OpenFiles) -> TokenBlock:
        start, stop = self.blocks[block : block + 2].tolist()
        return TokenBlock(start, stop, self._runs(block))

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table]) -> Stored:
        """A table that depends only on these files, these options and `key`, built once."""
        own = cache_key(self.files, self._indexes, self._storage, self._options, self._strict)
        return self._storage.cache.table(kind, [own, key], build)

    def _runs(self, block: int) -> list[PartRun]:
        start, stop = self.blocks[block : block + 2].tolist()
        last_file = int(np.searchsorted(self.bounds, stop)) - 1
        first, last = (bisect.bisect_right(self._group_starts, file) - 1 for file in (self.file_of(block), last_file))
        runs = []
        for number in range(first, last + 1):
            origin, end = self.bounds[self._group_starts[number : number + 2]].tolist()
            if origin < end:
                runs.append(PartRun.within(self._checked_group(number), origin, start, stop))
        return runs

    def _group(self, number: int) -> FileGroup:
        first, stop = self._group_starts[number : number + 2]
        return FileGroup(self.files[first:stop], self._indexes, self._storage, self._options, self._strict)

    def _checked_group(self, number: int) -> FileGroup:
        if (known := self._groups.get(number)) is not None:
            return known
        first, stop = self._group_starts[number : number + 2]
        if listed := self._listed.get(self.files[first]):  # A tar is a group by itself.
            metadata, place = listed
            metadata.confirm_tar(index_of(self.files[first], self._storage), place)
        group = self._group(number)
        planned, found = np.diff(self.bounds[first : stop + 1]), np.diff(group.table.borders[group.first_parts])
        if len(wrong := np.flatnonzero(planned != found)):
            at = int(wrong[0])
            raise ShardError(
                f"{group.files[at].location} gives {found[at]} tokens, and {planned[at]} were planned for. "
                f"{group.table.omissions.first() or 'Restore it, or build the dataset again.'}"
            )
        return self._groups.remember(number, group)

    def _stated_summary(self) -> _FileLines | None:
        """From version 2 on, a pack states each tar's tokens, so that none is opened until it is read."""
        stated = self.metadata.tar_tokens() if self.metadata else None
        if stated is None or len(stated) != len(self.files):
            return None
        return _FileLines(np.array(stated, np.int64), np.zeros(len(stated), np.int64), {}, Omissions())

    def _cached_summary(self) -> _FileLines:
        table = self.derive("token_files", None, self._summarise).table
        notes = json.loads(table.schema.metadata[b"notes"])
        cuts = {int(file): own for file, own in notes["cuts"].items()}
        return _FileLines(as_numpy(table["tokens"]), as_numpy(table["checksum"]), cuts, Omissions(notes["omissions"]))

    def _summarise(self) -> pa.Table:
        """A line for each file. Each group's table is stored when it is done, so an interrupted run keeps its work."""

        def summarise(number: int) -> tuple[list[tuple[int, int, list[int]]], Omissions]:
            group = self._group(number)
            return [_summary(group, file) for file in range(len(group.files))], group.table.omissions

        numbers = range(len(self._group_starts) - 1)
        is_remote = any(file.origin for file in self.files)
        lines, omissions = [], Omissions()
        for own, left_out in in_threads(summarise, numbers, REMOTE_THREADS) if is_remote else map(summarise, numbers):
            lines += own
            omissions.extend(left_out)
        tokens, checksums, cuts = zip(*lines, strict=True)
        notes = {"omissions": omissions, "cuts": {file: own for file, own in enumerate(cuts) if own}}
        columns = {"tokens": np.array(tokens, np.int64), "checksum": np.array(checksums, np.int64)}
        return pa.table(columns, metadata={"notes": json.dumps(notes)})

    def _digest(self, checksums: Ints) -> str:
        stated = self.metadata.content.get("sha256") if self.metadata else None
        digest = hashlib.sha256(str(stated).encode() if stated else checksums.astype("<i8").data)
        for borders in (self.bounds, self.blocks):
            digest.update(borders.astype("<i8").data)
        if self._options.eos_id is not None:  # Other documents make other rows.
            digest.update(f"eos_id {self._options.eos_id}".encode())
        return digest.hexdigest()


def _summary(group: FileGroup, file: int) -> tuple[int, int, list[int]]:
    """The file's tokens, a checksum, and where its blocks start if it can be cut only between members."""
    table = group.table
    first, stop = group.first_parts[file : file + 2].tolist()
    borders = table.borders[first : stop + 1] - table.borders[first]
    checksum = crc32(table.column.checksum[first:stop].astype("<i8"), crc32(borders.astype("<i8")))
    is_cut = borders[-1] >= SMALL_BLOCK and (table.column.kind[first:stop] == PartKind.DECODED).any()
    return int(borders[-1]), checksum, cuts_between(borders) if is_cut else []
