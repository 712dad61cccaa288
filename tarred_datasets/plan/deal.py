"""Sharing out one order of draws: a contiguous run for each stream, and the same number of steps in each."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tarred_datasets.arithmetic import ceil_div, equal_cut
from tarred_datasets.plan.batches import Batcher, Batches
from tarred_datasets.plan.hashing import Ints, Use, derive, permutation
from tarred_datasets.plan.limits import CHUNK_ROWS

REPEAT = 1 << 30
"""An occurrence from here up marks a draw that is there only to fill a step.

It is far more uses than an epoch makes of one row, and small enough that such a draw still fits int64.
"""


@dataclass(frozen=True)
class Deal:
    """A plan for all streams, of which each is worked out only when it is asked for.

    `subseed` decides who shares a batch, and `step_subseed` the order of the batches. `jitter` scales the batcher's
    jitters. A `pooled` deal has no runs: the whole order is cut into batches, and the streams take them in turn.
    """

    batcher: Batcher
    order: Ints
    subseed: int
    step_subseed: int
    steps: int
    jitter: float = 1.0
    pooled: bool = False

    def stream(self, number: int) -> Batches:
        """One stream's batches, in step order."""
        setup = self.batcher.setup
        batches, edges, windows = self._share(number)
        batcher = replace(self.batcher, windows=windows)
        batches = batcher.interleave(batches, edges, derive(self.step_subseed, number), self.step_subseed)
        if setup.source_order and len(batches):
            batches = self._source_by_source(batches, number)
        if setup.costliest_first and len(batches):
            batches = self._costliest_first(batches)
        if setup.equal_steps and len(batches) != self.steps:
            batches = self._fill_with_repeats(batches, number)
        return batches

    def drops(self, number: int) -> int:
        """How many draws of a stream's run `drop_last` leaves out."""
        if not self.batcher.size:
            return 0
        run_length = int(self.cuts[number + 1] - self.cuts[number])
        return max(run_length - self.steps * self.batcher.size, 0)

    @cached_property
    def needed(self) -> int:
        """The steps that the fullest stream needs. The deal is valid if `steps` is no less."""
        streams = self.batcher.setup.streams
        if self.pooled:
            return ceil_div(len(self._pool), streams)
        formed = map(self._form, range(streams))
        return max(len(batches) for batches, _ in formed)

    @cached_property
    def cuts(self) -> Ints:
        """Where each stream's run starts in the order, and where the last ends."""
        streams = self.batcher.setup.streams
        if self.batcher.size or streams == 1:
            return np.array([equal_cut(len(self.order), number, streams) for number in range(streams + 1)])
        return _space_out(self._cuts_at_equal_weights(), self.steps)

    def _cuts_at_equal_weights(self) -> Ints:
        """A draw goes to the stream in whose share of the total weight its middle lies."""
        count = len(self.order)
        streams = self.batcher.setup.streams
        # Only the chunks that hold a cut are summed draw by draw, so no array as long as the epoch is made.
        chunks = [self.order[start : start + CHUNK_ROWS] for start in range(0, count, CHUNK_ROWS)]
        weight_before = np.cumsum([0, *(self._weights(chunk).sum(dtype=np.int64) for chunk in chunks)])
        total = int(weight_before[-1])
        targets = np.array([total * number // streams for number in range(streams)])
        chunk_of_target = np.searchsorted(weight_before, targets, side="right") - 1
        cuts = np.full(streams + 1, count)
        for chunk in np.unique(chunk_of_target).tolist():
            weights = self._weights(chunks[chunk])
            middles = weight_before[chunk] + np.cumsum(weights, dtype=np.int64) - weights // 2
            inside = np.flatnonzero(chunk_of_target == chunk)
            cuts[inside] = chunk * CHUNK_ROWS + np.searchsorted(middles, targets[inside])
        return cuts

    def _share(self, number: int) -> tuple[Batches, Ints, int]:
        """One stream's batches before they are interleaved, the edges of its windows, and the windows of any stream."""
        streams = self.batcher.setup.streams
        if self.pooled:
            pool = self._split(self._pool, self.steps * streams)
            return pool.take(np.arange(number, len(pool), streams)), np.zeros(1, int), 1
        batches, edges = self._form(number)
        return self._split(batches, self.steps), edges, self.batcher.windows

    def _split(self, batches: Batches, count: int) -> Batches:
        return batches.split(count, self.batcher.limits.length if self.batcher.setup.bucketing else None)

    @cached_property
    def _pool(self) -> Batches:
        """The whole order in the fewest batches possible, at the price of locality."""
        return self.batcher.fewest(self.order, self.subseed)

    def _weights(self, draws: Ints) -> Ints:
        return self.batcher.limits.weights(draws % self.batcher.rows)

    def _form(self, number: int) -> tuple[Batches, Ints]:
        """`Batcher.form` of one stream's run, less the draws that it drops."""
        run = self.order[self.cuts[number] : self.cuts[number + 1]]
        subseed = derive(self.subseed, number)
        drops = self.drops(number)
        if drops and self.batcher.setup.shuffle:
            dropped = permutation(derive(subseed, Use.DROPS), len(run))[:drops]
            run = np.delete(run, dropped)
        elif drops:
            run = run[:-drops]
        return self.batcher.form(run, subseed, self.jitter)

    def _source_by_source(self, batches: Batches, number: int) -> Batches:
        """Bring each source's batches together, with the sources in the set-up's `source_order`."""
        setup = self.batcher.setup
        source_of_row = self.batcher.limits.group
        assert source_of_row is not None
        sources = len(setup.source_batch_size)
        if setup.source_order == "fixed_order":
            turn_of_source: Ints = np.arange(sources)
        else:
            stream = number if setup.source_order == "fully_randomized" else 0  # Synced streams all follow the first.
            turn_of_source = permutation(derive(self.step_subseed, Use.SOURCE, stream), sources)
        first_rows = batches.draws[batches.bounds[:-1]] % self.batcher.rows
        return batches.take(np.argsort(turn_of_source[source_of_row[first_rows]], kind="stable"))

    def _costliest_first(self, batches: Batches) -> Batches:
        """Move the batch of the greatest padded cost to the front, and keep the others in order."""
        row_cost = batches.longest(self.batcher.limits.length)
        if quadratic := self.batcher.setup.quadratic_duration:
            row_cost = row_cost + row_cost * row_cost / quadratic
        costliest = int(np.argmax(row_cost * batches.sizes))
        others = np.delete(np.arange(len(batches)), costliest)
        return batches.take(np.concatenate([[costliest], others]))

    def _fill_with_repeats(self, batches: Batches, number: int) -> Batches:
        """Add batches of one repeated row each until the stream has `steps`. An empty stream borrows its rows."""
        lacking = self.steps - len(batches)
        candidates = batches.draws if len(batches) else np.roll(self.order, -number)
        rows = np.resize(candidates, lacking) % self.batcher.rows
        occurrences = REPEAT + number + self.batcher.setup.streams * np.arange(lacking)  # Distinct over all streams.
        repeats = rows.astype(np.int64) + occurrences * self.batcher.rows
        return Batches.of(np.append(batches.draws, repeats), np.append(batches.sizes, np.ones(lacking, int)))


def repeats_notice(samples: str, streams: int, period: str, repeats: int) -> dict[str, str]:
    """The warning, by its topic, that steps have to be filled with repeats."""
    return {
        f"repeats {streams}": f"{samples} cannot give {streams} ranks the same number of steps, so {period} repeats "
        f"{repeats} of them. A Loader avoids that with larger batches, drop_last or equal_steps=False."
    }


def _space_out(cuts: Ints, least: int) -> Ints:
    """Move cuts until every run has `least` draws, so that it can fill as many steps.

    With `least` at 3, [0, 1, 9, 10] becomes [0, 3, 7, 10].
    """
    reserved = np.arange(len(cuts)) * least
    # Once each run's reserved draws are taken out, the cuts need only ascend and stay within what remains.
    ascending_cuts = np.maximum.accumulate(cuts - reserved)
    remaining = cuts[-1] - reserved[-1]
    spaced: Ints = np.minimum(ascending_cuts, remaining) + reserved
    return spaced
