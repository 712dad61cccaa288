"""The parsers that we wrote, each as a function of bytes with a few sound inputs. Only our own errors may come out."""

import array
import contextlib
import copy
import dataclasses
import functools
import gzip
import io
import json
import os
import pickle
import struct
import tarfile
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile
import torch

import tarred_datasets as td
from tarred_datasets.audio.clips import read_clip
from tarred_datasets.engine.deferred import realise
from tarred_datasets.formats import tar as scanner
from tarred_datasets.formats.npy import as_tokens, read_array, read_npy
from tarred_datasets.formats.pickles import unpickle
from tarred_datasets.formats.tokens.decoding import decode, plain_content
from tarred_datasets.formats.tokens.megatron import MegatronIndex
from tarred_datasets.formats.tokens.options import TokenOptions
from tarred_datasets.formats.tokens.shortcuts import find_shortcut
from tarred_datasets.formats.torch_files import load_tensors
from tarred_datasets.plan.setup import Setup
from tarred_datasets.storage.member import Member
from tarred_datasets.storage.patterns import SHARDS, expand

FIXTURE = Path(__file__).parent.parent / "tests/fixtures/packed_v1"


def tar(data: bytes) -> None:
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in blocks:  # Mend most checksums, or nothing would get past them.
        if len(block) == 512 and block[257:260] == b"ust" and zlib.crc32(block) % 8:
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:]))
    data = b"".join(blocks)
    index = scanner.scan(lambda start, size: data[start : start + size], len(data))
    for name, start, size in zip(index.names, index.starts, index.sizes, strict=True):
        assert 0 <= start <= start + size <= len(data), name.encode()


def audio(data: bytes) -> None:
    """Any format: a whole clip, and a segment of it."""
    for offset, duration in ((0, 0), (0.001, 0.002)):
        realise(read_clip(Member.of_bytes(data, "clip"), offset, duration, 16000), np.float32)


def wave(data: bytes) -> None:
    if data.startswith(b"RIFF"):
        audio(data)


@functools.cache
def _folder() -> str:
    folder = tempfile.mkdtemp()
    for name in ("a_0.tar", "a_1.tar", "b (x,y).tar"):
        Path(folder, name).touch()
    return folder


def patterns(data: bytes) -> None:
    """Nothing is opened or run: URLs and commands only come back as text."""
    text = data.decode(errors="surrogateescape")
    if "*" in text and any(sign in text for sign in "/~$"):  # A glob must not walk the machine.
        return
    with contextlib.chdir(_folder()), mock.patch("tarred_datasets.storage.patterns.MAX_PATHS", 2000):  # For speed.
        assert all(isinstance(location, str) for location in expand(text, SHARDS))


def npy(data: bytes) -> None:
    read_array(Member.of_bytes(data, "array"))
    read_npy(Member.of_bytes(data, "array"))


def pickles(data: bytes) -> None:
    member = Member.of_bytes(data, "pickle")
    value = unpickle(member)
    as_tokens(*((value.get("src"), 2) if isinstance(value, dict) else (value, 1)), member)


def tensors(data: bytes) -> None:
    load_tensors(Member.of_bytes(data, "tensors"))


_TOKEN_NAMES = ("a.pkl", "a.pt", "a.json", "a.bin")


def tokens(data: bytes) -> None:
    """The first byte chooses the name and the options. A shortcut that is found must give the same tokens."""
    choice = data[0] if data else 0
    member = Member.of_bytes(data[1:], _TOKEN_NAMES[choice % 4])
    content = plain_content(member)
    found = decode(member, content, TokenOptions(dtype="<u2" if choice & 4 else None, eos_id=1 if choice & 8 else None))
    assert found.lengths.sum() == len(found.tokens) and found.tokens.min(initial=0) >= 0
    assert found.mask is None or len(found.mask) == len(found.tokens)
    assert found.ids is None or len(found.ids) == len(found.lengths)
    if len(found.tokens) and (shortcut := find_shortcut(content, found.tokens, found.lengths)):
        assert np.array_equal(shortcut.follow(content, found.lengths, found.tokens.dtype), found.tokens)


def _token_files() -> list[bytes]:
    labelled = {"input_ids": [[1, 2], [3, 0]], "attention_mask": [[1, 1], [1, 0]], "labels": [[-100, 2], [3, -100]]}
    ragged = np.array([[1], np.array([2, 3])], object)
    values = [[1, 300, 70000], [labelled | {"id": "a"}], _MATRIX, torch.arange(3), ragged, array.array("H", [1, 2])]
    pickled = [b"\x08" + pickle.dumps(value, protocol) for value in values for protocol in (4, 0, 2)]
    encoded = b"\0\x80\x02ctransformers.tokenization_utils_base\nBatchEncoding\n)\x81}U\x04data}U\x06tokens]K\x01assb."
    return [
        *pickled,
        encoded,
        b"\0" + pickle.dumps(_MATRIX.astype(object), 2) + pickle.dumps(np.array(labelled)),
        b"\x01" + _written(functools.partial(torch.save, labelled)),
        b"\x02" + json.dumps(labelled).encode() + b"\n[1, 2]\n",
        b"\x03" + _written(lambda file: np.save(file, _MATRIX)),
        b"\x07" + gzip.compress(bytes(range(8))),
    ]


