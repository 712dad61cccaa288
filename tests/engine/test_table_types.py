"""Columns of any Arrow type in a catalog's tables, which may differ from shard to shard."""

import datetime

import pyarrow as pa
import pytest
from made_up import Lengths

import tarred_datasets as td

NULLS = pa.array([[None, None], [None]])
DAYS = pa.array([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)])


class WithColumn(Lengths):
    def __init__(self, columns):
        super().__init__("a", [[1] * len(column) for column in columns])
        self.columns = columns

    def table(self, shard):
        return super().table(shard).append_column("x", self.columns[shard])


class Values(td.TarredDataset):
    def __init__(self, *columns):
        super().__init__()
        self.rows = self.rows_of(WithColumn(columns))

    def load(self, row, member, context):
        return context.line["x"]

    def collate(self, samples, allocate):
        return list(samples)


def assert_whole(*columns):
    dataset, values = Values(*columns), [value for column in columns for value in column.to_pylist()]
    loader = td.Loader(dataset, batch_size=len(values))
    assert list(loader) == [values]
    assert dataset.rows.column("x").to_pylist() == values
    assert "x" in dataset._state_identity().columns and "x" in dataset._summary_identity().columns
    assert sum(map(len, td.random_split(dataset, [0.5, 0.5], by="x"))) == len(values)


@pytest.mark.parametrize(
    "columns",
    [
        (NULLS, NULLS),
        (pa.chunked_array([NULLS[:1], NULLS[1:]]), NULLS),
        (NULLS, pa.array([[1], [2, 3]])),
        (pa.array([[], []]), pa.array([["a"], []])),
        (pa.array([{"a": [None, None]}, {"a": [None]}]),),
        (pa.array([(1 << 64) - 1], pa.uint64()), pa.array([1, 2])),
        (pa.array([b"\xff", b"a"], pa.large_binary()),),
        (DAYS, DAYS),
    ],
    ids=lambda columns: " and ".join(str(column.type) for column in columns),
)
def test_a_column_has_the_same_values_in_lines_and_as_a_whole(columns):
    assert_whole(*columns)


@pytest.mark.skipif(int(pa.__version__.partition(".")[0]) < 18, reason="Older versions cannot cast views.")
def test_the_views_that_polars_gives_are_text_and_bytes():
    assert_whole(pa.array(["a", "b"], pa.string_view()), pa.array(["c"]))
    assert_whole(pa.array([b"a", b"b"], pa.binary_view()))


@pytest.mark.parametrize("other", [pa.array(["a"]), pa.array([1 << 63], pa.uint64())], ids=["text", "unsigned"])
def test_values_that_no_one_type_holds_are_refused_as_a_column_and_stay_in_the_lines(other):
    dataset = Values(pa.array([-1]), other)
    with pytest.raises(td.ManifestError, match=r"No one Arrow type holds all values under 'x' .*rows\.line"):
        dataset.rows.column("x")
    assert [dataset[0], dataset[1]] == [-1, other[0].as_py()]


def test_an_unknown_column_gets_a_suggestion():
    with pytest.raises(KeyError, match=r"No line has 'token'\. Did you mean 'tokens'"):
        Values(DAYS).rows.column("token")


def test_two_columns_of_one_name_are_refused():
    class Twice(WithColumn):
        def table(self, shard):
            return super().table(shard).append_column("x", DAYS)

    with pytest.raises(td.ConfigError, match=r"Twice\.table gave shard 0 of Twice several columns named 'x'"):
        td.AudioDataset(Twice([DAYS]), sample_rate=16000)
