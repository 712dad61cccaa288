"""Manifests in pages: the same samples however the lines were cut up, and summaries that agree with the rows."""

import gzip
import pickle
import random

import numpy as np
import pytest
from helpers import RATE, assert_same, corpus, train_tokenizer, write_lines

import tarred_datasets as td
from tarred_datasets.catalogs.nemo import arranging
from tarred_datasets.catalogs.nemo.paged import PagedManifest
from tarred_datasets.catalogs.nemo.pages import StoredPages
from tarred_datasets.engine import keys
from tarred_datasets.formats import json_lines, json_tables, spill, text_files
from tarred_datasets.plan.histogram import Histogram
from tarred_datasets.storage import blocks


def cut_small(patch):
    """Every buffer holds a few lines."""
    for module, name in ((json_tables, "PIECE_BYTES"), (json_lines, "_BLOCK_BYTES"), (spill, "_RUN_BYTES")):
        patch.setattr(module, name, 300)
    patch.setattr(arranging, "_HELD_BYTES", 700)
    patch.setattr(keys, "_HELD_BYTES", 100)
    patch.setattr(arranging, "PAGE_LINES", 4)
    pieces = text_files._pieces
    patch.setattr(
        text_files,
        "_pieces",
        lambda *given: (own[at : at + 90] for own in pieces(*given) for at in range(0, len(own), 90)),
    )


def uneven(index):
    """Fields whose type is only known from all lines."""
    fields = {"gain": 0.5 if index == 30 else index, "meta": {"a": 1} if index < 20 else {"b": [index, 0.5]}}
    return fields | ({"units": [index] * 3, "lang": "en"} if index > 9 else {}) | {"_skipme": index % 11 == 3}


@pytest.fixture
def data(tmp_path):
    """Lines in no order, of which some name the same clip."""
    made = corpus(tmp_path / "data", [9, 0, 17, 1, 13], extra=uneven)
    lines = made.lines + made.lines[5:12]
    random.Random(0).shuffle(lines)
    write_lines(made.manifest, lines)
    return made._replace(lines=lines)


def with_line(sample, context):
    return sample | {"line": dict(context.line)}


@pytest.mark.parametrize("form", ["plain", "gzip", "line by line", "without shard_id", "many files"])
def test_small_pieces_and_pages_give_the_same_samples_and_digests(data, tmp_path, monkeypatch, form):
    if form == "gzip":
        data.manifest.write_bytes(gzip.compress(data.manifest.read_bytes()))
    elif form == "line by line":
        write_lines(data.manifest, [*data.lines[:-1], data.lines[-1] | {"lang": 7}])
    elif form == "without shard_id":
        write_lines(data.manifest, [{k: v for k, v in line.items() if k != "shard_id"} for line in data.lines])
    elif form == "many files":
        parts = [write_lines(tmp_path / f"m{at}.json", data.lines[at : at + 1]) for at in range(len(data.lines))]
        data = data._replace(manifest=parts)

    def read(cache):
        options = {"max_duration": 0.09, "cache_dir": tmp_path / cache}
        dataset = data.dicts(fields=["gain", "units"], transform=with_line, **options)
        histogram = dataset._cost_by_shard("duration").histogram
        ids = [sample[4] for sample in data.dataset(**options)]
        return list(dataset), ids, dataset._state_identity(), histogram.counts.tolist(), histogram.total

    expected = read("whole")
    cut_small(monkeypatch)
    found = read("cut")
    assert [sample.pop("line") for sample in found[0]] == [sample.pop("line") for sample in expected[0]]
    assert_same(found[0], expected[0])
    assert found[1:] == expected[1:]
    kept = [line for line in data.lines if line["duration"] <= 0.09 and not line["_skipme"]]
    assert found[1] == sorted(range(len(kept)), key=lambda index: kept[index]["shard_id"])
    assert len({sample["key"] for sample in found[0]}) == len(kept)


