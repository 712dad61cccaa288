"""Speech with any fields of its lines, as dicts."""

import numbers
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.audio.augment.augmentor import longest_after
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.opening import Data, find_speech
from tarred_datasets.datasets.speech.base import SpeechDataset, SpeechOptions
from tarred_datasets.datasets.speech.fields import ARRAYS, VALUES, Field
from tarred_datasets.datasets.speech.line_costs import LineCost, token_counts
from tarred_datasets.engine.collation.dicts import by_field, collate_numeric_field, lengths_name
from tarred_datasets.engine.collation.padding import Allocate, pad
from tarred_datasets.engine.context import key_in
from tarred_datasets.engine.costs import Cost, ShardCost
from tarred_datasets.engine.deferred import Array, Deferred, realise
from tarred_datasets.engine.lines import Line
from tarred_datasets.engine.subsets import chosen_rows
from tarred_datasets.errors import ConfigError, ManifestError
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.text.any_tokenizer import vocabulary_of
from tarred_datasets.text.line_tokenizer import LineTokenizer
from tarred_datasets.text.normalise import Warn
from tarred_datasets.text.transcripts import Transcripts

CostOfLine = str | Callable[[Mapping[str, Any]], float]

_TRANSCRIPTS = Transcripts()
_CLIPS = (Deferred, np.ndarray, torch.Tensor)


