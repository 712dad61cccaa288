"""The clips to pack, on disk, and the ways to go through them."""

import array
import itertools
import math
import operator
import pickle
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.scratch import Scratch
from tarred_datasets.packing.speech.clips import Clip, ClipBytes, FurtherClip
from tarred_datasets.storage.files import File

Flat = tuple[Any, ...]
"""A `ClipBytes` as plain tuples, which pickle several times as fast. An archive is given by its number."""


def restored(flat: Flat, archives: Mapping[int, File]) -> ClipBytes:
    file, name, start, size, staged, checksum = flat
    return ClipBytes(archives[file] if isinstance(file, int) else File._make(file), name, start, size, staged, checksum)


class ClipTable:
    """Clips, numbered as they are added. A duration of 0 is unknown, or belongs to a clip that is left out.

    A *group* is the clips that have to share a shard: those of one file if `files_together`, and otherwise just one.
    Whether a key holds clips is known only once all lines are seen, so a clip comes back with those of `further_keys`.
    """

    def __init__(self, scratch: Scratch, files_together: bool) -> None:
        self.scratch = scratch
        self.name = scratch.table("id INTEGER PRIMARY KEY, duration REAL, source TEXT, rest BLOB")
        self.group_key = "source" if files_together else "id"
        if files_together:
            scratch.index(self.name, "source")
        self.archives: dict[int, File] = {}  # Tars, and the file of staged audio. Each holds many clips.
        self._archive_numbers: dict[File, int] = {}
        self.further_keys: set[str] = set()

    def add(self, clip: Clip) -> int:
        """Return its number."""
        source = self.flattened(clip.source)
        further = [(key, item, written, self.flattened(own)) for key, item, written, own in clip.further]
        rest = pickle.dumps((clip.written, source, clip.offset, clip.record, clip.place, further))
        key = ascii(source) if self.group_key == "source" else None
        row = (clip.duration, key, rest)
        return self.scratch.execute(f"INSERT INTO {self.name} VALUES (NULL, ?, ?, ?)", row).lastrowid or 0

    def add_fields(self, number: int, fields: Record) -> None:
        (rest,) = self.scratch.column(f"SELECT rest FROM {self.name} WHERE id = ?", number)
        written, source, offset, record, place, further = pickle.loads(rest)
        rest = pickle.dumps((written, source, offset, record | fields, place, further))
        self.scratch.execute(f"UPDATE {self.name} SET rest = ? WHERE id = ?", (rest, number))

    def remove(self, number: int) -> None:
        self.scratch.execute(f"DELETE FROM {self.name} WHERE id = ?", (number,))

    def set_duration(self, number: int, duration: float) -> None:
        self.scratch.execute(f"UPDATE {self.name} SET duration = ? WHERE id = ?", (duration, number))

    def replace_archive(self, old: File, new: File) -> None:
        if (number := self._archive_numbers.pop(old, None)) is not None:
            self.archives[number], self._archive_numbers[new] = new, number

    def count(self, condition: str = "1") -> int:
        return int(next(self.scratch.column(f"SELECT count(*) FROM {self.name} WHERE {condition}")))

    def batches(self, condition: str, size: int) -> Iterator[list[tuple[int, Clip]]]:
        """Numbers and clips. Durations may be set between two batches."""
        query = f"SELECT id, duration, rest FROM {self.name} WHERE id > ? AND {condition} ORDER BY id LIMIT {size}"
        last = 0
        while rows := self.scratch.execute(query, (last,)).fetchall():
            last = rows[-1][0]
            yield [(number, self.clip(duration, rest)) for number, duration, rest in rows]

    def clip(self, duration: float, rest: bytes) -> Clip:
        written, source, offset, record, place, flat = pickle.loads(rest)
        further = tuple(
            FurtherClip(key, item, path, restored(own, self.archives))
            for key, item, path, own in flat
            if key in self.further_keys
        )
        return Clip(written, restored(source, self.archives), offset, duration, record, place, further)

    def flattened(self, source: ClipBytes) -> Flat:
        file, name, start, size, staged, checksum = source
        if not name and file.origin is None:
            return file[:], name, start, size, staged, checksum
        if (number := self._archive_numbers.get(file)) is None:
            number = self._archive_numbers[file] = len(self.archives)
            self.archives[number] = file
        return number, name, start, size, staged, checksum


