"""Speech-to-text datasets, with NeMo's names, arguments, samples and batches."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.nemo.audio_text import ASRAudioText, AudioText, AudioTextByFields
from tarred_datasets.catalogs.opening import Data, open_speech
from tarred_datasets.datasets.speech.base import SpeechDataset, SpeechOptions
from tarred_datasets.datasets.speech.line_costs import LineCost, token_counts
from tarred_datasets.engine.collation.padding import Allocate, SampleColumns, columns, pad
from tarred_datasets.engine.collation.tuples import further_fields
from tarred_datasets.engine.costs import Cost, ShardCost
from tarred_datasets.engine.deferred import Array, Deferred, Stack, realise
from tarred_datasets.engine.lines import Line, LineBatch
from tarred_datasets.formats.json_lines import ParseFunc
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.text.any_tokenizer import vocabulary_of
from tarred_datasets.text.characters import CharParser
from tarred_datasets.text.huggingface import is_from_transformers
from tarred_datasets.text.normalise import Warn
from tarred_datasets.text.tokenizers import parser_of
from tarred_datasets.text.transcripts import Parser, Transcripts, is_aggregate

_SURVEYED_LINES = 2000  # Enough to meet any character that is at all common, in a few milliseconds.
_SURVEYED_PAGES = 8


class UntranscribedWarning(UserWarning):
    """No line of a manifest has a transcript."""


@dataclass
class ManifestProcessor:
    collection: ASRAudioText
    parser: Parser


class _TarredAudioToTextDataset(SpeechDataset):
    """Speech to text with any `parser`: a function from a transcript to token IDs.

    A sample is (audio float32 [T], its length, tokens int64 [U], their length), and a batch pads both on the right.
    """

    _transcripts = Transcripts()

    def __init__(
        self,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        parser: Parser,
        sample_rate: int,
        int_values: bool = False,
        augmentor: Any = None,
        shuffle_n: int = 0,
        min_duration: float | None = None,
        max_duration: float | None = None,
        trim: bool = False,
        bos_id: int | None = None,
        eos_id: int | None = None,
        pad_id: int = 0,
        shard_strategy: str = "scatter",
        shard_manifests: bool = False,
        global_rank: int = 0,
        world_size: int = 0,
        return_sample_id: bool = False,
        manifest_parse_func: ParseFunc | None = None,
        *,
        max_utts: int = 0,
        add_misc: bool = False,
        **options: Unpack[SpeechOptions],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        featurizer = self._featurizer(sample_rate, int_values, augmentor)
        needed = ("text", "token_labels")
        catalog = open_speech(
            audio_tar_filepaths, manifest_filepath, self._storage, self._strict, needed, manifest_parse_func
        )
        self.collection: ASRAudioText = AudioTextByFields(
            catalog.manifest,
            self._transcripts,
            parser=parser,
            min_duration=min_duration,
            max_duration=max_duration,
            max_number=arguments.whole("max_utts", max_utts or 0),
            index_by_file_id=True,
        )
        self._read_from(catalog, self.collection, featurizer, trim)
        self._warn_if_untranscribed()
        self.manifest_processor = ManifestProcessor(self.collection, parser)
        self.bos_id, self.eos_id, self.pad_id = bos_id, eos_id, pad_id
        self.return_sample_id = return_sample_id
        if return_sample_id:
            self.rows.kept.index_of(0)  # This finds the filtered lines, which each worker would otherwise do again.
        self.engine_traits = self._traits(
            f"text, {featurizer.sample_rate} Hz, pad_id={pad_id}, return_sample_id={return_sample_id}",
            vocabulary=partial(vocabulary_of, parser),
            columns=(*self._clip_columns(), *self._transcripts.columns_for(parser)),
        )
        self._vanishing: str | None = None

    def _warn_if_untranscribed(self) -> None:
        """It is no error, since such a manifest is what a model is given to transcribe."""
        manifest = self.rows.manifest
        if manifest.names.keys().isdisjoint([*self._transcripts.text_columns, "token_labels"]):
            warnings.warn(
                f"No line of {manifest.name} has a transcript under {self._transcripts.text_field!r}, so no sample has "
                f"tokens. Its keys are {', '.join(manifest.names)}. If one holds the text, rename it.",
                UntranscribedWarning,
                stacklevel=4,
            )

    def get_manifest_sample(self, sample_id: int) -> AudioText:
        """The manifest entry of a sample, as `td.ASRAudioText` gives it.

        Args:
            sample_id: The sample's index among the kept lines, which `return_sample_id=True` adds to each sample.
        """
        return self.collection[sample_id]

    def cost(self, name: str) -> Floats:
        return self._token_counts().column() if name == Cost.TOKENS else super().cost(name)

    def _cost_owner(self) -> type[SpeechDataset]:
        return _TarredAudioToTextDataset

    def _speech_cost(self, name: str) -> ShardCost | None:
        return self._token_counts().by_shard() if name == Cost.TOKENS else super()._speech_cost(name)

    def _token_counts(self) -> LineCost:
        is_ours = getattr(self._tokens, "__func__", None) is _TarredAudioToTextDataset._tokens
        options = [self._transcripts, self.bos_id is None, self.eos_id is None]
        tokens = partial(self._tokens, warn=lambda topic, message: None)
        return token_counts(self.rows, tokens, self.manifest_processor.parser if is_ours else None, options)

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> tuple[Any, ...]:
        tokens = self._tokens(line, warn)
        if self.return_sample_id:
            return clip, None, tokens, None, self.rows.kept.index_of(line.entry)
        return clip, None, tokens, None

    def _samples(
        self, rows: list[int], lines: LineBatch, clips: Stack | list[Any], source: str | None, warn: Warn
    ) -> Sequence[Any]:
        no_lengths = [None] * len(rows)
        tokens = self._plain_tokens(lines) or [self._tokens(line, warn) for line in lines]
        ids = [[self.rows.kept.index_of(line.entry) for line in lines]] if self.return_sample_id else []
        samples = SampleColumns(clips, no_lengths, tokens, no_lengths, *ids)
        is_ours = getattr(self.collate, "__func__", None) is _TarredAudioToTextDataset.collate
        return samples if is_ours else list(samples)  # A subclass's may sort the list.

    def _plain_tokens(self, lines: LineBatch) -> Stack | None:
        """Plain transcripts become characters all at once."""
        parser, manifest = self.manifest_processor.parser, self.rows.manifest
        has_ends = self.bos_id is not None or self.eos_id is not None
        if type(parser) is not CharParser or has_ends or "token_labels" in manifest.names:
            return None
        return parser.encode_plain(lines.values(self._transcripts.text_field))

    def finish(self, sample: tuple[Any, ...]) -> tuple[Any, ...]:
        audio, tokens = torch.from_numpy(realise(sample[0], np.float32)), torch.from_numpy(sample[2])
        return audio, torch.tensor(len(audio)), tokens, torch.tensor(len(tokens)), *sample[4:]

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> tuple[torch.Tensor, ...]:
        audio, _, tokens, _, *further = columns(samples, 4)
        batch = [*pad(audio, np.float32, allocate), *pad(tokens, np.int64, allocate, self.pad_id)]
        if self.return_sample_id and further:
            batch.append(torch.tensor(further.pop(0), dtype=torch.int32))
        return (*batch, *further_fields(further))

    def _tokens(self, line: Line, warn: Warn) -> Array:
        parser = self.manifest_processor.parser
        parse = partial(self._characters, parser, warn) if type(parser) is CharParser else parser
        ids = np.asarray(self._transcripts.tokens(line, parse, is_aggregate(parser)), np.int64)
        if self.bos_id is None and self.eos_id is None:
            return ids
        bos, eos = (np.array([] if end is None else [end], np.int64) for end in (self.bos_id, self.eos_id))
        return np.concatenate([bos, ids, eos])

    def _characters(self, parser: CharParser, warn: Warn, text: str) -> Array:
        ids, shortened = parser.encode(text, warn)
        if shortened and (message := self._vanishing or self._survey(parser, text)):
            warn("vanishing characters", message)
        return ids

    def _survey(self, parser: CharParser, text: str) -> str | None:
        """There is one warning, so it looks across the manifest for other characters that vanish too."""
        if lost := parser.vanishing(text):
            pages = self.rows.pages[:: ceil_div(len(self.rows.pages), _SURVEYED_PAGES)].tolist()
            lines = [line for page in pages for line in self.rows.lines_in(page)]
            for line in lines[:: max(1, len(lines) // _SURVEYED_LINES)]:
                if isinstance(other := line.get(self._transcripts.text_field), str):
                    lost |= parser.vanishing(other)
            self._vanishing = (
                f"Characters of {self.collection.manifest.name} are not in labels and vanish from the "
                f"tokens: {', '.join(map(repr, sorted(lost)[:100]))}. {parser.advice(lost)}"
            )
        return self._vanishing


class TarredAudioToCharDataset(_TarredAudioToTextDataset):
    """Speech with its transcript as characters, with NeMo 3.0's arguments and tensors.

    A sample is float32 audio `[T]`, its length, int64 tokens `[U]` and their length. A batch has the same four fields,
    and pads audio with zeros and tokens with `pad_id`, on the right. Nothing is decoded until it is read.

    A token's ID is its character's position in `labels`. The IDs equal NeMo's even where NeMo misreads a text, because
    trained models depend on them. With the default indices, characters that are not labels vanish from the tokens, and
    the dataset names them in one warning. A line's `token_labels` are used in place of its transcript.

    Args:
        audio_tar_filepaths: The tars, as a path, URL or pattern such as "audio_{0..3}.tar", or a list of those. With
            None, each line names a loose file, beside the manifest or from the working folder.
        manifest_filepath: One or more manifests of JSON lines. With None, the tars hold the transcripts: `X.txt` or
            `X.json` beside `X.wav`.
        labels: The characters, in the order of their IDs. A label of several characters, such as `<noise>`, matches a
            whole word. None stands for Python's `string.printable`.
        sample_rate: The rate of the audio that is delivered, in Hz. Other rates are resampled with soxr at high
            quality.
        int_values: Accepted as in NeMo, and changes nothing: the float32 values are the same either way.
        augmentor: A config for `td.process_augmentations`, or an object with a `perturb(segment)` method.
        shuffle_n: Above 0, shuffle the shards and the samples, as `td.TarredDataset` describes.
        min_duration: Leave out lines of fewer seconds. A line with a null duration passes both limits.
        max_duration: Leave out lines of more seconds.
        blank_index: This ID is removed from the tokens, after unknown characters have been given `unk_index`.
        unk_index: The ID of a character that is not in `labels`.
        normalize: Whether `parser` is applied. False leaves the text as it is, capitals included.
        trim: Cut off the frames at both ends that are more than 60 dB under the loudest.
        bos_id: An ID to put before the tokens, or None.
        eos_id: An ID to put after the tokens, or None.
        parser: How text is normalised. "en" transliterates to ASCII, lower-cases, spells out numbers, abbreviations,
            `+`, `&` and `%`, and turns other punctuation that is not in `labels` into spaces. "base" only strips and
            lower-cases; use it for any script other than plain Latin. "ru" is like "en", but the only symbol that it
            spells out is `+`, as "плюс". As in NeMo it transliterates Cyrillic too, so Cyrillic labels need "base".
        pad_id: The ID that pads the tokens of a batch.
        shard_strategy: "scatter" splits the samples over the ranks, and "replicate" gives every rank all of them.
        shard_manifests: Accepted as in NeMo, and changes nothing: every rank reads all manifests.
        global_rank: This process's rank, for iterating without a Loader.
        world_size: The number of ranks, for iterating without a Loader.
        return_sample_id: Give a fifth field, the sample's index among the kept lines, which `get_manifest_sample`
            takes. In a batch it is an int32 tensor.
        manifest_parse_func: A function of each raw line and the manifest's path, for manifests of another form. It
            returns a dict with `audio_file`, `duration` and any of `text`, `offset`, `speaker`, `orig_sr`,
            `token_labels` and `lang`, or None to leave the line out. Its results are not cached.
        max_utts: Keep only this many lines, the first that pass the limits. 0 keeps all.
        add_misc: Accepted as in NeMo, and changes nothing.
        **options: `channel_selector`, which `td.AudioDataset` describes, and the keyword arguments that all datasets
            share, which `td.TarredDataset` describes.

    Attributes:
        collection: The kept lines, as a `td.ASRAudioText`. It is also `manifest_processor.collection`.

    Example:
        ```python
        tars, manifest = "data/train/audio_{0..3}.tar", "data/train/tarred_audio_manifest.json"
        dataset = td.TarredAudioToCharDataset(tars, manifest, list(" abcdefghijklmnopqrstuvwxyz'"), 16000)
        for audio, audio_lengths, tokens, token_lengths in td.Loader(dataset, batch_duration=600, shuffle=True):
            ...
        ```
    """

    def __init__(
        self,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        labels: Iterable[str] | None,
        sample_rate: int,
        int_values: bool = False,
        augmentor: Any = None,
        shuffle_n: int = 0,
        min_duration: float | None = None,
        max_duration: float | None = None,
        blank_index: int = -1,
        unk_index: int = -1,
        normalize: bool = True,
        trim: bool = False,
        bos_id: int | None = None,
        eos_id: int | None = None,
        parser: str = "en",
        pad_id: int = 0,
        shard_strategy: str = "scatter",
        shard_manifests: bool = False,
        global_rank: int = 0,
        world_size: int = 0,
        return_sample_id: bool = False,
        manifest_parse_func: ParseFunc | None = None,
        *,
        max_utts: int = 0,
        add_misc: bool = False,
        **options: Unpack[SpeechOptions],
    ) -> None:
        self.labels = labels
        super().__init__(
            audio_tar_filepaths,
            manifest_filepath,
            CharParser(labels, parser, unk_index, blank_index, normalize),
            sample_rate=sample_rate,
            int_values=int_values,
            augmentor=augmentor,
            shuffle_n=shuffle_n,
            min_duration=min_duration,
            max_duration=max_duration,
            trim=trim,
            bos_id=bos_id,
            eos_id=eos_id,
            pad_id=pad_id,
            shard_strategy=shard_strategy,
            shard_manifests=shard_manifests,
            global_rank=global_rank,
            world_size=world_size,
            return_sample_id=return_sample_id,
            manifest_parse_func=manifest_parse_func,
            max_utts=max_utts,
            **options,
        )


class TarredAudioToBPEDataset(_TarredAudioToTextDataset):
    """Speech with its transcript as subword tokens, with NeMo 3.0's arguments and tensors.

    A sample is float32 audio `[T]`, its length, int64 tokens `[U]` and their length. A batch has the same four fields,
    padded on the right: audio with zeros, and tokens with the tokenizer's padding ID if that is above 0, or else with
    0. Nothing is decoded until it is read. A line's `token_labels` are used in place of its transcript.

    Args:
        audio_tar_filepaths: The tars, as a path, URL or pattern such as "audio_{0..3}.tar", or a list of those. With
            None, each line names a loose file, beside the manifest or from the working folder.
        manifest_filepath: One or more manifests of JSON lines. With None, the tars hold the transcripts: `X.txt` or
            `X.json` beside `X.wav`.
        tokenizer: A tokenizer from transformers, or any object with `text_to_ids(text)`, such as NeMo's tokenizers and
            `td.SentencePieceTokenizer`. A `td.AggregateTokenizer` goes by each line's `lang`.
        sample_rate: The rate of the audio that is delivered, in Hz. Other rates are resampled with soxr at high
            quality.
        int_values: Accepted as in NeMo, and changes nothing: the float32 values are the same either way.
        augmentor: A config for `td.process_augmentations`, or an object with a `perturb(segment)` method.
        shuffle_n: Above 0, shuffle the shards and the samples, as `td.TarredDataset` describes.
        min_duration: Leave out lines of fewer seconds. A line with a null duration passes both limits.
        max_duration: Leave out lines of more seconds.
        trim: Cut off the frames at both ends that are more than 60 dB under the loudest.
        use_start_end_token: Add special tokens. A tokenizer from transformers adds its own, for the language and task
            of each line. For any other, its `bos_id` and `eos_id` are added if they are above 0. As in NeMo, an ID of 0
            counts as none, and it gives a warning.
        shard_strategy: "scatter" splits the samples over the ranks, and "replicate" gives every rank all of them.
        shard_manifests: Accepted as in NeMo, and changes nothing: every rank reads all manifests.
        global_rank: This process's rank, for iterating without a Loader.
        world_size: The number of ranks, for iterating without a Loader.
        return_sample_id: Give a fifth field, the sample's index among the kept lines, which `get_manifest_sample`
            takes. In a batch it is an int32 tensor.
        manifest_parse_func: A function of each raw line and the manifest's path, for manifests of another form. It
            returns a dict with `audio_file`, `duration` and any of `text`, `offset`, `speaker`, `orig_sr`,
            `token_labels` and `lang`, or None to leave the line out. Its results are not cached.
        max_utts: Keep only this many lines, the first that pass the limits. 0 keeps all.
        add_misc: Accepted as in NeMo, and changes nothing.
        **options: `channel_selector`, which `td.AudioDataset` describes, and the keyword arguments that all datasets
            share, which `td.TarredDataset` describes.

    Attributes:
        collection: The kept lines, as a `td.ASRAudioText`. It is also `manifest_processor.collection`.

    Example:
        ```python
        tars, manifest = "data/train/audio_{0..3}.tar", "data/train/tarred_audio_manifest.json"
        dataset = td.TarredAudioToBPEDataset(tars, manifest, td.SentencePieceTokenizer("tokenizer.model"), 16000)
        for audio, audio_lengths, tokens, token_lengths in td.Loader(dataset, batch_duration=600, shuffle=True):
            ...
        ```
    """

    def __init__(
        self,
        audio_tar_filepaths: Data,
        manifest_filepath: Paths | None,
        tokenizer: Any,
        sample_rate: int,
        int_values: bool = False,
        augmentor: Any = None,
        shuffle_n: int = 0,
        min_duration: float | None = None,
        max_duration: float | None = None,
        trim: bool = False,
        use_start_end_token: bool = True,
        shard_strategy: str = "scatter",
        shard_manifests: bool = False,
        global_rank: int = 0,
        world_size: int = 0,
        return_sample_id: bool = False,
        manifest_parse_func: ParseFunc | None = None,
        *,
        max_utts: int = 0,
        add_misc: bool = False,
        **options: Unpack[SpeechOptions],
    ) -> None:
        self.tokenizer = tokenizer
        parser = parser_of(tokenizer, special_tokens=use_start_end_token)
        needs_ends = use_start_end_token and not is_from_transformers(tokenizer)
        bos_id, eos_id = (_end_token(tokenizer, name) if needs_ends else None for name in ("bos_id", "eos_id"))
        super().__init__(
            audio_tar_filepaths,
            manifest_filepath,
            parser,
            sample_rate=sample_rate,
            int_values=int_values,
            augmentor=augmentor,
            shuffle_n=shuffle_n,
            min_duration=min_duration,
            max_duration=max_duration,
            trim=trim,
            bos_id=bos_id,
            eos_id=eos_id,
            pad_id=parser.pad_id,
            shard_strategy=shard_strategy,
            shard_manifests=shard_manifests,
            global_rank=global_rank,
            world_size=world_size,
            return_sample_id=return_sample_id,
            manifest_parse_func=manifest_parse_func,
            max_utts=max_utts,
            **options,
        )


def _end_token(tokenizer: Any, name: str) -> int | None:
    index = getattr(tokenizer, name, None)
    if index == 0:
        warnings.warn(
            f"The tokenizer's {name} is 0, which NeMo takes for none, so that token is not added. To have it, give it "
            "another ID; to silence this, pass use_start_end_token=False.",
            stacklevel=4,
        )
    return int(index) if index is not None and index > 0 else None
