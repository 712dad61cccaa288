"""What the speech datasets share: a catalog for their rows, and the clip of each."""

import hashlib
from collections.abc import Iterable
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from tarred_datasets.audio.clips import Channels, as_channels, read_clip
from tarred_datasets.audio.decode import measure
from tarred_datasets.audio.featurizer import WaveformFeaturizer, augment
from tarred_datasets.datasets.base import Options, TarredDataset
from tarred_datasets.errors import ManifestError
from tarred_datasets.manifest.catalog import Catalog
from tarred_datasets.manifest.selection import Selection
from tarred_datasets.plan.hashing import Floats, Ints
from tarred_datasets.reader.arrays import Array, Deferred
from tarred_datasets.reader.protocol import Context
from tarred_datasets.reader.reader import DATA_FAULTS
from tarred_datasets.shards.files import Member, OpenFiles
from tarred_datasets.shards.patterns import Paths


class SpeechOptions(Options, total=False):
    channel_selector: str | int | Iterable[int] | None


class SpeechDataset(TarredDataset):
    rows: Catalog

    def __init__(
        self,
        audio_tar_filepaths: Paths,
        collection: Selection[Any],
        featurizer: WaveformFeaturizer,
        trim: bool,
        shuffle_n: int,
        shard_strategy: str,
        global_rank: int,
        world_size: int,
        **options: Unpack[SpeechOptions],
    ) -> None:
        selector = options.pop("channel_selector", "average")
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)  # type: ignore[misc]
        self.featurizer = featurizer
        self.trim = trim
        self._channel_key = selector if isinstance(selector, str) and selector != "average" else None
        self._channels = as_channels("average" if self._channel_key else selector)
        if self._channel_key and self._channel_key not in collection.manifest.table.column_names:
            raise ValueError(
                f'channel_selector must be None, "average", an index, indices or a manifest key, got {selector!r}'
            )
        self.rows = Catalog(collection, audio_tar_filepaths, self._cache, strict=self.on_error == "raise")

    def cost(self, name: str) -> Floats:
        if name not in ("duration", "length"):
            raise ValueError(f"{type(self).__name__} has no {name} to cap or bucket by; use batch_duration")
        manifest, lines = self.rows.manifest, self.rows.lines()
        durations = manifest.numbers("duration")[lines]
        if len(unknown := np.flatnonzero(~(durations > 0))):
            key = [manifest.files, self.rows.shards, self.on_error, hashlib.sha256(lines[unknown].data).hexdigest()]
            build = lambda: self._measure(unknown)  # noqa: E731
            table = self._cache.table("durations", key, build).table if manifest.cacheable else build()
            offsets = np.nan_to_num(manifest.numbers("offset")[lines[unknown]])
            durations[unknown] = np.maximum(table["seconds"].to_numpy() - offsets, 0)
        return durations

    def _clip(self, line: int, member: Member, context: Context) -> Deferred | Array:
        field, featurizer = self.rows.manifest.field, self.featurizer
        channels = self._channels_of(line) if self._channel_key else self._channels
        offset, duration = field["offset"](line) or 0, field["duration"](line)
        clip = read_clip(member, offset, duration, featurizer.sample_rate, channels, self.trim)
        if featurizer.augmentor is None:
            return clip
        return augment(featurizer, clip, field["orig_sample_rate"](line), context)

    def _channels_of(self, line: int) -> Channels:
        selector = self.rows.manifest.field[str(self._channel_key)](line)
        try:
            return as_channels("average" if selector is None else selector)
        except ValueError as error:
            raise ManifestError(f"{self.rows.manifest.place(line)}, {self._channel_key!r}: {error}.") from None

    def _measure(self, rows: Ints) -> pa.Table:
        seconds = np.zeros(len(rows))
        with OpenFiles() as files:
            for at, row in enumerate(rows.tolist()):
                try:
                    seconds[at] = measure(self.rows.member(row, files))
                except DATA_FAULTS:
                    if self.on_error == "raise":
                        raise
        return pa.table({"seconds": seconds})
