"""`from_config`."""

import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from tarred_datasets.config.document import DATA_KEYS, Document
from tarred_datasets.config.features import feature_modules
from tarred_datasets.config.kinds import kind_of
from tarred_datasets.config.other_tasks import refuse_other_tasks
from tarred_datasets.config.registry import BUILT_IN, Loaders, build_kind
from tarred_datasets.config.request import Request
from tarred_datasets.config.section import Section
from tarred_datasets.engine.context import Context
from tarred_datasets.errors import ConfigError, TarredError
from tarred_datasets.storage.urls import shown

_EVALUATION_WORDS = {"val", "valid", "validation", "eval", "test", "dev"}


def from_config(
    config: Any,
    section: str = "train_ds",
    *,
    tokenizer: Any = None,
    labels: Iterable[Any] | None = None,
    overrides: Iterable[str] = (),
    rank: int | None = None,
    world_size: int | None = None,
    transform: Callable[[Any, Context], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Build the Loader for one section of a NeMo-style config.

    No key is ignored in silence: an unknown one is an error, and those that cannot matter are logged. The config is not
    changed, and nothing that it names is imported. Relative paths start from the working folder.

    Args:
        config: The path of a YAML file or a `.nemo` archive, a dict or an OmegaConf object. It may be a whole model's
            config or one section.
        section: The section's name. It is taken for training, and shuffles by default, unless the name has a word such
            as `validation`, `test` or `dev`.
        tokenizer: A tokenizer to use in place of the config's. For translation it may be a pair, for the encoder and
            the decoder.
        labels: The characters or classes to use in place of the config's.
        overrides: Changes in Hydra's form: `a.b=c`, `+a.b=c` or `~a.b`. The leading `model.` may be left out.
        rank: This process's rank, as for `Loader`.
        world_size: The number of ranks, as for `Loader`.
        transform: `transform(sample, context)` is given to every dataset of the section.
        collate_fn: `collate_fn(samples)` is given to every Loader, in place of the built-in collation.

    Returns:
        A `Loader`, or for a list of validation or test sets a dict of Loaders by name. A section whose data is null
            gives None, with a warning.

    Raises:
        ConfigError: A key is unknown, is not supported, or has a wrong value.

    Example:
        ```python
        loader = td.from_config("asr.yaml", overrides=["model.train_ds.batch_duration=30"])
        ```
    """
    for name, function in (("transform", transform), ("collate_fn", collate_fn)):
        if function is not None and not callable(function):
            raise ValueError(f"{name} must be a function or None, got {function!r}")
    loaders, _ = build(
        Document(config, overrides),
        section,
        tokenizer=tokenizer,
        labels=labels,
        rank=rank,
        world_size=world_size,
        transform=transform,
        collate_fn=collate_fn,
    )
    return loaders


def features_from_config(config: Any, *, overrides: Iterable[str] = ()) -> list[nn.Module]:
    """Build the feature modules that a NeMo model's config describes.

    Args:
        config: A model's config, in any form that `from_config` takes.
        overrides: Changes in Hydra's form, as for `from_config`.

    Returns:
        The module for the `preprocessor` section, followed by those for any `crop_or_pad_augment` and `spec_augment`. A
            Loader takes the list as its `features`.

    Example:
        ```python
        loader = td.Loader(dataset, batch_size=16, features=td.features_from_config("asr.yaml"))
        ```
    """
    return feature_modules(Document(config, overrides).model)


def build(document: Document, name: str, **given: Any) -> tuple[Loaders | None, dict[str, str]]:
    """Also returns how each key was understood. `given` are the caller's arguments, as `Request` names them."""
    if (section := _section(document, name)) is None:
        warnings.warn(f"The section {name} of {document.name} is null, so it gives no loader.", stacklevel=3)
        return None, {}
    request = Request(document, section, _is_for_training(section.name or name), **given)
    kind = kind_of(request)
    present = [key for key in DATA_KEYS if key in section.keys]
    if kind in BUILT_IN and present and not any(map(section.is_set, present)):
        warnings.warn(f"In {section}, {present[0]} is null, so there is no loader.", stacklevel=3)
        return None, {}
    try:
        built = build_kind(request, kind)
    except TarredError:
        raise
    except (ValueError, TypeError) as error:  # A wrong argument is, here, a wrong key.
        raise section.error(f"a value is wrong: {error}.") from error
    return built, _account(section, kind)


def _section(document: Document, name: str) -> Section | None:
    try:
        return document.section(name)
    except ConfigError:
        if not document.has("train_ds"):  # Otherwise it is the name that is wrong.
            refuse_other_tasks(document.model, None)
        raise


def _is_for_training(name: str) -> bool:
    last_part = name.rpartition(".")[2]
    words = set(re.split(r"[^a-z]+", last_part.lower()))
    return "train" in words or not words & _EVALUATION_WORDS


def _account(section: Section, kind: str) -> dict[str, str]:
    account = dict(section.account)
    for key, use in section.account.items():
        if use == "used" and key != "storage_options":  # Those hold credentials.
            account[key] = shown(f"used: {section.understood(key)!r}")
    account["kind"] = f"used: {kind!r}" if "kind" in account else f"inferred: {kind!r}"
    return account
