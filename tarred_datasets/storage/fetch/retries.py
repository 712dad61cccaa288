"""What every remote client shares: its facts about an object, and retries from the byte that failed."""

import contextlib
import logging
import random
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import urllib3

from tarred_datasets import arguments
from tarred_datasets.errors import ShardChanged, ShardError, Unreachable
from tarred_datasets.storage.urls import shown

T = TypeVar("T")

LEAST_PROGRESS = 64 << 10
"""A connection that brings fewer bytes within the time-out is as good as silent."""

_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0
_LONGEST_ASKED_WAIT = 900.0
_QUOTA_RESET = re.compile(r"\br=0\s*;\s*t=(\d+)")

_log = logging.getLogger(__name__)


class Transient(Exception):
    """A failure that another try may get past. `wait` is the seconds that the server asks for."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class TooSlow(Transient):
    """A try that timed out. The few bytes that it may have brought do not count as progress."""


def is_transient(status: int) -> bool:
    """Whether an HTTP status says that another try may succeed."""
    return status >= 500 or status in (408, 425, 429)


def wait_asked(status: int, headers: Mapping[str, str]) -> float:
    """The seconds in `Retry-After`, or in the `RateLimit` that the Hugging Face Hub sends in its place."""
    if not is_transient(status):
        return 0
    with contextlib.suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return min(urllib3.Retry().parse_retry_after(headers.get("Retry-After", "")), _LONGEST_ASKED_WAIT)
    reset = _QUOTA_RESET.search(headers.get("RateLimit", ""))
    return min(float(reset[1]), _LONGEST_ASKED_WAIT) if reset else 0


class Cancelled(BaseException):
    """Ends a background fetch that is no longer wanted."""


class _Background(threading.local):
    def __init__(self) -> None:
        self.cancel = threading.Event()  # A background thread puts its owner's here.


background = _Background()


def pause(seconds: float = 0) -> None:
    if background.cancel.wait(seconds):
        raise Cancelled


class Facts(NamedTuple):
    """`size` is -1 and `version` empty if the server does not say. `head` is the first bytes, if they came along."""

    size: int
    version: str
    ranges: bool = True
    head: bytes = b""


class Client(ABC):
    """Takes `timeout` and `retries` from the storage options, and leaves the rest to its protocol."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = dict(options)
        self.timeout = arguments.positive("storage_options' timeout", self.options.pop("timeout", 60))
        self.retries = arguments.whole("storage_options' retries", self.options.pop("retries", 7))

    @abstractmethod
    def _describe(self, url: str) -> Facts: ...

    @abstractmethod
    def _pieces(self, url: str, facts: Facts | None, start: int, stop: int) -> Iterator[bytes]: ...

    def describe(self, url: str) -> Facts:
        return self.insist(url, lambda: self._describe(url))

    def insist(self, url: str, action: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return action()
            except Transient as error:
                failures += 1
                self._back_off(url, "", failures, error)

    def stream(self, url: str, facts: Facts | None, start: int = 0, stop: int = -1) -> Generator[bytes, None, None]:
        """The bytes from `start` up to `stop`, or to the end for -1, of the object that `facts` describes."""
        failures = 0
        while start != stop:
            began = start
            try:
                for piece in self._pieces(url, facts, start, stop):
                    start = start + len(piece)
                    yield piece
                    pause()
                return
            except Transient as error:
                progressed = start - began >= (LEAST_PROGRESS if isinstance(error, TooSlow) else 1)
                failures = 1 if progressed else failures + 1
                self._back_off(url, f" at byte {start}", failures, error)

    def _back_off(self, url: str, place: str, failures: int, error: Transient) -> None:
        if failures > self.retries:
            raise Unreachable(
                f"{shown(url)} cannot be reached{place} after {failures} tries: {shown(error)}. Check the server, or "
                "raise retries or timeout in storage_options."
            ) from None
        if error.wait > _LONGEST_WAIT:
            _log.warning("%s: %s, and asks for a wait of %.0f s. Waiting.", shown(url), shown(error), error.wait)
        wait = min(_FIRST_WAIT * 2 ** min(failures - 1, 16), _LONGEST_WAIT)
        # The system's generator, since the global one belongs to the training run.
        pause(error.wait + wait * random.SystemRandom().uniform(0.5, 1))


class Refused(Unreachable):
    """The server's answer is final: the object is absent, or forbidden."""


class Absent(Refused):
    pass


def absent(url: str) -> Absent:
    return Absent(f"{shown(url)} does not exist (404). Check the URL; both ends of a range count.")


def forbidden(url: str, why: object) -> Refused:
    return Refused(f"{shown(url)} is refused ({shown(why)}). Check the credentials, and that no signature has expired.")


def changed(location: str) -> ShardError:
    return ShardChanged(f"{shown(location)} has changed since the dataset was built. Build the dataset again.")
