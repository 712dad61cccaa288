"""The join of manifest lines with tar members: a row for each line, in shard order and then manifest order."""

import struct
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS, PATH_KEYS, is_path_list
from tarred_datasets.catalogs.nemo.layout import ABSENT, AMBIGUOUS, NOT_GIVEN, TAR_KEY, Layout, shards_by_id
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog, ListedRows, PageView
from tarred_datasets.catalogs.nemo.matching import Matcher, Mismatch, is_audio, match_with_links
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.nemo.stored_catalog import describe_tars
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.engine.recent import Recent
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.shard_lists import ShardList, row_picks
from tarred_datasets.formats.tar_index import Index, index_of, indexes_of
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Span
from tarred_datasets.storage.member_columns import NO_CRC, MemberColumns

_REMEMBERED_SHARDS = 1024  # At 24 bytes a line, that is 48 MB for shards of 2,000.
_REMEMBERED_INDEXES = 256  # They hold every name, and are kept only for lines with several clips.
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

    lines_name_clips = True

    def __init__(self, manifest: PagedManifest, shard_list: ShardList, storage: Storage, strict: bool) -> None:
        self.tars, self._picks = shard_list
        self._storage = storage
        self._strict = strict
        self._joined: Recent[int, _Joined] = Recent(_REMEMBERED_SHARDS)
        self._indexes: Recent[int, tuple[Index, Matcher]] = Recent(_REMEMBERED_INDEXES)

        manifest, shard, self._by_name = _grouped_by_tar(manifest, self.tars, storage)
        super().__init__(manifest, np.where(shard == ABSENT, len(self.tars), shard), len(self.tars) + 1)

    def shards(self) -> list[File | None]:
        return [*self.tars, None]

    def members(self, shard: int, row: int) -> dict[str, Span]:
        line = self.line(shard, row)
        name = line.lines.field["audio_filepath"](line.number)
        if shard == len(self.tars):
            raise ShardError(
                f"{line.place} lists {name!r}, which none of the {shard} shards holds. "
                "Give all of the manifest's shards, or remove the line."
            )
        file, spans, faults, damage, _ = self._joined.get(shard) or self._join(shard)
        if damage and (self._strict or row in faults):
            raise ShardError(damage if self._strict else f"{name!r} is lost: {damage}")
        if row in faults:
            reindex = " If the tars have changed since `tarred index`, run that again." if self._by_name else ""
            raise ShardError(f"{line.place} lists {name!r}, {faults[row].why}{reindex}")
        start, size, crc = _SPAN.unpack_from(spans, _SPAN.size * row)
        return {AUDIO: Span(file, start, size, name, None if crc == NO_CRC else crc)}

    def span_named(self, shard: int, line: Line, path: str) -> Span:
        index, matcher = self._indexes.get(shard) or self._index(shard)
        found, main = matcher.candidates(path), line["audio_filepath"]
        # Paths match by file ID too, but "clean/a.wav" must not get the member of the line's own "noisy/a.wav".
        if len(found) == 1 and (path in (index.names[found[0]], main) or found != matcher.candidates(main)):
            return index.span(found[0])
        if index.damage:
            raise ShardError(f"{path!r} is lost: {index.damage}")
        raise ShardError(
            f"{line.place} lists {path!r}, and {self.tars[shard].location} holds "
            f"{'several such members' if len(found) > 1 else 'no such member'}. Each clip of a line must lie in the "
            "line's tar, under a name of its own: pack the data again."
        )

    def clip_keys_in(self, shard: int, line: Line) -> list[str]:
        """The line's keys for further clips: those whose value names audio in the line's tar, or lists such names."""
        index, matcher = self._indexes.get(shard) or self._index(shard)

        def is_member(path: object) -> bool:
            return (
                isinstance(path, str)
                and is_audio(path)
                and path in map(index.names.__getitem__, matcher.candidates(path))
            )

        values = {key: line.get(key) for key in line if key not in (*PATH_KEYS[:2], CHANNEL_PATHS, FILE_ID)}
        return [key for key, value in values.items() if all(map(is_member, value if is_path_list(value) else [value]))]

    def rows(self, selection: Selection[Any]) -> ListedRows:
        """What is already known to be wrong with a selected line is raised now."""
        counts = selection.kept.tally.rows
        if ambiguous := np.flatnonzero((self.shard_of_page == AMBIGUOUS) & (counts > 0)).tolist():
            line = self.manifest.page(ambiguous[0]).entry(selection.kept.in_page(ambiguous[0]).item(0))
            why = Layout(self.manifest, self.tars, self._storage).ambiguity(line)
            raise ShardError(f"{self.manifest.place(line)}: {why}")
        left_out = int(counts[self.shard_of_page == NOT_GIVEN].sum())
        rows = _TarRows(self, selection, {"shard_not_given": left_out} if left_out else {})
        rows.picks = row_picks(self._picks, rows.shard_bounds)
        first_absent = int(rows.shard_bounds[-2])
        if self._strict and self._by_name and first_absent < len(rows):
            for index in indexes_of(self.tars, self._storage):  # Damage is the likelier cause, so it is named first.
                if index.damage:
                    raise ShardError(index.damage)
            rows.members(first_absent, OpenFiles())
        return rows

    def _index(self, shard: int) -> tuple[Index, Matcher]:
        index = index_of(self.tars[shard], self._storage).with_links()
        return self._indexes.remember(shard, (index, Matcher(index.names)))

    def _join(self, shard: int) -> _Joined:
        index, paths = index_of(self.tars[shard], self._storage), self._values(shard, "audio_filepath")
        members, faults = np.arange(len(paths)), dict[int, Mismatch]()
        if paths != index.names or len(set(paths)) < len(paths):
            index, members, faults = match_with_links(paths, index, self.tars[shard].location)
        stored = [NO_CRC if crc is None else crc for crc in index.crcs]
        spans = np.column_stack([np.array([*column, 0]) for column in (index.starts, index.sizes, stored)])[members]
        # `tarred verify` marks the sound lines of a damaged shard, and then the damage is no news.
        known = index.damage and not faults and all(self._values(shard, "_salvaged"))
        damage = "" if known else index.damage
        joined = _Joined(index.file, spans.tobytes(), faults, damage, is_sound=not (faults or damage))
        return self._joined.remember(shard, joined)

    def _values(self, shard: int, name: str) -> list[Any]:
        pages = map(self.manifest.page, self.pages_of(shard))
        return [value for page in pages for value in map(page.field[name], range(len(page.table)))]


