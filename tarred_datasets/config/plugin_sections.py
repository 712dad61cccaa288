"""Sections for a plugin's dataset, whose constructor's arguments are the keys."""

import inspect
from typing import Any

from tarred_datasets import plugins
from tarred_datasets.config.conversion import Converter, parameter_types
from tarred_datasets.config.request import COMMON, DATASET_KEYS, Request
from tarred_datasets.config.section import Keys, names
from tarred_datasets.engine.loader.loader import Loader

_ORDER_KEYS = names("shuffle_n shard_strategy")
_convert = Converter()


def build(request: Request, kind: str) -> Loader:
    section = request.section
    dataset_type = plugins.load("datasets", kind)
    types = parameter_types(dataset_type)
    section.check(COMMON | Keys(types.keys() | _ORDER_KEYS))

    options = request.dataset_options() | section.given(_ORDER_KEYS - types.keys())
    for key, annotation in types.items():
        if not section.is_set(key):
            continue
        is_ours = annotation is Any and key in DATASET_KEYS | _ORDER_KEYS | {"seed"}
        options[key] = section.get(key) if is_ours else section.argument(key, annotation, _convert)
    from_caller = {"tokenizer": request.tokenizer, "labels": request.labels, "transform": request.transform}
    options |= {name: value for name, value in from_caller.items() if name in types and value is not None}

    parameters = inspect.signature(dataset_type).parameters
    missing = [name for name in types if parameters[name].default is inspect.Parameter.empty and name not in options]
    if missing:
        raise section.error(f"the kind {kind!r} needs the key {missing[0]}.")
    # A plugin's own argument of that name may mean anything, such as the patience of its client.
    fixed: dict[str, Any] = dict.fromkeys(types.keys() & {"timeout", "steps"})
    return request.loader(dataset_type(**options), **fixed)
