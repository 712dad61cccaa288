"""The rows and batches of TokenDataset, and the guarantees for them."""

import itertools
import json
import pickle

import numpy as np
import pytest
import servers
import torch
from helpers import assert_resumes, assert_same, command, flat, peer, train_tokenizer, write_lines
from made_up import Cluster, force_large
from numbered_tokens import all_of, numbered_documents, rows_in, small_blocks, tokens_in, write_pickles
from torch.utils.data import DataLoader

import tarred_datasets as td
from tarred_datasets.catalogs.tokens import rows as token_rows

DOCUMENTS = numbered_documents(240)
both_packings = pytest.mark.parametrize("packing", ["concat", "documents"])


@pytest.fixture
def data(tmp_path):
    return write_pickles(tmp_path / "data", DOCUMENTS)


def loose(tmp_path, value):
    (tmp_path / "one.pkl").write_bytes(pickle.dumps(value))
    return tmp_path / "one.pkl"


def lists(sample):
    return {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in sample.items()}


def test_concatenated_rows_run_across_documents_and_the_last_is_padded(tmp_path):
    dataset = td.TokenDataset(loose(tmp_path, [[1, 2, 3], [4, 5], [6]]), 4, pad_id=9)
    assert lists(next(iter(td.Loader(dataset, batch_size=2, shuffle=False)))) == {
        "input_ids": [[1, 2, 3, 4], [5, 6, 9, 9]],
        "position_ids": [[0, 1, 2, 3], [0, 1, 2, 3]],
        "labels": [[1, 2, 3, 4], [5, 6, -100, -100]],
    }


def test_documents_restart_their_positions_and_only_a_long_one_is_cut(tmp_path):
    path = loose(tmp_path, [[1, 2, 3], [4, 5, 6, 7, 8, 9, 10, 11, 12, 13], [0, 14]])
    dataset = td.TokenDataset(path, 6, packing="documents", cu_seqlens=True)
    batch = next(iter(td.Loader(dataset, batch_size=3, shuffle=False)))
    assert batch["input_ids"].dtype == torch.int64 and batch["cu_seq_lens_q"].dtype == torch.int32
    assert lists(batch) == {
        "input_ids": [[1, 2, 3, 0, 0, 0], [4, 5, 6, 7, 8, 9], [10, 11, 12, 13, 0, 14]],
        "position_ids": [[0, 1, 2, 0, 1, 2], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 0, 1]],
        "labels": [[-100, 2, 3, -100, -100, -100], [-100, 5, 6, 7, 8, 9], [-100, 11, 12, 13, -100, 14]],
        "cu_seq_lens_q": [0, 3, 6, 12, 16, 18],
        "cu_seq_lens_k": [0, 3, 6, 12, 16, 18],
        "max_length_q": 6,
        "max_length_k": 6,
    }


@both_packings
@pytest.mark.parametrize("length", [3, 5, 64])
def test_masked_tokens_are_no_labels_wherever_a_row_cuts_them(tmp_path, packing, length):
    chats = [
        {"input_ids": own, "labels": [-100 if token % 7 < 3 else token for token in own]} for own in DOCUMENTS[:30]
    ]
    dataset = td.TokenDataset(loose(tmp_path, chats), length, packing=packing)
    for batch in td.Loader(dataset, batch_size=4):
        ids = batch["input_ids"]
        is_label = (ids % 7 >= 3) & ((batch["position_ids"] > 0) | (packing == "concat"))
        assert torch.equal(batch["labels"], torch.where(is_label, ids, -100))


def test_overlong_documents_can_be_dropped_and_are_counted(data):
    dataset = td.TokenDataset(data, 32, packing="documents", overlong="drop")
    kept = [own for own in DOCUMENTS if len(own) <= 32]
    assert tokens_in(Cluster(dataset, batch_size=4).run()) == all_of(kept)
    assert dataset.stats.filtered == {"overlong_documents": len(DOCUMENTS) - len(kept)}


@both_packings
@pytest.mark.parametrize("plan", ["one block", "blocks", "windows"])
def test_each_epoch_has_each_token_once_in_other_rows(data, monkeypatch, packing, plan):
    if plan != "one block":
        small_blocks(monkeypatch)
    if plan == "windows":
        force_large(monkeypatch, 16)
    dataset = td.TokenDataset(data, 64, packing=packing)
    cluster = Cluster(dataset, 3, batch_size=2)
    epochs = [cluster.run(), cluster.run(), Cluster(dataset, 3, batch_size=2, seed=5).run()]
    for steps in epochs:
        assert len(steps) == len(cluster.loaders[0])
        assert len(rows_in(steps)) == len(dataset) and tokens_in(steps) == all_of(DOCUMENTS)
    for one, other in itertools.combinations((set(rows_in(steps)) for steps in epochs), 2):
        mixed = {row for row in one if packing == "concat" or row[-1] - row[0] != 63}  # Not a cut document alone.
        assert len(mixed & other) < len(mixed) / 2
    assert rows_in(Cluster(dataset, 3, batch_size=2).run()) == rows_in(epochs[0])


