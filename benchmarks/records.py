"""The speeds that the last run measured, kept for the picture."""

import json

import corpora
from timing import Speed

FOLDER = corpora.HOME / "records"


def save(case: str, workers: int, speeds: dict[str, Speed]) -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / f"{case}_{workers}.json").write_text(json.dumps({name: speed.wall for name, speed in speeds.items()}))


def load(case: str, workers: int) -> dict[str, float]:
    """Each contender's speed by its name. It is empty if the case has not been run."""
    path = FOLDER / f"{case}_{workers}.json"
    return json.loads(path.read_text()) if path.exists() else {}