@pytest.mark.parametrize("small", [False, True])
def test_a_bad_line_is_named_in_any_piece_and_any_file(tmp_path, monkeypatch, small):
    if small:
        cut_small(monkeypatch)
    lines = [{"audio_filepath": f"{n}.wav", "duration": -1 if n == 47 else 1} for n in range(60)]
    with pytest.raises(td.ManifestError, match=r"all.json, line 48 has duration -1"):
        td.ASRAudioText(write_lines(tmp_path / "all.json", lines))
    with pytest.raises(td.ManifestError, match=r"m45.json, line 3 has duration -1"):
        td.ASRAudioText([write_lines(tmp_path / f"m{at}.json", lines[at : at + 3]) for at in range(0, 60, 3)])


class Plain(td.TarredDataset):
    def __init__(self, data, **options):
        super().__init__(**options)
        self.rows = self.rows_of(data)

    def load(self, row, member, context):
        return context.key

    def collate(self, samples, allocate):
        return list(samples)


def letters(line):
    return list(line["text"].encode())


SPEED = {"speed": {"prob": 1.0, "sr": RATE, "resample_type": "kaiser_fast", "min_speed_rate": 0.5, "max_speed_rate": 2}}
KINDS = {
    "dicts": lambda data: data.dicts(tokenizer=letters),
    "filtered": lambda data: data.dicts(min_duration=0.03, max_duration=0.08, costs={"tokens": "gain"}),
    "characters": lambda data: data.dataset(max_utts=20, bos_id=99),
    "some tars": lambda data: data._replace(tars=data.tars[:1:-1]).dataset(),
}


