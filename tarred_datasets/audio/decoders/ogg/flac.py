"""FLAC in Ogg (RFC 9639, 10.1). Its packets are FLAC's own frames, so they are decoded as a native stream."""

import itertools
from collections.abc import Iterator

import numpy as np

from tarred_datasets.audio.decoders.flac import FlacRecording
from tarred_datasets.audio.decoders.flac.header import BLOCK_FRAMES, BYTES_OF_STATED_SIZE, MARKER, bare_start, described
from tarred_datasets.audio.decoders.ogg.codec import Codec
from tarred_datasets.engine.deferred import Array, realise
from tarred_datasets.storage.member import Member

_NATIVE_AT = 9  # Where the first packet goes on as a native stream starts.
_LAST_METADATA = 0x80
_SYNC = (b"\xff\xf8", b"\xff\xf9")
_SHORTEST_FRAME = 9
_NUMBER_AT = 4


class OggFlac(Codec):
    name = "FLAC"
    can_trim = False

    def __init__(self, member: Member, packets: Iterator[bytes]) -> None:
        self.member = member
        native = next(packets)[_NATIVE_AT:]
        if (description := described(native)) is None:
            raise self.bad_header()
        self._flac = description
        self.rate, self.channels, self.least_ticks = description.rate, description.channels, description.frames
        metadata = native[len(MARKER) :]
        while not metadata[0] & _LAST_METADATA:
            metadata = next(packets)
        if metadata.startswith(_SYNC):
            raise self.bad_header()

    @property
    def decoder(self) -> str:
        return f"Ogg {self._native([], 1).decoder}"

    def durations(self, packets: list[bytes]) -> list[int]:
        return [self._block_size(frame) for frame in packets]

    def decode(self, packets: list[bytes], skip: int, out: Array) -> None:
        """Where a muxer has joined files the frames' numbers start again, which one native stream does not allow."""
        numbers = [_coded_number(frame) for frame in packets]
        joins = [at for at in range(1, len(packets)) if numbers[at] <= numbers[at - 1]]
        pieces = [self._samples(packets[low:high]) for low, high in itertools.pairwise([0, *joins, len(packets)])]
        out[:] = (np.concatenate(pieces) if joins else pieces[0])[skip : skip + len(out)]

    def _samples(self, packets: list[bytes]) -> Array:
        frames = sum(self.durations(packets))
        return realise(self._native(packets, frames).read(0, frames), np.float32)

    def _native(self, packets: list[bytes], frames: int) -> FlacRecording:
        data = b"".join([bare_start(self._flac, frames), *packets])
        return FlacRecording(Member.of_bytes(data, str(self.member)), self._flac._replace(frames=frames))

    def _block_size(self, frame: bytes) -> int:
        """The page's CRC has vouched for the header. Parsing all of it would make decoding take half as long again."""
        if len(frame) < _SHORTEST_FRAME or not frame.startswith(_SYNC) or not (code := frame[2] >> 4):
            raise self.bad_packet()
        if code not in BYTES_OF_STATED_SIZE:
            return BLOCK_FRAMES[code]
        at = _NUMBER_AT + len(_coded_number(frame))
        return int.from_bytes(frame[at : at + BYTES_OF_STATED_SIZE[code]]) + 1


def _coded_number(frame: bytes) -> bytes:
    """It is coded as UTF-8 codes a character, so these bytes sort as the numbers do."""
    leading_ones = 8 - (frame[_NUMBER_AT] ^ 0xFF).bit_length()
    return frame[_NUMBER_AT : _NUMBER_AT + max(leading_ones, 1)]
