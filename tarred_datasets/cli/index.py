"""`tarred index`."""

from typing import Any

import click

from tarred_datasets import arguments
from tarred_datasets.cli.datasets import find_dataset
from tarred_datasets.cli.terminal import dataset_options, line, workers_option


@click.command()
@click.argument("dataset")
@click.option("--cache-dir", help="Write here, not beside the tars. Give datasets the same cache_dir.")
@click.option("--checksums", is_flag=True, help="Beside the tars, also take checksums for verify. Reads all the data.")
@click.option("--ray", metavar="ADDRESS", help="Scan the tars on a Ray cluster, whose nodes all see them.")
@click.option("--part", metavar="I/N", help="Index only this job's tars. Part 0 or N also makes the catalog.")
@workers_option
@dataset_options
def index(
    dataset: str, checksums: bool, ray: str | None, part: str | None, workers: int | None, **options: Any
) -> None:
    """Build the indexes and catalog of DATASET now, so that no training run has to scan it.

    \b
    Examples:
      tarred index data/train --checksums
      tarred index '/readonly/train/audio_{0..4095}.tar' --cache-dir /shared/cache
      tarred index s3://bucket/train --part 3/8
    """
    from tarred_datasets.packing.executor import Executor
    from tarred_datasets.tools.indexing import build_indexes

    if checksums and options["cache_dir"]:
        raise click.UsageError("Checksums are stored only beside the tars. Leave out --cache-dir.")
    share = arguments.share(part)
    located = find_dataset(dataset, **options)
    members = build_indexes(located, not options["cache_dir"], checksums, Executor(workers, ray=ray), share)
    where = options["cache_dir"] or "tarred_index, beside them"
    line(f"Indexed {sum(members):,} members of {len(members):,} shards in {where}.")
