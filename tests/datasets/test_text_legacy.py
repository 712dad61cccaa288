"""Shards as NeMo 1 wrote them, built here by hand from its documented layouts."""

import io
import itertools
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_resumes, assert_same, write_tar
from torch.utils.data import DataLoader

import tarred_datasets as td
from tarred_datasets.datasets.tokens import windows
from tarred_datasets.storage.files import OpenFiles

PAD, OTHER_PAD = SimpleNamespace(pad_id=0), SimpleNamespace(pad_id=1)


def batch(number):
    return {"src": np.array([[2, 10 + number, 3], [2, 3, 0]]), "tgt": np.array([[2, 7, 8, 3], [2, 3, 1, 1]])}


def metadata(folder, content, name="metadata.json"):
    (folder / name).write_text(json.dumps(content), encoding="utf-8-sig")
    return folder / name


def batches(folder, tar="batches.tokens.16.{}.tar", member="batch-{}.pkl", first=1):
    tars = [{member.format(n): pickle.dumps(batch(n)) for n in numbers} for numbers in (range(4), range(4, 7))]
    return [write_tar(folder / tar.format(number), {"README": b"", **own}) for number, own in enumerate(tars, first)]


@pytest.mark.parametrize(
    ("tar", "member", "first"),
    [
        ("parallel.batches.tokens.16.{}.tar", "out/v1.2/fragment-0-batch-{}.pkl", 0),
        ("batches.tokens.16.{}.tar", "./en.fr-{}.pkl", 1),
    ],
)
def test_translation_items_from_every_layout(tmp_path, tar, member, first):
    tars = batches(tmp_path, tar, member, first)
    listed = metadata(
        tmp_path, {"num_batches": 7, "tar_files": [f"/moved/{tar.name}" for tar in tars]}, "metadata.tokens.16.json"
    )
    dataset = td.TarredTranslationDataset(None, listed, PAD, OTHER_PAD, shuffle_n=0)
    expected = (
        batch(0)["src"],
        np.array([[1, 1, 1], [1, 1, 0]], np.int32),
        np.array([[2, 7, 8], [2, 3, 1]]),
        np.array([[1, 1, 1], [1, 1, 0]], np.int32),
        np.array([[7, 8, 3], [3, 1, 1]]),
    )
    assert_same(next(iter(dataset)), expected)
    assert_same(next(iter(td.Loader(dataset))), tuple(map(torch.from_numpy, expected)))
    assert next(iter(DataLoader(dataset)))[0].shape == (1, 2, 3)
    assert [int(item[0][0, 1]) for item in td.Loader(dataset, num_workers=2)] == list(range(10, 17))
    assert (len(dataset), dataset.tarpath, dataset.metadata["num_batches"]) == (7, list(map(str, tars)), 7)


def test_reversal_comes_before_the_prepended_id(tmp_path):
    files = batches(tmp_path), metadata(tmp_path, {"num_batches": 7})
    item = td.TarredTranslationDataset(*files, OTHER_PAD, PAD, reverse_lang_direction=True, prepend_id=99)[0]
    assert (item[0].tolist(), item[1][1].tolist()) == ([[99, 2, 7, 8, 3], [99, 2, 3, 1, 1]], [1, 1, 1, 0, 0])
    assert item[4].tolist() == [[10, 3], [3, 0]]
    with pytest.warns(UserWarning, match="prepend_id is 0"):
        assert td.TarredTranslationDataset(*files, PAD, PAD, prepend_id=0)[0][0].shape == (2, 3)


def test_sentences_trust_the_tars_cover_all_ranks_and_resume(tmp_path):
    files = batches(tmp_path), metadata(tmp_path, {"num_batches": 8})
    with pytest.warns(UserWarning, match="gives num_batches as 8, but the tars hold 7"):
        dataset = td.TarredSentenceDataset(*files, PAD)
    loaders = [td.Loader(dataset, rank=rank, world_size=3, equal_steps=False) for rank in range(3)]
    assert sorted(int(ids[0, 1]) for loader in loaders for ids, _ in loader) == list(range(10, 17))
    assert_resumes(dataset)
    assert next(iter(td.Loader(dataset, batch_size=3)))[1].shape == (6, 3)
    with pytest.raises(ValueError, match="whole batch already"):
        len(td.Loader(dataset, batch_tokens=99))


def test_a_bad_batch_is_named_or_skipped_and_a_cut_tar_is_not_taken_for_a_short_one(tmp_path):
    members = {"a.pkl": pickle.dumps(batch(0)), "b.pkl": pickle.dumps({"src": range(3)}), "c.pkl": pickle.dumps([1])}
    files = write_tar(tmp_path / "a.tar", members), metadata(tmp_path, {})
    with pytest.raises(td.DecodeError, match=r"'b\.pkl' in .* is refused"):
        list(td.TarredSentenceDataset(*files, PAD, shuffle_n=0))
    with pytest.raises(td.DecodeError, match=r"'b\.pkl' in .* holds a range that is not a matrix"):
        td.TarredSentenceDataset(*files, PAD, trust_pickle=True).get("b.pkl")
    skipping = td.TarredSentenceDataset(*files, PAD, on_error="skip")
    assert (len(list(skipping)), skipping.stats.num_skipped) == (1, 2)
    files[0].write_bytes(files[0].read_bytes()[:1024])
    with pytest.raises(td.ShardError, match="truncated"):
        td.TarredSentenceDataset(*files, PAD)


