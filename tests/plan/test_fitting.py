"""Fitting pieces into rows, and counting those rows beforehand."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tarred_datasets.plan import token_blocks
from tarred_datasets.plan.fitting import count_rows, fit
from tarred_datasets.plan.hashing import hashes


def web_like(count, length):
    sizes = np.random.RandomState(0).lognormal(np.log(550), 1.1, count).astype(np.int64) % length
    return sizes[sizes > 0]


def contents(rows):
    return {frozenset(np.flatnonzero(rows == row).tolist()) for row in range(rows.max() + 1)}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 300), st.integers(0, 99))
def test_any_pieces_take_the_counted_rows_and_none_is_empty_or_too_long(data, length, subseed):
    least = data.draw(st.integers(1, length))
    most = data.draw(st.integers(least, length))
    sizes = np.random.RandomState(subseed).randint(least, most + 1, data.draw(st.integers(0, 600)))
    filled = np.bincount(fit(sizes, length, subseed), sizes)
    assert len(filled) == count_rows(sizes, length) == count_rows(sizes[::-1], length)
    assert ((filled > 0) & (filled <= length)).all()


@pytest.mark.parametrize("length", [512, 4096, 32768])
def test_rows_are_99_percent_full_and_short_pieces_do_not_gather(length):
    sizes = web_like(8000, length)
    pieces = np.bincount(fit(sizes, length, 1))
    assert sizes.sum() / (len(pieces) * length) > 0.99
    assert pieces.max() < 3 * pieces.mean()


@pytest.mark.parametrize("sizes", [web_like(2000, 1024), np.random.RandomState(0).randint(100, 600, 2000)])
def test_another_subseed_gives_other_rows_even_where_they_must_be_tight(sizes):
    one, other = contents(fit(sizes, 1024, 1)), contents(fit(sizes, 1024, 2))
    assert len(one & other) < len(one) / 5


def test_fits_and_counts_are_pinned():
    sizes = (hashes(7, 3000) % np.uint64(500)).astype(np.int64) + 1
    found = [
        (count_rows(own, 512), zlib.crc32(fit(own, 512, 3).astype("<i8").data)) for own in (sizes, sizes // 4 + 90)
    ]
    assert found == [(1491, 3586492807), (924, 23735741)]


def test_a_file_states_the_rows_of_each_of_its_blocks(monkeypatch):
    monkeypatch.setattr(token_blocks, "BLOCK", 2000)
    borders = np.array([0, 300, 500, 2100, 2200, 6300, 6400])
    rows = token_blocks.stated_rows(borders)
    assert rows.shape == (3, len(token_blocks.STATED_LENGTHS))
    assert rows[:, token_blocks.STATED_LENGTHS.index(512)].tolist() == [5, 9, 1]
