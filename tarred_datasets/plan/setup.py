"""All that a plan depends on, besides the data and the epoch."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tarred_datasets import arguments

SOURCE_ORDERS = ("", "fixed_order", "synced_randomized", "fully_randomized")
MOST_BINS = 10_000
MOST_STREAMS = 1 << 20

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
    source_batch_size: tuple[int, ...] = ()  # For NeMo's buckets on disk: each source of a mix is batched apart,
    source_order: str = ""  # and they are read whole, one after another, unless this is empty.
    bucketing: bool = False
    drop_last: bool = False
    equal_steps: bool = True
    costliest_first: bool = False

    def __post_init__(self) -> None:
        values = vars(self)  # The way past `frozen`.
        for name in ("replicate", "shuffle", "bucketing", "drop_last", "equal_steps", "costliest_first"):
            values[name] = bool(values[name])
        for name, least in (("streams", 1), ("seed", None), ("window", 0), ("batch_size", 1), ("batch_tokens", 1)):
            if values[name] is not None or not name.startswith("batch"):
                values[name] = arguments.whole(name, values[name], least)
        for name in ("batch_duration", "quadratic_duration"):
            values[name] = None if values[name] is None else arguments.positive(name, values[name])
        values["bucket_duration_bins"] = _bins(self.bucket_duration_bins)
        sizes = _items("bucket_batch_size", self.bucket_batch_size)
        values["batch_size"] = self.batch_size and min(self.batch_size, _LARGEST_BATCH)
        for name, own in (("bucket_batch_size", sizes), ("source_batch_size", self.source_batch_size)):
            values[name] = tuple(min(arguments.whole(f"each {name}", size, 1), _LARGEST_BATCH) for size in own)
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

    @property
    def length(self) -> str:
        """The cost that samples are sorted by, and that padding is measured in."""
        if self.batch_duration or self.bucket_duration_bins:
            return "duration"
        return "tokens" if self.batch_tokens else "length"

    @property
    def costs(self) -> set[str]:
        """The costs that the plan depends on."""
        used = {self.length} if self.bucketing or self.costliest_first or not self.by_count else set()
        if self.batch_tokens or any(len(bounds) > 1 for bounds in self.bucket_duration_bins):
            used.add("tokens")
        return used


def _items(name: str, value: Any) -> list[Any]:
    if value is not None and (isinstance(value, str) or not isinstance(value, Iterable)):
        raise ValueError(f"{name} must be a list, got {value!r}")
    return [] if value is None else list(value)


def _bins(given: Any) -> tuple[tuple[float, ...], ...]:
    name = "bucket_duration_bins"
    rows = ([item] if isinstance(item, numbers.Real) else _items(name, item) for item in _items(name, given))
    bins = tuple(tuple(arguments.positive(f"each of {name}", bound) for bound in row) for row in rows)
    if bins and (
        {len(row) for row in bins} not in ({1}, {2}) or list(bins) != sorted(set(bins)) or len(bins) > MOST_BINS
    ):
        raise ValueError(
            f"{name} must be up to {MOST_BINS} ascending durations or [duration, tokens] pairs, got {given!r}"
        )
    return bins
