"""`tarred verify`."""

import contextlib
import json
import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tarred_datasets.cli.datasets import find_dataset
from tarred_datasets.cli.terminal import Misuse, dataset_options, json_option, line, workers_option
from tarred_datasets.errors import TarredError
from tarred_datasets.storage.urls import split_query

if TYPE_CHECKING:
    from tarred_datasets.storage.access import Storage


@click.command()
@click.argument("dataset")
@click.argument("manifests", nargs=-1, metavar="[MANIFEST]...")
@click.option("--quick", is_flag=True, help="Check audio by its headers alone, which show a cut WAV.")
@click.option("--labels", help="The characters that texts may have: as they are, as a JSON list, or a file of either.")
@click.option(
    "--tolerance", type=click.FloatRange(0), default=0.1, show_default=True, help="For durations, in seconds."
)
@click.option("--by-content", is_flag=True, help="Also find the same audio under different names.")
@click.option("--write-good", metavar="FILE", help="Write a manifest of the lines that are fine.")
@json_option
@workers_option
@dataset_options
def verify(
    dataset: str,
    manifests: tuple[str, ...],
    labels: str | None,
    write_good: str | None,
    as_json: bool,
    workers: int | None,
    manifest: str | None,
    storage_options: Any,
    **options: Any,
) -> None:
    """List all that is wrong with DATASET: a folder, Lhotse's cuts, Parquet, or tars and their MANIFEST.

    Exits with 0 if it is clean, 1 on findings, and 2 if it could not be checked.

    \b
    Examples:
      tarred verify data/train --labels " abcdefghijklmnopqrstuvwxyz'"
      tarred verify 'data/audio_{0..511}.tar' data/all.json --quick --write-good good.json
    """
    from tarred_datasets.packing.executor import Executor
    from tarred_datasets.packing.scratch import Scratch
    from tarred_datasets.tools.in_place import InPlace
    from tarred_datasets.tools.verify import verify
    from tarred_datasets.tools.verify_in_place import verify_in_place

    with _as_misuse(), Scratch.opened() as scratch:
        located = find_dataset(dataset, [*manifests, *filter(None, [manifest])] or None, storage_options)
        if isinstance(located, InPlace) and write_good:
            raise Misuse("--write-good writes NeMo's manifests, not Lhotse's cuts or Parquet. Use on_error=\"skip\".")
        if not isinstance(located, InPlace) and located.manifests is None and (write_good or labels):
            raise Misuse("--labels and --write-good need a manifest, and none was found. Name it.")
        if write_good and os.path.exists(write_good):
            raise Misuse(f"{write_good!r} exists already. Remove it, or choose another name.")
        allowed = _labels(labels, located.storage)
        options |= {"labels": allowed, "workers": Executor(workers), "scratch": scratch}
        verdict = verify_in_place(located, **options) if isinstance(located, InPlace) else verify(located, **options)
        totals = verdict.totals() | ({"good_lines": _write(verdict.good_lines(), write_good)} if write_good else {})
        (_print_json if as_json else _print)(totals, verdict.described())
    click.get_current_context().exit(1 if totals["counts"] else 0)


@contextlib.contextmanager
def _as_misuse() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As after `| head`, which click ends quietly.
        raise
    except (TarredError, OSError) as error:
        raise Misuse(error) from None


def _write(records: Iterator[dict[str, Any]], path: str) -> int:
    from tarred_datasets.packing.output import json_lines
    from tarred_datasets.storage.writing import whole_file

    count = 0
    with whole_file(Path(path)) as file:
        for record in records:
            file.write(json_lines([record]))
            count += 1
    return count


def _labels(given: str | None, storage: "Storage") -> set[str] | None:
    from tarred_datasets.formats.text_files import read_text
    from tarred_datasets.storage.patterns import with_compressed

    if given is None:
        return None
    is_file = os.path.isfile(given) or split_query(given)[0].endswith(with_compressed(".txt", ".json"))
    text = read_text(given, storage) if is_file else given
    try:
        return set(map(str, json.loads(text))) if re.match(r'\s*\[\s*"', text) else _spelled(text)
    except ValueError as error:
        raise Misuse(f"--labels starts as a JSON list, but is not one: {error}.") from None


def _spelled(text: str) -> set[str]:
    return set(text.splitlines()) - {""} if len(text.splitlines()) > 1 else set(text.rstrip("\r\n"))


def _print_json(report: dict[str, Any], findings: Iterator[dict[str, Any]]) -> None:
    """One object, whose findings are never all in memory."""
    click.echo(json.dumps(report, indent=2).removesuffix("\n}") + ',\n  "findings": [', nl=False)
    for at, finding in enumerate(findings):
        click.echo(("," if at else "") + "\n" + textwrap.indent(json.dumps(finding, indent=2), "    "), nl=False)
    click.echo("\n  ]\n}" if report["counts"] else "]\n}")


def _print(report: dict[str, Any], findings: Iterator[dict[str, Any]]) -> None:
    for finding in findings:
        line(f"{finding['kind']}: {finding['message']}")
    lines = "no manifest" if report["lines"] is None else f"{report['lines']:,} lines"
    line(
        f"Checked {report['shards']:,} shards ({report['shards_with_checksums']:,} with checksums), "
        f"{report['members']:,} members and {lines}."
    )
    for note in report["notes"]:
        line(f"Note: {note}")
    counts = ", ".join(f"{count:,} {kind}" for kind, count in report["counts"].items())
    line(f"Found: {counts}." if counts else "Nothing is wrong.")
    if "good_lines" in report:
        line(f"Wrote {report['good_lines']:,} good lines.")
