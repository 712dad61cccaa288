"""Token files are read as they are found."""

import array
import bz2
import collections
import gzip
import io
import itertools
import json
import lzma
import os
import pickle
import struct
from pathlib import Path
from types import SimpleNamespace

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import command, encode, flat, noise, write_tar
from servers import Http
from token_files import documents_in, jsonl, llmc, megatron, npy, pt, spans_in, stream_of, write_files

import tarred_datasets as td
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIXTURES = Path(__file__).parent.parent / "fixtures"
EOS, PAD = 9, 99
RAGGED = [[5, 300, EOS], [40000, EOS], [1, 2, 3, EOS], [7]]
FLAT = [token for document in RAGGED for token in document]
MATRIX = [[5, 300, EOS, 4], [40000, 0, 1, 2], [3, 3, 3, 3]]
DICTS = [{"input_ids": document, "text": "é"} for document in RAGGED]
SEVERAL = pickle.dumps(FLAT) + pickle.dumps(DICTS, 0) + pickle.dumps(torch.tensor(MATRIX), 2)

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
    "ragged array": (np.array([np.array(RAGGED[0]), *RAGGED[1:]], object), RAGGED),
    "array.array": ([array.array(code, own) for code, own in zip("hHqB", RAGGED, strict=True)], RAGGED),
    "dicts": (DICTS, RAGGED),
    "defaultdict": (collections.defaultdict(list, input_ids=RAGGED), RAGGED),
    "memmap": (np.array(FLAT).view(np.memmap), [FLAT]),
    "matrix of objects": (np.array(MATRIX, object), MATRIX),
    "matrix of objects by columns": (np.array(MATRIX, object, order="F"), MATRIX),
}
FILES = {
    "npy": ({"a.npy": npy(np.array(FLAT, np.uint16))}, {}, [FLAT]),
    "npy 2": ({"a.npy": npy(np.array(FLAT, ">u4"), (2, 0))}, {}, [FLAT]),
    "npy 3": ({"a.npy": npy(FLAT, (3, 0))}, {"dtype": torch.int64}, [FLAT]),
    "npy with eos": ({"a.npy": npy(FLAT)}, {"eos_id": EOS}, RAGGED),
    "npy matrix": ({"a.npy": npy(MATRIX)}, {"eos_id": EOS}, MATRIX),
    "npy by columns": ({"a.npy": npy(np.asfortranarray(MATRIX))}, {}, MATRIX),
    "ragged npy": ({"a.npy": npy(np.array(RAGGED, object))}, {}, RAGGED),
    "trusted ragged npy": ({"a.npy": npy(np.array(RAGGED, object))}, {"trust_pickle": True}, RAGGED),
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
    "several pickles": ({"a.pkl": SEVERAL}, {"eos_id": 3}, [FLAT, *RAGGED, *MATRIX]),
    "several trusted pickles": ({"a.pkl": SEVERAL}, {"trust_pickle": True}, [FLAT, *RAGGED, *MATRIX]),
    "joined gzips": ({"a.pkl.gz": b"".join(gzip.compress(pickle.dumps(own)) for own in RAGGED)}, {}, RAGGED),
    "npy of a dict": ({"a.npy": npy({"input_ids": RAGGED})}, {}, RAGGED),
    "pickle with eos": ({"a.pkl": pickle.dumps(FLAT), "b.pkl": pickle.dumps(MATRIX)}, {"eos_id": EOS}, RAGGED + MATRIX),
    "compressed pickles": (
        {"a.pkl": pickle.dumps(FLAT), "b.pkl.gz": gzip.compress(pickle.dumps(np.array(MATRIX)))},
        {},
        [FLAT, *MATRIX],
    ),
    "zstd and lz4": (
        {f"{codec}.pkl.{codec}": pa.compress(pickle.dumps(RAGGED), codec, asbytes=True) for codec in ("lz4", "zstd")},
        {},
        RAGGED * 2,
    ),
    "field": ({"a.pkl": pickle.dumps({"ids": RAGGED, "input_ids": [1]})}, {"field": "ids"}, RAGGED),
    "DCLM": ({f"{at}.json.gz": gzip.compress(json.dumps(own).encode()) for at, own in enumerate(MATRIX)}, {}, MATRIX),
    "JSON of dicts": ({"a.json": json.dumps(DICTS, indent=1).encode("utf-16")}, {}, RAGGED),
    "JSON lines": ({"a.jsonl.bz2": bz2.compress(jsonl(DICTS)), "b.json": jsonl(MATRIX)}, {}, RAGGED + MATRIX),
    "one JSON line": ({"a.jsonl": jsonl([FLAT])}, {"eos_id": EOS}, [FLAT]),
    "empty among others": (
        {"a.pkl": pickle.dumps([]), "b.npy": npy(FLAT), "c.jsonl": b"", "d.npy": npy([])},
        {},
        [FLAT],
    ),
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


def pieces_in(loader):
    """The runs of tokens whose positions count up, without the padding."""
    for batch in loader:
        ids, starts = batch["input_ids"].flatten(), batch["position_ids"].flatten().eq(0).nonzero()[1:, 0]
        yield from filter(None, (piece[piece != PAD].tolist() for piece in ids.tensor_split(starts)))


@pytest.mark.parametrize("name", FILES)
def test_both_packings_work_on_every_kind_of_file_here_and_on_a_server(tmp_path, name):
    files, options, expected = FILES[name]
    folder = write_files(tmp_path / "data", files)
    write_tar(folder / "all.tar", files)
    loose = sorted(files.keys() - {"meta.pkl", "prepare.py"})
    with Http(folder) as server:
        for root, names in itertools.product((folder, server.url), (loose, ["all.tar"])):
            data = [f"{root}/{own}" for own in names]
            fitted = td.TokenDataset(data, 12, packing="documents", pad_id=PAD, **options)
            assert sorted(pieces_in(td.Loader(fitted, batch_size=2))) == sorted(expected)
            joined = td.TokenDataset(data, 3, pad_id=PAD, **options)
            assert flat(pieces_in(td.Loader(joined, batch_size=2, shuffle=False))) == flat(expected)


@pytest.mark.parametrize("protocol", range(6))
def test_both_packings_work_on_pickles_of_every_shape(tmp_path, protocol):
    files = {f"{at:02}.pkl": pickle.dumps(value, protocol) for at, (value, _) in enumerate(VALUES.values())}
    files |= {f"z{name}.gz": gzip.compress(data) for name, data in files.items()}
    expected = [document for _, documents in VALUES.values() for document in documents] * 2
    folder = write_files(tmp_path / "data", files)
    fitted = td.TokenDataset(folder, 12, packing="documents", pad_id=PAD)
    assert sorted(pieces_in(td.Loader(fitted, batch_size=64))) == sorted(expected)
    joined = td.TokenDataset(folder, 7, pad_id=PAD)
    assert flat(pieces_in(td.Loader(joined, batch_size=64, shuffle=False))) == flat(expected)


def test_a_released_pack_opens_by_its_folder_its_metadata_and_its_tars():
    pack = FIXTURES / "text_v1"
    by_folder, by_metadata, by_tars = map(stream_of, (pack, pack / "metadata.json", f"{pack}/*.tar"))
    assert documents_in(by_folder) == documents_in(by_metadata) == documents_in(by_tars)
    assert list(map(len, documents_in(by_folder))) == [4, 3]
    fitted = td.TokenDataset(pack, 8, packing="documents", pad_id=PAD)
    assert sorted(pieces_in(td.Loader(fitted, batch_size=2))) == sorted(documents_in(by_folder))
    assert (by_folder.metadata.kind, by_folder.digest, by_tars.metadata) == ("text", by_metadata.digest, None)


def masked(stream):
    """Each document, with None in place of the tokens that are no labels."""
    files, found = OpenFiles(), []
    for block, start, stop in spans_in(stream):
        mask = block.mask(start, stop, files)
        found.append(np.where(True if mask is None else mask, block.read(start, stop, files), None).tolist())
    return found


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attention_mask": [[0, 1, 1], [1, 1, 0]]}, [[2, 3], [4, 5]]),
        ({"attention_mask": torch.tensor([[0.0, 0, 0], [1, 1, 1]])}, [[4, 5, 6]]),
        ({"labels": [[-100, 2, 3], [4, -100, -100]]}, [[None, 2, 3], [4, None, None]]),
        ({"labels": np.array([[-100, 3, -100], [5, 6, -100]])}, [[None, None, 3], [None, 5, 6]]),
        ({"labels": [[1, 2, -100], [-100, 5, 6]], "attention_mask": [[1, 1, 0], [1, 1, 1]]}, [[1, 2], [None, 5, 6]]),
        ({"assistant_masks": [[False, True, True], [True] * 3]}, [[None, 2, 3], [4, 5, 6]]),
        ({"loss_mask": [[0.0, 0.0, 1.0], [1.0] * 3], "labels": [0, 1]}, [[None, None, 3], [4, 5, 6]]),
        ({"labels": "news", "attention_mask": None}, [[1, 2, 3], [4, 5, 6]]),
    ],
)
def test_padding_is_left_out_and_what_marks_the_labels_becomes_the_mask(tmp_path, fields, expected):
    files = {"a.pkl": {"input_ids": [[1, 2, 3], [4, 5, 6]]} | fields, "b.npy": npy([7])}
    assert masked(stream_of(write_files(tmp_path, files))) == [*expected, [7]]


