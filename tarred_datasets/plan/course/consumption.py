"""How much of each source has been delivered at a position."""

from collections import Counter

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.corpus import Corpus
from tarred_datasets.plan.course.leg import Scrap
from tarred_datasets.plan.course.places import NO_SPOTS, count_of
from tarred_datasets.plan.course.position import Position
from tarred_datasets.plan.course.stretch import SourceStretch
from tarred_datasets.plan.course.surveyor import Surveyor
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.mixing import apportion
from tarred_datasets.plan.setup import Setup


class Consumption:
    """Exact for small data. On large data, a begun window and the costs of partial laps are estimated."""

    def __init__(self, position: Position, surveyor: Surveyor) -> None:
        self._position = position
        self._surveyor = surveyor
        corpora, scrap = surveyor.corpora, position.scrap
        self._left: Ints = NO_SPOTS
        self._is_exact = corpora.rows < sizes.LARGE and not (scrap and scrap.leg.rounds)
        if scrap is not None and not scrap.leg.rounds:
            self._left = surveyor.draws_left(scrap)
            counts = np.bincount(corpora.numbers_of(self._left), minlength=len(corpora.named))
            self._owed = Counter(dict(zip(corpora.named, counts.tolist(), strict=True)))
        else:
            self._owed = _estimated(scrap)

    def samples(self, name: str) -> int:
        return self._position.places[name].used - self._owed[name] + self._position.surplus.get(name, 0)

    def amount(self, corpus: Corpus, cost: str, mean: float) -> float:
        """The sum of a cost over the delivered samples."""
        if not self._is_exact or corpus.sampled is not None:
            return self.samples(corpus.name) * mean
        corpora, place = self._surveyor.corpora, self._position.places[corpus.name]
        lap_end = ceil_div(place.frontier, corpus.lap_size) * corpus.lap_size
        unused = [self._left[corpora.numbers_of(self._left) == corpus.number]]
        if count := place.unused_before(lap_end):
            gauge = self._surveyor.gauge(Setup(batch_size=1))
            unused.append(SourceStretch(corpus, self._position.seed, place.next(count), gauge).draws(0, count))
        costs = corpora.costs.costs_at(cost, np.concatenate(unused) % corpora.rows)
        return (lap_end + self._position.surplus.get(corpus.name, 0)) * mean - float(costs.sum(dtype=float))


def _estimated(scrap: Scrap | None) -> Counter[str]:
    """The draws of each source in a scrap, if all batches of its leg are alike."""
    if scrap is None:
        return Counter()
    leg = scrap.leg
    counts = Counter({name: count_of(edges) for name, edges in leg.takes.items()}) + _estimated(leg.scrap)
    if not counts:
        return counts
    total, batches = counts.total(), leg.steps * leg.setup.streams

    def draws_in(first_batches: int) -> int:
        return min(first_batches * leg.size, total) if leg.size else total * first_batches // batches

    runs_to_the_end = not leg.rounds or scrap.rounds.stop == leg.rounds
    end = total if runs_to_the_end else draws_in(leg.round_start(scrap.rounds.stop) * leg.setup.streams)
    left = apportion(end - draws_in(scrap.delivered), list(counts.values()))
    return Counter({name: count for name, count in zip(counts, left, strict=True) if name not in scrap.without})
