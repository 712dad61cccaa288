"""A Kaldi data folder: `wav.scp`, and any of `segments`, `text`, `spk2gender` and the `utt2` files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tarred_datasets.catalogs.nemo.fields import TRACKS, number
from tarred_datasets.errors import ConfigError, ManifestError, Unreachable
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.formats.text_files import universal_lines
from tarred_datasets.packing.speech.clips import AudioFile
from tarred_datasets.packing.speech.conversion import format_of
from tarred_datasets.packing.speech.gathering import Gathered
from tarred_datasets.packing.speech.paths import WORKING_FOLDER, names_a_file
from tarred_datasets.storage.fetch import pipes
from tarred_datasets.storage.files import describe
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import with_compressed
from tarred_datasets.storage.urls import PIPE

RECORDINGS = with_compressed("wav.scp")

_FIELDS = {"text": "text", "utt2spk": "speaker", "utt2lang": "lang"}
_MEASURED_ANEW = ("utt2dur", "utt2num_frames", "utt2num_samples")
_IN_ARCHIVE = re.compile(r".+:[0-9]+(\[.*\])?")
_PATIENCE = 600  # Seconds that a command may print nothing.


def is_kaldi(folder: Path) -> bool:
    return any(names_a_file(folder / name) for name in RECORDINGS)


def gather_kaldi(folder: Path, gathered: Gathered, run_commands: bool) -> None:
    gathered.inputs.append(str(folder.absolute()))
    scp, segments, genders = (_Table.read(folder, name, gathered) for name in ("wav.scp", "segments", "spk2gender"))
    assert scp is not None
    recordings = _Recordings(scp, folder, gathered, run_commands)
    others = sorted({path.name for path in folder.glob("utt2*") if not path.suffix} - {*_FIELDS, *_MEASURED_ANEW})
    names = _FIELDS | {name: name.removeprefix("utt2") for name in others}
    fields = {key: table for name, key in names.items() if (table := _Table.read(folder, name, gathered))}
    utterances = segments or scp
    for place, name, rest in utterances.lines():
        with gathered.line_at(place):
            recording, record = _segment(rest) if segments else (name, {})
            record |= {key: value for key, table in fields.items() if (value := table.get(name)) is not None}
            if "text" in fields and "text" not in record:
                raise ManifestError(f"{fields['text'].path} has no line for {name!r}. Add it, or remove this line.")
            if genders and (gender := genders.get(record.get("speaker", ""))):
                record["gender"] = gender
            gathered.add(gathered.renamed({"id": name} | record), place, recordings.find(recording))
    for place, name, _ in fields["text"].lines() if "text" in fields else ():
        if utterances.get(name) is None:
            gathered.faults.append(f"{place}: {utterances.path} has no line for {name!r}. Add it, or remove this line.")


def _segment(text: str) -> tuple[str, Record]:
    """The recording, and the fields that place the segment."""
    match text.split():
        case [recording, first, last, *channel] if len(channel) <= 1 and all(map(str.isdecimal, channel)):
            start, end = number(first), None if re.fullmatch(r"-1(\.0*)?", last) else number(last) or 0.0
            if start is not None and (end is None or end > start):
                duration = {} if end is None else {"duration": round(end - start, 9)}
                tracks = {TRACKS: [int(channel[0])]} if channel else {}
                return recording, {"offset": start} | duration | tracks
    raise ManifestError(
        f"{text!r:.200} is not a recording, a start, a later end (or -1) in seconds, and perhaps a channel. Correct it."
    )


class _Table:
    """A file with a name and a value on each line, kept on disk to be looked up."""

    def __init__(self, path: Path, gathered: Gathered) -> None:
        self.path, self._scratch = path, gathered.clips.scratch
        self._name = self._scratch.table("line INTEGER PRIMARY KEY, name TEXT UNIQUE, value TEXT")
        for line, text in enumerate(universal_lines(describe(str(path), ManifestError)), 1):
            if words := text.split(None, 1):
                row = line, words[0], "".join(words[1:]).strip()
                if not self._scratch.execute(f"INSERT OR IGNORE INTO {self._name} VALUES (?, ?, ?)", row).rowcount:
                    gathered.faults.append(f"{path}, line {line}: {words[0]!r} has a line already. Remove one.")

    @classmethod
    def read(cls, folder: Path, name: str, gathered: Gathered) -> "_Table | None":
        paths = (folder.absolute() / own for own in with_compressed(name))
        return next((cls(path, gathered) for path in paths if names_a_file(path)), None)

    def get(self, name: str) -> str | None:
        return next(self._scratch.column(f"SELECT value FROM {self._name} WHERE name = ?", name), None)

    def lines(self) -> Iterator[tuple[str, str, str]]:
        """Each line's place, name and value."""
        rows = self._scratch.execute(f"SELECT * FROM {self._name} ORDER BY line")
        return ((f"{self.path}, line {line}", name, value) for line, name, value in rows)


class _Recordings:
    """The audio that `wav.scp` names. What a command prints is staged once."""

    def __init__(self, scp: _Table, folder: Path, gathered: Gathered, run_commands: bool) -> None:
        self._scp, self._gathered = scp, gathered
        # Kaldi's tools run in the recipe's folder, which holds data/train.
        self._folders = [WORKING_FOLDER, str(folder), os.path.normpath(folder.absolute() / "../..")]
        self._made: dict[str, AudioFile | str] = {}
        for place, _, value in () if run_commands else scp.lines():
            if self._is_command(value):
                raise ConfigError(
                    f"{place} is a shell command, {value!r:.200}, and none is run unless you ask. If you trust "
                    "every line of that file, give --run-commands (run_commands=True)."
                )

    def find(self, recording: str) -> AudioFile:
        if (value := self._scp.get(recording)) is None:
            raise ManifestError(f"{self._scp.path} has no line for {recording!r}. Add it, or remove this line.")
        if not self._is_command(value):
            return self._file(recording, value)
        if recording not in self._made:
            self._made[recording] = self._run(recording, value)
        if isinstance(made := self._made[recording], str):
            raise ManifestError(made)
        return made

    def _is_command(self, value: str) -> bool:
        return value.endswith("|") and not self._gathered.finder.look_for(value, self._folders)

    def _file(self, recording: str, path: str) -> AudioFile:
        finder = self._gathered.finder
        if _IN_ARCHIVE.fullmatch(path) and not finder.look_for(path, self._folders):
            raise ManifestError(
                f"{path!r} is an offset into a Kaldi archive, which is not read. Write the recordings as files, or "
                f"make the line the command `wav-copy {path} - |`."
            )
        found = finder.find(path, self._folders)
        return AudioFile(recording + (os.path.splitext(found.written)[1] or ".wav"), found.source)

    def _run(self, recording: str, command: str) -> AudioFile | str:
        """What the command prints, or how it failed."""
        try:
            data = b"".join(pipes.run(PIPE + command.removesuffix("|"), _PATIENCE))
        except Unreachable as error:
            return str(error)
        if not data:
            return f"{command!r:.200} printed nothing. Make it write the audio to its standard output."
        name = f"{recording}.{format_of(Member.of_bytes(data, recording)) or 'wav'}"
        return AudioFile(name, self._gathered.staged.add(name, data))
