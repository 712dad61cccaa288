"""From loaded samples to what a Loader delivers: the collation, and then any features."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tarred_datasets.engine.collation.dicts import lengths_name
from tarred_datasets.engine.collation.padding import Allocate, is_direct
from tarred_datasets.engine.collation.views import flatten_views

_SIGNAL = "audio"  # In a dict without it, features take the first padded field of floats.


class Collation(NamedTuple):
    """`function` is a user's `collate_fn`, a `direct` one of ours, or None for the dataset's `collate`."""

    function: Callable[..., Any] | None = None
    features: Sequence[Callable[..., Any]] = ()

    @property
    def takes_unfinished(self) -> bool:
        return self.function is None or is_direct(self.function)

    def __call__(self, samples: Sequence[Any], own: Callable[..., Any], views: bool, allocate: Allocate) -> Any:
        if self.function is None or is_direct(self.function):
            batch = (self.function or own)(flatten_views(samples) if views else samples, allocate)
        else:
            batch = self.function(samples)
        for module in self.features:
            batch = _apply(module, batch)
        return batch


def checked_features(features: Any, rate: int | None) -> list[Callable[..., Any]]:
    """A Loader's `features` as a list. `rate` is the dataset's, if it has one."""
    if features is None:
        return []
    modules = (
        list(features) if isinstance(features, Sequence | torch.nn.Sequential | torch.nn.ModuleList) else [features]
    )
    for module in modules:
        if not callable(module):
            raise ValueError(f"features must be a module or a list of modules, got {module!r}")
        if isinstance(module, type) and issubclass(module, torch.nn.Module):
            raise ValueError(f"features must be a module, got its class. Make one, as in {module.__name__}().")
        if type(module).__module__.startswith("transformers.") and not isinstance(module, torch.nn.Module):
            raise ValueError(
                f"features is a {type(module).__name__} of transformers, which takes no padded batch. Give a module "
                "such as td.WhisperLogMel(), or call it in a collate_fn."
            )
        if rate and getattr(module, "sample_rate", rate) != rate:
            raise ValueError(f"features must be built for the dataset's {rate} Hz, got {module.sample_rate} Hz")
    return modules


def _apply(module: Callable[..., Any], batch: Any) -> Any:
    """Replace the batch's signal with the module's result, and its lengths too if the module gives new ones."""
    if isinstance(batch, Mapping):
        floats = [
            name for name, value in batch.items() if isinstance(value, torch.Tensor) and value.is_floating_point()
        ]
        padded = [name for name in (_SIGNAL, *floats) if name in batch and lengths_name(name) in batch]
        if not padded:
            raise ValueError(f"features need a batch with {_SIGNAL!r} and its lengths, got one of {list(batch)}")
        names = padded[0], lengths_name(padded[0])
        return {**batch, **dict(zip(names, _run(module, batch[names[0]], batch[names[1]]), strict=False))}
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ValueError(f"features need a batch that starts with audio and its lengths, got {type(batch).__name__}")
    return (*_run(module, batch[0], batch[1]), *batch[2:])


def _run(module: Callable[..., Any], signal: Any, lengths: Any) -> Sequence[Any]:
    names = list(inspect.signature(getattr(module, "forward", module)).parameters)[:2]
    with torch.no_grad():
        if names in (["input_signal", "length"], ["input_spec", "length"]):  # NeMo's modules take only keywords.
            result = module(**{names[0]: signal, names[1]: lengths})
        else:
            result = module(signal, lengths)
    return result if isinstance(result, tuple | list) else (result, lengths)