class AudioDataset(SpeechDataset):
    """A sample is a dict of `audio`, its `key`, and the `fields` of its line. A batch is a dict too.

    `data` is a folder, patterns of tars, a manifest, or a `Catalog`. In a batch, numbers become a tensor, arrays are
    padded and get `NAME_lengths`, and the rest is a list. `fields` is by default `text`, if the lines have it.

    `tokenizer` adds `tokens`: it is one of ours, one from transformers, or a function of the line. `pad_values` gives a
    field's padding, or its number for lines that have none. `costs` gives a cost, such as "tokens" for `batch_tokens`,
    as a field or as a function of the line.

        speech = td.AudioDataset("data/train", sample_rate=16000, fields=["text", "lang"], max_duration=30)
        for batch in td.Loader(speech, batch_duration=600, shuffle=True):
            batch["audio"], batch["audio_lengths"], batch["text"], batch["lang"], batch["key"]
    """

    state_columns: Collection[str] | None = None

    def __init__(
        self,
        data: Data,
        manifest: Paths | None = None,
        *,
        sample_rate: int,
        fields: Iterable[str] | None = None,
        tokenizer: Any = None,
        pad_values: Mapping[str, float] | None = None,
        costs: Mapping[str, CostOfLine] | None = None,
        min_duration: float | None = None,
        max_duration: float | None = None,
        augmentor: Any = None,
        trim: bool = False,
        shuffle_n: int = 0,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[SpeechOptions],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        featurizer = self._featurizer(sample_rate, False, augmentor)
        self.tokenizer = tokenizer
        self._tokenize = None if tokenizer is None else LineTokenizer(tokenizer, _TRANSCRIPTS)
        self._pad_values = _checked_pad_values(pad_values or {}, self._tokenize)
        catalog = find_speech(data, manifest, self._storage, self._strict)
        self._read_from(catalog, Selection(catalog.manifest, min_duration, max_duration), featurizer, trim)
        self._fields = self._choose_fields(fields)
        self._costs = self._checked_costs(costs or {})
        self._check_names()
        # These stay lists even in a batch whose values happen to be all numbers.
        self._irregular = {field.name for field in self._fields if field.dtype is object}
        forms = {field.name: field.form for field in self._fields} | ({"tokens": ARRAYS} if self._tokenize else {})
        self.engine_traits = self._traits(
            f"audio at {sample_rate} Hz with {dict(sorted(forms.items()))} and pad_values={self._pad_values}",
            vocabulary=partial(vocabulary_of, tokenizer),
            columns=self._named_columns(),
            reads_any_column=self._hands_out_lines(),
        )

    def cost(self, name: str) -> Floats:
        if name in self._costs:
            given = self._given_cost(name).column(chosen_rows(self))
            return longest_after(self.featurizer, given) if name == Cost.DURATION else given
        if name != Cost.TOKENS:
            return super().cost(name)
        return self._token_counts().column(chosen_rows(self))

    def _cost_owner(self) -> type[SpeechDataset]:
        return AudioDataset

    def _speech_cost(self, name: str) -> ShardCost | None:
        if name in self._costs:
            given = self._given_cost(name).by_shard()
            return self._augmented_cost(given) if given and name == Cost.DURATION else given
        return self._token_counts().by_shard() if name == Cost.TOKENS else super()._speech_cost(name)

    def _token_counts(self) -> LineCost:
        if self._tokenize is None:
            raise ValueError(
                'Counting tokens needs a tokenizer, or costs={"tokens": a field or a function of the line}'
            )
        return token_counts(self.rows, self._tokenize, self.tokenizer, ["of lines", _TRANSCRIPTS])

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> dict[str, Any]:
        sample = {"audio": clip, "key": key_in(source, line.lines.key(line.number))}
        for field in self._fields:
            sample[field.name] = _TRANSCRIPTS.text(line, None) if field.name == "text" else field.read(line)
        if self._tokenize is not None:
            sample["tokens"] = self._tokenize(line)
        return sample

    def finish(self, sample: dict[str, Any]) -> dict[str, Any]:
        return {name: _as_tensor(value) for name, value in sample.items()}

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> dict[str, Any]:
        if not all(issubclass(kind, Mapping) for kind in set(map(type, samples))):
            raise ValueError("The built-in collation needs dicts. Return one from the transform, or give a collate_fn.")
        batch: dict[str, Any] = {}
        for name, values in by_field(samples).items():
            padding = self._pad_values.get(name, 0)
            if name == "audio" and all(issubclass(kind, _CLIPS) for kind in set(map(type, values))):
                batch[name], batch[lengths_name(name)] = pad(values, np.float32, allocate, padding)
            elif name in self._irregular and not isinstance(values[0], np.ndarray | torch.Tensor):
                batch[name] = values
            else:
                batch |= collate_numeric_field(name, values, allocate, padding)
        for name in self._pad_values.keys() - batch.keys():
            suggestion = arguments.nearest(name, batch)
            warnings.warn(f"pad_values names {name!r}, which no sample of a batch has. {suggestion}", stacklevel=1)
        return batch

    def _choose_fields(self, given: Iterable[str] | None) -> list[Field]:
        manifest = self.rows.manifest
        has_text = any(name in manifest.names for name in _TRANSCRIPTS.text_columns)
        if self._tokenize and self._tokenize.columns and not (has_text or "token_labels" in manifest.names):
            raise ManifestError(
                f"No line of {manifest.name} has a 'text' to tokenize. Give the tokenizer as a function of the line."
            )
        if given is None:
            given = ["text"] if has_text else []
        fields = []
        for name in dict.fromkeys([given] if isinstance(given, str) else given):
            if name == "text" and has_text:
                fields.append(Field(name, VALUES, str))
            else:
                self._require_column(name, "fields")
                fields.append(Field.of(name, self.rows, self._pad_values))
        return fields

    def _require_column(self, name: str, argument: str) -> None:
        manifest = self.rows.manifest
        if name not in manifest.names:
            raise ManifestError(
                f"No line of {manifest.name} has the {name!r} that {argument} names. "
                f"{arguments.nearest(name, manifest.names)}"
            )

    def _checked_costs(self, costs: Mapping[str, CostOfLine]) -> dict[str, CostOfLine]:
        if not isinstance(costs, Mapping):
            raise ValueError(f'costs must be a dict such as {{"tokens": "num_tokens"}}, got {costs!r}')
        for name, source in costs.items():
            arguments.one_of("each name in costs", name, [cost.value for cost in Cost])
            if isinstance(source, str):
                self._require_column(source, "costs")
            elif not callable(source):
                raise ValueError(f"costs[{name!r}] must be a field or a function of the line, got {source!r}")
        return dict(costs)

    def _check_names(self) -> None:
        fields = [field.name for field in self._fields]
        own = ["audio", "key", "tokens"] if self._tokenize else ["audio", "key"]
        padded = [*own, *(field.name for field in self._fields if field.form == ARRAYS)]
        if taken := [name for name in fields if name in own or name in map(lengths_name, padded)]:
            raise ConfigError(
                f"The field {taken[0]!r} has the name of one of the batch's own. Copy it from context.line under "
                "another name, in a transform."
            )
        # What a transform adds is known only once there is a batch.
        if self.transform is None and (unknown := [name for name in self._pad_values if name not in (*own, *fields)]):
            suggestion = arguments.nearest(unknown[0], fields + own)
            raise ValueError(f"pad_values names {unknown[0]!r}, which is not delivered. {suggestion}")

    def _named_columns(self) -> tuple[str, ...]:
        fields = (field.name for field in self._fields)
        costs = (source for source in self._costs.values() if isinstance(source, str))
        return *self._clip_columns(), *fields, *costs, *(self._tokenize.columns if self._tokenize else ())

    def _hands_out_lines(self) -> bool:
        """Whether code of the user's is given the whole line."""
        by_function = self._tokenize is not None and not self._tokenize.columns
        subclassed = type(self).load is not AudioDataset.load
        return bool(self.transform or by_function or subclassed or any(map(callable, self._costs.values())))

    def _given_cost(self, name: str) -> LineCost:
        source = self._costs[name]
        return LineCost(self.rows, partial(_cost_of, name, source), None if callable(source) else ["field", source])


def _cost_of(name: str, source: CostOfLine, line: Line) -> float:
    """A line's number under a field, the length of its list there, or what a function gives."""
    value = source(line) if callable(source) else line.get(source)
    if isinstance(source, str) and isinstance(value, list):
        value = len(value)
    if not isinstance(value, numbers.Real | None):
        raise ManifestError(f"{line.place} gives {value!r:.100} for the cost {name!r}. Give a number.")
    return np.nan if value is None else float(value)


def _checked_pad_values(given: Mapping[str, float], tokenize: LineTokenizer | None) -> dict[str, float]:
    if not isinstance(given, Mapping) or not all(isinstance(value, numbers.Real) for value in given.values()):
        raise ValueError(f'pad_values must be a dict of numbers such as {{"labels": -100}}, got {given!r}')
    return dict(sorted({**({"tokens": tokenize.pad_id} if tokenize else {}), **given}.items()))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Deferred):
        return torch.from_numpy(realise(value, np.float32))
    return torch.from_numpy(realise(value, value.dtype)) if isinstance(value, np.ndarray) else value
