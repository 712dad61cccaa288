"""`tarred pack` beside `tar cf`, transcoding on one and two workers, and `pack_text` beside its tokenizer alone.

The argument `speech` or `text` runs only that part.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import corpora
import numpy as np
import soundfile
from text_packing import compare_text_packing
from timing import describe_machine, header, row

HOME, ROUNDS = corpora.HOME / "packing", 5
OUT, TARRED = HOME / "out", Path(sys.executable).with_name("tarred")


def loose(mean: int, hours: float) -> Path:
    folder, rng = HOME / f"{mean}s_{hours}h", np.random.default_rng(0)
    if not (folder / "manifest.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        clips = [corpora.speech(seconds, rng) for seconds in np.linspace(mean / 3, 5 * mean / 3, 64)]
        lines = []
        for index in range(round(hours * 3600 / mean)):
            soundfile.write(folder / f"u{index}.wav", clip := clips[index % 64], corpora.RATE)
            line = {"audio_filepath": f"u{index}.wav", "duration": len(clip) / corpora.RATE, "text": "word " * 3 * mean}
            lines.append(json.dumps(line))
        (folder / "list").write_text("".join(f"u{index}.wav\n" for index in range(len(lines))))
        (folder / "manifest.json").write_text("\n".join(lines))
    return folder


def race(*commands: list) -> list[float]:
    """The median seconds of each command, taken in turn, with the page cache warm and no writes pending."""
    times = []
    for command in commands * ROUNDS:
        shutil.rmtree(OUT, ignore_errors=True)
        OUT.mkdir()
        os.sync()
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - start)
    return [statistics.median(times[at :: len(commands)]) for at in range(len(commands))]


def check_equal(folder: Path) -> None:
    count = 0
    for path in OUT.glob("*.tar"):
        with tarfile.open(path) as tar:
            count += sum(tar.extractfile(info).read() == (folder / info.name).read_bytes() for info in tar)
    assert count == len(list(folder.glob("*.wav")))


def compare_speech_packing() -> None:
    describe_machine(["soundfile"])
    header("WAV files", "`tar cf`", "Ours, 1 worker", "Ours, 2 workers", "Time ratio, 1", "Time ratio, 2")
    for mean in (12, 3):
        folder = loose(mean, 30)
        ours = [TARRED, "pack", folder / "manifest.json", OUT, "--num-shards", 16, "--workers"]
        tar, one, two = race(["tar", "cf", OUT / "all", "-C", folder, "-T", folder / "list"], [*ours, 1], [*ours, 2])
        check_equal(folder)
        row(
            f"30 h of {mean} s",
            *(f"{own:.2f} s" for own in (tar, one, two)),
            f"{one / tar:.2f}",
            f"**{two / tar:.2f}**",
        )
    print()
    header("Transcoding", "1 worker", "2 workers", "Speed-up")
    for codec, hours in (("flac", 8), ("opus", 0.25)):
        ours = [TARRED, "pack", loose(12, hours) / "manifest.json", OUT, "--num-shards", 16, "--force-codec", codec]
        one, two = race([*ours, "--workers", 1], [*ours, "--workers", 2])
        row(f"{hours} h to {codec}", f"{one:.1f} s", f"{two:.1f} s", f"**{one / two:.2f}x**")
    print(f"\n`tarred --help`: {race([TARRED, '--help'])[0]:.2f} s")
    shutil.rmtree(HOME)


if __name__ == "__main__":
    parts = {"speech": compare_speech_packing, "text": compare_text_packing}
    for name in sys.argv[1:] or parts:
        parts[name]()
