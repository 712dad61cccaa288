"""`tarred bench`."""

import json
import textwrap
from typing import TYPE_CHECKING, Any

import click

from tarred_datasets.cli.datasets import dataset_or_config, names_config, open_config
from tarred_datasets.cli.terminal import dataset_options, json_option, line, logged_once, table

if TYPE_CHECKING:
    from tarred_datasets.tools.bench.findings import Findings

_MOST_WORKERS = 512
_LEAST_SHOWN = 0.005
_BAR, _WIDTH = 40, 100


def _counts(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[int]:
    counts = [count.strip() for text in given for count in text.split(",")]
    if not all(count.isdecimal() and int(count) <= _MOST_WORKERS for count in counts):
        raise click.BadParameter(f"give counts from 0 to {_MOST_WORKERS}, such as 0,2,4.")
    return sorted(set(map(int, counts)))


@click.command()
@dataset_or_config
@click.option(
    "--workers",
    multiple=True,
    callback=_counts,
    metavar="N,N,...",
    help="The counts to try.  [default: 0, 1, 2, 4 and so on, up to the cores]",
)
@click.option("--seconds", type=float, default=3, show_default=True, help="For each measurement.")
@click.option("--step-seconds", type=float, help="Rest so long after each batch, as a training step would.")
@click.option("--batch-size", type=click.IntRange(1), help="[default: 32, without another cap]")
@click.option("--batch-duration", type=click.FloatRange(0, min_open=True))
@click.option("--batch-tokens", type=click.IntRange(1))
@click.option("--sample-rate", type=click.IntRange(1), help="[default: that of the first clips]")
@dataset_options
@json_option
def bench(
    dataset: str,
    overrides: tuple[str, ...],
    section: str,
    workers: list[int],
    seconds: float,
    step_seconds: float | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure how fast DATASET loads, where the time goes, and what to change.

    DATASET is a folder of speech or text, a pattern of tars, a manifest, or a config (.yaml or .nemo) followed by any
    overrides. With a config, its augmentor, tokenizer and batches are measured too.

    \b
    Examples:
      tarred bench data/train
      tarred bench data/train --workers 0,4,8 --batch-duration 600 --step-seconds 0.25
      tarred bench conformer.yaml model.train_ds.batch_duration=600
    """
    from tarred_datasets import arguments
    from tarred_datasets.packing.executor import usable_cores
    from tarred_datasets.tools.bench.advice import advise
    from tarred_datasets.tools.bench.measure import default_workers, measure
    from tarred_datasets.tools.bench.plain import plain_loader

    arguments.positive("--seconds", seconds)
    step = arguments.positive("--step-seconds", step_seconds) if step_seconds else 0.0
    if names_config(dataset, section, overrides, options):
        loaders, _ = open_config(dataset, section, overrides, world_size=1)
    else:
        loaders = {"": plain_loader(dataset, **options)}

    reports = {}
    for name, loader in loaders.items():
        counts = workers or default_workers(usable_cores(), loader.num_workers)
        line(f"Measuring for at least {seconds * (len(counts) + 1):g} s ...", err=True)
        with logged_once():
            found = measure(loader, counts, seconds, step)
        reports[name] = found.to_json() | {"advice": advise(found)}
        if not as_json:
            if name:
                line(f"\n{name}")
            _print(found, reports[name]["advice"])
    if as_json:
        click.echo(json.dumps(reports.get("") or {"loaders": reports}, indent=2))


def _print(found: "Findings", advice: list[str]) -> None:
    rate = f" at {found.sample_rate:,} Hz" if found.sample_rate else ""
    caps = " and ".join(f"{name}={cap:g}" for name, cap in found.caps.items()) or "sizes by bucket"
    line(
        f"{found.dataset}{rate}: {found.samples:,} samples in {found.steps:,} batch(es) of {caps}, "
        f"{found.padding:.0%} padding\n"
    )
    _print_trials(found)
    if found.skipped:
        line(f"\nSkipped {found.skipped:,} file(s) that could not be read; `tarred verify` lists all. The first:")
        line(f"  {found.first_error}")
    line(f"\nWhere the time goes, without workers (cache: {_cache(found.breakdown.cold)})")
    for stage, share in found.breakdown.stages.items():
        if share >= _LEAST_SHOWN:
            line(f"  {stage:20}{share:5.0%} {'#' * round(_BAR * share)}".rstrip())
    if found.formats:
        line(f"\nDecoders (kernel: {found.kernel or 'none'})")
    for own, share in found.formats.items():
        line(f"  {share:4.0%} {own.decoder}, {own.rate:,} Hz, {own.channels} channel{'s' * (own.channels > 1)}")
    if advice:
        line("\nWhat to change")
    for text in advice:
        line(textwrap.fill(text, _WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False))


def _print_trials(found: "Findings") -> None:
    from tarred_datasets.tools.bench.findings import COLD

    rows = [
        {
            "workers": str(trial.workers),
            f"{found.unit}/s": _figure(trial.per_second),
            "samples/s": _figure(trial.samples_per_second),
            "batches/s": _figure(trial.batches_per_second),
            "first batch": f"{trial.first_batch_seconds:.2f} s",
            **({"waited": f"{trial.waited:.0%}"} if found.step_seconds else {}),  # Without steps there is only waiting.
            "cache": _cache(trial.cold),
        }
        for trial in found.trials
    ]
    table([list(rows[0]), *(list(row.values()) for row in rows)])
    if first := found.first_read:
        line("\nThe data ran out, so every figure is from data that had been read before.")
        if (first.cold or 0) >= COLD:
            rate = f"{_figure(first.per_second)} {found.unit}/s"
            line(f"Its first read, without workers, gave {rate} (cache: {_cache(first.cold)}).")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cache(cold: float | None) -> str:
    from tarred_datasets.tools.bench.findings import COLD

    if cold is None:
        return "unknown"
    if cold < COLD:
        return "warm"
    return "cold" if cold > 1 - COLD else f"{cold:.0%} cold"
