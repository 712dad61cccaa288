"""Speech with prompts, as NeMo's multitask models (Canary) take it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tarred_datasets.catalogs.opening import Data
from tarred_datasets.datasets.speech.base import SpeechDataset
from tarred_datasets.datasets.speech.lhotse_batches import LhotseStyleDataset
from tarred_datasets.datasets.speech.line_costs import LineCost
from tarred_datasets.datasets.speech.prompts import Prompts
from tarred_datasets.engine.collation.padding import Allocate, pad
from tarred_datasets.engine.context import key_in
from tarred_datasets.engine.deferred import Array, Deferred, Stack, realise
from tarred_datasets.engine.lines import Line, LineBatch
from tarred_datasets.engine.tags import Tags
from tarred_datasets.storage.patterns import Paths
from tarred_datasets.text.normalise import Warn

# The batch's name for each of the formatter's results.
_TOKENS = {"transcript": "answer_ids", "prompt": "context_ids", "prompted_transcript": "input_ids"}
_SAMPLE = ("audio", *_TOKENS, "cut")


class PromptedDataset(LhotseStyleDataset):
    """A sample is a dict of `audio`, `transcript`, `prompt`, `prompted_transcript` and its Lhotse `cut`.

    A batch is NeMo's `PromptedAudioToTextMiniBatch`.
    """

    def __init__(self, tars: Data, manifests: Paths | None, *, prompts: Prompts, **options: Any) -> None:
        super().__init__(tars, manifests, **options)
        self._prompts = prompts
        self.pad_id = prompts.tokenizer.pad_id
        # A line without a language is tokenized in its target_lang, whatever the `lang` tag.
        self._transcripts = self._transcripts._replace(default_lang=None)
        self._tags = self.rows.tags = Tags(self.tags, read=prompts.fields if prompts.is_nemos_own else [*self.tags])
        self.state_columns = () if prompts.is_nemos_own else None
        self.engine_traits = replace(
            self.engine_traits,
            batch_format=f"{prompts.formatter.NAME} prompts, {self.featurizer.sample_rate} Hz",
            columns=(*self.engine_traits.columns, *prompts.fields),
        )
        if self._strict:  # What is wrong with a whole source shows before the run starts.
            line = self._tags.on(self.rows.line(0))
            self._prompts.tokens(self._prompts.cut(line, self._transcripts, line.lines.key(line.number), 1, 1), line)

    def _token_counts(self) -> LineCost:
        # Files of transcripts change unnoticed.
        known = None if "text_filepath" in self.rows.column_names else self._prompts.definition()
        tags = [repr(self.tags[name]) if name in self.tags else None for name in self._prompts.fields]
        return LineCost(self.rows, self._count, known and ["prompted tokens", known, self._transcripts, tags])

    def _count(self, line: Line) -> int:
        return self._prompts.count(self._transcripts, self._tags.on(line))

    def _sample(self, row: int, line: Line, clip: Deferred | Array, source: str | None, warn: Warn) -> Any:
        line, key = self._tags.on(line), key_in(source, line.lines.key(line.number))
        cut = self._prompts.cut(line, self._transcripts, key, clip.shape[0], self.featurizer.sample_rate)
        tokens = self._prompts.tokens(cut, line)
        return {"audio": clip, **{name: tokens[theirs].numpy() for name, theirs in _TOKENS.items()}, "cut": cut}

    def _samples(
        self, rows: list[int], lines: LineBatch, clips: Stack | list[Any], source: str | None, warn: Warn
    ) -> Sequence[Any]:
        return SpeechDataset._samples(self, rows, lines, clips, source, warn)

    def finish(self, sample: Any) -> Any:
        tokens = {name: torch.from_numpy(sample[name].copy()) for name in _TOKENS}  # They are views of one array.
        return sample | tokens | {"audio": torch.from_numpy(realise(sample["audio"], np.float32))}

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        if not all(isinstance(sample, Mapping) and sample.keys() == set(_SAMPLE) for sample in samples):
            raise ValueError(
                f"NeMo's batch has room for dicts of just {', '.join(_SAMPLE)}. Keep that form in the transform, with "
                "anything further in the cut's custom fields, or give a collate_fn."
            )
        audio, lengths = pad([sample["audio"] for sample in samples], np.float32, allocate)
        batch = {"audio": audio, "audio_lens": lengths.int()}
        for name in _TOKENS:
            tokens = [sample[name] for sample in samples]
            batch[name], batch[f"{name}_lens"] = pad(tokens, np.int64, allocate, self.pad_id)
        return self._prompts.batch_type(**batch, cuts=self._prompts.cut_set([sample["cut"] for sample in samples]))
