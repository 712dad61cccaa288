"""Where the time of the main thread goes. A timer looks at its stack, so loading needs no timers of its own."""

import contextlib
import functools
import resource
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from types import FrameType


class Stage(StrEnum):
    WAITING = "waiting for storage"
    READING = "reading"
    DECODING = "decoding"
    MIXING = "mixing channels"
    RESAMPLING = "resampling"
    AUGMENTING = "augmenting"
    TOKENIZING = "tokenizing"
    USER = "your code"
    BATCHING = "batching"
    FEATURES = "features"
    OTHER = "other"


_TICK = 0.001  # Seconds.
_PACKAGE = "tarred_datasets."
_OUTERMOST = f"{_PACKAGE}engine.loader.feed"  # What lies beyond it on the stack is no part of loading.
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

# The stage of each function of ours, by the first entry that its dotted name starts with.
_STAGES = {
    "audio.augment.": Stage.AUGMENTING,
    "audio.clips.choose_channels": Stage.MIXING,
    "audio.clips.resample": Stage.RESAMPLING,
    "audio.decode": Stage.DECODING,
    "audio.features.": Stage.FEATURES,
    "audio.kernel.": Stage.DECODING,
    "datasets.speech.base._augmented": Stage.AUGMENTING,
    "engine.collation.batching._apply": Stage.FEATURES,
    "engine.collation.": Stage.BATCHING,
    "formats.pickles.": Stage.DECODING,
    "storage.": Stage.READING,
    "text.characters.encode_plain": Stage.TOKENIZING,
    "text.line_tokenizer.": Stage.TOKENIZING,
    "text.transcripts.tokens": Stage.TOKENIZING,
}
# These keep what they call: the decoding and resampling of a noise clip is part of augmenting.
_INCLUSIVE = (Stage.AUGMENTING, Stage.FEATURES, Stage.TOKENIZING)
# What calls a user's transform, collate_fn, featurizer or dataset.
_CALLS_USERS = ("engine.reading.reader.", "engine.collation.batching.", "datasets.speech.base._process")
_LIBRARIES = {"numpy", "pyarrow", "tarred_datasets", *sys.stdlib_module_names}
# Start-up, which would swamp a short measurement and is nothing to a long run.
_LEFT_OUT = ("importlib.", *(_PACKAGE + own for own in ("plan.planner.", "plan.schedule.", "engine.reading.prefetch.")))


class Profile:
    """`seconds` has the time of each stage, and `asleep` the part of it in which the thread waited for something."""

    def __init__(self) -> None:
        self.seconds: dict[Stage, float] = defaultdict(float)
        self.asleep: dict[Stage, float] = defaultdict(float)
        self._ticks, self._awake, self._sleeps = _clocks()
        self._busy = False

    def __add__(self, other: "Profile") -> "Profile":
        both = Profile()
        for stage in Stage:
            both.seconds[stage] = self.seconds[stage] + other.seconds[stage]
            both.asleep[stage] = self.asleep[stage] + other.asleep[stage]
        return both

    def look(self, _: int, frame: FrameType | None) -> None:
        """A signal is handled only once a call into C has returned, so one look stands for all ticks since the last."""
        if self._busy:
            return
        self._busy = True
        ticks, awake, sleeps = _clocks()
        if stage := _stage_of(frame):
            elapsed = (ticks - self._ticks) * _TICK
            self.seconds[stage] += elapsed
            if sleeps > self._sleeps:  # Or else any time off the CPU went to other programs.
                self.asleep[stage] += max(elapsed - (awake - self._awake), 0)
        self._ticks, self._awake, self._sleeps = ticks, awake, sleeps
        self._busy = False

    def shares(self, read_by_kernel: float) -> dict[Stage, float]:
        """The part of the time that each stage took, largest first.

        The kernel reads and decodes in one call. `read_by_kernel` is the seconds that a plain read of its clips takes.
        """
        seconds = defaultdict(float, self.seconds)

        def move(amount: float, source: Stage, target: Stage) -> None:
            amount = min(amount, seconds[source])
            seconds[source] -= amount
            seconds[target] += amount

        move(self.asleep[Stage.READING], Stage.READING, Stage.WAITING)
        if read_by_kernel:
            move(self.asleep[Stage.DECODING], Stage.DECODING, Stage.WAITING)
            move(read_by_kernel, Stage.DECODING, Stage.READING)
        total = sum(seconds.values())
        return {stage: own / total for stage, own in sorted(seconds.items(), key=lambda item: -item[1]) if own > 0}


@contextlib.contextmanager
def profiling() -> Iterator[Profile]:
    """Only the main thread can be profiled. Any alarm that was set is put off until the end."""
    profile = Profile()
    handler = signal.signal(signal.SIGALRM, profile.look)
    signal.siginterrupt(signal.SIGALRM, False)  # Not every C library tries an interrupted read again.
    alarm = signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
    try:
        yield profile
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # This discards a last tick, which by default would kill us.
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, *alarm)


def _clocks() -> tuple[int, float, int]:
    """The tick; the seconds that this thread has run or queued for a core; and how often it has gone to sleep."""
    awake = time.thread_time()
    with contextlib.suppress(OSError), open("/proc/thread-self/schedstat", "rb", buffering=0) as counts:
        awake += int(counts.read().split()[1]) / 1e9
    return int(time.perf_counter() / _TICK), awake, resource.getrusage(_THIS_THREAD).ru_nvcsw


def _stage_of(frame: FrameType | None) -> Stage | None:
    calls = []
    while frame is not None and frame.f_globals.get("__name__") != _OUTERMOST:
        calls.append(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}")
        frame = frame.f_back
    return _stage_of_calls(tuple(reversed(calls)))


@functools.lru_cache(maxsize=4096)
def _stage_of_calls(calls: tuple[str, ...]) -> Stage | None:
    """The innermost stage among dotted names of functions, each called by the one before. None is not counted."""
    if any(call.startswith(_LEFT_OUT) for call in calls):
        return None
    stage, caller = Stage.OTHER, ""
    for call in calls:
        ours = call.removeprefix(_PACKAGE) if call.startswith(_PACKAGE) else ""
        if caller.startswith(_CALLS_USERS) and call.partition(".")[0] not in _LIBRARIES:
            stage = Stage.USER
        elif ours.endswith(".collate"):
            stage = Stage.BATCHING
        else:
            stage = next((own for start, own in _STAGES.items() if ours.startswith(start)), stage)
        if stage in _INCLUSIVE:
            break
        caller = ours
    return stage
