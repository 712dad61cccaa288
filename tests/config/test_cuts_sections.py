"""`shar_path` and `cuts_path` in configs, by themselves and beside NeMo's own loader."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
from helpers import LABELS, RATE, WORDS, corpus, encode, noise, peer, write_lines, write_tar
from omegaconf import OmegaConf
from prompted import model_config, prompt_fields, tokenizer_section

import tarred_datasets as td

SECTION = {"use_lhotse": True, "labels": LABELS, "batch_size": 4, "num_workers": 0}


def cut(name, index, source):
    frames = (2 + index) * RATE // 8
    seconds, custom = frames / RATE, prompt_fields(index)
    recording = {"id": name, "sources": [source | {"channels": [0]}], "sampling_rate": RATE, "num_samples": frames}
    place = {"id": name, "start": 0, "duration": seconds, "channel": 0}
    supervision = place | {"recording_id": name, "text": WORDS[index], "language": custom["target_lang"]}
    fields = {"supervisions": [supervision], "recording": recording | {"duration": seconds}, "custom": custom}
    return place | fields | {"type": "MonoCut"}, encode(noise(frames, index + ord(name[0])))


def shar(folder, size):
    for shard in range(2):
        names = {f"{folder.name}{index}": index for index in range(shard, size, 2)}
        made = {name: cut(name, index, {"type": "shar", "source": ""}) for name, index in names.items()}
        write_lines(folder / f"cuts.00000{shard}.jsonl", [line for line, _ in made.values()])
        members = {}
        for name, (line, audio) in made.items():
            members |= {f"{name}.wav": audio, f"{name}.json": json.dumps(line["recording"]).encode()}
        write_tar(folder / f"recording.00000{shard}.tar", members)
    return str(folder)


def cuts_over_files(folder, size):
    folder.mkdir()
    lines = []
    for index in range(size):
        line, audio = cut(f"{folder.name}{index}", index, {"type": "file", "source": f"{index}.wav"})
        (folder / f"{index}.wav").write_bytes(audio)
        lines.append(line)
    return str(write_lines(folder / f"{folder.name}.jsonl", lines))


@pytest.fixture
def data(tmp_path):
    a, b = shar(tmp_path / "a", 6), shar(tmp_path / "b", 2)
    fields = {"cuts": f"{a}/cuts._OP_000000..000001_CL_.jsonl", "recording": f"{a}/recording.{{000000..000001}}.tar"}
    c, d = cuts_over_files(tmp_path / "c", 3), cuts_over_files(tmp_path / "d", 1)
    return SimpleNamespace(a=a, b=b, c=c, d=d, fields=fields)


def first_letters(keys):
    loader = td.from_config(SECTION | keys, transform=lambda sample, context: context.line, collate_fn=list)
    return "".join(sorted(line["file_id"][0] for batch in loader for line in batch))


def test_one_path_a_mapping_and_lists_with_or_without_weights(data):
    assert first_letters({"shar_path": data.a}) == first_letters({"shar_path": data.fields}) == "aaaaaa"
    assert first_letters({"cuts_path": data.c, "manifest_filepath": "???", "text_field": "answer"}) == "ccc"
    assert first_letters({"shar_path": [data.a, data.b]}) == "aaaaaabb"
    assert first_letters({"shar_path": [[data.a, 1], [data.b, "3"]]}) == "aabbbbbb"
    assert first_letters({"cuts_path": [[data.c, 1], data.d]}) == "ccdd"


def test_cuts_are_mixed_with_manifests_and_get_tags(data, tmp_path):
    tarred = corpus(tmp_path / "u", [3])
    sources = [
        {"type": "lhotse_shar", "shar_path": [[data.a, 1], [data.b, 1]], "weight": 4, "tags": {"pnc": "maybe"}},
        {"type": "lhotse", "cuts_path": data.c, "weight": 2},
        {"type": "nemo_tarred", "manifest_filepath": str(tarred.manifest), "weight": 1}
        | {"tarred_audio_filepaths": str(tarred.tars[0])},
    ]
    assert first_letters({"input_cfg": sources}) == "aaaabbbbccccuu"
    loader = td.from_config(SECTION | {"input_cfg": sources[:1]}, transform=lambda _, own: own.line, collate_fn=list)
    assert {line["pnc"] for batch in loader for line in batch} == {"maybe"}


def test_a_list_for_validation_gives_loaders_by_name(data):
    loaders = td.from_config({"validation_ds": SECTION | {"shar_path": [f"{data.a}/", data.b]}}, "validation_ds")
    assert {name: len(loader.dataset) for name, loader in loaders.items()} == {"a": 6, "b": 2}


def test_a_key_that_another_beats_is_not_ignored_in_silence(data):
    with pytest.warns(UserWarning, match="cuts_path is ignored since shar_path is set"):
        assert first_letters({"shar_path": data.b, "cuts_path": data.c}) == "bb"


def test_wrong_sources_are_named(data, tmp_path):
    for keys, message in [
        ({"shar_path": [[data.a, 1, 2]]}, r"a path or \[path, weight\]"),
        ({"shar_path": [[]]}, r"a path or \[path, weight\]"),
        ({"shar_path": [[data.a, data.b]]}, "weight"),
        ({"shar_path": {"recording": data.fields["recording"]}}, "must include 'cuts'"),
        ({"shar_path": str(tmp_path / "c")}, "is no Shar"),
        ({"input_cfg": [{"type": "lhotse"}]}, "needs shar_path or cuts_path"),
        ({"input_cfg": [{"type": "txt_pair"}]}, "'txt_pair' is not supported"),
    ]:
        with pytest.raises(td.ConfigError, match=message):
            td.from_config(SECTION | keys)


def test_attach_to_nemo_sees_sections_that_have_only_cuts(data):
    lightning = pytest.importorskip("lightning.pytorch")
    config = OmegaConf.create({"train_ds": SECTION | {"shar_path": data.a}, "test_ds": SECTION | {"cuts_path": data.c}})
    model = SimpleNamespace(_trainer=lightning.Trainer(logger=False), _train_dl=None, cfg=config)
    td.attach_to_nemo(model)
    assert (len(model._train_dl.dataset), len(model._test_dl.dataset)) == (6, 3)


def clips_and_tokens(batches):
    return Counter(
        (audio[:frames].numpy().tobytes(), tuple(tokens[:count].tolist()), *(str(field.dtype) for field in batch))
        for batch in batches
        for audio, frames, tokens, count in zip(*batch, strict=True)
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_samples_are_those_of_nemos_loader(data, tmp_path):
    nemo = peer("nemo.collections.common.data.lhotse.dataloader")
    plain = peer("nemo.collections.asr.data.audio_to_text_lhotse").LhotseSpeechToTextBpeDataset
    config = model_config(tokenizer_section(tmp_path), "canary2")
    model = peer("nemo.collections.asr.models").EncDecMultiTaskModel(OmegaConf.create(config))
    sources = [
        {"type": "lhotse_shar", "shar_path": data.a, "tags": {"pnc": "no"}},
        {"type": "lhotse", "cuts_path": data.c},
    ]

    def prompted(batches):
        return [(own.audio, own.audio_lens, own.prompted_transcript, own.prompted_transcript_lens) for own in batches]

    for keys in [
        {"shar_path": data.a},
        {"shar_path": data.fields, "min_duration": 0.3, "max_tps": 12},
        {"shar_path": [data.a, data.b], "text_field": "answer", "lang_field": "source_lang"},
        {"shar_path": [[data.a, 1], [data.b, 3]]},
        {"cuts_path": data.c},
        {"input_cfg": sources, "force_iterable_dataset": True},
    ]:
        section = SECTION | keys | {"force_finite": True}
        theirs = nemo.get_lhotse_dataloader_from_config(section, 0, 1, plain(model.tokenizer), model.tokenizer)
        ours = clips_and_tokens(td.from_config(section, tokenizer=model.tokenizer))
        assert ours == clips_and_tokens(theirs), keys
        assert len(ours) >= 3
        theirs = model._setup_dataloader_from_config(OmegaConf.create(section))
        ours = td.from_config(config | {"train_ds": section})
        assert clips_and_tokens(prompted(ours)) == clips_and_tokens(prompted(theirs)), keys


def test_attach_to_nemo_sees_a_section_whose_tars_hold_its_transcripts(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")
    write_tar(tmp_path / "a.tar", {"a.wav": encode(noise(RATE)), "a.txt": b"one"})
    tars = {"is_tarred": True, "tarred_audio_filepaths": str(tmp_path / "a.tar")}
    config = OmegaConf.create({"train_ds": tars | {"labels": LABELS, "batch_size": 1, "sample_rate": RATE}})
    model = SimpleNamespace(_trainer=lightning.Trainer(logger=False), _train_dl=None, cfg=config)
    td.attach_to_nemo(model)
    assert len(model._train_dl.dataset) == 1
