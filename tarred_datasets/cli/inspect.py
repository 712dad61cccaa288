"""`tarred inspect`."""

import json
from pathlib import Path
from typing import Any

import click

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.cli.datasets import find_dataset
from tarred_datasets.cli.terminal import dataset_options, json_option, line, report_filtered, size

_BAR = 40
_MOST_NAMED = {"characters": 200}


@click.command()
@click.argument("dataset")
@click.option("--html", metavar="FILE", help="Also write one self-contained page, with plots and clips to play.")
@click.option("--clips", type=click.IntRange(0), default=8, show_default=True, help="How many the page has.")
@json_option
@dataset_options
def inspect(dataset: str, html: str | None, clips: int, as_json: bool, **options: Any) -> None:
    """Describe DATASET, of speech, text or any samples, and suggest settings for its Loader.

    \b
    Examples:
      tarred inspect data/train
      tarred inspect data/train --html train.html
    """
    from tarred_datasets.storage.urls import shown
    from tarred_datasets.storage.writing import whole_file
    from tarred_datasets.tools.page import page
    from tarred_datasets.tools.survey import survey

    if html and Path(html).exists() and Path(html).suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"{html!r} exists, and is not a page.")
    with survey(find_dataset(dataset, **options)) as found:
        if as_json:
            click.echo(json.dumps(found.to_json(), indent=2))
        else:
            _print(found.to_json(), list(found.tallies))
        if html:
            with whole_file(Path(html)) as file:
                file.write(page(found, shown(dataset), clips).encode(errors="replace"))
            line(f"Wrote {html}", err=as_json)


def _print(facts: dict[str, Any], tallies: list[str]) -> None:
    from tarred_datasets.tools.page import visible

    unit = facts["unit"]
    total = f"{facts['hours']:,.2f} hours" if "hours" in facts else f"{facts[unit]:,} {unit}"
    stored = f" ({size(facts['bytes_on_disk'])})" if facts["bytes_on_disk"] else ""
    line(f"{facts['kind'].capitalize()}: {facts['samples']:,} samples, {total}, in {facts['shards']:,} shards{stored}")
    report_filtered(facts["filtered"])
    for note in facts["notes"]:
        line(f"Note: {note}")
    line(f"\n{'':22}" + "".join(f"{name:>12}" for name in facts["lengths"]))
    spreads = {f"{unit} per sample": facts["lengths"], "samples per shard": facts["per_shard"]["samples"]}
    for name, spread in (spreads | {f"{unit} per shard": facts["per_shard"]["length"]}).items():
        line(
            f"{name:22}"
            + "".join(f"{value:12,.{2 if value < 1000 and value % 1 else 0}f}" for value in spread.values())
        )
    line(f"\n{unit:>19}")
    most = max(own["count"] for own in facts["histogram"])
    for own in facts["histogram"]:
        span = f"{own['from']:,.10g} to {own['to']:,.10g}"
        bar = "#" * ceil_div(_BAR * own["count"], most)
        line(f"{span:>19} {own['count']:10,} {bar}".rstrip())
    for name in tallies:
        named = list(facts[name].items())[: _MOST_NAMED.get(name, 20)]
        listed = "  ".join(f"{visible(own)[:40]} {count:,}" for own, count in named)
        if len(named) < len(facts[name]):
            listed += "  ..."
        line(f"\n{name.capitalize()} ({len(facts[name]):,}): {listed}")
    line("\nSuggested settings")
    for own in facts["suggestions"]:
        line(f"  {own['setting'] + '=' + str(own['value']):24} {own['why']}")
