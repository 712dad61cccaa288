"""Manifests and tables, under NeMo's names or those of Common Voice, SpeechBrain, WeNet, fairseq and Hugging Face."""

import os
import re
from collections.abc import Iterator

from tarred_datasets.catalogs.nemo.fields import PATH_KEYS, first_of, number
from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.formats.json_lines import Record, records
from tarred_datasets.formats.tables import table_records, with_decimal_points
from tarred_datasets.packing.speech.clips import MAIN
from tarred_datasets.packing.speech.columns import ALIASES, CLIP_ENDINGS, audio_paths, may_hold_clips, with_aliases
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.paths import WORKING_FOLDER
from tarred_datasets.packing.speech.sources import fairseq, speechbrain
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import with_compressed

TABLES = with_compressed(".csv", ".tsv")

_DELIMITER = re.compile("[,;]")


def gather_manifest(file: File, gathered: Gathered) -> None:
    folder = os.path.dirname(file.location)
    folders = [folder, WORKING_FOLDER, os.path.join(folder, "clips")]  # Common Voice leaves that folder out.
    lines = _table_lines(file, gathered) if file.location.lower().endswith(TABLES) else _json_lines(file, gathered)
    may_have_namesakes = not gathered.finder.has_root and os.path.realpath(folder) != os.getcwd()
    for where, record in lines:
        place = f"{file.location}, {where}"
        with gathered.line_at(place):
            record = _with_main_clip(speechbrain.flattened(record, folders, gathered), gathered)
            _note_channel(record, place, gathered)
            if not fairseq.add_part_of_file(record, place, folders, gathered):
                gathered.add_file(record, place, folders)
                if may_have_namesakes:
                    _note_namesake(record, place, folder, gathered)


def _table_lines(file: File, gathered: Gathered) -> Iterator[tuple[str, Record]]:
    renamed = [old for old, new in gathered.rename.items() if new in ALIASES[MAIN]]
    for line, row in table_records(file, renamed or ALIASES[MAIN], gathered.faults, CLIP_ENDINGS):
        if any("\n" in cell and _holds_rows(cell) for cell in row.values()):
            gathered.faults.append(
                f"{file.location}, line {line}: a quote opens here and closes further down, so the rows between "
                'would become its text. Put quotes around that cell, and double those inside: """Yes,"" she said".'
            )
        else:
            yield f"line {line}", with_decimal_points(with_aliases(gathered.renamed(row)))


def _holds_rows(cell: str) -> bool:
    """Whether the name of a clip stands in it as a cell would."""
    lines = (_DELIMITER.split(line) for line in cell.split("\n"))
    return any(is_audio(own.strip()) for cells in lines if len(cells) > 1 for own in cells)


def _json_lines(file: File, gathered: Gathered) -> Iterator[tuple[str, Record]]:
    lines = speechbrain.entries(file) or ((f"line {at}", own) for at, own in records(file, faults=gathered.faults))
    for where, record in lines:
        record = gathered.renamed(record)
        # NeMo's configs may name any field as the text, so its manifests keep them all.
        yield where, with_aliases(record, keep_names=first_of(record, PATH_KEYS) is not None)


def _with_main_clip(record: Record, gathered: Gathered) -> Record:
    """Of `noisy_wav` and `clean_wav`, the first is the main clip. It keeps its own key too."""
    if first_of(record, PATH_KEYS) is not None:
        return record
    keys = (key for key, value in record.items() if may_hold_clips(key) and audio_paths(value))
    if (key := next((key for key in keys if key.casefold().endswith(CLIP_ENDINGS)), None)) is None:
        return record
    if key.endswith("_wav") and record.keys().isdisjoint(("offset", "start", "stop")):
        record.pop("duration", None)  # SpeechBrain never cuts by it, and its separation recipes write 1.0 for all.
    gathered.further.no_main_column = True
    return record | {MAIN: record[key]}


def _note_channel(record: Record, place: str, gathered: Gathered) -> None:
    if record.get("channel") is not None and number(record["channel"]) is not None:
        gathered.doubt(place, "'channel' stays as a field, and all channels are packed. See channel_selector.")


def _note_namesake(record: Record, place: str, folder: str, gathered: Gathered) -> None:
    """A relative path may name one file beside the manifest, and another in the working folder."""
    written = first_of(record, PATH_KEYS)
    if isinstance(written, str) and not os.path.isabs(written) and os.path.isfile(written):
        beside = os.path.join(folder, written)
        if os.path.isfile(beside) and not os.path.samefile(beside, written):
            advice = "The first is packed; give --data-root to choose."
            gathered.doubt(place, f"the path names a file beside the manifest, and another from here. {advice}")
