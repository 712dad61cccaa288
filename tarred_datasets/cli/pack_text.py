"""`tarred pack-translation` and `tarred pack-text`."""

from collections.abc import Callable
from typing import Any

import click

from tarred_datasets.cli.terminal import line, storage_option

_COUNT = click.IntRange(1)
_FIELD = "A JSON key or Parquet column (dotted if nested), a TSV column counted from 0, or a name in a TSV header."
_SHARED = [
    click.option("--tokenizer", help="A SentencePiece .model file, or a Hugging Face name, folder or tokenizer.json."),
    click.option("--train-vocab-size", type=_COUNT, help="Train a SentencePiece model instead: OUT/tokenizer.model."),
    click.option(
        "--special-tokens",
        type=click.Choice(["own", "eos", "none"]),
        help="Exactly the tokenizer's own, only EOS, or none.  [default: its own if they end a text, or BOS and EOS]",
    ),
    click.option("--id-field", help="Keep each record's ID, from this key or column."),
    click.option("--clean", is_flag=True, help="The same as --max-tokens 512."),
    click.option("--max-tokens", type=_COUNT, help="Leave out longer texts, counting BOS and EOS."),
    click.option("--shard-tokens", type=_COUNT, default=1 << 24, show_default=True, help="About so many in each tar."),
    click.option("--nemo-layout", is_flag=True, help="Write the form that NeMo 1 reads."),
    click.option("--num-batches-per-tarfile", type=_COUNT, default=1000, show_default=True, help="With --nemo-layout."),
    click.option("--append", is_flag=True, help="Add to the pack in OUT."),
    click.option(
        "--workers",
        type=_COUNT,
        help="Processes that check the input, and SentencePiece's threads.  [default: one per core, but at most 32 "
        "processes]",
    ),
    click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster, whose nodes all see the input and OUT."),
    click.option("--part", metavar="I/N", help="Write only this job's shards. The last to end writes the metadata."),
    storage_option,
]


def _shared(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_SHARED):
        command = option(command)
    return command


@click.command("pack-translation")
@click.argument("src")
@click.argument("tgt")
@click.argument("out")
@_shared
@click.option("--tgt-tokenizer", help="For the target side, if it has its own.")
@click.option("--src-field", help=_FIELD)
@click.option("--tgt-field", help="The same for TGT.")
@click.option("--src-lang", help="The source's language, as a multilingual tokenizer names it: eng_Latn for NLLB.")
@click.option("--tgt-lang", help="The same for the target.")
@click.option("--src-prefix", default="", help="Text to put before each source, such as T5's task.")
@click.option("--keep-all", is_flag=True, help="Keep every pair in order, even an empty one, as for an evaluation set.")
@click.option("--max-ratio", type=click.FloatRange(1), help="Leave out pairs with one side so many times the other.")
@click.option("--tokens-in-batch", type=_COUNT, default=16000, show_default=True, help="With --nemo-layout.")
def pack_translation(**options: Any) -> None:
    """Pack the parallel texts SRC and TGT into OUT, a folder or an object store's URL.

    After a kill or a full disk, the same command carries on.

    \b
    Examples:
      tarred pack-translation train.en.gz train.fr.gz data/en-fr --train-vocab-size 32000 --clean
      tarred pack-translation pairs.tsv pairs.tsv data/en-fr --tokenizer bpe.model
    """
    from tarred_datasets.packing.text.packer import pack_translation

    _report(pack_translation(**options), "pairs", options)


@click.command("pack-text")
@click.argument("files", nargs=-1, required=True)
@click.argument("out")
@_shared
@click.option("--field", help=_FIELD)
@click.option("--documents", type=click.Choice(["line", "paragraph", "file"]), default="line", show_default=True)
@click.option(
    "--chunk-size", type=_COUNT, default=8192, show_default=True, help="With --nemo-layout: lines in a chunk."
)
@click.option("--num-shards", type=_COUNT, default=1, show_default=True, help="With --nemo-layout: tars of chunks.")
@click.option("--tokens-in-batch", type=_COUNT, help="With --nemo-layout: write sentence batches, not chunks.")
def pack_text(**options: Any) -> None:
    """Pack the texts, conversations or token IDs of FILES into OUT, for language models.

    FILES are plain text, TSV, JSON Lines or Parquet. OUT is a folder or an object store's URL. After a kill or a full
    disk, the same command carries on.

    \b
    Examples:
      tarred pack-text 'corpus/*.jsonl.gz' data/lm --tokenizer openai-community/gpt2
      tarred pack-text books.tar data/lm --documents file --train-vocab-size 8000
      tarred pack-text 'web/*.parquet' s3://bucket/web --tokenizer bpe.model --id-field id --part 3/8
    """
    from tarred_datasets.packing.text.packer import pack_text

    _report(pack_text(**options), "documents", options)


def _report(packed: Any, unit: str, options: dict[str, Any]) -> None:
    if not packed.finished:
        line(f"Part {options['part']} of {packed.samples:,} {unit} is done. The last part to end writes the metadata.")
        return
    line(
        f"Packed {packed.samples:,} {unit} into {len(packed.shards):,} shards{' in all' if options['append'] else ''}."
    )
    for reason, count in packed.filtered.items():
        line(f"Left out as {reason}: {count:,}")
    line(f"Metadata: {packed.metadata}")
