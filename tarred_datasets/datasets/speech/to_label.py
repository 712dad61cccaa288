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
            max_number=arguments.whole("max_utts", max_utts or 0),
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
    """Clips with one class or one number each, with NeMo's arguments and tensors.

    A sample is float32 audio `[T]`, its length, the class as an int64 scalar, and 1 (the length of the label). A batch
    has the same four fields, and pads the audio with zeros. A line's label is the first that it has of `command`,
    `target` and `label`, and is a string or a number.

    Args:
        manifest_filepath: One or more manifests of JSON lines. With None, the tars hold the labels: `X.cls` or `X.json`
            beside `X.wav`.
        labels: The classes, in the order of their IDs. None takes the sorted distinct labels of the kept lines, so give
            a validation set the training set's `labels`. 3 and "3" are one label. A line with any other label is an
            error when the dataset is built.
        featurizer: A `td.WaveformFeaturizer`, which sets the sample rate and the augmentor. Any object with
            `sample_rate` and `process(file, offset=, duration=, trim=)` works too, but is slower.
        is_regression_task: Give each label as a float32 number. `labels` is then empty and `num_classes` is 1.
        load_audio: Accepted as in NeMo, and changes nothing: the audio is always read.
        **options: These, `shuffle_n`, `shard_strategy`, `global_rank` and `world_size` are described on
            `td.TarredDataset`. `min_duration`, `max_duration`, `trim` and `channel_selector` are described on
            `td.AudioDataset`, and `audio_tar_filepaths` and `max_utts` on `td.TarredAudioToCharDataset`.

    Attributes:
        labels: The classes, in the order of their IDs.
        num_classes: How many there are.
        label2id: The ID of each class.
        id2label: The class of each ID.
        collection: The kept lines, as a `td.ASRSpeechLabel`.

    Example:
        ```python
        dataset = td.TarredAudioToClassificationLabelDataset(
            audio_tar_filepaths="data/commands/audio_{0..3}.tar",
            manifest_filepath="data/commands/tarred_audio_manifest.json",
            labels=None,
            featurizer=td.WaveformFeaturizer(16000),
        )
        for audio, lengths, classes, _ in td.Loader(dataset, batch_size=64, shuffle=True):
            names = [dataset.id2label[index] for index in classes.tolist()]
        ```
    """


