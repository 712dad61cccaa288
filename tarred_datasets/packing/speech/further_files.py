"""Which columns of paths hold further clips. That is known only once all lines are seen."""

import contextlib
from collections.abc import Callable, Collection, Sequence

from tarred_datasets.audio.decode import Probe
from tarred_datasets.catalogs.nemo.fields import OwnKeys
from tarred_datasets.errors import DecodeError, ManifestError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.packing.scratch import as_key, from_key
from tarred_datasets.packing.speech import columns
from tarred_datasets.packing.speech.clip_table import ClipTable
from tarred_datasets.packing.speech.clips import AudioFile, ClipBytes, FurtherClip, seconds_in
from tarred_datasets.packing.speech.paths import Finder


class FurtherFiles:
    """The audio files that a line names besides its main clip. `doubt` takes a place and a warning."""

    def __init__(
        self, clips: ClipTable, finder: Finder, probe: Callable[[ClipBytes], Probe], doubt: Callable[[str, str], None]
    ) -> None:
        self._clips, self._finder, self._probe, self._doubt = clips, finder, probe, doubt
        self._unusable = clips.scratch.table("clip INTEGER, key BLOB, place BLOB, fault BLOB")
        self.certain_keys: set[str] = set()  # Those of clips that were not told from a path alone.
        self.no_main_column = False  # The lines have only clips such as `noisy_wav` and `clean_wav`.

    def named_in(
        self, record: Record, place: str, main: AudioFile, folders: Sequence[str], passed_over: Collection[str]
    ) -> tuple[list[FurtherClip], list[tuple[str, str]]]:
        """The files that can be clips, and the key and fault of each that cannot."""
        named, unusable = [], []
        for key, value in record.items():
            if key in passed_over or not columns.may_hold_clips(key):
                continue
            for item, path in columns.audio_paths(value):
                found = self._finder.look_for(path, folders)
                if columns.seems_an_origin(key) and not self.no_main_column:
                    if found and found.source != main.source:
                        advice = "If they are clips, rename it; if not, give --keep-paths."
                        self._doubt(place, f"{key!r} seems to name recordings, and stays as text. {advice}")
                elif found is None:
                    unusable.append((key, self._finder.absence(path)))
                elif fault := self._fault(clip := FurtherClip(key, item, *found), record, main):
                    unusable.append((key, fault))
                else:
                    named.append(clip)
        return named, unusable

    def note(self, number: int, place: str, unusable: list[tuple[str, str]]) -> None:
        if rows := [(number, as_key(key), as_key(place), as_key(fault)) for key, fault in unusable]:
            self._clips.scratch.executemany(f"INSERT INTO {self._unusable} VALUES (?, ?, ?, ?)", rows)

    def leave_paths_as_text(self) -> None:
        """Keep only the clips that a manifest of loose files could not name."""
        self._clips.further_keys &= self.certain_keys

    def judge(self, skip_bad: bool) -> list[str]:
        """A column with an unusable file stays text, unless it surely holds clips. Then return that line's fault."""
        scratch, clip_keys = self._clips.scratch, self._clips.further_keys
        partial = clip_keys.intersection(map(from_key, scratch.column(f"SELECT DISTINCT key FROM {self._unusable}")))
        for key in () if self.no_main_column else partial - self.certain_keys:
            if not (skip_bad and key.endswith(columns.CLIP_ENDINGS)):
                clip_keys.remove(key)
        faults, removed = [], None
        warnings: dict[str, str] = {}
        for number, *texts in scratch.execute(f"SELECT * FROM {self._unusable} ORDER BY rowid"):
            key, place, fault = map(from_key, texts)
            if key not in clip_keys:
                self._doubt(place, warnings.setdefault(key, _left_as_text(key, fault, key in partial)))
            elif number != removed:
                faults.append(f"{place}: its {key!r} {fault} If that column holds no clips, name it in --keep-paths.")
                self._clips.remove(number)
                removed = number
        return faults

    def _fault(self, clip: FurtherClip, record: Record, main: AudioFile) -> str | None:
        if not clip.source.size:
            return f"{clip.written!r} is empty. Replace it."
        try:
            has_own_cut = clip.own_cut(record) is not None
        except ManifestError as error:
            return f"{clip.written!r} cannot be cut, as {error}"
        if has_own_cut or not (offset := seconds_in(record, ("offset",))) or main.source.staged:
            return None
        with contextlib.suppress(DecodeError):  # Bad audio is reported with all the rest.
            if self._probe(clip.source).seconds <= offset < self._probe(main.source).seconds:
                own = OwnKeys.of(clip.key).offset
                return f"{clip.written!r} ends before the line's offset. To take it whole, set {own!r} to 0."
        return None


def _left_as_text(key: str, fault: str, some_are_usable: bool) -> str:
    renaming = "" if key.endswith(columns.CLIP_ENDINGS) else f"--rename {key}={key}_filepath "
    skipping = f" To pack the rest without those lines, give {renaming}--skip-bad." if some_are_usable else ""
    return (
        f"{key!r} names audio files that do not exist or do not fit, so none of its files is packed, and it stays as "
        f"text: {fault}{skipping} If it holds no clips, give --keep-paths."
    )