def megatron(data: bytes) -> None:
    """An index for 12 bytes of tokens."""
    index = MegatronIndex(Member.of_bytes(data, "a.idx"), 12)
    count = index.describe(Member.of_bytes(bytes(12), "a.bin"), None).tokens
    for start in range(count):
        borders = index.overlapping(start, count)[1]
        assert 0 <= borders[0] <= start and borders[-1] == count and (np.diff(borders) >= 0).all()


def _megatron_index() -> list[bytes]:
    return [b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 1, 2, 3, 0, 2, 6, 0, 2, 3)]


def _saved_tensors() -> list[bytes]:
    value = {"a": torch.arange(6).view(2, 3).T[1:], "b": [torch.nn.Parameter(torch.ones(2)), torch.Size([1])]}
    return [_written(functools.partial(torch.save, value, _use_new_zipfile_serialization=new)) for new in (False, True)]


@functools.cache
def _dataset() -> object:
    return td.TarredAudioToCharDataset(
        FIXTURE, FIXTURE / "tarred_audio_manifest.json", None, 16000, cache_dir=_folder()
    )


def state(data: bytes) -> None:
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError):  # Most bytes are not JSON. They choose odd values for a sound state instead.
        stored = json.loads(_states()[-1])
        for place, value in zip(data[:6:2], data[1::2], strict=False):
            with contextlib.suppress(LookupError, TypeError):
                segment = stored["segments"][place % 2]
                places = [*((segment[2], name) for name in _SETTINGS), (segment, 0), (segment, 1)]
                holder, key = [*places, *((stored, name) for name in stored)][place // 2 % (len(places) + len(stored))]
                holder[key] = copy.deepcopy(_ODD[value % len(_ODD)])
    loader = td.Loader(_dataset(), batch_size=2)
    loader.load_state_dict(stored, strict=len(data) % 2 == 0)
    assert loader.steps_left == len(list(loader))
    json.dumps(loader.state_dict())


def _written(write) -> bytes:
    write(file := io.BytesIO())
    return file.getvalue()


def _archive(file, format: int) -> None:
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, kind in (("a.wav", tarfile.REGTYPE), ("é" * 60, tarfile.REGTYPE), ("b", tarfile.LNKTYPE)):
            info = tarfile.TarInfo(name)
            info.type, info.linkname, info.size = kind, "a.wav", 3 * (kind == tarfile.REGTYPE)
            archive.addfile(info, io.BytesIO(b"abc"))


@functools.cache
def _states() -> list[bytes]:
    found, stored = [], None
    for options in ({"batch_size": 1, "shuffle": True}, {"batch_duration": 1e-4, "quadratic_duration": 2}):
        loader = td.Loader(_dataset(), **options)
        if stored:
            loader.load_state_dict(stored)
        next(iter(loader))
        found.append(json.dumps(stored := loader.state_dict()).encode())
    everything = {"bucket_duration_bins": [[1, 2]], "bucket_batch_size": [2], "window": 4, "drop_last": False}
    return [*found, found[-1].replace(b'"quadratic', json.dumps(everything)[1:-1].encode() + b', "quadratic')]


_SETTINGS = [field.name for field in dataclasses.fields(Setup)]
_ODD = [None, True, 0, 1, 2, 5, -1, 2**20, 2**40, 2**63 - 1, 2**70, 0.5, 1e-300, 1e300, float("nan"), "", "fixed_order"]
_ODD += [[], [1], [2**40], [1, 2], [[1, 2]], [[]], {}, {"duration": 1}]
_MATRIX = np.arange(6).reshape(2, 3)
_CODECS = [("OGG", "OPUS"), ("OGG", "VORBIS"), ("MP3", None), ("FLAC", "PCM_24"), ("AIFF", None), ("NIST", None)]
_WAVS = [("WAV", "PCM_16", 1), ("WAVEX", "PCM_24", 2), ("WAV", "FLOAT", 1), ("WAV", "PCM_U8", 3)]
_VALUES = [{"src": _MATRIX}, [1, 300, 70000], {"src": [[1], [2]], (1, 2): {3}, "x": np.float32(1)}, _MATRIX.T[0]]
_PATTERNS = [
    "a_{0..1}.tar",
    "a__OP_0,1_CL_.tar::b (x,y).tar",
    "*.tar, .",
    "s3://b/[00..9..3]?k=v",
    "pipe:x ${A} <a..c>",
]

TARGETS = {
    "tar": (tar, lambda: [_written(functools.partial(_archive, format=own))[:5120] for own in (1, 2)]),
    "wav": (
        wave,
        lambda: [
            _written(lambda f, k=k, s=s, c=c: soundfile.write(f, np.zeros((64, c)), 8000, s, format=k))
            for k, s, c in _WAVS
        ],
    ),
    "audio": (
        audio,
        lambda: [
            _written(lambda f, k=k, s=s: soundfile.write(f, np.sin(np.arange(2000)) / 2, 8000, s, format=k))
            for k, s in _CODECS
        ],
    ),
    "patterns": (patterns, lambda: list(map(os.fsencode, _PATTERNS))),
    "npy": (npy, lambda: [_written(lambda file, own=own: np.save(file, own)) for own in (_MATRIX.T, _MATRIX[0])]),
    "pickle": (pickles, lambda: [pickle.dumps(value, protocol) for value in _VALUES for protocol in (2, 4, 5, 0, 1)]),
    "tensors": (tensors, _saved_tensors),
    "tokens": (tokens, _token_files),
    "megatron": (megatron, _megatron_index),
    "state": (state, _states),
}


def attempt(name: str, data: bytes) -> None:
    with contextlib.suppress(td.TarredError):
        TARGETS[name][0](data)
