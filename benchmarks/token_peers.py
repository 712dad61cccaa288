"""Other loaders of token rows, each on its own format and with the quickest settings that we found.

They hand over only the tokens, as one narrow NumPy array: through a worker's pipe that is over three times as quick as
a tensor in shared memory. `widened` then does the least that a model needs.

Mosaic's `LocalDataset` reads the same files as its `StreamingDataset`, and is much quicker, since it coordinates
nothing.
"""

import array
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import token_corpora
import torch
import webdataset
from corpora import ROOT
from timing import Epoch
from token_corpora import BATCH, EOS, LENGTH, SHARD
from torch.utils.data import DataLoader

FOLDER = ROOT / "build/token-peers"  # Mosaic pins NumPy and transformers, so `make bench` installs these apart.
PACKAGES = ("megatron-core", "mosaicml-streaming", "litdata")

_POSITIONS = torch.arange(LENGTH).expand(BATCH, LENGTH)
_SHUFFLE = 2048  # Rows.

Batch = dict[str, torch.Tensor]


def import_all() -> None:
    """Once, before the contenders are forked."""
    if not FOLDER.exists():
        raise SystemExit(f"Mosaic Streaming and LitData are not in {FOLDER}. Run `make bench`.")
    sys.path.append(str(FOLDER))
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    for module in ("megatron.core.datasets.gpt_dataset", "streaming", "litdata"):
        importlib.import_module(module)


def widened(tokens: np.ndarray) -> Batch:
    """The labels are the same tensor as the tokens, and all batches share their positions."""
    ids = torch.from_numpy(tokens.astype(np.int64, copy=False))
    return {"input_ids": ids, "position_ids": _POSITIONS, "labels": ids}


def widened_and_copied(tokens: np.ndarray) -> Batch:
    """Three tensors that can each be written to, as ours can."""
    ids = tokens.astype(np.int64)
    arrays = {"input_ids": ids, "position_ids": _POSITIONS.numpy().copy(), "labels": ids.copy()}
    return {name: torch.from_numpy(own) for name, own in arrays.items()}


def write_megatron(folder: Path) -> None:
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(str(folder / "tokens.bin"), np.uint16)
    for document in token_corpora.documents():
        builder.add_document(document, [len(document)])
    builder.finalize(str(folder / "tokens.idx"))


def megatron(folder: Path, workers: int) -> Epoch:
    """Its own indexes shuffle the documents and the rows. Its shifted labels and its loss mask are not collated."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split
    from megatron.core.tokenizers import MegatronTokenizer

    prefix = str(folder / "tokens")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=str(folder.with_name("megatron_cache")),
        mmap_bin_files=True,
        tokenizer=MegatronTokenizer.from_pretrained(metadata_path={"library": "null"}, vocab_size=EOS),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    indexed = GPTDataset.build_low_level_dataset(prefix, config)
    dataset = GPTDataset(indexed, prefix, np.arange(len(indexed), dtype=np.int32), None, Split.train, config)

    def collate(samples: list[Batch]) -> np.ndarray:
        return np.array([sample["tokens"].numpy() for sample in samples], np.uint16 if workers else np.int64)

    return _epoch(DataLoader(dataset, BATCH, collate_fn=collate, **_with(workers)))


def write_mosaic(folder: Path) -> None:
    from streaming import MDSWriter

    with MDSWriter(out=str(folder), columns={"tokens": "bytes"}) as writer:
        for tokens in token_corpora.rows():
            writer.write({"tokens": tokens.tobytes()})


def mosaic(folder: Path, workers: int) -> Epoch:
    from streaming import LocalDataset

    def collate(samples: list[dict[str, bytes]]) -> np.ndarray:
        return np.frombuffer(b"".join([sample["tokens"] for sample in samples]), np.uint16).reshape(-1, LENGTH)

    return _epoch(DataLoader(LocalDataset(str(folder)), BATCH, shuffle=True, collate_fn=collate, **_with(workers)))


def write_litdata(folder: Path) -> None:
    from litdata import TokensLoader
    from litdata.streaming import Cache

    chunks = Cache(str(folder), chunk_size=SHARD, item_loader=TokensLoader())
    for number, tokens in enumerate(token_corpora.rows()):
        chunks[number] = tokens
    chunks.done()
    chunks.merge()


def litdata(
    folder: Path, workers: int, backend: str = "process", finish: Callable[[np.ndarray], Batch] = widened
) -> Epoch:
    """It maps its chunks. By default a worker reads one at a time, and shuffles within runs of 256 rows."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    dataset = StreamingDataset(str(folder), item_loader=TokensLoader(LENGTH), shuffle=True)
    loader = StreamingDataLoader(dataset, batch_size=BATCH, collate_fn=np.array, backend=backend, **_with(workers))
    return _epoch(loader, finish)


def wds(folder: Path, workers: int) -> Epoch:
    tars = sorted(map(str, folder.glob("*.tar")))
    rows = webdataset.WebDataset(tars, shardshuffle=len(tars)).compose(_rows).shuffle(_SHUFFLE)
    batches = rows.batched(BATCH, collation_fn=np.array)
    return _epoch(DataLoader(batches, None, collate_fn=lambda batch: batch, **_with(workers)))


def _rows(samples: Iterable[dict[str, Any]]) -> Iterator[np.ndarray]:
    """They run from one pickle into the next."""
    pieces, count = [], 0
    for sample in samples:
        tokens = pickle.loads(sample["pkl"])
        if isinstance(tokens, list):
            tokens = array.array("I", tokens)  # Twice as quick as NumPy's own ways.
        pieces.append(tokens)
        count += len(tokens)
        if count >= LENGTH:
            joined, whole = np.concatenate(pieces, dtype=np.uint16), count - count % LENGTH
            yield from joined[:whole].reshape(-1, LENGTH)
            pieces, count = [joined[whole:]], count - whole


def _with(workers: int) -> dict[str, Any]:
    return {"num_workers": workers, "persistent_workers": workers > 0}


def _epoch(loader: Iterable[np.ndarray], finish: Callable[[np.ndarray], Batch] = widened) -> Epoch:
    return lambda: map(finish, loader)
