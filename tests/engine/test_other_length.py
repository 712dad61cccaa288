"""A state of token rows, taken over to another length."""

import json
from collections import defaultdict

import numpy as np
import pytest
from helpers import ROOT, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Cluster, force_large
from numbered_tokens import all_of, numbered_documents, rows_in, small_blocks, tokens_in, write_pickles

import tarred_datasets as td
from tarred_datasets.plan.laps import Lap, Rest, split_key
from tarred_datasets.plan.order import spell_ranges
from tarred_datasets.plan.token_rows import Packing

WEB, CODE = numbered_documents(300), numbered_documents(60, first=100_000, seed=1)
both_packings = pytest.mark.parametrize("packing", ["concat", "documents"])


@pytest.fixture(params=["one block", "blocks", "windows"])
def folder(request, tmp_path, monkeypatch):
    if request.param != "one block":
        small_blocks(monkeypatch)
    if request.param == "windows":
        force_large(monkeypatch, 16)
    write_pickles(tmp_path / "web", WEB)
    write_pickles(tmp_path / "code", CODE, 2)
    return tmp_path


def mix(folder, length, packing, **options):
    return td.Mix(
        {name: td.TokenDataset(folder / name, length, packing=packing) for name in ("web", "code")}, **options
    )


def note_laps(cluster, steps, laps):
    """Run so many steps, and add their tokens to the list of their source and lap."""
    plans = [loader.plan() for loader in cluster.loaders]
    for step, batches in enumerate(cluster.run(steps)):
        keys = [key for plan in plans for key in plan.keys(step)]
        for key, row in zip(keys, rows_in([batches]), strict=True):
            laps[key.partition("/")[0], split_key(key)[1].number] += row


@settings(max_examples=200)
@given(st.lists(st.integers(1, 40), max_size=30), st.lists(st.integers(1, 50), min_size=2, max_size=4), st.data())
def test_the_rest_of_a_block_is_just_its_unread_tokens_and_takes_no_more_rows(sizes, lengths, data):
    whole, seed = data.draw(st.booleans()), data.draw(st.sampled_from([None, 1, 2]))
    borders = np.cumsum([7, *sizes]) if whole else np.array([7, 7 + sum(sizes)])
    unread, lap = set(range(7, 7 + sum(sizes))), Lap(seed)
    for length in lengths:
        packing = Packing(length, whole, drop=False)
        layout = packing.layout(borders, 3, lap)
        assert sorted(spell_ranges(*layout.pieces).tolist()) == sorted(unread)
        assert np.bincount(layout.row_of_piece, layout.pieces.sizes).max(initial=0) <= length
        assert layout.rows <= packing.layout(borders, 3, Lap(seed)).rows
        if not layout.rows:
            return
        read = data.draw(st.sets(st.integers(0, layout.rows - 1), max_size=min(layout.rows - 1, 3)))
        unread -= set(spell_ranges(*layout.pieces.chosen(np.isin(layout.row_of_piece, list(read)))).tolist())
        left = np.setdiff1d(np.arange(layout.rows), list(read)) - layout.rows
        lap = lap._replace(rests=(*lap.rests, Rest.of(length, left)))
        assert split_key(lap.key("5")) == ("5", lap)


@both_packings
@pytest.mark.parametrize("lengths", [(16, 64), (64, 24), (16, 40, 16, 100)])
@pytest.mark.parametrize("shuffle", [True, False])
def test_the_epoch_ends_with_just_the_unread_tokens(folder, packing, lengths, shuffle):
    state, seen = None, []
    for number, length in enumerate(lengths):
        dataset = td.TokenDataset(folder / "web", length, packing=packing)
        is_last = number == len(lengths) - 1
        cluster = Cluster(dataset, 1 if is_last else 2 + number, state, batch_size=2, seed=number, shuffle=shuffle)
        seen += cluster.run(None if is_last else 5)
        state = cluster.state()
    assert tokens_in(seen) == all_of(WEB)
    assert "rests" not in state["places"] and cluster.loaders[0].epoch == 1
    following = cluster.run()
    assert tokens_in(following) == all_of(WEB) and len(following) == len(cluster.loaders[0])


@both_packings
def test_a_run_resumes_bit_for_bit_after_the_change_and_its_plan_knows_the_rows(folder, packing):
    short, long = (td.TokenDataset(folder / "web", length, packing=packing) for length in (16, 64))
    before = Cluster(short, 2, batch_size=4)
    before.run(9)
    whole = Cluster(long, 2, before.state(), batch_size=2, num_workers=1)
    plan, expected = whole.loaders[1].plan(), whole.run()
    interrupted = Cluster(long, 2, before.state(), batch_size=2)
    start = interrupted.run(3)
    assert_same(start + Cluster(long, 2, interrupted.state(), batch_size=2).run(), expected)
    for step, (_, batch) in enumerate(expected):
        assert [long.get(key)["input_ids"].tolist() for key in plan.keys(step)] == batch["input_ids"].tolist()
        assert all_of(found["tokens"] for found in plan.documents(step)) == tokens_in([[batch]])


@both_packings
def test_a_mix_finishes_its_epoch(folder, packing):
    before = Cluster(mix(folder, 16, packing), 3, batch_size=2)
    seen = before.run(20)
    assert tokens_in(seen + Cluster(mix(folder, 50, packing), 1, before.state(), batch_size=3).run()) == all_of(
        WEB + CODE
    )


