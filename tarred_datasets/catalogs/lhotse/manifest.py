"""The cuts of all shards as the pages of a manifest, which are made once and then read from the cache."""

import logging
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from tarred_datasets.catalogs.lhotse.finding import CUTS, Fields, is_tar
from tarred_datasets.catalogs.lhotse.lines import RECORDING, Unsupported, is_recording, line_of
from tarred_datasets.catalogs.nemo.arranging import Stretch, arrange
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import SKIPME, StoredPages
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats import columns
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.formats.tar_index import Index, index_of
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockWriter
from tarred_datasets.storage.files import File

FAULT = "_fault"
"""The column that says why a cut is not read."""

_ABOUT_DATA = ("json", "nometa")
_NOT_AUDIO = ("nodata", "npy", "llc")
_BLOCK_CUTS = 4096

logger = logging.getLogger("tarred_datasets")


class CutManifest(PagedManifest):
    """A line for each cut, in a group for each shard that has tars. The cuts of the other shards are one group.

    A cut that cannot be read is an error with `strict`. Without, its line is marked `_skipme` and counted in `refused`.
    """

    id_column = FILE_ID

    def __init__(self, shards: list[Fields], storage: Storage, strict: bool) -> None:
        pages = StoredPages(storage.cache.blocks("cuts", [shards, "pages"], partial(_write, shards, storage)))
        super().__init__(pages, [shard[CUTS] for shard in shards], storage.cache, shards)
        self.clips = pages.facts["clips"]
        self.refused: int = sum(pages.facts["refused"].values())
        if self.refused:
            kinds = "; ".join(f"{kind}: {count:,}" for kind, count in pages.facts["refused"].items())
            summary = f"{self.refused:,} of {len(self):,} cuts cannot be read ({kinds})."
            first = "\n".join(pages.facts["examples"])
            if strict:
                raise ManifestError(f'{first}\n{summary} on_error="skip" leaves them out.')
            warnings.warn(f"{summary} They are left out.\n{first}", stacklevel=2)
        if unread := pages.facts["unread"]:
            logger.warning(
                "The custom fields %s of %s are not read: they are stored arrays, or recordings that are not plain "
                "files or tars of the Shar.",
                unread,
                self.name,
            )


def audio_by_cut(index: Index) -> dict[str, deque[int | None]]:
    """For each cut's ID, the place of its audio in a Shar's tar or None, as often as the ID occurs."""
    places = defaultdict[str, deque[int | None]](deque)
    for at, name in enumerate(index.names):
        cut_id, _, extension = name.rpartition(".")
        if extension not in _ABOUT_DATA:
            places[cut_id].append(None if extension in _NOT_AUDIO else at)
    return dict(places)


def audio_tars(shard: Fields) -> Fields:
    """Those that may hold audio."""
    return {field: file for field, file in shard.items() if field not in (CUTS, "features") and is_tar(file)}


class _Reader:
    """Turns shards into lines, and notes in `facts` what it meets."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.facts: dict[str, Any] = {"clips": [], "unread": [], "refused": Counter(), "examples": []}

    def lines(self, shard: Fields) -> Iterator[Record]:
        tars, audio = audio_tars(shard), dict[str, dict[str, deque[int | None]]]()
        listed = {field: _by_cut(file) for field, file in shard.items() if field != CUTS and not is_tar(file)}

        def is_in_tar(cut: Record, field: str) -> bool:
            """A field that was added to a Shar later is not in its cuts, so only its tar can tell."""
            if field == RECORDING or field in cut["custom"]:
                return field == RECORDING or is_recording(cut["custom"][field])
            if field not in audio:
                audio[field] = audio_by_cut(index_of(tars[field], self._storage))
            return any(at is not None for at in audio[field].get(str(cut.get("id")), ()))

        for number, cut in records(shard[CUTS]):
            name = str(cut.get("id", cut.get("audio_filepath")))
            try:
                cut["custom"] = _custom(cut, listed, shard)
                line = line_of(cut, [field for field in tars if is_in_tar(cut, field)])
            except Unsupported as error:
                yield self._refused(name, error, f"{shard[CUTS].location}, line {number}")
                continue
            for fact, keys in (("clips", line.clips), ("unread", line.unread)):
                self.facts[fact] += [key for key in keys if key not in self.facts[fact]]
            yield line.record

    def _refused(self, name: str, error: Unsupported, place: str) -> Record:
        fault = f"{name!r} is {error}"
        if error.kind not in self.facts["refused"]:
            self.facts["examples"].append(f"{place}: {fault}")
        self.facts["refused"][error.kind] += 1
        return {FILE_ID: name, "audio_filepath": name, "duration": 0.0, SKIPME: True, FAULT: fault}


def _by_cut(file: File) -> dict[str, deque[Record]]:
    found = defaultdict[str, deque[Record]](deque)
    for number, record in records(file):
        if "cut_id" not in record:
            raise ManifestError(
                f"{file.location}, line {number} has no 'cut_id', so it is no field of the Shar. Move the file away."
            )
        found[str(record["cut_id"])].append(record)
    return found


def _custom(cut: Record, listed: dict[str, dict[str, deque[Record]]], shard: Fields) -> Record:
    """The cut's custom fields, and those that the shard's other JSON files have for it."""
    if not isinstance(custom := cut.get("custom") or {}, dict):
        raise Unsupported("a malformed cut", "Write it again with Lhotse: its 'custom' is no object.")
    for field, lines in listed.items():
        if not (own := lines.get(str(cut.get("id")))):
            remedy = f"Write {shard[field].location} again, with a line for each cut."
            raise Unsupported(f"a cut that the field {field!r} does not list", remedy)
        if field in (line := own.popleft()):
            custom[field] = line[field]
    return custom


def _write(shards: list[Fields], storage: Storage, writer: BlockWriter) -> None:
    def stretches() -> Iterator[Stretch]:
        count = 0
        for number, shard in enumerate(shards):
            lines, group = reader.lines(shard), number if audio_tars(shard) else len(shards)
            while block := list(islice(lines, _BLOCK_CUTS)):
                count += len(block)
                yield Stretch(columns.from_records(block), np.full(len(block), number), np.full(len(block), group))
        if not count:
            raise ManifestError(f"{shards[0][CUTS].location} has no cuts. Check the path, and how it was written.")

    reader = _Reader(storage)
    arrange(stretches(), np.zeros(len(shards), int), CutManifest.id_column, writer, reader.facts)
