"""`tarred download`."""

from typing import Any

import click

from tarred_datasets.cli.terminal import plain, storage_option


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("out")
@click.option("--checksums", help="A file or URL, as sha256sum or md5sum writes it.")
@click.option("--workers", type=click.IntRange(1), default=8, show_default=True, help="Downloads at once.")
@storage_option
def download(**options: Any) -> None:
    """Fetch the URLs or patterns SOURCES into the folder OUT. Run it again to fetch what is missing.

    \b
    Examples:
      tarred download 'https://example.org/set/audio_{0..511}.tar' data/set --checksums SHA256SUMS
      tarred download 's3://bucket/set/**' data/set --storage-options '{"anon": true}'
    """
    from tarred_datasets.packing.download import download

    click.echo(f"{len(download(**options)):,} files are in {plain(options['out'])}.")