class TarredAudioToSpeechLabelDataset(_TarredAudioLabelDataset):
    """Clips with one speaker or class each, and collations that repeat them or cut them into windows.

    Its samples, its attributes and its `collate_fn` are those of `td.TarredAudioToClassificationLabelDataset`. It has
    three more collations, and a Loader runs each at full speed when it is given as `collate_fn`. The Loader's caps
    count the clips, and not the windows that are made of them.

    Args:
        window_length_in_sec: The length of a window in `sliced_seq_collate_fn` and `vad_frame_seq_collate_fn`.
        shift_length_in_sec: The time from one such window to the next.
        normalize_audio: Have `vad_frame_seq_collate_fn` first give each clip a mean of 0 and a peak of 1. The other
            collations ignore it.
        time_length: The older name of `window_length_in_sec`, which it overrides. It is also the most seconds that a
            row of `fixed_seq_collate_fn` may have.
        shift_length: The older name of `shift_length_in_sec`, which it overrides.
        **options: All arguments of `td.TarredAudioToClassificationLabelDataset`, of which `audio_tar_filepaths`,
            `manifest_filepath`, `labels` and `featurizer` are required.

    Example:
        ```python
        dataset = td.TarredAudioToSpeechLabelDataset(
            audio_tar_filepaths="data/speakers/audio_{0..3}.tar",
            manifest_filepath="data/speakers/tarred_audio_manifest.json",
            labels=None,
            featurizer=td.WaveformFeaturizer(16000),
        )
        for audio, lengths, speakers, _ in td.Loader(dataset, batch_size=64, collate_fn=dataset.fixed_seq_collate_fn):
            ...
        ```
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
        """Collate without padding, by repeating every clip to the length of the longest.

        If the dataset was given `time_length`, rows have at most that many seconds, and longer clips are cropped at
        random.

        Args:
            batch: The samples.
            allocate: Makes the batch's array from a shape and a dtype. A Loader passes its own.

        Returns:
            The audio `[B, T]`, its lengths, which are all T, the labels, and a 1 for each clip.
        """
        return label_collation.repeated(batch, allocate, self._window_and_shift()[0] if self._capped else None)

    @direct
    def sliced_seq_collate_fn(self, batch: Sequence[Any], allocate: Allocate = np.empty) -> Batch:
        """Collate windows that cover each clip, one every `shift_length_in_sec`.

        A short last window is filled by repeating it. With windows of 2 s and a shift of 1 s, a clip of 3.5 s gives
        three: 0-2, 1-3, and 2-3.5 filled up to 2 s.

        Args:
            batch: The samples.
            allocate: Makes the batch's array from a shape and a dtype. A Loader passes its own.

        Returns:
            The windows of all clips, their lengths, their labels, and how many windows each clip gave.
        """
        return label_collation.sliced(batch, allocate, *self._window_and_shift())

    @direct
    def vad_frame_seq_collate_fn(self, batch: Sequence[Any], allocate: Allocate = np.empty) -> Batch:
        """Collate windows that are centred on every `shift_length_in_sec` of each clip, with zeros past its ends.

        A clip gives one window for each whole shift that it lasts: with a shift of 1 s, a clip of 3.5 s gives windows
        centred on 0, 1 and 2 s. A window is no longer than the longest clip of the batch.

        Args:
            batch: The samples.
            allocate: Makes the batch's array from a shape and a dtype. A Loader passes its own.

        Returns:
            The windows of all clips, their lengths, their labels, and how many windows each clip gave.
        """
        return label_collation.framed(batch, allocate, *self._window_and_shift(), self.normalize_audio)

    def _window_and_shift(self) -> tuple[int, int]:
        rate = self.featurizer.sample_rate
        return max(int(rate * self.window_length_in_sec), 1), max(int(rate * self.shift_length_in_sec), 1)


class TarredAudioToMultiLabelDataset(_TarredAudioLabelDataset):
    """Clips with a sequence of labels each, with NeMo's arguments and tensors.

    A sample is float32 audio `[T]`, its length, int64 classes `[K]`, and K. With `is_regression_task=True` it has
    float32 numbers in place of the classes. A batch pads both with zeros. A line's label is a list, or a string that is
    split at `delimiter`. Order and repeats are kept. The attributes are those of
    `td.TarredAudioToClassificationLabelDataset`.

    Args:
        trim_silence: This class's name for `trim`.
        delimiter: What separates the labels in a string. None stands for any whitespace.
        normalize_audio_db: Scale each clip to this RMS level in dB, before augmentation.
        **options: The other arguments of `td.TarredAudioToClassificationLabelDataset`, whose `min_duration` is 0.1 by
            default. In place of its `featurizer` come the `sample_rate`, `int_values` and `augmentor` of
            `td.WaveformFeaturizer`.

    Example:
        ```python
        dataset = td.TarredAudioToMultiLabelDataset(
            audio_tar_filepaths="data/events/audio_{0..3}.tar",
            manifest_filepath="data/events/tarred_audio_manifest.json",
            sample_rate=16000,
            delimiter=",",
        )
        for audio, lengths, classes, counts in td.Loader(dataset, batch_size=64):
            ...
        ```
    """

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
        return split_label(label, self.delimiter)


def split_label(label: Any, delimiter: str | None) -> list[Any]:
    """The several labels of one line."""
    if isinstance(label, str):
        return label.split(delimiter or None) if label else []
    return label if isinstance(label, list) else [label]
