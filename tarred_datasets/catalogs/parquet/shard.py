"""One Parquet file of speech: where its clips are, and its lines with their durations."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import pyarrow as pa

from tarred_datasets.audio.decode import probe
from tarred_datasets.catalogs import lengths
from tarred_datasets.catalogs.nemo.listed import AUDIO
from tarred_datasets.catalogs.parquet.columns import ClipColumn, clip_columns, read_lines
from tarred_datasets.errors import AbsentMember, DecodeError
from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.parquet.reading import UnsoundParquet, opened, stream_values
from tarred_datasets.formats.parquet.values import ValueIndex
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles, describe
from tarred_datasets.storage.member import Member, Span

Trust: TypeAlias = tuple[str, int] | None
"""The column that gives the clips' lengths and their rate, if there is one."""


_SAMPLED = 4  # So many clips are measured to test a stated length.


class RowMembers:
    """The members of the file's rows."""

    def __init__(self, file: File, storage: Storage) -> None:
        with opened(file) as parquet:
            self._columns = clip_columns(parquet, file.location)
        self._file = file
        self._index = ValueIndex(file, [column.bytes_leaf for column in self._columns], storage)

    def of(self, row: int, line: Mapping[str, Any]) -> dict[str, Span]:
        """The main clip is `audio`. Each is under its column's name too, and a list's are `NAME.0` and on."""
        main, *further = self._columns
        (place,) = self._index.places(main.bytes_leaf, row)
        spans = dict.fromkeys([AUDIO, main.name], self._span(place, line["audio_filepath"], row))
        for column in further:
            if (named := line[column.name]) is None:
                continue
            paths = named if column.is_list else [named]
            for at, (place, path) in enumerate(zip(self._index.places(column.bytes_leaf, row), paths, strict=False)):
                with contextlib.suppress(AbsentMember):  # It is missed only by a dataset that asks for it.
                    spans[f"{column.name}.{at}" if column.is_list else column.name] = self._span(place, path, row)
        return spans

    def _span(self, place: tuple[int, int] | None, path: str, row: int) -> Span:
        """A row without bytes names a file: as written, beside the Parquet file, or beside its folder."""
        if place is not None:
            return Span(self._index.content, *place, path)
        if self._file.origin is None:
            folder = os.path.dirname(self._file.location)
            for home in ("", folder, os.path.dirname(folder)):
                if os.path.isfile(found := os.path.join(home, path)):
                    file = describe(os.path.abspath(found))
                    return Span(file, 0, file.size)
        why = "no such file is there" if self._file.origin is None else "a remote file cannot name others"
        raise AbsentMember(
            f"{self._file.location}, row {row} has no bytes for {path!r}, and {why}. Write the Parquet file with its "
            "audio embedded, as push_to_hub does."
        )


def trust_in(file: File) -> Trust:
    """Measure the first clips, if the file states lengths. Several clips to a row are all measured anyway."""
    with contextlib.suppress(UnsoundParquet, DecodeError):  # Measuring all of them reports it.
        with opened(file) as parquet:
            main, *further = clip_columns(parquet, file.location)
            names = [
                name for name in (*lengths.DURATION_SOURCES, *lengths.STARTS) if name in parquet.schema_arrow.names
            ]
            if further or not names:
                return None
            records = parquet.read(names, use_threads=False)[:_SAMPLED].to_pylist()
        with contextlib.closing(stream_values(file, [main.bytes_leaf])) as rows:
            values = [row[main.bytes_leaf][0] for row in itertools.islice(rows, len(records))]
        pairs = ((record, value) for record, value in zip(records, values, strict=False) if value is not None)
        return lengths.trusted_source([(record, probe(Member.of_bytes(value, ""))) for record, value in pairs])
    return None


def lines_of(file: File, trust: Trust, storage: Storage, strict: bool) -> pa.Table:
    """The metadata lists the columns of audio under "clips", unless the file has no rows."""
    with opened(file) as parquet:
        clips = clip_columns(parquet, file.location)
        lines = pa.table(read_lines(parquet, clips, file.location))
    if not len(lines):
        return lines
    durations = _stated(lines, trust if len(clips) == 1 else None)
    if unknown := [row for row, record in enumerate(durations) if not record]:
        for row, record in zip(unknown, _measured(file, lines, unknown, clips, storage, strict), strict=True):
            durations[row] = record
    added = columns.from_records(durations)
    kept = {name: lines[name] for name in lines.column_names}
    if "_skipme" in kept and "_skipme" in added.column_names:
        pairs = zip(kept.pop("_skipme").to_pylist(), durations, strict=True)
        added = columns.from_records([{"_skipme": skip} | record for skip, record in pairs])
    metadata = {"clips": json.dumps([clip.name for clip in clips])}
    return pa.table(kept | {name: added[name] for name in added.column_names}, metadata=metadata).combine_chunks()


def _stated(lines: pa.Table, trust: Trust) -> list[Record]:
    """Empty for a row that states nothing."""
    if trust is None:
        return [{} for _ in range(len(lines))]
    source, rate = trust
    stored_as = {name: f"source_{name}" if name == "duration" else name for name in (source, *lengths.STARTS)}
    given = {name: lines[stored].to_pylist() for name, stored in stored_as.items() if stored in lines.column_names}
    records = ({name: values[row] for name, values in given.items()} for row in range(len(lines)))
    stated = (lengths.stated_seconds(record, source, rate) for record in records)
    return [{} if seconds is None else {"duration": seconds, lengths.STATED: True} for seconds in stated]


def _measured(
    file: File, lines: pa.Table, rows: list[int], clips: list[ClipColumn], storage: Storage, strict: bool
) -> Iterator[Record]:
    members = RowMembers(file, storage)
    paths = lines.select(["audio_filepath", *(clip.name for clip in clips[1:])]).to_pylist()
    with OpenFiles() as files:
        for row in rows:
            try:
                yield _lengths_of(members.of(row, paths[row]), clips, files)
            except AbsentMember:
                if strict:
                    raise
                yield {"duration": None}  # The file may be restored, so the row stays, and fails when it is read.
            except DecodeError as error:
                if strict:
                    raise DecodeError(f"Row {row}: {error}") from None
                yield {"duration": 0.0, "_skipme": True, "_fault": str(error)}
        files.confirm()


def _lengths_of(spans: Mapping[str, Span], clips: list[ClipColumn], files: OpenFiles) -> Record:
    def seconds(span: Span) -> float:
        return probe(Member(files, span.file, span.name, span.start, span.size)).seconds

    further = {}
    for clip in clips[1:]:
        own = [span for key, span in spans.items() if (key.rpartition(".")[0] if clip.is_list else key) == clip.name]
        if own:
            further[clip.name] = max(map(seconds, own))
    duration = seconds(spans[AUDIO])
    return {"duration": duration} | lengths.own_durations(duration, further)
