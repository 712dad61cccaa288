"""Token files in the forms that other tools write, and a plain reading of a stream of them."""

import io
import itertools
import json
import pickle
import struct

import numpy as np
import torch

from tarred_datasets.catalogs.tokens.stream import TokenStream
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}


def npy(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), np.asanyarray(array), version)
    return file.getvalue()


def pt(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def jsonl(values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


def llmc(tokens, llama=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(tokens)) if llama else (20240520, 1, len(tokens))
    return header.tobytes() + np.array(tokens, "<u4" if llama else "<u2").tobytes()


def megatron(documents, dtype="uint16", name="corpus"):
    """The two files, by name. Each document is a list of sequences."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(firsts))
    index = header + lengths.tobytes() + pointers.tobytes() + firsts.tobytes()
    return {f"{name}.bin": b"".join(sequence.tobytes() for sequence in sequences), f"{name}.idx": index}


def write_files(folder, files):
    """Values that are not bytes are pickled."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
    return folder


def stream_of(data, storage=None, **options):
    defaults = {"strict": True, "field": None, "dtype": None, "eos_id": None, "trust_pickle": False}
    return TokenStream(data, storage or Storage(), **defaults | options)


def spans_in(stream):
    """Each document's open block, start and stop."""
    files = OpenFiles()
    for number in range(len(stream.blocks) - 1):
        block = stream.open(number, files)
        for start, stop in itertools.pairwise(block.borders(files).tolist()):
            yield block, start, stop


def documents_in(stream):
    files = OpenFiles()
    return [block.read(start, stop, files).tolist() for block, start, stop in spans_in(stream)]
