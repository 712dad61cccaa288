"""How many rows each block of a token stream has at one length."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.tokens.groups import REMOTE_THREADS
from tarred_datasets.catalogs.tokens.stream import TokenStream
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.token_blocks import block_counts
from tarred_datasets.plan.token_rows import Packing
from tarred_datasets.storage.blocks import as_numpy
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.threads import in_threads

_AT_ONCE = 1024  # Blocks whose counts are stored together, so that an interrupted count keeps its work.
_KIND = "token_row_counts"
_UNKNOWN = -1
_HUGE_DOCUMENT = 1 << 22


class RowCounts(NamedTuple):
    """The `rows` of each block, and the documents that are `dropped` for their length, with their tokens."""

    rows: Ints
    dropped: int = 0
    dropped_tokens: int = 0


def row_counts(stream: TokenStream, packing: Packing) -> RowCounts:
    """Whole documents take one pass over their borders, which is kept, unless a pack states the counts."""
    if not packing.whole_documents:
        return RowCounts(ceil_div(np.diff(stream.blocks), packing.length))
    rows = _stated(stream, packing)
    if not len(blocks := np.flatnonzero(rows == _UNKNOWN)):
        return RowCounts(rows)
    key = [packing.length, packing.drop, len(blocks)]
    table = stream.derive(_KIND, key, partial(_count_all, stream, packing, blocks, key)).table
    rows[blocks] = as_numpy(table["rows"])
    if np.diff(stream.blocks)[blocks].sum() > _HUGE_DOCUMENT * as_numpy(table["documents"]).sum():
        warnings.warn(
            f"The documents of {stream.files[0].location} have millions of tokens each, so they are probably whole "
            'files. Give the eos_id that ends a document, or use packing="concat".',
            stacklevel=4,
        )
    return RowCounts(rows, int(as_numpy(table["dropped"]).sum()), int(as_numpy(table["dropped_tokens"]).sum()))


def _stated(stream: TokenStream, packing: Packing) -> Ints:
    """A pack counts each tar by itself, which is of no use where small tars share a block."""
    rows = np.full(len(stream.blocks) - 1, _UNKNOWN)
    stated = None if stream.metadata is None or packing.drop else stream.metadata.stated_rows(packing.length)
    counts = block_counts(np.diff(stream.bounds))
    if stated is None or len(stated) != counts.sum():
        return rows
    firsts = np.searchsorted(stream.blocks, stream.bounds)
    starts_a_block = stream.blocks[firsts] == stream.bounds
    has_own_blocks = starts_a_block[:-1] & starts_a_block[1:] & (np.diff(firsts) == counts)
    own = np.flatnonzero(np.repeat(has_own_blocks, counts))
    shifts = np.repeat(firsts[:-1] - (np.cumsum(counts) - counts), counts)
    rows[own + shifts[own]] = stated[own]
    return rows


def _count_all(stream: TokenStream, packing: Packing, blocks: Ints, key: object) -> pa.Table:
    parts = np.array_split(blocks, ceil_div(len(blocks), _AT_ONCE))
    if len(parts) == 1:
        return _count(stream, packing, blocks)
    return pa.concat_tables(
        stream.derive(_KIND, [key, number], partial(_count, stream, packing, part)).table
        for number, part in enumerate(parts)
    ).combine_chunks()


def _count(stream: TokenStream, packing: Packing, blocks: Ints) -> pa.Table:
    def count(block: int) -> dict[str, int]:
        with OpenFiles() as files:
            borders = stream.open(block, files).borders(files)
            files.confirm()
        sizes = np.diff(borders)
        dropped = sizes[sizes > packing.length] if packing.drop else sizes[:0]
        return {
            "rows": packing.count(borders),
            "documents": len(sizes),
            "dropped": len(dropped),
            "dropped_tokens": int(dropped.sum()),
        }

    threads = REMOTE_THREADS if any(file.origin for file in stream.files) else 1
    return pa.Table.from_pylist(in_threads(count, blocks.tolist(), threads))
