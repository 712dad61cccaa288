"""One mapping of a config, and an account of what became of each of its keys."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from tarred_datasets import arguments
from tarred_datasets.config.conversion import Converter, Misfit
from tarred_datasets.config.key_types import typed
from tarred_datasets.config.nodes import key_of, path_of
from tarred_datasets.errors import ConfigError
from tarred_datasets.storage.urls import shown

logger = logging.getLogger("tarred_datasets")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class Keys:
    """`inert` keys cannot matter here. `refused` ones would change the data, and may have only the value shown."""

    supported: Collection[str] = ()
    inert: Collection[str] = ()
    refused: Mapping[str, Any] = field(default_factory=dict)

    def __or__(self, other: "Keys") -> "Keys":
        return Keys({*self.supported, *other.supported}, {*self.inert, *other.inert}, {**self.refused, **other.refused})


class Section:
    """Only reads its node. Values are resolved, and converted to their keys' types, when they are asked for."""

    def __init__(self, node: DictConfig, file: str) -> None:
        self.node = node
        self._file = file
        self.account: dict[str, str] = {}
        self._arguments: dict[str, Any] = {}
        self._accepted = Keys()

    def __str__(self) -> str:
        path = path_of(self.node)
        return f"{path} of {self._file}" if path else self._file

    @property
    def name(self) -> str:
        """Its key in the config, or "" if it is the whole config or an item of a list."""
        key = key_of(self.node)
        return "" if key.startswith("[") else key

    @property
    def keys(self) -> list[str]:
        return list(self._written_keys())

    def child(self, key: str) -> "Section | None":
        value = self._lookup(key, whole=False)
        return Section(value, self._file) if isinstance(value, DictConfig) else None

    def get(self, key: str, default: Any = None) -> Any:
        """The resolved value as plain Python of the key's type, or `default` if it is absent or null."""
        value = self.typed(key, self._lookup(key, whole=True))
        return default if value is None else value

    def as_written(self, key: str) -> Any:
        """The resolved value of a key that is a name of the user's, and so says nothing of its type."""
        return self._lookup(key, whole=True)

    def typed(self, key: str, value: Any) -> Any:
        """`value` as if this section had it under `key`."""
        try:
            return typed(key, value)
        except Misfit as error:
            raise self.error(str(error)) from None

    def argument(self, key: str, annotation: Any, convert: Converter) -> Any:
        """Like `get`, for a key that is an argument of some class, and so has the type that the class gives it."""
        try:
            self._arguments[key] = convert(key, self._lookup(key, whole=True), annotation)
        except Misfit as error:
            raise self.error(str(error)) from None
        return self._arguments[key]

    def is_set(self, key: str) -> bool:
        """Whether the key is there and not null, even if its value cannot be resolved."""
        try:
            return self._lookup(key, whole=False) is not None
        except ConfigError:
            return True

    def peek(self, key: str) -> Any:
        """Like `get`, for a hint that may as well be missing: a value that cannot be resolved is None."""
        try:
            value = self._lookup(key, whole=True)
        except ConfigError:
            return None
        return self.typed(key, value)

    def understood(self, key: str) -> Any:
        """The value for a report. A key that nothing has needed may hold anything, so this never raises."""
        if key in self._arguments:
            return self._arguments[key]
        try:
            return self.peek(key)
        except ConfigError:
            return self._lookup(key, whole=True)

    def given(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key in keys if (value := self.get(key)) is not None}

    def error(self, what: str) -> ConfigError:
        return ConfigError(shown(f"In {self}: {what}"))

    def accept(self, further: Keys) -> None:
        """For a kind that is built by another kind's code: `check` will know these keys too, as they are given here."""
        self._accepted |= further

    def check(self, known: Keys) -> None:
        """Raise for a key that is unknown or refused, and log the inert ones."""
        known |= self._accepted
        inert = []
        for key in self.keys:
            if key in known.supported and key not in self._accepted.inert:
                self.account[key] = "used"
            elif key in known.inert or (key in known.refused and self.get(key) in (None, known.refused[key])):
                self.account[key] = "has no effect here"
                inert.append(key)
            elif key in known.refused:
                raise self.error(
                    f"{key}={self.get(key)!r} would change the data, and is not supported. Remove it, or do the same "
                    "in a transform."
                )
            else:
                misspelt = difflib.get_close_matches(key, [*known.inert, *known.refused], n=1)
                suggestion = arguments.nearest(key, {*known.supported, *misspelt})  # No other is worth choosing.
                raise self.error(f"{key!r} is not a known key. {suggestion}")
        if inert:
            logger.info("In %s, these keys have no effect here: %s", self, ", ".join(inert))

    def pass_over(self, keys: Collection[str], because: str) -> None:
        """Account for known keys that the value of another makes void."""
        if void := [key for key in keys if self.peek(key) is not None]:
            self.account |= dict.fromkeys(void, "has no effect here")
            logger.info("In %s, these keys have no effect %s: %s", self, because, ", ".join(void))

    def _written_keys(self) -> dict[str, Any]:
        """Each key, and how the node spells it. `ds_item` is NeMo's other name for `manifest_filepath`."""
        written = {str(key): key for key in self.node}
        if "ds_item" in written:
            is_null = OmegaConf.select(self.node, "ds_item", default="???", throw_on_resolution_failure=False) is None
            if not is_null or "manifest_filepath" not in written:
                written["manifest_filepath"] = "ds_item"
            del written["ds_item"]
        return written

    def _lookup(self, key: str, whole: bool) -> Any:
        written = self._written_keys()
        if key not in written:
            return None
        try:
            value = self.node[written[key]]
            if whole and isinstance(value, Container):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except MissingMandatoryValue as error:
            raise self.error(f"{key} is still ???. Set it, for instance by the override {error.full_key}=...") from None
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise self.error(f"{key} cannot be resolved: {reason}. Give it a plain value.") from None
        return value
