"""Machines as they are: little shared memory, few descriptors, read-only disks, and runs that go on and on."""

import gc
import gzip
import os
import resource
import sys
import threading

import psutil
import pytest
from helpers import RATE, assert_same, contents, corpus, encode, flat, noise, run, steps, write_lines, write_tar

import tarred_datasets as td


def in_container(setup, code, *arguments):
    """Run Python after some mounts that only it sees."""
    isolate = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or run(*isolate, "mount", "-t", "tmpfs", "none", "/dev/shm", check=False).returncode:
        pytest.skip("needs mount namespaces")
    return run(*isolate, "sh", "-ec", f'{setup}; exec "$@"', "sh", sys.executable, "-c", code, *arguments)


COUNT = """
import sys, tarred_datasets as td
files = sys.argv[1], sys.argv[1] + "/tarred_audio_manifest.json"
dataset = td.TarredAudioToCharDataset(*files, None, 16000, cache_dir=sys.argv[2])
batches = list(td.Loader(dataset, batch_size=int(sys.argv[3]), shuffle=True, num_workers=2))
print(sum(len(batch[0]) for batch in batches), max(batch[0].nbytes for batch in batches) >> 20)
"""


@pytest.mark.slow
def test_batches_may_be_larger_than_dockers_shared_memory(tmp_path):
    write_tar(tmp_path / "audio_0.tar", {"a.wav": encode(noise(60 * RATE))})
    write_lines(tmp_path / "tarred_audio_manifest.json", [{"audio_filepath": "a.wav", "duration": 60}] * 80)
    done = in_container("mount -t tmpfs -o size=64m none /dev/shm", COUNT, tmp_path, tmp_path / "cache", 20)
    assert done.stdout == "80 73\n"


@pytest.mark.slow
def test_data_and_cache_may_be_read_only(tmp_path):
    data = corpus(tmp_path / "data", [3, 4])
    data.tars[1].write_bytes(gzip.compress(data.tars[1].read_bytes()))
    before, folder = contents(tmp_path / "data"), tmp_path / "data"
    setup = f"mount --bind {folder} {folder}; mount -o remount,ro,bind {folder}; export TMPDIR={tmp_path}"
    done = in_container(setup, COUNT, folder, folder / "cache", 2)
    assert done.stdout == "7 0\n"
    assert "Cannot write to the cache" in done.stderr
    assert contents(folder) == before


@pytest.mark.slow
def test_a_really_full_cache_disk_makes_room(tmp_path):
    data = corpus(tmp_path / "data", [4] * 12, seconds=lambda _: 2)
    for tar in data.tars:
        tar.write_bytes(gzip.compress(tar.read_bytes(), 1))
    (tmp_path / "cache").mkdir()
    code = COUNT.replace("shuffle=True", "shuffle=False")
    setup = f"mount -t tmpfs -o size=2m none {tmp_path}/cache"
    assert in_container(setup, code, tmp_path / "data", tmp_path / "cache", 2).stdout == "48 0\n"


@pytest.mark.slow
def test_5000_shards_need_only_256_descriptors(tmp_path):
    first = write_tar(tmp_path / "audio_0.tar", {"a.wav": encode(noise(99))})
    for number in range(1, 5000):
        os.link(first, tmp_path / f"audio_{number}.tar")
    lines = [{"audio_filepath": "a.wav", "duration": None, "shard_id": number} for number in range(5000)]
    write_lines(tmp_path / "tarred_audio_manifest.json", lines)
    few = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))}
    assert run(sys.executable, "-c", COUNT, tmp_path, tmp_path / "cache", 500, **few).stdout == "5000 0\n"


EIGHT = """
import os, sys, tarred_datasets as td
from tarred_datasets.storage import cache

save, td.Loader, td.TarredAudioToCharDataset = cache._made, td.Loader, td.TarredAudioToCharDataset
cache._made = lambda path, *rest: os.write(1, f"built {path.name}\\n".encode()) and save(path, *rest)
rank = 4 * (not os.fork()) + 2 * (not os.fork()) + (not os.fork())
dataset = td.TarredAudioToCharDataset(*sys.argv[1:3], None, 16000, return_sample_id=True, cache_dir=sys.argv[3])
for batch in td.Loader(dataset, batch_size=1, shuffle=True, rank=rank, world_size=8):
    os.write(1, b"read %d\\n" % batch[4])
"""


@pytest.mark.slow
def test_eight_ranks_build_one_cache_at_once_and_each_table_once(tmp_path):
    data = corpus(tmp_path / "data", [5, 7, 12], shard_ids=False)
    lines = run(sys.executable, "-c", EIGHT, tmp_path / "data", data.manifest, tmp_path / "cache").stdout.splitlines()
    built = [line for line in lines if line.startswith("built")]
    assert len(built) == len(set(built)) == 6  # Three tars; the lines as parsed, by tar, and whole.
    assert sorted(int(line.split()[1]) for line in lines if line not in built) == list(range(24))


@pytest.mark.parametrize("damage", [lambda held: b"", lambda held: held[: len(held) // 2], lambda held: held[::-1]])
def test_any_cache_file_may_be_corrupt(tmp_path, damage):
    data, cache = corpus(tmp_path / "data", [3, 4], shard_ids=False), tmp_path / "cache"

    def epoch():
        loader = td.Loader(data.dataset(cache_dir=cache), batch_duration=0.2, shuffle=True)
        return list(loader), loader.state_dict()["data"].encode()[0]

    expected = epoch()
    for name, held in contents(cache).items():
        (cache / name).unlink()
        (cache / name).write_bytes(damage(held))
    assert_same(epoch(), expected)


@pytest.mark.parametrize(("persistent", "epochs"), [(True, 200), (False, 20)])
def test_many_epochs_leave_no_descriptor_thread_or_buffer_behind(tmp_path, persistent, epochs):
    data = corpus(tmp_path, [4, 4, 4], seconds=lambda index: 1 + index / 4)
    data.tars[0].write_bytes(gzip.compress(data.tars[0].read_bytes()))
    dataset = data._replace(tars=[data.tars[0].rename(tmp_path / "audio_0.tgz"), *data.tars[1:]]).dataset()
    loader, held = td.Loader(dataset, batch_duration=8, shuffle=True, num_workers=2, persistent_workers=persistent), []
    for epoch in range(1, epochs + 1):
        assert sorted(flat(steps(loader))) == list(range(12))
        if epoch in (epochs // 4, epochs):
            gc.collect()
            family = [psutil.Process(), *psutil.Process().children()]
            buffers = sum("memfd:tarred" in own.path for own in family[0].memory_maps(grouped=False))
            held.append((sum(own.num_fds() for own in family), len(family), threading.active_count(), buffers))
    assert all(late <= early for early, late in zip(held[0][:3], held[1][:3], strict=True))
    assert held[1][3] <= 32
