"""Tokenizers from transformers in the speech datasets."""

import copy
import pickle
import re
import warnings

import pytest
from helpers import RATE, assert_covers_and_resumes, corpus, flat, peer, write_lines
from translators import LANGUAGES, translator

import tarred_datasets as td
from tarred_datasets.text.transformers_parser import TransformersParser

pytestmark = pytest.mark.slow

# A line's fields, and the language and task that they mean.
LINES = [
    ({"lang": "fr"}, "fr", "transcribe"),
    ({"language": "German", "task": "translate"}, "de", "translate"),
    ({"target_lang": "es"}, "es", "transcribe"),
    ({"source_lang": "fr", "target_lang": "en"}, "fr", "translate"),
    ({"source_lang": "de", "target_lang": "en", "lang": "en", "taskname": "ast"}, "de", "translate"),
    ({"source_lang": "en", "target_lang": "english", "task": "asr"}, "en", "transcribe"),
    ({"lang": "no", "text": ""}, "no", "transcribe"),
    ({"lang": "ja", "text": "<|0.00|>こんにちは<|1.00|>"}, "ja", "transcribe"),
    ({"lang": ""}, None, None),
]


def load(name, **options):
    return peer("transformers").AutoTokenizer.from_pretrained(name, **options)


@pytest.fixture(scope="module")
def whisper():
    return load("openai/whisper-tiny")


@pytest.fixture(scope="module")
def wav2vec2():
    return load("facebook/wav2vec2-base-960h", do_lower_case=True)


@pytest.fixture
def data(tmp_path):
    return corpus(tmp_path, [5, 4], extra=lambda index: LINES[index][0])


def with_lines(folder, *lines):
    return corpus(folder, [len(lines)], extra=lines.__getitem__)


def subwords(data, tokenizer, **options):
    return td.TarredAudioToBPEDataset(data.tars, data.manifest, tokenizer, RATE, **options)


def tokens_of(dataset):
    samples = (dataset[row] for row in range(len(dataset)))
    return [(sample["tokens"] if isinstance(sample, dict) else sample[2]).tolist() for sample in samples]


def set_up(tokenizer, *prefix):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.set_prefix_tokens(*prefix)
    return tokenizer


@pytest.mark.parametrize("timestamps", [False, True])
def test_each_line_gets_the_prefix_that_transformers_gives_for_its_language_and_task(data, whisper, timestamps):
    tokenizer, judge, expected = set_up(whisper, None, None, timestamps), copy.deepcopy(whisper), []
    for line, (_, judge.language, judge.task) in zip(data.lines, LINES, strict=True):
        judge.set_prefix_tokens(predict_timestamps=timestamps)
        expected.append(judge.encode(line["text"]))
    before = tokenizer.backend_tokenizer.to_str()
    assert tokens_of(data.dicts(tokenizer=tokenizer)) == expected
    assert tokens_of(pickle.loads(pickle.dumps(data.dicts(tokenizer=tokenizer)))) == expected
    assert tokens_of(subwords(data, tokenizer)) == expected
    assert [entry.text_tokens for entry in subwords(data, tokenizer).collection] == expected
    assert (tokenizer.language, tokenizer.task, tokenizer.backend_tokenizer.to_str()) == (None, None, before)


