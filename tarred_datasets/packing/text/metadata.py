"""The metadata of packed text, from what is known of each tar and from the pack that they are appended to."""

import hashlib
import json
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tarred_datasets.catalogs.tokens import stamps
from tarred_datasets.catalogs.tokens.metadata import FORMAT_VERSION, METADATA, PER_TAR, Metadata
from tarred_datasets.catalogs.tokens.store import BORDERS, MASK
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import ConfigError, ShardError
from tarred_datasets.formats.npy import read_npy
from tarred_datasets.formats.tar_index import Index, indexes_of
from tarred_datasets.packing.output import npy_bytes
from tarred_datasets.plan.token_blocks import STATED_LENGTHS, stated_rows
from tarred_datasets.storage import urls
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.patterns import Exact
from tarred_datasets.storage.writing import Folder

TAR_NAMES = re.compile(r"tokens_(\d+)\.tar")

_VERSION_1_SETTINGS = {"special_tokens": None, "language": None, "prefix": ""}


@dataclass(frozen=True)
class TarFacts:
    """`samples` are documents or pairs. `rows` are those that `stated_rows` gives, and none for translation."""

    name: str
    tokens: int
    checksum: int | None
    probe: int
    samples: int
    chunks: int
    next_chunk: int
    has_masks: bool
    sha256: str
    rows: list[list[int]]

    @classmethod
    def of(
        cls,
        name: str,
        kind: str,
        members: Sequence[str],
        lengths: Sequence[Array],
        checksum: int | None,
        probe: int,
        sha256: str,
    ) -> "TarFacts":
        """`lengths` are those of each chunk's sequences."""
        borders = np.concatenate([[0], np.cumsum(np.concatenate(lengths), dtype=np.int64)])
        return cls(
            name=name,
            tokens=int(borders[-1]),
            checksum=checksum,
            probe=probe,
            samples=(len(borders) - 1) // (1 if kind == "text" else 2),
            chunks=len(lengths),
            next_chunk=max(stamps.chunk_numbers(members)) + 1,
            has_masks=any(member.endswith(MASK) for member in members),
            sha256=sha256,
            rows=stated_rows(borders).tolist() if kind == "text" else [],
        )

    @classmethod
    def read(cls, index: Index, kind: str) -> "TarFacts":
        """Of a tar that is there already. Its tokens are not read, so its `sha256` only stands for its stamps."""
        if index.damage:
            raise ShardError(index.damage)
        with OpenFiles() as files:
            members = [index.member(at, files) for at, name in enumerate(index.names) if name.endswith(BORDERS)]
            lengths = [np.diff(read_npy(member)) for member in members]
        checksum = None if None in index.crcs else stamps.checksum_stamp(index.names, index.crcs)
        probe = stamps.probe_stamp_of(index)
        name = urls.base_name(index.file.location)
        return cls.of(name, kind, index.names, lengths, checksum, probe, _joined([str(checksum), str(probe)]))


