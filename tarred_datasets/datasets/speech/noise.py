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
    """Yields (the encoded file, its file ID, its manifest entry) for every line, over and over.

    Each DataLoader worker yields all of this rank's lines, in an order of its own. `next(dataset)` works too.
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
        catalog = open_speech(tar_filepaths, manifest_path, self._storage, strict=self.on_error == "raise")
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
