"""How commands talk: errors without tracebacks, and users' text that cannot steer the terminal."""

import warnings
from typing import Any

import click

from tarred_datasets.errors import TarredError


def plain(text: object) -> str:
    """`text` with its control characters, other than line ends, spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in str(text))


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
