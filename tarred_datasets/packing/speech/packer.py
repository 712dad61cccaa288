"""`pack`: speech from any source to NeMo's tarred layout."""

import contextlib
import hashlib
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.audio.encode import as_codec
from tarred_datasets.engine.catalog import Catalog
from tarred_datasets.errors import ConfigError
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.running import check_same_layout, run_jobs
from tarred_datasets.packing.scratch import Scratch
from tarred_datasets.packing.speech import layout
from tarred_datasets.packing.speech.clip_table import ClipRange, ClipTable
from tarred_datasets.packing.speech.conversion import Conversion
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.job import SpeechJob
from tarred_datasets.packing.speech.paths import Finder
from tarred_datasets.packing.speech.sharding import Settings
from tarred_datasets.packing.speech.sources.files import gather_files
from tarred_datasets.packing.speech.sources.objects import gather_samples
from tarred_datasets.packing.speech.staged_audio import StagedAudio
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import PathLike, Paths
from tarred_datasets.storage.writing import Folder

_DEFAULT_SHARD_SIZE = "500MB"


@dataclass(frozen=True)
class Packed:
    """`shards` and `manifest` are a dataset's first two arguments. With buckets, `manifest` has one for each.

    `samples` and `hours` count the clips of the source. `finished` is false for a dry run, or while parts are missing.
    `further_clips` has the keys whose audio was packed beside the main clips.
    """

    shards: list[str]
    manifest: str | list[str]
    samples: int
    hours: float
    filtered: dict[str, int]
    finished: bool
    further_clips: list[str] = field(default_factory=list)


