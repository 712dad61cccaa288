"""States that a release stored give the batches that it gave after them, bit for bit."""

import json

import pytest
from helpers import ROOT
from resumed_runs import RUNS, following, stopped

FOLDERS = {release: ROOT / f"tests/fixtures/runs_{release}" for release in ("0.1.0", "0.2.0")}
RECORDED = {release: json.loads((folder / "runs.json").read_text()) for release, folder in FOLDERS.items()}
CASES = [(release, name) for release, runs in RECORDED.items() for name in runs]

pytestmark = pytest.mark.filterwarnings("ignore:.*repeats")


@pytest.mark.parametrize(("release", "name"), CASES)
def test_a_released_state_resumes_on_its_own_set_up_and_on_another(release, name):
    run, recorded = RUNS[name], RECORDED[release][name]
    dataset = run.dataset(FOLDERS[release] / "data")
    assert following(dataset, run.legs[-1], recorded["state"]) == recorded["same"]
    assert following(dataset, run.elsewhere, recorded["state"]) == recorded["elsewhere"]


@pytest.mark.parametrize(("release", "name"), CASES)
def test_a_seed_keeps_its_released_batches(release, name):
    run = RUNS[name]
    dataset = run.dataset(FOLDERS[release] / "data")
    assert following(dataset, run.legs[-1], stopped(dataset, run.legs)) == RECORDED[release][name]["same"]
