"""How commands talk: errors without tracebacks, and users' text that cannot steer the terminal."""

import json
import warnings
from typing import Any

import click

from tarred_datasets.errors import TarredError


def plain(text: object) -> str:
    """`text` with its control characters, other than line ends, spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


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


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {plain(message)}", err=True)
            try:
                return super().invoke(ctx)
            except (TarredError, OSError) as error:
                if isinstance(error, BrokenPipeError):
                    raise
                raise click.ClickException(plain(error)) from None
            except ValueError as error:
                raise click.UsageError(plain(error)) from None
            except KeyboardInterrupt:
                click.echo("Interrupted.", err=True)
                ctx.exit(130)
