"""A Loader's batches without end, and what each was made of, for measuring it from outside."""

import contextlib
import copy
from collections.abc import Generator
from typing import NamedTuple

from tarred_datasets.engine.loader.loader import Loader
from tarred_datasets.plan.hashing import Ints


class Delivery(NamedTuple):
    """A batch that has arrived. It is number `taken` of its pass, counted from 1, and `left` more follow it there."""

    draws: Ints
    skipped: int
    taken: int
    left: int


class Feed:
    """It works on a copy of an unused Loader, whose workers are kept from one epoch to the next."""

    def __init__(self, loader: Loader) -> None:
        self._loader = copy.copy(loader)
        self._loader._producer.persistent = True
        self.sources = loader._sources
        self.setup = loader._setup
        self.prefetch = loader._producer.prefetch
        self.steps = len(loader)
        self.skipped: dict[tuple[int, str], str] = {}  # The first reason for each source and file.

    @property
    def ran_out(self) -> bool:
        """Whether a whole epoch has been delivered, so that what follows has been read before."""
        return self._loader.epoch > 0

    def skip_delivered(self) -> None:
        """Have the next `deliveries` go on where the last stopped, and not start that epoch again."""
        self._loader.load_state_dict(self._loader.state_dict())

    def deliveries(self, workers: int) -> Generator[Delivery, None, None]:
        loader = self._loader
        loader.num_workers = workers
        try:
            while True:
                schedule, skipped_before = loader._schedule(), 0
                steps = len(schedule)
                with contextlib.closing(loader._batches()) as batches:
                    for taken, _ in enumerate(batches, 1):
                        skipped = len(loader._log.skipped)
                        for own in loader._log.skipped[skipped_before:]:
                            self.skipped.setdefault((own.source, own.file_id), own.reason)
                        yield Delivery(schedule[taken - 1][1], skipped - skipped_before, taken, steps - taken)
                        skipped_before = skipped
        finally:
            loader._producer.close()
