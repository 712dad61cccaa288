"""Throughput and start-up of this checkout beside those of an earlier commit, and of `AudioDataset` beside both."""

import argparse
import importlib
import io
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import corpora
import startup
from timing import Epoch, describe_machine, header, isolated, quieten, race, row, touch

RELEASED = "7cf667e"
PACKAGE = "tarred_datasets"
TURNS = 15  # The differences in question are a few percent, and a shared machine's noise is more.
RACES = 5  # Each in fresh processes, since one process can be a few percent faster than its twin for all its life.


def checkout(commit: str) -> Path:
    folder = corpora.HOME / f"commit_{commit}"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", commit, PACKAGE], cwd=corpora.ROOT, capture_output=True, check=True)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
            tar.extractall(folder, filter="data")
    return folder


def imported(folder: Path) -> Any:
    """The package of a folder with all of its modules, in place of any other in this process."""
    for name in [name for name in sys.modules if name.partition(".")[0] == PACKAGE]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    package = importlib.import_module(PACKAGE)
    assert Path(package.__file__).is_relative_to(folder)
    for name in package.__all__:
        getattr(package, name)
    return package


def speech(td: Any, corpus: corpora.Corpus, dicts: bool, **options: Any) -> Any:
    """`AudioDataset` is given the character dataset's parser, so that both do the same work."""
    if not dicts:
        return td.TarredAudioToCharDataset(corpus.tars, corpus.manifest, corpora.LABELS, corpora.RATE, **options)
    parser = importlib.import_module(f"{PACKAGE}.text.characters").CharParser(corpora.LABELS, "en", -1, -1, True)

    def tokenize(line: Any) -> Any:
        return parser.encode(line["text"], print)[0]

    return td.AudioDataset(corpus.tars, corpus.manifest, sample_rate=corpora.RATE, tokenizer=tokenize, **options)


def as_tuple(batch: Any) -> tuple:
    names = ("audio", "audio_lengths", "tokens", "tokens_lengths")
    return tuple(batch[name] for name in names) if isinstance(batch, dict) else batch


def digest(batches: Any) -> list:
    return [[field.double().sum().item() for field in as_tuple(batch)] for batch in batches]


def epochs(folder: Path, dicts: bool, corpus: corpora.Corpus, workers: int) -> Epoch:
    td = imported(folder)
    loader = td.Loader(
        speech(td, corpus, dicts, shuffle_n=128), batch_size=32, num_workers=workers, persistent_workers=True
    )

    def epoch() -> Any:
        loader.set_epoch(0)  # The same one, so that the contenders' batches can be compared.
        return loader

    return epoch


def first_batch(folder: Path, dicts: bool, corpus: corpora.Corpus, case: str, state: dict | None) -> tuple:
    """Seconds beyond the imports, the batch's digest, and a state at 90% of the epoch."""
    td, cache = imported(folder), startup.CACHE / f"{folder.name}_{dicts}"
    if case == "first time":
        shutil.rmtree(cache, ignore_errors=True)
    start = time.perf_counter()
    loader = td.Loader(speech(td, corpus, dicts, cache_dir=cache), batch_duration=600, shuffle=True)
    if case == "resumed at 90%":
        loader.load_state_dict(state)
    batch = next(iter(loader))
    seconds, late = time.perf_counter() - start, loader.state_dict()
    late["segments"][0][0] = int(0.9 * len(loader))
    return seconds, digest([batch]), late


def show(case: str, speeds: list[list[float]], unit: str) -> None:
    """Each ratio is the median of those within a turn, where the machine had least time to drift."""
    earlier, characters, dicts = speeds
    pairs = (zip(characters, earlier, strict=True), zip(dicts, characters, strict=True))
    ratios = [f"{statistics.median(ours / other for ours, other in own):.2f}x" for own in pairs]
    figures = [statistics.median(own) for own in speeds]
    row(case, *(f"{1 / own:.2f} s" if unit == "s" else own for own in figures), *ratios)


def throughput(contenders: list[tuple[Path, bool]], formats: list[str]) -> None:
    for format in formats:
        for mean in (12, 3):
            corpus = isolated(partial(corpora.clips, format, mean))
            for workers in (0, 2):
                makers = [partial(epochs, *contender, corpus, workers) for contender in contenders]
                turns: list[list[float]] = [[] for _ in contenders]
                for _ in range(RACES):
                    results = race(makers, digest, lambda batch: touch(as_tuple(batch)), TURNS // RACES)
                    assert all(result.evidence == results[0].evidence for result in results)
                    for own, result in zip(turns, results, strict=True):
                        own += result.turns
                show(f"{format}, {mean} s, {workers} workers", turns, "audio s/s")


def start_up(contenders: list[tuple[Path, bool]]) -> None:
    # From a million rows on the order is no longer the released one, so batches could not be compared.
    million, states = isolated(partial(startup.build, 998_000)), [None] * len(contenders)
    for case in ("first time", "cached", "resumed at 90%"):
        speeds: list[list[float]] = [[] for _ in contenders]
        for _ in range(TURNS):
            starts = zip(contenders, states, strict=True)
            results = [isolated(partial(first_batch, *own, million, case, state)) for own, state in starts]
            assert all(result[1] == results[0][1] for result in results)
            for own, (seconds, _, _) in zip(speeds, results, strict=True):
                own.append(1 / seconds)
            states = [late for _, _, late in results] if case == "first time" else states
        show(f"998,000 lines, {case}", speeds, "s")


def main(commit: str, formats: list[str], starts: bool) -> None:
    quieten()
    describe_machine(["torch", "pyarrow"])
    contenders = [(checkout(commit), False), (corpora.ROOT, False), (corpora.ROOT, True)]
    header("Case", commit, "Characters", "AudioDataset", f"Characters over {commit}", "AudioDataset over characters")
    throughput(contenders, formats)
    if starts:
        start_up(contenders)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=RELEASED)
    parser.add_argument("--formats", nargs="*", choices=corpora.FORMATS, default=["wav", "flac"])
    parser.add_argument("--no-start-up", action="store_true")
    options = parser.parse_args()
    main(options.commit, options.formats, not options.no_start_up)
