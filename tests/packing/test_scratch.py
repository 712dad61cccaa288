"""What a pack keeps on disk, and the cuts and order that it makes from there."""

import itertools
import random
import resource

import pytest
from helpers import contents, loose, read_lines, tarred, write_lines

import tarred_datasets as td
from tarred_datasets.packing import scratch
from tarred_datasets.packing.executor import Executor


def shards_of(packed):
    lines = read_lines(packed.manifest)
    return [[line["text"] for line in own] for _, own in itertools.groupby(lines, lambda line: line["shard_id"])]


@pytest.fixture
def segments(tmp_path):
    """Six segments of a, then one each of b, c and d. The first of a is too short for `min_duration`."""
    loose(tmp_path, [f"{name}.wav" for name in "abcd"])
    durations = {"a0": 1, "b0": 4, "a1": 2, "a2": 5, "c0": 3, "a3": 2, "a4": 2, "a5": 2, "d0": 3}
    lines = [{"audio_filepath": f"{n[0]}.wav", "duration": ms / 1000, "text": n} for n, ms in durations.items()]
    return write_lines(tmp_path / "segments.json", lines)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_shards": 3}, "a0 a1 a2 a3 a4 a5|b0|c0 d0"),
        ({"num_shards": 4, "sort_by_duration": True}, "c0|d0|b0|a0 a1 a2 a3 a4 a5"),
        ({"shard_size": 4}, "a0 a1 a2 a3 a4 a5|b0 c0|d0"),
        ({"shard_size": 4, "min_duration": 0.002}, "b0 a1 a2 a3 a4 a5|c0 d0"),
    ],
)
def test_cuts_part_no_file(segments, tmp_path, options, expected):
    packed = td.pack(segments, tmp_path / "out", keep_files_together=True, workers=1, **options)
    assert "|".join(map(" ".join, shards_of(packed))) == expected


def test_a_shuffle_is_pythons_over_the_lines_that_the_filters_leave(segments, tmp_path):
    expected = [line["text"] for line in read_lines(segments)[1:]]
    random.Random(7).shuffle(expected)
    assert shards_of(td.pack(segments, tmp_path / "out", 1, shuffle=True, shuffle_seed=7, min_duration=0.002)) == [
        expected
    ]


def test_shards_and_old_lines_may_take_many_pieces(segments, tmp_path, monkeypatch):
    for out in (tmp_path / "whole", tmp_path / "in pieces"):
        td.pack(segments, out, 2, workers=1)
        td.pack(segments, out, append_to=out, workers=1)
        monkeypatch.setattr(scratch, "_PIECE", 7)
        monkeypatch.setattr("tarred_datasets.packing.speech.layout._LINES_AT_ONCE", 2)
    assert contents(tmp_path / "in pieces") == contents(tmp_path / "whole")


def test_a_full_temporary_disk_is_one_line(tmp_path):
    loose(tmp_path, ["a.wav"])
    manifest = write_lines(tmp_path / "m.json", [{"audio_filepath": "a.wav", "text": "a" * (1 << 20)}] * 12)
    limit = resource.RLIMIT_FSIZE, (100_000,) * 2
    done = tarred("pack", manifest, tmp_path / "out", check=False, preexec_fn=lambda: resource.setrlimit(*limit))
    assert done.stderr.startswith("Error: The lines cannot be kept in a temporary file")
    assert done.stderr.endswith("Set TMPDIR to a larger disk.\n")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("workers", [1, 2])
def test_work_is_drawn_only_as_workers_come_free(workers):
    drawn, ahead = [], []
    items = (drawn.append(number) or number for number in range(20))
    Executor(workers, False).run("", abs, items, [1] * 20, lambda *_: ahead.append(len(drawn) - len(ahead) - 1))
    assert len(ahead) == 20
    assert max(ahead) <= workers
