"""Rows that come from the tars alone, for data without a manifest."""

import bisect
import hashlib
import itertools
import posixpath
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tarred_datasets.engine.catalog import Catalog, Spans
from tarred_datasets.engine.keys import Repeats, count_repeats
from tarred_datasets.engine.lines import FILE_ID
from tarred_datasets.engine.rows import Rows
from tarred_datasets.errors import ShardError
from tarred_datasets.formats.shard_lists import ShardList, row_picks
from tarred_datasets.formats.tar_index import checks_of, indexes_of
from tarred_datasets.formats.tokens import names
from tarred_datasets.plan.hashing import Ints
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.cache import Stored
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.member import Member, Span
from tarred_datasets.storage.threads import in_threads

T = TypeVar("T")

_THREADS = 16  # Remote members that are fetched at once.
_FAULTS_SHOWN = 20
_MEMBER = "data"  # The name of a row's one member.


def report_damage(damage: str, strict: bool, filtered: dict[str, int]) -> None:
    if damage and strict:
        raise ShardError(damage)
    if damage:
        warnings.warn(f"{damage} Its lost members are left out.", stacklevel=3)
        filtered["damaged_shards"] = filtered.get("damaged_shards", 0) + 1


def report_links(note: str) -> None:
    if note:
        warnings.warn(note, stacklevel=3)


def report_faults(faults: pa.Array | pa.ChunkedArray) -> None:
    """Warn of the clips that are left out, given a message for each."""
    if len(faults):
        shown = faults[:_FAULTS_SHOWN].to_pylist()
        warnings.warn("\n".join([f"{len(faults)} clip(s) are left out:", *shown]), stacklevel=3)


def _looks_wanted(name: str, suffixes: tuple[str, ...], of_tokens: bool) -> bool:
    """Whether a member that lacks the suffixes is a compressed one of them, or has tokens in another form."""
    is_alike = names.plain_name(name).endswith(suffixes) or (of_tokens and names.is_token_file(name))
    return is_alike and not names.is_side_file(name)


class Members:
    """The members of some tars that have one of `suffixes`, in order, less hidden side files.

    With `strict`, a damaged tar is an error. Without, its sound members are kept and it is counted in `filtered`.
    So are members that would be read if they were not compressed, and with `of_tokens`, token files of other kinds.
    """

    def __init__(
        self, shard_list: ShardList, suffixes: tuple[str, ...], storage: Storage, strict: bool, of_tokens: bool = False
    ) -> None:
        self.shards, self.picks = shard_list
        self._contents: list[File] = []
        self.filtered: dict[str, int] = {}
        self._storage = storage
        self._suffixes = suffixes
        self.names: list[str] = []
        self._crcs: list[int | None] = []
        unread: list[str] = []
        places = []
        for number, index in enumerate(indexes_of(self.shards, storage)):
            report_damage(index.damage, strict, self.filtered)
            self._contents.append(index.file)
            report_links(index.links_note())
            for name, start, size, crc in zip(index.names, index.starts, index.sizes, index.crcs, strict=True):
                if name.lower().endswith(suffixes) and not posixpath.basename(name).startswith("._"):
                    self.names.append(name)
                    self._crcs.append(crc)
                    places.append((number, start, size))
                elif _looks_wanted(name, suffixes, of_tokens):
                    unread.append(f"{name!r} in {index.file.location}")
        if unread:
            self.filtered["unread_members"] = len(unread)
            remedy = "td.TokenDataset reads other token files." if of_tokens else "Pack them uncompressed."
            warnings.warn(
                f"{len(unread)} member(s) look like data and are not read, the first being {unread[0]}. This class "
                f"reads only uncompressed {' and '.join(suffixes)} members. {remedy}",
                stacklevel=2,
            )
        if not places:
            raise ShardError(
                f"{self.shards[0].location} and the other shards hold no {' or '.join(suffixes)} member. "
                "Check that they are for this kind of dataset."
            )
        self.places = np.array(places, np.int64)

    def __len__(self) -> int:
        return len(self.names)

    def span(self, number: int) -> Span:
        shard, start, size = self.places[number].tolist()
        return Span(self._contents[shard], start, size, self.names[number], self._crcs[number])

    def open(self, number: int, files: OpenFiles) -> Member:
        item = self.places.item
        file = self._contents[item(number, 0)]
        return Member(files, file, self.names[number], item(number, 1), item(number, 2), self._crcs[number])

    def each(self, function: Callable[[int, OpenFiles], T]) -> list[T]:
        """Apply `function` to every member's number: several at once, if they have to be fetched."""

        def apply(numbers: NDArray[Any]) -> list[T]:
            results = []
            with OpenFiles() as files:
                for number in numbers.tolist():
                    results.append(function(number, files))
                    files.confirm()
            return results

        threads = _THREADS if any(shard.origin for shard in self._contents) else 1
        return [*itertools.chain(*in_threads(apply, np.array_split(np.arange(len(self)), threads), threads))]

    def derive(self, kind: str, key: object, build: Callable[[], pa.Table]) -> Stored:
        """A table that depends only on these members and `key`, built once."""
        return self._storage.cache.table(
            kind, [self.shards, checks_of(self.shards, self._storage), self._suffixes, key], build
        )


