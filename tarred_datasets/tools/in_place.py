"""What a command is given: tars in NeMo's or WebDataset's layout, or speech in a format that has its own lines."""

from dataclasses import dataclass

from tarred_datasets.catalogs.folders import Located, locate
from tarred_datasets.catalogs.lhotse.catalog import Cuts
from tarred_datasets.catalogs.nemo.listed import ListedCatalog, ListedRows
from tarred_datasets.catalogs.nemo.selection import Selection
from tarred_datasets.catalogs.opening import open_in_place
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import Paths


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
    return locate(dataset, manifest, storage) if catalog is None else InPlace(catalog, storage)
