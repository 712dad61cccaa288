"""What `load` and a transform are told of the sample that they make."""

import contextlib
import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from tarred_datasets.engine.rows import Rows
from tarred_datasets.plan.hashing import derive
from tarred_datasets.plan.laps import UNSHUFFLED, Lap
from tarred_datasets.storage.member import Member

_UNSEEDED = (
    "Samples are being read outside the main thread, where the global random generators are left unseeded, because "
    "the trainer shares them. A transform, augmentor, collate_fn or feature module that draws from them will not "
    "repeat its results. Use num_workers=1 or more, or draw from context.rng."
)


class Context:
    """One use of one sample: which it is, when it is, and randomness that depends on nothing else.

    `source` is the name of its dataset in a Mix, or None outside one, and `members` has all of its bytes by name.
    """

    __slots__ = ("_lap", "_notices", "_origin", "_rng", "_row", "_rows", "epoch", "members", "source", "step")

    def __init__(
        self,
        epoch: int,
        step: int,
        origin: tuple[int, ...],
        notices: dict[str, str],
        source: str | None,
        rows: Rows,
        row: int,
        members: Mapping[str, Member],
        lap: Lap = UNSHUFFLED,
    ) -> None:
        self.epoch = epoch
        self.step = step
        self.source = source
        self.members = members
        self._origin = origin
        self._notices = notices
        self._rows = rows
        self._row = row
        self._lap = lap
        self._rng: np.random.Generator | None = None

    @property
    def line(self) -> Mapping[str, Any]:
        """Every field of the sample's line, its `file_id`, and any tags that a config gives its source."""
        return self._rows.tagged_line(self._row)

    @property
    def key(self) -> str:
        """The sample's unique name, which `get` accepts."""
        return key_in(self.source, self._lap.key(self._rows.sample_key(self._row)))

    @property
    def rng(self) -> np.random.Generator:
        """A generator that follows from the seed, the epoch, the source, the sample and its occurrence."""
        if self._rng is None:
            self._rng = generator(self._origin)
        return self._rng

    def warn_once(self, topic: str, message: str) -> None:
        """Warn in the training process, unless this dataset has already warned on that topic."""
        self._notices.setdefault(topic, message)

    def seeded(self) -> contextlib.AbstractContextManager[None]:
        """Seed the global generators from `rng`, and restore them afterwards. Only a main thread does so."""
        return seeded_from(self.rng, self._notices)


def lap_of(context: Context) -> Lap:
    return context._lap


def origin_of(context: Context) -> tuple[int, ...]:
    return context._origin


def key_in(source: str | None, key: str) -> str:
    return key if source is None else f"{source}/{key}"


def generator(origin: tuple[int, ...]) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive(*origin)))


@contextlib.contextmanager
def seeded_from(rng: np.random.Generator, notices: dict[str, str]) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch (CPU), and restore them afterwards.

    All threads share them, so from a background thread this would replace and then rewind the trainer's own draws.
    There they are left alone, with a warning in `notices`.
    """
    seeds = _draw_seeds(rng)  # In any thread, so that `rng` goes on from the same place.
    if threading.current_thread() is not threading.main_thread():
        notices.setdefault("unseeded thread", _UNSEEDED)
        yield
        return
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.default_generator.get_state()
    random.seed(seeds[0])
    np.random.seed(divmod(seeds[1], 1 << 32))
    torch.default_generator.manual_seed(seeds[2])
    try:
        yield
    finally:
        random.setstate(python)
        _restore_numpy(numpy)
        torch.default_generator.set_state(cpu)


def skip_seeding(rng: np.random.Generator) -> None:
    """Leave `rng` where `seeded_from` would, for code that draws from nothing else and so can spare that cost."""
    _draw_seeds(rng)


def _draw_seeds(rng: np.random.Generator) -> list[int]:
    seeds: list[int] = rng.bit_generator.random_raw(3).tolist()
    return seeds


def _restore_numpy(state: Any) -> None:
    if isinstance(state, tuple):  # A Mersenne Twister's words are read one by one, three times faster from a list.
        state = (state[0], state[1].tolist(), *state[2:])
    np.random.set_state(state)
