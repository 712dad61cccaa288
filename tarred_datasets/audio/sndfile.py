"""Every format that libsndfile knows: Ogg, Opus, MP3, SPHERE, compressed WAV, and parts of FLAC."""

import contextlib
import io
from collections.abc import Iterator

import numpy as np
import soundfile

from tarred_datasets.errors import DecodeError, ShardError
from tarred_datasets.reader.arrays import Array
from tarred_datasets.shards.files import Member

_READ_WHOLE = 1 << 20
_BUFFER = 1 << 16
_PIECE = 1 << 22


class Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Told the truth, soundfile seeks after every read, and a lossy decoder then starts over. `seek` still works.
        return False

    def part(self, first: int, frames: int) -> Array:
        """Read up to `frames`, in pieces, because some headers only guess the length."""
        if first:
            self.seek(first)
        pieces = [self.read(min(frames, _PIECE), dtype="float32")]
        while len(pieces[-1]) == _PIECE and (left := frames - len(pieces) * _PIECE):
            pieces.append(self.read(min(left, _PIECE), dtype="float32"))
        samples: Array = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return samples


@contextlib.contextmanager
def opened(member: Member) -> Iterator[Sound]:
    """Open a member. Of a long one, only the parts that the decoder visits are read."""
    view = _View(member)
    try:
        with Sound(
            io.BytesIO(member.read()) if member.size <= _READ_WHOLE else io.BufferedReader(view, _BUFFER)
        ) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        if view.fault is None:
            shorten = b"embedded-shorten" in member.read(0, 1024)
            remedy = (
                "Convert it with sph2pipe, to undo its shorten coding" if shorten else "Replace or convert the clip"
            )
            raise DecodeError(f"{member} cannot be decoded: {error.error_string.rstrip('.')}. {remedy}.") from None
    if view.fault is not None:
        raise view.fault


class _View(io.RawIOBase):
    """A member as a file. An exception cannot pass through libsndfile, so it is kept for later."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._position = 0
        self.fault: ShardError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._member.size)[whence])
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        try:
            data = self._member.read(self._position, len(buffer))
        except ShardError as error:
            self.fault = error
            return 0
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
