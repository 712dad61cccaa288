"""Fuzz one parser with atheris: `python fuzz/run.py tar 600`. The corpus and any findings go to build/fuzz."""

import functools
import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tarred_datasets", "braceexpand"]):
    import targets

    if sys.argv[1] == "state":
        targets.td.Loader, targets.td.TarredAudioToCharDataset  # noqa: B018 (They are imported on first use.)

warnings.simplefilter("ignore")
name, seconds = sys.argv[1:3]
folder = Path(__file__).parent.parent / "build/fuzz" / name
folder.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(targets.TARGETS[name][1]()):
    (folder / f"seed-{number}").write_bytes(seed)
limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048", "-max_len=8192"]
atheris.Setup(
    [sys.argv[0], str(folder), f"-artifact_prefix={folder}-", *limits], functools.partial(targets.attempt, name)
)
atheris.Fuzz()
