"""What a command is given: tars in NeMo's or WebDataset's layout, or speech in a format that has its own lines."""

import contextlib
from dataclasses import dataclass

from tarred_datasets.catalogs.folders import Located, locate
from tarred_datasets.catalogs.lhotse.catalog import Cuts
from tarred_datasets.catalogs.nemo.listed import ListedCatalog, ListedRows
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.opening import open_in_place
from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.formats.tar_index import index_of
from tarred_datasets.formats.tokens.names import ARRAYS, PICKLES, TENSORS
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import Kind, Paths, with_compressed

_TOKEN_FILES = Kind("token file", with_compressed(*PICKLES, *TENSORS, *ARRAYS), ShardError)


@dataclass
class InPlace:
    """Lhotse's cuts or Parquet. A fault is raised only for the rows that it has taken away."""

    catalog: ListedCatalog
    storage: Storage

    def rows(self) -> ListedRows:
        return self.catalog.rows(Selection(self.catalog.manifest))

    def tars(self) -> list[File]:
        """Those of a Shar that may hold audio."""
        return [tar for own in self.catalog.tars for tar in own.values()] if isinstance(self.catalog, Cuts) else []


Found = Located | InPlace


def find(dataset: Paths, manifest: Paths | None, storage: Storage) -> Found:
    catalog = open_in_place(dataset, manifest, storage, strict=False)
    return locate_tars(dataset, manifest, storage) if catalog is None else InPlace(catalog, storage)


def locate_tars(dataset: Paths, manifest: Paths | None, storage: Storage) -> Located:
    """As `locate`, but loose token files are refused as what they are, and not as damaged or missing tars."""
    try:
        located = locate(dataset, manifest, storage)
    except ShardError:
        with contextlib.suppress(ShardError):
            _refuse_token_files(storage.find(dataset, _TOKEN_FILES)[0], storage)
        raise
    _refuse_token_files(located.shards.shards[0], storage)
    return located


def _refuse_token_files(first: File, storage: Storage) -> None:
    if first.location.lower().endswith(_TOKEN_FILES.suffixes) and not index_of(first, storage).names:
        raise ConfigError(
            f"{first.location} is a loose token file, not a tar. Look at such files with `tarred plan DATASET --length "
            "4096 --batch-size 8`, and add `--step 0 --tokenizer NAME` to read them."
        )
