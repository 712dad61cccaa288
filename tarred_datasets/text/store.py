"""Our own token format: `X.tokens.npy` holds sequences end to end, and `X.borders.npy` where each starts and ends.

In translation data, sources and targets alternate.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.manifest.members import Members
from tarred_datasets.reader.arrays import Array
from tarred_datasets.shards.cache import Cache
from tarred_datasets.shards.files import Member, OpenFiles
from tarred_datasets.shards.patterns import Paths
from tarred_datasets.text.chunks import describe_npy, read_npy

TOKENS, BORDERS = ".tokens.npy", ".borders.npy"


class TokenStore:
    """Chunk i's sequences start and end at `borders(i)`. All borders are gathered into one mapped table."""

    def __init__(self, paths: Paths, cache: Cache, strict: bool) -> None:
        self.members = Members(paths, (TOKENS,), cache, strict)
        self._stored = self.members.derive("borders", strict, lambda: self._gather(paths, cache, strict))
        table = self._stored.table
        self._layout = list(zip(table["start"].to_pylist(), map(np.dtype, table["type"].to_pylist()), strict=True))
        self.counts: Array = np.maximum(np.diff(table["borders"].chunk(0).offsets.to_numpy()) - 1, 0)
        if unreadable := int(np.count_nonzero(self.counts == 0)):
            self.members.filtered["unreadable_chunks"] = unreadable
        self._views: dict[int, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_views": {}}

    def borders(self, chunk: int) -> Array:
        if chunk not in self._views:
            self._views[chunk] = self._stored.table["borders"][chunk].values.to_numpy()
        return self._views[chunk]

    def lengths(self) -> Array:
        """The tokens of every sequence."""
        return np.concatenate([np.diff(self.borders(chunk)).astype(np.int32) for chunk in range(len(self.counts))])

    def read(self, chunk: int, member: Member, first: int, stop: int) -> Array:
        start, dtype = self._layout[chunk]
        return np.frombuffer(member.read(start + first * dtype.itemsize, (stop - first) * dtype.itemsize), dtype)

    def _gather(self, paths: Paths, cache: Cache, strict: bool) -> pa.Table:
        sidecars = Members(paths, (BORDERS,), cache, strict)
        numbers = {(sidecars.places.item(n, 0), name.removesuffix(BORDERS)): n for n, name in enumerate(sidecars.names)}
        starts, types, borders = [], [], []
        with OpenFiles() as files:
            for chunk, name in enumerate(self.members.names):
                member, sidecar = (
                    self.members.open(chunk, files),
                    numbers.get((self.members.places.item(chunk, 0), name.removesuffix(TOKENS))),
                )
                try:
                    if sidecar is None:
                        raise ShardError(f"{member} has no {BORDERS} beside it. Pack the text again.")
                    (start, dtype, count), own = (
                        describe_npy(member),
                        read_npy(sidecars.open(sidecar, files)).astype(np.int64),
                    )
                    if len(own) < 2 or own[0] or own[-1] != count or (np.diff(own) <= 0).any():
                        raise DecodeError(f"{member} does not fit its borders. Pack the text again.")
                except (ShardError, DecodeError):
                    if strict:
                        raise
                    start, dtype, own = 0, np.dtype("u1"), np.zeros(0, np.int64)
                starts.append(start)
                types.append(dtype.str)
                borders.append(own)
        return pa.table({"start": starts, "type": types, "borders": pa.array(borders, pa.large_list(pa.int64()))})
