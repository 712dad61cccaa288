"""A large leg, in which no rank forms another's batches.

The leg is cut into *rounds*, and each round into one window for each stream. All windows of a round have the same
steps, which are known beforehand, so a step's window is found by arithmetic. Each window has a share of every supply.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tarred_datasets.arithmetic import ceil_div, equal_cut, equal_part
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.course.bundle import Bundle
from tarred_datasets.plan.course.gauge import Gauge
from tarred_datasets.plan.course.leg import Leg
from tarred_datasets.plan.course.places import part_of
from tarred_datasets.plan.course.stretch import Gone, SourceStretch, Supply
from tarred_datasets.plan.hashing import Ints, derive
from tarred_datasets.plan.mixing import spread
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.window_size import LEAST_WINDOW_SHARDS

_JITTER = 0.5  # Less than on small data, since a shard hardly ever shares a window with the same others again.
_UNSORTED_SLACK = 32  # One more step in so many, where one trial window must speak for all.


class WindowedLeg:
    def __init__(
        self,
        leg: Leg,
        stretches: Mapping[str, SourceStretch | Gone],
        leftovers: Supply | None,
        gauge: Gauge,
        planner: type[Planner],
    ) -> None:
        self.leg = leg
        self._stretches = stretches
        self._supplies: list[Supply] = [*stretches.values(), *([] if leftovers is None else [leftovers])]
        self._gauge = gauge
        self._planner = planner
        self.count = sum(supply.count for supply in self._supplies)

    def settled(self, steps: int, size: int | None) -> "WindowedLeg":
        """The same draws in so many steps. What has been worked out of them is kept."""
        other = copy.copy(self)
        other.leg = replace(self.leg, steps=steps, size=size, rounds=min(self.leg.rounds, steps))
        return other

    def natural_shape(self) -> tuple[int, int | None]:
        """The steps that suit the draws, and the batches' size if it is uniform."""
        setup = self.leg.setup
        if setup.by_count and setup.batch_size:
            return setup.steps_for(self.count, setup.batch_size), setup.batch_size
        if setup.bucketing:
            return self.fewest_steps(), None
        # Unsorted draws need more steps than their weight says. A window that needs still more than this one is sorted.
        planner, bundle = self._planner_of(0, 0)
        needed = planner.rest(bundle.order, self.leg.subseed).steps
        batches = needed * self._weight // int(self._gauge.weights(bundle.members).sum())
        return max(ceil_div(batches + batches // _UNSORTED_SLACK, setup.streams), self.fewest_steps()), None

    def fewest_steps(self) -> int:
        """The steps in which every window is sure to fit."""
        return self._gauge.window_steps(self._weight, self.leg.rounds)

    def stream_steps(self, stream: int) -> int:
        leg = self.leg
        return leg.steps if leg.setup.equal_steps or not leg.size else min(leg.steps, self._run_length(stream))

    def drops(self, stream: int) -> int:
        return max(self._run_length(stream) - self.leg.steps * self.leg.size, 0) if self.leg.size else 0

    def window_at(self, step: int) -> tuple[int, range]:
        """The number of the window that has this step, and its steps."""
        number = self.leg.round_of(step)
        return number, range(self.leg.round_start(number), self.leg.round_start(number + 1))

    def window(self, stream: int, number: int) -> Batches:
        bundle, batches = self._formed(stream, number)
        return bundle.translated(batches)

    def draws_left(self, stream: int, number: int, steps_done: int) -> Ints:
        """A window's draws that the stream's first steps do not have, those that `drop_last` leaves out included."""
        if (done := steps_done - self.leg.round_start(number)) <= 0:
            return self._planner_of(stream, number)[1].members
        bundle, batches = self._formed(stream, number)
        delivered = batches.draws[: batches.bounds[min(done, len(batches))]]
        is_left = np.ones(bundle.rows, bool)
        is_left[delivered[delivered < bundle.rows]] = False
        return bundle.members[is_left]

    def spots_from(self, number: int) -> dict[str, Ints]:
        """The edges of each source's spots in the rounds from `number` on."""
        leg, left = self.leg, {}
        for (name, stretch), measure in zip(self._stretches.items(), self._round_starts(number), strict=False):
            if self._has_runs:
                runs = (self._run_from(stream, number) for stream in range(leg.setup.streams))
                left[name] = np.concatenate([part_of(stretch.edges, start, stop) for start, stop in runs])
            else:
                left[name] = part_of(stretch.edges, stretch.draws_before(measure), stretch.count)
        return left

    @property
    def _weight(self) -> int:
        return sum(supply.measure for supply in self._supplies)

    @property
    def _has_runs(self) -> bool:
        """Whether each stream reads one range from start to end, so that it gets the shards that NeMo would give it."""
        return bool(self.leg.size) and not self.leg.setup.shuffle and len(self._supplies) == 1

    def _run_length(self, stream: int) -> int:
        return equal_part(self.count, stream, self.leg.setup.streams)

    def _run_from(self, stream: int, number: int) -> tuple[int, int]:
        """The part of a stream's run from its window `number` on."""
        leg = self.leg
        start, stop = (equal_cut(self.count, at, leg.setup.streams) for at in (stream, stream + 1))
        return stop if number == leg.rounds else start + leg.round_start(number) * (leg.size or 1), stop

    def _round_starts(self, number: int) -> list[int]:
        """Where a round starts in the measure of each supply."""
        leg, measures = self.leg, [supply.measure for supply in self._supplies]
        if not leg.size or number == leg.rounds:
            return [measure * number // leg.rounds for measure in measures]
        return spread(measures, leg.round_start(number) * leg.size * leg.setup.streams)

    def _pieces(self, stream: int, number: int) -> Iterator[list[tuple[int, int]]]:
        """For each supply, the parts of its measure that a window takes."""
        if self._has_runs:
            yield [(self._run_from(stream, number)[0], self._run_from(stream, number + 1)[0])]
            return
        streams, starts = self.leg.setup.streams, self._round_starts(number)
        spans = [stop - start for start, stop in zip(starts, self._round_starts(number + 1), strict=True)]
        firsts, ends = (
            spread(spans, equal_cut(sum(spans), at, streams))
            if self.leg.size
            else [equal_cut(span, at, streams) for span in spans]
            for at in (stream, stream + 1)
        )
        for supply, start, span, first, end in zip(self._supplies, starts, spans, firsts, ends, strict=True):
            yield [(start + a, start + b) for a, b in _across_lanes(first, end, span, streams, self._lanes(supply))]

    def _lanes(self, supply: Supply) -> int:
        """From how many distant places a window takes its share of a supply, so that it draws on enough shards."""
        if not (self.leg.setup.shuffle and isinstance(supply, SourceStretch)):
            return 1
        shards, windows = supply.corpus.shards, self.leg.rounds * self.leg.setup.streams
        windows_per_shard = ceil_div(LEAST_WINDOW_SHARDS * shards.rows * windows, shards.shards * self.count)
        return min(windows_per_shard, ceil_div(LEAST_WINDOW_SHARDS * supply.count, self.count))

    def _planner_of(self, stream: int, number: int) -> tuple[Planner, Bundle]:
        leg, corpora = self.leg, self._gauge.corpora
        parts = [
            np.concatenate(
                [np.empty(0, np.int64), *(supply.take(start, stop) for start, stop in pieces if start < stop)]
            )
            for supply, pieces in zip(self._supplies, self._pieces(stream, number), strict=True)
        ]
        bundle = Bundle(parts, 1, leg.in_turn, corpora)
        setup = replace(
            leg.setup,
            streams=1,
            equal_steps=leg.setup.equal_steps or not leg.size,
            costliest_first=leg.setup.costliest_first and not number,
        )
        return self._planner(bundle, bundle.cost, setup), bundle

    def _formed(self, stream: int, number: int) -> tuple[Bundle, Batches]:
        leg = self.leg
        planner, bundle = self._planner_of(stream, number)
        steps = leg.round_start(number + 1) - leg.round_start(number)
        deal = planner.fitted(bundle.order, derive(leg.subseed, number, stream), steps, leg.size, _JITTER)
        if deal.pooled and deal.needed > steps:
            raise ConfigError(
                f"Some samples need {deal.needed} batches, but the summaries of their shards allow for {steps}. "
                "Index the data again. A catalog of your own must not give lower costs in its summaries than in its "
                "tables."
            )
        # Streams that share the second subseed meet similar lengths at the same step.
        return bundle, replace(deal, step_subseed=derive(leg.subseed, number)).stream(0)


def _across_lanes(start: int, stop: int, total: int, streams: int, lanes: int) -> list[tuple[int, int]]:
    """Where the range `start:stop` of `total` lies, once each stream's equal part is dealt out over the lanes.

    A lane holds one piece for each stream. With 2 streams and 2 lanes, 0:4 of 8 lies at 0:2 and 4:6.
    """
    if lanes == 1:
        return [(start, stop)]
    each, extra = divmod(total, streams)
    parts = each + (np.arange(streams) < extra)
    lengths = np.diff(parts[:, None] * np.arange(lanes + 1) // lanes)  # By stream, and then by lane.
    asked = (np.cumsum(lengths) - lengths.ravel()).tolist()
    lying = (np.cumsum(lengths.T).reshape(lanes, streams).T - lengths).ravel()
    pieces = range(max(int(np.searchsorted(asked, start, "right")) - 1, 0), int(np.searchsorted(asked, stop)))
    return [
        (int(lying[at]) + max(start - asked[at], 0), int(lying[at]) + min(stop - asked[at], int(lengths.flat[at])))
        for at in pieces
    ]
