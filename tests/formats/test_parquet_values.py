"""The places of a Parquet column's values, against the values that pyarrow wrote."""

import contextlib
import gzip
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tarred_datasets.errors import ShardError
from tarred_datasets.formats.parquet import values
from tarred_datasets.formats.parquet.values import ValueIndex
from tarred_datasets.storage.access import Storage
from tarred_datasets.storage.files import OpenFiles, describe


def read_back(path, leaf, count):
    index = ValueIndex(describe(str(path)), [leaf], Storage())
    with OpenFiles() as files:
        rows = [[place and files.read(index.content, *place) for place in index.places(leaf, n)] for n in range(count)]
    return rows, index.content.origin is not None


@pytest.mark.parametrize("seed", range(60))
def test_every_value_is_found_and_only_a_compressed_or_delta_coded_column_is_spooled(tmp_path, seed):
    rng = random.Random(seed)
    pool = [rng.randbytes(rng.choice([0, 1, 30, 700])) for _ in range(rng.choice([1, 3, 300]))]
    nested, nullable = rng.random() < 0.7, rng.random() < 0.7
    items = [None if nullable and rng.random() < 0.2 else rng.choice(pool) for _ in range(rng.choice([1, 9, 400]))]
    kind, column = rng.choice([pa.binary(), pa.large_binary()]), items
    if nested:
        kind = pa.struct([pa.field("bytes", kind, nullable), pa.field("path", pa.string())])
        column = [None if item is None and rng.random() < 0.5 else {"bytes": item, "path": "a"} for item in items]
    leaf, coding = "audio.bytes" if nested else "audio", rng.choice(["dictionary", "dictionary", "PLAIN", "delta"])
    compression = rng.choice(["none", "none", "none", "snappy", "zstd"])
    pq.write_table(
        pa.table([items, column], pa.schema([pa.field("other", pa.binary()), pa.field("audio", kind, nullable)])),
        tmp_path / "a.parquet",
        compression=compression,
        use_dictionary=coding == "dictionary",
        column_encoding={leaf: "DELTA_LENGTH_BYTE_ARRAY"} if coding == "delta" else None,
        dictionary_pagesize_limit=rng.choice([500, 1 << 20]),
        data_page_size=rng.choice([300, 1 << 20]),
        data_page_version=rng.choice(["1.0", "2.0"]),
        write_batch_size=rng.choice([5, 1024]),
        row_group_size=rng.choice([7, 1000]),
        write_statistics=rng.random() < 0.5,
        write_page_checksum=rng.random() < 0.5,
    )
    found, is_spooled = read_back(tmp_path / "a.parquet", leaf, len(items))
    assert found == [[item] for item in items]
    assert is_spooled == (compression != "none" or coding == "delta")


def test_a_spool_keeps_a_first_value_that_is_itself_compressed(tmp_path):
    pq.write_table(pa.table({"audio": [value := gzip.compress(b"clip")]}), tmp_path / "a.parquet")
    assert read_back(tmp_path / "a.parquet", "audio", 1) == ([[value]], True)


def test_damaged_pages_are_named_or_give_ranges_within_the_file(tmp_path):
    table = pa.table({"audio": [b"abc", None, b"defg", b"abc"] * 3})
    pq.write_table(table, tmp_path / "a.parquet", compression="none", write_statistics=False)
    sound, refused = (tmp_path / "a.parquet").read_bytes(), 0
    for at in range(4, 60):
        for byte in (0, 0x7F, 0xFF):
            (path := tmp_path / f"{at}-{byte}.parquet").write_bytes(sound[:at] + bytes([byte]) + sound[at + 1 :])
            refused += 1
            with contextlib.suppress(values.UnsoundParquet):
                assert len(read_back(path, "audio", 12)[0]) == 12
                refused -= 1
    assert refused > 50


def test_a_file_that_decompresses_without_bound_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "LEAST_LIMIT", 1 << 20)
    pq.write_table(pa.table({"audio": [bytes(1 << 18)] * 50}), tmp_path / "a.parquet", compression="zstd")
    with pytest.raises(ShardError, match="parquet decompresses to more than 1 MiB"):
        read_back(tmp_path / "a.parquet", "audio", 50)
