"""`tarred pack`."""

from typing import Any

import click

from tarred_datasets.cli.terminal import plain


@click.command()
@click.argument("manifest")
@click.argument("out")
@click.option("--num-shards", "--num_shards", type=click.IntRange(1), required=True, help="How many tars to write.")
@click.option("--min-duration", "--min_duration", type=float, help="Leave out clips shorter than this, in seconds.")
@click.option("--max-duration", "--max_duration", type=float, help="Leave out clips this long or longer.")
@click.option("--shuffle", is_flag=True, help="Shuffle the lines before they are shared out.")
@click.option("--shuffle-seed", "--shuffle_seed", type=int, default=0, show_default=True)
def pack(**options: Any) -> None:
    """Pack the clips of MANIFEST into tars in the folder OUT, in NeMo's layout.

    \b
    Examples:
      tarred pack train.json data/train --num-shards 512 --shuffle
      tarred pack train.json data/train --num-shards 64 --max-duration 20
    """
    from tarred_datasets.packing.speech import pack

    packed = pack(**options)
    click.echo(f"Packed {packed.samples:,} clips ({packed.hours:.2f} hours) into {len(packed.shards):,} shards.")
    for reason, count in packed.filtered.items():
        click.echo(f"Left out by {reason}: {count:,}")
    click.echo(f"Manifest: {plain(packed.manifest)}")
