"""From the epochs of small data to a course, for a run that began with those and now needs one."""

import numpy as np

from tarred_datasets.plan.course.corpus import Corpus
from tarred_datasets.plan.course.places import Place, edges_of
from tarred_datasets.plan.hashing import Ints


def place_of(corpus: Corpus, seed: int | None, uses: Ints) -> Place:
    """The place at which each row has been used so many times: its spots in its first so many laps."""
    first, stop = int(uses.min()), int(uses.max())
    start = Place(np.array([first * corpus.lap_size]))
    if first == stop:
        return start
    laps = corpus.laps(seed, first, stop)
    rows = corpus.rows_in(laps.starts, laps.stops) - corpus.first_row
    is_used = uses[rows] > np.repeat(laps.occurrences, laps.stops - laps.starts)
    return start.toggled(edges_of(np.flatnonzero(is_used) + start.first))
