"""What the samples of an `AudioDataset` hold: as its arguments ask for it, and as its lines then give it."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.fields import OwnKeys
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedRows
from tarred_datasets.datasets.speech.aligned import ONLY_THE_MAIN_CLIP
from tarred_datasets.datasets.speech.fields import ARRAYS, VALUES, Field, require_column
from tarred_datasets.datasets.speech.frame_labels import FrameLabels
from tarred_datasets.datasets.speech.given_costs import CostOfLine
from tarred_datasets.engine.collation.dicts import lengths_name
from tarred_datasets.engine.costs import Cost
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.text.line_tokenizer import LineTokenizer
from tarred_datasets.text.transcripts import Transcripts

TRANSCRIPTS = Transcripts()


@dataclass(frozen=True)
class Wanted:
    """The checked arguments. `clips` has each name's key, with the main clip first, whose key is `AUDIO`.

    `fields` were asked for by name. Those in `offered` are delivered where they suit the samples.
    """

    clips: Mapping[str, str]
    fields: tuple[str, ...] = ()
    offered: tuple[str, ...] = ("text",)
    tokenizer: Any = None
    tokenize: LineTokenizer | None = None
    label_rates: Mapping[str, float] = field(default_factory=dict)
    pad_values: Mapping[str, float] = field(default_factory=dict)
    costs: Mapping[str, CostOfLine] = field(default_factory=dict)

    @classmethod
    def of(cls, audio: Mapping[str, str] | None) -> "Wanted":
        given = _mapping("audio", audio, '{"noisy": "audio_filepath", "clean": "target_filepath"}', str)
        keys = {name: AUDIO if key == "audio_filepath" else key for name, key in given.items()}
        return cls(dict(sorted(keys.items(), key=lambda pair: pair[1] != AUDIO)) or ONLY_THE_MAIN_CLIP)

    def adding(
        self,
        fields: Iterable[str] | None,
        tokenizer: Any,
        frame_labels: Mapping[str, float] | None,
        pad_values: Mapping[str, float] | None,
        costs: Mapping[str, CostOfLine] | None,
    ) -> "Wanted":
        """The fields and the tokenizer replace these, if they are given. The others add to these."""
        rates = _mapping("frame_labels", frame_labels, '{"units": 50}', numbers.Real)
        rates = {name: arguments.positive(f"frame_labels[{name!r}]", rate) for name, rate in rates.items()}
        if pad_values and not (
            isinstance(pad_values, Mapping) and all(isinstance(value, numbers.Real) for value in pad_values.values())
        ):
            raise ValueError(f'pad_values must be a dict of numbers such as {{"labels": -100}}, got {pad_values!r}')
        costs = _mapping("costs", costs, '{"tokens": "num_tokens"}', object)
        for name, source in costs.items():
            arguments.one_of("each name in costs", name, [cost.value for cost in Cost])
            if not (isinstance(source, str) or callable(source)):
                raise ValueError(f"costs[{name!r}] must be a field or a function of the line, got {source!r}")
        wanted = replace(
            self,
            label_rates={**self.label_rates, **rates},
            pad_values={**self.pad_values, **(pad_values or {})},
            costs={**self.costs, **costs},
        )
        if fields is not None:
            wanted = replace(wanted, fields=(fields,) if isinstance(fields, str) else tuple(fields), offered=())
        if tokenizer is not None:
            wanted = replace(wanted, tokenizer=tokenizer, tokenize=LineTokenizer(tokenizer, TRANSCRIPTS))
        return wanted

    def offering(self, names: Iterable[str]) -> "Wanted":
        return replace(self, offered=(*self.offered, *names))

    @property
    def clip_keys(self) -> list[str]:
        """Of the further clips."""
        return [key for key in dict.fromkeys(self.clips.values()) if key != AUDIO]

    @property
    def hands_out_lines(self) -> bool:
        """Whether code of the user's is given the whole line."""
        by_function = self.tokenize is not None and not self.tokenize.columns
        return by_function or any(map(callable, self.costs.values()))

    @property
    def identity(self) -> dict[str, object]:
        """What a state has to notice besides the columns. A value is empty if it is the default."""
        clips = [] if self.clips == ONLY_THE_MAIN_CLIP else sorted(self.clips.items())
        return {"audio": clips, "frame_labels": sorted(self.label_rates.items())}


