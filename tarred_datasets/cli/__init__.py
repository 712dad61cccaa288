"""The `tarred` command. Each command imports what it needs only when it runs, so `--help` is quick."""

import click

from tarred_datasets import __version__
from tarred_datasets.cli.cache import cache
from tarred_datasets.cli.download import download
from tarred_datasets.cli.pack import pack
from tarred_datasets.cli.pack_text import pack_text, pack_translation
from tarred_datasets.cli.plan import plan
from tarred_datasets.cli.terminal import Commands


@click.group(
    cls=Commands,
    commands=[cache, download, pack, pack_text, pack_translation, plan],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__)
def main() -> None:
    """Make and examine tar-sharded datasets."""
