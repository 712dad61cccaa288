"""Speech classification, speaker and multi-label datasets, with NeMo's names, arguments, samples and batches."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.catalogs.nemo.labels import LABEL_KEYS, ASRSpeechLabel, label_name, sort_labels
from tarred_datasets.catalogs.opening import Data, open_speech
from tarred_datasets.datasets.speech import label_collation
from tarred_datasets.datasets.speech.base import SpeechDataset, SpeechOptions
from tarred_datasets.datasets.speech.label_collation import Batch
from tarred_datasets.engine.collation.padding import Allocate, columns, direct, pad
from tarred_datasets.engine.collation.tuples import further_fields
from tarred_datasets.engine.deferred import Array, Deferred, realise
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import LabelError
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.text.normalise import Warn


class _FeaturizerArguments(NamedTuple):
    """In place of a featurizer whose augmentor needs the dataset's storage, which does not exist yet."""

    sample_rate: int
    int_values: bool
    augmentor: Any


class _TarredAudioLabelDataset(SpeechDataset):
    """A sample is (audio float32 [T], its length, the class as an int64 scalar or the target as float32, 1)."""

    def __init__(
        self,
        *,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        labels: Iterable[Any] | None,
        featurizer: Any,
        shuffle_n: int = 0,
        min_duration: float | None = 0.1,
        max_duration: float | None = None,
        trim: bool = False,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        is_regression_task: bool = False,
        load_audio: bool = True,
        max_utts: int = 0,
        **options: Unpack[SpeechOptions],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        if isinstance(featurizer, _FeaturizerArguments):
            featurizer = self._featurizer(*featurizer)
        catalog = open_speech(audio_tar_filepaths, manifest_filepath, self._storage, self._strict, LABEL_KEYS[::-1])
        self.collection = ASRSpeechLabel(
            catalog.manifest,
            min_duration=min_duration,
            max_duration=max_duration,
            max_number=max_utts,
            index_by_file_id=True,
        )
        self._read_from(catalog, self.collection, featurizer, trim)
        self.is_regression_task = is_regression_task
        self.load_audio = load_audio
        pieces = [self._pieces(label) for label in self.collection.coded.distinct]
        given = [] if labels is None else list(labels)
        self.labels = [] if is_regression_task else given or sort_labels([piece for own in pieces for piece in own])
        self.num_classes = 1 if is_regression_task else len(self.labels)
        self.id2label = dict(enumerate(self.labels))
        self.label2id = {label: index for index, label in self.id2label.items()}
        self._ids = {label_name(label): index for label, index in self.label2id.items()}
        self._targets = [[self._target(code, piece) for piece in own] for code, own in enumerate(pieces)]
        batch_format = f"{type(self).collate.__qualname__}, {featurizer.sample_rate} Hz, labels={list(self._ids)}"
        self.engine_traits = self._traits(batch_format, columns=(*self._clip_columns(), *LABEL_KEYS))

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> tuple[Any, ...]:
        return clip, None, self._targets[self.collection.coded.code(line)][0], 1

    def finish(self, sample: tuple[Any, ...]) -> tuple[Any, ...]:
        audio = torch.from_numpy(realise(sample[0], np.float32))
        return audio, torch.tensor(len(audio)), torch.as_tensor(sample[2]), torch.tensor(sample[3])

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Batch:
        audio, _, labels, _, *further = columns(samples, 4)
        ones = torch.ones(len(audio), dtype=torch.int64)
        return *pad(audio, np.float32, allocate), label_collation.targets(labels), ones, *further_fields(further)

    def _pieces(self, label: Any) -> list[Any]:
        return [label]

    def _target(self, code: int, piece: Any) -> int | float:
        if self.is_regression_task:
            return self.collection.coded.as_number(code, piece)
        if label_name(piece) not in self._ids:
            raise LabelError(
                f"{self.collection.coded.place_of(code)} has the label {piece!r}, which is not among the "
                f"{len(self.labels)} given. Add it to labels, or pass labels=None to take them from the manifest."
            )
        return self._ids[label_name(piece)]


class TarredAudioToClassificationLabelDataset(_TarredAudioLabelDataset):
    """Clips with one class each, or with `is_regression_task` one number. A batch pads the audio with zeros."""


class TarredAudioToSpeechLabelDataset(_TarredAudioLabelDataset):
    """Clips with one speaker or class each, and collations that repeat or window them.

    It takes the classification dataset's arguments too. `time_length` and `shift_length` are the older names of the
    window and the shift; `time_length` also caps what `fixed_seq_collate_fn` gives.
    """

    def __init__(
        self,
        *,
        window_length_in_sec: float = 8,
        shift_length_in_sec: float = 1,
        normalize_audio: bool = False,
        time_length: float | None = None,
        shift_length: float | None = None,
        **options: Any,
    ) -> None:
        self.window_length_in_sec = arguments.positive("window_length_in_sec", time_length or window_length_in_sec)
        self.shift_length_in_sec = arguments.positive("shift_length_in_sec", shift_length or shift_length_in_sec)
        self.normalize_audio = normalize_audio
        self._capped = time_length is not None
        super().__init__(**options)
        settings = (self.window_length_in_sec, self.shift_length_in_sec, normalize_audio, self._capped)
        self.engine_traits = replace(self.engine_traits, collation_settings=settings)

    @direct
    def fixed_seq_collate_fn(self, batch: Sequence[Any], allocate: Allocate = np.empty) -> Batch:
        """Every clip repeated to the longest one's length."""
        return label_collation.repeated(batch, allocate, self._window_and_shift()[0] if self._capped else None)

    @direct
    def sliced_seq_collate_fn(self, batch: Sequence[Any], allocate: Allocate = np.empty) -> Batch:
        """Windows that cover each clip, their lengths, their labels, and how many each clip gave."""
        return label_collation.sliced(batch, allocate, *self._window_and_shift())

    @direct
    def vad_frame_seq_collate_fn(self, batch: Sequence[Any], allocate: Allocate = np.empty) -> Batch:
        """A window centred on each shift of each clip, their lengths, their labels, and how many each clip gave."""
        return label_collation.framed(batch, allocate, *self._window_and_shift(), self.normalize_audio)

    def _window_and_shift(self) -> tuple[int, int]:
        rate = self.featurizer.sample_rate
        return max(int(rate * self.window_length_in_sec), 1), max(int(rate * self.shift_length_in_sec), 1)


class TarredAudioToMultiLabelDataset(_TarredAudioLabelDataset):
    """Clips with a sequence of labels each: (audio, its length, int64 classes or float32 targets [K], K)."""

    def __init__(
        self,
        *,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        sample_rate: int,
        labels: Iterable[Any] | None = None,
        int_values: bool = False,
        augmentor: Any = None,
        trim_silence: bool = False,
        delimiter: str | None = None,
        normalize_audio_db: float | None = None,
        **options: Any,
    ) -> None:
        self.delimiter = delimiter
        super().__init__(
            audio_tar_filepaths=audio_tar_filepaths,
            manifest_filepath=manifest_filepath,
            labels=labels,
            featurizer=_FeaturizerArguments(sample_rate, int_values, augmentor),
            trim=trim_silence,
            **options,
        )
        self._level = self.normalize_audio_db = normalize_audio_db
        self._dtype = np.float32 if self.is_regression_task else np.int64

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> tuple[Any, ...]:
        labels = np.array(self._targets[self.collection.coded.code(line)], self._dtype)
        return clip, None, labels, len(labels)

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Batch:
        audio, _, labels, _, *further = columns(samples, 4)
        return *pad(audio, np.float32, allocate), *pad(labels, self._dtype, allocate), *further_fields(further)

    def _pieces(self, label: Any) -> list[Any]:
        if isinstance(label, str):
            return label.split(self.delimiter or None) if label else []
        return label if isinstance(label, list) else [label]
