"""Writing one planned dataset, so that a killed run carries on, parts can share it, and no other is overwritten.

While it is unfinished, `.tarred_pack/` holds the command that owns the folder and a receipt for each finished shard.
The file that lists the dataset, a manifest or metadata, is written last.
"""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, Protocol, TypeVar

from tarred_datasets.catalogs.folders import WORK
from tarred_datasets.errors import ConfigError
from tarred_datasets.formats import stored_index
from tarred_datasets.packing.claims import Claim
from tarred_datasets.storage.writing import Folder


class PlannedShard(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def name(self) -> str: ...

    @property
    def recipe(self) -> str:
        """A digest of all that its bytes depend on."""

    @property
    def members(self) -> int:
        """What the progress bar counts."""


class ShardTask(Protocol):
    def run(self) -> list[str]:
        """Write one shard and its receipt, in any process. Return its faults; with any, nothing is written."""


class Abandoned(Exception):
    """Raised inside the block that writes a shard, so that it does not appear."""


S = TypeVar("S", bound=PlannedShard)


class Job(ABC, Generic[S]):
    """`command` tells runs that may carry on each other's work from others."""

    noun: ClassVar[str]  # What it packs, in the plural.
    shard_names: ClassVar[re.Pattern[str]]  # With the shard's number as its group.
    subfolders: ClassVar[tuple[str, ...]] = ()

    def __init__(self, folder: Folder, shards: Sequence[S], command: str) -> None:
        self.folder, self.shards, self.command = folder, shards, command

    @property
    @abstractmethod
    def is_finished(self) -> bool: ...

    @property
    @abstractmethod
    def outcome(self) -> str:
        """Runs that agree on this write the same files."""

    @abstractmethod
    def task(self, shard: S, claim: Claim) -> ShardTask: ...

    @abstractmethod
    def _in_the_way(self, names: list[str]) -> tuple[bool, bool]:
        """Whether the folder's files include some of a dataset that this one would spoil, and its last one."""

    @abstractmethod
    def _conclude(self, claim: Claim) -> None:
        """Write what lists the dataset, confirming the claim before each file is put in its place."""

    def begin(self) -> None:
        self.check_free()
        self.folder.write(f"{WORK}/command", self.command.encode())

    def check_free(self) -> None:
        """Raise unless the folder is free, or holds an unfinished run of this command."""
        names = self.folder.names()  # Before the owner is read: another part writes that first.
        owner = self.folder.read(f"{WORK}/command")
        is_taken, is_whole = self._in_the_way(names)
        if (is_whole or (is_taken and owner != self.command.encode())) and not self.is_finished:
            what = "a dataset" if is_whole or owner is None else "an unfinished run of another command"
            raise ConfigError(f"{self.folder} already holds {what}. Choose another folder, or remove it first.")

    def unwritten(self) -> list[S]:
        present, receipts = set(self.folder.names()), set(self.folder.names(WORK))
        return [shard for shard in self.shards if shard.name not in present or receipt_of(shard) not in receipts]

    def prepare(self, shards: Sequence[S]) -> None:
        """Before shards are written again, remove their receipts of any recipe, and what killed writers have left."""
        numbers = {str(shard.number) for shard in shards}
        for name in self.folder.names(WORK):
            if name.partition("-")[0] in numbers:
                self.folder.remove(f"{WORK}/{name}")
        self.folder.remove_partials(*(shard.name for shard in shards))

    def finish(self, claim: Claim) -> None:
        claim.confirm()
        own = {shard.name for shard in self.shards}
        for name in filter(self._is_new_shard, set(self.folder.names()) - own):  # From a run on a longer input.
            remove_shard(self.folder, name)
        self._conclude(claim)

    def tidy(self) -> None:
        self.folder.remove_all_partials(stored_index.FOLDER, *self.subfolders)
        for name in self.folder.names(WORK):
            self.folder.remove(f"{WORK}/{name}")
        with contextlib.suppress(OSError):
            os.rmdir(self.folder / WORK)

    def _is_new_shard(self, name: str) -> bool:
        return (match := self.shard_names.fullmatch(name)) is not None and int(match[1]) >= self.shards[0].number


def receipt_of(shard: PlannedShard) -> str:
    return f"{shard.number}-{shard.recipe[:32]}"


def remove_shard(folder: Folder, name: str) -> None:
    folder.remove(name)
    folder.remove(stored_index.name_of(name))


def listing(faults: Sequence[str], what: str) -> str:
    return "\n".join([f"{len(faults)} line(s) {what}:", *faults])
