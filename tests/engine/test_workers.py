"""Workers that are stuck, signalled, abandoned or unable to start."""

import logging
import multiprocessing
import os
import signal
import sys
import textwrap
import threading
from functools import partial

import pytest
import torch
from helpers import corpus, flat, run, steps

import tarred_datasets as td
from tarred_datasets.engine.loader import patience, transport


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("data"), [10, 10])


@pytest.fixture
def gate():
    """A pipe, which unlike an Event survives the killing of a process that waits on it."""
    reading, writing = multiprocessing.Pipe(duplex=False)
    with reading, writing:
        yield reading, writing


@pytest.fixture
def pretend_gpu(monkeypatch):
    for name, result in {"is_available": True, "current_device": 0, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)


def stuck_at(data, index, gate, **options):
    def transform(sample, context):
        if sample[4] == index:
            gate[0].poll(None)
        return sample

    return td.Loader(data.dataset(transform=transform), batch_size=2, multiprocessing_context="fork", **options)


def signalled(number, sample, context):
    signal.raise_signal(number)
    return sample


def fails_at_four(sample, context):
    return 1 / 0 if sample[4] == 4 else sample


def spent(*_):
    return next(iter(()))


def run_script(data, folder, body, **options):
    head = f"""
        import multiprocessing, os, signal, tarred_datasets as td
        dataset = td.TarredAudioToCharDataset({str(data.manifest.parent)!r}, {str(data.manifest)!r}, None, 16000)
    """
    (folder / "train.py").write_text(textwrap.dedent(head) + textwrap.dedent(body))
    return run(sys.executable, folder / "train.py", **options)


def test_a_timeout_names_the_worker_and_its_samples(data, gate):
    loader = stuck_at(data, 1, gate, num_workers=2, timeout=0.05)
    keys = ", ".join(loader.plan().keys(0))
    with pytest.raises(td.TarredError, match=rf"worker 0 \(pid \d+\) timed out .* step 0 .* {keys}\.") as caught:
        list(loader)
    assert isinstance(caught.value, RuntimeError)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("timeout", [-1, "5", float("nan")])
