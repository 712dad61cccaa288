"""The Loader's passes, ranks and arguments, and G8."""

import dataclasses
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
import torch
from helpers import LABELS, RATE, assert_same, corpus, flat, steps, torchrun

import tarred_datasets as td


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Clips long enough for their batches to use recycled buffers."""
    return corpus(tmp_path_factory.mktemp("data"), [30, 10], seconds=lambda index: 1 + index % 5 / 4)


def children():
    """The workers, which under forkserver are not children of this process."""
    return {psutil.Process(child.pid) for child in multiprocessing.active_children()}


def divide(samples):
    return 1 / 0


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_an_epoch_ends_with_its_last_batch_and_a_peek_is_harmless(data, options):
    reference = td.Loader(data.dataset(), batch_size=8, shuffle=True)
    epochs = [steps(reference) for _ in range(3)]
    loader = td.Loader(data.dataset(), batch_size=8, shuffle=True, **options)
    next(iter(loader))
    assert loader.steps_left == 4
    batches = iter(loader)
    assert [next(batches)[4].tolist() for _ in range(len(loader))] == epochs[0]
    assert loader.steps_left == 5
    assert steps(loader) == epochs[1] != epochs[0]
    batches = iter(loader)
    loader.sampler.set_epoch(0)
    assert steps(batches) == epochs[0]


def test_a_loader_leaves_its_dataset_alone(data):
    dataset = data.dataset(shuffle_n=1)
    list(td.Loader(dataset, batch_size=8, seed=5, rank=1, world_size=2))
    assert [sample[4] for sample in dataset] == [sample[4] for sample in data.dataset(shuffle_n=1)]


def test_ranks_come_from_arguments_then_the_dataset_then_the_launcher(data, monkeypatch):
    early = td.Loader(data.dataset(), batch_size=5)
    assert len(early) == 8
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert flat(steps(early)) == list(range(30, 40))
    split = data.dataset(global_rank=0, world_size=2)
    assert flat(steps(td.Loader(split, batch_size=5))) == list(range(20))
    assert len(td.Loader(split, batch_size=5, rank=0, world_size=1)) == 8


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_and_views_stay_valid_while_buffers_are_recycled(data, workers):
    loader = td.Loader(data.dataset(), batch_size=2, shuffle=True, num_workers=workers)
    kept, addresses = [], set()
    for step, (audio, lengths, _, _, ids) in enumerate(loader):
        addresses.add(audio.data_ptr())
        if step % 5 == 0:
            kept.append((audio[1, : lengths[1]].numpy()[::-1], int(ids[1])))
    assert len(addresses) < 16
    everything = list(loader) + list(loader)
    del loader
    gc.collect()
    for view, index in kept:
        assert_same(torch.from_numpy(view[::-1].copy()), data.audio(index))
    for audio, lengths, _, _, ids in everything:
        assert_same(audio[0, : lengths[0]], data.audio(int(ids[0])))


def awkward(samples):
    audio = samples[0][0]
    return {
        "same": [audio, audio],
        "strided": audio[::2],
        "half": audio.bfloat16(),
        "numpy": audio.numpy(),
        "none": audio[:0],
    }


def test_any_collated_value_survives_a_worker(data):
    loaders = [td.Loader(data.dataset(), batch_size=4, collate_fn=awkward, num_workers=workers) for workers in (0, 1)]
    assert_same(*map(list, loaders))


def test_a_subclasss_collation_is_used(data):
    class Counting(td.TarredAudioToCharDataset):
        def _collate_fn(self, batch):
            return len(super()._collate_fn(batch)[0])

    assert list(td.Loader(Counting(data.tars, data.manifest, LABELS, RATE), batch_size=32)) == [32, 8]


def test_a_users_error_keeps_its_type_and_its_traceback(data):
    with pytest.raises(ZeroDivisionError) as caught:
        list(td.Loader(data.dataset(), batch_size=4, num_workers=1, collate_fn=divide))
    assert "in divide" in caught.value.__notes__[0]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_nothing_outlives_a_loader(data, options):
    list(td.Loader(data.dataset(), batch_size=40, num_workers=1))  # A fork server, once started, stays.
    gc.collect()
    before = children(), psutil.Process().num_fds(), [(tar.stat().st_mtime_ns) for tar in data.tars]
    loader = td.Loader(data.dataset(), batch_size=4, **options)
    held = list(loader)[-1], next(iter(loader))
    del loader
    assert (children(), psutil.Process().num_fds(), [(tar.stat().st_mtime_ns) for tar in data.tars]) == before
    assert_same(held[1][0][0, :RATE], data.audio(0))


def test_a_killed_worker_is_an_error_and_the_next_pass_works(data):
    loader = td.Loader(data.dataset(), batch_size=2, num_workers=2, persistent_workers=True)
    before, batches = children(), iter(loader)
    next(batches)
    (children() - before).pop().kill()
    with pytest.raises(td.TarredError, match="killed by SIGKILL"):
        list(batches)
    assert flat(steps(loader)) == list(range(40))


@pytest.mark.parametrize(
    "method",
    ["fork", pytest.param("spawn", marks=pytest.mark.slow), pytest.param("forkserver", marks=pytest.mark.slow)],
)
def test_a_killed_trainer_leaves_no_worker_and_no_shared_memory(data, tmp_path, method):
    script = f"""
        import time, tarred_datasets as td
        def stall(samples):
            time.sleep(600 * (samples[0][4] > 0))
        if __name__ == "__main__":
            dataset = td.TarredAudioToCharDataset({str(data.manifest.parent)!r}, {str(data.manifest)!r}, None, 16000,
                                                  return_sample_id=True)
            for _ in td.Loader(dataset, batch_size=2, num_workers=2, collate_fn=stall,
                               multiprocessing_context={method!r}):
                print("training", flush=True)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    shared = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"training\n"
        family = psutil.Process(trainer.pid).children(recursive=True)
        trainer.send_signal(signal.SIGKILL)
        assert trainer.stdout.read() == b""  # It returns only when every process that inherited the pipe has ended.
    assert len(family) >= 2
    assert shared is None or set(os.listdir("/dev/shm")) <= shared


