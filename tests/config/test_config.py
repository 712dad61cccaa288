import itertools
import json
import logging
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    LABELS,
    RATE,
    ROOT,
    assert_resumes,
    assert_same,
    corpus,
    encode,
    flat,
    noise,
    peer,
    steps,
    tarred,
    tone,
    train_tokenizer,
    write_lines,
    write_tar,
)
from omegaconf import OmegaConf

import tarred_datasets as td


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """Three datasets of 12, 6 and 5 clips, of 1, 2 and 3 sixteenths of a second."""
    sizes = [[7, 5], [6], [5]]
    return [
        corpus(tmp_path_factory.mktemp("c"), own, seconds=lambda _, n=n: (n + 1) / 16) for n, own in enumerate(sizes)
    ]


def files(*parts, wrap=lambda path: path):
    paths = {
        "manifest_filepath": [wrap(str(p.manifest)) for p in parts],
        "tarred_audio_filepaths": [wrap(str(p.manifest.parent)) for p in parts],
    }
    return paths if len(parts) > 1 else {key: value[0] for key, value in paths.items()}


def section(*parts, wrap=lambda path: path, **keys):
    return {"is_tarred": True, "sample_rate": RATE, "labels": LABELS, "batch_size": 4} | files(*parts, wrap=wrap) | keys


def origins(batches):
    """The dataset that each clip of each batch came from."""
    return [(batch[1] // 1000 - 1).tolist() for batch in batches]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "manifests").symlink_to(ROOT / "manifests")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(ROOT / "examples/configs/prepare.py"))
    return folder


@pytest.mark.parametrize(
    ("name", "fields", "validation"),
    [
        ("asr_char", 4, 8),
        ("asr_bpe", 4, 16),
        ("asr_bucketed", 4, None),
        ("asr_multilingual", 4, None),
        ("speaker", 4, 16),
        ("translation", 5, 10),
        ("language_model", 3, 40),
    ],
)
def test_the_example_configs_run(prepared, monkeypatch, name, fields, validation):
    monkeypatch.chdir(prepared)
    config = ROOT / f"examples/configs/{name}.yaml"
    loader = td.from_config(config)
    assert [len(batch) for batch in loader] == [fields] * len(loader)
    if validation:
        built = td.from_config(config, "validation_ds")
        loaders = built.values() if isinstance(built, dict) else [built]
        assert sum(len(batch[0]) for loader in loaders for batch in loader) == validation


def test_plan_shows_how_each_key_was_understood(prepared):
    command = ["plan", ROOT / "examples/configs/asr_char.yaml", "--world-size=2", "+model.train_ds.val_loss_idx=0"]
    shown = [" ".join(line.split()) for line in tarred(*command, cwd=prepared).stdout.splitlines()]
    assert {"batch_size used: 16", "val_loss_idx has no effect here", "kind inferred: 'asr'"} <= set(shown)
    assert shown[-1].startswith("1 5 76 ")
    report = json.loads(tarred("plan", ROOT / "examples/configs/translation.yaml", "--json", cwd=prepared).stdout)
    assert report["ranks"][0]["steps"] == report["ranks"][0]["samples"] > 1


@pytest.mark.parametrize(
    ("keys", "void"),
    [
        ({"use_lhotse": True, "bucket_duration_bins": [9], "bucket_batch_size": [2]}, "batch_size"),
        ({"use_lhotse": True, "quadratic_duration": 15}, "quadratic_duration"),
        ({"is_concat": True, "concat_sampling_probabilities": [1.0]}, "concat_sampling_probabilities"),
    ],
)
def test_a_key_that_another_makes_void_is_not_reported_as_used(parts, tmp_path, keys, void):
    own = section(parts[0], batch_size=4) | keys
    if "is_concat" in keys:
        own |= {key: [own[key]] for key in ("manifest_filepath", "tarred_audio_filepaths")}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"train_ds": own}))
    account = json.loads(tarred("plan", tmp_path / "c.yaml", "--json").stdout)["keys"]
    assert account[void] == "has no effect here"


