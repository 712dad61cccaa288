"""Time and memory from the constructor to the first batch on a million lines, beside NeMo's constructor."""

import functools
import json
import resource
import shutil
import tarfile
import time
from collections.abc import Callable
from typing import Any

import corpora
import numpy as np
import psutil
from timing import describe_machine, header, isolated, quieten, row

import tarred_datasets as td

PER_SHARD = 2000
CACHE = corpora.HOME / "startup_cache"


def build(count: int) -> corpora.Corpus:
    """Real lines, with names and members that repeat in every shard so that the tars can be links to one."""
    corpus = corpora.Corpus(corpora.HOME / f"lines_{count}", count // PER_SHARD)
    if not corpus.folder.exists():
        corpus.folder.mkdir(parents=True)
        rng, source = np.random.default_rng(0), corpora.clips("wav", 3)
        names = [f"data_corpus_speaker{index % 97}_utterance{index}.wav" for index in range(PER_SHARD)]
        with (
            tarfile.open(source.folder / "audio_0.tar") as clips,
            tarfile.open(corpus.folder / "audio_0.tar", "w") as tar,
        ):
            member = min(clips, key=lambda info: info.size)
            for member.name in names:
                tar.addfile(member, clips.extractfile(member))
        texts = [corpora.sentence(7.7, rng) for _ in range(1009)]
        with open(corpus.manifest, "w") as manifest:
            for index, duration in enumerate(np.clip(rng.lognormal(1.8, 0.7, count), 0.3, 40).round(3).tolist()):
                line = {"audio_filepath": names[index % PER_SHARD], "duration": duration, "text": texts[index % 1009]}
                print(json.dumps(line | {"shard_id": index // PER_SHARD}), file=manifest)
        for shard in range(1, corpus.shards):
            (corpus.folder / f"audio_{shard}.tar").hardlink_to(corpus.folder / "audio_0.tar")
    return corpus


def private(process: psutil.Process | None = None) -> float:
    """Megabytes that no file backs: what the kernel cannot drop, and other ranks cannot share."""
    memory = (process or psutil.Process()).memory_info()
    return (memory.rss - memory.shared) / 1e6


def measured(work: Callable[[], Any]) -> tuple[float, float, float]:
    """Seconds, private memory still held afterwards, and the peak of all resident memory, each beyond the imports."""
    before, resident, start = private(), psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    held = work()  # noqa: F841
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return time.perf_counter() - start, private() - before, peak - resident


def loader(corpus: corpora.Corpus, **options: Any) -> td.Loader:
    dataset = td.TarredAudioToCharDataset(corpus.tars, corpus.manifest, corpora.LABELS, 16000, cache_dir=CACHE)
    return td.Loader(dataset, batch_duration=600, shuffle=True, **options)


def first_batch(corpus: corpora.Corpus, state: dict | None = None, **options: Any) -> object:
    made = loader(corpus, **options)
    if state:
        made.load_state_dict(state)
    batches = iter(made)
    return batches, next(batches)


def late_state(corpus: corpora.Corpus) -> dict:
    made = loader(corpus)
    made.skip(int(0.9 * len(made)))
    return made.state_dict()


def workers_by_epoch(corpus: corpora.Corpus) -> list[list[int]]:
    made, sizes = loader(corpus, num_workers=2, persistent_workers=True), []
    for _ in range(3):
        for _ in made:
            pass
        own = [child.memory_full_info().uss / 1e6 for child in psutil.Process().children()]
        sizes.append([round(size) for size in (private(), *own)])
    return sizes


def show(name: str, work: Callable[[], Any]) -> None:
    seconds, held, peak = isolated(lambda: measured(work))
    row(name, f"{seconds:.2f}", held, peak)


def main() -> None:
    from nemo.collections.asr.data.audio_to_text import TarredAudioToCharDataset

    quieten()
    describe_machine(["nemo_toolkit", "pyarrow"])
    for name in td.__all__:  # No contender is charged for its imports.
        getattr(td, name)
    header("Case", "Seconds", "Private MB held", "Peak resident MB")
    million = isolated(lambda: build(1_000_000))
    show(
        "NeMo's constructor, 1M lines",
        lambda: TarredAudioToCharDataset(million.tars, million.manifest, corpora.LABELS, 16000),
    )
    shutil.rmtree(CACHE, ignore_errors=True)
    show("1M lines, first time", functools.partial(first_batch, million))
    show("1M lines, cached", functools.partial(first_batch, million))
    state = isolated(functools.partial(late_state, million))
    show("1M lines, resumed at 90%", functools.partial(first_batch, million, state))
    show("1M lines, resumed at 90% on 8 ranks", functools.partial(first_batch, million, state, rank=0, world_size=8))
    print(
        "\nMB of the trainer and of each worker after each epoch:",
        isolated(lambda: workers_by_epoch(million)),
        flush=True,
    )


if __name__ == "__main__":
    main()
