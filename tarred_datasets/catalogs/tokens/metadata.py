"""The metadata file of a text dataset, in NeMo's forms and in ours."""

import contextlib
import io
import json
import os
import warnings
import zlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from tarred_datasets.catalogs.tokens import stamps
from tarred_datasets.catalogs.tokens.store import TokenStore
from tarred_datasets.errors import ConfigError, ManifestError, TarredError
from tarred_datasets.formats.shard_lists import ShardList, find_shards
from tarred_datasets.formats.tar_index import Index, indexes_of
from tarred_datasets.formats.text_files import read_text
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage import urls
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.patterns import SHARDS, Exact, Kind, PathLike, Paths
from tarred_datasets.storage.threads import in_threads
from tarred_datasets.text.any_tokenizer import fingerprint

FORMAT_VERSION = 2
METADATA = "metadata.json"

PER_TAR = ("tar_files", "tar_tokens", "tar_checksums", "tar_probes")
"""The lists of version 2 that have an entry for each tar."""

_THREADS = 16
_METADATA = Kind("metadata file", (".json",), ManifestError)


class Metadata:
    """`content` is the file's JSON. `kind` is "translation" or "text" for our own format, and None for NeMo's."""

    def __init__(self, path: PathLike, storage: Storage) -> None:
        self._storage = storage
        self._file, *others = storage.find(path, _METADATA)
        self.path = self._file.location
        if others:
            raise ManifestError(f"{urls.shown(path)} names {1 + len(others)} files. Give the one metadata file.")
        try:
            self.content: dict[str, Any] = json.loads(read_text(self._file))
            own = self.content.get("tarred_datasets", {})
            self.kind: str | None = own.get("kind")
            self.encodings(self.content.get("tokenizers", ()) if self.kind else ())  # It fails if they are not ours.
        except ManifestError:
            raise
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ManifestError(
                f"{self.path} is not one JSON object ({error}). Give the dataset's metadata file."
            ) from None
        if self.kind and str(own.get("format")) not in ("1", "2"):
            raise ManifestError(
                f"{self.path} has format {own.get('format')!r}, and this release reads 1 and 2. Upgrade it."
            )
        self.version = int(own["format"]) if self.kind else None
        self.has_masks = self.version == 2 and bool(self.content.get("has_masks"))
        self.has_ids = self.version == 2 and bool(self.content.get("has_ids"))
        self._counts_must_agree = False
        self._neighbours: dict[str, Metadata | None] = {}
        if self.version == 2:
            self._check_lists()

    def tars(self, given: Paths | None) -> ShardList:
        """The given tars, or else those that the file lists, each looked for beside it if it is not where it says."""
        if given is not None:
            return find_shards(given, self._storage)
        return ShardList(list(dict.fromkeys(self._storage.find(self.tar_locations(), SHARDS))), [])

    def tar_locations(self) -> list[Exact]:
        """Where the listed tars should be. For our own format, no file is looked at."""
        listed, local = self.content.get("tar_files"), self._file.origin is None
        if not listed or not isinstance(listed, list) or self.path.startswith(urls.PIPE):
            raise ManifestError(f"{self.path} lists no 'tar_files' that can be found. Name the tars yourself.")
        folder, found = urls.parent(self._file.address), []
        for path in map(str, listed):
            beside = urls.join(folder, os.path.basename(path.replace("\\", "/")))
            found.append(Exact(os.path.abspath(path) if local and not self.kind and os.path.isfile(path) else beside))
        return found

    def tar_tokens(self) -> list[int] | None:
        """The tokens of each listed tar, in order. Version 1 does not state them."""
        return self.content["tar_tokens"] if self.version == 2 else None

    def stated_rows(self, length: int) -> Ints | None:
        """How many rows of that length the documents of each block fill, over all listed tars, if that is stated."""
        stated = self.content.get("stated_rows") if self.version == 2 else None
        if not stated or length not in stated["lengths"] or (table := self.stated_table()) is None:
            return None
        return table[:, stated["lengths"].index(length)].astype(np.int64)

    def stated_table(self) -> Ints | None:
        """[blocks, stated lengths], or None if its file is not there."""
        stated = self.content["stated_rows"]
        location = urls.join(urls.parent(self._file.address), os.path.basename(stated["file"]))
        if (data := self._storage.read_small(location)) is None:
            return None
        if zlib.crc32(data) != stated["crc32"]:
            raise ManifestError(
                f"{urls.shown(location)} is not the file that {self.path} names. Restore it, or remove it to have the "
                "rows counted from the tars."
            )
        table: Ints = np.load(io.BytesIO(data))
        return table

    def confirm_tar(self, index: Index, place: int | None = None) -> None:
        """Raise unless the tar is one of this pack's or, with `place`, the one that is listed there.

        It reads at most 2 kB of the tar. A damaged one passes, since reading it says more exactly what is wrong.
        """
        if index.damage or not self.kind:
            return
        if self.version == 1:
            fits = self._fits_version_1(index)
        elif index.crcs and None not in index.crcs and self._has_every_checksum:
            fits = self._lists("tar_checksums", stamps.checksum_stamp(index.names, index.crcs), place)
        else:
            fits = self._lists("tar_probes", stamps.probe_stamp_of(index), place)
        if not fits:
            raise ConfigError(
                f"{index.file.location} is not a tar that {self.path} describes: it is from another pack or another "
                "tokenizer, or it has been changed. Give each pack its own metadata, and join packs with td.Mix."
            )

    def confirmed_tars(self, given: Paths | None, strict: bool) -> ShardList:
        """`tars`, each of them confirmed, for a dataset that indexes them all at its start and reads no masks."""
        tars = self.tars(given)
        indexes = indexes_of(tars.shards, self._storage) if self.kind else []
        in_threads(self.confirm_tar, indexes, _THREADS)
        chunks = sum(len(stamps.chunk_numbers(index.names)) for index in indexes)
        self._counts_must_agree = self.version == 1 and strict and chunks == self.content.get("num_chunks")
        if self.has_masks:
            warnings.warn(
                f"{self.path} has masks that say which tokens are labels, and this class ignores them, so every "
                "token is trained on. Use td.TokenDataset.",
                stacklevel=3,
            )
        return tars

    def compare(self, key: str, found: int) -> None:
        """Version 1 has little else than its counts by which to know the tars of another pack."""
        stated = self.content.get(key)
        if stated is None or str(stated) == str(found):
            return
        difference = f"{self.path} gives {key} as {stated}, but the tars hold {found}."
        if self.version == 1 and isinstance(stated, int) and (found > stated or self._counts_must_agree):
            raise ConfigError(f"{difference} They are from another pack or another tokenizer. Give their own metadata.")
        warnings.warn(f"{difference} The tars count.", stacklevel=3)

    def compare_store(self, store: TokenStore) -> None:
        sequences = int(store.counts.sum()) // (2 if self.kind == "translation" else 1)
        self.compare("num_sequences", sequences)
        if sequences == self.content.get("num_sequences"):
            self.compare(
                "num_text", sum(int(store.borders(chunk)[-1]) for chunk in np.flatnonzero(store.counts).tolist())
            )

    def encodings(self, sides: Iterable[str]) -> tuple[str, ...] | None:
        """What tells the sides' tokenizers from others, if the file records it."""
        found = tuple(self._tokenizer(side).get("fingerprint", {}).get("encoding") for side in sides)
        return found if all(found) else None

    def _tokenizer(self, side: str) -> dict[str, Any]:
        return dict(self.content.get("tokenizers", {}).get(side, {})) if self.kind else {}

    def pad_id(self, side: str, tokenizer: Any) -> int:
        """The side's padding, once the tokenizer is known to be the one that the data was packed with."""
        packed = self._tokenizer(side)
        for name, value in fingerprint(tokenizer).items() if packed else ():
            if packed.get("fingerprint", {}).get(name, value) != value:
                raise ConfigError(
                    f"{self.path} was packed with another {side} tokenizer ({packed.get('name')}): its {name} differs. "
                    "Give that tokenizer, or pack the text again."
                )
        pad_id = getattr(tokenizer, "pad_id", packed.get("pad_id", getattr(tokenizer, "pad_token_id", None)))
        if pad_id is None and not self.kind:
            raise ValueError(f"the {side} tokenizer must have a pad_id, got {tokenizer!r}")
        return max(int(pad_id or 0), 0) if self.kind else int(pad_id or 0)

    def _check_lists(self) -> None:
        lists = [self.content.get(key) for key in PER_TAR]
        if not all(isinstance(own, list) for own in lists) or len({len(own or ()) for own in lists}) > 1:
            raise ManifestError(
                f"{self.path} must have one entry for each tar in {', '.join(PER_TAR)}. Restore it; to read only some "
                "of the tars, name those."
            )

    def _lists(self, key: str, stamp: int, place: int | None) -> bool:
        return stamp in self._stamps[key] if place is None else bool(self.content[key][place] == stamp)

    @cached_property
    def _stamps(self) -> dict[str, set[int]]:
        return {key: set(self.content[key]) for key in ("tar_checksums", "tar_probes")}

    @cached_property
    def _has_every_checksum(self) -> bool:
        """Tars of version 1 that were appended to may have had no stored index."""
        return None not in self.content["tar_checksums"]

    def _fits_version_1(self, index: Index) -> bool:
        """It has no chunk past the last, and the metadata that lies beside it does not claim it for other tokens."""
        stated = self.content.get("num_chunks")
        if isinstance(stated, int) and max(stamps.chunk_numbers(index.names), default=0) >= stated:
            return False
        other = self._neighbour(urls.parent(index.file.address))
        theirs = other.content if other and other.kind else {}
        if urls.base_name(index.file.address) not in theirs.get("tar_files", ()):
            return True
        return self.content.get("sha256") in (theirs.get("sha256"), *theirs.get("earlier_sha256", ()))

    def _neighbour(self, folder: str) -> "Metadata | None":
        if folder not in self._neighbours:
            found = None
            if folder != urls.parent(self._file.address) and not folder.startswith(urls.PIPE):
                with contextlib.suppress(TarredError):
                    found = Metadata(Exact(urls.join(folder, METADATA)), self._storage)
            self._neighbours[folder] = found
        return self._neighbours[folder]
