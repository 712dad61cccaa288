"""`pack_text` and `pack_translation`: text from any source to token shards."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.catalogs.tokens.metadata import METADATA
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.packing.executor import Executor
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
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import PathLike, Paths
from tarred_datasets.storage.progress import progress_bar
from tarred_datasets.storage.writing import Folder
from tarred_datasets.text.encoding import SPECIAL_TOKENS, Encoder

_CLEAN_TOKENS = 512
_SHARD_TOKENS = 1 << 24
_MODEL = "tokenizer.model"
_TEXT_KEYS, _ID_KEYS = ("text", "messages", "conversations", "input_ids"), ("input_ids", "tokens", "text")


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


def pack_translation(
    src: Paths | Iterable[Any],
    tgt: Paths | Iterable[Any],
    out: PathLike,
    *,
    tokenizer: Any = None,
    tgt_tokenizer: Any = None,
    train_vocab_size: int | None = None,
    special_tokens: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    src_prefix: str = "",
    src_field: str | int | None = None,
    tgt_field: str | int | None = None,
    id_field: str | int | None = None,
    clean: bool = False,
    max_tokens: int | None = None,
    max_ratio: float | None = None,
    keep_all: bool = False,
    shard_tokens: int = _SHARD_TOKENS,
    nemo_layout: bool = False,
    tokens_in_batch: int = 16000,
    num_batches_per_tarfile: int = 1000,
    append: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    part: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> PackedText:
    """Tokenize sentence pairs once, and store them in tars for `TranslationDataset`.

    Entry n of `src` is paired with entry n of `tgt`, and the pairs keep their order. Those with an empty side are left
    out and counted. As with `pack_text`, the same call carries on after a kill.

    Args:
        src: The sources, in any form that `pack_text` takes.
        tgt: The targets, of which there must be equally many. For pairs in one file or iterable, give the same as
            `src`.
        out: The folder to write, local or in an object store.
        tokenizer: The tokenizer of both sides, as for `pack_text`.
        tgt_tokenizer: Another tokenizer for the targets.
        train_vocab_size: In place of `tokenizer`, train a SentencePiece BPE model of this size on both sides. It is
            saved as `tokenizer.model` in the output.
        special_tokens: What goes around each text, as for `pack_text`. By default, the tokenizers must have an EOS
            token.
        src_lang: The source's language code, for a multilingual tokenizer such as NLLB's.
        tgt_lang: The target's language code.
        src_prefix: Text to put before each source, as T5 needs.
        src_field: The key or column of the source. By default it is `src`, or column 0.
        tgt_field: The key or column of the target. By default it is `tgt`, or column 0, or column 1 if both sides are
            one file.
        id_field: The key or column of an ID to store with each pair.
        clean: Leave out pairs with a side of over 512 tokens.
        max_tokens: Leave out pairs with a side of over so many tokens.
        max_ratio: Leave out pairs in which one side has more than so many times the tokens of the other.
        keep_all: Keep every pair, even an empty one, so that pair n is line n of the references. Use it for evaluation
            sets.
        shard_tokens: About how many tokens go into each tar.
        nemo_layout: Write NeMo 1's pickled batches, for `TarredTranslationDataset`. It needs a local folder, starts
            again after a kill, and cannot go with `id_field`, `keep_all`, `append`, `ray` or `part`.
        tokens_in_batch: In NeMo's layout, the tokens of each batch.
        num_batches_per_tarfile: In NeMo's layout, the batches of each tar.
        append: Add tars to the pack in `out`. The tokenizers and their settings must be the pack's.
        workers: The number of processes that check the input, and of SentencePiece's threads.
        ray: The address of a Ray cluster to run on, as for `pack_text`.
        part: `"I/N"`, for job arrays, as for `pack_text`.
        storage_options: The settings for servers, as for `td.TarredDataset`.
        progress: Whether to show progress bars.

    Returns:
        What was packed, as from `pack_text`. `tokenizers` has the source's and the target's.

    Example:
        ```python
        td.pack_translation("train.en", "train.fr", "data/en-fr", train_vocab_size=200, clean=True)
        loader = td.Loader(td.TranslationDataset("data/en-fr"), batch_tokens=8000)
        ```
    """
    if keep_all:
        _refuse("keep_all", clean=clean, max_tokens=max_tokens, max_ratio=max_ratio, nemo_layout=nemo_layout)
    folder = Folder(out, Storage(storage_options=storage_options))
    layout = None
    if nemo_layout:
        _refuse("nemo_layout", id_field=id_field is not None, append=append, ray=ray, part=part)
        layout = nemo_layouts.NemoLayout.of_batches(folder, ("src", "tgt"), tokens_in_batch, num_batches_per_tarfile)
    with _TextRun(folder, "translation", append, shard_tokens, Executor(workers, progress, ray), part) as run:
        run.choose(tokenizer, train_vocab_size, special_tokens)
        settings = [
            {"language": src_lang, "prefix": src_prefix, "stands_alone": True},
            {"language": tgt_lang, "is_target": True},
        ]
        encoders = run.encoders([tokenizer, tokenizer if tgt_tokenizer is None else tgt_tokenizer], settings)
        source = run.source(src)
        target = source if tgt is src else run.source(tgt)
        is_shared = target is source or _same_files(source, target)
        has_tgt_tokenizer = run.has_tokenizer or tgt_tokenizer is not None
        source_fields = Fields(src_field, id_field, ("src",), 0, run.has_tokenizer, is_shared=is_shared)
        target_fields = Fields(tgt_field, None, ("tgt",), 1 if is_shared else 0, has_tgt_tokenizer, is_shared=is_shared)
        sides = run.survey([source, target], [source_fields, target_fields])
        _check_counts(*sides)
        encoders = run.with_trained(encoders, settings, sides)
        if special_tokens is None and not all(encoder is None or encoder.tail for encoder in encoders):
            raise ConfigError(
                "Translation needs tokenizers with an EOS token. Train one, give another, or choose special_tokens."
            )
        most = max_tokens or (_CLEAN_TOKENS if clean else None)
        adds_tokens = special_tokens not in (None, "none") or bool(src_lang or tgt_lang or src_prefix)
        maker = ChunkMaker(encoders, most, max_ratio, keep_all, adds_tokens)
        return run.write(dict(zip(("src", "tgt"), sides, strict=True)), maker, id_field is not None, layout)


def pack_text(
    files: Paths | Iterable[Any],
    out: PathLike,
    *,
    tokenizer: Any = None,
    train_vocab_size: int | None = None,
    special_tokens: str | None = None,
    field: str | int | None = None,
    id_field: str | int | None = None,
    documents: str = "line",
    clean: bool = False,
    max_tokens: int | None = None,
    shard_tokens: int = _SHARD_TOKENS,
    nemo_layout: bool = False,
    chunk_size: int = 8192,
    num_shards: int = 1,
    tokens_in_batch: int | None = None,
    num_batches_per_tarfile: int = 1000,
    append: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    part: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> PackedText:
    """Tokenize texts or conversations once, and store them in tars for `TokenDataset`.

    Documents keep their order, and empty ones are left out and counted. All input is checked before any tar is written.
    After a kill the same call carries on, and any workers or parts give the same bytes.

    Args:
        files: Paths or patterns of plain text, TSV, JSON Lines or Parquet, local or remote. It may also be any iterable
            or dataset. An entry is a text, a list of chat messages, or a list of token IDs, which is stored as it is. A
            list of strings may be taken for paths, so give texts as `{"text": ...}`.
        out: The folder to write, local or in an object store.
        tokenizer: A SentencePiece `.model` file, a tokenizer of transformers, or any object with `text_to_ids`. With
            the `hf` extra it may be a model's name, a folder, a `tokenizer.json` or a `vocab.txt`. Token IDs need none.
        train_vocab_size: In place of `tokenizer`, train a SentencePiece BPE model of this size on up to two million
            lines. It is saved as `tokenizer.model` in the output.
        special_tokens: What goes around each text: `"own"` for what the tokenizer adds, `"eos"` or `"none"`. By default
            it is the tokenizer's own tokens if it ends a text with any, and otherwise BOS and EOS, as far as it has
            them.
        field: A JSON key or Parquet column (dotted if nested), a TSV column counted from 0, or a name in a TSV header.
            By default it is the first there is of `text`, `messages`, `conversations` and `input_ids`. Without a
            tokenizer, `input_ids` and `tokens` come first. In TSV it is column 0.
        id_field: The key or column of an ID to store with each document, which a Loader's plan then shows.
        documents: What a document of plain text is: a `"line"`, a `"paragraph"` between blank lines, or a whole
            `"file"`.
        clean: Leave out documents of over 512 tokens.
        max_tokens: Leave out documents of over so many tokens.
        shard_tokens: About how many tokens go into each tar.
        nemo_layout: Write NeMo 1's form: chunks for `TarredL2RLanguageModelingDataset`, or with `tokens_in_batch`,
            batches for `TarredSentenceDataset`. It needs a local folder, starts again after a kill, holds no
            conversations, and cannot go with `id_field`, `append`, `ray` or `part`.
        chunk_size: In NeMo's layout, the tokens of each chunk.
        num_shards: In NeMo's layout, the number of tars that the chunks go into.
        tokens_in_batch: In NeMo's layout, write batches of so many tokens and not chunks.
        num_batches_per_tarfile: In NeMo's layout, the batches of each tar.
        append: Add tars to the pack in `out`. The tokenizer, its chat template and its settings must be the pack's.
        workers: The number of processes that check the input, and of SentencePiece's threads. Hugging Face's tokenizers
            choose their own.
        ray: The address of a Ray cluster to run on, with the `ray` extra. Its nodes must all have this package, and see
            the input and the output.
        part: `"I/N"`, for job arrays: write every Nth tar. Parts may count from 0 or from 1, and the last to end writes
            the metadata.
        storage_options: The settings for servers, as for `td.TarredDataset`.
        progress: Whether to show progress bars.

    Returns:
        What was packed. `shards`, `metadata` and `tokenizers` are the first arguments of NeMo's classes. `samples`
            counts the kept entries of this source, and `filtered` the others by reason. `finished` is False while parts
            are missing.

    Example:
        ```python
        td.pack_text("corpus/*.jsonl.zst", "data/lm", tokenizer="openai-community/gpt2", id_field="id")
        dataset = td.TokenDataset("data/lm", 1024, packing="documents")
        ```
    """
    unit = arguments.one_of("documents", documents, ("line", "paragraph", "file"))
    adds_tokens = special_tokens not in (None, "none")
    folder = Folder(out, Storage(storage_options=storage_options))
    layout = None
    if nemo_layout:
        _refuse("nemo_layout", id_field=id_field is not None, append=append, ray=ray, part=part)
        if tokens_in_batch:
            layout = nemo_layouts.NemoLayout.of_batches(folder, ("src",), tokens_in_batch, num_batches_per_tarfile)
        else:
            layout = nemo_layouts.NemoLayout.of_chunks(folder, chunk_size, num_shards)
            special_tokens = special_tokens or "none"
    with _TextRun(folder, "text", append, shard_tokens, Executor(workers, progress, ray), part) as run:
        run.choose(tokenizer, train_vocab_size, special_tokens)
        settings = [{"stands_alone": nemo_layout}]
        encoders = run.encoders([tokenizer], settings)
        keys = _TEXT_KEYS if run.has_tokenizer else _ID_KEYS
        fields = Fields(field, id_field, keys, 0, run.has_tokenizer, unit, reads_marks=True)
        sides = run.survey([run.source(files)], [fields])
        most = max_tokens or (_CLEAN_TOKENS if clean else None)
        maker = ChunkMaker(run.with_trained(encoders, settings, sides), most, None, False, adds_tokens)
        return run.write({"text": sides[0]}, maker, id_field is not None, layout)


@dataclass
class _TextSource:
    """Files, or else Python objects."""

    files: list[File]
    objects: Any = None


class _TextRun(contextlib.ExitStack):
    """The steps of both commands, in their order."""

    def __init__(
        self, folder: Folder, kind: str, append: bool, shard_tokens: int, pool: Executor, part: str | None
    ) -> None:
        super().__init__()
        self._folder, self._pool, self._share = folder, pool, arguments.share(part)
        self._shard_tokens = arguments.whole("shard_tokens", shard_tokens, 1)
        self._threads = (os.cpu_count() or 1) if pool.count is None else arguments.whole("workers", pool.count, 1)
        self._base = TextBase.read(folder, kind) if append else None
        self._inputs: list[object] = []  # With the settings, they tell one command from another.
        self._files: dict[str, bytes] = {}
        self.callback(close_slices)

    def choose(self, tokenizer: Any, vocab_size: int | None, special_tokens: str | None) -> None:
        if tokenizer is not None and vocab_size is not None:
            raise ValueError(NO_TOKENIZER)
        if self._base:
            _refuse("append", train_vocab_size=vocab_size)
        if special_tokens is not None:
            arguments.one_of("special_tokens", special_tokens, SPECIAL_TOKENS)
        self._vocab_size, self._special_tokens = vocab_size, special_tokens
        self.has_tokenizer = tokenizer is not None or vocab_size is not None

    def encoders(self, tokenizers: Sequence[Any], settings: Sequence[Mapping[str, Any]]) -> list[Encoder | None]:
        """Before the input is read, so that a wrong name does not wait for that."""
        pairs = zip(tokenizers, settings, strict=True)
        return [None if tokenizer is None else self._encoder(tokenizer, own) for tokenizer, own in pairs]

    def source(self, given: Any) -> _TextSource:
        is_paths, given = told_apart(given)
        return _TextSource(self._folder.storage.find(given, TEXTS)) if is_paths else _TextSource([], given)

    def survey(self, sources: Sequence[_TextSource], sides: Sequence[Fields]) -> list[SurveyedSide]:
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
                model = train(texts, self._vocab_size, self._threads)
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

    def _slices(self, source: _TextSource, sides: Sequence[Fields]) -> list[list[TextSlice]]:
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


def _refuse(option: str, **others: object) -> None:
    if given := [name for name, value in others.items() if value]:
        raise ValueError(f"{option} cannot go with {' or '.join(given)}. Leave one out.")


def _same_files(*sources: _TextSource) -> bool:
    first, second = ([os.path.realpath(file.address) for file in source.files] for source in sources)
    return bool(first) and first == second


def _check_counts(source: SurveyedSide, target: SurveyedSide) -> None:
    """The numbers of lines must agree file by file if both sides have as many files, and else in total."""
    counts = [source.files(), target.files()]
    if len(counts[0]) != len(counts[1]):
        counts = [[(f"The source, in {len(counts[0])} file(s),", len(source))], [("the target", len(target))]]
    for (source_name, lines), (target_name, others) in zip(*counts, strict=True):
        if lines != others:
            raise ManifestError(
                f"{source_name} has {lines} lines, but {target_name} has {others}. Line n of one must translate line n "
                "of the other; align them."
            )
