"""The planner of release 0.1.0, for the runs that began under it."""

from dataclasses import replace
from functools import cached_property

from tarred_datasets.plan.deal import Deal
from tarred_datasets.plan.order import Population
from tarred_datasets.plan.planner import Planner


class Planner1(Planner):
    """It draws no strata, never checks its bound on the steps, and pools the whole epoch as its last resort."""

    @cached_property
    def _drawn(self) -> Population:
        return self.population

    def _enough_steps(self, steps: int, heaviest: int) -> int:
        return steps

    def _fit_epoch(self, deal: Deal) -> Deal:
        """An epoch that overran its steps was an error, except without `equal_steps`, where its batches must stay."""
        return super()._fit_epoch(deal) if self.setup.equal_steps else self._first_that_fits(deal, may_reuse_probe=True)

    def _pooled(self, deal: Deal) -> Deal:
        return replace(deal, pooled=True)
