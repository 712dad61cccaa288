"""Windows of a token stream, for left-to-right language models."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import torch

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.members import MemberRows, Members
from tarred_datasets.catalogs.tokens.store import TOKENS
from tarred_datasets.datasets.base import still_runs
from tarred_datasets.datasets.tokens.base import TextOptions, TupleTextDataset, pad_rows
from tarred_datasets.engine.collation.padding import Allocate, columns
from tarred_datasets.engine.collation.tuples import further_fields
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.deferred import Array
from tarred_datasets.engine.traits import Together
from tarred_datasets.errors import ConfigError, DecodeError
from tarred_datasets.formats.npy import PICKLE_SUFFIXES, confirm_header, describe_npy, narrowest, read_pickled
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.plan.order import Shards
from tarred_datasets.plan.window_size import window_rows
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike, Paths


class TarredL2RLanguageModelingDataset(TupleTextDataset):
    """NeMo's dataset of windows of tokens, from NeMo 1's shards or from those of `pack_text`.

    An item is (IDs, a float32 mask, labels one token ahead), each of `max_seq_length` values. A Loader's epoch has
    every window of every chunk once. Direct iteration never ends, as in NeMo.

    In NeMo's layout, a chunk's tail is not used, and chunks that are too short for a window are counted in
    `stats.filtered`. In ours, the tail is a last, padded window, whose labels are `pad_id` where the mask is 0.

    The labels are already shifted, so `model(ids, labels=labels)` in transformers would shift them twice.
    `TokenDataset` gives what such a model takes.

    Args:
        text_tar_filepaths: The tars, or None for those that the metadata lists.
        metadata_path: The metadata file that was written with the tars.
        tokenizer: The tokenizer, of which only `pad_id` is needed. Our layout takes the one that it was packed with, or
            None.
        max_seq_length: The number of tokens in a window.
        batch_step: The tokens from the start of one window to that of the next. By default it is `max_seq_length`, so
            that windows do not overlap.
        shuffle_n: With 0, the dataset does not shuffle.
        **options: These, `shard_strategy`, `global_rank` and `world_size` are described on `td.TarredDataset`. There is
            also `trust_pickle=True`, which reads NeMo's pickles with Python's own unpickler. That can run any code.

    Example:
        ```python
        dataset = td.TarredL2RLanguageModelingDataset(None, "data/lm/metadata.json", None, max_seq_length=64)
        ids, mask, labels = next(iter(td.Loader(dataset, batch_size=4)))
        ```
    """

    def __init__(
        self,
        text_tar_filepaths: Paths | None,
        metadata_path: PathLike,
        tokenizer: Any,
        max_seq_length: int = 512,
        batch_step: int | None = None,
        shuffle_n: int = 1,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[TextOptions],
    ) -> None:
        super().__init__(metadata_path, (None, "text"), shuffle_n, shard_strategy, global_rank, world_size, **options)
        self.tokenizer = tokenizer
        self.pad_id = self._metadata.pad_id("text", tokenizer)
        self.max_seq_length = arguments.whole("max_seq_length", max_seq_length, 1)
        self.batch_step = arguments.whole("batch_step", batch_step or max_seq_length, 1)

        suffixes = (TOKENS,) if self._metadata.kind else (".npy", *PICKLE_SUFFIXES)
        tars = self._metadata.confirmed_tars(text_tar_filepaths, self._strict)
        members = Members(tars, suffixes, self._storage, self._strict, of_tokens=not self._metadata.kind)
        table = members.derive("chunks", [self._strict, self._trust], lambda: self._measure(members)).table
        tokens, types = table["tokens"].to_numpy(), [kind and np.dtype(kind) for kind in table["type"].to_pylist()]
        self._layout = list(zip(table["start"].to_pylist(), types, tokens.tolist(), strict=True))
        self._metadata.compare("num_chunks", len(members))
        self._metadata.compare("num_text", int(tokens[tokens > 0].sum()))

        counts = self._count_windows(tokens)
        # A pickle is decoded whole, so the plan is told to keep each one's windows close together.
        self.rows = MemberRows(members, counts, apart=any(kind is None for kind in types))
        self._count_unused(tokens, counts)
        self._decoded: OrderedDict[int, Array] = OrderedDict()
        self._confirmed: set[int] = set()
        batch_format = f"windows of {self.max_seq_length} with the padding {self.pad_id}"
        self.engine_traits = replace(
            self._traits(batch_format), endless=True, load_together=TarredL2RLanguageModelingDataset._load_together
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoded": OrderedDict()}

    def cost(self, name: str) -> Floats:
        if name in ("tokens", "length"):
            return np.broadcast_to(np.float64(self.max_seq_length), len(self.rows))
        return super().cost(name)

    def load(self, row: int, member: Member, context: Context) -> Array:
        """Read a window with its last label: `max_seq_length + 1` tokens, or fewer in a tail.

        Args:
            row: The window's number.
            member: The chunk that holds it.
            context: Not used.
        """
        return self._window(*self.rows.member_of(row), member)

    def _load_together(self, together: Together) -> list[Array] | None:
        if not still_runs(self.load, TarredL2RLanguageModelingDataset.load):
            return None
        rows = self.rows
        return [self._window(*rows.member_of(row), rows.member(row, together.files)) for row in together.rows]

    def _window(self, chunk: int, place: int, member: Member) -> Array:
        (start, dtype, tokens), first = self._layout[chunk], place * self.batch_step
        if dtype is None:
            return self._decode(chunk, member)[first : first + self.max_seq_length + 1]
        if chunk not in self._confirmed:
            confirm_header(member, start, dtype, tokens)
            self._confirmed.add(chunk)
        size = min(self.max_seq_length + 1, tokens - first) * dtype.itemsize
        return np.frombuffer(member.read(start + first * dtype.itemsize, size), dtype)

    def finish(self, sample: Array) -> tuple[Array, ...]:
        return tuple(field[0] for field in self._fields([sample], np.empty))

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> tuple[torch.Tensor, ...]:
        if not any(isinstance(sample, tuple | list) for sample in samples):
            return tuple(map(torch.from_numpy, self._fields(samples, allocate)))
        ids, mask, labels, *further = columns([self.finish(s) if isinstance(s, np.ndarray) else s for s in samples], 3)
        kinds = ((ids, np.int64, self.pad_id), (mask, np.float32, 0), (labels, np.int64, self.pad_id))
        return *(pad_rows(field, dtype, allocate, value) for field, dtype, value in kinds), *further_fields(further)

    def _fields(self, windows: Sequence[Array], allocate: Allocate) -> tuple[Array, Array, Array]:
        width = self.max_seq_length
        ids, mask, labels = (allocate((len(windows), width), dtype) for dtype in (np.int64, np.float32, np.int64))
        tails = {row: len(window) for row, window in enumerate(windows) if len(window) <= width}
        if tails:
            windows = [np.resize(window, width + 1) for window in windows]
        tokens = np.concatenate(windows).reshape(len(windows), width + 1)
        ids[:], labels[:] = tokens[:, :-1], tokens[:, 1:]
        mask[:] = 1 if self._metadata.kind else ids != self.pad_id
        for row, count in tails.items():
            ids[row, count - 1 :], mask[row, count - 1 :], labels[row, count - 1 :] = self.pad_id, 0, self.pad_id
        return ids, mask, labels

    def _decode(self, chunk: int, member: Member) -> Array:
        if chunk not in self._decoded:
            self._decoded[chunk] = narrowest(read_pickled(member, self._trust))
            # A shuffle window is at most half as large again as planned. Two cover the change from one to the next.
            room = 3 * window_rows(Shards(self.rows.shard_bounds), self.shuffle_n, bucketing=False) * self.batch_step
            while sum(len(tokens) - self.max_seq_length for tokens in list(self._decoded.values())[2:]) > room:
                self._decoded.popitem(last=False)
        self._decoded.move_to_end(chunk)
        return self._decoded[chunk]

    def _measure(self, members: Members) -> pa.Table:
        """Each chunk's start, type (none for a pickle) and tokens (-1 if it cannot be read)."""

        def measure(number: int, files: OpenFiles) -> dict[str, Any]:
            member = members.open(number, files)
            try:
                if member.name.lower().endswith(PICKLE_SUFFIXES):
                    return {"start": 0, "type": None, "tokens": len(read_pickled(member, self._trust))}
                start, dtype, tokens = describe_npy(member)
            except (DecodeError, ChecksumMismatch):
                if self._strict:
                    raise
                return {"start": 0, "type": "u1", "tokens": -1}
            return {"start": start, "type": dtype.str, "tokens": tokens}

        return pa.Table.from_pylist(members.each(measure))

    def _count_windows(self, tokens: Array) -> Array:
        """For each chunk of so many tokens."""
        beyond = tokens - 1 - self.max_seq_length  # Tokens past the first window and its last label.
        if not self._metadata.kind:
            return np.asarray(np.maximum(beyond // self.batch_step + 1, 0))
        to_reach_the_end = 1 + np.maximum(ceil_div(beyond, self.batch_step), 0)
        starting_inside = ceil_div(tokens - 1, self.batch_step)  # The fewer, where the step is above the length.
        return np.asarray(np.maximum(np.minimum(to_reach_the_end, starting_inside), 0))

    def _count_unused(self, tokens: Array, counts: Array) -> None:
        if not len(self.rows):
            raise ConfigError(
                f"No chunk of {self._metadata.path} gives a window: the longest has {tokens.max()} tokens, and "
                f"a window takes {self.max_seq_length + 1}. Lower max_seq_length."
            )
        for reason, unused in (("unreadable", tokens < 0), ("short", (tokens >= 0) & (counts == 0))):
            if len(found := np.flatnonzero(unused)):
                self.rows.filtered[f"{reason}_chunks"] = len(found)
                first = self.rows.all_members.open(found[0], OpenFiles())
                warnings.warn(f"{len(found)} {reason} chunk(s) give no window, the first being {first}.", stacklevel=3)
