"""How often the epochs of a population have used each row."""

import numpy as np

from tarred_datasets.plan.hashing import Ints
from tarred_datasets.plan.mixing import Mixture
from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.sampling import Sampled


def uses_before(planner: Planner, epoch: int) -> Ints:
    """By all epochs before this one."""
    population = planner.population
    if isinstance(population, Sampled):
        uses = np.zeros(population.rows, np.int64)
        for earlier in range(epoch):
            uses += uses_in(planner.order(earlier, 0), population.rows)
        return uses
    if isinstance(population, Mixture):
        return population.uses_before(planner.setup.order_seed, epoch)
    return np.full(population.rows, epoch, np.int64)


def uses_in(draws: Ints, rows: int) -> Ints:
    return np.bincount(draws % rows, minlength=rows)