@dataclass(frozen=True)
class TextBase:
    """The pack that is appended to: its metadata as stored, and in today's form."""

    stored: bytes
    content: dict[str, Any]
    rows: Array

    @classmethod
    def read(cls, folder: Folder, kind: str) -> "TextBase":
        if (stored := folder.read(METADATA)) is None:
            raise ConfigError(f"{folder} has no {METADATA}, so there is nothing to append to. Check the folder.")
        metadata = Metadata(Exact(folder / METADATA), folder.storage)
        if metadata.kind != kind:
            raise ConfigError(f"{folder} holds no {kind} data in our layout, so none can be appended. Choose another.")
        content = metadata.content
        if metadata.version == FORMAT_VERSION:
            is_current = content.get("stated_rows", {}).get("lengths") == list(STATED_LENGTHS)
            rows = _stacked([]) if kind != "text" else metadata.stated_table() if is_current else None
            if rows is not None:
                return cls(stored, content, rows)
        indexes = indexes_of(metadata.tars(None).shards, folder.storage)
        for place, index in enumerate(indexes):
            metadata.confirm_tar(index, place)
        tars = [TarFacts.read(index, kind) for index in indexes]
        if sum(tar.tokens for tar in tars) != content.get("num_text"):
            raise ConfigError(f"The tars in {folder} do not have the tokens that its {METADATA} gives. Restore them.")
        return cls(stored, _per_tar(tars) | {"next_chunk": tars[-1].next_chunk} | content, _stacked(tars))

    @property
    def next_shard(self) -> int:
        return max(
            (int(match[1]) + 1 for match in map(TAR_NAMES.fullmatch, self.content["tar_files"]) if match), default=0
        )

    @property
    def kept_as(self) -> str:
        """The name under which it stays, for the runs that have begun with it."""
        return f"metadata.version_{len(self.content.get('earlier_sha256', ()))}.json"

    def check(self, tokenizers: Mapping[str, Mapping[str, Any]], has_ids: bool, folder: Folder) -> None:
        """Raise unless the new tars would be like the old."""
        if has_ids != self.content.get("has_ids", False):
            had = "without" if has_ids else "with"
            raise ConfigError(f"{folder} was packed {had} a field for IDs. Append to it {had} one.")
        for side, new in tokenizers.items():
            old = self.content["tokenizers"].get(side, {})
            old, new = ({**own, **own.get("fingerprint", {})} for own in (old, new))
            if "tail" in old:
                old.pop("special_tokens")  # Two choices may give the same tokens.
            elif old:
                old |= _VERSION_1_SETTINGS
            for key in sorted(old.keys() & new.keys() - {"name", "fingerprint"}):
                if old[key] != new[key]:
                    raise ConfigError(
                        f"{folder} was packed with another {side} tokenizer ({old.get('name')}) or other settings: "
                        f"its {key} differs. Give the same, or pack into another folder."
                    )


def metadata_files(
    kind: str,
    tokenizers: Mapping[str, Mapping[str, Any]],
    tars: Sequence[TarFacts],
    *,
    has_ids: bool = False,
    filtered: Mapping[str, int] | None = None,
    contents: str = "",
    base: TextBase | None = None,
) -> dict[str, bytes]:
    """The files that describe a pack, by name, in the order in which to write them. `contents` names its input."""
    old, files = base.content if base else {}, {}
    earlier = [*old.get("earlier_sha256", ()), old["sha256"]] if base else []
    samples, filtered = sum(tar.samples for tar in tars), dict(sorted((filtered or {}).items()))
    content = {
        "tarred_datasets": {"format": FORMAT_VERSION, "kind": kind},
        "tokenizers": {side: old.get("tokenizers", {}).get(side) or own for side, own in tokenizers.items()},
        "num_sequences": old.get("num_sequences", 0) + samples,
        "num_text": old.get("num_text", 0) + sum(tar.tokens for tar in tars),
        "num_chunks": old.get("num_chunks", 0) + sum(tar.chunks for tar in tars),
        "next_chunk": tars[-1].next_chunk,
        "has_masks": old.get("has_masks", False) or any(tar.has_masks for tar in tars),
        "has_ids": has_ids,
        "sha256": _joined([*earlier[-1:], *(tar.sha256 for tar in tars)]),
        "earlier_sha256": earlier,
        "filtered": Counter(old.get("filtered", {})) + Counter(filtered),
        "packed": old.get("packed", {}) | {contents: {"samples": samples, "filtered": filtered}},
    }
    if base:
        files[base.kept_as] = base.stored
    if kind == "text":
        rows = npy_bytes(np.concatenate([base.rows if base else _stacked([]), _stacked(tars)]).astype("<i4"))
        name = f"rows_{zlib.crc32(rows):08x}.npy"  # Earlier metadata keeps its own.
        files[name] = rows
        content["stated_rows"] = {"file": name, "crc32": zlib.crc32(rows), "lengths": STATED_LENGTHS}
    content |= {key: [*old.get(key, ()), *own] for key, own in _per_tar(tars).items()}
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    return files | {METADATA: ("{\n" + ",\n".join(lines) + "\n}\n").encode()}


def _per_tar(tars: Sequence[TarFacts]) -> dict[str, Any]:
    columns = zip(*((tar.name, tar.tokens, tar.checksum, tar.probe) for tar in tars), strict=True)
    return dict(zip(PER_TAR, map(list, columns), strict=True))


def _stacked(tars: Sequence[TarFacts]) -> Array:
    return np.array([row for tar in tars for row in tar.rows], np.int64).reshape(-1, len(STATED_LENGTHS))


def _joined(digests: Sequence[str]) -> str:
    """That of one tar stays as it is, which for one chunk is what version 1 gives."""
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()
