"""A member as a seekable file, so that a decoder reads only the parts that it visits."""

import io

from tarred_datasets.errors import ShardError
from tarred_datasets.shards.files import Member


class MemberView(io.RawIOBase):
    """An exception cannot pass through a C decoder, so a failed read is raised when the `with` block ends."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._position = 0
        self._fault: ShardError | None = None

    def __exit__(self, *_: object) -> None:
        if self._fault is not None:
            raise self._fault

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
            self._fault = error
            return 0
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
