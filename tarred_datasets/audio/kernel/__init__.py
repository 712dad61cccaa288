"""The compiled kernel, which reads, checks, decodes and pads a whole batch in one call, without the GIL.

It is optional, and explains nothing. Whatever it declines is written again without it, which gives the same samples or
the error.
"""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tarred_datasets.engine.deferred import Array, Deferred, Stack, write_row
from tarred_datasets.errors import ConfigError, DecodeError
from tarred_datasets.storage.member import Extent, Member

try:
    from tarred_datasets.audio.kernel import _native
except ImportError:  # There was no compiler at the install.
    _native = None  # type: ignore[assignment]

U8, S16, S24, S32, F32, F64, FLAC = range(7)  # kernel.h has the same two lists.
_DONE, _DECLINED, _MALFORMED = range(3)

Work: TypeAlias = tuple[int, int, int, int, int, int]
"""The coding and the values to write; and for FLAC its bits and rate, the samples to skip, and all its samples."""

Job: TypeAlias = tuple[Extent, Work]

OpusDecoder: TypeAlias = tuple[int, int, int, int, int, int]
"""The addresses of libopus's function and state; its rate, streams and channels; and the most frames in a packet."""

_MOST_IN_MEMORY = 16 << 20  # Bytes that are read for the kernel, where it cannot read them itself.

_thread = threading.local()


@functools.cache
def variant() -> str | None:
    """The code in use: "avx2", "portable", or None without the kernel."""
    chosen = os.environ.get("TARRED_KERNEL") or "on"
    if chosen not in ("on", "portable", "off"):
        raise ConfigError(f"TARRED_KERNEL must be on, portable or off, got {chosen!r}")
    if _native is None or chosen == "off":
        return None
    return "avx2" if chosen == "on" and _native.has_avx2() else "portable"


def memory_file_callbacks() -> tuple[int, int, int, int]:
    """The addresses of libsndfile's size, seek, read and tell for a file that is an address, a size and a position."""
    return _native.memory_file_callbacks()


class KernelClip(Deferred):
    """Samples that lie in `size` bytes from `start` of a member. Without `work`, the kernel does not cover them."""

    __slots__ = ("member", "shape", "size", "start", "work")
    member: Member
    start: int
    size: int
    work: Work | None

    def write_without_kernel(self, out: Array) -> None:
        raise NotImplementedError

    def write(self, out: Array) -> None:
        job = self._job() if variant() else None
        if job is None and variant() and self.work and self.size <= _MOST_IN_MEMORY:
            data = self.member.read(self.start, self.size)
            job = (data, 0, len(data), -1, 0, len(data)), self.work
        self._finish(_fill((job,), out, 0)[0] if job else _DECLINED, out)

    def write_batch(self, items: Sequence[Any], batch: Array, padding: float) -> None:
        if not fills(batch):
            return super().write_batch(items, batch, padding)
        jobs = tuple([item._job() if isinstance(item, KernelClip) else None for item in items])
        fill_rows(items, jobs, batch, padding)

    def _job(self) -> Job | None:
        """It closes no descriptor, so the earlier jobs of a batch stay valid."""
        extent = self.work and self.member.extent(self.start, self.size)
        return (extent, self.work) if extent and self.work else None

    def _finish(self, outcome: int, out: Array) -> None:
        if outcome == _DECLINED:
            self.write_without_kernel(out)
        elif outcome == _MALFORMED:
            self.member.verify(self.member.crc)
            raise DecodeError(
                f"{self.member} has FLAC frames that are missing or out of order, or samples that are out of range. "
                "The clip is damaged or cut; replace it."
            )


def fills(batch: Array) -> bool:
    return bool(variant()) and batch.dtype == np.float32


def fill_rows(items: Sequence[Any] | Stack, jobs: tuple[Job | None, ...], batch: Array, padding: float) -> None:
    """Run each row's job. An item is asked for only where it has none, or the kernel leaves it."""
    outcomes = _fill(jobs, batch, padding)
    for row, outcome in enumerate(outcomes if any(outcomes) else ()):
        if jobs[row] is None:
            write_row(items[row], batch[row], padding)
        elif outcome != _DONE:
            items[row]._finish(outcome, batch[row, : len(items[row])])


def _fill(jobs: tuple[Job | None, ...], batch: Array, padding: float) -> bytes:
    spaces, name = vars(_thread), str(variant())
    if name not in spaces:
        spaces[name] = _native.workspace(name == "avx2")
    return _native.fill(spaces[name], jobs, batch, padding)


def fill_opus(decoder: OpusDecoder, packets: Sequence[bytes], skip: int, out: Array) -> bool:
    """Only where there is a `variant`. False if libopus refuses a packet, or they give too little."""
    return _native.fill_opus(decoder, tuple(packets), skip, out)