def test_a_whole_model_file_needs_only_what_the_section_uses(parts, tmp_path, caplog):
    own = section(parts[0], labels="${model.labels}", sample_rate=None, batch_size="???", return_sample_id=True)
    own |= {"val_loss_idx": "???", "bucketing_strategy": "synced_randomized", "normalize": True, "shard_strategy": "x"}
    model = {
        "labels": LABELS,
        "sample_rate": RATE,
        "train_ds": own,
        "test_ds": {"manifest_filepath": None},
        "lr": "${sum:1,2}",
    }
    whole = {"defaults": ["_self_"], "name": "???", "model": model | {"encoder": {"_target_": "this.Zen"}}}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(whole).replace("\n", "\r\n"), encoding="utf-16")
    with pytest.raises(td.ConfigError, match=r"model.train_ds of .*c.yaml: batch_size is still \?\?\?"):
        td.from_config(tmp_path / "c.yaml")

    tree, expected = OmegaConf.create(whole), [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10, 11]]
    for config, prefix in [
        (tmp_path / "c.yaml", "model.train_ds."),
        (whole, "train_ds."),
        (tree.model, "train_ds."),
        (tree.model.train_ds, ""),
    ]:
        with caplog.at_level(logging.INFO, "tarred_datasets"):
            assert (
                steps(td.from_config(config, overrides=[f"{prefix}batch_size=5", f"+{prefix}shuffle=false"]))
                == expected
            )
    assert len(caplog.messages) == 4
    assert caplog.messages[-1].endswith("no effect here: val_loss_idx, bucketing_strategy, normalize, shard_strategy")
    assert (OmegaConf.to_container(tree), "this" in sys.modules) == (whole, False)
    with pytest.warns(UserWarning, match="manifest_filepath is null"):
        assert td.from_config(whole, "test_ds") is None
    with pytest.raises(td.ConfigError, match="names no key"):
        td.from_config(whole, overrides=["model.trainds.batch_size=2"])
    with pytest.raises(td.ConfigError, match="Did you mean 'train_ds'"):
        td.from_config(whole, "train")


@pytest.mark.parametrize(
    ("keys", "model", "message"),
    [
        ({"max_duraton": 1}, {}, "'max_duraton' is not a known key. Did you mean 'max_duration'"),
        ({"batch_size": 0}, {}, "batch_size must be a whole number"),
        ({"use_lhotse": True, "concatenate_samples": True}, {}, "concatenate_samples=True would change the data"),
        ({"use_lhotse": True, "rir_enabled": True}, {}, "rir_enabled needs rir_path"),
        ({"use_lhotse": True, "input_cfg": [{"type": "txt_pair"}]}, {}, "'txt_pair' is not supported"),
        ({"kind": "speker"}, {}, "Did you mean 'speaker'"),
        ({}, {"tokenizer": {"type": "yttm"}}, "Pass tokenizer="),
        ({}, {"tokenizer": {"type": "bpe", "dir": "nowhere"}}, "'nowhere/tokenizer.model' does not exist"),
    ],
)
def test_nothing_is_ignored_in_silence(parts, keys, model, message):
    with pytest.raises(td.ConfigError, match=r"^In (train_ds|tokenizer|source)") as caught:
        td.from_config(model | {"train_ds": section(parts[0], **keys)})
    assert message in str(caught.value)


def test_quoted_numbers_and_switches_mean_what_they_say(parts, monkeypatch):
    monkeypatch.setenv("SIZE", "5")
    quoted = {"batch_size": "${oc.env:SIZE}", "shuffle": "false", "max_duration": "0.1", "return_sample_id": "True"}
    assert steps(td.from_config(section(parts[0], **quoted)))[0] == [0, 1, 2, 3, 4]
    with pytest.raises(td.ConfigError, match="max_duration must be a number, got '16,7'"):
        td.from_config(section(parts[0], max_duration="16,7"))


@pytest.mark.slow
def test_tokenizers_come_from_a_folder_or_an_archive(parts, tmp_path):
    model = train_tokenizer(tmp_path)
    config = {"train_ds": section(parts[0], labels=[], shuffle=False, use_start_end_token=False)}
    inside = config | {"tokenizer": {"dir": "/gone", "type": "bpe", "model_path": "nemo:ab_tokenizer.model"}}
    write_tar(
        tmp_path / "a.nemo",
        {"./model_config.yaml": yaml.safe_dump(inside).encode(), "./ab_tokenizer.model": model.read_bytes()},
    )
    expected = list(td.from_config(config, tokenizer=td.SentencePieceTokenizer(model)))
    assert td.SentencePieceTokenizer(model).ids_to_text(expected[0][2][1, : expected[0][3][1]]) == "bridge"
    for given in (config | {"tokenizer": {"dir": str(tmp_path), "type": "bpe"}}, tmp_path / "a.nemo"):
        assert_same(list(td.from_config(given)), expected)
    peer("transformers")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nam\n##ber\n")
    assert td.from_config(config | {"tokenizer": {"dir": str(tmp_path), "type": "wpe"}}).dataset[0][2].tolist() == [
        4,
        5,
    ]


