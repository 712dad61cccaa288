"""The join of cuts with their audio, which is in the tars of their shard or in files of its own."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tarred_datasets.catalogs.lhotse.finding import Fields
from tarred_datasets.catalogs.lhotse.lines import RECORDING
from tarred_datasets.catalogs.lhotse.manifest import CutManifest, audio_by_cut, audio_tars
from tarred_datasets.catalogs.nemo.fields import CHANNEL_PATHS
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog, ListedRows, channel_name
from tarred_datasets.catalogs.nemo.loose import local_clip
from tarred_datasets.catalogs.nemo.pages import SKIPME
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.engine.lines import FILE_ID, Line
from tarred_datasets.engine.recent import Recent
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.tar_index import Index, index_of
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.member import Span

UNSUPPORTED = "unsupported_cuts"
"""The reason under which the cuts that cannot be read are counted."""

_REMEMBERED_TARS = 512
_REMEMBERED_URLS = 4096


class _Matched(NamedTuple):
    """`places` has each row's member in `tar`, or None."""

    tar: Index
    places: list[int | None]


class Cuts(ListedCatalog):
    """A shard for each of a Shar's, and a last one for the cuts whose audio lies in files of its own.

    A tar is indexed when one of its rows is first asked for. With `strict`, any damage to it fails all of its rows.
    """

    manifest: CutManifest

    def __init__(self, shards: list[Fields], storage: Storage, strict: bool) -> None:
        manifest = CutManifest(shards, storage, strict)
        self.tars = [*map(audio_tars, shards), {}]
        self._storage = storage
        self._strict = strict
        self._joined: Recent[tuple[int, str], _Matched] = Recent(_REMEMBERED_TARS)
        self._remote: Recent[str, File] = Recent(_REMEMBERED_URLS)
        super().__init__(manifest, manifest.pages.group_ids.astype(np.int64), len(self.tars))

    def shards(self) -> Sequence[File | None]:
        return [tars.get(RECORDING) for tars in self.tars]

    def members(self, shard: int, row: int) -> Mapping[str, Span]:
        return self.members_under(self.manifest.clips, shard, row)

    def members_under(self, keys: Iterable[str], shard: int, row: int) -> Mapping[str, Span]:
        """The main clip, and the custom recordings among those keys. No other tar is touched."""
        line, spans = self.line(shard, row), {}
        main = line.get(CHANNEL_PATHS) or line["audio_filepath"]
        clips = [(AUDIO, RECORDING, main), *((key, key, line.get(key)) for key in keys if key in self.manifest.clips)]
        for name, field, paths in clips:
            if paths is None:
                continue
            if field in self.tars[shard]:
                spans[name] = self._in_tar(shard, field, row, line)
            elif isinstance(paths, list):
                spans |= {channel_name(name, at): self._in_file(path, line) for at, path in enumerate(paths)}
            else:
                spans[name] = self._in_file(str(paths), line)
        return spans

    def rows(self, selection: Selection[Any]) -> ListedRows:
        refused = self.manifest.refused
        counts = {SKIPME: selection.filtered[SKIPME] - refused, UNSUPPORTED: refused} if refused else {}
        rows = _CutRows(self, selection, counts).with_clips(self.manifest.clips)
        rows.filtered = {reason: count for reason, count in rows.filtered.items() if count}
        return rows

    def _in_tar(self, shard: int, field: str, row: int, line: Line) -> Span:
        index, places = self._joined.get((shard, field)) or self._join(shard, field)
        if index.damage and self._strict:
            raise ShardError(index.damage)
        if (place := places[row]) is not None:
            return index.span(place)
        if index.damage:
            raise ShardError(f"{line[FILE_ID]!r} is lost: {index.damage}")
        raise ShardError(
            f"{line.place} lists {line[FILE_ID]!r}, for which {index.file.location} has no audio. "
            "Check that the two are of one shard, or write the Shar again."
        )

    def _join(self, shard: int, field: str) -> _Matched:
        """Cuts that share an ID take its members in turn."""
        index = index_of(self.tars[shard][field], self._storage)
        audio = audio_by_cut(index)
        names = (name for page in self.pages_of(shard) for name in self.manifest.page(page).table[FILE_ID].to_pylist())
        places = [audio[name].popleft() if audio.get(name) else None for name in names]
        return self._joined.remember((shard, field), _Matched(index, places))

    def _in_file(self, path: str, line: Line) -> Span:
        """A relative path is looked for in the working folder, as Lhotse does, and then beside the cuts."""
        cuts = self.manifest.files[self.manifest.file_of(line.entry)].address
        if not (urls.is_url(path) or os.path.isfile(path)):
            is_beside_remote = urls.is_url(cuts) and not os.path.isabs(path)
            path = urls.join(urls.parent(cuts), path) if is_beside_remote else self.manifest.beside(line.entry, path)
        if urls.is_url(path):
            file = self._remote.get(path) or self._remote.remember(path, self._storage.describe(path))
            return Span(file, 0, file.size)
        return local_clip(os.path.abspath(path), line)


class _CutRows(ListedRows):
    catalog: Cuts

    def spans(self, shard: int, number: int) -> Mapping[str, Span]:
        return self.catalog.members_under(self.clip_keys, shard, number)
