"""Which shard holds each manifest line: from `shard_id` where that settles it, else from the members' names."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.audio.stated import TOLERANCE, Stated
from tarred_datasets.catalogs.nemo.manifest import AudioManifest, home_of
from tarred_datasets.catalogs.nemo.matching import Matcher
from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.formats.tar_index import index_of, indexes_of
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File, OpenFiles
from tarred_datasets.storage.urls import PIPE

# In place of a shard's position:
NOT_GIVEN = -1  # The line's `shard_id` names a tar that is not among ours.
ABSENT = -2
AMBIGUOUS = -3

TAR_KEY = "_tar"
"""The field in which a line may give the end of its tar's path, where several tars have its `shard_id`."""

# Where the order of the manifests tells their corpora, so many clips are measured to test that.
_MEASURED_MANIFESTS = 32
_MEASURED_LINES = 8  # Of each.

_LAST_NUMBER = re.compile(r"[0-9]+(?=[^0-9]*$)")
_SUFFIXES = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?)$", re.IGNORECASE)
_TAR_IN_COMMAND = re.compile(r"[^\s'\"]+\.(?:tar|t[gbx]z)\b")


def shard_number(location: str) -> int | None:
    """The last number in a tar's base name, without its suffixes."""
    if location.startswith(PIPE):
        location = "".join(_TAR_IN_COMMAND.findall(location)[-1:])
    match = _LAST_NUMBER.search(_SUFFIXES.sub("", os.path.basename(location)))
    return int(match[0]) if match else None


