"""One run of random token documents, in the format of each loader. They are kept in build/bench."""

import itertools
import pickle
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import webdataset
from corpora import HOME
from timing import isolated

import tarred_datasets as td

FOLDER = HOME / "tokens"
LENGTH, BATCH = 4096, 8
VOCABULARY = 50_257
PAD, EOS = 0, VOCABULARY - 1
SHARD = 1 << 24  # Tokens. It is a whole number of rows, so loaders that cut shards into rows all get the same ones.
SHARDS = 12
LIST_SHARDS = 2  # Pickled lists are slow to read, so there are fewer of them.
_MEMBER = 1 << 20  # Tokens in a large pickle, up to the end of a document.


def borders_of(tokens: int, rng: np.random.Generator) -> np.ndarray:
    """Of log-normal documents with a median of 550 tokens and a mean of 900. The last is cut short."""
    ends = np.cumsum(rng.lognormal(np.log(550), 1.0, tokens // 500).astype(np.int64) + 2)
    return np.concatenate([[0], ends[ends < tokens], [tokens]])


def shard(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Its tokens, and the borders of its documents."""
    rng = np.random.default_rng(number)
    tokens, borders = rng.integers(PAD + 1, EOS, SHARD, np.uint16), borders_of(SHARD, rng)
    tokens[borders[1:] - 1] = EOS
    return tokens, borders


def documents() -> Iterator[np.ndarray]:
    for tokens, borders in map(shard, range(SHARDS)):
        yield from np.split(tokens, borders[1:-1])


def rows() -> Iterator[np.ndarray]:
    for tokens, _ in map(shard, range(SHARDS)):
        yield from tokens.reshape(-1, LENGTH)


def built(name: str, write: Callable[[Path], object]) -> Path:
    """The folder of that name, which `write` fills once. Its files are in the page cache afterwards."""
    folder, done = FOLDER / name, FOLDER / f"{name}.done"
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        isolated(lambda: write(folder))
        done.touch()
    for path in filter(Path.is_file, folder.iterdir()):
        with open(path, "rb") as file:
            while file.read(1 << 20):
                pass
    return folder


def write_pack(folder: Path) -> None:
    td.pack_text(documents(), folder, progress=False)


def write_arrays(folder: Path) -> None:
    _write_pickles(folder, SHARDS, _large_members)


def write_lists(folder: Path) -> None:
    _write_pickles(
        folder, LIST_SHARDS, lambda tokens, borders: (member.tolist() for member in _large_members(tokens, borders))
    )


def write_documents(folder: Path) -> None:
    _write_pickles(
        folder, LIST_SHARDS, lambda tokens, borders: (tokens[a:b].tolist() for a, b in itertools.pairwise(borders))
    )


def _large_members(tokens: np.ndarray, borders: np.ndarray) -> list[np.ndarray]:
    return np.split(tokens, borders[np.searchsorted(borders, np.arange(_MEMBER, SHARD, _MEMBER))])


def _write_pickles(folder: Path, shards: int, members: Callable[[np.ndarray, np.ndarray], Iterator[object]]) -> None:
    for number in range(shards):
        with webdataset.TarWriter(str(folder / f"shard_{number:02}.tar"), encoder=False, mtime=0) as tar:
            for at, member in enumerate(members(*shard(number))):
                tar.write({"__key__": f"{number}_{at:06}", "pkl": pickle.dumps(member)})
