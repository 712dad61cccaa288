"""What `pack` reads, and `unpack` and `get` give back."""

import io
import json
import os
import resource

import numpy as np
import pytest
import soundfile
import torch
from helpers import (
    LABELS,
    RATE,
    assert_same,
    command,
    corpus,
    encode,
    loose,
    noise,
    opened,
    peer,
    read_lines,
    write_lines,
    write_tar,
)

import tarred_datasets as td

TEXTS = ['"Yes," she said', "né; à, b", "c"]


@pytest.fixture
def clips(tmp_path):
    (tmp_path / "clips").mkdir()
    for index in range(3):
        (tmp_path / f"clips/{index}.wav").write_bytes(encode(noise(8000 * (index + 1), index)))
    return [torch.from_numpy(noise(8000 * (index + 1), index)) for index in range(3)]


def check(packed, clips, texts=TEXTS):
    assert_same([sample[0] for sample in opened(packed)], clips)
    assert [line["text"] for line in read_lines(packed.manifest)] == texts


TABLES = {
    "voice.tsv": 'client_id\tpath\tsentence\nx\t0.wav\t"Yes," she said\ny\t1.wav\tné; à, b\n\t2.wav\tc\n'.encode(),
    "plain.csv": 'wav_filename,transcript\nclips/0.wav,"""Yes,"" she said"\n1.wav,"né; à, b"\n2.wav,c'.encode(),
    "excel.csv": '\ufeffsep=;\r\nTitle;;\r\n Path ;Duration;Text\r\nclips\\0.wav;0,5;"""Yes,"" she said"\r\n'
    ';;\r\n1.wav;1;"né; à, b"\r\n2.wav;;c\r\n'.encode(),
    "unicode.tsv": 'file\ttext\r\n0.wav\t"""Yes,"" she said"\r\n1.wav\tné; à, b\r\n\r\n2.wav\tc\r\n'.encode("utf-16"),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_corpora_and_spreadsheets_have_them(tmp_path, clips, name):
    (tmp_path / name).write_bytes(TABLES[name])
    check(td.pack(tmp_path / name, tmp_path / "out", 2), clips)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,text\n0.wav,a, b\ngone.wav,c", r"line 2: it has 3 cells.*\n.*line 3: 'gone\.wav' is neither"),
        (b"path,text,speaker\n0.wav,a, b,\n1.wav,c,", "line 2: it has 4 cells"),
        (b"0.wav,a\n", "no header with a column for the audio"),
        ("path,text\n0.wav,né".encode("cp1252"), "line 2 is not UTF-8"),
        (b'path,text\n0.wav,"a\n1.wav,b', "line 2 is not CSV"),
    ],
)
def test_a_table_that_is_ambiguous_says_why(tmp_path, clips, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(td.ManifestError, match=message):
        td.pack(tmp_path / "t.csv", tmp_path / "out")


def test_a_spreadsheets_line_break_in_a_cell_is_not_a_lone_quote(tmp_path, clips):
    (tmp_path / "t.tsv").write_text('path\ttext\n0.wav\t"one\n\ntwo"\n1.wav\t"open\n2.wav\tshut"\n')
    check(td.pack(tmp_path / "t.tsv", tmp_path / "out"), clips, ["one\n\ntwo", '"open', 'shut"'])


def test_columns_are_renamed_and_dropped(tmp_path, clips):
    (tmp_path / "t.csv").write_text("Datei,Satz,votes\n0.wav,a,3\n")
    command(
        "pack",
        tmp_path / "t.csv",
        tmp_path / "out",
        "--rename",
        "Datei=audio_filepath",
        "--rename=Satz=text",
        "--drop",
        "votes",
    )
    assert read_lines(tmp_path / "out/tarred_audio_manifest.json") == [
        {"audio_filepath": "0.wav", "text": "a", "duration": 0.5, "shard_id": 0}
    ]
    with pytest.raises(ValueError, match="columns that exist, got 'vote'"):
        td.pack(tmp_path / "t.csv", tmp_path / "other", rename={"Datei": "audio_filepath"}, drop=["vote"])


def test_a_librispeech_folder(tmp_path, clips):
    for index, chapter in enumerate(["2/7", "2/7", "10/1"]):
        folder, name = tmp_path / "libri" / chapter, chapter.replace("/", "-")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}-{index}.flac").write_bytes(encode(clips[index].numpy(), format="FLAC"))
        with open(folder / f"{name}.trans.txt", "a") as file:
            print(f"{name}-{index} {TEXTS[index]}", file=file)
    (tmp_path / "libri/10").symlink_to((tmp_path / "libri/10").rename(tmp_path / "elsewhere"))
    (tmp_path / "libri/2/loop").symlink_to(tmp_path / "libri")
    packed = td.pack(tmp_path / "libri", tmp_path / "out", 1)
    check(packed, clips)
    assert [(line["audio_filepath"], line["speaker"]) for line in read_lines(packed.manifest)][1:] == [
        ("2-7-1.flac", "2"),
        ("10-1-2.flac", "10"),
    ]
    (folder / "extra.flac").touch()
    with pytest.raises(td.ManifestError, match=r"extra\.flac: no \.trans\.txt"):
        td.pack(tmp_path / "libri", tmp_path / "other", 1)


