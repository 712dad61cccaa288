"""What every read-only view of bytes has in common."""

import io


class SeekableView(io.RawIOBase):
    """A file of `size` bytes. A subclass reads from `position`, and moves it."""

    def __init__(self, size: int) -> None:
        self.size, self.position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position
