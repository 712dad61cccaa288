"""What a run takes from each source of a Mix, for `tarred plan`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tarred_datasets.cli.terminal import line, table

if TYPE_CHECKING:
    from tarred_datasets.engine.dataset import Dataset
    from tarred_datasets.engine.loader.loader import Loader


def run_of(loader: "Loader", epoch: int, epochs: int) -> dict[str, Any]:
    """Moves `loader` past so many passes from `epoch` on, without forming their batches."""
    loader.set_epoch(epoch)
    before, steps = loader.consumed(), 0
    for _ in range(epochs):
        steps += loader.steps_left
        loader.skip(loader.steps_left)
    taken = {
        name: {unit: amount - before[name][unit] for unit, amount in own.items()}
        for name, own in loader.consumed().items()
    }
    totals = {unit: sum(own[unit] for own in taken.values()) for unit in next(iter(taken.values()))}
    sources = []
    for (name, own), size in zip(taken.items(), _sizes(loader.dataset), strict=True):
        shares = {unit: amount / (totals[unit] or 1) for unit, amount in own.items()}
        sources.append({"name": name, "size": size, **own, "share": shares, "repeats": own["samples"] / size})
    return {"epochs": epochs, "steps": steps, "sources": sources}


def print_run(run: dict[str, Any]) -> None:
    units = list(run["sources"][0]["share"])
    rows = [["source", "size", *(cell for unit in units for cell in (unit, "share")), "repeats"]]
    for source in run["sources"]:
        amounts = (cell for unit in units for cell in (f"{source[unit]:,.0f}", f"{source['share'][unit]:.1%}"))
        rows.append([source["name"], f"{source['size']:,}", *amounts, f"{source['repeats']:,.2f}"])
    line(f"\nAll ranks together, in {run['steps']:,} steps:")
    table(rows)


def _sizes(dataset: "Dataset") -> Iterator[int]:
    """Of the sources at the bottom of any nesting, in the order that `consumed` has them."""
    from tarred_datasets.engine.mix import Mix

    if isinstance(dataset, Mix):
        for inner in dataset.datasets:
            yield from _sizes(inner)
    else:
        yield len(dataset)
