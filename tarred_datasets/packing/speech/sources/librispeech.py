"""A folder in LibriSpeech's style: clips, and `.trans.txt` files beside them, at any depth."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.errors import ManifestError
from tarred_datasets.formats.text_files import universal_lines
from tarred_datasets.packing.scratch import as_key, from_key
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.storage.files import describe
from tarred_datasets.storage.patterns import natural_key


def is_librispeech(folders: list[Path]) -> bool:
    return any(path.name.endswith(".trans.txt") for path in _walk(folders, None))


def gather_librispeech(folders: list[Path], gathered: Gathered) -> None:
    gathered.inputs += [str(folder.absolute()) for folder in folders]
    scratch, transcripts = gathered.clips.scratch, []
    unlisted = scratch.table("stem BLOB, path BLOB, PRIMARY KEY (stem, path)", "WITHOUT ROWID")
    for path in _walk(folders, _refuse_unlisted):
        if is_audio(path.name):
            keys = as_key(str(path.with_suffix(""))), as_key(str(path))
            scratch.execute(f"INSERT INTO {unlisted} VALUES (?, ?)", keys)
        elif path.name.endswith(".trans.txt") and not path.name.startswith("."):
            transcripts.append(str(path))

    def take(stem: bytes) -> str | None:
        """The audio file of that name, or the last of several, which are all listed from now on."""
        paths = list(map(from_key, scratch.column(f"SELECT path FROM {unlisted} WHERE stem = ?", stem)))
        scratch.execute(f"DELETE FROM {unlisted} WHERE stem = ?", (stem,))
        return sorted(paths, key=natural_key)[-1] if paths[1:] else next(iter(paths), None)

    for path in map(Path, sorted(transcripts, key=natural_key)):
        for line, name, text in _transcripts(path):
            audio = os.path.basename(take(as_key(str(path.parent / name))) or f"{name}.flac")
            record = {"audio_filepath": audio, "text": text, "speaker": name.partition("-")[0]}
            gathered.add_file(gathered.renamed(record), f"{path}, line {line}", [str(path.parent)])
    left = map(from_key, scratch.column(f"SELECT max(path) FROM {unlisted} GROUP BY stem"))
    gathered.faults += [
        f"{own}: no .trans.txt beside it lists it. Add its line." for own in sorted(left, key=natural_key)
    ]


def _transcripts(path: Path) -> Iterator[tuple[int, str, str]]:
    for line, text in enumerate(universal_lines(describe(str(path), ManifestError)), 1):
        if words := text.split(None, 1):
            yield line, words[0], "".join(words[1:]).strip()


def _refuse_unlisted(error: OSError) -> None:
    if os.path.basename(error.filename) != "lost+found":  # The top of a disk has it, and only root may list it.
        raise ManifestError(f"{error.filename} cannot be listed: {error.strerror}. Check its permissions.")


def _walk(folders: list[Path], on_error: Callable[[OSError], None] | None) -> Iterator[Path]:
    """Every file, through links to folders too, but through no folder twice."""
    seen = set()
    steps = (step for top in folders for step in os.walk(top.absolute(), onerror=on_error, followlinks=True))
    for folder, subfolders, names in steps:
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (Path(folder, name) for name in names)