def test_existing_tars_are_resharded_with_or_without_a_manifest(tmp_path, clips):
    data = corpus(tmp_path / "old", [5, 1, 3], extra=lambda index: {"speaker": index} if index % 2 else {})
    for number, (source, manifest) in enumerate(
        [(tmp_path / "old", None), (data.manifest, None), (data.tars, data.manifest)]
    ):
        packed = td.pack(source, tmp_path / f"new{number}", 2, manifest=manifest)
        assert read_lines(packed.manifest) == [line | {"shard_id": int(n > 4)} for n, line in enumerate(data.lines)]
        assert_same(list(opened(packed, return_sample_id=True)), list(data.dataset()))
    members = [
        (f"{n}.{e}", own)
        for n in range(3)
        for e, own in (("wav", encode(clips[n].numpy())), ("txt", TEXTS[n].encode()))
    ]
    tar = write_tar(tmp_path / "wds/a.tar", members)
    check(td.pack(tar, tmp_path / "new", 2), clips)
    check(td.pack(td.TarredSampleDataset(tar), tmp_path / "samples", 2), clips)


def test_any_iterable_of_samples(tmp_path, clips):
    fine = clips[2] / 3

    def samples():
        yield {"audio": tmp_path / "clips/0.wav", "sentence": TEXTS[0], "junk": object()}
        yield {"audio": (clips[1] * 32768).short()[None], "sample_rate": RATE, "text": TEXTS[1], "n": np.int64(3)}
        yield {"audio": {"array": fine.numpy(), "sampling_rate": RATE}, "text": TEXTS[2], "id": "third"}

    packed = td.pack(samples(), tmp_path / "out", 2, drop=["junk"])
    check(packed, [*clips[:2], fine])
    assert [(line["audio_filepath"], line.get("n")) for line in read_lines(packed.manifest)][1:] == [
        ("1.wav", 3),
        ("third.wav", None),
    ]
    assert not list((tmp_path / "out").glob(".*"))
    with pytest.raises(
        td.ManifestError, match=r"sample 0: its column 'junk' .*\nsample 3: its audio is an array without"
    ):
        td.pack([*samples(), {"audio": fine}], tmp_path / "other")


