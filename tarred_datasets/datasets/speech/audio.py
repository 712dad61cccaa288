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
    """A sample is a dict of `audio`, its `key`, and the `fields` of its line. A batch is a dict too.

    `data` is a folder, patterns of tars, a manifest, or a `Catalog`. In a batch, numbers become a tensor, arrays are
    padded and get `NAME_lengths`, and the rest is a list. `fields` is by default `text`, if the lines have it.

    `tokenizer` adds `tokens`: it is one of ours, one from transformers, or a function of the line. `pad_values` gives a
    field's padding, or its number for lines that have none. `costs` gives a cost, such as "tokens" for `batch_tokens`,
    as a field or as a function of the line.

    `audio` names several clips of a line in place of the one, as in {"noisy": "audio_filepath", "clean":
    "target_filepath"}. `frame_labels` names the fields that run along the audio, with their rates: {"units": 50}. Both
    stay aligned with the main clip through `crops`, `windows`, `trim` and the augmentor.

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
        """A dataset with one random part of each clip, `seconds` long, or all of a shorter clip.

        Only that part is decoded. It follows from the seed, the epoch, the sample and its occurrence, so a resumed run
        gets the same one. Samples have its `offset` in the recording, and no `text` unless `fields` names it.

            for batch in td.Loader(speech.crops(3), batch_size=64, shuffle=True):
                batch["audio"], batch["offset"]
        """
        self._refuse_after_crops("crops")
        other = over(self, self.rows, subset_rows(self))
        other._crop = self._frames_in("seconds", seconds)
        other._deliver(self._wanted)
        return other

    def windows(self, seconds: float, hop: float | None = None) -> Self:
        """A dataset of the parts of each clip that are `seconds` long and start `hop` apart, by default `seconds`.

        A clip's last window ends with it, and may be shorter. Only a window's own part is decoded. Samples have its
        `offset` in the recording, a key such as "talk@30-60", and no `text` unless `fields` names it.

            for batch in td.Loader(meetings.windows(30, hop=25), batch_duration=600):
                batch["audio"], batch["offset"], batch["key"]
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
        """The same samples, with the fields that side files of JSON lines give them. No tar is touched.

        A side line belongs to the samples that agree with it in `on`, and its fields replace theirs. Missing, unknown
        and repeated names are reported. The new fields are delivered too, unless `fields` says which to deliver.
        `frame_labels`, `pad_values` and `costs` add to the dataset's own, and `tokenizer` replaces its own.

            labelled = speech.join("units.jsonl", frame_labels={"units": 50})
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

        `rename` gives fields other names there. A window is written with its own `offset`, `duration` and frame labels,
        and with its clip's transcript only if `fields` or `rename` names "text".

            speech.join("predictions.jsonl").save_manifest("relabelled.json", rename={"prediction": "text"})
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
        if not all(issubclass(kind, Mapping) for kind in set(map(type, samples))):
            raise ValueError("The built-in collation needs dicts. Return one from the transform, or give a collate_fn.")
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
