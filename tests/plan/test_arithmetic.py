"""The integer helpers."""

import itertools
import math

import numpy as np

from tarred_datasets.arithmetic import equal_cut, equal_part
from tarred_datasets.plan.bounds import spare_weight_between
from tarred_datasets.plan.limits import FULL_BATCH
from tarred_datasets.plan.setup import Setup


def test_equal_parts_are_those_of_numpy():
    for total, parts in itertools.product(range(20), range(1, 8)):
        sizes = [len(part) for part in np.array_split(range(total), parts)]
        assert [equal_part(total, number, parts) for number in range(parts)] == sizes
        assert [equal_cut(total, number, parts) for number in range(parts + 1)] == [0, *itertools.accumulate(sizes)]


def test_the_spare_weight_is_a_little_over_the_logarithm_of_the_limits():
    caps = Setup(batch_duration=60)
    for smallest, largest in itertools.combinations([*range(1, 60), 5000, FULL_BATCH], 2):
        assert 0 <= spare_weight_between(smallest, largest, caps) / FULL_BATCH - math.log(largest / smallest) < 0.3
