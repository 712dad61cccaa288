"""Room for a copy of what Python objects or commands give, which may be gone through only once."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tarred_datasets.packing import claims
from tarred_datasets.storage.writing import Folder, writing_to

_STAGING = ".tarred_staging-"


@contextlib.contextmanager
def staging(folder: Folder, dry_run: bool, share: tuple[int, int]) -> Iterator[str]:
    """A file on the disk that is to hold the dataset anyway. A rerun removes what a killed run has left."""
    if folder.is_local and not dry_run:
        home = Path(folder / f"{_STAGING}{share[0]}-{claims.new_run()}")
        with writing_to(folder.location):
            _remove_stale(folder, share[0])
            home.mkdir(parents=True)
    else:
        home = Path(tempfile.mkdtemp())
    try:
        yield str(home / "samples")
    finally:
        shutil.rmtree(home, ignore_errors=True)


def _remove_stale(folder: Folder, part: int) -> None:
    """On another machine, a run counts as killed if this one does the same part."""
    for other in Path(folder.location).glob(f"{_STAGING}*"):
        its_part, _, run = other.name.removeprefix(_STAGING).partition("-")
        running = claims.is_running(run)
        if running is False or (running is None and its_part == str(part)):
            shutil.rmtree(other, ignore_errors=True)


def stage(staged: io.FileIO, content: bytes) -> None:
    with writing_to(str(staged.name)):
        rest = memoryview(content)
        while rest:
            rest = rest[staged.write(rest) :]


def samples_of(source: Any) -> Iterable[Any]:
    """Those of an iterable, or of a dataset that is only indexed."""
    if hasattr(source, "cast_column") and isinstance(source, Mapping):
        raise ValueError(f"source must be one split of the Hugging Face dataset, got all of {list(source)}")
    if hasattr(source, "columns") and hasattr(source, "shape"):
        raise ValueError(
            f"source must give records, and a {type(source).__name__} gives its columns. Give its rows, as with "
            'to_dict("records") of pandas or to_pylist() of Arrow.'
        )
    if isinstance(source, Iterable) and not isinstance(source, Mapping):
        return source
    if isinstance(source, Mapping) or not hasattr(source, "__len__"):
        raise ValueError(f"source must be paths, an iterable of samples or a dataset, got {type(source).__name__}")
    return (source[index] for index in range(len(source)))
