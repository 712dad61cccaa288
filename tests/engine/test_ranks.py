"""Where ranks come from when nobody states them, and the warning when there are none."""

import warnings

import pytest
import torch.distributed as dist
from helpers import corpus, flat, steps
from torch.utils.data import DataLoader

import tarred_datasets as td

LAUNCHERS = {
    "srun": {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
    "a later Slurm task": {"SLURM_NTASKS": "4", "SLURM_PROCID": "2"},
    "Open MPI": {"OMPI_COMM_WORLD_SIZE": "4"},
    "MPICH": {"PMI_SIZE": "4"},
    "Lightning": {"WORLD_SIZE": "4", "LOCAL_RANK": "1", "NODE_RANK": "0"},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("data"), [5] * 8)


def launch(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def join_group(monkeypatch, rank, world_size):
    for name, result in {"is_initialized": True, "get_rank": rank, "get_world_size": world_size}.items():
        monkeypatch.setattr(dist, name, lambda *_, result=result: result)


def warnings_of_two_passes(loader):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(loader), list(loader)
    return [str(warning.message) for warning in caught if "reads all of the data" in str(warning.message)]


def test_a_group_beats_the_variables_that_were_seen_before_it_and_is_remembered(data, monkeypatch):
    launch(monkeypatch, RANK="1", WORLD_SIZE="2")
    loader = td.Loader(data.dataset(), batch_size=5)
    assert len(loader) == 4
    next(iter(loader))
    with monkeypatch.context() as patch:
        join_group(patch, 5, 8)
        assert loader.steps_left == 1
        assert flat(steps(loader)) == list(range(25, 30))
    assert len(loader) == 1


def test_a_pass_does_not_go_on_under_other_ranks(data, monkeypatch):
    batches = iter(td.Loader(data.dataset(), batch_size=5))
    next(batches)
    join_group(monkeypatch, 1, 2)
    with pytest.raises(td.ConfigError, match="began as rank 0 of 1, but the process is now rank 1 of 2"):
        next(batches)


@pytest.mark.parametrize("variables", LAUNCHERS.values(), ids=LAUNCHERS)
def test_a_launcher_without_a_group_is_warned_of_once(data, monkeypatch, variables):
    launch(monkeypatch, **variables)
    (message,) = warnings_of_two_passes(td.Loader(data.dataset(), batch_size=5))
    assert "one of 4 processes" in message
    assert not warnings_of_two_passes(td.Loader(data.dataset(), batch_size=5, world_size=1))
    join_group(monkeypatch, 1, 4)
    assert not warnings_of_two_passes(td.Loader(data.dataset(), batch_size=5))


def test_a_lone_process_in_a_batch_script_is_not_warned(data, monkeypatch):
    launch(monkeypatch, SLURM_NTASKS="4", SLURM_PROCID="0")
    assert not warnings_of_two_passes(td.Loader(data.dataset(), batch_size=5))


@pytest.mark.parametrize("grouped", [False, True])
def test_a_plain_dataloader_without_ranks_is_warned_once(data, monkeypatch, grouped):
    if grouped:
        join_group(monkeypatch, 1, 2)
    else:
        launch(monkeypatch, RANK="1", WORLD_SIZE="2")
    for world_size, count in [(0, 1), (1, 0), (2, 0)]:
        dataset = data.dataset(world_size=world_size)
        assert len(warnings_of_two_passes(DataLoader(dataset, 5, collate_fn=dataset.collate_fn))) == count


def test_watch_warns_without_ranks(data, monkeypatch, tmp_path):
    launch(monkeypatch, **LAUNCHERS["srun"])
    with pytest.warns(UserWarning, match="one of 4 processes"):
        list(td.watch(tmp_path, timeout=0.01, poll=0.01, on_timeout="stop"))


@pytest.mark.parametrize("rank", ["4", "-1", "first"])
def test_variables_that_give_no_rank_are_named(data, monkeypatch, rank):
    launch(monkeypatch, RANK=rank, WORLD_SIZE="4")
    with pytest.raises(td.ConfigError, match=f"The variables RANK={rank} and WORLD_SIZE=4 give no rank"):
        len(td.Loader(data.dataset(), batch_size=5))