def test_the_tokenizers_own_settings_serve_lines_that_have_none_and_later_changes_do_not_count(tmp_path, whisper):
    tokenizer = set_up(whisper, "french", "translate")
    targets = {"target_lang": "en"}, {"source_lang": "de", "target_lang": "de"}
    dataset = with_lines(tmp_path, {}, {"lang": "de"}, {"task": "transcribe"}, *targets).dicts(tokenizer=tokenizer)
    tokenizer.set_prefix_tokens("es")
    assert [whisper.decode(ids[1:3]) for ids in tokens_of(dataset)] == [
        "<|fr|><|translate|>",
        "<|de|><|translate|>",
        "<|fr|><|transcribe|>",
        "<|fr|><|translate|>",
        "<|de|><|transcribe|>",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"lang": "frnch"}, "has no language 'frnch' (Did you mean 'french'?)"),
        ({"lang": "en-US"}, "has no language 'en-us'"),
        ({"source_lang": "fr", "target_lang": "fr", "task": "translate"}, "or translates into English"),
        ({"lang": 7}, "has no language '7'"),
        ({"lang": "yue"}, "has no language 'yue'"),  # It came with large-v3. transformers gives <|translate|> for it.
        ({"task": "diarize"}, "has no task 'diarize'"),
        ({"source_lang": "en", "target_lang": "de"}, "or translates into English"),
        ({"lang": "de", "target_lang": "en", "task": "transcribe"}, "or translates into English"),
    ],
)
def test_what_whisper_cannot_be_told_is_refused(tmp_path, whisper, line, message):
    with pytest.raises(td.ManifestError, match=rf"manifest\.json, line 2: .*{re.escape(message)}"):
        list(td.Loader(with_lines(tmp_path, {}, line).dicts(tokenizer=whisper), batch_tokens=100))


def test_an_english_whisper_gets_no_language_and_no_task(tmp_path):
    english = load("openai/whisper-tiny.en")
    dataset = with_lines(tmp_path, {"lang": "en"}, {"lang": "fr"}).dicts(tokenizer=english)
    assert dataset[0]["tokens"].tolist() == english.encode("amber")
    with pytest.raises(td.ManifestError, match="only transcribes English, and is asked to transcribe 'fr'"):
        dataset[1]


def test_a_processor_is_told_from_a_function(data):
    with pytest.raises(ValueError, match=r"is a WhisperProcessor\. Give its \.tokenizer"):
        data.dicts(tokenizer=peer("transformers").AutoProcessor.from_pretrained("openai/whisper-tiny"))


def test_caps_count_the_prefix_and_a_run_resumes(data, whisper):
    dataset = data.dicts(tokenizer=whisper)
    assert dataset.cost("tokens").tolist() == list(map(len, tokens_of(dataset)))
    assert max(batch["tokens"].numel() for batch in td.Loader(dataset, batch_tokens=20)) <= 20
    assert_covers_and_resumes(dataset, [f"u{index}" for index in range(9)], batch_tokens=20)


def test_a_state_notices_another_language(data, whisper):
    loader = td.Loader(data.dicts(tokenizer=whisper), batch_size=2)
    next(iter(loader))
    write_lines(data.manifest, [line | {"language": "dutch"} if "language" in line else line for line in data.lines])
    with pytest.raises(td.StateError, match="language"):
        td.Loader(data.dicts(tokenizer=whisper), batch_size=2).load_state_dict(loader.state_dict())


def test_counts_are_cached_for_each_tokenizer_and_its_settings(tmp_path, whisper, wav2vec2, monkeypatch):
    data, french = with_lines(tmp_path, {"text": "a"}), set_up(whisper, "fr")

    def counts():
        datasets = [data.dicts(tokenizer=own) for own in (whisper, french, wav2vec2)]
        datasets += [subwords(data, french, use_start_end_token=ends) for ends in (True, False)]
        return flat(dataset.cost("tokens").tolist() for dataset in datasets)

    assert counts() == [4, 6, 1, 6, 1]
    monkeypatch.delattr(TransformersParser, "__call__")
    assert counts() == [4, 6, 1, 6, 1]


def test_a_mix_compares_vocabularies(data, whisper):
    larger = copy.deepcopy(whisper)
    larger.add_tokens(["<|laughter|>"])
    for make in (lambda tokenizer: data.dicts(tokenizer=tokenizer), lambda tokenizer: subwords(data, tokenizer)):
        with warnings.catch_warnings(action="error"):
            td.Mix([make(whisper), make(set_up(whisper, "fr"))])
        with pytest.warns(UserWarning, match="different labels or tokenizers"):
            td.Mix([make(whisper), make(larger)])


