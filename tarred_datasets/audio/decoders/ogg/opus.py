"""Opus in Ogg (RFC 7845), at the rate and in the channel order that libsndfile gives."""

import itertools
import struct
from collections.abc import Iterator

from tarred_datasets.audio.decoders.ogg import libopus
from tarred_datasets.audio.decoders.ogg.codec import Codec
from tarred_datasets.audio.decoders.ogg.libopus import MONO, STEREO, StreamLayout
from tarred_datasets.audio.decoders.opus_packets import TICKS_BY_FIRST_BYTE, TICKS_PER_SECOND, packet_ticks
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_RATES = (8000, 12000, 16000, 24000, 48000)
_HEADER = struct.Struct("<8sBBHIhB")
_NO_TAGS = b"OpusTags" + bytes(8)
_PLAIN, _PROJECTED, _UNORDERED = 0, 3, 255  # Families of channel mappings.
_SILENT_CHANNEL = 255

# A decoder that starts late only converges on one that did not. On speech, SILK took up to 2 s to give the same
# samples, and CELT a little over 1 s. Steady tones in SILK and the comfort noise of DTX may never do so.
_PRE_ROLL = 4 * TICKS_PER_SECOND
_CELT_PRE_ROLL = 2 * TICKS_PER_SECOND

_FIRST_CELT_BYTE = 16 << 3  # A packet starts with five bits of configuration, and those from 16 on are CELT's.
_LONGEST_PACKET = TICKS_PER_SECOND * libopus.LONGEST_PACKET_MS // 1000


class Opus(Codec):
    name = "Opus"

    def __init__(self, member: Member, packets: Iterator[bytes]) -> None:
        self.member = member
        header = next(packets)
        if len(header) < _HEADER.size or not next(packets).startswith(b"OpusTags"):
            raise self.bad_header()
        _, version, self.channels, self.pre_skip, input_rate, self._gain, family = _HEADER.unpack_from(header)
        if version > 15 or family == _PROJECTED:
            raise DecodeError(
                f"{member} is Opus of version {version} with channel mapping {family}, which cannot be decoded. "
                "Convert the clip."
            )
        self._layout = self._read_layout(family, header[_HEADER.size :])
        # An input rate of 0 means that it is not known.
        self.rate = next((rate for rate in _RATES if rate >= input_rate > 0), TICKS_PER_SECOND)
        self.ticks_per_frame = TICKS_PER_SECOND // self.rate

    @property
    def decoder(self) -> str:
        library = libopus.library()
        return f"Opus by {library.owner}'s {library.version}" if library else "Opus by libsndfile"

    def durations(self, packets: list[bytes]) -> list[int]:
        return [TICKS_BY_FIRST_BYTE[packet[0]] or self._counted_duration(packet) for packet in packets]

    def pre_roll(self, first: int, count: int) -> int:
        """From the start, which is exact, where that costs little more."""
        return first if first <= _PRE_ROLL + count // 2 else _PRE_ROLL

    def decode(self, packets: list[bytes], skip: int, out: Array) -> None:
        if skip * self.ticks_per_frame > _CELT_PRE_ROLL:
            packets, skip = self._shorten_pre_roll(packets, skip)
        library = libopus.library()
        if library is None:
            ends = list(itertools.accumulate(self.durations(packets)))
            self.decode_with_libsndfile([self._plain_header(), _NO_TAGS], packets, ends, skip, out)
            return
        try:
            library.decode(packets, self.rate, self._layout, self._gain, skip, out)
        except libopus.PacketRefused:
            raise self.bad_packet() from None

    def _read_layout(self, family: int, table: bytes) -> StreamLayout:
        if family == _PLAIN and self.channels in (1, 2):
            return MONO if self.channels == 1 else STEREO
        if family == _PLAIN or not self.channels or len(table) < 2 + self.channels:
            raise self.bad_header()
        streams, coupled, mapping = table[0], table[1], table[2 : 2 + self.channels]
        decoded = streams + coupled
        if not streams or coupled > streams or decoded > 255 or any(decoded <= n < _SILENT_CHANNEL for n in mapping):
            raise self.bad_header()
        return StreamLayout(streams, coupled, mapping)

    def _plain_header(self) -> bytes:
        """One that leaves libsndfile nothing to trim or to choose."""
        streams, coupled, mapping = self._layout
        header = _HEADER.pack(b"OpusHead", 1, self.channels, 0, self.rate, self._gain, _UNORDERED)
        return header + bytes([streams, coupled]) + mapping

    def _counted_duration(self, packet: bytes) -> int:
        ticks = packet_ticks(packet)
        if not 0 < ticks <= _LONGEST_PACKET:
            raise self.bad_packet()
        return ticks

    def _shorten_pre_roll(self, packets: list[bytes], skip: int) -> tuple[list[bytes], int]:
        """Leave out the packets that only SILK would need, if there is none of it."""
        if self._layout.streams > 1 or min(packet[0] for packet in packets) < _FIRST_CELT_BYTE:
            return packets, skip
        spare = skip * self.ticks_per_frame - _CELT_PRE_ROLL
        starts = [0, *itertools.takewhile(spare.__ge__, itertools.accumulate(self.durations(packets)))]
        return packets[len(starts) - 1 :], skip - starts[-1] // self.ticks_per_frame
