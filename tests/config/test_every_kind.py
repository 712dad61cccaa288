"""What holds for a section of any kind: the caller's functions reach it, and its keys have types."""

from types import SimpleNamespace

import numpy as np
import pytest
from helpers import LABELS, RATE, assert_same, corpus, flat, peer, train_tokenizer
from numbered_tokens import numbered_documents, write_pickles
from omegaconf import OmegaConf

import tarred_datasets as td
from tarred_datasets import plugins
from tarred_datasets.config.key_types import TYPES
from tarred_datasets.config.section import Section


class Heads(td.TarredDataset):
    """The first bytes of each clip."""

    def __init__(self, tars, count: int = 4, backwards=False, version: str = "", note=None, **options):
        super().__init__(**options)
        self.rows = self.index(tars, ".wav")
        self.count, self.backwards, self.version, self.note = count, backwards, version, note

    def load(self, row, member, context):
        head = np.frombuffer(member.read(0, self.count), np.uint8)
        return (head[::-1] if self.backwards else head).copy()

    def collate(self, samples, allocate):
        return td.pad(samples, np.uint8, allocate)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    offered = {"datasets": {"heads": Heads, "asr": Heads}}
    monkeypatch.setattr(plugins, "names", lambda group: list(offered.get(group, ())))
    monkeypatch.setattr(plugins, "load", lambda group, name: offered.get(group, {}).get(name))


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    """A model for each way to build a Loader. Their switches are mostly false, which is true when it is text."""
    folder = tmp_path_factory.mktemp("kinds")
    parts = [corpus(folder / name, [6], extra=lambda index: {"label": str(index % 2)}) for name in "ab"]
    manifests, tars = [str(part.manifest) for part in parts], [str(part.tars[0]) for part in parts]
    source, target = folder / "source.txt", folder / "target.txt"
    source.write_text("amber dune bridge\n" * 9)
    target.write_text("ember\n" * 9)
    tokenizer = {"library": "sentencepiece", "tokenizer_model": str(train_tokenizer(folder, pad_id=3))}
    packed = td.pack_translation(source, target, folder / "pairs", tokenizer=tokenizer["tokenizer_model"])

    common = {"shuffle": False, "drop_last": False, "num_workers": 0, "seed": 3}
    speech = common | {"is_tarred": True, "sample_rate": RATE, "batch_size": 4, "max_duration": 9.5}
    one = speech | {"manifest_filepath": manifests[0], "tarred_audio_filepaths": tars[0]}
    both = speech | {"manifest_filepath": manifests, "tarred_audio_filepaths": tars}
    nested = {"manifest_filepath": [[path] for path in manifests], "tarred_audio_filepaths": [[path] for path in tars]}
    gain = {"gain": {"prob": 1, "min_gain_dbfs": -6, "max_gain_dbfs": -3.5}}
    sources = [
        {"type": "nemo_tarred", "manifest_filepath": manifest, "tarred_audio_filepaths": tar, "weight": weight}
        for manifest, tar, weight in zip(manifests, tars, [1, 2.5], strict=True)
    ]
    lhotse = {"use_lhotse": True, "perturb_speed": False, "concatenate_samples": False, "max_tps": 1000}
    probabilities = {"concat_sampling_technique": "random", "concat_sampling_probabilities": [0.25, 0.75]}
    pairs = common | {"reverse_lang_direction": False, "tokens_in_batch": 64}
    plain = {"src_file_name": str(source), "tgt_file_name": str(target), "clean": False, "use_tarred_dataset": False}
    speech_sections = {
        "characters": one | {"return_sample_id": False, "augmentor": gain, "channel_selector": 0, "use_lhotse": False},
        "buckets": speech | nested | {"batch_size": 1, "bucketing_batch_size": [3, 2], "bucketing_weights": [2, 1]},
        "concat": both | {"is_concat": True} | probabilities,
        "lhotse": one | lhotse,
        "self_supervised": one | {"kind": "self_supervised"},
        "lhotse weights": both | lhotse | {"manifest_filepath": [[manifests[0], 1], [manifests[1], 0.5]]},
        "input_cfg": speech | lhotse | {"input_cfg": [{"type": "group", "input_cfg": sources, "shuffle": False}]},
    }
    label_sections = {
        "speaker": one | {"kind": "speaker", "window_length_in_sec": 0.5, "normalize_audio": False},
        "classification": one | {"kind": "classification", "is_regression_task": False, "vad_stream": False},
        "multi_label": one | {"kind": "multi_label", "is_regression_task": False, "normalize_audio_db": -20},
        "plugin": common | {"kind": "heads", "tars": tars[0], "count": 3, "backwards": False, "batch_size": 4},
    }
    translation_sections = {
        "plain translation": pairs | plain,
        "tarred translation": pairs | {"use_tarred_dataset": True, "metadata_file": str(packed.metadata)},
    }
    language_sections = {
        "sentence": common | {"file_name": str(source), "tokens_in_batch": 64, "clean": False, "num_samples": 5},
        "l2r": common | {"file_name": str(source), "batch_size": 2, "max_seq_length": 4, "is_tarred": False},
    }
    shards = str(write_pickles(folder / "tokens", numbered_documents(20)))
    rows = common | {"kind": "tokens", "length": 32, "batch_size": 4, "pad_id": 1, "cu_seqlens": False}
    own = {"data": shards, "packing": "documents", "overlong": "drop", "eos_id": 7, "trust_pickle": False}
    token_sections = {
        "tokens": rows | own,
        "token mix": rows | {"data": {"a": own | {"weight": 2}, "b": {"data": shards, "weight": 0.5}}, "by": "tokens"},
    }
    models = [
        (speech_sections, {"labels": LABELS}),
        (label_sections, {}),
        (translation_sections, {"encoder_tokenizer": tokenizer, "shared_tokenizer": True, "multilingual": False}),
        (language_sections, {"tokenizer": tokenizer}),
        (token_sections, {}),
    ]
    built = {name: model | {"train_ds": section} for sections, model in models for name, section in sections.items()}
    return built | {"validation": {"labels": LABELS, "train_ds": one, "validation_ds": both, "test_ds": one}}