@pytest.mark.parametrize("strategy", ["fixed_order", "synced_randomized", "fully_randomized"])
def test_buckets_on_disk_are_read_whole_with_their_own_sizes(parts, strategy):
    keys = {"batch_size": 1, "bucketing_batch_size": 1, "bucketing_weights": [2, 1, 1], "bucketing_strategy": strategy}
    config = section(*parts, wrap=lambda path: [path], **keys)
    loaders, orders = [td.from_config(config, rank=rank, world_size=2) for rank in range(2)], []
    for _ in range(6):
        ranks = [origins(loader) for loader in loaders]
        assert np.bincount(flat(ranks)).tolist() == [24, 6, 5]
        assert all(len(set(batch)) == 1 and len(batch) <= 4 - batch[0] for rank in ranks for batch in rank)
        assert len(ranks[0]) == len(ranks[1]) == len(loaders[0]) < 10
        orders.append([tuple(bucket for bucket, _ in itertools.groupby(flat(rank))) for rank in ranks])
    assert all(sorted(order) == [0, 1, 2] for epoch in orders for order in epoch)
    assert (len({first for first, _ in orders}) == 1) == (strategy == "fixed_order")
    assert any(first != second for first, second in orders) == (strategy == "fully_randomized")
    head = origins([next(iter(loaders[0])), next(iter(loaders[1]))])
    resumed = td.from_config(config)
    resumed.load_state_dict(json.loads(json.dumps(loaders[0].state_dict())))
    assert np.bincount(flat(head + origins(resumed))).tolist() == [24, 6, 5]


@pytest.mark.parametrize(
    ("keys", "shares"),
    [
        ({"is_concat": False}, [12, 6, 5]),
        ({"concat_sampling_temperature": 1, "concat_sampling_scale": 2}, [24, 12, 10]),
        ({}, [9, 7, 7]),
        ({"concat_sampling_technique": "random", "concat_sampling_probabilities": [0.1, 0.1, 0.8]}, [2, 2, 19]),
        ({"concat_sampling_technique": "round-robin"}, [8, 8, 7]),
    ],
    ids=str,
)
def test_concatenation(parts, keys, shares):
    assert np.bincount(flat(origins(td.from_config(section(*parts, **{"is_concat": True} | keys))))).tolist() == shares


def test_validation_sets_are_named_loose_and_scored_once_in_equal_steps(tmp_path):
    for index in range(9):
        (tmp_path / f"{index}.wav").write_bytes(encode(noise(100 + index, index, channels=2)))
    lines = [{"audio_filepath": f"{index}.wav", "duration": None, "text": "a"} for index in range(9)]
    manifests = [str(write_lines(tmp_path / name, lines)) for name in ("dev-clean.json", "dev-other.json")]
    own = {"manifest_filepath": manifests, "batch_size": 3, "max_utts": 7, "channel_selector": 1}
    config = {"sample_rate": RATE, "labels": LABELS, "validation_ds": own}
    ranks = [td.from_config(config, "validation_ds", rank=rank, world_size=2) for rank in range(2)]
    assert list(ranks[0]) == ["dev-clean", "dev-other"]
    batches = [list(named["dev-other"]) for named in ranks]
    assert [[(batch[1] - 100).tolist() for batch in rank] for rank in batches] == [[[0, 1, 2], [3]], [[4, 5], [6]]]
    assert_same(batches[1][1][0][0], torch.from_numpy(noise(106, 6, channels=2)[:, 1]))
    (tmp_path / "6.wav").unlink()
    with pytest.raises(td.ShardError, match=r"dev-other.json, line 7: '6.wav' cannot be opened"):
        list(ranks[1]["dev-other"])


