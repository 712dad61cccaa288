"""Real tars and manifests, written without the package's own writer, and ways to look at what comes out."""

import importlib
import importlib.util
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import sentencepiece
import soundfile
import torch
from click.testing import CliRunner
from servers import free_port

import tarred_datasets as td
from tarred_datasets.audio.decoders.pcm.alike import AlikeWavs
from tarred_datasets.cli import main
from tarred_datasets.storage.files import OpenFiles
from tarred_datasets.storage.member import Member

ROOT = Path(__file__).parent.parent
LABELS = list(" abcdefghijklmnopqrstuvwxyz'")
RATE = 16000
WORDS = ["amber", "bridge", "coast", "dune", "ember", "fjord", "grove", "heath", "inlet", "jetty"]

if torch.__version__ < "2.4":  # Or each worker of a plain DataLoader takes a second to import it.
    importlib.import_module("torch.nested._internal.nested_tensor")


def peer(module):
    """Import a heavy peer. Without it the test is skipped, unless the run has promised to have them all."""
    found = importlib.util.find_spec(module.split(".")[0])  # A folder of tests may have its name, but has no origin.
    if found is not None and found.origin is None:  # Nor has a namespace, such as megatron.
        found = importlib.util.find_spec(".".join(module.split(".")[:2]))
    if not os.environ.get("TARRED_REQUIRE_PEERS") and (found is None or found.origin is None):
        pytest.skip(f"needs {module}, which .ci/run installs")
    return importlib.import_module(module)


def noise(frames, seed=0, channels=1):
    """Samples that 16-bit PCM holds exactly."""
    shape = (frames,) if channels == 1 else (frames, channels)
    return (np.random.default_rng(seed).integers(-8000, 8000, shape) / 32768).astype(np.float32)


def tone(seconds, hertz=440.0, rate=RATE):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype(np.float32)


def encode(samples, rate=RATE, format="WAV", subtype=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=format)
    return buffer.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


class Corpus(NamedTuple):
    tars: list
    manifest: Path
    lines: list

    def dataset(self, **options):
        options = {"return_sample_id": True} | options
        return td.TarredAudioToCharDataset(self.tars, self.manifest, LABELS, RATE, **options)

    def dicts(self, **options):
        return td.AudioDataset(self.tars, self.manifest, sample_rate=RATE, **options)

    def audio(self, index):
        return torch.from_numpy(noise(int(self.lines[index]["duration"] * RATE), index))


def corpus(folder, sizes, *, seconds=None, shard_ids=True, prefix="u", extra=None):
    """Shards of the given sizes. Clip i is `noise(frames, seed=i)`."""
    tars, lines = [], []
    for shard, size in enumerate(sizes):
        members = {}
        for index in range(len(lines), len(lines) + size):
            duration = seconds(index) if seconds else (1 + index * 7 % 13) / 128
            members[f"{prefix}{index}.wav"] = encode(noise(int(duration * RATE), index))
            text = " ".join(WORDS[int(digit)] for digit in str(index))
            lines.append({"audio_filepath": f"{prefix}{index}.wav", "duration": duration, "text": text})
            lines[-1] |= ({"shard_id": shard} if shard_ids else {}) | (extra(index) if extra else {})
        tars.append(write_tar(folder / f"audio_{shard}.tar", members))
    return Corpus(tars, write_lines(folder / "tarred_audio_manifest.json", lines), lines)


def one_shard(folder, members, lines, labels=LABELS, **options):
    """A dataset of one tar. A line that is only a name is the whole of that file."""
    lines = [{"duration": None} | ({"audio_filepath": line} if isinstance(line, str) else line) for line in lines]
    tar, manifest = write_tar(folder / "audio_0.tar", members), write_lines(folder / "manifest.json", lines)
    return td.TarredAudioToCharDataset(tar, manifest, labels, RATE, **options)


