"""The tokenizers that a caller gives to sections of translation."""

from types import SimpleNamespace

import pytest
from helpers import peer, train_tokenizer

import tarred_datasets as td

WORDS = ["<pad>", "<unk>", "amber", "<de>", "<fr>", "<s>", "</s>"]


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "a.txt").write_text("amber\n")
    return {"src_file_name": str(tmp_path / "a.txt"), "tgt_file_name": str(tmp_path / "a.txt"), "num_workers": 0}


def first_source(config, tokenizer):
    return next(iter(td.from_config(config, tokenizer=tokenizer)))[0][0].tolist()


def language_tag(plain, tokenizer):
    return first_source({"multilingual": True, "tgt_language": ["fr"], "train_ds": plain}, tokenizer)[0]


def from_transformers(**roles):
    transformers, tokenizers = peer("transformers"), peer("tokenizers")
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", **roles
    )


def test_a_language_tag_that_was_added_to_the_model_has_its_own_id(plain, tmp_path):
    tokenizer = td.SentencePieceTokenizer(train_tokenizer(tmp_path), ["<s>", "<fr>"], legacy=True)
    assert [language_tag(plain, tokenizer)] == tokenizer.text_to_ids("<fr>") == [40]


def test_a_vocabulary_that_is_a_dict_gives_the_tags_id_and_not_its_place(plain):
    tokenizer = SimpleNamespace(pad_id=0, eos_id=2, vocab={"<fr>": 7, "amber": 1}, text_to_ids=lambda text: [1, 1])
    assert language_tag(plain, tokenizer) == 7
    tokenizer.vocab = {"amber": 1}
    with pytest.raises(td.ConfigError, match="has no token <fr>"):
        language_tag(plain, tokenizer)


@pytest.mark.slow
def test_plain_text_is_packed_again_when_a_tokenizer_from_transformers_has_other_ends(plain):
    assert first_source(plain, from_transformers(eos_token="</s>")) == [2, 6]
    assert first_source(plain, from_transformers(bos_token="<s>", eos_token="</s>")) == [5, 2, 6]
    assert language_tag(plain, from_transformers(eos_token="</s>")) == 4