def test_label_kinds_are_inferred_and_validation_shares_the_training_labels(tmp_path):
    train, valid = (
        corpus(tmp_path / own, [len(own)], extra=lambda i, own=own: {"label": own[i]}) for own in ("cab", "c")
    )
    config = {
        name: section(data, labels=None, shuffle=False)
        for name, data in (("train_ds", train), ("validation_ds", valid))
    }
    speaker, plain = (
        config | {"decoder": {"_target_": f"a.{name}"}} for name in ("SpeakerDecoder", "ConvASRDecoderClassification")
    )
    assert [len(set(next(iter(td.from_config(model)))[1].tolist())) for model in (speaker, plain)] == [1, 3]
    assert next(iter(td.from_config(speaker, "validation_ds")))[2].tolist() == [2]
    assert next(iter(td.from_config(config, overrides=["train_ds.kind=multi_label"])))[2].tolist() == [[2], [0], [1]]
    with pytest.raises(td.ConfigError, match="the classes are those of train_ds"):
        td.from_config(speaker, "validation_ds", overrides=["train_ds.manifest_filepath=???"])
    write_lines(train.manifest, [{key: value for key, value in line.items() if key != "text"} for line in train.lines])
    with pytest.raises(td.ConfigError, match="has labels and no text"):
        td.from_config(config, labels=["a"])


def test_multi_label_validation_numbers_the_classes_as_training_does(tmp_path):
    labels = ["b,d", "c", "a"]
    train = corpus(tmp_path / "t", [3], seconds=lambda i: (i + 1) / 8, extra=lambda i: {"label": labels[i]})
    valid = corpus(tmp_path / "v", [1], extra=lambda i: {"label": "d,c"})
    config = {
        "train_ds": section(train, labels=None, delimiter=",", max_duration=0.3),
        "validation_ds": section(valid, labels=None, delimiter=","),
    }
    assert td.from_config(config).dataset.labels == ["b", "c", "d"]
    assert next(iter(td.from_config(config, "validation_ds")))[2].tolist() == [[2, 1]]
    listed = td.from_config(config, "validation_ds", overrides=["train_ds.labels=[d,c,b]"])
    assert next(iter(listed))[2].tolist() == [[0, 1]]


def test_every_validation_set_gets_a_name_of_its_own(parts):
    named = td.from_config({"test_ds": section(*parts, name=["dev", "dev", "dev_1"])}, "test_ds")
    assert [len(loader.dataset) for loader in named.values()] == [12, 6, 5]
    with pytest.warns(UserWarning, match="name has 2 entries for 3 sets"):
        assert len(td.from_config({"test_ds": section(*parts, name=["a", "b"])}, "test_ds")) == 3


def test_tars_that_is_tarred_leaves_unread_are_warned_of(parts):
    with pytest.warns(UserWarning, match="tarred_audio_filepaths is ignored.*set is_tarred to true"):
        td.from_config(section(parts[0], is_tarred=False))


def test_a_section_that_is_no_mapping_is_not_taken_for_null(parts):
    with pytest.raises(td.ConfigError, match="validation_ds must hold keys and values, or be null, but is a list"):
        td.from_config({"validation_ds": [section(parts[0]), section(parts[1])]}, "validation_ds")


def test_an_override_of_the_models_own_key_needs_no_prefix(parts):
    config = {"model": {"sample_rate": RATE, "train_ds": section(parts[0], sample_rate=None)}}
    assert td.from_config(config, overrides=["sample_rate=8000"]).dataset.featurizer.sample_rate == 8000


def source(part, **keys):
    return {"type": "nemo_tarred"} | files(part) | keys


@pytest.mark.parametrize("form", ["input_cfg", "concat", "buckets"])
def test_validation_ignores_weights_and_an_emptied_source_is_left_out(parts, form):
    config = {
        "input_cfg": section(parts[0], use_lhotse=True, manifest_filepath="???", input_cfg=[source(p) for p in parts]),
        "concat": section(*parts, is_concat=True),
        "buckets": section(
            *parts, wrap=lambda path: [path], bucketing_weights=[3, 1, 1], bucketing_batch_size=[9, 2, 1], batch_size=1
        ),
    }[form]
    assert np.bincount(flat(origins(td.from_config(config, "validation_ds")))).tolist() == [12, 6, 5]
    with pytest.warns(UserWarning, match="A source is left out"):
        batches = origins(td.from_config(config | {"min_duration": 0.1}, "retrieval_train_ds"))
    assert (set(flat(batches)), max(map(len, batches))) == ({1, 2}, 2 if form == "buckets" else 4)
    with pytest.raises(td.ManifestError, match="leave no sample of any source"), pytest.warns(UserWarning):
        td.from_config(config | {"min_duration": 9})