def npy(tokens):
    buffer = io.BytesIO()
    np.save(buffer, tokens)
    return buffer.getvalue()


FORMS = {"npy": npy, "pkl": pickle.dumps, "list.pkl": lambda tokens: pickle.dumps(tokens.tolist())}


@pytest.mark.parametrize("form", FORMS)
def test_a_chunk_that_was_appended_to_gives_its_first_part_with_a_warning(tmp_path, form):
    tar = write_tar(tmp_path / "a.tar", {f"a.{form}": FORMS[form](np.arange(5)) + FORMS[form](np.arange(9))})
    with pytest.warns(UserWarning, match=r"a\.tar.* goes on after its first"):
        assert len(td.TarredL2RLanguageModelingDataset(tar, metadata(tmp_path, {}), PAD, 4)) == 1


def test_a_batch_that_was_appended_to_gives_its_first_part_with_a_warning(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.pkl": pickle.dumps(batch(0)) + pickle.dumps(batch(1))})
    dataset = td.TarredSentenceDataset(tar, metadata(tmp_path, {}), PAD)
    with pytest.warns(UserWarning, match="goes on after its first pickle"):
        assert dataset[0][0].tolist() == batch(0)["src"].tolist()


def chunks(folder, form, sizes):
    """Chunk c holds 1000 c, 1000 c + 1, and so on."""
    members = [(f"out/chunk_{c}.{form}", FORMS[form](1000 * c + np.arange(size))) for c, size in enumerate(sizes)]
    tars = [write_tar(folder / f"text_{number}.tar", members[number::2]) for number in range(2)]
    return tars, metadata(folder, {"num_chunks": len(sizes), "num_text": sum(sizes)})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("step", "starts"), [(None, [0, 1000, 1004, 3000]), (3, [0, 1000, 1003, 3000, 3003])])
def test_an_epoch_has_every_window_and_counts_short_chunks(tmp_path, form, step, starts):
    with pytest.warns(UserWarning, match=r"2 short chunk\(s\) give no window, the first being 'out/chunk_2"):
        dataset = td.TarredL2RLanguageModelingDataset(*chunks(tmp_path, form, [5, 9, 4, 8, 0]), PAD, 4, step)
    ((ids, mask, labels),) = td.Loader(dataset, batch_size=9)
    assert sorted(ids.tolist()) == [list(range(start, start + 4)) for start in starts]
    assert_same((labels, mask), (ids + 1, (ids != 0).float()))
    assert_same(dataset[0], (np.arange(4), np.array([0, 1, 1, 1], np.float32), np.arange(1, 5)))
    assert (len(dataset), dataset.stats.filtered) == (len(starts), {"short_chunks": 2})


@pytest.mark.filterwarnings("ignore:.*worker processes")
@pytest.mark.parametrize("workers", [0, 2, 7])
def test_direct_iteration_is_endless_and_a_loader_resumes(tmp_path, workers):
    dataset = td.TarredL2RLanguageModelingDataset(*chunks(tmp_path, "npy", [13, 13]), PAD, 4)
    starts = [int(ids[0]) for ids, _, _ in itertools.islice(DataLoader(dataset, None, num_workers=workers), 18)]
    assert all(sorted(starts[lap : lap + 6]) == [0, 4, 8, 1000, 1004, 1008] for lap in (0, 6, 12))
    assert starts[:6] != starts[6:12]
    assert_resumes(dataset, batch_tokens=8)


def test_npy_is_read_by_window_and_a_pickle_is_decoded_once_and_not_kept_for_ever(tmp_path, monkeypatch):
    dataset = td.TarredL2RLanguageModelingDataset(*chunks(tmp_path / "a", "npy", [901] * 4), PAD, 100)
    sizes, read = [], OpenFiles.read
    monkeypatch.setattr(OpenFiles, "read", lambda *args, **rest: sizes.append(args[3]) or read(*args, **rest))
    next(iter(td.Loader(dataset, batch_size=3)))
    assert sizes == [101 * 8] * 3

    dataset = td.TarredL2RLanguageModelingDataset(*chunks(tmp_path / "b", "pkl", [801] * 60), PAD, 2)
    names, decode = [], windows.read_pickled
    monkeypatch.setattr(
        windows, "read_pickled", lambda member, trust: names.append(member.name) or decode(member, trust)
    )
    assert sum(len(ids) for ids, _, _ in td.Loader(dataset, batch_size=100)) == 60 * 400
    assert len(names) == len(set(names)) == 60
    assert len(dataset._decoded) < 30


@pytest.mark.parametrize(
    "data", [npy(np.zeros(9)), npy(np.array([[1], [1, 2]], object)), npy(np.arange(9))[:-1], b"text"], ids=range(4)
)
def test_a_chunk_that_is_not_tokens_is_named_or_counted(tmp_path, data):
    files = write_tar(tmp_path / "a.tar", {"good.npy": npy(np.arange(9)), "bad.npy": data}), metadata(tmp_path, {})
    with pytest.raises(td.DecodeError, match=r"'bad\.npy' in"):
        td.TarredL2RLanguageModelingDataset(*files, PAD, 4)
    with pytest.warns(UserWarning, match="1 unreadable chunk"):
        assert len(td.TarredL2RLanguageModelingDataset(*files, PAD, 4, on_error="skip")) == 2
