"""The manifests that `verify` is given, read line by line to disk, and then shard by shard from there."""

import bisect
import itertools
import math
import operator
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS, first_of, is_path_list, is_set, number_in
from tarred_datasets.catalogs.nemo.layout import AMBIGUOUS, NOT_GIVEN, TAR_KEY, Layout, shards_by_id
from tarred_datasets.catalogs.nemo.manifest import AudioManifest, combine
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.packing.scratch import Scratch
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import File
from tarred_datasets.tools.clip_checks import Listed
from tarred_datasets.tools.fields import further_part, further_paths, has_target, or_nan
from tarred_datasets.tools.findings import Finding, FindingTable, Heading


class UsableLines:
    """The lines that can be used, with only what says where their audio is. The others become findings.

    A *group* is the lines of one file that have one `shard_id`, and name the same tar if any.
    """

    def __init__(
        self, files: list[File], labels: Collection[str] | None, findings: FindingTable, scratch: Scratch
    ) -> None:
        self.files, self._findings, self._scratch = files, findings, scratch
        self._table = scratch.table(
            "line INTEGER PRIMARY KEY, number INTEGER, grouped INTEGER, path TEXT, start REAL, seconds REAL, "
            "further BLOB, skipped"
        )
        self.has_targets = False
        self.keys: dict[str, Any] = {}  # Of the lines before the first that has a transcript or a label.
        self._bounds, self._group_bounds = [0], [0]  # The lines and the groups before each file.
        self._group_ids: list[float] = []
        self._group_tars: list[str | None] = []
        self._layout: Layout | None = None
        self._shard_of: Callable[[int, int], int] = lambda line, group: NOT_GIVEN
        for file in files:
            added = scratch.executemany(
                f"INSERT INTO {self._table} VALUES (?, ?, ?, ?, ?, ?, ?, ?)", self._read(file, labels)
            )
            self._bounds.append(len(self) + max(added.rowcount, 0))
            self._group_bounds.append(len(self._group_ids))
        if not len(self):
            findings.add([Finding("bad_line", f"{files[0].location} has no usable line.")], Heading.LINES)

    def __len__(self) -> int:
        return self._bounds[-1]

    def place(self, line: int) -> str:
        return "{}, line {}".format(*self.origin(line))

    def origin(self, line: int) -> tuple[str, int]:
        """The line's file, and its number there."""
        (number,) = self._scratch.column(f"SELECT number FROM {self._table} WHERE line = ?", line)
        return self.files[bisect.bisect_right(self._bounds, line) - 1].location, number

    def assign(self, shards: list[File], storage: Storage) -> None:
        """Find each line's shard. Where the IDs do not settle that, all paths and members' names are in memory."""
        if not len(self):
            return
        by_group = shards_by_id(np.array(self._group_ids), self._group_bounds, self.files, shards)
        if by_group is not None and not any(self._group_tars):
            self._shard_of = lambda line, group: by_group.item(group)
        else:
            layout = self._layout = Layout(self._whole(), shards, storage)
            self._shard_of = lambda line, group: layout.shard.item(line)

    def by_shard(self, count: int) -> Iterator[list[Listed]]:
        """The lines of each shard. Those that no shard has become findings."""
        self._scratch.define("shard_of", self._shard_of)
        rows = self._scratch.execute(
            f"SELECT max(shard_of(line, grouped), -1) AS shard, grouped, line, path, start, seconds, further, skipped "
            f"FROM {self._table} ORDER BY shard, line"
        )
        done = 0
        for shard, own in itertools.groupby(rows, operator.itemgetter(0)):
            if shard < 0:
                homeless = (self._homeless(line, group, path) for _, group, line, path, *_, skip in own if not skip)
                self._findings.add(homeless, Heading.LINES)
                continue
            yield from ([] for _ in range(done, shard))
            yield [
                Listed(
                    line,
                    path,
                    or_nan(start),  # SQLite keeps NaN as NULL.
                    or_nan(seconds),
                    bool(skipped),
                    pickle.loads(further) if further else (),
                )
                for _, _, line, path, start, seconds, further, skipped in own
            ]
            done = shard + 1
        yield from ([] for _ in range(done, count))

    def records(self) -> Iterator[tuple[int, Record]]:
        """Each line's shard, and all that the line says."""
        rows = self._scratch.execute(f"SELECT line, grouped FROM {self._table} ORDER BY line")
        for file, (start, stop) in zip(self.files, itertools.pairwise(self._bounds), strict=True):
            usable = (record for _, record in records(file, faults=[]) if _is_usable(record))
            for (line, group), record in zip(itertools.islice(rows, stop - start), usable, strict=False):
                yield self._shard_of(line, group), record

    def _read(self, file: File, labels: Collection[str] | None) -> Iterator[tuple[object, ...]]:
        malformed: list[str] = []
        groups: dict[tuple[float | None, str | None], int] = {}
        line = len(self)
        for number, record in records(file, faults=malformed):
            try:
                path, duration, offset, shard_id = _usable(record)
            except ManifestError as error:
                self._findings.add([Finding("bad_line", f"{file.location}, line {number}: {error}")], Heading.LINES)
                continue
            skipped = is_set(record.get("_skipme"))
            if labels is not None and not skipped:
                self._findings.add(outside_labels(record, labels, line), Heading.LINES)
            if not self.has_targets:
                self.has_targets = has_target(record)
                self.keys |= record
            further = [(key, own, *further_part(record, key)) for key, own in further_paths(record)]
            tar = record[TAR_KEY] if isinstance(record.get(TAR_KEY), str) else None
            group = groups.setdefault((None if math.isnan(shard_id) else shard_id, tar), len(self._group_ids))
            if group == len(self._group_ids):
                self._group_ids.append(shard_id)
                self._group_tars.append(tar)
            yield line, number, group, path, offset, duration, pickle.dumps(further) if further else None, skipped
            line += 1
        self._findings.add((Finding("bad_line", fault) for fault in malformed), Heading.LINES)

    def _whole(self) -> AudioManifest:
        rows = self._scratch.execute(f"SELECT path, grouped FROM {self._table} ORDER BY line")
        lines = (
            {"audio_filepath": path, "shard_id": self._group_ids[group], TAR_KEY: self._group_tars[group]}
            for path, group in rows
        )
        tables = [
            columns.from_stream(itertools.islice(lines, stop - start)) if start < stop else pa.table({})
            for start, stop in itertools.pairwise(self._bounds)
        ]
        return AudioManifest(Stored(combine(tables)), self.files, None)

    def _homeless(self, line: int, group: int, path: str) -> Finding:
        code = self._shard_of(line, group)
        if code == AMBIGUOUS and self._layout is not None:
            return Finding("ambiguous", self._layout.ambiguity(line), line)
        shard = self._group_tars[group] or f"{self._group_ids[group]:g}"
        where = f"shard {shard} is not among the tars" if code == NOT_GIVEN else "no tar holds it"
        return Finding("missing_member", f"It lists {path!r}, but {where}.", line)


