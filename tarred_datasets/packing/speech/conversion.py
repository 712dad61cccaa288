"""What is done to a clip's audio on its way into a shard."""

import contextlib
from dataclasses import dataclass

import numpy as np

from tarred_datasets.audio.clips import choose_channels, resample
from tarred_datasets.audio.decode import decode, open_recording
from tarred_datasets.audio.decoders import mp3, other
from tarred_datasets.audio.decoders.base import HEAD
from tarred_datasets.audio.decoders.flac import header as flac_header
from tarred_datasets.audio.decoders.pcm import headers, wav_header
from tarred_datasets.audio.decoders.tags import after_leading_tags
from tarred_datasets.audio.encode import encode
from tarred_datasets.engine.deferred import realise
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_WRITABLE = ("wav", "flac", "ogg", "opus", "mp3")
_OGG_CODECS = {b"OpusHead": "opus", b"\x01vorbis": "ogg", b"\x7fFLAC": "oga"}
_OGG_PACKET = 28  # Where the first packet starts.
_OGG_FLAC_DEPTH = _OGG_PACKET + 29  # Two bytes that hold the bits of a sample, less one, in their middle.
_MATROSKA = b"\x1a\x45\xdf\xa3"  # It may hold frames of MP3.


@dataclass(frozen=True)
class Conversion:
    codec: str | None = None
    sample_rate: int | None = None
    mono: bool = False
    sliced: bool = False

    def __bool__(self) -> bool:
        return bool(self.codec or self.sample_rate or self.mono or self.sliced)

    def extension(self, own: str) -> str:
        return self.codec or (own if not self or own in _WRITABLE else "flac")

    def apply(self, member: Member, extension: str, offset: float, duration: float) -> Member:
        """The member itself if it is as wanted already."""
        if not self.rewrites(member, extension):
            return member
        clip, rate = decode(member, *((offset, duration) if self.sliced else ()))
        samples = realise(clip, np.float32)
        samples = choose_channels(samples, "average", member) if self.mono and samples.ndim > 1 else samples
        if self.sample_rate and self.sample_rate != rate:
            samples, rate = resample(samples, rate, self.sample_rate), self.sample_rate
        try:
            return Member.of_bytes(encode(samples, rate, extension, bits_of(member)), str(member))
        except ValueError as error:
            raise DecodeError(f"{member} cannot be converted: {error}. Set a sample rate, or another codec.") from None

    def rewrites(self, member: Member, extension: str) -> bool:
        return bool(self) and (self.sliced or format_of(member) != extension or not self._suits(member))

    def _suits(self, member: Member) -> bool:
        with contextlib.closing(open_recording(member)) as recording:
            is_empty, rate, channels = recording.frames == 0, recording.rate, recording.channels
        return not is_empty and self.sample_rate in (None, rate) and not (self.mono and channels > 1)


def format_of(member: Member) -> str | None:
    """The usual extension of a common format, by a file's content."""
    head = _past_tags(member)
    if head[8:12] == b"WAVE":
        return "wav"
    if head.startswith(b"fLaC"):
        return "flac"
    if head.startswith(b"OggS"):
        return next((own for sign, own in _OGG_CODECS.items() if head.startswith(sign, _OGG_PACKET)), None)
    if head[4:8] == b"ftyp":
        return "m4a"
    if len(head) > 1 and head[0] == 0xFF and head[1] >= 0xE0:
        return "mp3" if head[1] & 0x06 == 0x02 else None  # Layer III, and neither MP2 nor AAC.
    return "mp3" if not head.startswith(_MATROSKA) and _is_padded_mp3(member) else None


def _past_tags(member: Member) -> bytes:
    """The first bytes after any tags, which are put before FLAC, AAC and WAV as well as MP3."""
    head = member.read(0, HEAD)
    return member.read(start, HEAD) if (start := after_leading_tags(member, head)) else head


def _is_padded_mp3(member: Member) -> bool:
    with contextlib.suppress(DecodeError):
        if recording := mp3.open(member, member.read(0, HEAD)):
            with contextlib.closing(recording):
                return recording.decoder.startswith("MP3")
    return False


def bits_of(member: Member) -> int:
    """Lossless audio of more than 16 bits keeps 24."""
    head = member.read(0, HEAD)
    if pcm := wav_header.parse(member, head):
        is_deep = pcm.encoding[1] > 2
    elif stream := flac_header.parse(member, head):
        is_deep = stream.bits > 16
    elif format_of(member) == "oga":
        is_deep = (int.from_bytes(head[_OGG_FLAC_DEPTH:][:2]) >> 4 & 31) + 1 > 16
    else:
        is_deep = bool(headers.parse(member, _past_tags(member))) and _is_deep_to_libsndfile(member, head)
    return 24 if is_deep else 16


def _is_deep_to_libsndfile(member: Member, head: bytes) -> bool:
    try:
        with contextlib.closing(other.open(member, head)) as recording:
            return isinstance(recording, other.SizedRecording) and recording.is_deep
    except DecodeError:  # It was a plugin that decoded it.
        return False
