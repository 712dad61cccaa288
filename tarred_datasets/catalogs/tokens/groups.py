"""The files that are indexed together, and share one cached table: a tar by itself, or a run of loose files."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.tokens import part_table
from tarred_datasets.catalogs.tokens.finding import is_tar
from tarred_datasets.catalogs.tokens.indexing import BORDERS, IDS, INDEX, MASK, FileIndexer
from tarred_datasets.catalogs.tokens.part_table import NONE, FileEntry, PartKind, PartTable
from tarred_datasets.catalogs.tokens.parts import DecodedPart, MegatronPart, PackedPart, SeparatedPart, TokenPart
from tarred_datasets.formats.tar_index import checks_of, content_of
from tarred_datasets.formats.tokens import names
from tarred_datasets.formats.tokens.options import TokenOptions
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.threads import in_threads

REMOTE_THREADS = 16

_MOST_FILES = 1024
_MOST_DECODED = 256 << 20  # Bytes. An interrupted indexing loses no more work than this, or than one file.


def group_starts(files: Sequence[File]) -> list[int]:
    """The first file of each group, then the number of files."""
    starts: list[int] = []
    decoded, after_tar = 0, True
    for number, file in enumerate(files):
        if after_tar or is_tar(file) or number - starts[-1] == _MOST_FILES or decoded >= _MOST_DECODED:
            starts.append(number)
            decoded = 0
        after_tar = is_tar(file)
        if not after_tar and names.suffix_of(file.location) in names.DECODED:
            decoded += file.size
    return [*starts, len(files)]


def cache_key(
    files: Sequence[File], indexes: dict[File, File], storage: Storage, options: TokenOptions, strict: bool
) -> object:
    """All that a table of these files depends on."""
    beside = [indexes[file] for file in files if file in indexes]
    return [part_table.VERSION, files, beside, checks_of(list(filter(is_tar, files)), storage), options, strict]


class FileGroup:
    """Its table is loaded, or built, when the group is made."""

    def __init__(
        self, files: list[File], indexes: dict[File, File], storage: Storage, options: TokenOptions, strict: bool
    ) -> None:
        self.files = files
        self._indexes = indexes
        self._storage = storage
        self._options = options
        key = cache_key(files, indexes, storage, options, strict)
        self.table = PartTable(storage.cache.table("token_parts", key, lambda: self._index(strict)).table)
        self.first_parts = np.searchsorted(self.table.column.file, np.arange(len(files) + 1))
        self.contents = [content_of(file, storage, self.table.contents.get(at)) for at, file in enumerate(files)]

    def part(self, number: int) -> TokenPart:
        facts = self.table.facts(number)
        file = self.contents[facts.file]
        span = Span(file, facts.start, facts.size, self.table.name(number), None if facts.crc == NONE else facts.crc)
        if facts.kind == PartKind.DECODED:
            return DecodedPart(span, facts, self.table.lengths_of(number), self.table.places_of(number), self._options)
        if facts.kind == PartKind.ARRAY:
            if facts.width or self._options.eos_id is None:
                return TokenPart(span, facts)
            return SeparatedPart(span, facts, self._options.eos_id)
        spans = self.table.sidecars(number).items()
        beside = {role: Span(file, start, size, name, crc) for role, (name, start, size, crc) in spans}
        if facts.kind == PartKind.PACKED:
            return PackedPart(span, facts, beside[BORDERS], beside.get(MASK), beside.get(IDS))
        if INDEX in beside:
            return MegatronPart(span, facts, beside[INDEX])
        with OpenFiles() as files:
            index = files.measured(self._indexes[self.files[facts.file]])
        return MegatronPart(span, facts, Span(index, 0, index.size))

    def _index(self, strict: bool) -> pa.Table:
        def index(number: int) -> FileEntry:
            file = self.files[number]
            with OpenFiles() as files:
                indexer = FileIndexer(file, number, self._storage, self._options, strict)
                return indexer.run(self._indexes.get(file), files)

        numbers = range(len(self.files))
        if any(file.origin for file in self.files[1:]):
            return part_table.table_of(in_threads(index, numbers, REMOTE_THREADS))
        return part_table.table_of(list(map(index, numbers)))
