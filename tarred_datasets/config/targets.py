"""Sections with a `_target_`, built as our class of that name. What the config names is never imported."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from tarred_datasets.config.conversion import parameter_types
from tarred_datasets.config.key_types import convert_option
from tarred_datasets.config.section import Keys, Section

T = TypeVar("T")


def built_from(section: Section, classes: Sequence[type[T]], inert: Collection[str] = ()) -> T:
    """The one of `classes` that the section's `_target_` names, or else the first. The other keys are its arguments."""
    by_name = {own.__name__: own for own in classes}
    target = str(section.get("_target_", classes[0].__name__)).rpartition(".")[2]
    if target not in by_name:
        raise section.error(f"{target} is not supported; {', '.join(by_name)} can be built.")
    types = parameter_types(by_name[target])
    section.check(Keys(types, {"_target_", *inert}))
    options = {key: section.argument(key, types[key], convert_option) for key in section.keys if key in types}
    return by_name[target](**options)
