"""Taking a position over to rows of another length.

Shards hold the same tokens at any length, so one that is read or untouched stays so. What is left of a begun one is
formed into rows again, which take the place of its last rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.plan.course.changes import with_rounds_returned
from tarred_datasets.plan.course.corpus import Corpora, Corpus
from tarred_datasets.plan.course.places import NO_SPOTS, Place, spelled
from tarred_datasets.plan.course.position import Carried, Position, Rests
from tarred_datasets.plan.course.surveyor import Surveyor
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.laps import Lap, Rest

RowsLeft = Callable[[int, int, Lap], int]
"""From the numbers of a source and of its shard, the rows at the new length that hold what the lap has left of it."""


def at_other_length(
    position: Position, old_length: int, new_length: int, old: Surveyor, new: Corpora, rows_left: RowsLeft
) -> Position:
    position = with_rounds_returned(position, old)
    left = NO_SPOTS if position.scrap is None else old.draws_left(position.scrap)
    source_of_left = old.corpora.numbers_of(left)
    places, rests = dict(position.places), dict(position.rests)
    surplus, carried, due = dict(position.surplus), dict(position.carried), dict(position.due or {})
    for name, before in old.corpora.named.items():
        if not before.refits:
            continue
        after = new.named[name]
        laps, rows = np.divmod(left[source_of_left == before.number], old.corpora.rows)
        move = _Move(position, before, after, old_length, rows_left)
        places[name], rests[name] = move.result(laps, rows - before.first_row)
        delivered, used = position.places[name].used - len(rows) + surplus.pop(name, 0), places[name].used
        samples, tokens = carried.get(name, Carried())
        carried[name] = Carried(samples + delivered - used, tokens + delivered * old_length - used * new_length)
        if name in due:  # An epoch ends at the same part of the lap as it would have.
            end = (position.places[name].used + due[name]) * after.lap_size // before.lap_size
            due[name] = max(end - used, 0)
    rests = {name: own for name, own in rests.items() if own}
    position = replace(position, places=places, rests=rests, surplus=surplus, carried=carried, scrap=None)
    if position.due is None:
        return position
    if any(due.values()):
        return replace(position, due=due)
    return replace(position, epoch=position.epoch + 1, step=0, due=None)


@dataclass(frozen=True)
class _Move:
    """One source, `before` and `after` the change."""

    position: Position
    before: Corpus
    after: Corpus
    old_length: int
    rows_left: RowsLeft

    def result(self, laps: Ints, rows: Ints) -> tuple[Place, Rests]:
        """`rows`, each in one of `laps`, count as used in the source's place but have not been read."""
        place, size = self.position.places[self.before.name], self.before.lap_size
        earlier = self.position.rests.get(self.before.name, {})
        first = int(laps.min(initial=place.first // size))
        stop = max([ceil_div(place.frontier, size), *(lap + 1 for lap, _ in earlier)])
        rests: dict[tuple[int, int], tuple[Rest, ...]] = {}
        used = [NO_SPOTS]
        for lap in range(first, stop):
            unread = self._unread(lap, np.sort(rows[laps == lap]), earlier, rests)
            shards, spots = self._order(self.after, lap)
            used.append(np.stack([spots[:-1], spots[1:] - unread[shards]], 1).ravel())
        return Place(np.array([first * self.after.lap_size])).toggled(np.concatenate(used)), rests

    def _unread(self, lap: int, owed: Ints, earlier: Rests, rests: dict[tuple[int, int], tuple[Rest, ...]]) -> Ints:
        """The unread rows of each shard at the new length. Those of begun shards are added to `rests`."""
        place, bounds = self.position.places[self.before.name], self.before.shards.bounds
        shards, spots = self._order(self.before, lap)
        unused_before = place.unused_before_each(spots)
        counts = np.diff(np.searchsorted(owed, bounds))
        counts[shards] += np.diff(unused_before)
        is_untouched = counts == np.diff(bounds)
        is_untouched[[shard for own, shard in earlier if own == lap]] = False
        unread = np.where(is_untouched, np.diff(self.after.shards.bounds), 0)
        for turn in np.flatnonzero((counts[shards] > 0) & ~is_untouched[shards]).tolist():
            shard = int(shards[turn])
            unused = spelled(place.between(int(spots[turn]), int(spots[turn + 1]))) - spots[turn + 1]
            own = owed[slice(*np.searchsorted(owed, bounds[shard : shard + 2]))] - bounds[shard + 1]
            chain = (*earlier.get((lap, shard), ()), Rest.of(self.old_length, np.concatenate([unused, own])))
            unread[shard] = self.rows_left(self.after.number, shard, Lap.of(self.position.seed, lap, chain))
            rests[lap, shard] = chain
        return unread

    def _order(self, corpus: Corpus, lap: int) -> tuple[Ints, Ints]:
        """The lap's shards that have rows, in order, and the spot where each starts, with the lap's end last."""
        starts, stops, _ = corpus.laps(self.position.seed, lap, lap + 1)
        return corpus.shard_of(starts), lap * corpus.lap_size + np.concatenate([[0], np.cumsum(stops - starts)])