def test_a_range_names_its_documents(tmp_path):
    records = [{"input_ids": [1, 2], "id": "first"}, {"input_ids": []}, {"input_ids": [[3], [4]], "id": [7, 8]}, [5]]
    members = {"a.pkl": pickle.dumps(records), "b.npy": npy(FLAT), "c.npy": npy(MATRIX), **megatron([[], [[1], [2]]])}
    tar = write_tar(tmp_path / "a.tar", members)
    block = stream_of(tar, eos_id=EOS).open(0, files := OpenFiles())
    a, b, c, d = (f"{name!r} in {tar}" for name in ("a.pkl", "b.npy", "c.npy", "corpus.bin"))
    assert block.documents(1, 6, files) == [
        (a, 0, "first", 0, 2),
        (a, 2, 7, 2, 3),
        (a, 3, 8, 3, 4),
        (a, 4, None, 4, 5),
        (b, 0, None, 5, 8),
    ]
    assert block.documents(11, 12, files) == [(b, None, None, 10, 14)]
    assert block.documents(26, 28, files) == [(c, 2, None, 23, 27), (d, 1, None, 27, 29)]


class Folder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def parquet():
    pq.write_table(pa.table({"input_ids": RAGGED}), file := io.BytesIO())
    return file.getvalue()


def npz():
    np.savez(file := io.BytesIO(), tokens=FLAT)
    return file.getvalue()


