"""Token files that megatron-core and transformers write themselves."""

import pickle

import numpy as np
import pytest
import torch
from helpers import flat, peer
from token_files import documents_in, stream_of, write_files

import tarred_datasets as td

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "int32", "int64", "float32", "float64"])
@pytest.mark.parametrize("multimodal", [False, True])
def test_files_that_megatron_core_writes(tmp_path, dtype, multimodal):
    builders = peer("megatron.core.datasets.indexed_dataset")
    rng = np.random.default_rng(0)
    documents = [[rng.integers(0, 128, rng.integers(1, 50)).tolist() for _ in range(1 + at % 3)] for at in range(200)]
    builder = builders.IndexedDatasetBuilder(f"{tmp_path}/a.bin", getattr(np, dtype), multimodal)
    for document in documents[:100]:
        builder.add_document(torch.tensor(flat(document)), list(map(len, document)), [0] * len(document))
    for document in documents[100:]:
        for sequence in document:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(f"{tmp_path}/a.idx")
    if dtype.startswith("float"):
        with pytest.raises(td.DecodeError, match=f"holds {dtype}"):
            stream_of(tmp_path / "a")
        return
    assert documents_in(stream_of(tmp_path / "a")) == list(map(flat, documents))

    builder = builders.IndexedDatasetBuilder(f"{tmp_path}/unended.bin", getattr(np, dtype), multimodal)
    sequences = [sequence for document in documents for sequence in document]
    for sequence in sequences:
        builder.add_item(torch.tensor(sequence))
    builder.finalize(f"{tmp_path}/unended.idx")
    assert documents_in(stream_of(tmp_path / "unended")) == sequences


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_what_a_tokenizer_of_transformers_returns_is_read_without_trust(tmp_path, protocol):
    tokenizers = peer("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "a": 1, "b": 2}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = peer("transformers").PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    values = [tokenizer(["a b a", "b"], padding=True, return_tensors="pt"), [tokenizer("b b")]]
    files = {f"{at}.pkl": pickle.dumps(value, protocol) for at, value in enumerate(values)}
    files["2.pkl"] = pickle.dumps(peer("transformers").BatchEncoding({"input_ids": [1]}), 0)
    assert documents_in(stream_of(write_files(tmp_path, files))) == [[1, 2, 1], [2], [2, 2], [1]]
