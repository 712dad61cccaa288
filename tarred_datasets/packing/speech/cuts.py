"""Where one shard ends and the next begins. Each way gives the shards' clips in turn, and parts no group."""

import math
from collections.abc import Iterator

from tarred_datasets.arithmetic import ceil_div, equal_cut
from tarred_datasets.errors import DecodeError
from tarred_datasets.formats.tar import BLOCK
from tarred_datasets.packing.speech.clip_table import GroupOrder
from tarred_datasets.packing.speech.clips import Clip, ClipBytes
from tarred_datasets.packing.speech.conversion import Conversion
from tarred_datasets.storage.files import OpenFiles

_TRIAL_CLIPS = 16
_TAR_END = 10240 + 2 * BLOCK


def evenly(order: GroupOrder, count: int) -> Iterator[list[Clip]]:
    """`count` shards. Large groups can use up the share of several, but every shard gets one group."""
    clips, groups, begun, before = len(order.clips), order.clips.groups, 1, 0
    own: list[Clip] = []
    for at, group in enumerate(order.groups()):
        if own and (before >= equal_cut(clips, begun, count) or groups - at == count - begun):
            yield own
            own, begun = [], begun + 1
        own += group
        before += len(group)
    yield own


def by_clips(order: GroupOrder, most: int) -> Iterator[list[Clip]]:
    """A shard ends with the group that reaches a multiple of `most` clips."""
    own: list[Clip] = []
    total = 0
    for group in order.groups():
        own += group
        total += len(group)
        if total % most < len(group):
            yield own
            own = []
    if own:
        yield own


def by_bytes(order: GroupOrder, most: int, conversion: Conversion) -> Iterator[list[Clip]]:
    def amount(clip: Clip) -> float:
        return clip.duration if conversion.sliced else clip.source.size

    trial = [group[0] for group in order.groups(ceil_div(order.clips.groups, _TRIAL_CLIPS))] if conversion else []
    sizes = [(size, amount(clip)) for clip in trial if (size := _converted_size(clip, conversion))]
    ratio = sum(size for size, _ in sizes) / sum(own for _, own in sizes) if sizes else 1
    own: list[Clip] = []
    used, held = 0, set[ClipBytes]()
    for group in order.groups():
        costs = [(clip.source, _bytes_in_tar(amount(clip) * ratio)) for line in group for clip in line.parts()]
        costs = costs if conversion.sliced else list(dict(costs).items())
        more = sum(cost for source, cost in costs if conversion.sliced or source not in held)
        if used and more and used + more > most - _TAR_END:
            yield own
            own, used, held = [], 0, set()
            more = sum(cost for _, cost in costs)
        own += group
        used += more
        held.update(source for source, _ in costs)
    yield own


def _bytes_in_tar(size: float) -> int:
    """A header, and the content in whole blocks."""
    return BLOCK + ceil_div(math.ceil(size), BLOCK) * BLOCK


def _converted_size(clip: Clip, conversion: Conversion) -> int:
    with OpenFiles() as files:
        extension = conversion.extension(clip.extension)
        try:
            return conversion.apply(clip.source.open(files), extension, clip.offset, clip.duration).size
        except DecodeError:  # It is reported, with all others, when the shards are written.
            return 0
