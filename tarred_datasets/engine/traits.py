"""What the engine has to know of a built-in kind of dataset, beyond its rows, `load` and `collate`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tarred_datasets.plan.laps import Lap
from tarred_datasets.storage.files import OpenFiles


class Together(NamedTuple):
    """The rows that a batch has of one source, with the lap of each. `warn` takes a topic and a message.

    `origin(i)` is all that the randomness of `rows[i]` follows from, as in its `Context`.
    """

    rows: list[int]
    laps: list[Lap]
    files: OpenFiles
    source: str | None
    warn: Callable[[str, str], object]
    origin: Callable[[int], tuple[int, ...]]


@dataclass(frozen=True)
class Traits:
    batch_format: str | None = None
    """Datasets can share a batch, in a Mix, only if they agree in this. By default it is the name of `collate`."""

    vocabulary: Callable[[], Hashable] | None = None
    """Gives something that tells what the token IDs mean, or None if that is not known."""

    identity: tuple[object, ...] = ()
    """JSON that tells these samples from others with the same rows. Stored states depend on it."""

    columns: tuple[str, ...] = ()
    """The columns that are known to make the samples. A state covers them beside the dataset's `state_columns`."""

    reads_any_column: bool = True
    """Whether users' code is given the whole line, so that a state covers all of it unless told which part."""

    collation_settings: tuple[object, ...] = ()
    """What the dataset's other collations depend on. A Mix can use one of those only where its datasets agree."""

    sample_rate: int | None = None
    """What `features` must be built for."""

    load_together: Callable[[Any, Together], Sequence[Any] | None] | None = None
    """What `load` would give for some rows, from the dataset and a `Together`.

    It takes each step for all rows before the next, which is much quicker. None sends the rows through `load`.
    """

    refit_length: int | None = None
    """The length of the rows, if each lap forms them anew. A state can then be taken over to another length."""

    has_documents: bool = False
    """Whether a plan can tell the documents of a step."""

    whole_batches: bool = False
    """Whether each sample is a batch already, so that a Loader needs no cap."""

    least_window: int = 0
    """The fewest rows that bucketing should sort together."""

    padded_costs: tuple[str, ...] = ()
    """The costs that give the lengths of each padded field, if there are several."""

    endless: bool = False
    """Whether direct iteration goes on for ever."""

    split_among_workers: bool = True
    """Whether the workers of a plain DataLoader share an endless pass, or each has all of it."""