def test_a_wrong_timeout_is_named(data, timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        td.Loader(data.dataset(), batch_size=2, timeout=timeout)


def test_a_late_batch_is_logged_and_still_delivered(data, gate, monkeypatch):
    loader = stuck_at(data, 7, gate, num_workers=2)
    awaited = f"step 3 of epoch 0, whose samples are {', '.join(loader.plan().keys(3))}."

    class Opener(logging.Handler):
        def emit(self, record):
            if "Loader worker 1 " in record.getMessage() and awaited in record.getMessage():
                gate[1].send(None)

    monkeypatch.setattr(patience, "_FIRST_LOG", 0.01)
    monkeypatch.setattr(patience.logger, "handlers", [Opener()])
    assert flat(steps(loader)) == list(range(20))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_worker_neither_runs_the_trainers_handler_nor_dies(data, tmp_path, number):
    dataset = data.dataset(transform=partial(signalled, number))
    before = signal.signal(number, lambda *_: (tmp_path / str(os.getpid())).touch())
    try:
        assert flat(steps(td.Loader(dataset, batch_size=2, num_workers=1))) == list(range(20))
        signal.raise_signal(number)
    finally:
        signal.signal(number, before)
    assert os.listdir(tmp_path) == [str(os.getpid())]


@pytest.mark.slow
def test_a_script_with_a_handler_and_unfinished_passes_exits_quietly(data, tmp_path):
    body = """
        def peek(**options):
            batches = iter(td.Loader(dataset, batch_size=2, **options))
            next(batches)
            return batches
        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, lambda *_: print("saved"))
            held = [peek(), peek(num_workers=1), peek(num_workers=1, persistent_workers=True), iter(dataset)]
            next(held[-1])
    """
    done = run_script(data, tmp_path, body)
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_missing_main_guard_is_named(data, tmp_path, method):
    body = f"""
        dataset.ballast = bytes(1 << 20)  # More than a pipe holds.
        list(td.Loader(dataset, batch_size=2, num_workers=1, multiprocessing_context={method!r}))
    """
    last = run_script(data, tmp_path, body, check=False).stderr.splitlines()[-1]
    assert 'if __name__ == "__main__":' in last
    assert "memory" not in last


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_outlast_a_handled_sigterm_to_the_whole_job(data, tmp_path, method):
    body = f"""
        import time
        if __name__ == "__mp_main__" and {method!r} == "spawn":
            os.kill(os.getpid(), signal.SIGTERM)  # While the worker starts.
        def slowly(samples):
            time.sleep(0.05)
            return len(samples)
        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, lambda *_: None)
            batches = iter(td.Loader(dataset, batch_size=2, num_workers=1, collate_fn=slowly,
                                     multiprocessing_context={method!r}))
            first = next(batches)
            os.killpg(os.getpid(), signal.SIGTERM)
            print(first + sum(batches))
    """
    assert run_script(data, tmp_path, body, start_new_session=True).stdout == "20\n"


@pytest.mark.slow
def test_a_timeout_covers_a_worker_that_is_stuck_as_it_starts(data, tmp_path):
    body = """
        if __name__ == "__mp_main__":
            signal.pause()
        dataset.ballast = bytes(1 << 20)  # More than a pipe holds.
        list(td.Loader(dataset, batch_size=2, num_workers=1, timeout=0.2, multiprocessing_context="spawn"))
    """
    assert "timed out after 0.2 s" in run_script(data, tmp_path, body, check=False).stderr.splitlines()[-1]


def test_a_worker_that_sigterm_kills_is_told_of_handlers(data):
    dataset = data.dataset(transform=partial(signalled, signal.SIGTERM))
    with pytest.raises(td.TarredError, match=r"killed by SIGTERM\. To outlast it, install a handler"):
        list(td.Loader(dataset, batch_size=2, num_workers=1))


@pytest.mark.slow
def test_a_worker_that_ends_after_its_fork_server_is_not_taken_for_one_without_a_main_guard(data, tmp_path):
    body = """
        def kill_both(samples):
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        if __name__ == "__main__":
            list(td.Loader(dataset, batch_size=2, num_workers=1, collate_fn=kill_both,
                           multiprocessing_context="forkserver"))
    """
    assert "and so did the fork server" in run_script(data, tmp_path, body, check=False).stderr.splitlines()[-1]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_what_cannot_be_pickled_for_a_worker_is_named(data, method):
    options = {"batch_size": 2, "num_workers": 2, "multiprocessing_context": method}
    loaders = {
        "<lambda>": td.Loader(data.dataset(transform=lambda sample, context: sample), **options),
        "_thread.lock": td.Loader(data.dataset(), collate_fn=partial(spent, threading.Lock()), **options),
    }
    for culprit, loader in loaders.items():
        with pytest.raises(td.ConfigError, match=rf"cannot be pickled \(.*{culprit}.*top level of a module"):
            list(loader)
    assert not multiprocessing.active_children()


def test_an_infinite_timeout_is_no_limit(data):
    assert flat(steps(td.Loader(data.dataset(), batch_size=2, num_workers=1, timeout=float("inf")))) == list(range(20))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_is_explained(data, workers):
    with pytest.raises(RuntimeError, match="StopIteration was raised while loading"):
        list(td.Loader(data.dataset(transform=spent), batch_size=2, num_workers=workers))
    with pytest.raises(RuntimeError, match="StopIteration was raised while collating"):
        list(td.Loader(data.dataset(), batch_size=2, num_workers=workers, collate_fn=spent))


def test_the_pinning_thread_of_a_held_peek_never_reads_from_a_worker(data, pretend_gpu, monkeypatch):
    threads, receive = set(), transport.Receiver.receive
    monkeypatch.setattr(transport.Receiver, "receive", lambda self: threads.add(threading.get_ident()) or receive(self))
    loader = td.Loader(data.dataset(), batch_size=2, num_workers=2, persistent_workers=True, pin_memory=True)
    peek = iter(loader)
    next(peek)
    assert flat(steps(loader)) == list(range(20))
    assert threads == {threading.get_ident()}


def test_pinning_delivers_every_batch_before_a_failing_one(data, pretend_gpu):
    dataset = data.dataset(transform=fails_at_four)
    batches = iter(td.Loader(dataset, batch_size=2, num_workers=1, pin_memory=True))
    assert [next(batches)[4].tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    with pytest.raises(ZeroDivisionError):
        next(batches)
