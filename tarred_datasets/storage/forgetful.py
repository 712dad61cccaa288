"""A memo whose size is bounded."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Forgetful(dict[_Key, _Value]):
    """It forgets everything when it is full, so that a look-up costs no more than a dict's."""

    def __init__(self, most_bytes: int) -> None:
        super().__init__()
        self._most_bytes = most_bytes
        self._bytes = 0

    def remember(self, key: _Key, value: _Value, size: int) -> None:
        """`size` is about the bytes that the key and the value take."""
        if self._bytes > self._most_bytes:
            self.clear()
            self._bytes = 0
        self._bytes += size
        self[key] = value