def test_a_config_takes_one(data, whisper):
    files = {"manifest_filepath": str(data.manifest), "tarred_audio_filepaths": list(map(str, data.tars))}
    section = files | {"is_tarred": True, "sample_rate": RATE, "batch_size": 9, "shuffle": False}
    [(_, _, tokens, lengths)] = td.from_config({"train_ds": section}, tokenizer=whisper)
    expected = tokens_of(data.dicts(tokenizer=whisper))
    assert [row[:count].tolist() for row, count in zip(tokens, lengths, strict=True)] == expected
    assert tokens[lengths.argmin(), -1] == whisper.pad_token_id


def test_a_ctc_tokenizer_adds_no_ends_and_keeps_double_letters(tmp_path, wav2vec2):
    data = with_lines(tmp_path, {"text": "hello all", "lang": "en"}, {"text": ""})
    expected = [wav2vec2.encode("HELLO ALL"), []]
    assert tokens_of(data.dicts(tokenizer=wav2vec2)) == tokens_of(subwords(data, wav2vec2)) == expected
    assert td.HuggingFaceTokenizer(wav2vec2).ids_to_text([*expected[0], -100]) == "hello all"


def test_characters_that_a_ctc_tokenizer_lacks_are_named_once(tmp_path):
    dataset = with_lines(tmp_path, {"text": "Ab"}, {"text": "cd"}).dicts(tokenizer=load("facebook/wav2vec2-base-960h"))
    with pytest.warns(UserWarning, match="lacks 'b' of 'Ab'.*do_lower_case=True") as caught:
        tokens_of(dataset)
    assert len(caught) == 1


def test_they_are_parts_of_an_aggregate_with_all_their_added_tokens(tmp_path, whisper, wav2vec2):
    both = td.AggregateTokenizer({"fr": whisper, "en": wav2vec2})
    data = with_lines(tmp_path, {"text": "été", "lang": "fr"}, {"text": "see", "lang": "en"})
    french, english = tokens_of(data.dicts(tokenizer=both))
    assert french == whisper.encode("été", add_special_tokens=False)
    assert english == [len(whisper) + index for index in wav2vec2.encode("see")]
    assert both.ids_to_text(french + english) == "été see"


@pytest.mark.parametrize("kind", ["nllb", "m2m100", "mbart", "mbart50"])
def test_a_translation_models_tokenizer_is_told_the_language_of_the_text(tmp_path, kind):
    tokenizer, (german, french) = translator(kind, tmp_path / "tokenizer"), LANGUAGES[kind]
    lines = [{"lang": german}, {"lang": german, "target_lang": french.removesuffix("_XX")}, {"lang": "xx"}, {}]
    data, before = with_lines(tmp_path, *lines), tokenizer.encode("amber")
    dataset = data.dicts(tokenizer=tokenizer)
    ours = [dataset[row]["tokens"].tolist() for row in (0, 1)]
    assert (tokenizer.tgt_lang, tokenizer.encode("amber")) == (None, before)
    for row, tokenizer.tgt_lang in enumerate([german, french]):
        assert ours[row] == tokenizer(text_target=data.lines[row]["text"]).input_ids
    for row, message in [(2, "no language 'xx'"), (3, "needs 'lang' on the line")]:
        with pytest.raises(td.ManifestError, match=message):
            dataset[row]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_wordpiece_vocabulary_has_its_ids_however_it_was_saved(tmp_path, encoding, newline):
    peer("transformers")
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nsee\n##s\n", encoding, newline=newline)
    tokenizer = td.HuggingFaceTokenizer(tmp_path / "vocab.txt")
    assert (tokenizer.pad_id, tokenizer.vocab_size, tokenizer.text_to_ids("sees")) == (0, 6, [4, 5])
    assert tokenizer.ids_to_text([4, 5, -100]) == "sees"
