"""Packing text through a kill, in parts, by appending and into a store; and the metadata that comes of it."""

import gzip
import json
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, command, contents, run, train_tokenizer
from packed_texts import Bytes, chunks_in, ids_in, jsonl, sequences_in, some_texts, texts_in
from test_text_packing import Numbers

import tarred_datasets as td
from tarred_datasets.catalogs.tokens.metadata import Metadata
from tarred_datasets.packing.text import steps, survey
from tarred_datasets.plan.token_blocks import STATED_LENGTHS, stated_rows
from tarred_datasets.storage.access import Storage

FIXTURES = ROOT / "tests/fixtures"
TEXTS = some_texts(300)
CLASSES = [td.TarredSentenceDataset, td.TarredDocumentDataset, td.TarredL2RLanguageModelingDataset]

KILLED = """
import os, signal, sys
import packed_texts, tarred_datasets as td

class Bytes(packed_texts.Bytes):
    def text_to_ids(self, text):
        if text.startswith("<0.200>"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().text_to_ids(text)

getattr(td, sys.argv[1])(*sys.argv[2:], tokenizer=Bytes(), shard_tokens=1000)
"""


def pack(source, out, **options):
    return td.pack_text(source, out, **{"tokenizer": Bytes(), "shard_tokens": 1000, "workers": 1} | options)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(TEXTS).encode()))
    return tmp_path / "a.txt.gz"


@pytest.fixture
def tokenized(monkeypatch):
    seen, text_to_ids = [], Bytes.text_to_ids
    monkeypatch.setattr(Bytes, "text_to_ids", lambda self, text: seen.append(text) or text_to_ids(self, text))
    return seen


