"""Copies batches into page-locked memory, from which a GPU can fetch them while it computes."""

import copy
import dataclasses
from collections.abc import Generator, Iterator, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from tarred_datasets.engine.reading.stats import Report


def pinned(results: Iterator[tuple[Any, Report]], ahead: bool) -> Generator[tuple[Any, Report], None, None]:
    """Pin each batch; with `ahead`, on a thread that stays one batch in front of the trainer.

    The thread only copies. Results are received by the caller's thread, so an abandoned pass never uses a worker's
    socket, and ending a pass never waits for a worker.

    torch's own pinned allocator is used, not our buffers: only it knows when a non-blocking copy has ended.
    """
    if not ahead:
        for result in results:
            yield _pin_result(result)
        return
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(torch.cuda.current_device(),)) as thread:
        coming = _begin_next(results, thread)
        while coming is not None:
            result = coming.result()
            coming = _begin_next(results, thread)
            yield result


def _begin_next(results: Iterator[tuple[Any, Report]], thread: ThreadPoolExecutor) -> Future[tuple[Any, Report]] | None:
    """Start to pin the next result. An error in getting it is kept for its turn, after the batch before it."""
    try:
        result = next(results, None)
    except Exception as error:
        failed: Future[tuple[Any, Report]] = Future()
        failed.set_exception(error)
        return failed
    return None if result is None else thread.submit(_pin_result, result)


def _pin_result(result: tuple[Any, Report]) -> tuple[Any, Report]:
    batch, report = result
    return _pin(batch), report


def _pin(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, MutableMapping):
        mapping = copy.copy(value)
        mapping.update({key: _pin(item) for key, item in value.items()})
        return mapping
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(_pin, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, _pin(getattr(value, field.name)))  # It may be frozen.
        return record
    return value