def test_documents_that_fit_stay_whole_and_rows_are_99_percent_full(tmp_path):
    documents = numbered_documents(3000, median=60)
    dataset = td.TokenDataset(write_pickles(tmp_path, documents, per_member=500), 512, packing="documents")
    pieces = set()
    for batch in td.Loader(dataset, batch_size=64):
        ids, starts = batch["input_ids"].flatten(), batch["position_ids"].flatten().eq(0).nonzero()[1:, 0]
        pieces |= {tuple(piece.tolist()) for piece in ids.tensor_split(starts) if piece[0]}
    assert pieces == {tuple(own[at : at + 512]) for own in documents for at in range(0, len(own), 512)}
    assert len(all_of(documents)) / (len(dataset) * 512) > 0.99


@both_packings
def test_unshuffled_rows_are_those_that_indexing_gives_in_every_epoch(data, packing):
    dataset = td.TokenDataset(data, 64, packing=packing)
    loader = td.Loader(dataset, batch_size=1, shuffle=False)
    indexed = [dataset[at]["input_ids"].tolist() for at in range(len(dataset))]
    assert [[batch["input_ids"][0].tolist() for batch in loader] for _ in range(2)] == [indexed, indexed]


@both_packings
def test_it_resumes_bit_for_bit_at_every_step(data, packing):
    assert_resumes(td.TokenDataset(data, 200, packing=packing), batch_size=4, rank=1, world_size=2)


@both_packings
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("change", [{"seed": 7}, {"shuffle": False}, {"batch_size": 3}])
def test_an_epoch_keeps_its_rows_under_another_set_up(data, monkeypatch, packing, large, change):
    small_blocks(monkeypatch)
    if large:
        force_large(monkeypatch, 16)
    dataset = td.TokenDataset(data, 48, packing=packing)
    for stop in (3, len(Cluster(dataset, 2, batch_size=2).loaders[0]) - 2):
        before = Cluster(dataset, 2, batch_size=2)
        seen = before.run(stop)
        after = Cluster(dataset, 1, before.state(), **{"batch_size": 2} | change)
        assert tokens_in(seen + after.run()) == all_of(DOCUMENTS)
        assert tokens_in(after.run()) == all_of(DOCUMENTS)


@both_packings
def test_a_mix_takes_each_token_of_a_source_before_any_again(tmp_path, data, packing):
    few = numbered_documents(30, first=100_000, seed=1)
    sources = {"many": data, "few": write_pickles(tmp_path / "few", few, 1)}
    datasets = {name: td.TokenDataset(path, 32, packing=packing) for name, path in sources.items()}
    cluster = Cluster(td.Mix(datasets, [1, 1], by="tokens"), 1, batch_size=1, steps=6 * len(datasets["few"]))
    rows = [row for row in rows_in(cluster.run()) if row[0] >= 100_000]
    laps = [rows[at : at + len(datasets["few"])] for at in (0, len(datasets["few"]))]
    assert [sorted(flat([list(row) for row in lap])) for lap in laps] == [all_of(few)] * 2
    assert set(laps[0]) != set(laps[1])


@both_packings
def test_the_parts_of_a_split_share_no_token_in_any_epoch(data, packing):
    parts = td.random_split(td.TokenDataset(data, 64, packing=packing), [0.8, 0.2])
    clusters = [Cluster(part, batch_size=4) for part in parts]
    for _ in range(2):
        assert tokens_in([step for cluster in clusters for step in cluster.run()]) == all_of(DOCUMENTS)


@both_packings
def test_direct_iteration_has_each_token_once_in_other_rows(data, packing):
    dataset = td.TokenDataset(data, 64, packing=packing)
    loader = DataLoader(dataset, 4, collate_fn=dataset.collate_fn, num_workers=2)
    epochs = [[list(loader)] for _ in range(2)]
    assert list(map(tokens_in, epochs)) == [all_of(DOCUMENTS)] * 2
    assert set(rows_in(epochs[0])) != set(rows_in(epochs[1]))


