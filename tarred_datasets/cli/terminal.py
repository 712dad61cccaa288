"""How commands talk: errors without tracebacks, and users' text that cannot steer the terminal."""

import contextlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import click

from tarred_datasets.errors import TarredError
from tarred_datasets.storage.urls import shown


def plain(text: object) -> str:
    """`text` without the secrets of its URLs, and with its control characters, other than line ends, spelled out."""
    safe = shown(f" {text}")[1:]
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in safe)


def line(text: object, err: bool = False) -> None:
    click.echo(plain(text), err=err)


def table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


@contextlib.contextmanager
def logged_once() -> Iterator[None]:
    """Show each of the package's logged warnings as plain text, and not again in every epoch."""
    logger, seen = logging.getLogger("tarred_datasets"), set[str]()

    def show(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and (message := record.getMessage()) not in seen:
            seen.add(message)
            line(f"Warning: {message}", err=True)
        return False

    logger.addFilter(show)
    try:
        yield
    finally:
        logger.removeFilter(show)


def report_filtered(filtered: Mapping[str, int]) -> None:
    for reason, count in filtered.items():
        line(f"Left out by {reason}: {count:,}")


def size(count: float) -> str:
    """A number of bytes, for people."""
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.{1 if power else 0}f} {' kMGT'[power].strip()}B"


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:  # Not click's message, which would repeat the text and its secrets.
        raise click.BadParameter(f"it must be JSON ({error})") from None


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
storage_option = click.option(
    "--storage-options", type=_json, metavar="JSON", help="For remote files: fsspec's options, timeout and retries."
)
workers_option = click.option("--workers", type=click.IntRange(1), help="Processes.  [default: one per core, up to 32]")


def dataset_options(command: Callable[..., None]) -> Callable[..., None]:
    manifest = click.option("--manifest", help="The manifest(s) of the tars, if not the one beside them.")
    return manifest(storage_option(command))


class Misuse(click.ClickException):
    exit_code = 2

    def __init__(self, message: object) -> None:
        super().__init__(plain(message))


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: line(f"Warning: {message}", err=True)
            try:
                return super().invoke(ctx)
            except (TarredError, OSError) as error:
                if isinstance(error, BrokenPipeError):
                    raise
                raise click.ClickException(plain(error)) from None
            except ValueError as error:
                raise Misuse(error) from None
            except click.UsageError as error:
                command = (error.ctx or ctx).command_path
                raise Misuse(f"{error.format_message()} See `{command} --help`.") from None
            except KeyboardInterrupt:
                line("Interrupted.", err=True)
                ctx.exit(130)
