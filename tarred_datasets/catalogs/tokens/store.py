"""Our own token format: `X.tokens.npy` holds sequences end to end, and `X.borders.npy` where each starts and ends.

In translation data, sources and targets alternate. Since version 2, a chunk may have `X.mask.npy`, which is
`np.packbits` of one bool per token, true for a label; and `X.ids.json`, a list with the ID of each document or pair.
A chunk without a mask is all labels. Only a pack that keeps every pair has sequences without a token.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.members import Members
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.npy import confirm_header, describe_npy, read_npy
from tarred_datasets.formats.shard_lists import ShardList
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

TOKENS, BORDERS, MASK, IDS = ".tokens.npy", ".borders.npy", ".mask.npy", ".ids.json"


class TokenStore:
    """Chunk i's sequences start and end at `borders(i)`. All borders are gathered into one mapped table."""

    def __init__(self, shards: ShardList, storage: Storage, strict: bool) -> None:
        self.members = Members(shards, (TOKENS,), storage, strict)
        self._stored = self.members.derive(
            "borders", strict, lambda: self._gather(Members(shards, (BORDERS,), storage, strict), strict)
        )
        table = self._stored.table
        self._layout = list(zip(table["start"].to_pylist(), map(np.dtype, table["type"].to_pylist()), strict=True))
        self.counts: Array = np.maximum(np.diff(table["borders"].chunk(0).offsets.to_numpy()) - 1, 0)
        if unreadable := int(np.count_nonzero(self.counts == 0)):
            self.members.filtered["unreadable_chunks"] = unreadable
        self._views: dict[int, Array] = {}
        self._confirmed: set[int] = set()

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
        if chunk not in self._confirmed:
            confirm_header(member, start, dtype, int(self.borders(chunk)[-1]))
            self._confirmed.add(chunk)
        return np.frombuffer(member.read(start + first * dtype.itemsize, (stop - first) * dtype.itemsize), dtype)

    def _gather(self, sidecars: Members, strict: bool) -> pa.Table:
        numbers = {(sidecars.places.item(n, 0), name.removesuffix(BORDERS)): n for n, name in enumerate(sidecars.names)}

        def layout(member: Member, sidecar: Member) -> tuple[int, str, Array]:
            start, dtype, count = describe_npy(member)
            borders = read_npy(sidecar).astype(np.int64)
            if len(borders) < 2 or borders[0] or borders[-1] != count or (np.diff(borders) < 0).any():
                raise DecodeError(f"{member} does not fit its borders. Pack the text again.")
            return start, dtype.str, borders

        def describe(chunk: int, files: OpenFiles) -> tuple[int, str, Array]:
            member = self.members.open(chunk, files)
            sidecar = numbers.get((self.members.places.item(chunk, 0), member.name.removesuffix(TOKENS)))
            try:
                if sidecar is None:
                    raise DecodeError(f"{member} has no {BORDERS} beside it. Pack the text again.")
                try:
                    return layout(member, sidecars.open(sidecar, files))
                except DecodeError:
                    if member.crc is None:
                        raise
                member.verify(member.crc)  # The header was read unchecked. This replaces a copy that arrived damaged.
                return layout(member, sidecars.open(sidecar, files))
            except (DecodeError, ChecksumMismatch):
                if strict:
                    raise
                return 0, "u1", np.zeros(0, np.int64)

        starts, types, borders = zip(*self.members.each(describe), strict=True)
        return pa.table({"start": starts, "type": types, "borders": pa.array(borders, pa.large_list(pa.int64()))})
