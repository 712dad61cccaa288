"""Token files of any format as rows for a causal language model."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tarred_datasets import arguments
from tarred_datasets.catalogs.tokens.rows import TokenRows
from tarred_datasets.catalogs.tokens.stream import TokenStream
from tarred_datasets.datasets.base import TarredDataset, still_runs
from tarred_datasets.datasets.tokens.causal_batches import TokenRow, batch_of, batch_of_finished, flash_attention_keys
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.collation.padding import Allocate
from tarred_datasets.engine.context import Context, lap_of
from tarred_datasets.engine.costs import Cost, ShardCost
from tarred_datasets.engine.traits import Together, Traits
from tarred_datasets.errors import NothingLeft
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.plan.histogram import Histogram, cells_of, tops_of
from tarred_datasets.plan.laps import Lap
from tarred_datasets.plan.token_rows import Packing
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import Paths

MOST_LENGTH = 1 << 26

_COSTS = (Cost.TOKENS, Cost.LENGTH)


class TokenDataset(TarredDataset):
    """Token files as rows of one length, for a causal language model of transformers.

    A sample is a dict of `input_ids`, `position_ids` and `labels`, each with `length` values in int64, and a batch has
    the same keys. The labels are not shifted, since the model does that. They are -100 on padding, on the masked turns
    of a chat, and under `packing="documents"` on each document's first token.

    An epoch has each token in just one row, apart from rows that are repeated to give all ranks equal steps. It
    shuffles by default, and the rows then differ by epoch and seed. For evaluation, give the Loader `shuffle=False`.

    Args:
        data: A folder, patterns or a list of token files, or a folder that `pack_text` wrote. Pickles, `.pt`, JSON,
            `.npy`, raw integers and Megatron's files are read where they lie: loose or in tars, local or remote.
        length: The number of tokens in every row.
        packing: With `"concat"`, rows run across documents, and tokens attend to the earlier documents of their row.
            With `"documents"`, whole documents are fitted into rows, and positions restart in each.
        field: The key of the tokens in a dict, or their field in a WebDataset sample. By default it is `input_ids`, or
            else `tokens`.
        dtype: The type of raw files, which have no header to tell it, such as `"uint16"`.
        eos_id: The token that ends a document, in files that are one long vector.
        pad_id: The token that fills a row up. It may also be a real token, since padding is never told by its ID.
        overlong: What to do under `packing="documents"` with a document that is longer than a row: `"cut"` it into
            several rows, or `"drop"` it and count it in `stats.filtered["overlong_documents"]`.
        cu_seqlens: Add `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k` to each batch, for flash
            attention. They count through the flattened batch, in which padding is a sequence of its own.
        trust_pickle: Use Python's own unpickler, which can run any code. The default one runs none, and reads lists,
            dicts, arrays and tensors.
        shuffle_n: With 0, the dataset does not shuffle.
        **options: These, `shard_strategy`, `global_rank` and `world_size` are described on `td.TarredDataset`.

    Example:
        ```python
        web = td.TokenDataset("tokens/shard_{0..99}.tar", 4096, packing="documents")
        for batch in td.Loader(web, batch_size=8):
            loss = model(**batch, use_cache=False).loss
        ```
    """

    rows: TokenRows

    def __init__(
        self,
        data: Paths,
        length: int,
        *,
        packing: Literal["concat", "documents"] = "concat",
        field: str | None = None,
        dtype: DTypeLike | None = None,
        eos_id: int | None = None,
        pad_id: int = 0,
        overlong: Literal["cut", "drop"] = "cut",
        cu_seqlens: bool = False,
        trust_pickle: bool = False,
        shuffle_n: int = 1,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        if arguments.whole("length", length, 1) > MOST_LENGTH:
            raise ValueError(f"length must be at most {MOST_LENGTH:,} tokens, got {length:,}")
        whole_documents = arguments.one_of("packing", packing, ("concat", "documents")) == "documents"
        drop = arguments.one_of("overlong", overlong, ("cut", "drop")) == "drop"
        if drop and not whole_documents:
            raise ValueError('overlong="drop" leaves out documents that fit no row, so it needs packing="documents"')
        self.pad_id = arguments.whole("pad_id", pad_id)
        self.cu_seqlens = bool(cu_seqlens)
        stream = TokenStream(
            data, self._storage, strict=self._strict, field=field, dtype=dtype, eos_id=eos_id, trust_pickle=trust_pickle
        )
        self._arrange(stream, Packing(int(length), whole_documents, drop))

    def cost(self, name: str) -> Floats:
        if name in _COSTS:
            return np.broadcast_to(np.float64(self.rows.packing.length), len(self.rows))
        return super().cost(name)

    def load(self, row: int, member: Member, context: Context) -> TokenRow:
        assert isinstance(member.files, OpenFiles)
        return self._read(row, lap_of(context), member.files)

    def finish(self, sample: Any) -> Any:
        if not isinstance(sample, TokenRow):
            return sample
        return {name: rows[0] for name, rows in batch_of([sample], self._positions, np.empty).items()}

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> dict[str, Any]:
        batch: dict[str, Any]
        if all(type(sample) is TokenRow for sample in samples):
            batch = batch_of(samples, self._positions, allocate)
        else:
            batch = batch_of_finished(list(map(self.finish, samples)), allocate)
        return batch | flash_attention_keys(batch["position_ids"]) if self.cu_seqlens else batch

    def _load_together(self, together: Together) -> list[TokenRow] | None:
        if not still_runs(self.load, TokenDataset.load):
            return None
        return list(map(self._read, together.rows, together.laps, itertools.repeat(together.files)))

    def _read(self, row: int, lap: Lap, files: OpenFiles) -> TokenRow:
        block, ranges = self.rows.pieces(row, lap, files)
        pieces = [block.read(start, stop, files) for start, stop in ranges]
        masks = [block.mask(start, stop, files) for start, stop in ranges] if block.is_masked else None
        return TokenRow(pieces, masks, self.rows.packing.whole_documents, self.pad_id)

    def _arrange(self, stream: TokenStream, packing: Packing) -> None:
        self.rows = TokenRows(stream, packing)
        self._positions = np.arange(packing.length)
        self.engine_traits = Traits(
            f"rows of {packing.length} tokens with cu_seqlens={self.cu_seqlens}",
            None if stream.metadata is None else partial(stream.metadata.encodings, ["text"]),
            load_together=TokenDataset._load_together,
            refit_length=packing.length,
            has_documents=True,
        )

    def _at_length(self, length: int) -> Self:
        if (other := super()._at_length(length)) is not self:
            # Data that has no rows at that length was not read at it, so it can stay as it is.
            with contextlib.suppress(NothingLeft):
                other._arrange(self.rows.stream, replace(self.rows.packing, length=length))
        return other

    def _cost_by_shard(self, name: str) -> ShardCost | None:
        if name not in _COSTS or not still_runs(self.cost, TokenDataset.cost):
            return None
        counts, cost = np.diff(self.rows.shard_bounds), float(self.rows.packing.length)
        histogram = Histogram(tops_of(cells_of(np.array([cost]))), counts[:, None], cost * len(self.rows))
        return ShardCost(histogram, lambda shard: np.full(counts[shard], cost))
