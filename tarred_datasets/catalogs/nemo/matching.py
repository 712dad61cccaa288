"""Which members of a tar a manifest's path may mean."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tarred_datasets.catalogs.nemo.fields import file_id
from tarred_datasets.formats.tar import clean_name
from tarred_datasets.formats.tar_index import Index

AUDIO_EXTENSIONS = frozenset(
    "aac aif aifc aiff au avr caf flac htk ircam m4a mat4 mat5 mka mkv mp3 mp4 mpc2k nist oga ogg opus paf pvf rf64 "  # noqa: SIM905
    "sd2 sds sph svx voc w64 wav wave wavex webm wve xi".split()
)

_SEGMENT = re.compile(r"-sub[0-9]+(?=(\.[^./]*)?$)")


def is_audio(name: str) -> bool:
    """Whether a member or file is named as a clip, and is not hidden."""
    base = name.rpartition("/")[2]
    return base.rpartition(".")[2].lower() in AUDIO_EXTENSIONS and "." in base and not base.startswith(".")


def whole_recording(path: str) -> str:
    """`X.wav` for `X-sub3.wav`, which is how NeMo's converter names a further segment of it."""
    return _SEGMENT.sub("", path, count=1)


class Matcher:
    """Matches by exact name, then by file ID, then both again without `-subN`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = dict(zip(names, range(len(names)), strict=True))
        self._repeated: dict[str, list[int]] = defaultdict(list)
        if len(self._exact) < len(names):
            for at, name in enumerate(names):
                self._repeated[name].append(at)

    def candidates(self, path: str) -> list[int]:
        """The positions of the members that match best: none if it is absent, several if it is ambiguous."""
        if (at := self._exact.get(path)) is not None:
            return self._repeated.get(path) or [at]
        name = clean_name(path)
        if name != path and name in self._exact:
            return self.candidates(name)
        if found := self._by_file_id(name):
            return found
        whole = whole_recording(name)
        return self.candidates(whole) if whole != name else []

    @cached_property
    def _ids(self) -> dict[str, list[int]]:
        ids = defaultdict(list)
        for at, name in enumerate(self._names):
            ids[file_id(name)].append(at)
        return ids

    def _by_file_id(self, path: str) -> list[int]:
        """Among audio members of that ID, prefer more folders in common, and then the same extension."""
        *folders, base = path.split("/")
        scores = {}
        for at in self._ids.get(file_id(base), ()):
            *own_folders, own_base = self._names[at].split("/")
            if own_base == base or own_base.rpartition(".")[2].lower() in AUDIO_EXTENSIONS:
                shared = 0
                while shared < min(len(folders), len(own_folders)) and folders[~shared] == own_folders[~shared]:
                    shared += 1
                scores[at] = (shared, shared == len(own_folders), own_base == base)
        best = max(scores.values(), default=None)
        return [at for at, score in scores.items() if score == best]


class Mismatch(NamedTuple):
    """Why a path has no member: there are several, or none. `why` goes on from "It lists PATH,"."""

    ambiguous: bool
    why: str


def match(paths: list[str], names: list[str], location: str) -> tuple[NDArray[np.int64], dict[int, Mismatch]]:
    """Each path's member, and what is wrong with the paths that have none."""
    matcher = Matcher(names)
    members, faults = np.full(len(paths), -1), {}
    claims: dict[int, set[str]] = {}
    for at, path in enumerate(paths):
        found = matcher.candidates(path)
        if len(found) == 1:
            members[at] = found[0]
            claims.setdefault(found[0], set()).add(posixpath.dirname(clean_name(path)))
        elif found:
            options = " and ".join(repr(names[member]) for member in found[:3])
            why = f"which is ambiguous: {location} holds {options}. Give the members distinct, full names."
            faults[at] = Mismatch(True, why)
        else:
            faults[at] = Mismatch(False, f"which {location} does not hold. Pack the shard again, or remove the line.")
    # Files from two folders cannot both be one member. Only a line that spells out its name may keep it.
    for at, member in enumerate(members.tolist()):
        if member >= 0 and len(claims[member]) > 1 and whole_recording(clean_name(paths[at])) != names[member]:
            why = (
                f"which is ambiguous: files from several folders match {names[member]!r} in {location}. "
                "Pack the data again, so that each has its own member."
            )
            faults[at] = Mismatch(True, why)
    return members, faults


def match_with_links(
    paths: list[str], index: Index, location: str
) -> tuple[Index, NDArray[np.int64], dict[int, Mismatch]]:
    """`match`, and the index that it counts in. Symbolic links are members too, unless they make paths ambiguous."""
    members, faults = match(paths, index.names, location)
    if index.links:
        linked = index.with_links()
        linked_members, linked_faults = match(paths, linked.names, location)
        if linked_faults.keys() <= faults.keys():
            return linked, linked_members, linked_faults
    return index, members, faults
