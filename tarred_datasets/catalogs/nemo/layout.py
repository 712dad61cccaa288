"""Which shard holds each manifest line: from `shard_id` where that settles it, else from the members' names."""

import itertools
import os
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.manifest import AudioManifest, home_of
from tarred_datasets.catalogs.nemo.matching import Matcher
from tarred_datasets.formats.tar_index import index_of, indexes_of
from tarred_datasets.plan.hashing import Floats
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import File
from tarred_datasets.storage.urls import PIPE

# In place of a shard's position:
NOT_GIVEN = -1  # The line's `shard_id` names a tar that is not among ours.
ABSENT = -2
AMBIGUOUS = -3

_LAST_NUMBER = re.compile(r"([0-9]+)[^0-9]*$")
_SUFFIXES = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?)$", re.IGNORECASE)
_TAR_IN_COMMAND = re.compile(r"[^\s'\"]+\.(?:tar|t[gbx]z)\b")


def shard_number(location: str) -> int | None:
    """The last number in a tar's base name, without its suffixes."""
    if location.startswith(PIPE):
        location = "".join(_TAR_IN_COMMAND.findall(location)[-1:])
    match = _LAST_NUMBER.search(_SUFFIXES.sub("", os.path.basename(location)))
    return int(match[1]) if match else None


class Layout:
    """`shard[line]` is the position of the line's shard, or one of the codes above."""

    def __init__(self, manifest: AudioManifest, shards: Sequence[File], storage: Storage) -> None:
        self._manifest = manifest
        self._shards = shards
        self._storage = storage
        self._numbers = [shard_number(shard.location) for shard in shards]
        self._scopes = _scopes(manifest.files, shards)
        shard = shards_by_id(manifest.numbers("shard_id"), manifest.bounds, manifest.files, shards)
        if shard is None:
            shard = self._from_names()
        self.shard: NDArray[np.int32] = shard

    def ambiguity(self, line: int) -> str:
        """What is wrong with a line that is marked `AMBIGUOUS`."""
        path = self._manifest.field["audio_filepath"](line)
        holders = [s.location for s in self._shards if Matcher(index_of(s, self._storage).names).candidates(path)]
        return (
            f"{path!r} is ambiguous: it matches members of {' and '.join(holders[:3])}. "
            "Give the line a shard_id or the member's full name, or pack the data again."
        )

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
        for file, scope in enumerate(self._scopes):
            own, numbers = scopes[id(scope)]
            for line in range(bounds[file], bounds[file + 1]):
                found, named = {holder(at) for at in matcher.candidates(path(line))}, shard_id(line)
                if links and not found:
                    found = {links[at][1] for at in link_matcher.candidates(path(line))}
                if len(found) > 1:
                    found = found & own or found
                    found = {at for at in found if self._numbers[at] == named} or found
                    found = {file} if paired and file in found else found
                if found:
                    shard[line] = found.pop() if len(found) == 1 else AMBIGUOUS
                else:
                    shard[line] = NOT_GIVEN if named >= 0 and numbers.isdisjoint((named, None)) else ABSENT
        return shard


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
