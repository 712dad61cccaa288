"""Manifest lines that each name a file of their own."""

import numpy as np

from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.errors import ShardError
from tarred_datasets.storage.files import describe
from tarred_datasets.storage.member import Span


class LooseFiles(ListedCatalog):
    """They have no locality to keep, so they are one shard."""

    def __init__(self, manifest: PagedManifest) -> None:
        if len(manifest.pages.group_ids) > 1:
            manifest = manifest.regrouped("as one", lambda lines: np.zeros(len(lines), int))
        super().__init__(manifest, np.zeros(1, int), 1)

    def shards(self) -> list[None]:
        return [None]

    def members(self, shard: int, row: int) -> dict[str, Span]:
        path = self.manifest.beside(row, self.line(shard, row)["audio_filepath"])
        try:
            file = describe(path)
        except OSError as error:
            raise ShardError(
                f"{self.manifest.place(row)}: {path!r} cannot be opened: {error.strerror}. Check the path."
            ) from None
        return {AUDIO: Span(file, 0, file.size)}
