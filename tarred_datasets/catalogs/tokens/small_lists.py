"""Small pickled lists are decoded in bundles of neighbours, since one by itself costs more than its tokens do."""

import itertools
from collections.abc import Iterator

import numpy as np

from tarred_datasets.catalogs.tokens.groups import FileGroup
from tarred_datasets.catalogs.tokens.part_table import DTYPES, NONE
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.npy import narrowest
from tarred_datasets.formats.tokens.decoding import checksum_of
from tarred_datasets.formats.tokens.shortcuts import TokenSource, searched_in
from tarred_datasets.storage.files import OpenFiles

_BUNDLE_BYTES = 1 << 16
_SMALL_BYTES = 1 << 15


class SmallLists:
    """The parts of a group from `first` up to `stop`. It explains nothing: where it fails, they are read one by one."""

    def __init__(self, group: FileGroup, first: int, stop: int) -> None:
        self._group = group
        self.first, self.stop = first, stop
        self._tokens: Array | None = None
        self._was_tried = False

    def tokens(self, files: OpenFiles) -> Array | None:
        if not self._was_tried:
            self._was_tried = True
            self._tokens = self._decode(files)
        return self._tokens

    def _decode(self, files: OpenFiles) -> Array | None:
        table, pieces = self._group.table, []
        facts = table.column
        columns = facts.file, facts.start, facts.size, facts.dtype, facts.tokens, facts.checksum
        rows = np.column_stack([column[self.first : self.stop] for column in columns]).tolist()
        places = table.sole_places(self.first, self.stop).tolist()
        for (file, start, size, dtype, tokens, checksum), place in zip(rows, places, strict=True):
            try:
                content = files.read(self._group.contents[file], start, size)
                integers = searched_in(content, TokenSource.INTEGERS)
                pieces.append(narrowest(np.frombuffer(integers, DTYPES[dtype], tokens, place)))
            except (ShardError, ValueError):  # It cannot be read, or has too few integers, as a compressed one has.
                return None
            if checksum_of(pieces[-1], None) != checksum:
                return None
        return np.concatenate(pieces)


def bundles_among(group: FileGroup, first: int, stop: int) -> Iterator[SmallLists]:
    table, own = group.table, slice(first, stop)
    facts = table.column
    fits = (
        (facts.source[own] == TokenSource.INTEGERS)
        & (facts.masked[own] == 0)
        & (facts.size[own] <= _SMALL_BYTES)
        & (table.sole_places(first, stop) != NONE)
    )
    numbers = np.where(fits, np.cumsum(facts.size[own]) // _BUNDLE_BYTES, -1)
    borders = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
    for low, high in itertools.pairwise(borders):
        if fits[low]:
            yield SmallLists(group, first + low, first + high)
