"""Which rank of how many this process is."""

import os
from typing import Any, NamedTuple

import torch.distributed as dist

from tarred_datasets import arguments
from tarred_datasets.errors import ConfigError

# Set by torchrun and Lightning, Open MPI, MVAPICH, MPICH and Intel MPI, and srun. An inner launcher comes first.
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")

GROUP_REMEDY = "Call torch.distributed.init_process_group() before reading, or pass rank and world_size."


class Ranks(NamedTuple):
    rank: int
    world_size: int


def given(rank: int | None, world_size: int | None, group: Any) -> Ranks | None:
    """The ranks that the arguments state, if they state any."""
    if group is not None:
        if rank is not None or world_size is not None:
            raise ValueError("Give either group, or rank and world_size, not both")
        rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError(f"Give rank and world_size together, got rank={rank!r} and world_size={world_size!r}")
    world_size = arguments.whole("world_size", world_size, 1)
    return Ranks(arguments.rank_in("rank", rank or 0, world_size), world_size)


def launched() -> Ranks | None:
    """The ranks of torch.distributed or, before it is initialised, of the launcher."""
    return _of_group() or _of_environment()


class RankFinder:
    """Looks the ranks up anew each time, since a script may ask for a length before its trainer makes the group.

    `RANK` and `WORLD_SIZE` only stand in until then: Kubeflow, for one, counts pods in them and not processes.
    What was found is remembered, so that a state can still be saved after the trainer has cleaned up.
    """

    def __init__(self, stated: Ranks | None) -> None:
        self._stated = stated
        self._group: Ranks | None = None
        self._environment: Ranks | None = None

    def find(self) -> Ranks | None:
        if self._stated:
            return self._stated
        self._group = _of_group() or self._group
        if self._group:
            return self._group
        self._environment = _of_environment() or self._environment
        return self._environment

    def own(self) -> Ranks:
        return self.find() or Ranks(0, 1)

    def require(self, began_as: Ranks) -> None:
        """Raise if the ranks have changed in the middle of a pass."""
        if (now := self.own()) != began_as:
            raise ConfigError(
                f"This pass began as rank {began_as.rank} of {began_as.world_size}, but the process is now rank "
                f"{now.rank} of {now.world_size}, so it would read the wrong share. Start the pass after "
                "init_process_group(), or give the Loader rank and world_size."
            )


def unsplit_notice(remedy: str) -> dict[str, str]:
    """The warning, by its topic, for a reader without ranks in one of several processes. Empty for a lone process."""
    group = _of_group()
    count, evidence = (group.world_size, "the process group") if group else _launcher_size()
    if count < 2:
        return {}
    return {
        "unsplit": f"This is one of {count} processes, going by {evidence}, but it has no rank, so each of them reads "
        f"all of the data. {remedy} If that is intended, pass world_size=1."
    }


def _of_group() -> Ranks | None:
    if dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return None


def _of_environment() -> Ranks | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not (rank and world_size):
        return None
    try:
        return given(int(rank), int(world_size), None)
    except ValueError as error:
        raise ConfigError(
            f"The variables RANK={rank} and WORLD_SIZE={world_size} give no rank ({error}). Correct them, or pass "
            "rank and world_size."
        ) from None


def _launcher_size() -> tuple[int, str]:
    """How many processes a launcher says that it started, and in which variable."""
    names = list(_SIZE_VARIABLES)
    # A lone process in a batch script has SLURM_NTASKS too, but it is always task 0.
    if os.environ.get("SLURM_PROCID", "0") != "0":
        names.append("SLURM_NTASKS")
    for name in names:
        if (value := os.environ.get(name, "")).isdecimal():
            return int(value), name
    return 1, ""