def pack(
    source: Paths | Catalog | Iterable[Any],
    out: PathLike,
    num_shards: int | None = None,
    *,
    shard_size: int | str | None = None,
    manifest: Paths | None = None,
    columns: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    keep_paths: Iterable[str] = (),
    data_root: PathLike | None = None,
    run_commands: bool = False,
    min_duration: float | None = None,
    max_duration: float | None = None,
    skip_bad: bool = False,
    shuffle: bool = False,
    shuffle_seed: int | None = None,
    sort_in_shards: bool = False,
    sort_by_duration: bool = False,
    keep_files_together: bool = False,
    buckets_num: int = 1,
    dynamic_buckets_num: int = 30,
    force_codec: str | None = None,
    sample_rate: int | None = None,
    mono: bool = False,
    slice_with_offset: bool = False,
    append_to: PathLike | None = None,
    metadata_path: PathLike | None = None,
    shard_manifests: bool = True,
    only_manifests: bool = False,
    write_metadata: bool = False,
    dry_run: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    part: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Packed:
    """Pack speech into tars with a manifest, in NeMo's layout.

    Only a line's `_skipme`, the limits on duration and `skip_bad` leave clips out, and each is counted. The same input
    and seed give the same bytes, with any workers or parts and the same codec libraries. After a kill, the same call
    carries on. On a finished dataset it does nothing, and a folder that holds another dataset is refused.

    Args:
        source: What to pack. Paths may name manifests, CSV or TSV tables, a Kaldi, LibriSpeech or LJSpeech folder,
            tars, Lhotse's cuts or Parquet. It may also be a `Catalog`, or any iterable or dataset of dicts whose
            `audio` is a path, a file's bytes, or an array with a `sample_rate` beside it.
        out: The folder to write, local or in an object store.
        num_shards: The number of tars, which then differ by at most one line.
        shard_size: In place of `num_shards`, the most in each tar: a size such as `"1GB"`, or a bare count of clips.
            The default is 500 MB. A size is an estimate when clips are converted.
        manifest: For a source of tars, their manifest if it does not lie beside them.
        columns: For a source of tuples, the name of each field.
        rename: New names for columns, such as `{"words": "text"}`.
        drop: The columns to leave out.
        keep_paths: The columns whose paths stay text. Otherwise, a column that names further audio files has those
            packed too.
        data_root: The first folder in which relative paths are looked for.
        run_commands: Run the shell commands in a Kaldi `wav.scp`. Without it, a folder that has any is refused.
        min_duration: Leave out clips that are shorter than so many seconds.
        max_duration: Leave out clips that are longer. As in NeMo's converter, so is a clip of exactly this length,
            unless there are buckets.
        skip_bad: Decode all audio first, leave out and list the lines that a Loader would raise for, and shorten
            durations that run past the end of their file.
        shuffle: Shuffle the lines before sharding them, in NeMo's order for the seed.
        shuffle_seed: The seed of that order, 0 by default.
        sort_in_shards: Put the shortest clips first within each shard.
        sort_by_duration: Put the shortest clips first over all shards.
        keep_files_together: Put all segments of a file into one shard.
        buckets_num: Above 1, write so many whole datasets, `bucket1` and so on, over equal ranges of duration.
        dynamic_buckets_num: The number of Lhotse's buckets to note in the metadata.
        force_codec: Convert the clips that are not yet in this format, such as `"flac"`. Lossless output has 16 bits,
            or 24 from a deeper source.
        sample_rate: Resample the clips that have another rate.
        mono: Mix the clips that have several channels down to one.
        slice_with_offset: Store each segment as a file of its own. Its `offset` becomes `source_audio_offset`.
        append_to: A packed folder, or one of its manifests, to add to. The new shards have its size and settings, and a
            new version of the manifest lists the old and new lines together.
        metadata_path: The metadata of the dataset to add to, if it does not lie beside its manifest.
        shard_manifests: Whether to write a manifest for each shard too, in `sharded_manifests`.
        only_manifests: Write no tars.
        write_metadata: Write only `default_metadata.yaml`, with these settings.
        dry_run: Check and count the source, but write nothing.
        workers: The number of processes, each of which writes whole shards. By default, one for each core up to 32.
        ray: The address of a Ray cluster to run on, with the `ray` extra. Its nodes must all have this package, and see
            the input and the output.
        part: `"I/N"`, for job arrays: write every Nth shard. Parts may count from 0 or from 1, and the last to end
            writes the manifest.
        storage_options: The settings for servers, as for `td.TarredDataset`.
        progress: Whether to show progress bars.

    Returns:
        What was packed. `shards` and `manifest` are a dataset's first two arguments, and with buckets `manifest` is a
            list. `samples` and `hours` count the kept clips of this source, and `filtered` the others by reason.
            `finished` is False after a dry run, or while parts are missing. `further_clips` lists the columns whose
            audio was packed beside the main clips.

    Example:
        ```python
        packed = td.pack("train.json", "data/train", num_shards=4, shuffle=True, force_codec="flac")
        dataset = td.AudioDataset(packed.shards, packed.manifest, sample_rate=16000)
        ```
    """
    storage = Storage(storage_options=storage_options)
    folder, share, pool = Folder(out, storage), arguments.share(part), Executor(workers, progress, ray)
    if arguments.whole("buckets_num", buckets_num, 1) > 1 and append_to is not None:
        raise ValueError("Buckets cannot be appended to. Append to each bucket's folder, with its own filters")
    arguments.seconds_or_none("min_duration", min_duration)
    arguments.seconds_or_none("max_duration", max_duration)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(Scratch.opened())
        base = None if append_to is None else layout.read_base(append_to, metadata_path, storage, scratch)
        old = base.metadata["dataset_config"] | base.own if base else {}
        sample_rate = sample_rate or old.get("sample_rate")
        codec = force_codec or old.get("force_codec")
        rate = None if sample_rate is None else arguments.whole("sample_rate", sample_rate, 1)
        settings = Settings(
            *_sizes(num_shards, base.per_shard if base and not (shard_size or num_shards) else shard_size),
            old.get("min_duration") if min_duration is None else min_duration,
            old.get("max_duration") if max_duration is None else max_duration,
            shuffle or bool(old.get("shuffle")),
            arguments.whole(
                "shuffle_seed", (old.get("shuffle_seed") or 0) if shuffle_seed is None else shuffle_seed, None
            ),
            sort_in_shards or bool(old.get("sort_in_shards")),
            sort_by_duration,
            keep_files_together or bool(old.get("keep_files_together")),
            Conversion(
                codec and as_codec(codec),
                rate,
                mono or bool(old.get("mono")),
                slice_with_offset or bool(old.get("slice_with_offset")),
            ),
            arguments.whole("dynamic_buckets_num", dynamic_buckets_num) if buckets_num == 1 else 0,
            shard_manifests,
            only_manifests,
        )
        if write_metadata:
            folder.write("default_metadata.yaml", layout.metadata(settings, None, num_shards or -1, 0, 0))
            return Packed([], [], 0, 0.0, {}, False)

        clips = ClipTable(scratch, settings.keep_files_together)
        staged = StagedAudio(folder, dry_run, share, stack)
        gathered = Gathered(dict(rename or {}), _names(drop), _names(keep_paths), clips, Finder(data_root), staged)
        if isinstance(source, Catalog) or _is_paths(source):
            _warn_if_given("columns", columns, "names the fields of tuples. To rename a file's columns, use rename")
            gather_files(source, manifest, storage, gathered, run_commands, skip_bad)
        else:
            _warn_if_given("manifest", manifest, "goes with the paths of tars. Put its fields into the samples")
            gather_samples(source, columns, gathered)
        if only_manifests:
            gathered.further.leave_paths_as_text()
        gathered.finish(pool, skip_bad, settings.conversion)
        if only_manifests and (base or clips.archives):
            raise ValueError("only_manifests names loose files, so it can neither append nor take tars or arrays")
        if only_manifests and clips.further_keys:
            raise ValueError(
                f"only_manifests names one loose file for each line, but {min(clips.further_keys)!r} holds further "
                "clips. Write the tars too, or leave that column as text with keep_paths"
            )
        jobs = _jobs(clips, folder, settings, buckets_num, base, repr(gathered.inputs), gathered.filtered)
        if dry_run:
            for job in jobs:
                job.check_free()
        finished = not dry_run and run_jobs(jobs, folder, pool, share)
        for job in jobs if finished and not only_manifests else ():
            job.store_catalogs()
        hours = sum(duration for job in jobs for duration in job.clips.durations()) / 3600
        samples = sum(len(job.clips) for job in jobs)

    shards = [urls.join(base.folder, f"audio_{number}.tar") for number in range(base.shards)] if base else []
    shards += [job.folder / shard.name for job in jobs for shard in job.shards if job.manifest == job.new_manifest]
    manifests = [job.folder / job.manifest for job in jobs]
    listed = manifests if buckets_num > 1 else manifests[0]
    return Packed(shards, listed, samples, hours, dict(gathered.filtered), finished, sorted(clips.further_keys))


def _warn_if_given(name: str, value: object, purpose: str) -> None:
    if value is not None:
        warnings.warn(f"{name} is ignored for this source, since it {purpose}.", stacklevel=3)


def _names(given: Iterable[str]) -> set[str]:
    return {given} if isinstance(given, str) else set(given)


def _sizes(num_shards: int | None, size: int | str | None) -> tuple[int | None, int | None, int | None]:
    if num_shards is not None and size is not None:
        raise ValueError("Give either num_shards or shard_size, not both")
    if num_shards is not None:
        return arguments.whole("num_shards", num_shards, 1), None, None
    if isinstance(size, int) or str(size).isdecimal():
        return None, arguments.whole("shard_size", int(str(size)), 1), None
    return None, None, arguments.size("shard_size", size or _DEFAULT_SHARD_SIZE)


def _is_paths(source: Any) -> bool:
    several = isinstance(source, list | tuple) and source and all(isinstance(s, str | os.PathLike) for s in source)
    return isinstance(source, str | os.PathLike) or bool(several)


def _jobs(
    table: ClipTable,
    folder: Folder,
    settings: Settings,
    buckets: int,
    base: layout.Base | None,
    command: str,
    filtered: Counter[str],
) -> list[SpeechJob]:
    least, limit = settings.min_duration, settings.max_duration
    limit = limit if limit is None or buckets == 1 else limit + 1e-5  # As in NeMo's converter.
    usable = ClipRange(table)
    long_enough = usable.within(least or 0, math.inf)
    filtered["min_duration"] += len(usable) - len(long_enough)
    clips = long_enough.within(0, math.inf if limit is None else limit)
    filtered["max_duration"] += len(long_enough) - len(clips)
    filtered += Counter()  # Drops the zeros.
    if not clips:
        raise ConfigError(f"There is no clip to pack (left out: {dict(filtered)}). Check the source and the filters.")
    command = hashlib.sha256(repr([command, settings, buckets]).encode()).hexdigest()
    check_same_layout(folder, buckets > 1)
    if buckets == 1:
        return [SpeechJob(folder, clips, settings, base, command)]
    low = min(clips.durations()) if least is None else least
    high = max(clips.durations()) if limit in (None, math.inf) else settings.max_duration or 0
    bounds = [low + (high - low) / buckets * number for number in range(buckets)] + [high + 1e-5]
    jobs = []
    for number in range(1, buckets + 1):
        start, stop = bounds[number - 1 : number + 1]
        if not (own := clips.within(start, stop)):
            warnings.warn(f"No clip is from {start:g} to {stop:g} s long, so there is no bucket{number}.", stacklevel=3)
            continue
        count = settings.num_shards and min(settings.num_shards, own.groups)
        narrowed = replace(settings, num_shards=count, min_duration=start, max_duration=stop)
        home = Folder(folder / f"bucket{number}", folder.storage)
        jobs.append(SpeechJob(home, own, narrowed, None, command))
    return jobs
