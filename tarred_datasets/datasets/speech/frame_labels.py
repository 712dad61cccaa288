"""Fields that run along a line's audio at a rate of their own, and follow it through cuts and changes of speed."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tarred_datasets.audio.segment import Move
from tarred_datasets.catalogs.nemo.listed import ListedRows
from tarred_datasets.catalogs.nemo.pages import LinePages
from tarred_datasets.datasets.speech.fields import ARRAYS, Field
from tarred_datasets.engine.deferred import Array
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ManifestError

_SPARE_LABELS = 2  # A model's first frame takes more than one hop, and a centred transform adds a frame.
_SPARE_SECONDS = 0.01  # Durations are often rounded.
_MOST_LABELS_IN_STEP = 16
_TINY = 1e-6  # Labels, for products that floats cannot hold.


class FrameLabels(NamedTuple):
    """Label i is for the seconds from `i / rate` to `(i + 1) / rate` of its line's clip.

    `filler` is the label of audio that an augmentor adds.
    """

    field: Field
    rate: float
    filler: float

    @classmethod
    def of(cls, name: str, rate: float, rows: ListedRows, pad_values: Mapping[str, float]) -> "FrameLabels":
        field = Field.of(name, rows, pad_values)
        if field.dtype is str:
            found = rows.derive("fractions", name, lambda: _find_fractions(rows.manifest.pages, name), quiet=True)
            field = Field(name, ARRAYS, np.float64 if found.table["any"][0].as_py() else np.int64)
        if field.form != ARRAYS:
            raise ManifestError(
                f"The lines of {rows.manifest.name} do not all have frame labels of one form under {name!r}. Give each "
                "a list of numbers, each a list of equally long such lists, or each a text of numbers and spaces."
            )
        return cls(field, rate, pad_values.get(name, 0))

    def read(self, line: Line, seconds: float) -> Array:
        """All labels of a line whose clip is so long."""
        name, labels = self.field.name, self._parse(line)
        wanted = seconds * self.rate
        if not len(labels) or abs(len(labels) - wanted) > _SPARE_LABELS + _SPARE_SECONDS * self.rate:
            raise ManifestError(
                f"{line.place} has {len(labels)} labels under {name!r}, but {seconds:g} s at {self.rate:g} a second "
                f"need {round(wanted)}. Correct the line, or the rate in frame_labels."
            )
        return labels

    def along(self, labels: Array, start: int, moves: Sequence[Move], frames: int, sample_rate: int) -> Array:
        """The labels of the `frames` that `moves` made of the clip from `start` on, each taken at its middle."""
        hop = sample_rate / self.rate
        middles = np.minimum((np.arange(math.ceil(frames / hop - _TINY)) + 0.5) * hop, frames - 0.5)
        is_added = np.zeros(len(middles), bool)
        for move in reversed(moves):
            middles = move.start + move.step * middles
            if move.step == 1:  # A change of speed adds nothing, though its length is rounded.
                is_added |= (middles < 0) | (middles >= move.frames)
            middles = middles.clip(0, move.frames - 0.5)
        places = np.minimum(((start + middles) / hop + _TINY).astype(np.int64), len(labels) - 1)
        moved: Array = labels[places]
        if is_added.any():
            moved = moved.astype(np.result_type(labels.dtype, np.min_scalar_type(self.filler)))
            moved[is_added] = self.filler
        return moved

    def _parse(self, line: Line) -> Array:
        name, dtype = self.field.name, self.field.dtype
        table = line.lines.table
        if name in table.column_names and pa.types.is_list(table[name].type):
            # An hour's labels are read for each of its windows, so they do not go through Python's objects.
            values = table[name].chunk(0).slice(line.number, 1)
            for _ in range(1 + len(self.field.inner)):
                values = values.flatten()
            labels: Array = np.array(values.to_numpy(zero_copy_only=False), dtype)
            return labels.reshape(-1, *self.field.inner)
        if not isinstance(text := line.get(name), str):
            return np.asarray(self.field.read(line))
        try:
            return np.array(text.split(), dtype)
        except (ValueError, OverflowError) as error:
            raise ManifestError(f"{line.place}, {name!r}: {error}. Write numbers with spaces between.") from None


def common_step(labels: Sequence[FrameLabels], sample_rate: int) -> int:
    """The frames between the instants at which labels of all fields begin: 320 for 50 a second at 16 kHz.

    A field whose labels seldom begin at a frame has no say.
    """
    hops = (Fraction(sample_rate / own.rate).limit_denominator(1 << 20) for own in labels)
    return math.lcm(*(hop.numerator for hop in hops if hop.denominator <= _MOST_LABELS_IN_STEP))


def _find_fractions(pages: LinePages, name: str) -> pa.Table:
    tables = map(pages.table, np.flatnonzero(pages.sizes).tolist())
    texts = (table[name] for table in tables if name in table.column_names and table[name].null_count < len(table))
    return pa.table({"any": [any(pc.any(pc.match_substring_regex(own, r"\.|\d[eE]")).as_py() for own in texts)]})
