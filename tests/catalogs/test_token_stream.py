"""Token files are read as they are found."""

import bz2
import gzip
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_tar
from token_files import documents_in, jsonl, llmc, megatron, npy, pt, stream_of, write_files

from tarred_datasets.storage.files import OpenFiles

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIXTURES = Path(__file__).parent.parent / "fixtures"
EOS = 9
RAGGED = [[5, 300, EOS], [40000, EOS], [1, 2, 3, EOS], [7]]
FLAT = [token for document in RAGGED for token in document]
MATRIX = [[5, 300, EOS, 4], [40000, 0, 1, 2], [3, 3, 3, 3]]
DICTS = [{"input_ids": document, "text": "é"} for document in RAGGED]

VALUES = {
    "list": (FLAT, [FLAT]),
    "tuple": (tuple(FLAT), [FLAT]),
    "list of NumPy's integers": (list(np.array(FLAT)), [FLAT]),
    "lists": ([*RAGGED[:2], [], *RAGGED[2:]], RAGGED),
    "vector": (np.array(FLAT, np.uint16), [FLAT]),
    "big-endian vector": (np.array(FLAT, ">i4"), [FLAT]),
    "matrix": (np.array(MATRIX, np.uint64), MATRIX),
    "matrix by columns": (np.asfortranarray(MATRIX), MATRIX),
    "vectors": ([np.array(document, np.int32) for document in RAGGED * 30], RAGGED * 30),
    "tensor": (torch.tensor(FLAT), [FLAT]),
    "view of a tensor": (torch.tensor(MATRIX)[1:, ::2], [[40000, 1], [3, 3]]),
    "tensors": (list(map(torch.tensor, RAGGED)), RAGGED),
    "dict": ({"input_ids": FLAT, "url": None}, [FLAT]),
    "dict of lists": ({"tokens": RAGGED}, RAGGED),
    "dict of a tensor": ({"input_ids": torch.tensor(MATRIX, dtype=torch.int32), "tokens": ["a"]}, MATRIX),
    "dicts": (DICTS, RAGGED),
}
FILES = {
    "npy": ({"a.npy": npy(np.array(FLAT, np.uint16))}, {}, [FLAT]),
    "npy 2": ({"a.npy": npy(np.array(FLAT, ">u4"), (2, 0))}, {}, [FLAT]),
    "npy 3": ({"a.npy": npy(FLAT, (3, 0))}, {"dtype": torch.int64}, [FLAT]),
    "npy with eos": ({"a.npy": npy(FLAT)}, {"eos_id": EOS}, RAGGED),
    "npy matrix": ({"a.npy": npy(MATRIX)}, {"eos_id": EOS}, MATRIX),
    "npy by columns": ({"a.npy": npy(np.asfortranarray(MATRIX))}, {}, MATRIX),
    "compressed npy": ({"a.npy.gz": gzip.compress(npy(MATRIX))}, {}, MATRIX),
    "nanoGPT": (
        {"train.bin": np.array(FLAT, "u2").tobytes(), "meta.pkl": pickle.dumps({"vocab_size": 7}), "prepare.py": b"#"},
        {"dtype": "uint16", "eos_id": EOS},
        RAGGED,
    ),
    "OLMo": ({"part-0.npy": np.array(FLAT, "u4").tobytes()}, {"dtype": np.uint32}, [FLAT]),
    "raw that starts as gzip": ({"a.bin": np.array([35615, 8200], "u2").tobytes()}, {"dtype": "u2"}, [[35615, 8200]]),
    "raw bytes of text": ({"a.bin": b"to be"}, {"dtype": "uint8"}, [list(b"to be")]),
    "compressed raw": ({"a.bin.xz": lzma.compress(np.array(FLAT, "u2"))}, {"dtype": "u2", "eos_id": EOS}, RAGGED),
    "llm.c": ({"a.bin": llmc([EOS, *FLAT])}, {"eos_id": EOS}, [[EOS], *RAGGED]),
    "llm.c for Llama": ({"a.bin": llmc(FLAT, llama=True)}, {"dtype": "uint32"}, [FLAT]),
    "Megatron": (megatron([[[5], [300, EOS]], [], [[]], *([own] for own in RAGGED[1:])]), {"eos_id": 2}, RAGGED),
    "pt": ({"a.pt": pt(torch.tensor(MATRIX))}, {}, MATRIX),
    "legacy pt": ({"a.pth": pt(DICTS, _use_new_zipfile_serialization=False)}, {}, RAGGED),
    "pt by another name": ({"a.bin": pt(torch.tensor(FLAT)), "b.pkl": pt(RAGGED)}, {}, [FLAT, *RAGGED]),
    "pickle by another name": ({"a.bin": pickle.dumps(RAGGED), "b.pt": pickle.dumps(FLAT, 2)}, {}, [*RAGGED, FLAT]),
    "pickle with eos": ({"a.pkl": pickle.dumps(FLAT), "b.pkl": pickle.dumps(MATRIX)}, {"eos_id": EOS}, RAGGED + MATRIX),
    "compressed pickles": (
        {"a.pkl": pickle.dumps(FLAT), "b.pkl.gz": gzip.compress(pickle.dumps(np.array(MATRIX)))},
        {},
        [FLAT, *MATRIX],
    ),
    "field": ({"a.pkl": pickle.dumps({"ids": RAGGED, "input_ids": [1]})}, {"field": "ids"}, RAGGED),
    "DCLM": ({f"{at}.json.gz": gzip.compress(json.dumps(own).encode()) for at, own in enumerate(MATRIX)}, {}, MATRIX),
    "JSON of dicts": ({"a.json": json.dumps(DICTS, indent=1).encode("utf-16")}, {}, RAGGED),
    "JSON lines": ({"a.jsonl.bz2": bz2.compress(jsonl(DICTS)), "b.json": jsonl(MATRIX)}, {}, RAGGED + MATRIX),
    "one JSON line": ({"a.jsonl": jsonl([FLAT])}, {"eos_id": EOS}, [FLAT]),
    "empty among others": ({"a.pkl": pickle.dumps([]), "b.npy": npy(FLAT), "c.jsonl": b""}, {}, [FLAT]),
}


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_of_every_shape_and_protocol_give_their_documents_without_trust(tmp_path, protocol):
    for name, (value, expected) in VALUES.items():
        tar = write_tar(tmp_path / f"{name}.tar", {"a.pkl": pickle.dumps(value, protocol)})
        assert documents_in(stream_of(tar)) == expected, name


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_reads_the_same_loose_and_in_a_tar(tmp_path, name):
    files, options, expected = FILES[name]
    tar = write_tar(tmp_path / "a.tar", files)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tar.read_bytes()))
    for data in (write_files(tmp_path / "loose", files), tar, tmp_path / "a.tgz", f"pipe:cat {tar}"):
        stream = pickle.loads(pickle.dumps(stream_of(data, **options)))
        assert documents_in(stream) == expected
        everything = [token for document in expected for token in document]
        assert stream.open(0, OpenFiles()).read(1, len(everything), OpenFiles()).tolist() == everything[1:]
        assert (stream.filtered, stream.metadata, stream.bounds[-1]) == ({}, None, len(everything))


def test_a_released_pack_opens_by_its_folder_its_metadata_and_its_tars():
    pack = FIXTURES / "text_v1"
    by_folder, by_metadata, by_tars = map(stream_of, (pack, pack / "metadata.json", f"{pack}/*.tar"))
    assert documents_in(by_folder) == documents_in(by_metadata) == documents_in(by_tars)
    assert list(map(len, documents_in(by_folder))) == [4, 3]
    assert (by_folder.metadata.kind, by_folder.digest, by_tars.metadata) == ("text", by_metadata.digest, None)
