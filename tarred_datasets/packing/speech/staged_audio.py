"""Audio that comes in memory, kept in one file until the shards are written."""

import contextlib
import io
import zlib

from tarred_datasets.errors import ShardError
from tarred_datasets.packing.speech.clips import ClipBytes
from tarred_datasets.packing.staging import stage, staging
from tarred_datasets.storage.files import File, describe
from tarred_datasets.storage.writing import Folder


class NoRoom(ShardError):
    """Audio cannot be staged. That is no fault of its line, so `skip_bad` must not leave the line out."""


class StagedAudio:
    """Audio that is not a file yet, so that memory stays bounded. Room is taken from first use until `stack` ends."""

    def __init__(self, folder: Folder, dry_run: bool, share: tuple[int, int], stack: contextlib.ExitStack) -> None:
        self.file: File | None = None  # Without its size and time, since it grows.
        self._room, self._stack = staging(folder, dry_run, share), stack

    def add(self, name: str, audio: bytes) -> ClipBytes:
        try:
            return self._add(name, audio)
        except ShardError as error:
            raise NoRoom(str(error)) from None

    def _add(self, name: str, audio: bytes) -> ClipBytes:
        if self.file is None:
            self.file = File(self._stack.enter_context(self._room), 0, 0)
            self._writer = self._stack.enter_context(io.FileIO(self.file.location, "w"))
        size_and_checksum = len(audio) << 32 | zlib.crc32(audio)
        source = ClipBytes(self.file, name, self._writer.tell(), len(audio), size_and_checksum)
        stage(self._writer, audio)
        return source

    def readable(self, source: ClipBytes) -> ClipBytes:
        """The source, in the file as it is now if it was staged."""
        return source._replace(file=describe(source.file.location)) if source.staged else source
