"""Each message that docs/errors.md quotes is one that the mistake really gives."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

import tarred_datasets as td


def speech(data="train", manifest=None, **options):
    return td.AudioDataset(data, manifest, sample_rate=16000, **options)


def manifest(text):
    Path("lines.json").write_text(text)
    return "lines.json"


def damaged(name, change):
    shutil.copytree("train", name)
    shard = Path(name, "audio_0.tar")
    shard.write_bytes(change(shard.read_bytes()))
    return name


def test_the_quoted_messages_are_real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    td.pack(ROOT / "manifests/speech/valid.json", "train", num_shards=1)
    Path("a.wav").write_text("<html>Not found</html>")
    line = '{"audio_filepath": "a.wav", "duration": 1}\n'
    state = td.Loader(speech(), batch_size=2).state_dict()
    mistakes = [
        lambda: speech("trian"),
        lambda: speech("train/audio_{0..1}.tar"),
        lambda: list(speech("train", manifest(line))),
        lambda: speech(manifest(line + line[:30])),
        lambda: speech(manifest('{"audio_filepath": "a.wav"}')),
        lambda: speech(max_duration=0.1),
        lambda: list(speech(damaged("cut", lambda data: data[:2000]))),
        lambda: list(speech(damaged("changed", lambda data: data[:2000] + bytes(100) + data[2100:]))),
        lambda: list(speech(manifest(line))),
        lambda: td.Loader(speech().select(range(4)), batch_size=2).load_state_dict(state),
        lambda: list(td.Loader(speech(), batch_size=32, drop_last=True)),
    ]
    messages = []
    for mistake in mistakes:
        with pytest.raises(td.TarredError) as raised:
            mistake()
        messages.append(str(raised.value))
    for name, value in {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(UserWarning) as warned:
        next(iter(td.Loader(speech(), batch_size=2)))
    messages.append(str(warned[0].message))
    unpicklable = speech(transform=lambda sample, context: sample, world_size=1)
    with pytest.raises(td.ConfigError) as raised:
        list(td.Loader(unpicklable, batch_size=2, num_workers=1, multiprocessing_context="spawn"))
    messages.append(str(raised.value))

    quotes = re.findall(r"^> (.*)", (ROOT / "docs/errors.md").read_text(), re.MULTILINE)
    for quote, message in zip(quotes, messages, strict=True):
        assert re.search(".*".join(re.escape(part.strip()) for part in quote.split("...")), message), (quote, message)
