"""What the speech-to-text datasets share: each line's transcript as tokens, in NeMo's samples and batches."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.catalogs.nemo.audio_text import ASRAudioText, AudioText, AudioTextByFields
from tarred_datasets.catalogs.opening import Data, open_speech
from tarred_datasets.datasets.base import still_runs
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
from tarred_datasets.text.normalise import Warn, unheard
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
        is_ours = still_runs(self._tokens, _TarredAudioToTextDataset._tokens)
        options = [self._transcripts, self.bos_id is None, self.eos_id is None]
        tokens = partial(self._tokens, warn=unheard)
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
        is_ours = still_runs(self.collate, _TarredAudioToTextDataset.collate)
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
