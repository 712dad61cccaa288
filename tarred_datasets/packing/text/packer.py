"""`pack_text` and `pack_translation`: text from any source to token shards."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.text import nemo_layouts
from tarred_datasets.packing.text.chunks import ChunkMaker
from tarred_datasets.packing.text.entries import Fields
from tarred_datasets.packing.text.steps import PackedText, TextRun, TextSource, refuse_together
from tarred_datasets.packing.text.survey import SurveyedSide
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import PathLike, Paths
from tarred_datasets.storage.writing import Folder

_CLEAN_TOKENS = 512
_SHARD_TOKENS = 1 << 24
_TEXT_KEYS, _ID_KEYS = ("text", "messages", "conversations", "input_ids"), ("input_ids", "tokens", "text")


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
        refuse_together("keep_all", clean=clean, max_tokens=max_tokens, max_ratio=max_ratio, nemo_layout=nemo_layout)
    folder = Folder(out, Storage(storage_options=storage_options))
    layout = None
    if nemo_layout:
        refuse_together("nemo_layout", id_field=id_field is not None, append=append, ray=ray, part=part)
        layout = nemo_layouts.NemoLayout.of_batches(folder, ("src", "tgt"), tokens_in_batch, num_batches_per_tarfile)
    with TextRun(folder, "translation", append, shard_tokens, Executor(workers, progress, ray), part) as run:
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
            them. For NeMo's chunks, the default is `"none"`.
        field: A JSON key or Parquet column (dotted if nested), a TSV column counted from 0, or a name in a TSV header.
            By default it is the first that is not null of `text`, `messages`, `conversations` and `input_ids`. Without
            a tokenizer, `input_ids` and `tokens` come first. In TSV it is column 0.
        id_field: The key or column of an ID to store with each document, which a Loader's plan then shows.
        documents: What a document of plain text is: a `"line"`, a `"paragraph"` between blank lines, or a whole
            `"file"`.
        clean: Leave out documents of over 512 tokens.
        max_tokens: Leave out documents of over so many tokens.
        shard_tokens: About how many tokens go into each tar.
        nemo_layout: Write NeMo 1's form: chunks for `TarredL2RLanguageModelingDataset`, or with `tokens_in_batch`,
            batches for `TarredSentenceDataset`. It needs a local folder, starts again after a kill, holds no
            conversations, and cannot go with `id_field`, `append`, `ray` or `part`.
        chunk_size: In NeMo's layout, the documents of each chunk.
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
        refuse_together("nemo_layout", id_field=id_field is not None, append=append, ray=ray, part=part)
        if tokens_in_batch:
            layout = nemo_layouts.NemoLayout.of_batches(folder, ("src",), tokens_in_batch, num_batches_per_tarfile)
        else:
            layout = nemo_layouts.NemoLayout.of_chunks(folder, chunk_size, num_shards)
            special_tokens = special_tokens or "none"
    with TextRun(folder, "text", append, shard_tokens, Executor(workers, progress, ray), part) as run:
        run.choose(tokenizer, train_vocab_size, special_tokens)
        settings = [{"stands_alone": nemo_layout}]
        encoders = run.encoders([tokenizer], settings)
        keys = _TEXT_KEYS if run.has_tokenizer else _ID_KEYS
        fields = Fields(field, id_field, keys, 0, run.has_tokenizer, unit, reads_marks=True)
        sides = run.survey([run.source(files)], [fields])
        most = max_tokens or (_CLEAN_TOKENS if clean else None)
        maker = ChunkMaker(run.with_trained(encoders, settings, sides), most, None, False, adds_tokens)
        return run.write({"text": sides[0]}, maker, id_field is not None, layout)


def _same_files(*sources: TextSource) -> bool:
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
