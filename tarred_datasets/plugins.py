"""What other packages add through entry points: "datasets", "decoders" and "perturbations"."""

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tarred_datasets.errors import ConfigError


@functools.cache
def _installed(group: str) -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=f"tarred_datasets.{group}")}


def names(group: str) -> list[str]:
    return sorted(_installed(group))


@functools.cache
def load(group: str, name: str) -> Any:
    """The plugin of that name, or None if there is none."""
    if (point := _installed(group).get(name)) is None:
        return None
    try:
        return point.load()
    except Exception as error:
        raise ConfigError(
            f"The plugin {name!r} ({point.value}) does not load: {error!r}. Reinstall its package."
        ) from error
