import os
import pty
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    LABELS,
    RATE,
    ROOT,
    assert_same,
    contents,
    corpus,
    encode,
    loose,
    noise,
    opened,
    read_lines,
    run,
    tarred,
    write_lines,
)

import tarred_datasets as td


def test_every_line_is_packed_in_nemos_layout(tmp_path):
    names = ["w.v/f.0.wav", "a/b.wav", "a.b.wav", "a_b.flac", "x-sub1.wav", "long" * 40 + ".wav", "é.sph"]
    packed = td.pack(loose(tmp_path, names, speaker={"id": 3}), tmp_path / "out", num_shards=3)
    lines = read_lines(packed.manifest)
    members = [line["audio_filepath"] for line in lines]
    assert members[:5] + members[6:] == ["w_v_f_0.wav", "a_b.wav", "a_b-2.wav", "a_b-3.flac", "x_sub1.wav", "é.nist"]
    assert len(members[5]) < 100
    assert [(line["shard_id"], line["speaker"]) for line in lines] == [(i, {"id": 3}) for i in (0, 0, 0, 1, 1, 2, 2)]
    for shard in range(3):
        own = read_lines(tmp_path / f"out/sharded_manifests/manifest_{shard}.json")
        assert own == [line for line in lines if line["shard_id"] == shard]
        with tarfile.open(tmp_path / f"out/audio_{shard}.tar") as tar:
            assert tar.getnames() == [line["audio_filepath"] for line in own]
    metadata = yaml.safe_load((tmp_path / "out/metadata.yaml").read_text())
    assert (metadata["num_samples_per_shard"], metadata["dataset_config"]["num_shards"]) == (2, 3)
    dataset = td.TarredAudioToCharDataset(packed.shards, packed.manifest, LABELS, RATE)
    assert_same([s[0] for s in dataset], [torch.from_numpy(noise(1000 * (i + 1), i)) for i in range(7)])


@pytest.mark.parametrize(("extra", "second"), [({}, "a.wav"), ({"label": "x"}, "a-sub1.wav")])
def test_a_file_is_stored_once_per_shard_and_durations_are_measured(tmp_path, extra, second):
    (tmp_path / "a.wav").write_bytes(encode(noise(RATE)))
    lines = [{"audio_filepath": str(tmp_path / "a.wav"), "offset": i / 4} | extra for i in range(3)]
    packed = td.pack(write_lines(tmp_path / "m.json", lines), tmp_path / "out", 2)
    written = [(line["audio_filepath"], line["duration"]) for line in read_lines(packed.manifest)]
    assert written == [("a.wav", 1), (second, 0.75), ("a-2.wav", 0.5)]
    with tarfile.open(packed.shards[0]) as tar:
        assert tar.getnames() == ["a.wav"]


def test_the_command_filters_shuffles_and_repeats_itself_to_the_byte(tmp_path):
    manifest = loose(tmp_path, [f"{index}.wav" for index in range(9)])
    for out in "ab":
        done = tarred("pack", manifest, tmp_path / out, "--num-shards", 2, "--shuffle", "--max_duration", 0.5)
    assert "Packed 7 clips" in done.stdout
    assert "Left out by max_duration: 2" in done.stdout
    names = [line["audio_filepath"] for line in read_lines(tmp_path / "a/tarred_audio_manifest.json")]
    assert names != sorted(names) == [f"{index}.wav" for index in range(7)]
    assert (tmp_path / "a/audio_1.tar").read_bytes() == (tmp_path / "b/audio_1.tar").read_bytes()


def test_bad_lines_are_all_listed_as_plain_text_and_nothing_is_written(tmp_path):
    lines = read_lines(loose(tmp_path, ["a.wav"]))
    lines += [{"audio_filepath": "\x1b[2J.wav", "duration": 1}, {"audio_filepath": "a.wav", "duration": "long"}]
    done = tarred("pack", write_lines(tmp_path / "m.json", lines), tmp_path / "out", "--num-shards", 1, check=False)
    assert done.returncode == 1
    assert "m.json, line 2: '\\x1b[2J.wav' is neither" in done.stderr
    assert "m.json, line 3: its duration is 'long'" in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_skipped_lines_are_counted_and_an_empty_file_is_refused(tmp_path):
    lines = [*read_lines(loose(tmp_path, ["a.wav"])), {"audio_filepath": "gone.wav", "duration": 1, "_skipme": "lost"}]
    assert td.pack(write_lines(tmp_path / "m.json", lines), tmp_path / "out", 1).filtered == {"_skipme": 1}
    (tmp_path / "a.wav").write_bytes(b"")
    with pytest.raises(td.ManifestError, match=r"line 1: 'a\.wav' is empty"):
        td.pack(tmp_path / "m.json", tmp_path / "again", 1)


def test_packing_refuses_to_overwrite_or_to_leave_a_shard_empty(tmp_path):
    manifest = loose(tmp_path, ["a.wav"])
    with pytest.raises(td.ConfigError, match=r"1 line\(s\) cannot fill 2 shard"):
        td.pack(manifest, tmp_path / "out", 2)
    td.pack(manifest, tmp_path / "out", 1)
    before = contents(tmp_path / "out")
    with pytest.warns(UserWarning, match="holds these clips already"):
        assert td.pack(manifest, tmp_path / "out", 1).finished
    for others in ({"force_codec": "flac"}, {"buckets_num": 1, "drop": "text"}):
        with pytest.raises(td.ConfigError, match="already holds a dataset"):
            td.pack(manifest, tmp_path / "out", 1, **others)
    assert contents(tmp_path / "out") == before
    corpus(tmp_path / "theirs", [1]).manifest.unlink()
    with pytest.raises(td.ConfigError, match="already holds a dataset"):
        td.pack(manifest, tmp_path / "theirs", 1)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    command = [Path(sys.executable).with_name("tarred"), "pack", loose(tmp_path, ["a.wav", "b.wav"]), tmp_path / "out"]
    subprocess.run([*command, "--num-shards=1"], stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"Packing" in shown
    assert b"2/2" in shown


def test_format_1_still_opens_and_takes_more(tmp_path):
    folder = ROOT / "tests/fixtures/packed_v1"
    dataset = td.TarredAudioToCharDataset(folder, folder / "tarred_audio_manifest.json", LABELS, RATE)
    assert yaml.safe_load((folder / "tarred_datasets.yaml").read_text())["format"] == 1
    assert [(sample[0] * 32768).tolist() for sample in dataset] == [[1, 2], [3], [4, 5, 6]]
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert len(list(opened(td.pack(loose(tmp_path, ["a.wav"]), copy, append_to=copy)))) == 4


@pytest.mark.parametrize(
    "code",
    [
        "import tarred_datasets.packing.speech.packer",
        "from tarred_datasets.cli import main; main(['--help'], standalone_mode=False)",
    ],
)
def test_the_packer_and_the_help_do_not_import_torch(code):
    assert run(sys.executable, "-c", f"{code}; import sys; print('torch' in sys.modules)").stdout.endswith("False\n")


def test_help_and_the_bare_import_load_nothing_heavy():
    code = "import sys, tarred_datasets.cli; print(sorted({'torch', 'numpy', 'pyarrow'} & set(sys.modules)))"
    assert run(sys.executable, "-c", code).stdout == "[]\n"
    assert "tarred pack train.json" in tarred("pack", "--help").stdout
