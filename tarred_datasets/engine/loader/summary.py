"""What a pass will do, found without reading any sample."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tarred_datasets.engine.reading.source_costs import SourceCosts
from tarred_datasets.engine.reading.sources import Sources, grouped
from tarred_datasets.engine.timeline.base import Steps
from tarred_datasets.errors import ShardError
from tarred_datasets.plan.batches import Batches
from tarred_datasets.plan.deal import REPEAT
from tarred_datasets.plan.laps import UNSHUFFLED, Lap
from tarred_datasets.plan.schedule import gathered
from tarred_datasets.storage.files import File, OpenFiles


class Plan:
    """One rank's pass. `repeats` are samples added to keep steps equal, and `drops` are lost to `drop_last`."""

    def __init__(self, schedule: Steps, sources: Sources, costs: SourceCosts, padded: tuple[str, ...]) -> None:
        self._schedule = schedule
        self._padded = padded or (schedule.setup.length,)
        self._sources = sources
        self._costs = costs
        self.epoch = schedule.epoch
        self.steps = len(schedule)
        self.drops = schedule.drops

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in ("epoch", "steps", "samples", "repeats", "drops"))
        return f"Plan({shown})"

    @property
    def samples(self) -> int:
        return self._counts[0]

    @property
    def repeats(self) -> int:
        return self._counts[1]

    @cached_property
    def padding(self) -> float:
        """The fraction of the padded batches that is padding, by the manifest's lengths.

        Rows of tokens have one length, and count with the mean padding of their source.
        """
        if self._sources.sources[0].dataset.engine_traits.has_documents:
            return self._padding_within_rows()
        real, padded = 0.0, 0.0
        if self.samples == self.steps:  # Whole batches have no lengths to ask for.
            return 0.0
        for batches in windows_of(self._schedule):
            for name in self._padded:
                length = self._costs.costs_at(name, batches.draws % self._sources.rows)
                real += float(length.sum())
                padded += float((np.maximum.reduceat(length, batches.bounds[:-1]) * batches.sizes).sum())
        return max(1 - real / padded, 0) if padded else 0.0

    @cached_property
    def bytes(self) -> int:
        """The size of the members that the pass reads from, each counted once. Finding it indexes their shards."""
        sizes: dict[tuple[File, int], int] = {}
        with OpenFiles() as files:
            for draws in (np.unique(own.draws % self._sources.rows) for own in windows_of(self._schedule)):
                for _, part in grouped(self._sources.shard_numbers(draws)):
                    tolerated = (ShardError,) if self._sources.resolve(draws.item(part[0]))[1].skip_errors else ()
                    for members in self._sources.members_in_shard(draws[part].tolist(), files, tolerated):
                        sizes |= {(member.file, member.start): member.size for member in members}
        return sum(sizes.values())

    def keys(self, step: int) -> list[str]:
        """The keys of a step's samples, counted from 0, in the order of the batch's rows."""
        return [self._sources.key(draw, lap) for draw, lap in self._draws(step)]

    def file_ids(self, step: int) -> list[str]:
        """The same samples by their file IDs."""
        return [self._sources.file_id(draw) for draw, _ in self._draws(step)]

    def documents(self, step: int, tokenizer: Any = None) -> list[dict[str, Any]]:
        """What a step of a `TokenDataset` holds: a dict for each document, or for the part of it that a row has.

        `row` and `position` place it in the batch, and `key` is that row's. `source` names its file and member,
        `number` its place there, and `id` its stored ID, or None. `tokens` start at its token number `offset`. With a
        tokenizer, ours or one from transformers, there is also their `text`.
        """
        decode = getattr(tokenizer, "ids_to_text", None) or getattr(tokenizer, "decode", None)
        if tokenizer is not None and decode is None:
            raise ValueError(
                f"tokenizer must be one of ours or of transformers, got {tokenizer!r}. Open it first, as with "
                "td.HuggingFaceTokenizer(name)."
            )
        found = []
        with OpenFiles() as files:
            for number, (draw, lap) in enumerate(self._draws(step)):
                _, source, row = self._sources.resolve(draw)
                place = {"row": number, "key": self._sources.key(draw, lap)}
                found += [place | document for document in source.dataset.rows.documents(row, lap, files)]
        if decode is None:
            return found
        return [document | {"text": _text_of(document, decode)} for document in found]

    @cached_property
    def _counts(self) -> tuple[int, int]:
        samples = repeats = 0
        for batches in windows_of(self._schedule):
            samples += len(batches.draws)
            repeats += int(np.count_nonzero(batches.draws // self._sources.rows >= REPEAT))
        return samples, repeats

    def _padding_within_rows(self) -> float:
        sources, total = self._sources, 0.0
        padding = np.array([1 - source.dataset.rows.fullness for source in sources.sources])
        for batches in windows_of(self._schedule):
            total += float(padding[sources.numbers(batches.draws)].sum())
        return total / max(self.samples, 1)

    def _draws(self, step: int) -> list[tuple[int, Lap]]:
        if not -self.steps <= step < self.steps:
            raise ValueError(f"step must be below {self.steps}, got {step}")
        draws = self._schedule[step % self.steps][1]
        laps = self._schedule.laps(draws)
        return [(draw, laps.get(draw, UNSHUFFLED)) for draw in draws.tolist()]


def windows_of(schedule: Steps) -> Iterator[Batches]:
    """The batches of one window after another, so that a large pass is never held whole."""
    return (gathered(map(schedule.__getitem__, indices)) for indices in schedule.windows())


def _text_of(document: dict[str, Any], decode: Callable[[list[int]], str]) -> str:
    try:
        return decode(document["tokens"])
    except IndexError as error:
        raise ValueError(
            f"Row {document['key']} has token IDs up to {max(document['tokens'])} from {document['source']}, which the "
            "tokenizer does not know. Give the tokenizer that made the files, or none to see the IDs."
        ) from error
