"""What was left out of an epoch and why, and how long training waited for it."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from tarred_datasets import errors


class Skipped(NamedTuple):
    """A sample that failed under `on_error="skip"`. `error` is the name of the error's class."""

    file_id: str
    reason: str
    error: str
    source: int

    def as_error(self, why_now: str) -> errors.TarredError:
        kind: type[errors.TarredError] = getattr(errors, self.error)
        return kind(f"{self.reason} {why_now}")


@dataclass
class Report:
    """What happened while one batch was read. It travels with the batch, so only delivered batches count."""

    draws: int = 1
    skipped: list[Skipped] = field(default_factory=list)
    lost: list[int] = field(default_factory=list)  # The draws of `skipped`.
    substituted: int = 0
    notices: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stats:
    """`filtered` counts manifest lines by reason. The rest describes this rank's current or latest pass."""

    filtered: dict[str, int]
    skipped: list[Skipped]
    num_skipped: int
    substituted: int
    waited: float = field(default=0.0, compare=False)
    """The seconds spent inside a Loader's `next()`. No two passes agree in it, so comparisons leave it out."""


class Stopwatch:
    """Adds up the seconds from each `start` to the first `stop` after it."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._since: float | None = None

    def start(self) -> None:
        self._since = time.perf_counter()

    def stop(self) -> None:
        if self._since is not None:
            self.seconds += time.perf_counter() - self._since
            self._since = None


class PassLog:
    """What the batches of one pass of a Loader have reported."""

    def __init__(self) -> None:
        self.skipped: list[Skipped] = []
        self.lost: list[int] = []  # Of the latest batch alone.
        self.waiting = Stopwatch()
        self._substituted = 0

    def add(self, report: Report) -> None:
        self.skipped += report.skipped
        self.lost = report.lost
        self._substituted += report.substituted

    def stats(self, filtered: dict[str, int]) -> Stats:
        return Stats(filtered, list(self.skipped), len(self.skipped), self._substituted, self.waiting.seconds)