class SampleContents:
    """What is wanted of these rows, checked against them. Samples that are `parts` have only some of their clips.

    `forms` has the form of all that a sample holds, and `columns` are those that it is made from.
    """

    def __init__(self, wanted: Wanted, rows: ListedRows, parts: bool, transformed: bool) -> None:
        tokens = {"tokens": wanted.tokenize.pad_id} if wanted.tokenize else {}
        self.pad_values = dict(sorted({**tokens, **wanted.pad_values}.items()))
        _require_columns(wanted, rows, parts)
        rates = wanted.label_rates.items()
        self.labels = tuple(FrameLabels.of(name, rate, rows, self.pad_values) for name, rate in rates)
        own = [*wanted.clips, "key", *tokens]
        self.fields = [self._field(name, rows) for name in _field_names(wanted, rows, parts, own)]
        # These stay lists even in a batch whose values happen to be all numbers.
        self.irregular = {own.name for own in self.fields if own.dtype is object}
        delivered = [*self.fields, *(labels.field for labels in self.labels)]
        self._check_names(own, delivered, transformed)

        forms = {own.name: own.form for own in self.fields} | dict.fromkeys(tokens, ARRAYS)
        forms |= {name: f"{rate:g} labels a second" for name, rate in rates}
        forms |= {} if wanted.clips == ONLY_THE_MAIN_CLIP else dict.fromkeys(wanted.clips, "clips")
        self.forms = dict(sorted(forms.items()))
        self.columns = (
            *(own.name for own in delivered),
            *(source for source in wanted.costs.values() if isinstance(source, str)),
            *(wanted.tokenize.columns if wanted.tokenize else ()),
            *(column for key in wanted.clip_keys for column in (key, *OwnKeys.of(key))),
        )

    def _field(self, name: str, rows: ListedRows) -> Field:
        if name == "text" and _has_text(rows):
            return Field(name, VALUES, str)
        if name != "offset":
            require_column(rows, name, "fields")
        return Field.of(name, rows, self.pad_values)

    def _check_names(self, own: list[str], delivered: list[Field], transformed: bool) -> None:
        names = [field.name for field in delivered]
        lengths = list(map(lengths_name, [*own, *(field.name for field in delivered if field.form == ARRAYS)]))
        if taken := [name for name in own if own.count(name) > 1 or name in lengths]:
            raise ConfigError(f"`audio` calls a clip {taken[0]!r}, which the batch has already. Choose another name.")
        if taken := [name for name in names if name in own or name in lengths]:
            raise ConfigError(
                f"The field {taken[0]!r} has the name of one of the batch's own. Copy it from context.line under "
                "another name, in a transform."
            )
        # What a transform adds is known only once there is a batch.
        if not transformed and (unknown := [name for name in self.pad_values if name not in (*own, *names)]):
            suggestion = arguments.nearest(unknown[0], names + own)
            raise ValueError(f"pad_values names {unknown[0]!r}, which is not delivered. {suggestion}")


def _mapping(name: str, given: Mapping[str, Any] | None, example: str, kind: type) -> Mapping[str, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(isinstance(key, str) and isinstance(given[key], kind) for key in given):
        return given
    raise ValueError(f"{name} must be a dict such as {example}, got {given!r}")


def _has_text(rows: ListedRows) -> bool:
    return any(name in rows.manifest.names for name in TRANSCRIPTS.text_columns)


def _require_columns(wanted: Wanted, rows: ListedRows, parts: bool) -> None:
    if wanted.tokenize and wanted.tokenize.columns:
        if parts:
            raise ConfigError(
                "The tokenizer would give a crop or window the tokens of its whole clip. Leave it out, or give a "
                "function of the line, which has the part's offset and duration."
            )
        if not (_has_text(rows) or "token_labels" in rows.manifest.names):
            raise ManifestError(
                f"No line of {rows.manifest.name} has a 'text' to tokenize. Give the tokenizer as a function of the "
                "line."
            )
    for name in wanted.label_rates:
        require_column(rows, name, "frame_labels")
    for source in wanted.costs.values():
        if isinstance(source, str):
            require_column(rows, source, "costs")
    for key in wanted.clip_keys:
        column = key.rpartition(".")[0]  # One clip of a list is named as in "mics.1".
        if rows.catalog.lines_name_clips:
            require_column(rows, key, "audio")
        elif (declared := rows.manifest.clips) and key not in declared and column not in declared:
            raise ManifestError(
                f"No line of {rows.manifest.name} has a clip under {key!r}, which `audio` names. "
                f"{arguments.nearest(key, declared)}"
            )


def _field_names(wanted: Wanted, rows: ListedRows, parts: bool, own: list[str]) -> list[str]:
    """A clip's transcript is not that of its part, and a field that is only offered yields to the batch's own names."""
    unsuited = {*own, *map(lengths_name, own), *(["text"] if parts or not _has_text(rows) else [])}
    names = [*wanted.fields, *(name for name in wanted.offered if name not in unsuited), *(["offset"] if parts else [])]
    return [name for name in dict.fromkeys(names) if name not in wanted.label_rates]
