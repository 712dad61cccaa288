"""Packing through kills, full disks and Ctrl-C, in parts, on Ray, and into an object store."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    RATE,
    assert_same,
    command,
    contents,
    encode,
    loose,
    noise,
    opened,
    peer,
    run,
    tarred,
    train_tokenizer,
    write_lines,
)
from packed_texts import jsonl, some_texts
from servers import free_port

import tarred_datasets as td

SLOW = ["--num-shards", 8, "--force-codec", "opus", "--workers", 2]


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    """A manifest that takes a while to transcode, and what comes of it."""
    folder = tmp_path_factory.mktemp("slow")
    for index in range(16):
        (folder / f"{index}.wav").write_bytes(encode(noise(15 * RATE, index)))
    lines = [{"audio_filepath": f"{n}.wav", "duration": 15, "text": "noise"} for n in range(16)]
    manifest = write_lines(folder / "m.json", lines)
    assert command("pack", manifest, folder / "out", *SLOW).exit_code == 0
    return manifest, contents(folder / "out")


def begun(*arguments, out, env=None):
    """The command, once it is in the middle of its shards."""
    arguments = [Path(sys.executable).with_name("tarred"), "pack", *arguments, out, *SLOW]
    # A shell's background job ignores Ctrl-C, and passes that on.
    options = {"process_group": 0, "env": env, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = subprocess.Popen(list(map(str, arguments)), stderr=subprocess.PIPE, text=True, **options)
    while not (list(out.glob(".tarred_pack/*-*")) and list(out.glob(".audio*.partial"))):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("how", ["kill", "interrupt", "worker"])
def test_the_same_command_carries_on(slow, tmp_path, how):
    with begun(slow[0], out=tmp_path) as process:
        workers = psutil.Process(process.pid).children()
        if how == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
        else:
            (process if how == "kill" else workers[0]).kill()
        said = process.stderr.read()
    expected = {"kill": (-9, ""), "interrupt": (130, "Interrupted.\n"), "worker": (1, "Error: A worker was killed.")}
    assert (process.returncode, said[:27]) == expected[how]
    assert not [own for own in psutil.wait_procs(workers, 10)[1] if own.status() != psutil.STATUS_ZOMBIE]
    assert how == "kill" or not list(tmp_path.glob(".audio*"))
    assert not (tmp_path / "tarred_audio_manifest.json").exists()
    assert all(path.read_bytes() == slow[1][path.name] for path in tmp_path.glob("*.tar"))
    first = tmp_path / f"audio_{next(tmp_path.glob('.tarred_pack/*-*')).name.partition('-')[0]}.tar"
    written = first.stat().st_mtime_ns
    assert command("pack", slow[0], tmp_path, *SLOW).exit_code == 0
    assert (contents(tmp_path), first.stat().st_mtime_ns) == (slow[1], written)


def test_a_full_disk_is_one_line_and_leaves_only_whole_shards(tmp_path):
    manifest = loose(tmp_path, [f"{index}.wav" for index in range(20)])
    arguments = "pack", manifest, tmp_path / "out", "--num-shards", 4, "--workers", 1
    done = tarred(*arguments, check=False, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2))
    assert (
        done.stderr
        == f"Error: {tmp_path}/out/audio_2.tar cannot be written: File too large. Check the space and permissions.\n"
    )
    assert sorted(path.name for path in (tmp_path / "out").glob("*.tar*") if path.is_file()) == [
        "audio_0.tar",
        "audio_1.tar",
    ]
    command(*arguments)
    td.pack(manifest, tmp_path / "fresh", 4)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("first", [0, 1])
def test_parts_give_the_whole(tmp_path, first):
    manifest = loose(tmp_path, [f"{index}.wav" for index in range(9)])
    parts = [td.pack(manifest, tmp_path / "out", 5, shuffle=True, part=f"{n}/3") for n in range(first, first + 3)]
    assert [part.finished for part in parts] == [False, False, True]
    td.pack(manifest, tmp_path / "fresh", 5, shuffle=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.slow
def test_parts_may_run_at_once(slow, tmp_path):
    arguments = [str(own) for own in (Path(sys.executable).with_name("tarred"), "pack", slow[0], tmp_path, *SLOW)]
    jobs = [subprocess.Popen([*arguments, "--part", f"{number}/4"]) for number in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    assert contents(tmp_path) == slow[1]


def test_an_object_store_takes_the_output_and_gives_it_back(s3, tmp_path):
    manifest, out = loose(tmp_path, [f"{index}.wav" for index in range(5)]), "s3://data/packed"
    assert not td.pack(manifest, out, 3, storage_options=s3, part="0/2").finished
    packed = td.pack(manifest, out, 3, storage_options=s3, workers=2, part="1/2")
    local = td.pack(manifest, tmp_path / "local", 3)
    assert_same(list(opened(packed, storage_options=s3)), list(opened(local)))
    td.download(f"{out}/**", tmp_path / "copy", storage_options=s3)
    assert contents(tmp_path / "copy") == contents(tmp_path / "local")
    with pytest.raises(td.ConfigError, match="already holds a dataset"):
        td.pack(manifest, out, 2, storage_options=s3)
    assert td.pack(out, tmp_path / "back", 1, storage_options=s3).samples == 5


@pytest.fixture
def ray_head(tmp_path_factory):
    """The process of a cluster of one node, its address, and the environment for its clients."""
    peer("ray")
    home, port = tmp_path_factory.mktemp("r"), free_port()
    env = os.environ | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "disabled",
    }
    start = [
        Path(sys.executable).with_name("ray"),
        "start",
        "--head",
        "--block",
        "--node-ip-address=127.0.0.1",
        f"--port={port}",
    ]
    start += ["--num-cpus=2", "--include-dashboard=false", "--disable-usage-stats", "--object-store-memory=100000000"]
    # Without this file, Ray asks the clouds' metadata services where it runs, even with usage reporting off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env["HOME"] = str(home)
    link = Path(f"/tmp/ray-{port}")  # A socket's path has to be short.
    link.symlink_to(home)
    with subprocess.Popen([*start, f"--temp-dir={link}"], env=env, stdout=subprocess.PIPE, text=True) as head:
        try:
            assert any("--block" in line for line in head.stdout)
            yield head, f"127.0.0.1:{port}", env
        finally:
            for own in [*psutil.Process(head.pid).children(True), head]:
                own.kill()
            link.unlink()


@pytest.mark.slow
def test_ray_gives_the_same_bytes_though_a_worker_is_killed(slow, ray_head, tmp_path):
    head, address, env = ray_head
    with begun(slow[0], "--ray", address, out=tmp_path, env=env) as process:
        while not (busy := [p for p in psutil.Process(head.pid).children(True) if writes_a_shard(p)]):
            assert process.poll() is None
        busy[0].kill()
        assert process.wait() == 0, process.stderr.read()
    for index in tmp_path.glob("tarred_index/*.tar.json"):
        index.unlink()
    tarred("index", tmp_path, "--checksums", "--ray", address, env=env)
    assert contents(tmp_path) == slow[1]


@pytest.mark.slow
def test_ray_gives_the_same_text_pack(ray_head, tmp_path):
    _, address, env = ray_head
    (tmp_path / "a.jsonl").write_bytes(jsonl(some_texts(300)))
    flags = "--tokenizer", train_tokenizer(tmp_path), "--shard-tokens", 1000, "--id-field", "id"
    tarred("pack-text", tmp_path / "a.jsonl", tmp_path / "out", *flags, "--ray", address, env=env)
    assert command("pack-text", tmp_path / "a.jsonl", tmp_path / "fresh", *flags).exit_code == 0
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def writes_a_shard(process):
    try:
        return any(file.path.endswith(".partial") for file in process.open_files())
    except psutil.Error:
        return False


def test_no_command_on_files_imports_torch(tmp_path):
    manifest, out = loose(tmp_path, ["a.wav", "b.wav"]), str(tmp_path / "out")
    commands = [
        ["pack", str(manifest), out],
        ["index", out],
        ["verify", out],
        ["inspect", out],
        ["unpack", out, f"{out}2"],
    ]
    code = f"import sys; from tarred_datasets.cli import main\nfor own in {commands}: main(own, standalone_mode=False)"
    assert run(sys.executable, "-c", f"{code}\nprint('torch' in sys.modules)").stdout.endswith("\nFalse\n")