def with_key(sample, context):
    return sample | {"key": context.key, "weights": torch.ones(3)}


@both_packings
def test_a_key_gives_the_very_row_that_a_step_had(data, packing):
    plain = td.TokenDataset(data, 64, packing=packing, transform=with_key)
    for dataset in (plain, td.Mix({"one": plain})):
        loader = td.Loader(dataset, batch_size=3, seed=-4)
        loader.set_epoch(2)
        keys, batch = loader.plan().keys(0), next(iter(loader))
        assert batch.keys() == {"input_ids", "position_ids", "labels", "key", "weights"}
        assert batch["key"] == keys and keys[0].endswith("@-4.2")
        assert_same([dataset.get(key)["labels"] for key in keys], list(batch["labels"]))
    with pytest.raises(KeyError):
        plain.get(f"{len(plain)}@0.0")


@both_packings
def test_a_plan_names_the_documents_of_a_step(data, packing):
    loader = td.Loader(td.TokenDataset(data, 64, packing=packing), batch_size=4, rank=1, world_size=2)
    plan = loader.plan()
    for step, batch in enumerate(loader):
        rebuilt = torch.zeros_like(batch["input_ids"])
        for found in plan.documents(step):
            tokens, at = found["tokens"], found["position"]
            rebuilt[found["row"], at : at + len(tokens)] = torch.tensor(tokens)
            first = int(found["source"].partition("part_")[2].partition(".")[0])
            assert DOCUMENTS[first + found["number"]][found["offset"] :][: len(tokens)] == tokens
        assert torch.equal(rebuilt, batch["input_ids"])


def test_a_plan_tells_the_padding_within_rows(tmp_path, data):
    loose_fit = td.TokenDataset(loose(tmp_path, [[7] * 12] * 30), 20, packing="documents")
    dropping = td.TokenDataset(data, 20, packing="documents", overlong="drop")
    for dataset in (loose_fit, dropping, td.TokenDataset(data, 1000), td.Mix([loose_fit, dropping])):
        for batch_size in (1, 4):
            loader = td.Loader(dataset, batch_size=batch_size)
            padding = torch.cat([batch["input_ids"] for batch in loader]).eq(0).double().mean().item()
            assert loader.plan().padding == pytest.approx(padding) and padding > 0
    options = ["--length", 20, "--packing", "documents", "--batch-size", 4]
    assert "40.0%" in command("plan", tmp_path / "one.pkl", *options).stdout


def test_a_wrong_tokenizer_is_named_as_the_fault(tmp_path, data):
    options = ["--length", 8, "--batch-size", 1, "--step", 0, "--tokenizer", train_tokenizer(tmp_path / "tokenizer")]
    assert "IDs up to 50000 from" in command("plan", loose(tmp_path, [3, 50_000]), *options).stderr
    with pytest.raises(ValueError, match=r"got 'gpt2'\. Open it first"):
        td.Loader(td.TokenDataset(data, 64), batch_size=4).plan().documents(0, "gpt2")


def test_tarred_plan_shows_the_text_and_ids_of_a_step(tmp_path):
    model = train_tokenizer(tmp_path / "tokenizer")
    tokenizer = td.SentencePieceTokenizer(model)
    texts = {f"doc-{number}\x1b[2J": text for number, text in enumerate(["alpha bravo", "echo", "bravo delta alpha"])}
    lines = write_lines(tmp_path / "texts.jsonl", [{"name": name, "text": text} for name, text in texts.items()])
    td.pack_text(lines, tmp_path / "pack", tokenizer=model, id_field="name")
    options = ["--length", 64, "--packing", "documents", "--batch-size", 4, "--step", 0]
    shown = json.loads(command("plan", tmp_path / "pack", *options, "--tokenizer", model, "--json").stdout)
    expected = {name: tokenizer.ids_to_text(tokenizer.text_to_ids(text)) for name, text in texts.items()}
    assert {own["id"]: own["text"] for own in shown["ranks"][0]["documents"]} == expected

    config = {"train_ds": {"data": str(tmp_path / "pack"), "length": 64, "packing": "documents", "batch_size": 4}}
    (tmp_path / "lm.yaml").write_text(json.dumps(config))
    printed = command("plan", tmp_path / "lm.yaml", "--step", 0, "--tokenizer", model).stdout
    assert "\x1b" not in printed and "id doc-1\\x1b[2J" in printed and "tokens_0.tar" in printed
    assert all(f"    {text}\n" in printed for text in expected.values())
    assert "--tokenizer" in command("plan", tmp_path / "pack", *options).stderr
    assert "needs --length" in command("plan", tmp_path / "pack", "--dtype", "uint16").stderr