def _grouped_by_tar(manifest: PagedManifest, tars: list[File], storage: Storage) -> tuple[PagedManifest, Ints, bool]:
    """The manifest with a group for each tar, each group's tar or code of `Layout`, and whether names had to tell."""
    pages, shard = manifest.pages, None
    assert isinstance(pages, StoredPages)
    if not pages.facts.get("regrouped") and TAR_KEY not in manifest.names:
        bounds = np.searchsorted(pages.facts["group_files"], np.arange(len(manifest.files) + 1)).tolist()
        shard = shards_by_id(pages.group_ids, bounds, manifest.files, tars)
        if shard is not None and np.bincount(shard[shard >= 0]).max(initial=0) <= 1:
            return manifest, shard, False
    if pages.tars is None or pages.tars != describe_tars(manifest.files, tars):
        manifest = manifest.regrouped(tars, lambda lines: Layout(lines, tars, storage).shard)
    return manifest, manifest.pages.group_ids.astype(np.int64), shard is None


class _TarRows(ListedRows):
    catalog: ManifestTars

    def _known_members(self, views: list[PageView], numbers: list[int], files: OpenFiles) -> MemberColumns | None:
        """Straight from the join, if all their shards are known and wholly sound."""
        if CHANNEL_PATHS in self.manifest.names:
            return None
        places, spans, known = [], [], self.catalog._joined
        for view, number in zip(views, numbers, strict=True):
            joined = known.get(view.shard)
            if joined is None or not joined.is_sound:
                return None
            places.append(joined.file)
            spans.append(_SPAN.unpack_from(joined.spans, _SPAN.size * (view.before + number)))
        starts, sizes, crcs = zip(*spans, strict=True)
        return MemberColumns(
            files,
            places,
            lambda at: views[at].page.field["audio_filepath"](numbers[at]),
            starts,
            sizes,
            crcs if self.verify_checksums else [NO_CRC] * len(views),
        )