def _usable(record: Record) -> tuple[str, float, float, float]:
    """The path, duration, offset and shard ID."""
    path = first_of(record, PATH_KEYS)
    path = path[0] if is_path_list(path) else path
    if not isinstance(path, str | int):
        raise ManifestError("it has no 'audio_filepath'. Add the clip's path as text.")
    if record.keys().isdisjoint(DURATION_KEYS):
        raise ManifestError("it has no 'duration'. Add it in seconds, or as null if unknown.")
    return str(path), number_in(record, DURATION_KEYS), number_in(record, ["offset"]), number_in(record, ["shard_id"])


def _is_usable(record: Record) -> bool:
    try:
        return bool(_usable(record))
    except ManifestError:
        return False


def outside_labels(record: Mapping[str, Any], labels: Collection[str], line: int) -> Iterator[Finding]:
    text = first_of(record, ("text", "normalized_text")) or ""
    spans = (
        [span.get("str", "") if isinstance(span, dict) else span for span in text] if isinstance(text, list) else [text]
    )
    words = [word for span in spans for word in str(span).split(" ")]
    used = {character for word in words if word not in labels for character in word}
    if outside := sorted((used | {" "} if len(words) > len(spans) else used).difference(labels)):
        message = f"Its text has characters that are not labels: {', '.join(map(repr, outside))}."
        yield Finding("characters", message, line)