@dataclass
class ClipRange:
    """The clips that last at least `start` seconds, and less than `stop`."""

    table: ClipTable
    start: float = 0.0
    stop: float = math.inf

    def __len__(self) -> int:
        return self._counts[0]

    def __iter__(self) -> Iterator[Clip]:
        return itertools.starmap(self.table.clip, self._select("duration, rest", "ORDER BY id"))

    @property
    def groups(self) -> int:
        return len(self) if self.table.group_key == "id" else self._counts[1]

    def within(self, start: float, stop: float) -> "ClipRange":
        return ClipRange(self.table, max(self.start, start), min(self.stop, stop))

    def durations(self, ascending: bool = False) -> Iterator[float]:
        return (own for (own,) in self._select("duration", "ORDER BY duration" if ascending else "ORDER BY id"))

    def in_order(self, seed: int | None, by_duration: bool) -> "GroupOrder":
        """The groups as they first appear, or shuffled by `seed`; and then perhaps sorted by their longest clips."""
        scratch, key = self.table.scratch, self.table.group_key
        firsts: Any = (first for (first,) in self._select("min(id)", f"GROUP BY {key} ORDER BY 1"))
        if seed is not None:
            firsts = array.array("q", firsts)
            random.Random(seed).shuffle(firsts)  # The order that NeMo's converter gives for this seed.
        order = GroupOrder(self, scratch.table("turn INTEGER PRIMARY KEY, first INTEGER"))
        scratch.executemany(f"INSERT INTO {order.turns} (first) VALUES (?)", zip(firsts))
        return order.by_duration() if by_duration else order

    @property
    def condition(self) -> tuple[str, tuple[float, float]]:
        """SQL for a table that is called `clips`, and its parameters."""
        return "clips.duration > 0 AND clips.duration >= ? AND clips.duration < ?", (self.start, self.stop)

    @cached_property
    def _counts(self) -> tuple[int, int]:
        clips, files = next(self._select("count(*), count(DISTINCT source)"))
        return clips, files

    def _select(self, columns: str, ending: str = "") -> Iterator[Any]:
        condition, bounds = self.condition
        query = f"SELECT {columns} FROM {self.table.name} AS clips WHERE {condition} {ending}"
        return self.table.scratch.execute(query, bounds)


@dataclass
class GroupOrder:
    """`turns` is a table with the first clip of each group, in order and counted from 1."""

    clips: ClipRange
    turns: str

    def groups(self, stride: int = 1) -> Iterator[list[Clip]]:
        ending = f"AND (turn - 1) % {stride} = 0 ORDER BY turn, clips.id"
        rows = self.clips.table.scratch.execute(*self._query("turn, clips.duration, clips.rest", ending))
        clip = self.clips.table.clip
        for _, group in itertools.groupby(rows, operator.itemgetter(0)):
            yield [clip(duration, rest) for _, duration, rest in group]

    def by_duration(self) -> "GroupOrder":
        scratch = self.clips.table.scratch
        turns = scratch.table("turn INTEGER PRIMARY KEY, first INTEGER")
        query, bounds = self._query("first", "GROUP BY turn ORDER BY max(clips.duration), turn")
        scratch.execute(f"INSERT INTO {turns} (first) {query}", bounds)
        return GroupOrder(self.clips, turns)

    def _query(self, columns: str, ending: str) -> tuple[str, tuple[float, float]]:
        table, (condition, bounds) = self.clips.table, self.clips.condition
        key = "first" if table.group_key == "id" else f"(SELECT source FROM {table.name} WHERE id = first)"
        joined = f"{self.turns} CROSS JOIN {table.name} AS clips ON clips.{table.group_key} = {key}"
        return f"SELECT {columns} FROM {joined} WHERE {condition} {ending}", bounds