class Layout:
    """`shard[line]` is the position of the line's shard, or one of the codes above."""

    def __init__(self, manifest: AudioManifest, shards: Sequence[File], storage: Storage) -> None:
        self._manifest = manifest
        self._shards = shards
        self._storage = storage
        self._numbers = [shard_number(shard.location) for shard in shards]
        self._scopes = _scopes(manifest.files, shards)
        shard = self._from_tar_keys()
        if shard is None:
            shard = shards_by_id(manifest.numbers("shard_id"), manifest.bounds, manifest.files, shards)
        self.shard: NDArray[np.int32] = self._from_names() if shard is None else shard

    def ambiguity(self, line: int) -> str:
        """What is wrong with a line that is marked `AMBIGUOUS`."""
        path = self._manifest.field["audio_filepath"](line)
        holders = [s.location for s in self._shards if Matcher(index_of(s, self._storage).names).candidates(path)]
        remedy = "Give the line a shard_id or the member's full name, or pack the data again."
        if not np.isnan(self._manifest.numbers("shard_id")[line]):
            remedy = (
                "Its shard_id does not tell them apart. Give each corpus a manifest of its own, in the order of the "
                f"tars, or give every line the end of its tar's path under {TAR_KEY!r}."
            )
        return f"{path!r} is ambiguous: it matches members of {' and '.join(holders[:3])}. {remedy}"

    def _from_tar_keys(self) -> NDArray[np.int32] | None:
        """If every line has one, each names at most one tar, and any names one: the folders may have been renamed."""
        if TAR_KEY not in self._manifest.names:
            return None
        ends = list(map(self._manifest.field[TAR_KEY], range(len(self._manifest))))
        if not all(isinstance(end, str) for end in ends):
            return None
        holders: dict[str, list[int]] = {end: [] for end in ends}
        for at, shard in enumerate(self._shards):
            parts = shard.location.split("/")
            for first in range(len(parts)):
                holders.get("/".join(parts[first:]), []).append(at)
        if max(map(len, holders.values())) != 1:
            return None
        return np.array([holders[end][0] if holders[end] else NOT_GIVEN for end in ends], np.int32)

    def _from_names(self) -> NDArray[np.int32]:
        indexes = indexes_of(self._shards, self._storage)
        holder = np.repeat(np.arange(len(indexes)), [len(index.names) for index in indexes]).item
        matcher = Matcher([name for index in indexes for name in index.names])
        links = [
            (name, number) for number, index in enumerate(indexes) for name, at in index.links.items() if at is not None
        ]
        link_matcher = Matcher([name for name, _ in links])
        del indexes
        manifest, bounds = self._manifest, self._manifest.bounds
        path, shard_id = manifest.field["audio_filepath"], manifest.numbers("shard_id").item
        shard = np.empty(len(manifest), np.int32)
        scopes = {id(scope): (set(scope), {self._numbers[at] for at in scope}) for scope in self._scopes}
        paired = len(manifest.files) == len(self._shards)
        corpora = _Corpora(manifest.files, self._shards)
        in_doubt: dict[int, tuple[int, ...]] = {}
        shared = defaultdict[int, dict[int, set[int]]](dict)  # By manifest, a few lines and their several holders.
        for file, scope in enumerate(self._scopes):
            own, numbers = scopes[id(scope)]
            for line in range(bounds[file], bounds[file + 1]):
                found, named = {holder(at) for at in matcher.candidates(path(line))}, shard_id(line)
                if links and not found:
                    found = {links[at][1] for at in link_matcher.candidates(path(line))}
                if len(found) > 1:
                    found = found & own or found
                    found = {at for at in found if self._numbers[at] == named} or found
                    if len(found) > 1 and len(shared[file]) < _MEASURED_LINES:
                        shared[file][line] = set(found)
                    found = {file} if paired and file in found else found
                if not found:
                    shard[line] = NOT_GIVEN if named >= 0 and numbers.isdisjoint((named, None)) else ABSENT
                    continue
                corpora.see(file, found)
                if len(found) > 1:
                    in_doubt[line] = tuple(found)
                shard[line] = found.pop()
        for line, holders in in_doubt.items():
            shard[line] = corpora.choose(manifest.file_of(line), holders)
        step = max(ceil_div(len(shared), _MEASURED_MANIFESTS), 1)
        for few in itertools.islice(shared.values(), 0, None, step):
            self._confirm_corpus(few, shard, corpora.of_shard, shared.values())
        return shard

    def _confirm_corpus(
        self,
        holders: dict[int, set[int]],
        shard: NDArray[np.int32],
        corpus: list[int],
        all_few: Iterable[Iterable[int]],
    ) -> None:
        """Raise if the durations of these lines of one manifest all fit another corpus, and not the one that it got.

        That proves nothing if the other corpus fits the manifest that it got: a copy of a corpus with longer or shorter
        clips may have kept the original's durations. `all_few` has some lines of each manifest.
        """
        durations, offsets = self._manifest.numbers("duration"), self._manifest.numbers("offset")
        lines = [line for line in holders if shard[line] >= 0 and durations[line] > 0 and not offsets[line] > 0]
        rivals = {line: [at for at in sorted(holders[line]) if corpus[at] != corpus[shard[line]]] for line in lines}
        misfit = next((line for line in lines if rivals[line] and not self._fits(line, shard.item(line))), None)
        if misfit is None:
            return

        def fits_all(own: int) -> bool:
            return all(any(self._fits(line, at) for at in rivals[line] if corpus[at] == own) for line in lines)

        def is_taken(own: int) -> bool:
            given = (line for few in all_few for line in few if shard[line] >= 0 and corpus[shard[line]] == own)
            tried = list(itertools.islice(given, _MEASURED_LINES))
            return bool(tried) and all(self._fits(line, shard.item(line)) for line in tried)

        better = next((at for at in rivals[misfit] if self._fits(misfit, at) and fits_all(corpus[at])), None)
        if better is not None and not is_taken(corpus[better]):
            raise ShardError(
                f"{self._manifest.place(misfit)} goes with {self._shards[shard.item(misfit)].location} by the order "
                f"of the manifests, but the durations are those of the namesakes in {self._shards[better].location}. "
                f"List the manifests in the order of their tars, or give every line its tar's path under {TAR_KEY!r}."
            )

    def _fits(self, line: int, shard: int) -> bool:
        """Whether the header of that shard's clip of the line's name gives the line's duration."""
        index = index_of(self._shards[shard], self._storage).with_links()
        at = Matcher(index.names).candidates(self._manifest.field["audio_filepath"](line))[0]
        with OpenFiles() as files:
            try:
                clip = Stated.of(index.member(at, files)).probe
            except (DecodeError, ShardError):  # It is reported, or skipped, when the line is read.
                return False
        return clip is not None and bool(abs(clip.seconds - self._manifest.numbers("duration")[line]) <= TOLERANCE)


