"""What delivered batches held: how much audio or text, how much padding, and clips of which formats.

It is worked out afterwards from their draws, since features or a `collate_fn` may leave no trace of it in a batch.
"""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decode import open_recording, probe
from tarred_datasets.datasets.speech.base import SpeechDataset
from tarred_datasets.datasets.tokens.base import TextDataset
from tarred_datasets.datasets.tokens.sentences import TarredTranslationDataset
from tarred_datasets.datasets.tokens.translation import TranslationDataset
from tarred_datasets.engine.loader.feed import Delivery
from tarred_datasets.engine.reading.reader import DATA_FAULTS, Reader, Task
from tarred_datasets.engine.reading.sources import Sources
from tarred_datasets.engine.reading.stats import Report
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

AUDIO, TOKENS, SAMPLES = "audio seconds", "tokens", "samples"

_MEASURED_DRAWS = 4000  # The mean of so many lengths is within about 1%.
_MEASURED_BATCHES = 30
_OPENED_CLIPS = 200
_PIECE = 1 << 18  # Bytes that stay in the CPU's cache.
_MOST_TIMED = 16 << 20  # Bytes of one clip.


class ClipFormat(NamedTuple):
    decoder: str
    rate: int
    channels: int


class Clips(NamedTuple):
    """The share of each format, and the mean seconds of a plain read, counting only clips that the kernel decodes."""

    formats: dict[ClipFormat, float]
    read_by_kernel: float


class BatchContents:
    def __init__(self, sources: Sources, files: OpenFiles) -> None:
        self._sources, self._files = sources, files
        self._lengths = functools.cache(self._measure)
        dataset = sources.sources[0].dataset
        self.unit = SAMPLES
        if isinstance(dataset, SpeechDataset | TextDataset):
            self.unit = AUDIO if isinstance(dataset, SpeechDataset) else TOKENS
        self._reader = Reader(Sources([source._replace(transform=None) for source in sources.sources]))

    def close(self) -> None:
        self._reader.close()

    def amount(self, deliveries: Sequence[Delivery]) -> float:
        """In `unit`, before augmentation and without padding."""
        measured = (self._lengths(draw) for draw in self._some(deliveries, _MEASURED_DRAWS))
        totals = [sum(lengths) for lengths in measured if lengths]
        return float(np.mean(totals)) * count_samples(deliveries) if totals else 0.0

    def padding(self, deliveries: Sequence[Delivery]) -> float:
        real = padded = 0.0
        for at in _chosen(len(deliveries), _MEASURED_BATCHES):
            places = deliveries[at].draws % self._sources.rows
            if lengths := list(filter(None, map(self._lengths, places.tolist()))):
                real += float(np.sum(lengths))
                padded += float(np.max(lengths, axis=0).sum()) * len(lengths)
        return max(1 - real / padded, 0.0) if padded else 0.0

    def clips(self, deliveries: Sequence[Delivery]) -> Clips:
        formats, reading = Counter[ClipFormat](), 0.0
        for draw in self._some(deliveries, _OPENED_CLIPS) if self.unit == AUDIO else ():
            with contextlib.suppress(*DATA_FAULTS):
                member = self._member(draw)
                with contextlib.closing(open_recording(member)) as recording:
                    formats[ClipFormat(recording.decoder, recording.rate, recording.channels)] += 1
                    if recording.decoder.endswith("by the kernel") and recording.frames:
                        part = sum(self._lengths(draw)) * recording.rate / recording.frames  # Below 1 for a segment.
                        reading += min(part, 1) * _time_plain_read(member)
            self._files.confirm()
        opened = max(formats.total(), 1)
        shares = {own: count / opened for own, count in formats.most_common()}
        return Clips(shares, reading / opened)

    def _some(self, deliveries: Sequence[Delivery], most: int) -> list[int]:
        draws = np.concatenate([delivery.draws for delivery in deliveries])
        return list((draws[_chosen(len(draws), most)] % self._sources.rows).tolist())

    def _member(self, draw: int) -> Member:
        _, source, row = self._sources.resolve(draw)
        return source.dataset.rows.member(row, self._files)

    def _measure(self, draw: int) -> tuple[float, ...]:
        """The length of each padded field, or nothing for a sample that was skipped."""
        try:
            if self.unit == AUDIO:
                return (self._seconds(draw),)
            return self._tokens(draw) if self.unit == TOKENS else (1.0,)
        except DATA_FAULTS:
            return ()

    def _seconds(self, draw: int) -> float:
        _, source, row = self._sources.resolve(draw)
        line = source.dataset.rows.line(row)
        if (stated := line.get("duration") or 0) > 0:
            return float(stated)
        whole = probe(self._member(draw)).seconds
        self._files.confirm()
        return float(max(whole - (line.get("offset") or 0), 0))

    def _tokens(self, draw: int) -> tuple[float, ...]:
        """A tuple of text has its mask second, and a translation that of its target fourth."""
        sample = self._reader.sample(draw, Task([draw], 0, 0, 0, 0), Report())
        dataset = self._sources.resolve(draw)[1].dataset
        if isinstance(dataset, TranslationDataset):
            return len(sample["input_ids"]), len(sample["labels"])
        masks = (1, 3) if isinstance(dataset, TarredTranslationDataset) else (1,)
        return tuple(float(sample[at].sum()) for at in masks)


def count_samples(deliveries: Sequence[Delivery]) -> int:
    return sum(len(delivery.draws) - delivery.skipped for delivery in deliveries)


def _chosen(count: int, most: int) -> Ints:
    """Places at random, since even steps could fall in with the order of lengths in a batch."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _time_plain_read(member: Member) -> float:
    """The CPU's seconds to read and check a member, going by its start if it is long."""
    size = min(member.size, _MOST_TIMED)
    began = time.thread_time()
    for _ in (member if size == member.size else member.unchecked()).borrow_pieces(0, size, _PIECE):
        pass
    return (time.thread_time() - began) * member.size / size
