"""A manifest made from the shards themselves, where each clip has its transcript or label beside it."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tarred_datasets.catalogs.lengths import STATED
from tarred_datasets.catalogs.members import report_damage, report_faults, report_links
from tarred_datasets.catalogs.nemo.arranging import Stretch, arrange
from tarred_datasets.catalogs.nemo.fields import DURATION_KEYS, PATH_KEYS, first_of, is_set
from tarred_datasets.catalogs.nemo.layout import TAR_KEY
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.catalogs.tar_clips import SAMPLE_ID, TarSample, grouped, trusted_durations
from tarred_datasets.errors import DecodeError, ManifestError
from tarred_datasets.formats import by_extension, columns
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.tar_index import Index, checks_of, index_of
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.blocks import BlockWriter
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.threads import ahead

_ABOUT_THE_SOURCE = (*PATH_KEYS, *DURATION_KEYS, "offset", "shard_id", "text_filepath")
_OUR_OWN = (SAMPLE_ID, STATED, TAR_KEY, "_fault")  # We act on these, so a sidecar must not set them.
_TEXT_KEYS = ("text", "transcript", "transcription", "sentence", "normalized_text")
_THREADS = 8


class SidecarManifest(PagedManifest):
    """A line for each audio member. Its `.txt` gives the text, its `.cls` the label, and its `.json` any keys.

    Each clip must give one of the keys of `needed`, if there are any. With None, no clip may have anything beside it.
    With `as_samples`, the clips of one sample share a line, and a stated duration may be trusted. NeMo's classes do
    without, since their batches and stored states depend on their lines.
    """

    id_column = SAMPLE_ID

    def __init__(
        self,
        shards: list[File],
        storage: Storage,
        strict: bool,
        needed: Sequence[str] | None = (),
        as_samples: bool = False,
    ) -> None:
        write = partial(_write, shards, storage, strict, needed, as_samples)
        key = [strict, needed, checks_of(shards, storage), *(["as samples"] if as_samples else [])]
        pages = StoredPages(storage.cache.blocks("sidecars", [shards, key, "pages"], write))
        super().__init__(pages, shards, storage.cache, key)
        self.whole_clips = not as_samples or not self.names.keys() & {STATED, SAMPLE_ID}
        if "_fault" in self.names:
            report_faults(self.table["_fault"].drop_null())
        for damage, links in pages.facts["notes"]:
            report_damage(damage, strict, {})
            report_links(links)

    def place(self, line: int) -> str:
        return f"{self.field['audio_filepath'](line)!r} in {self.files[self.file_of(line)].location}"


def clips_of(index: Index, files: OpenFiles) -> Iterator[tuple[Member, list[Member]]]:
    """Each audio member, and the members that describe it: those with its stem, or else with its key."""
    members = {_with_lower_extension(name): index.member(at, files) for at, name in enumerate(index.names)}
    for at, name in enumerate(index.names):
        if is_audio(name):
            folder, base = posixpath.split(name)
            stems = dict.fromkeys(posixpath.join(folder, own) for own in (base.rpartition(".")[0], base.split(".")[0]))
            beside = (
                [
                    members[key]
                    for kind in ("json", *by_extension.TEXT_EXTENSIONS, "cls")
                    if (key := f"{stem}.{kind}") in members
                ]
                for stem in stems
            )
            yield index.member(at, files), next(filter(None, beside), [])


def _with_lower_extension(name: str) -> str:
    stem, extension = posixpath.splitext(name)
    return stem + extension.lower()


def _described_by(sidecars: list[Member]) -> Record:
    record: Record = {}
    for member in sidecars:
        kind = member.name.rpartition(".")[2].lower()
        value = by_extension.decode("txt" if kind == "cls" else kind, member)
        if kind == "cls":
            record["label"] = int(value) if value.strip().removeprefix("-").isdecimal() else value.strip()
        elif kind != "json":
            record["text"] = " ".join(value.strip().replace("\r\n", "\n").split("\n"))
        elif isinstance(value, dict):
            record |= value
            record |= next(({"text": value[key]} for key in _TEXT_KEYS if value.get(key) is not None), {})
    return record


def _write(
    shards: list[File],
    storage: Storage,
    strict: bool,
    needed: Sequence[str] | None,
    as_samples: bool,
    writer: BlockWriter,
) -> None:
    def one(shard: File) -> tuple[pa.Table, list[str]]:
        index = index_of(shard, storage)
        if strict:
            report_damage(index.damage, strict, {})
        with OpenFiles() as files:
            clips = list(clips_of(index, files))
            samples = grouped(clips) if as_samples else [TarSample(clip, sidecars, {}) for clip, sidecars in clips]
            described = [_description(sample, strict, needed) for sample in samples]
            stated = trusted_durations(samples, described) if as_samples else {}
            records = [_line(sample, described[at], stated.get(at), strict) for at, sample in enumerate(samples)]
        return columns.from_records(records) if records else pa.table({}), [index.damage, index.links_note()]

    def stretches() -> Iterator[Stretch]:
        is_empty = True
        for number, (table, note) in enumerate(ahead(one, shards, _THREADS)):
            notes.append(note)
            is_empty &= not len(table)
            yield Stretch(table, np.full(len(table), number), np.full(len(table), np.nan))
        if is_empty:
            raise ManifestError(
                f"{shards[0].location} and the other shards hold no audio. Check the paths. Tokens are read by "
                "td.TokenDataset, and by `tarred plan` with --length."
            )

    notes: list[list[str]] = []
    arrange(stretches(), np.zeros(len(shards), int), SidecarManifest.id_column, writer, {"notes": notes})


def _description(sample: TarSample, strict: bool, needed: Sequence[str] | None) -> Record:
    clip, sidecars, _ = sample
    if needed is None and sidecars:
        raise ManifestError(
            f"{clip} has {sidecars[0].name!r} beside it, but the first clips have nothing. Give the "
            "dataset's manifest, or open the shards apart."
        )
    try:
        if needed is not None and not sidecars:
            raise DecodeError(f"{clip} has no .txt, .json or .cls beside it. Give the dataset's manifest.")
        record = _described_by(sidecars)
        if needed and first_of(record, needed) is None:
            raise DecodeError(f"What is beside {clip} gives no {needed[0]!r}. Add it, or give the dataset's manifest.")
    except (DecodeError, ChecksumMismatch) as error:
        return _left_out(error, strict)
    return {key: value for key, value in record.items() if key not in _OUR_OWN}


def _line(sample: TarSample, described: Record, stated: float | None, strict: bool) -> Record:
    record = {key: value for key, value in described.items() if key not in _ABOUT_THE_SOURCE}
    lengths: Record = {"duration": stated or 0.0}
    if stated is not None:
        lengths[STATED] = True
    elif not isinstance(described, _LeftOut):
        try:
            lengths = sample.measured()
        except (DecodeError, ChecksumMismatch) as error:
            record = _left_out(error, strict)
    own = {"audio_filepath": sample.main.name, **lengths, "_skipme": is_set(record.get("_skipme"))}
    return {**record, **sample.names(), **own}


class _LeftOut(dict[str, Any]):
    """The line of a clip that is at fault."""


def _left_out(error: Exception, strict: bool) -> Record:
    if strict:
        raise error
    return _LeftOut(_skipme=True, _fault=str(error))
