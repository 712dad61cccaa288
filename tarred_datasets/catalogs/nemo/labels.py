"""Manifests whose lines carry a label, as NeMo presents them."""

import json
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets.catalogs.nemo.matching import is_audio
from tarred_datasets.catalogs.nemo.paged import LinePage, PagedManifest
from tarred_datasets.catalogs.nemo.parsing import as_manifest
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ManifestError
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.patterns import PathLike, Paths

LABEL_KEYS = ("command", "target", "label")


def label_keys(manifest: PagedManifest) -> list[str]:
    """Those of `LABEL_KEYS` that its lines have. A `target` may instead be a further clip, as the first line shows."""
    keys = [key for key in LABEL_KEYS if key in manifest.names and key not in manifest.clips]
    if "target" in keys and len(filled := np.flatnonzero(manifest.pages.sizes)):
        first = Line(manifest.page(filled.item(0)), 0).get("target")
        if isinstance(first, str) and is_audio(first):
            keys.remove("target")
    return keys


class SpeechLabel(NamedTuple):
    audio_file: str
    duration: float | None
    label: Any
    offset: float | None


class ASRSpeechLabel(Selection[SpeechLabel]):
    """The lines of manifests with labels, as a read-only sequence of named tuples. No audio is read.

    An entry has `audio_file`, `duration`, `label` and `offset`. The label is the first that the line has of `command`,
    `target` and `label`. Lines that are marked `_skipme` are left out.

    Args:
        manifests_files: The manifests, as for `td.ASRAudioText`.
        is_regression_task: Give each label as a float.
        min_duration: The fewest seconds of a kept line. This and all below are as for `td.ASRAudioText`.
        max_duration: The most seconds of a kept line.
        max_number: The most lines to keep.
        do_sort_by_duration: Put the shortest first.
        index_by_file_id: Provide `mapping`.
        cache_dir: The folder of the cache.
        storage_options: The settings for servers and object stores.

    Raises:
        ManifestError: If a kept line has no label or, for regression, one that is not a finite number.

    Example:
        ```python
        lines = td.ASRSpeechLabel("data/speakers/tarred_audio_manifest.json")
        speakers, first = lines.uniq_labels, lines[0].label
        ```
    """

    def __init__(
        self,
        manifests_files: Paths | PagedManifest,
        is_regression_task: bool = False,
        *,
        min_duration: float | None = None,
        max_duration: float | None = None,
        max_number: int | None = None,
        do_sort_by_duration: bool = False,
        index_by_file_id: bool = False,
        cache_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        manifest = as_manifest(manifests_files, cache_dir, storage_options)
        super().__init__(manifest, min_duration, max_duration, max_number, do_sort_by_duration, index_by_file_id)
        self.coded = CodedLabels(self, is_regression_task)

    @cached_property
    def uniq_labels(self) -> list[Any]:
        """The distinct labels of the kept lines, sorted by value if all are numbers, and otherwise as text."""
        return sort_labels(self.coded.distinct)

    @cached_property
    def mapping(self) -> dict[str, int]:
        """The index of the last entry that has each file ID. It needs `index_by_file_id=True`."""
        return {name: indices[-1] for name, indices in self._index().items()}

    def _entry(self, line: Line) -> SpeechLabel:
        audio_file, duration, offset = self._clip(line)
        return SpeechLabel(audio_file, duration, self.coded.distinct[self.coded.code(line)], offset)


class CodedLabels:
    """`distinct[code(line)]` is the label of each kept line, so that each is parsed and checked only once."""

    def __init__(self, selection: Selection[Any], as_numbers: bool) -> None:
        self._manifest = selection.manifest
        # With nothing else to go by, NeMo's labels may be the names of files.
        self._keys = label_keys(self._manifest) or ([] if "target" in self._manifest.clips else ["target"])
        key = [selection.kept.filter, self._keys]
        found = self._manifest.derive("labels", key, lambda: self._find(selection), quiet=True).table
        self._first_lines = found["line"].to_numpy()
        self.distinct: list[Any] = json.loads(f"[{','.join(found['label'].to_pylist())}]")
        self._codes = {_hashable(label): code for code, label in enumerate(self.distinct)}
        if None in self.distinct:
            place = self.place_of(self.distinct.index(None))
            raise ManifestError(f"{place} has no 'label', 'target' or 'command'. Add one, or remove the line.")
        if as_numbers:
            self.distinct = [self.as_number(code, label) for code, label in enumerate(self.distinct)]

    def code(self, line: Line) -> int:
        return self._codes[_hashable(self._label(line))]

    def place_of(self, code: int) -> str:
        """The first line that has `distinct[code]`."""
        return self._manifest.place(self._first_lines.item(code))

    def as_number(self, code: int, value: Any) -> float:
        try:
            if math.isfinite(float(value)):
                return float(value)
        except (TypeError, ValueError):
            pass
        raise ManifestError(f"{self.place_of(code)} has the target {value!r}. Regression needs a finite number.")

    def _label(self, line: Line) -> Any:
        for key in self._keys:
            if (label := line.lines.field[key](line.number)) is not None:
                return label
        return None

    def _find(self, selection: Selection[Any]) -> pa.Table:
        """Each label as JSON, in the order of their first lines."""
        firsts: dict[str, int] = {}
        for number in np.flatnonzero(selection.kept.tally.rows).tolist():
            page = LinePage(self._manifest, number)
            for line in self._candidates(page, selection.kept.in_page(number)).tolist():
                label, entry = json.dumps(self._label(Line(page, line))), page.entry(line)
                firsts[label] = min(firsts.get(label, entry), entry)
        schema = pa.schema({"label": pa.large_string(), "line": pa.int64()})
        return pa.table([list(firsts), list(firsts.values())], schema=schema).sort_by("line")

    def _candidates(self, page: LinePage, lines: Ints) -> Ints:
        """Those of the lines that may be the first with their label."""
        keys = [key for key in self._keys if key in page.names]
        if len(keys) != 1 or page.table[keys[0]].type not in (pa.large_string(), pa.int64()):
            return lines
        codes = pc.dictionary_encode(page.table[keys[0]].chunk(0).take(lines), null_encoding="encode").indices
        return lines[np.unique(codes.to_numpy(), return_index=True)[1]]


def _hashable(label: Any) -> object:
    """It keeps 1, 1.0 and True apart."""
    return label if type(label) in (str, int) else (json.dumps(label),)


def label_name(label: Any) -> str:
    """One spelling for 3, 3.0 and "3", which YAML, JSON and spreadsheets do not keep apart."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def sort_labels(labels: list[Any]) -> list[Any]:
    """The distinct labels, by value if all are numbers and else as text."""
    named = {label_name(label): label for label in reversed(labels)}
    numeric = all(isinstance(label, int | float) for label in named.values())
    return sorted(named.values(), key=None if numeric else label_name)
