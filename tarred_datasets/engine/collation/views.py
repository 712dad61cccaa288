"""Several views of one sample, which a transform returns as a list and a batch holds in consecutive rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from tarred_datasets import arguments


def flatten_views(samples: Sequence[Any]) -> Sequence[Any]:
    counts = {len(s) if isinstance(s, list) and s and isinstance(s[0], tuple | list | Mapping) else 0 for s in samples}
    if len(counts) > 1:
        raise ValueError(f"A transform must return the same number of views for every sample, got {sorted(counts)}")
    return samples if counts == {0} else [view for sample in samples for view in sample]


def unfold_views(batch: Any, views: int) -> list[Any]:
    """Split a batch with several views of each sample into one batch for each view. No tensor is copied.

    A transform gives several views by returning a list of samples, which take consecutive rows of the batch.

    Args:
        batch: A tuple or a dict, each of whose fields has one entry for each row.
        views: The number of views of each sample.

    Returns:
        A tuple or a dict for each view. With two views, the first has rows 0, 2, 4 and so on.

    Example:
        ```python
        first, second = td.unfold_views({"audio": torch.zeros(8, 16000)}, 2)
        assert first["audio"].shape == second["audio"].shape == (4, 16000)
        ```
    """
    named = isinstance(batch, Mapping)
    fields = list(batch.values() if named else batch)
    if any(len(field) % arguments.whole("views", views, 1) for field in fields):
        raise ValueError(f"views must divide the batch's {len(fields[0])} rows, got {views}")
    parts = [tuple(field[view::views] for field in fields) for view in range(views)]
    return [dict(zip(batch, part, strict=True)) for part in parts] if named else parts
