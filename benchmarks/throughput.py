"""Seconds of audio per second, beside DALI, NeMo's two loaders, Lhotse 2.0 and WebDataset.

The method is in timing.py. For a quick look that does not import NeMo: --contenders ours dali
"""

import argparse
import importlib
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import contenders
import corpora
import dali_peer
import lhotse_peer
import records
from equality import Reference, opening
from floor import floor
from timing import Epoch, Speed, describe_machine, header, isolated, quieten, race, row


class Contender(NamedTuple):
    """`modules` are imported once, before any contender is forked."""

    name: str
    make: Callable[[corpora.Corpus, int], Epoch]
    packages: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()


# In the order of their turns, so that those whose ratio matters most are timed closest together.
PEERS = {
    "webdataset": Contender("WebDataset", contenders.wds, ("webdataset",)),
    "lhotse2": Contender("Lhotse 2.0", lhotse_peer.lhotse),
    "nemo-lhotse": Contender("NeMo's Lhotse", contenders.nemo_lhotse, ("lhotse",), contenders.NEMO_MODULES),
    "nemo": Contender("NeMo's classes", contenders.nemo, ("nemo_toolkit",), contenders.NEMO_MODULES),
    "dali": Contender("DALI", dali_peer.dali, ("nvidia-dali-cuda130",), dali_peer.MODULES),
}
VARIANTS = {
    "unchecked": Contender("Ours, no checksums", contenders.ours_unchecked),
    "no-kernel": Contender("Ours, no kernel", contenders.ours_without_kernel),
    "floor": Contender("Floor", floor),
}
EVERYONE = PEERS | {"ours": Contender("Ours", contenders.ours)} | VARIANTS
RIVALS = {"DALI": ("dali",), "NeMo's faster loader": ("nemo", "nemo-lhotse"), "the fastest peer": tuple(PEERS)}

WITH_SHORT_CLIPS = ("wav", "flac", "opus")
Speeds = dict[str, Speed]


def measure(corpus: corpora.Corpus, reference: Reference, workers: int, options: argparse.Namespace) -> Speeds:
    keys = [key for key in options.contenders if not (key == "dali" and corpus.format in dali_peer.UNREADABLE)]
    speeds = race(
        [partial(EVERYONE[key].make, corpus, workers) for key in keys],
        lambda batches: reference.compare(opening(batches)),
        turns=options.turns,
        seconds=options.seconds * (2 if corpus.format == "opus" else 1),  # One of its batches can take half a second.
        stride=max(workers, 1),  # Workers deliver in rotation, so a turn takes equally many batches from each.
    )
    for key, speed in zip(keys, speeds, strict=True):
        reference.require(EVERYONE[key].name, speed.evidence)
    return dict(zip(keys, speeds, strict=True))


def paired(ours: Speed, other: Speed) -> str:
    ratios = ours.over(other)
    return f"**{statistics.median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"


def per_cpu_second(ours: Speed, other: Speed) -> str:
    return f"**{ours.cpu / other.cpu:.2f}x**"


class Table(NamedTuple):
    """Each contender's figure, then ours over the best of each group of rivals."""

    title: str
    keys: list[str]
    rivals: dict[str, tuple[str, ...]]
    figure: Callable[[Speed], float]
    ratio: Callable[[Speed, Speed], str]

    def start(self) -> None:
        print(f"{self.title}\n")
        names = [EVERYONE[key].name for key in self.keys]
        header("Input", "Mean", "Workers", *names, *(f"Over {title}" for title in self.rivals))

    def show(self, case: tuple, speeds: Speeds) -> None:
        figures = [self.figure(speeds[key]) if key in speeds else "" for key in self.keys]
        row(*case, *figures, *(self._over_best(group, speeds) for group in self.rivals.values()))

    def _over_best(self, group: tuple[str, ...], speeds: Speeds) -> str:
        best = max((key for key in group if key in speeds), key=lambda key: self.figure(speeds[key]), default=None)
        if best is None:
            return ""
        ratio = self.ratio(speeds["ours"], speeds[best])
        return f"{ratio}, {EVERYONE[best].name}" if len(group) > 1 else ratio


def tables(keys: list[str]) -> list[Table]:
    rivals = {title: group for title, group in RIVALS.items() if set(group) & set(keys)}
    variants = {own.name.lower(): (key,) for key, own in VARIANTS.items() if key in keys}
    by_clock = "Audio seconds per second. A ratio is ours over the other: the median of the rounds, and their range."
    chosen = [
        Table(by_clock, keys, rivals, lambda speed: speed.wall, paired),
        Table("Per CPU second, of all threads and workers.", keys, rivals, lambda speed: speed.cpu, per_cpu_second),
    ]
    if variants:
        chosen.append(Table("Ours over its variants, by the clock.", [], variants, lambda speed: speed.wall, paired))
    return chosen


def main(options: argparse.Namespace) -> None:
    chosen = [EVERYONE[key] for key in options.contenders]
    for module in itertools.chain.from_iterable(own.modules for own in chosen):
        importlib.import_module(module)
    quieten()
    if "lhotse2" in options.contenders:
        print(f"Lhotse {lhotse_peer.version()}, ", end="")
    describe_machine(["torch", "soundfile", *itertools.chain.from_iterable(own.packages for own in chosen)])
    first, *others = tables(options.contenders)
    first.start()
    results: dict[tuple, Speeds] = {}
    for format, mean in itertools.product(options.formats, options.means):
        if mean == 3 and format not in WITH_SHORT_CLIPS:
            continue
        # Long enough that the start and end of an epoch weigh little, as in a real corpus.
        corpus = isolated(partial(corpora.clips, format, mean, hours=3.4 if format == "wav48" else 6.8))
        corpora.warm(corpus.folder)
        reference = Reference(corpus)
        for workers in options.workers:
            case = (format, f"{mean} s", workers)
            results[case] = measure(corpus, reference, workers, options)
            first.show(case, results[case])
            named = {EVERYONE[key].name: speed for key, speed in results[case].items()}
            records.save(f"{format}_{mean}s", workers, named)
    for table in others:
        print()
        table.start()
        for case, speeds in results.items():
            table.show(case, speeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=corpora.FORMATS, default=list(corpora.FORMATS))
    parser.add_argument("--means", nargs="+", type=int, choices=[12, 3], default=[12, 3], help="seconds per clip")
    parser.add_argument("--workers", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--contenders", nargs="+", choices=EVERYONE, default=list(EVERYONE), help="ours always runs")
    parser.add_argument("--turns", type=int, default=7, help="counted turns of each contender")
    parser.add_argument("--seconds", type=float, default=0.25, help="the least length of a turn, doubled for Opus")
    arguments = parser.parse_args()
    arguments.contenders = [key for key in EVERYONE if key in {"ours", *arguments.contenders}]
    main(arguments)
