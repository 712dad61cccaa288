"""What docs/text.md says of the tensors of NeMo's classes, on a tiny GPT-2."""

import numpy as np
import pytest
import torch
from helpers import peer
from torch.nn.functional import cross_entropy

import tarred_datasets as td

TEXTS = ["4 5 6", "7 8", "10 11 12 13"]
PAD = 9


class Numbers:
    pad_id, bos_id, eos_id = PAD, 1, 2

    def text_to_ids(self, text):
        return [int(word) if word.isdecimal() else 3 for word in text.split()]


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    return tmp_path / "a.txt"


@pytest.fixture
def packed(texts):
    return td.pack_text(texts, texts.parent / "lm", tokenizer=Numbers())


@pytest.fixture(scope="module")
def gpt2():
    transformers = peer("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)


def whole(dataset):
    (batch,) = td.Loader(dataset, batch_size=len(dataset), shuffle=False)
    return batch


def alone(gpt2):
    """The mean loss of the documents' tokens, with each document run by itself."""
    documents = [torch.tensor([[1, *Numbers().text_to_ids(text), 2]]) for text in TEXTS]
    sums = [gpt2(ids, labels=ids).loss * (ids.numel() - 1) for ids in documents]
    return pytest.approx(float(sum(sums)) / sum(ids.numel() - 1 for ids in documents), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [td.TarredL2RLanguageModelingDataset, td.TarredDocumentDataset])
def test_transformers_shifts_the_labels_a_second_time(gpt2, packed, kind):
    ids, _, labels, *_ = whole(kind(None, packed.metadata, None, 7))
    output = gpt2(ids, labels=labels)
    assert labels[0, 0] == ids[0, 1]
    torch.testing.assert_close(output.loss, cross_entropy(output.logits[:, :-1].mT, labels[:, 1:]))
    assert abs(output.loss - cross_entropy(output.logits.mT, labels)) > 0.05


@pytest.mark.slow
def test_the_document_mask_leaks_and_the_positions_alone_do_not(gpt2, packed):
    ids, mask, labels, positions, documents = whole(td.TarredDocumentDataset(None, packed.metadata, None, 18))

    def loss(**options):
        return float(cross_entropy(gpt2(ids, position_ids=positions, use_cache=False, **options).logits.mT, labels))

    assert documents.max() == 2
    assert loss() == alone(gpt2)
    assert loss(attention_mask=mask) != alone(gpt2)
    assert loss(attention_mask=(documents[:, :, None] == documents[:, None]).tril()[:, None]) == alone(gpt2)


@pytest.mark.slow
def test_padding_counts_in_the_loss_unless_it_is_masked(gpt2, packed):
    ids, mask = whole(td.TarredSentenceDataset(None, packed.metadata, None))
    assert float(gpt2(ids, labels=ids.masked_fill(mask == 0, -100)).loss) == alone(gpt2)
    assert float(gpt2(ids, labels=ids).loss) != alone(gpt2)


def test_which_labels_of_a_language_model_are_padding(packed):
    ids, mask = whole(td.TarredSentenceDataset(None, packed.metadata, None))
    assert (ids[1].tolist(), mask[1].tolist()) == ([1, 7, 8, 2, PAD, PAD], [1, 1, 1, 1, 0, 0])

    _, mask, labels = whole(td.TarredL2RLanguageModelingDataset(None, packed.metadata, None, 6))
    assert (labels[-1].tolist(), mask[-1].tolist()) == ([13, 2, PAD, PAD, PAD, PAD], [1, 1, 0, 0, 0, 0])
    assert mask[:-1].all()

    ids, mask, labels, *_ = whole(td.TarredDocumentDataset(None, packed.metadata, None, 18))
    assert torch.equal(labels == -100, (ids == 2) | (mask == 0))
    assert mask[ids == 2].tolist() == [1, 1, 1]


def test_windows_of_nemos_layout_mask_a_real_token_with_the_paddings_id(tmp_path):
    (tmp_path / "a.txt").write_text(f"4 {PAD} 5 6 7")
    packed = td.pack_text(tmp_path / "a.txt", tmp_path / "lm", tokenizer=Numbers(), nemo_layout=True)
    batch = whole(td.TarredL2RLanguageModelingDataset(packed.shards, packed.metadata, Numbers(), 3))
    assert [field.tolist() for field in batch] == [[[4, PAD, 5]], [[1, 0, 1]], [[PAD, 5, 6]]]


@pytest.mark.parametrize(("nemo_layout", "expected"), [(False, [1, 1, 1, 0, 0]), (True, [1, 1, 1, 1, 0])])
def test_which_labels_of_a_pair_are_padding(texts, nemo_layout, expected):
    packed = td.pack_translation(texts, texts, texts.parent / "mt", tokenizer=Numbers(), nemo_layout=nemo_layout)
    dataset = td.TarredTranslationDataset(packed.shards, packed.metadata, Numbers(), Numbers())
    *_, mask, labels = dataset[0] if nemo_layout else whole(dataset)
    (row,) = np.flatnonzero(labels[:, 0] == 7)
    assert (labels[row].tolist(), mask[row].tolist()) == ([7, 8, 2, PAD, PAD], expected)


def test_targets_without_a_start_token_are_warned_of(texts):
    packed = td.pack_translation(texts, texts, texts.parent / "mt", tokenizer=Numbers(), special_tokens="eos")
    with pytest.warns(UserWarning, match="first token is never a label.*td.TranslationDataset"):
        dataset = td.TarredTranslationDataset(None, packed.metadata, None, None)
    assert dataset[0][4].tolist() == [5, 6, 2]
