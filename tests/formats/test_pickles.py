import collections
import io
import os
import pickle
import warnings

import numpy as np
import pytest
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import tarred_datasets as td
from tarred_datasets.formats.npy import read_array, read_npy
from tarred_datasets.formats.pickles import unpickle
from tarred_datasets.storage.member import Member

MATRIX = np.arange(12).reshape(3, 4)
PROTOCOLS = range(6)


def load(data, **options):
    return unpickle(Member.of_bytes(data, "batch-7.pkl"), **options)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_plain_containers_and_numeric_arrays_come_back(protocol):
    arrays = [MATRIX, MATRIX.T, MATRIX[:, ::2], MATRIX.astype(">u2"), MATRIX > 3, MATRIX / 2, np.zeros((0, 2), np.int8)]
    arrays.append(np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2))
    plain = [
        None,
        True,
        2**70,
        0.5,
        "é",
        b"\xff",
        b"",
        bytearray(b"a"),
        {1, 2},
        frozenset([(3,)]),
        np.int32(7),
        (1, [2]),
    ]
    loaded = load(pickle.dumps(collections.OrderedDict(arrays=arrays, nested=({"a": MATRIX},), plain=plain), protocol))
    assert [(a.tolist(), a.shape, a.dtype.name) for a in loaded["arrays"]] == [
        (a.tolist(), a.shape, a.dtype.name) for a in arrays
    ]
    assert (loaded["plain"], loaded["nested"][0]["a"].tolist()) == (plain, MATRIX.tolist())


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_numpy_1_and_2_name_their_modules_differently(core):
    data = pickle.dumps(MATRIX, 2).replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", core)
    assert_same(np.array(load(data)), MATRIX)


class Folder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_anything_else_is_refused_by_name_and_nothing_runs(tmp_path, protocol):
    marker = tmp_path / "ran"
    others = [
        Folder(marker),
        np.array([Folder(marker)]),
        np.array([[1], [1, 2]], object),
        np.array(["a"]),
        np.zeros(1, "i4,O"),
    ]
    for value in [*others, np.dtype("i8"), np.ndarray, set, range(3)]:
        with pytest.raises(td.DecodeError, match=r"batch-7\.pkl is refused: it holds .*trust_pickle=True"):
            load(pickle.dumps({"src": [value]}, protocol))
    assert not marker.exists()
    load(pickle.dumps(Folder(marker), protocol), trust=True)
    assert marker.exists()


@settings(max_examples=400)
@given(st.sampled_from(PROTOCOLS), st.integers(0, 150), st.integers(0, 255), st.booleans())
def test_a_damaged_pickle_gives_data_or_our_error(protocol, at, byte, cut):
    data = pickle.dumps({"src": MATRIX.astype("u1")}, protocol)
    try:
        loaded = load(data[:at] if cut else data[:at] + bytes([byte]) + data[at + 1 :])
    except td.DecodeError as error:
        assert "batch-7.pkl" in str(error)
    else:
        assert type(loaded).__module__ in ("builtins", "numpy")


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02K\x01r\xff\xff\xff\x7f.",
        b"I1\np2147483647\n.",
        b"\x80\x05\x96" + (1 << 40).to_bytes(8, "little") + b".",
    ],
)
def test_a_small_pickle_cannot_claim_much_memory(data):
    with pytest.raises(td.DecodeError, match="claims a length or memo index"):
        load(data)


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pickles_after_the_first_are_not_passed_over_in_silence(protocol, trust):
    data = pickle.dumps(value := list(range(20_000)), protocol)
    with warnings.catch_warnings(action="error"):
        assert load(data + b"\r\n\0\0", trust=trust) == value
    with pytest.warns(UserWarning, match=r"batch-7\.pkl, a member goes on after its first pickle"):
        assert load(data * 2, trust=trust) == value


@pytest.mark.parametrize("read", [read_array, read_npy])
def test_arrays_after_the_first_are_not_passed_over_in_silence(read):
    np.save(file := io.BytesIO(), np.arange(3))
    with pytest.warns(UserWarning, match=r"a\.npy, a member goes on after its first array"):
        assert read(Member.of_bytes(file.getvalue() * 2, "a.npy")).tolist() == [0, 1, 2]


@pytest.mark.parametrize("module", ["not_installed", "json"])
def test_a_trusted_pickle_whose_class_is_missing_is_not_called_damaged(module):
    with pytest.raises(td.DecodeError, match=rf"needs {module}\.Batch, which cannot be imported"):
        load(f"c{module}\nBatch\n.".encode(), trust=True)


def test_a_list_of_encodings_says_what_to_save(tmp_path):
    (tmp_path / "a.pkl").write_bytes(b"\x80\x02]ctokenizers\nEncoding\n)\x81C\x02{}ba.")
    with pytest.raises(td.TarredError, match=r"Encoding of the tokenizers package\. Save each one's `ids`"):
        td.TokenDataset(tmp_path / "a.pkl", 4)