@pytest.mark.parametrize("function", ["pack_text", "pack_translation"])
def test_the_same_call_carries_on_after_a_kill(tmp_path, source, tokenized, function):
    sides, out = [source] * (1 if function == "pack_text" else 2), tmp_path / "out"
    killed = run(sys.executable, "-c", KILLED, function, *sides, out, check=False, cwd=Path(__file__).parent)
    assert (killed.returncode, (out / "metadata.json").exists()) == (-signal.SIGKILL, False), killed.stderr
    assert "not packed to its end" in command("verify", out).output
    with pytest.raises(td.ConfigError, match="an unfinished run of another command"):
        pack(source, out, shard_tokens=999)
    done = set(texts_in(out.glob("*.tar")))
    tokenized.clear()
    getattr(td, function)(*sides, out, tokenizer=Bytes(), shard_tokens=1000)
    assert len(done) > 150
    assert set(tokenized) & set(TEXTS) == set(TEXTS) - done
    getattr(td, function)(*sides, tmp_path / "fresh", tokenizer=Bytes(), shard_tokens=1000)
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize("as_objects", [False, True])
def test_parts_give_the_whole_and_a_finished_pack_is_left_alone(tmp_path, source, as_objects):
    source = TEXTS if as_objects else source
    parts = [pack(source, tmp_path / "out", part=f"{n}/3") for n in (1, 2, 3)]
    assert [part.finished for part in parts] == [False, False, True]
    with pytest.warns(UserWarning, match="holds these texts already"):
        again = pack(source, tmp_path / "out")
    assert (again.shards, again.samples, texts_in(again)) == (parts[2].shards, 300, TEXTS)
    pack(source, tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    with pytest.raises(td.ConfigError, match="already holds a dataset"):
        pack(TEXTS[1:], tmp_path / "out", part="0/2")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_parts_share_the_check_and_the_trained_tokenizer(tmp_path, source, monkeypatch):
    arguments = "pack-text", source, tmp_path / "out", "--train-vocab-size", 60, "--shard-tokens", 1000
    assert "Part 0/2 of 300 documents is done" in command(*arguments, "--part", "0/2").output
    monkeypatch.setattr(survey, "_tallies", None)
    monkeypatch.setattr(steps, "train", None)
    assert "Packed 300 documents" in command(*arguments, "--part", "1/2").output
    tokenizer = td.SentencePieceTokenizer(tmp_path / "out/tokenizer.model")
    dataset = td.TarredSentenceDataset(None, tmp_path / "out/metadata.json", tokenizer)
    assert dataset[299][0].tolist() == [2, *tokenizer.text_to_ids(TEXTS[299]), 3]


def test_a_changed_input_replaces_only_the_tars_that_it_reaches(tmp_path):
    path, out = tmp_path / "a.jsonl", tmp_path / "out"
    path.write_bytes(jsonl(TEXTS))
    pack(path, out, part="0/2")
    first = (out / "tokens_0.tar").stat().st_mtime_ns
    path.write_bytes(jsonl([*TEXTS[:80], TEXTS[80].upper(), *TEXTS[81:150]]))
    pack(path, out)
    pack(path, tmp_path / "fresh")
    assert (contents(out), (out / "tokens_0.tar").stat().st_mtime_ns) == (contents(tmp_path / "fresh"), first)


def test_a_shard_of_which_nothing_is_left_has_no_tar(tmp_path):
    records = [*TEXTS[:50], *["far too long " * 9] * 50, *TEXTS[50:100]]
    assert not pack(records, tmp_path / "out", max_tokens=100, part="0/2").finished
    packed = pack(records, tmp_path / "out", max_tokens=100, part="1/2")
    assert (texts_in(packed), packed.filtered) == (TEXTS[:100], {"max_tokens": 50})
    assert set(map(str, (tmp_path / "out").glob("*.tar"))) == set(packed.shards)
    with pytest.raises(td.ManifestError, match="None of the 300 lines is left"):
        pack(TEXTS, tmp_path / "none", max_tokens=2)
    assert contents(tmp_path / "none") == {}


def assert_states_its_tars(packed):
    metadata = Metadata(packed.metadata, Storage())
    tars = [sequences_in([path]) for path in packed.shards]
    borders = [np.cumsum([0, *map(len, own)]) for own in tars]
    assert metadata.tar_tokens() == [own[-1] for own in borders]
    for column, length in enumerate(STATED_LENGTHS):
        assert metadata.stated_rows(length).tolist() == [row[column] for own in borders for row in stated_rows(own)]
    assert metadata.stated_rows(500) is None


@pytest.mark.filterwarnings("error")
def test_appending_keeps_the_old_tars_and_their_metadata(tmp_path, source):
    out, more = tmp_path / "out", some_texts(100, 1)
    first = pack(source, out)
    old = contents(out)
    assert not pack(more, out, append=True, part="0/2").finished
    assert (out / "metadata.json").read_bytes() == old["metadata.json"]
    packed = pack(more, out, append=True, part="1/2")
    assert (texts_in(packed), packed.samples) == (TEXTS + more, 100)
    assert all(contents(out)[name.replace("metadata", "metadata.version_0")] == data for name, data in old.items())
    assert_states_its_tars(packed)
    assert len(td.TarredSentenceDataset(None, packed.metadata, Bytes())) == 400
    assert len(td.TarredSentenceDataset(first.shards, out / "metadata.version_0.json", Bytes())) == 300
    with pytest.warns(UserWarning, match="holds these texts already"):
        assert pack(more, out, append=True).shards == packed.shards
    next(out.glob(json.loads((out / "metadata.json").read_text())["stated_rows"]["file"])).unlink()
    assert Metadata(packed.metadata, Storage()).stated_rows(512) is None
    assert_states_its_tars(pack(some_texts(9, 2), out, append=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": Numbers()}, "another text tokenizer"),
        ({"special_tokens": "none"}, "its head differs"),
        ({"id_field": "text"}, "without a field for IDs"),
        ({"tokenizer": None, "train_vocab_size": 50}, "append cannot go with train_vocab_size"),
        ({"nemo_layout": True}, "nemo_layout cannot go with append"),
    ],
)
def test_an_append_that_does_not_fit_is_refused(tmp_path, options, message):
    pack(TEXTS[:3], tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        pack([{"text": "4 5"}], tmp_path, append=True, **options)
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("error")
def test_a_released_pack_can_be_appended_to(tmp_path):
    out = shutil.copytree(FIXTURES / "text_v1", tmp_path / "out")
    with pytest.raises(td.ConfigError, match="its special_tokens differs"):
        pack(["8 9"], out, tokenizer=Numbers(), special_tokens="none", append=True)
    packed = pack(["8 9"], out, tokenizer=Numbers(), append=True)
    dataset = td.TarredSentenceDataset(None, packed.metadata, Numbers())
    assert [dataset[row][0].tolist() for row in range(3)] == [[1, 4, 5, 2], [1, 7, 2], [1, 8, 9, 2]]
    assert_states_its_tars(packed)
    assert len(td.TarredSentenceDataset(packed.shards[0], FIXTURES / "text_v1/metadata.json", None)) == 2


def test_an_object_store_takes_the_output(s3, tmp_path, source):
    out, more = "s3://data/text", some_texts(50, 1)
    assert not pack(source, out, storage_options=s3, part="0/2").finished
    pack(source, out, storage_options=s3, part="1/2")
    packed = pack(more, out, storage_options=s3, append=True)
    assert len(td.TarredSentenceDataset(packed.shards, packed.metadata, Bytes(), storage_options=s3)) == 350
    pack(source, tmp_path / "local")
    pack(more, tmp_path / "local", append=True)
    td.download(f"{out}/**", tmp_path / "copy", storage_options=s3)
    assert contents(tmp_path / "copy") == contents(tmp_path / "local")


class Shifted(Bytes):
    def text_to_ids(self, text):
        return [token ^ 1 for token in text.encode()]


@pytest.mark.parametrize("folders", [["own"], ["own", "twin"], ["twin", "own"]])
def test_a_foreign_tar_is_refused_among_any_number_of_packs(tmp_path, source, folders):
    own, _ = pack(source, tmp_path / "own"), pack(source, tmp_path / "twin")
    other = pack(source, tmp_path / "other", tokenizer=Shifted())
    data = [tmp_path / folder for folder in folders]
    assert sum(1 for _ in td.TokenDataset(data, 64)) > len(own.shards)
    shutil.copy(other.shards[1], own.shards[1])
    shutil.rmtree(tmp_path / "own/tarred_index")
    with pytest.raises(td.ConfigError, match=r"own/tokens_1.tar is not a tar that .*own/metadata.json describes"):
        list(td.TokenDataset(data, 64))


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("has_index", [True, False])
def test_the_tars_of_another_pack_are_refused_and_any_of_its_own_load(tmp_path, source, kind, has_index):
    own, other = pack(source, tmp_path / "own"), pack(source, tmp_path / "other", tokenizer=Shifted())
    for folder in () if has_index else ("own", "other"):
        shutil.rmtree(tmp_path / folder / "tarred_index")
    for tars in (other.shards, other.shards[2], [*own.shards[:-1], other.shards[-1]]):
        with pytest.raises(
            td.ConfigError, match=r"other/tokens_\d+.tar is not a tar that .*own/metadata.json describes"
        ):
            kind(tars, own.metadata, None)
    (tmp_path / "moved.tgz").write_bytes(gzip.compress(Path(own.shards[1]).read_bytes()))
    with pytest.warns(UserWarning, match="The tars count"):
        assert len(kind([own.shards[3], tmp_path / "moved.tgz"], own.metadata, None)) > 1


@pytest.mark.parametrize("kind", CLASSES)
def test_version_1_refuses_what_it_can_tell(tmp_path, kind):
    small, large = FIXTURES / "text_v1", FIXTURES / "runs_0.1.0/data/text"
    with pytest.warns(UserWarning, match="The tars count"):
        assert len(kind(large / "tokens_1.tar", large / "metadata.json", None))
    same_count = pack(["4 5 6", "7"], tmp_path / "new", tokenizer=Numbers()).shards[0]
    for tars, metadata in [
        (small, large),  # Its own metadata lies beside it.
        (shutil.copy(large / "tokens_1.tar", tmp_path), small),  # Its chunk is past the last.
        (shutil.copy(large / "tokens_0.tar", tmp_path), small),
        (shutil.copy(same_count, tmp_path / "same.tar"), small),  # Only its count of tokens differs.
    ]:
        with pytest.raises(td.ConfigError, match="from another pack or another tokenizer"):
            kind(tars, metadata / "metadata.json", None)


def test_verify_finds_a_tar_of_another_pack_and_damaged_rows(tmp_path, source):
    own, other = pack(source, tmp_path / "own"), pack(source, tmp_path / "other", tokenizer=Shifted())
    for tool in ("verify", "inspect", "index"):
        assert command(tool, tmp_path / "own").exit_code == 0
    shutil.copy(other.shards[1], own.shards[1])
    (tmp_path / "own/tarred_index/tokens_1.tar.json").unlink()
    next((tmp_path / "own").glob("rows_*.npy")).write_bytes(b"damaged")
    done = command("verify", tmp_path / "own")
    assert done.exit_code == 1
    assert "tokens_1.tar is not a tar that" in done.output
    assert ".npy is not the file that" in done.output


@pytest.mark.parametrize("trained_here", [False, True])
def test_a_tokenizer_gives_the_same_bytes_on_any_number_of_threads(tmp_path, source, trained_here):
    options = {"tokenizer": None, "train_vocab_size": 60} if trained_here else {"tokenizer": train_tokenizer(tmp_path)}
    for workers in (1, 3):
        pack(source, tmp_path / str(workers), workers=workers, **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


def test_format_2_still_opens():
    folder = FIXTURES / "text_v2"
    packed = SimpleNamespace(shards=sorted(folder.glob("*.tar")), metadata=folder / "metadata.json")
    assert_states_its_tars(packed)
    assert (ids_in(packed), ["mask" in chunk for chunk in chunks_in(packed)]) == (["a", 7, "chat"], [False, True])
    with pytest.warns(UserWarning, match="has masks"):
        dataset = td.TarredSentenceDataset(None, packed.metadata, None)
    assert [dataset[row][0].tolist() for row in range(3)] == [[4, 5, 2], [300, 2], [6, 4, 2, 7, 5, 2]]
    (batch,) = td.Loader(td.TokenDataset(folder, 16, packing="documents"), batch_size=9)
    assert sorted(batch["labels"][batch["labels"] >= 0].tolist()) == [2, 2, 2, 5, 5]