def test_sections_are_found_by_name_and_dicts_in_overrides_merge(parts, tmp_path):
    tree = OmegaConf.create({"train_ds": section(parts[0]), "validation_ds": section(parts[1])})
    assert [len(td.from_config(given, "validation_ds").dataset) for given in (tree.train_ds, tree.validation_ds)] == [
        6,
        6,
    ]
    assert td.from_config(tree, overrides=["++train_ds={batch_size:2,drop_last:true}"]).batch_size == 2
    with pytest.raises(td.ConfigError, match=r"no section 'foo\.train_ds'"):
        td.from_config(tree, "foo.train_ds")
    (tmp_path / "bad.yaml").write_text("- [")
    for keys in ({"use_lhotse": True, "input_cfg": str(tmp_path / "bad.yaml")}, {"shuffle_n": "x"}):
        with pytest.raises(td.ConfigError, match=r"bad\.yaml is not a readable|shuffle_n must be"):
            td.from_config(section(parts[0], **keys))


def test_lhotse_groups_weights_and_tags(parts, tmp_path):
    inner = [source(parts[1], weight=1), source(parts[2], weight=4, tags={"lang": "b"})]
    (tmp_path / "inner.yaml").write_text(yaml.safe_dump(inner))
    sources = [source(parts[0], weight=5), {"type": "group", "weight": 18, "input_cfg": str(tmp_path / "inner.yaml")}]
    config = {
        "use_lhotse": True,
        "batch_duration": 1,
        "input_cfg": [item | {"tags": {"lang": "a"}} for item in sources],
    }
    one = SimpleNamespace(text_to_ids=lambda text: [1], vocab_size=10, bos_id=5)
    tokenizer = td.AggregateTokenizer({"a": one, "b": one})
    batches = list(td.from_config(config | {"reweight_temperature": [1, 0.5]}, tokenizer=tokenizer))
    assert np.bincount(flat(origins(batches))).tolist() == [5, 6, 12]
    assert flat([batch[2].tolist() for batch in batches]) == [11 if n == 2 else 1 for n in flat(origins(batches))]
    assert batches[0][1].dtype == torch.int32
    weighted = section(*parts[:2], wrap=lambda path: [path], use_lhotse=True)
    assert td.from_config(weighted).dataset.shares == [12, 6]
    weighted["manifest_filepath"] = [[path, 1] for (path,) in weighted["manifest_filepath"]]
    assert td.from_config(weighted).dataset.shares == [9, 9]


def test_lhotse_filters_and_buckets_count_what_they_drop(tmp_path):
    data = corpus(tmp_path, [12], seconds=lambda i: (i + 1) / 8, extra=lambda i: {"other": "a" * (1 + i % 6)})
    keys = {
        "text_field": "other",
        "min_tokens": 2,
        "max_tokens": 5,
        "max_tps": 7.9,
        "shuffle": False,
        "use_lhotse": True,
    }
    loader = td.from_config(section(data, bucket_duration_bins=[1, 1.25], bucket_batch_size=[1, 2], **keys))
    assert loader.stats.filtered == {"min_tokens": 2, "max_tokens": 2, "max_tps": 4, "fits_no_bucket": 1}
    assert [batch[3].tolist() for batch in loader] == [[2], [4, 3]]


def test_lhotse_augmentation(tmp_path):
    for name, audio in {"a": tone(1), "n": noise(3000), "r": np.array([0, 0.5, 0, 0.25])}.items():
        (tmp_path / f"{name}.wav").write_bytes(encode(audio, subtype="FLOAT"))
        write_lines(tmp_path / f"{name}.json", [{"audio_filepath": f"{name}.wav", "duration": len(audio) / RATE}] * 20)
    recordings = write_lines(tmp_path / "r.jsonl", [{"id": "r", "sources": [{"type": "file", "source": "r.wav"}]}])
    base = {"use_lhotse": True, "manifest_filepath": str(tmp_path / "a.json"), "labels": LABELS, "batch_size": 20}
    clean = torch.from_numpy(tone(1))

    def hear(**keys):
        return next(iter(td.from_config(base | keys)))

    assert set(hear(perturb_speed=True)[1].tolist()) == {14545, 16000, 17777}
    assert_same(hear(truncate_duration=0.25, truncate_offset_type="end", max_duration=0.5)[0][0], clean[-4000:])
    added = hear(noise_path=str(tmp_path / "n.json"), noise_snr=[10, 10], noise_mix_prob=1)[0][0] - clean
    assert (clean.square().mean() / added[-3000:].square().mean()).item() == pytest.approx(10, rel=0.02)
    wet = np.convolve(clean, [0.5, 0, 0.25])[:RATE]
    assert np.allclose(
        hear(rir_enabled=True, rir_path=str(recordings), rir_prob=1)[0][0], wet * tone(1).std() / wet.std(), atol=1e-3
    )


