"""Which entries go into which tar. That is settled before they are tokenized, so any process can write any tar."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tarred_datasets.arithmetic import ceil_div
from tarred_datasets.packing.text.chunks import CHUNK_TOKENS, ChunkMaker, blocks_of
from tarred_datasets.packing.text.survey import SurveyedSide

_TALLIES_IN_SHARD = 8  # At least, since a token is a character or more.
_SAMPLES, _SAMPLED_WEIGHT = 8, 1 << 17
_LEAST_RATE = 1 / 16  # A chunk's text must fit in memory, whatever the sample was like.


@dataclass(frozen=True)
class TextShard:
    """The entries from `start` up to `stop`. It has at most `chunks`, each of which takes `chunk_weight`."""

    number: int
    start: int
    stop: int
    first_chunk: int
    chunks: int
    chunk_weight: int
    recipe: str

    @property
    def name(self) -> str:
        return f"tokens_{self.number}.tar"

    @property
    def members(self) -> int:
        return self.stop - self.start


def tally_weight(shard_tokens: int) -> int:
    return ceil_div(shard_tokens, _TALLIES_IN_SHARD)


def token_rate(sides: Sequence[SurveyedSide], maker: ChunkMaker, shard_tokens: int) -> float:
    """The tokens of all sides for each unit of the first one's weight, from the start of a few slices."""
    if sum(side.weight for side in sides) <= min(shard_tokens, CHUNK_TOKENS):
        return 1.0  # It is one chunk at any likely rate.
    total = len(sides[0])
    starts = np.unique(sides[0].slice_starts)[:-1]
    starts = starts[:: ceil_div(len(starts), _SAMPLES)].tolist()
    each = ceil_div(min(shard_tokens, _SAMPLED_WEIGHT), len(starts))
    unfiltered, tokens, weight = replace(maker, max_tokens=None, max_ratio=None), 0, 0
    for start in starts:
        block = next(blocks_of([side.passages(start, min(start + each, total)) for side in sides], each))
        tokens += len(unfiltered.chunk(block).sequences.tokens)
        weight += sum(entry[1] for entry in block[0])
    return max(tokens / weight, _LEAST_RATE) if tokens else 1.0


def plan_text_shards(
    sides: Sequence[SurveyedSide], rate: float, shard_tokens: int, settings: str, first_shard: int, first_chunk: int
) -> list[TextShard]:
    """A tar ends with the tally that brings the expected tokens to a further multiple of `shard_tokens`."""
    weights = np.concatenate([[0], np.cumsum(sides[0].tallies[:, 1])])
    filled = weights // max(round(shard_tokens / rate), 1)
    cuts = sorted({0, *(np.flatnonzero(np.diff(filled)) + 1).tolist(), len(weights) - 1})
    shards = []
    for number, (first, end) in enumerate(itertools.pairwise(cuts), first_shard):
        start, stop = sides[0].tally_starts[[first, end]].tolist()
        weight = int(weights[end] - weights[first])
        chunks = max(round(weight * rate / CHUNK_TOKENS), 1)
        facts = [settings, first_chunk, chunks, *(side.digest(start, stop) for side in sides)]
        recipe = hashlib.sha256(repr(facts).encode()).hexdigest()
        shards.append(TextShard(number, start, stop, first_chunk, chunks, ceil_div(weight, chunks), recipe))
        first_chunk += chunks
    return shards
