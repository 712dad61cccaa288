import json

import pytest
from helpers import write_lines

from tarred_datasets.catalogs.nemo.parsing import read_manifest
from tarred_datasets.formats import columns, json_tables
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import describe


def table_of(path, items):
    path.write_text("".join(json.dumps({"x": item, "text": "a"}) + "\n" for item in items))
    return columns.concatenate([table for table, _ in json_tables.parse([describe(str(path))])])


def read_back(*tables):
    table = columns.concatenate(tables).combine_chunks()
    taken = table.take(list(range(len(table))))
    taken.validate(full=True)
    assert list(map(columns.accessor(table, "x"), range(len(table)))) == columns.values(taken["x"])
    return columns.values(taken["x"])


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x], lambda x: {"a": [{"b": x}]}])
@pytest.mark.parametrize("large", [2**53 + 1, -(2**53) - 1, 2**63 + 1, -(2**63) - 1, 10**30 + 1, 10**400])
@pytest.mark.parametrize("other", [1, 0.5, None])
def test_large_integers_stay_exact_in_a_file_and_across_files(tmp_path, nest, large, other):
    items = [nest(other), nest(large)]
    assert read_back(table_of(tmp_path / "both.json", items)) == items
    assert read_back(*(table_of(tmp_path / f"{n}.json", [item]) for n, item in enumerate(items))) == items
    assert read_back(columns.from_records([{"x": item} for item in items])) == items


@pytest.mark.parametrize(
    "items",
    [
        [[None, None]] * 3,
        [[None]],
        [[], []],
        [{"a": [None, None]}] * 2,
        [[[None, None], [None]]] * 2,
        [[{"a": None}, {"a": None}]] * 2,
        [[None, None], [1, 2]],
        [[None, 1], [2, 3]],
        [[None, "a"], None],
        [[None, None, {"a": 1}], []],
        [[None, [1]], [[2]]],
    ],
)
def test_lists_keep_their_nulls(tmp_path, items):
    table = table_of(tmp_path / "m.json", items)
    assert read_back(table) == items
    assert read_back(table, table) == items * 2


def test_large_floats_are_not_read_line_by_line(tmp_path, monkeypatch):
    monkeypatch.delattr(columns, "from_stream")
    items = [1e30, 0.12345678901234568, 3]
    assert read_back(table_of(tmp_path / "m.json", items)) == items


def test_a_table_that_was_stored_with_rounded_integers_is_built_again(tmp_path):
    ids = [2**64 + 1, 2**64 + 2]
    lines = [{"audio_filepath": f"{n}.wav", "duration": 1, "id": n} for n in ids]
    write_lines(tmp_path / "m.json", lines)

    storage = Storage(tmp_path / "cache")
    rounded = columns.from_records([line | {"id": 2.0**64} for line in lines])
    storage.cache.table("manifest", [[describe(str(tmp_path / "m.json"))], None], lambda: rounded)  # As 0.1.0 did.
    assert columns.values(read_manifest(tmp_path / "m.json", storage).table["id"]) == ids


@pytest.mark.parametrize("last", [1, 0.5, "a", 2**60, [1], {"b": 1}, [{"b": 1}]])
@pytest.mark.parametrize("first", [None, 1, 2**60, [], [0.5], {"a": 1}, [{"a": 1}]])
def test_a_file_in_pieces_gets_the_types_that_it_has_in_one(tmp_path, monkeypatch, first, last):
    path = tmp_path / "m.json"
    path.write_text(json.dumps({"x": first, "y": {"a": 1}}) + "\n" + json.dumps({"x": last, "y": {"b": 1}}) + "\n")

    def parsed():
        return columns.concatenate([table for table, _ in json_tables.parse([describe(str(path))])]).to_pydict()

    whole = parsed()
    monkeypatch.setattr(json_tables, "PIECE_BYTES", 1)
    monkeypatch.setattr(json_tables, "utf8_blocks", lambda *_: path.read_bytes().splitlines())
    assert repr(parsed()) == repr(whole)
