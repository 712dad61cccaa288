"""`watch`: the finished shards of a folder that grows, for this rank."""

import os
import warnings
from collections.abc import Iterator

from tarred_datasets import arguments
from tarred_datasets.engine import ranks
from tarred_datasets.errors import WatchTimeout
from tarred_datasets.formats.tar_index import is_finished
from tarred_datasets.storage import urls
from tarred_datasets.storage.patterns import PathLike
from tarred_datasets.storage.watch import Board, follow, lead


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
) -> Iterator[tuple[str, ...]]:
    """Follow a folder into which another program is writing shards.

    Every rank gets the same tuples of finished shards, oldest first. A shard is finished once it reads to its end, and
    one that is written anew counts as new. Asking for the next tuple says that this rank is done with the last.

    Args:
        folder: A local or mounted folder.
        min_shards: Wait for so many shards. At the time-out, fewer are given.
        max_shards: The most shards in one tuple.
        used: What becomes of a shard after its use. With `"keep"` it stays and is not given again. `"recycle"` fills
            each tuple up with the least recently used shards. `"delete"` removes it once every rank is done with it.
        timeout: The seconds to wait for a shard, or for the other ranks.
        on_timeout: `"raise"`, or `"stop"` to end the loop when no shard comes.
        poll: The seconds between two looks at the folder.
        state_dir: Where the first rank publishes each tuple, by default `.tarred_watch` in the folder. All ranks must
            see it. A restarted run goes on with the tuple that was unfinished, and another `state_dir` starts afresh.
        rank: This process's rank. By default it is that of torch.distributed or the launcher.
        world_size: The number of processes that read the shards, whatever their parallel groups. It has the same
            default.

    Returns:
        An iterator of tuples of paths.

    Raises:
        ShardError: The time ran out. This error is also a `TimeoutError`.

    Example:
        ```python
        for shards in td.watch("incoming", min_shards=8, on_timeout="stop"):
            for batch in td.Loader(td.TokenDataset(shards, 2048), batch_size=8):
                ...
        ```
    """
    least = arguments.whole("min_shards", min_shards, 1)
    most = None if max_shards is None else arguments.whole("max_shards", max_shards, least)
    arguments.one_of("used", used, ("keep", "recycle", "delete"))
    stop = arguments.one_of("on_timeout", on_timeout, ("raise", "stop")) == "stop"
    if not urls.is_local(os.fspath(folder)) or os.path.isfile(folder):
        raise ValueError(f"folder must be a local or mounted folder, got {urls.shown(folder)!r}")
    board = Board(folder, state_dir, arguments.positive("timeout", timeout), arguments.positive("poll", poll))
    given = ranks.given(rank, world_size, None)

    def paths() -> Iterator[tuple[str, ...]]:
        own = given or ranks.launched()
        if own is None:
            own = ranks.Ranks(0, 1)
            for message in ranks.unsplit_notice(ranks.GROUP_REMEDY).values():
                warnings.warn(message, stacklevel=2)
        lists = follow(board, own.rank) if own.rank else lead(board, is_finished, own.world_size, least, most, used)
        for stamps in lists:
            yield tuple(str(board.path(stamp)) for stamp in stamps)
        if not stop:
            raise WatchTimeout(
                f"No new shard was finished in {board.folder} within {timeout:g} s. Check the producer, or pass a "
                'longer timeout or on_timeout="stop".'
            )

    return paths()