@pytest.mark.slow
def test_torchrun_finishes_on_uneven_shards(data, tmp_path):
    script = f"""
        import torch, torch.distributed as dist, tarred_datasets as td
        dist.init_process_group("gloo")
        dataset = td.TarredAudioToCharDataset({str(data.manifest.parent)!r}, {str(data.manifest)!r}, None, 16000,
                                              max_duration=1.8, return_sample_id=True, shuffle_n=8)
        for group in (None, dist.group.WORLD):
            seen = torch.zeros(len(dataset))
            for batch in td.Loader(dataset, batch_size=3, num_workers=1, group=group):
                step = torch.zeros(len(dataset)).index_fill(0, batch[4].long(), 1)
                dist.all_reduce(step)
                seen += step
            if dist.get_rank() == 0:
                print(seen.int().tolist())
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    assert torchrun(2, tmp_path / "train.py").stdout.splitlines() == [str([1] * 32)] * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_reaches_every_tensor(data, monkeypatch, workers):
    loader = td.Loader(data.dataset(), batch_size=8, pin_memory=True, num_workers=workers)
    expected = list(td.Loader(data.dataset(), batch_size=8))
    if not torch.cuda.is_available():
        with pytest.warns(UserWarning, match="no CUDA device"):
            assert_same(list(loader), expected)
        for name, result in {"is_available": True, "current_device": 0, "set_device": None}.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor.clone().share_memory_())
        monkeypatch.setattr(torch.Tensor, "is_pinned", torch.Tensor.is_shared)
    next(iter(loader))
    batches = list(loader)
    assert_same(batches, expected)
    assert all(tensor.is_pinned() for batch in batches for tensor in batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1, got 0"),
        ({"batch_size": 2, "rank": 2, "world_size": 2}, "rank must be below the world size 2, got 2"),
        ({"batch_size": 2, "rank": 0}, "Give rank and world_size together"),
        ({"batch_size": 2, "num_workers": -1}, "num_workers must be"),
        ({"batch_size": 2, "collate_fn": "pad"}, "collate_fn must be a function or None, got 'pad'"),
        ({}, "batch_size"),
    ],
)
def test_a_wrong_loader_argument_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        td.Loader(data.dataset(), **options)


def test_a_wrong_dataset_argument_is_named(data):
    for name in ("shard_strategy", "on_error", "parser"):
        with pytest.raises(ValueError, match=f"{name} must be one of .*, got 'other'"):
            data.dataset(**{name: "other"})
    with pytest.raises(TypeError, match="unexpected keyword argument 'sed'"):
        data.dataset(sed=1)
    with pytest.raises(IndexError):
        data.dataset()[40]
    with pytest.raises(KeyError, match="u40"):
        data.dataset().get("u40")


def dawdle(samples):
    time.sleep(0.02)
    return len(samples)


def dawdle_and_divide(samples):
    return dawdle(samples) / 0


@pytest.mark.parametrize("workers", [0, 1])
def test_stats_have_the_time_inside_next_and_none_of_the_loops(data, workers):
    loader = td.Loader(data.dataset(), batch_size=10, collate_fn=dawdle, num_workers=workers)
    assert loader.stats.waited == 0
    for _ in range(2):  # Each pass counts from nothing.
        batches, inside, before = iter(loader), 0, 0
        for _ in range(len(loader)):
            asked = time.perf_counter()
            next(batches)
            inside += time.perf_counter() - asked
            assert before + (0 if workers else 0.02) < loader.stats.waited <= inside
            before = loader.stats.waited
            time.sleep(0.03)
        assert (list(batches), loader.stats.waited) == ([], before)
        assert before > 0.02


def test_a_wait_that_ends_in_an_error_counts_and_giving_up_a_pass_does_not(data):
    failing = td.Loader(data.dataset(), batch_size=10, collate_fn=dawdle_and_divide)
    with pytest.raises(ZeroDivisionError):
        next(iter(failing))
    assert failing.stats.waited > 0.02

    loader = td.Loader(data.dataset(), batch_size=10)
    batches = iter(loader)
    next(batches)
    waited = loader.stats.waited
    batches.close()
    assert loader.stats.waited == waited


def test_stats_are_made_and_compared_without_the_waiting_time(data):
    loader = td.Loader(data.dataset(), batch_size=10)
    list(loader)
    stats = loader.stats
    assert stats == type(stats)({}, [], 0, 0) == dataclasses.replace(stats, waited=99)
