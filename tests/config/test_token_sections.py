"""Sections of the kind `tokens`."""

import pytest
from helpers import assert_same
from numbered_tokens import numbered_documents, write_pickles

import tarred_datasets as td


@pytest.fixture
def paths(tmp_path):
    documents = {"web": numbered_documents(90), "seed": numbered_documents(40, first=50_000)}
    return {name: str(write_pickles(tmp_path / name, own)) for name, own in documents.items()}


def test_a_section_with_data_and_a_length_is_a_token_dataset(paths):
    section = {"data": paths["web"], "length": "32", "packing": "documents", "cu_seqlens": "true", "batch_size": 4}
    dataset = td.TokenDataset(paths["web"], 32, packing="documents", cu_seqlens=True, seed=3)
    assert_same(list(td.from_config({"train_ds": section | {"seed": 3}})), list(td.Loader(dataset, batch_size=4)))


def test_sources_by_name_are_mixed_for_training_and_kept_apart_for_validation(paths):
    data = {"web": paths["web"], "seed": {"data": [paths["seed"]], "packing": "documents"}}
    section = {"data": data, "length": 16, "batch_size": 4, "by": "tokens", "schedule": {0: [3, 1], "1k": [1, 3]}}
    config = {"train_ds": section | {"steps": 30}, "validation_ds": section}
    web, other = td.TokenDataset(paths["web"], 16), td.TokenDataset(paths["seed"], 16, packing="documents")
    mix = td.Mix({"web": web, "seed": other}, by="tokens", schedule={0: [3, 1], 1000: [1, 3]})
    assert_same(list(td.from_config(config)), list(td.Loader(mix, batch_size=4, steps=30)))
    loaders = td.from_config(config, "validation_ds")
    assert list(loaders) == ["web", "seed"]
    assert_same(list(loaders["seed"]), list(td.Loader(other, batch_size=4, shuffle=False)))


def test_weights_stand_beside_their_sources(paths):
    data = {name: {"data": path, "weight": weight} for (name, path), weight in zip(paths.items(), (1, 3), strict=True)}
    section = {"kind": "tokens", "data": data, "length": 16, "batch_size": 4, "epoch_size": 40}
    assert td.from_config(section).dataset.shares == [10, 30]


def test_faults_name_the_key(paths):
    for change, message in [
        ({"length": None}, "needs the key length"),
        ({"lenght": 3}, "Did you mean 'length'"),
        ({"by": "tokens"}, "Give data as a mapping"),
        ({"data": {"web": {"data": paths["web"], "length": 8}}}, "data.web .*'length' is not a known key"),
        ({"data": {"web": {"packing": "concat"}}}, "'web' has no paths"),
        ({"data": {"a": {"data": paths["web"], "weight": 1}, "b": paths["seed"]}}, "'b' has no weight"),
    ]:
        with pytest.raises(td.ConfigError, match=message):
            td.from_config({"train_ds": {"data": paths["web"], "length": 16, "batch_size": 2} | change})
