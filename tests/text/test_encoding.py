import itertools
import json
import pickle

import pytest
from helpers import peer, train_tokenizer
from translators import LANGUAGES, own_pairs, translator

import tarred_datasets as td
from tarred_datasets.text.any_tokenizer import fingerprint
from tarred_datasets.text.encoding import Encoder

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["    x = 1\n    y = 2\n", "", " ", "Où naît l'été? 你好", "bridge " * 3000]


class Numbers:
    pad_id, bos_id, eos_id = 0, 1, 2

    def text_to_ids(self, text):
        return list(map(int, text.split()))


def rows(encoder, texts):
    tokens, borders, mask = encoder.encode(texts)
    assert mask is None
    assert borders[-1] == len(tokens)
    return [tokens[start:stop].tolist() for start, stop in itertools.pairwise(borders)]


def loaded(name, **options):
    return peer("transformers").AutoTokenizer.from_pretrained(name, **options)


@pytest.mark.parametrize(
    ("special_tokens", "expected"),
    [
        (None, [[1, 5, 2], [1, 2], [1, 5, 2], [1, 5, 2], [1, 2], [1, 5, 2, 1, 6, 2]]),
        ("eos", [[5, 2], [2], [1, 5, 2], [5, 2], [1, 2], [5, 2, 1, 6, 2]]),
        ("none", [[5], [], [1, 5], [5, 2], [1, 2], [5, 2, 1, 6]]),
        ("own", [[5], [], [1, 5], [5, 2], [1, 2], [5, 2, 1, 6]]),
    ],
)
def test_special_tokens_are_chosen_and_never_doubled(special_tokens, expected):
    encoder = pickle.loads(pickle.dumps(Encoder(Numbers(), special_tokens=special_tokens)))
    assert rows(encoder, ["5", "", "1 5", "5 2\n", "1 2", "5 2 1 6"]) == expected
    assert rows(encoder, []) == []


def test_a_sentencepiece_model_with_a_prefix(tmp_path):
    model = train_tokenizer(tmp_path)
    encoder, tokenizer = Encoder(model, prefix="coast ", threads=2), td.SentencePieceTokenizer(model)
    assert rows(encoder, TEXTS) == [[1, *tokenizer.text_to_ids(f"coast {text}"), 2] for text in TEXTS]
    assert json.loads(json.dumps(encoder.describe())) == {
        "name": "tokenizer.model",
        "pad_id": -1,
        "fingerprint": fingerprint(tokenizer),
        "special_tokens": None,
        "language": None,
        "prefix": "coast ",
        "head": [1],
        "tail": [2],
    }


def test_an_aggregate_tokenizer_takes_a_language(tmp_path):
    part = td.SentencePieceTokenizer(train_tokenizer(tmp_path))
    both = td.AggregateTokenizer({"en": part, "fr": part})
    assert rows(Encoder(both, language="fr"), ["coast"]) == [both.text_to_ids("coast", "fr")]
    with pytest.raises(td.ConfigError, match="Give src_lang and tgt_lang, as codes like 'en'"):
        Encoder(both)


def test_settings_that_cannot_be_met_are_refused(tmp_path):
    with pytest.raises(ValueError, match="special_tokens must be one of 'own', 'eos', 'none', got True"):
        Encoder(Numbers(), special_tokens=True)
    with pytest.raises(ValueError, match="tokenizer must be a path, a name, a transformers tokenizer"):
        Encoder(5)
    with pytest.raises(td.ConfigError, match="no language codes, so 'fr' would change nothing"):
        Encoder(Numbers(), language="fr")
    with pytest.raises(td.ConfigError, match=r"tokenizer\.model has no EOS token"):
        Encoder(train_tokenizer(tmp_path, eos_id=-1), special_tokens="eos")
    with pytest.raises(td.ConfigError, match="Numbers has no chat template"):
        Encoder(Numbers()).encode_chats([[{"role": "user", "content": "4"}]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "tail"),
    [
        (GPT2, [], [50256]),
        (SMOL, [1], [2]),
        ("google-t5/t5-small", [], [1]),
        ("google-bert/bert-base-cased", [101], [102]),
    ],
)
def test_hub_tokenizers_give_their_own_tokens(name, head, tail):
    tokenizer = loaded(name)
    bare = tokenizer(TEXTS, add_special_tokens=False).input_ids
    assert rows(Encoder(name), TEXTS) == [head + ids + tail for ids in bare]
    assert rows(Encoder(tokenizer, special_tokens="own"), TEXTS) == tokenizer(TEXTS).input_ids
    assert rows(Encoder(tokenizer, special_tokens="eos"), TEXTS) == [ids + tail for ids in bare]
    assert rows(Encoder(tokenizer, special_tokens="none"), TEXTS) == bare


