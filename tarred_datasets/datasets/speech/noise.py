"""Endless noise from tars, for augmentors that read it as NeMo's do."""

import io
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Unpack

from tarred_datasets.catalogs.nemo.audio_text import ASRAudioText
from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedRows, files_of
from tarred_datasets.catalogs.opening import open_speech
from tarred_datasets.datasets.base import TarredDataset
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.collation.padding import Allocate
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.traits import Traits
from tarred_datasets.errors import ConfigError
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import Paths


class AugmentationDataset(TarredDataset):
    """An endless stream of encoded clips, for augmentors that read their noise as NeMo's do.

    A sample is the encoded file as a `BytesIO`, its file ID, and its entry as `td.ASRAudioText` gives it. The dataset
    yields every line, over and over, to a loop or to `next(dataset)`. Each DataLoader worker yields all of this rank's
    lines, in an order of its own. The built-in `noise` and `impulse` perturbations do not need this class.

    Args:
        manifest_path: One or more manifests of JSON lines.
        tar_filepaths: The tars, as a path, URL or pattern, or a list of those.
        shuffle_n: Above 0, each pass has a new order.
        rank: This process's rank.
        world_size: The number of ranks.
        shard_strategy: "replicate" gives every rank all lines, and "scatter" splits them over the ranks.
        **options: The keyword arguments that all datasets share, which `td.TarredDataset` describes.

    Example:
        ```python
        noise = td.AugmentationDataset("data/noise/tarred_audio_manifest.json", "data/noise/audio_{0..3}.tar")
        file, file_id, entry = next(noise)
        audio = td.WaveformFeaturizer(16000).process(file, entry.offset, entry.duration)
        ```
    """

    rows: ListedRows
    state_columns: Collection[str] | None = ()
    _stream: Iterator[Any] | None = None

    def __init__(
        self,
        manifest_path: Paths,
        tar_filepaths: Paths,
        shuffle_n: int = 128,
        rank: int = 0,
        world_size: int = 1,
        shard_strategy: str = "replicate",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, rank, world_size, **options)
        catalog = open_speech(tar_filepaths, manifest_path, self._storage, strict=self._strict)
        self.collection = ASRAudioText(catalog.manifest, index_by_file_id=True)
        self.rows = catalog.rows(self.collection)
        self.engine_traits = Traits(endless=True, split_among_workers=False)

    def __next__(self) -> Any:
        self._stream = self._stream or iter(self)
        return next(self._stream)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stream": None}

    def load(self, row: int, member: Member, context: Context) -> tuple[Any, ...]:
        if len(files_of(context.members, AUDIO)) > 1 or self.rows.tracks(row):
            raise ConfigError(
                f"The clip of {self.rows.place(row)} is not one file's channels, and an AugmentationDataset gives "
                "encoded files. Store it as one file, or use the built-in `noise` or `impulse`."
            )
        return (
            io.BytesIO(member.read()),
            self.rows.file_id(row),
            self.collection[self.rows.kept.index_of(self.rows.entry(row))],
        )

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> list[Any]:
        return list(samples)