def spy_on_reads(monkeypatch, methods=("read", "borrow")):
    """A list that gets the file and the size of each such read, and of each range that is left to the kernel."""
    reads, extent = [], Member.extent
    for name in methods:
        original = getattr(OpenFiles, name)
        monkeypatch.setattr(OpenFiles, name, lambda *a, own=original, **k: reads.append((a[1], a[3])) or own(*a, **k))

    def noted(member, start, size):
        found = extent(member, start, size)
        if found and isinstance(found[0], int):
            reads.append((member.file, found[2]))
        return found

    def noted_together(clips, descriptors, jobs=AlikeWavs._jobs):
        reads.extend(zip(clips._members.places, clips._members.sizes, strict=True))
        return jobs(clips, descriptors)

    monkeypatch.setattr(Member, "extent", noted)
    monkeypatch.setattr(AlikeWavs, "_jobs", noted_together)
    return reads


def steps(loader):
    """The sample IDs of each batch."""
    return [batch[4].tolist() for batch in loader]


def flat(nested):
    return [leaf for item in nested for leaf in (flat(item) if isinstance(item, list) else [item])]


def assert_same(ours, theirs):
    """Equal to the bit, and in type and shape."""
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        assert_same(list(ours.values()), [theirs[name] for name in ours])
    elif isinstance(ours, list | tuple):
        for own, other in zip(ours, theirs, strict=True):
            assert_same(own, other)
    elif isinstance(ours, str | bytes | None):
        assert ours == theirs
    else:
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_resumes(dataset, **options):
    """From before and after every step of two epochs, a fresh Loader gives what the first went on to give."""
    loader, batches = td.Loader(dataset, num_workers=2, **options), []
    states = [loader.state_dict()]
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(loader.state_dict())))
    for done, state in enumerate(states[:-1]):
        resumed = td.Loader(dataset, **options)
        resumed.load_state_dict(state)
        assert resumed.steps_left == len(loader) - done % len(loader)
        assert_same([batch for _ in range(resumed.epoch, 2) for batch in resumed], batches[done:])


def assert_covers_and_resumes(dataset, keys, **caps):
    """G1 to G5 by the samples' keys: on three ranks, across a change to two, and bit for bit on one set-up."""

    def loaders(world):
        return [td.Loader(dataset, rank=rank, world_size=world, shuffle=True, **caps) for rank in range(world)]

    def taken(loader, most=None):
        plan = loader.plan()
        batches = list(itertools.islice(loader, most))
        assert all(batch["key"] == plan.keys(at) for at, batch in enumerate(batches) if isinstance(batch, dict))
        return [plan.keys(at) for at in range(len(batches))]

    ranks = [taken(loader) for loader in loaders(3)]
    assert {len(rank) for rank in ranks} == {len(loaders(3)[0])}
    assert sorted(flat(ranks)) == sorted(keys)

    before, after = loaders(3), loaders(2)
    seen = [taken(loader, 1) for loader in before]
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    assert sorted(flat(seen + [taken(loader) for loader in after])) == sorted(keys)
    assert_resumes(dataset, rank=1, world_size=2, shuffle=True, **caps)


def run(*command, check=True, timeout=280, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def torchrun(processes, script, *arguments, env=None, **options):
    launcher = ["--nproc-per-node", processes, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"} | (env or {})
    return run(sys.executable, "-m", "torch.distributed.run", *launcher, script, *arguments, env=env, **options)


def tarred(*arguments, **options):
    return run(Path(sys.executable).with_name("tarred"), *arguments, **options)


def train_tokenizer(folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "tokenizer.model", "wb") as model:
        sentences = (f"{first} {second}" for first in WORDS for second in WORDS)
        options = {"vocab_size": 40, "model_type": "bpe", "minloglevel": 2} | options
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=model, **options)
    return folder / "tokenizer.model"


def loose(folder, names, **extra):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encode(noise(1000 * (index + 1), index)))
    lines = [{"audio_filepath": str(n), "duration": (i + 1) / 16, "text": "a"} | extra for i, n in enumerate(names)]
    return write_lines(folder / "loose.json", lines)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def opened(packed, **options):
    return td.TarredAudioToCharDataset(packed.shards, packed.manifest, LABELS, RATE, **options)


def command(*arguments):
    """Run `tarred` in this process. The result has `exit_code`, `stdout` and `stderr`."""
    runner = CliRunner()
    runner.mix_stderr = False  # Until click 8.2 the default joins the two.
    return runner.invoke(main, list(map(str, arguments)), prog_name="tarred", catch_exceptions=False)
