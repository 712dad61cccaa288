"""What a process remembers of long recordings, so that their segments need not each search them again."""

from typing import Generic, TypeVar

from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.forgetful import Forgetful
from tarred_datasets.storage.member import Member

_Value = TypeVar("_Value")

_MOST_BYTES = 32 << 20
_BYTES_PER_MEMBER = 1000


class Remembered(Generic[_Value]):
    """A value for each member, which threads share and so must not change. All are forgotten when it is full."""

    def __init__(self) -> None:
        self._values = Forgetful[object, _Value](_MOST_BYTES)

    def get(self, member: Member) -> _Value | None:
        return self._values.get(_identity(member))

    def put(self, member: Member, value: _Value, size: int) -> None:
        if (identity := _identity(member)) is not None:
            self._values.remember(identity, value, _BYTES_PER_MEMBER + size)


def _identity(member: Member) -> object:
    """Bytes in memory have none: others may have the same label and size."""
    return (member.file, member.start, member.size, member.crc) if isinstance(member.files, OpenFiles) else None
