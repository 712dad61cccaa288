import random
import re
import sys

import pytest
import torch
from helpers import ROOT, WORDS, assert_resumes, assert_same, peer, run, torchrun
from servers import Http
from translators import LANGUAGES, own_pairs, tiny_model, translator

import tarred_datasets as td


class Numbers:
    pad_id, bos_id, eos_id = 9, 1, 2

    def text_to_ids(self, text):
        return [int(word) if word.isdecimal() else 3 for word in text.split()]


def pack(folder, sources, targets, **options):
    folder.mkdir(exist_ok=True)
    for name, lines in (("a.src", sources), ("a.tgt", targets)):
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
    td.pack_translation(folder / "a.src", folder / "a.tgt", folder / "pack", **{"tokenizer": Numbers()} | options)
    return folder / "pack"


def numbered(count, seed):
    """Line n has the token 10 + n a few times."""
    draw = random.Random(seed)
    return [" ".join([str(10 + number)] * draw.randint(1, 12)) for number in range(count)]


def test_a_batch_is_padded_as_transformers_takes_it(tmp_path):
    folder = pack(tmp_path, ["4 9 5", "6"], ["7", "300 8"])
    expected = {
        "input_ids": torch.tensor([[1, 4, 9, 5, 2], [1, 6, 2, 9, 9]]),
        "attention_mask": torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]),
        "labels": torch.tensor([[1, 7, 2, -100], [1, 300, 8, 2]]),
    }
    for data in (folder, f"{folder}/", folder / "metadata.json"):
        dataset = td.TranslationDataset(data, shuffle_n=0)
        assert_same(list(td.Loader(dataset, batch_size=2)), [expected])
        assert_same(dataset.collate_fn(list(dataset)), expected)


def test_a_remote_pack_gives_the_same_batches_through_workers(tmp_path):
    folder = pack(tmp_path, numbered(20, 0), numbered(20, 1), shard_tokens=100)
    expected = list(td.Loader(td.TranslationDataset(folder, with_index=True), batch_tokens=100))
    with Http(tmp_path) as server:
        dataset = td.TranslationDataset(f"{server.url}/pack", with_index=True, cache_dir=tmp_path / "cache")
        assert_same(list(td.Loader(dataset, batch_tokens=100, num_workers=2)), expected)


def test_a_released_pack_opens():
    dataset = td.TranslationDataset(ROOT / "tests/fixtures/translation_v1")
    assert [sample["labels"].tolist() for sample in (dataset[0], dataset[1])] == [[1, 6, 2], [1, 300, 8, 2]]


def test_a_transform_may_change_and_add_fields(tmp_path):
    def shorten(sample, context):
        return sample | {"labels": sample["labels"][:3].tolist(), "weight": 0.5}

    dataset = td.TranslationDataset(pack(tmp_path, ["4", "5"], ["6 7 8", "6"]), transform=shorten)
    (batch,) = td.Loader(dataset, batch_size=2, shuffle=False)
    assert (batch["labels"].tolist(), batch["weight"].tolist()) == ([[1, 6, 7], [1, 6, 2]], [0.5, 0.5])


def test_a_mix_keeps_to_batch_tokens_and_resumes(tmp_path):
    packs = [pack(tmp_path / str(seed), numbered(20, seed), numbered(20, seed + 2)) for seed in range(2)]
    mix = td.Mix(list(map(td.TranslationDataset, packs)))
    sizes = [batch["input_ids"].numel() + batch["labels"].numel() for batch in td.Loader(mix, batch_tokens=150)]
    assert 75 < max(sizes) <= 150
    assert_resumes(mix, batch_tokens=150)
    with pytest.raises(td.StateError):
        td.Loader(td.TranslationDataset(packs[0]), batch_size=2).load_state_dict(
            td.Loader(td.TranslationDataset(packs[1]), batch_size=2).state_dict()
        )
    with pytest.raises(ValueError, match="kind of batch"):
        td.Mix([td.TranslationDataset(packs[0]), td.TarredTranslationDataset(None, packs[1], None, None)])


@pytest.mark.parametrize("special_tokens", [None, "none"])
@pytest.mark.parametrize(("count", "world_size"), [(41, 1), (41, 3), (2, 3)])
@pytest.mark.parametrize("caps", [{"batch_tokens": 100}, {"batch_size": 1}])
def test_every_pair_comes_once_and_goes_back_to_its_line(tmp_path, special_tokens, count, world_size, caps):
    sources = ["" if number % 5 == 0 else line for number, line in enumerate(numbered(count, 0))]
    targets = [" " if number % 4 == 0 else line for number, line in enumerate(numbered(count, 1))]
    folder = pack(tmp_path, sources, targets, keep_all=True, special_tokens=special_tokens, shard_tokens=30)
    dataset, found = td.TranslationDataset(folder, with_index=True), []
    for rank in range(world_size):
        for batch in td.Loader(dataset, shuffle=False, equal_steps=False, rank=rank, world_size=world_size, **caps):
            sides = ([row[row >= 10].tolist() for row in batch[name]] for name in ("input_ids", "labels"))
            found += zip(batch["index"].tolist(), *sides, strict=True)
    ids = Numbers().text_to_ids
    assert sorted(found) == [(number, ids(sources[number]), ids(targets[number])) for number in range(count)]
    assert dataset.select([1])[0]["index"] == 1


