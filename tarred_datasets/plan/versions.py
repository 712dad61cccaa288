"""Every planner that has been released, by the version that stored states name it by.

A state only counts batches, so it means something only to the planner that made them. A change to any plan therefore
needs a new entry here, beside the old ones. A resumed run keeps its planner, and a new run takes the newest.
"""

from tarred_datasets.plan.planner import Planner
from tarred_datasets.plan.planner_1 import Planner1

PLANNERS: dict[int, type[Planner]] = {1: Planner1, 2: Planner}


def newest_planner() -> type[Planner]:
    return PLANNERS[max(PLANNERS)]


def version_of(planner: type[Planner]) -> int:
    return next(version for version, known in PLANNERS.items() if known is planner)