class MemberCatalog(Catalog):
    """`counts[i]` rows for member i; one each by default. With `apart`, each member is a shard, not each tar."""

    def __init__(self, members: Members, counts: Sequence[int] | NDArray[Any] | None, apart: bool) -> None:
        self._members = members
        self._apart = apart
        self.numbered = counts is not None
        firsts = np.concatenate([[0], np.cumsum(np.ones(len(members), int) if counts is None else counts)])
        self.firsts: list[int] = firsts.tolist()
        self.tar_starts = firsts[np.searchsorted(members.places[:, 0], np.arange(len(members.shards) + 1))]
        self.starts: list[int] = self.firsts if apart else self.tar_starts.tolist()

    def shards(self) -> list[File]:
        tars = self._members.shards
        return [tars[number] for number in self._members.places[:, 0].tolist()] if self._apart else tars

    def summary(self, shard: int) -> Mapping[str, Any]:
        return {"rows": self.starts[shard + 1] - self.starts[shard]}

    def table(self, shard: int) -> pa.Table:
        return pa.Table.from_pylist([self.line(shard, row) for row in range(self.summary(shard)["rows"])])

    def line(self, shard: int, row: int) -> Mapping[str, Any]:
        number, place = self.member_of(self.starts[shard] + row)
        name = self._members.names[number]
        return {FILE_ID: self.row_name(name, place), "member": name, "shard": self._members.places.item(number, 0)}

    def members(self, shard: int, row: int) -> Spans:
        return {_MEMBER: self._members.span(self.member_of(self.starts[shard] + row)[0])}

    def member_of(self, row: int) -> tuple[int, int]:
        """The member of a row that is counted over all shards, and its place among that member's rows."""
        number = bisect.bisect_right(self.firsts, row) - 1
        return number, row - self.firsts[number]

    def row_name(self, member_name: str, place: int) -> str:
        return f"{member_name}#{place}" if self.numbered else member_name


class MemberRows(Rows):
    """A member may have millions of rows, so keys are worked out from the members' names alone."""

    catalog: MemberCatalog
    digested = (FILE_ID, "member", "shard")

    def __init__(
        self, members: Members, counts: Sequence[int] | NDArray[Any] | None = None, apart: bool = False
    ) -> None:
        catalog = MemberCatalog(members, counts, apart)
        super().__init__(catalog, catalog.starts)
        self.all_members = members
        self.member_of = catalog.member_of
        self.filtered = dict(members.filtered)
        self.picks = row_picks(members.picks, catalog.tar_starts)

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each member."""
        return self.all_members.places[:, 2]

    def members(self, row: int, files: OpenFiles) -> dict[str, Member]:
        """Every tar is indexed already, and a row of tokens is read so quickly that the way by its shard would show."""
        return {_MEMBER: self.all_members.open(bisect.bisect_right(self.catalog.firsts, row) - 1, files)}

    def tars_of(self, rows: NDArray[Any]) -> list[str]:
        members = np.searchsorted(self.catalog.firsts, rows, side="right") - 1
        return [self.all_members.shards[number].location for number in np.unique(self.all_members.places[members, 0])]

    def sample_key(self, row: int) -> str:
        number, place = self.member_of(row)
        return self.catalog.row_name(self.repeats.key(self.all_members.names[number], number), place)

    def find(self, name: str) -> list[int]:
        member, _, place = name.rpartition("#") if self.catalog.numbered else (name, "", "0")
        if not place.isdecimal():
            return []
        firsts, numbers = self.catalog.firsts, self.repeats.entries(self._names, member).tolist()
        return [firsts[number] + int(place) for number in numbers if firsts[number] + int(place) < firsts[number + 1]]

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats(Stored(count_repeats([self._names])))

    @property
    def column_names(self) -> list[str]:
        return list(self.digested)

    def shard_digests(self) -> None:
        return None

    def digest(self, rows: Ints | None) -> str:
        digest = hashlib.sha256("\0".join(self.all_members.names).encode())
        for numbers in (self.sizes, self.catalog.firsts, () if rows is None else rows):
            digest.update(np.array(numbers, "<i8").data)
        return digest.hexdigest()

    @cached_property
    def _names(self) -> pa.Array:
        return pa.array(self.all_members.names, pa.large_string())
