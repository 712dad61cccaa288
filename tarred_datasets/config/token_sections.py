"""Sections for `TokenDataset` and `TranslationDataset`, whose arguments are the keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tarred_datasets.config import mix_keys
from tarred_datasets.config.request import COMMON, Request
from tarred_datasets.config.section import Keys, Section, names
from tarred_datasets.datasets.tokens.causal import TokenDataset
from tarred_datasets.datasets.tokens.translation import TranslationDataset
from tarred_datasets.engine.dataset import Dataset
from tarred_datasets.engine.loader.loader import Loader


class _Kind(NamedTuple):
    """A source may have its own value for the keys `of_each`."""

    dataset: Callable[..., Dataset]
    required: tuple[str, ...]
    of_each: frozenset[str]
    of_all: frozenset[str]


_KINDS = {
    "tokens": _Kind(
        TokenDataset,
        required=("data", "length"),
        of_each=names("packing field dtype eos_id overlong trust_pickle"),
        of_all=names("length pad_id cu_seqlens shard_strategy shuffle_n"),
    ),
    "translation": _Kind(
        TranslationDataset,
        required=("data",),
        of_each=frozenset(),
        of_all=names("with_index shard_strategy shuffle_n"),
    ),
}


def build(request: Request, kind: str) -> Loader | dict[str, Loader]:
    """`data` is one dataset's paths, or a mapping of sources by name."""
    section = request.section
    dataset, required, of_each, of_all = _KINDS[kind]
    section.check(COMMON | mix_keys.known(request.training) | Keys(of_each | of_all | {"data"}))
    for key in required:
        if section.get(key) is None:
            raise section.error(f"the kind {kind!r} needs the key {key}.")
    shared = request.dataset_options() | section.given(of_each | of_all)
    if (sources := section.child("data")) is None:
        request.refuse_mix_keys("Give data as a mapping from names to paths.")
        return request.loader(dataset(section.get("data"), **shared))
    if section.is_set("source_names"):
        raise section.error("the sources have their names under data. Remove source_names.")
    named = mix_keys.checked_names(section, sources.keys, "data")
    if not named:
        raise section.error("data names no source. Give paths, or a mapping from names to paths.")
    given = [_source(sources, name, of_each) for name in named]
    weights = [own.pop("weight", None) for own in given]
    datasets = [dataset(**shared | own) for own in given]
    if not request.training:
        return dict(zip(named, map(request.loader, datasets), strict=True))
    if None in weights and any(weight is not None for weight in weights):
        raise section.error(f"{named[weights.index(None)]!r} has no weight. Give every source one, or none.")
    return request.loader(request.mix(datasets, None if None in weights else weights, named=named, outermost=True))


def _source(sources: Section, name: str, of_each: frozenset[str]) -> dict[str, Any]:
    if (own := sources.child(name)) is None:
        paths = sources.typed("data", sources.as_written(name))
        given = {} if paths is None else {"data": paths}
    else:
        own.check(Keys(of_each | {"data", "weight"}))
        given = own.given(of_each | {"data", "weight"})
    if "data" not in given:
        raise sources.error(f"{name!r} has no paths. Give them, alone or under the key data.")
    return given
