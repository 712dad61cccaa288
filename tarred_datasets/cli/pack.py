"""`tarred pack`."""

from typing import Any

import click

from tarred_datasets.cli.terminal import dataset_options, line, report_filtered, workers_option

_CONCAT = ("--concat-manifest-paths", "--concat_manifest_paths")


class _LikeNeMos(click.Command):
    """Takes each flag with underscores too, and several values after --concat_manifest_paths."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for argument in args:
            name, equals, value = argument.partition("=")
            if argument == "-1" and spelled[-1:] in (["--workers"], ["--num-shards"]):  # NeMo's word for the default.
                spelled.pop()
                continue
            if name.startswith("--"):
                argument = name.replace("_", "-") + equals + value
            elif len(spelled) > 1 and spelled[-2] in _CONCAT and not argument.startswith("-"):
                spelled.append(_CONCAT[0])
            spelled.append(argument)
        return super().parse_args(ctx, spelled)


@click.command(cls=_LikeNeMos)
@click.argument("paths", nargs=-1, metavar="SOURCE... OUT")
@click.option("--num-shards", type=click.IntRange(1), help="How many tars to write.")
@click.option("--shard-size", help="Or the most in each: a size such as 1GB, or a count of clips.  [default: 500MB]")
@click.option("--min-duration", type=float, help="Leave out clips shorter than this, in seconds.")
@click.option(
    "--max-duration", type=float, help="Leave out longer clips, and without buckets also those of this length."
)
@click.option("--skip-bad", is_flag=True, help="Leave out and list what cannot be read. Decodes every clip first.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Rename a column.")
@click.option("--drop", multiple=True, metavar="COLUMN", help="Leave out a column.")
@click.option(
    "--keep-paths", multiple=True, metavar="COLUMN", help="Leave a column's paths as text, and pack no audio."
)
@click.option("--data-root", metavar="FOLDER", help="Where relative paths start, and what $data_root stands for.")
@click.option("--run-commands", is_flag=True, help="Run the shell commands in a Kaldi wav.scp that you trust.")
@click.option("--shuffle", is_flag=True, help="Shuffle the lines before they are shared out.")
@click.option("--shuffle-seed", type=int, help="[default: 0]")
@click.option("--sort-in-shards", is_flag=True, help="Order each shard by duration.")
@click.option("--sort-by-duration", is_flag=True, help="Order the whole dataset by duration.")
@click.option("--keep-files-together", is_flag=True, help="Keep all segments of a file in one shard.")
@click.option("--buckets-num", type=click.IntRange(1), default=1, help="Write so many datasets, by duration.")
@click.option("--dynamic-buckets-num", type=click.IntRange(0), default=30, help="Bins to note in the metadata.")
@click.option("--force-codec", help="Transcode to flac, opus, mp3, ogg, wav or another of libsndfile's formats.")
@click.option("--sample-rate", type=click.IntRange(1), help="Resample.")
@click.option("--mono", is_flag=True, help="Average the channels.")
@click.option("--slice-with-offset", is_flag=True, help="Store each line's segment as a file of its own.")
@click.option("--append", is_flag=True, help="Add to the dataset in OUT, as a new version of its manifest.")
@click.option("--no-shard-manifests", is_flag=True, help="Write no sharded_manifests folder.")
@click.option("--only-manifests", is_flag=True, help="Write no tars.")
@click.option("--write-metadata", is_flag=True, help="Only write default_metadata.yaml from the flags.")
@click.option("--dry-run", is_flag=True, help="Only say what would be written.")
@workers_option
@click.option("--ray", metavar="ADDRESS", help="Run on a Ray cluster, whose nodes all see SOURCE and OUT.")
@click.option("--part", metavar="I/N", help="Write only this job's shards. The last to end writes the manifest.")
@dataset_options
@click.option("--manifest-path", help="NeMo's name for SOURCE, or with the next flag the manifest to add to.")
@click.option("--concat-manifest-paths", multiple=True, help="NeMo's way to append: the new manifests.")
@click.option("--metadata-path", help="The metadata of the dataset to add to, if it is not beside its manifest.")
@click.option("--target-dir", help="NeMo's name for OUT.  [default with --manifest-path: ./tarred]")
def pack(
    paths: tuple[str, ...],
    manifest_path: str | None,
    concat_manifest_paths: tuple[str, ...],
    target_dir: str | None,
    append: bool,
    rename: tuple[str, ...],
    no_shard_manifests: bool,
    **options: Any,
) -> None:
    """Pack the clips of SOURCE into tars in OUT, in NeMo's layout.

    SOURCE is manifests or tables (NeMo's, Common Voice's, SpeechBrain's, fairseq's, WeNet's or Hugging Face's), a
    folder in the style of Kaldi, LibriSpeech or LJSpeech, or a dataset in tars, Shar or Parquet. OUT is a folder or an
    object store's URL. After a kill or a full disk, the same command carries on. Flags may be spelled as NeMo's are.

    \b
    Examples:
      tarred pack train.json data/train --num-shards 512 --shuffle --max-duration 20
      tarred pack cv/en/train.tsv data/cv --shard-size 1GB --force-codec flac --sample-rate 16000
      tarred pack data/train s3://bucket/train --num-shards 64 --force-codec opus --part 3/8
      tarred pack more.json data/train --append
    """
    from tarred_datasets.packing.speech.packer import pack

    sources = list(concat_manifest_paths or filter(None, [manifest_path])) + list(paths)
    if target_dir is None and paths and len(sources) > 1 - options["write_metadata"]:
        target_dir = sources.pop()
    if not (sources or options["write_metadata"]) or not (target_dir or manifest_path or options["write_metadata"]):
        raise click.UsageError("Give SOURCE and OUT.")
    if (concat_manifest_paths and not manifest_path) or not all("=" in pair for pair in rename):
        raise click.UsageError("--concat-manifest-paths needs --manifest-path, and --rename needs OLD=NEW.")
    out = target_dir or "tarred"
    packed = pack(
        sources[0] if len(sources) == 1 else sources,
        out,
        rename={old: new for old, _, new in (pair.partition("=") for pair in rename)},
        append_to=manifest_path if concat_manifest_paths else out if append else None,
        shard_manifests=not no_shard_manifests,
        **options,
    )
    if options["write_metadata"]:
        return line(f"Wrote default_metadata.yaml in {out}.")
    what = f"{packed.samples:,} clips ({packed.hours:.2f} hours)"
    where = f"{len(packed.shards):,} shards"
    if append or concat_manifest_paths:
        where += " in all"
    if not (packed.finished or options["dry_run"]):
        return line(f"Part {options['part']} of {what} is done. The last part to end writes the manifest.")
    line(f"{'Would pack' if options['dry_run'] else 'Packed'} {what} into {where}.")
    report_filtered(packed.filtered)
    if packed.further_clips:
        line(f"Further clips: {', '.join(packed.further_clips)}. --keep-paths leaves a column as text instead.")
        line("NeMo's Lhotse loader reads such tars only with skip_missing_manifest_entries=true.")
    for manifest in [packed.manifest] if isinstance(packed.manifest, str) else packed.manifest:
        line(f"Manifest: {manifest}")
    return None
