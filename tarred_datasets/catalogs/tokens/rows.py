"""A token stream as rows of one length. Its shards are the stream's blocks, and a row is named by its number."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.tokens.block import TokenBlock
from tarred_datasets.catalogs.tokens.row_counts import row_counts
from tarred_datasets.catalogs.tokens.stream import TokenStream
from tarred_datasets.engine.catalog import Catalog, Spans
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import ConfigError, NothingLeft, ShardError
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.laps import Lap
from tarred_datasets.plan.token_rows import Packing, RowLayout
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, Span

MOST_ROWS = 8_000_000_000
"""A draw, which is a row's number and its lap, has to fit into 63 bits."""

_MEMBER = "tokens"
# A window has at most 128 blocks, and visits them at random. So one that so many rows have passed by is done with.
_IDLE_ROWS = 4096
_MOST_OPEN = 512  # For rows that are read in no planned order.
_MOST_LAPS = 2  # Of one block at a time: one that ends and one that begins.

_Arranged = tuple[list[int], Ints]
"""A block's pieces as rows of a start and a stop, after where each row's pieces begin among them."""


class _BlockCatalog(Catalog):
    def __init__(self, stream: TokenStream, starts: list[int]) -> None:
        numbers = np.searchsorted(stream.bounds, stream.blocks[:-1], side="right") - 1
        self._files = list(map(stream.files.__getitem__, numbers.tolist()))
        self._starts = starts

    def shards(self) -> list[File]:
        return self._files

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self._starts[shard + 1] - self._starts[shard]}

    def table(self, shard: int) -> pa.Table:
        return pa.table({FILE_ID: pa.array(np.arange(*self._starts[shard : shard + 2])).cast(pa.string())})

    def line(self, shard: int, row: int) -> Mapping[str, Any]:
        return {FILE_ID: str(self._starts[shard] + row)}

    def members(self, shard: int, row: int) -> Spans:
        """Only the lap decides a row's bytes, so this just names the file where its block starts."""
        return {_MEMBER: Span(self._files[shard], 0, 0, "")}


class _OpenBlock:
    """A block with the rows of its latest laps, and the count of rows read when it was last used."""

    def __init__(self, tokens: TokenBlock) -> None:
        self.tokens = tokens
        self.laps: dict[Lap, _Arranged] = {}
        self.used_at = 0


class TokenRows(Rows):
    def __init__(self, stream: TokenStream, packing: Packing) -> None:
        counts, dropped, dropped_tokens = row_counts(stream, packing)
        starts = [0, *np.cumsum(counts).tolist()]
        name = stream.files[0].location
        if not starts[-1]:
            raise NothingLeft(
                f"All {dropped:,} documents of {name} and the other files have over {packing.length} tokens. Raise "
                'length, or use overlong="cut". If they are whole files, give the eos_id that ends a document.'
            )
        if starts[-1] > MOST_ROWS:
            raise ConfigError(
                f"{name} and the other files give {starts[-1]:,} rows of {packing.length} tokens, and a plan holds at "
                f"most {MOST_ROWS:,}. Raise length, or use fewer files."
            )
        super().__init__(_BlockCatalog(stream, starts), starts)
        self.stream = stream
        self.packing = packing
        self.fullness = (int(stream.blocks[-1]) - dropped_tokens) / (starts[-1] * packing.length)
        self.filtered = stream.filtered | ({"overlong_documents": dropped} if dropped else {})
        self._open: dict[int, _OpenBlock] = {}
        self._rows_read = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def pieces(self, row: int, lap: Lap, files: OpenFiles) -> tuple[TokenBlock, list[list[int]]]:
        """The row's block, and where each of its pieces starts and stops."""
        shard, _ = self.locate(row)
        block = self._block(shard, files)
        bounds, ranges = block.laps.get(lap) or self._arrange(block, shard, lap, files)
        if (number := row - self.starts[shard + 1] + len(bounds) - 1) < 0:
            raise KeyError(f"Row {row} was read at another length in this lap. Use a key that a plan gave.")
        return block.tokens, ranges[bounds[number] : bounds[number + 1]].tolist()

    def shard_members(self, shard: int, files: OpenFiles) -> list[Member]:
        return self.stream.extent(shard, files)

    def count_in(self, shard: int, lap: Lap) -> int:
        with OpenFiles() as files:
            return self._layout(partial(self.stream.open, shard, files), shard, lap, files).rows

    def documents(self, row: int, lap: Lap, files: OpenFiles) -> list[dict[str, Any]]:
        block, ranges = self.pieces(row, lap, files)
        found, position = [], 0
        for start, stop in ranges:
            for document in block.documents(start, stop, files):
                first, end = max(document.start, start), min(document.stop, stop)
                found.append(
                    {
                        "position": position + first - start,
                        "source": document.source,
                        "number": document.number,
                        "id": document.id,
                        "offset": first - document.start,
                        "tokens": block.read(first, end, files).tolist(),
                    }
                )
            position += stop - start
        return found

    def sample_key(self, row: int) -> str:
        return str(row)

    def find(self, name: str) -> list[int]:
        is_number = name.isascii() and name.isdecimal() and len(name) <= len(str(MOST_ROWS))
        return [int(name)] if is_number and int(name) < len(self) else []

    @property
    def column_names(self) -> list[str]:
        return [FILE_ID]

    def shard_digests(self) -> None:
        return None

    def digest(self, rows: Ints | None) -> str:
        digest = hashlib.sha256(repr((self.stream.digest, *astuple(self.packing))).encode())
        digest.update(np.array(() if rows is None else rows, "<i8").data)
        return digest.hexdigest()

    def _block(self, shard: int, files: OpenFiles) -> _OpenBlock:
        self._rows_read += 1
        if (block := self._open.get(shard)) is None:
            newest = sorted(self._open.items(), key=lambda item: item[1].used_at)[1 - _MOST_OPEN :]
            self._open = {number: own for number, own in newest if own.used_at > self._rows_read - _IDLE_ROWS}
            block = self._open[shard] = _OpenBlock(self.stream.open(shard, files))
        block.used_at = self._rows_read
        return block

    def _arrange(self, block: _OpenBlock, shard: int, lap: Lap, files: OpenFiles) -> _Arranged:
        layout = self._layout(lambda: block.tokens, shard, lap, files)
        planned = self.starts[shard + 1] - self.starts[shard]
        if layout.rows != planned and not lap.rests:
            raise ShardError(
                f"The documents from token {self.stream.blocks[shard]:,}, in {self.shard_name(shard)}, give "
                f"{layout.rows} rows, and {planned} were planned for. Restore the files, or run `tarred cache --clear`."
            )
        arranged = layout.bounds.tolist(), np.column_stack(layout.pieces)
        block.laps = dict([*block.laps.items(), (lap, arranged)][-_MOST_LAPS:])
        return arranged

    def _layout(self, block: Callable[[], TokenBlock], shard: int, lap: Lap, files: OpenFiles) -> RowLayout:
        """Concatenated rows need nothing from the files, so for them the block is not opened."""
        borders = block().borders(files) if self.packing.whole_documents else self.stream.blocks[shard : shard + 2]
        return self.packing.layout(borders, shard, lap)