class _Corpora:
    """Which corpus each manifest is of. A *corpus* is the tars of one folder whose names differ only in the number."""

    def __init__(self, manifests: Sequence[File], shards: Sequence[File]) -> None:
        self.of_shard = _numbered([_without_number(shard.location) for shard in shards])
        self._count = max(self.of_shard) + 1
        # What may stand for a corpus: one manifest, a numbered series of them, or all of a folder.
        paths = [file.location for file in manifests]
        groupings = map(_numbered, (paths, list(map(_without_number, paths)), list(map(home_of, paths))))
        self._group = next((own for own in groupings if max(own) + 1 == self._count), None)
        self._possible = [set(range(self._count)) for _ in manifests]

    def see(self, file: int, holders: Iterable[int]) -> None:
        """A manifest's corpus holds every one of its lines."""
        self._possible[file] &= {self.of_shard[at] for at in holders}

    def choose(self, file: int, holders: Iterable[int]) -> int:
        """Once all lines are seen: the shard of a line that several hold, or `AMBIGUOUS`."""
        possible = self._possible[file]
        if len(possible) > 1 and self._group is not None:
            possible = self._paired[self._group[file]]
        own = [at for at in holders if self.of_shard[at] in possible]
        return own[0] if len(own) == 1 else AMBIGUOUS

    @cached_property
    def _paired(self) -> list[set[int]]:
        """Each group of manifests has a corpus of its own. Where the names leave a choice, the order decides."""
        assert self._group is not None
        possible = [set(range(self._count)) for _ in range(self._count)]
        for file, group in enumerate(self._group):
            possible[group] &= self._possible[file]
        taken = {corpus for own in possible if len(own) == 1 for corpus in own}
        free = (corpus for corpus in range(self._count) if corpus not in taken)
        in_order = [own if len(own) == 1 else own & set(itertools.islice(free, 1)) for own in possible]
        return in_order if all(in_order) and len(set().union(*in_order)) == self._count else possible


def _without_number(location: str) -> str:
    folder, name = os.path.split(location)
    return os.path.join(folder, _LAST_NUMBER.sub("", _SUFFIXES.sub("", name)))


def _numbered(names: Sequence[str]) -> list[int]:
    """Equal names get one number, counted as they first come."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(name, len(numbers)) for name in names]


def shards_by_id(
    ids: Floats, bounds: Sequence[int], manifests: Sequence[File], shards: Sequence[File]
) -> NDArray[np.int32] | None:
    """The shard of each ID, if the IDs settle that. Manifest i has those at `bounds[i]:bounds[i + 1]`."""
    if np.isnan(ids).any() or None in (numbers := [shard_number(shard.location) for shard in shards]):
        return None
    shard, scopes = np.empty(len(ids), np.int32), _scopes(manifests, shards)
    for _, same in itertools.groupby(range(len(manifests)), lambda file: id(scopes[file])):
        files = list(same)
        scope, own = np.array(scopes[files[0]], np.int32), slice(bounds[files[0]], bounds[files[-1] + 1])
        known, first = np.unique(np.array([numbers[at] for at in scope.tolist()], float), return_index=True)
        if len(known) < len(scope):
            return None
        nearest = np.searchsorted(known[:-1], ids[own])
        shard[own] = np.where(known[nearest] == ids[own], scope[first][nearest], NOT_GIVEN)
    # A tar that no line names may have been renamed. If lines are left over too, only names can tell.
    named = np.zeros(len(shards) + 1, bool)
    named[shard] = True
    return None if named[NOT_GIVEN] and not named[:-1].all() else shard


def _scopes(manifests: Sequence[File], shards: Sequence[File]) -> list[list[int]]:
    """For each manifest, the shards that its `shard_id`s count among: those beside it, if all files pair up so."""
    homes = [home_of(file.location) for file in manifests]
    beside: dict[str, list[int]] = {}
    for at, shard in enumerate(shards):
        beside.setdefault(os.path.dirname(shard.location), []).append(at)
    if set(homes) == set(beside):
        return [beside[home] for home in homes]
    return [list(range(len(shards)))] * len(manifests)
