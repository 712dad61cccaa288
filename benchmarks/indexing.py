"""Time and memory to index a NeMo manifest of any size, and to start from it afterwards."""

import argparse
import gzip
import io
import resource
import shutil
import tarfile
import time
import wave
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import corpora
import numpy as np
import psutil
from timing import describe_machine, header, isolated, quieten, row

import tarred_datasets as td
from tarred_datasets.catalogs.folders import locate
from tarred_datasets.storage.access import Storage

FORMS = ("ordered", "shuffled", "gzip", "sharded")
FOLDER = corpora.HOME / "indexing"
_CHUNK = 100_000


def lines(numbers: np.ndarray, per_shard: int) -> Iterator[str]:
    """Lines of about 200 bytes with distinct file IDs. A line depends only on its number."""
    rng = np.random.default_rng(0)
    texts = [corpora.sentence(7.7, rng) for _ in range(1009)]
    seconds = np.clip(rng.lognormal(1.8, 0.7, 100_003), 0.3, 40).round(3).tolist()
    for start in range(0, len(numbers), _CHUNK):
        for n in numbers[start : start + _CHUNK].tolist():
            clip = f'"audio_filepath": "{name_of(n)}", "duration": {seconds[n % 100_003]}'
            yield f'{{{clip}, "text": "{texts[n % 1009]}", "shard_id": {n // per_shard}}}\n'


def name_of(number: int) -> str:
    return f"data_corpus_speaker{number % 97}_utterance{number}.wav"


def write_tar(path: Path, names: list[str]) -> None:
    with wave.open(clip := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(bytes(200))
    path.unlink(missing_ok=True)
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        for name in names:
            (member := tarfile.TarInfo(name)).size = clip.tell()
            tar.addfile(member, io.BytesIO(clip.getvalue()))


def build(folder: Path, count: int, per_shard: int, form: str) -> Path:
    """The manifest or their folder. The tars are empty until `fill_first_batch` has run."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "sharded_manifests").mkdir(parents=True)
    write_tar(folder / "empty", [])
    for shard in range(count // per_shard):
        (folder / f"audio_{shard}.tar").hardlink_to(folder / "empty")
    text = lines(np.random.default_rng(0).permutation(count) if form == "shuffled" else np.arange(count), per_shard)
    if form == "sharded":
        for shard in range(count // per_shard):
            own = "".join(next(text) for _ in range(per_shard))
            (folder / f"sharded_manifests/manifest_{shard}.json").write_text(own)
        return folder / "sharded_manifests"
    path = folder / ("manifest.json.gz" if form == "gzip" else "manifest.json")
    with gzip.open(path, "wt", compresslevel=1) if form == "gzip" else open(path, "w") as file:
        file.writelines(text)
    return path


def dataset(manifest: Path, cache: str) -> td.AudioDataset:
    return td.AudioDataset(manifest.parent, manifest, sample_rate=16000, cache_dir=manifest.parent / cache)


def loader(manifest: Path, cache: str) -> td.Loader:
    return td.Loader(dataset(manifest, cache), batch_duration=600, shuffle=True)


def index(manifest: Path) -> None:
    """What `tarred index` does once the tars are scanned."""
    locate(manifest.parent, manifest, Storage(manifest.parent / "cache of indexing")).store_catalog()


def fill_first_batch(manifest: Path, per_shard: int) -> None:
    """Write the tars that the first steps read, since all of them would take longer than everything else."""
    plan = loader(manifest, "cache of filling").plan()
    names = (name for step in range(8) for name in plan.file_ids(step))
    for shard in {int(name.rpartition("utterance")[2]) // per_shard for name in names}:
        numbers = range(shard * per_shard, (shard + 1) * per_shard)
        write_tar(manifest.parent / f"audio_{shard}.tar", list(map(name_of, numbers)))


def measured(work: Callable[[], Any]) -> tuple[str, str, float]:
    """Seconds, CPU seconds, and the peak of resident megabytes beyond the imports."""
    resident, wall, cpu = psutil.Process().memory_info().rss / 1e6, time.perf_counter(), time.process_time()
    held = work()  # noqa: F841
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return f"{time.perf_counter() - wall:.2f}", f"{time.process_time() - cpu:.2f}", peak - resident


def main(counts: list[int], forms: list[str], per_shard: int) -> None:
    quieten()
    describe_machine(["pyarrow"])
    for name in td.__all__:  # Imports are not timed.
        getattr(td, name)
    header("Lines", "Manifest", "Step", "Seconds", "CPU seconds", "Peak resident MB")
    for count, form in ((count, form) for count in counts for form in forms):
        manifest = isolated(partial(build, FOLDER, count, per_shard, form))

        def show(step: str, work: Callable[[], Any], case: tuple[str, str] = (f"{count:,}", form)) -> None:
            row(*case, step, *isolated(partial(measured, work)))

        show("Indexing", partial(index, manifest))
        show("Constructor, empty cache", partial(dataset, manifest, "cache"))
        isolated(partial(fill_first_batch, manifest, per_shard))
        for step in ("First batch, tars not indexed", "First batch"):
            show(step, lambda manifest=manifest: next(iter(loader(manifest, "cache"))))
        shutil.rmtree(FOLDER)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[3_000_000], help="Lines, such as 3000000 30000000.")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--per-shard", type=int, default=1500)
    main(**vars(parser.parse_args()))
