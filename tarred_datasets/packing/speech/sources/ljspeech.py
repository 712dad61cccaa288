"""LJSpeech's `metadata.csv`: no header, and `ID|text|normalized text` for each clip in the folder `wavs`."""

import itertools
import os
import re

from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.text_files import universal_lines
from tarred_datasets.packing.speech.clips import MAIN
from tarred_datasets.packing.speech.columns import ALIASES, CLIP_ENDINGS
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.paths import WORKING_FOLDER
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import with_compressed

_LISTS = with_compressed(".csv", ".txt")
_TRIED_LINES = 10
_CELLS = re.compile("[|,;\t]")
_WORD = re.compile(r"[a-z]+|[^\W\d_]")  # In scripts without spaces, a character.


def is_ljspeech(file: File, gathered: Gathered) -> bool:
    """Whether one of its first lines names a clip before a bar, and none before it is a header."""
    if not file.location.lower().endswith(_LISTS):
        return False
    for line in itertools.islice(filter(str.strip, universal_lines(file)), _TRIED_LINES):
        name, *texts = (cell.strip() for cell in line.split("|"))
        if texts and (is_audio(name) or gathered.finder.look_for(f"{name}.wav", _folders(file))):
            return True
        if any(_names_the_audio(cell.strip(' "'), gathered) for cell in _CELLS.split(line.strip())):
            break
    return False


def _names_the_audio(column: str, gathered: Gathered) -> bool:
    return column in gathered.rename or column.casefold() in ALIASES[MAIN] or column.casefold().endswith(CLIP_ENDINGS)


def gather_ljspeech(file: File, gathered: Gathered) -> None:
    """Every quote is text, as it is in the corpus."""
    _require_no_speakers(file)
    for line, text in enumerate(universal_lines(file), 1):
        if not text.strip():
            continue
        with gathered.line_at(place := f"{file.location}, line {line}"):
            name, *texts = (cell.strip() for cell in text.split("|"))
            if not texts or any(texts[2:]):
                raise ManifestError(
                    "it is not ID|text or ID|text|normalized text. Correct it, or give the file a header that "
                    "names its columns, such as path|speaker|text."
                )
            record = {MAIN: name if is_audio(name) else f"{name}.wav", "text": texts[0]}
            if any(texts[1:]):
                record["normalized_text"] = texts[1]
            gathered.add_file(gathered.renamed(record), place, _folders(file))


def _require_no_speakers(file: File) -> None:
    """Lists for speech synthesis also come as path|speaker|text and path|text|speaker, which look the same."""
    head = [line.strip().split("|") for line in itertools.islice(universal_lines(file), _TRIED_LINES)]
    pairs = [(cells[1].strip(), cells[2].strip()) for cells in head if len(cells) == 3 and cells[2].strip()]
    if pairs and not any(set(_WORD.findall(a.casefold())) & set(_WORD.findall(b.casefold())) for a, b in pairs):
        raise ManifestError(
            f"{file.location} has {pairs[0][0]!r} and {pairs[0][1]!r} where LJSpeech has a text and its normalized "
            "form. Give it a header that names its columns, such as path|speaker|text."
        )


def _folders(file: File) -> list[str]:
    folder = os.path.dirname(file.location)
    return [folder, WORKING_FOLDER, os.path.join(folder, "wavs")]
