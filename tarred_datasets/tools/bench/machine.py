"""What the system tells of where the bytes that we read came from."""

import multiprocessing
import os
from collections.abc import Iterable
from pathlib import Path

from tarred_datasets.storage.files import File


class Traffic:
    """Counts the bytes that this process, or the workers that it starts, read from now on."""

    def __init__(self, shards: Iterable[File | None]) -> None:
        self._origins = [shard.origin for shard in shards if shard is not None and shard.origin is not None]
        self._cached = self._cached_bytes()
        self._children = set(multiprocessing.active_children())
        self._own = _bytes_read(os.getpid())

    def cold_share(self) -> float | None:
        """The part that came from a disk or a server, if the system tells. Ask while the workers still live."""
        if self._own is None:
            return None
        if workers := set(multiprocessing.active_children()) - self._children:
            counts = [_bytes_read(worker.pid) for worker in workers]
        else:
            counts = [_bytes_read(os.getpid()), (-self._own[0], -self._own[1])]
        read = sum(own[0] for own in counts if own)
        from_disk = sum(own[1] for own in counts if own)
        fetched = sum(max(now - before, 0) for now, before in zip(self._cached_bytes(), self._cached, strict=True))
        return min((from_disk + fetched) / read, 1.0) if read else None

    def _cached_bytes(self) -> list[int]:
        return [origin.space.taken_by(origin.key) for origin in self._origins]


def _bytes_read(process: int | None) -> tuple[int, int] | None:
    """All of them, and those that the page cache did not have."""
    try:
        counts = dict(line.split(": ") for line in Path(f"/proc/{process}/io").read_text().splitlines())
    except OSError:
        return None
    return int(counts["rchar"]), int(counts["read_bytes"])