KINDS = [
    *("characters", "buckets", "concat", "lhotse", "lhotse weights", "input_cfg", "self_supervised"),
    *("speaker", "classification", "multi_label", "plugin"),
    *("plain translation", "tarred translation", "sentence", "l2r"),
    *("tokens", "token mix"),
]


def quoted(value):
    if isinstance(value, dict):
        return {key: quoted(item) for key, item in value.items()}
    return [quoted(item) for item in value] if isinstance(value, list) else str(value).replace("False", "false")


def marked(sample, context):
    return "transformed"


@pytest.mark.parametrize("kind", KINDS)
def test_quoted_values_give_the_same_batches(configs, kind):
    expected = list(td.from_config(configs[kind]))
    assert expected
    assert_same(list(td.from_config(quoted(configs[kind]))), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_every_supported_key_has_a_type(configs, kind, monkeypatch):
    supported, asked = set(), set()
    check, get = Section.check, Section.get
    monkeypatch.setattr(Section, "check", lambda self, known: supported.update(known.supported) or check(self, known))
    monkeypatch.setattr(Section, "get", lambda self, key, *default: asked.add(key) or get(self, key, *default))
    td.from_config(configs[kind])
    plugins_own = {"tars", "count", "backwards", "version", "note"}
    assert "batch_size" in supported
    assert (supported | asked) - plugins_own - TYPES.keys() == set()


@pytest.mark.parametrize("switch", ["false", "${oc.env:NOT_SET_ANYWHERE,false}", "no", "0"])
def test_a_translation_is_reversed_only_when_asked(configs, switch):
    def first_source(value):
        config = configs["tarred translation"]
        batch = next(
            iter(td.from_config(config | {"train_ds": config["train_ds"] | {"reverse_lang_direction": value}}))
        )
        return batch[0].tolist()

    assert first_source(switch) == first_source(False) != first_source(True) == first_source("true")


def test_a_plugin_gets_the_types_that_its_constructor_states(configs):
    section = configs["plugin"]["train_ds"] | {"count": "3", "backwards": "no", "version": "1.10", "note": "007"}
    dataset = td.from_config(section).dataset
    assert (dataset.count, dataset.backwards, dataset.version, dataset.note) == (3, False, "1.10", "007")
    with pytest.raises(td.ConfigError, match="count must be a whole number, got 'few'"):
        td.from_config(section | {"count": "few"})
    with pytest.raises(td.ConfigError, match="the kind 'heads' needs the key tars"):
        td.from_config(section | {"tars": None})


def test_plugins_join_the_kinds_and_replace_none(configs):
    section = configs["characters"]["train_ds"] | {"labels": LABELS}
    assert not isinstance(td.from_config(section | {"kind": "asr"}).dataset, Heads)
    with pytest.raises(td.ConfigError, match=r"there is no kind 'head'\. Did you mean 'heads'"):
        td.from_config(section | {"kind": "head"})


@pytest.mark.parametrize("kind", KINDS)
def test_the_callers_transform_and_collate_fn_are_used(configs, kind):
    batches = list(td.from_config(configs[kind], transform=marked, collate_fn=list))
    assert len(batches) == len(td.from_config(configs[kind]))
    assert set(flat(batches)) == {"transformed"}


@pytest.mark.parametrize("kind", KINDS)
def test_timeout_reaches_the_loader_and_verify_checksums_the_datasets(configs, kind):
    def settings(*overrides):
        loader = td.from_config(configs[kind], overrides=overrides)
        return loader._timeout, {source.dataset.verify_checksums for source in loader.dataset._sources().sources}

    assert settings() == (0, {True})
    assert settings("+train_ds.timeout='2.5'", "+train_ds.verify_checksums='false'") == (2.5, {False})


def test_a_transform_works_with_the_built_in_collation(configs):
    silenced = td.from_config(configs["lhotse"], transform=lambda sample, context: (sample[0] * 0, *sample[1:]))
    assert [batch[0].any().item() for batch in silenced] == [False, False]
    with pytest.raises(ValueError, match="collate_fn must be a function or None, got 'pad'"):
        td.from_config(configs["lhotse"], collate_fn="pad")


@pytest.mark.parametrize("use_lhotse", [False, True])
def test_every_validation_loader_gets_the_functions(configs, use_lhotse):
    overrides = [f"validation_ds.use_lhotse={use_lhotse}"]
    named = td.from_config(
        configs["validation"], "validation_ds", overrides=overrides, transform=marked, collate_fn=list
    )
    assert [flat(loader) for loader in named.values()] == [["transformed"] * 6] * 2


@pytest.mark.slow
def test_trainers_give_the_functions_to_all_sections(configs):
    peer("lightning")

    module = td.DataModule(configs["validation"], transform=marked, collate_fn=list)
    loaders = [module.train_dataloader(), *module.val_dataloader().values(), module.test_dataloader()]
    trainer = SimpleNamespace(limit_train_batches=1.0, callbacks=[])
    model = SimpleNamespace(cfg=OmegaConf.create(configs["validation"]), _trainer=trainer, _train_dl=None)
    td.attach_to_nemo(model, transform=marked, collate_fn=list)
    loaders += [model._train_dl, *model._validation_dl, model._test_dl]
    assert [flat(loader) for loader in loaders] == [["transformed"] * 6] * 8
