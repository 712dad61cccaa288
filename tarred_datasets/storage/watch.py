"""Successive lists of the shards that a producer keeps adding to a folder, the same on every rank.

The first rank publishes `list.json`. The others say in `rank_N.json` which list they are done with, and in which run:
a list that an earlier run left unfinished is published again under a new run, so old answers count for nothing.
"""

import json
import os
import secrets
import stat
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tarred_datasets.errors import ShardError, WatchTimeout
from tarred_datasets.storage.files import File
from tarred_datasets.storage.patterns import TAR_SUFFIXES, PathLike, natural_key
from tarred_datasets.storage.writing import whole_file

FORMAT_VERSION = 1

T = TypeVar("T")


def _stamp(file: File) -> str:
    """A shard that is written again under its name is another shard."""
    return f"{file.version}/{file.size}/{os.path.basename(file.location)}"


class Board:
    def __init__(self, folder: PathLike, state_dir: PathLike | None, timeout: float, poll: float) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.home = Path(state_dir).expanduser() if state_dir else self.folder / ".tarred_watch"
        self._timeout = timeout
        self._poll = poll

    def path(self, stamp: str) -> Path:
        return self.folder / stamp.rpartition("/")[2]

    def holds(self, stamp: str) -> bool:
        file = _if_present(self.path(stamp))
        return file is not None and _stamp(file) == stamp

    def read(self, name: str) -> dict[str, Any]:
        try:
            content = dict(json.loads((self.home / f"{name}.json").read_bytes()))
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise ShardError(
                f"{self.home / name}.json cannot be read: {error.strerror}. Check the folder and state_dir."
            ) from None
        except (ValueError, TypeError):
            content = {}
        if content.pop("format", None) != FORMAT_VERSION:
            raise ShardError(f"{self.home / name}.json is damaged, or from a later release. Remove it, or upgrade.")
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        with whole_file(self.home / f"{name}.json") as file:
            file.write(json.dumps(content | {"format": FORMAT_VERSION}).encode())

    def wait(self, look: Callable[[], T], timeouts: int = 1) -> T:
        """The first true result, or else the last before the time-out."""
        deadline = time.monotonic() + timeouts * self._timeout
        while not (result := look()) and time.monotonic() < deadline:
            time.sleep(self._poll)
        return result


def lead(
    board: Board, is_finished: Callable[[File], bool], world_size: int, least: int, most: int | None, used: str
) -> Iterator[list[str]]:
    """The first rank's part: choose each list, publish it, and wait until the others are done with it."""
    state: dict[str, Any] = {"number": 0, "shards": [], "used": [], "doomed": []} | board.read("list")
    state |= {"run": secrets.token_hex(8), "ended": False}
    verdicts: dict[File, bool] = {}

    def choose(least: int) -> list[str]:
        _look(board.folder, is_finished, verdicts)
        old = set(state["used"])
        new = [stamp for file, finished in verdicts.items() if finished and (stamp := _stamp(file)) not in old]
        stamps = new + state["used"] if used == "recycle" else new
        return stamps[:most] if len(stamps) >= least else []

    def late() -> list[int]:
        done = {"run": state["run"], "number": state["number"]}
        return [rank for rank in range(1, world_size) if board.read(f"rank_{rank}") != done]

    while True:
        for stamp in filter(board.holds, state["doomed"]):
            board.path(stamp).unlink(missing_ok=True)
        state["used"] = list(filter(board.holds, state["used"]))
        if not (stamps := state["shards"] or board.wait(lambda: choose(least)) or choose(1)):
            break
        state = state | {"shards": stamps}
        board.write("list", state)
        yield stamps
        if not board.wait(lambda: not late()):
            raise WatchTimeout(f"Rank(s) {late()} did not finish with the shards of {board.folder}. Check those ranks.")
        history = [*dict.fromkeys([*stamps[::-1], *state["used"][::-1]])][::-1]
        doomed = list(stamps) if used == "delete" else []
        state |= {"number": state["number"] + 1, "shards": [], "used": history, "doomed": doomed}
        board.write("list", state)
    board.write("list", state | {"ended": True})
    if unfinished := [file.location for file, finished in verdicts.items() if not finished]:
        warnings.warn(f"{len(unfinished)} shard(s) are unfinished or damaged, such as {unfinished[0]}.", stacklevel=1)


def follow(board: Board, rank: int) -> Iterator[list[str]]:
    first = board.read("list")
    done = -1
    answer = None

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
    if not board.read("list").get("ended"):
        raise WatchTimeout(f"The first rank has published no list in {board.home}. Check that all ranks share it.")


def _if_present(path: Path) -> File | None:
    """None if the shard has been moved away. Any other fault is raised, or a shard could be lost or used twice."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ShardError(f"{str(path)!r} cannot be opened: {error.strerror}. Mend that, or move it away.") from None
    return File(str(path), status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def _look(folder: Path, is_finished: Callable[[File], bool], verdicts: dict[File, bool]) -> None:
    """Bring `verdicts` up to date: whether each shard is finished, oldest first."""
    paths = (path for path in folder.glob("[!.]*") if path.name.lower().endswith(TAR_SUFFIXES))
    files = [file for file in map(_if_present, paths) if file is not None]
    files.sort(key=lambda file: (file.version, natural_key(file.location)))
    known = {file: verdicts[file] if file in verdicts else is_finished(file) for file in files}
    verdicts.clear()
    verdicts.update(known)
