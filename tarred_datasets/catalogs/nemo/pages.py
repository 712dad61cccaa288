"""A manifest's lines in *pages*, so that nobody has to hold them all.

A *group* is the lines that lie together, usually those of one `shard_id`. Its pages follow one another, and have its
lines in the manifest's order.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.engine.tally import Tally
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.blocks import BlockFile, as_numpy
from tarred_datasets.storage.cache import Stored

Mask = NDArray[np.bool_]

SKIPME = "_skipme"


class Listing(NamedTuple):
    """What filters and keys need of some lines. `lines` are their numbers in the manifest."""

    lines: Ints
    durations: Floats
    skipped: Mask
    occurrences: Ints | None = None  # As in `engine.keys`, if any file ID of the manifest repeats.


class LinePages(ABC):
    schema: pa.Schema
    bounds: list[int]
    """The lines before each file, and then the total."""

    sizes: Ints
    groups: Ints
    """Of each page."""

    group_ids: Floats
    """What each group's lines have in common."""

    durations: Tally
    """By page, of the lines that `_skipme` leaves. It counts the others under that name."""

    resolution = 0.0  # By how much those may have been rounded up.
    checksum = 0  # It tells one arrangement of the same lines from another.
    mark = "#"
    remembered = 256  # So many are worth holding in memory.

    @abstractmethod
    def table(self, page: int) -> pa.Table: ...

    @abstractmethod
    def listing(self, page: int) -> Listing: ...

    @abstractmethod
    def digests(self, pages: Ints) -> Mapping[str, str]:
        """For each column that has values there. One under "" covers all of them."""

    def stated(self, page: int) -> tuple[Floats, Ints] | None:
        """The page's durations and how often each occurs, if that is quicker to get than its listing."""
        return None


class StoredPages(LinePages):
    """The blocks are each page's table, then each one's listing, then a summary of each, and last the schema."""

    def __init__(self, blocks: BlockFile, tars: str | None = None) -> None:
        """`tars` tells for which tars the groups' IDs are the shards' positions, if that is known."""
        self.blocks, self.tars, self.checksum = blocks, tars, blocks.checksum
        self.schema = blocks[len(blocks) - 1].schema
        self._summary = blocks[len(blocks) - 2]
        self.facts: dict[str, Any] = json.loads(self._summary.schema.metadata[b"facts"])
        self.durations = Tally(Stored(self._summary))
        self.sizes = self.durations.rows + self.durations.column(SKIPME)
        self.groups = self.durations.column("group")
        self.group_ids = np.array(self.facts["group_ids"], float)
        self.bounds, self.mark = self.facts["bounds"], self.facts["mark"]
        if blocks.is_local:  # They are only mapped.
            self.remembered = 1024

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPages, (self.blocks, self.tars)

    def table(self, page: int) -> pa.Table:
        return self.blocks[page]

    def listing(self, page: int) -> Listing:
        return Listing(*map(as_numpy, self.blocks[len(self.sizes) + page].columns))

    def digests(self, pages: Ints) -> Mapping[str, str]:
        digests = as_numpy(self._summary["digests"].chunk(0).flatten()).reshape(len(self.sizes), -1)[pages]
        named = zip(self.schema.names, digests.T, strict=True)
        return {name: hashlib.sha256(own.tobytes()).hexdigest() for name, own in named if own.any()}
