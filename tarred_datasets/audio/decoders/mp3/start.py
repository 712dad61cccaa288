"""Telling MPEG audio from other files, and finding its first frame. It has no signature but the frames themselves."""

import re
from typing import NamedTuple

import soundfile

from tarred_datasets.audio.decoders.mp3 import frames
from tarred_datasets.audio.decoders.mp3.frames import CRC, HEADER, LARGEST_FRAME, Format
from tarred_datasets.audio.decoders.pcm.headers import RIFF, chunks
from tarred_datasets.audio.decoders.tags import Read, Window, after_tags
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member, MemberView

# These spare the usual formats a search for frames. Rare ones are told by asking libsndfile.
OTHER_FORMATS = (b"FORM", b"NIST_1A", b".snd", b"caff", b"fLaC", b"OggS", b"RIFX", b"RF64", b"riff")

_SYNC = re.compile(rb"\xff(?=[\xe2-\xe7\xf2-\xf7\xfa-\xff][\x00-\xef])")
_MOST_JUNK = 1 << 16
_MOST_FREE_GUESSES = 16
_CONVINCING = 4  # Frames in a row.
_MPEG_IN_WAV = (b"\x50\0", b"\x55\0")
_UNKNOWN_SIZE = 0x7FFF_0000  # A writer that cannot seek back leaves a size from here up, or 0.
_UNRECOGNISED = 1  # libsndfile's error number.


class Start(NamedTuple):
    """The first frame is `at` this byte. If a wrapper states more than the file holds, it `is_cut`."""

    format: Format
    at: int
    is_cut: bool = False


def find(member: Member, window: Window) -> Start | None:
    """None if this is another format. The window is narrowed to the audio."""
    at = after_tags(member.peek, 0)
    magic = member.peek(at, 12)
    if magic.startswith(OTHER_FORMATS):
        return None
    if not magic.startswith(b"RIFF"):
        return _first_frame(member, window, at, may_be_other=True)
    if magic[8:] not in (b"WAVE", b"RMP3") or not (chunk := _data_chunk(member, at)):
        return None
    at, size = chunk
    is_sized = 0 < size < _UNKNOWN_SIZE
    window.stop = min(at + size, member.size) if is_sized else member.size
    start = _first_frame(member, window, after_tags(window.read, at), may_be_other=False)
    if start is None:
        raise _lost(member, at)
    return start._replace(is_cut=is_sized and at + size > member.size)


def search(read: Read, at: int) -> tuple[int, Format] | None:
    """The first place, soon after `at`, where several frames follow each other."""
    data = read(at, _MOST_JUNK + _CONVINCING * LARGEST_FRAME)
    guesses = 0
    for sync in _SYNC.finditer(data, 0, _MOST_JUNK):
        if data[sync.start() + 2] >> 4 == 0 and (guesses := guesses + 1) > _MOST_FREE_GUESSES:
            continue
        if format := _chained(data, sync.start(), _CONVINCING):
            return at + sync.start(), format
    return None


def _first_frame(member: Member, window: Window, at: int, may_be_other: bool) -> Start | None:
    if format := _chained(window.read(at, _CONVINCING * LARGEST_FRAME), 0, 2):
        return Start(format, at)
    own = frames.format_of(window.read(at, HEADER))
    found = search(window.read, at)
    if not own and not found:
        return None
    would_reach_mpg123 = own and member.peek(0, 1) != b"\0"
    if may_be_other and not would_reach_mpg123 and _libsndfile_knows(member):
        return None
    if found is None or found[1] == own:  # A single frame, or one with damage after it.
        return own and Start(own, at)
    first, format = found
    if not _is_harmless(window.read(at, first - at), window.read(first, HEADER + CRC + 2), format):
        raise _lost(member, at)
    return Start(format, first)


def _is_harmless(junk: bytes, first_frame: bytes, format: Format) -> bool:
    """Whether the bytes before the first frame cannot have been whole frames, until they were damaged."""
    if junk[HEADER + format.side_size :][:4] in frames.XING_NAMES:
        return False
    side = first_frame[HEADER if first_frame[1] & 1 else HEADER + CRC :]
    starts_afresh = format.layer == 3 and not side[0] and not (format.is_mpeg1 and side[1] >> 7)
    return starts_afresh or len(junk) < format.largest_frame


def _chained(data: bytes, at: int, count: int) -> Format | None:
    """The format, if `count` frames of it follow each other from `at`."""
    format = frames.format_of(data[at : at + HEADER])
    if format is None:
        return None
    if data[at + 2] >> 4:
        return format if _follow(data, at, count, format) else None
    # A header of the free format tells no size, so the distance to a later one must.
    padding = (data[at + 2] >> 1 & 1) * (4 if format.layer == 1 else 1)
    least = HEADER + CRC + format.side_size + 1
    for sync in _SYNC.finditer(data, at + padding + least, at + LARGEST_FRAME + 3):
        free = format._replace(free_size=sync.start() - at - padding)
        if data[sync.start() + 2] >> 4 == 0 and _follow(data, at, max(count, 3), free):
            return free
    return None


def _follow(data: bytes, at: int, count: int, format: Format) -> bool:
    size_of = frames.sizes(format)
    for _ in range(count):
        if not (size := size_of[data[at : at + HEADER]]):
            return False
        at += size
    return True


def _data_chunk(member: Member, riff: int) -> tuple[int, int] | None:
    """The start and stated size of the audio in a RIFF file, if it is MPEG."""
    is_mpeg = member.peek(riff + 8, 4) == b"RMP3"
    for name, at, size, content in chunks(member, b"", riff + 12, RIFF):
        if name == b"fmt ":
            is_mpeg = content.startswith(_MPEG_IN_WAV)
        elif name == b"data":
            return (at, size) if is_mpeg else None
    if is_mpeg:
        raise _lost(member, riff)
    return None


def _libsndfile_knows(member: Member) -> bool:
    try:
        with MemberView(member) as view:
            soundfile.SoundFile(view).close()
    except soundfile.LibsndfileError as error:
        return bool(error.code != _UNRECOGNISED)
    return True


def _lost(member: Member, at: int) -> DecodeError:
    return DecodeError(f"{member} has damage in place of MPEG frames at byte {at}. Replace or convert the clip.")