def test_text_sections_mix_languages_clean_and_ask_for_what_they_cannot_load(tmp_path):
    tokenizer = train_tokenizer(tmp_path, pad_id=3, vocab_size=45, user_defined_symbols=["<de>", "<fr>"])
    text = tmp_path / "a.txt"
    text.write_text("amber\n" * 7 + "dune " * 99)
    packed = td.pack_translation(text, text, tmp_path / "mt", tokenizer=tokenizer, nemo_layout=True, tokens_in_batch=8)
    model = {"multilingual": True, "tgt_language": ["fr", "de"], "shared_tokenizer": True}
    model["encoder_tokenizer"] = {"library": "sentencepiece", "tokenizer_model": str(tokenizer)}
    model["train_ds"] = {"use_tarred_dataset": True, "metadata_file": [packed.metadata] * 2, "n_preproc_jobs": -2}
    assert sorted(int(batch[0][0, 0]) for batch in td.from_config(model)) == [4] * 8 + [5] * 8
    plain = {
        "src_file_name": str(text),
        "tgt_file_name": str(text),
        "clean": True,
        "max_seq_length": 50,
        "num_samples": -1,
    }
    loader = td.from_config(plain, tokenizer=td.SentencePieceTokenizer(tokenizer))
    assert (len(loader.dataset), loader.stats.filtered) == (7, {"max_tokens": 1})
    assert_resumes(loader.dataset, batch_tokens=30)
    with pytest.raises(td.ConfigError, match="'yttm' tokenizer cannot be loaded"):
        td.from_config(model, overrides=["encoder_tokenizer.library=yttm"])


@pytest.mark.slow
def test_feature_modules_on_request(parts):
    peer("torchaudio")
    config = {"preprocessor": {"_target_": "x.AudioToMelSpectrogramPreprocessor", "features": 20, "stft_conv": False}}
    config["spec_augment"] = {"freq_masks": 9, "freq_width": 9}
    assert [type(module) for module in td.features_from_config(config)] == [
        td.AudioToMelSpectrogramPreprocessor,
        td.SpectrogramAugmentation,
    ]
    for name, masked in (("train_ds", True), ("validation_ds", False)):
        features = next(iter(td.from_config(config | {name: section(parts[0], features=True)}, name)))[0]
        assert (features.shape, bool((features[:, :, :6] == 0).all(2).any())) == ((4, 20, 16), masked)


@pytest.mark.slow
def test_a_data_module_trains_validates_and_resumes(parts, tmp_path):
    lightning, seen = peer("lightning"), []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.extend(batch[4].tolist())
            return self.weight

        def validation_step(self, batch):
            self.log("clips", float(len(batch[0])), reduce_fx="sum", batch_size=1)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    config = {"train_ds": section(parts[0], return_sample_id=True), "validation_ds": section(parts[2])}
    for limit, size, checkpoint in (
        ({"max_steps": 1}, 4, None),
        ({"max_epochs": 1, "max_steps": 9}, 3, tmp_path / "a.ckpt"),
    ):
        trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, **limit)
        trainer.fit(Module(), td.DataModule(config, overrides=[f"train_ds.batch_size={size}"]), ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert (sorted(seen), trainer.callback_metrics["clips"]) == (list(range(12)), 5)


@pytest.mark.parametrize("name", ["train_ds", "test_ds"])
def test_features_are_padded_or_cropped_in_every_section(parts, name):
    def features(frames):
        fitting = {"_target_": "x.CropOrPadSpectrogramAugmentation", "audio_length": frames} if frames else None
        config = {"labels": LABELS, "preprocessor": {"features": 20, "dither": 0}, "crop_or_pad_augment": fitting}
        return next(iter(td.from_config(config | {name: section(parts[0], features=True)}, name)))[:2]

    whole, padded, cropped = features(None)[0], features(21), features(5)
    assert padded[0].equal(torch.nn.functional.pad(whole, (2, 3)))
    assert (padded[1].tolist(), cropped[1].tolist()) == ([21] * 4, [5] * 4)
    for row, part in zip(whole, cropped[0], strict=True):
        assert any(row[:, start : start + 5].equal(part) for start in range(12))
    assert cropped[0].equal(features(5)[0])