@both_packings
def test_a_run_by_steps_goes_on_under_new_weights_with_its_count_of_tokens(folder, packing):
    before = Cluster(mix(folder, 16, packing, weights=[1, 1], by="tokens"), 2, batch_size=4, steps=200)
    laps = defaultdict(list)
    note_laps(before, 30, laps)  # The second source is then in its second lap.
    longer = mix(folder, 64, packing, by="tokens", schedule={0: [3, 1]})
    after = Cluster(longer, 1, before.state(), batch_size=2, steps=200)
    assert after.loaders[0].steps_left == 170
    assert sum(own["tokens"] for own in after.loaders[0].consumed().values()) == 30 * 8 * 16
    note_laps(after, None, laps)
    for name, documents in (("web", WEB), ("code", CODE)):
        assert sorted(laps[name, 0]) == sorted(laps[name, 1]) == all_of(documents)


@pytest.mark.parametrize("by", ["tokens", "samples"])
@pytest.mark.parametrize("overlong", ["cut", "drop"])
def test_a_schedule_turns_at_its_amount_however_the_rows_were_filled(folder, by, overlong):
    legs = [(16, 2, 10), (200, 1, 3), (24, 3, 5)]  # The length, the ranks and the steps.
    rows = sum(2 * ranks * steps for _, ranks, steps in legs)
    tokens = sum(2 * ranks * steps * length for length, ranks, steps in legs)
    schedule = {0: [1, 0], tokens + 6 * 100 if by == "tokens" else rows + 6: [0, 1]}

    def cluster(length, ranks, state):
        options = {"packing": "documents", "overlong": overlong}
        sources = {name: td.TokenDataset(folder / name, length, **options) for name in ("web", "code")}
        return Cluster(td.Mix(sources, by=by, schedule=schedule), ranks, state, batch_size=2, steps=100)

    state = None
    for length, ranks, steps in legs:
        leg = cluster(length, ranks, state)
        leg.run(steps)
        state = leg.state()
    last = cluster(100, 1, cluster(100, 1, state).state())
    assert last.loaders[0].consumed()["web"] == {"samples": rows, "tokens": tokens}
    assert [row[0] >= 100_000 for row in rows_in(last.run(5))] == [False] * 6 + [True] * 4


def test_the_counts_go_on_through_later_epochs(folder):
    before = Cluster(td.TokenDataset(folder / "web", 16), 3, batch_size=5, drop_last=True)
    short_rows = len(rows_in(before.run() + before.run(4)))
    after = Cluster(td.TokenDataset(folder / "web", 100), 1, before.state(), batch_size=2)
    long_rows = len(rows_in(after.run() + after.run() + after.run(3)))
    expected = {"samples": short_rows + long_rows, "tokens": short_rows * 16 + long_rows * 100}
    assert after.loaders[0].consumed() == {None: expected}


def test_a_source_whose_documents_only_fit_the_new_length_can_join(folder):
    books = [list(range(first, first + 50)) for first in range(200_000, 200_500, 50)]
    write_pickles(folder / "books", books, 1)

    def sources(length, *names):
        return {name: td.TokenDataset(folder / name, length, packing="documents", overlong="drop") for name in names}

    before = Cluster(td.Mix(sources(16, "web")), batch_size=2, steps=100)
    before.run(5)
    after = Cluster(td.Mix(sources(64, "web", "books"), [0, 1]), 1, before.state(), batch_size=1, steps=100)
    assert after.loaders[0].consumed()["books"] == {"samples": 0, "tokens": 0}
    laps = defaultdict(list)
    note_laps(after, None, laps)
    assert sorted(laps["books", 0]) == all_of(books)


def test_documents_that_were_dropped_come_in_once_they_fit(folder):
    short, long = (td.TokenDataset(folder / "web", n, packing="documents", overlong="drop") for n in (20, 400))
    before = Cluster(short, batch_size=2)
    seen = before.run(2)
    assert tokens_in(seen + Cluster(long, 1, before.state(), batch_size=2).run()) == all_of(WEB)


def test_other_data_another_packing_a_subset_and_replicas_are_refused(tmp_path):
    web, code = write_pickles(tmp_path / "web", WEB), write_pickles(tmp_path / "code", CODE)
    before = Cluster(td.TokenDataset(web, 16), batch_size=2)
    before.run(3)
    others = [
        td.TokenDataset(code, 32),
        td.TokenDataset(web, 32, packing="documents"),
        td.TokenDataset(web, 32).select(range(50)),
    ]
    for dataset in others:
        with pytest.raises(td.StateError, match="other samples"):
            Cluster(dataset, 1, before.state(), batch_size=2)
        lenient = Cluster(dataset, 1, before.state(), strict=False, batch_size=2)
        assert lenient.loaders[0].epoch == 1 and len(rows_in(lenient.run())) == len(dataset)
    replicas = Cluster(td.TokenDataset(web, 16, shard_strategy="replicate"), 2, batch_size=2)
    replicas.run(3)
    with pytest.raises(td.StateError, match='length 16 under shard_strategy="replicate"'):
        Cluster(td.TokenDataset(web, 32, shard_strategy="replicate"), 2, replicas.state(), batch_size=2)


@both_packings
def test_stored_states_give_the_rows_that_they_gave(tmp_path, packing):
    stored = json.loads((ROOT / "tests/fixtures/token_states_v3.json").read_text())[packing]
    write_pickles(tmp_path / "web", WEB)
    write_pickles(tmp_path / "code", CODE, 2)
    for length, rows in stored["rows"].items():
        cluster = Cluster(mix(tmp_path, int(length), packing), 2, stored["state"], batch_size=2)
        assert [[row[0], row[-1], len(row)] for row in rows_in(cluster.run(3))] == rows
