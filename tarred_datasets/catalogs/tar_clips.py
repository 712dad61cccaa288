"""The clips of a tar as WebDataset's samples: which belong together, and how long they are."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tarred_datasets.audio.decode import probe
from tarred_datasets.catalogs import lengths
from tarred_datasets.catalogs.nemo.listed import AUDIO
from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.json_lines import Record
from tarred_datasets.storage.checksums import ChecksumMismatch
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import natural_key

SAMPLE_ID = "_sample_id"
"""The file ID of a line whose clips have roles: the X of X.noisy.wav."""

_NAME = re.compile(r"(?P<stem>(?:.*/)?(?P<id>[^./]+))(?:\.(?P<role>[^\W\d][\w-]*)(?P<channel>\.\d+)?)?\.[^./]+")
_WITH_HEADERS = (".wav", ".flac")  # These tell their exact length at no cost.
_MOST_ROLES = 8  # More clips with one stem are the parts of a recording, as in talk.part1.wav.

_Clip = tuple[Member, list[Member]]


class TarSample(NamedTuple):
    """`roles` has the clips by what their names call them, the main one included. Channels are a list."""

    main: Member
    sidecars: list[Member]
    roles: Mapping[str, Member | list[Member]]

    def names(self) -> Record:
        """What a line needs to find the clips."""
        if not self.roles or not (match := _NAME.fullmatch(self.main.name)):
            return {}
        return {SAMPLE_ID: match["id"]} | {
            role: [clip.name for clip in own] if isinstance(own, list) else own.name
            for role, own in self.roles.items()
            if role != AUDIO
        }

    def measured(self) -> Record:
        firsts = {role: own[0] if isinstance(own, list) else own for role, own in self.roles.items()}
        further = {role: probe(clip).seconds for role, clip in firsts.items() if clip is not self.main}
        seconds = probe(self.main).seconds
        return {"duration": seconds} | lengths.own_durations(seconds, further)


def grouped(clips: Sequence[_Clip]) -> list[TarSample]:
    """Neighbours such as X.noisy.wav and X.clean.wav are one sample, unless each has a transcript of its own."""

    def shared(clip: _Clip) -> object:
        match = _NAME.fullmatch(clip[0].name)
        return (match["stem"] if match else object()), [member.name for member in clip[1]]

    return [sample for _, own in itertools.groupby(clips, shared) for sample in _as_one(list(own))]


def _as_one(clips: list[_Clip]) -> list[TarSample]:
    """The main clip is X.wav or X.audio.wav, or else the first by name, so that no tar's order can change it."""
    apart = [TarSample(clip, sidecars, {}) for clip, sidecars in clips]
    if len(clips) == 1:
        return apart
    single: dict[str, Member] = {}
    channels: dict[str, list[Member]] = {}
    for clip, _ in sorted(clips, key=lambda own: natural_key(own[0].name)):
        match = _NAME.fullmatch(clip.name)
        assert match
        role = match["role"] or AUDIO
        if role in single or (role in channels and not match["channel"]) or (role == AUDIO and match["channel"]):
            return apart
        if match["channel"]:
            channels.setdefault(role, []).append(clip)
        else:
            single[role] = clip
    if len(single) + len(channels) > _MOST_ROLES:
        return apart
    main = single.get(AUDIO) or next(itertools.chain(single.values(), *channels.values()))
    return [TarSample(main, clips[0][1], {**single, **channels})]


def trusted_durations(samples: Sequence[TarSample], records: Sequence[Record]) -> dict[int, float]:
    """By position, those that a tar's records state. There are none unless three clips bear them out.

    Those are the first, and the two with the most and the fewest bytes for a stated second, where an error shows.
    """
    costly = [
        at
        for at, (sample, record) in enumerate(zip(samples, records, strict=True))
        if not (sample.roles or sample.main.name.lower().endswith(_WITH_HEADERS))
        and record.keys() & lengths.DURATION_SOURCES
    ]
    with contextlib.suppress(DecodeError, ChecksumMismatch):  # Measuring all of them reports it.
        measured = [(records[at], probe(samples[at].main)) for at in costly[:1]]
        if (trust := lengths.trusted_source(measured)) is None:
            return {}
        stated = {at: seconds for at in costly if (seconds := lengths.stated_seconds(records[at], *trust))}
        by_bitrate = sorted(stated, key=lambda at: samples[at].main.size / stated[at])
        measured += [(records[at], probe(samples[at].main)) for at in {by_bitrate[0], by_bitrate[-1]} - {costly[0]}]
        if lengths.trusted_source(measured) == trust:
            return stated
    return {}
