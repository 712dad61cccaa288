"""`tarred plan`."""

import json
from typing import Any

import click

from tarred_datasets.cli.datasets import dataset_or_config, names_config, open_config, open_speech, open_tokens
from tarred_datasets.cli.plan_documents import print_documents
from tarred_datasets.cli.plan_sources import print_run, run_of
from tarred_datasets.cli.terminal import dataset_options, json_option, plain, report_filtered, table

_COLUMNS = ("rank", "steps", "samples", "padding", "repeats", "drops", "bytes")
_MANY_SAMPLES = 1_000_000  # To walk for all columns. Bytes cost the most, since they need each shard's index.
_MOST_WALKED = 2_000_000  # For one rank's samples, padding and repeats.
_FEW_RANKS = 4
_DATASET_OPTIONS = ("shuffle_n", "shard_strategy", "storage_options")
_SPEECH_OPTIONS = ("manifest", "min_duration", "max_duration")
_TOKEN_OPTIONS = ("length", "packing", "field", "dtype", "eos_id", "overlong", "trust_pickle")


@click.command()
@dataset_or_config
@click.option(
    "--tokenizer",
    help="For speech, a SentencePiece model for counting tokens in place of characters. For token files, any tokenizer "
    "that packing takes, to show a step's text.",
)
@click.option("--length", type=click.IntRange(1), help="Read DATASET as token files, in rows of so many tokens.")
@click.option("--packing", type=click.Choice(["concat", "documents"]), help="How rows are formed; concat by default.")
@click.option("--field", help="The key of the tokens in a pickled dict.")
@click.option("--dtype", help="The type of raw token files, such as uint16.")
@click.option("--eos-id", type=int, help="The token that ends a document where nothing else says.")
@click.option("--overlong", type=click.Choice(["cut", "drop"]), help="For documents longer than a row; cut by default.")
@click.option("--trust-pickle", is_flag=True, default=None, help="Let pickles run code.")
@click.option("--min-duration", type=float)
@click.option("--max-duration", type=float)
@click.option("--shard-strategy", type=click.Choice(["scatter", "replicate"]), default="scatter")
@click.option("--world-size", type=click.IntRange(1), default=1, show_default=True)
@click.option("--order-ranks", type=int)
@click.option("--batch-size", type=int)
@click.option("--batch-duration", type=float)
@click.option("--batch-tokens", type=int)
@click.option("--quadratic-duration", type=float)
@click.option("--bucket-duration-bins", type=json.loads, metavar="JSON")
@click.option("--bucket-batch-size", type=json.loads, metavar="JSON")
@click.option("--bucketing/--no-bucketing", default=None)
@click.option("--shuffle/--no-shuffle", default=True, show_default=True)
@click.option("--shuffle-n", type=int, default=0, help="The dataset's shuffle_n. A large one changes the order.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--drop-last", is_flag=True)
@click.option("--equal-steps/--no-equal-steps", default=True)
@click.option("--costliest-first", is_flag=True)
@click.option("--steps", type=click.IntRange(1), help="Plan a run of so many steps, without epochs.")
@click.option("--epoch", type=click.IntRange(0), default=0, show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=1, help="Count a mix's sources over so many epochs.")
@click.option("--full", is_flag=True, help="Show every rank and column, however large the data.")
@click.option("--rank", type=click.IntRange(0), help="Show only this rank.")
@click.option("--step", type=click.IntRange(0), help="Show the file IDs or documents of this step, counted from 0.")
@dataset_options
@json_option
def plan(
    dataset: str,
    overrides: tuple[str, ...],
    section: str,
    world_size: int,
    steps: int | None,
    epoch: int,
    epochs: int,
    full: bool,
    rank: int | None,
    step: int | None,
    tokenizer: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Show what a Loader would do with DATASET, without reading audio.

    DATASET is a packed folder, a pattern of tars, token files (with --length), or a config (.yaml or .nemo) followed by
    any overrides. The other options are named after the arguments of the dataset and the Loader; a config takes them as
    overrides instead. For a config that mixes sources, it also shows how much the run takes from each.

    \b
    Examples:
      tarred plan data/train --world-size 8 --batch-duration 600
      tarred plan data/train --world-size 8 --batch-duration 600 --epoch 3 --rank 5 --step 120
      tarred plan conformer.yaml --world-size 8 model.train_ds.batch_duration=600
      tarred plan mix.yaml --world-size 64 --steps 500000
      tarred plan data/lm --length 4096 --world-size 8 --batch-size 4 --rank 5 --step 120 --tokenizer tokenizer.json
    """
    from tarred_datasets.engine.loader.loader import Loader
    from tarred_datasets.engine.mix import Mix

    account: dict[str, str] = {}
    if names_config(dataset, section, overrides, options):
        loaders, account = open_config(dataset, section, overrides, world_size, steps)
        if tokenizer is not None and not all(loader.dataset.engine_traits.has_documents for loader in loaders.values()):
            raise click.UsageError(f"With a config, give tokenizer as an override, such as {section}.tokenizer=...")
    else:
        opened = _opened(dataset, tokenizer, options)
        loaders = {"": Loader(opened, rank=0, world_size=world_size, steps=steps, **options)}

    # Programs count on every rank and column of an epoch. A run by steps may be longer than anyone would wait for.
    full = full or (as_json and steps is None and "steps" not in account)
    reports = {
        name: _report(loader, world_size, epoch, rank, step, full, tokenizer) for name, loader in loaders.items()
    }
    for name, loader in loaders.items():
        if step is None and isinstance(loader.dataset, Mix):
            reports[name]["run"] = run_of(loader, epoch, epochs)
    if as_json:
        whole = reports.get("") or {"loaders": reports}
        click.echo(json.dumps(whole | ({"keys": account} if account else {}), indent=2))
        return
    if step is None:
        for key, use in account.items():
            click.echo(plain(f"{key:28} {use if len(use) < 90 else use[:87] + '...'}"))
    for name, report in reports.items():
        if name or (account and step is None):
            click.echo(f"\n{plain(name)}".rstrip())
        (_print_table if step is None else _print_step)(report)


def _opened(dataset: str, tokenizer: str | None, options: dict[str, Any]) -> Any:
    """The dataset. Its own options are taken out of `options`, which leaves the Loader's."""
    shared, speech, tokens = (
        {name: options.pop(name) for name in names} for names in (_DATASET_OPTIONS, _SPEECH_OPTIONS, _TOKEN_OPTIONS)
    )
    is_speech = tokens["length"] is None
    if misplaced := [name for name, value in (tokens if is_speech else speech).items() if value is not None]:
        remedy = "is for token files, so it needs --length" if is_speech else "is for speech, and --length for tokens"
        raise click.UsageError(f"--{misplaced[0].replace('_', '-')} {remedy}.")
    if is_speech:
        return open_speech(dataset, tokenizer=tokenizer, **speech, **shared)
    return open_tokens(dataset, **{name: value for name, value in tokens.items() if value is not None}, **shared)


def _report(
    loader: Any, world_size: int, epoch: int, rank: int | None, step: int | None, full: bool, tokenizer: str | None
) -> dict[str, Any]:
    from tarred_datasets import arguments
    from tarred_datasets.text.opening import open_tokenizer

    ranks = list(range(world_size)) if rank is None else [arguments.rank_in("--rank", rank, world_size)]
    columns: tuple[str, ...] = _COLUMNS[1:]
    samples = 0 if full or step is not None else _rough_samples(loader.plan(epoch, rank=ranks[0]))
    if is_brief := samples * len(ranks) > _MANY_SAMPLES:
        # On small data, a rank forms the batches of all ranks to find its own.
        walked = samples * (world_size if len(loader.dataset) < _MANY_SAMPLES else 1)
        ranks, columns = ranks[:_FEW_RANKS], _COLUMNS[1:-1] if walked <= _MOST_WALKED else ("steps", "drops")

    rows: list[dict[str, Any]] = []
    decoder = (
        open_tokenizer(tokenizer)
        if tokenizer and step is not None and loader.dataset.engine_traits.has_documents
        else None
    )
    for number in ranks:
        planned = loader.plan(epoch, rank=number)
        if step is None:
            rows.append({"rank": number} | {name: getattr(planned, name) for name in columns})
        else:
            rows.append({"rank": number, "step": step, "file_ids": planned.file_ids(step)})
            if loader.dataset.engine_traits.has_documents:
                rows[-1]["documents"] = planned.documents(step, decoder)

    report = {"epoch": epoch, "world_size": world_size, "filtered": loader.stats.filtered, "ranks": rows}
    return report | ({"brief": True} if is_brief else {})


def _rough_samples(planned: Any) -> float:
    """A pass's samples, going by its first few batches."""
    sizes = [len(planned.keys(step)) for step in range(min(planned.steps, 16))]
    return float(planned.steps * sum(sizes) / max(len(sizes), 1))


def _print_step(report: dict[str, Any]) -> None:
    if "documents" in report["ranks"][0]:
        print_documents(report["ranks"])
        return
    for row in report["ranks"]:
        for file_id in row["file_ids"]:
            click.echo(("" if len(report["ranks"]) == 1 else f"{row['rank']}\t") + plain(file_id).replace("\n", "\\n"))


def _print_table(report: dict[str, Any]) -> None:
    rows = report["ranks"]
    shown = ([format(value, ".1%" if name == "padding" else ",") for name, value in row.items()] for row in rows)
    table([list(rows[0]), *shown])
    if report.get("brief"):
        lacking = ", ".join(name for name in _COLUMNS if name not in rows[0])
        click.echo(
            f"To be quick on so much data, this shows {len(rows):,} of {report['world_size']:,} ranks, without "
            f"{lacking}. --full shows everything, and --rank chooses one."
        )
    report_filtered(report["filtered"])
    if "run" in report:
        print_run(report["run"])
