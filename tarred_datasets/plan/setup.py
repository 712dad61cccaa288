"""All that a plan depends on, besides the data and the epoch."""

import json
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tarred_datasets import arguments
from tarred_datasets.arithmetic import ceil_div

SOURCE_ORDERS = ("", "fixed_order", "synced_randomized", "fully_randomized")
MOST_BINS = 10_000  # A round number within int16, which holds each row's bin.
MOST_STREAMS = 1 << 20  # Beyond any cluster. Planning loops over the streams, so an absurd count must be refused.

_LARGEST_BATCH = 1 << 30  # More rows than any batch can have, and few enough for int32.


@dataclass(frozen=True)
class Setup:
    """A *stream* is one rank's sequence of batches. Under `replicate` each rank plans a single stream of its own.

    Values are checked and brought to one form, so that set-ups from arguments and from stored states compare equal.
    """

    streams: int = 1
    replicate: bool = False
    seed: int = 0
    shuffle: bool = False
    window: int = 0
    batch_size: int | None = None
    batch_duration: float | None = None
    batch_tokens: int | None = None
    quadratic_duration: float | None = None
    bucket_duration_bins: tuple[tuple[float, ...], ...] = ()
    bucket_batch_size: tuple[int, ...] = ()
    source_batch_size: tuple[int, ...] = ()  # For NeMo's buckets on disk: each source of a mix is batched apart.
    source_order: str = ""  # Unless this is empty, those sources are read whole, one after another.
    bucketing: bool = False
    drop_last: bool = False
    equal_steps: bool = True
    costliest_first: bool = False

    def __post_init__(self) -> None:
        self._normalize()
        self._check_combination()

    def _normalize(self) -> None:
        values = vars(self)  # The way past `frozen`.
        for name in ("replicate", "shuffle", "bucketing", "drop_last", "equal_steps", "costliest_first"):
            values[name] = bool(values[name])
        values["streams"] = arguments.whole("streams", self.streams, 1)
        values["seed"] = arguments.whole("seed", self.seed, None)
        values["window"] = arguments.whole("window", self.window, 0)
        if self.batch_size is not None:
            values["batch_size"] = _batch_size("batch_size", self.batch_size)
        if self.batch_tokens is not None:
            values["batch_tokens"] = arguments.whole("batch_tokens", self.batch_tokens, 1)
        for name in ("batch_duration", "quadratic_duration"):
            if values[name] is not None:
                values[name] = arguments.positive(name, values[name])
        values["bucket_duration_bins"] = _bins(self.bucket_duration_bins)
        values["bucket_batch_size"] = _items("bucket_batch_size", self.bucket_batch_size)
        for name in ("bucket_batch_size", "source_batch_size"):
            values[name] = tuple(_batch_size(f"each {name}", size) for size in values[name])

    def _check_combination(self) -> None:
        sizes = self.bucket_batch_size
        arguments.one_of("source_order", self.source_order, SOURCE_ORDERS if self.source_batch_size else [""])
        if self.source_batch_size and self.bucket_duration_bins:
            raise ValueError("bucket_duration_bins cannot be combined with buckets on disk")
        if self.streams > MOST_STREAMS:
            raise ValueError(f"world_size and order_ranks must be at most {MOST_STREAMS}, got {self.streams}")
        if sizes and len(sizes) != len(self.bucket_duration_bins):
            raise ValueError(
                f"bucket_batch_size must have one size for each of the {len(self.bucket_duration_bins)} "
                f"bucket_duration_bins, got {len(sizes)}"
            )
        if self.quadratic_duration and not self.batch_duration:
            raise ValueError("quadratic_duration changes how batch_duration counts, so it needs batch_duration")
        if not (self.batch_size or self.batch_duration or self.batch_tokens or sizes):
            raise ValueError("Give at least one of batch_size, batch_duration, batch_tokens and bucket_batch_size")

    @property
    def by_count(self) -> bool:
        """Whether `batch_size` alone decides what fits in a batch."""
        return not (self.batch_duration or self.batch_tokens or self.bucket_duration_bins or self.source_batch_size)

    def steps_for(self, draws: int, size: int) -> int:
        """The steps in which all streams together take so many draws, in batches of `size`."""
        per_step = size * self.streams
        return draws // per_step if self.drop_last else ceil_div(draws, per_step)

    @property
    def order_seed(self) -> int | None:
        """What shards are shuffled by, or None if they are not."""
        return self.seed if self.shuffle else None

    @property
    def length(self) -> str:
        """The cost that samples are sorted by, and that padding is measured in."""
        if self.batch_duration or self.bucket_duration_bins:
            return "duration"
        return "tokens" if self.batch_tokens else "length"

    @property
    def costs(self) -> set[str]:
        """The costs that the plan depends on."""
        used = set()
        if self.bucketing or self.costliest_first or not self.by_count:
            used.add(self.length)
        if self.batch_tokens or any(len(bounds) > 1 for bounds in self.bucket_duration_bins):
            used.add("tokens")
        return used


def setup_changes(setup: Setup, before: Setup | None = None) -> dict[str, Any]:
    """As JSON, the settings that differ from those of `before`, or else from the defaults."""
    known = _settings(before)
    changes = {name: value for name, value in asdict(setup).items() if value != known[name]}
    return dict(json.loads(json.dumps(changes)))


def setup_from(changes: Mapping[str, Any], before: Setup | None = None) -> Setup:
    return Setup(**{**_settings(before), **changes})


def _settings(setup: Setup | None) -> dict[str, Any]:
    return asdict(setup) if setup else asdict(Setup(batch_size=1)) | {"batch_size": None}


def _batch_size(name: str, value: Any) -> int:
    return min(arguments.whole(name, value, 1), _LARGEST_BATCH)


def _items(name: str, value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list, got {value!r}")
    return list(value)


def _bins(given: Any) -> tuple[tuple[float, ...], ...]:
    """Each bin as a tuple of its upper bounds: [3, 9] becomes ((3.0,), (9.0,))."""
    name = "bucket_duration_bins"
    bins = []
    for item in _items(name, given):
        bounds = [item] if isinstance(item, numbers.Real) else _items(name, item)
        bins.append(tuple(arguments.positive(f"each of {name}", bound) for bound in bounds))
    all_durations = all(len(bounds) == 1 for bounds in bins)
    all_pairs = all(len(bounds) == 2 for bounds in bins)
    ascending = bins == sorted(set(bins))
    if not (all_durations or all_pairs) or not ascending or len(bins) > MOST_BINS:
        raise ValueError(
            f"{name} must be up to {MOST_BINS} ascending durations or [duration, tokens] pairs, got {given!r}"
        )
    return tuple(bins)
