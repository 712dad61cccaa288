"""Every format that no other decoder takes: compressed WAV, W64, AIFF, CAF, AU, SPHERE and libsndfile's rarer ones.

libsndfile shortens a cut file in silence, and takes whatever ends some others for samples. So where we know the header,
it is shown only the samples that are there, under a header that states just those.
"""

import struct

from tarred_datasets.audio.decoders.base import HEAD, Recording
from tarred_datasets.audio.decoders.pcm import extent, headers
from tarred_datasets.audio.decoders.pcm.extent import Extent
from tarred_datasets.audio.decoders.pcm.headers import IMA_ADPCM, MS_ADPCM, SizedHeader, WavBlocks
from tarred_datasets.audio.decoders.sndfile import LibraryRecording, Splice
from tarred_datasets.audio.decoders.tags import after_leading_tags
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_LONGEST_HEADER = 1 << 26
_CODEC_FIELDS = {b"caff": (b"desc", 20), b"FORM": (b"COMM", 26)}  # A chunk, and where it has four letters for that.


def open(member: Member, head: bytes) -> Recording:
    if tag := after_leading_tags(member, head):
        untagged = _inner(member, tag, max(member.size - tag, 0))
        if headers.parse(untagged, untagged_head := untagged.peek(0, HEAD)):
            member, head = untagged, untagged_head
    header = headers.parse(member, head)
    if header is None or header.start > min(member.size, _LONGEST_HEADER):
        return LibraryRecording(member)
    return SizedRecording(member, header, extent.measure(member, header), head)


class SizedRecording(Recording):
    def __init__(self, member: Member, header: SizedHeader, samples: Extent, head: bytes) -> None:
        self._member, self._samples = member, samples
        blocks = headers.blocks_of(header.fmt, head)
        # AIFF and CAF may go on describing their samples after them.
        as_it_is = samples.size == header.size and header.chunking and not header.fmt and samples.is_sound
        splice = None if as_it_is else _mended(member, header, samples, blocks)
        self._library = LibraryRecording(member, splice, _codec(head, blocks))
        self.rate, self.channels = self._library.rate, self._library.channels
        self.is_deep = self._library.is_deep
        frames = self._library.frames or 0
        if blocks.frames > 1 and blocks.size:
            frames = min(frames, _frames_in(samples, blocks))
        self.frames, self._held = samples.lengths(frames)
        if not samples.is_sound and blocks.frames <= 1 and self._library.is_compressed:
            self._held = 0  # Its last block may be partly made up, and we do not know how long that is.

    @property
    def decoder(self) -> str:
        return self._library.decoder

    def read(self, first: int, count: int) -> Array:
        if first + count > self._held:
            raise self._samples.fault(self._member)
        return self._library.read(first, count)

    def close(self) -> None:
        self._library.close()


def _codec(head: bytes, blocks: WavBlocks) -> str:
    """As the header names it, or nothing."""
    if blocks.codec:
        return f"WAV's format 0x{blocks.codec:04X}"
    if head.startswith(b".snd"):
        return f"AU's encoding {int.from_bytes(head[12:16])}"
    chunk, at = _CODEC_FIELDS.get(head[:4], (b"", 0))
    if chunk and (start := head.find(chunk)) > 0 and len(name := head[start + at :][:4]) == 4:
        return ascii(name.decode("latin-1")) if head[8:12] != b"AIFF" else ""
    return ""


def _mended(member: Member, header: SizedHeader, samples: Extent, blocks: WavBlocks) -> Splice:
    """A short last block is filled up, since libsndfile would drop it or decode stale bytes."""
    zeros = -samples.size % blocks.size if blocks.frames > 1 and blocks.size else 0
    lead = bytearray(member.read(0, header.start))
    if field := header.field:
        try:
            struct.pack_into(field.format, lead, field.at, field.counted + samples.size + zeros)
        except struct.error:
            raise DecodeError(f"{member} has more audio than its format can state. Convert it to FLAC.") from None
    if lead.startswith(b"BW64"):
        lead[:4] = b"RF64"
    elif lead.startswith(b"riff"):
        struct.pack_into("<Q", lead, 16, len(lead) + samples.size + zeros)
        # In W64 libsndfile takes every extensible format for integers, even floats.
        struct.pack_into("<H", lead, header.fmt_start, blocks.codec)
    return Splice(bytes(lead), samples.start, samples.size, zeros)


def _frames_in(samples: Extent, blocks: WavBlocks) -> int:
    """A block of ADPCM may end early. It has a preamble for each channel, and then two values in a byte."""
    whole, rest = divmod(samples.size, blocks.size)
    channels, last = max(blocks.channels, 1), 0
    if blocks.codec == IMA_ADPCM and rest >= 4 * channels:
        step = 1 if channels == 1 else 4  # The channels take turns by four bytes.
        last = 1 + (rest - 4 * channels) // (step * channels) * step * 2
    elif blocks.codec == MS_ADPCM and rest >= 7 * channels:
        last = 2 + (rest - 7 * channels) * 2 // channels
    return whole * blocks.frames + last


def _inner(member: Member, start: int, size: int) -> Member:
    """A part has no checksum of its own, so the whole is checked first, as any first read of it does."""
    member.read(0, 1)
    return Member(member.files, member.file, member.name, member.start + start, size)
