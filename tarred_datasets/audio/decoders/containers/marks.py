"""Which packet of a sound track holds a given sample.

Times do not tell: Matroska rounds them to 1 ms, and those of a live recording follow the wall clock. So the samples
before a packet are counted: from an index if it shows them all alike, else from the packets, and last by decoding.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tarred_datasets.audio.decoders.containers.decoding import Decoding
from tarred_datasets.audio.decoders.containers.packets import ANYWHERE, Packet, PacketMark, PacketSource
from tarred_datasets.audio.decoders.containers.structure import Fault
from tarred_datasets.audio.decoders.opus_packets import packet_ticks
from tarred_datasets.audio.decoders.remembered import Remembered
from tarred_datasets.engine.deferred import Array
from tarred_datasets.storage.member import Member

_EVEN_CODECS = ("aac", "ac3", "alac", "eac3", "mp2", "mp3")  # Each packet of a track holds as many samples.
_SPACING = 1.0  # Seconds between marks.
_ROUNDING = 0.0021  # Seconds by which times may differ from the count.
_SETTLE = 4  # Packets, after which a decoder gives as many samples for each as it would have without a seek.


class _Known(NamedTuple):
    """Marks as the rows of a table, up to the sample `reach`."""

    table: Array
    reach: float


class _Opening(NamedTuple):
    """The first packet's time, the samples trimmed off the start, and how to tell a packet's samples, if one can."""

    pts: int | None
    trimmed: int
    usual: int
    samples_of: Callable[[Packet], int] | None


_known = Remembered[_Known]()


class Marks:
    """`errors` are those by which the decoder tells of damage."""

    def __init__(self, member: Member, source: PacketSource, errors: type[Exception]) -> None:
        self._member, self._source, self._errors = member, source, (Fault, errors)
        self._opening = _opening(source)

    def from_index(self, position: int) -> PacketMark | None:
        """Only if the packets that the index lists fill the track's time exactly. The mark's packet may not exist."""
        source, opening = self._source, self._opening
        packets, duration = source.stated_packets()
        if not (packets and source.time_base and opening.samples_of and opening.pts is not None):
            return None
        ticks = opening.usual / (source.rate * source.time_base)
        span = duration - min(opening.pts, 0)  # It counts neither a trimmed start nor a late one.
        if ticks.denominator > 1 or not (packets - 1) * ticks < span <= packets * ticks + _ROUNDING / source.time_base:
            return None
        if span > packets * ticks and not self._is_last(opening.pts + int((packets - 1) * ticks)):
            return None  # That was no rounding, but a gap of one packet and a very short last one.
        number = min((position + opening.trimmed) // opening.usual, packets - 1)
        return PacketMark(opening.pts + int(number * ticks), ANYWHERE, 0, number * opening.usual - opening.trimmed)

    def from_count(self, position: int) -> PacketMark | None:
        """The last mark up to this sample. Marks end at damage, so that decoding from there meets it."""
        known = _known.get(self._member)
        if known is None or known.reach < position:
            known = self._count(max(position, 2 * known.reach if known else 0))  # Doubling bounds the repeated work.
            _known.put(self._member, known, known.table.nbytes)
            _opening(self._source)  # Counting has left a new decoder.
        row = int(np.searchsorted(known.table[:, -1], position, "right")) - 1
        return PacketMark(*known.table[row].tolist()) if row >= 0 else None

    def _is_last(self, pts: int) -> bool:
        try:
            return len(list(self._source.packets_from(PacketMark(pts, ANYWHERE, 0, 0)) or ())) == 1
        except self._errors:
            return False

    def _count(self, goal: float) -> _Known:
        marks: list[PacketMark] = []
        try:
            if not self._count_packets(marks, goal):
                marks.clear()
                self._count_decoded(marks, goal)
        except self._errors:
            pass
        reach = marks[-1].position if marks and marks[-1].position >= goal else math.inf
        return _Known(np.array(marks, np.int64).reshape(-1, len(PacketMark._fields)), reach)

    def _count_packets(self, marks: list[PacketMark], goal: float) -> bool:
        """False unless the times bear the count out. Where they do not, a packet may be trimmed, or missing."""
        source, opening = self._source, self._opening
        if opening.samples_of is None:
            return False
        tick, position, due = float(source.time_base or 0), -opening.trimmed, _SPACING * source.rate
        origin: float | None = None
        was_trimmed = False
        for packet in source.packets():
            if was_trimmed:
                return False
            if position > 0 and packet.pts is not None:
                lateness = packet.pts * tick - position / source.rate if tick else 0
                origin = lateness if origin is None else origin
                if abs(lateness - origin) > _ROUNDING:
                    return False
                if position >= due:
                    marks.append(PacketMark(packet.pts, packet.pos or ANYWHERE, 0, position))
                    due = position + _SPACING * source.rate
                    if position >= goal:
                        break
            was_trimmed = position > 0 and _is_trimmed(packet)
            position += opening.samples_of(packet)
        return True

    def _count_decoded(self, marks: list[PacketMark], goal: float) -> None:
        packets = self._source.packets()
        decoding, due = Decoding(self._source), _SPACING * self._source.rate
        chosen: Packet | None = None
        since = 0
        for packet in packets:
            if chosen is None and decoding.samples >= due and packet.pts is not None:
                chosen, since = packet, 0
            decoding.decode(packet)
            since += 1
            if chosen is not None and since >= _SETTLE and not decoding.is_in_doubt:
                marks.append(PacketMark(chosen.pts, chosen.pos or ANYWHERE, since, decoding.samples))
                chosen, due = None, decoding.samples + _SPACING * self._source.rate
                if decoding.samples >= goal:
                    return


def _opening(source: PacketSource) -> _Opening:
    """Decode the first packets. That also uses up the trimming that some decoders do wherever they start."""
    packets = source.packets()
    first: list[Packet] = []
    decoding, usual = Decoding(source), 0
    for packet in packets:
        was_started = decoding.samples > 0
        first.append(packet)
        usual = sum(frame.samples for frame in decoding.decode(packet))
        if was_started:
            break
    decoding.decode(None)
    codec = source.decoder.name.removesuffix("float")
    if not usual or (codec != "opus" and codec not in _EVEN_CODECS):
        return _Opening(None, 0, 0, None)
    samples_of: Callable[[Packet], int] = _opus_samples if codec == "opus" else lambda _: usual
    return _Opening(first[0].pts, sum(map(samples_of, first)) - decoding.samples, samples_of(first[-1]), samples_of)


def _opus_samples(packet: Packet) -> int:
    """FFmpeg decodes Opus at 48 kHz, where a tick is a sample."""
    return packet_ticks(bytes(packet))


def _is_trimmed(packet: Packet) -> bool:
    """Older versions of PyAV show no side data. There only the times tell."""
    return bool(packet.is_discard or (hasattr(packet, "has_sidedata") and packet.has_sidedata("skip_samples")))
