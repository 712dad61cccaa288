"""Manifest lines that each name a file of their own."""

import numpy as np

from tarred_datasets.catalogs.nemo.listed import AUDIO, ListedCatalog
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.engine.lines import Line
from tarred_datasets.errors import ShardError
from tarred_datasets.storage.files import describe
from tarred_datasets.storage.member import Span


class LooseFiles(ListedCatalog):
    """They have no locality to keep, so they are one shard."""

    lines_name_clips = True

    def __init__(self, manifest: PagedManifest) -> None:
        if len(manifest.pages.group_ids) > 1:
            manifest = manifest.regrouped("as one", lambda lines: np.zeros(len(lines), int))
        super().__init__(manifest, np.zeros(1, int), 1)

    def shards(self) -> list[None]:
        return [None]

    def members(self, shard: int, row: int) -> dict[str, Span]:
        line = self.line(shard, row)
        return {AUDIO: self.span_named(shard, line, line["audio_filepath"])}

    def span_named(self, shard: int, line: Line, path: str) -> Span:
        return local_clip(line.lines.beside(line.number, path), line)


def local_clip(path: str, line: Line) -> Span:
    """The whole of a local file that the line names."""
    try:
        file = describe(path)
    except ShardError as error:
        raise ShardError(f"{line.place}: {error}") from None
    return Span(file, 0, file.size)
