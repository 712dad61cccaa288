import random
import warnings

import pytest
import torch
from helpers import LABELS, RATE, corpus, encode, noise, one_shard, train_tokenizer
from torch.utils.data import DataLoader

import tarred_datasets as td
from tarred_datasets.text.characters import CharParser


def transcribed(folder, texts, **options):
    return one_shard(
        folder, {"a.wav": encode(noise(9))}, [{"audio_filepath": "a.wav", "text": t} for t in texts], **options
    )


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        ("1984", "one thousand nine hundred and eighty four"),
        ("2nd", "second"),
        ("3:05pm", "three five pm"),
        ("3.14", "three point one four"),
        ("12 345", "twelve thousand three hundred and forty five"),
        ("1,000", "one thousand"),
        ("mp3", "mp three"),
        ("$1.50", "one dollars and fifty cents"),
        ("  Dr. Zoë & Lt.Col.\tO'Neil: +5%!", "doctor zoe and lieutenantcolonel o'neil plus five percent"),
        ("", ""),
    ],
)
def test_english_is_spelled_out(tmp_path, text, spoken):
    assert "".join(LABELS[index] for index in transcribed(tmp_path, [text])[0][2]) == spoken


def test_labels_may_be_words_or_any_script(tmp_path):
    labels = [" ", "д", "а", "<noise>", "?", "_"]
    dataset = transcribed(
        tmp_path, ["Да <noise> н_"], labels=labels, parser="base", unk_index=4, blank_index=5, bos_id=0, eos_id=9
    )
    assert dataset[0][2].tolist() == [0, 1, 2, 0, 3, 0, 4, 9]


@pytest.mark.parametrize("workers", [0, 2])
def test_vanishing_characters_are_named_in_one_warning(tmp_path, workers):
    dataset = transcribed(tmp_path, ["fine", "Hello", "World", "ça"] * 3, normalize=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            tokens = [batch[2] for batch in td.Loader(dataset, batch_size=1, num_workers=workers)]
        list(DataLoader(dataset))
    assert "".join(LABELS[index] for index in tokens[1][0]) == "ello"
    (message,) = [str(warning.message) for warning in caught if "vanish" in str(warning.message)]
    assert "'H', 'W', 'ç'. Turn on normalize" in message


def test_nemos_misreadings_are_kept_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'2.718' as if it had no decimal point"):
        assert len(transcribed(tmp_path / "a", ["2.718"])[0][2]) == len("two thousand seven hundred and eighteen")
    with pytest.warns(UserWarning, match="'ru' parser turns all text into ASCII.*parser=\"base\""):
        assert transcribed(tmp_path / "b", ["да да"], labels=list(" да"), parser="ru")[0][2].tolist() == [0]


def test_text_that_cannot_be_tokenized_names_its_line(tmp_path):
    with pytest.raises(td.ManifestError, match=r"line 2: cannot tokenize the text: a number of 40 digits"):
        list(transcribed(tmp_path, ["fine", "9" * 40]))


class Lengths:
    def __init__(self, **ids):
        vars(self).update(ids, calls=0, vocab_size=50)

    def text_to_ids(self, text):
        self.calls += 1
        return [len(word) for word in text.split()]


def test_any_tokenizer_serves_and_only_when_a_sample_is_read(tmp_path):
    data, tokenizer = corpus(tmp_path, [11]), Lengths(bos_id=20, eos_id=21, pad_id=22)
    dataset = td.TarredAudioToBPEDataset(data.tars, data.manifest, tokenizer, RATE)
    assert tokenizer.calls == 0
    assert dataset.collate_fn([dataset[0], dataset[10]])[2].tolist() == [[20, 5, 21, 22], [20, 6, 5, 21]]
    bare = td.TarredAudioToBPEDataset(data.tars, data.manifest, tokenizer, RATE, use_start_end_token=False)
    assert bare[0][2].tolist() == [5]
    with pytest.warns(UserWarning, match="bos_id is 0"):
        zero = td.TarredAudioToBPEDataset(data.tars, data.manifest, Lengths(bos_id=0, eos_id=-1, pad_id=-1), RATE)
    assert (zero[0][2].tolist(), zero.pad_id) == ([5], 0)


def test_an_aggregate_tokenizer_offsets_each_language(tmp_path):
    spans = [{"str": "ab", "lang": "fr"}, {"str": "abc", "lang": "en"}]
    extras = [{"lang": "en"}, {"lang": "fr"}, {"text": spans}, {"token_labels": [1, 2]}, {}, {"lang": "de"}]
    data = corpus(tmp_path, [6], extra=extras.__getitem__)
    tokenizer = td.AggregateTokenizer({"en": Lengths(), "fr": Lengths()})
    dataset = td.TarredAudioToBPEDataset(data.tars, data.manifest, tokenizer, RATE)
    assert [dataset[row][2].tolist() for row in range(4)] == [[5], [56], [52, 3], [1, 2]]
    with pytest.raises(ValueError, match=r"line 5: .*needs 'lang'"):
        dataset[4]
    with pytest.raises(td.ManifestError, match=r"line 6: .*lang must be one of \['en', 'fr'\], got 'de'"):
        dataset[5]


def test_sentencepiece_round_trips_alone_and_aggregated(tmp_path):
    tokenizer = td.SentencePieceTokenizer(train_tokenizer(tmp_path))
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id, tokenizer.vocab_size) == (1, 2, -1, 40)
    assert tokenizer.ids_to_text(torch.tensor(tokenizer.text_to_ids("amber coast"))) == "amber coast"
    both = td.AggregateTokenizer({"a": tokenizer, "b": tokenizer})
    assert both.ids_to_text(both.text_to_ids("dune", "b") + both.text_to_ids("heath", "a")) == "dune heath"
    with pytest.raises(td.ConfigError, match="is no SentencePiece model"):
        td.SentencePieceTokenizer(__file__)


@pytest.mark.parametrize("padding", [-100, -1])
def test_negative_padding_has_no_text_and_hides_none(tmp_path, padding):
    tokenizer = td.SentencePieceTokenizer(train_tokenizer(tmp_path))
    labels = torch.tensor([padding, *tokenizer.text_to_ids("amber"), padding, *tokenizer.text_to_ids("coast"), padding])
    assert tokenizer.ids_to_text(labels) == "amber coast"
    assert td.AggregateTokenizer({"a": tokenizer, "b": tokenizer}).ids_to_text(labels) == "amber coast"


@pytest.mark.parametrize("name", ["en", "base", "ru"])
@pytest.mark.parametrize("labels", [" abc'", "abC", " ABab", [" ", "a", "b", "ab"], None], ids=str)
@pytest.mark.parametrize(("unk_id", "blank_id", "normalize"), [(-1, -1, True), (0, 1, True), (-1, 0, False)])
def test_the_short_way_for_plain_text_gives_the_whole_parsers_ids(name, labels, unk_id, blank_id, normalize):
    quick, whole = (CharParser(labels, name, unk_id, blank_id, normalize) for _ in range(2))
    whole._lone_ids = bytes([255]) * 256
    rng = random.Random(0)
    for text in ["".join(rng.choices("aabbcC  'd.", k=rng.randrange(7))) for _ in range(300)]:
        assert quick(text) == whole(text), text


def test_a_manifest_without_transcripts_is_read_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"No line of .* has a transcript under 'text'.*keys are .*wrd") as caught:
        dataset = one_shard(tmp_path, {"a.wav": encode(noise(80))}, [{"audio_filepath": "a.wav", "wrd": "amber"}])
    assert caught[0].filename.endswith("helpers.py")
    assert dataset[0][2].tolist() == []
