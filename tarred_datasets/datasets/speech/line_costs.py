"""Costs that are worked out line by line, such as token counts. They are stored by page, and cached if they can be."""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.engine.costs import ShardCost
from tarred_datasets.engine.lines import Line
from tarred_datasets.engine.tally import Costs, Tally, count_costs
from tarred_datasets.errors import ManifestError
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.storage.blocks import BlockFile, BlockWriter, as_numpy
from tarred_datasets.storage.cache import Stored
from tarred_datasets.text.any_tokenizer import definition

_COUNTING = 1  # Raise it when our parsers or normalisers come to give other tokens, so that no old count is used.


class LineCost(NamedTuple):
    """`key` is JSON for all that the function depends on, or None if that cannot be told."""

    rows: ListedRows
    of_line: Callable[[Line], float]
    key: object

    def column(self, chosen: Ints | None = None) -> Floats:
        """For all rows, or for the chosen ones with 0 for the others."""
        if chosen is None or len(chosen) == len(self.rows):
            return _joined(self._blocks(), self.rows.pages.tolist())
        costs = np.zeros(len(self.rows))
        costs[chosen] = [self.of_line(self.rows.line(row)) for row in chosen.tolist()]
        return costs

    def by_shard(self) -> ShardCost | None:
        blocks = self._blocks()
        histogram = self.rows.histogram_from(Tally(Stored(blocks[len(blocks) - 1])))
        return None if histogram is None else ShardCost(histogram, partial(_of_shard, blocks, self.rows))

    def _blocks(self) -> BlockFile:
        """One for each page of the manifest, and then their tally."""
        if self.key is None:
            return BlockFile.temporary(self._write)
        return self.rows.derive_blocks("costs", [self.rows.extent, self.key], self._write)

    def _write(self, writer: BlockWriter) -> None:
        def pages() -> Iterator[Costs]:
            for page in range(len(self.rows.manifest.pages.sizes)):
                costs = np.fromiter(map(self.of_line, self.rows.lines_in(page)), float)
                writer.add(pa.table({"cost": costs}))
                yield Costs(costs)

        writer.add(count_costs(pages()))


def token_counts(rows: ListedRows, tokens: Callable[[Line], Sized], tokenizer: object, options: object) -> LineCost:
    """`tokens` depends only on the line, the tokenizer or parser, and the JSON `options`."""
    known = None if "text_filepath" in rows.column_names else definition(tokenizer)  # Such files change unnoticed.
    return LineCost(rows, partial(_count, tokens), known and ["tokens", _COUNTING, known, options])


def _count(tokens: Callable[[Line], Sized], line: Line) -> int:
    try:
        return len(tokens(line))
    except ManifestError:  # It is raised or skipped when the row is read.
        return 0


def _of_shard(blocks: BlockFile, rows: ListedRows, shard: int) -> Floats:
    return _joined(blocks, list(rows.catalog.pages_of(shard)))


def _joined(blocks: BlockFile, pages: list[int]) -> Floats:
    return np.concatenate([np.zeros(0), *(as_numpy(blocks[page]["cost"]) for page in pages)])
