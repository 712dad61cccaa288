"""`tarred unpack`."""

from typing import Any

import click

from tarred_datasets.cli.datasets import find_dataset
from tarred_datasets.cli.terminal import dataset_options, line, report_filtered


@click.command()
@click.argument("dataset")
@click.argument("out")
@dataset_options
def unpack(dataset: str, out: str, **options: Any) -> None:
    """Write the clips of DATASET as loose files in the new folder OUT, with a manifest.

    \b
    Examples:
      tarred unpack data/train loose
      tarred unpack 'data/audio_{0..3}.tar' loose --manifest data/all.json
    """
    from tarred_datasets.tools.unpack import MANIFEST, unpack

    count, filtered = unpack(find_dataset(dataset, **options), out)
    line(f"Unpacked {count:,} clips. Manifest: {out.removesuffix('/')}/{MANIFEST}")
    report_filtered(filtered)