def test_a_torch_dataset_of_tuples(tmp_path, clips):
    class Recordings(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return clips[index][None], RATE, TEXTS[index], "unnamed"

    check(td.pack(Recordings(), tmp_path / "out", columns=["audio", "sample_rate", "text"]), clips)
    with pytest.raises(ValueError, match="named by columns"):
        td.pack(Recordings(), tmp_path / "other")


def test_a_file_in_place_of_the_output_folder_is_named(tmp_path):
    (out := tmp_path / "out").touch()
    with pytest.raises(td.ShardError, match="out cannot be written"):
        td.pack([{"audio": noise(99), "sample_rate": RATE, "text": "a"}], out)
    with pytest.raises(td.ShardError, match="out cannot be written"):
        td.pack_text([{"input_ids": [1]}], out)


def test_a_full_disk_is_not_taken_for_bad_samples(tmp_path):
    samples = [{"audio": noise(RATE, n), "sample_rate": RATE, "text": "a"} for n in range(4)]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def filling():
        yield from samples[:2]
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 * RATE, limits[1]))
        yield from samples[2:]
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    try:
        with pytest.raises(td.ShardError, match="samples cannot be written"):
            td.pack(filling(), tmp_path / "out", skip_bad=True, workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("lost", ["segments", "text", "list.wrd"])
def test_a_broken_link_to_a_file_beside_the_list_is_not_passed_over(tmp_path, lost):
    (tmp_path / "a.wav").write_bytes(encode(noise(RATE)))
    (tmp_path / "wav.scp").write_text("a a.wav\n")
    (tmp_path / "list.tsv").write_text(f"{tmp_path}\na.wav\t{RATE}\n")
    (tmp_path / lost).symlink_to("gone")
    with pytest.raises(td.ManifestError, match=f"{lost}.* is a link to 'gone'"):
        td.pack(tmp_path / ("list.tsv" if lost == "list.wrd" else "wav.scp"), tmp_path / "out")


def test_a_subfolder_of_librispeech_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    (tmp_path / "libri/locked").mkdir(parents=True)
    (tmp_path / "libri/1-1.wav").write_bytes(encode(noise(RATE)))
    (tmp_path / "libri/1.trans.txt").write_text("1-1 A\n")
    scandir = os.scandir

    def refusing(path):  # Permissions would not stop root.
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.raises(td.ManifestError, match="locked cannot be listed: Permission denied"):
        td.pack(tmp_path / "libri", tmp_path / "out")


def test_a_dataset_for_training_is_refused_at_once(tmp_path):
    data = corpus(tmp_path / "data", [2])
    dataset = td.AudioDataset(tmp_path / "data", sample_rate=RATE)
    for source in (dataset, td.Mix([dataset]), data.dataset()):
        with pytest.raises(ValueError, match="Give the paths that it reads"):
            td.pack(source, tmp_path / "out")
    assert td.pack((own | {"sample_rate": RATE} for own in dataset), tmp_path / "out", workers=1).samples == 2


def test_a_loader_is_refused_at_its_first_batch_unless_that_is_a_sample(tmp_path):
    corpus(tmp_path / "data", [4])
    dataset = td.AudioDataset(tmp_path / "data", sample_rate=RATE)
    with pytest.raises(ValueError, match=r"A Loader gives batches .* Give the paths that it reads") as refusal:
        td.pack(td.Loader(dataset, batch_size=2, num_workers=0), tmp_path / "out")
    assert "sample 1" not in str(refusal.value)
    singly = td.Loader(dataset, batch_size=1, num_workers=0, collate_fn=lambda own: own[0] | {"sample_rate": RATE})
    assert td.pack(singly, tmp_path / "out", workers=1).samples == 4


def test_an_argument_for_another_kind_of_source_gives_a_warning(tmp_path):
    corpus(tmp_path / "data", [2])
    with pytest.warns(UserWarning, match="columns is ignored .* use rename"):
        assert td.pack(tmp_path / "data", tmp_path / "a", columns=["audio"], workers=1).samples == 2
    samples = [{"audio": np.zeros(RATE, np.float32), "sample_rate": RATE, "text": "a"}]
    with pytest.warns(UserWarning, match="manifest is ignored .* paths of tars"):
        assert td.pack(samples, tmp_path / "b", manifest="train.json", workers=1).samples == 1


@pytest.mark.slow
def test_a_hugging_face_dataset_keeps_its_bytes(tmp_path, clips):
    datasets = peer("datasets")
    audio = [{"bytes": encode(clip.numpy(), format="FLAC"), "path": f"dir/{n}.flac"} for n, clip in enumerate(clips)]
    source = datasets.Dataset.from_dict({"speech": audio, "words": TEXTS}).cast_column("speech", datasets.Audio())
    packed = td.pack(source, tmp_path / "out", rename={"speech": "audio", "words": "text"})
    check(packed, clips)
    assert td.TarredSampleDataset(packed.shards)[1]["flac"] == audio[1]["bytes"]


def test_unpack_gives_back_what_was_packed(tmp_path):
    data = corpus(tmp_path / "data", [2, 3], extra=lambda index: {"speaker": "é"})
    assert command("unpack", tmp_path / "data", tmp_path / "out").exit_code == 0
    back = td.TarredAudioToCharDataset(None, tmp_path / "out/manifest.json", LABELS, RATE, return_sample_id=True)
    assert_same(list(back), list(data.dataset()))
    assert read_lines(td.pack(tmp_path / "out/manifest.json", tmp_path / "again", 1).manifest)[4]["speaker"] == "é"
    assert "is not empty" in command("unpack", tmp_path / "data", tmp_path / "out").stderr


def test_unpack_never_writes_outside_its_folder_or_over_a_clip(tmp_path):
    names = ["../../up.wav", f"{tmp_path}/abs.wav", "A.wav", "a.wav", "a.wav/b.wav", "x" * 400 + ".wav"]
    write_tar(tmp_path / "in/audio_0.tar", {name: encode(noise(99, n)) for n, name in enumerate(names)})
    write_lines(tmp_path / "in/manifest.json", [{"audio_filepath": name, "duration": None} for name in names])
    assert command("unpack", tmp_path / "in", tmp_path / "deep/out").exit_code == 0
    lines = read_lines(tmp_path / "deep/out/manifest.json")
    written = [tmp_path / "deep/out" / line["audio_filepath"] for line in lines]
    assert [path.read_bytes() for path in written] == [encode(noise(99, n)) for n in range(6)]
    assert {path for path in tmp_path.rglob("*.wav") if path.is_file()} == set(written)


def test_get_extracts_a_clip_or_its_segment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = encode(noise(3 * RATE), format="FLAC")
    write_tar(tmp_path / "data/audio_0.tar", {"d/a.flac": whole, "b.flac": whole})
    lines = [
        {"audio_filepath": "d/a.flac", "duration": 3, "text": "\x1b[2J"},
        {"audio_filepath": "b-sub1.flac", "offset": 1, "duration": 1},
    ]
    write_lines(tmp_path / "data/tarred_audio_manifest.json", lines)
    said = command("get", "data", "a").stdout
    assert (json.loads(said.splitlines()[1]), (tmp_path / "a.flac").read_bytes()) == (lines[0], whole)
    cut = command("get", "data", "b-sub1", "-o", "-").stdout_bytes
    assert_same(soundfile.read(io.BytesIO(cut), dtype="float32")[0], noise(3 * RATE)[RATE : 2 * RATE])
    assert command("get", "data", "b-sub1.flac", "--whole", "-o", "-").stdout_bytes == whole
    (tmp_path / "a.flac").write_bytes(b"mine")
    assert "exists already" in command("get", "data", "a").stderr
    assert command("get", "data", "nobody").stderr.startswith("Error: No line has the file ID 'nobody'")
    assert sorted(os.listdir()) == ["a.flac", "data"]


def test_damage_and_lost_shards_are_not_passed_on(tmp_path):
    packed = td.pack(loose(tmp_path, ["a.wav", "b.wav", "c.wav"]), tmp_path / "old", 3)
    with open(packed.shards[0], "r+b") as shard:
        shard.seek(999)
        shard.write(b"??")
    for arguments in (["pack", tmp_path / "old", tmp_path / "x"], ["get", tmp_path / "old", "a", "-o", "-"]):
        assert "audio_0.tar has changed since it was packed" in command(*arguments).stderr
    os.remove(packed.shards[1])
    said = command("unpack", tmp_path / "old", tmp_path / "y").stderr
    assert "1 line(s) name a shard that is not there" in said
    assert "has changed since it was packed" in said
    assert os.listdir(tmp_path / "y/audio") == ["c.wav"]
    assert "exists already" in command("get", tmp_path / "old", "c", "-o", packed.shards[2]).stderr
    assert "is not a page" in command("inspect", tmp_path / "old", "--html", packed.manifest).stderr
