"""Padding and shuffle quality of batches by duration, beside Lhotse's dynamic bucketing on the same durations."""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from timing import describe_machine, header, quieten, row

import tarred_datasets as td

CAP = 600
Batches = list[list[int]]


def ours(durations: np.ndarray, shards: int, world: int) -> list[Batches]:
    with tempfile.TemporaryDirectory() as name:
        folder, per_shard = Path(name), len(durations) // shards
        lines = (
            {"audio_filepath": f"{i}.wav", "duration": d, "shard_id": i // per_shard} for i, d in enumerate(durations)
        )
        (folder / "manifest.json").write_text("\n".join(map(json.dumps, lines)))
        for shard in range(shards):  # A plan opens no tar.
            (folder / f"audio_{shard}.tar").touch()
        dataset = td.TarredAudioToCharDataset(folder, folder / "manifest.json", None, 16000, cache_dir=folder)
        loader = td.Loader(dataset, batch_duration=CAP, shuffle=True, rank=0, world_size=world)
        plans = ([loader.plan(epoch, rank=rank) for rank in range(world)] for epoch in range(2))
        return [[list(map(int, plan.file_ids(s))) for plan in ranks for s in range(plan.steps)] for ranks in plans]


def lhotse(durations: np.ndarray, shards: int, world: int) -> list[Batches]:
    """With NeMo's defaults: shuffled shards, 30 buckets, and buffers of 10,000."""
    epochs = []
    for epoch in range(2):
        order = np.random.default_rng(epoch).permutation(np.arange(len(durations)).reshape(shards, -1))
        epochs.append([])
        for own in np.array_split(order, world):
            cuts = CutSet([MonoCut(str(index), 0, durations[index], 0) for index in own.ravel()])
            options = {"num_buckets": 30, "buffer_size": 10_000, "shuffle": True, "seed": epoch}
            epochs[-1] += [
                [int(cut.id) for cut in batch] for batch in DynamicBucketingSampler(cuts, max_duration=CAP, **options)
            ]
    return epochs


def report(name: str, epochs: list[Batches], durations: np.ndarray, shards: int, world: int) -> None:
    first, second = epochs
    assert all(sorted(itertools.chain(*epoch)) == list(range(len(durations))) for epoch in epochs)
    padded = [len(batch) * durations[batch].max() for batch in first]
    later = np.empty(len(durations), int)
    for step, batch in enumerate(second):
        later[batch] = step
    together = [np.bincount(later[batch]) for batch in first]
    again = sum((n * (n - 1)).sum() for n in together) / sum(len(batch) * (len(batch) - 1) for batch in first)
    distinct = np.mean([len({index // (len(durations) // shards) for index in batch}) for batch in first])
    padding, steps = 1 - durations.sum() / sum(padded), len(first) * CAP / durations.sum()
    cells = f"{padding:.2%}", f"{steps:.3f}", max(padded), f"{distinct:.1f}", f"{again:.1%}"
    row(f"{len(durations):,}", shards, world, name, *cells)


if __name__ == "__main__":
    quieten()
    describe_machine(["lhotse"])
    quality = "Padding", "Steps / ideal", "Largest batch, s", "Shards per batch", "Pairs that meet again"
    header("Clips", "Shards", "Ranks", "Sampler", *quality)
    for count, shards, world in [(40_000, 64, 1), (40_000, 64, 8), (400_000, 512, 8)]:
        durations = np.clip(np.random.default_rng(0).lognormal(1.8, 0.7, count // shards * shards), 0.3, 40)
        for name, sampler in (("ours", ours), ("Lhotse", lhotse)):
            report(name, sampler(durations, shards, world), durations, shards, world)
