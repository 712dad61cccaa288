"""fairseq's lists of clips under a root folder, and the paths in its speech-to-text tables that name part of a file."""

import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.text_files import universal_lines
from tarred_datasets.packing.speech.clips import MAIN, AudioFile, ClipBytes
from tarred_datasets.packing.speech.conversion import format_of
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.paths import WORKING_FOLDER, names_a_file
from tarred_datasets.storage.files import File, OpenFiles, describe
from tarred_datasets.storage.patterns import with_compressed

_PART = re.compile(r"(.+\.(\w+)):([0-9]{1,18}):([0-9]{1,18})")
_CLIP_AND_FRAMES = re.compile(r"([^\t]+)\t\s*[0-9.]+\s*")
_LISTS = with_compressed(".tsv")


def _from_letters(line: str) -> str:
    return line.replace(" ", "").replace("|", " ").strip()


def _from_units(line: str) -> list[int]:
    try:
        return list(map(int, line.split()))
    except ValueError:
        raise ManifestError("its line of the .km file is not whole numbers. Correct it.") from None


# For each key, the extensions of the files that may give it, and what a line of each means.
_LABELS: dict[str, dict[str, Callable[[str], Any]]] = {
    "text": {"wrd": str.strip, "ltr": _from_letters},
    "phn": {"phn": str.strip},
    "km": {"km": _from_units},
}


def is_list(file: File) -> bool:
    """Whether it has a root alone on its first line, and then a clip with its count of frames."""
    if not file.location.lower().endswith(_LISTS):
        return False
    head = [text for _, text in itertools.islice(_lines(file), 2)]
    clip = _CLIP_AND_FRAMES.fullmatch(head[1]) if len(head) == 2 and "\t" not in head[0].strip() else None
    return clip is not None and (is_audio(clip[1]) or _PART.fullmatch(clip[1]) is not None)


def gather_list(file: File, gathered: Gathered) -> None:
    lines, folder = _lines(file), os.path.dirname(file.location)
    root = os.path.expanduser(next(lines)[1].strip())
    folders = [os.path.join(folder, root), root, folder, WORKING_FOLDER]
    labels = list(_labels(file))
    for line, text in lines:
        place = f"{file.location}, line {line}"
        own = [(key, read, next(rest)) for key, read, rest in labels]
        with gathered.line_at(place):
            if (clip := _CLIP_AND_FRAMES.fullmatch(text)) is None:
                raise ManifestError("it is not a path, a tab and a count of frames. Correct it.")
            record = gathered.renamed({MAIN: clip[1]} | {key: read(label) for key, read, label in own})
            if not add_part_of_file(record, place, folders, gathered):
                gathered.add_file(record, place, folders)


def _lines(file: File) -> Iterator[tuple[int, str]]:
    return ((line, text.rstrip("\n")) for line, text in enumerate(universal_lines(file), 1) if text.strip())


def _labels(file: File) -> Iterator[tuple[str, Callable[[str], Any], Iterator[str]]]:
    """The files beside the list that have a line for each of its clips, in the same order."""
    stem, clips = file.location[: file.location.lower().rindex(".tsv")], sum(1 for _ in _lines(file)) - 1
    for key, kinds in _LABELS.items():
        paths = ((stem + suffix, read) for kind, read in kinds.items() for suffix in with_compressed(f".{kind}"))
        for path, read in itertools.islice((own for own in paths if names_a_file(own[0])), 1):
            count = filled = 0
            for count, text in enumerate(universal_lines(describe(path, ManifestError)), 1):
                filled = count if text.strip() else filled
            if not filled <= clips <= count:
                raise ManifestError(
                    f"{path} has {count} lines, and {file.location} lists {clips} clips. Only their order pairs "
                    "them, so make both again."
                )
            yield key, read, universal_lines(describe(path, ManifestError))


def add_part_of_file(record: Record, place: str, folders: Sequence[str], gathered: Gathered) -> bool:
    """Take a line whose path is `a.zip:BYTE:SIZE`, or `a.wav:SAMPLE:COUNT`. Return whether it was one."""
    written = record.get(MAIN)
    if not isinstance(written, str) or not (":" in written or written.endswith(".npy")):
        return False
    if written.endswith(".npy"):
        raise ManifestError(_features(written))
    if (part := _PART.fullmatch(written)) is None or gathered.finder.look_for(written, folders):
        return False
    if gathered.skips(record):
        return True
    found, start, count = gathered.finder.find(part[1], folders), int(part[3]), int(part[4])
    if part[2].lower() == "zip":
        found = _in_zip(found.source.file, start, count, str(record.get("id", start)), written)
    else:
        whole = gathered.probe(found.source)
        record |= {"offset": whole._replace(frames=start).seconds, "duration": whole._replace(frames=count).seconds}
    gathered.add_listed(record, place, found, folders)
    return True


def _in_zip(file: File, start: int, size: int, name: str, written: str) -> AudioFile:
    if start + size > file.size:
        raise ManifestError(f"{written!r} runs past the {file.size} bytes of that file. Make the table again.")
    source = ClipBytes(file, name, start, size)
    with OpenFiles() as files:
        member = source.open(files)
        if member.read(0, 6) == b"\x93NUMPY":
            raise ManifestError(_features(written))
        return AudioFile(f"{name}.{format_of(member) or 'wav'}", source)


def _features(written: str) -> str:
    return f"{written!r} holds features, not audio. Prepare the data again with --use-audio-input."
