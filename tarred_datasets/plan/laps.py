"""What tells one lap of a source from another, where its rows are formed anew in each."""

import base64
import re
import zlib
from typing import NamedTuple

import numpy as np

from tarred_datasets.plan.hashing import Ints

_REST = r"~([1-9][0-9]{0,11}):([\w=-]+)"
_KEY = re.compile(rf"(.*)@(-?[0-9]{{1,30}})?\.([0-9]{{1,12}})((?:{_REST})*)", re.DOTALL | re.ASCII)
_MOST_BYTES = 1 << 27  # A bit for each row of one shard.


class Rest(NamedTuple):
    """The rows of a shard that were unread when the run left this `length`. `packed` has a bit for each row."""

    length: int
    packed: str

    @classmethod
    def of(cls, length: int, unread: Ints) -> "Rest":
        """`unread` counts from the shard's end, so that -1 is its last row."""
        bits = np.zeros(-int(unread.min()), bool)
        bits[-1 - unread] = True
        return cls(length, base64.urlsafe_b64encode(zlib.compress(np.packbits(bits).tobytes())).decode())

    def unread(self) -> Ints:
        try:
            data = zlib.decompressobj().decompress(base64.urlsafe_b64decode(self.packed), _MOST_BYTES)
        except zlib.error as error:
            raise ValueError(f"its unread rows are damaged ({error})") from None
        return -1 - np.flatnonzero(np.unpackbits(np.frombuffer(data, np.uint8)))


class Lap(NamedTuple):
    """A lap under a seed, as one shard has it. Without a seed, every lap has the rows of the unshuffled dataset.

    `rests` has what each earlier length left of the shard in this lap. The shard's last rows then hold just that, and
    the rows before them count as read.
    """

    seed: int | None = None
    number: int = 0
    rests: tuple[Rest, ...] = ()

    @classmethod
    def of(cls, seed: int | None, number: int, rests: tuple[Rest, ...] = ()) -> "Lap":
        return cls(seed, 0 if seed is None else number, rests)

    def key(self, name: str) -> str:
        """The key of a row in this lap: "17@0.3" is row 17 under seed 0 in lap 3."""
        if self == UNSHUFFLED:
            return name
        rests = "".join(f"~{length}:{packed}" for length, packed in self.rests)
        return f"{name}@{'' if self.seed is None else self.seed}.{self.number}{rests}"


UNSHUFFLED = Lap()


def split_key(key: str) -> tuple[str, Lap]:
    """The name and the lap that `Lap.key` made a key from."""
    if (match := _KEY.fullmatch(key)) is None:
        return key, UNSHUFFLED
    rests = tuple(Rest(int(length), packed) for length, packed in re.findall(_REST, match[4]))
    return match[1], Lap.of(None if match[2] is None else int(match[2]), int(match[3]), rests)
