"""The steps that `pack_text` and `pack_translation` share, from choosing a tokenizer to the finished pack."""

import contextlib
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.catalogs.tokens.metadata import METADATA
from tarred_datasets.packing.executor import Executor, usable_cores
from tarred_datasets.packing.running import run_jobs
from tarred_datasets.packing.staging import staging
from tarred_datasets.packing.text import nemo_layouts
from tarred_datasets.packing.text.chunks import ChunkMaker, nothing_left
from tarred_datasets.packing.text.entries import NO_TOKENIZER, Fields
from tarred_datasets.packing.text.files import TEXTS, TextSlice, file_slices
from tarred_datasets.packing.text.job import TextInput, TextJob, digest_of
from tarred_datasets.packing.text.metadata import TextBase
from tarred_datasets.packing.text.objects import dataset_slices, is_indexed_dataset, staged_slices, told_apart
from tarred_datasets.packing.text.sharding import tally_weight
from tarred_datasets.packing.text.survey import SurveyedSide, close_slices, entries_of, survey_side
from tarred_datasets.packing.text.tokenizer_training import train
from tarred_datasets.storage.files import File
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.storage.writing import Folder
from tarred_datasets.text.encoding import SPECIAL_TOKENS, Encoder

_MODEL = "tokenizer.model"


@dataclass(frozen=True)
class PackedText:
    """What was written. `shards` and `metadata` are a dataset's first two arguments; `tokenizers` follow them.

    `samples` and `filtered` count this source. While parts are missing, `finished` is false and none is filtered yet.
    """

    shards: list[str]
    metadata: str
    tokenizers: list[Any]
    samples: int
    filtered: dict[str, int]
    finished: bool = True


@dataclass
class TextSource:
    """Files, or else Python objects."""

    files: list[File]
    objects: Any = None


class TextRun(contextlib.ExitStack):
    """The steps of both commands, in their order."""

    def __init__(
        self, folder: Folder, kind: str, append: bool, shard_tokens: int, pool: Executor, part: str | None
    ) -> None:
        super().__init__()
        self._folder, self._pool, self._share = folder, pool, arguments.share(part)
        self._shard_tokens = arguments.whole("shard_tokens", shard_tokens, 1)
        self._threads = pool.count or usable_cores()
        self._base = TextBase.read(folder, kind) if append else None
        self._inputs: list[object] = []  # With the settings, they tell one command from another.
        self._files: dict[str, bytes] = {}
        self.callback(close_slices)

    def choose(self, tokenizer: Any, vocab_size: int | None, special_tokens: str | None) -> None:
        if tokenizer is not None and vocab_size is not None:
            raise ValueError(NO_TOKENIZER)
        if self._base:
            refuse_together("append", train_vocab_size=vocab_size)
        if special_tokens is not None:
            arguments.one_of("special_tokens", special_tokens, SPECIAL_TOKENS)
        self._vocab_size, self._special_tokens = vocab_size, special_tokens
        self.has_tokenizer = tokenizer is not None or vocab_size is not None

    def encoders(self, tokenizers: Sequence[Any], settings: Sequence[Mapping[str, Any]]) -> list[Encoder | None]:
        """Before the input is read, so that a wrong name does not wait for that."""
        pairs = zip(tokenizers, settings, strict=True)
        return [None if tokenizer is None else self._encoder(tokenizer, own) for tokenizer, own in pairs]

    def source(self, given: Any) -> TextSource:
        is_paths, given = told_apart(given)
        return TextSource(self._folder.storage.find(given, TEXTS)) if is_paths else TextSource([], given)

    def survey(self, sources: Sequence[TextSource], sides: Sequence[Fields]) -> list[SurveyedSide]:
        self._inputs += [sides, *([file.location for file in source.files] for source in sources)]
        if sources[0] is sources[-1]:
            slices = self._slices(sources[0], sides)
        else:
            slices = [self._slices(source, [fields])[0] for source, fields in zip(sources, sides, strict=True)]
        may_write = self._base is not None or self._folder.read(METADATA) is None
        notes = self._folder if self._share[1] > 1 and may_write else None
        return [survey_side(own, tally_weight(self._shard_tokens), self._pool, self._share, notes) for own in slices]

    def with_trained(
        self, encoders: Sequence[Encoder | None], settings: Sequence[Mapping[str, Any]], sides: Sequence[SurveyedSide]
    ) -> list[Encoder | None]:
        """The encoders, with the trained tokenizer for each side that has none. A run that carries on finds it."""
        if not len(sides[0]):
            raise nothing_left(0, {})
        if self._vocab_size is None:
            return list(encoders)
        path = Path(self.enter_context(tempfile.TemporaryDirectory()), _MODEL)
        note = f"{WORK}/tokenizer-{digest_of([self._vocab_size, *(side.digest(0, len(side)) for side in sides)])}"
        if (model := self._folder.read(note)) is None:
            entries = entries_of([passage for side in sides for passage in side.passages(0, len(side))])
            with progress_bar("Training a tokenizer", None, self._pool.progress):
                texts = (text for text, _, _ in entries if isinstance(text, str))
                model = train(texts, self._vocab_size)
        path.write_bytes(model)
        self._files = {_MODEL: model, note: model}
        return [encoder or self._encoder(path, own) for encoder, own in zip(encoders, settings, strict=True)]

    def write(
        self, sides: dict[str, SurveyedSide], maker: ChunkMaker, has_ids: bool, layout: nemo_layouts.NemoLayout | None
    ) -> PackedText:
        folder, total = self._folder, len(next(iter(sides.values())))
        tokenizers = [encoder and encoder.tokenizer for encoder in maker.encoders]
        if layout:
            model = {name: content for name, content in self._files.items() if name == _MODEL}
            paths, dropped = layout.write(list(sides.values()), maker, model, self._pool.progress)
            return PackedText(paths, folder / layout.metadata, tokenizers, total - sum(dropped.values()), dropped)
        given = TextInput(sides, maker, has_ids, self._shard_tokens, self._inputs, self._vocab_size, self._files)
        job = TextJob(folder, given, self._base)
        # On one machine the tokenizer's own threads share each chunk, so even a single shard uses every core.
        run_jobs([job], folder, Executor(1, self._pool.progress, self._pool.ray), self._share)
        result = job.result()
        old = self._base.content["tar_files"] if self._base else []
        names, samples, filtered = result or ([*old, *(shard.name for shard in job.shards)], total, {})
        shards = [folder / name for name in names]
        return PackedText(shards, folder / METADATA, tokenizers, samples, filtered, finished=result is not None)

    def _encoder(self, tokenizer: Any, settings: Mapping[str, Any]) -> Encoder:
        return Encoder(tokenizer, special_tokens=self._special_tokens, threads=self._threads, **settings)

    def _slices(self, source: TextSource, sides: Sequence[Fields]) -> list[list[TextSlice]]:
        if source.objects is None:
            return [file_slices(source.files, self._folder.storage, fields) for fields in sides]
        if is_indexed_dataset(source.objects):
            return [dataset_slices(source.objects, fields) for fields in sides]
        if self._pool.ray and not self._folder.is_local:
            raise ValueError("With ray, an iterable is copied to the output folder, so that cannot be in a store")
        return staged_slices(source.objects, sides, self._staging)

    @cached_property
    def _staging(self) -> str:
        return self.enter_context(staging(self._folder, False, self._share))


def refuse_together(option: str, **others: object) -> None:
    if given := [name for name, value in others.items() if value]:
        raise ValueError(f"{option} cannot go with {' or '.join(given)}. Leave one out.")
