"""Entries of the cache that serve one run only. Their names start with the run's, and they go when it has ended."""

import os
import re
import secrets
import socket
import zlib
from collections.abc import Callable
from pathlib import Path

from tarred_datasets.storage.fetch.space import remove, spare_cache

RUN = re.compile(r"run-\w+-\d+-\w+-")


def new_run() -> str:
    return f"run-{_host()}-{os.getpid()}-{secrets.token_hex(6)}-"


def remove_ended(folder: Path) -> None:
    _remove_runs(folder, _has_ended)


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):x}"


def _has_ended(name: str) -> bool:
    _, host, process, _ = name.split("-", 3)
    try:
        os.kill(int(process), 0)
    except (OSError, OverflowError) as error:
        return host == _host() and not isinstance(error, PermissionError)
    return False


def end_run(folder: Path, run: str, owner: int) -> None:
    if os.getpid() == owner:
        _remove_runs(folder, lambda name: name.startswith(run))


def _remove_runs(folder: Path, is_over: Callable[[str], bool]) -> None:
    for path in (*folder.glob("*/run-*"), *spare_cache().glob("*/run-*")):
        if RUN.match(path.name) and is_over(path.name):
            remove(path, empty=path.suffix != ".arrow")
