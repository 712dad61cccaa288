"""A progress bar on standard error, shown only on a terminal."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextlib.contextmanager
def progress_bar(title: str, total: int | None, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that moves the bar on."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not (show and console.is_terminal)) as bar:
        yield partial(bar.advance, bar.add_task(title, total=total))
