"""The sources of a section with `use_lhotse: true`, as datasets and mixes."""

import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tarred_datasets.catalogs.lhotse.finding import from_folder
from tarred_datasets.config import lhotse_keys, mix_keys, speech_sections
from tarred_datasets.config.document import parse
from tarred_datasets.config.lhotse_augment import lhotse_augmentor
from tarred_datasets.config.lhotse_filters import LhotseFilters
from tarred_datasets.config.request import Request, as_list, paired, unless_empty
from tarred_datasets.config.section import Section, names
from tarred_datasets.datasets.speech.lhotse_batches import LhotseStyleDataset
from tarred_datasets.datasets.speech.prompted import PromptedDataset
from tarred_datasets.datasets.speech.prompts import Prompts
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.mix import Mix
from tarred_datasets.text.characters import CharParser
from tarred_datasets.text.tokenizers import parser_of

_DEEPEST = 16
_CUT_KEYS = ("shar_path", "cuts_path")
_TYPES = ("nemo_tarred", "nemo", "lhotse_shar", "lhotse", "group")


def data_key(section: Section, keys: Sequence[str]) -> str:
    """The first of the keys that is set, as in NeMo, or else the last."""
    first = next((key for key in keys if section.get(key)), keys[-1])
    for key in keys[keys.index(first) + 1 :]:
        # A stock config has manifest_filepath still as ???, and its users need no word of that.
        if section.peek(key):
            warnings.warn(f"In {section}, {key} is ignored since {first} is set, as it is in NeMo.", stacklevel=1)
            section.account[key] = "has no effect here"
    return first


def _has_weight(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[1], int | float)


