"""Parallel text and plain text to token shards."""

import contextlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.formats import stored_index
from tarred_datasets.packing import claims, token_layouts
from tarred_datasets.packing.output import new_folder
from tarred_datasets.packing.texts import TEXTS, Texts
from tarred_datasets.packing.tokenizing import Encoder, Row, tokenize, train
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import PathLike, Paths
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.storage.writing import Folder, whole_file

_FINISHED = "metadata*.json"
_CLEAN_TOKENS = 512
_SHARD_TOKENS = 1 << 24


@dataclass(frozen=True)
class PackedText:
    """What was written. `shards` and `metadata` are a dataset's first two arguments; `tokenizers` follow them."""

    shards: list[str]
    metadata: str
    tokenizers: list[Any]
    samples: int
    filtered: dict[str, int]


def pack_translation(
    src: Paths,
    tgt: Paths,
    out: PathLike,
    *,
    tokenizer: Any = None,
    tgt_tokenizer: Any = None,
    train_vocab_size: int | None = None,
    src_field: str | int | None = None,
    tgt_field: str | int | None = None,
    clean: bool = False,
    max_tokens: int | None = None,
    max_ratio: float | None = None,
    shard_tokens: int = _SHARD_TOKENS,
    nemo_layout: bool = False,
    tokens_in_batch: int = 16000,
    num_batches_per_tarfile: int = 1000,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> PackedText:
    """Tokenize line n of `src` with line n of `tgt`, and write every kept pair to the folder `out`."""
    name = f"metadata.tokens.{tokens_in_batch}.json" if nemo_layout else "metadata.json"
    job = _Job(new_folder(out, _FINISHED), name, workers, progress)
    storage = Storage(storage_options=storage_options)
    src_files, tgt_files = (list(map(os.path.realpath, storage.locations(side, TEXTS))) for side in (src, tgt))
    tgt_column = 1 if src_files == tgt_files else 0
    sides = Texts(src, storage, src_field, "src", 0), Texts(tgt, storage, tgt_field, "tgt", tgt_column)
    total = count_pairs(*sides)
    with job.alone():
        source = job.encoder(tokenizer, train_vocab_size, itertools.chain(*(side.lines() for side in sides)))
        encoders = {"src": source, "tgt": source if tgt_tokenizer is None else Encoder(tgt_tokenizer)}
        if not all(encoder.bos and encoder.eos for encoder in encoders.values()):
            raise ConfigError("Translation needs tokenizers with BOS and EOS tokens. Train one, or give another.")
        write = (
            job.batches(encoders, tokens_in_batch, num_batches_per_tarfile) if nemo_layout else job.own(shard_tokens)
        )
        reject = rejection(list(encoders.values()), max_tokens or (_CLEAN_TOKENS if clean else None), max_ratio)
        pairs = zip(*(side.lines() for side in sides), strict=True)
        return job.run(pairs, total, encoders, reject, write, None if nemo_layout else "translation")


def pack_text(
    files: Paths,
    out: PathLike,
    *,
    tokenizer: Any = None,
    train_vocab_size: int | None = None,
    field: str | int | None = None,
    documents: str = "line",
    clean: bool = False,
    max_tokens: int | None = None,
    shard_tokens: int = _SHARD_TOKENS,
    nemo_layout: bool = False,
    chunk_size: int = 8192,
    num_shards: int = 1,
    tokens_in_batch: int | None = None,
    num_batches_per_tarfile: int = 1000,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> PackedText:
    """Tokenize each "line", "paragraph" or "file" of `files` as a document, and write them to the folder `out`."""
    job = _Job(new_folder(out, _FINISHED), "metadata.json", workers, progress)
    unit = arguments.one_of("documents", documents, ("line", "paragraph", "file"))
    texts = partial(Texts(files, Storage(storage_options=storage_options), field).documents, unit)
    total = sum(1 for _ in texts())  # Also finds every fault of the input before anything is written.
    with job.alone():
        encoder = job.encoder(tokenizer, train_vocab_size, texts())
        if not nemo_layout:
            write = job.own(shard_tokens)
            encoder.bos = [] if encoder.bos == encoder.eos else encoder.bos  # GPT-2's one token only separates.
        elif tokens_in_batch:
            write = job.batches({"src": encoder}, tokens_in_batch, num_batches_per_tarfile)
        else:
            lines, shards = arguments.whole("chunk_size", chunk_size, 1), arguments.whole("num_shards", num_shards, 1)
            write = partial(token_layouts.write_nemo_chunks, folder=job.folder, lines=lines, shards=shards)
            encoder.bos = encoder.eos = []
        reject = rejection([encoder], max_tokens or (_CLEAN_TOKENS if clean else None), None)
        return job.run(zip(texts()), total, {"text": encoder}, reject, write, None if nemo_layout else "text")


def count_pairs(source: Texts, target: Texts) -> int:
    """The number of lines, which must agree file by file if both sides have as many files, and else in total."""
    counts = [[(name, sum(1 for _ in lines)) for name, lines in side.files()] for side in (source, target)]
    if len(counts[0]) != len(counts[1]):
        counts = [
            [(str(side.paths), sum(count for _, count in own))]
            for side, own in zip((source, target), counts, strict=True)
        ]
    for (source_name, lines), (target_name, others) in zip(*counts, strict=True):
        if lines != others:
            raise ManifestError(
                f"{source_name} has {lines} lines, but {target_name} has {others}. Line n of one must translate line n "
                "of the other; align them."
            )
    return sum(count for _, count in counts[0])


def rejection(encoders: Sequence[Encoder], most: int | None, ratio: float | None) -> Callable[[Row], str | None]:
    """The reason to drop a row, if there is one. Lengths count BOS and EOS."""
    ends = [len(encoder.bos) + len(encoder.eos) for encoder in encoders]

    def reject(row: Row) -> str | None:
        lengths = [len(side) + extra for side, extra in zip(row, ends, strict=True)]
        if most and max(lengths) > most:
            return "max_tokens"
        return "max_ratio" if ratio and max(lengths) > ratio * min(lengths) else None

    return reject


Write = Callable[[Iterable[Row]], token_layouts.Written]


class _Job:
    def __init__(self, folder: Path, metadata: str, workers: int | None, progress: bool) -> None:
        self.folder = folder
        self._metadata = folder / metadata
        self._threads = (os.cpu_count() or 1) if workers is None else arguments.whole("workers", workers, 1)
        self._progress = progress

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keep every other run out of the folder. None carries on from a killed one, so none takes over either."""
        with claims.claimed(Folder(self.folder), None) as claim:
            new_folder(self.folder, _FINISHED)
            claim.folder.remove_all_partials(stored_index.FOLDER)
            yield

    def encoder(self, tokenizer: Any, vocab_size: int | None, texts: Iterable[str]) -> Encoder:
        if (tokenizer is None) == (vocab_size is None):
            raise ValueError("Give either a tokenizer, or train_vocab_size to have one trained")
        if vocab_size is not None:
            with progress_bar("Training a tokenizer", None, self._progress):
                tokenizer = train(texts, vocab_size, self.folder / "tokenizer.model", self._threads)
        return Encoder(tokenizer)

    def own(self, shard_tokens: int) -> Write:
        return partial(
            token_layouts.write_own, folder=self.folder, shard_tokens=arguments.whole("shard_tokens", shard_tokens, 1)
        )

    def batches(self, encoders: dict[str, Encoder], tokens: int, per_tar: int) -> Write:
        pads = {side: encoder.pad_id for side, encoder in encoders.items()}
        if min(pads.values()) < 0:
            raise ConfigError(
                "NeMo's batches need a tokenizer with a padding token. Train one, or use the default layout."
            )
        tokens = arguments.whole("tokens_in_batch", tokens, 1)
        per_tar = arguments.whole("num_batches_per_tarfile", per_tar, 1)
        return partial(token_layouts.write_nemo_batches, pads=pads, folder=self.folder, tokens=tokens, per_tar=per_tar)

    def run(
        self,
        texts: Iterable[Sequence[str]],
        total: int,
        encoders: dict[str, Encoder],
        reject: Callable[[Row], str | None],
        write: Write,
        kind: str | None,
    ) -> PackedText:
        dropped, sides = Counter[str](), list(encoders.values())
        with progress_bar("Packing", total, self._progress) as advance:
            rows: Iterator[Row] = tokenize(texts, sides, self._threads, reject, dropped, advance)
            paths, facts = write([e.bos + ids + e.eos for e, ids in zip(sides, row, strict=True)] for row in rows)
        if not paths:
            raise ManifestError(
                f"None of the {total} lines is left (left out: {dict(dropped)}). Check the files and fields."
            )
        facts |= {"tar_files": [path.name if kind else str(path) for path in paths], "filtered": dropped}
        if kind:
            described = {side: encoder.describe() for side, encoder in encoders.items()}
            facts = {"tarred_datasets": {"format": 1, "kind": kind}, "tokenizers": described} | facts
        with whole_file(self._metadata) as file:  # Last, so that it marks a finished dataset.
            file.write(json.dumps(facts, indent=1).encode())
        tokenizers = [encoder.tokenizer for encoder in sides]
        return PackedText(
            list(map(str, paths)), str(self._metadata), tokenizers, total - dropped.total(), dict(dropped)
        )
