"""From texts and conversations, through a pack, to the very tokens and labels that their tokenizer gives."""

import copy
import json

import pytest
from helpers import command, contents, peer
from packed_texts import jsonl, sequences_in
from translators import LANGUAGES, own_pairs, translator

import tarred_datasets as td
from tarred_datasets.packing.text import sharding

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def smol():
    return peer("transformers").AutoTokenizer.from_pretrained(SMOL)


def packed_by(*arguments):
    """The tars that a command packs into its last argument."""
    done = command(*arguments)
    assert done.exit_code == 0, done.output
    names = json.loads((arguments[-1] / "metadata.json").read_text())["tar_files"]
    return [arguments[-1] / name for name in names]


@pytest.mark.parametrize("choice", [None, "own", "eos", "none"])
def test_white_space_stays_and_no_special_token_is_doubled(tmp_path, smol, choice):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    texts = ["    x = 1\n    y = 2\n", smol.apply_chat_template(chat, tokenize=False)]
    (tmp_path / "a.jsonl").write_bytes(jsonl(texts))
    flags = ["--special-tokens", choice] if choice else []
    packed = packed_by("pack-text", "--tokenizer", SMOL, *flags, tmp_path / "a.jsonl", tmp_path / "out")
    code, templated = smol(texts).input_ids
    head, tail = [smol.bos_token_id] * (choice is None), [smol.eos_token_id] * (choice in (None, "eos"))
    assert sequences_in(packed) == [head + code + tail, templated]


@pytest.mark.parametrize("kind", LANGUAGES)
def test_an_evaluation_set_has_the_pairs_of_transformers_in_order(tmp_path, kind):
    translator(kind, tmp_path / kind)
    sources, targets = ["bridge coast", "", "amber", "amber"], ["coast", "amber bridge", "", ""]
    (tmp_path / "a.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in zip(sources, targets, strict=True)))
    flags = ["--tokenizer", tmp_path / kind, "--keep-all", "--src-prefix", "coast "]
    if LANGUAGES[kind][0]:
        flags += ["--src-lang", LANGUAGES[kind][0], "--tgt-lang", LANGUAGES[kind][1]]
    packed = packed_by("pack-translation", *flags, tmp_path / "a.tsv", tmp_path / "a.tsv", tmp_path / "out")
    expected = own_pairs(kind, tmp_path / kind, [f"coast {source}" for source in sources], targets)
    assert sequences_in(packed) == [side for pair in expected for side in (pair.input_ids, pair.labels)]


def test_one_token_for_both_ends_is_at_both_ends_of_each_side_of_a_pair(tmp_path):
    peer("transformers")
    pairs = [{"src": "Hello", "tgt": " world"}]
    packed = td.pack_translation(pairs, pairs, tmp_path, tokenizer="openai-community/gpt2")
    assert sequences_in(packed) == [[50256, 15496, 50256], [50256, 995, 50256]]


def conversation(number):
    """Each answer repeats the question, so no token tells by itself whether it is a label."""
    turns = [" ".join(map(str, range(number, number + 1 + (number * turn) % 13))) for turn in range(1 + number % 3)]
    return [{"role": role, "content": f"Say {text}"} for text in turns for role in ("user", "assistant")]


def test_sharegpt_conversations_and_bare_lists_from_a_command_go_through_the_template(tmp_path, smol):
    messages = conversation(4)
    shared = [{"from": {"user": "human", "assistant": "gpt"}[own["role"]], "value": own["content"]} for own in messages]
    for name, record in {"shared": {"conversations": shared}, "bare": messages}.items():
        (tmp_path / name).write_text(json.dumps(record))
        packed = td.pack_text(f"pipe:cat {tmp_path / name}", tmp_path / f"{name}-out", tokenizer=smol)
        assert sequences_in(packed) == [smol.apply_chat_template(messages, return_dict=False)]


def test_no_pack_has_tars_of_two_chat_templates(tmp_path, smol):
    other = copy.deepcopy(smol)
    other.chat_template = smol.chat_template.replace("SmolLM", "Bob")
    records = [{"messages": conversation(n)} for n in range(12)]
    assert not td.pack_text(records, tmp_path / "out", tokenizer=smol, shard_tokens=300, part="0/2").finished
    for out in ("out", "fresh"):
        td.pack_text(records, tmp_path / out, tokenizer=other, shard_tokens=300)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    with pytest.raises(td.ConfigError, match="already holds a dataset"):
        td.pack_text(records, tmp_path / "out", tokenizer=smol, shard_tokens=300)
    with pytest.raises(td.ConfigError, match="its chat_template differs"):
        td.pack_text(records[:1], tmp_path / "out", tokenizer=smol, append=True)


def test_a_tokenizer_json_that_leaves_its_eos_behind_is_warned_of(tmp_path, smol):
    smol.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="without the tokenizer_config.json beside it"):
        packed = td.pack_text([{"text": "Hi"}], tmp_path / "out", tokenizer=tmp_path / "tokenizer.json")
    assert sequences_in(packed) == [smol("Hi").input_ids]


def labels_of(tokenizer, messages):
    """From what each answer adds to its prompt, less the line feed after the end of its turn."""
    tokens = tokenizer.apply_chat_template(messages, return_dict=False)
    labels = [-100] * len(tokens)
    for at in range(1, len(messages), 2):
        start = len(tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, return_dict=False))
        stop = len(tokenizer.apply_chat_template(messages[: at + 1], return_dict=False)) - 1
        labels[start:stop] = tokens[start:stop]
    return labels


@pytest.fixture(scope="module")
def chats(smol, tmp_path_factory):
    """A pack of several tars and chunks, with plain texts among and after its chats, and each record's labels."""
    out = tmp_path_factory.mktemp("chats")
    texts = {f"text-{n}": f"Plain text {n}." for n in range(20)}
    talks = {f"chat-{n}": conversation(n) for n in range(40)}
    plain = [{"id": name, "text": text} for name, text in texts.items()]
    records = [{"id": name, "messages": messages} for name, messages in talks.items()]
    options = {"tokenizer": smol, "special_tokens": "own", "id_field": "id", "shard_tokens": 1500}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "CHUNK_TOKENS", 500)
        td.pack_text(records[:7] + plain[:3] + records[7:], out, **options)
    assert len(td.pack_text(plain[3:], out, append=True, **options).shards) > 2
    labels = {name: labels_of(smol, messages) for name, messages in talks.items()}
    return out, labels | {name: smol(text).input_ids for name, text in texts.items()}


@pytest.mark.parametrize("length", [7, 64, 512])
@pytest.mark.parametrize("packing", ["concat", "documents"])
def test_only_the_assistants_turns_are_labels_wherever_a_row_cuts_them(chats, packing, length):
    folder, labels = chats
    loader = td.Loader(td.TokenDataset(folder, length, packing=packing), batch_size=16)
    for epoch in range(2):
        loader.set_epoch(epoch)
        plan, seen = loader.plan(epoch), dict.fromkeys(labels, 0)
        for step, batch in enumerate(loader):
            expected = batch["labels"].new_full(batch["labels"].shape, -100)
            for piece in plan.documents(step):
                own = labels[piece["id"]][piece["offset"] :][: len(piece["tokens"])]
                if packing == "documents":
                    own[0] = -100  # Nothing before it in the row predicts it.
                expected[piece["row"], piece["position"] :][: len(own)] = expected.new_tensor(own)
                seen[piece["id"]] += len(own)
            assert batch["labels"].tolist() == expected.tolist()
        assert seen == {name: len(own) for name, own in labels.items()}
