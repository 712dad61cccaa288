"""What shows only when the clips of all shards are compared: duplicates, and unusual rates or channel counts."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterator

from tarred_datasets.packing.scratch import Scratch, as_key, from_key
from tarred_datasets.storage.files import File
from tarred_datasets.tools.clip_checks import Checked
from tarred_datasets.tools.findings import Finding, FindingTable, Heading, LinePlaces

_FORMATS = (("mixed_rate", "rate", "Hz"), ("mixed_channels", "channels", "channel(s)"))


class SeenClips:
    def __init__(self, shards: list[File], lines: LinePlaces | None, by_content: bool, scratch: Scratch) -> None:
        self._shards, self._lines, self._by_content, self._scratch = shards, lines, by_content, scratch
        self._table = scratch.table("shard, line, name, scope, identity, rate, channels")
        self._scopes: dict[str, int] = {}

    def add(self, shard: int, checked: Checked) -> None:
        # Datasets in different folders may well use the same names.
        folder = "" if self._by_content else self._shards[shard].location.rpartition("/")[0]
        scope = self._scopes.setdefault(folder, len(self._scopes))
        rows = (
            (shard, line, as_key(name), scope, as_key(identity), *(map(int, probe[:2]) if probe else (None, None)))
            for line, name, probe, identity in checked.clips
        )
        self._scratch.executemany(f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def compare(self, findings: FindingTable) -> None:
        if self._lines is not None or self._by_content:  # Shards without a manifest may use the same names too.
            self._add_duplicates(findings)
        for kind, column, unit in _FORMATS:
            findings.add(self._unusual(kind, column, unit), Heading.MIXED)

    def _add_duplicates(self, findings: FindingTable) -> None:
        rows = self._scratch.execute(
            f"SELECT scope, identity, shard, rowid, line, name FROM {self._table} ORDER BY 1, 2, 3, 4"
        )
        for _, same in itertools.groupby(rows, operator.itemgetter(0, 1)):
            first = next(same)
            for _, _, shard, place, line, name in same:  # noqa: B031
                _, _, first_shard, _, first_line, first_name = first
                earlier = self._shown(first_shard, first_name) if self._lines is None else self._lines.place(first_line)
                message = f"{self._shown(shard, name)} repeats the clip of {earlier}."
                found = Finding("duplicate", message, line, self._shards[shard].location, from_key(name))
                findings.add([found], Heading.DUPLICATES, shard, place)

    def _unusual(self, kind: str, column: str, unit: str) -> Iterator[Finding]:
        counts = Counter(self._scratch.column(f"SELECT {column} FROM {self._table} WHERE {column} NOT NULL"))
        if len(counts) < 2:
            return
        usual = max(counts, key=lambda value: (counts[value], -value))
        query = f"SELECT shard, line, name, {column} FROM {self._table} WHERE {column} != ? ORDER BY shard, rowid"
        for shard, line, name, value in self._scratch.execute(query, (usual,)):
            message = f"{self._shown(shard, name)} has {value} {unit}, where most clips have {usual}."
            yield Finding(kind, message, line, self._shards[shard].location, from_key(name))

    def _shown(self, shard: int, name: bytes) -> str:
        return f"{from_key(name)!r} in {self._shards[shard].location}"
