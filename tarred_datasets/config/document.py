"""A config as given: a YAML file, a `.nemo` archive, a dict or an OmegaConf object, with overrides applied."""

import hashlib
import os
import posixpath
import re
import tarfile
from collections.abc import Iterable, Mapping
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tarred_datasets import arguments
from tarred_datasets.config.nodes import editable_copy, parent_of
from tarred_datasets.config.section import Section
from tarred_datasets.errors import ConfigError
from tarred_datasets.formats import safe_yaml
from tarred_datasets.formats.text_files import decode_text, read_text
from tarred_datasets.storage.cache import Cache
from tarred_datasets.storage.writing import whole_file

DATA_KEYS = ("manifest_filepath", "input_cfg", "cuts_path", "shar_path", "metadata_file", "src_file_name", "file_name")
_SECTION_KEYS = (*DATA_KEYS, "kind", "batch_size", "is_tarred")  # Any of these marks a mapping as a data section.
_MOST_ARTIFACT = 256 << 20


def parse(path: str, content: bytes | None = None) -> Any:
    """A YAML file as OmegaConf has it."""
    text = read_text(path, error=ConfigError) if content is None else decode_text(content, path, ConfigError)
    try:
        safe_yaml.check(text)
        return OmegaConf.create(text)
    except (ValueError, yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ConfigError(f"{path} is not a readable YAML config: {safe_yaml.explain(error).rstrip('.')}.") from None


class Document:
    """Values are resolved only when they are asked for, and nothing that a config names is imported."""

    def __init__(self, config: Any, overrides: Iterable[str] = ()) -> None:
        self.name = "the config"
        if isinstance(config, str | os.PathLike):
            self.name = os.path.expanduser(os.fspath(config))
        self._archive = self.name if self.name.endswith(".nemo") else None
        try:
            top = self._load(config)
        except OmegaConfBaseException as error:
            raise ConfigError(f"{self.name} cannot be read: {safe_yaml.explain(error)}") from None
        if not isinstance(top, DictConfig):
            raise ConfigError(f"{self.name} must hold keys and values at its top, not a list.")
        self._top = Section(top, self.name)
        self.model = self._top.child("model") or self._top
        if self._is_section() and isinstance(parent := parent_of(top), DictConfig):
            self.model = Section(parent, self.name)
        for override in [overrides] if isinstance(overrides, str) else overrides:
            self._override(override)

    def section(self, name: str) -> Section | None:
        """None if the config has that section as null."""
        # A section given by itself is the one that is meant, unless another of its model is asked for by name.
        if self._is_section() and (self.model is self._top or name in ("train_ds", self._top.name)):
            return self._top
        *path, last = name.split(".")
        for start in (self.model, self._top):
            parent: Section | None = start
            for part in path:
                parent = parent and parent.child(part)
            if parent and last in parent.keys:
                section = parent.child(last)
                value = parent.as_written(last) if section is None else None
                if value and str(value).lower() not in ("none", "null"):  # YAML reads Python's None as text.
                    raise parent.error(
                        f"{last} must hold keys and values, or be null, but is a {type(value).__name__}. For several "
                        "sets, give one section a list of manifests."
                    )
                return section
        raise ConfigError(f"{self.name} has no section {name!r}. {self._advice(name)}")

    def has(self, name: str) -> bool:
        return name in self.model.keys

    def artifact(self, path: str, cache: Cache) -> str:
        """A file that the config names. One inside a `.nemo` archive is copied to the cache."""
        if self._archive is None:
            return os.path.expanduser(path)
        name = posixpath.basename(path.removeprefix("nemo:"))
        data = self._member(name)
        digest, suffix = hashlib.sha256(data).hexdigest()[:32], posixpath.splitext(name)[1]
        copied = cache.folder / "tokenizers" / f"{digest}{suffix}"
        if not copied.exists():
            with whole_file(copied) as file:
                file.write(data)
        return str(copied)

    @property
    def is_archive(self) -> bool:
        return self._archive is not None

    def _load(self, config: Any) -> Any:
        """A node of our own, which the overrides may change."""
        if isinstance(config, str | os.PathLike):
            return parse(self.name, self._member("model_config.yaml") if self._archive else None)
        if isinstance(config, DictConfig):
            return editable_copy(config)
        if isinstance(config, Mapping):
            return OmegaConf.create(dict(config), flags={"allow_objects": True})
        raise ValueError(f"config must be a path, a dict or an OmegaConf object, got {type(config).__name__}")

    def _advice(self, missing: str) -> str:
        if not missing.endswith("_ds") or any(key.endswith("_ds") for key in self.model.keys):
            return arguments.nearest(missing, self.model.keys)
        if "defaults" in self._top.keys:
            return "Its defaults list is not composed here. Compose it with Hydra, and pass the result."
        return "Its model has no data sections, like a config for inference. Pass the config for training."

    def _is_section(self) -> bool:
        keys = self._top.keys
        holds_sections = any(key.endswith("_ds") or key == "model" for key in keys)
        return not holds_sections and any(key in keys for key in _SECTION_KEYS)

    def _member(self, name: str) -> bytes:
        try:
            with tarfile.open(self._archive) as archive:
                for info in archive:
                    if info.isfile() and posixpath.basename(info.name) == name and (file := archive.extractfile(info)):
                        if info.size > _MOST_ARTIFACT:
                            raise tarfile.TarError(f"its {name!r} is larger than {_MOST_ARTIFACT >> 20} MiB")
                        return file.read()
        except (OSError, EOFError, tarfile.TarError) as error:
            raise ConfigError(f"{self._archive} is not a readable .nemo archive: {error}") from None
        raise ConfigError(f"{self._archive} holds no {name!r}. Copy the archive again, or pass a tokenizer object.")

    def _override(self, override: str) -> None:
        """Hydra's forms: `a.b=c`, `+a.b=c`, `++a.b=c` and `~a.b`. The leading `model.` may be left out."""
        key, equals, text = override.lstrip("+~").partition("=")
        adds, removes = override.startswith("+"), override.startswith("~")
        parent, _, last = key.strip().rpartition(".")
        if not last or not (equals or removes):
            raise ConfigError(f"The override {override!r} must look like key=value, +key=value or ~key.")
        try:
            holder = self._holder(parent, last, adds)
            if holder is None and adds:
                OmegaConf.update(self.model.node, key.strip().removeprefix("model."), _value(text), merge=False)
            elif holder is not None and removes and last in list(holder.keys()):
                del holder[last]
            elif holder is not None and not removes and (adds or _may_set(holder, last)):
                OmegaConf.update(holder, last, _value(text))
            else:
                raise ConfigError(
                    f"The override {override!r} names no key of {self.name}. Correct it, or add it with +."
                )
        except (OmegaConfBaseException, AttributeError) as error:
            raise ConfigError(f"The override {override!r} cannot be applied: {str(error).splitlines()[0]}") from None

    def _holder(self, path: str, key: str, adds: bool) -> Any:
        """The node at that path, from the top or else from the model, or None."""
        if not path:
            is_models = key in self.model.keys and key not in self._top.keys and not (adds or self._is_section())
            return self.model.node if is_models else self._top.node
        found = OmegaConf.select(self._top.node, path)
        return OmegaConf.select(self.model.node, path) if found is None else found


def _may_set(holder: Any, key: str) -> bool:
    """A new key needs its +, except in a data section, where a misspelt one is caught anyway."""
    if not isinstance(holder, DictConfig):
        return True
    return not {key, *_SECTION_KEYS}.isdisjoint(holder.keys())


def _value(text: str) -> Any:
    if text.startswith(("{", "[{")):  # Hydra needs no space after a key's colon, and YAML does.
        text = re.sub(r"([{,]\s*(?:\w+|\d[\w.+]*)):", r"\1: ", text)
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (yaml.YAMLError, OmegaConfBaseException):  # Such as a path that starts with a brace.
        return text
    return parsed["value"]
