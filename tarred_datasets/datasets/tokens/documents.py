"""Whole documents packed into rows, for language models."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import torch

from tarred_datasets import arguments
from tarred_datasets.catalogs.members import MemberRows
from tarred_datasets.catalogs.tokens.store import TokenStore
from tarred_datasets.datasets.tokens.base import TextOptions, TupleTextDataset, pad_rows
from tarred_datasets.engine.collation.padding import IGNORED, Allocate, columns
from tarred_datasets.engine.collation.tuples import further_fields
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.deferred import Array
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.plan.packing import pack_documents
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike, Paths


class TarredDocumentDataset(TupleTextDataset):
    """Whole documents of a `pack_text` folder, fitted into rows, as tuples for a model of your own.

    An item is (IDs, a float32 mask, labels, position IDs, document IDs), each of `max_seq_length` values. A label is
    the next token of the same document, or -100 on its last token and on padding. Positions start at 0 in each
    document. Documents count from 0 in each row, and padding is document -1. The rows are the same in every epoch, and
    only a document that is longer than a row is cut.

    For transformers, use `TokenDataset`. There, `model(ids, labels=labels)` would shift these labels a second time, and
    this mask would let each document attend to the earlier ones of its row.

    Args:
        text_tar_filepaths: The tars, or None for those that the metadata lists.
        metadata_path: The pack's `metadata.json`.
        tokenizer: The tokenizer that the text was packed with, or None. Any other is refused.
        max_seq_length: The number of tokens in every row.
        shuffle_n: With 0, the dataset does not shuffle.
        **options: These, `shard_strategy`, `global_rank` and `world_size` are described on `td.TarredDataset`.

    Example:
        ```python
        dataset = td.TarredDocumentDataset(None, "data/lm/metadata.json", max_seq_length=64)
        ids, mask, labels, positions, documents = next(iter(td.Loader(dataset, batch_size=4)))
        ```
    """

    def __init__(
        self,
        text_tar_filepaths: Paths | None,
        metadata_path: PathLike,
        tokenizer: Any = None,
        max_seq_length: int = 512,
        shuffle_n: int = 1,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[TextOptions],
    ) -> None:
        super().__init__(metadata_path, ("text",), shuffle_n, shard_strategy, global_rank, world_size, **options)
        self.tokenizer = tokenizer
        self.pad_id = self._metadata.pad_id("text", tokenizer)
        self.max_seq_length = arguments.whole("max_seq_length", max_seq_length, 1)
        self._fields = [(np.int64, self.pad_id), (np.float32, 0), (np.int64, IGNORED), (np.int64, 0), (np.int64, -1)]
        tars = self._metadata.confirmed_tars(text_tar_filepaths, self._strict)
        self._store = TokenStore(tars, self._storage, self._strict)
        self._metadata.compare_store(self._store)
        self._packed = self._store.members.derive("documents", [self._strict, self.max_seq_length], self._pack)
        counts = np.bincount(self._packed.table["chunk"].to_numpy(), minlength=len(self._store.counts))
        self.rows = MemberRows(self._store.members, counts)
        self.engine_traits = self._traits(f"documents in rows of {self.max_seq_length} with the padding {self.pad_id}")

    def cost(self, name: str) -> Floats:
        if name in ("tokens", "length"):
            return np.broadcast_to(np.float64(self.max_seq_length), len(self.rows))
        return super().cost(name)

    def load(self, row: int, member: Member, context: Context) -> tuple[Array, ...]:
        fields = ids, mask, labels, positions, documents = [np.full(self.max_seq_length, v, t) for t, v in self._fields]
        chunk, at = self.rows.member_of(row)[0], 0
        pieces = self._packed.table["pieces"][row].values.to_numpy().reshape(-1, 3)
        for number, (start, stop, end) in enumerate(pieces.tolist()):
            tokens, place = self._store.read(chunk, member, start, min(stop + 1, end)), slice(at, at + stop - start)
            ids[place], positions[place], documents[place] = tokens[: stop - start], np.arange(stop - start), number
            labels[at : at + len(tokens) - 1] = tokens[1:]
            at = place.stop
        mask[:at] = 1
        return tuple(fields)

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> tuple[torch.Tensor, ...]:
        fields = columns(samples, len(self._fields))
        own = (
            pad_rows(field, dtype, allocate, value) for field, (dtype, value) in zip(fields, self._fields, strict=False)
        )
        return *own, *further_fields(fields[len(self._fields) :])

    def _pack(self) -> pa.Table:
        chunks = [
            pack_documents(self._store.borders(chunk), self.max_seq_length) for chunk in range(len(self._store.counts))
        ]
        pieces, sizes = (np.concatenate(part) for part in zip(*chunks, strict=True))
        rows = pa.LargeListArray.from_arrays(3 * np.concatenate([[0], np.cumsum(sizes)]), pieces.ravel())
        return pa.table({"chunk": np.repeat(np.arange(len(chunks)), [len(own) for _, own in chunks]), "pieces": rows})
