"""Peak memory of `tarred pack`, `verify` and `inspect` on tiny clips. The arguments are two counts of lines."""

import json
import os
import shutil
import subprocess
import sys

import corpora
import numpy as np
import soundfile
from timing import describe_machine, header, row

HOME = corpora.HOME / "tool_memory"
FOLDER_CLIPS, SHARD_CLIPS = 1000, 2000

# The command, which at its end notes the peaks of its own process and of its largest worker, and their CPU time.
MEASURED = """
import atexit, json, os, resource, sys
from tarred_datasets.cli import main

def note():
    with open("/proc/self/status") as status:  # `ru_maxrss` would start at that of the process that ran this one.
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    print(json.dumps([own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sum(os.times()[:4])]))

atexit.register(note)
main()
"""


def write_corpus(lines: int) -> None:
    """The clips of a folder are links to one file."""
    with open(HOME / "manifest.json", "w") as manifest:
        for line in range(lines):
            folder, number = divmod(line, FOLDER_CLIPS)
            path, frames = HOME / f"{folder}/{number}.wav", 160 + folder % 500
            if number:
                os.link(path.with_name("0.wav"), path)
            else:
                path.parent.mkdir()
                soundfile.write(path, np.zeros(frames), corpora.RATE)
            record = {"audio_filepath": f"{folder}/{number}.wav", "duration": frames / corpora.RATE}
            print(json.dumps(record | {"text": f"word {line} " * 12, "speaker": folder}), file=manifest)


def measure(lines: int) -> dict[str, list[float]]:
    HOME.mkdir(parents=True)
    try:
        write_corpus(lines)
        packing = ["--shard-size", str(SHARD_CLIPS), "--workers", "2"]
        commands = {
            "pack --shuffle": ["pack", "manifest.json", "packed", "--shuffle", *packing],
            "verify --write-good": ["verify", "packed", "--write-good", "good.json", "--workers", "2"],
            "inspect, first run": ["inspect", "packed", "--html", "page.html"],
            "inspect, again": ["inspect", "packed", "--html", "page.html"],
            "pack, from tars": ["pack", "packed", "repacked", *packing],
        }
        return {name: run(arguments) for name, arguments in commands.items()}
    finally:
        shutil.rmtree(HOME)


def run(arguments: list[str]) -> list[float]:
    env = os.environ | {"TARRED_CACHE_DIR": str(HOME / "cache")}
    said = subprocess.check_output([sys.executable, "-c", MEASURED, *arguments], cwd=HOME, env=env, text=True)
    return json.loads(said.splitlines()[-1])


def main(few: int = 100_000, many: int = 500_000) -> None:
    describe_machine(["pyarrow"])
    small, large = measure(few), measure(many)
    header("Command", f"{few:,} lines", f"{many:,} lines", "Bytes a further line", "Largest worker", "CPU a line")
    for name, (own, worker, seconds) in large.items():
        before, earlier_worker, _ = small[name]
        row(
            f"`{name}`",
            f"{before / 1024:.0f} MiB",
            f"{own / 1024:.0f} MiB",
            f"**{(own - before) * 1024 / (many - few):.0f}**",
            f"{earlier_worker / 1024:.0f}, {worker / 1024:.0f} MiB" if worker else "",
            f"{seconds / many * 1e6:.0f} µs",
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
