"""Sections for `TokenDataset`, whose arguments are the keys."""

from typing import Any

from tarred_datasets.config import mix_keys
from tarred_datasets.config.request import COMMON, Request
from tarred_datasets.config.section import Keys, Section, names
from tarred_datasets.datasets.tokens.causal import TokenDataset
from tarred_datasets.engine.loader.loader import Loader

_OF_EACH = names("packing field dtype eos_id overlong trust_pickle")  # A source may have its own.
_OF_ALL = names("length pad_id cu_seqlens shard_strategy shuffle_n")


def build(request: Request, kind: str) -> Loader | dict[str, Loader]:
    """`data` is one dataset's paths, or a mapping of sources by name."""
    section = request.section
    section.check(COMMON | mix_keys.known(request.training) | Keys(_OF_EACH | _OF_ALL | {"data"}))
    for key in ("data", "length"):
        if section.get(key) is None:
            raise section.error(f"the kind {kind!r} needs the key {key}.")
    shared = request.dataset_options() | section.given(_OF_EACH | _OF_ALL)
    if (sources := section.child("data")) is None:
        request.refuse_mix_keys("Give data as a mapping from names to paths.")
        return request.loader(TokenDataset(section.get("data"), **shared))
    if section.is_set("source_names"):
        raise section.error("the sources have their names under data. Remove source_names.")
    named = mix_keys.checked_names(section, sources.keys, "data")
    if not named:
        raise section.error("data names no source. Give paths, or a mapping from names to paths.")
    given = [_source(sources, name) for name in named]
    weights = [own.pop("weight", None) for own in given]
    datasets = [TokenDataset(**shared | own) for own in given]
    if not request.training:
        return dict(zip(named, map(request.loader, datasets), strict=True))
    if None in weights and any(weight is not None for weight in weights):
        raise section.error(f"{named[weights.index(None)]!r} has no weight. Give every source one, or none.")
    return request.loader(request.mix(datasets, None if None in weights else weights, named=named, outermost=True))


def _source(sources: Section, name: str) -> dict[str, Any]:
    if (own := sources.child(name)) is None:
        paths = sources.typed("data", sources.as_written(name))
        given = {} if paths is None else {"data": paths}
    else:
        own.check(Keys(_OF_EACH | {"data", "weight"}))
        given = own.given(_OF_EACH | {"data", "weight"})
    if "data" not in given:
        raise sources.error(f"{name!r} has no paths. Give them, alone or under the key data.")
    return given