class LhotseSources:
    def __init__(self, request: Request, tokenizer: Any, prompts: Prompts | None) -> None:
        self._request = request
        self._section = request.section
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._filters = LhotseFilters(request.section)
        self._options: dict[str, Any] | None = None

    def group(self, items: Any, inherited: dict[str, Any], depth: int, finite: bool, outermost: bool) -> Dataset:
        """The section's keys steer the `outermost` Mix. A list of one source without a name is just that source."""
        where = f"input_cfg of {self._section}"
        if isinstance(items, str):
            where = items
            try:
                items = OmegaConf.to_container(parse(where), resolve=True)
            except OmegaConfBaseException as error:
                raise self._section.error(
                    f"{where} is not a readable list of sources: {' '.join(str(error).split())}"
                ) from None
        if (
            not isinstance(items, list)
            or not items
            or not all(isinstance(item, dict) for item in items)
            or depth > _DEEPEST
        ):
            raise self._section.error(f"{where} must be a list of sources, nested at most {_DEEPEST} deep.")
        sections = [Section(OmegaConf.create(item), f"source {number} in {where}") for number, item in enumerate(items)]
        given = [item.get("source_name") for item in sections]
        is_named = any(name is not None for name in given)
        named = mix_keys.checked_names(self._section, given, f"the source_name keys of {where}") if is_named else None
        is_steered = outermost and self._request.wants_mix and sections[0].get("type") != "group"
        is_alone = len(sections) == 1 and not (is_named or is_steered)
        datasets = [
            unless_empty(self._item, item, inherited, depth, finite, outermost and is_alone) for item in sections
        ]
        weights = [item.get("weight") for item in sections]
        if None in weights and any(weight is not None for weight in weights):
            raise self._section.error(f"in {where}, some sources have a weight and others none. Give all or none.")
        temperatures = self._section.get("reweight_temperature", 1)
        power = [*temperatures, *[1] * _DEEPEST][depth] if isinstance(temperatures, list) else temperatures
        if is_alone and datasets[0]:
            return datasets[0]
        weights = [1 if weight is None else weight and weight**power for weight in weights]
        return self.mix(datasets, weights, finite, named, outermost)

    def mix(
        self,
        datasets: Sequence[Dataset | None],
        weights: Sequence[Any],
        finite: bool,
        named: Sequence[str] | None,
        outermost: bool,
    ) -> Mix:
        """Under `force_finite` NeMo reads each source once, whatever its weight, but never draws one of weight 0."""
        request = self._request
        if finite and request.training:
            if outermost and request.steering:
                raise self._section.error(
                    f"force_finite reads each source once, which leaves {request.steering[0]} no say. Remove one."
                )
            is_on = [self._section.typed("weight", weight) != 0 for weight in weights]
            if any(is_on):
                drawn = [dataset if on else None for dataset, on in zip(datasets, is_on, strict=True)]
                return request.mix(drawn, named=named)
        return request.mix(datasets, weights, named=named, outermost=outermost, by=self._section.get("by", "samples"))

    def each(self, section: Section, key: str, fields: dict[str, Any]) -> list[Dataset | None]:
        """For a key that lists paths, each alone or with its weight."""
        if key in _CUT_KEYS:
            entries = [(entry, None) for entry in section.get(key)]
            if odd := [entry for entry, _ in entries if len(as_list(entry)) not in (1, 2)]:
                raise section.error(f"each entry of {key} must be a path or [path, weight], got {odd[0]!r}.")
        else:
            entries = paired(section, key, "tarred_audio_filepaths")
        return [unless_empty(self.dataset, key, as_list(entry)[0], tars, fields) for entry, tars in entries]

    def weighed(
        self,
        entries: list[Any],
        datasets: Sequence[Dataset | None],
        finite: bool,
        named: Sequence[str] | None = None,
        outermost: bool = False,
    ) -> Mix:
        """The datasets of `each`. One without a weight has its size for that."""
        weights = [[*as_list(entry), len(part or ())][1] for entry, part in zip(entries, datasets, strict=True)]
        is_unweighted = all(len(as_list(entry)) == 1 for entry in entries)
        if self._section.get("by", "samples") != "samples" and not finite and is_unweighted:
            weights = []  # Shares follow size, in that unit.
        return self.mix(datasets, weights, finite, named, outermost)

    def dataset(self, key: str, paths: Any, tars: Any, fields: dict[str, Any]) -> Dataset:
        """`paths` are what the config has under `key`. Only a manifest has `tars`."""
        manifests = paths
        if key in _CUT_KEYS:
            # A cut's text and language are those of its supervisions, whatever text_field and lang_field, as in NeMo.
            manifests, fields = None, {"tags": fields.get("tags")}
            tars = {"cuts": paths} if key == "cuts_path" else paths
            # Any other folder of tars would be read as WebDataset's.
            if isinstance(tars, str) and os.path.isdir(tars) and from_folder(tars, self._request.storage) is None:
                raise self._section.error(
                    f"{paths} is no Shar, with files such as cuts.000000.jsonl.gz. Correct shar_path, or give it as a "
                    "mapping of cuts and recording to their files."
                )
        make = partial(PromptedDataset, prompts=self._prompts) if self._prompts else LhotseStyleDataset
        dataset = make(tars, manifests, **fields, **self._shared())
        manifest, text_key = dataset.rows.manifest, fields.get("text_field", "text")
        if text_key != "text" and text_key not in manifest.names:
            raise self._section.error(f"no line of {manifest.name} has the text_field {text_key!r}.")
        if "alt_text" in manifest.names:
            warnings.warn(
                f"{manifest.name} has alt_text, of which NeMo makes further samples. Here a line is one sample, so "
                "give each of those texts a line of its own.",
                stacklevel=1,
            )
        return self._filters.apply(dataset)

    def _item(self, item: Section, inherited: dict[str, Any], depth: int, finite: bool, outermost: bool) -> Dataset:
        kind = item.get("type")
        if kind not in _TYPES:
            raise item.error(f"the type {kind!r} is not supported; use one of {', '.join(_TYPES)}.")
        item.check(lhotse_keys.SOURCE_KEYS)
        if item.get("shuffle", self._request.shuffle) != self._request.shuffle:
            warnings.warn(f"In {item}, shuffle is ignored: an epoch is shuffled as a whole, or not.", stacklevel=1)
        own_tags = item.get("tags", {})
        tags = own_tags | inherited.get("tags", {})  # A group's tag beats its sources', as in NeMo.
        if "lang" in own_tags and not self._prompts:  # It is a default for lines, so the nearest one wins.
            tags["lang"] = own_tags["lang"]
        fields = inherited | item.given(names("text_field lang_field")) | {"tags": tags}
        finite = item.get("force_finite", finite)
        if kind == "group":
            return self.group(item.get("input_cfg"), fields, depth + 1, finite, outermost)
        if kind.startswith("lhotse"):
            key = data_key(item, _CUT_KEYS)
            if not (paths := item.get(key)):
                raise item.error(f"as {kind} it needs shar_path or cuts_path.")
            if isinstance(paths, list):
                return self.weighed(paths, self.each(item, key, fields), finite)
            return self.dataset(key, paths, None, fields)
        manifests, tars = item.get("manifest_filepath"), item.get("tarred_audio_filepaths")
        if not manifests or (kind == "nemo_tarred" and not tars):
            raise item.error("it needs manifest_filepath, and as nemo_tarred also tarred_audio_filepaths.")
        if any(map(_has_weight, as_list(manifests))):
            return self.weighed(manifests, self.each(item, "manifest_filepath", fields), finite)
        return self.dataset("manifest_filepath", manifests, tars, fields)

    def _shared(self) -> dict[str, Any]:
        if self._options is None:
            request = self._request
            parser: Any = None if self._tokenizer is None else parser_of(self._tokenizer)
            if parser is None:
                own = speech_sections.character_options(request)
                parser = CharParser(
                    own["labels"], own["parser"], own["unk_index"], own["blank_index"], own["normalize"]
                )
            self._options = (
                request.dataset_options()
                | self._section.given(names("channel_selector min_duration"))
                | {
                    "parser": parser,
                    "sample_rate": speech_sections.sample_rate(request, 16000),
                    "augmentor": lhotse_augmentor(self._section, request.storage),
                    "shuffle_n": int(request.shuffle),
                    "max_duration": self._filters.max_duration,
                }
            )
        return self._options
