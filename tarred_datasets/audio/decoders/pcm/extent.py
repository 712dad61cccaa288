"""The bytes of a file that are samples: what its header states, held against what is there."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tarred_datasets.audio.decoders.pcm.headers import Chunking, SizedHeader
from tarred_datasets.audio.decoders.tags import ID3V1_SIZE, only_tags_follow, starts_by_footers, tag_size
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member

_MOST_TAGS = 256
_SEARCHED = 1 << 10  # So much of the end of a file without a stated size is searched for tags.
_PIECE = 1 << 16
_TOO_SHORT_TO_TELL = 8

_KNOWN_CHUNK = re.compile(rb"LIST|id3 |ID3 |cue |JUNK|smpl|bext|iXML|_PMX|ANNO|COMT|MARK|NAME")
_TAG_STARTS = (b"LIST", b"id3 ", b"ID3", b"cue ", b"TAG", b"APETAGEX")
_NAME = re.compile(rb"[ -~]{4}")
_AUDIO_CHUNKS = (b"RIFF", b"RIFX", b"RF64", b"BW64", b"riff", b"FORM", b"caff", b"data", b"SSND")


class Extent(NamedTuple):
    """`size` bytes of samples are there. In a faulty file, others are `missing` or a `surplus` follows them."""

    start: int
    size: int
    missing: int = 0
    surplus: int = 0

    @property
    def is_sound(self) -> bool:
        return not (self.missing or self.surplus)

    def lengths(self, frames: int) -> tuple[int, int]:
        """Given the frames of `size`: about how many the file should have, and how many of those may be delivered.

        Before a surplus the last frame is held back, so that a duration taken from the header does not hide the rest.
        """
        if self.is_sound:
            return frames, frames
        beyond = max(frames * (self.missing + self.surplus) // max(self.size, 1), 1)
        return frames + beyond, max(frames - 1, 0) if self.surplus else frames

    def fault(self, member: Member) -> DecodeError:
        if self.missing:
            return DecodeError(
                f"{member} holds {self.size:,} of the {self.size + self.missing:,} bytes of audio that its header "
                "states. The clip is cut; replace it."
            )
        return DecodeError(
            f"{member} has {self.surplus:,} more bytes after the audio that its header states, which ends at byte "
            f"{self.start + self.size:,}. Files were joined, or the header is wrong; split the clip, or save it anew."
        )


def measure(member: Member, header: SizedHeader) -> Extent:
    start, size = header.start, header.size
    if size is None:
        return _to_the_end(member, header)
    left = max(member.size - start, 0)
    if size > left:
        return Extent(start, left, missing=size - left)
    end = start + size
    past = _past_tags(member, header, end)
    # Some tags are known only by their ends, and may start with a zero that has passed for padding.
    if past < member.size and any(only_tags_follow(member, at) for at in {end, end + size % 2, past}):
        return Extent(start, size)
    return Extent(start, size, surplus=member.size - past)


def _to_the_end(member: Member, header: SizedHeader) -> Extent:
    """All that follows the header, less the tags at the end and the copies of the header that some writers add."""
    start, stop = header.start, member.size
    if start >= stop:
        return Extent(start, 0)
    low = max(start, stop - _SEARCHED)
    first, last = member.peek(0, min(2 * start + 16, _SEARCHED + 16)), member.peek(low, stop - low)
    after_header = first[start : start + 16] if start <= _SEARCHED // 2 else member.peek(start, 16)
    if _KNOWN_CHUNK.match(after_header) and _past_tags(member, header, start, strict=True) == stop:
        return Extent(start, 0)
    if _is_same_header(after_header, first):
        start = min(2 * start, stop)
    if stop - start >= header.start:
        at = stop - header.start
        if _is_same_header(last[at - low :][:16] if at >= low else member.peek(at, 16), first):
            return Extent(start, at - start)
    by_names = (low + place for name in _TAG_STARTS for place in _places(name, last))
    ends = [at for at in by_names if at >= start and _past_tags(member, header, at, strict=True) == stop]
    by_footers = (low + place for place in (*starts_by_footers(last), *_places(b"TAG+", last)))
    ends += [at for at in by_footers if at >= start and only_tags_follow(member, at)]
    return Extent(start, min(ends, default=stop) - start)


def _places(name: bytes, data: bytes) -> Iterator[int]:
    """Several times faster than one pattern for all names."""
    at = data.find(name)
    while at >= 0:
        yield at
        at = data.find(name, at + 1)


def _is_same_header(one: bytes, other: bytes) -> bool:
    """The second four bytes may be a size, which changes."""
    return one[:4] == other[:4] and one[8:16] == other[8:16]


def _past_tags(member: Member, header: SizedHeader, at: int, strict: bool = False) -> int:
    """Where the chunks, tags and padding from `at` end. Unless `strict`, they may be cut short or malformed."""
    within_chunks = False
    for _ in range(_MOST_TAGS):
        left = member.size - at
        if not left or (left < _TOO_SHORT_TO_TELL and not strict):
            return member.size
        lead = member.peek(at, 32)
        if lead.startswith(_AUDIO_CHUNKS):
            break
        size = _tag_size(lead, left) or _chunk_size(lead, left, header.chunking)
        if size and size <= left:
            at, within_chunks = at + size, True
        elif not lead[0] and (not strict or left == 1):
            at = _past_zeros(member, at)
        elif strict:
            break
        elif size:
            return member.size
        elif (at - header.start) % 2 and _KNOWN_CHUNK.match(lead, 1):  # A pad byte should be 0, but is not always.
            at += 1
        elif within_chunks and at < header.end <= member.size:  # Taggers miscount within the file's own size.
            at = header.end
        else:
            break
    return at


def _tag_size(lead: bytes, left: int) -> int:
    """An ID3v1 tag counts only at the very end, since a chunk's name may start as it does."""
    return 0 if lead.startswith(b"TAG") and left != ID3V1_SIZE else tag_size(lead)


def _chunk_size(lead: bytes, left: int, chunking: Chunking | None) -> int:
    """With its name and size, or 0 if it is none. Only a chunk of a known name is believed to run past the end."""
    if chunking is None or len(lead) < chunking.lead.size:
        return 0
    name, stated = chunking.lead.unpack_from(lead)
    size: int = chunking.lead.size + stated - chunking.counted
    is_named = chunking.counted or _NAME.match(name)  # W64's names are GUIDs, of any bytes.
    return size if is_named and size >= chunking.lead.size and (size <= left or _KNOWN_CHUNK.match(name)) else 0


def _past_zeros(member: Member, at: int) -> int:
    step = 16  # Mostly there is one pad byte.
    while piece := member.peek(at, step):
        if rest := piece.lstrip(b"\0"):
            return at + len(piece) - len(rest)
        at, step = at + len(piece), _PIECE
    return at
