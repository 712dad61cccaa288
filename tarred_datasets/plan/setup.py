"""All that a plan depends on, besides the data and the epoch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """A *stream* is one rank's sequence of batches. Under `replicate` each rank plans a single stream of its own."""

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
    bucketing: bool = False
    drop_last: bool = False
    equal_steps: bool = True
    costliest_first: bool = False

    @property
    def by_count(self) -> bool:
        """Whether `batch_size` alone decides what fits in a batch."""
        return self.batch_duration is None and self.batch_tokens is None and not self.bucket_duration_bins