def test_batches_by_size_come_in_the_order_of_the_lines(tmp_path):
    folder = pack(tmp_path, numbered(41, 0), numbered(41, 1), shard_tokens=30)
    loader = td.Loader(td.TranslationDataset(folder), batch_size=4, shuffle=False)
    assert torch.cat([batch["labels"][:, 1] for batch in loader]).tolist() == list(range(10, 51))


def test_a_config_section_with_data_names_it(tmp_path):
    packs = {name: str(pack(tmp_path / name, numbered(20, name), numbered(20, 0))) for name in ("fr", "de")}
    data = {"fr": {"data": packs["fr"], "weight": 3}, "de": {"data": packs["de"], "weight": 1}}
    section = {"kind": "translation", "data": data, "batch_tokens": 100}
    config = {"train_ds": section, "test_ds": section | {"data": packs["de"], "with_index": "true"}}
    mix = td.Mix({name: td.TranslationDataset(path) for name, path in packs.items()}, [3, 1])
    assert_same(list(td.from_config(config)), list(td.Loader(mix, batch_tokens=100)))
    expected = td.Loader(td.TranslationDataset(packs["de"], with_index=True), batch_tokens=100, shuffle=False)
    assert_same(list(td.from_config(config, "test_ds")), list(expected))
    with pytest.raises(td.ConfigError, match="'length' is not a known key"):
        td.from_config(section | {"length": 8})


def test_an_index_that_could_name_the_wrong_line_is_refused(tmp_path):
    folder = pack(tmp_path, ["4", "", "5"], ["6", "7", "8"])
    with pytest.raises(td.ConfigError, match=r"left out: {'empty': 1}.*keep_all=True"):
        td.TranslationDataset(folder, with_index=True)
    with pytest.raises(ValueError, match='needs on_error="raise"'):
        td.TranslationDataset(folder, with_index=True, on_error="skip")


def test_other_data_is_refused(tmp_path):
    with pytest.raises(td.ConfigError, match="packed text data, which TranslationDataset does not read"):
        td.TranslationDataset(ROOT / "tests/fixtures/text_v1")
    with pytest.raises(td.ManifestError, match=r"metadata\.json"):
        td.TranslationDataset(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LANGUAGES)
def test_batches_and_losses_are_those_of_transformers_and_of_each_pair_alone(tmp_path, kind):
    tokenizer, draw = translator(kind, tmp_path / "tokenizer"), random.Random(0)
    sources, targets = ([" ".join(draw.sample(WORDS, draw.randint(1, 6))) for _ in range(5)] for _ in range(2))
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES[kind], strict=True))
    folder = pack(tmp_path, sources, targets, tokenizer=tokenizer, src_prefix="coast ", **languages)
    (batch,) = td.Loader(td.TranslationDataset(folder), batch_size=5, shuffle=False)

    model = tiny_model(kind, tokenizer)
    pairs = own_pairs(kind, tmp_path / "tokenizer", [f"coast {source}" for source in sources], targets)
    expected = peer("transformers").DataCollatorForSeq2Seq(tokenizer, model)(pairs)
    assert_same(batch, {name: expected[name] for name in ("input_ids", "attention_mask", "labels")})
    assert_same(model(**batch).loss, model(**expected).loss)

    alone = [{name: torch.tensor([ids]) for name, ids in pair.items()} for pair in pairs]
    total = sum(model(**pair).loss * pair["labels"].numel() for pair in alone)
    torch.testing.assert_close(model(**batch).loss, total / sum(pair["labels"].numel() for pair in alone))
    assert (batch["labels"] == -100).any()
    assert not batch["attention_mask"].all()


@pytest.mark.slow
@pytest.mark.parametrize("nemo_layout", [False, True])
def test_nemos_classes_take_a_transformers_tokenizer(tmp_path, nemo_layout):
    nllb, marian = (translator(kind, tmp_path / kind) for kind in ("nllb", "marian"))
    options = {"tokenizer": nllb, "src_lang": "deu_Latn", "tgt_lang": "fra_Latn", "nemo_layout": nemo_layout}
    (metadata,) = pack(tmp_path, ["coast", "bridge coast"], ["bridge coast", "coast"], **options).glob("metadata*")
    dataset = td.TarredTranslationDataset(None, metadata, nllb, nllb)
    source, source_mask, *_, labels = next(iter(td.Loader(dataset, batch_size=None if nemo_layout else 2)))
    assert source[source_mask == 0].unique().tolist() == [nllb.pad_token_id]
    if not nemo_layout:
        with pytest.raises(td.ConfigError, match="packed with another tgt tokenizer"):
            td.TarredTranslationDataset(None, metadata, nllb, marian)

    output = tiny_model("nllb", nllb)(source, source_mask, labels=labels)
    assert nllb.pad_token_id in labels
    torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits.mT, labels))


@pytest.mark.slow
def test_the_docs_train_t5_and_score_it_alike_on_one_rank_and_on_two(tmp_path, monkeypatch):
    peer("transformers")
    peer("sacrebleu")
    train, score = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/text.md").read_text(), re.DOTALL | re.MULTILINE)
    (tmp_path / "manifests").symlink_to(ROOT / "manifests")
    (tmp_path / "alone.py").write_text(train + score)
    (tmp_path / "ranks.py").write_text(f"import torch\ntorch.distributed.init_process_group('gloo')\n{score}")
    monkeypatch.chdir(tmp_path)
    (alone,) = re.findall(r"BLEU = (\S+)", run(sys.executable, "alone.py").stdout)
    assert float(alone) > 25
    assert re.findall(r"BLEU = (\S+)", torchrun(2, "ranks.py").stdout) == [alone] * 2
