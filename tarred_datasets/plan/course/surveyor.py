"""From the description of a leg to its plan."""

from dataclasses import replace

from tarred_datasets.plan.course import sizes
from tarred_datasets.plan.course.corpus import Corpora, Corpus
from tarred_datasets.plan.course.gauge import Gauge, Scale, caps_of
from tarred_datasets.plan.course.leftovers import Leftovers
from tarred_datasets.plan.course.leg import Leg, Scrap
from tarred_datasets.plan.course.places import count_of
from tarred_datasets.plan.course.shared_leg import SharedLeg
from tarred_datasets.plan.course.stretch import Gone, LappedStretch, SourceStretch
from tarred_datasets.plan.course.windowed_leg import WindowedLeg
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.setup import Setup

LegPlan = SharedLeg | WindowedLeg


class Surveyor:
    """It keeps a gauge for each set-up that it meets, since weighing all shards takes time."""

    def __init__(self, corpora: Corpora, planner: type[Planner]) -> None:
        self.corpora = corpora
        self.planner = planner
        self._gauges: dict[Setup, Gauge] = {}
        self._scales: dict[Setup, dict[str, Scale]] = {}

    def gauge(self, setup: Setup) -> Gauge:
        setup = replace(setup, equal_steps=True, costliest_first=False)  # Legs of one pass differ in these.
        if setup not in self._gauges:
            self._gauges[setup] = Gauge(self.corpora, setup, self._scales.setdefault(caps_of(setup), {}))
        return self._gauges[setup]

    def draft(self, leg: Leg, salt: int, leftovers: Leftovers | None = None) -> LegPlan:
        """The plan of a new leg, which has yet to be given its steps. `leftovers` are of its scrap, if at hand."""
        if leg.scrap is not None and leftovers is None:
            leftovers = self.leftovers(leg.scrap, leg.setup, salt)
        count = sum(map(count_of, leg.takes.values())) + (leftovers.count if leftovers else 0)
        if self.is_large(count, leg.setup):
            leg = replace(leg, rounds=self.gauge(leg.setup).rounds(count))
        return self._plan(leg, salt, leftovers, frozenset())

    def is_large(self, draws: int, setup: Setup) -> bool:
        """Whether so many draws are planned window by window. Under `replicate` there is nothing to share out."""
        if draws < sizes.LARGE or setup.replicate:
            return False
        spare = 1 if setup.by_count else self.gauge(setup).window_spare
        return draws >= sizes.DRAWS_PER_SPARE * spare * setup.streams

    def replay(self, leg: Leg, salt: int, without: frozenset[str] = frozenset()) -> LegPlan:
        """The plan that a leg had. The sources that `without` names count as gone, even if they are back."""
        leftovers = leg.scrap and self.leftovers(leg.scrap, leg.setup, salt, without)
        return self._plan(leg, salt, leftovers, without)

    def leftovers(self, scrap: Scrap, setup: Setup, salt: int, without: frozenset[str] = frozenset()) -> Leftovers:
        return Leftovers(scrap, self.replay(scrap.leg, salt, without | scrap.without), self.gauge(setup))

    def draws_left(self, scrap: Scrap) -> Ints:
        """All that a scrap holds, which takes a replay of all its windows. Under `replicate`, the first rank's."""
        leftovers = self.leftovers(scrap, scrap.leg.setup, 0)
        return leftovers.take(0, leftovers.measure)

    def _plan(self, leg: Leg, salt: int, leftovers: Leftovers | None, without: frozenset[str]) -> LegPlan:
        gauge, named = self.gauge(leg.setup), self.corpora.named
        present = {
            name: _stretch_for(leg, named[name], edges, gauge)
            for name, edges in leg.takes.items()
            if name in named and name not in without
        }
        if not leg.rounds:
            return SharedLeg(leg, present, leftovers, self.corpora, self.planner, salt)
        stretches = {name: present.get(name) or Gone(name, edges) for name, edges in leg.takes.items()}
        return WindowedLeg(leg, stretches, leftovers, gauge, self.planner)


def _stretch_for(leg: Leg, corpus: Corpus, edges: Ints, gauge: Gauge) -> SourceStretch:
    kind = LappedStretch if leg.rounds and LappedStretch.suits(corpus, edges) else SourceStretch
    return kind(corpus, leg.seed, edges, gauge)