PAIR = megatron([[own] for own in RAGGED])
BAD = {
    "raw without dtype": ({"a.bin": bytes(8)}, 'no header .* dtype="uint16"'),
    "OLMo without dtype": ({"a.npy": bytes(8)}, "OLMo"),
    "cut npy": ({"a.npy": npy(FLAT)[:-1]}, "too few for its shape"),
    "cut llm.c": ({"a.bin": llmc(FLAT)[:-2]}, "llm.c's header for 10 tokens"),
    "cut .bin": (PAIR | {"corpus.bin": PAIR["corpus.bin"][:-2]}, r"has 18 bytes, and .* describes 20"),
    "cut .idx": (PAIR | {"corpus.idx": PAIR["corpus.idx"][:-8]}, "its header describes"),
    "cut pickle": ({"a.pkl": pickle.dumps(FLAT)[:-3]}, "not a sound pickle"),
    "empty pickle": ({"a.pkl": b""}, "is empty"),
    "cut second pickle": ({"a.pkl": (pickle.dumps(FLAT) * 2)[:-3]}, "not a sound pickle"),
    "code in a second pickle": ({"a.pkl": pickle.dumps(FLAT) + pickle.dumps(Folder())}, "refused: it holds .*mkdir"),
    "appended npy": ({"a.npy": npy(FLAT) * 2}, "208 bytes after the array"),
    "appended compressed npy": ({"a.npy.gz": gzip.compress(npy(FLAT)) * 2}, "208 bytes after the array"),
    "appended pt": ({"a.pt": pt(FLAT) * 2}, "several values are saved to one file"),
    "appended legacy pt": ({"a.pt": pt(FLAT, _use_new_zipfile_serialization=False) * 2}, "several values"),
    "cut gzip": ({"a.pkl.gz": gzip.compress(pickle.dumps(FLAT))[:-9]}, "not sound gzip"),
    "cut JSON": ({"a.jsonl": b"[1]\n[2,"}, "not sound JSON .*line 2"),
    "floats": ({"a.npy": npy([1.0])}, "holds float64, and token IDs are integers"),
    "floats of Megatron": (megatron([[[1]]], "float32"), "holds float32"),
    "a float in a list": ({"a.pkl": pickle.dumps([1, 2.0])}, "a list with a float"),
    "truth values": ({"a.pkl": pickle.dumps([True])}, "truth values"),
    "negative in a list": ({"a.json": b"[[1], [-100]]"}, "holds -100, and no token ID is negative"),
    "negative in an array": ({"a.npy": npy([1, -1])}, "holds -1, read as int64"),
    "three axes": ({"a.npy": npy(np.ones((2, 2, 2), int))}, r"shape \(2, 2, 2\)"),
    "another key": ({"a.pkl": pickle.dumps({"ids": FLAT})}, r"no key 'input_ids', only \['ids'\].* field"),
    "text after tokens": ({"a.jsonl": jsonl([DICTS[0], {"text": "a"}])}, "entry 2 has no key"),
    "other labels": ({"a.pkl": pickle.dumps({"tokens": [1, 2, 3], "labels": [-100, 9, 9]})}, "neither its tokens"),
    "a short mask": ({"a.pkl": pickle.dumps({"tokens": [1, 2], "attention_mask": [1]})}, "of another shape"),
    "code": ({"a.pkl": pickle.dumps([Folder()], 0)}, "refused: it holds .*mkdir.*trust_pickle=True"),
    "code in a ragged array": ({"a.npy": npy(np.array([Folder(), [1]], object))}, "refused: it holds .*mkdir"),
    "a bomb": ({"a.pkl": pickle.dumps([np.zeros(100_000, "u1")] * 10_000)}, "far beyond its own size"),
    "Parquet by another name": ({"a.bin": parquet()}, r"is a Parquet file.*td\.pack_text"),
    "npz by another name": ({"a.npy": npz()}, "is a zip archive"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_member_is_an_error_that_names_it_or_is_counted_at_every_start(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    members, message = BAD[name]
    tar = write_tar(tmp_path / "a.tar", members | {"good.npy": npy(FLAT)})
    with pytest.raises(td.DecodeError, match=message) as caught:
        stream_of(tar)
    assert str(tar) in str(caught.value) and any(repr(own) in str(caught.value) for own in members)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"1 file.* cannot be read.*{message}"):
            stream = stream_of(tar, strict=False)
        assert (documents_in(stream), stream.filtered) == ([FLAT], {"unreadable_members": 1})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.parquet", parquet(), "is a Parquet file"),
        ("a.tar", parquet(), "it is a Parquet file"),
        ("a.tar", b'{"text": "a"}\n', "it is JSON"),
        ("a", npz(), "is a zip archive"),
        ("a.h5", b"", "is an HDF5 file"),
        ("a.bin", struct.pack("<Q", 2) + b'{"a', "is a safetensors file"),
        ("shard.00000.mds.zstd", b"", "Mosaic's MDS"),
        ("chunk-0-0.bin", bytes(8), "LitData"),
        ("a.txt", b"Some words", "is text.*pack-text"),
        ("corpus", b"Some words", "is text.*pack-text"),
        ("a.jsonl", jsonl([{"text": "a"}]), r"only \['text'\].*pack-text"),
        ("a.bin", encode(noise(10)), r"is audio.*td\.AudioDataset"),
        ("a.bin", b"version https://git-lfs.github.com/spec/v1\nsize 1234\n", "git lfs pull"),
        ("a.npy", b"<!DOCTYPE html><html><body>Not Found</body></html>", "is text"),
        ("a.idx", PAIR["corpus.idx"], r"an index without an uncompressed \.bin"),
        ("a.bin", bytes(7), "no whole number of uint16"),
        ("a.npy", npy(FLAT), "says that it holds int64, but dtype is uint16"),
        ("a.bin", llmc(FLAT, llama=True), "says that it holds uint32, but dtype is uint16"),
        ("a.pkl", pickle.dumps([[]]), "holds no tokens"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_that_is_not_what_it_should_be_is_named_as_what_it_is(tmp_path, name, data, message):
    with pytest.raises(td.TarredError, match=message):
        stream_of(write_files(tmp_path, {name: data}) / name, dtype="uint16")


@pytest.mark.parametrize("vocabulary", [32_000, 65_536, 262_144])
def test_raw_tokens_of_another_width_are_refused(tmp_path, vocabulary):
    tokens = (vocabulary ** np.random.default_rng(0).random(4000)).astype(int)  # Spread by Zipf's law.
    widths = ["uint16", "uint32", "int64"][vocabulary > 65_536 :]
    for written, given in itertools.product(widths, ["uint16", "uint32", "int64"]):
        path = write_files(tmp_path, {f"{written}.bin": tokens.astype(written).tobytes()}) / f"{written}.bin"
        if written == given:
            assert documents_in(stream_of(path, dtype=given)) == [tokens.tolist()]
        else:
            with pytest.raises(td.ConfigError, match=f"does not seem to hold {given}"):
                stream_of(path, dtype=given)


def test_what_other_libraries_save(tmp_path):
    joblib, pandas, transformers = map(pytest.importorskip, ("joblib", "pandas", "transformers"))
    torch.save(transformers.BatchEncoding({"input_ids": torch.tensor(MATRIX)}), tmp_path / "a.pt")
    assert documents_in(stream_of(tmp_path / "a.pt")) == MATRIX
    for name, table in {"frame.pkl": pandas.DataFrame(DICTS), "series.pkl": pandas.Series(RAGGED)}.items():
        table.to_pickle(tmp_path / name)
        assert documents_in(stream_of(tmp_path / name, trust_pickle=True)) == RAGGED
    joblib.dump(np.array(FLAT), tmp_path / "a.pkl")
    with pytest.raises(td.DecodeError, match="is a file of joblib"):
        stream_of(tmp_path / "a.pkl")


@pytest.mark.parametrize(
    "name",
    [
        "offsets.npy",
        "train_lengths.npy",
        "attention_mask_07.npy",
        "labels_mask_part_0000.npy",
        "corpus_train_indexmap_10ns_2048sl_1234s_shuffle_idx.npy",
    ],
)
def test_numbers_about_tokens_are_not_read_as_tokens(tmp_path, name):
    files = {name: npy([0, 3]), "text_with_mask.npy": npy(FLAT), "text_len_2048.npy": npy(FLAT)}
    folder = write_files(tmp_path / "loose", files)
    for data in (folder, write_tar(tmp_path / "a.tar", files)):
        with pytest.warns(UserWarning, match=f"1 file.*{name}.* is taken for the"):
            assert documents_in(stream_of(data)) == [FLAT] * 2
    with pytest.raises(td.DecodeError, match="is taken for the"):
        stream_of(list(folder.iterdir()))
    assert documents_in(stream_of(folder / name)) == [[0, 3]]


@pytest.mark.parametrize(("field", "expected"), [(None, FLAT), ("draft", [4])])
def test_one_field_of_a_webdataset_sample_is_read(tmp_path, field, expected):
    members = {"a/0.input_ids.npy.gz": gzip.compress(npy(FLAT)), "a/0.draft.npy": npy([4]), "1.text.npy": npy([5])}
    tar = write_tar(tmp_path / "a.tar", members | {"a/0.source.pkl": pickle.dumps({"url": "a"})})
    with pytest.warns(UserWarning, match="2 file.* beside its sample's tokens"):
        assert documents_in(stream_of(tar, field=field)) == [expected, [5]]


def test_a_folder_with_two_splits_is_warned_of(tmp_path):
    write_files(tmp_path, {"web_train_1.bin": llmc(FLAT), "web_val_0.bin": llmc([1])})
    with pytest.warns(UserWarning, match=r"web_val_0\.bin is named as held-out data"):
        stream_of(tmp_path)
    assert documents_in(stream_of(f"{tmp_path}/*train*")) == [FLAT]
    assert documents_in(stream_of(sorted(tmp_path.glob("*.bin")))) == [FLAT, [1]]


def test_a_compressed_copy_of_a_tar_is_not_read_again(tmp_path):
    tar = write_tar(tmp_path / "data" / "a.tar", {"a.npy": npy(FLAT)})
    write_files(tar.parent, {"a.tar.gz": gzip.compress(tar.read_bytes())})
    with pytest.warns(UserWarning, match="taken for a copy"):
        assert documents_in(stream_of(tar.parent)) == [FLAT]


def test_a_large_file_of_text_is_known_by_its_first_line(tmp_path):
    path = write_files(tmp_path, {"a.jsonl": jsonl([{"text": "a"}] * 2)}) / "a.jsonl"
    os.truncate(path, 3 << 30)
    with pytest.raises(td.DecodeError, match="pack-text"):
        stream_of(path)


def test_a_negative_value_deep_in_an_array_is_an_error_when_it_is_read(tmp_path):
    stream = stream_of(write_files(tmp_path, {"a.npy": npy([1] * 5000 + [-7])}))
    with pytest.raises(td.DecodeError, match=r"a\.npy holds -7"):
        documents_in(stream)


def test_what_looks_like_data_and_is_not_read_is_counted_at_every_start(tmp_path):
    unread = {
        "0.attention_mask.npy": npy([1]),
        "0.json": b'{"url": "a"}',
        "0.txt": b"a",
        "1.parquet": b"",
        "2.xyz": b"",
    }
    files = {"0.input_ids.npy": npy(FLAT), "README.md": b"", "._0.npy": b"", "tokenizer.json": b"{}"} | unread
    tar, folder = write_tar(tmp_path / "a.tar", files), write_files(tmp_path / "loose", files)
    write_files(folder, {"0.input_ids.npy.gz": gzip.compress(npy(FLAT))})
    write_files(folder / "more", {"a.pkl": FLAT})
    for data, count in [(tar, 5), (folder, 7), (f"{folder}/*.npy", 1)] * 2:
        with pytest.warns(UserWarning, match=f"{count} file.* look like data, and are not read"):
            stream = stream_of(data)
        assert (documents_in(stream), stream.filtered) == ([FLAT], {"unread_members": count})


def test_a_cut_tar_is_an_error_or_keeps_its_sound_members(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.npy": npy(FLAT), "b.npy": npy(range(1000))})
    os.truncate(tar, 3000)
    with pytest.raises(td.ShardError, match="truncated"):
        stream_of(tar)
    with pytest.warns(UserWarning, match="1 shard.* damaged.*truncated"):
        stream = stream_of(tar, strict=False)
    assert (documents_in(stream), stream.filtered) == ([FLAT], {"damaged_shards": 1})


def test_megatron_is_found_by_its_prefix_and_by_either_file(tmp_path):
    write_files(tmp_path, megatron([[own] for own in RAGGED], name="v1.0_0") | megatron([MATRIX], name="v1.0_1"))
    write_files(tmp_path / "v1.0_0/cache/GPTDataset_indices", {"0a-GPTDataset-train-sample_index.npy": npy([0])})
    prefix = f"{tmp_path}/v1.0_{{0..1}}"
    both = [*RAGGED, flat(MATRIX)]
    for data in (tmp_path, prefix, f"{prefix}.idx", f"{prefix}.bin", [tmp_path / "v1.0_0", tmp_path / "v1.0_1.bin"]):
        assert documents_in(stream_of(data)) == both
    with Http(tmp_path) as server:
        assert documents_in(stream_of(f"{server.url}/v1.0_{{0..1}}")) == both
    with pytest.raises(td.ShardError, match=r"v2'.* Check the path"):
        stream_of(tmp_path / "v2")


def test_raw_files_of_any_suffix_are_read_by_pattern(tmp_path):
    write_files(tmp_path, {"a_0.tok": b"\1\0", "a_1.tok": b"\2\0"})
    assert documents_in(stream_of(f"{tmp_path}/a_*", dtype="uint16")) == [[1], [2]]


def test_a_folder_in_a_store_reads_as_a_local_one(tmp_path, s3):
    folder = write_files(tmp_path / "a", PAIR | {"a.pkl": RAGGED, "README.md": b""})
    write_tar(folder / "b.tar", {"a.npy": npy(MATRIX)})
    system = fsspec.filesystem("s3", skip_instance_cache=True, **s3)
    system.mkdir("token-files")
    system.put(str(folder), "token-files/a", recursive=True)
    remote, local = stream_of("s3://token-files/a", Storage(storage_options=s3)), stream_of(folder)
    assert (documents_in(remote), remote.digest) == ([*RAGGED, *MATRIX, *RAGGED], local.digest)


def test_the_digest_follows_the_tokens_and_their_separator_but_not_their_place(tmp_path):
    def digest(name, value=RAGGED, array=FLAT, protocol=4, eos_id=None):
        files = {"a.pkl": pickle.dumps(value, protocol), "b.npy": npy(array)}
        return stream_of(write_files(tmp_path / name, files), eos_id=eos_id).digest

    assert digest("a") == digest("b", protocol=0)
    changed = [digest("c", [*RAGGED[:3], [8]]), digest("d", array=FLAT[::-1])]
    assert len({digest("a"), *changed, digest("e", eos_id=EOS), digest("f", eos_id=0)}) == 5


def test_stored_checksums_catch_a_flipped_bit(tmp_path):
    for name, data in {"a.npy": npy(range(9000)), "a.pkl": pickle.dumps(np.arange(9000))}.items():
        tar = write_tar(tmp_path / name / "a.tar", {name: data})
        assert command("index", tar, "--checksums").exit_code == 0
        status, stream = tar.stat(), stream_of(tar)
        with open(tar, "r+b") as file:
            file.seek(50_000)
            file.write(b"\1\1")
        os.utime(tar, ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(td.ShardError, match="fail their CRC-32"):
            stream.open(0, OpenFiles()).read(0, 5, OpenFiles())


@pytest.mark.parametrize(
    ("kind", "value", "tokenizers"),
    [
        ("TarredL2RLanguageModelingDataset", list(range(600)), 1),
        ("TarredSentenceDataset", {"src": np.array(MATRIX)}, 1),
        ("TarredTranslationDataset", {"src": np.array(MATRIX), "tgt": np.array(MATRIX)}, 2),
    ],
)
def test_the_released_classes_count_the_members_that_they_do_not_read(tmp_path, kind, value, tokenizers):
    data = pickle.dumps(value)
    members = {"a.pkl": data, "b.pkl.gz": gzip.compress(data), "c.pt": pt(FLAT), "._a.pkl": b"", "README.md": b""}
    tar, metadata = write_tar(tmp_path / "a.tar", members), tmp_path / "metadata.json"
    metadata.write_text("{}")
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"2 member.* not read, the first being 'b\.pkl\.gz'.*td\.TokenDataset"):
            dataset = getattr(td, kind)(tar, metadata, *[SimpleNamespace(pad_id=0)] * tokenizers)
        assert (len(dataset), dataset.stats.filtered) == (1, {"unread_members": 2})


def test_a_dataset_of_ones_own_is_told_only_of_compressed_members(tmp_path):
    class Own(td.TarredDataset):
        load = collate = None

    tar = write_tar(tmp_path / "a.tar", {"a.pkl": b"", "a.json": b"", "a.npy": b"", "b.pkl.gz": b""})
    with pytest.warns(UserWarning, match=r"1 member.* not read, the first being 'b\.pkl\.gz'"):
        assert len(Own().index(tar, ".pkl")) == 1


@pytest.mark.parametrize("first", ["a.pkl", "a.pkl.gz"])
@pytest.mark.parametrize("in_a_tar", [False, True])
def test_every_compressed_copy_is_counted(tmp_path, first, in_a_tar):
    data = pickle.dumps(FLAT)
    files = {first: gzip.compress(data) if first.endswith(".gz") else data}
    files |= {"a.pkl.bz2": bz2.compress(data), "a.pkl.xz": lzma.compress(data)}
    if in_a_tar:
        write_tar(tmp_path / "a.tar", files)
    else:
        write_files(tmp_path, files)
    with pytest.warns(UserWarning, match="taken for a copy"):
        stream = stream_of(tmp_path)
    assert (documents_in(stream), stream.filtered) == ([FLAT], {"unread_members": 2})


def nested(folder):
    write_files(folder / "inner", {"b.npy": npy([1])})
    write_files(folder / "far" / "down", {"c.npy": npy([2])})
    write_files(folder / "notes", {"config.json": b"{}"})
    return write_files(folder, {"a.npy": npy(FLAT)})


def assert_inner_folders_are_counted_until_named(folder, storage):
    with pytest.warns(UserWarning, match="2 file.* is a folder within the folder"):
        assert stream_of(f"{folder}/", storage).filtered == {"unread_members": 2}
    with pytest.warns(UserWarning, match="1 file.*far is a folder within the folder"):
        assert documents_in(stream_of([folder, f"{folder}/inner"], storage)) == [FLAT, [1]]
    assert documents_in(stream_of([folder, f"{folder}/inner", f"{folder}/far/down"], storage)) == [FLAT, [1], [2]]
    assert documents_in(stream_of(f"{folder}/a.npy", storage)) == [FLAT]


def test_inner_folders_are_counted_until_they_are_named(tmp_path):
    assert_inner_folders_are_counted_until_named(nested(tmp_path / "a"), Storage())
    with pytest.raises(td.ShardError, match=r"holds no token file that is read, but 1 folder\(s\) within it hold"):
        stream_of(tmp_path)


def test_inner_folders_in_a_store_are_counted_too(tmp_path, s3):
    fsspec.filesystem("s3", skip_instance_cache=True, **s3).put(str(nested(tmp_path)), "data/nested", recursive=True)
    assert_inner_folders_are_counted_until_named("s3://data/nested", Storage(storage_options=s3))