@pytest.mark.slow
def test_one_token_for_both_ends_starts_only_a_row_of_its_own():
    tokenizer = loaded(GPT2)
    assert rows(Encoder(tokenizer), ["Hello", "Hello<|endoftext|>"]) == [[15496, 50256]] * 2
    for encoder in (Encoder(tokenizer, stands_alone=True), Encoder(tokenizer, is_target=True)):
        assert rows(encoder, ["Hello", "<|endoftext|>Hello"]) == [[50256, 15496, 50256]] * 2


@pytest.mark.slow
def test_a_templated_chat_gets_no_second_start_or_end():
    tokenizer = loaded(SMOL)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    texts = [text, f"\n{text}", text.rstrip()]
    assert rows(Encoder(tokenizer), texts) == tokenizer(texts).input_ids
    assert rows(Encoder(tokenizer), [f"{text}more"]) == [[*tokenizer(f"{text}more").input_ids, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("special_tokens", [None, "own"])
def test_a_start_token_that_both_the_template_and_the_tokenizer_write_comes_once(special_tokens):
    tokenizer = loaded(SMOL)
    adds_start = peer("tokenizers").processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    tokenizer.backend_tokenizer.post_processor = adds_start
    chat = [{"role": "user", "content": "Hi"}]
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    assert tokenizer(text).input_ids[:2] == [1, 1]
    templated, plain = rows(Encoder(tokenizer, special_tokens=special_tokens), [text, "Hi"])
    assert templated == tokenizer.apply_chat_template(chat)["input_ids"]
    assert plain[:2] == tokenizer("Hi").input_ids


@pytest.mark.slow
def test_saved_truncation_and_padding_are_ignored_and_the_users_object_is_left_alone(tmp_path):
    tokenizer = loaded(GPT2)
    expected = tokenizer(TEXTS).input_ids
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=4)
    tokenizer.backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    before = tokenizer.backend_tokenizer.to_str()
    for given in (tokenizer, tmp_path / "tokenizer.json"):
        assert rows(Encoder(given, special_tokens="none"), TEXTS) == expected
    assert fingerprint(tokenizer) == fingerprint(td.HuggingFaceTokenizer(GPT2))
    assert tokenizer.backend_tokenizer.to_str() == before


@pytest.mark.slow
def test_a_tokenizer_that_splits_special_tokens_still_does():
    tokenizer = loaded(GPT2, split_special_tokens=True)
    encoder = pickle.loads(pickle.dumps(Encoder(tokenizer)))
    assert rows(encoder, ["a<|endoftext|>"]) == [[*tokenizer("a<|endoftext|>").input_ids, 50256]]


@pytest.mark.slow
@pytest.mark.parametrize("special_tokens", [None, "own"])
@pytest.mark.parametrize("kind", LANGUAGES)
def test_translation_models_get_their_own_sources_and_targets(tmp_path, kind, special_tokens):
    tokenizer = translator(kind, tmp_path)
    texts, prefix = ["bridge coast", "", " coast  bridge "], ">>fr<< "
    expected = own_pairs(kind, tmp_path, [prefix + text for text in texts], texts)
    before = tokenizer("coast").input_ids
    for given in (tokenizer, tmp_path, td.HuggingFaceTokenizer(tmp_path)):
        source = Encoder(given, special_tokens=special_tokens, language=LANGUAGES[kind][0], prefix=prefix)
        target = Encoder(given, special_tokens=special_tokens, language=LANGUAGES[kind][1], is_target=True)
        assert rows(source, texts) == [pair.input_ids for pair in expected]
        assert rows(pickle.loads(pickle.dumps(target)), texts) == [pair.labels for pair in expected]
        assert target.describe()["fingerprint"] == fingerprint(tokenizer)
    assert tokenizer("coast").input_ids == before
    assert tokenizer.unk_token_id not in expected[0].labels


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nllb", "m2m100", "mbart", "mbart50"])
def test_a_multilingual_tokenizer_needs_a_language_that_it_has(tmp_path, kind):
    tokenizer, (source, target) = translator(kind, tmp_path), LANGUAGES[kind]
    with pytest.raises(td.ConfigError, match=r"is multilingual.*Give src_lang and tgt_lang"):
        Encoder(tokenizer)
    for wrong in ("French", "a", "</s>"):
        with pytest.raises(td.ConfigError, match=f"has no language '{wrong}'"):
            Encoder(tokenizer, language=wrong)
    with pytest.raises(td.ConfigError, match='Give special_tokens="own" with it'):
        Encoder(tokenizer, language=target, special_tokens="eos")
    bare = tokenizer("coast", add_special_tokens=False).input_ids
    assert rows(Encoder(tokenizer, special_tokens="none", is_target=True), ["coast"]) == [bare]

    tokenizer.src_lang, tokenizer.tgt_lang = source, target
    pair = tokenizer("coast", text_target="coast")
    assert rows(Encoder(tokenizer), ["coast", "coast</s>"]) == [pair.input_ids] * 2
    assert rows(Encoder(tokenizer, is_target=True), ["coast"]) == [pair.labels]
