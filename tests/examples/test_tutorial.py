"""The tutorial's commands run in their order, and print what the page says."""

import os
import re
import sys
from pathlib import Path

import pytest
from helpers import ROOT, free_port, run

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_resumes_to_the_weights_of_an_unbroken_run(tmp_path):
    (tmp_path / "manifests").symlink_to(ROOT / "manifests")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    printed = ""
    for language, block in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if language == "py":
            (tmp_path / "train.py").write_text(block)
        elif language == "python":
            run(sys.executable, "-c", block, cwd=tmp_path, env=env)
        elif language == "sh":
            printed = run("bash", "-ec", block, cwd=tmp_path, env=env | {"PET_MASTER_PORT": str(free_port())}).stdout
        elif language == "text":
            assert set(block.splitlines()) <= set(printed.splitlines()), printed
    assert (tmp_path / "runs/killed/weights.txt").read_text() == (tmp_path / "runs/unbroken/weights.txt").read_text()
