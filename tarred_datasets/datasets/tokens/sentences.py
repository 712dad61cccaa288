"""Translation and sentence datasets: NeMo's pickled batches, or our sequences that are batched afresh each epoch."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from tarred_datasets.catalogs.members import MemberRows, Members
from tarred_datasets.catalogs.tokens.store import TokenStore
from tarred_datasets.datasets.tokens.base import TextDataset, TextOptions, TupleTextDataset, pad_rows
from tarred_datasets.engine.collation.padding import Allocate, columns
from tarred_datasets.engine.collation.tuples import further_fields
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.npy import PICKLE_SUFFIXES, as_tokens
from tarred_datasets.formats.pickles import unpickle
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike, Paths

_SORTING_WINDOW = 200_000  # Two lengths must both agree, which takes more rows to choose from than one does.


class SequenceDataset(TextDataset):
    """A row is one sequence for each side, or in NeMo's layout, a pickled batch of them."""

    _sides: tuple[str, ...]
    _pads: tuple[int | None, ...]  # For each field of a sample: its padding, or None for a mask.

    def _open(self, paths: Paths | None, packed_sides: Sequence[str]) -> None:
        """`packed_sides` are the names that the metadata has for the tokenizers, in the order of the sample."""
        tars = self._metadata.confirmed_tars(paths, self._strict)
        self._store = TokenStore(tars, self._storage, self._strict) if self._metadata.kind else None
        if self._store is None:
            self.rows = MemberRows(Members(tars, PICKLE_SUFFIXES, self._storage, self._strict, of_tokens=True))
            self._metadata.compare("num_batches", len(self.rows))
        else:
            self.rows = MemberRows(self._store.members, self._store.counts // len(self._sides))
            self._metadata.compare_store(self._store)
        batch_format = f"{'sequences' if self._store else 'whole batches'} with the padding {self._pads}"
        self.engine_traits = replace(
            self._traits(batch_format, packed_sides),
            whole_batches=self._store is None,
            least_window=_SORTING_WINDOW if self._store else 0,
        )

    def _lengths(self) -> Array:
        """[rows, sides]"""
        if self._store is None:
            raise ValueError(f"Each item of {self._metadata.path} is a whole batch already; give the Loader no cap")
        return self._store.lengths().reshape(-1, len(self._sides)).astype(np.float64)

    def _read(self, row: int, member: Member) -> list[Array]:
        if self._store is not None:
            chunk, place = self.rows.member_of(row)
            borders = self._store.borders(chunk)[place * len(self._sides) :][: len(self._sides) + 1].tolist()
            tokens = self._store.read(chunk, member, borders[0], borders[-1])
            return [tokens[start - borders[0] : stop - borders[0]] for start, stop in itertools.pairwise(borders)]
        batch = unpickle(member, self._trust)
        if not isinstance(batch, Mapping) or any(side not in batch for side in self._sides):
            raise DecodeError(f"{member} is not a dict of {' and '.join(self._sides)}. Check the kind of dataset.")
        matrices = [as_tokens(batch[side], 2, member) for side in self._sides]
        if len(set(map(len, matrices))) > 1 or not all(matrix.size for matrix in matrices):
            raise DecodeError(f"{member} has empty or unequal batches: {[m.shape for m in matrices]}. Pack it again.")
        return matrices


class _Sentences(SequenceDataset, TupleTextDataset):
    """NeMo's tuples."""

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> tuple[torch.Tensor, ...]:
        fields = columns(samples, len(self._pads))
        pairs = zip(fields, self._pads, strict=False)
        own = (pad_rows(field, np.int32 if pad is None else np.int64, allocate, pad or 0) for field, pad in pairs)
        return *own, *further_fields(fields[len(self._pads) :])

    def finish(self, sample: tuple[Array, ...]) -> tuple[Array, ...]:
        pairs = zip(sample, self._pads, strict=True)
        return tuple(field.astype(np.int32 if pad is None else np.int64) for field, pad in pairs)

    def _mask(self, ids: Array, pad_id: int) -> Array:
        """A sequence of our own format has no padding, even if a real token has the padding's ID."""
        return np.ones(len(ids), bool) if self._store else np.not_equal(ids, pad_id)


def pair_tokens(source: Array, target: Array) -> Floats:
    """What pairs of these lengths count for under `batch_tokens`.

    Twice the longer side bounds the padded size of both. The fraction sorts pairs of one such size by the gap
    between their sides, up and down in turn, so that neighbours are alike where the size changes too.
    """
    longer = np.maximum(np.maximum(source, target), 1)
    tokens: Floats = 2 * longer + (1 + (source - target) / longer * (-1) ** longer) / 64
    return tokens


class TarredTranslationDataset(_Sentences):
    """NeMo's dataset of sentence pairs, from NeMo 1's shards or from those of `pack_translation`.

    An item is (source, its mask, target without its last token, its mask, target without its first token). In NeMo's
    layout it is a whole batch, so the Loader needs no cap. In ours it is one pair, and `batch_tokens` bounds both
    padded sides together by counting twice the longer one.

    The last field is the labels, already shifted. They are padded with the target tokenizer's `pad_id`, not -100, so a
    model of transformers would count the padding in its loss. `TranslationDataset` gives what such a model takes.

    Args:
        text_tar_filepaths: The tars, or None for those that the metadata lists.
        metadata_path: The metadata file that was written with the tars.
        encoder_tokenizer: The source's tokenizer, of which only `pad_id` is needed. Our layout takes the one that it
            was packed with, or None.
        decoder_tokenizer: The same for the target.
        shuffle_n: With 0, the dataset does not shuffle.
        reverse_lang_direction: Swap the source and the target. The two tokenizers are those of the sides after the
            swap.
        prepend_id: A token to put before each source, after any swap. As in NeMo, 0 counts as none.
        **options: These, `shard_strategy`, `global_rank` and `world_size` are described on `td.TarredDataset`. There is
            also `trust_pickle=True`, which reads NeMo's pickles with Python's own unpickler. That can run any code.

    Example:
        ```python
        packed = td.pack_translation("train.en", "train.fr", "data/en-fr", train_vocab_size=200)
        dataset = td.TarredTranslationDataset(packed.shards, packed.metadata, *packed.tokenizers)
        src, src_mask, tgt, tgt_mask, labels = next(iter(td.Loader(dataset, batch_tokens=400)))
        ```
    """

    _sides = ("src", "tgt")

    def __init__(
        self,
        text_tar_filepaths: Paths | None,
        metadata_path: PathLike,
        encoder_tokenizer: Any,
        decoder_tokenizer: Any,
        shuffle_n: int = 1,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        reverse_lang_direction: bool = False,
        prepend_id: int | None = None,
        **options: Unpack[TextOptions],
    ) -> None:
        super().__init__(
            metadata_path, (None, "translation"), shuffle_n, shard_strategy, global_rank, world_size, **options
        )
        self.encoder_tokenizer, self.decoder_tokenizer = encoder_tokenizer, decoder_tokenizer
        self.reverse_lang_direction, self.prepend_id = reverse_lang_direction, prepend_id
        if prepend_id == 0:
            warnings.warn("prepend_id is 0, which NeMo takes for none, so nothing is prepended.", stacklevel=2)
        source, target = self._sides[::-1] if reverse_lang_direction else self._sides
        self.src_pad_id = self._metadata.pad_id(source, encoder_tokenizer)
        self.tgt_pad_id = self._metadata.pad_id(target, decoder_tokenizer)
        self._pads = (self.src_pad_id, None, self.tgt_pad_id, None, self.tgt_pad_id)
        self._open(text_tar_filepaths, [source, target])
        if self._store and self.metadata.get("tokenizers", {}).get(target, {}).get("head") == []:
            warnings.warn(
                f"The targets of {self._metadata.path} have no start token, so their first token is never a label "
                "here. For T5, Marian and other models of transformers, use td.TranslationDataset.",
                stacklevel=2,
            )
        identity = (*self.engine_traits.identity, bool(reverse_lang_direction))
        self.engine_traits = replace(self.engine_traits, identity=identity, padded_costs=("source", "target"))

    def cost(self, name: str) -> Floats:
        source, target = self._lengths().T[:: -1 if self.reverse_lang_direction else 1]
        source = source + bool(self.prepend_id)
        if name in self.engine_traits.padded_costs:
            return np.asarray(source if name == "source" else target - 1)
        return pair_tokens(source, target) if name in ("tokens", "length") else super().cost(name)

    def load(self, row: int, member: Member, context: Context) -> tuple[Array, ...]:
        source, target = self._read(row, member)[:: -1 if self.reverse_lang_direction else 1]
        if self.prepend_id:
            source = np.insert(source.astype(np.int64, copy=False), 0, self.prepend_id, axis=-1)
        shifted = target[..., :-1]
        return (
            source,
            self._mask(source, self.src_pad_id),
            shifted,
            self._mask(shifted, self.tgt_pad_id),
            target[..., 1:],
        )


class TarredSentenceDataset(_Sentences):
    """NeMo's dataset of sentences, from NeMo 1's shards or from those of `pack_text`.

    An item is (token IDs, their mask). In NeMo's layout it is a whole batch, so the Loader needs no cap. In ours it is
    one document. The IDs are padded with `pad_id`. To use them as labels in transformers, put -100 where the mask is 0.

    Args:
        text_tar_filepaths: The tars, or None for those that the metadata lists.
        metadata_path: The metadata file that was written with the tars.
        tokenizer: The tokenizer, of which only `pad_id` is needed. Our layout takes the one that it was packed with, or
            None.
        shuffle_n: With 0, the dataset does not shuffle.
        **options: These, `shard_strategy`, `global_rank` and `world_size` are described on `td.TarredDataset`. There is
            also `trust_pickle=True`, which reads NeMo's pickles with Python's own unpickler. That can run any code.

    Example:
        ```python
        dataset = td.TarredSentenceDataset(None, "data/lm/metadata.json", None)
        ids, mask = next(iter(td.Loader(dataset, batch_tokens=400)))
        ```
    """

    _sides = ("src",)

    def __init__(
        self,
        text_tar_filepaths: Paths | None,
        metadata_path: PathLike,
        tokenizer: Any,
        shuffle_n: int = 1,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[TextOptions],
    ) -> None:
        super().__init__(metadata_path, (None, "text"), shuffle_n, shard_strategy, global_rank, world_size, **options)
        self.tokenizer = tokenizer
        self.pad_id = self._metadata.pad_id("text", tokenizer)
        self._pads = (self.pad_id, None)
        self._open(text_tar_filepaths, ["text"])

    def cost(self, name: str) -> Floats:
        return self._lengths()[:, 0] if name in ("tokens", "length") else super().cost(name)

    def load(self, row: int, member: Member, context: Context) -> tuple[Array, ...]:
        (ids,) = self._read(row, member)
        return ids, self._mask(ids, self.pad_id)
