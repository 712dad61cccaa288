"""Speech with any fields of its lines, as dicts."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.audio.augment.augmentor import longest_after
from tarred_datasets.catalogs.nemo.joined import joined
from tarred_datasets.catalogs.nemo.saving import save_manifest
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.nemo.windows import WindowRows, Windows
from tarred_datasets.catalogs.opening import Data, find_speech
from tarred_datasets.datasets.speech.aligned import AlignedReader
from tarred_datasets.datasets.speech.base import SpeechDataset, SpeechOptions
from tarred_datasets.datasets.speech.contents import TRANSCRIPTS, SampleContents, Wanted
from tarred_datasets.datasets.speech.given_costs import CostOfLine, capped, given_cost
from tarred_datasets.datasets.speech.line_costs import LineCost, token_counts
from tarred_datasets.datasets.speech.saved_windows import standing_alone
from tarred_datasets.engine.collation.dicts import by_field, collate_numeric_field, lengths_name
from tarred_datasets.engine.collation.padding import Allocate, pad
from tarred_datasets.engine.context import Context, key_in
from tarred_datasets.engine.costs import Cost, ShardCost
from tarred_datasets.engine.deferred import Array, Deferred, realise
from tarred_datasets.engine.lines import Line
from tarred_datasets.engine.subsets import chosen_rows, over, subset_rows
from tarred_datasets.engine.traits import Together
from tarred_datasets.errors import ConfigError
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import PathLike, Paths
from tarred_datasets.text.any_tokenizer import vocabulary_of
from tarred_datasets.text.normalise import Warn

_CLIPS = (Deferred, np.ndarray, torch.Tensor)


class AudioDataset(SpeechDataset):
    """Speech in any layout, as dicts of the audio and whichever fields of its line you ask for.

    A sample has float32 `audio`, its `key`, and the `fields`. A batch is a dict too. In it, audio and lists of numbers
    are padded tensors with a `NAME_lengths` beside them, single numbers are a tensor, and anything else is a list. A
    field's form follows from its values on all lines, so it is the same in every batch.

    The clips in `audio` that run along the main one, and the `frame_labels`, stay aligned with it through `crops`,
    `windows`, `trim` and the augmentor.

    Args:
        data: Tars (a folder or patterns), a manifest, Lhotse's cuts or Shar folder, Parquet files or their folder, or a
            `td.Catalog`. The layout is told from what is there.
        manifest: The NeMo manifest of the tars. By default it is looked for beside them. If there is none, the tars are
            read as WebDataset's, with each transcript beside its clip.
        sample_rate: The rate of the audio that is delivered, in Hz. Other rates are resampled with soxr at high
            quality.
        fields: The keys of the line to deliver. By default that is `text`, if the lines have a transcript. A key that
            no line has is an error, except `offset`. A field cannot be called `audio` or `key`, nor `tokens` if there
            is a tokenizer.
        tokenizer: Adds int64 `tokens`. An object with `text_to_ids` gives the transcript's IDs, without BOS and EOS. A
            tokenizer from transformers adds its special tokens, for the language and task of each line. A function is
            called with the line, and returns a list of whole numbers.
        audio: Several clips to deliver in place of the one, each under a name of your choice and by its key in the
            line: `{"noisy": "audio_filepath", "clean": "target_filepath"}`.
        frame_labels: The fields that run along the audio, each with its labels per second: `{"units": 50}`.
        pad_values: The padding of each field, as in `{"labels": -100}`. By default it is 0, or for `tokens` the
            tokenizer's own if it has one. For a field of single numbers, it is the value of lines that lack the field.
        costs: What the Loader's caps count, as in `{"tokens": "num_tokens"}`. The names are "duration", "tokens",
            "length" and "seconds". Each value is a field that holds a number or a list, or a function of the line.
        min_duration: Leave out lines of fewer seconds. A line with a null duration passes both limits.
        max_duration: Leave out lines of more seconds.
        augmentor: A config for `td.process_augmentations`, or an object with a `perturb(segment)` method.
        trim: Cut off the frames at both ends that are more than 60 dB under the loudest.
        **options: `channel_selector` is "average" (the default), the index of a channel, a list of indices, None to
            keep all channels as `[T, C]`, or the name of a key that holds one of these on each line. The others, and
            `shuffle_n`, `shard_strategy`, `global_rank` and `world_size`, are described on `td.TarredDataset`.

    Example:
        ```python
        speech = td.AudioDataset("data/train", sample_rate=16000, fields=["text", "speaker"], max_duration=30)
        for batch in td.Loader(speech, batch_duration=600, shuffle=True):
            audio, lengths, texts = batch["audio"], batch["audio_lengths"], batch["text"]
        ```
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
        audio: Mapping[str, str] | None = None,
        frame_labels: Mapping[str, float] | None = None,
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
        wanted = Wanted.of(audio).adding(fields, tokenizer, frame_labels, pad_values, costs)
        catalog = find_speech(data, manifest, self._storage, self._strict)
        self._read_from(catalog, Selection(catalog.manifest, min_duration, max_duration), featurizer, trim)
        self.rows = self.rows.with_clips(wanted.clip_keys)
        self._crop: int | None = None
        self._deliver(wanted)

    def crops(self, seconds: float) -> Self:
        """A new dataset with one random part of each clip.

        Only that part is decoded. Its place follows from the seed, the epoch, the sample and its occurrence, so it
        differs in each epoch, and a resumed run gets the same one. Samples have the part's `offset` in the recording,
        in seconds, and no `text` unless `fields` names it.

        Args:
            seconds: The length of a part. A shorter clip is given whole.

        Raises:
            ConfigError: If the dataset has crops already.

        Example:
            ```python
            for batch in td.Loader(speech.crops(3), batch_size=64, shuffle=True):
                audio, offsets = batch["audio"], batch["offset"]
            ```
        """
        self._refuse_after_crops("crops")
        other = over(self, self.rows, subset_rows(self))
        other._crop = self._frames_in("seconds", seconds)
        other._deliver(self._wanted)
        return other

    def windows(self, seconds: float, hop: float | None = None) -> Self:
        """A new dataset in which each clip is cut into windows, and each window is a sample.

        A clip's last window is the first that reaches its end, and may be shorter: `windows(30, hop=25)` cuts 70 s into
        0-30, 25-55 and 50-70. Only a window's own part is decoded. Samples have its `offset` in the recording, a key
        such as "talk@25-55", and no `text` unless `fields` names it.

        Args:
            seconds: The length of a window.
            hop: The seconds from one window's start to the next, by default `seconds`. A larger value leaves gaps.

        Raises:
            ConfigError: If the dataset has crops or windows already, or is resampled.

        Example:
            ```python
            for batch in td.Loader(speech.windows(30, hop=25), batch_duration=600):
                audio, offsets, keys = batch["audio"], batch["offset"], batch["key"]
            ```
        """
        self._refuse_after_crops("windows")
        if isinstance(self.rows, WindowRows):
            raise ConfigError("This dataset has windows already. Call windows once, on the dataset of whole clips.")
        if self.engine_traits.endless:
            raise ConfigError(
                "The epoch_size of a resampled dataset counts whole clips. Call windows before resampled."
            )
        size = self._frames_in("seconds", seconds)
        windows = Windows(size, size if hop is None else self._frames_in("hop", hop), self.featurizer.sample_rate)
        stated = self.rows.histogram("duration")
        rows = WindowRows(self.rows, windows, None if stated and stated.tops[0] > 0 else self._seconds())
        other = over(self, rows, None if (chosen := subset_rows(self)) is None else rows.rows_of(chosen))
        other._deliver(self._wanted)
        return other

    def join(
        self,
        paths: Paths,
        on: str = "key",
        *,
        fields: Iterable[str] | None = None,
        tokenizer: Any = None,
        frame_labels: Mapping[str, float] | None = None,
        pad_values: Mapping[str, float] | None = None,
        costs: Mapping[str, CostOfLine] | None = None,
    ) -> Self:
        """A new dataset of the same samples, with the fields that side files give them. No tar is touched.

        A side line's values replace those of the sample, unless they are null or NaN. Paths, `duration`, `offset`,
        `shard_id` and `_skipme` are never joined. Warnings count the samples without a side line, which keep what they
        had, and the side lines that name no line of the manifest.

        Args:
            paths: Files of JSON lines, as a path, URL or pattern, or a list of those.
            on: The field in which a side line agrees with its samples. With "speaker", one side line serves all clips
                of a speaker.
            fields: All the fields to deliver. By default they are the dataset's own and the new ones.
            tokenizer: Replaces the dataset's own.
            frame_labels: Added to the dataset's own.
            pad_values: Added to the dataset's own.
            costs: Added to the dataset's own.

        Raises:
            ManifestError: If no side line matches, or two with the same value of `on` disagree.
            ConfigError: If the dataset has windows. Join first.

        Example:
            ```python
            labelled = speech.join("guesses_rank*.jsonl").select(lambda line: line["score"] > 0.8)
            ```
        """
        if isinstance(self.rows, WindowRows):
            raise ConfigError(
                "Windows have no lines of their own to join to. Call join before windows, or write the windows with "
                "save_manifest, and open that. Parquet has no manifest, so `tarred pack` it first."
            )
        rows, names = joined(self.rows, subset_rows(self), paths, on, self._storage)
        other = over(self, rows, subset_rows(self))
        wanted = self._wanted.adding(fields, tokenizer, frame_labels, pad_values, costs)
        other._deliver(wanted if fields is not None else wanted.offering(names))
        return other

    def save_manifest(self, path: PathLike, rename: Mapping[str, str] | None = None) -> None:
        """Write the lines of these samples, with any joined fields, as a NeMo manifest over the same tars or files.

        The file appears only when it is complete. Call this on one rank. A window is written with its own `offset`,
        `duration` and frame labels, and with its clip's transcript only if `fields` or `rename` names "text". Crops are
        written as their whole clips. Parquet is refused, since it has no files that a line could name.

        Args:
            path: Where to write. It may be in an object store, and may end in `.gz`. A file that the dataset itself
                reads is refused.
            rename: The new name of each field that is to have one. The field replaces any other of that name.

        Example:
            ```python
            speech.join("guesses_rank*.jsonl").save_manifest("relabelled.json", rename={"guess": "text"})
            ```
        """
        rows = self.rows
        with OpenFiles() as files:
            if isinstance(rows, WindowRows):
                keeps_text = "text" in (*self._wanted.fields, *(rename or ()))
                rows = standing_alone(rows, self._contents.labels, keeps_text, files)
            save_manifest(rows, chosen_rows(self), path, rename or {}, self._storage)

    def cost(self, name: str) -> Floats:
        if name in self._wanted.costs:
            given = np.minimum(self._given_cost(name).column(chosen_rows(self)), self._most(name))
            return longest_after(self.featurizer, given) if name == Cost.DURATION else given
        if name != Cost.TOKENS:
            return super().cost(name)
        return self._token_counts().column(chosen_rows(self))

    def _cost_owner(self) -> type[SpeechDataset]:
        return AudioDataset

    def _speech_cost(self, name: str) -> ShardCost | None:
        if name in self._wanted.costs:
            given = capped(self._given_cost(name).by_shard(), self._most(name))
            return self._augmented_cost(given) if given and name == Cost.DURATION else given
        return self._token_counts().by_shard() if name == Cost.TOKENS else super()._speech_cost(name)

    def _seconds(self) -> Floats:
        seconds = self.rows.seconds() if isinstance(self.rows, WindowRows) else super()._seconds()
        return seconds if self._crop is None else np.minimum(seconds, self._most(Cost.DURATION))

    def _column_by_shard(self, name: str) -> ShardCost | None:
        return capped(super()._column_by_shard(name), self._most(name))

    def _most(self, cost: str) -> float:
        """What a part costs at most, whatever its line says."""
        frames = [own for own in (self._reader.crop, self._reader.window) if own]
        return min(frames) / self._reader.rate if frames and cost in (Cost.DURATION, Cost.SECONDS) else np.inf

    def _given_cost(self, name: str) -> LineCost:
        return given_cost(self.rows, name, self._wanted.costs[name])

    def _token_counts(self) -> LineCost:
        if (tokenize := self._wanted.tokenize) is None:
            raise ValueError(
                'Counting tokens needs a tokenizer, or costs={"tokens": a field or a function of the line}'
            )
        return token_counts(self.rows, tokenize, tokenize.parser, ["of lines", TRANSCRIPTS])

    def _load_together(self, together: Together) -> Sequence[Any] | None:
        if self._reader.is_idle:
            return super()._load_together(together)
        if not self._reader.only_cuts or (found := self._members_together(together)) is None:
            return None
        lines, origins = list(map(self.rows.line, together.rows)), list(map(together.origin, range(len(together.rows))))
        parts = self._reader.read_parts(lines, list(found[0]), origins, self._channels)
        return [self._with_fields(sample, line, together.source) for sample, line in parts]

    def _loaded(self, row: int, line: Line, member: Member, context: Context) -> Any:
        if self._reader.is_idle:
            return super()._loaded(row, line, member, context)
        augment = partial(self._augmented, line=line, member=member, context=context) if self._changes_clips() else None
        aligned, part = self._reader.read(line, member, context, self._channels_of, augment)
        return self._with_fields(aligned, part, context.source)

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> dict[str, Any]:
        return self._with_fields({"audio": clip}, line, source)

    def _with_fields(self, sample: dict[str, Any], line: Line, source: str | None) -> dict[str, Any]:
        sample["key"] = key_in(source, line.lines.key(line.number))
        for field in self._contents.fields:
            sample[field.name] = TRANSCRIPTS.text(line, None) if field.name == "text" else field.read(line)
        if self._wanted.tokenize is not None:
            sample["tokens"] = self._wanted.tokenize(line)
        return sample

    def finish(self, sample: dict[str, Any]) -> dict[str, Any]:
        return {name: _as_tensor(value) for name, value in sample.items()}

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name, values in by_field(samples).items():
            padding = self._contents.pad_values.get(name, 0)
            if name in self._wanted.clips and all(issubclass(kind, _CLIPS) for kind in set(map(type, values))):
                batch[name], batch[lengths_name(name)] = pad(values, np.float32, allocate, padding)
            elif name in self._contents.irregular and not isinstance(values[0], np.ndarray | torch.Tensor):
                batch[name] = values
            else:
                batch |= collate_numeric_field(name, values, allocate, padding)
        for name in self._contents.pad_values.keys() - batch.keys():
            suggestion = arguments.nearest(name, batch)
            warnings.warn(f"pad_values names {name!r}, which no sample of a batch has. {suggestion}", stacklevel=1)
        return batch

    def _deliver(self, wanted: Wanted) -> None:
        """Work out all that follows from the rows, the crop and what is wanted of each line."""
        rate, windows = self.featurizer.sample_rate, self.rows.windows if isinstance(self.rows, WindowRows) else None
        self._wanted, self.tokenizer = wanted, wanted.tokenizer
        self._contents = contents = SampleContents(wanted, self.rows, bool(self._crop or windows), bool(self.transform))
        self._reader = AlignedReader(
            rate,
            wanted.clips,
            contents.labels,
            crop=self._crop,
            window=windows.size if windows else None,
            trim=self.trim,
            whole_clips=self.rows.manifest.whole_clips,
        )
        self._reader.require_following(self.featurizer.augmentor, wanted.pad_values)
        parts = {"crops": self._crop and [self._crop, rate], "windows": windows}
        self.engine_traits = self._traits(
            f"audio at {rate} Hz with {contents.forms} and pad_values={contents.pad_values}",
            vocabulary=partial(vocabulary_of, wanted.tokenizer),
            identity=tuple(fact for fact in (parts | wanted.identity).items() if fact[1]),
            columns=(*self._clip_columns(), *contents.columns),
            reads_any_column=bool(self.transform or wanted.hands_out_lines or type(self).load is not AudioDataset.load),
            endless=self.engine_traits.endless,
        )

    def _frames_in(self, name: str, seconds: float) -> int:
        rate = self.featurizer.sample_rate
        if not 1 <= (frames := round(arguments.positive(name, seconds) * rate)) < 1 << 53:
            raise ValueError(f"{name} must be from one frame at {rate} Hz up to 2**53 of them, got {seconds!r}")
        return int(frames)

    def _refuse_after_crops(self, method: str) -> None:
        if self._crop is not None:
            raise ConfigError(f"This dataset has crops, which differ in every epoch. Call {method} on whole clips.")


def _as_tensor(value: Any) -> Any:
    if isinstance(value, Deferred):
        return torch.from_numpy(realise(value, np.float32))
    return torch.from_numpy(realise(value, value.dtype)) if isinstance(value, np.ndarray) else value
