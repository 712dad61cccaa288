"""Samples of any kind, from tars in WebDataset's layout."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np
import torch

from tarred_datasets import arguments
from tarred_datasets.audio.clips import read_clip
from tarred_datasets.audio.decode import decode as decode_audio
from tarred_datasets.catalogs.nemo.matching import AUDIO_EXTENSIONS
from tarred_datasets.catalogs.webdataset import SampleRows
from tarred_datasets.datasets.base import TarredDataset, still_runs
from tarred_datasets.engine.catalog_dataset import Options
from tarred_datasets.engine.collation.dicts import by_field, collate_field
from tarred_datasets.engine.collation.padding import Allocate, require_same_inner_shape
from tarred_datasets.engine.context import Context
from tarred_datasets.engine.costs import ShardCost
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError
from tarred_datasets.formats import by_extension
from tarred_datasets.formats.shard_lists import find_shards
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import Paths

Decode = bool | Mapping[str, Callable[[bytes], Any]] | Callable[[str, bytes], Any]


class TarredSampleDataset(TarredDataset):
    """Samples of any kind, from tars in WebDataset's layout. It needs no manifest.

    Neighbouring members whose paths agree up to the first dot of the base name are one sample. That is a dict of
    `__key__`, `__url__`, and each member under its extension. A batch is a dict too: arrays are padded and get a
    `NAME_lengths`, numbers become a tensor, and anything else is a list. Bucketing goes by the samples' bytes.

    Args:
        shards: The tars, as a folder, path, URL or pattern, or a list of those.
        fields: The extensions to read, as a list, or as a mapping from a new name to each. "flac;wav" takes the first
            of these that a sample has, and a sample with none is a `DecodeError`. By default all are read.
        decode: False gives bytes. True decodes by extension, with or without `.gz`: audio to a float32 tensor with its
            rate under `NAME_rate`; `txt`, `json`, `jsonl`, `cls`, `npy`, `pkl`, `pth`, `pt` and `msgpack` to their
            values; and images with Pillow. Anything else stays bytes. A dict from extensions to functions of the bytes
            adds to those decoders or overrides them. A function of `(extension, bytes)` replaces them all.
        lines: The extension of an uncompressed JSON Lines member. Each of its lines becomes a sample, keyed `KEY#N`.
        sample_rate: Resample audio to this rate, and average its channels. It applies only to audio that the built-in
            decoder reads, so it gives a warning unless `decode` is True or a dict.
        trust_pickle: Let `pkl`, `pth` and `pt` members hold any object, which lets them run code. By default only plain
            data, arrays and tensors are read.
        **options: These, `shuffle_n`, `shard_strategy`, `global_rank` and `world_size` are described on
            `td.TarredDataset`.

    Example:
        ```python
        dataset = td.TarredSampleDataset("data/train", fields={"audio": "flac;opus"}, decode=True, sample_rate=16000)
        for batch in td.Loader(dataset, batch_size=16, shuffle=True):
            audio, lengths, keys = batch["audio"], batch["audio_lengths"], batch["__key__"]
        ```
    """

    rows: SampleRows

    def __init__(
        self,
        shards: Paths,
        *,
        fields: Iterable[str] | Mapping[str, str] | None = None,
        decode: Decode = False,
        lines: str | None = None,
        sample_rate: int | None = None,
        trust_pickle: bool = False,
        shuffle_n: int = 0,
        shard_strategy: str = "scatter",
        global_rank: int = 0,
        world_size: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(shuffle_n, shard_strategy, global_rank, world_size, **options)
        if not (isinstance(decode, bool | Mapping) or callable(decode)):
            raise ValueError(f"decode must be a bool, a function, or a dict of functions by extension, got {decode!r}")
        self._decode = decode
        self._own_decoders = {_extension(key): decode[key] for key in decode} if isinstance(decode, Mapping) else {}
        self._trust = trust_pickle
        self._rate = None if sample_rate is None else arguments.whole("sample_rate", sample_rate, 1)
        if self._rate and (decode is False or callable(decode)):
            warnings.warn(
                "sample_rate has no effect, since only the built-in decoder resamples. Pass decode=True, or a dict of "
                "your own decoders for the other extensions.",
                stacklevel=2,
            )
        self._lines = lines and _extension(lines)
        if self._lines and self._lines.endswith(("gz", "bz2", "xz", "zst")):
            raise ValueError(f"lines must name a member that is not compressed by itself, got {lines!r}")
        self._fields = None if fields is None else _alternatives(fields)
        self.rows = SampleRows(find_shards(shards, self._storage), self._storage, self._strict, self._lines)

    def cost(self, name: str) -> Floats:
        return self.rows.sizes() if name == "length" else super().cost(name)

    def _cost_by_shard(self, name: str) -> ShardCost | None:
        is_size = name == "length" and still_runs(self.cost, TarredSampleDataset.cost)
        return self.rows.sizes_by_shard() if is_size else None

    def load(self, row: int, member: Member, context: Context) -> dict[str, Any]:
        members = context.members
        sample = {"__key__": self.rows.file_id(row), "__url__": member.file.location}
        for name, choices in (self._fields or {extension: [extension] for extension in members}).items():
            extension = choose(members, choices, self.rows, row)
            if callable(self._decode):
                with context.seeded():
                    sample[name] = by_extension.guarded(partial(self._decode, extension), members[extension])
            elif self._decode is False:
                sample[name] = members[extension].read()  # type: ignore[assignment]
            else:
                sample |= self._decoded(name, extension, members[extension], context)
        return sample

    def collate(self, samples: Sequence[Any], allocate: Allocate) -> Any:
        if not all(isinstance(sample, Mapping) for sample in samples):
            return list(samples)
        batch: dict[str, Any] = {}
        fields = by_field(samples)
        for name, values in fields.items():
            if f"{name}_rate" in fields and all(isinstance(value, torch.Tensor) and value.ndim for value in values):
                require_same_inner_shape([value.shape for value in values])  # Channels of silence are not padding.
            batch |= collate_field(name, values, allocate)
        return batch

    def _decoded(self, name: str, extension: str, member: Member, context: Context) -> dict[str, Any]:
        own = self._own_decoders
        kind, member = (extension, member) if extension in own else by_extension.decompressed(extension, member)
        if kind in own:
            with context.seeded():
                return {name: by_extension.guarded(own[kind], member)}
        if kind not in AUDIO_EXTENSIONS:
            is_one_line = kind == "jsonl" and extension == self._lines
            return {name: by_extension.decode("json" if is_one_line else kind, member, self._trust)}
        samples, rate = (read_clip(member, 0, 0, self._rate), self._rate) if self._rate else decode_audio(member)
        return {name: torch.from_numpy(realise(samples, np.float32)), f"{name}_rate": rate}


def choose(members: Mapping[str, Member], choices: Sequence[str], rows: SampleRows, row: int) -> str:
    """The first of the extensions that the sample has."""
    for extension in choices:
        if extension in members:
            return extension
    raise DecodeError(
        f"{rows.place(row)} has no {' or '.join(choices)} member, only {', '.join(members)}. Name another "
        "extension, or see that a sample's members follow each other in the tar."
    )


def _extension(text: str) -> str:
    return text.strip().lstrip(".").lower()


def _alternatives(fields: Iterable[str] | Mapping[str, str]) -> dict[str, list[str]]:
    named = fields if isinstance(fields, Mapping) else {f: f for f in ([fields] if isinstance(fields, str) else fields)}
    if not named or not all(isinstance(choices, str) for choices in named.values()):
        raise ValueError(f'fields must be extensions such as "flac;wav", in a list or by new name, got {fields!r}')
    return {name: list(map(_extension, choices.split(";"))) for name, choices in named.items()}
