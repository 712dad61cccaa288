"""A member as libsndfile reads it."""

import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

from tarred_datasets.audio.decoders.base import Recording
from tarred_datasets.engine.deferred import Array
from tarred_datasets.errors import DecodeError
from tarred_datasets.storage.member import Member, MemberView
from tarred_datasets.storage.seekable import SeekableView

_READ_WHOLE = 1 << 20
_BUFFER = 1 << 14
_PIECE = 1 << 22
_UNMEASURED = 1 << 62  # A stream that libsndfile cannot measure claims the largest count there is.
_UNCOMPRESSED = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_DEEP = ("PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ALAC_20", "ALAC_24", "ALAC_32", "DWVW_24")
_NO_SEEKING = "DWVW"  # libsndfile says that it can seek in this codec, and then fails.


class Splice(NamedTuple):
    """A file made of `header`, then `size` bytes of a member from `start`, then so many `zeros`."""

    header: bytes
    start: int
    size: int
    zeros: int


class _Bytes(io.BytesIO):
    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        # A damaged header sends libsndfile anywhere, and an exception in its callback would be printed.
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return super().seek(0, io.SEEK_END)


class _Spliced(SeekableView):
    def __init__(self, source: MemberView, splice: Splice) -> None:
        super().__init__(len(splice.header) + splice.size + splice.zeros)
        self._source = source
        self._splice = splice

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        header, start, size, _ = self._splice
        at = self.position - len(header)
        if 0 <= at < size:
            self._source.seek(start + at)
            count = self._source.readinto(buffer[: size - at])
        else:
            wanted = min(len(buffer), max(self.size - self.position, 0))
            data = header[self.position : self.position + wanted] if at < 0 else bytes(wanted)
            count = len(data)
            buffer[:count] = data
        self.position += count
        return count


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Told the truth, soundfile seeks after every read, and a lossy decoder then starts over. `seek` still works.
        return False


class LibraryRecording(Recording):
    """Of a long member, only the parts that libsndfile visits are read. With a `splice`, it is shown that instead.

    Its errors name no codec, so ours add the `codec` that the header states.
    """

    def __init__(self, member: Member, splice: Splice | None = None, codec: str = "") -> None:
        self._member, self._codec = member, codec
        self._view = MemberView(member)
        with self._explained():
            self._sound = _Sound(self._file(splice))
        self.rate, self.channels = self._sound.samplerate, self._sound.channels
        guessed = self._sound.format == "MP3" or self._sound.frames >= _UNMEASURED
        self.frames = None if guessed else self._sound.frames

    @property
    def decoder(self) -> str:
        return f"{self._sound.format} by libsndfile"

    @property
    def is_compressed(self) -> bool:
        return not self._sound.subtype.startswith(_UNCOMPRESSED)

    @property
    def is_deep(self) -> bool:
        """Whether its samples are stored in more than 16 bits."""
        return bool(self._sound.subtype.endswith(_DEEP))

    def read(self, first: int, count: int) -> Array:
        """In pieces, so that a false claim of a length takes no memory."""
        with self._explained():
            if first:
                self._go_to(first)
            pieces = [self._sound.read(min(count, _PIECE), dtype="float32")]
            while len(pieces[-1]) == _PIECE and (left := count - len(pieces) * _PIECE):
                pieces.append(self._sound.read(min(left, _PIECE), dtype="float32"))
        samples: Array = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return samples

    def close(self) -> None:
        self._sound.close()

    def _file(self, splice: Splice | None) -> BinaryIO:
        if self._member.size > _READ_WHOLE:
            return io.BufferedReader(_Spliced(self._view, splice) if splice else self._view, _BUFFER)
        data = self._member.read()
        if splice:
            data = b"".join([splice.header, memoryview(data)[splice.start :][: splice.size], bytes(splice.zeros)])
        return _Bytes(data)

    def _go_to(self, first: int) -> None:
        """In codecs such as GSM each sample depends on all before it, so those are decoded and dropped."""
        sound = self._sound
        if soundfile.SoundFile.seekable(sound) and not sound.subtype.startswith(_NO_SEEKING):
            sound.seek(first)
            return
        while first and (passed := len(sound.read(min(first, _BUFFER), dtype="float32"))):
            first -= passed

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with self._view:
                yield
        except soundfile.LibsndfileError as error:
            reason, remedy = error.error_string.rstrip("."), "Replace or convert the clip"
            if self._codec:
                reason += f" (its codec is {self._codec})"
            if b"embedded-shorten" in self._member.read(0, 1024):
                remedy = "Convert it with sph2pipe, to undo its shorten coding"
            raise DecodeError(f"{self._member} cannot be decoded: {reason}. {remedy}.") from None
