"""The join of manifest lines with tar members: a row for each line, in shard order and then manifest order."""

import bisect
import struct
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.catalogs.nemo.layout import ABSENT, AMBIGUOUS, NOT_GIVEN, Layout
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog, ListedRows
from tarred_datasets.catalogs.nemo.manifest import AudioManifest
from tarred_datasets.catalogs.nemo.matching import Mismatch, match_with_links
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.engine.recent import Recent
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.shard_lists import ShardList, row_picks
from tarred_datasets.formats.tar_index import index_of, indexes_of
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.member_columns import NO_CRC, MemberColumns

_REMEMBERED_SHARDS = 1024  # At 24 bytes a line, that is 48 MB for shards of 2,000.
_SPAN = struct.Struct("3q")  # The start, the size, and the CRC-32 or `NO_CRC`.


class _Joined(NamedTuple):
    """Where one shard's lines are, in manifest order, and what is wrong with those that are nowhere."""

    file: File
    spans: bytes  # A `_SPAN` for each line.
    faults: dict[int, Mismatch]
    damage: str
    is_sound: bool


class ManifestTars(ListedCatalog):
    """A tar is indexed when one of its rows is first asked for. A last shard has the lines that no tar holds.

    With `strict`, any damage to a tar fails all of its rows; without, only the rows that it took away.
    """

    def __init__(self, manifest: AudioManifest, shard_list: ShardList, storage: Storage, strict: bool) -> None:
        self.tars, self._picks = shard_list
        self._storage = storage
        self._strict = strict
        self._joined: Recent[int, _Joined] = Recent(_REMEMBERED_SHARDS)

        layout = Layout(manifest, self.tars, storage)
        self._by_name = layout.by_name
        self._ambiguous = np.flatnonzero(layout.shard == AMBIGUOUS)
        self._not_given = np.flatnonzero(layout.shard == NOT_GIVEN).astype(np.int32)
        shard = np.where(layout.shard == ABSENT, np.int32(len(self.tars)), layout.shard)
        order = np.arange(len(shard), dtype=np.int32)
        if (shard[1:] < shard[:-1]).any():
            order = np.argsort(shard, kind="stable").astype(np.int32)
            shard = shard[order]
        starts = np.searchsorted(shard, np.arange(len(self.tars) + 2, dtype=np.int32))
        # The lines that are ambiguous or of other tars have sorted before the first shard, and are no rows.
        super().__init__(manifest, order[starts[0] :], (starts - starts[0]).tolist())

    def shards(self) -> list[File | None]:
        return [*self.tars, None]

    def members(self, shard: int, row: int) -> dict[str, Span]:
        line = self.order.item(self.starts[shard] + row)
        name = self.manifest.field["audio_filepath"](line)
        if shard == len(self.tars):
            raise ShardError(
                f"{self.manifest.place(line)} lists {name!r}, which none of the {shard} shards holds. "
                "Give all of the manifest's shards, or remove the line."
            )
        file, spans, faults, damage, _ = self._joined.get(shard) or self._join(shard)
        if damage and (self._strict or row in faults):
            raise ShardError(damage if self._strict else f"{name!r} is lost: {damage}")
        if row in faults:
            raise ShardError(f"{self.manifest.place(line)} lists {name!r}, {faults[row].why}")
        start, size, crc = _SPAN.unpack_from(spans, _SPAN.size * row)
        return {AUDIO: Span(file, start, size, name, None if crc == NO_CRC else crc)}

    def rows(self, selection: Selection[Any]) -> ListedRows:
        """What is already known to be wrong with a selected line is raised now."""
        if len(self._ambiguous) and len(kept := np.intersect1d(self._ambiguous, selection.lines)):
            line = int(kept[0])
            why = Layout(self.manifest, self.tars, self._storage).ambiguity(line)
            raise ShardError(f"{self.manifest.place(line)}: {why}")
        left_out = len(self._not_given) and int(np.isin(self._not_given, selection.lines).sum())
        rows = _TarRows(self, selection, {"shard_not_given": left_out} if left_out else {})
        rows.picks = row_picks(self._picks, rows.shard_bounds)
        first_absent = int(rows.shard_bounds[-2])
        if self._strict and self._by_name and first_absent < len(rows):
            for index in indexes_of(self.tars, self._storage):  # Damage is the likelier cause, so it is named first.
                if index.damage:
                    raise ShardError(index.damage)
            rows.members(first_absent, OpenFiles())
        return rows

    def _join(self, shard: int) -> _Joined:
        index, lines = index_of(self.tars[shard], self._storage), self.lines_of(shard).tolist()
        paths = list(map(self.manifest.field["audio_filepath"], lines))
        members, faults = np.arange(len(paths)), dict[int, Mismatch]()
        if paths != index.names or len(set(paths)) < len(paths):
            index, members, faults = match_with_links(paths, index, self.tars[shard].location)
        stored = [NO_CRC if crc is None else crc for crc in index.crcs]
        spans = np.column_stack([np.array([*column, 0]) for column in (index.starts, index.sizes, stored)])[members]
        # `tarred verify` marks the sound lines of a damaged shard, and then the damage is no news.
        known = index.damage and not faults and all(map(self.manifest.field["_salvaged"], lines))
        damage = "" if known else index.damage
        joined = _Joined(index.file, spans.tobytes(), faults, damage, is_sound=not (faults or damage))
        return self._joined.remember(shard, joined)


class _TarRows(ListedRows):
    catalog: ManifestTars

    def main_members(self, rows: list[int], files: OpenFiles) -> MemberColumns:
        """Straight from the join, if all their shards are known and wholly sound."""
        places, spans, bounds, known = [], [], self.starts, self.catalog._joined
        for place in self._places[rows].tolist():
            shard = bisect.bisect_right(bounds, place) - 1
            joined = known.get(shard)
            if joined is None or not joined.is_sound:
                return super().main_members(rows, files)
            places.append(joined.file)
            spans.append(_SPAN.unpack_from(joined.spans, _SPAN.size * (place - bounds[shard])))
        starts, sizes, crcs = zip(*spans, strict=True)
        return MemberColumns(
            files,
            places,
            lambda at: self.manifest.field["audio_filepath"](self.entry(rows[at])),
            starts,
            sizes,
            crcs if self.verify_checksums else [NO_CRC] * len(rows),
        )
