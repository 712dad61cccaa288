"""Carrying out the jobs of one command, or one part of them, in a folder that other runs may want too."""

import contextlib
import warnings
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.errors import ConfigError, ManifestError, ShardError
from tarred_datasets.packing import claims
from tarred_datasets.packing.executor import Executor
from tarred_datasets.packing.job import Job, listing
from tarred_datasets.storage.writing import Folder


def check_same_layout(folder: Folder, in_buckets: bool) -> None:
    if folder.matches("audio_*.tar" if in_buckets else "bucket[0-9]*/*.tar"):
        raise ConfigError(f"{folder} already holds a dataset. Choose another folder, or remove it first.")


def run_jobs(jobs: Sequence[Job[Any]], folder: Folder, pool: Executor, share: tuple[int, int]) -> bool:
    """Write this part's shards, and what lists them if all shards are then there. Return whether they are."""
    if all(job.is_finished for job in jobs):
        if share[1] == 1:
            warnings.warn(f"{jobs[0].folder} holds these {jobs[0].noun} already, so nothing is written.", stacklevel=3)
        if not claims.claims_in(folder) and not any(job.folder.names(WORK) for job in jobs):
            return True
    with claims.claimed(folder, jobs[0].command, repr([job.outcome for job in jobs])) as claim:
        check_same_layout(folder, jobs[0].folder is not folder)
        try:
            _write(jobs, claim, pool, share)
        except (ConfigError, ShardError):
            # Another part may have finished meanwhile, and tidied away this one's claim or the file it was writing.
            if not all(job.is_finished for job in jobs):
                raise
        finished = [job for job in jobs if job.is_finished]
        for job in finished:
            job.tidy()
        if len(finished) == len(jobs):
            claim.clear()
    return len(finished) == len(jobs)


def _write(jobs: Sequence[Job[Any]], claim: claims.Claim, pool: Executor, share: tuple[int, int]) -> None:
    part, parts = share
    due = [job for job in jobs if not job.is_finished]
    for job in due:
        job.begin()
    ours = {job: [shard for shard in job.unwritten() if shard.number % parts == part] for job in due}
    for job, own in ours.items():
        claim.confirm()
        job.prepare(own)
    shards = [(job, shard) for job, own in ours.items() for shard in own]
    tasks = (job.task(shard, claim) for job, shard in shards)
    try:
        results = pool.map("Packing", methodcaller("run"), tasks, [shard.members for _, shard in shards])
    except BaseException:
        with contextlib.suppress(ConfigError):
            claim.confirm()  # Otherwise the files are those of the run that took over.
            for job, own in ours.items():
                job.folder.remove_partials(*(shard.name for shard in own))
        raise
    if faults := [fault for own in results for fault in own]:
        raise ManifestError(listing(faults, "cannot be packed. Mend them, and the same command carries on"))
    for job in due:
        claim.confirm()
        if not job.is_finished and not job.unwritten():
            job.finish(claim)