@pytest.mark.parametrize("name", ["duration", "length", "seconds", "tokens"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cost_by_shard_is_that_of_the_whole_column(data, monkeypatch, kind, name):
    cut_small(monkeypatch)
    dataset = KINDS[kind](data)
    assert_agrees(dataset, name)


def assert_agrees(dataset, name):
    found, whole, bounds = dataset._cost_by_shard(name), dataset.cost(name), dataset.rows.shard_bounds
    expected = Histogram.of(whole, bounds)
    assert found.histogram.tops.tolist() == expected.tops.tolist()
    assert found.histogram.counts.tolist() == expected.counts.tolist()
    assert found.histogram.total == pytest.approx(expected.total, rel=1e-4)
    assert [found.of_shard(at).tolist() for at in range(len(bounds) - 1)] == [
        own.tolist() for own in np.split(whole, bounds[1:-1])
    ]


def test_a_shard_that_a_filter_empties_has_no_costs(data):
    dataset = data.dicts(min_duration=0.02, tokenizer=letters)
    assert dataset.rows.shard_bounds[3] == dataset.rows.shard_bounds[4]
    assert_agrees(dataset, "tokens")


def test_pages_stay_readable_when_their_memory_is_let_go(data, monkeypatch):
    expected = list(data.dicts())
    monkeypatch.setattr(blocks, "_MOST_RESIDENT", 0)
    assert_same(list(data.dicts()), expected)


def test_plain_datasets_have_costs_by_shard_too(data):
    assert_agrees(Plain(data.manifest), "length")
    assert_agrees(Plain(data.dicts().rows.catalog), "seconds")
    assert Plain(data.manifest)._cost_by_shard("tokens") is None


def test_an_augmentor_raises_the_tops_above_what_clips_can_come_to(data):
    dataset = data.dataset(augmentor=SPEED)
    found = dataset._cost_by_shard("duration")
    assert found.of_shard(0).tolist() == dataset.cost("duration")[: dataset.rows.shard_bounds[1]].tolist()
    bounds = np.repeat(found.histogram.tops, found.histogram.counts.sum(axis=0, dtype=int))
    assert (np.sort(dataset.cost("duration")) <= bounds).all()
    assert dataset.cost("duration").max() > dataset._cost_by_shard("seconds").histogram.tops[-1]


def test_there_is_no_cost_by_shard_where_the_summaries_do_not_tell(data):
    own = type("Own", (td.AudioDataset,), {"cost": lambda self, name: np.ones(len(self))})
    assert own(data.tars, data.manifest, sample_rate=RATE)._cost_by_shard("duration") is None
    for unknown in (None, 0):
        write_lines(data.manifest, [*data.lines, data.lines[0] | {"duration": unknown, "_skipme": False}])
        assert data.dicts()._cost_by_shard("duration") is None


def test_reading_a_row_touches_only_its_own_page(data, monkeypatch):
    write_lines(data.manifest, [line | {"label": "ab"[len(line["text"]) % 2]} for line in data.lines])
    featurizer = td.WaveformFeaturizer(RATE)
    files = {"audio_tar_filepaths": data.tars, "manifest_filepath": data.manifest}
    makers = [
        lambda: data.dicts(fields=["text", "units"], transform=with_line, max_duration=0.09),
        lambda: data.dataset(max_duration=0.09),
        lambda: td.TarredAudioToSpeechLabelDataset(**files, labels=None, featurizer=featurizer, min_duration=0.02),
    ]
    for make in makers:
        make()
    read, table = [], StoredPages.table
    monkeypatch.setattr(StoredPages, "table", lambda self, page: read.append(page) or table(self, page))
    monkeypatch.setattr(PagedManifest, "_stored", None)
    monkeypatch.setattr(PagedManifest, "listing", None)
    for make in makers:
        dataset = pickle.loads(pickle.dumps(make()))
        assert dataset._cost_by_shard("duration") and dataset._summary_identity() and not read
        assert len(dataset[-1]) >= 4
        assert len(read) == 1
        read.clear()


def test_the_summary_identity_follows_the_samples_and_not_their_place(data, tmp_path):
    def identity(change=lambda line: {}, tars=data.tars, **options):
        manifest = write_lines(tmp_path / f"{random.random()}.json", [line | change(line) for line in data.lines])
        return td.AudioDataset(tars, manifest, sample_rate=RATE, fields=["gain"], **options)._summary_identity()

    first = identity()
    assert identity(lambda line: {"audio_filepath": f"/moved/{line['audio_filepath']}", "note": "new"}) == first
    assert identity(max_duration=9) == first
    assert identity(max_duration=0.088) == identity(max_duration=0.089)
    changed = identity(lambda line: {"gain": 1.5} if line["gain"] == 8 else {})
    assert changed.rows == first.rows and changed.columns["gain"] != first.columns["gain"]
    edits = [{"text": "other"}, {"duration": 0.001}, {"_skipme": True}, {"offset": 0.001}]
    others = [identity(lambda line, edit=edit: edit if line["gain"] == 8 else {}) for edit in edits]
    others += [identity(max_duration=0.09), identity(min_duration=0.02), identity(tars=data.tars[::-1])]
    assert len({own.rows for own in (first, *others)}) == len(others) + 1


def test_token_counts_are_cached_only_for_a_tokenizer_that_can_be_told_from_others(data, tmp_path, monkeypatch):
    model = train_tokenizer(tmp_path)
    expected = [len(sample["tokens"]) for sample in data.dicts(tokenizer=td.SentencePieceTokenizer(model))]
    assert data.dicts(tokenizer=td.SentencePieceTokenizer(model)).cost("tokens").tolist() == expected
    characters = data.dataset().cost("tokens")
    assert data.dataset(bos_id=99).cost("tokens").tolist() == (characters + 1).tolist()
    monkeypatch.setattr(td.SentencePieceTokenizer, "text_to_ids", lambda self, text: [1])
    assert data.dicts(tokenizer=td.SentencePieceTokenizer(model)).cost("tokens").tolist() == expected
    subclass = type("Own", (td.SentencePieceTokenizer,), {})
    for other in (subclass(model), td.SentencePieceTokenizer(model, ["<x>"], legacy=True)):
        assert set(data.dicts(tokenizer=other).cost("tokens")) == {1}


def test_transcripts_in_files_of_their_own_are_counted_anew(tmp_path):
    data = corpus(tmp_path, [1], extra=lambda _: {"text": None, "text_filepath": "t.txt"})
    for text in ("a", "abc"):
        (tmp_path / "t.txt").write_text(text)
        assert data.dataset().cost("tokens").tolist() == [len(text)]


def test_a_damaged_page_of_a_large_file_is_named_and_never_skipped(data, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_CHECKED_AT_ONCE", 0)
    data.dicts(cache_dir=tmp_path / "cache")
    (stored,) = tmp_path.glob("cache/manifest/*.arrow")
    stored.write_bytes(stored.read_bytes().replace(b"u8.wav", b"u7.wav"))
    with pytest.raises(td.TarredError, match=rf"{stored.name} is damaged. Remove it, and start again"):
        list(data.dicts(cache_dir=tmp_path / "cache", on_error="skip"))