@both_packings
def test_remote_files_give_the_same_batches(tmp_path, data, packing):
    def batches(paths):
        dataset = td.TokenDataset(paths, 64, packing=packing, cache_dir=tmp_path / "cache")
        loader = td.Loader(dataset, batch_size=4, num_workers=2)
        return loader.plan().bytes, list(loader), loader.state_dict()

    with servers.Http(data) as server:
        assert_same(batches(server.url + "/shard_{0..2}.tar")[:2], batches(data)[:2])
        assert batches(server.url + "/shard_{0..2}.tar")[2] == batches(data)[2]


def test_blocks_that_the_reading_has_left_are_let_go(data, monkeypatch):
    small_blocks(monkeypatch, 100)
    monkeypatch.setattr(token_rows, "_IDLE_ROWS", 4)
    dataset = td.TokenDataset(data, 32)
    assert tokens_in(Cluster(dataset, batch_size=2, shuffle=False).run()) == all_of(DOCUMENTS)
    assert len(dataset.rows._open) <= 3 < len(dataset.rows.shards)


def test_a_pack_states_its_rows_so_that_no_borders_are_read_at_the_start(tmp_path, monkeypatch):
    small_blocks(monkeypatch, 3000)
    documents = numbered_documents(1500)
    td.pack_text(documents, tmp_path / "pack", shard_tokens=14_000)
    counted = len(td.TokenDataset(sorted((tmp_path / "pack").glob("*.tar")), 512, packing="documents"))
    with monkeypatch.context() as patch:
        patch.delattr(token_rows.TokenBlock, "borders")
        dataset = td.TokenDataset(tmp_path / "pack", 512, packing="documents")
    assert len(dataset) == counted and len(dataset.rows.shards) > len(dataset.rows.stream.files) > 1
    assert tokens_in(Cluster(dataset, batch_size=4).run()) == all_of(documents)


def test_wrong_arguments_and_too_many_rows_are_refused(tmp_path, data):
    for options, message in [
        ({"length": 0}, "length must be"),
        ({"length": 1 << 40}, "length must be at most"),
        ({"packing": "document"}, "packing must be"),
        ({"overlong": "drop"}, 'needs packing="documents"'),
    ]:
        with pytest.raises(ValueError, match=message):
            td.TokenDataset(data, **{"length": 8} | options)
    with pytest.raises(td.TarredError, match=r"All 1 documents of .*one.pkl .* over 2 tokens"):
        td.TokenDataset(loose(tmp_path, [1, 2, 3]), 2, packing="documents", overlong="drop")
    with open(tmp_path / "huge.bin", "wb") as file:
        file.write(np.arange(1000, dtype=np.uint16).tobytes())
        file.truncate(1 << 35)
    with pytest.raises(td.ConfigError, match="a plan holds at most 8,000,000,000"):
        td.TokenDataset(tmp_path / "huge.bin", 2, dtype="uint16")
    with pytest.raises(ValueError, match="same kind of batch"):
        td.Mix([td.TokenDataset(data, 8), td.TokenDataset(data, 16)])


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_the_loss_equals_that_of_each_document_alone(tmp_path, family, attention):
    transformers = peer("transformers")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    config = getattr(transformers, f"{family}Config")(vocab_size=100, bos_token_id=1, eos_token_id=1, **shape)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    documents = [[token % 100 for token in own] for own in DOCUMENTS[:40] if 1 < len(own) <= 64]

    def alone(document):
        ids = torch.tensor([document])
        return model(ids, labels=ids).loss * (len(document) - 1)

    expected = sum(map(alone, documents)) / sum(len(document) - 1 for document in documents)
    for cu_seqlens in (False, True):
        dataset = td.TokenDataset(loose(tmp_path, documents), 64, packing="documents", cu_seqlens=cu_seqlens)
        (batch,) = td.Loader(dataset, batch_size=len(dataset))
        torch.testing.assert_close(model(**batch, use_cache=False).loss, expected)
    leaking = model(batch["input_ids"], labels=batch["labels"]).loss
    assert abs(leaking - expected) > 1e-3

    rows = [
        {"input_ids": piece.tolist()}
        for piece in batch["input_ids"].flatten().tensor_split(batch["cu_seq_lens_q"][1:-1].long())
    ]
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)
    assert theirs.keys() == batch.keys()
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"):
        assert_same(batch[name], theirs[name])
