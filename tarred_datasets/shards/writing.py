"""Files that appear only when they are complete."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tarred_datasets.errors import ShardError


@contextlib.contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ShardError(f"{path} cannot be written: {error.strerror}. Check the space and permissions.") from error
