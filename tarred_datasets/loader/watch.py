"""Successive lists of the shards that a producer keeps adding to a folder, the same on every rank.

The first rank publishes `list.json`. The others say in `rank_N.json` which list they are done with, and in which run:
a list that an earlier run left unfinished is published again under a new run, so old answers count for nothing.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tarred_datasets import arguments
from tarred_datasets.errors import ShardError, WatchTimeout
from tarred_datasets.loader import ranks
from tarred_datasets.shards.fetch.compression import Undecodable, codec_of, plain
from tarred_datasets.shards.files import File, OpenFiles, describe, peek, stream
from tarred_datasets.shards.patterns import TAR_SUFFIXES, PathLike, natural_key
from tarred_datasets.shards.tar import BLOCK, scan
from tarred_datasets.shards.writing import whole_file

FORMAT_VERSION = 1

T = TypeVar("T")


def watch(
    folder: PathLike,
    *,
    min_shards: int = 1,
    max_shards: int | None = None,
    used: str = "keep",
    timeout: float = 600.0,
    on_timeout: str = "raise",
    poll: float = 0.5,
    state_dir: PathLike | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    group: Any = None,
) -> Iterator[tuple[str, ...]]:
    """Yield tuples of finished shards, oldest first. Asking for the next says that this rank is done with the last.

    The arguments are described in docs/storage.md.
    """
    least = arguments.whole("min_shards", min_shards, 1)
    most = None if max_shards is None else arguments.whole("max_shards", max_shards, least)
    arguments.one_of("used", used, ("keep", "recycle", "delete"))
    stop = arguments.one_of("on_timeout", on_timeout, ("raise", "stop")) == "stop"
    own = ranks.given(rank, world_size, group) or ranks.launched() or ranks.Ranks(0, 1)
    board = _Board(folder, state_dir, arguments.positive("timeout", timeout), arguments.positive("poll", poll))
    lists = _follow(board, own.rank) if own.rank else _lead(board, own.world_size, least, most, used)

    def paths() -> Iterator[tuple[str, ...]]:
        for names in lists:
            yield tuple(str(board.folder / name) for name in names)
        if not stop:
            raise WatchTimeout(
                f"No new shard was finished in {board.folder} within {timeout:g} s. Check the producer, or pass a "
                'longer timeout or on_timeout="stop".'
            )

    return paths()


class _Board:
    def __init__(self, folder: PathLike, state_dir: PathLike | None, timeout: float, poll: float) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.home = Path(state_dir).expanduser() if state_dir else self.folder / ".tarred_watch"
        self.timeout = timeout
        self._poll = poll

    def read(self, name: str) -> dict[str, Any]:
        try:
            content = dict(json.loads((self.home / f"{name}.json").read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError):
            content = {}
        if content.get("format") != FORMAT_VERSION:
            raise ShardError(f"{self.home / name}.json is damaged, or from a later release. Remove it, or upgrade.")
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        with whole_file(self.home / f"{name}.json") as file:
            file.write(json.dumps(content | {"format": FORMAT_VERSION}).encode())

    def wait(self, look: Callable[[], T], timeouts: int = 1) -> T:
        """The first true result, or else the last before the time-out."""
        deadline = time.monotonic() + timeouts * self.timeout
        while not (result := look()) and time.monotonic() < deadline:
            time.sleep(self._poll)
        return result


def _lead(board: _Board, world_size: int, least: int, most: int | None, used: str) -> Iterator[list[str]]:
    state: dict[str, Any] = {"number": 0, "shards": [], "used": []} | board.read("list")
    state |= {"run": secrets.token_hex(8), "ended": False}
    finished = _Finished(board.folder)

    def choose(least: int) -> list[str]:
        present = finished.names()
        old = dict.fromkeys(name for name in state["used"] if name in present)
        state["used"] = list(old)
        names = [name for name in present if name not in old] + state["used"] * (used == "recycle")
        return names[:most] if len(names) >= least else []

    while names := state["shards"] or board.wait(lambda: choose(least)) or choose(1):
        board.write("list", state := state | {"shards": names})
        yield names
        done = {"run": state["run"], "number": state["number"], "format": FORMAT_VERSION}
        if not board.wait(lambda: all(board.read(f"rank_{n}") == done for n in range(1, world_size))):  # noqa: B023
            late = [n for n in range(1, world_size) if board.read(f"rank_{n}") != done]
            raise WatchTimeout(f"Rank(s) {late} did not finish with the shards of {board.folder}. Check those ranks.")
        kept = [name for name in state["used"] if name not in set(names)]
        board.write("list", state := state | {"number": state["number"] + 1, "shards": [], "used": kept + names})
        for name in names if used == "delete" else ():
            (board.folder / name).unlink(missing_ok=True)
            state["used"].remove(name)
    board.write("list", state | {"ended": True})


def _follow(board: _Board, rank: int) -> Iterator[list[str]]:
    first, done, answer = board.read("list"), -1, None

    def look() -> dict[str, Any] | None:
        nonlocal answer
        state = board.read("list")
        if done >= 0 and answer != (due := {"run": state.get("run"), "number": done}):
            board.write(f"rank_{rank}", answer := due)
        is_new = state.get("shards") and state["number"] > done
        return state if is_new or (state.get("ended") and state != first) else None

    # The first rank may wait for the slowest rank, and then for the producer.
    while (state := board.wait(look, timeouts=3)) and state["shards"]:
        yield state["shards"]
        done = state["number"]
    if not state:
        raise WatchTimeout(f"The first rank has published no list in {board.home}. Check that all ranks share it.")


class _Finished:
    """A shard is finished once it reads to its end-of-archive marker."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verdicts: dict[File, bool] = {}

    def names(self) -> dict[str, None]:
        files, verdicts = {}, {}
        for path in self._folder.glob("[!.]*"):
            try:
                if path.name.lower().endswith(TAR_SUFFIXES):
                    file = files[path.name] = describe(str(path))
                    verdicts[file] = self._verdicts[file] if file in self._verdicts else _is_finished(file)
            except (OSError, ShardError):  # It is being written, or has just been moved.
                files.pop(path.name, None)
        self._verdicts = verdicts
        ready = [name for name, file in files.items() if verdicts[file]]
        return dict.fromkeys(sorted(ready, key=lambda name: (files[name].version, natural_key(name))))


def _is_finished(file: File) -> bool:
    if not codec_of(peek(file, 0, BLOCK)):
        with OpenFiles() as files:
            index = scan(lambda start, size: files.read(file, start, size), file.size)
            files.confirm()
        return bool(index.names) and not index.damage
    try:
        return sum(map(len, plain(stream(file), os.path.basename(file.location)))) > 0
    except Undecodable:
        return False
